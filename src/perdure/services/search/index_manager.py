"""Routes index operations to the Qdrant server, and falls back to the embedded engine without one or in an outage."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from cachetools import TTLCache

from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.core.utils.progress import ProgressCallback
from perdure.services.search import index_sync
from perdure.services.search.embedded_engine import EmbeddedEngine
from perdure.services.search.index import (
    PartitionIndex,
    RequestRefusedError,
    SearchEngine,
    SearchIndexError,
    compute_epoch,
)
from perdure.store.database import Database
from perdure.store.vectors import PAGE_SIZE, PartitionState, VectorStore

if TYPE_CHECKING:
    from perdure.services.search import server_engine
else:
    server_engine = lazy.import_lazily("perdure.services.search.server_engine")

SERVER_RETRY_DELAY_SECONDS = 5.0  # how long the server is bypassed after a failure
RECOUNT_INTERVAL_SECONDS = 600  # how often the point count of an index in use is compared with SQL
_EMBEDDED_ATTEMPTS = 3  # deleting a memory removes the partition's directory, possibly during a search

type _IndexKey = tuple[SearchEngine, str]  # an engine and a partition key


class IndexManager:
    """Keeps the indexes of both engines in sync with SQL, and chooses the engine for each operation.

    Attributes:
        server_error: The server's last error, or None if its last operation succeeded.
        progress: Receives the progress of a long index build.
    """

    def __init__(self, database: Database, settings: Settings) -> None:
        self.server_error: str | None = None
        self.progress: ProgressCallback = _log_progress
        self._database = database
        self._settings = settings
        self._vector_store = VectorStore(database)
        self._embedded_engine = EmbeddedEngine(settings.home)
        self._server_engine: server_engine.ServerEngine | None = None
        self._server_failure_time = 0.0
        # The partitions that this process changed while the server was down.
        self._pending_partition_keys: set[str] = set()
        self._verified_indexes: TTLCache[_IndexKey, bool] = TTLCache(10_000, RECOUNT_INTERVAL_SECONDS)
        self._sync_locks: WeakValueDictionary[_IndexKey, asyncio.Lock] = WeakValueDictionary()
        self._shielded_tasks: set[asyncio.Task[Any]] = set()

    @property
    def uses_server(self) -> bool:
        """Whether a Qdrant server is configured, reachable or not."""
        return bool(self._settings.qdrant_url)

    async def run_with_index[T](self, partition: PartitionState, operation: Callable[[PartitionIndex], T]) -> T:
        """Sync the partition's index with SQL, then call `operation` with it in a thread.

        Raises:
            PerdureError: The embedded engine failed on every attempt.
        """
        if server := await self._get_available_server():
            try:
                return await self._run_shielded(self._sync_and_run(server, partition, operation))
            except SearchIndexError as error:
                self._record_server_error(error)

        for _ in range(_EMBEDDED_ATTEMPTS):
            try:
                return await self._run_shielded(self._sync_and_run(self._embedded_engine, partition, operation))
            except SearchIndexError as error:
                reason = str(error)
                log.warning("rebuilding a search index", partition=partition.key, reason=reason)
                partition = await self._vector_store.get_state(partition.key) or partition
        raise PerdureError(f"The search index failed: {reason}. Check PERDURE_HOME, and that its disk has free space.")

    def request_recount(self, partition_key: str) -> None:
        """Make the partition's next search compare its point count with SQL."""
        self._verified_indexes.pop((self._server_engine or self._embedded_engine, partition_key), None)

    async def propagate_write(self, partition_key: str, *, is_secure_delete: bool) -> None:
        """Send a committed write to the server, and after a secure delete remove the embedded index's files.

        Otherwise the embedded index is not updated until it is next searched.
        """
        if is_secure_delete:
            states = await self._vector_store.list_states([partition_key])
            await self._embedded_engine.remove_outdated_directories({partition_key}, states)
        if self.uses_server:
            await self._sync_to_server(partition_key)

    async def sync_pending_partitions(self) -> bool:
        """Send the server the writes of this process that it missed. Return False if it is still failing."""
        while self._pending_partition_keys:
            if not await self._sync_to_server(self._pending_partition_keys.pop()):
                return False
        return True

    async def clean_embedded_indexes(self) -> None:
        """Remove the index directories that are outdated, belong to empty partitions, or exceed the limit."""
        if partition_keys := await self._embedded_engine.list_partition_keys():
            states = await self._vector_store.list_nonempty_states(partition_keys)
            await self._embedded_engine.remove_outdated_directories(partition_keys, states)
            await asyncio.to_thread(self._embedded_engine.evict_unused_directories)

    async def repair_server(self) -> AsyncIterator[None]:
        """Compare every partition on the server with SQL and repair the differences, yielding after each page.

        This detects what no search or write would: a restored snapshot, or the unsent writes of a process that exited.
        """
        server = await self._get_available_server()
        if not server:
            return
        try:
            async for states in self._vector_store.iterate_states():
                await self._sync_stale_partitions(server, states)
                yield

            cursor = None
            while True:
                partition_keys, cursor = await asyncio.to_thread(server.list_partition_keys, cursor)
                await self._delete_orphaned_partitions(server, partition_keys)
                self.server_error = None
                if not cursor:
                    return
                yield
        except SearchIndexError as error:
            self._record_server_error(error)

    async def check_server(self) -> None:
        """Raise `PerdureError` if the server's URL, key, version or strict mode is wrong. An outage is only logged."""
        await self._call_server(lambda server: server.check_access())

    async def clear_server(self) -> None:
        """Delete everything from the server, even if it failed recently. A failure sets `server_error`."""
        self.server_error = None
        await self._call_server(lambda server: server.drop_collection())

    async def create_server_collection(self, vector_size: int) -> None:
        """Create the server's collection if it is missing. A failure sets `server_error`."""
        await self._call_server(lambda server: server.create_collection(vector_size))

    async def aclose(self) -> None:
        """Cancel the running index operations, and close both engines."""
        for task in self._shielded_tasks:
            task.cancel()
        await asyncio.gather(*self._shielded_tasks, return_exceptions=True)
        self._embedded_engine.close()
        if self._server_engine:
            self._server_engine.close()

    async def _sync_and_run[T](
        self, engine: SearchEngine, partition: PartitionState, operation: Callable[[PartitionIndex], T]
    ) -> T:
        index_key = (engine, partition.key)
        async with engine.open_index(partition) as index:
            async with self._get_sync_lock(index_key):
                version = await index_sync.sync_index(self._database, index, partition, self.progress)
                if index_key not in self._verified_indexes:
                    await index_sync.verify_point_count(self._database, index, partition, version, self.progress)
                    self._verified_indexes[index_key] = True
            result = await asyncio.to_thread(operation, index)
        if engine is self._server_engine:
            self.server_error = None
        return result

    async def _call_server(self, operation: Callable[[server_engine.ServerEngine], None]) -> None:
        """Run `operation` in a thread if the server is available. A failure sets `server_error` and is not raised."""
        if server := await self._get_available_server():
            try:
                await asyncio.to_thread(operation, server)
            except SearchIndexError as error:
                self._record_server_error(error)

    async def _sync_to_server(self, partition_key: str) -> bool:
        """Sync one partition to the server and return True, or mark it as pending and return False."""
        if server := await self._get_available_server():
            try:
                for state in await self._vector_store.list_states([partition_key]):
                    await self._sync_partition(server, state)
            except SearchIndexError as error:
                self._record_server_error(error)
            else:
                self.server_error = None
                return True
        self._pending_partition_keys.add(partition_key)
        return False

    async def _sync_stale_partitions(
        self, server: server_engine.ServerEngine, states: Sequence[PartitionState]
    ) -> None:
        checkpoints = await asyncio.to_thread(server.get_checkpoints, [state.key for state in states])
        for state in states:
            checkpoint = checkpoints.get(state.key)
            is_current = checkpoint and checkpoint.epoch == compute_epoch(state) and checkpoint.version == state.version
            if not is_current:
                await self._sync_partition(server, state)

    async def _delete_orphaned_partitions(self, server: server_engine.ServerEngine, partition_keys: list[str]) -> None:
        stored_keys = {state.key for state in await self._vector_store.list_states(partition_keys)}
        for orphaned_key in set(partition_keys) - stored_keys:
            await asyncio.to_thread(server_engine.ServerPartition(server, orphaned_key).clear)

    async def _sync_partition(self, engine: SearchEngine, partition: PartitionState) -> None:
        async with engine.open_index(partition) as index, self._get_sync_lock((engine, partition.key)):
            await index_sync.sync_index(self._database, index, partition, self.progress)

    def _get_sync_lock(self, index_key: _IndexKey) -> asyncio.Lock:
        return self._sync_locks.setdefault(index_key, asyncio.Lock())

    async def _run_shielded[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` to completion even if the caller is cancelled. An index build can outlast a step."""
        task = asyncio.create_task(coroutine)
        self._shielded_tasks.add(task)
        task.add_done_callback(self._shielded_tasks.discard)
        return await asyncio.shield(task)

    async def _get_available_server(self) -> server_engine.ServerEngine | None:
        has_failed_recently = (
            self.server_error and time.monotonic() < self._server_failure_time + SERVER_RETRY_DELAY_SECONDS
        )
        if not self.uses_server or has_failed_recently:
            return None
        if not self._server_engine:
            # The lambda moves the slow lazy import into the thread too.
            new_engine = await asyncio.to_thread(lambda: server_engine.ServerEngine(self._settings))
            self._server_engine = self._server_engine or new_engine  # a concurrent call may have set it
        return self._server_engine

    def _record_server_error(self, error: SearchIndexError) -> None:
        """Start bypassing the server, and log the error once for each outage or distinct refusal."""
        if isinstance(error, RequestRefusedError):
            if self.server_error != str(error):
                log.error("Qdrant refuses requests; using the embedded index until this is fixed", error=str(error))
        elif self.server_error is None:
            log.warning("Qdrant failed; using the embedded index until it recovers", error=str(error))
        self.server_error = str(error)
        self._server_failure_time = time.monotonic()


def _log_progress(label: str, done_count: float, total_count: int) -> None:
    """Log at the start, and whenever a page of changes crosses a multiple of 10%."""
    if not done_count or int(10 * done_count / total_count) > int(10 * (done_count - PAGE_SIZE) / total_count):
        log.info("indexing for search", done=f"{done_count / total_count:.0%}", changes=total_count)


async def check_server(database: Database, settings: Settings) -> None:
    """Validate the Qdrant settings at worker startup. The worker opens its own indexes only when a task needs them."""
    async with aclosing(IndexManager(database, settings)) as index_manager:
        await index_manager.check_server()
