"""`MemoryStore`, the public API for reading, searching and editing long-term memories."""

import asyncio
import builtins
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, Self, Unpack

from pydantic_core import to_jsonable_python

from perdure.core.errors import PerdureError
from perdure.core.masking import Masking
from perdure.core.masking.placeholders import strip_tags
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.memory.long_term.records import (
    Hit,
    MemoryChanges,
    MemoryDetails,
    MemoryFilters,
    MemoryInput,
    NewMemory,
    get_partition_key,
    parse_filters,
    validate_input,
)
from perdure.services.search import maintenance, ranking
from perdure.services.search.billing import Payer
from perdure.services.search.partitions import Partitions, validate_limit, validate_search
from perdure.store import memories
from perdure.store.database import Database
from perdure.store.memories import StoredMemory, compute_expiry
from perdure.store.vectors import PartitionTransaction

_MAX_REINFORCING_SOURCES = 100
# The fields that a new fact takes from the fact that it supersedes.
_INHERITED_FIELDS = ("importance", "core", "lifetime_days", "retention_days")
_MASKED_FIELDS = ("text", "tags", "data")
_PLACEHOLDER_TEXT = "-"  # lets `MemoryInput` validate the other fields when there is no text


class MemoryStore:
    """Stores and searches memories, each in the scope of one tenant and one user. Create it with `open`.

    No method reads or changes anything outside the scope that its `user` and `tenant` select, even by id. None is an
    ordinary scope value, never a wildcard. Lessons belong to a whole tenant, so they are stored with `user=None`.
    Every method that takes an id also accepts its first 12 characters.

    Args:
        partitions: The open search backend.
        masking: The rules for hiding secrets in texts, tags, data and queries.
    """

    def __init__(self, partitions: Partitions, masking: Masking) -> None:
        self.partitions = partitions
        self._masking = masking

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: Settings | None = None, *, database: Database | None = None, masking: Masking | None = None
    ) -> AsyncIterator[Self]:
        """Open the store. While it is open, it runs `tidy` every minute.

        The embedder and the index are loaded on first use.

        Args:
            settings: The settings. Defaults to the `PERDURE_*` environment variables.
            database: An open database to use. It stays open when the store closes.
            masking: The rules for hiding secrets. Defaults to the built-in patterns.

        Raises:
            PerdureError: An encryption key is missing, or the Qdrant server refuses the configuration.
        """
        settings = settings or Settings.load()
        async with AsyncExitStack() as stack:
            database = database or await stack.enter_async_context(Database.open(settings))
            partitions = await stack.enter_async_context(maintenance.open_partitions(settings, database))
            yield cls(partitions, masking or Masking())

    def masked_by(self, masking: Masking) -> Self:
        """Return a view of the same store with different masking.

        Args:
            masking: The rules for hiding secrets.
        """
        return type(self)(self.partitions, masking)

    async def add(
        self, text: str, *, user: str | None = None, tenant: str | None = None, **details: Unpack[MemoryDetails]
    ) -> StoredMemory:
        """Mask and store one memory. No chat model is called, and duplicates are not merged.

        Args:
            text: The memory's text.
            user: The scope's user.
            tenant: The scope's tenant.
            **details: The optional fields, which `MemoryDetails` describes.

        Returns:
            The new memory, or the existing one with the same `key`.

        Raises:
            PerdureError: A field is invalid, or the embedder failed.
        """
        [memory] = await self.add_many([{"text": text, **details}], user=user, tenant=tenant)
        return memory

    async def add_many(
        self, new_memories: Iterable[NewMemory], *, user: str | None = None, tenant: str | None = None
    ) -> builtins.list[StoredMemory]:
        """Store several memories in one transaction, which is much faster than calling `add` for each.

        Args:
            new_memories: Dictionaries with `text` and any fields of `MemoryDetails`.
            user: The scope's user.
            tenant: The scope's tenant.

        Returns:
            The stored memories, in the same order.

        Raises:
            PerdureError: A field is invalid, or the embedder failed.
        """
        partition_key = get_partition_key(tenant, user)
        # Masking a large batch would block the event loop.
        records = await asyncio.to_thread(lambda: [self._build_memory(fields, tenant, user) for fields in new_memories])
        if not records:
            return []
        vectors = await self.partitions.embedder.embed([record.text for record in records], Payer(tenant, user))
        return await self.partitions.write(
            partition_key, lambda transaction: memories.insert_memories(transaction, records, vectors), vectors
        )

    async def search(
        self,
        query: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        limit: int = 10,
        tokens: int | None = None,
        **filters: Unpack[MemoryFilters],
    ) -> builtins.list[Hit]:
        """Search by meaning, keywords, date and context. Superseded and archived memories are never returned.

        Args:
            query: The text to search for.
            user: The scope's user.
            tenant: The scope's tenant.
            limit: The maximum number of hits.
            tokens: The approximate maximum size of the hits' texts together.
            **filters: The fields of `MemoryFilters`. `layers` defaults to semantic and episodic.

        Returns:
            The hits, best first. Even the best may be irrelevant, so check its `similarity`.

        Raises:
            PerdureError: An argument is invalid, or the embedder or the index failed.
        """
        filters["layers"] = filters.get("layers") or ("semantic", "episodic")
        hits = await self._search_scope(query, tenant, user, limit, filters, hybrid=True)
        return ranking.select_within_tokens(tokens, hits)

    async def nearest(
        self,
        text: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        limit: int = 5,
        **filters: Unpack[MemoryFilters],
    ) -> builtins.list[Hit]:
        """Find the facts that `text` may duplicate or contradict, by cosine similarity alone.

        Args:
            text: The text to compare.
            user: The scope's user.
            tenant: The scope's tenant.
            limit: The maximum number of hits.
            **filters: The fields of `MemoryFilters`. `layers` defaults to semantic.

        Returns:
            The hits, most similar first.

        Raises:
            PerdureError: An argument is invalid, or the embedder or the index failed.
        """
        if not filters.get("layers"):
            filters["layers"] = ["semantic"]
        return await self._search_scope(text, tenant, user, limit, filters, hybrid=False)

    async def get(self, id: str, *, user: str | None = None, tenant: str | None = None) -> StoredMemory | None:
        """Return one memory, even a superseded or archived one, or None if the scope does not have it.

        Args:
            id: The memory's id.
            user: The scope's user.
            tenant: The scope's tenant.
        """
        partition_key = await self._refresh_partition(tenant, user)
        return await memories.get_memory(self.partitions.database, partition_key, id)

    async def list(
        self,
        *,
        user: str | None = None,
        tenant: str | None = None,
        limit: int | None = None,
        superseded: bool = False,
        archived: bool | None = None,
        **filters: Unpack[MemoryFilters],
    ) -> builtins.list[StoredMemory]:
        """Return the memories of every layer, newest first by `at`. This needs no embedder.

        Args:
            user: The scope's user.
            tenant: The scope's tenant.
            limit: The maximum number of memories. Defaults to all.
            superseded: Include superseded facts.
            archived: False excludes archived memories, and True returns only those.
            **filters: The fields of `MemoryFilters`.

        Raises:
            PerdureError: An argument is invalid.
        """
        memory_filter = parse_filters(filters)
        if limit is not None:
            validate_limit(limit)
        partition_key = await self._refresh_partition(tenant, user)

        records: builtins.list[StoredMemory] = []
        pages = memories.iterate_memories(
            self.partitions.database, partition_key, memory_filter, include_superseded=superseded, archived=archived
        )
        async with aclosing(pages):
            async for page in pages:
                records += page
                if limit and len(records) >= limit:
                    break
        return records[:limit]

    async def export(self, *, user: str | None = None, tenant: str | None = None) -> builtins.list[dict[str, Any]]:
        """Return every memory in a scope as JSON values, oldest first, including superseded and archived ones.

        Args:
            user: The scope's user.
            tenant: The scope's tenant.
        """
        records = await self.list(user=user, tenant=tenant, superseded=True)
        return [to_jsonable_python(record, exclude={"position"}) for record in reversed(records)]

    async def reinforce(
        self, id: str, *, source: str, user: str | None = None, tenant: str | None = None, importance: int | None = None
    ) -> StoredMemory | None:
        """Record that `source` repeated a memory, and restart the memory's lifetime.

        Args:
            id: The memory's id.
            source: What repeated it, such as a task id. Each source counts once, and the memory's own does not count.
            user: The scope's user.
            tenant: The scope's tenant.
            importance: Raise the memory's importance to this value, if it is lower.

        Returns:
            The updated memory, or None if it does not exist or is archived.

        Raises:
            PerdureError: `source` or `importance` is invalid.
        """
        fields = {"text": _PLACEHOLDER_TEXT, "source": source, "importance": importance or 1}
        repetition = validate_input(MemoryInput, fields, "memory")

        def compute_changes(stored_memory: StoredMemory) -> dict[str, Any]:
            if stored_memory.archived_at or repetition.source in (stored_memory.source, *stored_memory.reinforced_by):
                return {}
            return {
                "reinforced_by": [*stored_memory.reinforced_by, repetition.source][-_MAX_REINFORCING_SOURCES:],
                "importance": max(stored_memory.importance, repetition.importance),
                **compute_expiry(stored_memory.core, stored_memory.lifetime_days, stored_memory.retention_days),
            }

        partition_key = await self._refresh_partition(tenant, user)
        memory = await self.partitions.write(
            partition_key, lambda transaction: memories.update_memory(transaction, id, compute_changes)
        )
        return None if memory and memory.archived_at else memory

    async def renew(self, used_memories: Iterable[StoredMemory]) -> None:
        """Restart the lifetimes of memories. A task's recall does this, but `search` does not.

        Args:
            used_memories: The memories that were used.
        """
        await memories.renew_lifetimes(self.partitions.database, used_memories)

    async def restore(self, id: str, *, user: str | None = None, tenant: str | None = None) -> StoredMemory | None:
        """Make an archived memory searchable again, with a new lifetime.

        Args:
            id: The memory's id.
            user: The scope's user.
            tenant: The scope's tenant.

        Returns:
            The memory, or None if it does not exist.
        """
        archived_memory = await self.get(id, user=user, tenant=tenant)
        if not archived_memory or not archived_memory.archived_at:
            return archived_memory
        embedded_text = archived_memory.text
        vectors = await self.partitions.embedder.embed([embedded_text], Payer(tenant, user))

        def compute_changes(stored_memory: StoredMemory) -> dict[str, Any]:
            if stored_memory.text != embedded_text:
                return {}
            return {
                "archived_at": None,
                **compute_expiry(stored_memory.core, stored_memory.lifetime_days, stored_memory.retention_days),
            }

        async def restore_memory(transaction: PartitionTransaction) -> StoredMemory | None:
            memory = await memories.update_memory(transaction, id, compute_changes)
            if memory and memory.text == embedded_text and not memory.superseded_at:
                await transaction.set_vectors({memory.id: vectors[0]})
            return memory

        memory = await self.partitions.write(get_partition_key(tenant, user), restore_memory, vectors)
        if memory and memory.archived_at:  # its text was corrected concurrently, so the vector is stale
            return await self.restore(id, user=user, tenant=tenant)
        return memory

    async def supersede(
        self,
        id: str,
        text: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        **details: Unpack[MemoryDetails],
    ) -> StoredMemory:
        """Add a fact that replaces another. The old fact keeps its text and dates, but is no longer searched.

        The new fact is stored even if the old one is deleted or already superseded. If the new fact has the earlier
        `at`, it is the one that is superseded.

        Args:
            id: The id of the old fact.
            text: The text of the new fact.
            user: The scope's user.
            tenant: The scope's tenant.
            **details: The fields of `MemoryDetails`. `importance`, `core` and the lifetimes default to the old fact's.
                Pass a `key` to make the call idempotent, or to replace several facts with one.

        Returns:
            The new fact.

        Raises:
            PerdureError: A field is invalid, or the embedder failed.
        """
        old_fact = await self.get(id, user=user, tenant=tenant)
        inherited_fields = {name: getattr(old_fact, name) for name in _INHERITED_FIELDS} if old_fact else {}
        new_fact = self._build_memory({"text": text, **inherited_fields, **details}, tenant, user)
        vectors = await self.partitions.embedder.embed([new_fact.text], Payer(tenant, user))

        async def replace_fact(transaction: PartitionTransaction) -> StoredMemory:
            [stored_fact] = await memories.insert_memories(transaction, [new_fact], vectors)
            return await memories.supersede_memory(transaction, id, stored_fact)

        return await self.partitions.write(get_partition_key(tenant, user), replace_fact, vectors)

    async def correct(
        self, id: str, *, user: str | None = None, tenant: str | None = None, **changes: Unpack[MemoryChanges]
    ) -> StoredMemory | None:
        """Update a memory in place, without keeping the old values.

        To keep a working note permanently, call `correct(id, layer="semantic")`.

        Args:
            id: The memory's id.
            user: The scope's user.
            tenant: The scope's tenant.
            **changes: New values for `text`, `layer`, `importance`, `tags`, `core` or `data`.

        Returns:
            The updated memory, or None if it does not exist.

        Raises:
            PerdureError: A field is invalid or cannot be changed, or the embedder failed.
        """
        editable_fields = MemoryChanges.__annotations__.keys()
        if unknown_fields := changes.keys() - editable_fields:
            raise PerdureError(f"Cannot correct {', '.join(unknown_fields)}, only {', '.join(editable_fields)}.")
        new_values = self._validate_changes(changes, tenant, user)
        vectors = None
        if "text" in new_values:
            vectors = await self.partitions.embedder.embed([new_values["text"]], Payer(tenant, user))
        previous_text = ""

        def compute_changes(stored_memory: StoredMemory) -> dict[str, Any]:
            nonlocal previous_text
            previous_text = stored_memory.text
            if new_values.get("core", stored_memory.core) == stored_memory.core:
                return new_values
            # An archived memory stays archived until it is restored, and has no lifetime until then.
            never_expires = new_values["core"] or bool(stored_memory.archived_at)
            return new_values | compute_expiry(never_expires, stored_memory.lifetime_days, stored_memory.retention_days)

        async def correct_memory(transaction: PartitionTransaction) -> StoredMemory | None:
            memory = await memories.update_memory(transaction, id, compute_changes)
            if memory and vectors is not None:
                has_deleted_text = previous_text not in memory.text
                transaction.has_deleted_text = has_deleted_text
                transaction.requires_secure_delete = has_deleted_text
                if not (memory.superseded_at or memory.archived_at):
                    await transaction.set_vectors({memory.id: vectors[0]})
            return memory

        return await self.partitions.write(get_partition_key(tenant, user), correct_memory, vectors)

    async def amend(
        self,
        id: str,
        change: Callable[[StoredMemory], dict[str, Any]],
        *,
        user: str | None = None,
        tenant: str | None = None,
    ) -> StoredMemory | None:
        """Update a memory's `tags` or `data` with an atomic read-modify-write.

        Args:
            id: The memory's id.
            change: Receives the current memory, and returns the new values by field name.
            user: The scope's user.
            tenant: The scope's tenant.

        Returns:
            The updated memory, or None if it does not exist.

        Raises:
            PerdureError: `change` returned another field or an invalid value.
        """

        def compute_changes(stored_memory: StoredMemory) -> dict[str, Any]:
            changes = change(stored_memory)
            if changes.keys() - {"tags", "data"}:
                raise PerdureError("amend changes only tags and data. Use correct for anything else.")
            return self._validate_changes(changes, tenant, user)

        return await self.partitions.write(
            get_partition_key(tenant, user),
            lambda transaction: memories.update_memory(transaction, id, compute_changes),
        )

    async def delete(self, *ids: str, user: str | None = None, tenant: str | None = None) -> int:
        """Delete memories permanently, and return how many were deleted.

        Args:
            *ids: The memories' ids. Unknown ids are ignored.
            user: The scope's user.
            tenant: The scope's tenant.
        """
        return await self.partitions.write(
            get_partition_key(tenant, user), lambda transaction: memories.delete_memories(transaction, ids)
        )

    async def forget(self, user: str | None, *, tenant: str | None = None) -> int:
        """Delete all of a user's memories in one tenant, and return how many were deleted.

        Call `tidy` afterwards to learn whether the deletion has reached the Qdrant server.

        Args:
            user: The scope's user.
            tenant: The scope's tenant.
        """
        return await self.partitions.write(get_partition_key(tenant, user), memories.delete_all_memories)

    async def scopes(self) -> builtins.list[tuple[str | None, str | None, int]]:
        """Return the tenant, the user and the memory count of every non-empty scope. This is meant for operators."""
        return await memories.count_by_owner(self.partitions.database)

    async def tidy(self) -> bool:
        """Archive expired memories and repair the index, in every scope. Return False if the Qdrant server failed."""
        return await maintenance.run_maintenance(self.partitions)

    async def reindex(self, progress: Callable[[int, int], None] = lambda done_count, total_count: None) -> int:
        """Embed every memory and passage of every scope with the current embedder, and rebuild the index.

        Args:
            progress: Receives the number of entries done and the total, after each scope.

        Returns:
            The number of entries.

        Raises:
            PerdureError: The embedder or the Qdrant server failed.
        """
        return await maintenance.reindex_partitions(self.partitions, progress)

    def _build_memory(self, fields: object, tenant: str | None, user: str | None) -> StoredMemory:
        """Validate and mask `fields`, and return the record to insert."""
        memory_input = validate_input(MemoryInput, fields, "memory")
        if memory_input.layer == "lesson" and user is not None:
            raise PerdureError("A lesson belongs to a whole tenant. Store it with no user.")

        if memory_input.key is None:
            memory_id = uuid.uuid4().hex
        else:
            memory_id = compute_digest(get_partition_key(tenant, user), memory_input.key)
        stored_at = get_utc_now()
        return StoredMemory(
            **memory_input.model_dump(include={"layer", "source", "conversation", *_INHERITED_FIELDS}),
            **{name: strip_tags(self._masking.mask_value(getattr(memory_input, name))) for name in _MASKED_FIELDS},
            **compute_expiry(memory_input.core, memory_input.lifetime_days, memory_input.retention_days),
            id=memory_id,
            tenant=tenant,
            user=user,
            at=memory_input.at or stored_at,
            stored_at=stored_at,
            archived_at=None,
            reinforced_by=[],
            superseded_at=None,
            superseded_by=None,
            position=0,
        )

    def _validate_changes(self, changes: Mapping[str, Any], tenant: str | None, user: str | None) -> dict[str, Any]:
        """Return `changes` validated and masked like the fields of a new memory."""
        memory = self._build_memory({"text": _PLACEHOLDER_TEXT, **changes}, tenant, user)
        return {name: getattr(memory, name) for name in changes}

    async def _search_scope(
        self, query: str, tenant: str | None, user: str | None, limit: int, filters: MemoryFilters, *, hybrid: bool
    ) -> builtins.list[Hit]:
        masked_query = self._masking.mask_text(validate_search(query, limit))
        memory_filter = parse_filters(filters)
        partition_key = await self._refresh_partition(tenant, user)
        results = await self.partitions.search(
            [partition_key], masked_query, limit, Payer(tenant, user), memory_filter, hybrid=hybrid
        )
        return [Hit(**vars(result.entry), score=result.score, similarity=result.similarity) for result in results]

    async def _refresh_partition(self, tenant: str | None, user: str | None) -> str:
        """Archive the scope's memories that expired since the last maintenance, and return its partition key."""
        partition_key = get_partition_key(tenant, user)
        if await memories.list_partitions_with_expired(self.partitions.database, partition_key):
            await self.partitions.write(partition_key, memories.expire_memories)
        return partition_key
