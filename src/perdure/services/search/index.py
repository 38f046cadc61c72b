"""The interface of a search index, which `embedded_engine.py` and `server_engine.py` implement."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from perdure.core.utils.text import compute_digest
from perdure.store.vectors import PartitionState

# The stored names of a point's two vectors.
DENSE_VECTOR_NAME = "meaning"
SPARSE_VECTOR_NAME = "keywords"
# The payload fields that filters use, with the type of each field's index. No field is boolean, because the embedded
# engine converts True in a filter to the number 1, which then matches nothing.
PAYLOAD_INDEX_TYPES = {
    **dict.fromkeys(("layer", "core", "tags", "conversation", "source"), "keyword"),
    **dict.fromkeys(("importance", "at", "position"), "integer"),
}
_POINT_FORMAT_VERSION = 1  # increment this when the content of points changes, to rebuild every index

# One filter condition, in the JSON form of Qdrant's REST API.
Condition = dict[str, Any]


class SearchIndexError(Exception):
    """An operation on the embedded engine or the Qdrant server failed."""


class RequestRefusedError(SearchIndexError):
    """The server refused a request. Unlike an outage, this persists until a key or a setting changes."""


class SparseVector(NamedTuple):
    """The BM25 weights of a text's terms."""

    indices: list[int]
    values: list[float]


class Point(NamedTuple):
    """The indexed form of a memory or a passage."""

    id: str
    dense_vector: list[float]
    sparse_vector: SparseVector
    payload: dict[str, Any]


@dataclass(frozen=True)
class Query:
    """A request for the `limit` points that are nearest to `vector`, among those that meet all `conditions`."""

    vector: list[float] | SparseVector
    conditions: Sequence[Condition]
    limit: int
    with_payload: bool = True


class Match(NamedTuple):
    """A point that a query returned. `score` is a cosine for a dense query, and a BM25 score for a sparse one."""

    id: str
    score: float
    payload: dict[str, Any]


class Checkpoint(NamedTuple):
    """The last change in SQL that an index contains.

    It is stored in the index, as a JSON array of these fields, so a restored backup of the index has the right one.
    """

    epoch: str
    version: int
    last_entry_id: str  # the entry that changed at `version`


class PartitionIndex(Protocol):
    """The points of one partition. Every method blocks, and may raise `SearchIndexError`."""

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the index is new."""

    def count_points(self) -> int:
        """Return the exact number of points."""

    def run_queries(self, *queries: Query) -> list[list[Match]]:
        """Return the matches of each query, best first."""

    def apply_changes(self, points: Sequence[Point], deleted_ids: Sequence[str], checkpoint: Checkpoint) -> None:
        """Upsert `points`, delete `deleted_ids`, and set the checkpoint."""

    def commit(self) -> None:
        """Make the applied changes durable."""

    def clear(self) -> None:
        """Delete all points and the checkpoint."""


class SearchEngine(Protocol):
    """A backend that has one index for each partition."""

    def open_index(self, partition: PartitionState) -> AbstractAsyncContextManager[PartitionIndex]:
        """Open the index of `partition`, which may be behind SQL."""


def compute_epoch(partition: PartitionState) -> str:
    """Hash everything that a partition's points depend on except its entries. A new epoch invalidates the index."""
    return compute_digest(_POINT_FORMAT_VERSION, partition.salt, partition.embedder)


def match_value(field: str, value: str) -> Condition:
    """Build a condition that `field` equals `value`, or contains it if the field is a list."""
    return {"key": field, "match": {"value": value}}


def match_any(field: str, values: Sequence[str] | Sequence[int]) -> Condition:
    """Build a condition that `field` equals one of `values`."""
    return {"key": field, "match": {"any": list(values)}}


def match_range(field: str, **bounds: int) -> Condition:
    """Build a condition that `field` is within `bounds`, whose keys are `gte` and `lt`."""
    return {"key": field, "range": bounds}


def match_ids(point_ids: Sequence[str]) -> Condition:
    """Build a condition that a point's id is one of `point_ids`."""
    return {"has_id": list(point_ids)}


def parse_entry_id(point_id: object) -> str:
    """Convert a point id, which Qdrant returns as a UUID, back to the entry's 32 hex digits."""
    return point_id.hex if isinstance(point_id, UUID) else str(point_id).replace("-", "")
