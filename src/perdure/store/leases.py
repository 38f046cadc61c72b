"""Worker leases, and the locks and rate limits that workers share."""

import asyncio
import math
import random
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

import sqlalchemy as sa

from perdure.core.logging import log
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database, describe_database_error
from perdure.store.process_evidence import SERVER_RUN_ID, LockState, ProcessLock, get_session_pid, match_ended_session
from perdure.store.schema import leases, locks, rates

_WAITER_TIMEOUT_SECONDS = 1
_WAKE_LATENCY_SECONDS = 0.02
_RENEWED_COLUMNS = ("expires", "task_queues", "workflows", "session", "server_run_id")


class Lease:
    """A worker's heartbeat row. A thread renews it, so it survives a blocked event loop and ends with the process."""

    def __init__(self, database: Database, duration_seconds: float, settle_seconds: float) -> None:
        self.worker_id = uuid.uuid4().hex[:16]
        self.task_queues: list[str] = []
        self.tools: dict[str, list[str]] = {}  # the names of this worker's tools, by agent
        self.workflow_ids: Collection[str] = ()  # the workflows for which this worker is running an activity
        self._database = database
        self._process_lock = ProcessLock(database)
        self.duration_seconds = duration_seconds
        self._settle_seconds = settle_seconds
        self._renewed_at = self._held_since = -math.inf
        self._stop_event = threading.Event()

    @asynccontextmanager
    async def keep_renewed(self, has_running_calls: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
        """Renew the lease in the background for the duration of the block."""
        self._process_lock.acquire(self.worker_id)
        await self._database.execute(sa.delete(leases).where(leases.c.expires < self._database.epoch_seconds - 86_400))
        threading.Thread(target=self._renew_lease, name="perdure-lease", daemon=True).start()
        try:
            await self.wait_until_fresh()
            yield
        finally:
            self._stop_event.set()
            self._process_lock.release(has_running_calls=has_running_calls())

    def create_owner_id(self) -> str:
        """Return a new id under which this worker owns one call or lock."""
        return f"{self.worker_id}:{uuid.uuid4().hex[:8]}"

    async def wait_until_fresh(self) -> None:
        """Wait until `is_fresh` is true."""
        while not self.is_fresh:
            await asyncio.sleep(0.01)

    def is_held_since(self, since: float) -> bool:
        """Return whether the lease has been held continuously since the monotonic time `since`."""
        return self.is_fresh and self._held_since <= since

    async def has_live_lease(self, owner: str) -> bool:
        """Return whether the worker of `owner` holds a lease."""
        worker_id = _get_worker_id(owner)
        if worker_id == self.worker_id:
            return True
        conditions = leases.c.worker == worker_id, leases.c.expires > self._database.epoch_seconds
        return bool(await self._database.execute(sa.select(leases.c.worker).where(*conditions)))

    async def has_process_exited(self, owner: str) -> bool:
        """Return whether there is evidence that the process of `owner` has exited. See `process_evidence.py`."""
        worker_id = _get_worker_id(owner)
        lock_state = self._process_lock.get_state(worker_id)
        if lock_state is not LockState.UNKNOWN or self._database.is_sqlite:
            return lock_state is LockState.RELEASED
        conditions = leases.c.worker == worker_id, match_ended_session(leases.c.session, leases.c.server_run_id)
        return bool(await self._database.execute(sa.select(leases.c.worker).where(*conditions)))

    async def is_running(self, owner: str) -> bool:
        """Return whether `owner` holds its lease, or its lock file on this host, as a suspended process does."""
        return await self.has_live_lease(owner) or self._process_lock.get_state(_get_worker_id(owner)) is LockState.HELD

    async def end_if_exited(self, worker: str) -> bool:
        """Expire the lease of `worker` and return True, if its process ran on this host and has exited."""
        if self._process_lock.get_state(worker) is not LockState.RELEASED:
            return False
        conditions = leases.c.worker == worker, leases.c.expires > self._database.epoch_seconds
        await self._database.execute(sa.update(leases).where(*conditions).values(expires=self._database.epoch_seconds))
        return True

    async def is_served_by_other_worker(self, task_queue: str, agent: str, tool: str | None = None) -> bool:
        """Return whether another live worker of `task_queue` has `agent`, and its `tool` if one is given."""
        conditions = leases.c.expires > self._database.epoch_seconds, leases.c.worker != self.worker_id
        rows = await self._database.execute(sa.select(leases.c.task_queues, leases.c.tools).where(*conditions))
        tool_lists = (tools[agent] for queues, tools in rows if task_queue in (queues or ()) and agent in (tools or ()))
        return any(tool is None or tool in names for names in tool_lists)

    async def wait_for_in_flight_requests(self, dead_owner: str | None = None) -> None:
        """Wait for a dead worker's in-flight requests to arrive at their services.

        The time since the lease of `dead_owner` expired counts towards the wait.

        A database outage expires every lease, so this also waits until `is_stable` is true. By then, a live owner has
        renewed its lease too.
        """
        expiry_age_query = sa.select(self._database.epoch_seconds - leases.c.expires).where(
            leases.c.worker == _get_worker_id(dead_owner or "")
        )
        elapsed_seconds = (
            max((row[0] for row in await self._database.execute(expiry_age_query)), default=0) if dead_owner else 0
        )
        await asyncio.sleep(max(0, self._settle_seconds - max(0, elapsed_seconds)))
        while not self.is_stable:
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def hold_lock(self, name: str, slots: int = 1) -> AsyncIterator[None]:
        """Hold one of the `slots` of the lock `name`, across all workers. A dead worker's slots are reclaimed."""
        name = compute_digest(name)
        owner = self.create_owner_id()
        try:
            await self._acquire_slot(name, slots, owner)
            yield
        finally:
            delete = sa.delete(locks).where(locks.c.name == name, locks.c.owner == owner)
            await asyncio.shield(self._database.execute(delete))

    async def reserve_start_time(self, name: str, per_second: float) -> float:
        """Reserve a start time under a limit of `per_second` calls for all workers. Return the delay in seconds."""
        now = self._database.epoch_seconds
        interval_seconds = 1 / per_second
        next_free_at = sa.case((rates.c.free_at > now, rates.c.free_at), else_=now) + interval_seconds
        upsert = self._database.build_insert(rates).values(name=name, free_at=now + interval_seconds)
        upsert = upsert.on_conflict_do_update(index_elements=["name"], set_={"free_at": next_free_at})
        rows = await self._database.execute(upsert.returning(rates.c.free_at - now))
        return max(0.0, float(rows[0][0]) - interval_seconds)

    async def try_start(self, name: str, interval_seconds: float, rank: float) -> float:
        """Take the next start of the rate limit `name`, if it is due and no waiter has a lower `rank`.

        On success, return 0 and schedule the next start `interval_seconds` later. Otherwise register as a waiter, and
        return the seconds to wait before trying again.
        """
        now = self._database.epoch_seconds
        free_at = rates.c.free_at
        first_rank = rates.c.next_rank
        # The first waiter's priority times out, because its worker may have died.
        has_priority = first_rank.is_(None) | (first_rank >= rank) | (free_at < now - _WAITER_TIMEOUT_SECONDS)
        # Count from when the start was due, so that wake-up latency does not lower the rate.
        start_values = {
            "free_at": sa.case((free_at > now - _WAKE_LATENCY_SECONDS, free_at), else_=now) + interval_seconds,
            "next_rank": None,
        }
        upsert = self._database.build_insert(rates).values(name=name, free_at=now + interval_seconds)
        upsert = upsert.on_conflict_do_update(
            index_elements=["name"], set_=start_values, where=(free_at <= now) & has_priority
        )
        if await self._database.execute(upsert.returning(rates.c.name)):
            return 0
        waiter_update = (
            rates.update()
            .where(rates.c.name == name)
            .values(next_rank=sa.case((first_rank < rank, first_rank), else_=rank))
        )
        [(seconds,)] = await self._database.execute(waiter_update.returning(free_at - now))
        return max(float(seconds), 0.001) if seconds > 0 else min(interval_seconds / 2, _WAKE_LATENCY_SECONDS)

    async def try_claim_periodic_job(self, name: str, seconds: float) -> bool:
        """Claim the job `name`. Return True to only one worker, at most once every `seconds`."""
        now = self._database.epoch_seconds
        insert = self._database.build_insert(rates).values(name=name, free_at=now + seconds)
        next_run_values = {"free_at": now + seconds}
        upsert = insert.on_conflict_do_update(
            index_elements=["name"], set_=next_run_values, where=rates.c.free_at <= now
        )
        return bool(await self._database.execute(upsert.returning(rates.c.name)))

    async def reschedule_periodic_job(self, name: str, seconds: float) -> None:
        """Make the job `name` claimable again `seconds` from now."""
        await self._database.execute(
            rates.update().where(rates.c.name == name).values(free_at=self._database.epoch_seconds + seconds)
        )

    async def _acquire_slot(self, name: str, slots: int, owner: str) -> None:
        delay_seconds = 0.02
        insert = self._database.build_insert(locks).on_conflict_do_nothing().returning(locks.c.slot)
        while True:
            rows = await self._database.execute(sa.select(locks.c.slot, locks.c.owner).where(locks.c.name == name))
            holders = {slot: holder for slot, holder in rows}  # noqa: C416 (rows are not pairs to mypy)
            if owner in holders.values():
                return
            if len(holders) < slots:
                slot = next(slot for slot in range(slots) if slot not in holders)
                if await self._database.execute(insert, {"name": name, "slot": slot, "owner": owner}):
                    return
                continue
            if dead_owners := [holder for holder in holders.values() if not await self.is_running(holder)]:
                await self.wait_for_in_flight_requests()
                dead_owners = [holder for holder in dead_owners if not await self.is_running(holder)]
                await self._database.execute(
                    sa.delete(locks).where(locks.c.name == name, locks.c.owner.in_(dead_owners))
                )
            await asyncio.sleep(delay_seconds * random.uniform(0.5, 1))
            delay_seconds = min(delay_seconds * 2, 0.5)

    @property
    def is_fresh(self) -> bool:
        """Whether the lease was renewed within the last half of its duration."""
        return time.monotonic() - self._renewed_at < self.duration_seconds / 2

    @property
    def is_stable(self) -> bool:
        """Whether the lease has been held long enough for every live worker to have renewed after an outage."""
        return self.is_held_since(since=time.monotonic() - self.duration_seconds / 2)

    def _renew_lease(self) -> None:
        engine = self._database.create_sync_engine()
        insert = self._database.build_insert(leases).values(
            worker=self.worker_id,
            expires=self._database.epoch_seconds + self.duration_seconds,
            server_run_id=None if self._database.is_sqlite else SERVER_RUN_ID,
        )
        update_values = {name: insert.excluded[name] for name in _RENEWED_COLUMNS}
        upsert = insert.on_conflict_do_update(index_elements=["worker"], set_=update_values)
        logged_error = None
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            try:
                with engine.connect() as connection:
                    row = {
                        "task_queues": list(self.task_queues),
                        "tools": self.tools,
                        "workflows": list(self.workflow_ids),
                        "session": get_session_pid(connection),
                    }
                    connection.execute(upsert, row)
            except sa.exc.SQLAlchemyError as error:
                if describe_database_error(error) != logged_error:  # log an outage once, and not at every retry
                    logged_error = describe_database_error(error)
                    log.warning("could not renew the lease", error=logged_error)
            else:
                elapsed_seconds = time.monotonic() - start_time
                if elapsed_seconds >= self.duration_seconds / 2:  # for example, a pooler had no free session
                    log.warning(
                        "could not renew the lease", error=f"the database took {elapsed_seconds:.0f} s to answer"
                    )
                elif logged_error:
                    log.info("the lease is renewed again")
                logged_error = None
                if not self.is_fresh:
                    self._held_since = time.monotonic()
                self._renewed_at = start_time
            self._stop_event.wait(self.duration_seconds / 6)
        with suppress(sa.exc.SQLAlchemyError):
            engine.dispose()


def _get_worker_id(owner: str) -> str:
    return owner.partition(":")[0]
