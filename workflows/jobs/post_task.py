"""The `AgentAfterwards` workflow, which runs the jobs that follow a task without delaying its answer.

The jobs are recorded in the task's ledger, and count against its budget.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field
from temporalio import workflow
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.contract import Budget
from perdure.core.payloads.names import make_post_task_id
from perdure.core.payloads.task import (
    FinishTaskResult,
    MemberReview,
    TaskOutcome,
    TaskSettings,
    describe_exhausted_limit,
)
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import get_failure_reason
from perdure.workflows.engine.state import TaskState, TranscriptState
from perdure.workflows.jobs import evals, memory, reflection


@dataclass(frozen=True)
class Job:
    """A job that runs after a task's answer."""

    run: Callable[[Engine, TranscriptState, TaskOutcome], Awaitable[None]]
    steps: int  # the most model calls that the job needs
    free_steps: int = 0  # how many of those calls do not count against the budget's steps


# `finish_task` in `activities/task.py` decides which of these follow a task.
JOBS = {
    "summarise": Job(memory.summarise_conversation, 1, free_steps=1),
    "remember": Job(memory.store_memories, memory.STEPS),
    "reflect": Job(reflection.review_task, reflection.REVIEW_STEPS),
    "grade": Job(evals.grade_sample, 0),
}


class PostTaskInput(PayloadModel):
    """The input of `AgentAfterwards`."""

    carry: TaskState  # the name is stored in histories
    outcome: TaskOutcome = Field(alias="ending")
    jobs: list[str]
    reviews: list[MemberReview] = Field(default_factory=list)


def build_job_settings(settings: TaskSettings, jobs: list[str], requested: Budget | None) -> TaskSettings:
    """A task's settings, for jobs that follow it.

    The budget gains the steps that the jobs need, unless the agent sets its own limit on steps. It never exceeds
    `requested`, which is the budget in the task's input.
    """
    extra_steps = 0 if settings.has_explicit_steps else sum(JOBS[name].steps for name in jobs)
    budget = replace(settings.budget, steps=(settings.budget.steps or 0) + extra_steps).restrict_to(requested)
    return settings.model_copy(update={"budget": budget, "takes_turns": False})


async def start_jobs(ctx: Engine, answer: FinishTaskResult, outcome: TaskOutcome, requested: Budget | None) -> None:
    """Start the jobs in a child workflow that outlives the task."""
    jobs = [*answer.post_task_jobs, *("reflect" for _ in answer.reviews)]
    settings = build_job_settings(ctx.task.settings, jobs, requested)
    info = workflow.info()
    state = TaskState(key=ctx.task.key, settings=settings, usage=ctx.budget.spent)
    state.rerun = ctx.task.rerun
    with suppress(WorkflowAlreadyStartedError):  # the run before a reset has started it
        await workflow.start_child_workflow(
            "AgentAfterwards",
            PostTaskInput(
                carry=state, outcome=outcome, jobs=answer.post_task_jobs, reviews=answer.reviews
            ).to_payload(),
            id=make_post_task_id(info.workflow_id, state.key),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            static_summary=f"Afterwards: {', '.join(dict.fromkeys(jobs))}",
        )


@workflow.defn(name="AgentAfterwards", sandboxed=False, failure_exception_types=[ValueError])
class AgentAfterwards:
    """Runs a finished task's jobs in order."""

    @workflow.run
    async def run(self, request: Any) -> dict[str, str]:
        """Run every job, even if one fails. Return the failure reasons by job name."""
        versioning.record_format_marker()
        afterwards = PostTaskInput.model_validate(request)
        failure_reasons = dict[str, str | None]()
        engine = Engine(afterwards.carry)
        settings = afterwards.carry.settings
        engine.heading = f"**Afterwards:** {', '.join(afterwards.jobs)}"
        for name in afterwards.jobs:
            failure_reasons[name] = await _run_job(name, engine, afterwards.outcome)
        for review in afterwards.reviews:
            member_settings = review.settings.model_copy(
                update={"fairness_key": settings.fairness_key, "priority": settings.priority}
            )
            member = Engine(TaskState(key=review.task, settings=member_settings, rerun=afterwards.carry.rerun))
            member.heading = engine.heading
            member.budget = engine.budget
            member.task_queue = member_settings.task_queue
            failure_reasons[f"reflect on {member_settings.agent}"] = await _run_job("reflect", member, review.outcome)
        return {name: reason for name, reason in failure_reasons.items() if reason}


async def _run_job(name: str, engine: Engine, outcome: TaskOutcome) -> str | None:
    """Run a job. Return the reason if it did not finish."""
    try:
        with engine.budget.free_steps(JOBS[name].free_steps if versioning.gives_jobs_free_steps() else 0):
            await JOBS[name].run(engine, TranscriptState(path=f"{name}."), outcome)
    except (BudgetExhaustedError, FailureError) as error:
        reason = (
            describe_exhausted_limit(error.name)
            if isinstance(error, BudgetExhaustedError)
            else get_failure_reason(error)
        )
        workflow.logger.warning("the job %s did not finish: %s", name, reason)
        return reason
    return None
