"""The state machine of a tool call, across attempts, undos, resets and versions. No other module updates a call's row.

    (no row) ─► pending ─► executing ◄─► unknown        `pending` waits for a person. `executing` has an owner.
                 │  ▲           │           │           `unknown` may have taken effect, or may do so later.
                 │  │ reset     ├───────────┤
                 ▼  │           ▼           ▼
          failed, cancelled ─► succeeded ─► undone      Only a late result leads from `failed` to `succeeded`.

- `failed` and `cancelled` mean that no attempt took effect. One attempt's failure proves that only if no earlier
  attempt has an unknown outcome. After an unknown outcome, `output` keeps its cause through all later attempts.
- If a tool returns `Deferred`, its call becomes `deferred` instead of `succeeded`. It becomes `succeeded` or `failed`
  when its outcome is reported, or `unknown` at its deadline. See `deferrals.py`.
- A result is recorded however late it arrives, and replaces a provisional outcome.
- `undone` is final. A task that has an undone call cannot resume: see `has_been_undone`.
- `version` is the tool version that ran. The arguments remain those written for `arguments_version`, unless a person
  or middleware replaces them before the call starts.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from perdure.app.results import Deferred
from perdure.core.payloads.base import ActionStatus
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store import business_keys
from perdure.store.action_metadata import CallMetadata
from perdure.store.actions import UNSETTLED_STATUSES, CallAction, UndoAction
from perdure.store.business_keys import ClaimConflictError
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.schema import actions
from perdure.store.states import MiddlewareState
from perdure.store.tasks import TaskRecord, TaskStore

# For each status, the statuses that can lead to it.
_PREVIOUS_STATUSES: dict[ActionStatus, tuple[ActionStatus, ...]] = {
    "pending": ("cancelled",),
    "executing": ("pending", "executing", "unknown"),
    "deferred": ("pending", "executing", "unknown", "failed", "cancelled"),
    "unknown": UNSETTLED_STATUSES,
    "failed": ("pending", *UNSETTLED_STATUSES),
    "cancelled": ("pending", *UNSETTLED_STATUSES),
    "succeeded": ("pending", *UNSETTLED_STATUSES, "failed", "cancelled"),
    "undone": ("succeeded",),
}
_IS_UNSETTLED = actions.c.status.in_(("executing", "unknown"))
_WITHHELD_MESSAGE = "The call succeeded. Its result has not been checked yet, so it is not shown."
# If the call has result middleware, it must process each new error, even if it has processed an earlier one.
_MIDDLEWARE_STATE_AFTER_ERROR = sa.case((actions.c.middleware_state.is_not(None), sa.true()))
_IS_WITHHELD = actions.c.middleware_state == MiddlewareState.PENDING
_IS_PENDING = actions.c.status == "pending"
SCHEDULED_UNDO = "scheduled undo"  # the stored name of the note that schedules a call's undo
# Matches the rows whose `parent` has an undo that is scheduled, running or complete.
_UNDOES_PARENT = sa.or_(
    (actions.c.kind == "undo") & actions.c.status.not_in(("failed", "cancelled")),
    (actions.c.kind == "note") & (actions.c.name == SCHEDULED_UNDO),
)


class CallStateMachine:
    """The transitions of a call's row.

    Each method is a compare-and-set, and returns the current row whether or not the update applied.
    """

    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._database = database
        self._ledger = ledger

    async def record_pending(self, call: CallAction) -> CallAction:
        """Record `call` as pending, unless it already has a row."""
        return await self._ledger.record_action(replace(call, status="pending"))

    async def update_pending(self, call: CallAction, row: CallAction) -> CallAction:
        """Update a pending call's approvals, arguments and deadline, unless its owner differs from that of `row`."""
        values = {"owner": call.owner, "deadline": call.deadline, **_get_prepared_values(call)}
        return await self._update_row(row.key, _IS_PENDING, *_match_same_claim(row), **values)

    async def finish_unclaimed(self, call: CallAction) -> CallAction:
        """Finish a call that needed no claim, because it was refused, answered by a person, or safe to repeat."""
        call = replace(call, **_get_result_values(call, call.output)) if call.status == "succeeded" else call
        if (recorded_row := await self._ledger.record_action(call)).status == "pending":
            final_values = {
                name: getattr(call, name) for name in ("output", "raw", "attempts", "owner", "decided_by", "effect")
            }
            return await self._transition_status(
                call.key, call.status, _IS_PENDING, **final_values, **_get_prepared_values(call)
            )
        return await self.complete_undo(recorded_row)

    async def reopen_cancelled(self, row: CallAction) -> CallAction:
        """Make a cancelled call pending again, after a reset has resumed its task."""
        return await self._transition_status(row.key, "pending", ended_at=None, deadline=None)

    async def claim_attempt(
        self,
        call: CallAction,
        row: CallAction | None,
        *,
        business_keys: Sequence[str],
        unknown_output: Any = None,
        had_no_effect: bool = False,
    ) -> CallAction:
        """Start an attempt with the `owner` and `deadline` of `call`.

        Args:
            call: The prepared call.
            row: The call's row as it was last read, or None if it has none.
            business_keys: The keys to acquire in the same transaction.
            unknown_output: Describes why an earlier attempt may have taken effect.
            had_no_effect: The earlier attempt is known to have had no effect. The claim then fails if that attempt's
                worker has renewed its claim since `row` was read.

        Raises:
            ClaimConflictError: Another call holds one of `business_keys`, or is an equal write.
        """
        if row is None:
            return await self._ledger.record_action(replace(call, status="executing"), business_keys=business_keys)
        claim_values: dict[str, Any] = {
            "owner": call.owner,
            "deadline": call.deadline,
            "effect": call.effect,
            **_get_prepared_values(call),
        }
        claim_values |= {"decided_by": call.decided_by or row.decided_by, "output": unknown_output, "ended_at": None}
        claim_values["attempts"] = 1 if row.status == "pending" else row.attempts + 1
        return await self._transition_status(
            row.key,
            "executing",
            *_match_same_claim(row, check_deadline=had_no_effect),
            business_keys=business_keys,
            **claim_values,
        )

    async def renew_claim(self, row: CallAction) -> CallAction:
        """Renew the claim of an owner whose lease expired temporarily.

        This changes the deadline by a millisecond, so a worker that acts on the expiry fails its compare-and-set.
        """
        current_row = await self._ledger.require_action(row.key, CallAction)
        new_deadline = (current_row.deadline or get_utc_now()) + timedelta(milliseconds=1)
        return await self._update_row(row.key, _IS_UNSETTLED, *_match_same_claim(row), deadline=new_deadline)

    async def interrupt_attempt(self, row: CallAction, by: str) -> CallAction:
        """Set the deadline to the current time, which makes the owner stop the call if it can."""
        return await self._update_row(row.key, deadline=get_utc_now(), decided_by=by)

    async def mark_outcome_unknown(
        self,
        row: CallAction,
        output: Any,
        *,
        stopped_at: datetime | None = None,
        metadata: CallMetadata | None = None,
        **extra_values: Any,
    ) -> CallAction:
        """Record that the attempt's outcome is unknown. Pass `stopped_at` if it is known to have stopped running."""
        if metadata is not None:
            extra_values["message"] = metadata.to_payload() or None
        end_values = {"ended_at": stopped_at} if stopped_at else {}
        return await self._transition_status(
            row.key,
            "unknown",
            *_match_same_claim(row),
            output=output,
            middleware_state=_MIDDLEWARE_STATE_AFTER_ERROR,
            **end_values,
            **extra_values,
        )

    async def abandon_call(self, row: CallAction, by: str | None, reason: str | None) -> CallAction:
        """Record that a person or the deadline has left the outcome unknown. The model is shown `reason`."""
        values = {"output": (row.output or {}) | {"reason": reason}} if reason else {}
        return await self._update_row(
            row.key, actions.c.status == "unknown", *_match_same_claim(row), decided_by=by, **values
        )

    async def record_no_effect(
        self,
        row: CallAction,
        output: Any,
        *,
        cancelled: bool = False,
        reported_by_owner: bool = False,
        **extra_values: Any,
    ) -> CallAction:
        """Record that no attempt took effect.

        Unless `reported_by_owner` is true, the update is skipped if the owner has renewed its claim since `row` was
        read.
        """
        status: ActionStatus = "cancelled" if cancelled else "failed"
        return await self._transition_status(
            row.key,
            status,
            *_match_same_claim(row, check_deadline=not reported_by_owner),
            output=output,
            **extra_values,
        )

    async def confirm_effect(self, row: CallAction, output: Any, *, by: str | None = None) -> CallAction:
        """Record that the call took effect, according to `reconcile` or to the person `by`."""
        decision_values: dict[str, Any] = {"decided_by": by} if by else {}
        values = _get_result_values(row, output)
        return await self._transition_status(row.key, values.pop("status"), _IS_UNSETTLED, **values, **decision_values)

    async def record_result(self, row: CallAction, output: Any) -> tuple[CallAction, CallAction | None]:
        """Record an attempt's result, and return the call's row and the row of a repeated effect, if there is one.

        If a later attempt has superseded this one, the result is recorded in a separate row.
        """
        # Any attempt at an idempotent call may record the result, since all of them together have one effect.
        owner_conditions = [] if row.effect == "idempotent" else _match_same_claim(row)
        has_uncertain_attempt = bool(owner_conditions) and row.output is not None and not row.reference
        values = _get_result_values(row, output, has_uncertain_attempt=has_uncertain_attempt)
        final_row = await self._transition_status(row.key, values.pop("status"), *owner_conditions, **values)
        # The late result of an earlier attempt may have arrived while this attempt ran.
        has_other_result = (
            output.reference != row.reference if isinstance(output, Deferred) else final_row.result != output
        )
        is_superseded = final_row.owner != row.owner or (row.reference and final_row.is_finished and has_other_result)
        return final_row, await self.record_repeat(row, output) if owner_conditions and is_superseded else None

    async def record_repeat(self, row: CallAction, output: Any) -> CallAction:
        """Record that the attempt of `row.owner` took effect in addition to another attempt at the same call."""
        repeat_row = replace(row, key=compute_digest(row.key, row.owner), **_get_result_values(row, output))
        if row.is_counted_write:  # Its index belongs to the other attempt.
            repeat_row = replace(repeat_row, requested_digest=None, write_digest=row.root, write_index=None)
        return await self._ledger.record_action(repeat_row)

    async def record_deferred_outcome(
        self, row: CallAction, output: Any, *, failed: bool, overrides_decision: bool = False, **extra_values: Any
    ) -> CallAction:
        """Record the outcome that was reported for a deferred call.

        With `overrides_decision`, it also replaces a result that a person has entered.
        """
        values = (
            {"status": "failed", "output": output, "raw": None, "middleware_state": _MIDDLEWARE_STATE_AFTER_ERROR}
            if failed
            else _get_result_values(row, output)
        )
        replaceable_statuses = (*_PREVIOUS_STATUSES[values["status"]], *(["succeeded"] if overrides_decision else []))
        return await self.complete_undo(
            await self._update_row(row.key, actions.c.status.in_(replaceable_statuses), **values, **extra_values)
        )

    async def release_result(self, row: CallAction, output: Any, *, failed: bool = False) -> CallAction:
        """Replace a withheld result with `output`, which is what middleware returned."""
        status = "failed" if failed else "succeeded"
        values = {"status": status, "output": output, "middleware_state": MiddlewareState.APPLIED}
        values |= {"raw": None if output == row.raw else row.raw, "ended_at": actions.c.ended_at}
        return await self._update_row(row.key, _IS_WITHHELD, actions.c.status == "succeeded", **values)

    async def release_error(self, row: CallAction, output: Any) -> CallAction:
        """Replace a withheld error with `output`, which is what middleware returned."""
        is_unchanged = (_IS_WITHHELD, actions.c.status == row.status, *_match_same_claim(row))
        values = {
            "status": row.status,
            "output": output,
            "middleware_state": MiddlewareState.APPLIED,
            "ended_at": actions.c.ended_at,
        }
        return await self._update_row(row.key, *is_unchanged, **values)

    def begin_transactional_call(
        self, connection: sa.Connection, call: CallAction, attempt: int, keys: Sequence[str]
    ) -> bool:
        """Lock the row of a transactional call. A concurrent attempt blocks, and then gets False."""
        connection.execute(self._ledger.insert_statement, vars(replace(call, status="pending")))
        update = sa.update(actions).where(actions.c.key == call.key, _IS_PENDING)
        if not connection.execute(update.values(attempts=attempt)).rowcount:
            if not connection.scalar(sa.select(actions.c.key).where(actions.c.key == call.key)):
                raise ClaimConflictError  # An equal write has the same index.
            return False
        business_keys.acquire_keys(self._database, connection, keys, call.key)
        return True

    def finish_transactional_call(self, connection: sa.Connection, call: CallAction, output: Any) -> None:
        """Record the result of `call` in the tool's own transaction."""
        final_values = {
            "decided_by": call.decided_by,
            **_get_prepared_values(call),
            **_get_result_values(call, output),
            "ended_at": get_utc_now(),
        }
        update = sa.update(actions).where(actions.c.key == call.key)
        connection.execute(update.values(**final_values, updated_at=self._database.current_timestamp))

    async def complete_undo(self, row: CallAction) -> CallAction:
        """If `row` is a successful undo, mark its call as undone. This is idempotent."""
        if isinstance(row, UndoAction) and row.status == "succeeded" and row.parent:
            await self._transition_status(row.parent, "undone", ended_at=actions.c.ended_at)
        return row

    async def has_been_undone(self, task: TaskRecord) -> bool:
        """Return whether an undo has started or is scheduled in `task` or one of its members.

        A member's own rollback does not count, because the member has reported it to its team.
        """
        query = sa.select(actions.c.task).where(TaskStore.match_subtree_actions(task), _UNDOES_PARENT).distinct()
        undone_task_keys = {key for (key,) in await self._database.execute(query)}
        if not undone_task_keys:
            return False
        tree_tasks = await TaskStore(self._database).list_tree_tasks([task.root])
        tasks_by_key = {tree_task.key: tree_task for tree_task in tree_tasks}

        def is_undo_reported(key: str) -> bool:
            if key == task.key:
                return False
            member = tasks_by_key[key]
            return member.undo is not None or is_undo_reported(member.parent or task.key)

        return not all(map(is_undo_reported, undone_task_keys))

    async def get_undone_keys(self, calls: Sequence[CallAction]) -> set[str]:
        """Return the keys of the `calls` whose undo has started or is scheduled. A fork's copy uses its original's."""
        original_calls = await self._ledger.get_actions({call.reused for call in calls if call.reused})
        roots = {action.root for action in (*calls, *original_calls.values())}
        query = sa.select(actions.c.parent).where(actions.c.root.in_(roots), _UNDOES_PARENT)
        undone_keys = {key for (key,) in await self._database.execute(query)}
        return {call.key for call in calls if (call.reused or call.key) in undone_keys}

    async def _transition_status(
        self, key: str, status: ActionStatus, *conditions: sa.ColumnElement[bool], **values: Any
    ) -> CallAction:
        is_allowed = actions.c.status.in_(_PREVIOUS_STATUSES[status])
        row = await self._ledger.update_action(key, is_allowed, *conditions, status=status, **values)
        return await self.complete_undo(row)

    async def _update_row(self, key: str, *conditions: sa.ColumnElement[bool], **values: Any) -> CallAction:
        row: CallAction = await self._ledger.update_action(key, *conditions, **values)
        return row


def _match_same_claim(row: CallAction, *, check_deadline: bool = False) -> list[sa.ColumnElement[bool]]:
    """Return the conditions that no worker has claimed the call since `row` was read.

    With `check_deadline`, they also require that the owner has not renewed its claim.
    """
    has_same_owner = actions.c.owner.is_not_distinct_from(row.owner)
    return (
        [has_same_owner, actions.c.deadline.is_not_distinct_from(row.deadline)] if check_deadline else [has_same_owner]
    )


def _get_prepared_values(call: CallAction) -> dict[str, Any]:
    """Return the values of the columns that validation and authorization can change."""
    values = {name: getattr(call, name) for name in ("version", "message", "approval", "middleware_state")}
    if call.changed_by:
        values["input"] = call.input
    return values | call.write_identity


def _get_result_values(row: CallAction, output: Any, *, has_uncertain_attempt: bool = False) -> dict[str, Any]:
    """Return the column values of a call whose tool has returned `output`."""
    if isinstance(output, Deferred):
        deferred_output = {
            "message": "The call has begun, and its result has not come yet.",
            "reference": output.reference,
        }
        return {
            "status": "deferred",
            "output": deferred_output | ({"doubted": True} if has_uncertain_attempt else {}),
            "ended_at": get_utc_now(),
        }
    if row.middleware_state is MiddlewareState.NOT_REQUIRED:
        return {"status": "succeeded", "output": output}
    return {
        "status": "succeeded",
        "output": _WITHHELD_MESSAGE,
        "raw": output,
        "middleware_state": MiddlewareState.PENDING,
    }
