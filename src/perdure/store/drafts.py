"""Drafts: the partial text of model calls in progress, which workers pass to watchers through the database.

A worker writes drafts only for watched tasks. On PostgreSQL it also sends a notification. SQLite has no notifications
and a pooler cannot deliver them, so a watcher must poll as well.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from perdure.core.logging import log
from perdure.store.database import Database, DatabaseError, describe_database_error
from perdure.store.process_evidence import get_session_pid
from perdure.store.schema import drafts, watched_tasks

_NOTIFY = sa.select(sa.func.pg_notify(sa.bindparam("channel", type_=sa.Text), sa.bindparam("payload", type_=sa.Text)))


async def send_notification(database: Database, channel: str, payload: str) -> None:
    """Send `payload` on a PostgreSQL `channel`. Does nothing on SQLite."""
    if not database.is_sqlite:
        await database.execute(_NOTIFY, {"channel": channel, "payload": payload})


async def listen_for_notifications(database: Database, channel: str) -> AsyncGenerator[str]:
    """Yield "" once listening has started, and then each payload on `channel`.

    The iteration ends if notifications are unsupported or the connection fails.
    """
    if database.is_sqlite:
        return
    engine = database.create_async_engine(isolation_level="AUTOCOMMIT")
    try:
        with suppress(DatabaseError, engine.dialect.loaded_dbapi.Error):
            async with engine.connect() as connection:
                if not await connection.run_sync(get_session_pid):
                    return
                await connection.exec_driver_sql(f"LISTEN {channel}")
                yield ""
                driver_connection: Any = (await connection.get_raw_connection()).driver_connection
                async for notification in driver_connection.notifies():
                    yield notification.payload
    finally:
        await engine.dispose()


WATCH_SECONDS = 15  # drafts are written for this long after a watcher last asked for them
_WATCHER_POLL_SECONDS = 0.25
_WRITE_INTERVAL_SECONDS = 0.05
_DRAFT_TTL_SECONDS = 600
_CHANNEL = "perdure_drafts"
_ROOTS_PER_NOTIFICATION = 200  # PostgreSQL allows 8,000 bytes


@dataclass(frozen=True)
class Draft:
    """The partial text of a model call that is in progress."""

    key: str
    task: str
    attempt: str
    text: str


@dataclass
class _OpenDraft:
    root: str
    task: str
    get_text: Callable[[], str]
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    published_text: str = ""


class DraftReader:
    """Subscribes to tasks and reads their drafts."""

    def __init__(self, database: Database) -> None:
        self._database = database
        columns = drafts.c.key, drafts.c.task, drafts.c.attempt, drafts.c.text
        self._select_by_root = sa.select(*columns).where(drafts.c.root == sa.bindparam("root"))

    async def watch_tasks(self, *roots: str) -> None:
        """Subscribe to the drafts of the tasks `roots` for `WATCH_SECONDS`."""
        expires = self._database.epoch_seconds + WATCH_SECONDS
        rows = [{"root": root, "expires": expires} for root in sorted(roots)]
        insert = self._database.build_insert(watched_tasks).values(rows)
        await self._database.execute(insert.on_conflict_do_update(index_elements=["root"], set_={"expires": expires}))

    async def delete_expired(self) -> None:
        """Delete the expired subscriptions and drafts, which terminated processes leave behind."""
        for table in (watched_tasks, drafts):
            await self._database.execute(table.delete().where(table.c.expires < self._database.epoch_seconds))

    async def list_drafts(self, root: str) -> list[Draft]:
        """Return the drafts in the tree of the task `root`."""
        return [Draft(*row) for row in await self._database.execute(self._select_by_root, {"root": root})]

    async def list_versions(self) -> set[tuple[str, str, float]]:
        """Return the root, key and expiry of every draft. The expiry changes with each write."""
        query = sa.select(drafts.c.root, drafts.c.key, drafts.c.expires)
        return {(root, key, expires) for root, key, expires in await self._database.execute(query)}

    async def listen_for_changes(self) -> AsyncGenerator[list[str]]:
        """Yield the roots whose drafts have changed. See `listen_for_notifications`."""
        async with aclosing(listen_for_notifications(self._database, _CHANNEL)) as payloads:
            async for payload in payloads:
                yield payload.split()


class DraftWriter:
    """Writes the drafts of all of a worker's model calls from one background task."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._watched_roots: set[str] = set()
        self._queried_at = -_WATCHER_POLL_SECONDS
        self._open_drafts: dict[str, _OpenDraft] = {}
        self._publisher_task: asyncio.Task[None] | None = None
        self._write_lock = asyncio.Lock()
        self._select_watched = sa.select(watched_tasks.c.root).where(watched_tasks.c.expires > database.epoch_seconds)
        insert = database.build_insert(drafts).values(expires=database.epoch_seconds + _DRAFT_TTL_SECONDS)
        update_values = {name: insert.excluded[name] for name in ("attempt", "text", "expires")}
        self._upsert = insert.on_conflict_do_update(index_elements=["key"], set_=update_values)

    async def is_watched(self, root: str) -> bool:
        """Return whether the task `root` has a watcher. One briefly cached query serves all of a worker's tasks."""
        return root in await self._get_watched_roots()

    @asynccontextmanager
    async def publish_draft(self, root: str, task: str, key: str, get_text: Callable[[], str]) -> AsyncIterator[None]:
        """Publish `get_text()` to watchers for the duration of the block.

        Exit the block only after the call has been recorded in the ledger or has failed.
        """
        draft = self._open_drafts[key] = _OpenDraft(root, task, get_text)
        if not self._publisher_task or self._publisher_task.done():
            self._publisher_task = asyncio.create_task(self._publish_drafts(), context=Context())
        try:
            yield
        finally:
            if self._open_drafts.get(key) is draft:  # otherwise a later attempt has replaced it
                del self._open_drafts[key]
            if draft.published_text:
                await asyncio.shield(self._delete_draft(key, draft))

    async def close(self) -> None:
        """Stop publishing drafts."""
        if self._publisher_task:
            self._publisher_task.cancel()
            await asyncio.wait([self._publisher_task])

    async def _get_watched_roots(self) -> set[str]:
        if time.monotonic() - self._queried_at >= _WATCHER_POLL_SECONDS:
            self._queried_at = time.monotonic()
            self._watched_roots = {key for (key,) in await self._database.execute(self._select_watched)}
        return self._watched_roots

    async def _publish_drafts(self) -> None:
        while self._open_drafts:
            interval_seconds = _WATCHER_POLL_SECONDS
            try:
                roots = await self._get_watched_roots()
                if any(open_draft.root in roots for open_draft in self._open_drafts.values()):
                    interval_seconds = _WRITE_INTERVAL_SECONDS
                    await self._write_changed_drafts(roots)
            except DatabaseError as error:
                log.warning("could not publish drafts", error=describe_database_error(error))
            await asyncio.sleep(interval_seconds)

    async def _write_changed_drafts(self, roots: set[str]) -> None:
        async with self._write_lock:
            rows = []
            for key, open_draft in self._open_drafts.items():
                if open_draft.root in roots and (text := open_draft.get_text()) != open_draft.published_text:
                    open_draft.published_text = text
                    rows.append(
                        {
                            "key": key,
                            "root": open_draft.root,
                            "task": open_draft.task,
                            "attempt": open_draft.attempt,
                            "text": text,
                        }
                    )
            if rows:
                await self._database.execute(self._upsert, rows)
                await self._notify_listeners(list({row["root"] for row in rows}))

    async def _delete_draft(self, key: str, draft: _OpenDraft) -> None:
        async with self._write_lock:  # wait for a write in progress, which would reinsert the row
            pass
        await self._database.execute(drafts.delete().where(drafts.c.key == key, drafts.c.attempt == draft.attempt))
        await self._notify_listeners([draft.root])

    async def _notify_listeners(self, roots: list[str]) -> None:
        for start in range(0, len(roots), _ROOTS_PER_NOTIFICATION):
            await send_notification(self._database, _CHANNEL, " ".join(roots[start : start + _ROOTS_PER_NOTIFICATION]))
