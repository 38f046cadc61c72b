"""Handles a call whose tool has returned `Deferred`: polling for its result, a person's response, and its deadline.

An outcome that a webhook reports through `client.complete` is matched to its call in `store/deferrals.py`.
"""

import asyncio
from contextlib import suppress
from typing import Any

import pydantic_core

from perdure.app.results import Deferred
from perdure.core.errors import ToolError, UnavailableError
from perdure.core.hooks.calling import HookError, call_hook, describe_user_error
from perdure.core.logging import log
from perdure.core.payloads.contract import Response
from perdure.core.payloads.names import make_pending_id
from perdure.core.payloads.steps import ToolCallRequest
from perdure.core.utils.text import replace_surrogates
from perdure.runtime.runtime import Runtime
from perdure.store.actions import CallAction, ToolAction
from perdure.tools import files
from perdure.tools.execution.reconciliation import create_unknown_outcome_error
from perdure.tools.invocation import CallRefusedError, Invocation, create_error_output
from perdure.tools.validation import ActivityAttempt, WorkerMismatchError, validate_recorded_call

_FALLBACK_POLL_SECONDS = 60.0  # the polling interval while the deployed code cannot run the call


def has_poll_hook(call: Invocation | None) -> bool:
    """Return whether the call's result can be polled. The `poll` hook does not apply to an undo."""
    return bool(call and call.tool.options.poll and isinstance(call.action, ToolAction))


async def advance_deferred_call(
    runtime: Runtime, call: Invocation | None, row: CallAction, step: ToolCallRequest
) -> CallAction:
    """Apply a reported outcome, or else the response or cancellation in `step`, to a deferred call.

    `call` is None if the deployed code can no longer run the call.
    """
    row = await runtime.deferrals.apply_reported_outcomes(row)
    if row.status != "deferred":
        return row

    response = step.decision
    if response and response.id == make_pending_id(row.key, "deferred", row.owner):
        if response.decision == "reject":  # The workflow sends this decision when the deadline passes.
            return await _expire_call(runtime, call, row, response.text or "")
        return await _record_response(runtime, row, response)

    if step.is_closing and row.effect == "read":
        output = create_error_output("cancelled", "The call was cancelled.")
        return await runtime.call_states.record_no_effect(row, output, cancelled=True)
    return row  # A write stays deferred after a cancellation, because its result may still arrive.


async def poll_deferred_result(runtime: Runtime, row: CallAction, attempt: ActivityAttempt) -> CallAction:
    """Poll once, and return the row if the call now has an outcome.

    Raises:
        UnavailableError: There is no outcome yet. Its `retry_after` is the time until the next poll.
    """
    row = await runtime.deferrals.apply_reported_outcomes(row)
    interval_seconds = _FALLBACK_POLL_SECONDS
    if row.status == "deferred":
        with suppress(CallRefusedError, HookError, WorkerMismatchError):  # A later deployment may be able to poll.
            call = await validate_recorded_call(runtime, row, attempt)
            row = await _run_poll_hook(call, row)
            interval_seconds = call.tool.options.every

    if row.status == "deferred":
        raise UnavailableError("The result has not come yet.", retry_after=interval_seconds)
    return row


async def _record_response(runtime: Runtime, row: CallAction, response: Response) -> CallAction:
    """Record a `complete` or `fail` response as the call's provisional outcome."""
    has_failed = response.decision == "fail"
    if has_failed:
        output = response.text or "The call failed, and had no effect."
    else:
        output = _parse_response_text(response.text or "The call has completed.")
    return await runtime.deferrals.record_manual_outcome(row, output, failed=has_failed, by=response.by)


def _parse_response_text(text: str) -> Any:
    """Parse `text` if it is a JSON object or array, so that middleware and `undo` receive a structured result."""
    with suppress(ValueError):
        value = pydantic_core.from_json(text, allow_inf_nan=False)
        if isinstance(value, dict | list):
            return value
    return text


async def _run_poll_hook(call: Invocation, row: CallAction) -> CallAction:
    """Call the tool's `poll` hook once, and record any outcome. After an unexpected error, the call keeps waiting."""
    runtime = call.runtime
    options = call.tool.options
    if not options.poll:
        return row

    try:
        async with asyncio.timeout(options.timeout):
            result = await call_hook(options.poll, call.ctx, row.reference, **call.arguments)
    except ToolError as error:
        return await runtime.deferrals.report_polled_outcome(row, replace_surrogates(str(error)), failed=True)
    except Exception as error:
        log.warning("poll failed", task_id=call.ctx.task_id, tool=row.name, error=describe_user_error(error))
        return row

    if result is None or isinstance(result, Deferred):
        return row
    output = await files.store_result_files(runtime, row, result)
    return await runtime.deferrals.report_polled_outcome(row, output, failed=False)


async def _expire_call(runtime: Runtime, call: Invocation | None, row: CallAction, reason: str) -> CallAction:
    """Poll one last time. If there is still no result, a read fails, and the outcome of a write becomes unknown."""
    if call and has_poll_hook(call):
        row = await _run_poll_hook(call, row)
        if row.status != "deferred":
            return row

    if row.effect == "read":
        return await runtime.call_states.record_no_effect(row, create_error_output("failed", reason))
    output = create_unknown_outcome_error(reason) | {"reference": row.reference}
    return await runtime.call_states.mark_outcome_unknown(row, output)
