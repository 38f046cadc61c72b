"""The memory store's input and result types, their validation, and the keys and tags of stored memories.

Commands import this module, so it must not import the worker's runtime.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, NotRequired, TypedDict

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue

from perdure.app.options import DEFAULT_LIFETIME_DAYS, Days
from perdure.core.errors import PerdureError
from perdure.core.utils.clock import to_utc
from perdure.core.utils.text import compute_digest, make_preview, replace_surrogates, to_text
from perdure.core.utils.validation import describe_validation_error
from perdure.services.search.partitions import validate_label
from perdure.store.memories import Layer, MemoryFilter, StoredMemory

RETIRED_TAG = "retired"  # marks a lesson that is no longer shown to tasks
MAX_TEXT_CHARS = 20_000
MAX_DATA_CHARS = 8_000
_MAX_LABEL_CHARS = 1000


def _sanitize_label(label: str) -> str:
    if not 0 < len(label) <= _MAX_LABEL_CHARS or "\0" in label:
        raise ValueError(f"must be 1 to {_MAX_LABEL_CHARS} characters with no NUL, not {make_preview(label, 40)!r}")
    return replace_surrogates(label)


def _sanitize_text(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ValueError(f"is longer than {MAX_TEXT_CHARS} characters; split it, or load it as knowledge")
    return replace_surrogates(text)


def _validate_data_size(data: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(to_text(data)) > MAX_DATA_CHARS:
        raise ValueError(f"is longer than {MAX_DATA_CHARS} characters as JSON")
    return data


Label = Annotated[str, AfterValidator(_sanitize_label)]
Timestamp = Annotated[datetime, AfterValidator(to_utc)]
Importance = Annotated[int, Field(ge=1, le=10)]


class MemoryInput(BaseModel):
    """Validates a new memory, or a change to one. `MemoryDetails` describes the fields."""

    model_config = ConfigDict(extra="forbid", from_attributes=True)

    text: Annotated[str, AfterValidator(_sanitize_text)]
    source: Label | None = None
    at: Timestamp | None = None
    layer: Layer = "semantic"
    importance: Importance = 5
    tags: list[Label] = Field(default=[], max_length=50)
    conversation: Label | None = None
    core: bool = False
    lifetime_days: Days | None = DEFAULT_LIFETIME_DAYS
    retention_days: Days | None = None
    data: Annotated[dict[str, JsonValue], AfterValidator(_validate_data_size)] = {}
    key: str | None = None


class MemoryDetails(TypedDict, total=False):
    """The optional fields of a new memory.

    Args:
        source: The memory's origin, such as a task id.
        at: When the statement was made or the event happened. Defaults to now.
        layer: The memory's layer. Defaults to `"semantic"`.
        importance: An integer from 1 to 10. Defaults to 5.
        tags: Labels for filtering.
        conversation: The id of the conversation that the memory comes from.
        core: Never archive the memory.
        lifetime_days: Days from the last use until the memory is archived. Defaults to a year. None means never.
        retention_days: Days from archiving until the memory is deleted. Defaults to never.
        data: JSON metadata, which is stored but not searched.
        key: An idempotency key. Within a scope, only the first memory with this key is stored.
    """

    source: str | None
    at: datetime | None
    layer: Layer
    importance: int
    tags: Collection[str]
    conversation: str | None
    core: bool
    lifetime_days: float | None
    retention_days: float | None
    data: Mapping[str, Any]
    key: str | None


class NewMemory(MemoryDetails):
    """One item of `MemoryStore.add_many`."""

    text: str


class MemoryChanges(TypedDict):
    """The fields that `MemoryStore.correct` can change."""

    text: NotRequired[str]
    layer: NotRequired[Layer]
    importance: NotRequired[int]
    tags: NotRequired[Collection[str]]
    core: NotRequired[bool]
    data: NotRequired[Mapping[str, Any]]


@dataclass(frozen=True)
class Hit(StoredMemory):
    """A memory that a search returned.

    Args:
        score: The rank score, which is comparable only within one search.
        similarity: The cosine similarity to the query, which is comparable between searches.
    """

    score: float
    similarity: float


class MemoryFilters(TypedDict, total=False):
    """Filters for a search or a listing. A memory must pass every filter that is set.

    Args:
        layers: The memory's layer is one of these.
        min_importance: Its importance is at least this.
        tags: It has all of these tags.
        conversation: It comes from this conversation.
        source: It has this source.
        core: It is, or is not, a core memory.
        since: Its `at` is this time or later.
        until: Its `at` is before this time.
    """

    layers: Collection[Layer] | None
    min_importance: int | None
    tags: Collection[str] | None
    conversation: str | None
    source: str | None
    core: bool | None
    since: datetime | None
    until: datetime | None


class _FilterInput(BaseModel):
    """Validates `MemoryFilters`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    layers: frozenset[Layer] | None = None
    min_importance: Importance | None = None
    tags: frozenset[str] | None = None
    conversation: Label | None = None
    source: Label | None = None
    core: bool | None = None
    since: Timestamp | None = None
    until: Timestamp | None = None


def get_partition_key(tenant: str | None, user: str | None) -> str:
    """Validate a scope, and return the key of the partition that stores its memories."""
    validate_label("tenant", tenant)
    validate_label("user", user)
    return compute_digest("memory", tenant, user)


def hash_lesson_owner(tenant: str | None, user: str | None, anonymous_id: str | None = None) -> str:
    """Return the pseudonym that a lesson stores for its owner. `anonymous_id` identifies an owner with no `user`."""
    return "u" + compute_digest(tenant, user, anonymous_id)


def validate_input[M: BaseModel](model_class: type[M], fields: object, input_name: str) -> M:
    """Parse `fields` as `model_class`, or raise a `PerdureError` that names `input_name` and each invalid field."""
    try:
        return model_class.model_validate(fields)
    except pydantic.ValidationError as error:
        raise PerdureError(f"Bad {input_name}: {describe_validation_error(error)}.") from None


def parse_filters(filters: MemoryFilters) -> MemoryFilter:
    """Validate a caller's filters, and convert them to the store's type."""
    return MemoryFilter(**dict(validate_input(_FilterInput, filters, "filter")))
