"""The operations behind the API and the pages, each authorized for one caller."""

import asyncio
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Unpack

from perdure.app.file import File
from perdure.client import connection, lists, repairs, stopped_tasks
from perdure.client.lists import ListFilters
from perdure.client.pagination import Page, PendingItem
from perdure.client.task_status import EndedTask
from perdure.core.errors import InvalidValueError, OutageError, TaskFailed
from perdure.core.payloads.approvals import get_refusal_reason
from perdure.core.payloads.contract import (
    DECISIONS,
    MAX_ROLES,
    Pending,
    PendingKind,
    Response,
    TaskInput,
    check_name,
    parse_payload,
)
from perdure.core.utils.text import compute_digest, format_nearest_names
from perdure.server.access import Access, Caller, get_access
from perdure.server.backend import Backend, Connections, enforce_temporal_timeout
from perdure.server.errors import HttpError, create_not_found_error, translate_errors
from perdure.server.schemas import (
    PendingReply,
    RespondBody,
    ResultReply,
    StartBody,
    StatusReply,
    TaskDetailReply,
    TaskReply,
)
from perdure.server.serializers import serialize_pending, serialize_result, serialize_task
from perdure.store import rate_limits
from perdure.store.actions import WaitAction
from perdure.store.conversations import Conversation, ConversationId, Turn
from perdure.store.files import FileMissingError, FileOwner, FileStore
from perdure.store.placeholders import PlaceholderStore
from perdure.store.task_ids import TaskIdStore
from perdure.store.tasks import TaskRecord

_RESPOND_TIMEOUT_SECONDS = 25
_TERMINATION_CHECK_TIMEOUT_SECONDS = 1
_RECORDING_TIMEOUT_SECONDS = 2
_RECORDING_POLL_SECONDS = 0.03


@dataclass(frozen=True)
class AuthorizedTask:
    """A task that the caller may view."""

    id: str
    owner: FileOwner
    access: Access
    record: TaskRecord | None  # None until a worker has started the task


class CallerService:
    """Performs operations for one caller. A resource that the caller may not access raises a 404 `HttpError`.

    Attributes:
        owner: The caller's tenant and user, as the owner of the tasks and files that they create.
    """

    def __init__(self, backend: Backend, connections: Connections, caller: Caller) -> None:
        self.backend = backend
        self.connections = connections
        self.caller = caller
        self.owner = FileOwner(caller.tenant, caller.user)
        self._client = connections.client
        self._database = connections.database
        self._task_store = connections.tasks

    def require_user(self) -> None:
        """Reject a webhook, which has no tasks of its own."""
        if not get_access(self.caller, self.owner).can_view:
            raise create_not_found_error("route")

    def resolve_tenant(self, parameter: str | None) -> str | None:
        """Interpret the query parameter `tenant`: absent means the caller's tenant, and empty means no tenant."""
        if parameter is None:
            return self.caller.tenant
        return parameter or None

    def scope_filters(self, filters: ListFilters) -> ListFilters:
        """Restrict `filters` to the caller's own tasks, or for an operator, to the tenants that they can access."""
        self.require_user()
        caller = self.caller
        default_tenant = None if caller.is_staff and caller.is_operator else caller.tenant
        owner = FileOwner(filters.get("tenant") or default_tenant, filters.get("user"))
        if get_access(caller, owner).can_view_details:
            return filters | lists.parse_owner_options(owner.tenant, owner.user)

        is_for_other_user = owner.tenant != caller.tenant or owner.user not in (None, caller.user)
        if is_for_other_user or filters.get("labels"):  # labels are visible only to operators
            raise create_not_found_error("list")
        return filters | {"tenant": caller.tenant, "user": caller.user}

    async def enforce_rate_limit(self) -> None:
        """Count a start, a steering message, a rating or an upload against the caller's limit, or raise a 429."""
        limit = self.backend.settings.starts_per_minute
        if not await rate_limits.try_acquire_request(self._database, self._caller_key, limit):
            message = f"You can start, steer or upload {limit:,} times a minute. Wait, and try again."
            raise HttpError(429, message, retry_after=max(1, 60 // limit))

    async def start_task(self, body: StartBody) -> StatusReply:
        """Start a task as the caller. If the caller has already used `body.id`, return that task's status instead."""
        self.require_user()
        agent = self.backend.agents.get(body.agent)
        if not agent:
            agent_names = format_nearest_names("", self.backend.agents)
            raise HttpError(404, f"There is no such agent. There are: {agent_names}.", "agent")

        task_input = _build_task_input(self.caller, body)
        for file in body.files:
            if file.id:
                await self._require_own_file(file.id)

        # The prefix gives each caller a separate namespace of ids.
        task_id = f"{self._caller_key[:12]}-{body.id or uuid.uuid4().hex[:16]}"
        previous_uses = await TaskIdStore(self._database).list_uses(task_id) if body.id else []
        if previous_uses:  # a retried request does not count against the rate limit
            if previous_uses[0].is_pruned:
                raise HttpError(409, "The task with this id has ended, and retention has removed it.", "id")
            return await self._get_status(task_id)

        await self.enforce_rate_limit()
        agent_queue = None if self.backend.settings.one_queue else agent.task_queue
        task_queue = agent_queue or self._client.task_queue
        session = self._client.session
        with translate_errors(409, "id"):
            async with enforce_temporal_timeout():
                is_new = await session.start_task([task_input], task_id, task_queue, is_generated_id=not body.id)
        return StatusReply(task_id=task_id, status="running") if is_new else await self._get_status(task_id)

    async def find_task(self, task_id: str, *, confirm_latest: bool = False) -> AuthorizedTask:
        """Look up a task that the caller may view.

        Args:
            task_id: The task's id.
            confirm_latest: Whether to ask Temporal if a newer task has reused the id. Set it before sending a request
                by id, which would go to that newer task.
        """
        try:
            check_name("id", task_id)
        except InvalidValueError:
            raise create_not_found_error("task") from None

        record = await self._task_store.get_latest_by_id(task_id)
        owner = FileOwner(record.tenant, record.user) if record else None
        if not record or (confirm_latest and get_access(self.caller, record).can_view):
            async with enforce_temporal_timeout():
                if await self._has_unrecorded_workflow(task_id, record):
                    record = None
                    owner = await self._fetch_workflow_owner(task_id)
        if not owner:
            raise create_not_found_error("task")

        # A member's goal can quote tool results of its team. Forks and evaluation runs belong to operators.
        is_internal = record is not None and bool(record.parent or record.trial)
        access = get_access(self.caller, owner)
        if not (access.can_view_details if is_internal else access.can_view):
            raise create_not_found_error("task")
        return AuthorizedTask(task_id, owner, access, record)

    async def get_task_detail(self, task_id: str) -> TaskDetailReply:
        """Return a task with its attachments, its pending requests and, if it has ended, its result."""
        task = await self.find_task(task_id)
        if not task.record:
            return await self._get_unstarted_task_detail(task)

        record = await self._sync_termination(task.record)
        [summary] = await self.connections.lists.summarize_tasks([record])
        open_waits = await self.list_open_waits(record)
        return TaskDetailReply(
            **dict(serialize_task(self.caller, summary)),
            files=record.attached_files,
            pending=[serialize_pending(self.caller, record, item, item.task_id) for item in open_waits],
            result=await self._load_result(record, task.access) if record.ended_at else None,
        )

    async def list_open_waits(self, record: TaskRecord) -> list[PendingItem]:
        """Return the undecided requests of an already authorized task, including those of its members."""
        waits = await self.connections.ledger.list_waits([record.root])
        return await self.connections.lists.create_pending_items([wait for wait in waits if is_waiting(wait, record)])

    async def list_tasks(
        self,
        status: str | None,
        limit: int,
        after: str | None,
        priority: int | None = None,
        **filters: Unpack[ListFilters],
    ) -> Page[TaskReply]:
        """Return one page of the tasks that the caller may view. Only operators get forks and evaluation runs."""
        with translate_errors(422):
            task_filter = lists.build_task_filter(status, priority, False, **self.scope_filters(filters))
            task_filter = replace(task_filter, include_trials=self.caller.is_operator)
            page = await self.connections.lists.list_tasks(task_filter, limit, after)
        summaries = [summary for summary in page.items if get_access(self.caller, summary).can_view]
        return Page([serialize_task(self.caller, summary) for summary in summaries], page.next)

    async def list_pending(
        self,
        role: str | None,
        kinds: list[PendingKind] | None,
        limit: int,
        after: str | None,
        **filters: Unpack[ListFilters],
    ) -> Page[PendingReply]:
        """Return one page of the pending requests that the caller can decide."""
        self.require_user()
        with translate_errors(422):
            wait_filter = lists.build_wait_filter(role, None, **filters)
            wait_filter = replace(wait_filter, kinds=kinds, decider=self.caller.decider)
            page = await self.connections.lists.list_pending(wait_filter, limit, after)
        # Each item is both the owned resource and the pending request.
        items = [item for item in page.items if get_access(self.caller, item, item).can_decide]
        return Page([serialize_pending(self.caller, item, item, item.task_id) for item in items], page.next)

    async def find_wait(self, task_id: str, pending_id: str) -> tuple[TaskRecord, WaitAction]:
        """Return the root task and the wait of a request that is or was pending."""
        with suppress(InvalidValueError):
            record = await self._task_store.get_latest_by_id(task_id)
            root_task = await self._task_store.get_task(record.root) if record else None
            if root_task:
                ledger = self.connections.ledger
                for wait in await ledger.list_waits([root_task.key], include_decided=True, include_withdrawn=True):
                    if wait.pending.id == pending_id and get_access(self.caller, root_task, wait.pending).can_view:
                        return await self._sync_termination(root_task), wait
        raise create_not_found_error("request")

    async def submit_response(self, task_id: str, body: RespondBody) -> None:
        """Send the caller's response to the workflow, and wait briefly until the ledger shows it."""
        root_task, wait = await self.find_wait(task_id, body.id)
        pending = wait.pending
        response = _build_response(self.caller, pending, body)
        _authorize_response(self.caller, root_task, pending)

        if not is_waiting(wait, root_task):
            message = wait.response.describe_conflict() if wait.response else "This request has been withdrawn."
            raise HttpError(409, message, "id")
        if refusal_reason := get_refusal_reason(pending, response):
            raise HttpError(409 if body.decision in DECISIONS[pending.kind] else 422, refusal_reason, "decision")

        # The workflow rejects a response if another one arrived first, or if the edited arguments are invalid.
        with translate_errors(409, "id") if body.arguments is None else translate_errors(422, "arguments"):
            async with enforce_temporal_timeout(_RESPOND_TIMEOUT_SECONDS):
                await self._client.task(wait.repair_workflow_id or root_task.id).respond(**vars(response))
        await self._wait_until_recorded(wait)

    async def start_undo(self, task_id: str) -> None:
        """Start the workflow that undoes a task's side effects. Only operators can do so."""
        task = await self.find_task(task_id, confirm_latest=True)
        if not (task.access.can_view_details and task.record):
            raise create_not_found_error("task")
        with translate_errors(409):
            async with enforce_temporal_timeout():
                await repairs.start_repair(self._client.session, task_id, self._client.task(task_id).is_running)

    async def get_file(self, file_id: str) -> File:
        """Return a file whose owner the caller may view, or that a task had when it asked for the caller's decision."""
        file_store = FileStore(self._database)
        file_usage = await file_store.get_owner_and_tasks(file_id) if _is_valid_file_id(file_id) else None
        if file_usage:
            owner, added_at_by_task = file_usage
            if get_access(self.caller, owner).can_view or await self._is_approver_of_file(owner, added_at_by_task):
                with suppress(FileMissingError):
                    return await file_store.get_file(file_id, owner)
        raise create_not_found_error("file")

    async def list_turns(self, conversation: str, owner: FileOwner, limit: int) -> list[tuple[Turn, TaskRecord]]:
        """Return the newest `limit` turns, each with its task, whose goal is masked and whose answer is unmasked.

        Display the task's `answer`, and not the turn's, which can list the arguments of tool calls.
        """
        with translate_errors(422):
            check_name("conversation", conversation)
            check_name("tenant", owner.tenant)
            check_name("user", owner.user)
        if not get_access(self.caller, owner).can_view:
            raise create_not_found_error("conversation")

        conversation_id = ConversationId(owner.tenant, owner.user, conversation)
        turns = await Conversation(self._database, conversation_id).list_turns(limit=limit)
        records = await self._task_store.get_tasks([turn.key for turn in turns])
        turns_with_tasks = []
        for turn in turns:
            if record := records.get(turn.key):
                display_record = await PlaceholderStore(self._database).reveal_answer(replace(record, goal=turn.goal))
                turns_with_tasks.append((turn.merge_task_outcome(record), display_record))
        return turns_with_tasks

    @property
    def _caller_key(self) -> str:
        return compute_digest(self.caller.tenant, self.caller.user)

    async def _get_status(self, task_id: str) -> StatusReply:
        detail = await self.get_task_detail(task_id)
        return StatusReply(task_id=task_id, status=detail.status)

    async def _has_unrecorded_workflow(self, task_id: str, record: TaskRecord | None) -> bool:
        """Return whether Temporal has a workflow with this id that is newer than `record`."""
        description = await connection.describe_workflow(self._client.temporal, task_id)
        if not description:
            return False
        return not record or connection.is_id_reused(description, record.key, record.started_at)

    async def _fetch_workflow_owner(self, task_id: str) -> FileOwner | None:
        with connection.translate_errors(task_id):
            tenant_and_user = await connection.get_task_owner(self._client.temporal, task_id)
        return FileOwner(*tenant_and_user) if tenant_and_user else None

    async def _sync_termination(self, record: TaskRecord) -> TaskRecord:
        """Return the current record. A terminated task cannot record its own end, so Temporal is asked, if it is up."""
        if record.ended_at:
            return record
        with suppress(OutageError):
            async with enforce_temporal_timeout(_TERMINATION_CHECK_TIMEOUT_SECONDS):
                await stopped_tasks.record_if_stopped(self._client.temporal, self._task_store, record)
        return await self._task_store.get_task(record.key) or record

    async def _require_own_file(self, file_id: str) -> None:
        with suppress(FileMissingError):
            if _is_valid_file_id(file_id) and await FileStore(self._database).get_info(file_id, self.owner):
                return
        raise HttpError(404, "You have no file with this id. Upload it to /v1/files first.", "files")

    async def _is_approver_of_file(self, owner: FileOwner, added_at_by_task: dict[str, datetime]) -> bool:
        """Return whether the caller may view a request that one of these tasks made after it received the file."""
        waits = await self.connections.ledger.list_waits(list(added_at_by_task), include_decided=True)
        later_waits = (wait for wait in waits if wait.started_at >= added_at_by_task[wait.root])
        return any(get_access(self.caller, owner, wait.pending).can_view_details for wait in later_waits)

    async def _get_unstarted_task_detail(self, task: AuthorizedTask) -> TaskDetailReply:
        """Describe a task that has no record: it is waiting for a worker, or it ended before it could write one."""
        handle = self._client.task(task.id)
        result = None
        async with enforce_temporal_timeout():
            try:
                if not await handle.is_running():
                    result = serialize_result(self.caller, task.owner, await handle.result())
            except TaskFailed as failure:
                reason = str(failure) if task.access.can_view_details else None
                result = ResultReply(task_id=task.id, status=failure.status, reason=reason)

        status = result.status if result else "running"
        return TaskDetailReply(task_id=task.id, status=status, result=result, **vars(task.owner))

    async def _load_result(self, record: TaskRecord, access: Access) -> ResultReply:
        record = await PlaceholderStore(self._database).reveal_answer(record)
        usage = await self._task_store.get_usage_until_answer(record)
        try:
            return serialize_result(self.caller, record, EndedTask(record, usage, []).get_result())
        except TaskFailed as failure:
            reason = record.reason if access.can_view_details else None
            return ResultReply(task_id=record.id, status=failure.status, reason=reason)

    async def _wait_until_recorded(self, wait: WaitAction) -> None:
        """Give the caller read-your-writes consistency. The ledger records a vote shortly after the workflow does."""
        deadline = time.monotonic() + _RECORDING_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            current_wait = await self.connections.ledger.get_action(wait.key)
            if not current_wait or (current_wait.status, current_wait.attempts) != (wait.status, wait.attempts):
                return
            await asyncio.sleep(_RECORDING_POLL_SECONDS)


def is_waiting(wait: WaitAction, root: TaskRecord) -> bool:
    """Return whether `wait` can still be decided. A terminated task leaves its waits open in the ledger."""
    return wait.is_open and bool(wait.repair_workflow_id or not root.ended_at)


def parse_labels(entries: Iterable[str]) -> dict[str, str]:
    """Parse label filters of the form `NAME=VALUE`."""
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _is_valid_file_id(file_id: str) -> bool:
    return file_id.isascii() and file_id.isalnum()


def _build_task_input(caller: Caller, body: StartBody) -> dict[str, Any]:
    """Combine the request's fields with the caller's identity, and omit empty values."""
    body_fields = {
        "goal": body.goal,
        "conversation": body.conversation,
        "files": [{name: value for name, value in vars(file).items() if value is not None} for file in body.files],
    }
    # Each field is validated separately, so that the error can name it.
    for name, value in body_fields.items():
        if value:
            with translate_errors(422, name):
                parse_payload(TaskInput, {"goal": "-", name: value}, "task")

    task_input = {
        "agent": body.agent,
        "user": caller.user,
        "tenant": caller.tenant,
        "permissions": caller.permissions,
        "context": caller.context,
        **body_fields,
    }
    return {name: value for name, value in task_input.items() if value}


def _build_response(caller: Caller, pending: Pending, body: RespondBody) -> Response:
    # The required role sorts first, so that it survives the truncation.
    roles = sorted(caller.roles, key=lambda role: (role != pending.role, role))[:MAX_ROLES]
    with translate_errors(422):
        return parse_payload(Response, {**dict(body), "by": caller.user, "roles": roles or None}, "response")


def _authorize_response(caller: Caller, root_task: TaskRecord, pending: Pending) -> None:
    if not get_access(caller, root_task, pending).can_decide:
        has_required_role = pending.role in caller.roles if pending.role else caller.is_operator
        if has_required_role and root_task.user == caller.user:
            raise HttpError(404, "This is your own task, so someone else must decide on its approvals.")
        raise create_not_found_error("request")
    if pending.kind == "approval" and caller.is_machine:
        raise HttpError(403, "This approval needs a person, and the token is a machine token.")
