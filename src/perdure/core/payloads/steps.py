"""Payloads of a task's steps: model calls, tool calls, checks, notes and waits. They refer to text by ledger key."""

from typing import Any, Literal

from pydantic import Field, model_validator

from perdure.core import upcasting
from perdure.core.payloads.approvals import ApprovalRule
from perdure.core.payloads.base import ActionStatus, OutputKeys, PayloadModel, ReplyFault, ToolAccess, UsageCeiling
from perdure.core.payloads.contract import Pending, Response, Usage
from perdure.core.payloads.names import JOBS
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.core.utils.text import compute_digest

# The fields of `ModelCallRequest` that are hashed into a model call's ledger key. Never add or remove one.
_MODEL_CALL_KEY_FIELDS: dict[str, Any] = {
    "mode": {"tools", "is_final", "purpose", "output_name", "validation_context", "model"},
    "window": {"first", "head", "exchange_count", "summary"},
    "prompt_messages": {"__all__": {"prompt", "values", "outputs", "is_pinned", "trace_path", "includes_effects"}},
    "result_keys": True,
    "exchanges_to_summarize": True,
    "summarized_count": True,
}


class QueueableResult(PayloadModel):
    """The result of a step that may have to wait for another turn of its conversation.

    If `queued` is true, the step did nothing. The workflow runs it again after the wake signal.
    """

    queued: bool = False


class TurnStart(QueueableResult):
    """The result of acquiring a conversation's turn."""

    # If this turn joined another turn as a steering message, the outcome of that other turn.
    shared_outcome: TaskOutcome | None = Field(default=None, alias="shared")
    transfer_path: list[str] = Field(default_factory=list, alias="transferred")  # as in `TaskSettings`


class PauseTurnRequest(PayloadModel):
    """Release the conversation to the next turn, while this turn sleeps or waits for `pending_ids`."""

    task: str
    pending_ids: list[str] = Field(alias="waits")


class Step(PayloadModel):
    """Identifies a ledger row by `task`, `key` and `path`."""

    task: str
    key: str
    path: str
    # The last characters of the id of the workflow run that first reaches this step. That run can skip the ledger
    # lookup. The field is empty after a reset or a retry.
    first_run_suffix: str = Field(default="", alias="fresh_in")
    # The step may run only while its task holds the conversation's turn.
    requires_turn: bool = Field(default=False, alias="in_turn")


def make_step_key(task: str, path: str, *inputs: object) -> str:
    """Return a step's ledger key, which is the same whenever `task` reaches `path` with the same `inputs`."""
    return compute_digest(task, path, *inputs)


def make_call_path(model_call: str, index: int) -> str:
    """Return the path of the tool call at `index` in the reply of the model call at the path `model_call`."""
    return f"{model_call}.{index + 1}"


class PromptMessage(PayloadModel):
    """A message to the model: the template `prompt`, rendered with `values` and with the `outputs` of actions."""

    prompt: str
    values: dict[str, Any] = Field(default_factory=dict)
    outputs: OutputKeys = Field(default_factory=dict)
    # The message stays in the prompt after its exchange has left the window.
    is_pinned: bool = Field(default=False, alias="lasting")
    # The template also receives a summary of the actions under this path.
    trace_path: str | None = Field(default=None, alias="trace")
    # The template also receives a summary of the task's side effects.
    includes_effects: bool = Field(default=False, alias="effects")
    call: str | None = None  # the key of a tool call, whose `arguments` the template receives


class TranscriptWindow(PayloadModel):
    """Refers to a transcript in the ledger.

    `first` and `head` are the keys of its first and newest exchanges. The model sees the newest `exchange_count`
    exchanges, and the action `summary` in place of the older ones.
    """

    first: str | None = None
    head: str | None = None
    exchange_count: int = Field(default=0, alias="kept")
    summary: str | None = None


class CallMode(PayloadModel):
    """The options that all the model calls of one transcript share."""

    tools: ToolAccess = "all"
    # The transcript's answer is the task's answer, so the agent's output type and checks apply.
    is_final: bool = Field(default=True, alias="final")
    # Set for auxiliary work, such as planning or judging. Such calls do not get the agent's instructions.
    purpose: str | None = None
    # The permanent name of the `StructuredOutput` that the reply must be, and the values that its validators need.
    output_name: str | None = Field(default=None, alias="shape")
    validation_context: dict[str, Any] = Field(default_factory=dict, alias="given")
    # The reply must have the type of the strategy's `entities`.
    extracts_entities: bool = Field(default=False, alias="entities")
    # The fields of a `Model` that overrides the agent's.
    model: dict[str, Any] | None = None


class ModelCallRequest(Step):
    """Make one model call."""

    mode: CallMode = CallMode()
    window: TranscriptWindow = TranscriptWindow()
    # The keys of the tool results, and the messages, that are new since the previous call.
    result_keys: list[str] = Field(default_factory=list, alias="results")
    prompt_messages: list[PromptMessage] = Field(default_factory=list, alias="says")
    # If set, the call must produce an answer, and this is the limit that requires it.
    last_call_reason: str | None = Field(default=None, alias="last")
    # If set, the call only summarizes this many of the oldest exchanges.
    exchanges_to_summarize: int = Field(default=0, alias="summarise")
    # The number of exchanges that the previous call's summary has replaced.
    summarized_count: int = Field(default=0, alias="summarised")
    # The most that the call may spend.
    tokens: int | None = None
    cost_usd: float | None = None
    # `tokens` and `cost_usd` are only a part of the remaining budget. A call that exceeds them is refused, not reduced.
    is_partial_budget: bool = Field(default=False, alias="partial")
    # If the reply's tool calls are all quick reads, run them in this activity. That saves an activity for each.
    runs_quick_reads: bool = Field(default=False, alias="and_read")
    recorded_only: bool = False  # no step remains, so the call is refused unless the ledger has its reply
    ceiling: UsageCeiling | None = None  # set in a rerun
    # The reply must pass checks before a user sees it, so it is neither streamed nor sent as a `text` event.
    is_withheld: bool = Field(default=False, alias="withheld")

    @property
    def job(self) -> str | None:
        """The post-task job that this call belongs to, such as "remember". None for a call before the answer."""
        return next((name for name in JOBS if self.path.startswith(f"{name}.")), None)

    @property
    def purpose(self) -> str | None:
        """The call's job, or else its purpose within the task."""
        if job := self.job:
            return job
        if self.mode.purpose == "reflect":
            return "reflect on a step"  # distinct from the job "reflect"
        return self.mode.purpose

    @property
    def identity(self) -> dict[str, Any]:
        """The values that are hashed into the call's ledger key."""
        key_fields = self.model_dump(exclude_defaults=True, include=_MODEL_CALL_KEY_FIELDS)
        return {"task": "", "key": "", "path": ""} | key_fields


class CallOutcome(QueueableResult):
    """The state of a tool call, as the workflow sees it. `text` is a preview, and `digest` a hash, of the result."""

    status: ActionStatus
    text: str = ""
    digest: str = ""
    length: int = 0
    error: str | None = None  # the error code
    # Why the call cannot start: it needs a worker with other code, or it waits for `blocking_call`.
    blocked_reason: str | None = Field(default=None, alias="blocked")
    blocking_call: str | None = None
    pending: Pending | None = None
    wait_seconds: float | None = Field(default=None, alias="wait")  # the timeout of `pending`
    # The error with which the call fails its task, if the call ran inside a model call's activity.
    fatal_error: str | None = Field(default=None, alias="fatal")
    agent: str | None = None  # the agent that the workflow must now run for the call
    agent_usage: Usage | None = Field(default=None, alias="spent")  # that agent's usage, once the call has ended
    can_poll: bool = Field(default=False, alias="polls")  # the call is deferred, and its tool has a `poll` hook
    sleep_seconds: float | None = Field(default=None, alias="sleep")  # how long the workflow must now sleep
    has_slept: bool = Field(default=False, alias="slept")


class ToolCallSummary(PayloadModel):
    """The facts that the workflow needs in order to schedule a tool call from a model's reply."""

    text: str
    digest: str
    tool: str = ""
    is_write: bool = Field(default=False, alias="writes")
    is_quick: bool = Field(default=False, alias="quick")
    condense: str | None = None
    task_queue: str | None = None
    runs_agent: bool = False
    # The agent that the call transfers the request to, and whether that agent can continue the same transcript.
    transfer: str | None = None
    shares_transcript: bool = False
    # The model call's activity has already run this call, or may have started it without finishing.
    outcome: CallOutcome | None = None
    may_have_started: bool = Field(default=False, alias="begun")

    _upcast = model_validator(mode="before")(upcasting.upcast_call)

    @property
    def may_write(self) -> bool:
        """Whether the call can have a side effect, directly or through another agent."""
        return self.is_write or self.runs_agent


class ModelCallResult(QueueableResult):
    """The result of a model call, as the workflow sees it."""

    text: str = ""
    is_truncated: bool | None = Field(default=None, alias="cut")  # whether `text` omits a part of the reply
    digest: str = ""  # a hash of the text, which distinguishes replies when previews are off
    calls: list[ToolCallSummary] = Field(default_factory=list)
    fault: ReplyFault | None = None
    detail: str = ""
    # The limit that removed the tools from this call. If it allowed no call at all, `usage.steps` is 0.
    limit: str | None = None
    # If set, no call was made: the caller must first summarize this many exchanges.
    overflow_count: int = Field(default=0, alias="overflow")
    exchange_count: int = Field(default=0, alias="kept")  # the new length of the transcript's window
    value: Any = None
    usage: Usage = Usage()

    _upcast = model_validator(mode="before")(upcasting.upcast_model_call_result)

    @property
    def is_refused(self) -> bool:
        """Whether a limit prevented the call."""
        return bool(self.limit) and not self.usage.steps


class DirectToolCall(PayloadModel):
    """A tool call that a strategy makes without a model call.

    In `arguments`, "$name" and "$name.field" refer to the results whose keys are in `outputs`.
    """

    tool: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(default_factory=dict)


class PlannedCall(PayloadModel):
    """The plan step that a model is working on, in a plan that may need approval."""

    planner: str  # the name of the strategy
    step: dict[str, Any]  # the serialized `PlanStep`
    tool: str
    action: str | None = None  # the key of the call with the planned arguments, if the step has any
    rules: list[ApprovalRule] = Field(default_factory=list)  # the rules under which the plan was approved


class CallRef(PayloadModel):
    """Refers to a tool call by its key, in the tree of `task`."""

    task: str
    call: str


class ToolCallRequest(Step):
    """Run one tool call.

    The call is `direct`, or else the call at `index` in the model action `source`. If `operation` is "undo" or
    "repeat", `source` is instead the key of the tool call to undo or repeat.
    """

    source: str = ""
    index: int = 0
    direct: DirectToolCall | None = None
    operation: Literal["call", "undo", "repeat"] = Field(default="call", alias="verb")
    read_only: bool = False
    user_message_count: int = 0  # the number of the user's steering messages that the caller had seen
    planned_call: PlannedCall | None = None
    # If the call needs a worker with other code: `report` that in the outcome, or `wait` by retrying the activity.
    on_blocked: Literal["report", "wait"] | None = Field(default=None, alias="blocks")
    # If a strategy is retrying its work, the path of this later attempt. An earlier attempt's write is not repeated.
    retry_path: str | None = Field(default=None, alias="again")
    redone_paths: list[str] = Field(default_factory=list)  # the path prefixes of the work that the attempt redoes
    is_in_task_redo: bool = False  # whether the task that makes this later attempt is itself a member's later attempt
    seconds: float | None = None
    decision: Response | None = None
    by: str | None = None
    report: MemberReport | None = None  # completes a call of another agent
    woken_by: Literal["timer", "steering", "operator"] | None = Field(default=None, alias="woken")  # ends a sleep
    # Start nothing new, and settle the call if it has started. With `cancelled_by`, also interrupt it.
    is_closing: bool = Field(default=False, alias="close")
    cancelled_by: str | None = None


class PendingRequest(Step):
    """Record that a person is asked about the action `action_key` or, with `response`, record their decision."""

    action_key: str | None = Field(default=None, alias="about")
    pending: Pending
    seconds: float | None = None  # until the deadline
    votes: list[Response] = Field(default_factory=list)  # the approvals so far, which are too few to decide
    response: Response | None = None
    is_closing: bool = Field(default=False, alias="close")  # withdraw the request


class PendingDecision(PayloadModel):
    """The recorded votes on a pending request, and its `response` if it has been decided."""

    votes: list[Response] = Field(default_factory=list)
    response: Response | None = None


class EditCheckRequest(PayloadModel):
    """Validate and authorize the arguments with which a person would approve a call in the tree of `task`."""

    task: str
    response: Response


class EditVerdict(PayloadModel):
    """The result of `EditCheckRequest`. `fault` is the reason for refusing the edit, or None."""

    fault: str | None = None
    unchanged: bool = False


class AnswerCheckRequest(Step):
    """Run the agent's check functions on the output of the action `answer`."""

    answer: str
    # If set, run only the `unsure` function of the judge at this index, which gave `score`.
    judge: int | None = None
    score: float = 0
    agent: str | None = None  # whose checks and output type apply; None is the task's own agent


class AnswerCheckResult(PayloadModel):
    """The result of `AnswerCheckRequest`. `fault` describes what is wrong with the answer, or is None if it passed."""

    fault: str | None = None


class NoteRequest(Step):
    """Record a text or a value in the ledger, such as a plan or a choice. With `recipient`, it is a message."""

    name: str
    prompt_message: PromptMessage | None = Field(default=None, alias="say")
    value: Any = None
    recipient: str | None = Field(default=None, alias="to")
    inbox: str | None = None


class StrategyMethodRequest(Step):
    """Call a method of the agent's strategy object, which can call the user's functions."""

    method: str
    values: dict[str, Any] = Field(default_factory=dict)
    outputs: OutputKeys = Field(default_factory=dict)
