"""Limit how many of a task's tool calls start at once, and how many are open."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

# The activities that one workflow task schedules must fit into one request to Temporal.
MAX_STARTING_CALLS = 200
# Each open call can have a pending activity or child workflow, and Temporal allows 2,000 of each.
MAX_OPEN_CALLS = 1000


class CallWindow:
    """A sliding window. A call that waits, as for a person, stays open but lets the next call start."""

    def __init__(self) -> None:
        self._open_slots = asyncio.Semaphore(MAX_OPEN_CALLS)
        self._starting_slots = asyncio.Semaphore(MAX_STARTING_CALLS)
        self.queued_count = 0

    @asynccontextmanager
    async def open_call(self) -> AsyncIterator[Callable[[], None]]:
        """Wait for a slot. Yields a function to call when the call's first activity has returned."""
        is_starting = True

        def mark_started() -> None:
            nonlocal is_starting
            if is_starting:
                is_starting = False
                self._starting_slots.release()

        await self._acquire(self._open_slots)
        try:
            await self._acquire(self._starting_slots)
            try:
                yield mark_started
            finally:
                mark_started()
        finally:
            self._open_slots.release()

    async def _acquire(self, slots: asyncio.Semaphore) -> None:
        self.queued_count += 1
        try:
            await slots.acquire()
        finally:
            self.queued_count -= 1
