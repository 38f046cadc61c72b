"""Executes an authorized call in the way that its tool and its effect require, under the tool's circuit breaker."""

import math
import time

from perdure.runtime.tool_isolation import CircuitBreaker
from perdure.store.actions import CallAction, ToolAction
from perdure.tools.builtin.base import ask_person
from perdure.tools.execution import workflow_calls
from perdure.tools.execution.recovery import create_claimed_call
from perdure.tools.execution.retryable_calls import run_read_call, run_transactional_call
from perdure.tools.invocation import CallRefusedError, Invocation
from perdure.tools.pending import QUESTION_TOOLS
from perdure.tools.validation import CallContext

NOBODY_TO_ASK_MESSAGE = "Nobody is there to ask. Go on without."
FAST_CALL_SECONDS = 0.25  # after a read this fast, the workflow runs the tool's next call as a local activity
_MAX_ACTIVITY_ATTEMPTS = 20  # stops a tool that crashes its worker every time


async def execute_call(context: CallContext, call: Invocation, row: CallAction | None) -> CallAction:
    """Claim, execute and record `call`, and return its row.

    A sleep, a question and a call of another agent are only recorded as pending, because the workflow runs them.

    Raises:
        CallRefusedError: The call was not started.
    """
    if workflow_calls.is_sleep_call(call):
        return await workflow_calls.advance_sleep(call, row, context.step, skip=context.skips_writes)
    if context.skips_writes and call.tool is ask_person:
        raise CallRefusedError("rejected", NOBODY_TO_ASK_MESSAGE)
    if call.action.agent_usage or call.tool in QUESTION_TOOLS:
        return row or await context.runtime.call_states.record_pending(call.action)
    if context.attempt.number > _MAX_ACTIVITY_ATTEMPTS and context.step.on_blocked != "wait":
        raise CallRefusedError("failed", "The call was given up: its worker stopped every time.")

    breaker = _get_circuit_breaker(context, call)
    if breaker and isinstance(call.action, ToolAction):  # An undo is attempted even while the breaker is open.
        _raise_if_open(breaker, call.tool.name)

    started_at = time.monotonic()
    row = await _run_by_effect(context, call, row)
    elapsed_seconds = time.monotonic() - started_at

    if breaker:
        has_failed = row.status not in ("succeeded", "deferred") and row.error != "tool_error"
        breaker.record_outcome(has_failed)
    is_fast = row.effect == "read" and not _may_wait_to_start(call) and elapsed_seconds < FAST_CALL_SECONDS
    context.runtime.last_call_was_quick[context.task.record.agent, call.tool.name] = is_fast
    return row


async def _run_by_effect(context: CallContext, call: Invocation, row: CallAction | None) -> CallAction:
    match call.action.effect:
        case "read":
            return await run_read_call(call)
        case "transactional":
            return await run_transactional_call(call)
        case _:
            return await create_claimed_call(call, context.attempt).run_to_outcome(row)


def _get_circuit_breaker(context: CallContext, call: Invocation) -> CircuitBreaker | None:
    """Return this worker's breaker for the agent, tool and tenant, or None if the tool has `breaker=None`."""
    breaker_options = call.tool.options.breaker
    if breaker_options is None:
        return None
    record = context.task.record
    breaker_key = (record.agent, call.tool.name, record.tenant)
    return context.runtime.circuit_breakers.setdefault(breaker_key, CircuitBreaker(breaker_options))


def _raise_if_open(breaker: CircuitBreaker, tool_name: str) -> None:
    if open_seconds := breaker.try_admit_call():
        message = f"{tool_name} keeps failing, and is paused for {math.ceil(open_seconds)} s. Find another way."
        raise CallRefusedError("circuit_open", message)


def _may_wait_to_start(call: Invocation) -> bool:
    options = call.tool.options
    is_throttled = options.lock or options.concurrency or options.rate
    runs_elsewhere = options.task_queue or options.process or call.tool.activity_name
    return bool(is_throttled or runs_elsewhere)
