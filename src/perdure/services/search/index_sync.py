"""Synchronises an index with SQL, whether the index is new, behind, ahead or corrupt."""

import asyncio
from collections.abc import Sequence

from perdure.core.logging import log
from perdure.core.utils.progress import ProgressCallback
from perdure.services.search.index import Checkpoint, PartitionIndex, compute_epoch
from perdure.services.search.points import build_point
from perdure.store import index_entries
from perdure.store.database import Database
from perdure.store.index_entries import EntryChange
from perdure.store.vectors import PAGE_SIZE, PartitionState

_MIN_CHANGES_FOR_PROGRESS = 2 * PAGE_SIZE


async def sync_index(
    database: Database, index: PartitionIndex, partition: PartitionState, progress: ProgressCallback
) -> int:
    """Apply the changes that `index` lacks, or rebuild it if it has diverged from SQL. Return its new version."""
    checkpoint = await asyncio.to_thread(index.get_checkpoint)
    if not checkpoint:
        return await _apply_changes_after(database, index, partition, 0, progress)
    if await _has_diverged(database, checkpoint, partition):
        return await _rebuild_index(database, index, partition, progress, "it has changes that the database lacks")
    if checkpoint.version >= partition.version:
        return checkpoint.version
    return await _apply_changes_after(database, index, partition, checkpoint.version, progress)


async def verify_point_count(
    database: Database, index: PartitionIndex, partition: PartitionState, index_version: int, progress: ProgressCallback
) -> None:
    """Rebuild `index` if SQL is also at `index_version` but has a different number of entries."""
    point_count = await asyncio.to_thread(index.count_points)
    entry_count, database_version = await index_entries.count_entries(database, partition.key)
    if database_version == index_version and entry_count != point_count:
        reason = f"it has {point_count} entries, and the database has {entry_count}"
        await _rebuild_index(database, index, partition, progress, reason)


async def _has_diverged(database: Database, checkpoint: Checkpoint, partition: PartitionState) -> bool:
    if checkpoint.epoch != compute_epoch(partition):
        return True
    # If SQL lacks the index's last change, the database was restored from a backup or is a different database.
    return not await index_entries.has_changed(database, checkpoint.last_entry_id, checkpoint.version)


async def _rebuild_index(
    database: Database, index: PartitionIndex, partition: PartitionState, progress: ProgressCallback, reason: str
) -> int:
    log.warning("rebuilding a search index", partition=partition.key, reason=reason)
    await asyncio.to_thread(index.clear)
    return await _apply_changes_after(database, index, partition, 0, progress)


async def _apply_changes_after(
    database: Database, index: PartitionIndex, partition: PartitionState, start_version: int, progress: ProgressCallback
) -> int:
    """Apply pages of changes after `start_version` until SQL has no more, and return the last version.

    The loop tracks its own version instead of rereading the checkpoint. If it overwrites newer changes that a faster
    process has already sent, it therefore sends those changes again.
    """
    version = start_version
    change_count = partition.version - start_version
    while changes := await index_entries.list_changes(database, partition.key, version):
        if change_count > _MIN_CHANGES_FOR_PROGRESS:
            progress("Indexing", min(version - start_version, change_count), change_count)
        await asyncio.to_thread(_apply_page, index, partition, changes)
        version = changes[-1].version

    if version > start_version:
        await asyncio.to_thread(index.commit)
    return version


def _apply_page(index: PartitionIndex, partition: PartitionState, changes: Sequence[EntryChange]) -> None:
    points = [
        build_point(change.entry, change.vector, partition.salt) for change in changes if change.entry and change.vector
    ]
    deleted_ids = [change.id for change in changes if not change.entry]
    index.apply_changes(points, deleted_ids, Checkpoint(compute_epoch(partition), changes[-1].version, changes[-1].id))
