"""Resumes a call that an earlier attempt claimed, and that is now executing, deferred, or of unknown outcome."""

from functools import partial

from perdure.core.payloads.contract import Response
from perdure.core.payloads.names import DECIDED_BY_DEADLINE, make_pending_id
from perdure.core.payloads.steps import ToolCallRequest
from perdure.runtime.runtime import Runtime
from perdure.store.actions import CallAction, ToolAction
from perdure.store.writes import LateOutcomeStore
from perdure.tools.execution import deferred
from perdure.tools.execution.claims import ClaimedCall
from perdure.tools.execution.reconciliation import merge_unknown_outcome
from perdure.tools.invocation import Invocation
from perdure.tools.validation import ActivityAttempt, CallContext


async def resume_call(context: CallContext, call: Invocation | None, row: CallAction) -> CallAction:
    """Continue the claimed call in `row`, and apply any response or cancellation in the step.

    `call` is None if the deployed code can no longer run the call, or may no longer run it.
    """
    step = context.step
    call_states = context.runtime.call_states
    if row.reference:
        row = await deferred.advance_deferred_call(context.runtime, call, row, step)
        if row.has_returned:
            return row
    if step.cancelled_by:
        row = await call_states.interrupt_attempt(row, step.cancelled_by)

    response = _get_outcome_response(row, step)
    if row.status == "unknown" and row.reference and not response:
        return row  # The deferred result missed its deadline, so the call is not retried.
    if response and response.decision == "happened":
        output = response.text or "The call took effect, as a person has confirmed."
        return await call_states.confirm_effect(row, output, by=response.by)
    if response and (response.decision == "reject" or not call):
        return await call_states.abandon_call(row, response.by, _describe_abandonment(response))

    if call:
        is_manual_retry = response is not None and not step.is_closing
        return await _continue_attempts(context, call, row, is_manual_retry)
    if row.status != "executing":
        return row
    unknown_output = merge_unknown_outcome(row, "the tool has changed since the call began")
    return await call_states.mark_outcome_unknown(row, unknown_output)


def create_claimed_call(call: Invocation, attempt: ActivityAttempt) -> ClaimedCall:
    """Create the runner for an `idempotent` or `once` call, which reports a late result to the call's workflow."""
    return ClaimedCall(call, partial(_report_late_result, call.runtime, attempt))


async def _continue_attempts(
    context: CallContext, call: Invocation, row: CallAction, is_manual_retry: bool
) -> CallAction:
    step = context.step
    if is_manual_retry and step.requires_turn and isinstance(row, ToolAction):
        await context.attempt.acquire_turn(context.task, call.action)

    # An automatic retry is safe only if the tool was idempotent when the call started, and still is.
    is_idempotent = row.effect == "idempotent" and call.action.effect == "idempotent"
    call.action.effect = "idempotent" if is_idempotent else "once"
    claimed_call = create_claimed_call(call, context.attempt)
    return await claimed_call.run_to_outcome(row, is_manual_retry=is_manual_retry, is_cancelling=step.is_closing)


async def _report_late_result(runtime: Runtime, attempt: ActivityAttempt, row: CallAction) -> None:
    """Withdraw any request about the call's outcome. Start a repair workflow if the call's task can no longer act."""
    await attempt.on_late_result(make_pending_id(row.key, "unknown", row.owner))
    if row.status == "deferred" and isinstance(row, ToolAction):
        task_record = await runtime.tasks.get_task(row.task)
        needs_repair_workflow = task_record is not None and task_record.ended_at is not None
    else:
        needs_repair_workflow = await LateOutcomeStore(runtime.database).is_undo_due(row)
    if needs_repair_workflow:
        await runtime.workflows.follow_call(row)


def _get_outcome_response(row: CallAction, step: ToolCallRequest) -> Response | None:
    """Return the step's decision if it is about the unknown outcome of the row's current attempt."""
    response = step.decision
    if response and response.id == make_pending_id(row.key, "unknown", row.owner):
        return response
    return None


def _describe_abandonment(response: Response) -> str:
    """Return the message that tells the model why the outcome was left unknown."""
    if response.text and (response.by == DECIDED_BY_DEADLINE or response.decision == "retry"):
        return response.text
    return f"A person gave the call up: {response.text}" if response.text else "A person gave the call up."
