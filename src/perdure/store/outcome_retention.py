"""Deletes the references of deferred calls, and the outcomes that were reported for them. See `deferrals.py`."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store import secure_delete
from perdure.store.database import Database
from perdure.store.schema import actions, completions, deferrals, tasks

# An outcome can arrive before its call records the reference. This period allows for an outage of all workers.
UNMATCHED_OUTCOME_LIFETIME = timedelta(days=7)

_IS_IN_PERIOD = (deferrals.c.since <= completions.c.received_at) & (
    deferrals.c.until.is_(None) | (completions.c.received_at < deferrals.c.until)
)
_HAS_REFERENCE = deferrals.c.reference == completions.c.reference
_IS_CHOSEN = deferrals.c.completion == completions.c.key
_IS_UNMATCHED = ~sa.exists().where(_HAS_REFERENCE, _IS_IN_PERIOD | _IS_CHOSEN) & ~sa.exists().where(
    deferrals.c.key == completions.c.reference
)


def build_deletions(roots: sa.Select[str] | list[str]) -> list[sa.Update | sa.Delete]:
    """Return the statements that delete the references of the calls under `roots`, and their outcomes.

    A call that had the same reference earlier must not inherit those outcomes, or repeats of them that come later.
    """
    deleted_deferrals = deferrals.alias("deleted")
    is_deleted = deleted_deferrals.c.root.in_(roots)
    is_kept = deferrals.c.root.not_in(roots)
    is_successor = (
        is_deleted
        & (deleted_deferrals.c.reference == deferrals.c.reference)
        & (deleted_deferrals.c.since > deferrals.c.since)
    )
    reference_query = sa.select(deleted_deferrals.c.reference).where(is_deleted)

    is_waiting = sa.exists().where(actions.c.key == deferrals.c.action, actions.c.status == "deferred")
    period_update = deferrals.update().where(
        deferrals.c.reference.in_(reference_query),
        is_kept,
        deferrals.c.until.is_(None),
        sa.exists().where(is_successor).correlate(deferrals),
        ~is_waiting,
    )
    was_for_successor = sa.exists().where(is_successor, deleted_deferrals.c.since <= completions.c.received_at)
    was_for_kept_call = _IS_CHOSEN | (_IS_IN_PERIOD & ~was_for_successor.correlate(deferrals, completions))
    is_needed = sa.exists().where(_HAS_REFERENCE, is_kept, was_for_kept_call).correlate(completions)
    return [
        period_update.values(until=get_utc_now()),
        completions.delete().where(completions.c.reference.in_(reference_query), ~is_needed),
        completions.delete().where(completions.c.reference.in_(sa.select(deleted_deferrals.c.key).where(is_deleted))),
        deferrals.delete().where(deferrals.c.root.in_(roots)),
    ]


async def delete_unmatched_outcomes(database: Database, before: datetime) -> None:
    """Delete the outcomes that arrived `before` that time and belong to no call."""
    await _delete_matching_outcomes(database, completions.c.received_at < before)


async def delete_unclaimable_outcomes(database: Database, tenant: str | None) -> None:
    """Delete the tenant's unmatched outcomes that no call can take any more. They may be about any of its users.

    A call can take an outcome only if it began before the outcome arrived.
    """
    task_start_query = sa.select(sa.func.min(tasks.c.started_at)).where(
        tasks.c.tenant == tenant, tasks.c.status == "running"
    )
    # A task that has ended can still have a call, such as an undo.
    call_start_query = sa.select(sa.func.min(actions.c.started_at)).where(
        actions.c.tenant == tenant,
        actions.c.status == "executing",
        actions.c.started_at > get_utc_now() - UNMATCHED_OUTCOME_LIFETIME,
    )
    start_times = [
        start for query in (task_start_query, call_start_query) for (start,) in await database.execute(query) if start
    ]
    before = min(start_times, default=get_utc_now())
    await _delete_matching_outcomes(
        database, completions.c.tenant_hash == compute_digest(tenant), completions.c.received_at < before
    )


async def _delete_matching_outcomes(database: Database, *conditions: sa.ColumnElement[bool]) -> None:
    async def run_transaction() -> None:
        async with secure_delete.begin_secure_delete(database) as connection:
            await connection.execute(completions.delete().where(*conditions, _IS_UNMATCHED))

    await database.run_with_retry(run_transaction)
