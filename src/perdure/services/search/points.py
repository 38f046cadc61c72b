"""Converts memories and passages to index points, and memory filters to conditions.

A point contains no text and no names. Terms and labels are stored as keyed hashes.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from perdure.services.search import keywords
from perdure.services.search.index import Condition, Point, match_any, match_range, match_value
from perdure.services.search.keywords import hash_term
from perdure.store.documents import Passage
from perdure.store.index_entries import Entry
from perdure.store.memories import MemoryFilter, StoredMemory

DEFAULT_IMPORTANCE = 5

_AVERAGE_MEMORY_TERM_COUNT = 20
_AVERAGE_PASSAGE_TERM_COUNT = 70
# Listed here because strftime's month names depend on the locale.
_MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class RankingFeatures(NamedTuple):
    """The payload fields that ranking uses. A passage has no payload, so it gets the defaults."""

    importance: int = DEFAULT_IMPORTANCE
    timestamp: int = 0  # microseconds since the Unix epoch
    conversation: str = ""
    position: int = 0  # in the order of writing; 0 if the memory belongs to no session


def parse_ranking_features(payload: dict[str, Any]) -> RankingFeatures:
    """Read the ranking features from a point's payload, using the default for each missing field."""
    return RankingFeatures(
        importance=payload.get("importance", DEFAULT_IMPORTANCE),
        timestamp=payload.get("at", 0),
        conversation=payload.get("conversation", ""),
        position=payload.get("position", 0),
    )


def build_point(entry: Entry, packed_vector: bytes, salt: str) -> Point:
    """Build the point for `entry` from its stored vector of little-endian float32 values."""
    dense_vector = np.frombuffer(packed_vector, "<f4").tolist()
    if isinstance(entry, Passage):
        average_term_count = _AVERAGE_PASSAGE_TERM_COUNT
        payload = {}
    else:
        average_term_count = _AVERAGE_MEMORY_TERM_COUNT
        payload = _build_payload(entry, salt)
    sparse_vector = keywords.embed_document(get_keyword_text(entry), salt, average_term_count)
    return Point(entry.id, dense_vector, sparse_vector, payload)


def prepend_heading(heading: str | None, text: str) -> str:
    """Return the text that is embedded for a passage."""
    return f"{heading}\n{text}" if heading else text


def get_keyword_text(entry: Entry) -> str:
    """Return the text that keyword search indexes. For a memory it includes the date, because queries name dates."""
    if isinstance(entry, Passage):
        return f"{PurePosixPath(entry.file).stem} {entry.heading or ''} {entry.text}"
    return f"{entry.text} {' '.join(entry.tags)} {entry.at.day} {_MONTH_NAMES[entry.at.month - 1]} {entry.at.year}"


def build_conditions(memory_filter: MemoryFilter, salt: str) -> Iterator[Condition]:
    """Yield one index condition for each field of `memory_filter` that is set, and for each of its tags."""
    if memory_filter.layers:
        yield match_any("layer", sorted(memory_filter.layers))
    if memory_filter.min_importance:
        yield match_range("importance", gte=memory_filter.min_importance)
    if memory_filter.core is not None:
        yield match_value("core", str(memory_filter.core))
    if memory_filter.since:
        yield match_range("at", gte=to_microseconds(memory_filter.since))
    if memory_filter.until:
        yield match_range("at", lt=to_microseconds(memory_filter.until))
    if memory_filter.conversation is not None:
        yield match_value("conversation", hash_term(salt, memory_filter.conversation))
    if memory_filter.source is not None:
        yield match_value("source", hash_term(salt, memory_filter.source))
    for tag in memory_filter.tags or ():
        yield match_value("tags", hash_term(salt, tag))


def to_microseconds(timestamp: datetime) -> int:
    """Convert an aware datetime to exact microseconds since the Unix epoch."""
    return (timestamp - _UNIX_EPOCH) // timedelta(microseconds=1)


def _build_payload(memory: StoredMemory, salt: str) -> dict[str, Any]:
    first_term = next(iter(keywords.extract_terms(memory.text[:100])), None)
    labels = {"conversation": memory.conversation, "source": memory.source, "subject": first_term}
    # A memory with neither a conversation nor an explicit time belongs to no session, so it has no neighbours.
    has_session = memory.conversation or memory.at != memory.stored_at
    return {
        "layer": memory.layer,
        "importance": memory.importance,
        "core": str(memory.core),
        "at": to_microseconds(memory.at),
        "position": memory.position if has_session else 0,
        "tags": [hash_term(salt, tag) for tag in memory.tags],
        **{field: hash_term(salt, label) for field, label in labels.items() if label},
    }
