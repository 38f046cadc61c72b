"""Runs the calls whose side effects are outside Perdure's database: those with the effect `idempotent` or `once`.

Each attempt claims the call's ledger row before it starts. The row then records which worker runs the attempt (`owner`)
and whether it has stopped (`ended_at`), so any worker can distinguish a slow call from one whose outcome is unknown.
`store/calls.py` defines the row's state transitions, and `reconciliation.py` resolves an unknown outcome.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from perdure.core.errors import ToolError
from perdure.core.logging import log
from perdure.core.utils.clock import get_utc_now
from perdure.store.actions import CallAction
from perdure.tools import files
from perdure.tools.execution.fencing import run_fenced
from perdure.tools.execution.reconciliation import (
    AttemptMonitor,
    ReconcileResult,
    get_unknown_cause,
    merge_unknown_outcome,
    reconcile_call,
)
from perdure.tools.invocation import Invocation, ToolRunner, create_error_output

_DEADLINE_CHECK_SECONDS = 1  # how often a running attempt checks whether an operator has interrupted it


@dataclass(frozen=True)
class _PreviousAttempt:
    """What is known about the attempt before the one that is about to claim the call."""

    # The output that says why it may have taken effect, or None if there was no such attempt.
    unknown_output: dict[str, Any] | None = None
    # Whether `reconcile` has established that it had no effect.
    had_no_effect: bool = False


class ClaimedCall:
    """Runs the attempts of one call, each under a claim in the ledger.

    `on_late_result` is called with the row if a result arrives after a person may have been asked about the outcome.
    """

    def __init__(self, call: Invocation, on_late_result: Callable[[CallAction], Awaitable[None]]) -> None:
        self._call = call
        self._on_late_result = on_late_result
        self._call_states = call.runtime.call_states
        self._ledger = call.runtime.ledger
        self._lease = call.runtime.lease
        self._monitor = AttemptMonitor(call.runtime)

    async def run_to_outcome(
        self, row: CallAction | None, *, is_manual_retry: bool = False, is_cancelling: bool = False
    ) -> CallAction:
        """Run or await attempts until the tool has returned, or the outcome is recorded as failed or unknown.

        Args:
            row: The call's ledger row, or None if it has none yet.
            is_manual_retry: A person has chosen to retry a call whose outcome is unknown.
            is_cancelling: The call is being cancelled, so it is not retried.
        """
        if row and is_manual_retry:
            row = await self._run_manual_retry(row)
        elif row is None or row.status == "pending":
            row = await self._run_attempt(row)

        call = self._call
        while not row.has_returned:
            if row.status == "executing":
                row = await self._monitor.wait_while_executing(row)
            if row.has_returned:
                break

            may_retry = row.attempts <= call.tool.options.retries and not is_cancelling and not call.fatal_error
            if call.action.effect == "idempotent" and may_retry:
                await call.sleep_before_retry(row.attempts)
                row = await self._run_attempt(row)
                continue

            row, reconcile_result = await reconcile_call(call, row)
            if reconcile_result is ReconcileResult.UNKNOWN:
                return await self._monitor.mark_unknown_if_executing(row)
            if reconcile_result is ReconcileResult.NO_EFFECT and may_retry:
                row = await self._run_attempt(row, had_no_effect=True)
            elif reconcile_result is ReconcileResult.NO_EFFECT:
                row = await self._record_no_effect(row, is_cancelling)
        return row

    async def _run_manual_retry(self, row: CallAction) -> CallAction:
        """Run the attempt that a person has requested. A `once` call first waits for its running attempt to end."""
        if self._call.action.effect != "once" or not await self._monitor.is_running(row):
            return await self._run_attempt(row)

        owner = row.owner
        row = await self._monitor.wait_while_running(row)
        if row.has_returned or row.owner != owner:
            return row

        # The person decided before the attempt ended, so it may have taken effect since.
        row, reconcile_result = await reconcile_call(self._call, row)
        if reconcile_result is ReconcileResult.ROW_ADVANCED or row.has_returned or row.owner != owner:
            return row
        return await self._run_attempt(row, had_no_effect=reconcile_result is ReconcileResult.NO_EFFECT)

    async def _run_attempt(self, row: CallAction | None, *, had_no_effect: bool = False) -> CallAction:
        """Claim the call and run it. Return when it ends or times out, or immediately if another attempt has the claim.

        `had_no_effect` means that `reconcile` has established that the previous attempt had no effect.
        """
        previous_attempt = _PreviousAttempt(had_no_effect=had_no_effect)
        if row and row.status != "pending" and not had_no_effect:
            unknown_output = merge_unknown_outcome(row, get_unknown_cause(row))
            if not await self._monitor.has_ended(row):
                unknown_output["overlapped"] = True
            previous_attempt = _PreviousAttempt(unknown_output)

        async with AsyncExitStack() as resources:
            run_tool = await self._call.acquire_resources(resources)
            timeout_future: asyncio.Future[CallAction] = asyncio.get_running_loop().create_future()
            # Run in the background, because cancelling the activity must neither interrupt a write nor lose its result.
            attempt_task = self._call.runtime.run_in_background(
                self._claim_and_execute(row, previous_attempt, run_tool, resources.pop_all(), timeout_future)
            )
        await asyncio.wait([timeout_future, attempt_task], return_when=asyncio.FIRST_COMPLETED)
        return attempt_task.result() if attempt_task.done() else timeout_future.result()

    async def _claim_and_execute(
        self,
        row: CallAction | None,
        previous_attempt: _PreviousAttempt,
        run_tool: ToolRunner,
        resources: AsyncExitStack,
        timeout_future: asyncio.Future[CallAction],
    ) -> CallAction:
        """Claim, execute and record one attempt, and then release `resources`.

        If the attempt times out, `timeout_future` receives the row with its unknown outcome, and the attempt continues.
        """
        async with resources:
            await self._lease.wait_until_fresh()
            owner = self._lease.create_owner_id()
            claimed_at = time.monotonic()
            row = await self._claim_row(row, owner, previous_attempt)
            if row.owner == owner and not self._lease.is_held_since(since=claimed_at):
                # This worker froze after claiming, so another worker may have taken over the call.
                await self._lease.wait_until_fresh()
                row = await self._call_states.renew_claim(row)
            if row.owner != owner or row.has_returned:
                return row

            tool_task = asyncio.ensure_future(_capture_result_or_error(self._add_fencing(run_tool, row)))
            try:
                await self._wait_for_tool(row, tool_task, timeout_future)
            except asyncio.CancelledError:
                tool_task.cancel()
                raise
            result, error = tool_task.result()
            row = await self._record_result(row, result) if error is None else await self._record_error(row, error)

        # After a timeout or a gap in this worker's lease, a person may have been asked about the outcome.
        if row.has_returned and (timeout_future.done() or not self._lease.is_held_since(since=claimed_at)):
            await self._on_late_result(row)
        return row

    async def _claim_row(self, row: CallAction | None, owner: str, previous_attempt: _PreviousAttempt) -> CallAction:
        """Try to claim the call for `owner`, and return the row, whose `owner` shows which attempt has the claim."""
        call = self._call
        grace_seconds = max(call.timeout, call.runtime.settings.lease_seconds)
        deadline = get_utc_now() + timedelta(seconds=call.timeout + grace_seconds)
        return await self._call_states.claim_attempt(
            replace(call.action, owner=owner, deadline=deadline),
            row,
            business_keys=call.business_keys,
            unknown_output=previous_attempt.unknown_output,
            had_no_effect=previous_attempt.had_no_effect,
        )

    def _add_fencing(self, run_tool: ToolRunner, row: CallAction) -> ToolRunner:
        """Make an async `once` tool pause after any gap in this worker's lease, until its claim is confirmed."""
        call = self._call
        runs_on_event_loop = call.is_async and not (call.tool.options.process or call.tool.activity_name)
        if call.action.effect != "once" or not runs_on_event_loop:
            return run_tool
        confirmed_at = time.monotonic()

        def has_lease_gap() -> bool:
            return not self._lease.is_held_since(since=confirmed_at)

        async def confirm_claim() -> bool:
            nonlocal confirmed_at
            await self._lease.wait_until_fresh()
            renewal_started_at = time.monotonic()
            current_row = await self._call_states.renew_claim(row)
            confirmed_at = renewal_started_at
            return current_row.owner == row.owner and current_row.status not in ("failed", "cancelled")

        return lambda: run_fenced(run_tool(), has_lease_gap, confirm_claim)

    async def _wait_for_tool(
        self, row: CallAction, tool_task: asyncio.Future[Any], timeout_future: asyncio.Future[CallAction]
    ) -> None:
        """Wait for `tool_task`, and report its timeout or interruption through `timeout_future`.

        After its timeout the tool continues until the row's deadline, because a late result is better than a guess.
        An operator interrupts the call by moving that deadline forward.
        """
        timeout_at = time.monotonic() + self._call.timeout
        while True:
            wait_seconds: float = _DEADLINE_CHECK_SECONDS
            if not timeout_future.done():
                wait_seconds = min(wait_seconds, max(0, timeout_at - time.monotonic()))
            await asyncio.wait([tool_task], timeout=wait_seconds)
            if tool_task.done():
                return

            current_row = await self._ledger.require_action(row.key, CallAction)
            is_past_deadline = bool(current_row.deadline and current_row.deadline <= get_utc_now())
            has_timed_out = time.monotonic() >= timeout_at
            if not timeout_future.done() and (is_past_deadline or has_timed_out):
                cause = self._call.handle_error(TimeoutError()) if has_timed_out else "an operator interrupted it"
                unknown_row = await self._call_states.mark_outcome_unknown(row, merge_unknown_outcome(row, cause))
                timeout_future.set_result(unknown_row)
            if is_past_deadline and self._call.is_async:  # A thread cannot be cancelled.
                tool_task.cancel()

    async def _record_result(self, row: CallAction, result: Any) -> CallAction:
        """Record the result of this attempt, which may be a `Deferred`."""
        call = self._call
        output = await files.store_result_files(call.runtime, row, result)
        # `repeat_row` exists if another attempt has replaced this one, so that the effect may have happened twice.
        final_row, repeat_row = await self._call_states.record_result(row, output)

        if repeat_row and repeat_row.status == "deferred":
            await call.runtime.deferrals.register_reference(repeat_row, call.workflow_id)
        if final_row.status == "deferred":
            final_row = await call.runtime.deferrals.register_reference(final_row, call.workflow_id)
        if repeat_row:
            log.error("a call that was given up has taken effect", task_id=call.ctx.task_id, tool=row.name)
        return final_row

    async def _record_error(self, row: CallAction, error: BaseException) -> CallAction:
        """Record the error of this attempt. Only a `ToolError` proves that the attempt had no effect.

        `row` is as this attempt claimed it, so it has an output only if an earlier attempt may have taken effect.
        """
        if isinstance(error, ToolError) and row.output is None:
            output = create_error_output("tool_error", str(error))
            return await self._call_states.record_no_effect(row, output, reported_by_owner=True)

        if isinstance(error, ToolError):
            first_cause = row.first_cause or get_unknown_cause(row)
            output = merge_unknown_outcome(row, f"{first_cause}; a later attempt was refused: {error}")
            output["first_cause"] = first_cause
            return await self._call_states.mark_outcome_unknown(row, output, stopped_at=get_utc_now())

        if isinstance(error, asyncio.CancelledError):  # The reason for the cancellation is already recorded.
            current_row = await self._ledger.require_action(row.key, CallAction)
            output = merge_unknown_outcome(row, get_unknown_cause(current_row))
            return await self._call_states.mark_outcome_unknown(row, output, stopped_at=get_utc_now())

        output = merge_unknown_outcome(row, self._call.handle_error(error))
        return await self._call_states.mark_outcome_unknown(
            row, output, stopped_at=get_utc_now(), metadata=self._call.action.metadata
        )

    async def _record_no_effect(self, row: CallAction, is_cancelling: bool) -> CallAction:
        error_kind = "cancelled" if is_cancelling else "failed"
        output = create_error_output(error_kind, f"The call did not take effect: {get_unknown_cause(row)}")
        return await self._call_states.record_no_effect(row, output, cancelled=is_cancelling)


async def _capture_result_or_error(run_tool: ToolRunner) -> tuple[Any, BaseException | None]:
    """Run the tool, and return even `SystemExit` or a cancellation as a value, so that it can be recorded."""
    try:
        return await run_tool(), None
    except BaseException as error:
        return None, error
