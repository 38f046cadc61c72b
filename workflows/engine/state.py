"""All that a task carries through continue-as-new. None of it grows with the number of steps."""

from typing import Any, Literal

from pydantic import Field

from perdure.core.payloads.base import OutputKeys, PayloadModel, ReflectionTrigger, ToolAccess
from perdure.core.payloads.contract import Budget, Response, Usage
from perdure.core.payloads.steps import CallMode, PlannedCall, PromptMessage, TranscriptWindow
from perdure.core.payloads.task import TaskSettings, TransferHistory, Trial

type LimitKind = Literal["steps", "tokens"]  # "tokens" also stands for their cost


class TranscriptState(PayloadModel):
    """One sequence of steps: its path in the task, its transcript window, and the input of its next model call.

    Steps are counted for each transcript, so their keys do not depend on how parallel transcripts interleave.
    """

    path: str = ""
    count: int = 0
    mode: CallMode = CallMode()
    steering_offset: int = Field(default=0, alias="heard")  # how many steering messages its model has been shown
    is_retry: bool = Field(
        default=False, alias="again"
    )  # the transcript redoes earlier work, whose side effects it must not repeat
    redone_paths: list[str] = Field(default_factory=list)  # the paths of that work, except this one's siblings
    user_message_count: int = 0  # how many of the steering messages that its model has been shown are the user's
    planned_call: PlannedCall | None = None
    window: TranscriptWindow = TranscriptWindow()
    fault: str | None = None  # what was wrong with its newest reply
    results: list[str] = Field(default_factory=list)
    prompt_messages: list[PromptMessage] = Field(default_factory=list, alias="says")

    def allocate_path(self) -> str:
        """Return the path of the next step, and increment `count`."""
        self.count += 1
        return f"{self.path}{self.count}"

    def add_prompt(self, prompt: str, outputs: OutputKeys | None = None, /, **values: Any) -> TranscriptState:
        """Queue the template `prompt` for the next model call. `outputs` maps variables to action keys."""
        self.prompt_messages.append(PromptMessage(prompt=prompt, values=values, outputs=outputs or {}))
        return self

    def add_prompt_with_trace(
        self, prompt: str, path: str, outputs: OutputKeys | None = None, /, **values: Any
    ) -> TranscriptState:
        """Like `add_prompt`, but the prompt also gets a trace of the actions under `path`."""
        self.prompt_messages.append(PromptMessage(prompt=prompt, values=values, outputs=outputs or {}, trace_path=path))
        return self

    def mark_as_retry(self) -> TranscriptState:
        """Mark this transcript as a retry. Its model is shown the side effects so far, and cannot repeat them."""
        self.is_retry = True
        self.prompt_messages.append(PromptMessage(prompt="effects", includes_effects=True))
        return self

    def branch(self, name: str = "", *, tools: ToolAccess = "all", final: bool = False) -> TranscriptState:
        """Create an empty child transcript.

        Pass a `name` if other branches are running. Without one the path is a number, which depends on their order.
        """
        return TranscriptState(
            path=f"{self.path}{name}." if name else f"{self.allocate_path()}.",
            mode=CallMode(tools=tools, is_final=final),
        )


class TeamLink(PayloadModel):
    """A member's link to its coordinator."""

    parent: str
    root_id: str
    assignment: str
    depth: int  # how much deeper delegation may go
    budget: Budget
    transfers: TransferHistory | None = None
    entities: str | None = None
    withheld: bool = False  # a task above checks answers, so this member's text is not sent to watchers
    extendable: list[LimitKind] = Field(default_factory=list)  # the limits that the coordinator may still raise


class TaskState(PayloadModel):
    """The private second argument of `AgentTask`."""

    key: str = ""
    link: TeamLink | None = None
    trial: Trial | None = None  # cleared when the task begins
    settings: TaskSettings = Field(
        default=TaskSettings(agent=""), alias="brief"
    )  # a placeholder until the task has begun
    # This run follows a reset or a retry, so any step may already be in the ledger.
    rerun: bool = False
    took_turn: bool = False
    usage: Usage = Usage()
    deadline: float | None = None
    max_model_call_seconds: float = Field(default=0, alias="slowest_think")
    # The key of the model's newest text, which is the answer if the task is cut short.
    latest_text_key: str | None = Field(default=None, alias="said")
    # The keys of the newest answer that passed all checks, and of the newest that failed one.
    passed_answer: str | None = None
    rejected_answer: str | None = None
    # The latest steering messages, which each transcript is told once, and how many there have been in all.
    steering: list[str] = Field(default_factory=list)
    steering_count: int = Field(default=0, alias="steered")
    user_message_count: int = 0  # how many of those are the user's, counting those from before a member began
    plan: list[dict[str, Any]] = Field(default_factory=list)
    decided: dict[str, Response] = Field(default_factory=dict)
    # This whole task is a member's later attempt at some work.
    is_retry: bool = Field(default=False, alias="again")
    # How many reflections on steps there have been, and how many steps had been spent when the latest began.
    reflections: int = 0
    reflected_at: int | None = None
    progress_reviewed_at: int = 0  # how many steps had been spent after the latest review of progress
    # The kinds of problem that have occurred, for the reflection on the whole task.
    reflection_triggers: list[ReflectionTrigger] = Field(default_factory=list, alias="troubles")
    # The key of the model call that extracted entities for the members. It is empty if that gave none.
    entities: str | None = None
    strategy: dict[str, Any] = Field(default_factory=dict)
