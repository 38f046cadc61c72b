"""`TaskHandle`, which observes and controls one task."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import temporalio.client
import tenacity
from temporalio.client import (
    WorkflowFailureError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError

from perdure.client import connection, forks, learning, repairs, task_status
from perdure.client.connection import STOPPED_STATUSES
from perdure.client.events import Event, StreamPosition, create_event, watch_changes
from perdure.client.session import ClientSession
from perdure.client.task_status import EndedTask
from perdure.core.encryption.codec import ENCODED_FAILURE_MESSAGE, EncryptionCodec
from perdure.core.encryption.keys import DecryptionError, build_missing_key_error
from perdure.core.errors import NotWaitingError, OutageError, PerdureError, TaskFailed
from perdure.core.payloads.contract import (
    Decision,
    Feedback,
    Response,
    TaskResult,
    TaskStatus,
    UndoReport,
    check_name,
    check_steering,
    parse_payload,
)
from perdure.core.payloads.names import NOTICE_SIGNAL, make_post_task_id
from perdure.core.utils.text import compute_digest
from perdure.store.actions import WaitAction
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.task_ids import TaskIdStore
from perdure.store.tasks import TaskStore

_WORKER_TIMEOUT_SECONDS = 20
_RESPOND_RETRY_INTERVAL_SECONDS = 0.2
_EVENT_BUFFER_SIZE = 100
_ACTIVE_STATES = ("running", "waiting", "sleeping", "queued", "undoing")
# The history event with the result of the `begin` activity, which is the first payload that a worker writes.
_FIRST_WORKER_EVENT_ID = 5


class _WaitNotRegisteredError(NotWaitingError):
    """The ledger has the wait, but the workflow has not registered it yet."""


class TaskHandle:
    """Observes and controls one task. Get a handle from `Client.start` or `Client.task`.

    `events`, `feedback`, `fork`, `undo` and `retry` read the ledger, so they need the workers' database settings.

    Args:
        session: The session of the client that creates the handle.
        id: The task id.
    """

    def __init__(self, session: ClientSession, id: str) -> None:
        check_name("A task id", id)
        self.id = id
        # The ids of the workflows that `feedback` has started through this handle.
        self.feedback_jobs: list[str] = []
        self._session = session
        self._workflow = session.temporal.get_workflow_handle(id, result_type=TaskResult)

    async def result(self) -> TaskResult:
        """Wait for the task to end.

        Returns:
            The result of a task that is completed, exhausted or escalated.

        Raises:
            TaskFailed: The task failed or was cancelled.
        """
        try:
            result: TaskResult = await self._wait_for_workflow(self._workflow)
        except connection.WorkflowNotFoundError:
            ended_task = await self._load_ended_task()
            if not ended_task:
                raise
            return ended_task.get_result()
        return result

    async def settled(self) -> dict[str, str]:
        """Wait for the task, and for the background jobs that follow it, such as storing memories.

        Returns:
            The reason for each job that did not finish, by job name.
        """
        with suppress(TaskFailed):
            await self.result()

        workflow_ids = list(self.feedback_jobs)
        # The history may have expired. If the task were entirely unknown, `result` would have raised.
        with suppress(connection.WorkflowNotFoundError), connection.translate_errors(self.id):
            description = await self._workflow.describe()
            first_run_id = description.raw_description.workflow_execution_info.first_run_id
            workflow_ids.insert(0, make_post_task_id(self.id, compute_digest(first_run_id)))

        failure_reasons: dict[str, str] = {}
        for workflow_id in workflow_ids:
            with connection.translate_errors(self.id), connection.suppress_not_found():
                try:
                    failure_reasons |= await self._session.temporal.get_workflow_handle(workflow_id).result()
                except WorkflowFailureError as failure:
                    failure_reasons["finish"] = str(failure.cause)
        return failure_reasons

    async def status(self) -> TaskStatus:
        """Query the task's current status.

        Returns:
            The status. Unlike the workflow's `status` query, it includes the usage and running calls of team members.

        Raises:
            PerdureError: The task does not exist, or no worker answered the query.
        """
        return await task_status.add_member_statuses(self._session.temporal, await self._query_status())

    async def is_running(self) -> bool:
        """Return whether the task has not ended yet.

        Raises:
            PerdureError: The task does not exist.
        """
        try:
            with connection.translate_errors(self.id):
                description = await self._workflow.describe()
        except connection.WorkflowNotFoundError:
            if not await self._load_ended_task():
                raise
            return False
        return description.close_time is None

    async def events(self, *, after: str | None = None) -> AsyncIterator[Event]:
        """Stream the events of the task and its team members.

        Args:
            after: The `cursor` of the last event received. By default, the stream begins at the start of the task.

        Yields:
            Each event, ending with `done`. If the task failed, `done` has the cause in `text` and no `result`.

        Raises:
            PerdureError: `after` is not a valid cursor, or the task is not in this client's database.
        """
        # A separate asyncio task holds the database open, because an async generator that its consumer abandons is not
        # closed cleanly at exit.
        event_queue: asyncio.Queue[Event | None] = asyncio.Queue(_EVENT_BUFFER_SIZE)
        producer = asyncio.create_task(self._produce_events(after, event_queue))

        def wake_consumer(_: object) -> None:
            if event_queue.empty():
                event_queue.put_nowait(None)

        producer.add_done_callback(wake_consumer)
        try:
            while not (producer.done() and event_queue.empty()):
                if event := await event_queue.get():
                    yield event
            yield producer.result()
        finally:
            producer.cancel()
            await asyncio.gather(producer, return_exceptions=True)

    async def fork(
        self,
        at: str | int,
        *,
        model: str | None = None,
        instructions: str | None = None,
        result: str | None = None,
        id: str | None = None,
        task_queue: str | None = None,
    ) -> TaskHandle:
        """Start a new task that reuses this task's steps before `at`, and runs normally from there.

        Args:
            at: The number or id of the first step to run again, as `perdure show` prints it.
            model: Replaces the model of the agent that took the step.
            instructions: Replaces the instructions of that agent.
            result: If the step is a tool call, the result to use instead of running the tool.
            id: The id of the fork. Defaults to a random id.
            task_queue: The task queue of the fork. Defaults to that of the original task.

        Returns:
            A handle to the fork.

        Raises:
            PerdureError: The step does not exist, or the fork would reuse a call that has been undone.
        """
        check_name("id", id)
        async with self._session.open_database() as database:
            root, trial = await forks.plan_fork(database, self.id, str(at), model, instructions, result)
        fork_id = id or f"fork-{uuid.uuid4().hex[:12]}"
        arguments = [root.input, {"trial": trial.to_payload()}]
        await self._session.start_task(arguments, fork_id, task_queue or root.task_queue, is_generated_id=id is None)
        return TaskHandle(self._session, fork_id)

    async def respond(
        self,
        id: str,
        decision: Decision,
        text: str | None = None,
        *,
        by: str | None = None,
        roles: Sequence[str] | None = None,
        note: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        """Decide, or vote on, a pending request.

        Args:
            id: The id of the pending request.
            decision: "approve" or "reject" for an approval; "answer" or "reject" for a question; "happened", "retry" or
                "reject" for an unknown outcome; "complete" or "fail" for a deferred call.
            text: The answer, the reason, or the result of the call.
            by: The name of the person who decides. An `Approval` rule requires it.
            roles: The roles of `by`.
            note: A note for the audit log, which no model or user sees.
            arguments: Replaces the arguments of the approved call.

        Raises:
            PerdureError: The response is invalid, the request is not pending, or `by` may not decide it.
        """
        fields = {"id": id, "decision": decision, "text": text, "by": by, "roles": roles, "note": note}
        response = parse_payload(Response, fields | {"arguments": arguments}, "response")

        # A wait appears in the ledger, and therefore in `events`, shortly before the workflow registers it.
        send_with_retries = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_WaitNotRegisteredError),
            wait=tenacity.wait_fixed(_RESPOND_RETRY_INTERVAL_SECONDS),
            stop=tenacity.stop_after_delay(_WORKER_TIMEOUT_SECONDS),
            reraise=True,
        )
        await send_with_retries(self._send_response, response)

    async def steer(self, text: str) -> None:
        """Send a message to the running agent.

        Args:
            text: The message, which is added to the agent's next model call.

        Raises:
            PerdureError: `text` is empty or too long, or the task has ended.
        """
        check_steering(text)
        with connection.translate_errors(self.id):
            await self._verify_encryption_key()
            await self._workflow.signal("steer", text)

    async def feedback(self, score: float, text: str | None = None, *, by: str | None = None) -> None:
        """Record a person's rating of the answer.

        A worker then adds the feedback to the task's episode, and reflects on a bad rating. `settled` waits for that.

        Args:
            score: The rating, from 0 (bad) to 1 (good).
            text: The person's comment.
            by: The person's name. Their later feedback replaces this.

        Raises:
            PerdureError: `score` is out of range, the task has not ended, or it is a team member's task.
        """
        fields = {"score": float(score) if isinstance(score, bool) else score, "text": text, "by": by}
        feedback = parse_payload(Feedback, fields, "feedback")
        if workflow_id := await learning.submit_feedback(self._session, self.id, feedback):
            self.feedback_jobs.append(workflow_id)

    async def cancel(self, action: str | None = None, *, by: str | None = None) -> None:
        """Cancel the task, or one of its running tool calls.

        Args:
            action: The id of a call in `status().running`. Only that call is cancelled, and the task continues.
            by: The name to record as having cancelled the call. Defaults to this process's identity.

        Raises:
            PerdureError: The task has ended, or the call is not running.
        """
        if action is not None:
            owner = await self._find_action_owner(action)
            await owner._execute_update("cancel_action", {"id": action, "by": by or self._session.identity})
            return
        if not await self.is_running():
            raise PerdureError(f"Task {self.id!r} has already ended.")
        with connection.translate_errors(self.id):
            await self._workflow.cancel()

    async def undo(self) -> UndoReport:
        """Compensate the side effects of a task that has ended, newest first.

        Returns:
            The calls that were undone, and those that could not be.

        Raises:
            PerdureError: The task is still running.
        """
        repair = await repairs.start_repair(self._session, self.id, self.is_running)
        return UndoReport(**await self._wait_for_workflow(repair))

    async def retry(self, action: str, *, by: str | None = None) -> dict[str, str]:
        """Retry a failed or cancelled tool call as a new action. A task that is still running receives the result.

        Args:
            action: The id of the call, as `perdure show` prints it.
            by: The name to record as having retried the call. Defaults to this process's identity.

        Returns:
            The `call`, `status` and `result` of the new action.

        Raises:
            PerdureError: The call did not fail, or an identical call has succeeded since.
        """
        operator = by or self._session.identity
        repair = await repairs.start_repair(self._session, self.id, self.is_running, action, operator)
        outcome: dict[str, str] = await self._wait_for_workflow(repair)
        if outcome.pop("error", None) == "repeated":
            raise PerdureError(f"Action {action} was not retried, because an equal call has already made it.")

        notice = "An operator made the failed call {call} again. It {status}: {result}".format(**outcome)
        with suppress(PerdureError), connection.translate_errors(self.id):
            await self._workflow.signal(NOTICE_SIGNAL, notice)
        return outcome

    async def _query_status(self) -> TaskStatus:
        """Query only this task's workflow. Its `pending` list already includes the requests of all members."""
        timeout = timedelta(seconds=_WORKER_TIMEOUT_SECONDS)
        try:
            with connection.translate_errors(self.id):
                status: TaskStatus = await self._workflow.query("status", result_type=TaskStatus, rpc_timeout=timeout)
        except connection.WorkflowNotFoundError:
            ended_task = await self._load_ended_task()
            if not ended_task:
                raise
            return ended_task.get_status()

        # A workflow that was terminated or timed out still answers queries with its last state.
        if status.state in _ACTIVE_STATES:
            with connection.translate_errors(self.id):
                description = await self._workflow.describe()
            if description.status in STOPPED_STATUSES:
                return replace(status, state="failed", pending=[], running=[], members=[])
        return status

    async def _produce_events(self, cursor: str | None, event_queue: asyncio.Queue[Event | None]) -> Event:
        """Put each event after `cursor` in `event_queue`, and return the `done` event."""
        position = StreamPosition.from_cursor(cursor)
        result_future = asyncio.create_task(self.result())
        try:
            changes = watch_changes(self._session.temporal, self._session.poller, self.id, result_future, position)
            async with aclosing(changes):
                async for change, record in changes:
                    if event := create_event(change):
                        event = replace(event, agent=record.agent, task_id=record.id, cursor=position.cursor)
                        await event_queue.put(event)
            try:
                result = result_future.result()
            except TaskFailed as failure:
                done_event = Event("done", str(failure), status=failure.status)
            else:
                done_event = Event("done", result.answer, status=result.status, result=result)
            return replace(done_event, task_id=self.id, cursor=position.cursor)
        finally:
            result_future.cancel()

    async def _send_response(self, response: Response) -> None:
        """Send `response` once. If it is rejected, look in the ledger for a more precise reason."""
        try:
            await self._execute_update("respond", asdict(await self._add_default_responder(response)))
        except PerdureError as error:
            waits = await self._list_waits(response.id)
            for wait in waits:
                if wait.response:
                    raise PerdureError(wait.response.describe_conflict()) from None
            if waits and isinstance(error, NotWaitingError):
                raise _WaitNotRegisteredError(str(error)) from None
            raise

    async def _add_default_responder(self, response: Response) -> Response:
        """Set a missing `by` to this process's identity, except under an `Approval` rule, which requires a person.

        The answer to a question is attributed to the task's user, as the task's goal was.
        """
        if response.by or response.roles:
            return response
        # A client with no encryption key can still respond. The worker then records the client's identity.
        with suppress(DecryptionError):
            status = await self._query_status()
            for pending in status.pending:
                if pending.id != response.id or pending.count:
                    continue
                identity = self._session.identity
                if pending.kind == "question" and pending.user:
                    return replace(response, by=pending.user, note=response.note or f"Relayed by {identity}.")
                return replace(response, by=identity)
        return response

    async def _find_action_owner(self, action_id: str) -> TaskHandle:
        """Return a handle to the member that is running `action_id`, or this handle if no member is."""
        status = await self._query_status()
        member_statuses = await task_status.query_member_statuses(self._session.temporal, status.members)
        for member_id, member_status in member_statuses.items():
            if any(call.id == action_id for call in member_status.running):
                return TaskHandle(self._session, member_id)
        return self

    async def _load_ended_task(self) -> EndedTask | None:
        """Load the task from the ledger, for use after Temporal has deleted its history."""
        if not Database.exists(self._session.settings):
            return None
        async with self._session.open_database() as database:
            if ended_task := await EndedTask.load(database, self.id):
                return ended_task
            if any(id_use.is_pruned for id_use in await TaskIdStore(database).list_uses(self.id)):
                raise connection.WorkflowNotFoundError(
                    f"Task {self.id!r} has ended, and retention has removed its result. A new task needs a new id."
                )
            return None

    async def _list_waits(self, pending_id: str) -> list[WaitAction]:
        """List the open and decided waits with `pending_id`. The ledger keeps them after the task has ended."""
        if not Database.exists(self._session.settings):
            return []
        async with self._session.open_database() as database:
            task = await TaskStore(database).get_latest_by_id(self.id)
            if not task:
                return []
            waits = await Ledger(database).list_waits([task.root], include_decided=True)
        return [wait for wait in waits if wait.pending.id == pending_id]

    async def _wait_for_workflow(self, workflow: temporalio.client.WorkflowHandle[Any, Any]) -> Any:
        """Return the result of the task's workflow or of a repair workflow, and raise `TaskFailed` if it fails."""
        with connection.translate_errors(self.id):
            try:
                return await workflow.result()
            except WorkflowFailureError as failure:
                if isinstance(failure.cause, CancelledError):
                    raise TaskFailed(f"Task {self.id} was cancelled.", "cancelled") from None
                cause = getattr(failure.cause, "message", failure.cause)
                if cause == ENCODED_FAILURE_MESSAGE:
                    cause = build_missing_key_error()
                raise TaskFailed(f"Task {self.id} failed: {cause}", "failed") from None

    async def _execute_update(self, name: str, argument: dict[str, Any]) -> None:
        with connection.translate_errors(self.id):
            await self._verify_encryption_key()
            try:
                async with asyncio.timeout(_WORKER_TIMEOUT_SECONDS):
                    await self._workflow.execute_update(name, argument, result_type=RawValue)
            except WorkflowUpdateFailedError as failure:
                raise _convert_update_failure(failure) from None
            except TimeoutError, WorkflowUpdateRPCTimeoutOrCancelledError:
                # The SDK also reports the caller's own cancellation with this error.
                current_task = asyncio.current_task()
                if current_task and current_task.cancelling():
                    raise asyncio.CancelledError from None
                raise OutageError(
                    f"No worker answered for task {self.id!r}. Temporal may still deliver this request, "
                    f"so start a worker, and check the task before you send a different one: perdure show {self.id}"
                ) from None

    async def _verify_encryption_key(self) -> None:
        """Raise unless this client can decrypt a payload that a worker wrote.

        A signal or update that is encrypted with a key which the workers lack would block the task.
        """
        codec = self._session.temporal.data_converter.payload_codec
        if not isinstance(codec, EncryptionCodec):
            return
        async for event in self._workflow.fetch_history_events(page_size=_FIRST_WORKER_EVENT_ID):
            await codec.decode(event.workflow_execution_started_event_attributes.input.payloads)
            for details in event.marker_recorded_event_attributes.details.values():
                await codec.decode(details.payloads)
            if event.event_id == _FIRST_WORKER_EVENT_ID:
                return


def _convert_update_failure(failure: WorkflowUpdateFailedError) -> PerdureError:
    message = getattr(failure.cause, "message", str(failure))
    if message == ENCODED_FAILURE_MESSAGE:
        message = f"It was refused. {build_missing_key_error()}"
    if getattr(failure.cause, "type", None) == NotWaitingError.failure_type:
        return NotWaitingError(message)
    return PerdureError(message)
