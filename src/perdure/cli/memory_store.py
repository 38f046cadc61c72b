"""Opening the memory store for a command that needs no worker."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from perdure.cli import event_loop
from perdure.cli.render.terminal import print_line
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.progress import show_progress
from perdure.memory.long_term.store import MemoryStore
from perdure.store.database import Database


@asynccontextmanager
async def _open_memory_store(create: bool) -> AsyncIterator[MemoryStore]:
    settings = Settings.load()
    async with (
        (Database.open if create else Database.open_existing)(settings) as database,
        MemoryStore.open(settings, database=database) as store,
    ):
        with show_progress() as store.partitions.indexes.progress:
            yield store
        if server_error := store.partitions.indexes.server_error:
            print_line(f"Qdrant failed ({server_error}). It was not needed, and will catch up.", stderr=True)


def run_with_memory_store[T](operation: Callable[[MemoryStore], Awaitable[T]], *, create: bool = False) -> T:
    """Run `operation` on the memory store. With `create`, a missing database is created."""

    async def run_operation() -> T:
        async with _open_memory_store(create) as store:
            return await operation(store)

    return event_loop.run_command(run_operation())


async def resolve_memory_id(store: MemoryStore, id_prefix: str, user: str | None, tenant: str | None) -> str:
    """Return the id of the one memory of `user` and `tenant` that starts with `id_prefix`."""
    memories = await store.list(user=user, tenant=tenant, superseded=True)
    if len(matching_ids := [memory.id for memory in memories if id_prefix and memory.id.startswith(id_prefix)]) == 1:
        return matching_ids[0]
    owner = f"the user {user!r}" if user else "no user"
    raise PerdureError(
        f"{'More than one' if matching_ids else 'No'} memory of {owner} has the id "
        f"{id_prefix!r}. Give it as `perdure memory list` shows it, with the same --user and --tenant."
    )
