"""The queries with which a search index synchronizes. An entry is a memory or a passage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure.store.database import Database
from perdure.store.documents import PASSAGE_COLUMNS, Passage
from perdure.store.memories import MEMORY_COLUMNS, StoredMemory
from perdure.store.schema import memories, partitions, passages, vectors
from perdure.store.vectors import PAGE_SIZE

Entry = StoredMemory | Passage

_COLUMNS = [*(memories.c[name] for name in MEMORY_COLUMNS), *(passages.c[name] for name in PASSAGE_COLUMNS)]
_ENTRY_JOIN = vectors.outerjoin(memories, memories.c.id == vectors.c.id).outerjoin(
    passages, passages.c.id == vectors.c.id
)
_IS_SEARCHABLE = vectors.c.vector.is_not(None)


class EntryChange(NamedTuple):
    """A change to one search index entry."""

    id: str
    version: int
    vector: bytes | None
    entry: Entry | None  # None if the entry was removed from the index


async def list_changes(database: Database, partition: str, after: int) -> list[EntryChange]:
    """Return the next page of changes in `partition` whose version is greater than `after`."""
    query = sa.select(vectors.c.id, vectors.c.version, vectors.c.vector, *_COLUMNS).select_from(_ENTRY_JOIN)
    query = query.where(vectors.c.partition == partition, vectors.c.version > after)
    rows = await database.execute(query.order_by(vectors.c.version).limit(PAGE_SIZE))
    return [
        EntryChange(id, version, vector, _parse_entry(row) if vector else None) for id, version, vector, *row in rows
    ]


async def get_searchable_entries(database: Database, partition: str, ids: Sequence[str]) -> dict[str, Entry]:
    """Return the entries among `ids` that are searchable in `partition`, by id."""
    query = sa.select(vectors.c.partition, *_COLUMNS).select_from(_ENTRY_JOIN).where(_IS_SEARCHABLE)
    entries = {}
    for start in range(0, len(ids), PAGE_SIZE):
        # Filter by partition in Python. In SQL, that condition would make SQLite scan the whole partition.
        batch_query = query.where(vectors.c.id.in_(ids[start : start + PAGE_SIZE]))
        for row_partition, *row in await database.execute(batch_query):
            if row_partition == partition and (entry := _parse_entry(row)):
                entries[entry.id] = entry
    return entries


async def has_changed(database: Database, id: str, version: int) -> bool:
    """Return whether the entry `id` changed at `version` or later."""
    return bool(await database.execute(sa.select(vectors.c.id).where(vectors.c.id == id, vectors.c.version >= version)))


async def count_entries(database: Database, partition: str) -> tuple[int, int]:
    """Return the number of searchable entries in `partition` and its version, from one snapshot."""
    count_query = sa.select(sa.func.count()).where(vectors.c.partition == partition, _IS_SEARCHABLE).scalar_subquery()
    rows = await database.execute(sa.select(count_query, partitions.c.version).where(partitions.c.key == partition))
    return next(((count, version) for count, version in rows), (0, 0))


def _parse_entry(row: Sequence[Any]) -> Entry | None:
    memory_values = row[: len(MEMORY_COLUMNS)]
    passage_values = row[len(MEMORY_COLUMNS) :]
    return StoredMemory(*memory_values) if memory_values[0] else Passage(*passage_values) if passage_values[0] else None
