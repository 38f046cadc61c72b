"""The rows of the ledger. Each kind of action has a class, which gives typed access to its JSON columns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self
from weakref import WeakKeyDictionary

from perdure.core import upcasting
from perdure.core.payloads.approvals import ApprovalState
from perdure.core.payloads.base import ActionStatus, Effect, ReplyFault
from perdure.core.payloads.contract import Pending, Response, Usage
from perdure.core.payloads.files import FileInfo, find_file_references
from perdure.core.payloads.names import DECIDED_BY_EQUAL_CALL
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import to_text
from perdure.store.action_metadata import ActionMetadata, CallMetadata, NoteMetadata, WaitMetadata
from perdure.store.action_metadata import Vote as Vote
from perdure.store.exchange import Exchange
from perdure.store.states import MiddlewareState

FINISHED_STATUSES = ("succeeded", "failed", "cancelled", "undone")
UNSETTLED_STATUSES: tuple[ActionStatus, ...] = ("executing", "deferred", "unknown")
# The statuses of a write that has or may have taken effect, and has not been undone.
IN_EFFECT_STATUSES = ("succeeded", *UNSETTLED_STATUSES)
# The error kinds whose message can quote an exception of a tool or a hook.
TOOL_ERROR_KINDS = ("tool_error", "failed")

_EXCHANGE_CONTENT_KEYS = ("notes", "files", "text", "output", "detail", "calls")
_VOTE_CONTENT_KEYS = ("text", "note", "arguments")
_WRITE_IDENTITY_COLUMNS = ("requested_digest", "write_digest", "write_index", "user_message_count")


@dataclass(kw_only=True, eq=False)
class Action:
    """One row of the ledger. `input`, `output` and `message` are JSON, and are encrypted if a key is configured."""

    key: str
    task: str
    root: str
    path: str
    kind: str = ""
    name: str
    status: ActionStatus = "succeeded"
    # The error kind. It is not encrypted, so that the audit trail can filter by it.
    error: str | None = None
    # The key of the action that led to this one. For a model call, that is the previous exchange.
    # For a tool call, it is the model call that requested it. For a decision or an undo, it is the tool call.
    parent: str | None = None
    user: str | None = None
    tenant: str | None = None
    input: Any = None
    output: Any = None
    # The serialized `metadata`, or a model call's serialized `exchange`. Use those typed properties instead.
    message: dict[str, Any] | None = None
    effect: Effect | None = None
    version: str | None = None
    attempts: int = 1
    # For a write: the owner id of the attempt that has claimed it, and when that attempt times out.
    owner: str | None = None
    deadline: datetime | None = None
    decided_by: str | None = None
    inbox: str | None = None  # For a message: the recipient's inbox.
    reused: str | None = None  # In a fork: the key of the original action.
    first_token: float | None = None  # For a streamed model call: the seconds until its first token.
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # The part of `input_tokens` that was read from the provider's cache.
    cost_usd: float | None = None
    approval: dict[str, Any] | None = None  # A call's serialized `ApprovalState`.
    # Whether `after_tool` middleware has processed the result or error.
    middleware_state: MiddlewareState = MiddlewareState.NOT_REQUIRED
    # The tool's own return value, while the result is withheld or if middleware has changed it.
    raw: Any = None
    # These four columns identify a write among the equal writes of its task tree. See `writes.py`.
    requested_digest: str | None = None
    write_digest: str | None = None
    write_index: int | None = None
    user_message_count: int | None = None
    started_at: datetime = field(default_factory=get_utc_now)
    ended_at: datetime | None = None
    # Stored from the database's clock, so that watchers can order the changes of several machines.
    updated_at: datetime = field(default_factory=get_utc_now)

    @property
    def metadata(self) -> ActionMetadata:
        """A parsed copy of the `message` column. Change it with `add_metadata`."""
        return ActionMetadata.model_validate(self.message or {})

    def add_metadata(self, metadata: ActionMetadata) -> None:
        """Merge the fields that are set in `metadata` into this object. The stored row does not change."""
        self.message = ((self.message or {}) | metadata.to_payload()) or None

    def without_metadata(self) -> Self:
        """Return a copy that has no metadata and no exchange."""
        return replace(self, message=None)

    @property
    def is_finished(self) -> bool:
        """Whether the status is one of `FINISHED_STATUSES`."""
        return self.status in FINISHED_STATUSES

    @property
    def awaits_middleware(self) -> bool:
        """Whether `after_tool` has yet to process this call's result or error."""
        if self.middleware_state is not MiddlewareState.PENDING:
            return False
        if self.status == "cancelled":
            return self.output is not None
        return self.status in ("succeeded", "unknown") or self.error in TOOL_ERROR_KINDS

    @property
    def purpose(self) -> str | None:
        """The purpose of a model call that is not one of the agent's own steps, such as `condense`."""
        return None

    @property
    def traceback(self) -> str | None:
        """The traceback of a call's latest error, or of the error that an `error` note records."""
        return self.metadata.traceback

    @property
    def usage(self) -> Usage:
        """What this action adds to its task's usage."""
        return Usage()

    @property
    def typed_output(self) -> Any:
        """The validated output, if this action holds an answer that has one."""
        return self.metadata.typed_output

    @property
    def answer_text(self) -> str:
        """`text`, without the reason that is appended to the result of an unfinished member."""
        answer_text = self.metadata.answer_text
        return self.text if answer_text is None else answer_text

    @property
    def text(self) -> str:
        """`output` as text. The conversion is cached, because a result can have megabytes and is read often."""
        if self.output is None or isinstance(self.output, str):
            return self.output or ""

        cached_output, cached_text = _TEXT_CACHE.get(self, (None, ""))
        if cached_output is self.output:
            return cached_text
        text = to_text(self.output)
        _TEXT_CACHE[self] = self.output, text
        return text

    @property
    def files(self) -> list[FileInfo]:
        """The files that `output` refers to, followed by `enclosed_files`, without duplicates."""
        referenced_files = find_file_references(self.output) if '"media_type": ' in self.text else ()
        return list(dict.fromkeys([*referenced_files, *self.enclosed_files]))

    @property
    def enclosed_files(self) -> list[FileInfo]:
        """The files that the agent created, if this action holds an agent's answer."""
        return list(find_file_references(self.metadata.enclosed_references))

    def map_content(self, transform: Callable[[Any], Any]) -> Self:
        """Return a copy for display, with `transform` applied to each JSON value that a user, tool or model wrote."""
        action = replace(self, input=transform(self.input), output=transform(self.output))
        if traceback := self.traceback:
            action.add_metadata(ActionMetadata(traceback=transform(traceback)))
        return action


# For each action: the output that `Action.text` last converted, and the resulting text.
_TEXT_CACHE: WeakKeyDictionary[Action, tuple[Any, str]] = WeakKeyDictionary()


@dataclass(kw_only=True, eq=False)
class ModelAction(Action):
    """A model call. `name` is the model's name, and `output` is the text of the reply."""

    kind: str = "model"

    @property
    def exchange(self) -> Exchange:
        """A parsed copy of the new prompt messages and the reply. Assign to it to change this object."""
        return Exchange.model_validate(self.message)

    @exchange.setter
    def exchange(self, exchange: Exchange) -> None:
        self.message = exchange.to_payload()

    @property
    def purpose(self) -> str | None:
        """The purpose of the call, or None for one of the agent's own steps."""
        return self._get_input_field("purpose")

    @property
    def thinking(self) -> str:
        """The model's reasoning and commentary, which are not part of its reply."""
        return self._get_input_field("thinking") or ""

    @property
    def condensed_call_key(self) -> str | None:
        """The key of the tool call whose result this model call condensed."""
        return self._get_input_field("of") if self.purpose == "condense" else None

    @property
    def had_partial_budget(self) -> bool:
        """Whether this failed attempt was given only a part of the budget."""
        return bool(self._get_input_field("partial"))

    # The next two properties are read for every listed row, so they do not parse the whole exchange.
    @property
    def is_text_withheld(self) -> bool:
        """Whether the reply had to pass checks before a user could see it."""
        return bool((self.message or {}).get("withheld"))

    @property
    def fault(self) -> ReplyFault | None:
        """Why the reply could not be used, or None if it could."""
        return (self.message or {}).get("fault")

    @property
    def usage(self) -> Usage:
        """The tokens and the cost. A failed call is billed, but does not count as a step."""
        step_count = int(self.status != "failed")
        return Usage(step_count, 0, self.input_tokens, self.output_tokens, self.cost_usd, self.cached_tokens or 0)

    def set_usage(self, usage: Usage) -> Self:
        """Copy the tokens and the cost from `usage`, and return this action."""
        self.input_tokens = usage.input_tokens
        self.output_tokens = usage.output_tokens
        self.cached_tokens = usage.cached_tokens
        self.cost_usd = usage.cost_usd
        return self

    def map_content(self, transform: Callable[[Any], Any]) -> Self:
        """Also transform the content of the exchange."""
        action = super().map_content(transform)
        exchange_json = self.message or {}
        content = {key: transform(exchange_json[key]) for key in _EXCHANGE_CONTENT_KEYS if key in exchange_json}
        action.message = exchange_json | content
        return action

    def _get_input_field(self, name: str) -> str | None:
        value: str | None = (self.input or {}).get(name)
        return value


@dataclass(kw_only=True, eq=False)
class EmbeddingAction(Action):
    """A call to a provider's embedding model. If no task made the call, `task` and `root` are empty."""

    kind: str = "embedding"

    @property
    def usage(self) -> Usage:
        """The input tokens and the cost."""
        return Usage(input_tokens=self.input_tokens, cost_usd=self.cost_usd or 0.0)


@dataclass(kw_only=True, eq=False)
class CallAction(Action):
    """A tool call or its undo. `input` is the arguments. `output` is the result, or else describes the failure."""

    @property
    def metadata(self) -> CallMetadata:
        """A parsed copy of the `message` column."""
        return CallMetadata.model_validate(self.message or {})

    @property
    def has_returned(self) -> bool:
        """Whether the tool has nothing left to run: the call is finished or deferred."""
        return self.is_finished or self.status == "deferred"

    @property
    def is_claimed(self) -> bool:
        """Whether an attempt has started, and the call has not finished."""
        return self.status in UNSETTLED_STATUSES

    @property
    def has_decided_outcome(self) -> bool:
        """Whether `decided_by` names someone who decided the outcome, and not just the call's approvers."""
        return self.decided_by not in (None, ", ".join(self.approvals.approved_by))

    @property
    def is_abandoned(self) -> bool:
        """Whether a person, or the deadline, has left the outcome unknown."""
        return self.status == "unknown" and (self.has_decided_outcome or bool(self._get_failure_field("reason")))

    @property
    def write_identity(self) -> dict[str, Any]:
        """The values of the columns that identify this write among equal writes."""
        return {column: getattr(self, column) for column in _WRITE_IDENTITY_COLUMNS}

    @property
    def has_write_digest(self) -> bool:
        """Whether the write can be compared by digest. Otherwise it is compared by its arguments."""
        return self.write_digest not in (None, self.root)

    @property
    def is_counted_write(self) -> bool:
        """Whether a later equal write is a duplicate of this one. A call that only reused a result is not counted."""
        return self.write_digest is not None and self.decided_by != DECIDED_BY_EQUAL_CALL

    @property
    def result(self) -> Any:
        """The tool's return value, which differs from `output` if middleware has changed or withheld it."""
        return self.output if self.raw is None else self.raw

    @property
    def approvals(self) -> ApprovalState:
        """A parsed copy of the `approval` column."""
        return ApprovalState.model_validate(self.approval or {})

    @property
    def changed_by(self) -> str | None:
        """The person or middleware that replaced the requested arguments."""
        return self.approvals.changed_by if self.approval else None

    @property
    def input_before_middleware(self) -> Any:
        """The arguments that were passed to middleware."""
        arguments = self.approvals.before_middleware if self.approval else None
        return self.input if arguments is None else arguments

    def has_arguments(self, arguments: Any) -> bool:
        """Return whether `arguments` are the call's, now or before a person or middleware replaced them."""
        return arguments == self.input or bool(self.changed_by and arguments == self.approvals.original)

    @property
    def reference(self) -> str | None:
        """The reference that a deferred call returned, until its result arrives."""
        return self._get_failure_field("reference")

    @property
    def has_uncertain_attempt(self) -> bool:
        """Whether an attempt before the deferred one may have taken effect."""
        return bool(self._get_failure_field("doubted"))

    @property
    def arguments_version(self) -> str | None:
        """The tool version that the arguments were written for. `version` is the one that ran."""
        return self.metadata.arguments_version or self.version

    @property
    def key_fields(self) -> list[str] | None:
        """If set, the only fields of the result that are shown to a model."""
        return self.metadata.key_fields

    @property
    def agent_usage(self) -> Usage | None:
        """If the tool is another agent: that agent's usage, which is zero until it has ended."""
        return self.metadata.agent_usage

    @property
    def cause(self) -> str | None:
        """Why the outcome of an attempt is unknown."""
        return self._get_failure_field("cause")

    @property
    def first_cause(self) -> str | None:
        """The `cause` as it was before a later attempt was refused."""
        return self._get_failure_field("first_cause")

    @property
    def explanation(self) -> str | None:
        """A human-readable reason why the call has no result."""
        return self.cause or self._get_failure_field("message")

    @property
    def has_overlapping_attempts(self) -> bool:
        """Whether an attempt started while an earlier one could still take effect."""
        return bool(self._get_failure_field("overlapped"))

    def _get_failure_field(self, name: str) -> str | None:
        if self.status in ("succeeded", "undone") or not isinstance(self.output, dict):
            return None
        return self.output.get(name)


@dataclass(kw_only=True, eq=False)
class ToolAction(CallAction):
    """A call of the tool `name`."""

    kind: str = "tool"

    @property
    def retrieved_quotes(self) -> list[dict[str, str]] | None:
        """For a search of memory or knowledge: the serialized `Quote`s in its result."""
        return self.metadata.retrieved_quotes

    @property
    def is_sleeping(self) -> bool:
        """Whether this is a call of `sleep` that has not ended."""
        return self.status == "pending" and self.deadline is not None and self.effect == "read"

    @property
    def slept_seconds(self) -> float:
        """The actual duration of a `sleep` that has ended, and 0 for any other call."""
        if not (self.effect == "read" and self.deadline and self.ended_at):
            return 0
        remaining_seconds = max(0, (self.deadline - self.ended_at).total_seconds())
        return float(self.input["seconds"]) - remaining_seconds

    @property
    def is_write(self) -> bool:
        """Whether the tool has a side effect."""
        return self.effect != "read"

    @property
    def usage(self) -> Usage:
        """One tool call."""
        return Usage(tool_calls=1)


@dataclass(kw_only=True, eq=False)
class UndoAction(CallAction):
    """The compensation for the tool call `parent`."""

    kind: str = "undo"


@dataclass(kw_only=True, eq=False)
class CheckAction(Action):
    """The result of checking the answer `parent`. `output` describes what failed."""

    kind: str = "check"


@dataclass(kw_only=True, eq=False)
class WaitAction(Action):
    """A wait for a person or for a deferred result. `name` is the `Pending.kind`, and `owner` the required role."""

    kind: str = "human"

    @property
    def metadata(self) -> WaitMetadata:
        """A parsed copy of the `message` column."""
        return WaitMetadata.model_validate(self.message or {})

    @property
    def pending(self) -> Pending:
        """The request, with the approvals so far if it needs a number of them."""
        request = Pending(**self.input)
        if not request.count:
            return request
        approvers = [
            vote.by for vote in self.votes if vote.by and vote.decision == "approve" and vote.arguments is None
        ]
        return replace(request, approved_by=[*request.approved_by, *approvers])

    @property
    def votes(self) -> list[Vote]:
        """The responses so far, oldest first."""
        if votes := self.metadata.votes:
            return votes
        if self.status != "succeeded":
            return []
        return [Vote(**upcasting.derive_vote(self.output), at=self.ended_at or self.updated_at)]

    @property
    def responses(self) -> list[Response]:
        """`votes` as responses, without their private notes."""
        pending_id = self.input["id"]
        return [
            Response(pending_id, vote.decision, vote.text, vote.by, vote.roles, None, vote.arguments)
            for vote in self.votes
        ]

    @property
    def can_be_withdrawn(self) -> bool:
        """Whether no effect has happened yet, so that a later turn can withdraw the request."""
        return self.name in ("approval", "question")

    @property
    def leads_to_attempt(self) -> bool:
        """Whether the decision allows the call to run, or to run again."""
        return self.status == "succeeded" and self.output["decision"] in ("approve", "retry")

    @property
    def repair_workflow_id(self) -> str | None:
        """The id of the waiting workflow, if it is a repair workflow and not the task's own."""
        return self.metadata.repair_workflow_id

    @property
    def is_open(self) -> bool:
        """Whether the wait has been neither decided nor withdrawn."""
        return self.status == "pending"

    @property
    def response(self) -> Response | None:
        """The deciding response, or None if there is none yet."""
        return self.responses[-1] if self.status == "succeeded" else None

    def map_content(self, transform: Callable[[Any], Any]) -> Self:
        """Also transform the votes, but keep the ids and the kind, which a client needs in order to respond."""
        action = super().map_content(transform)
        action.input = action.input | {key: self.input[key] for key in ("id", "kind")}
        if action.output:
            action.output = action.output | {key: self.output[key] for key in ("id", "decision")}

        transformed_votes = []
        for vote in self.metadata.votes:
            content = {key: transform(getattr(vote, key)) for key in _VOTE_CONTENT_KEYS}
            transformed_votes.append(replace(vote, **content))
        if transformed_votes:
            action.add_metadata(WaitMetadata(votes=transformed_votes))
        return action


@dataclass(kw_only=True, eq=False)
class MiddlewareAction(Action):
    """A decision of the middleware method `name`. `output` is what it changed, or why it denied a call."""

    kind: str = "middleware"


@dataclass(kw_only=True, eq=False)
class NoteAction(Action):
    """A value that a strategy or a job has recorded, such as a plan or a grade. `name` says which."""

    kind: str = "note"

    @property
    def metadata(self) -> NoteMetadata:
        """A parsed copy of the `message` column."""
        return NoteMetadata.model_validate(self.message or {})

    def to_message(self, sender: str, recipient: str, inbox: str | None, topic: str | None = None) -> MessageAction:
        """Return this note as an unread message from the agent `sender` to the agent `recipient`."""
        header = {"from": sender, "to": recipient, "topic": topic}
        columns = {column: value for column, value in vars(self).items() if column != "kind"}
        return replace(MessageAction(**columns), status="unread", input=header, inbox=inbox, ended_at=self.started_at)


@dataclass(kw_only=True, eq=False)
class MessageAction(Action):
    """A message between agents. Its status is `unread`, then `read`, and `processed` once its reader has ended."""

    kind: str = "message"

    @property
    def sender(self) -> str:
        """The name of the sending agent."""
        return str(self.input["from"])

    @property
    def recipient(self) -> str:
        """The name of the receiving agent."""
        return str(self.input["to"])

    @property
    def topic(self) -> str | None:
        """The topic, if the message was published and not sent directly."""
        topic: str | None = self.input["topic"]
        return topic


ACTION_CLASSES = {
    action_class.kind: action_class
    for action_class in (
        ModelAction,
        EmbeddingAction,
        ToolAction,
        UndoAction,
        CheckAction,
        WaitAction,
        MiddlewareAction,
        NoteAction,
        MessageAction,
    )
}


def filter_by_kind[A: Action](kind: type[A], actions: Iterable[Action]) -> list[A]:
    """Return the `actions` that are instances of `kind`, in order."""
    return [action for action in actions if isinstance(action, kind)]


def filter_notes(name: str, actions: Iterable[Action]) -> list[NoteAction]:
    """Return the notes named `name` among `actions`, in order."""
    return [note for note in filter_by_kind(NoteAction, actions) if note.name == name]
