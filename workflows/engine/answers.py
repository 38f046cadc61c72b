"""The exit for answers: only an answer that passes the rules of every agent that held the request reaches a user.

A strategy calls `check_answer`, so that its model can correct a fault. Whatever the strategy did, `AgentTask` then
calls `release_answer`, and withholds any answer that has not passed.
"""

from contextlib import suppress

from temporalio.exceptions import FailureError

from perdure.core.payloads.operations import CHECK_ANSWER
from perdure.core.payloads.steps import AnswerCheckRequest
from perdure.core.payloads.structured_outputs import CriterionVerdict, Judgement
from perdure.core.payloads.task import AnswerRules, JudgeSettings, MemberReport, TaskOutcome
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState

NO_VERDICT = "The judge returned no valid verdict."


async def release_answer(ctx: Engine, outcome: TaskOutcome) -> TaskOutcome:
    """Check `outcome.answer` if it has no verdict yet. The returned outcome is completed only if the answer passed."""
    if outcome.answer is None or not is_withheld(ctx, outcome) or not versioning.checks_every_answer():
        return outcome
    if outcome.answer != ctx.task.rejected_answer:
        with suppress(BudgetExhaustedError, FailureError):  # a check that cannot run leaves the answer withheld
            await check_answer(ctx, TranscriptState(path="release."), outcome.answer)
    if outcome.status == "completed" and is_withheld(ctx, outcome):
        return outcome.model_copy(update={"status": "exhausted", "reason": "The answer did not pass its checks."})
    return outcome


def is_withheld(ctx: Engine, outcome: TaskOutcome) -> bool:
    """Return whether `outcome` has an answer that only operators may see."""
    if outcome.answer is None or outcome.answer == ctx.task.passed_answer:
        return False
    return outcome.answer == ctx.task.rejected_answer or ctx.checks_answers


async def check_answer(
    ctx: Engine, transcript: TranscriptState, answer: str, *, is_validated: bool = False
) -> str | None:
    """Apply all rules to an answer, record the verdict, and return the first fault, or None if the answer passed.

    Args:
        transcript: Numbers the steps of the checks. Its next model call is told the fault.
        answer: The key of the action that holds the answer.
        is_validated: The model call has already validated the answer against this agent's own output type.
    """
    fault = await _find_fault(ctx, transcript, answer, is_validated)
    if fault is None:
        ctx.task.passed_answer = answer
    else:
        ctx.task.rejected_answer = answer
    return fault


def get_member_answer(ctx: Engine, report: MemberReport) -> str | None:
    """Return the key of a member's answer, if it has one. An answer that the member withheld stays withheld."""
    if report.draft:
        ctx.task.rejected_answer = report.draft
        return report.draft
    return report.key if report.text else None


def get_verdict_fault(verdict: CriterionVerdict | None, default_reason: str) -> str | None:
    """Return the fault that a judge found, or None if `verdict` says that the criterion is met."""
    if verdict is None:
        return NO_VERDICT if versioning.rejects_missing_verdicts() else None
    return None if verdict.met else verdict.reason or default_reason


async def _find_fault(ctx: Engine, transcript: TranscriptState, answer: str, is_validated: bool) -> str | None:
    """Run the output types and check functions first, because they cost no model call. Then run the judges."""
    settings = ctx.task.settings
    own_rules = AnswerRules(
        agent=settings.agent,
        has_functions=settings.has_check_functions,
        has_output_type=settings.has_output_type and not is_validated,
        judges=settings.judges,
    )
    all_rules = [own_rules, *settings.inherited_rules]

    for rules in all_rules:
        needs_activity = rules.has_functions or rules.has_output_type
        if needs_activity and (fault := await _run_functions(ctx, transcript, answer, rules)):
            return fault
    for rules in all_rules:
        for judge_index in range(len(rules.judges)):
            if fault := await _run_judge(ctx, transcript, answer, rules, judge_index):
                return fault
    if ctx.reflexion_rubric is not None:
        return await _run_reflexion_judge(ctx, transcript, answer, ctx.reflexion_rubric)
    return None


async def _run_functions(
    ctx: Engine,
    transcript: TranscriptState,
    answer: str,
    rules: AnswerRules,
    judge_index: int | None = None,
    score: float = 0,
) -> str | None:
    """Validate the answer and run the check functions or, with `judge_index`, only that judge's `unsure`."""
    step = ctx.build_step(transcript.allocate_path(), answer)
    request = AnswerCheckRequest(**step, answer=answer, agent=rules.agent, judge=judge_index, score=score)
    verdict = await ctx.run(CHECK_ANSWER, request, "Check the answer", task_queue=rules.task_queue)
    if verdict.fault:
        transcript.add_prompt("check_failed", {"fault": request.key})
    return verdict.fault


async def _run_judge(
    ctx: Engine, transcript: TranscriptState, answer: str, rules: AnswerRules, judge_index: int
) -> str | None:
    judge = rules.judges[judge_index]
    judge_transcript = transcript.branch().add_prompt("judge", {"answer": answer}, rubric=judge.rubric)
    judgement = await ctx.request_structured_output(judge_transcript, "judge", Judgement)
    if judgement is None:
        if not versioning.rejects_missing_verdicts():
            return await _run_functions(ctx, transcript, answer, rules, judge_index, _get_midpoint(judge))
        transcript.add_prompt("check_failed", fault=NO_VERDICT)
        return NO_VERDICT
    if judgement.score >= judge.pass_score:
        return None
    if judgement.score > judge.fail_score:
        return await _run_functions(ctx, transcript, answer, rules, judge_index, judgement.score)
    transcript.add_prompt("check_failed", fault=judgement.reason)
    return f"The judge gave it {judgement.score:g}: {judgement.reason}"


async def _run_reflexion_judge(ctx: Engine, transcript: TranscriptState, answer: str, rubric: str) -> str | None:
    judge_transcript = transcript.branch().add_prompt_with_trace(
        "verify", transcript.path, {"result": answer}, task="", criterion=rubric
    )
    return get_verdict_fault(
        await ctx.request_structured_output(judge_transcript, "judge", CriterionVerdict), "The judge rejected it."
    )


def _get_midpoint(judge: JudgeSettings) -> float:
    return (judge.pass_score + judge.fail_score) / 2
