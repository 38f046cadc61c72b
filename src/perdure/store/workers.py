"""Coordination between workers: activity cancellation notices, and the lease of each Temporal poller identity."""

from collections.abc import Iterable
from dataclasses import dataclass

import sqlalchemy as sa

from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.store.schema import interrupts, leases, pollers

_INTERRUPT_TTL_SECONDS = 10  # long enough for a busy worker to poll


class InterruptStore:
    """Tracks the workflows that have recently cancelled an activity."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._select_unexpired = sa.select(interrupts.c.workflow).where(interrupts.c.expires > database.epoch_seconds)

    async def record_interrupt(self, workflow_id: str) -> None:
        """Record that `workflow_id` has cancelled an activity, and delete expired records."""
        database = self._database
        expires = self._database.epoch_seconds + _INTERRUPT_TTL_SECONDS
        insert = database.build_insert(interrupts).values(workflow=compute_digest(workflow_id), expires=expires)
        await database.execute(insert.on_conflict_do_update(index_elements=["workflow"], set_={"expires": expires}))
        await database.execute(interrupts.delete().where(interrupts.c.expires < database.epoch_seconds))

    async def filter_interrupted(self, workflow_ids: Iterable[str]) -> list[str]:
        """Return those `workflow_ids` that have an unexpired interrupt."""
        interrupted_hashes = {workflow for (workflow,) in await self._database.execute(self._select_unexpired)}
        return (
            [workflow_id for workflow_id in workflow_ids if compute_digest(workflow_id) in interrupted_hashes]
            if interrupted_hashes
            else []
        )


@dataclass(frozen=True)
class LostWorker:
    """A worker whose lease has expired, and which may still hold activities."""

    identity: str
    worker_id: str
    workflow_ids: list[str]  # the workflows for which it was running an activity at its last renewal
    expires: float
    lapsed_seconds: float


class PollerStore:
    """The pollers of `task_queue`, from the viewpoint of the worker that holds `lease`."""

    def __init__(self, database: Database, lease: Lease, task_queue: str) -> None:
        self._database = database
        self._lease = lease
        self._task_queue = task_queue
        lapsed_seconds = database.epoch_seconds - leases.c.expires
        self._select_overdue = (
            sa.select(pollers.c.identity, leases.c.worker, leases.c.workflows, leases.c.expires, lapsed_seconds)
            .join_from(pollers, leases, pollers.c.worker == leases.c.worker)
            .where(pollers.c.task_queue == task_queue, leases.c.worker != lease.worker_id)
            .where(pollers.c.taken_over_expiry.is_distinct_from(leases.c.expires))
            .where(lapsed_seconds > -lease.duration_seconds * 2 / 3)  # it has missed a renewal
        )

    async def register_identity(self, identity: str) -> None:
        """Record that this worker polls its task queue as `identity`."""
        await self._database.execute(pollers.delete().where(pollers.c.worker.not_in(sa.select(leases.c.worker))))
        row = {"identity": identity, "worker": self._lease.worker_id, "task_queue": self._task_queue}
        await self._database.execute(self._database.build_insert(pollers).on_conflict_do_nothing(), row)

    async def list_lost_workers(self) -> list[LostWorker]:
        """Return the workers whose activities must be taken over.

        A database outage expires every lease. So an expiry counts only if this worker's own lease is stable, or if the
        other worker's process is known to have exited.
        """
        lost_workers = []
        for identity, worker, workflows, expires, lapsed_seconds in await self._database.execute(self._select_overdue):
            if await self._lease.end_if_exited(worker) or (lapsed_seconds > 0 and self._lease.is_stable):
                lost_workers.append(LostWorker(identity, worker, workflows or [], expires, lapsed_seconds))
        return lost_workers

    async def mark_taken_over(self, lost_worker: LostWorker) -> None:
        """Record that all activities of `lost_worker` were taken over. A later expiry lists it again."""
        await self._database.execute(
            pollers.update().where(pollers.c.identity == lost_worker.identity),
            {"taken_over_expiry": lost_worker.expires},
        )
