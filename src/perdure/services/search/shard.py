"""A wrapper for one shard of Qdrant's embedded engine.

Each engine call holds the GIL, which blocks the event loop and lease renewal. Segments are therefore kept small, so
that no call takes long.
"""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import qdrant_edge as edge

from perdure.core.errors import PerdureError
from perdure.core.utils.text import make_preview
from perdure.services.search import keywords
from perdure.services.search.index import (
    DENSE_VECTOR_NAME,
    PAYLOAD_INDEX_TYPES,
    SPARSE_VECTOR_NAME,
    Condition,
    Match,
    Point,
    Query,
    SearchIndexError,
    SparseVector,
    parse_entry_id,
)

_SEGMENT_KILOBYTES = 8_000  # of vectors
_MAX_UNINDEXED_POINTS = 2_000  # up to this size, filters are fast without payload indexes, which are slow to create
_MIN_FREE_BYTES = 64 << 20
_AVERAGE_CHARS_PER_TERM = 8


class Shard:
    """The points in one directory. Every method blocks, and may raise `SearchIndexError`."""

    def __init__(self, edge_shard: edge.EdgeShard, directory: Path) -> None:
        self._edge_shard = edge_shard
        self._directory = directory

    @classmethod
    def create(cls, directory: Path, vector_size: int) -> Shard:
        """Create an empty shard.

        It has no HNSW graph, so a search is exact. It has no write-ahead log, because it can be rebuilt from SQL.
        """
        # Float16 halves the memory, and changes a cosine only in the fourth decimal.
        dense_params = edge.EdgeVectorParams(
            vector_size, edge.Distance.Dot, datatype=edge.VectorStorageDatatype.Float16, memory=edge.Memory.Cold
        )
        config = edge.EdgeConfig(
            vectors={DENSE_VECTOR_NAME: dense_params},
            sparse_vectors={SPARSE_VECTOR_NAME: edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf)},
            hnsw_config=edge.HnswIndexConfig(m=0, ef_construct=100, full_scan_threshold=10_000, payload_m=0),
            optimizers=edge.EdgeOptimizersConfig(
                indexing_threshold=_SEGMENT_KILOBYTES, max_segment_size=2 * _SEGMENT_KILOBYTES
            ),
            max_search_threads=1,
            wal_enabled=False,
        )
        with translate_errors():
            directory.mkdir(exist_ok=True)
            return cls(edge.EdgeShard.create(str(directory), config), directory)

    @classmethod
    def load(cls, directory: Path) -> Shard:
        """Open the existing shard in `directory`."""
        with translate_errors():
            return cls(edge.EdgeShard.load(str(directory)), directory)

    def count_points(self) -> int:
        """Return the exact number of points."""
        with translate_errors():
            return self._edge_shard.count(edge.CountRequest(exact=True))

    def run_queries(self, *queries: Query) -> list[list[Match]]:
        """Return the matches of each query, best first."""
        # Queries often share one long list of conditions, so each list object is converted only once.
        distinct_conditions = {id(query.conditions): query.conditions for query in queries if query.conditions}
        filters = {
            object_id: edge.Filter(must=list(map(_convert_condition, conditions)))
            for object_id, conditions in distinct_conditions.items()
        }
        with translate_errors():
            results = [
                self._edge_shard.query(_build_request(query, filters.get(id(query.conditions)))) for query in queries
            ]
        return [
            [Match(parse_entry_id(point.id), point.score, point.payload or {}) for point in points]
            for points in results
        ]

    def apply_changes(
        self, points: Sequence[Point], deleted_ids: Sequence[str], *, min_free_bytes: int | None = None
    ) -> None:
        """Delete `deleted_ids` and upsert `points`, or fail if the disk has less than `min_free_bytes` free."""
        edge_points = list(map(_convert_point, points))
        with translate_errors():
            # The files are memory-mapped, so a write to a full disk would kill the process.
            if shutil.disk_usage(self._directory).free < (min_free_bytes or _MIN_FREE_BYTES):
                raise OSError("its disk is nearly full")
            self._edge_shard.update(edge.UpdateOperation.delete_points(list(map(uuid.UUID, deleted_ids))))
            self._edge_shard.update(edge.UpdateOperation.upsert_points(edge_points))
            if points and points[0].payload:
                self._create_payload_indexes()
            self._edge_shard.optimize()

    def flush(self) -> None:
        """Write the applied changes to disk."""
        with translate_errors():
            self._edge_shard.flush()

    def close(self) -> None:
        """Release the shard's memory-mapped files."""
        with translate_errors():
            self._edge_shard.close()

    def _create_payload_indexes(self) -> None:
        shard_info = self._edge_shard.info()
        if shard_info.points_count <= _MAX_UNINDEXED_POINTS:
            return
        for field in PAYLOAD_INDEX_TYPES.keys() - shard_info.payload_schema.keys():
            schema = getattr(edge.PayloadSchemaType, PAYLOAD_INDEX_TYPES[field].capitalize())
            self._edge_shard.update(edge.UpdateOperation.create_field_index(field, schema))


class KeywordIndex:
    """A temporary BM25 index of a fixed list of texts, which leaves no files on disk.

    It needs neither an embedder nor `py-rust-stemmers`, so tool search works on every supported Python.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._text_count = len(texts)
        average_chars = sum(map(len, texts)) // max(1, len(texts))
        average_term_count = max(1, average_chars // _AVERAGE_CHARS_PER_TERM)
        points = [
            Point(f"{index:032x}", [0], keywords.embed_plain_document(text, average_term_count), {})
            for index, text in enumerate(texts)
        ]
        # The engine keeps its files memory-mapped, so it can still search them after the directory is deleted.
        try:
            with tempfile.TemporaryDirectory(prefix="perdure-keywords-", ignore_cleanup_errors=True) as directory:
                self._shard = Shard.create(Path(directory), vector_size=1)
                self._shard.apply_changes(points, [], min_free_bytes=_MIN_FREE_BYTES // 16)
        except (SearchIndexError, OSError) as error:
            raise PerdureError(
                f"Cannot create a temporary directory for keyword search: {error}. Free disk space, or set TMPDIR."
            ) from None
        self.close = weakref.finalize(self, self._shard.close)

    def score_texts(self, query: str) -> dict[int, float]:
        """Return the BM25 score of each text that contains a term of `query`, by the text's index."""
        [matches] = self._shard.run_queries(Query(keywords.embed_plain_query(query), [], max(1, self._text_count)))
        return {int(match.id, 16): match.score for match in matches}


def _convert_point(point: Point) -> edge.Point:
    return edge.Point(
        uuid.UUID(point.id),
        {DENSE_VECTOR_NAME: point.dense_vector, SPARSE_VECTOR_NAME: edge.SparseVector(*point.sparse_vector)},
        point.payload,
    )


def _build_request(query: Query, edge_filter: edge.Filter | None) -> edge.QueryRequest:
    if isinstance(query.vector, SparseVector):
        edge_query = edge.Query.Nearest(edge.SparseVector(*query.vector), SPARSE_VECTOR_NAME)
    else:
        edge_query = edge.Query.Nearest(query.vector, DENSE_VECTOR_NAME)
    return edge.QueryRequest(query.limit, query=edge_query, filter=edge_filter, with_payload=query.with_payload)


def _convert_condition(condition: Condition) -> edge.ConditionType:
    match condition:
        case {"has_id": point_ids}:
            return edge.HasIdCondition(set(point_ids))
        case {"key": field, "match": {"value": value}}:
            return edge.FieldCondition(field, match=edge.MatchValue(value))
        case {"key": field, "match": {"any": values}}:
            return edge.FieldCondition(field, match=edge.MatchAny(values))
        case _:
            return edge.FieldCondition(condition["key"], range=edge.RangeFloat(**condition["range"]))


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert any failure of the engine or the file system to `SearchIndexError`."""
    try:
        yield
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # the engine raises plain `Exception`, and a Rust panic is only a `BaseException`
        raise SearchIndexError(make_preview(str(error), 300)) from None
