"""Activities that set up evaluation cases, and record the grades of cases and live samples in the task's ledger."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from perdure.app.loading import yaml_app, yaml_document
from perdure.app.model import Model
from perdure.app.options import Grading
from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.hooks.calling import call_hook, describe_user_error
from perdure.core.payloads.base import EmptyPayload, StepValue, TaskRef
from perdure.core.payloads.contract import Budget
from perdure.core.payloads.jobs import (
    JUDGE_STEPS,
    CaseRun,
    CaseSetup,
    CloseEvaluationRequest,
    GradeRequest,
    JudgeQuestion,
)
from perdure.core.payloads.steps import Step
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, replace_surrogates
from perdure.evals import scoring
from perdure.evals.cases import Case
from perdure.evals.evaluation import StoredEvaluation
from perdure.evals.scoring import Score
from perdure.evals.task_run import GRADING_PATH_PREFIX, TaskRun
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, NoteAction
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore

_MAX_RESULTS_FOR_JUDGE = 5
_ANSWER_NOTE_PATH = f"{GRADING_PATH_PREFIX}answer"
# The rubric of a case that has only a reference. This is prompt text.
_REFERENCE_RUBRIC = "It agrees with the reference in every fact, whatever its wording."


async def open_evaluation(runtime: Runtime, request: TaskRef) -> StepValue:
    """Check that the evaluation is stored and its judge is usable, and return the limit on history events.

    A misconfigured judge therefore fails once, here, instead of in every case.
    """
    record = await runtime.tasks.get_task(request.task)
    if not record:
        raise UnavailableError(
            f"The evaluation's cases are not in this worker's database, {runtime.database.url}. "
            "Give the command and the workers the same PERDURE_DATABASE_URL.",
            retry_after=0.2,
        )
    if judge_name := StoredEvaluation(runtime.database, record).options.judge:
        await runtime.endpoints.get_endpoint(runtime.endpoints.get_fallback_chain(judge_name)[0])
    return StepValue(value=runtime.settings.history_events)


async def close_evaluation(runtime: Runtime, request: CloseEvaluationRequest) -> EmptyPayload:
    """Record the evaluation's final status, and evict it from the worker's cache."""
    await runtime.tasks.update_task(request.task, status=request.status, reason=request.reason, ended_at=get_utc_now())
    runtime.evict_task(request.task)
    return EmptyPayload()


async def set_up_case(runtime: Runtime, run: CaseRun) -> CaseSetup:
    """Return the input of the task that runs a case, or no input if this workflow has nothing to run."""
    evaluation = await _load_evaluation(runtime, run)
    if await evaluation.is_graded(run):
        return CaseSetup()
    case = await evaluation.get_case(run.case)
    if case.turn > 1 and not run.previous_turn_key:  # the first turn's workflow runs the later turns
        return CaseSetup()
    if case.origin and not await runtime.tasks.get_task(case.origin):  # the recorded task has been deleted
        case.origin = None

    setup = CaseSetup(input=case.input, trial=case.build_trial(evaluation.options.writes, run.previous_turn_key))
    next_number = run.case + 1
    if case.turn and next_number <= evaluation.options.cases and await evaluation.is_later_turn(next_number):
        task_id = f"{evaluation.record.id}/{next_number}.{run.repeat}"
        setup.next_turn = CaseRun(evaluation=run.evaluation, case=next_number, repeat=run.repeat, task_id=task_id)
    return setup


async def grade_task(runtime: Runtime, request: GradeRequest) -> JudgeQuestion:
    """Record a task's grades or, if the judge must be asked first, return the question for it.

    This is idempotent, because the first write of each grade wins.
    """
    try:
        if request.run:
            return await _grade_case(runtime, request, request.run)
        return await _grade_sample(runtime, request)
    finally:
        runtime.evict_task(request.task)


async def _grade_case(runtime: Runtime, request: GradeRequest, run: CaseRun) -> JudgeQuestion:
    evaluation = await _load_evaluation(runtime, run)
    case = await evaluation.get_case(run.case)
    if request.failure:
        await _record_failure(runtime.tasks, request, run, evaluation.record, case)
    task, task_run = await _load_run(runtime, request.task)

    scores = list(scoring.score_run(case, task_run))
    rubric = case.rubric or (case.reference and _REFERENCE_RUBRIC)
    if request.verdict or request.no_verdict:
        scores.append(await _score_verdict(runtime.ledger, request))
    elif rubric or case.check or case.contains or case.answer is not None:
        errors = await _find_answer_errors(runtime, task, case, task_run)
        if rubric and not errors:
            if task_run.answer != "":
                answer_key = compute_digest(request.task, GRADING_PATH_PREFIX)
                answer_note = await runtime.ledger.record_action(_create_answer_note(task, task_run, answer_key))
                judge = Model(evaluation.options.judge) if evaluation.options.judge else None
                return _build_question(task_run, answer_note, rubric, judge, Budget(), case.reference or "")
            errors = ["There is no answer."]
        scores.append(Score("accuracy", float(not errors), " ".join(errors)))

    await _record_scores(runtime.ledger, task, scores)
    await evaluation.record_run(run, request.task, has_passed=all(score.value == 1 for score in scores))
    return JudgeQuestion()


async def _grade_sample(runtime: Runtime, request: GradeRequest) -> JudgeQuestion:
    task, task_run = await _load_run(runtime, request.task)
    if request.verdict or request.no_verdict:
        await _record_scores(runtime.ledger, task, [await _score_verdict(runtime.ledger, request)])
        return JudgeQuestion()

    options = task.spec.grading
    if not options:
        return JudgeQuestion()
    answer_note = await _claim_daily_slot(runtime.ledger, task, task_run, options)
    if not answer_note:
        return JudgeQuestion()
    await _record_scores(runtime.ledger, task, [scoring.score_success(["completed"], task_run)])
    if not (options.rubric and task.record.status == "completed"):
        return JudgeQuestion()

    judge = Model(options.model) if isinstance(options.model, str) else options.model
    if options.budget.cost_usd and (judge or not task.spec.model_in_code):
        try:
            await runtime.endpoints.require_prices(judge or task.spec.model)
        except UnavailableError:
            raise
        except PerdureError as error:
            await _record_scores(runtime.ledger, task, [_create_no_verdict_score(str(error))])
            raise
    return _build_question(task_run, answer_note, options.rubric, judge, options.budget)


async def _claim_daily_slot(ledger: Ledger, task: RunningTask, task_run: TaskRun, options: Grading) -> Action | None:
    """Claim one of the agent's `per_day` slots by recording the answer note under its key. None if all are taken.

    Each slot is a unique ledger key, so all workers together cannot exceed the limit.
    """
    for action in task_run.actions:
        if action.path == _ANSWER_NOTE_PATH:  # claimed by an earlier attempt
            return action

    day = (task.record.ended_at or get_utc_now()).date().isoformat()
    slot_keys = [compute_digest(GRADING_PATH_PREFIX, task.record.agent, day, index) for index in range(options.per_day)]
    claimed_keys = await ledger.filter_existing_keys(slot_keys)
    for slot_key in slot_keys:
        if slot_key in claimed_keys:
            continue
        recorded_note = await ledger.record_action(_create_answer_note(task, task_run, slot_key))
        if recorded_note.task == task.record.key:
            return recorded_note
    return None


async def _load_evaluation(runtime: Runtime, run: CaseRun) -> StoredEvaluation:
    evaluation_task = await runtime.get_task(run.evaluation)
    return StoredEvaluation(runtime.database, evaluation_task.record)


async def _load_run(runtime: Runtime, task_key: str) -> tuple[RunningTask, TaskRun]:
    task_runs = await TaskRun.load_many(runtime.database, [task_key])
    if task_key not in task_runs:
        raise PerdureError("The task has been deleted, so it cannot be graded.")
    definition = (await runtime.get_task(task_key)).definition
    return RunningTask(task_runs[task_key].task, definition), task_runs[task_key]


async def _record_failure(
    task_store: TaskStore, request: GradeRequest, run: CaseRun, evaluation_record: TaskRecord, case: Case
) -> None:
    """Mark a task as failed if it could not do so itself, because it failed before it began or was terminated."""
    ended_at = get_utc_now()
    failure_fields: dict[str, Any] = {"status": "failed", "reason": request.failure, "ended_at": ended_at}
    record = await task_store.get_task(request.task)
    if not record:
        fields: dict[str, Any] = {
            "key": request.task,
            "root": request.task,
            "id": run.task_id,
            "root_id": run.task_id,
            "context": {},
            "trial": {"writes": "skip"},
            "started_at": ended_at,
            **{name: value for name, value in case.input.items() if name != "budget"},
            **failure_fields,
        }
        await task_store.record_start(replace(evaluation_record, **fields))
    elif record.status == "running":
        await task_store.update_task(record.key, **failure_fields)


async def _find_answer_errors(runtime: Runtime, task: RunningTask, case: Case, task_run: TaskRun) -> list[str]:
    """Test the unmasked answer against the case's `answer`, `contains` and `check`."""
    unmasked_run = replace(task_run, task=await runtime.placeholder_store.reveal_answer(task_run.task))
    errors = list(scoring.find_answer_mismatches(case, unmasked_run))
    if case.check and (check_error := await _run_check(runtime, task, case, unmasked_run.answer)):
        errors.append(check_error)
    return errors


async def _run_check(runtime: Runtime, task: RunningTask, case: Case, answer: Any) -> str | None:
    """Call the case's `check` function, and return an error message, or None if the answer passes."""
    if task.spec.output and task.record.output is None:
        return "There is no output to check."
    try:
        if task.spec.output:
            answer = runtime.get_output_adapter(task).validate_json(json.dumps(answer))
        reference = yaml_document.YamlValue(Path(case.file), case.line, "check", case.check or "")
        check = yaml_app.import_object(reference)
        context = runtime.create_tool_context(task.record, compute_digest(task.record.key, GRADING_PATH_PREFIX))
        result = await call_hook(check, context, answer)
    except Exception as error:
        return f"The check {case.check} failed to run: {describe_user_error(error)}"

    match result:
        case None | True:
            return None
        case False:
            return f"The check {case.check} returned False."
        case str():
            return replace_surrogates(result) or None
        case _:
            # Any other type fails. For example, `re.search` returns None, which passes, when it finds nothing. If its
            # match object passed too, the check could never fail.
            return (
                f"The check {case.check} returned a {type(result).__name__}. Return what is wrong or None, or a bool."
            )


def _create_answer_note(task: RunningTask, task_run: TaskRun, note_key: str) -> Action:
    """Create the note from which the judge reads the answer, so that the answer stays out of workflow history."""
    step = Step(task=task.record.key, key=note_key, path=_ANSWER_NOTE_PATH)
    return task.create_action(NoteAction, step, name="graded", output=task_run.answer)


def _build_question(
    task_run: TaskRun, answer_note: Action, rubric: str, judge: Model | None, budget: Budget, reference: str = ""
) -> JudgeQuestion:
    result_keys = [call.key for call in task_run.tool_calls[-_MAX_RESULTS_FOR_JUDGE:]]
    return JudgeQuestion(
        rubric=rubric,
        reference=reference,
        outputs={"answer": answer_note.key, "results": result_keys},
        model=asdict(judge) if judge else None,
        budget=budget.restrict_to(Budget(steps=JUDGE_STEPS)),
    )


async def _score_verdict(ledger: Ledger, request: GradeRequest) -> Score:
    if not request.verdict:
        return _create_no_verdict_score(request.no_verdict)
    verdict = (await ledger.require_action(request.verdict)).typed_output
    return Score("accuracy", float(verdict["meets"]), f"The judge: {verdict['reason']}")


def _create_no_verdict_score(reason: str | None) -> Score:
    return Score("accuracy", 0, f"The judge gave no verdict: {reason}")


async def _record_scores(ledger: Ledger, task: RunningTask, scores: list[Score]) -> None:
    for score in scores:
        note_key = compute_digest(task.record.key, GRADING_PATH_PREFIX, score.name)
        step = Step(task=task.record.key, key=note_key, path=GRADING_PATH_PREFIX + score.name)
        await ledger.record_action(task.create_action(NoteAction, step, name="grade", output=score._asdict()))
