"""Handles writes whose outcome arrives after their task has stopped waiting, for example after a cancellation.

A repair workflow follows each such write. It polls, lists the write as pending, and runs any undo that was scheduled.

Scheduling an undo races with the arrival of the outcome. An undo pass first schedules the undo, and then reads the call
again. The code that records an outcome first records it, and then checks for a scheduled undo. So at least one of them
runs the undo, and because both use the same ledger key, it runs only once.
"""

from contextlib import suppress
from dataclasses import replace

from perdure.core.hooks.calling import HookError
from perdure.core.payloads.contract import Response
from perdure.core.payloads.steps import ToolCallRequest
from perdure.core.payloads.task import FollowCallResult
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import CallAction, ToolAction
from perdure.store.writes import LateOutcomeStore
from perdure.tools import catalog
from perdure.tools.execution import deferred, recovery
from perdure.tools.invocation import CallRefusedError
from perdure.tools.pending import create_pending_request
from perdure.tools.validation import ActivityAttempt, CallContext, WorkerMismatchError, validate_recorded_call


async def follow_deferred_writes(runtime: Runtime, task: RunningTask) -> None:
    """Start a repair workflow for each write that is still deferred in `task`, which is ending, or in its members."""
    for call in await LateOutcomeStore(runtime.database).list_deferred_writes(task.record):
        if not call.path.startswith("retry."):  # An operator's retry already has its own workflow.
            await runtime.workflows.follow_call(call)


async def schedule_undo(runtime: Runtime, call: ToolAction) -> ToolAction:
    """If the outcome of `call` can still arrive, schedule its undo for then. Return the call's current row."""
    may_receive_outcome = call.reference is not None or call.ended_at is None
    if call.is_finished or not may_receive_outcome:
        return call

    await LateOutcomeStore(runtime.database).schedule_undo(call)
    call = await runtime.ledger.require_action(call.key, ToolAction)
    if call.status == "deferred":
        await runtime.workflows.follow_call(call)
    return call


async def advance_followed_call(
    runtime: Runtime, task: RunningTask, row: CallAction, response: Response | None, attempt: ActivityAttempt
) -> tuple[CallAction, FollowCallResult]:
    """Apply `response` to a write that a repair workflow follows. Return its row, and what it still waits for."""
    call = None
    with suppress(CallRefusedError, HookError, WorkerMismatchError):
        call = await validate_recorded_call(runtime, row, attempt)
    if response and response.decision == "retry":
        response = replace(response, decision="reject", text="Its task has ended, so it is not run again.")
    if row.reference and not row.is_finished:
        step = ToolCallRequest(task=row.task, key=row.key, path=row.path, decision=response, is_closing=True)
        row = await recovery.resume_call(CallContext(runtime, task, step, attempt), call, row)

    spec = catalog.get_pinned_spec(task, row.name)
    result = FollowCallResult(task_queue=spec and spec.task_queue)
    if row.status not in ("deferred", "unknown"):
        return row, result

    pending = create_pending_request(task, row, call)
    is_abandoned = row.status == "unknown" and response is not None and response.id == pending.id
    if not is_abandoned:
        result.pending = pending
        result.wait_seconds = call.tool.options.wait if call else None
        # If this worker lacks the tool's code, the worker that runs the poll checks whether the tool has a `poll` hook.
        result.can_poll = row.status == "deferred" and (call is None or deferred.has_poll_hook(call))
    return row, result
