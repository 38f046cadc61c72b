"""Backpressure for activities: a worker fetches them from the server no faster than it starts them.

By default, the SDK fetches an activity for every free slot. In a burst, hundreds of activities would wait inside the
SDK without heartbeats, time out, and return as retries that wait again. While they wait on the server, they do not time
out, and another worker can take them.
"""

import asyncio
import threading
from dataclasses import dataclass
from typing import cast, override

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

# Each of the SDK's five pollers holds a reservation while it waits.
_MAX_POLLED_RESERVATIONS = 16
# An eager activity arrives with the response to its workflow task, which saves the server a fifth of a step's work. Its
# reservation is held while that response is awaited, so this limit is higher.
_MAX_EAGER_RESERVATIONS = 48


@dataclass
class _ReservationCounter:
    """Counts the slots of one kind, polled or eager, that are reserved for an activity that has not started."""

    limit: int
    count: int = 0

    @property
    def is_full(self) -> bool:
        return self.count >= self.limit


@dataclass
class _Permit(SlotPermit):
    counter: _ReservationCounter


class ActivitySlotSupplier(CustomSlotSupplier):
    """Limits both the total number of slots and the number that are reserved but not yet in use.

    Polled and eager reservations are counted separately, so that eager activities cannot starve the pollers. The SDK
    calls every method except `reserve_slot` from its own threads.
    """

    def __init__(self, max_slots: int) -> None:
        self._free_slot_count = max_slots
        self._polled_counter = _ReservationCounter(_MAX_POLLED_RESERVATIONS)
        self._eager_counter = _ReservationCounter(_MAX_EAGER_RESERVATIONS)
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._capacity_event = asyncio.Event()

    @override
    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while not (permit := self._try_acquire_permit(self._polled_counter)):
            self._capacity_event.clear()
            await self._capacity_event.wait()
        return permit

    @override
    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return self._try_acquire_permit(self._eager_counter)

    @override
    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._release_capacity(ctx.permit, reservation_count=1, slot_count=0)

    @override
    def release_slot(self, ctx: SlotReleaseContext) -> None:
        # A slot that was used has `slot_info`, and `mark_slot_used` has already released its reservation.
        self._release_capacity(ctx.permit, reservation_count=0 if ctx.slot_info else 1, slot_count=1)

    def _try_acquire_permit(self, counter: _ReservationCounter) -> _Permit | None:
        with self._lock:
            if not self._free_slot_count or counter.is_full:
                return None
            self._free_slot_count -= 1
            counter.count += 1
        return _Permit(counter)

    def _release_capacity(self, permit: SlotPermit, *, reservation_count: int, slot_count: int) -> None:
        with self._lock:
            may_have_waiters = not self._free_slot_count or self._polled_counter.is_full
            self._free_slot_count += slot_count
            cast(_Permit, permit).counter.count -= reservation_count
        if may_have_waiters and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._capacity_event.set)
