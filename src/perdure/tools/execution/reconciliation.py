"""Determines the outcome of a claimed call whose attempt crashed, timed out or raised an unexpected exception.

`AttemptMonitor` establishes whether an attempt can still take effect. `reconcile_call` asks the tool's `reconcile` hook
whether it did. docs/reference/guarantees.md describes the evidence that each of them requires.
"""

import asyncio
from datetime import timedelta
from enum import Enum, auto
from typing import Any

from perdure.core.hooks.calling import Hook, HookError
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.runtime import Runtime
from perdure.store.actions import CallAction
from perdure.tools import files
from perdure.tools.invocation import Invocation, create_error_output

_POLL_SECONDS = 0.1
_MANUAL_RETRY_POLL_SECONDS = 0.5  # longer, because a person's retry can wait hours for the running attempt
_FIRST_RECONCILE_INTERVAL_SECONDS = 1.0
_OVERDUE_MARGIN = timedelta(seconds=3)  # this long after its deadline, other workers stop waiting for an attempt


class ReconcileResult(Enum):
    """The conclusion of `reconcile_call`."""

    # The call took effect, or another worker has finished or claimed it. The returned row shows which.
    ROW_ADVANCED = auto()
    # No attempt took effect or still can, so the call may run again.
    NO_EFFECT = auto()
    # The outcome cannot be determined, so a person must decide.
    UNKNOWN = auto()


def create_unknown_outcome_error(cause: str) -> dict[str, Any]:
    """Build the output of a call whose outcome is unknown. It tells the model not to repeat the call."""
    advice = "It is not known whether this call took effect. Do not make it again; say that a person must check."
    return create_error_output("unknown_outcome", advice, cause=cause)


def merge_unknown_outcome(row: CallAction, cause: str) -> dict[str, Any]:
    """Return the row's output with an unknown outcome merged into it.

    Merging keeps `overlapped`, which records that an attempt started while an earlier one could still take effect.
    """
    return (row.output or {}) | create_unknown_outcome_error(cause)


def get_unknown_cause(row: CallAction) -> str:
    """Return why the outcome of the row's attempt is unknown. A worker that crashed has recorded no cause."""
    return row.cause or "its worker stopped"


class AttemptMonitor:
    """Observes an attempt, which may be on another worker, through its ledger row and its worker's lease."""

    def __init__(self, runtime: Runtime) -> None:
        self._call_states = runtime.call_states
        self._ledger = runtime.ledger
        self._lease = runtime.lease

    async def has_ended(self, row: CallAction) -> bool:
        """Return whether the row's attempt certainly cannot continue. An expired lease alone does not prove that."""
        if row.ended_at:
            return True
        owner = row.owner or ""
        return not await self._lease.has_live_lease(owner) and await self._lease.has_process_exited(owner)

    async def is_running(self, row: CallAction) -> bool:
        """Return whether there is evidence that the attempt can continue.

        If its worker is unreachable, both this and `has_ended` return False.
        """
        return not row.ended_at and await self._lease.is_running(row.owner or "")

    async def wait_while_running(self, row: CallAction) -> CallAction:
        """Wait, with no deadline, until the row's attempt returns, is replaced, or is no longer known to be running."""
        owner = row.owner
        while row.owner == owner and not row.has_returned and await self.is_running(row):
            await asyncio.sleep(_MANUAL_RETRY_POLL_SECONDS)
            row = await self._reload_row(row)
        return row

    async def wait_while_executing(self, row: CallAction) -> CallAction:
        """Wait while the call is `executing` on a worker that has a live lease, until it is overdue."""
        while True:
            row = await self._reload_row(row)
            if row.status != "executing" or _is_overdue(row) or not await self._lease.has_live_lease(row.owner or ""):
                return row
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_end(self, row: CallAction) -> CallAction:
        """Wait for the row's `ended_at`. Return without it if the attempt is overdue or its worker unreachable."""
        has_waited_for_renewal = False
        while True:
            row = await self._record_end_if_exited(await self._reload_row(row))
            if row.has_returned or row.ended_at:
                return row
            if await self._lease.has_live_lease(row.owner or ""):
                if _is_overdue(row):
                    return row
                has_waited_for_renewal = False
                await asyncio.sleep(_POLL_SECONDS)
            elif has_waited_for_renewal:
                return row
            else:
                await self._lease.wait_for_in_flight_requests(row.owner)
                has_waited_for_renewal = True

    async def mark_unknown_if_executing(self, row: CallAction) -> CallAction:
        """Mark the outcome as unknown if the attempt in `row` is still `executing`, and return the current row."""
        current_row = await self._record_end_if_exited(await self._reload_row(row))
        if current_row.status != "executing" or current_row.owner != row.owner:
            return current_row
        output = merge_unknown_outcome(current_row, "its worker stopped, or is stalled")
        return await self._call_states.mark_outcome_unknown(current_row, output)

    async def _record_end_if_exited(self, row: CallAction) -> CallAction:
        """Set `ended_at` if the process of the row's owner has exited. The settling time starts then."""
        if row.ended_at or not await self.has_ended(row):
            return row
        output = merge_unknown_outcome(row, get_unknown_cause(row))
        return await self._call_states.mark_outcome_unknown(row, output, stopped_at=get_utc_now())

    async def _reload_row(self, row: CallAction) -> CallAction:
        return await self._ledger.require_action(row.key, CallAction)


async def reconcile_call(call: Invocation, row: CallAction) -> tuple[CallAction, ReconcileResult]:
    """Ask the `reconcile` hook whether the call took effect, and return the updated row with the conclusion.

    A result from the hook is accepted immediately. None is accepted only from a call of the hook that starts after the
    settling time, because the service may still be processing a request that the tool has stopped waiting for.
    """
    if not call.reconcile:
        return row, ReconcileResult.UNKNOWN

    monitor = AttemptMonitor(call.runtime)
    owner = row.owner
    interval_seconds = _FIRST_RECONCILE_INTERVAL_SECONDS
    has_settled = False
    while True:
        try:
            result = await _call_reconcile_hook(call, call.reconcile)
        except HookError as error:
            return await _record_hook_failure(call, row, str(error))
        if result is not None:
            return await _record_reconciled_result(call, row, result)
        if has_settled:
            return row, ReconcileResult.NO_EFFECT

        row = await monitor.wait_for_end(row)
        if row.has_returned or row.owner != owner:
            return row, ReconcileResult.ROW_ADVANCED
        if row.has_overlapping_attempts or not row.ended_at:
            return row, ReconcileResult.UNKNOWN

        remaining_seconds = await _get_remaining_settling_seconds(call, row)
        await asyncio.sleep(min(remaining_seconds, interval_seconds))
        has_settled = remaining_seconds <= interval_seconds
        interval_seconds *= 2


async def _call_reconcile_hook(call: Invocation, hook: Hook) -> Any:
    """Call the hook with the tool's own retries and backoff."""
    for attempt_number in range(1, call.tool.options.retries + 1):
        try:
            return await call.run_hook("reconcile", hook)
        except HookError:
            await call.sleep_before_retry(attempt_number)
    return await call.run_hook("reconcile", hook)


async def _record_reconciled_result(
    call: Invocation, row: CallAction, result: Any
) -> tuple[CallAction, ReconcileResult]:
    output = await files.store_result_files(call.runtime, row, result)
    if not output:  # False or [] could be the result, but more probably means that the call had no effect.
        cause = f"reconcile returned {output!r}; return the result, or None if the call had no effect"
        return await _record_hook_failure(call, row, cause)
    return await call.runtime.call_states.confirm_effect(row, output), ReconcileResult.ROW_ADVANCED


async def _record_hook_failure(call: Invocation, row: CallAction, cause: str) -> tuple[CallAction, ReconcileResult]:
    row = await call.runtime.call_states.mark_outcome_unknown(row, merge_unknown_outcome(row, cause))
    return row, ReconcileResult.UNKNOWN


async def _get_remaining_settling_seconds(call: Invocation, row: CallAction) -> float:
    """Return the time until the attempt in `row` has been over for both the tool's `timeout` and `settle_seconds`.

    It is measured from `updated_at`, which is never before the end and, unlike `ended_at`, uses the database's clock.
    """
    runtime = call.runtime
    settling_seconds = max(call.tool.options.timeout, runtime.settings.settle_seconds)
    elapsed_time = await runtime.database.get_current_time() - row.updated_at
    return max(0.0, settling_seconds - elapsed_time.total_seconds())


def _is_overdue(row: CallAction) -> bool:
    return row.deadline is not None and get_utc_now() > row.deadline + _OVERDUE_MARGIN
