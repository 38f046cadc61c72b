"""Converts a call's ledger row to the `CallOutcome` that the activity returns to its workflow."""

from perdure.core.payloads.contract import Pending
from perdure.core.payloads.steps import CallOutcome, ToolCallRequest
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.runtime.task import RunningTask
from perdure.store.actions import CallAction, ToolAction
from perdure.tools import catalog
from perdure.tools.execution import deferred, workflow_calls
from perdure.tools.invocation import Invocation
from perdure.tools.pending import create_pending_request

_RESULT_DIGEST_CHARS = 8


def create_outcome(task: RunningTask, step: ToolCallRequest, row: CallAction, call: Invocation | None) -> CallOutcome:
    """Summarize the call's result, or tell the workflow what to wait for: a response, a timer or another agent.

    `call` is None if this attempt did not validate the call.
    """
    spec = catalog.get_pinned_spec(task, row.name)
    agent_name = spec.agent if spec else None
    is_approved = row.status == "pending" and not row.approvals.open_rule
    runs_in_workflow = is_approved and bool(agent_name or workflow_calls.is_sleep_call(call))
    pending = None if runs_in_workflow else _get_open_request(task, step, row, call)

    sleep_seconds = None
    if isinstance(row, ToolAction) and row.is_sleeping and row.deadline and not (step.is_closing or pending):
        sleep_seconds = max(0, (row.deadline - get_utc_now()).total_seconds())

    return CallOutcome(
        status=row.status,
        text=task.build_preview(row.text, action_key=row.key),
        digest=compute_digest(row.text)[:_RESULT_DIGEST_CHARS],
        length=len(row.text),
        error=row.error,
        pending=pending,
        wait_seconds=call.tool.options.wait if pending and call else None,
        agent=agent_name if row.status == "pending" and not pending else None,
        agent_usage=row.agent_usage,
        can_poll=row.status == "deferred" and deferred.has_poll_hook(call),
        sleep_seconds=sleep_seconds,
        has_slept=row.status == "succeeded" and bool(row.deadline and row.effect == "read"),
    )


def _get_open_request(
    task: RunningTask, step: ToolCallRequest, row: CallAction, call: Invocation | None
) -> Pending | None:
    """Return the request for the decision or the deferred result that the workflow must wait for, if there is one."""
    is_task_cancelled = step.is_closing and not step.cancelled_by
    if row.status not in ("pending", "deferred", "unknown") or is_task_cancelled:
        return None
    pending = create_pending_request(task, row, call)
    is_abandoned = row.status == "unknown" and step.decision and step.decision.id == pending.id
    return None if is_abandoned else pending
