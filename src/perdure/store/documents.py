"""The knowledge tables: documents and their passages."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure.store.database import Database
from perdure.store.schema import documents, passages
from perdure.store.vectors import PartitionTransaction


@dataclass(frozen=True)
class Passage:
    """A chunk of a document. `score` ranks the results of one search, and `similarity` is the cosine to the query."""

    id: str
    text: str
    collection: str
    file: str
    heading: str | None
    page: int | None
    score: float = 0
    similarity: float = 0

    @property
    def citation(self) -> str:
        """Such as `handbook/returns.md, Returns > Sale items` or `terms.pdf, page 3`."""
        return ", ".join(filter(None, (self.file, self.heading, f"page {self.page}" if self.page else None)))


@dataclass(frozen=True)
class Document:
    """A file that was loaded into a knowledge collection."""

    collection: str
    tenant: str | None
    file: str
    origin: str
    passages: int
    loaded_at: datetime


class LoadedFile(NamedTuple):
    """The columns that determine whether a document is up to date with its source file."""

    key: str
    file: str
    origin: str
    checksum: str


PASSAGE_COLUMNS = ("id", "text", "collection", "file", "heading", "page")


async def list_loaded_files(database: Database, partition: str) -> list[LoadedFile]:
    """Return the files that were loaded into `partition`."""
    query = sa.select(*(documents.c[name] for name in LoadedFile._fields)).where(documents.c.partition == partition)
    return [LoadedFile(*row) for row in await database.execute(query)]


async def list_visible_documents(database: Database, tenant: str | None, collection: str | None) -> list[Document]:
    """Return the documents of `tenant` and the shared documents, in `collection` if one is given."""
    columns = [documents.c[document_field.name] for document_field in fields(Document)]
    query = sa.select(*columns).where(documents.c.tenant.is_(None) | (documents.c.tenant == tenant))
    if collection:
        query = query.where(documents.c.collection == collection)
    rows = await database.execute(query.order_by(documents.c.collection, documents.c.file))
    return [Document(*row) for row in rows]


async def list_collections(database: Database, partitions: Collection[str]) -> set[str]:
    """Return the names of the collections that have documents in `partitions`."""
    query = sa.select(documents.c.collection).where(documents.c.partition.in_(partitions)).distinct()
    return {name for (name,) in await database.execute(query)}


async def list_passage_ids(database: Database, key: str) -> set[str]:
    """Return the ids of the passages of the document `key`."""
    return {id for (id,) in await database.execute(_select_passage_ids(key))}


async def save_document(
    transaction: PartitionTransaction,
    key: str,
    document: Document,
    checksum: str,
    document_passages: Sequence[Passage],
    vectors: Mapping[str, Any],
) -> bool:
    """Replace the passages of the document `key`. Return False, and change nothing, if a new one has no vector."""
    stored_ids = set((await transaction.execute(_select_passage_ids(key))).scalars())
    new_passages = [passage for passage in document_passages if passage.id not in stored_ids]
    if any(passage.id not in vectors for passage in new_passages):
        return False
    await transaction.delete_entries(passages, stored_ids - {passage.id for passage in document_passages})
    rows = [{"document": key, **{name: getattr(passage, name) for name in PASSAGE_COLUMNS}} for passage in new_passages]
    await transaction.insert_rows(passages.insert(), rows)
    await transaction.set_vectors({passage.id: vectors[passage.id] for passage in new_passages})
    await transaction.execute(documents.delete().where(documents.c.key == key))
    await transaction.execute(
        documents.insert().values(key=key, partition=transaction.partition, checksum=checksum, **vars(document))
    )
    return True


async def delete_documents(transaction: PartitionTransaction, keys: Sequence[str]) -> None:
    """Delete the documents with `keys`, and their passages."""
    for key in keys:
        await transaction.delete_entries(
            passages, (await transaction.execute(_select_passage_ids(key))).scalars().all()
        )
        await transaction.execute(documents.delete().where(documents.c.key == key))


def _select_passage_ids(key: str) -> sa.Select[str]:
    return sa.select(passages.c.id).where(passages.c.document == key)
