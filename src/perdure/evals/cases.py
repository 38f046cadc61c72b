"""The model of an evaluation case: a task's input, and the expectations for its run."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.contract import Budget, TaskInput, parse_payload
from perdure.core.payloads.files import FileInput
from perdure.core.payloads.task import Trial
from perdure.core.utils.text import count_bytes, to_text

_INPUT_FIELDS = ("goal", "agent", "user", "tenant", "conversation", "permissions", "context", "budget", "files")
# A case is sent in one Temporal payload, which is limited to 2 MiB.
_MAX_CASE_BYTES = 1_500_000

MAX_TURNS = 500
# The fields that must be the same in all turns of a case.
CASE_LEVEL_FIELDS = ("name", "user", "tenant", "conversation")

ExpectedStatus = Literal["completed", "exhausted", "escalated", "failed"]
WriteMode = Literal["skip", "ask", "run"]


class ExpectedCall(PayloadModel):
    """A tool call that a case expects. `result` is a stub, which a matching call returns instead of running."""

    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    result: Any = None


class Case(PayloadModel):
    """One case, or one turn of a case. The table in docs/guides/evals.md describes the fields that users write."""

    model_config = ConfigDict(extra="forbid")

    name: str
    goal: str
    agent: str | None = None
    user: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    permissions: list[str] | None = None
    context: dict[str, Any] | None = None
    budget: Budget | None = None
    files: list[FileInput] | None = None
    results: dict[str, Any] = Field(default_factory=dict)

    status: list[ExpectedStatus] = Field(default=["completed"], min_length=1)
    answer: Any = None
    contains: list[str] = Field(default_factory=list)
    check: str | None = None
    rubric: str | None = None
    reference: str | None = None
    steps: list[str] = Field(default_factory=list)
    # None means that tool calls are not graded. An empty list means that no tool should be called.
    tools: list[ExpectedCall] | None = None
    optional_tools: list[str] = Field(default_factory=list)

    # Internal fields: the case's location in its file, and the key of the task that it was recorded from.
    file: str = ""
    line: int = 0
    origin: str | None = None
    # A multi-turn case is stored as one `Case` for each turn, numbered from 1. A single-turn case has 0.
    turn: int = 0

    @model_validator(mode="after")
    def _validate_input_and_size(self) -> Self:
        parse_payload(TaskInput, self.input, "case")
        if count_bytes(to_text(self.to_payload())) > _MAX_CASE_BYTES:
            raise ValueError(f"the case is over {_MAX_CASE_BYTES:,} bytes; shorten its results")
        return self

    @property
    def input(self) -> dict[str, Any]:
        """The fields of the `TaskInput` that runs this case."""
        return {name: value for name, value in self.to_payload().items() if name in _INPUT_FIELDS}

    def build_trial(self, writes: WriteMode, previous_turn_key: str | None) -> Trial:
        """Return the trial settings that stub the task's tool calls and control its side effects."""
        stubbed_calls = [
            (call.name, call.arguments, call.result) for call in self.tools or () if call.result is not None
        ]
        return Trial(
            writes=writes,
            results=self.results,
            calls=stubbed_calls,
            origin=self.origin,
            previous_turn_key=previous_turn_key,
        )
