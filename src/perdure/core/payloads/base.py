"""The base classes of payloads, and the types that payloads share.

Payloads are stored in the Temporal histories of running tasks. Add a field only with a default. To rename a field, keep
its serialized name with `Field(alias=...)`.

A step's ledger key is a hash of its path and its input. The names of prompts, notes and strategy methods are therefore
permanent, and so are the values that a strategy passes to a prompt. The replay and upgrade tests fail if a key changes.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

Effect = Literal["read", "idempotent", "transactional", "once"]
ActionStatus = Literal[
    "pending",
    "executing",
    "deferred",
    "succeeded",
    "failed",
    "cancelled",
    "unknown",
    "undone",
    "unread",
    "read",
    "processed",
]
FinalStatus = Literal["completed", "exhausted", "escalated", "failed", "cancelled"]
ToolAccess = Literal["all", "read", "none"]
# `unfinished`: the reply was only commentary, or the provider paused it.
ReplyFault = Literal["empty", "format", "output", "truncated", "declined", "unfinished"]
ReflectionTrigger = Literal["failure", "off_target", "repetition", "feedback", "completion"]
OutputKeys = dict[str, str | list[str]]  # maps a prompt variable to the keys of the actions that supply its value


class PayloadModel(BaseModel):
    """The base class of every payload."""

    model_config = ConfigDict(defer_build=True, validate_by_name=True, serialize_by_alias=True)

    def to_payload(self) -> dict[str, Any]:
        """Return the JSON form that is sent to Temporal, with serialized names and without default values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class StructuredOutput(PayloadModel):
    """A reply type that a strategy or a job requests from a model.

    A subclass declares its permanent name with `name=`. Its validators receive a context with the task's `tools` and
    `members`, and with the caller's `CallMode.validation_context` under `given`.
    """

    permanent_name: ClassVar[str]
    classes_by_name: ClassVar[dict[str, type[StructuredOutput]]] = {}

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            cls.permanent_name = name
            StructuredOutput.classes_by_name[name] = cls

    @classmethod
    def get_field_choices(cls, context: dict[str, Any]) -> dict[str, list[str]]:
        """Return the allowed values by field name, at any depth. They become enums in the schema."""
        return {}


class StepValue(PayloadModel):
    """The result of an activity that returns one JSON value."""

    value: Any = None


class TaskRef(PayloadModel):
    """The input of an activity that needs only a task's key."""

    task: str


class EmptyPayload(PayloadModel):
    """The input or result of an activity that has none."""


class UsageCeiling(PayloadModel):
    """The maximum usage that the ledger may show for a task's tree after a model call. None means no limit.

    A rerun (after a workflow reset or retry) gets recorded results at once, so its parallel branches finish in a
    different order. The ceiling keeps the budget in force regardless of that order.
    """

    steps: int | None = None
    tokens: int | None = None
    cost_usd: float | None = None


class BranchDecision(PayloadModel):
    """A decision that depends on the order in which parallel branches finish.

    The first `value` that is recorded for a `key` is final, so that a rerun takes the same path as the first run.
    """

    task: str
    key: str
    value: bool
