"""Option classes for `Agent` and `@tool`: `Memory`, `Knowledge`, `Reflection`, `Grading` and `Breaker`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Annotated, cast

from pydantic import Field, NonNegativeInt

from perdure.app.model import Model
from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.payloads.base import ReflectionTrigger
from perdure.core.payloads.contract import Budget
from perdure.core.settings import MAX_RETENTION_DAYS
from perdure.core.utils.validation import validated_dataclass

# A cosine similarity. A useful threshold depends on the embedder; the defaults suit the default embedder.
Similarity = Annotated[float, Field(ge=-1, le=1)]
Days = Annotated[float, Field(gt=0, le=MAX_RETENTION_DAYS)]

DEFAULT_LIFETIME_DAYS = 365
MEMORY_TOOL_NAMES = ("recall", "take_note")
_SAMPLING_HEX_DIGITS = 8


@validated_dataclass
class Memory:
    """Options for an agent's long-term memory of each user.

    Args:
        tokens: The maximum number of tokens that one recall adds to the prompt. With 0, the model recalls only through
            its tool.
        min_similarity: The minimum cosine similarity to the goal for a memory to be recalled automatically. The right
            value depends on the embedder.
        min_importance: The minimum importance, from 1 to 10, for an extracted fact to be stored.
        extract: Whether a model call extracts facts after each task. If False, only episodes and notes are stored.
        tools: Whether the model gets the tools `recall` and `take_note`. Disable this for a small local model, which
            calls tools unnecessarily.
        fact_days: The number of days after its last use that a fact is archived. None never archives facts.
        episode_days: The number of days after its last use that an episode is archived. None never archives episodes.
        retention_days: The number of days after which an archived memory is deleted. None never deletes it.

    Raises:
        PerdureError: If an option is invalid.
    """

    _: KW_ONLY
    tokens: NonNegativeInt = 500
    min_similarity: Similarity = 0.1
    min_importance: Annotated[int, Field(ge=1, le=10)] = 5
    extract: bool = True
    tools: bool = True
    fact_days: Days | None = DEFAULT_LIFETIME_DAYS
    episode_days: Days | None = DEFAULT_LIFETIME_DAYS
    retention_days: Days | None = None


@validated_dataclass
class Knowledge:
    """Options for retrieval-augmented generation (RAG): the documents that an agent searches and cites.

    Args:
        collections: The names of the collections to search.
        tokens: The maximum number of tokens for the passages, up to five, that are retrieved when a task starts. With
            0, the model searches only through its tool.
        min_similarity: The minimum cosine similarity between a passage and the query. A passage that contains every
            word of the query is exempt.
        tools: Whether the model gets the tool `search_knowledge`.

    Raises:
        PerdureError: If an option is invalid.
    """

    collections: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] = Field(["default"])
    _: KW_ONLY
    tokens: NonNegativeInt = 1000
    min_similarity: Similarity = 0.2
    tools: bool = True


@validated_dataclass
class Reflection:
    """Options for when an agent reflects on its work, and how it uses the lessons that it learns.

    Args:
        on: The triggers of a reflection: `failure`, `off_target`, `repetition`, `feedback` and `completion`.
        per_task: The maximum number of reflections on steps within one task. They are at least three model calls apart.
        per_hour: The maximum number of reflections on finished tasks per hour, for this agent in each tenant.
        every: The number of model calls between two progress reviews. None disables the reviews.
        lessons: The number of lessons in a task's prompt. The lessons that are most similar to the goal are selected.
        min_similarity: The minimum cosine similarity between a lesson and the goal.
        trial: The number of a lesson's most recent uses that determine whether it is retired.

    Raises:
        PerdureError: If an option is invalid.
    """

    _: KW_ONLY
    on: Sequence[ReflectionTrigger] = ("failure", "off_target", "repetition", "feedback")
    per_task: NonNegativeInt = 2
    per_hour: NonNegativeInt = 20
    every: Annotated[int, Field(ge=2)] | None = None
    lessons: Annotated[int, Field(ge=0, le=20)] = 3
    min_similarity: Similarity = 0.1
    trial: Annotated[int, Field(ge=1, le=50)] = 5


@validated_dataclass
class Grading:
    """Options for online evaluation, which grades a sample of an agent's live runs.

    Args:
        rubric: The standard by which a judge model grades the answer of a completed task. Without a rubric, only
            `success` is graded.
        share: The fraction of the agent's tasks to grade. Members, forks, evaluation cases and cancelled tasks are
            never graded.
        per_day: The maximum number of tasks that all workers together grade in one UTC day.
        budget: The judge's limit on `tokens` or `cost_usd` for one task, which is 20,000 tokens by default. One day
            costs at most `per_day` times this.
        model: The judge model. None uses the agent's model.

    Raises:
        PerdureError: If an option is invalid, `model` has an `api_key`, or `budget` has `seconds`.
    """

    rubric: str = ""
    _: KW_ONLY
    share: Annotated[float, Field(ge=0, le=1)] = 0.05
    per_day: Annotated[int, Field(ge=0, le=10_000)] = 100
    budget: Budget = field(default_factory=lambda: Budget(tokens=20_000))
    model: Model | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, Model) and self.model.has_api_key:
            message = "the judge's Model is stored with each task, so use api_key_env instead of api_key"
            raise InvalidValueError(message, "model")
        if self.budget.seconds:
            message = "budget takes tokens or cost_usd; grading runs in the background, so remove seconds"
            raise InvalidValueError(message, "budget")

    def is_sampled(self, task_key: str) -> bool:
        """Return whether a task is in the graded `share`. `task_key` is a hash, so retries get the same answer."""
        return int(task_key[:_SAMPLING_HEX_DIGITS], 16) < self.share * math.pow(16, _SAMPLING_HEX_DIGITS)


@dataclass(frozen=True, kw_only=True)
class Breaker:
    """Options for a tool's circuit breaker. Each worker has one breaker for each tool and tenant.

    Args:
        failures: The fraction of the last `calls` calls that must fail, after their retries, to open the breaker. A
            `ToolError` does not count as a failure.
        calls: The number of recent calls over which the failure rate is measured.
        seconds: The interval between probe calls while the breaker is open, in seconds or as a `timedelta`.

    Raises:
        PerdureError: If an option is not a number in its valid range.
    """

    failures: float = 0.5
    calls: int = 10
    seconds: float = 30

    def __post_init__(self) -> None:
        probe_interval = cast(object, self.seconds)
        if isinstance(probe_interval, timedelta):
            object.__setattr__(self, "seconds", probe_interval.total_seconds())

        is_numeric = all(isinstance(value, int | float) for value in vars(self).values())
        has_valid_types = is_numeric and isinstance(self.calls, int)
        if not (has_valid_types and 0 < self.failures <= 1 and self.calls >= 1 and self.seconds > 0):
            raise PerdureError(
                f"{self}: failures must be above 0 and at most 1, and calls and seconds must be positive."
            )
