"""Change detection for event streams. All subscribers of one client share its connection pool, polling and queries."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from perdure.core.settings import Settings
from perdure.core.utils.concurrency import run_in_background
from perdure.store.database import Database
from perdure.store.drafts import WATCH_SECONDS, DraftReader
from perdure.store.ledger import COMMIT_ORDER_MARGIN, Ledger

_ACTIVE_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.25
_IDLE_AFTER_SECONDS = 5
_FALLBACK_DRAFT_POLL_SECONDS = 1
_LISTEN_RECONNECT_SECONDS = 30
# The key under which subscribers share the query for a tree's drafts.
DRAFTS_QUERY_KEY = "drafts"


@dataclass
class TreeSubscription:
    """The subscribers of one task tree, and the query results that they share until the tree next changes."""

    change_events: set[asyncio.Event] = field(default_factory=set)
    # Incremented on each ledger change. A subscriber that has read the current version needs to read only the drafts.
    ledger_version: int = 0
    _queries: dict[Hashable, tuple[asyncio.Future[Any], asyncio.Event]] = field(default_factory=dict)

    def notify_change(self, list_drafts: Callable[[], Awaitable[Any]], *, is_ledger_change: bool) -> None:
        """Invalidate the shared query results, and wake the subscribers."""
        if is_ledger_change:
            self.ledger_version += 1
        self._queries = {}
        if len(self.change_events) > 1:  # Every subscriber needs the drafts, so prefetch them.
            self._start_query(DRAFTS_QUERY_KEY, list_drafts).add_done_callback(self._wake_subscribers)
        else:
            self._wake_subscribers()

    async def run_shared_query[T](self, key: Hashable, query: Callable[[], Awaitable[T]]) -> T:
        """Run `query` once for all subscribers that pass the same `key` before the next change."""
        if len(self.change_events) <= 1:
            return await query()
        if key not in self._queries:
            self._start_query(key, query)
        future, done_event = self._queries[key]
        await done_event.wait()  # With many waiters, this is much faster than `asyncio.shield`.
        result: T = future.result()
        return result

    def _start_query[T](self, key: Hashable, query: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        future = asyncio.ensure_future(query())
        done_event = asyncio.Event()
        future.add_done_callback(lambda _: done_event.set())
        self._queries[key] = future, done_event
        return future

    def _wake_subscribers(self, *_: object) -> None:
        for change_event in self.change_events:
            change_event.set()


class Poller:
    """Detects which subscribed task trees have changed, so that only their subscribers query the database.

    One query polls the ledger for all trees. Drafts change much more often, so workers send notifications for them if
    the database supports that.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self._ledger = Ledger(database)
        self._draft_reader = DraftReader(database)
        self._subscriptions: dict[str, TreeSubscription] = {}
        self._last_activity_time = time.monotonic()
        self._is_listening = False

    @asynccontextmanager
    async def subscribe(self, root_key: str) -> AsyncIterator[tuple[TreeSubscription, asyncio.Event]]:
        """Yield the tree's subscription, and an event that is set initially and whenever the tree may have changed."""
        self._last_activity_time = time.monotonic()
        change_event = asyncio.Event()
        subscription = self._subscriptions.setdefault(root_key, TreeSubscription())
        subscription.change_events.add(change_event)
        try:
            await subscription.run_shared_query("watch", partial(self._draft_reader.watch_tasks, root_key))
            change_event.set()
            yield subscription, change_event
        finally:
            subscription.change_events.discard(change_event)
            if not subscription.change_events:
                del self._subscriptions[root_key]

    async def poll_changes(self) -> None:
        """Poll the ledger and the drafts, and renew the watch registrations, until cancelled."""
        since = await self.database.get_current_time()
        previous_changes: set[Any] = set()
        previous_draft_versions: set[Any] = set()
        last_renewal_time = time.monotonic()
        last_draft_poll_time = time.monotonic()
        await self._draft_reader.delete_expired()

        while True:
            is_idle = time.monotonic() - self._last_activity_time > _IDLE_AFTER_SECONDS
            await asyncio.sleep(_IDLE_POLL_SECONDS if is_idle else _ACTIVE_POLL_SECONDS)
            if not self._subscriptions:
                continue

            if time.monotonic() - last_renewal_time > WATCH_SECONDS / 3:
                last_renewal_time = time.monotonic()
                await self._draft_reader.watch_tasks(*self._subscriptions)
                await self._draft_reader.delete_expired()

            changes = await self._ledger.get_watched_changes(since - COMMIT_ORDER_MARGIN)
            self._notify_trees({root_key for root_key, *_ in changes - previous_changes}, is_ledger_change=True)
            since = max([since, *(updated_at for *_, updated_at in changes)])
            previous_changes = changes

            # Poll occasionally even while listening, because a connection can stop delivering without an error.
            if not self._is_listening or time.monotonic() - last_draft_poll_time > _FALLBACK_DRAFT_POLL_SECONDS:
                draft_versions = await self._draft_reader.list_versions()
                last_draft_poll_time = time.monotonic()
                changed_root_keys = {root_key for root_key, *_ in draft_versions ^ previous_draft_versions}
                self._notify_trees(changed_root_keys, is_ledger_change=False)
                previous_draft_versions = draft_versions

    async def listen_for_drafts(self) -> None:
        """Receive the workers' draft notifications, and reconnect when the connection closes, until cancelled."""
        while True:
            async with aclosing(self._draft_reader.listen_for_changes()) as notifications:
                async for root_keys in notifications:
                    self._is_listening = True
                    self._notify_trees(root_keys, is_ledger_change=False)
            self._is_listening = False
            await asyncio.sleep(_LISTEN_RECONNECT_SECONDS)

    def _notify_trees(self, root_keys: Iterable[str], *, is_ledger_change: bool) -> None:
        for root_key in root_keys:
            if subscription := self._subscriptions.get(root_key):
                self._last_activity_time = time.monotonic()
                list_drafts = partial(self._draft_reader.list_drafts, root_key)
                subscription.notify_change(list_drafts, is_ledger_change=is_ledger_change)


class SharedPoller:
    """A reference-counted `Poller`, which starts on the first `acquire` and stops after the last release."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._reference_count = 0
        self._start_lock = asyncio.Lock()
        self._exit_stack = AsyncExitStack()
        self._poller: Poller | None = None

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Poller]:
        """Yield the running poller, and start it first if necessary."""
        self._reference_count += 1
        try:
            async with self._start_lock:
                if not self._poller:
                    database = await self._exit_stack.enter_async_context(
                        Database.open(self.settings, retries_outages=True)
                    )
                    self._poller = Poller(database)
                    await self._exit_stack.enter_async_context(run_in_background(self._poller.poll_changes()))
                    await self._exit_stack.enter_async_context(run_in_background(self._poller.listen_for_drafts()))
            yield self._poller
        finally:
            self._reference_count -= 1
            if not self._reference_count:
                # Reset the state before the await, so that a concurrent `acquire` starts a new poller.
                exit_stack = self._exit_stack.pop_all()
                self._poller = None
                await exit_stack.aclose()
