"""A provider's rate limit, enforced across all workers. Calls start by priority, and then round-robin by tenant."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from perdure.core.utils.text import compute_digest
from perdure.services.providers.endpoint import Endpoint
from perdure.store.leases import Lease

_RANKS_PER_PRIORITY = 1e10  # more than any time in seconds since 1970


@dataclass
class _Waiter:
    interval_seconds: float  # the time after this call's start before the next call may start
    may_start: asyncio.Future[None] = field(default_factory=asyncio.Future)


class _WaitQueue:
    """The calls of this worker that wait for one limit.

    No start time is reserved in advance, so an urgent call waits for at most one other call.
    """

    def __init__(self) -> None:
        self.waiters_by_priority: dict[int, dict[str | None, deque[_Waiter]]] = {}
        self.head_changed = asyncio.Event()
        self.dispatcher: asyncio.Task[None] | None = None

    def add_waiter(self, priority: int, tenant: str | None, waiter: _Waiter) -> None:
        if priority < min(self.waiters_by_priority, default=0):
            self.head_changed.set()
        self.waiters_by_priority.setdefault(priority, {}).setdefault(tenant, deque()).append(waiter)

    def peek_next(self) -> tuple[int, str | None, _Waiter] | None:
        """Remove the waiters that have started or been cancelled, and return the first remaining one."""
        for priority, waiters_by_tenant in sorted(self.waiters_by_priority.items()):
            for tenant, waiters in list(waiters_by_tenant.items()):
                while waiters and waiters[0].may_start.done():
                    waiters.popleft()
                if waiters:
                    return priority, tenant, waiters[0]
                del waiters_by_tenant[tenant]
            del self.waiters_by_priority[priority]
        return None

    def rotate_tenant(self, priority: int, tenant: str | None) -> None:
        """Move `tenant` behind the other tenants of the same priority."""
        self.waiters_by_priority[priority][tenant] = self.waiters_by_priority[priority].pop(tenant)


class RateLimiter:
    """Queues a worker's model calls, and spaces their starts through the database that all workers share."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._queues: dict[str, _WaitQueue] = {}

    async def wait_for_capacity(self, endpoint: Endpoint, tenant: str | None, priority: int, tokens: int) -> None:
        """Wait until the endpoint's limits allow a call of `tokens` tokens to start."""
        model = endpoint.declaration
        limits = ((1, model.requests_per_minute), (tokens, model.tokens_per_minute))
        interval_minutes = max((amount / limit for amount, limit in limits if limit), default=0)
        if not interval_minutes:
            return
        limit_name = f"model {compute_digest(model.name, model.base_url, endpoint.account_id)}"
        queue = self._queues.setdefault(limit_name, _WaitQueue())
        waiter = _Waiter(60 * interval_minutes)
        queue.add_waiter(priority, tenant, waiter)
        queue.dispatcher = queue.dispatcher or asyncio.create_task(
            self._dispatch_waiters(limit_name, queue), context=Context()
        )
        try:
            await waiter.may_start
        except asyncio.CancelledError:
            queue.head_changed.set()
            raise

    async def _dispatch_waiters(self, limit_name: str, queue: _WaitQueue) -> None:
        # Among workers with the same priority, the one that has waited longest goes first.
        waiting_since = time.time()
        while queue_head := queue.peek_next():
            priority, tenant, waiter = queue_head
            queue.head_changed.clear()
            try:
                wait_seconds = await self._lease.try_start(
                    limit_name, waiter.interval_seconds, priority * _RANKS_PER_PRIORITY + waiting_since
                )
            except Exception as error:
                with suppress(asyncio.InvalidStateError):
                    waiter.may_start.set_exception(error)
                continue
            if wait_seconds:
                with suppress(TimeoutError):
                    await asyncio.wait_for(queue.head_changed.wait(), wait_seconds)
                continue
            with suppress(asyncio.InvalidStateError):  # it was cancelled meanwhile
                waiter.may_start.set_result(None)
            queue.rotate_tenant(priority, tenant)
            waiting_since = time.time()
        del self._queues[limit_name]
