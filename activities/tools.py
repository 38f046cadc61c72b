"""The activities for tool calls: run a call, wait or poll for one, check an edit, and list the calls to undo."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from temporalio import activity
from temporalio.service import RPCError

from perdure.activities.wrapper import may_be_recorded
from perdure.core.errors import TurnQueuedError, UnavailableError
from perdure.core.payloads.base import EmptyPayload, TaskRef
from perdure.core.payloads.contract import Decision, Response
from perdure.core.payloads.names import DECIDED_BY_POLL
from perdure.core.payloads.steps import (
    CallOutcome,
    CallRef,
    EditCheckRequest,
    EditVerdict,
    PendingDecision,
    PendingRequest,
    ToolCallRequest,
)
from perdure.core.payloads.task import FollowCallRequest, FollowCallResult, SideEffect, SideEffects
from perdure.core.utils.clock import get_utc_now
from perdure.memory.conversations.step_hooks import prepare_tool_call
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import IN_EFFECT_STATUSES, CallAction
from perdure.store.writes import LateOutcomeStore, get_scheduled_undo_key
from perdure.tools import catalog, edits
from perdure.tools.authorization.duplicates import is_in_progress
from perdure.tools.call import run_tool_call
from perdure.tools.execution import deferred, late_outcomes
from perdure.tools.validation import ActivityAttempt

MAX_UNDO_CALLS = 2000  # in one undo pass, which keeps the workflow's history far below Temporal's limit
_WAIT_INTERVALS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4)  # within one attempt of `wait_for_call`
# Between attempts, `wait_for_call` waits for a fraction of the blocking call's age, within these bounds.
_WAIT_RETRY_AGE_FRACTION = 0.2
_MIN_WAIT_RETRY_SECONDS = 0.5
_MAX_WAIT_RETRY_SECONDS = 15
_MAX_CALL_PREVIEW_CHARS = 120


async def execute_tool_call(runtime: Runtime, request: ToolCallRequest) -> CallOutcome:
    """Run, undo or retry one tool call, or report what the call waits for. `tools/call.py` has the pipeline."""
    attempt = _describe_attempt(runtime, may_have_run=may_be_recorded(request))
    try:
        return await run_tool_call(runtime, request, attempt)
    except TurnQueuedError:
        return CallOutcome(status="pending", queued=True)


async def wait_for_call(runtime: Runtime, request: CallRef) -> EmptyPayload:
    """Return when a call is no longer in progress. Until then this fails, and Temporal's retry checks again."""
    for interval_seconds in _WAIT_INTERVALS_SECONDS:
        await asyncio.sleep(interval_seconds)
        row = await runtime.ledger.require_action(request.call, CallAction)
        if not await is_in_progress(runtime, row):
            return EmptyPayload()

    age_seconds = (get_utc_now() - row.started_at).total_seconds()
    retry_seconds = max(_MIN_WAIT_RETRY_SECONDS, age_seconds * _WAIT_RETRY_AGE_FRACTION)
    raise UnavailableError("An equal call has not ended.", retry_after=min(_MAX_WAIT_RETRY_SECONDS, retry_seconds))


async def poll_deferred_call(runtime: Runtime, request: PendingRequest) -> PendingDecision:
    """Poll for a deferred call's result. Until there is one this fails, and Temporal's retry is the next poll."""
    row = await runtime.ledger.require_action(request.action_key or "", CallAction)
    row = await deferred.poll_deferred_result(runtime, row, _describe_attempt(runtime))
    decision: Decision = "complete" if row.status == "succeeded" else "fail"
    return PendingDecision(response=Response(request.pending.id, decision, by=DECIDED_BY_POLL))


async def follow_call(runtime: Runtime, request: FollowCallRequest) -> FollowCallResult:
    """Advance a write that its task no longer waits for. If it has succeeded, also return any scheduled undo."""
    task = await runtime.get_task(request.task)
    row = await runtime.ledger.require_action(request.call, CallAction)
    attempt = _describe_attempt(runtime)
    row, result = await late_outcomes.advance_followed_call(runtime, task, row, request.decision, attempt)

    if row.is_finished:  # Run the end of the pipeline, which filters the result and reports that the call has ended.
        step = ToolCallRequest(task=row.task, key=row.key, path=row.path, is_closing=True, decision=request.decision)
        await execute_tool_call(runtime, step)
    if await LateOutcomeStore(runtime.database).is_undo_due(row):
        result.undo = await _describe_side_effect(runtime, task, row)
        result.undo.undo_key = get_scheduled_undo_key(row.key)
    return result


async def check_edit(runtime: Runtime, request: EditCheckRequest) -> EditVerdict:
    """Check the edited arguments in an approver's response, for a call anywhere in the task's tree."""
    response = request.response
    task = await runtime.get_task(request.task)
    for wait in await runtime.ledger.list_waits([task.record.root]):
        if wait.pending.id == response.id:
            row = await runtime.ledger.require_action(wait.parent or "", CallAction)
            return await edits.check_edit(runtime, row, _describe_attempt(runtime), response.arguments or {})
    return EditVerdict(fault="It has just been decided.")


async def list_side_effects(runtime: Runtime, request: TaskRef) -> SideEffects:
    """List the writes of a task and its members that took effect or may have, newest first.

    This is the first step of an undo, so it also schedules the undo of each write whose outcome has not arrived yet.
    """
    task = await runtime.get_task(request.task)
    rows = await runtime.ledger.list_writes_in_effect(task.record)
    side_effects = []
    for row in sorted(rows, key=lambda row: row.ended_at or row.started_at, reverse=True):
        side_effect = await _describe_side_effect(runtime, task, row)
        if side_effect.undoable:
            current_row = await late_outcomes.schedule_undo(runtime, row)
            side_effect.status = current_row.status
        if side_effect.status in IN_EFFECT_STATUSES:
            side_effects.append(side_effect)

    failed_undo_counts = Counter(undo.parent for undo in await runtime.ledger.list_failed_undos(task.record.root))
    undo_keys = await LateOutcomeStore(runtime.database).get_undo_keys(task.record.root)
    undoable_effects = []
    other_effects = []
    for side_effect in side_effects:
        side_effect.failed_undos = failed_undo_counts[side_effect.key]
        side_effect.undo_key = undo_keys.get(side_effect.key)
        if side_effect.undoable and side_effect.status == "succeeded":
            undoable_effects.append(side_effect)
        else:
            other_effects.append(side_effect)

    return SideEffects(
        writes=undoable_effects[:MAX_UNDO_CALLS] + other_effects[:MAX_UNDO_CALLS],
        remaining=max(0, len(undoable_effects) - MAX_UNDO_CALLS),
    )


def _describe_attempt(runtime: Runtime, *, may_have_run: bool = True) -> ActivityAttempt:
    """Copy what the `tools` package needs from Temporal's context of the current activity."""
    info = activity.info()
    client = activity.client()
    workflow_id = info.workflow_id or ""

    async def withdraw_outcome_request(pending_id: str) -> None:
        response = {"id": pending_id, "decision": "happened", "by": "the call's own late result"}
        with suppress(RPCError):  # The task has ended, but the ledger has the result anyway.
            await client.get_workflow_handle(workflow_id).signal("perdure.decided", response)

    return ActivityAttempt(
        workflow_id=workflow_id,
        run_id=info.workflow_run_id or "",
        task_queue=info.task_queue,
        number=info.attempt,
        may_have_run=may_have_run,
        on_late_result=withdraw_outcome_request,
        acquire_turn=partial(prepare_tool_call, runtime, resumed=may_have_run),
    )


async def _describe_side_effect(runtime: Runtime, task: RunningTask, row: CallAction) -> SideEffect:
    """Describe the write in `row`, which `task` or one of its members made, for the workflow that undoes it."""
    calling_task = await runtime.get_task(row.task)
    spec = catalog.get_pinned_spec(calling_task, row.name)
    agent = runtime.app.agents.get(calling_task.record.agent)
    if agent:
        tool = await catalog.find_deployed_tool(runtime, agent, calling_task.record, row.name)
        is_undoable = bool(tool and tool.options.undo)
    else:  # The member is deployed on another task queue, so only its pinned definition is available here.
        is_undoable = bool(spec and spec.undo)

    text = task.build_call_preview(row.name, row.input, _MAX_CALL_PREVIEW_CHARS)
    if not task.previews_enabled:
        text += f" {task.build_preview(row.name, action_key=row.key)}"
    agent_task_queue = calling_task.spec.task_settings.task_queue or calling_task.record.task_queue
    return SideEffect(
        key=row.key,
        text=text,
        status=row.status,
        undoable=is_undoable,
        task_queue=(spec and spec.task_queue) or agent_task_queue,
    )
