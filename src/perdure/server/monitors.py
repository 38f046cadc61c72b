"""Background pollers that detect task completions and revocations for all open event streams, with shared queries."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import override
from weakref import WeakValueDictionary

from perdure.client.handle import TaskHandle
from perdure.client.session import ClientSession
from perdure.core.errors import OutageError, PerdureError
from perdure.core.payloads.contract import TaskResult
from perdure.server.access import Caller
from perdure.store.database import DatabaseError
from perdure.store.sessions import RevocationStore
from perdure.store.tasks import TaskStore

# The interval between database polls starts at this value, and grows by it for each `_TASKS_PER_POLL_INTERVAL` tasks.
_COMPLETION_POLL_SECONDS = 0.1
_TASKS_PER_POLL_INTERVAL = 250
_MAX_IDS_PER_QUERY = 1000
# A task that is terminated, or that fails before it starts, records no end. So Temporal is polled at these intervals.
_UNSTARTED_CHECK_SECONDS = 2
_STARTED_CHECK_SECONDS = 45

_REVOCATION_POLL_SECONDS = 1
# Consecutive polls overlap by this much, which covers the time from a request's authentication to its subscription.
_REVOCATION_OVERLAP_SECONDS = 60


@dataclass
class _WatchedTask:
    has_started: bool = False
    end_event: asyncio.Event = field(default_factory=asyncio.Event)


class CompletionMonitor:
    """Detects the end of tasks by polling the database.

    A Temporal server allows only about a thousand long polls, so each stream cannot wait there for its task's result.
    """

    def __init__(self, task_store: TaskStore) -> None:
        self._task_store = task_store
        # An entry disappears when its last waiter returns.
        self._watched_tasks: WeakValueDictionary[str, _WatchedTask] = WeakValueDictionary()

    async def wait_for_completion(self, task: TaskHandle) -> None:
        """Return once the database or Temporal shows that `task` has ended."""
        watched_task = self._watched_tasks.setdefault(task.id, _WatchedTask())
        expects_start = True
        while True:
            timeout = _UNSTARTED_CHECK_SECONDS if expects_start else _STARTED_CHECK_SECONDS * random.uniform(0.7, 1.3)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await watched_task.end_event.wait()
                    return

            # The short interval exists to detect a task that never starts, so skip the check if the task has started.
            has_just_started = expects_start and watched_task.has_started
            with suppress(OutageError):
                if not has_just_started and not await task.is_running():
                    return
            expects_start = not watched_task.has_started

    async def poll_forever(self) -> None:
        """Query the state of all watched tasks in batches, and wake the waiters of those that have ended."""
        while True:
            task_ids = list(self._watched_tasks)
            await asyncio.sleep(_COMPLETION_POLL_SECONDS * (1 + len(task_ids) / _TASKS_PER_POLL_INTERVAL))
            for batch in batched(task_ids, _MAX_IDS_PER_QUERY, strict=False):
                with suppress(PerdureError, DatabaseError):
                    self._update_watched_tasks(await self._task_store.get_running_flags(list(batch)))

    def _update_watched_tasks(self, running_flags: dict[str, bool]) -> None:
        for task_id, is_running in running_flags.items():
            if watched_task := self._watched_tasks.get(task_id):
                watched_task.has_started = True
                if not is_running:
                    watched_task.end_event.set()


class MonitoredTaskHandle(TaskHandle):
    """A handle that asks Temporal for the result only after the task has ended, so that it needs no long poll."""

    def __init__(self, session: ClientSession, task_id: str, monitor: CompletionMonitor) -> None:
        super().__init__(session, task_id)
        self._completion_monitor = monitor

    @override
    async def result(self) -> TaskResult:
        await self._completion_monitor.wait_for_completion(self)
        return await super().result()


class RevocationMonitor:
    """Notifies the open streams of callers whose credentials have been revoked."""

    def __init__(self, store: RevocationStore) -> None:
        self._store = store
        self._subscribers: defaultdict[str, dict[Callable[[], None], Caller]] = defaultdict(dict)
        self._lock = asyncio.Lock()
        self._polled_at = time.monotonic()

    @contextmanager
    def subscribe(self, caller: Caller, on_revoked: Callable[[], None]) -> Iterator[None]:
        """Within this block, call `on_revoked` from each poll that finds `caller` revoked."""
        for key in caller.revocation_keys:
            self._subscribers[key][on_revoked] = caller
        try:
            yield
        finally:
            for key in caller.revocation_keys:
                del self._subscribers[key][on_revoked]
                if not self._subscribers[key]:
                    del self._subscribers[key]

    async def poll_revocations(self) -> None:
        """Notify subscribers of every revocation committed before this call. Concurrent calls share one query."""
        requested_at = time.monotonic()
        async with self._lock:
            if self._polled_at > requested_at:
                return
            started_at = time.monotonic()
            max_age_seconds = started_at - self._polled_at + _REVOCATION_OVERLAP_SECONDS
            for revocation in await self._store.list_recent(max_age_seconds):
                for on_revoked, caller in self._subscribers.get(revocation.key, {}).items():
                    if revocation.applies_to(caller.issued_at):
                        on_revoked()
            self._polled_at = started_at

    async def poll_forever(self) -> None:
        """Poll on behalf of idle streams. A stream with data to send calls `poll_revocations` itself."""
        while True:
            await asyncio.sleep(_REVOCATION_POLL_SECONDS)
            if self._subscribers:
                with suppress(PerdureError, DatabaseError):
                    await self.poll_revocations()
