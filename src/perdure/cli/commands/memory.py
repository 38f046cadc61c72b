"""`perdure memory`. It works on the database, and needs no worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from cyclopts import App, Parameter

from perdure.cli.memory_store import resolve_memory_id, run_with_memory_store
from perdure.cli.options import AsJson, Flag, Limit, StringList, Tenant
from perdure.cli.render.terminal import print_json, print_line, print_table
from perdure.core.errors import PerdureError
from perdure.core.utils.clock import format_local_time, parse_time
from perdure.memory.long_term.records import MemoryFilters
from perdure.memory.long_term.store import MemoryStore
from perdure.store.memories import SHORT_MEMORY_ID_LENGTH, Layer, StoredMemory

User = Annotated[str | None, Parameter(help="Whose memories. Without it, those of no user, such as lessons.")]

memory = App(name="memory", help="List, search, add, correct, restore, delete, export and reindex memories.")


@Parameter(name="*")
@dataclass(kw_only=True)
class FilterOptions:
    """Which memories.

    Args:
        layer: Only this layer. May be repeated.
        tag: Only those with this tag. May be repeated.
        min_importance: Only those at least this important, from 1 to 10.
        conversation: Only this conversation's.
        since: From this time on: 2026-05-01, 2026-05-01T09:30, or an age such as 12h or 7d.
        until: Before this time.
    """

    layer: Annotated[list[Layer] | None, Parameter(negative="")] = None
    tag: StringList = None
    min_importance: int | None = None
    conversation: str | None = None
    since: str | None = None
    until: str | None = None

    def to_filters(self) -> MemoryFilters:
        """Convert the options to the memory store's filters."""
        return {
            "layers": self.layer,
            "tags": self.tag,
            "min_importance": self.min_importance,
            "conversation": self.conversation,
            "since": parse_time(self.since) if self.since else None,
            "until": parse_time(self.until) if self.until else None,
        }


@memory.command(name="list")
def list_memories(
    *,
    user: User = None,
    tenant: Tenant = None,
    only: FilterOptions | None = None,
    superseded: Flag = False,
    archived: bool | None = None,
    limit: Limit = 50,
    json: AsJson = False,
) -> None:
    """List memories, newest first.

    Args:
        superseded: Also those that a later fact replaced.
        archived: Only those that have aged out of recall; or with --no-archived, only the others.
        limit: At most this many.
    """
    filters = only.to_filters() if only else {}
    list_options: dict[str, Any] = {"limit": limit, "superseded": superseded, "archived": archived, **filters}
    _print_memories(run_with_memory_store(lambda store: store.list(user=user, tenant=tenant, **list_options)), json)


@memory.command(name="search")
def search_memories(
    query: str,
    /,
    *,
    user: User = None,
    tenant: Tenant = None,
    only: FilterOptions | None = None,
    limit: Limit = 10,
    json: AsJson = False,
) -> None:
    """Find memories as an agent would, best first.

    Args:
        query: What to look for.
        limit: At most this many.
    """
    filters = only.to_filters() if only else {}
    _print_memories(
        run_with_memory_store(lambda store: store.search(query, user=user, tenant=tenant, limit=limit, **filters)), json
    )


@memory.command(name="add")
def add_memory(
    text: str,
    /,
    *,
    user: User = None,
    tenant: Tenant = None,
    layer: Layer = "semantic",
    importance: int | None = None,
    tag: StringList = None,
    core: bool | None = None,
    at: str | None = None,
    supersedes: str | None = None,
) -> None:
    """Store a memory, and print its id.

    Args:
        text: What to remember.
        layer: The kind of memory.
        importance: From 1 to 10; by default 5, or that of the fact that it supersedes.
        tag: A tag. May be repeated.
        core: Never archive it.
        at: When it was said or happened, if not now.
        supersedes: The id of a fact that this one replaces.
    """
    fields: dict[str, Any] = {"layer": layer, "importance": importance, "tags": tag, "core": core}
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= {"user": user, "tenant": tenant, "source": "perdure memory add", "at": parse_time(at) if at else None}

    async def store_memory(store: MemoryStore) -> StoredMemory:
        if supersedes is None:
            return await store.add(text, **fields)
        return await store.supersede(await resolve_memory_id(store, supersedes, user, tenant), text, **fields)

    print_line(run_with_memory_store(store_memory, create=True).id[:SHORT_MEMORY_ID_LENGTH])


@memory.command(name="correct")
def correct_memory(
    id: str,
    text: str | None = None,
    /,
    *,
    user: User = None,
    tenant: Tenant = None,
    importance: int | None = None,
    tag: StringList = None,
    core: bool | None = None,
) -> None:
    """Change a memory that is wrong. What it said before is not kept.

    Args:
        id: Its id, as listed.
        text: What it should say.
        importance: From 1 to 10.
        tag: Its tags from now on. May be repeated.
        core: Whether it is never archived.
    """
    fields: dict[str, Any] = {"text": text, "importance": importance, "tags": tag, "core": core}
    if not (changes := {name: value for name, value in fields.items() if value is not None}):
        raise PerdureError("There is nothing to change. Give a new text, --importance, --tag, --core or --no-core.")

    async def apply_changes(store: MemoryStore) -> StoredMemory | None:
        return await store.correct(
            await resolve_memory_id(store, id, user, tenant), user=user, tenant=tenant, **changes
        )

    corrected_memory = run_with_memory_store(apply_changes)
    _print_memories([corrected_memory] if corrected_memory else [], json=False)


@memory.command(name="restore")
def restore_memory(id: str, /, *, user: User = None, tenant: Tenant = None) -> None:
    """Bring an archived memory back into recall.

    Args:
        id: Its id, as listed.
    """

    async def restore_by_prefix(store: MemoryStore) -> StoredMemory | None:
        return await store.restore(await resolve_memory_id(store, id, user, tenant), user=user, tenant=tenant)

    restored_memory = run_with_memory_store(restore_by_prefix)
    _print_memories([restored_memory] if restored_memory else [], json=False)


@memory.command(name="delete")
def delete_memories(id: str, /, *more: str, user: User = None, tenant: Tenant = None) -> None:
    """Remove memories for good.

    Args:
        id: An id, as listed.
        more: More ids.
    """

    async def delete_by_prefixes(store: MemoryStore) -> int:
        ids = [await resolve_memory_id(store, id_prefix, user, tenant) for id_prefix in (id, *more)]
        return await store.delete(*ids, user=user, tenant=tenant)

    print_line(f"Deleted {run_with_memory_store(delete_by_prefixes)}.")


@memory.command(name="export")
def export_memories(*, user: User = None, tenant: Tenant = None) -> None:
    """Print all of a user's memories as JSON, the superseded and archived ones too."""
    print_json(run_with_memory_store(lambda store: store.export(user=user, tenant=tenant)))


@memory.command(name="users")
def list_users(*, json: AsJson = False) -> None:
    """List the tenants and users that have memories."""
    scopes = run_with_memory_store(lambda store: store.scopes())
    if json:
        return print_json([{"tenant": tenant, "user": user, "memories": count} for tenant, user, count in scopes])
    return print_table(["TENANT", "USER", "MEMORIES"], scopes) if scopes else print_line("No memories yet.")


@memory.command(name="reindex")
def reindex_memories() -> None:
    """Embed all memories and knowledge again, and rebuild Qdrant. Run it after changing PERDURE_EMBEDDER."""
    count = run_with_memory_store(lambda store: store.reindex(partial(store.partitions.indexes.progress, "Embedding")))
    print_line(f"Reindexed {count} memories and passages.")


def _print_memories(memories: Sequence[StoredMemory], json: bool) -> None:
    if json:
        return print_json(
            [{name: value for name, value in vars(entry).items() if name != "position"} for entry in memories]
        )
    if not memories:
        return print_line("No memories match. `perdure memory users` shows whose there are.")

    def format_notes(stored_memory: StoredMemory) -> str:
        state_times = {"superseded": stored_memory.superseded_at, "archived": stored_memory.archived_at}
        state_notes = [
            f"{state} {format_local_time(timestamp)[:10]}" for state, timestamp in state_times.items() if timestamp
        ]
        return ", ".join([*(["core"] if stored_memory.core else []), *state_notes, *stored_memory.tags]) or "-"

    rows = [
        (
            entry.id[:SHORT_MEMORY_ID_LENGTH],
            format_local_time(entry.at)[:16],
            entry.layer,
            entry.importance,
            format_notes(entry),
            entry.text,
        )
        for entry in memories
    ]
    return print_table(["ID", "WHEN", "LAYER", "IMPORTANCE", "NOTES", "TEXT"], rows)
