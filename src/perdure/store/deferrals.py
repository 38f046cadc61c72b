"""Matches deferred calls with the outcomes that are reported for their references, in either order.

Each side inserts its own row before it queries the other's, so at least one of them finds the match.

An outcome never applies to a call that started after it arrived. Both times are on the database's clock.

An outcome can arrive before its call has returned the reference. A call that is no longer waiting therefore takes no
outcome while another call may still return the same reference. The outcome is held until that call returns.
"""

import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from perdure.core.payloads.names import DECIDED_BY_RESULT, IGNORED
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.actions import CallAction, NoteAction, ToolAction, UndoAction
from perdure.store.calls import CallStateMachine
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.outcome_retention import UNMATCHED_OUTCOME_LIFETIME
from perdure.store.schema import HAS_HELD_OUTCOME, IS_UNSETTLED, actions, completions, deferrals
from perdure.store.states import DeferralState


@dataclass(frozen=True)
class _Deferral:
    key: str
    reference: str
    action: str
    root: str
    workflow: str
    owner: str | None  # the owner id of the attempt that returned the reference
    has_uncertain_attempt: bool
    since: datetime
    completion: str | None  # the key of the outcome that was applied
    state: DeferralState
    until: datetime | None
    held_outcome: str | None


# `kept` means that no call can take the outcome yet, and `conflict` that a different outcome was applied.
ReportStatus = Literal["recorded", "duplicate", "conflict", "kept"]


_CLOCK_RESOLUTION = timedelta(milliseconds=1)  # SQLite's


class _Outcome(NamedTuple):
    key: str
    reference: str  # the hash of the reference or, for the result of a poll, the key of the deferral that polled
    content_hash: str
    failed: bool
    received_at: datetime


class Settlement(NamedTuple):
    """A call after its reported outcomes were applied."""

    call: CallAction
    workflow_id: str  # the id of the workflow that made the call
    is_changed: bool
    outcome_hash: str | None  # the `content_hash` of the selected outcome
    held_hashes: frozenset[str] = frozenset()  # the `content_hash` of the outcomes that another call may still claim


class DeferralStore:
    """Stores the references of deferred calls and the reported outcomes, and matches them."""

    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._database = database
        self._ledger = ledger
        self._calls = CallStateMachine(database, ledger)

    async def register_reference(self, call: CallAction, workflow: str) -> CallAction:
        """Index a deferred `call` by its reference, apply any outcome that has arrived, and return the call."""
        reference = compute_digest(call.tenant, call.reference)
        first_start, latest_start = await self._get_attempt_starts(call)
        initial_values = {
            "reference": reference,
            "action": call.key,
            "root": call.root,
            "has_uncertain_attempt": call.has_uncertain_attempt,
        }
        attempt_values = {"workflow": workflow, "owner": call.owner}
        insert = self._database.build_insert(deferrals).values(
            key=_get_deferral_key(call), since=first_start, **initial_values, **attempt_values
        )
        # If a retry returns the same reference, the outcomes of the attempt before it no longer count.
        is_retry = deferrals.c.owner.is_distinct_from(call.owner)
        since = sa.case((is_retry, sa.literal(latest_start, deferrals.c.since.type)), else_=deferrals.c.since)
        await self._database.execute(
            insert.on_conflict_do_update(index_elements=["key"], set_=attempt_values | {"since": since})
        )
        # An earlier call may have taken a result that was for this one, if its hold on that result expired.
        has_result = deferrals.c.state == DeferralState.SUCCEEDED
        for deferral in await self._find_deferrals(deferrals.c.reference == reference, has_result):
            await self._settle_deferral(deferral)
        return await self.apply_reported_outcomes(call)

    async def apply_reported_outcomes(self, call: CallAction) -> CallAction:
        """Apply the outcomes that were reported for the references of `call`, and return the call."""
        for deferral in await self._find_deferrals(deferrals.c.action == call.key):
            await self._settle_deferral(deferral)
        return await self._ledger.require_action(call.key, CallAction)

    async def report_outcome(
        self, tenant: str | None, reference: str, output: Any, *, failed: bool
    ) -> tuple[ReportStatus, list[Settlement]]:
        """Record a result or an error message, and apply it to the calls that have `reference`."""
        reference_hash = compute_digest(tenant, reference)
        content_hash = compute_digest(reference_hash, failed, output)
        await self._insert_outcome(tenant, reference_hash, content_hash, output, failed)

        open_deferrals = await self._find_deferrals(
            deferrals.c.reference == reference_hash, deferrals.c.until.is_(None)
        )
        settlements = []
        for deferral in sorted(open_deferrals, key=lambda deferral: deferral.since):
            if settlement := await self._settle_deferral(deferral):
                settlements.append(settlement)
        if not settlements:
            return "kept", []
        if any(settlement.is_changed and settlement.outcome_hash == content_hash for settlement in settlements):
            return "recorded", settlements
        if settlements[-1].outcome_hash == content_hash:
            return "duplicate", settlements
        return "kept" if content_hash in settlements[-1].held_hashes else "conflict", settlements

    async def release_held_outcomes(self) -> AsyncIterator[Settlement]:
        """Apply the held outcomes that no other call can claim any more, and yield the settlement of each call.

        A hold is cleared only when the iteration resumes, so a settlement is yielded again if its consumer fails.
        """
        for deferral in await self._find_deferrals(sa.and_(HAS_HELD_OUTCOME)):
            settlement = await self._settle_deferral(deferral)
            is_held = bool(settlement and settlement.held_hashes)
            if settlement and (settlement.is_changed or not is_held):
                yield settlement
            if not is_held:
                is_unchanged = (deferrals.c.key == deferral.key) & (deferrals.c.held_outcome == deferral.held_outcome)
                await self._database.execute(deferrals.update().where(is_unchanged).values(held_outcome=None))

    async def report_polled_outcome(self, call: CallAction, output: Any, *, failed: bool) -> CallAction:
        """Record an outcome that the call's `poll` hook returned. It applies to no other call."""
        content_hash = compute_digest(compute_digest(call.tenant, call.reference), failed, output)
        await self._insert_outcome(call.tenant, _get_deferral_key(call), content_hash, output, failed)
        return await self.apply_reported_outcomes(call)

    async def record_manual_outcome(self, call: CallAction, output: Any, *, failed: bool, by: str | None) -> CallAction:
        """Record a provisional outcome that a person has entered. A reported outcome replaces it."""
        if not failed:
            return await self._calls.record_deferred_outcome(call, output, failed=False, decided_by=by)
        attempts = await self._find_deferrals(deferrals.c.action == call.key)
        has_unresolved_attempt = any(
            attempt.owner != call.owner and attempt.state is not DeferralState.FAILED for attempt in attempts
        )
        if has_unresolved_attempt or any(attempt.has_uncertain_attempt for attempt in attempts):
            return await self._mark_outcome_unknown(
                call, f"an earlier attempt may have taken effect, and a later one failed: {output}"
            )
        return await self._calls.record_deferred_outcome(call, _create_error_output(output), failed=True, decided_by=by)

    async def _get_attempt_starts(self, call: CallAction) -> tuple[datetime, datetime]:
        """Return the earliest possible start times of the first and the latest attempt of `call`."""
        waits = await self._ledger.list_waits_for_calls([call]) if call.approval or call.attempts > 1 else []
        decisions = [(wait.ended_at, wait.name) for wait in waits if wait.leads_to_attempt and wait.ended_at]
        first_start = latest_start = call.started_at
        has_run = False
        for decided_at, kind in sorted(decisions):
            has_run = has_run or kind == "unknown_outcome"
            latest_start = decided_at
            if not has_run:
                first_start = decided_at
        offset = await self._get_clock_offset()
        return first_start + offset, latest_start + offset

    async def _get_clock_offset(self) -> timedelta:
        """Return a lower bound of the database's clock minus this process's, or zero if it is not measurable."""
        sent_at = get_utc_now()
        database_time = await self._database.get_current_time()
        received_at = get_utc_now()
        if sent_at - _CLOCK_RESOLUTION <= database_time <= received_at:
            return timedelta(0)
        return database_time - received_at

    async def _insert_outcome(
        self, tenant: str | None, reference: str, content_hash: str, output: Any, failed: bool
    ) -> None:
        insert = self._database.build_insert(completions).values(
            key=uuid.uuid4().hex,
            reference=reference,
            content_hash=content_hash,
            failed=failed,
            output=output,
            received_at=self._database.current_timestamp,
            tenant_hash=compute_digest(tenant),
        )
        await self._database.execute(insert.on_conflict_do_nothing())

    async def _settle_deferral(self, deferral: _Deferral) -> Settlement | None:
        """Select the outcome for `deferral`, and apply it to the call. This is idempotent.

        The first result is selected even if an error preceded it, because the ledger must record every effect.
        """
        if not isinstance(call := await self._ledger.get_action(deferral.action), CallAction):
            return None
        # Read the unregistered calls before the other deferrals, so that a call that registers in between is seen.
        contested_since = await self._get_contested_since(deferral, call)
        outcomes, ambiguous_keys = await self._get_outcomes(deferral, call)
        held_outcomes = [outcome for outcome in outcomes if _is_contested(outcome, deferral, contested_since)]
        latest_outcome = max(held_outcomes, key=lambda outcome: outcome.received_at, default=None)
        if latest_outcome and latest_outcome.key != deferral.held_outcome:
            update = deferrals.update().where(deferrals.c.key == deferral.key)
            await self._database.execute(update.values(held_outcome=latest_outcome.key))

        uncontested_outcomes = [outcome for outcome in outcomes if outcome not in held_outcomes]
        settlement = await self._apply_best_outcome(deferral, call, uncontested_outcomes, ambiguous_keys)
        return settlement and settlement._replace(
            held_hashes=frozenset(outcome.content_hash for outcome in held_outcomes)
        )

    async def _get_contested_since(self, deferral: _Deferral, call: CallAction) -> datetime | None:
        """Return the earliest start of another call that may still register the reference of `deferral`.

        Return None if there is no such call, or if `call` is still waiting and would share the outcome with it.
        """
        if call.status == "deferred":
            return None
        now = get_utc_now()
        is_registered = sa.exists().where(
            deferrals.c.action == actions.c.key, deferrals.c.owner.is_not_distinct_from(actions.c.owner)
        )
        candidates: list[CallAction] = await self._ledger.find_actions(
            actions.c.tenant == call.tenant,
            actions.c.key != call.key,
            actions.c.kind.in_((ToolAction.kind, UndoAction.kind)),
            sa.and_(IS_UNSETTLED),
            actions.c.started_at > now - UNMATCHED_OUTCOME_LIFETIME,
            actions.c.updated_at >= deferral.since,
            ~is_registered,
        )
        start_times = [
            other_call.started_at for other_call in candidates if _may_return_reference(other_call, call, deferral, now)
        ]
        return min(start_times) + await self._get_clock_offset() if start_times else None

    async def _apply_best_outcome(
        self, deferral: _Deferral, call: CallAction, outcomes: list[_Outcome], ambiguous_keys: set[str]
    ) -> Settlement | None:
        """Apply the best of `outcomes` to `call`, and record those that differ from it as conflicts."""
        if not outcomes:
            return Settlement(call, deferral.workflow, False, None)
        selected_outcome = min(
            outcomes, key=lambda outcome: (outcome.key in ambiguous_keys, outcome.failed, outcome.received_at)
        )
        if selected_outcome.key in ambiguous_keys and call.effect != "read":
            kind = "an error" if selected_outcome.failed else "a result"
            cause = f"{kind} came that an earlier call with this reference had too, so it may be that one's again"
            call = await self._mark_outcome_unknown(call, cause)
            return Settlement(call, deferral.workflow, False, selected_outcome.content_hash)

        is_changed = await self._assign_outcome(deferral, selected_outcome)
        attempts = {attempt.key: attempt for attempt in await self._find_deferrals(deferrals.c.action == call.key)}
        updated_deferral = attempts.pop(deferral.key, None)
        if updated_deferral and updated_deferral.completion:
            if updated_deferral.state is DeferralState.FAILED and not selected_outcome.failed:
                # A concurrent writer assigned an earlier error, which this result must replace.
                return await self._settle_deferral(updated_deferral)
            call = await self._apply_outcome(call, updated_deferral, list(attempts.values()), is_changed)

        conflicts = {
            outcome.content_hash: outcome
            for outcome in outcomes
            if outcome.content_hash != selected_outcome.content_hash
        }
        for conflict in conflicts.values():
            await self._record_conflict(call, conflict)
        return Settlement(call, deferral.workflow, is_changed, selected_outcome.content_hash)

    async def _assign_outcome(self, deferral: _Deferral, outcome: _Outcome) -> bool:
        """Compare and set the outcome of `deferral`, and return whether its state changed."""
        new_state = DeferralState.FAILED if outcome.failed else DeferralState.SUCCEEDED
        if deferral.state is new_state:
            return False
        conditions = deferrals.c.key == deferral.key, deferrals.c.completion.is_not_distinct_from(deferral.completion)
        update = deferrals.update().where(*conditions).values(completion=outcome.key, state=new_state)
        return bool(await self._database.execute(update.returning(deferrals.c.key)))

    async def _get_outcomes(self, deferral: _Deferral, call: CallAction) -> tuple[list[_Outcome], set[str]]:
        """Return the outcomes for `call`, and the keys of those that may be redeliveries of an earlier call's.

        If several calls have had the reference, an outcome is for the last one that had started. Earlier calls that are
        still waiting share it.
        """
        columns = (completions.c[name] for name in _Outcome._fields)
        query = sa.select(*columns).where(completions.c.reference.in_([deferral.reference, deferral.key]))
        outcomes = [_Outcome(*row) for row in await self._database.execute(query)]
        polled_outcomes = [outcome for outcome in outcomes if outcome.reference == deferral.key]
        reported_outcomes = [outcome for outcome in outcomes if outcome.reference != deferral.key]
        if not reported_outcomes:
            return polled_outcomes, set()

        other_deferrals = await self._find_deferrals(
            deferrals.c.reference == deferral.reference, deferrals.c.action != deferral.action
        )
        later_starts = sorted(
            other_deferral.since for other_deferral in other_deferrals if other_deferral.since > deferral.since
        )
        can_share = not polled_outcomes and (call.status == "deferred" or deferral.completion is not None)
        eligible_outcomes = [outcome for outcome in reported_outcomes if _is_eligible(outcome, deferral)]
        for period_end in [*later_starts, None]:
            matching_outcomes = [
                outcome for outcome in eligible_outcomes if period_end is None or outcome.received_at < period_end
            ]
            if matching_outcomes or not can_share:
                break
        if not (matching_outcomes and other_deferrals):
            return [*polled_outcomes, *matching_outcomes], set()
        ambiguous_hashes = await self._get_ambiguous_hashes(deferral, call, reported_outcomes, other_deferrals)
        return [*polled_outcomes, *matching_outcomes], {
            outcome.key for outcome in matching_outcomes if outcome.content_hash in ambiguous_hashes
        }

    async def _get_ambiguous_hashes(
        self, deferral: _Deferral, call: CallAction, reported_outcomes: list[_Outcome], other_deferrals: list[_Deferral]
    ) -> set[str]:
        """Return the `content_hash` of the earlier calls' outcomes that are ambiguous if they are redelivered.

        These are errors and other users' results. Two calls of one user can legitimately have equal results.
        """
        earlier_deferrals = [candidate for candidate in other_deferrals if candidate.since < deferral.since]
        if not earlier_deferrals:
            return set()
        earliest_start = min(earlier_deferral.since for earlier_deferral in earlier_deferrals)
        calls = await self._ledger.get_actions([earlier_deferral.action for earlier_deferral in earlier_deferrals])
        has_other_user = any(earlier_call.user != call.user for earlier_call in calls.values())
        return {
            outcome.content_hash
            for outcome in reported_outcomes
            if earliest_start <= outcome.received_at < deferral.since and (outcome.failed or has_other_user)
        }

    async def _apply_outcome(
        self, call: CallAction, deferral: _Deferral, other_attempts: list[_Deferral], is_changed: bool
    ) -> CallAction:
        """Write the outcome of `deferral` to `call`, taking the deferrals of its `other_attempts` into account."""
        output = await self._load_output(deferral.completion)
        is_latest = call.owner == deferral.owner
        # A reported outcome replaces a provisional one, and therefore also its `decided_by`.
        is_provisional = call.status != "deferred" and call.has_decided_outcome
        decision_values = {"decided_by": DECIDED_BY_RESULT} if is_changed and is_provisional else {}
        other_states = {attempt.state for attempt in other_attempts}

        if deferral.state is not DeferralState.FAILED:
            has_other_result = call.status in ("succeeded", "undone") and (
                not is_latest or DeferralState.SUCCEEDED in other_states
            )
            if is_changed and has_other_result and call.effect == "once":
                await self._calls.record_repeat(replace(call, owner=deferral.key), output)
                return call
            return await self._calls.record_deferred_outcome(
                call, output, failed=False, overrides_decision=is_changed and is_latest, **decision_values
            )

        # An error proves that the call had no effect only if every attempt has failed.
        attempts = [deferral, *other_attempts]
        is_latest_registered = any(attempt.owner == call.owner for attempt in attempts)
        if other_states - {DeferralState.FAILED} or not is_latest_registered:
            return call
        if any(attempt.has_uncertain_attempt for attempt in attempts):
            return await self._mark_outcome_unknown(
                call, f"an earlier attempt may have taken effect, and a later one failed: {output}"
            )
        return await self._calls.record_deferred_outcome(
            call, _create_error_output(output), failed=True, overrides_decision=is_changed, **decision_values
        )

    async def _mark_outcome_unknown(self, call: CallAction, cause: str) -> CallAction:
        if call.status != "deferred":
            return call
        return await self._calls.mark_outcome_unknown(call, call.output | {"cause": cause})

    async def _record_conflict(self, call: CallAction, outcome: _Outcome) -> None:
        """Record `outcome`, which differs from the selected outcome, as a note for operators."""
        owner_values: dict[str, Any] = {
            name: getattr(call, name) for name in ("task", "root", "path", "user", "tenant")
        }
        output = {"error" if outcome.failed else "result": await self._load_output(outcome.key)}
        key = compute_digest(call.key, outcome.content_hash)
        await self._ledger.record_action(
            NoteAction(key=key, name=IGNORED, parent=call.key, output=output, **owner_values)
        )

    async def _load_output(self, key: str | None) -> Any:
        rows = await self._database.execute(sa.select(completions.c.output).where(completions.c.key == key))
        return rows[0][0] if rows else None

    async def _find_deferrals(self, *conditions: sa.ColumnElement[bool]) -> list[_Deferral]:
        return [_Deferral(*row) for row in await self._database.execute(sa.select(deferrals).where(*conditions))]


def _create_error_output(message: Any) -> dict[str, Any]:
    return {"error": "tool_error", "message": message}


def _get_deferral_key(call: CallAction) -> str:
    """Return the key of the deferral for the current reference of `call`."""
    return compute_digest(call.key, compute_digest(call.tenant, call.reference))


def _may_return_reference(other_call: CallAction, call: CallAction, deferral: _Deferral, now: datetime) -> bool:
    """Return whether `other_call`, whose attempt has no deferral yet, may register the reference of `call`."""
    if other_call.status == "deferred":
        return compute_digest(other_call.tenant, other_call.reference) == deferral.reference
    is_running = other_call.ended_at is None and other_call.deadline is not None and other_call.deadline > now
    may_be_retried = other_call.name == call.name and not other_call.is_abandoned
    return is_running or may_be_retried


def _is_contested(outcome: _Outcome, deferral: _Deferral, contested_since: datetime | None) -> bool:
    is_assigned = outcome.key == deferral.completion or outcome.reference == deferral.key
    return contested_since is not None and not is_assigned and outcome.received_at >= contested_since


def _is_eligible(outcome: _Outcome, deferral: _Deferral) -> bool:
    if outcome.key == deferral.completion and not outcome.failed:  # Release 0.2.0 let a call take an older result.
        return True
    return deferral.since <= outcome.received_at and (deferral.until is None or outcome.received_at < deferral.until)
