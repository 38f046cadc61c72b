"""The memories table. A function operates on one partition unless its docstring says otherwise."""

from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa

from perdure.core.errors import PerdureError
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import make_preview
from perdure.store.database import Database
from perdure.store.schema import memories
from perdure.store.vectors import PAGE_SIZE, PartitionTransaction

Layer = Literal["working", "episodic", "semantic", "lesson"]
SHORT_MEMORY_ID_LENGTH = 12


@dataclass(frozen=True)
class StoredMemory:
    """A row of the memories table."""

    id: str
    text: str
    tenant: str | None
    user: str | None
    layer: Layer
    importance: int
    tags: list[str]
    source: str | None
    conversation: str | None
    core: bool
    data: dict[str, Any]
    at: datetime
    stored_at: datetime
    expires_at: datetime | None
    reinforced_by: list[str]
    superseded_at: datetime | None
    superseded_by: str | None
    archived_at: datetime | None
    lifetime_days: float | None  # the days from its last use until it is archived; None means never
    retention_days: float | None  # the days from archiving until deletion
    deletes_at: datetime | None
    # The insertion sequence number, which breaks ties in `at`.
    position: int = field(repr=False)


@dataclass(frozen=True)
class MemoryFilter:
    """Selects the memories that match every field that is not None."""

    layers: Collection[Layer] | None = None
    min_importance: int | None = None
    tags: Collection[str] | None = None
    conversation: str | None = None
    source: str | None = None
    core: bool | None = None
    since: datetime | None = None
    until: datetime | None = None


MEMORY_COLUMNS = [memory_field.name for memory_field in fields(StoredMemory)]
_SELECT_MEMORIES = sa.select(*(memories.c[name] for name in MEMORY_COLUMNS))
_ID_CHARS = 32
_MIN_RENEWAL_FRACTION = 0.01  # a renewal that would extend a lifetime by less than this fraction is skipped


def compute_expiry(core: bool, lifetime_days: float | None, retention_days: float | None) -> dict[str, Any]:
    """Return the `expires_at` and `deletes_at` of a memory that is stored or used now."""
    expires_at = None if core or lifetime_days is None else get_utc_now() + timedelta(days=lifetime_days)
    deletes_at = None if expires_at is None or retention_days is None else expires_at + timedelta(days=retention_days)
    return {"expires_at": expires_at, "deletes_at": deletes_at}


async def get_memory(database: Database, partition: str, id: str) -> StoredMemory | None:
    """Return the memory `id` in `partition`, or None."""
    rows = await database.execute(_SELECT_MEMORIES.where(memories.c.partition == partition, _match_id(id)))
    return next((StoredMemory(*row) for row in rows), None)


async def iterate_memories(
    database: Database, partition: str, memory_filter: MemoryFilter, *, include_superseded: bool, archived: bool | None
) -> AsyncGenerator[list[StoredMemory]]:
    """Yield pages of the matching memories, newest first. If `archived` is None, it matches every memory."""
    query = _SELECT_MEMORIES.where(memories.c.partition == partition, *_build_filter_conditions(memory_filter))
    if not include_superseded:
        query = query.where(memories.c.superseded_at.is_(None))
    if archived is not None:
        query = query.where(memories.c.archived_at.is_not(None) if archived else memories.c.archived_at.is_(None))
    query = query.order_by(memories.c.at.desc(), memories.c.position.desc()).limit(PAGE_SIZE)

    required_tags = set(memory_filter.tags or ())  # matched in Python, because the column may be encrypted
    page_query = query
    while True:
        page = [StoredMemory(*row) for row in await database.execute(page_query)]
        yield [memory for memory in page if required_tags <= set(memory.tags)]
        if len(page) < PAGE_SIZE:
            return
        last_memory = page[-1]
        is_earlier_tie = (memories.c.at == last_memory.at) & (memories.c.position < last_memory.position)
        page_query = query.where((memories.c.at < last_memory.at) | is_earlier_tie)


def _build_filter_conditions(memory_filter: MemoryFilter) -> list[sa.ColumnElement[bool]]:
    conditions = [
        memories.c[name] == value
        for name in ("source", "conversation", "core")
        if (value := getattr(memory_filter, name)) is not None
    ]
    if memory_filter.layers:
        conditions.append(memories.c.layer.in_(memory_filter.layers))
    if memory_filter.min_importance:
        conditions.append(memories.c.importance >= memory_filter.min_importance)
    if memory_filter.since:
        conditions.append(memories.c.at >= memory_filter.since)
    if memory_filter.until:
        conditions.append(memories.c.at < memory_filter.until)
    return conditions


async def count_by_owner(database: Database) -> list[tuple[str | None, str | None, int]]:
    """Return the tenant, user and memory count of each owner, across all partitions."""
    owner_columns = (memories.c.tenant, memories.c.user)
    rows = await database.execute(
        sa.select(*owner_columns, sa.func.count()).group_by(*owner_columns).order_by(*owner_columns)
    )
    return [(tenant, user, count) for tenant, user, count in rows]


async def list_partitions_with_expired(database: Database, partition: str | None = None) -> list[str]:
    """Return the partitions that have a memory to archive or delete, limited to `partition` if it is given."""
    expired_partitions = sa.union(
        *(sa.select(memories.c.partition.label("key")).where(condition) for condition in _build_expiry_conditions())
    ).subquery()
    # Filter by `partition` in Python. Few memories are due, so the expiry indexes are faster than the partition's.
    return [key for (key,) in await database.execute(sa.select(expired_partitions.c.key)) if partition in (None, key)]


async def renew_lifetimes(database: Database, used_memories: Iterable[StoredMemory]) -> None:
    """Restart the lifetimes of `used_memories`. No search index has lifetimes, so no partition version changes."""
    is_expiring = memories.c.archived_at.is_(None) & memories.c.expires_at.is_not(None)
    renewal_rows = []
    for memory in used_memories:
        expiry_values = compute_expiry(memory.core, memory.lifetime_days, memory.retention_days)
        min_extension = timedelta(days=_MIN_RENEWAL_FRACTION * (memory.lifetime_days or 0))
        if (
            memory.expires_at
            and expiry_values["expires_at"]
            and expiry_values["expires_at"] - memory.expires_at > min_extension
        ):
            renewal_rows.append({"memory_id": memory.id, **expiry_values})
    if renewal_rows:
        await database.execute(
            memories.update().where(memories.c.id == sa.bindparam("memory_id"), is_expiring), renewal_rows
        )


async def insert_memories(
    transaction: PartitionTransaction, new_memories: Sequence[StoredMemory], embeddings: Iterable[Any]
) -> list[StoredMemory]:
    """Insert `new_memories`, and return them as stored. A memory whose id exists is not replaced."""
    stored_memories: dict[str, StoredMemory] = {}
    for start in range(0, len(new_memories), PAGE_SIZE):
        ids = [entry.id for entry in new_memories[start : start + PAGE_SIZE]]
        stored_memories |= {entry.id: entry for entry in await _find_memories(transaction, memories.c.id.in_(ids))}
    new_vectors = {}
    for memory, vector in zip(new_memories, embeddings, strict=True):
        if memory.id not in stored_memories:
            new_vectors[memory.id] = vector
            stored_memories[memory.id] = replace(memory, position=transaction.version + len(new_vectors))
    await transaction.insert_rows(
        memories.insert(), [{**vars(stored_memories[id]), "partition": transaction.partition} for id in new_vectors]
    )
    await transaction.set_vectors(new_vectors)
    return [stored_memories[entry.id] for entry in new_memories]


async def update_memory(
    transaction: PartitionTransaction, id: str, compute_changes: Callable[[StoredMemory], dict[str, Any]]
) -> StoredMemory | None:
    """Update the memory `id` with the values that `compute_changes` returns for it. Return None if it is missing."""
    for old_memory in await _find_memories(transaction, _match_id(id)):
        if values := compute_changes(old_memory):
            await transaction.execute(memories.update().where(_match_id(old_memory.id)).values(values))
            await transaction.mark_changed(old_memory.id)
        return replace(old_memory, **values)
    return None


async def supersede_memory(transaction: PartitionTransaction, id: str, new_memory: StoredMemory) -> StoredMemory:
    """Mark the earlier of the memory `id` and `new_memory` as superseded, and return the updated `new_memory`."""
    conditions = _match_id(id), memories.c.id != new_memory.id, memories.c.superseded_at.is_(None)
    for old_memory in [] if new_memory.superseded_at else await _find_memories(transaction, *conditions):
        earlier_memory, later_memory = (
            (new_memory, old_memory) if new_memory.at < old_memory.at else (old_memory, new_memory)
        )
        update = memories.update().where(memories.c.id == earlier_memory.id)
        await transaction.execute(update.values(superseded_at=later_memory.at, superseded_by=later_memory.id))
        await transaction.set_vectors({earlier_memory.id: None})
    return (await _find_memories(transaction, _match_id(new_memory.id)))[0]


async def delete_memories(transaction: PartitionTransaction, ids: Sequence[str]) -> int:
    """Delete the memories with these full or short `ids`, and return their number."""
    full_ids = [id for id in ids if isinstance(id, str) and id.isalnum() and len(id) == _ID_CHARS]
    prefix_conditions = [_match_id(id) for id in ids if not isinstance(id, str) or len(id) < _ID_CHARS]
    return await _delete_matching_memories(transaction, sa.or_(memories.c.id.in_(full_ids), *prefix_conditions))


async def delete_all_memories(transaction: PartitionTransaction) -> int:
    """Delete every memory of the partition, and return their number."""
    return await _delete_matching_memories(transaction)


async def expire_memories(transaction: PartitionTransaction) -> None:
    """Archive the memories whose lifetime has ended, and delete those whose retention period has ended."""
    is_due_for_archiving, is_due_for_deletion = _build_expiry_conditions()
    update = (
        memories.update()
        .where(memories.c.partition == transaction.partition, is_due_for_archiving)
        .returning(memories.c.id)
    )
    archived_rows = await transaction.execute(update.values(archived_at=memories.c.expires_at))
    await transaction.set_vectors(dict.fromkeys(archived_rows.scalars().all()))
    await _delete_matching_memories(transaction, is_due_for_deletion)


async def _delete_matching_memories(transaction: PartitionTransaction, *conditions: sa.ColumnElement[bool]) -> int:
    rows = await transaction.execute(
        sa.select(memories.c.id).where(memories.c.partition == transaction.partition, *conditions)
    )
    await transaction.delete_entries(memories, ids := rows.scalars().all())
    transaction.requires_secure_delete = True
    return len(ids)


async def _find_memories(transaction: PartitionTransaction, *conditions: sa.ColumnElement[bool]) -> list[StoredMemory]:
    rows = await transaction.execute(_SELECT_MEMORIES.where(memories.c.partition == transaction.partition, *conditions))
    return [StoredMemory(*row) for row in rows]


def _build_expiry_conditions() -> tuple[sa.ColumnElement[bool], sa.ColumnElement[bool]]:
    """Return the conditions that a memory is due for archiving, and for deletion."""
    now = get_utc_now()
    is_archived = memories.c.archived_at.is_not(None)
    return (memories.c.expires_at <= now) & ~is_archived, (memories.c.deletes_at <= now) & is_archived


def _match_id(id: str) -> sa.ColumnElement[bool]:
    """Return the condition that matches `id`, which is a full id or a prefix as the commands print it."""
    if not isinstance(id, str):
        raise PerdureError(f"A memory's id is text, not {make_preview(repr(id), 40)}. Pass each id by itself.")
    if not id.isalnum() or len(id) < SHORT_MEMORY_ID_LENGTH:
        return sa.false()
    return memories.c.id == id if len(id) >= _ID_CHARS else memories.c.id.startswith(id)
