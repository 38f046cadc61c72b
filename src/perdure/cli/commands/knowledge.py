"""`perdure knowledge`. It works on the database, and needs no worker."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from cyclopts import App, Parameter

from perdure.cli.memory_store import run_with_memory_store
from perdure.cli.options import AsJson, Flag, Limit, StringList
from perdure.cli.render.terminal import print_json, print_line, print_table
from perdure.core.errors import PerdureError
from perdure.core.utils.clock import format_local_time
from perdure.core.utils.text import format_nearest_names
from perdure.memory.knowledge.loading import LoadReport
from perdure.memory.knowledge.store import KnowledgeStore
from perdure.memory.long_term.store import MemoryStore
from perdure.services.documents.formats import FORMAT_NAMES

OwnerTenant = Annotated[str | None, Parameter(help="As this tenant. Without it, the documents that all tenants share.")]
Collection = Annotated[str, Parameter(help="The collection's name.")]

knowledge = App(name="knowledge", help="Load documents for agents to search and cite.")


@knowledge.command(name="add")
def add_knowledge(
    path: str,
    /,
    *,
    collection: Collection = "default",
    tenant: OwnerTenant = None,
    encoding: str | None = None,
    replace: Flag = False,
    json: AsJson = False,
) -> int:
    """Load PDF, Word, Excel, PowerPoint, CSV, HTML, Markdown and text files. Run it again to take in what has changed.

    Args:
        path: A file, or a directory to load with all that is in it.
        encoding: For files that are not Unicode, such as cp1252 or gb18030. Without it, theirs is detected.
        replace: Replace a directory or a file of the same name that was loaded from elsewhere.
    """

    async def load_documents(store: MemoryStore) -> LoadReport:
        options: dict[str, Any] = {
            "encoding": encoding,
            "replace": replace,
            "progress": store.partitions.indexes.progress,
        }
        return await KnowledgeStore(store.partitions).load(path, collection=collection, tenant=tenant, **options)

    report = run_with_memory_store(load_documents, create=True)
    for name, parts in report.left_out.items():
        print_line(("Left out of ", "yellow"), f"{name}: {'; '.join(parts)}.", stderr=True)
    for name, reason in report.skipped.items():
        print_line(("Skipped ", "yellow"), f"{name}: it {reason}.", stderr=True)
    if ignored_files := report.ignored:
        overflow_text = f" and {len(ignored_files) - 10} more" if len(ignored_files) > 10 else ""
        print_line(f"Not {FORMAT_NAMES}, so left out: {', '.join(ignored_files[:10])}{overflow_text}.", stderr=True)
    counts = {name: len(getattr(report, name)) for name in ("added", "updated", "unchanged", "removed", "skipped")}
    print_json(report) if json else print_line(
        f"Files: {', '.join(f'{count} {name}' for name, count in counts.items())}."
    )
    return 0 if report.added or report.updated or report.unchanged or report.removed else 1


@knowledge.command(name="list")
def list_knowledge(*, collection: str | None = None, tenant: OwnerTenant = None, json: AsJson = False) -> None:
    """List the documents that are loaded.

    Args:
        collection: Only this collection's.
    """
    documents = _run_with_knowledge_store(lambda store: store.documents(collection=collection, tenant=tenant))
    if json:
        return print_json(documents)
    rows = [
        (document.collection, document.tenant, document.passages, format_local_time(document.loaded_at), document.file)
        for document in documents
    ]
    return (
        print_table(["COLLECTION", "TENANT", "PASSAGES", "LOADED", "FILE"], rows)
        if rows
        else print_line("No documents.")
    )


@knowledge.command(name="search")
def search_knowledge(
    query: str, /, *, collection: StringList = None, tenant: OwnerTenant = None, limit: Limit = 5, json: AsJson = False
) -> None:
    """Find passages as an agent would, best first.

    Args:
        query: What to look for.
        collection: Only in this collection. May be repeated.
        limit: At most this many.
    """

    async def search_passages(store: KnowledgeStore) -> Any:
        collection_names = sorted({document.collection for document in await store.documents(tenant=tenant)})
        for name in set(collection or ()).difference(collection_names):
            raise PerdureError(
                f"There is no collection {name!r}. There are: {format_nearest_names(name, collection_names)}."
            )
        return await store.search(query, collections=collection or collection_names, tenant=tenant, limit=limit)

    passages = _run_with_knowledge_store(search_passages)
    if json:
        return print_json([{**vars(hit), "citation": hit.citation} for hit in passages])
    for rank, passage in enumerate(passages, 1):
        print_line((f"[{rank}] {passage.citation}", "bold"), f"\n{passage.text}\n")
    return None if passages else print_line("No passages.")


@knowledge.command(name="remove")
def remove_knowledge(
    file: str | None = None, /, *, all: Flag = False, collection: Collection = "default", tenant: OwnerTenant = None
) -> None:
    """Take documents out of a collection. The files themselves are left alone.

    Args:
        file: A file or a directory, as listed or by its path.
        all: The whole collection.
    """
    if (file is None) != all:
        raise PerdureError("Name a file or a directory to remove, or else give --all.")
    removed_files = _run_with_knowledge_store(lambda store: store.remove(file, collection=collection, tenant=tenant))
    print_line(f"Files: {len(removed_files)} removed.")


def _run_with_knowledge_store[T](operation: Callable[[KnowledgeStore], Awaitable[T]]) -> T:
    return run_with_memory_store(lambda store: operation(KnowledgeStore(store.partitions)))
