"""`Client`, the entry point for starting, listing and administering tasks from outside a worker."""

import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Self, Unpack

import pydantic_core
import temporalio.client

from perdure.app.file import File
from perdure.client import completion, connection, conversations, lists, topics, uploads
from perdure.client.conversations import Message
from perdure.client.handle import TaskHandle
from perdure.client.learning import Experience
from perdure.client.lists import ListFilters, ListReader
from perdure.client.pagination import PAGE_SIZE, ConversationSummary, Page, PendingItem, TaskSummary
from perdure.client.session import ClientSession
from perdure.client.user_deletion import Forgotten, forget_user
from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import (
    Budget,
    PendingKind,
    TaskInput,
    check_context_depth,
    check_name,
    parse_payload,
)
from perdure.core.payloads.files import FileInfo
from perdure.core.settings import Settings
from perdure.store.conversations import ConversationId
from perdure.store.database import Database
from perdure.store.deferrals import ReportStatus
from perdure.store.files import FileOwner, FileStore
from perdure.store.ownership import OMITTED, Omitted
from perdure.store.quotas import Period, Quota, QuotaStore
from perdure.store.sessions import RevocationStore
from perdure.store.spending import Spending


class Client:
    """Starts tasks, returns handles to them, and reads and administers their stored data.

    Starting and controlling a task needs only Temporal. Methods that read or write stored data also need the workers'
    database settings. Each such call opens its own connection, unless the client is used as an async context manager,
    which keeps one connection pool open.

    Args:
        temporal: A connected Temporal client.
        task_queue: The task queue on which tasks are started. Defaults to `PERDURE_TASK_QUEUE`.
        settings: The settings to use. Defaults to the `PERDURE_*` environment variables.
    """

    def __init__(
        self, temporal: temporalio.client.Client, *, task_queue: str | None = None, settings: Settings | None = None
    ) -> None:
        self.settings = settings or Settings.load()
        self.session = ClientSession(temporal, self.settings)
        self.temporal = self.session.temporal
        self.task_queue = task_queue or self.settings.task_queue
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._exit_stack.enter_async_context(self.session.keep_database_open())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    @classmethod
    async def connect(cls, address: str | None = None, *, task_queue: str | None = None) -> Self:
        """Connect to Temporal and return a client.

        Args:
            address: The server's host and port. Defaults to the Temporal SDK's standard variables, then to the server
                of a running `perdure dev`, then to `localhost:7233`.
            task_queue: The task queue on which tasks are started. Defaults to `PERDURE_TASK_QUEUE`.

        Returns:
            The connected client.

        Raises:
            PerdureError: The server is unreachable, or the namespace does not exist.
        """
        settings = Settings.load()
        temporal = await connection.connect_to_temporal(settings, address)
        return cls(temporal, task_queue=task_queue, settings=settings)

    async def start(
        self,
        agent: str | None,
        goal: str,
        *,
        id: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        conversation: str | None = None,
        permissions: list[str] | None = None,
        context: dict[str, Any] | None = None,
        budget: Budget | dict[str, float] | None = None,
        files: Sequence[uploads.Attachable] | None = None,
        labels: dict[str, str] | None = None,
        priority: int | None = None,
        hops: int | None = None,
        task_queue: str | None = None,
    ) -> TaskHandle:
        """Start a task.

        Args:
            agent: The name of the agent. May be None if the app has only one.
            goal: The request for the agent.
            id: The task id, which is also an idempotency key: if a running or ended task has it, that task is
                returned. Defaults to a random id.
            user: The user on whose behalf the task runs.
            tenant: The tenant of that user.
            conversation: The name of the conversation in which the task is a turn.
            permissions: The permissions that the task has.
            context: JSON data that tools and hooks receive as `ctx.context`.
            budget: Limits on the task's steps, tokens, cost and duration.
            files: The attachments. Paths and `File` objects are uploaded first.
            labels: Names and values by which lists, usage and quotas can select the task.
            priority: The priority, from 1 (highest) to 5.
            hops: The length of the chain of events that caused the task. Inside a tool or hook, it defaults to that of
                the calling task.
            task_queue: The task queue. Defaults to the client's.

        Returns:
            A handle to the new or existing task.

        Raises:
            PerdureError: An argument is invalid, or `id` belongs to a task of another tenant or user.
        """
        check_name("id", id)
        payload = _build_task_payload(
            goal=goal,
            agent=agent,
            user=user,
            tenant=tenant,
            conversation=conversation,
            permissions=permissions,
            context=context,
            budget=budget,
            labels=labels or None,
            priority=priority,
            hops=hops or topics.get_current_hops(),
        )
        task_id = id or f"task-{uuid.uuid4().hex[:12]}"

        if files:
            payload["files"] = await uploads.upload_attachments(self.session, files, FileOwner(tenant, user), task_id)
            parse_payload(TaskInput, payload, "task")

        await self.session.start_task([payload], task_id, task_queue or self.task_queue, is_generated_id=id is None)
        return self.task(task_id)

    async def upload(self, file: uploads.Uploadable, *, tenant: str | None = None, user: str | None = None) -> FileInfo:
        """Store a file, so that tasks of the same tenant and user can attach it.

        Args:
            file: A path or a `File`.
            tenant: The tenant that owns the file.
            user: The user that owns the file.

        Returns:
            The id, name, media type and size of the stored file.

        Raises:
            PerdureError: The file is unreadable or too large.
        """
        check_name("tenant", tenant)
        check_name("user", user)
        return await uploads.upload_file(self.session, file, FileOwner(tenant, user))

    async def file(self, id: str, *, tenant: str | None = None, user: str | None = None) -> File:
        """Download a file that was uploaded, or that a task produced.

        Args:
            id: The file id.
            tenant: The tenant that owns the file.
            user: The user that owns the file.

        Returns:
            The file with its content.

        Raises:
            PerdureError: This tenant and user have no file with this id.
        """
        check_name("tenant", tenant)
        check_name("user", user)
        async with self.session.open_database() as database:
            return await FileStore(database).get_file(id, FileOwner(tenant, user))

    async def publish(
        self,
        topic: str,
        text: str,
        *,
        id: str | None = None,
        tenant: str | None = None,
        user: str | None = None,
        permissions: list[str] | None = None,
        context: dict[str, Any] | None = None,
        labels: dict[str, str] | None = None,
        priority: int | None = None,
    ) -> list[TaskHandle]:
        """Publish an event, which starts one task for each agent that subscribes to `topic`.

        Args:
            topic: The topic, as listed in the agents' `subscribes`.
            text: The goal of each task.
            id: The idempotency key of the event. After an error, publish again with the same id: no agent is started
                twice.
            tenant: The tenant of the tasks.
            user: The user on whose behalf the tasks run.
            permissions: The permissions that the tasks have.
            context: JSON data that tools and hooks receive as `ctx.context`.
            labels: The labels of the tasks.
            priority: The priority of the tasks, from 1 (highest) to 5.

        Returns:
            A handle for each subscriber's task. The list is empty if the topic has no subscriber.

        Raises:
            PerdureError: An argument is invalid, or `id` was already published for another user.
        """
        check_name("topic", topic)
        check_name("id", id)
        event_id = id or uuid.uuid4().hex
        async with self.session.open_database() as database:
            deliveries = await topics.list_deliveries(database, topic, event_id, tenant, user, self.task_queue)
            hops = await topics.count_hops(database, event_id)

        for delivery in deliveries:
            if delivery.has_started:
                continue
            payload = _build_task_payload(
                goal=text,
                agent=delivery.agent,
                user=user,
                tenant=tenant,
                permissions=permissions,
                context=context,
                labels=labels or None,
                priority=priority,
                hops=hops,
            )
            task_queue = self.task_queue if self.settings.one_queue else delivery.task_queue
            await self.session.start_task([payload], delivery.task_id, task_queue)
        return [self.task(delivery.task_id) for delivery in deliveries]

    def task(self, id: str) -> TaskHandle:
        """Return a handle to a task, without checking that the task exists.

        Args:
            id: The task id.
        """
        return TaskHandle(self.session, id)

    async def complete(
        self, reference: str, result: Any = None, *, error: str | None = None, tenant: str | None = None
    ) -> ReportStatus:
        """Report the outcome of a deferred tool call.

        The outcome may arrive before the call is recorded, after its deadline, or twice. If this method raises because
        of an outage, call it again.

        Args:
            reference: The reference that the tool returned in `Deferred`.
            result: The JSON-serializable result of the call.
            error: Instead of `result`, the reason why the call had no effect.
            tenant: The tenant of the call's task.

        Returns:
            "recorded"; "duplicate" or "conflict" if the call already has the same or a different outcome; or "kept" if
            no call has this reference yet.

        Raises:
            PerdureError: `reference` is empty, or not exactly one of `result` and `error` is set.
        """
        return await completion.complete_deferred_call(self.session, reference, result, error, tenant)

    async def tasks(
        self,
        *,
        status: lists.TaskState | None = None,
        priority: int | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        **filters: Unpack[ListFilters],
    ) -> Page[TaskSummary]:
        """List tasks, newest first.

        Args:
            status: Selects tasks with this status.
            priority: Selects tasks with this priority.
            limit: The page size, up to 1,000.
            after: The `next` cursor of the previous page.
            **filters: `tenant`, `user`, `agent`, `labels`, `since` and `until`.

        Returns:
            One page of task summaries.

        Raises:
            PerdureError: A filter, `limit` or `after` is invalid.
        """
        async with self.session.open_database() as database:
            task_filter = lists.build_task_filter(status, priority, **filters)
            return await ListReader(database).list_tasks(task_filter, limit, after)

    async def pending(
        self,
        *,
        role: str | None = None,
        kind: PendingKind | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        **filters: Unpack[ListFilters],
    ) -> Page[PendingItem]:
        """List the approvals, questions and other requests that tasks are waiting for, oldest first.

        Args:
            role: Selects approvals that require this role.
            kind: Selects requests of this kind.
            limit: The page size, up to 1,000.
            after: The `next` cursor of the previous page.
            **filters: `tenant`, `user`, `agent`, `labels`, `since` and `until`.

        Returns:
            One page of pending requests.

        Raises:
            PerdureError: A filter, `limit` or `after` is invalid.
        """
        async with self.session.open_database() as database:
            wait_filter = lists.build_wait_filter(role, kind, **filters)
            return await ListReader(database).list_pending(wait_filter, limit, after)

    async def conversations(
        self, *, limit: int = PAGE_SIZE, after: str | None = None, **filters: Unpack[ListFilters]
    ) -> Page[ConversationSummary]:
        """List conversations, most recently active first.

        Args:
            limit: The page size, up to 1,000.
            after: The `next` cursor of the previous page.
            **filters: `tenant`, `user`, `agent`, `labels`, `since` and `until`.

        Returns:
            One page of conversation summaries.

        Raises:
            PerdureError: A filter, `limit` or `after` is invalid.
        """
        async with self.session.open_database() as database:
            conversation_filter = lists.build_conversation_filter(**filters)
            return await ListReader(database).list_conversations(conversation_filter, limit, after)

    async def usage(
        self, *, by: str | None = None, priority: int | None = None, **filters: Unpack[ListFilters]
    ) -> Spending:
        """Sum the tokens and cost of model calls and embedding calls.

        Args:
            by: Groups the totals by "tenant", "user", "agent", "model", "priority", "day", "month" or "label:NAME".
            priority: Selects the calls of tasks with this priority.
            **filters: `tenant`, `user`, `agent`, `labels`, `since` and `until`.

        Returns:
            The totals, with the subtotals in `groups`.

        Raises:
            PerdureError: A filter or `by` is invalid.
        """
        async with self.session.open_database() as database:
            return await ListReader(database).get_usage(lists.build_spending_filter(priority, **filters), by)

    async def set_quota(
        self,
        tenant: str | None,
        *,
        cost_usd: float | None = None,
        tokens: int | None = None,
        per: Period = "month",
        labels: dict[str, str] | None = None,
    ) -> None:
        """Set a tenant's quota. If both `cost_usd` and `tokens` are None, remove it.

        Args:
            tenant: The tenant, or None for tasks that have no tenant.
            cost_usd: The cost limit in US dollars.
            tokens: The token limit.
            per: The period, "day" or "month", in UTC.
            labels: Restricts the quota to tasks that have these labels.
        """
        async with self.session.open_database() as database:
            await QuotaStore(database).set_quota(tenant, per, labels or {}, tokens, cost_usd)

    async def quotas(self, tenant: str | Omitted | None = OMITTED) -> list[Quota]:
        """List quotas with their usage in the current period.

        Args:
            tenant: Selects one tenant's quotas. None selects those for tasks that have no tenant. By default, all
                quotas are listed.

        Returns:
            The quotas, each with `spent_tokens` and `spent_usd`.
        """
        if tenant is not OMITTED:
            check_name("tenant", tenant)
        async with self.session.open_database() as database:
            return await QuotaStore(database).list_quotas(tenant)

    def experience(self, agent: str, *, tenant: str | None = None) -> Experience:
        """Return a handle that distils an agent's reflections, immediately or on a schedule.

        Args:
            agent: The name of the agent.
            tenant: Selects one tenant's reflections. By default, each tenant's are distilled separately.
        """
        return Experience(self.temporal, self.task_queue, agent, tenant)

    async def messages(
        self,
        conversation: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        agent: str | None = None,
        turns: int | None = None,
    ) -> list[Message]:
        """List the messages of a conversation.

        Args:
            conversation: The name of the conversation.
            user: The user that owns the conversation.
            tenant: The tenant of that user.
            agent: The agent that owns a conversation with no user. It is required only if several agents have a
                conversation with this name.
            turns: Limits the result to this many of the latest turns.

        Returns:
            The messages, in the order in which their turns were sent.

        Raises:
            PerdureError: An argument is invalid, or `agent` is required and missing.
        """
        check_name("conversation", conversation)
        check_name("user", user)
        check_name("tenant", tenant)
        check_name("agent", agent)
        if turns is not None and not 0 < turns < 2**31:
            raise PerdureError(f"turns must be a positive number, not {turns!r}. Omit it to list all turns.")
        if not Database.exists(self.settings):
            return []

        async with self.session.open_database() as database:
            conversation_id = ConversationId(tenant, user, conversation, agent)
            return await conversations.list_messages(self.temporal, database, conversation_id, turns)

    async def revoke_tokens(self, user: str, *, tenant: str | Omitted = OMITTED) -> int:
        """Revoke a user's tokens, sign-in links and sessions for the HTTP server, and close their event streams.

        Tokens that are issued later are valid.

        Args:
            user: The user, as recorded in tasks and votes.
            tenant: The user's tenant. By default, the user is revoked in every tenant.

        Returns:
            The number of sessions that were ended.

        Raises:
            PerdureError: `tenant` is None.
        """
        if tenant is None:
            raise PerdureError("Every token has a tenant, so tenant cannot be None. Omit it to revoke in every tenant.")
        async with self.session.open_database() as database:
            return await RevocationStore(database).revoke_user(user, None if tenant is OMITTED else tenant)

    async def forget(self, user: str, *, tenant: str | None = None) -> Forgotten:
        """Terminate a user's tasks and delete all of the user's stored data. It is safe to call again after a failure.

        Args:
            user: The user to delete.
            tenant: The user's tenant. None means the user of that name who has no tenant.

        Returns:
            The numbers of deleted items, and the data that Perdure cannot delete.

        Raises:
            PerdureError: The database does not exist, or Temporal rejected a request.
        """
        if not Database.exists(self.settings):
            raise PerdureError("There is no database here. Set PERDURE_HOME or PERDURE_DATABASE_URL to the worker's.")
        return await forget_user(self.temporal, self.settings, user, tenant)


def _build_task_payload(**fields: Any) -> dict[str, Any]:
    """Convert the `TaskInput` fields that are not None to JSON, and validate them."""
    check_context_depth(fields["context"])
    try:
        payload: dict[str, Any] = pydantic_core.to_jsonable_python(
            {name: value for name, value in fields.items() if value is not None}
        )
    except (pydantic_core.PydanticSerializationError, ValueError) as error:
        raise PerdureError(f"Bad task: {error}. Pass only JSON-serializable values.") from None
    parse_payload(TaskInput, payload, "task")
    return payload
