"""The request and response bodies of the API. A field that the caller may not see is null.

The class names are component names in the OpenAPI document, and the docstrings are their descriptions.
"""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from perdure.core.payloads.contract import MAX_FEEDBACK_CHARS, MAX_NAME_CHARS, Decision, PendingKind, UndoReport, Usage
from perdure.core.payloads.files import MAX_ATTACHMENTS, FileInfo, FileInput
from perdure.store.actions import Vote


class RequestBody(BaseModel):
    """Base class that rejects unknown fields, such as `user`, because only the token identifies the caller."""

    model_config = ConfigDict(extra="forbid")


class StartBody(RequestBody):
    """Starts a task. Its user, tenant, permissions and context come from the token."""

    agent: str
    goal: str = Field(min_length=1)
    id: str | None = Field(None, pattern=r"^[A-Za-z0-9_.:@-]{1,128}$", description="The same id starts no second task.")
    conversation: str | None = Field(None, min_length=1, max_length=MAX_NAME_CHARS)
    files: list[FileInput] = Field([], max_length=MAX_ATTACHMENTS)


class RespondBody(RequestBody):
    """A response to the pending request with this `id`."""

    id: str
    decision: Decision
    text: str | None = None
    note: str | None = Field(None, max_length=MAX_FEEDBACK_CHARS)
    arguments: dict[str, Any] | None = None


class SteerBody(RequestBody):
    """A message for a running task."""

    text: str = Field(min_length=1)


class CancelBody(RequestBody):
    """Selects what to cancel. Without `action`, the entire task is cancelled."""

    action: str | None = Field(None, description="Cancel only this running call. For operators.")


class FeedbackBody(RequestBody):
    """A rating of a task's answer."""

    score: float = Field(ge=0, le=1)
    text: str | None = Field(None, max_length=MAX_FEEDBACK_CHARS)


class CompleteBody(RequestBody):
    """The `result` of a deferred call, or the `error` that prevented its effect."""

    reference: str = Field(min_length=1)
    result: Any = None
    error: str | None = None


class ErrorReply(BaseModel):
    """An error. `field` names the invalid part of the request, if there is a single one."""

    error: str
    field: str | None


class StatusReply(BaseModel):
    """A task's status after a request."""

    task_id: str
    status: str


class CompletedReply(BaseModel):
    """The outcome of a request that returns no resource."""

    status: str


class ListReply[T](BaseModel):
    """One page of a list. Pass `next` as `after` to get the next page."""

    items: list[T]
    next: str | None = None


class AgentReply(BaseModel):
    """A public agent."""

    name: str
    description: str


class ResultReply(BaseModel):
    """The result of a task that has ended."""

    task_id: str
    status: str
    answer: str = ""
    output: Any = None
    files: list[FileInfo] = []
    agent: str | None = None
    reason: str | None = None
    usage: Usage | None = None
    handoff: dict[str, Any] | None = None
    undo: UndoReport | None = None
    conflicts: list[str] | None = None


class PendingReply(BaseModel):
    """A request that a task waits for: an approval, a question, an unknown outcome or a deferred result."""

    id: str
    kind: PendingKind
    task_id: str
    tool: str | None = None
    can_decide: bool
    text: str | None = None
    arguments: dict[str, Any] | None = None
    role: str | None = None
    count: int | None = None
    approved_by: list[str] | None = None
    reason: str | None = None
    reference: str | None = None
    agent: str | None = None
    user: str | None = None
    tenant: str | None = None
    since: datetime | None = None
    deadline: datetime | None = None
    votes: list[Vote] | None = None


class TaskReply(StatusReply):
    """A task in a list."""

    agent: str | None = None
    user: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    goal: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    labels: dict[str, str] | None = None
    priority: int | None = None
    reason: str | None = None
    usage: Usage | None = None


class TaskDetailReply(TaskReply):
    """A task, with its attachments, its pending requests and its result."""

    files: list[FileInfo] = []
    pending: list[PendingReply] = []
    result: ResultReply | None = None


class UsageReply(BaseModel):
    """Token counts and cost, in total and for each group that `by` selects."""

    model_config = ConfigDict(from_attributes=True)

    steps: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    tokens: int
    cost_usd: float
    unpriced_calls: int
    groups: dict[Any, UsageReply]


class TurnReply(BaseModel):
    """A message of the user or of the assistant."""

    role: str
    text: str
    task_id: str
    status: str
    at: datetime
    files: list[FileInfo]


class ConversationReply(BaseModel):
    """A conversation's messages, oldest first."""

    conversation: str
    messages: list[TurnReply]
