"""The search index on a Qdrant server, with one collection for all partitions. Every call here blocks.

Each partition has one extra point without a vector, whose payload is the partition's checkpoint.
"""

import uuid
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from typing import Any

from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException, UnexpectedResponse

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.text import describe_error, make_preview
from perdure.services.search.index import (
    DENSE_VECTOR_NAME,
    PAYLOAD_INDEX_TYPES,
    SPARSE_VECTOR_NAME,
    Checkpoint,
    Condition,
    Match,
    Point,
    Query,
    RequestRefusedError,
    SearchIndexError,
    SparseVector,
    match_value,
    parse_entry_id,
)
from perdure.store.vectors import PAGE_SIZE, PartitionState

MIN_SERVER_VERSION = (1, 19)  # the first that can compute keyword statistics for a subset of a collection

# Stored names in payloads.
_PARTITION_FIELD = "partition"
_KIND_FIELD = "kind"
_CHECKPOINT_FIELD = "mark"
_CHECKPOINT_KIND = "mark"

_UPSERT_BATCH_SIZE = 128  # the server limits a request to 32 MB
_TIMEOUT_SECONDS = 5
# The lowest value of each strict mode limit that allows Perdure's requests. `ranking.py` builds the searches.
_STRICT_MODE_MINIMUMS = {
    "max_query_limit": 1000,
    "upsert_max_batchsize": _UPSERT_BATCH_SIZE,
    "search_max_batchsize": 12,
    "filter_max_conditions": 10,
    "condition_max_size": 520,
}


class _KeyRefusedError(RequestRefusedError):
    """The API key is invalid, or lacks the access that a request needs."""


class ServerEngine:
    """A `SearchEngine` on the server at `PERDURE_QDRANT_URL`."""

    def __init__(self, settings: Settings) -> None:
        self.collection_name = f"{settings.qdrant_collection}-2"  # the suffix is the version of the collection's layout
        self.client = _create_client(settings)
        self._verified_vector_size: int | None = None  # set once the collection and its payload indexes exist

    @asynccontextmanager
    async def open_index(self, partition: PartitionState) -> AsyncIterator[ServerPartition]:
        """Yield the partition's view of the collection. This sends no request."""
        yield ServerPartition(self, partition.key)

    def check_access(self) -> None:
        """Check the server's version, the key's access and the collection's strict mode.

        Raises:
            SearchIndexError: The server is down.
            PerdureError: The server would refuse Perdure's requests.
        """
        try:
            with self.translate_errors():
                has_collection = self.client.collection_exists(self.collection_name)
                _check_version(self.client.info().version)
                if has_collection:
                    self._check_existing_collection()
                else:
                    self._check_collection_creation()
        except RequestRefusedError as error:
            raise PerdureError(f"{error}.") from None

    def get_checkpoints(self, partition_keys: Sequence[str]) -> dict[str, Checkpoint]:
        """Return the checkpoints by partition key, omitting the partitions that the server does not have."""
        with self.translate_errors(), _ignore_missing_collection():
            records = self.client.retrieve(self.collection_name, list(map(_to_point_id, partition_keys)))
            return {
                parse_entry_id(record.id): Checkpoint(*record.payload[_CHECKPOINT_FIELD])
                for record in records
                if record.payload
            }
        self._verified_vector_size = None  # the collection is missing
        return {}

    def list_partition_keys(self, cursor: str | None) -> tuple[list[str], str | None]:
        """Return the page of partition keys that starts at `cursor`, and the next page's cursor or None."""
        with self.translate_errors(), _ignore_missing_collection():
            checkpoint_filter = _build_filter(match_value(_KIND_FIELD, _CHECKPOINT_KIND))
            records, next_offset = self.client.scroll(
                self.collection_name, checkpoint_filter, limit=PAGE_SIZE, offset=cursor, with_payload=False
            )
            next_cursor = None if next_offset is None else str(next_offset)
            return [parse_entry_id(record.id) for record in records], next_cursor
        return [], None

    def create_collection(self, vector_size: int) -> None:
        """Call `ensure_collection`, and translate the client's errors."""
        with self.translate_errors():
            self.ensure_collection(vector_size)

    def ensure_collection(self, vector_size: int) -> None:
        """Create the collection and its payload indexes if they are missing.

        Raises:
            PerdureError: The existing collection has a different vector size.
        """
        if self._verified_vector_size == vector_size:
            return
        if not self.client.collection_exists(self.collection_name):
            self._create_named_collection(self.collection_name, vector_size)

        collection = self.client.get_collection(self.collection_name)
        stored_size = _get_vector_size(collection)
        if stored_size != vector_size:
            raise PerdureError(
                f"The Qdrant collection {self.collection_name!r} has vectors of size {stored_size}, but the "
                f"embedder's size is {vector_size}. Run `perdure memory reindex` with a key that has manage access, "
                "or set PERDURE_QDRANT_COLLECTION if the collection belongs to another app."
            )
        self._create_payload_indexes(collection)
        self._verified_vector_size = vector_size

    def delete_points(self, entry_ids: Sequence[str]) -> None:
        """Delete the points of `entry_ids`. Missing points and a missing collection are ignored."""
        selector = models.PointIdsList(points=[*map(_to_point_id, entry_ids)])
        with _ignore_missing_collection():
            self.client.delete(self.collection_name, selector, wait=True)

    def drop_collection(self) -> None:
        """Delete the collection, or only its points if the key lacks manage access."""
        self._verified_vector_size = None
        with suppress(_KeyRefusedError), self.translate_errors():
            self.client.delete_collection(self.collection_name)
            return
        with self.translate_errors(), _ignore_missing_collection():
            self.client.delete(self.collection_name, models.FilterSelector(filter=_build_filter()), wait=True)

    def close(self) -> None:
        """Close the client's connections."""
        self.client.close()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the client's errors to `SearchIndexError`, or to `RequestRefusedError` if a retry cannot help."""
        try:
            yield
        except (ApiException, QdrantException, ValueError) as error:
            self._verified_vector_size = None  # the server may restart without its data
            match error:
                case UnexpectedResponse(status_code=HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN):
                    raise _KeyRefusedError(
                        f"The server at PERDURE_QDRANT_URL refused the key ({_describe_response(error)}). Set "
                        f"PERDURE_QDRANT_API_KEY to one that can read and write the collection {self.collection_name!r}"
                    ) from None
                case UnexpectedResponse(status_code=HTTPStatus.BAD_REQUEST | HTTPStatus.UNPROCESSABLE_CONTENT):
                    raise RequestRefusedError(
                        f"The server at PERDURE_QDRANT_URL refused a request ({_describe_response(error)}). "
                        f"Check the strict mode of the collection {self.collection_name!r}"
                    ) from None
                case _:
                    raise SearchIndexError(make_preview(describe_error(error), 300)) from None

    def _check_existing_collection(self) -> None:
        with _ignore_missing_collection():  # a concurrent reindex may drop the collection
            collection = self.client.get_collection(self.collection_name)
            _check_strict_mode(collection)
            self.delete_points([uuid.uuid4().hex])  # a no-op that requires write access
            self._create_payload_indexes(collection)

    def _check_collection_creation(self) -> None:
        """Create and delete a temporary collection, which also reveals the server's default strict mode.

        The real collection cannot be created yet, because it needs the embedder's vector size.
        """
        temporary_name = f"{self.collection_name}-check"
        try:
            self._create_named_collection(temporary_name, vector_size=1)
        except UnexpectedResponse as error:
            if error.status_code != HTTPStatus.FORBIDDEN:
                raise
            raise PerdureError(
                f"Qdrant has no collection {self.collection_name!r}, and PERDURE_QDRANT_API_KEY may not create it. "
                "Run `perdure memory reindex` once with a key that has manage access. "
                "After that, read-write access is enough."
            ) from None
        with _ignore_missing_collection():  # another process may be running the same check
            collection = self.client.get_collection(temporary_name)
            self.client.delete_collection(temporary_name)
            _check_strict_mode(collection)

    def _create_named_collection(self, name: str, vector_size: int) -> None:
        try:
            self.client.create_collection(
                name,
                vectors_config={DENSE_VECTOR_NAME: models.VectorParams(size=vector_size, distance=models.Distance.DOT)},
                sparse_vectors_config={SPARSE_VECTOR_NAME: models.SparseVectorParams(modifier=models.Modifier.IDF)},
                # Every search covers one partition, so build an HNSW graph for each partition and no global graph.
                hnsw_config=models.HnswConfigDiff(m=0, payload_m=16),
            )
        except UnexpectedResponse as error:
            is_created_concurrently = error.status_code == HTTPStatus.CONFLICT or (
                error.status_code != HTTPStatus.FORBIDDEN and self.client.collection_exists(name)
            )
            if not is_created_concurrently:
                raise

    def _create_payload_indexes(self, collection: models.CollectionInfo) -> None:
        schemas: dict[str, Any] = {_PARTITION_FIELD: {"type": "keyword", "is_tenant": True}}
        for field, index_type in (PAYLOAD_INDEX_TYPES | {_KIND_FIELD: "keyword"}).items():
            # An HNSW graph for each value of this field would span partitions, so no search would use it.
            schemas[field] = {"type": index_type, "enable_hnsw": False}

        for field in schemas.keys() - collection.payload_schema.keys():
            schema = models.CreateFieldIndex(field_name=field, field_schema=schemas[field]).field_schema
            self.client.create_payload_index(self.collection_name, field, field_schema=schema, wait=True)


class ServerPartition:
    """A `PartitionIndex` that filters the server's collection by partition key."""

    def __init__(self, engine: ServerEngine, partition_key: str) -> None:
        self._engine = engine
        self._client = engine.client
        self._collection_name = engine.collection_name
        self._partition_key = partition_key
        self._partition_condition = match_value(_PARTITION_FIELD, partition_key)

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the server does not have this partition."""
        return self._engine.get_checkpoints([self._partition_key]).get(self._partition_key)

    def count_points(self) -> int:
        """Return the exact number of points, excluding the checkpoint's."""
        with self._engine.translate_errors(), _ignore_missing_collection():
            return self._client.count(self._collection_name, _build_filter(self._partition_condition), exact=True).count
        return 0

    def run_queries(self, *queries: Query) -> list[list[Match]]:
        """Send `queries` in one batch request, and return the matches of each."""
        with self._engine.translate_errors():
            responses = self._client.query_batch_points(self._collection_name, list(map(self._build_request, queries)))
        return [
            [Match(parse_entry_id(point.id), point.score, point.payload or {}) for point in response.points]
            for response in responses
        ]

    def apply_changes(self, points: Sequence[Point], deleted_ids: Sequence[str], checkpoint: Checkpoint) -> None:
        """Delete and upsert points, and write the checkpoint last.

        The checkpoint can move backwards, when a slow process has just overwritten a faster one's newer changes.
        """
        checkpoint_point = models.PointStruct(
            id=_to_point_id(self._partition_key),
            vector={},
            payload={_KIND_FIELD: _CHECKPOINT_KIND, _CHECKPOINT_FIELD: list(checkpoint)},
        )
        server_points = [*map(self._convert_point, points), checkpoint_point]
        with self._engine.translate_errors():
            if deleted_ids:
                self._engine.delete_points(deleted_ids)
            if points:
                self._engine.ensure_collection(len(points[0].dense_vector))
            elif not self._client.collection_exists(self._collection_name):
                return
            for start in range(0, len(server_points), _UPSERT_BATCH_SIZE):
                self._client.upsert(self._collection_name, server_points[start : start + _UPSERT_BATCH_SIZE], wait=True)

    def commit(self) -> None:
        """Do nothing, because the server stores each change before it responds."""

    def clear(self) -> None:
        """Delete the partition's points, and then its checkpoint."""
        points_selector = models.FilterSelector(filter=_build_filter(self._partition_condition))
        checkpoint_selector = models.PointIdsList(points=[_to_point_id(self._partition_key)])
        with self._engine.translate_errors(), _ignore_missing_collection():
            self._client.delete(self._collection_name, points_selector, wait=True)
            self._client.delete(self._collection_name, checkpoint_selector, wait=True)

    def _convert_point(self, point: Point) -> models.PointStruct:
        return models.PointStruct(
            id=_to_point_id(point.id),
            vector={
                DENSE_VECTOR_NAME: point.dense_vector,
                SPARSE_VECTOR_NAME: models.SparseVector(**point.sparse_vector._asdict()),
            },
            payload={**point.payload, _PARTITION_FIELD: self._partition_key},
        )

    def _build_request(self, query: Query) -> models.QueryRequest:
        common_fields: dict[str, Any] = {
            "filter": _build_filter(self._partition_condition, *query.conditions),
            "limit": query.limit,
            "with_payload": query.with_payload,
        }
        if not isinstance(query.vector, SparseVector):
            return models.QueryRequest(query=query.vector, using=DENSE_VECTOR_NAME, **common_fields)

        # Compute the inverse document frequency within this partition, so that other partitions cannot affect scores.
        search_params = models.SearchParams(idf=models.IdfCorpusParams(corpus=_build_filter(self._partition_condition)))
        sparse_vector = models.SparseVector(**query.vector._asdict())
        return models.QueryRequest(query=sparse_vector, using=SPARSE_VECTOR_NAME, params=search_params, **common_fields)


def _check_version(version: str) -> None:
    if tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < MIN_SERVER_VERSION:
        raise PerdureError(
            f"The server at PERDURE_QDRANT_URL is Qdrant {make_preview(version, 20)}. Upgrade it to 1.19 or later, or "
            "unset the variable to search without a server."
        )


def _check_strict_mode(collection: models.CollectionInfo) -> None:
    config = collection.config.strict_mode_config
    if not (config and config.enabled):
        return

    required_settings = []
    if config.search_allow_exact is False:  # an exact count detects lost points
        required_settings.append("search_allow_exact to true")
    if config.require_tenant_filter:  # a repair lists all partitions, to delete those that are not in SQL
        required_settings.append("require_tenant_filter to false")
    for setting_name, minimum in _STRICT_MODE_MINIMUMS.items():
        limit = getattr(config, setting_name)
        if limit is not None and limit < minimum:
            required_settings.append(f"{setting_name} to {minimum} or more")

    if required_settings:
        raise PerdureError(
            "The strict mode of the server at PERDURE_QDRANT_URL would refuse Perdure's requests. In the collection's "
            f"strict_mode_config, or the server's defaults for new ones, set {', and '.join(required_settings)}."
        )


def _get_vector_size(collection: models.CollectionInfo) -> int | None:
    """Return the size of the collection's dense vectors, or None if it has none under Perdure's name."""
    vector_configs = collection.config.params.vectors
    if isinstance(vector_configs, dict) and DENSE_VECTOR_NAME in vector_configs:
        return vector_configs[DENSE_VECTOR_NAME].size
    return None


def _describe_response(error: UnexpectedResponse) -> str:
    return f"HTTP {error.status_code}, {make_preview(error.content.decode(errors='replace'), 300)}"


@contextmanager
def _ignore_missing_collection() -> Iterator[None]:
    try:
        yield
    except UnexpectedResponse as error:
        if error.status_code != HTTPStatus.NOT_FOUND:
            raise


def _build_filter(*conditions: Condition) -> models.Filter:
    return models.Filter.model_validate({"must": list(conditions)})


def _to_point_id(hex_id: str) -> str:
    return str(uuid.UUID(hex_id))


def _create_client(settings: Settings) -> QdrantClient:
    api_key = settings.qdrant_api_key.get_secret_value() if settings.qdrant_api_key else None
    url = (settings.qdrant_url or "").strip()
    # For a URL without a port, the client would use 6333 even if the server is behind an HTTPS proxy.
    default_port = 443 if url.lower().startswith("https://") else 6333
    try:
        with warnings.catch_warnings(action="ignore"):
            return QdrantClient(
                url,
                port=default_port,
                api_key=api_key,
                timeout=_TIMEOUT_SECONDS,
                check_compatibility=False,
                cloud_inference=True,  # send points unchanged, without scanning them for texts to embed
            )
    except ValueError:
        raise PerdureError("PERDURE_QDRANT_URL is not a URL. Use http://HOST:6333, or unset it.") from None
