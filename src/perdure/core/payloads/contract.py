"""The public input and output types of a task, and their limits.

These are plain dataclasses, so Temporal's default converter reads and writes them in any client or workflow.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.payloads.files import FileInfo, FileInput, check_attachments
from perdure.core.utils.text import MAX_DEPTH, count_bytes, exceeds_max_depth, make_preview
from perdure.core.utils.validation import describe_validation_error

MAX_GOAL_BYTES = 256_000
MAX_CONTEXT_BYTES = 256_000
MAX_NAME_CHARS = 255
MAX_FEEDBACK_CHARS = 10_000
MAX_LABELS = 20
MAX_ROLES = 200
MAX_APPROVERS = 20
MAX_HOPS = 1_000_000
DEFAULT_PRIORITY = 3
USER_ROLE = "user"  # the role of the task's own user
_LABEL_NAME = re.compile(r"[\w./-]{1,64}")

PendingKind = Literal["approval", "question", "unknown_outcome", "deferred"]
Decision = Literal["approve", "reject", "answer", "happened", "retry", "complete", "fail"]
DECISIONS: dict[PendingKind, tuple[Decision, ...]] = {
    "approval": ("approve", "reject"),
    "question": ("answer", "reject"),
    "unknown_outcome": ("happened", "retry", "reject"),
    "deferred": ("complete", "fail"),
}

get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_no_extra_fields = with_config(ConfigDict(extra="forbid"))


@_no_extra_fields
@dataclass(frozen=True)
class Budget:
    """Limits on a task and on everything that it delegates. None leaves a limit at its default.

    Args:
        steps: The maximum number of model calls.
        tokens: The maximum number of input and output tokens together.
        cost_usd: The maximum cost of the model calls, in US dollars.
        seconds: The maximum wall-clock time.

    Raises:
        PerdureError: If a limit is not a positive number.
    """

    steps: int | None = None
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_integer_limit = name in ("steps", "tokens")
            is_number = isinstance(value, int if is_integer_limit else int | float) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value < (1e9 if name == "seconds" else math.inf)):
                type_name = "whole number" if is_integer_limit else "number"
                raise InvalidValueError(
                    f"{name} must be a positive {type_name}, not {value!r}; leave it out for the default", name
                )

    def restrict_to(self, other: Budget | None) -> Budget:
        """Return a budget that has the lower value of each limit."""
        pairs = zip(vars(self).values(), vars(other or self).values(), strict=True)
        return Budget(*(min((limit for limit in pair if limit is not None), default=None) for pair in pairs))


@dataclass(frozen=True)
class Usage:
    """The resources that a task has used.

    Args:
        steps: The number of model calls.
        tool_calls: The number of tool calls.
        input_tokens: The tokens sent to models.
        output_tokens: The tokens that models generated.
        cost_usd: The cost in US dollars. None once a model without a known price has been called.
        cached_tokens: The part of `input_tokens` that the provider read from its prompt cache.
    """

    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    cached_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.steps + other.steps,
            self.tool_calls + other.tool_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost_usd is None or other.cost_usd is None else round(self.cost_usd + other.cost_usd, 12),
            self.cached_tokens + other.cached_tokens,
        )


@_no_extra_fields
@dataclass(frozen=True)
class TaskInput:
    """The input of the `AgentTask` workflow.

    Args:
        goal: The request to the agent, of up to 256,000 bytes.
        agent: The name of the agent. It can be omitted if the app has only one top-level agent.
        user: The user whom the task works for.
        tenant: The customer that the user and the task's data belong to.
        conversation: The conversation in which the task is a turn.
        permissions: The permissions that tools may require.
        context: JSON values for tools and hooks, as `ctx.context`.
        budget: Limits that lower the agent's own budget.
        files: The attached files, each by the id of an upload or inline in base64.
        labels: Up to 20 names and values, for filters, quotas and usage reports.
        priority: From 1, which runs first, to 5.
        hops: The length of the chain of published events that led to this task.

    Raises:
        PerdureError: If a field is empty or exceeds its limit.
    """

    goal: str
    agent: str | None = None
    user: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    permissions: list[str] | None = None
    context: dict[str, Any] | None = None
    budget: Budget | None = None
    files: list[FileInput] | None = None
    labels: dict[str, str] | None = None
    priority: int | None = None
    hops: int | None = None

    def __post_init__(self) -> None:
        if not self.goal.strip():
            raise InvalidValueError("goal is empty; say what the agent should do")
        if count_bytes(self.goal) > MAX_GOAL_BYTES:
            raise InvalidValueError(f"goal is over {MAX_GOAL_BYTES:,} bytes; let a tool fetch the long part")
        if self.context and len(json.dumps(self.context, default=str)) > MAX_CONTEXT_BYTES:
            raise InvalidValueError(
                f"context is over {MAX_CONTEXT_BYTES:,} bytes; pass an id and let a tool fetch the rest"
            )
        for name in ("agent", "user", "tenant", "conversation"):
            check_name(name, getattr(self, name))
        check_labels(self.labels)
        if self.priority not in (None, 1, 2, 3, 4, 5):
            raise InvalidValueError(f"priority must be from 1, which goes first, to 5, not {self.priority!r}")
        if self.hops is not None and not 0 <= self.hops <= MAX_HOPS:
            raise InvalidValueError(f"hops must be from 0 to {MAX_HOPS:,}, not {self.hops!r}")
        check_attachments([FileInput(**item) if isinstance(item, dict) else item for item in self.files or ()])


@dataclass(frozen=True)
class UndoReport:
    """The outcome of undoing a task: its writes by result, newest first, and the number not yet attempted."""

    undone: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    irreversible: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    remaining: int = 0


@dataclass(frozen=True)
class TaskResult:
    """The result of the `AgentTask` workflow.

    Args:
        task_id: The workflow id.
        status: `completed`; `exhausted` if a limit was reached; or `escalated` if the task was handed to a person.
        reason: Why the task did not complete.
        answer: The answer as text.
        output: The answer as JSON, if the agent has an `output` type.
        usage: The resources that the task and its members used.
        handoff: The summary for the person who takes over an escalated task.
        undo: The outcome of the undo, if the agent's `undo_on` caused one.
        conflicts: The disagreements between the members of a parallel team.
        files: The files that the task's tools created.
        agent: The name of the agent that answered.
    """

    task_id: str
    status: Literal["completed", "exhausted", "escalated"]
    reason: str | None = None
    answer: str = ""
    output: Any = None
    usage: Usage = Usage()
    handoff: dict[str, Any] | None = None
    undo: UndoReport | None = None
    conflicts: list[str] = field(default_factory=list)
    files: list[FileInfo] = field(default_factory=list)
    agent: str | None = None


@dataclass(frozen=True)
class Approval:
    """A rule for who must approve a call. The task's own user never counts, except with the role "user".

    Args:
        role: The role that each approver must hold. "user" requires a confirmation by the task's own user instead.
        count: The number of different people who must approve, from 1 to 20.

    Raises:
        PerdureError: If `role` is not a valid name, or `count` is out of range.
    """

    role: str | None = None
    count: int = 1

    def __post_init__(self) -> None:
        check_name("role", self.role)
        if type(self.count) is not int or not 1 <= self.count <= MAX_APPROVERS:
            raise InvalidValueError(
                f"count must be a whole number from 1 to {MAX_APPROVERS}, not {self.count!r}", "count"
            )
        if self.role == USER_ROLE and self.count > 1:
            raise InvalidValueError('a task has one user, so the role "user" takes no count', "count")


@dataclass(frozen=True)
class Pending:
    """A request that a task waits on: for a person's decision, or for the result of a deferred call.

    Args:
        id: The id to pass to `respond`.
        kind: `approval`, `question`, `unknown_outcome` or `deferred`.
        text: The question, or a description of the call.
        tool: The name of the tool, if the request concerns a call.
        arguments: The call's arguments.
        role: The role that an approver must hold.
        count: The number of approvers required. If None, anyone except `user` can approve.
        approved_by: The names of those who have approved so far.
        user: The task's own user.
        reference: The reference of a deferred call.
        link: The URL of the request in the inbox. Only `on_pending` gets it, if `PERDURE_SERVER_URL` is set.
        reason: Why Perdure itself requires this approval, such as that the call repeats another.
    """

    id: str
    kind: PendingKind
    text: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    role: str | None = None
    count: int | None = None
    approved_by: list[str] = field(default_factory=list)
    user: str | None = None
    reference: str | None = None
    link: str | None = None
    reason: str | None = None


@_no_extra_fields
@dataclass(frozen=True)
class Response:
    """A person's decision on a `Pending`."""

    id: str
    decision: Decision
    text: str | None = None
    by: str | None = None
    roles: list[str] | None = None  # those that `by` holds
    note: str | None = None  # for the audit only
    arguments: dict[str, Any] | None = None  # replace those of the call that is approved

    def __post_init__(self) -> None:
        check_name("by", self.by)
        if len(self.roles or ()) > MAX_ROLES:
            raise InvalidValueError(f"roles holds over {MAX_ROLES} names; pass the one that the approval needs")
        for role in self.roles or ():
            check_name("a role", role)
        if len(self.note or "") > MAX_FEEDBACK_CHARS:
            raise InvalidValueError(f"note is over {MAX_FEEDBACK_CHARS:,} characters; shorten it")
        if self.arguments is not None and self.decision != "approve":
            raise InvalidValueError(f"arguments go with the decision approve, not {self.decision}")
        if len(json.dumps(self.arguments, default=str)) > MAX_GOAL_BYTES:
            raise InvalidValueError(
                f"arguments are over {MAX_GOAL_BYTES:,} bytes; reject the call, and say what to change"
            )
        if self.decision == "answer" and not (self.text or "").strip():
            raise InvalidValueError("text is empty; an answer needs one")
        if count_bytes(self.text or "") > MAX_GOAL_BYTES:
            raise InvalidValueError(f"text is over {MAX_GOAL_BYTES:,} bytes; shorten it")

    def describe_conflict(self) -> str:
        """Return the error message for a person whose response arrived after this one."""
        if self.arguments is not None:
            return f"{self.by or 'Someone'} has changed the arguments of {self.id}. Look again at what is pending."
        return f"{self.id} was already decided by {self.by or 'someone unnamed'}: {self.decision}."


@_no_extra_fields
@dataclass(frozen=True)
class Feedback:
    """A person's rating of an answer. `score` is from 0, the worst, to 1, the best."""

    score: float
    text: str | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        check_name("by", self.by)
        if not 0 <= self.score <= 1:
            raise InvalidValueError(
                f"score must be from 0 (bad) to 1 (good), not {self.score:g}; for stars, use (stars - 1) / 4"
            )
        if len(self.text or "") > MAX_FEEDBACK_CHARS:
            raise InvalidValueError(f"text is over {MAX_FEEDBACK_CHARS:,} characters; shorten it")

    @property
    def is_bad(self) -> bool:
        """Whether the score is in the lower half of the scale."""
        return self.score < 0.5


@dataclass(frozen=True)
class Running:
    """A tool call in progress, which an operator can cancel by its id."""

    id: str
    call: str
    # Why the call cannot start, if it needs a worker with other code.
    blocked: str | None = None


@dataclass(frozen=True)
class TaskStatus:
    """The result of the `status` query.

    Args:
        state: What the task is doing, or its final status.
        usage: The resources used so far.
        plan: The steps of the task's plan, if it has one.
        pending: The requests that the task waits on.
        running: The tool calls in progress.
        members: The ids of the running members. The raw query includes neither their calls nor their usage.
        queued_calls: The number of requested tool calls that wait to start, because too many others are open.
    """

    state: str
    usage: Usage
    plan: list[dict[str, Any]]
    pending: list[Pending]
    running: list[Running]
    members: list[str] = field(default_factory=list)
    queued_calls: int = 0


def check_name(field_name: str, value: str | None) -> None:
    """Raise `InvalidValueError` unless `value` is None or a short, printable name."""
    if not isinstance(value, str | None):
        raise InvalidValueError(f"{field_name} must be text, not {make_preview(repr(value), 40)}", field_name)
    if value is not None and not (
        0 < len(value) <= MAX_NAME_CHARS and make_preview(value, 999) == " ".join(value.split())
    ):
        raise InvalidValueError(
            f"{field_name} must be 1 to {MAX_NAME_CHARS} printable characters, not {make_preview(value, 40)!r}",
            field_name,
        )


def check_steering(text: object) -> None:
    """Raise `PerdureError` unless `text` is a valid steering message."""
    if not (isinstance(text, str) and text.strip()) or count_bytes(text) > MAX_GOAL_BYTES:
        raise PerdureError(f"Steering takes a text of 1 to {MAX_GOAL_BYTES:,} bytes.")


def check_labels(labels: dict[str, str] | None) -> None:
    """Raise `InvalidValueError` if `labels` has too many entries, or an invalid name or value."""
    if not isinstance(labels, dict | None) or len(labels or ()) > MAX_LABELS:
        raise InvalidValueError(f"labels must be a map of up to {MAX_LABELS} names to texts")
    for name, value in (labels or {}).items():
        if not (isinstance(name, str) and _LABEL_NAME.fullmatch(name)):
            raise InvalidValueError(
                f"a label's name must be 1 to 64 letters, digits, _, ., / or -, not {make_preview(repr(name), 40)}",
                "label",
            )
        check_name(f"the label {name}", "" if value is None else value)


def parse_payload[T](payload_type: type[T], value: object, description: str) -> T:
    """Parse a client's JSON `value` into the dataclass `payload_type`. The error names each invalid field."""
    field_names = ", ".join(item.name for item in fields(payload_type))  # type: ignore[arg-type]
    if not isinstance(value, dict):
        raise PerdureError(
            f"Bad {description}: expected a JSON object, not {make_preview(repr(value), 60)}. "
            f"Its fields: {field_names}."
        )
    try:
        payload: T = get_type_adapter(payload_type).validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        raise PerdureError(
            f"Bad {description}: {describe_validation_error(error)}. Its fields: {field_names}."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise PerdureError(f"Bad {description}: {error}. Pass only what JSON can hold.") from None
    return payload


MAX_INPUT_BYTES = 2_000_000  # Temporal refuses a payload of over 2 MiB


def check_context_depth(context: Any) -> None:
    """Raise `InvalidValueError` if `context` is nested too deeply.

    This and `check_input_size` apply only when a task starts. They are not in `TaskInput`, because a running task
    parses its input again on every replay.
    """
    if exceeds_max_depth(context):
        raise InvalidValueError(
            f"context is nested more than {MAX_DEPTH} levels deep; flatten it, or pass an id", "context"
        )


def check_input_size(task_input: dict[str, Any]) -> None:
    """Raise `InvalidValueError` if the fields of `task_input`, each within its own limit, are too large together."""
    byte_count = len(json.dumps(task_input, separators=(",", ":")))
    if byte_count > MAX_INPUT_BYTES:
        raise InvalidValueError(
            f"goal, context and files are {byte_count:,} bytes together as JSON; the limit is {MAX_INPUT_BYTES:,}. "
            "Upload each file first, and give its id",
            "files",
        )
