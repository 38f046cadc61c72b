"""Which of a task's steps are working, and which sleep until it is the task's turn in its conversation."""

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import workflow


class TurnQueue:
    """Counts a task's running, queued and sleeping steps, and tracks its idle members."""

    def __init__(self) -> None:
        # How many steps are queued, and for how many seconds in all at least one has been.
        self.queued = 0
        self.queued_seconds = 0.0
        self._queued_since = 0.0
        self.wake_count = 0  # how many wake signals have come
        self.working = 0  # how many steps are under way, including the queued ones
        self.sleeping = 0  # how many calls of `sleep` are under way
        # Rises whenever a step begins, or a member becomes idle or busy.
        self.changes = 0
        # The workflow ids of the members that only wait.
        self.idle_members: set[str] = set()

    @contextmanager
    def track_step(self) -> Iterator[None]:
        """Count a step as running during the block."""
        self.working = self.working + 1
        self.changes = self.changes + 1
        try:
            yield
        finally:
            self.working -= 1

    @contextmanager
    def track_sleep(self) -> Iterator[None]:
        """Count a step as sleeping during the block."""
        self.sleeping += 1
        try:
            yield
        finally:
            self.sleeping -= 1

    def mark_member(self, member: str, *, idle: bool) -> None:
        """Record whether the workflow `member` is idle."""
        if idle:
            self.idle_members.add(member)
        else:
            self.idle_members.discard(member)
        self.changes += 1

    async def sleep(self, wake_count: int) -> float:
        """Sleep until `self.wake_count` differs from `wake_count`.

        The last step to wake returns the seconds during which any step was queued. The others return 0.
        """
        if not self.queued:
            self._queued_since = workflow.time()
        self.queued += 1
        try:
            await workflow.wait_condition(lambda: self.wake_count != wake_count)
        finally:
            self.queued -= 1
        seconds = 0 if self.queued else workflow.time() - self._queued_since
        self.queued_seconds += seconds
        return seconds
