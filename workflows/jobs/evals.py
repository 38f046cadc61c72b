"""The workflows that grade an app. `AgentEvaluation` starts one `AgentCase` for each run of each case.

Only `AgentCase` sees a case's text, so one user's histories can be deleted without those of other users.
"""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ChildWorkflowError, FailureError

from perdure.core.payloads.base import TaskRef
from perdure.core.payloads.contract import TaskResult
from perdure.core.payloads.jobs import (
    JUDGE_STEPS,
    CaseRun,
    CloseEvaluationRequest,
    EvaluationInput,
    GradeRequest,
    JudgeQuestion,
)
from perdure.core.payloads.names import make_case_id
from perdure.core.payloads.operations import CLOSE_EVALUATION, GRADE_TASK, OPEN_EVALUATION, SET_UP_CASE
from perdure.core.payloads.steps import CallMode
from perdure.core.payloads.structured_outputs import GradeVerdict
from perdure.core.payloads.task import TaskOutcome, TaskSettings
from perdure.core.utils.text import compute_digest, format_ui_label
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import (
    gather,
    get_failure_reason,
    run_ignoring_cancellation,
    schedule,
    start_child,
    stop,
)
from perdure.workflows.engine.state import TaskState, TranscriptState

# `perdure eval` stores the cases just after it has started the workflow, so the first activity waits for them.
_CASE_LOOKUP_RETRY = RetryPolicy(maximum_attempts=600)


@workflow.defn(name="AgentEvaluation", sandboxed=False, failure_exception_types=[ValueError, RuntimeError, TypeError])
class AgentEvaluation:
    """Runs all cases of an evaluation, with bounded concurrency."""

    @workflow.run
    async def run(self, request: Any) -> TaskResult:
        """Run the remaining cases, and continue as new when the history is long. `request` is an `EvaluationInput`."""
        versioning.record_format_marker()
        evaluation = EvaluationInput.model_validate(request)
        info = workflow.info()
        key = compute_digest(info.first_execution_run_id)
        total = evaluation.case_count * evaluation.repeats

        async def run_cases(history_events: int) -> None:
            while evaluation.started_count < total:
                # Every case gets its first run before any gets its second.
                repeat, case = (index + 1 for index in divmod(evaluation.started_count, evaluation.case_count))
                evaluation.started_count += 1
                workflow.set_current_details(f"**Started:** {evaluation.started_count} of {total} runs")
                run = CaseRun(evaluation=key, case=case, repeat=repeat, task_id=f"{info.workflow_id}/{case}.{repeat}")
                await _run_child(
                    "AgentCase", [run.to_payload()], make_case_id(run.task_id), f"Case {case}, run {repeat}"
                )
                if info.is_continue_as_new_suggested() or info.get_current_history_length() >= history_events:
                    return

        try:
            limit = await schedule(OPEN_EVALUATION, TaskRef(task=key), "Find the cases", retry=_CASE_LOOKUP_RETRY)
            await gather(run_cases(limit.value) for _ in range(evaluation.concurrency))
        except asyncio.CancelledError:
            await _close_evaluation(CloseEvaluationRequest(task=key, status="cancelled"))
            raise
        except FailureError as error:
            await _close_evaluation(CloseEvaluationRequest(task=key, status="failed", reason=get_failure_reason(error)))
            raise ApplicationError(get_failure_reason(error), type="PerdureError", non_retryable=True) from None
        if evaluation.started_count < total:
            workflow.continue_as_new(evaluation.to_payload())
        await _close_evaluation(CloseEvaluationRequest(task=key, status="completed"))
        return TaskResult(
            info.workflow_id, "completed", answer=f"For its report: perdure eval --resume {info.workflow_id}"
        )


@workflow.defn(name="AgentCase", sandboxed=False, failure_exception_types=[ValueError, RuntimeError, TypeError])
class AgentCase:
    """Runs and grades one run of one case."""

    @workflow.run
    async def run(self, request: Any) -> None:
        """Run the case's task, and then those of its later turns. `request` is a `CaseRun`."""
        versioning.record_format_marker()
        run = CaseRun.model_validate(request)
        while (setup := await schedule(SET_UP_CASE, run, "Read the case", local=True)).input:
            arguments = [setup.input, {"trial": setup.trial.to_payload()}]
            key, failure = await _run_child("AgentTask", arguments, run.task_id, f"The task of case {run.case}")
            await _grade_run(GradeRequest(task=key, run=run, failure=failure))
            if not setup.next_turn:
                return
            run = setup.next_turn.model_copy(update={"previous_turn_key": key})


async def grade_sample(ctx: Engine, transcript: TranscriptState, outcome: TaskOutcome) -> None:
    """The job that grades a live task which was sampled. The judge has a budget of its own."""
    if fault := await _grade_run(GradeRequest(task=ctx.task.key)):
        raise ApplicationError(f"The judge gave no verdict: {fault}")


async def _grade_run(request: GradeRequest) -> str | None:
    """Grade a run, with a judge if there is a rubric. Returns why the judge gave no verdict, if it gave none."""
    question = await schedule(GRADE_TASK, request, "Grade the run")
    if question.rubric:
        try:
            request.verdict = await _request_verdict(request.task, question)
        except BudgetExhaustedError as limit:
            request.no_verdict = f"its budget's {limit.name} ran out."
        except FailureError as error:
            request.no_verdict = get_failure_reason(error)
        await schedule(GRADE_TASK, request, "Record the verdict", local=True)
    return request.no_verdict


async def _request_verdict(task: str, question: JudgeQuestion) -> str:
    """Ask the judge. Returns the key of the model call that holds the verdict."""
    engine = Engine(TaskState(key=task, settings=TaskSettings(agent="judge", budget=question.budget), rerun=True))
    engine.heading = "**Judging the answer**"
    mode = CallMode(
        tools="none", is_final=False, purpose="grade", output_name=GradeVerdict.permanent_name, model=question.model
    )
    transcript = TranscriptState(path="grade.", mode=mode)
    transcript.add_prompt("grade", question.outputs, rubric=question.rubric, reference=question.reference)
    for _ in range(JUDGE_STEPS):
        if not (await engine.call_model(transcript)).fault:
            return transcript.window.head or ""
    raise ApplicationError(f"its reply was not valid ({transcript.fault}).")


async def _run_child(kind: str, arguments: list[Any], workflow_id: str, summary: str) -> tuple[str, str | None]:
    """Run a child workflow until it ends in any way. Returns its key, and why it failed if it did."""

    async def run() -> tuple[str, str | None]:
        child = await start_child(kind, args=arguments, id=workflow_id, static_summary=format_ui_label(summary))
        try:
            await child
        except ChildWorkflowError as error:
            return compute_digest(child.first_execution_run_id), get_failure_reason(error)
        return compute_digest(child.first_execution_run_id), None

    # The SDK would turn this workflow's own cancellation into the child's error.
    running = asyncio.create_task(run())
    try:
        return await asyncio.shield(running)
    finally:
        await stop(running)


async def _close_evaluation(request: CloseEvaluationRequest) -> None:
    await run_ignoring_cancellation(schedule(CLOSE_EVALUATION, request, request.status.capitalize(), local=True))


WORKFLOWS: list[type] = [AgentEvaluation, AgentCase]
