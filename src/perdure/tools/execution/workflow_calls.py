"""Records the calls that the workflow runs instead of an activity: a call of another agent, and a sleep.

The row of such a call is `pending` while the workflow runs the agent as a child workflow, or waits for its timer.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from perdure.app.builtin_tools import sleep
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.steps import ToolCallRequest
from perdure.core.payloads.task import MemberReport
from perdure.core.prompts import render_prompt
from perdure.core.utils.clock import get_utc_now
from perdure.runtime import task_summary
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.action_metadata import CallMetadata
from perdure.store.actions import CallAction, MessageAction
from perdure.tools.invocation import Invocation, create_error_output


def mark_agent_call(call: CallAction) -> None:
    """Mark an unrecorded call as a call of another agent, by giving it an `agent_usage` of zero."""
    call.add_metadata(CallMetadata(agent_usage=Usage()))


async def conclude_agent_call(runtime: Runtime, call: CallAction, report: MemberReport) -> CallAction:
    """Record the agent's answer or typed output as the call's result, or record that the agent did not finish."""
    result = await runtime.ledger.require_action(report.key)
    file_references = [file.reference for file in result.enclosed_files]
    call = call.without_metadata()
    call.add_metadata(CallMetadata(enclosed_references=file_references, agent_usage=report.usage))

    if report.status == "completed":
        output = result.text if result.typed_output is None else result.typed_output
        return await runtime.call_states.finish_unclaimed(replace(call, status="succeeded", output=output))

    agent_task_key = None if result.task == call.task else result.task
    error_message = f"{report.member} did not finish: {result.text}"
    output = await _create_agent_error(runtime, report.status, error_message, agent_task_key)
    return await runtime.call_states.finish_unclaimed(replace(call, status="failed", output=output))


async def describe_cancelled_agent_call(runtime: Runtime, task: RunningTask, call: CallAction) -> dict[str, Any]:
    """Return the output of a call that was cancelled while its agent was running."""
    assignment = await runtime.ledger.get_action_at_path(task.record, f"{call.path}.1", MessageAction)
    agent_record = await runtime.tasks.get_task(assignment.inbox or "") if assignment else None
    agent_task_key = agent_record.key if agent_record else None
    return await _create_agent_error(runtime, "cancelled", f"{call.name} was stopped.", agent_task_key)


async def _create_agent_error(runtime: Runtime, kind: str, message: str, agent_task_key: str | None) -> dict[str, Any]:
    """Build an error that lists the agent's side effects, because a model assumes that a failed call had none."""
    output = create_error_output(kind, message)
    if agent_task_key:
        side_effects = await task_summary.summarize_side_effects(runtime, await runtime.get_task(agent_task_key))
        if side_effects:
            output["already_done"] = side_effects
    return output


def is_sleep_call(call: Invocation | None) -> bool:
    """Return whether `call` runs `perdure.sleep`, under any name or options."""
    return bool(call and call.tool.function is sleep.function)


async def advance_sleep(call: Invocation, row: CallAction | None, step: ToolCallRequest, *, skip: bool) -> CallAction:
    """Start a sleep by recording its deadline, or end it. With `skip`, as in an evaluation, it ends immediately."""
    requested_seconds = call.arguments["seconds"]
    if step.woken_by or skip:
        slept_seconds = round(_get_slept_seconds(requested_seconds, row, step))
        output = render_prompt("slept", seconds=slept_seconds, woken=step.woken_by, at=get_utc_now())
        return await call.record_outcome(output=output)
    if row and row.deadline:
        return row

    call_states = call.runtime.call_states
    deadline = get_utc_now() + timedelta(seconds=requested_seconds)
    if row:  # The sleep has waited for an approval.
        return await call_states.update_pending(replace(call.action, deadline=deadline, owner=row.owner), row)
    return await call_states.record_pending(replace(call.action, deadline=deadline, owner=None))


def _get_slept_seconds(requested_seconds: float, row: CallAction | None, step: ToolCallRequest) -> float:
    # With a time budget in `step.seconds`, the timer can fire before the sleep's deadline.
    has_slept_fully = step.woken_by == "timer" and step.seconds is None
    if has_slept_fully or not (row and row.deadline):
        return requested_seconds
    remaining_seconds = (row.deadline - get_utc_now()).total_seconds()
    return max(0, requested_seconds - remaining_seconds)
