"""Payloads that concern a whole task: its start, its pinned settings, its outcome and its repair."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field, model_validator

from perdure.core import upcasting
from perdure.core.payloads.base import ActionStatus, FinalStatus, PayloadModel, ReflectionTrigger
from perdure.core.payloads.contract import Budget, Pending, Response, TaskInput, UndoReport, Usage
from perdure.core.payloads.files import FileInfo
from perdure.core.payloads.names import QUOTA_LIMIT

MAX_TRANSFERS = 6  # of one request


class Trial(PayloadModel):
    """Marks a task as an experiment, such as a fork or an evaluation case. It stores no memory, turn or lesson."""

    # How a call with a side effect is handled. With `skip`, no person is asked anything either.
    writes: Literal["ask", "skip", "run"] = "ask"
    # By tool name, a result that is returned instead of running the tool.
    results: dict[str, Any] = Field(default_factory=dict)
    # Results for single calls, which take precedence over `results`: (tool, required arguments, result).
    calls: list[tuple[str, dict[str, Any], Any]] = Field(default_factory=list)
    # The key of the task whose conversation, memories and passages the trial starts with.
    origin: str | None = None
    # In a case of several turns, the key of the task that ran the previous turn.
    previous_turn_key: str | None = Field(default=None, alias="follows")
    # For a fork, the first action of `origin` that is not reused, and the agent that took it.
    fork_action_key: str | None = Field(default=None, alias="at")
    agent: str | None = None
    # The fork's overrides for that agent.
    model: str | None = None
    instructions: str | None = None
    result: str | None = None


class TransferHistory(PayloadModel):
    """The transfers by which a request reached an agent."""

    # The agents in order, starting with the original one. A transfer back to one of them truncates the list there.
    path: list[str]
    origin: str  # the key of the original task
    count: int = 0  # the number of transfers in this turn
    holders: list[str] = Field(default_factory=list)  # every agent that transferred it, even if no longer in `path`

    def add_transfer(self, agent: str) -> TransferHistory:
        """Return a copy with one more transfer, to `agent`."""
        previous_agents = self.path[: self.path.index(agent)] if agent in self.path else self.path
        return TransferHistory(
            path=[*previous_agents, agent], origin=self.origin, count=self.count + 1, holders=self.all_agents
        )

    @property
    def all_agents(self) -> list[str]:
        """Every agent that holds or has held the request, starting with the original one."""
        return list(dict.fromkeys([*self.holders, *self.path]))


class BeginTaskRequest(PayloadModel):
    """Record a task in the ledger, and pin its agent's definition."""

    key: str
    id: str
    task_queue: str
    input: TaskInput
    # For a member, the key of its coordinator's task, and the key of the message that holds its goal.
    parent: str | None = None
    assignment: str | None = None
    transfers: TransferHistory | None = None
    entities: str | None = None  # the key of the model call in which the coordinator extracted them
    trial: Trial | None = None
    # When Temporal started the task, which orders the turns of a conversation. A task of format 1 has none.
    sent_at: datetime | None = None
    priority: int | None = None  # the workflow's priority in Temporal
    has_unique_id: bool = False  # no earlier task may have had `id`
    # If the agent is disabled, set `TaskSettings.disabled` instead of raising `AgentDisabledError`.
    waits_if_disabled: bool = False


class AgentRef(PayloadModel):
    """The input of an activity that needs only an agent's name."""

    agent: str


class MemberSettings(PayloadModel):
    """The settings of a member that its team's workflow needs."""

    budget: Budget = Budget()
    task_queue: str | None = None
    has_team_output_type: bool = Field(default=True, alias="fits")
    can_ask: bool = Field(default=False, alias="asks")


class JudgeSettings(PayloadModel):
    """The settings of a `Judge` that workflow code needs."""

    rubric: str
    pass_score: float = Field(alias="passes")
    fail_score: float = Field(alias="fails")


class AnswerRules(PayloadModel):
    """The checks and output type that one agent requires of an answer."""

    agent: str
    task_queue: str | None = None  # of the workers that have the agent's code; None is the workflow's own
    has_functions: bool = False
    has_output_type: bool = False
    judges: list[JudgeSettings] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether every answer passes."""
        return not (self.has_functions or self.has_output_type or self.judges)


class ReflectionSettings(PayloadModel):
    """The settings of a `Reflection` that workflow code needs."""

    triggers: list[ReflectionTrigger] = Field(alias="on")
    per_task: int
    every: int | None = None


class TaskSettings(PayloadModel):
    """The part of an agent's pinned definition that workflow code needs."""

    agent: str
    strategy: str = "react"
    options: dict[str, Any] = Field(default_factory=dict)
    members: dict[str, MemberSettings] = Field(default_factory=dict)
    # The agents among its tools, and every agent that its transfers can reach.
    callees: dict[str, MemberSettings] = Field(default_factory=dict)
    # If an earlier turn of the conversation was transferred, the path to the agent that takes this turn.
    transfer_path: list[str] = Field(default_factory=list, alias="transferred")
    budget: Budget = Budget()
    has_check_functions: bool = Field(default=False, alias="checks")
    judges: list[JudgeSettings] = Field(default_factory=list)
    reflection: ReflectionSettings | None = None
    escalate_on: list[FinalStatus] = Field(default_factory=list)
    task_queue: str | None = None
    tool_queues: dict[str, str] = Field(default_factory=dict)
    has_pending_hook: bool = Field(default=False, alias="notifies")
    undo_on: list[FinalStatus] = Field(default_factory=list)
    wait_seconds: float | None = Field(default=None, alias="wait")
    history_events: int = 4000
    fairness_key: str | None = None
    priority: int | None = None
    # The agent's budget sets `steps`, so the post-task jobs get no extra steps.
    has_explicit_steps: bool = Field(default=False, alias="steps_stated")
    previews: bool = True
    # The task, or its team's task, is a turn of a conversation. It runs only while it holds that conversation's turn.
    takes_turns: bool = False
    goal_preview: str = ""  # of a root task, masked by the agent's own patterns too
    has_output_type: bool = False
    # The rules of the other agents that held a transferred request, starting with the original agent.
    inherited_rules: list[AnswerRules] = Field(default_factory=list)
    disabled: bool = False  # the task must wait for its agent to be enabled, and then begin again


class TaskOutcome(PayloadModel):
    """The result of a strategy. `answer` is the key of the action that holds the answer's text."""

    status: FinalStatus = "completed"
    reason: str | None = None
    answer: str | None = None
    conflicts: list[str] = Field(default_factory=list)
    limit: str | None = None  # the limit that was reached, if any
    shared_with: str | None = None  # the key of the turn whose result this is
    agent: str | None = None  # the agent that answered, if not the task's own
    is_transferred: bool = Field(default=False, alias="transferred")  # the request was transferred to `agent`

    @classmethod
    def from_limit(cls, limit: str, answer: str | None) -> TaskOutcome:
        """Return the `exhausted` outcome of a task that reached `limit`."""
        if limit == "repetition":
            reason = "The model kept repeating a call that gave the same result."
        else:
            reason = describe_exhausted_limit(limit)
        return cls(status="exhausted", reason=reason, answer=answer, limit=limit)

    @property
    def exhausted_limit(self) -> str | None:
        """The budget limit that was reached, if any. Unlike a repetition, it would stop another attempt too."""
        return None if self.limit == "repetition" else self.limit


def describe_exhausted_limit(limit: str) -> str:
    """Return the `reason` of a task that reached `limit`, which is a field of `Budget` or `QUOTA_LIMIT`."""
    if limit == QUOTA_LIMIT:
        return "A quota ran out: too little is left of it for the next model call."
    return f"The budget's {limit} ran out."


class FinishTaskRequest(PayloadModel):
    """Record a task's outcome, and build its result."""

    task: str
    outcome: TaskOutcome = Field(alias="ending")
    usage: Usage
    undo: UndoReport | None = None
    reflection_triggers: list[ReflectionTrigger] = Field(default_factory=list, alias="troubles")
    resumed: bool = False  # the task was resumed by a reset or a retry
    withheld: bool = False  # `outcome.answer` has not passed its checks, so only operators may see it
    buffered: bool = False  # no text of the task's model calls was streamed, so the answer is sent now


class MemberReport(PayloadModel):
    """The outcome of a member's task. `key` is the key of its result message."""

    member: str
    status: FinalStatus | Literal["unavailable"]
    key: str
    agent: str | None = None  # the agent that answered: the member, or an agent that it transferred the request to
    reason: str | None = None
    text: str = ""
    digest: str = ""  # equal for equivalent answers
    confidence: float = 1  # the field of that name in the member's output
    usage: Usage = Usage()
    # The ids of the pending requests that the member left open, because it ended before it could withdraw them.
    withdrawn_ids: list[str] = Field(default_factory=list, alias="withdrawn")
    # When the ledger first recorded this result. Unlike the order in which reports arrive, a reset does not change it.
    recorded_at: float = Field(default=0, alias="at")
    limit: str | None = None  # the budget limit that was reached, if any
    draft: str | None = None  # the key of the action with the member's answer, if that was withheld

    _upcast = model_validator(mode="before")(upcasting.upcast_member_report)


class MemberReview(PayloadModel):
    """A member's task to reflect on, after its team has answered."""

    task: str
    settings: TaskSettings
    outcome: TaskOutcome = Field(alias="ending")


class FinishTaskResult(PayloadModel):
    """The content of a task's result, and the work that follows it."""

    text: str = ""
    output: Any = None
    handoff: dict[str, Any] | None = None
    files: list[FileInfo] = Field(default_factory=list)
    agent: str | None = None
    # Names what was too large for a workflow's result, and the command that shows it in full.
    truncation_notice: str | None = Field(default=None, alias="cut")
    report: MemberReport | None = None
    post_task_jobs: list[str] = Field(default_factory=list, alias="afterwards")
    reviews: list[MemberReview] = Field(default_factory=list)


class CollectReportRequest(PayloadModel):
    """Build the report of a member that ended without returning one."""

    task: str
    key: str
    member: str
    status: FinalStatus | Literal["unavailable"]
    reason: str
    limit: str | None = None


class SideEffect(PayloadModel):
    """A recorded write, with the facts that a workflow needs in order to undo or repeat it."""

    key: str
    text: str
    status: ActionStatus
    undoable: bool = False
    failed_undos: int = 0
    task_queue: str | None = None
    undo_key: str | None = None  # the key of the call's undo, if the ledger already has one that has not failed


class SideEffects(PayloadModel):
    """One page of a task's writes, and the number of writes that are not in it."""

    writes: list[SideEffect] = Field(default_factory=list)
    remaining: int = 0


class RepairInput(PayloadModel):
    """The input of the `AgentRepair` workflow. With none of `action`, `review` and `follow`, it undoes the task."""

    task: str
    task_id: str
    settings: TaskSettings = Field(alias="brief")
    action: SideEffect | None = None  # a failed call to repeat
    review: str | None = None  # the key of a call whose result must pass through middleware
    by: str | None = None
    # The key of a write that its task no longer waits for. The workflow awaits its outcome, and runs a scheduled undo.
    follow: str | None = None


class FollowCallRequest(PayloadModel):
    """Advance the write with the key `call`, which its task no longer waits for, and apply any `decision` on it."""

    task: str
    call: str
    decision: Response | None = None


class FollowCallResult(PayloadModel):
    """The request that a followed write still waits for, or else its scheduled `undo`, if it has one."""

    pending: Pending | None = None
    wait_seconds: float | None = Field(default=None, alias="wait")
    can_poll: bool = Field(default=False, alias="polls")
    task_queue: str | None = None
    undo: SideEffect | None = None
