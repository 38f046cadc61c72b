"""The vectors of memories and passages. SQL is the source of truth, and every search index replicates it.

A partition is the scope of one search: a user's memories or a knowledge collection. A write locks the partition's row
and numbers its changes, so versions are in commit order and a reader cannot skip one. An index requests the changes
after the version that it has.
"""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from perdure.core.errors import PerdureError
from perdure.store import secure_delete
from perdure.store.database import Database
from perdure.store.schema import memories, partitions, passages, vectors

PAGE_SIZE = 500  # rows per statement, which keeps each event loop iteration short
_SELECT_ANY_EMBEDDER = sa.select(partitions.c.embedder).where(partitions.c.embedder.is_not(None)).limit(1)


class PartitionState(NamedTuple):
    """A row of the partitions table."""

    key: str
    embedder: str | None
    version: int
    salt: str  # the salt with which an index hashes words and tags
    erased: int | None  # the version of the last secure deletion


_SELECT_STATES = sa.select(*(partitions.c[name] for name in PartitionState._fields))


class EmbedderChangedError(PerdureError):
    """The partition's embedder is not the one that the write expected."""

    def __init__(self, stored_embedder: str, current_embedder: str) -> None:
        super().__init__(
            f"The stored vectors were made by {stored_embedder}, but the embedder is now {current_embedder}. "
            "Run `perdure memory reindex`, or set PERDURE_EMBEDDER back."
        )


class PartitionTransaction:
    """A transaction that holds an exclusive lock on one partition."""

    def __init__(self, database: Database, connection: AsyncConnection, partition: str, version: int) -> None:
        self.partition = partition
        self.version = version
        self.has_deleted_text = False
        self.requires_secure_delete = False  # deleted text must also be purged from the embedded index's files
        self.execute = connection.execute
        self._database = database

    async def insert_rows(self, statement: sa.Insert, rows: Sequence[Mapping[str, Any]]) -> None:
        """Execute `statement` for `rows`, in batches of `PAGE_SIZE`."""
        for start in range(0, len(rows), PAGE_SIZE):
            await self.execute(statement, rows[start : start + PAGE_SIZE])

    async def set_vectors(self, changes: Mapping[str, Any]) -> None:
        """Store the NumPy vector of each id in `changes`. None removes that id from the search index."""
        rows = [
            {"id": id, "partition": self.partition, "version": version, "vector": _pack_vector(vector)}
            for version, (id, vector) in enumerate(changes.items(), self.version + 1)
        ]
        self.version += len(rows)
        insert = self._database.build_insert(vectors)
        update_values = {"version": insert.excluded.version, "vector": insert.excluded.vector}
        await self.insert_rows(insert.on_conflict_do_update(index_elements=["id"], set_=update_values), rows)

    async def mark_changed(self, id: str) -> None:
        """Assign a new version to the entry `id`, whose fields have changed but whose vector has not."""
        self.version += 1
        await self.execute(vectors.update().where(vectors.c.id == id).values(version=self.version))

    async def delete_entries(self, table: sa.Table, ids: Collection[str]) -> None:
        """Delete the rows with `ids` from `table`, and clear their vectors."""
        id_list = list(ids)
        for start in range(0, len(id_list), PAGE_SIZE):
            await self.execute(table.delete().where(table.c.id.in_(id_list[start : start + PAGE_SIZE])))
            self.has_deleted_text = True
        await self.set_vectors(dict.fromkeys(id_list))

    async def list_texts(self) -> list[tuple[str, str | None, str]]:
        """Return the id, heading and text of every searchable memory or passage in the partition."""
        query = (
            sa.select(vectors.c.id, memories.c.text.label("memory"), passages.c.heading, passages.c.text)
            .outerjoin_from(vectors, memories, memories.c.id == vectors.c.id)
            .outerjoin_from(vectors, passages, passages.c.id == vectors.c.id)
            .where(vectors.c.partition == self.partition, vectors.c.vector.is_not(None))
        )
        return [(row.id, row.heading, row.memory or row.text) for row in await self.execute(query)]


class VectorStore:
    """Stores partitions and their vectors."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def write_partition[T](
        self,
        partition: str,
        operation: Callable[[PartitionTransaction], Awaitable[T]],
        embedder: str | None,
        *,
        replaces_all: bool,
    ) -> tuple[T, bool]:
        """Run `operation` in a transaction that locks `partition`, and retry it after a transient error.

        `embedder` names the model of the vectors that `operation` stores, if any. Return the result of `operation`, and
        whether it deleted text securely.

        Raises:
            EmbedderChangedError: The stored vectors have another embedder, and `replaces_all` is false.
        """

        async def run_transaction() -> tuple[T, PartitionTransaction]:
            async with secure_delete.begin_secure_delete(self._database) as connection:
                upsert = self._database.build_insert(partitions).values(key=partition, version=0, salt=_generate_salt())
                upsert = upsert.on_conflict_do_update(index_elements=["key"], set_={"version": partitions.c.version})
                locked_rows = await connection.execute(upsert.returning(partitions.c.version, partitions.c.embedder))
                version, stored_embedder = locked_rows.one()
                if embedder and not stored_embedder:  # a new partition must have the same embedder as the others
                    stored_embedder = await connection.scalar(_SELECT_ANY_EMBEDDER)
                if embedder and stored_embedder not in (None, embedder) and not replaces_all:
                    raise EmbedderChangedError(stored_embedder, embedder)
                transaction = PartitionTransaction(self._database, connection, partition, version)
                result = await operation(transaction)
                partition_values = {
                    "version": transaction.version,
                    "embedder": embedder if replaces_all else embedder or stored_embedder,
                }
                partition_values |= (
                    {"erased": transaction.version}
                    if transaction.has_deleted_text and transaction.requires_secure_delete
                    else {}
                )
                await connection.execute(
                    partitions.update().where(partitions.c.key == partition).values(partition_values)
                )
                return result, transaction

        result, transaction = await self._database.run_with_retry(run_transaction)
        if transaction.has_deleted_text:
            await secure_delete.truncate_wal(self._database)
        return result, transaction.has_deleted_text and transaction.requires_secure_delete

    async def get_state(self, partition: str) -> PartitionState | None:
        """Return the state of `partition`, or None if it does not exist."""
        return next(iter(await self.list_states([partition])), None)

    async def list_states(self, keys: Collection[str]) -> list[PartitionState]:
        """Return the states of the existing partitions among `keys`."""
        return await self._load_states(_SELECT_STATES.where(partitions.c.key.in_(keys)))

    async def list_nonempty_states(self, keys: Collection[str]) -> list[PartitionState]:
        """Return the states of the partitions among `keys` that have a searchable entry."""
        has_vectors = sa.exists().where(vectors.c.partition == partitions.c.key, vectors.c.vector.is_not(None))
        return await self._load_states(_SELECT_STATES.where(partitions.c.key.in_(keys), has_vectors))

    async def iterate_states(self) -> AsyncIterator[list[PartitionState]]:
        """Yield the states of all partitions, in pages."""
        last_key = ""
        while page := await self._load_states(
            _SELECT_STATES.where(partitions.c.key > last_key).order_by(partitions.c.key).limit(PAGE_SIZE)
        ):
            yield page
            last_key = page[-1].key

    async def count_vectors(self) -> int:
        """Return the number of stored vectors."""
        [(total,)] = await self._database.execute(sa.select(sa.func.count()).where(vectors.c.vector.is_not(None)))
        return int(total)

    async def _load_states(self, query: sa.Executable) -> list[PartitionState]:
        states = [PartitionState(*row) for row in await self._database.execute(query)]
        if not (unsalted_keys := [state.key for state in states if not state.salt]):
            return states
        for key in unsalted_keys:  # 0.1.0 made no salts, and a migration cannot encrypt one
            update = partitions.update().where(partitions.c.key == key, partitions.c.salt.is_(None))
            await self._database.execute(update.values(salt=_generate_salt()))
        return await self._load_states(query)


def _generate_salt() -> str:
    return secrets.token_hex(16)


def _pack_vector(vector: Any) -> bytes | None:
    return None if vector is None else bytes(vector.astype("<f4").tobytes())
