"""Operations on all partitions: opening them, expiring memories, repairing indexes and recomputing embeddings."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.settings import Settings
from perdure.core.utils.concurrency import run_in_background
from perdure.core.utils.text import describe_error
from perdure.services.search.billing import Payer
from perdure.services.search.embedding import Vectors
from perdure.services.search.partitions import Partitions
from perdure.services.search.points import prepend_heading
from perdure.store import key_rotation, memories
from perdure.store.database import Database, DatabaseError
from perdure.store.ledger import Ledger
from perdure.store.vectors import PartitionTransaction

MAINTENANCE_INTERVAL_SECONDS = 60.0
_REPAIR_PAGES_PER_INTERVAL = 20  # pages of partitions that are compared with the server


@asynccontextmanager
async def open_partitions(
    settings: Settings, database: Database, ledger: Ledger | None = None
) -> AsyncIterator[Partitions]:
    """Open the partitions, and run periodic maintenance in the background until the context exits."""
    # Without this check, a process that has no encryption key would write plaintext into an encrypted database.
    await key_rotation.require_keys(database)
    partitions = Partitions(database, settings, ledger)
    async with aclosing(partitions.indexes):
        # A worker checks the server at startup instead, because a Qdrant error must not fail a task.
        if not database.retries_outages:
            await partitions.indexes.check_server()
        async with run_in_background(_run_periodic_maintenance(partitions)):
            yield partitions


async def run_maintenance(partitions: Partitions) -> bool:
    """Archive expired memories and repair every index. Return False if the Qdrant server failed."""
    await _run_local_maintenance(partitions)
    async for _ in partitions.indexes.repair_server():
        pass
    return not partitions.indexes.server_error


async def reindex_partitions(partitions: Partitions, progress: Callable[[int, int], None]) -> int:
    """Recompute every embedding with the current embedder, rebuild the server's index, and return the entry count.

    Raises:
        PerdureError: The vectors in SQL were replaced, but the Qdrant server failed.
    """
    entry_count = 0
    expected_count = await partitions.tables.count_vectors()
    async for states in partitions.tables.iterate_states():
        for state in states:
            entry_count += await _reembed_partition(partitions, state.key)
            progress(entry_count, max(entry_count, expected_count))

    await partitions.indexes.clear_server()
    if not entry_count and partitions.indexes.uses_server:
        # No upsert will create the collection, and a worker's key may lack the permission to create it later.
        [vector] = await partitions.embedder.embed(["size"], Payer())
        await partitions.indexes.create_server_collection(len(vector))

    if partitions.indexes.server_error or not await run_maintenance(partitions):
        raise PerdureError(
            f"The vectors in SQL were updated, but Qdrant failed: {partitions.indexes.server_error}. "
            "Check PERDURE_QDRANT_URL, then run `perdure memory reindex` again."
        )
    return entry_count


async def _run_local_maintenance(partitions: Partitions) -> None:
    for partition_key in await memories.list_partitions_with_expired(partitions.database):
        await partitions.write(partition_key, memories.expire_memories)
    await partitions.indexes.clean_embedded_indexes()
    await partitions.indexes.sync_pending_partitions()


async def _run_periodic_maintenance(partitions: Partitions) -> None:
    """Do the work of `run_maintenance` at each interval, but spread a large server repair over several intervals."""
    repair_pages = partitions.indexes.repair_server()
    while True:
        await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
        try:
            await _run_local_maintenance(partitions)
            for _ in range(_REPAIR_PAGES_PER_INTERVAL):
                await anext(repair_pages)
        except StopAsyncIteration:
            repair_pages = partitions.indexes.repair_server()
        except (PerdureError, DatabaseError) as error:
            log.warning("memory store maintenance failed", error=describe_error(error))


async def _reembed_partition(partitions: Partitions, partition_key: str) -> int:
    """Replace all of a partition's vectors in one transaction, and return how many it has.

    Embedding is slow, so it runs outside the partition's lock. If texts are written in the meantime, they are embedded
    in another iteration.
    """
    vectors_by_text: dict[str, Vectors] = {}

    async def replace_vectors(transaction: PartitionTransaction) -> int:
        rows = await transaction.list_texts()
        texts_by_id = {entry_id: prepend_heading(heading, text) for entry_id, heading, text in rows}
        if missing_texts := set(texts_by_id.values()) - vectors_by_text.keys():
            raise _MissingVectorsError(list(missing_texts))
        await transaction.set_vectors({entry_id: vectors_by_text[text] for entry_id, text in texts_by_id.items()})
        return len(texts_by_id)

    while True:
        sample_vector = next(iter(vectors_by_text.values()), None)
        try:
            return await partitions.write(partition_key, replace_vectors, sample_vector, replaces_all_vectors=True)
        except _MissingVectorsError as error:
            vectors = await partitions.embedder.embed(error.texts, Payer())
            vectors_by_text.update(zip(error.texts, vectors, strict=True))


class _MissingVectorsError(Exception):
    """Rolls back a reindex transaction because `texts` have not been embedded yet."""

    def __init__(self, texts: list[str]) -> None:
        super().__init__(f"{len(texts)} texts have no new vector")
        self.texts = texts
