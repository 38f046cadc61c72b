"""Reflecting on a whole task after its answer, and the `AgentExperience` workflow, which reflects on many."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, with_config
from temporalio import workflow
from temporalio.exceptions import ApplicationError, FailureError

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import check_name, parse_payload
from perdure.core.payloads.jobs import GroupReflectionsRequest, StoreLessonRequest
from perdure.core.payloads.operations import GROUP_REFLECTIONS, LEARN_LESSON, STORE_DISTILLED_LESSON
from perdure.core.payloads.steps import Step
from perdure.core.payloads.structured_outputs import DistilledProcedure, Review
from perdure.core.payloads.task import TaskOutcome, describe_exhausted_limit
from perdure.core.utils.text import compute_digest, make_preview
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import get_failure_reason, schedule
from perdure.workflows.engine.state import TaskState, TranscriptState

REVIEW_STEPS = 2


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class ExperienceInput:
    """The input of `AgentExperience`. Without `tenant`, each tenant's reflections are distilled separately."""

    agent: str | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        check_name("agent", self.agent)
        check_name("tenant", self.tenant)


async def review_task(
    ctx: Engine, transcript: TranscriptState, outcome: TaskOutcome, complaints: list[str] | None = None
) -> None:
    """The job that reflects on a whole task and keeps the lesson. After bad feedback, `complaints` has its text's key.

    If that reflection cannot be made, the lesson of the newest reflection on a step is kept instead.
    """
    branch = transcript.branch()
    answers = [outcome.answer] if outcome.answer else []
    if complaints is not None:
        branch.add_prompt("complaint", {"texts": complaints})
    branch.add_prompt_with_trace("review_task", "", {"answers": answers}, status=outcome.status, reason=outcome.reason)
    failure: Exception | None = None
    try:
        if reflection := await ctx.request_structured_output(branch, "reflect", Review, tries=REVIEW_STEPS):
            await ctx.record_note(transcript, "reflection", {"level": "task", **reflection.model_dump()})
        else:
            failure = ApplicationError(f"The model gave no valid reflection ({branch.fault}).")
    except (BudgetExhaustedError, FailureError) as error:
        failure = error
    await ctx.run(LEARN_LESSON, Step(**ctx.build_step(transcript.allocate_path())), "Keep the lesson")
    if failure:
        raise failure


@workflow.defn(name="AgentExperience", sandboxed=False, failure_exception_types=[RuntimeError, TypeError])
class AgentExperience:
    """Distills an agent's reflections on similar tasks into lessons."""

    @workflow.run
    async def run(self, request: Any = None) -> list[dict[str, Any]]:
        """Distil each group of similar tasks. Returns each group's `way` of working, or the `fault` if it has none."""
        try:
            experience_input = parse_payload(ExperienceInput, request or {}, "request")
            info = workflow.info()
        except PerdureError as error:
            raise ApplicationError(str(error), type="PerdureError", non_retryable=True) from None
        query = GroupReflectionsRequest(
            key=compute_digest(info.run_id), id=info.workflow_id, task_queue=info.task_queue, **vars(experience_input)
        )
        try:
            grouped = await schedule(GROUP_REFLECTIONS, query, "Gather the reflections on similar tasks")
        except FailureError as error:
            raise ApplicationError(get_failure_reason(error), type="PerdureError", non_retryable=True) from None
        return [
            await _distill_lesson(Engine(TaskState(key=key, settings=grouped.settings)), note)
            for key, note in grouped.groups
        ]


async def _distill_lesson(ctx: Engine, reflections: str) -> dict[str, Any]:
    transcript = TranscriptState().add_prompt("distil", {"reflections": reflections})
    request = StoreLessonRequest(task=ctx.task.key, reflections=reflections)
    try:
        if procedure := await ctx.request_structured_output(transcript, "distil", DistilledProcedure):
            request.procedure = make_preview(procedure.way, 1000)
        request.fault = (
            None if request.procedure else f"The model gave no way of working ({transcript.fault or 'empty'})."
        )
    except BudgetExhaustedError as limit:
        request.fault = describe_exhausted_limit(limit.name)
    except FailureError as error:
        request.fault = get_failure_reason(error)
    stored_lesson = await ctx.run(STORE_DISTILLED_LESSON, request, "Keep the way of working")
    return {"way": stored_lesson.value, "fault": request.fault}
