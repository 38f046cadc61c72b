"""Transactional writes and searches on partitions, shared by memory and knowledge.

A partition is one user's memories or one collection of knowledge. `store/vectors.py` describes how it is stored.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial
from typing import NamedTuple

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.text import make_preview, replace_surrogates
from perdure.services.search import points, ranking
from perdure.services.search.billing import Payer
from perdure.services.search.embedding import Embedder, Vectors
from perdure.services.search.index_manager import IndexManager
from perdure.services.search.ranking import Candidate, SearchRequest
from perdure.services.search.shard import KeywordIndex
from perdure.store import index_entries
from perdure.store.database import Database
from perdure.store.index_entries import Entry
from perdure.store.ledger import Ledger
from perdure.store.memories import MemoryFilter
from perdure.store.quotas import QuotaStore
from perdure.store.vectors import EmbedderChangedError, PartitionState, PartitionTransaction, VectorStore

MAX_QUERY_CHARS = 20_000
_MIN_RESULTS_PER_PARTITION = 15  # when the results of several partitions are reranked together


class ScoredEntry(NamedTuple):
    """A memory or passage, with its rank score in one search and its cosine similarity to the query."""

    entry: Entry
    score: float
    similarity: float


class Partitions:
    """Combines the embedder, the vector tables in SQL and the indexes."""

    def __init__(self, database: Database, settings: Settings, ledger: Ledger | None = None) -> None:
        self.database = database
        self.tables = VectorStore(database)
        self.embedder = Embedder(settings, ledger or Ledger(database), QuotaStore(database))
        self.indexes = IndexManager(database, settings)

    def describe_embedder(self, vectors: Vectors) -> str:
        """Return the embedder's name and vector size, which each partition stores to detect a change of embedder."""
        return f"{self.embedder.name} (size {vectors.shape[-1]})"

    async def write[T](
        self,
        partition_key: str,
        operation: Callable[[PartitionTransaction], Awaitable[T]],
        vectors: Vectors | None = None,
        *,
        replaces_all_vectors: bool = False,
    ) -> T:
        """Run `operation` in a transaction that locks the partition, then propagate its changes to the indexes.

        Args:
            partition_key: The partition to lock.
            operation: The write. It runs again if the database connection is lost.
            vectors: Any of the vectors that `operation` stores, used to check that the embedder has not changed.
            replaces_all_vectors: Skip that check and the propagation, because this write is part of a reindex.

        Raises:
            EmbedderChangedError: The stored vectors come from a different embedder.
        """
        embedder_description = None if vectors is None else self.describe_embedder(vectors)
        result, is_secure_delete = await self.tables.write_partition(
            partition_key, operation, embedder_description, replaces_all=replaces_all_vectors
        )
        if not replaces_all_vectors:
            await self.indexes.propagate_write(partition_key, is_secure_delete=is_secure_delete)
        return result

    async def sync_index(self, partition_key: str) -> None:
        """Update the partition's index now, so that its next search does not have to."""
        if state := await self.tables.get_state(partition_key):
            await self.indexes.run_with_index(state, lambda index: None)

    async def search(
        self,
        partition_keys: Collection[str],
        query: str,
        limit: int,
        payer: Payer,
        memory_filter: MemoryFilter | None = None,
        *,
        hybrid: bool = True,
    ) -> list[ScoredEntry]:
        """Return the best `limit` entries of the partitions, including every write committed by any process.

        With `hybrid=False`, `query` is embedded as a document and the entries are ranked by cosine similarity alone.

        Raises:
            EmbedderChangedError: A partition's vectors come from a different embedder.
        """
        states = [state for state in await self.tables.list_states(partition_keys) if state.embedder]
        if not states or not query.strip():
            return []

        [query_vector] = await self.embedder.embed([query], payer, "query" if hybrid else "document")
        embedder_description = self.describe_embedder(query_vector)
        needs_reranking = len(states) > 1
        partition_limit = max(limit, _MIN_RESULTS_PER_PARTITION) if needs_reranking else limit

        results: list[ScoredEntry] = []
        for state in states:
            if state.embedder != embedder_description:
                raise EmbedderChangedError(state.embedder or "", embedder_description)
            request = SearchRequest(
                text=query if hybrid else None,
                vector=query_vector.tolist(),
                memory_filter=memory_filter,
                limit=partition_limit,
                salt=state.salt,
            )
            results += await self._search_partition(state, request)

        if needs_reranking:
            results = await asyncio.to_thread(_rerank_results, query, results)
        return results[:limit]

    async def _search_partition(self, partition: PartitionState, request: SearchRequest) -> list[ScoredEntry]:
        scored_candidates = await self.indexes.run_with_index(partition, partial(ranking.search_index, request))

        # The index supplies only ids. The entries come from SQL, so a stale index cannot return a deleted one.
        entry_ids = [candidate.id for candidate, _ in scored_candidates]
        entries = await index_entries.get_searchable_entries(self.database, partition.key, entry_ids)
        if len(entries) < len(entry_ids):
            self.indexes.request_recount(partition.key)
        return [
            ScoredEntry(entries[candidate.id], score, candidate.similarity)
            for candidate, score in scored_candidates
            if candidate.id in entries
        ]


def _rerank_results(query: str, results: list[ScoredEntry]) -> list[ScoredEntry]:
    """Rank the results of several partitions together.

    Scores from different partitions are not comparable, because even a poor match scores high if it is the best there.
    """
    with closing(KeywordIndex([points.get_keyword_text(result.entry) for result in results])) as keyword_index:
        keyword_scores = keyword_index.score_texts(query)
    candidates = [
        Candidate(result.entry.id, result.similarity, keyword_scores={0: keyword_scores.get(index, 0)})
        for index, result in enumerate(results)
    ]
    entries_by_id = {result.entry.id: result.entry for result in results}
    return [
        ScoredEntry(entries_by_id[candidate.id], score, candidate.similarity)
        for candidate, score in ranking.rank_candidates(candidates)
    ]


def validate_label(parameter_name: str, label: str | None) -> None:
    """Raise `PerdureError` unless `label` is None, or a non-empty string without NUL or lone surrogates."""
    if label is None:
        return
    is_valid = isinstance(label, str) and label and "\0" not in label and replace_surrogates(label) == label
    if not is_valid:
        raise PerdureError(
            f"The {parameter_name} must be a non-empty string without NUL, not {make_preview(repr(label), 40)}."
        )


def validate_limit(limit: int) -> None:
    """Raise `PerdureError` unless `limit` is a positive integer."""
    if not isinstance(limit, int) or limit < 1:
        raise PerdureError(f"limit must be an integer of 1 or more, not {make_preview(repr(limit), 40)}.")


def validate_search(query: str, limit: int) -> str:
    """Validate the arguments of a search, and return `query` truncated to `MAX_QUERY_CHARS`."""
    if not isinstance(query, str):
        raise PerdureError(f"The query must be a string, not {make_preview(repr(query), 40)}.")
    validate_limit(limit)
    return query[:MAX_QUERY_CHARS]
