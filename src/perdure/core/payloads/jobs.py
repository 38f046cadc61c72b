"""Payloads of the workflows that run outside a task's own loop: evaluations, summaries, memories and lessons."""

from typing import Any

from pydantic import Field

from perdure.core.payloads.base import OutputKeys, PayloadModel
from perdure.core.payloads.contract import Budget, Usage
from perdure.core.payloads.steps import Step
from perdure.core.payloads.structured_outputs import Fact
from perdure.core.payloads.task import TaskOutcome, TaskSettings, Trial

JUDGE_STEPS = 2


class EvaluationInput(PayloadModel):
    """The input of `AgentEvaluation`. Its cases are in the ledger, so its size does not grow with their number."""

    case_count: int = Field(alias="cases")
    repeats: int = 1
    concurrency: int = 1
    # How many runs have been started, carried through continue-as-new.
    started_count: int = Field(default=0, alias="started")


class CaseRun(PayloadModel):
    """One repeat of one case, both counted from 1."""

    evaluation: str
    case: int
    repeat: int
    task_id: str
    # The key of the task that ran the case's previous turn.
    previous_turn_key: str | None = Field(default=None, alias="follows")


class CaseSetup(PayloadModel):
    """The input of a case's task.

    If `input` is None, no task is started: either the run has already been graded, or it is a later turn, which the
    first turn's workflow runs.
    """

    input: dict[str, Any] | None = None
    trial: Trial = Trial()
    next_turn: CaseRun | None = Field(default=None, alias="next")  # the case's next turn


class GradeRequest(PayloadModel):
    """Grade a task as the `run` of a case or, if `run` is None, as a sample of live runs."""

    task: str
    run: CaseRun | None = None
    # Why the task's workflow failed, if the task could not record that itself.
    failure: str | None = None
    # The activity runs again once the judge has been asked. `verdict` is then the key of the action that holds the
    # judge's verdict, or else `no_verdict` says why there is none.
    verdict: str | None = None
    no_verdict: str | None = None


class JudgeQuestion(PayloadModel):
    """The request to the judge model. An empty `rubric` means that grading is complete."""

    rubric: str = ""
    reference: str = ""
    outputs: OutputKeys = Field(default_factory=dict)
    model: dict[str, Any] | None = None
    budget: Budget = Budget()


class CloseEvaluationRequest(PayloadModel):
    """Record an evaluation's final status."""

    task: str
    status: str
    reason: str | None = None


class SummarizeTurnsRequest(Step):
    """Record the turns that have left a conversation's window, as the input of a summary.

    With `summary`, the key of the model call that summarized them, replace those turns with the summary.
    """

    summary: str | None = None


class StoreFactRequest(Step):
    """Store a fact that was extracted from the action `source_key`.

    If there are similar memories that are not in `compared_ids`, they are returned instead, unless `is_last_attempt`
    is set. `duplicate_ids` and `replaced_ids` are the memories that the fact repeats or supersedes.
    """

    fact: Fact
    source_key: str = Field(alias="said")
    compared_ids: list[str] = Field(default_factory=list, alias="compared")
    duplicate_ids: list[str] = Field(default_factory=list, alias="repeats")
    replaced_ids: list[str] = Field(default_factory=list, alias="replaces")
    is_last_attempt: bool = Field(default=False, alias="final")


class StoreFactResult(PayloadModel):
    """The result of `StoreFactRequest`. The fact was stored unless `similar_memories` has entries."""

    # By id, the texts of the memories that the fact must first be compared with.
    similar_memories: dict[str, str] = Field(default_factory=dict, alias="similar")


class GroupReflectionsRequest(PayloadModel):
    """Group an agent's reflections by similar tasks, so that each group can be distilled into a lesson."""

    key: str
    id: str
    task_queue: str
    agent: str | None = None
    tenant: str | None = None


class ReflectionGroups(PayloadModel):
    """Groups of similar reflections. Each has the keys of the task that distils it and of the note that lists it."""

    settings: TaskSettings = Field(alias="brief")
    groups: list[tuple[str, str]] = Field(default_factory=list)


class StoreLessonRequest(PayloadModel):
    """Store the `procedure` that a model distilled from a group of reflections, or the `fault` that prevented it."""

    task: str
    reflections: str
    procedure: str | None = Field(default=None, alias="way")
    fault: str | None = None


class FeedbackInput(PayloadModel):
    """The input of `AgentFeedback`. `note` is the key of the feedback in the task's ledger."""

    task: str
    note: str


class FeedbackReview(PayloadModel):
    """The input of a reflection on feedback. If `settings` is None, there is no reflection."""

    settings: TaskSettings | None = None
    requested_budget: Budget | None = Field(default=None, alias="requested")  # the budget in the task's input
    usage: Usage = Field(default=Usage(), alias="spent")
    outcome: TaskOutcome = Field(default=TaskOutcome(), alias="ending")
    # The key of the note that holds what the person wrote.
    comment_key: str | None = Field(default=None, alias="complaint")
