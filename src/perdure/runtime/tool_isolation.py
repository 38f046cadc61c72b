"""Fault isolation between tools: a circuit breaker for each tool, and a thread pool that a hung tool cannot exhaust."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from perdure.app.options import Breaker
from perdure.core.hooks.calling import Hook, HookError
from perdure.core.logging import log
from perdure.core.utils.concurrency import run_in_daemon_thread


class CircuitBreaker:
    """The state of one tool's `Breaker` in this worker."""

    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker
        self._recent_failures: deque[bool] = deque(maxlen=breaker.calls)
        self._next_probe_time: float | None = None

    @property
    def is_open(self) -> bool:
        """Whether calls are blocked, except for a periodic probe."""
        return self._next_probe_time is not None

    def try_admit_call(self) -> float:
        """Return zero if a call may start. Otherwise return the seconds until the next probe."""
        if self._next_probe_time is None:
            return 0
        if (wait_seconds := self._next_probe_time - monotonic()) > 0:
            return wait_seconds
        self._next_probe_time = monotonic() + self._breaker.seconds
        return 0

    def record_outcome(self, failed: bool) -> None:
        """Count a finished call. A success closes an open circuit, and too many failures open it."""
        if self.is_open and not failed:
            self._recent_failures.clear()
            self._next_probe_time = None
        self._recent_failures.append(failed)
        if failed and sum(self._recent_failures) >= self._breaker.failures * self._breaker.calls:
            self._next_probe_time = monotonic() + self._breaker.seconds


class ToolThreadPool:
    """A pool of `max_threads` threads for synchronous tools.

    A thread cannot be stopped. One that exceeds its call's timeout is counted as stuck and leaves the pool. Each tool
    may have `max_threads` stuck threads. A tool with no running call gets a thread even if the pool is full.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._running_counts: Counter[str] = Counter()
        self._stuck_counts: Counter[str] = Counter()
        self._thread_released = asyncio.Event()

    @property
    def stuck_counts(self) -> dict[str, int]:
        """The number of stuck threads, by tool."""
        return dict(+self._stuck_counts)

    @property
    def is_in_use(self) -> bool:
        """Whether any thread is running or stuck."""
        return bool(self._running_counts.total() + self._stuck_counts.total())

    @property
    def has_blocked_tool(self) -> bool:
        """Whether a tool has so many stuck threads that its calls are rejected."""
        return any(count >= self._max_threads for count in self._stuck_counts.values())

    @asynccontextmanager
    async def acquire_thread(self, tool: str, timeout: float) -> AsyncIterator[Hook]:
        """Wait for a free thread, and yield a function that runs one callable in it. `timeout` starts at that call."""
        while (
            self._stuck_counts[tool] < self._max_threads
            and self._running_counts[tool]
            and self._running_counts.total() >= self._max_threads
        ):
            self._thread_released.clear()
            await self._thread_released.wait()
        if self._stuck_counts[tool] >= self._max_threads:
            raise HookError(
                f"The call was not run: {self._stuck_counts[tool]} earlier calls of {tool} hang. Find another way."
            )
        self._running_counts[tool] += 1
        current_counts = self._running_counts
        is_used = False

        def release_thread() -> None:
            current_counts[tool] -= 1
            self._thread_released.set()

        def mark_stuck() -> None:
            nonlocal current_counts
            release_thread()
            current_counts = self._stuck_counts
            current_counts[tool] += 1
            log.warning("a tool's thread is stuck past its time-out", tool=tool, stuck_threads=current_counts[tool])

        async def run_function(function: Hook) -> object:
            nonlocal is_used
            is_used = True
            timeout_timer = asyncio.get_running_loop().call_later(timeout, mark_stuck)

            def finish_call() -> None:
                timeout_timer.cancel()
                release_thread()

            return await run_in_daemon_thread(function, finish_call)

        try:
            yield run_function
        finally:
            if not is_used:
                release_thread()
