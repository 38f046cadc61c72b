"""`KnowledgeStore`, the public API for loading, searching and removing documents."""

import dataclasses
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path, PurePosixPath
from typing import Self, cast

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.progress import ProgressCallback
from perdure.core.utils.text import compute_digest, format_nearest_names
from perdure.memory.knowledge.loading import DocumentLoader, LoadReport
from perdure.services.search import ranking
from perdure.services.search.billing import Payer
from perdure.services.search.maintenance import open_partitions
from perdure.services.search.partitions import Partitions, validate_label, validate_search
from perdure.store import documents
from perdure.store.database import Database
from perdure.store.documents import Document, LoadedFile, Passage
from perdure.store.vectors import PartitionTransaction

DEFAULT_COLLECTION = "default"


class KnowledgeStore:
    """Stores and searches documents in named collections. Create it with `open`.

    A tenant's documents are private to it. Documents without a tenant are shared by all tenants.

    Args:
        partitions: The open search backend.
    """

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings | None = None, *, database: Database | None = None) -> AsyncIterator[Self]:
        """Open the store. The embedder and the index are loaded on first use.

        Args:
            settings: The settings. Defaults to the `PERDURE_*` environment variables.
            database: An open database to use. It stays open when the store closes.

        Raises:
            PerdureError: An encryption key is missing, or the Qdrant server refuses the configuration.
        """
        settings = settings or Settings.load()
        async with AsyncExitStack() as stack:
            database = database or await stack.enter_async_context(Database.open(settings))
            yield cls(await stack.enter_async_context(open_partitions(settings, database)))

    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        collection: str = DEFAULT_COLLECTION,
        tenant: str | None = None,
        encoding: str | None = None,
        replace: bool = False,
        progress: ProgressCallback = lambda file_name, done_count, total_count: None,
    ) -> LoadReport:
        """Load a file, or a directory recursively. Several processes may load concurrently.

        Loading the same path again embeds only what changed, and removes the documents whose files were deleted.

        Args:
            path: The file or directory.
            collection: The collection to load into.
            tenant: The tenant that owns the documents. None shares them with all tenants.
            encoding: The encoding of files that are not Unicode. By default it is detected.
            replace: Replace another loaded directory of the same name, instead of failing.
            progress: Receives the current file's name, the number of files done and the total.

        Returns:
            What happened to each file. A file that cannot be read is reported as skipped, and raises no error.

        Raises:
            PerdureError: An argument is invalid, the directory has become empty, its citations would conflict with
                another directory's, or the embedder failed.
        """
        try:
            b" ".decode(encoding or "utf-8", "ignore")
        except LookupError, UnicodeError:
            raise PerdureError(f"{encoding!r} is not an encoding. Name one such as cp1252 or gb18030.") from None
        if not os.fspath(path):
            raise PerdureError("The path is empty. Name a file or a directory.")

        loader = DocumentLoader(
            partitions=self._partitions,
            partition_key=_get_partition_key(tenant, collection),
            tenant=tenant,
            collection=collection,
            root=Path(os.path.abspath(os.path.expanduser(path))),
            encoding=encoding,
            replace=replace,
            progress=progress,
        )
        return await loader.load_documents()

    async def search(
        self,
        query: str,
        *,
        collections: str | Iterable[str] = DEFAULT_COLLECTION,
        tenant: str | None = None,
        limit: int = 5,
        tokens: int | None = None,
    ) -> list[Passage]:
        """Search by meaning and keywords, and return the passages best first.

        Args:
            query: The text to search for.
            collections: The collection or collections to search.
            tenant: The tenant whose documents are searched in addition to the shared ones.
            limit: The maximum number of passages.
            tokens: The approximate maximum size of the passages' texts together.

        Raises:
            PerdureError: An argument is invalid, or the embedder or the index failed.
        """
        query = validate_search(query, limit)
        collection_names = [collections] if isinstance(collections, str) else list(collections)
        partition_keys = _get_visible_partition_keys(tenant, collection_names)
        results = await self._partitions.search(partition_keys, query, limit, Payer(tenant))
        passages = [
            dataclasses.replace(cast(Passage, result.entry), score=result.score, similarity=result.similarity)
            for result in results
        ]
        return ranking.select_within_tokens(tokens, passages)

    async def documents(self, *, collection: str | None = None, tenant: str | None = None) -> list[Document]:
        """Return the documents that a tenant can search.

        Args:
            collection: The collection to list. Defaults to all.
            tenant: The tenant whose documents are listed in addition to the shared ones.
        """
        validate_label("tenant", tenant)
        validate_label("collection", collection)
        return await documents.list_visible_documents(self._partitions.database, tenant, collection)

    async def empty(self, collections: Iterable[str], *, tenant: str | None = None) -> list[str]:
        """Return the names in `collections` that have no document for a tenant to search.

        Args:
            collections: The names to check.
            tenant: The tenant whose documents count in addition to the shared ones.
        """
        collection_names = list(collections)
        partition_keys = list(_get_visible_partition_keys(tenant, collection_names))
        nonempty_names = await documents.list_collections(self._partitions.database, partition_keys)
        return [name for name in collection_names if name not in nonempty_names]

    async def remove(
        self, file: str | None = None, *, collection: str = DEFAULT_COLLECTION, tenant: str | None = None
    ) -> list[str]:
        """Remove documents from a collection, and return their names in sorted order.

        Args:
            file: A file or directory, by its citation name or its path. None removes the whole collection.
            collection: The collection to remove from.
            tenant: The tenant that owns the documents. None selects the shared ones.

        Raises:
            PerdureError: No document matches `file`.
        """
        partition_key = _get_partition_key(tenant, collection)
        stored_files = await documents.list_loaded_files(self._partitions.database, partition_key)
        selected_files = stored_files if file is None else _select_files(stored_files, file)
        if file is not None and not selected_files:
            suggestions = format_nearest_names(file, [stored_file.file for stored_file in stored_files], 5)
            raise PerdureError(f"The collection {collection!r} has no file {file!r}. The nearest are: {suggestions}.")

        async def delete_files(transaction: PartitionTransaction) -> None:
            await documents.delete_documents(transaction, [stored_file.key for stored_file in selected_files])
            # A secure delete discards the embedded index, which is too costly while other documents remain.
            transaction.requires_secure_delete = len(selected_files) == len(stored_files)

        await self._partitions.write(partition_key, delete_files)
        return sorted(stored_file.file for stored_file in selected_files)


def _select_files(stored_files: list[LoadedFile], name_or_path: str) -> list[LoadedFile]:
    """Return the files at or under `name_or_path`, read as a citation name or, if that matches none, as a path."""
    if not name_or_path:
        return []
    if name_or_path.strip("./"):  # "." would match every citation name
        named_files = [file for file in stored_files if PurePosixPath(file.file).is_relative_to(name_or_path)]
        if named_files:
            return named_files
    absolute_path = os.path.abspath(name_or_path)
    return [file for file in stored_files if Path(file.origin).is_relative_to(absolute_path)]


def _get_visible_partition_keys(tenant: str | None, collection_names: list[str]) -> set[str]:
    return {_get_partition_key(owner, name) for name in collection_names for owner in (tenant, None)}


def _get_partition_key(tenant: str | None, collection: str) -> str:
    validate_label("tenant", tenant)
    validate_label("collection", collection or "")
    return compute_digest("knowledge", tenant, collection)
