"""One step of a plan: execute it, verify it against its criterion, and retry it on failure."""

from pydantic import Field

from perdure.core.payloads.base import OutputKeys, PayloadModel, ReflectionTrigger
from perdure.core.payloads.plans import PlanStep
from perdure.core.payloads.steps import DirectToolCall, PlannedCall, PromptMessage
from perdure.core.payloads.structured_outputs import CriterionVerdict
from perdure.core.utils.text import make_preview
from perdure.workflows.engine.answers import get_verdict_fault
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react
from perdure.workflows.strategies.step_reflection import claim_reflection, reflect

_MAX_ADVICE_COUNT = 5
# The fields that a step's prompt gets. They are part of its ledger key, so this set must not change.
_PROMPT_FIELDS = {
    "id",
    "task",
    "tool",
    "arguments",
    "member",
    "after",
    "criterion",
    "priority",
    "input",
    "output",
    "tool_access",
}


class StepProgress(PayloadModel):
    """A step under way. `result` is the key of its newest attempt's output, and `fault` what was wrong with that."""

    transcript: TranscriptState = Field(alias="thread")
    planned_call: PlannedCall | None = None  # if the plan may need approval, and the step names a tool
    tries: int = 0
    react_state: react.ReactState | None = Field(default=None, alias="doing")
    result: str | None = None
    unchecked: bool = False
    fault: str | None = None
    # Trying again is pointless. For example, a person declined the call, or nobody knows whether it happened, and
    # another attempt would only ask them again.
    is_unretryable: bool = Field(default=False, alias="hopeless")


async def execute_step(
    ctx: Engine, step: PlanStep, progress: StepProgress, inputs: dict[str, str], advice: list[str]
) -> bool:
    """Attempt a step until it succeeds or has no retry left. Return whether it succeeded.

    `inputs` has the keys of its dependencies' results. Advice from reflection is appended to `advice`.
    """
    while True:
        if not progress.unchecked:
            await _run_attempt(ctx, step, progress, inputs, advice)
        trigger: ReflectionTrigger = "off_target" if progress.unchecked else "failure"
        if progress.unchecked:
            progress.fault = await _verify_result(ctx, step, progress)
            progress.unchecked = False
        if not progress.fault:
            return True
        progress.tries += 1
        if await claim_reflection(ctx, progress.transcript, trigger):
            insight = await reflect(
                ctx, progress.transcript, trigger, progress.fault, step=step.task, answer=progress.result
            )
            advice[:] = [*advice, *([insight.improvement] if insight else [])][-_MAX_ADVICE_COUNT:]
        if progress.is_unretryable or progress.tries > ctx.options["retries"]:
            return False
        ctx.checkpoint()


async def _run_attempt(
    ctx: Engine, step: PlanStep, progress: StepProgress, inputs: dict[str, str], advice: list[str]
) -> None:
    if not progress.react_state:
        transcript = progress.transcript.branch(tools=step.tool_access)
        prompt_message = _build_step_prompt(step, progress, inputs, advice)
        transcript.is_retry = prompt_message.includes_effects
        transcript.redone_paths = progress.transcript.redone_paths
        transcript.planned_call = progress.planned_call
        if step.tool and step.arguments is not None and not progress.tries:
            progress.result, call_outcome = await ctx.call_tool(
                transcript, DirectToolCall(tool=step.tool, arguments=step.arguments, outputs=inputs)
            )
            if progress.planned_call:
                progress.planned_call.action = progress.result
            progress.fault = None if call_outcome.status == "succeeded" else call_outcome.text or call_outcome.status
            progress.is_unretryable = call_outcome.error == "rejected" or call_outcome.status in (
                "unknown",
                "cancelled",
            )
            return
        if step.member:
            await _delegate_step(ctx, transcript, step, progress, prompt_message)
            return
        transcript.prompt_messages.append(prompt_message)
        progress.react_state = react.ReactState(transcript=transcript)
    outcome = await react.run(ctx, progress.react_state)
    last_reply_key = progress.react_state.transcript.window.head
    successful_calls = progress.react_state.successful_calls
    progress.react_state = None
    progress.result = last_reply_key if outcome.answer == last_reply_key else None
    if outcome.exhausted_limit:
        progress.tries += 1
        raise BudgetExhaustedError(outcome.exhausted_limit)
    if step.tool and not successful_calls:  # the step needs its tool, whatever the model claims to have done
        progress.fault = progress.fault or outcome.reason or f"No call of {step.tool} succeeded."
        return
    # Later steps may refer to the fields of a tool's result, which the model's account of it lacks.
    progress.result = successful_calls.get(step.tool or "", progress.result)
    progress.fault = outcome.reason
    progress.unchecked = outcome.status == "completed"


async def _delegate_step(
    ctx: Engine, transcript: TranscriptState, step: PlanStep, progress: StepProgress, prompt_message: PromptMessage
) -> None:
    prompt_message.values["alone"] = True
    report = await ctx.team.delegate(
        transcript, step.member or "", prompt_message, about=step.task, priority=step.priority
    )
    if report.status == "exhausted" and not report.usage.steps:
        raise BudgetExhaustedError(report.limit or "seconds")
    progress.result = report.key
    progress.unchecked = report.status == "completed"
    # A check's fault can quote the answer that it rejected, so the planner is not shown it.
    reason = "No answer passed its checks." if report.draft else report.reason
    progress.fault = None if progress.unchecked else make_preview(f"{report.member} is {report.status}: {reason}")
    progress.is_unretryable = report.status in ("unavailable", "escalated", "cancelled")


def _build_step_prompt(
    step: PlanStep, progress: StepProgress, inputs: dict[str, str], advice: list[str]
) -> PromptMessage:
    outputs: OutputKeys = {"inputs": list(inputs.values()), "earlier": [progress.result] if progress.result else []}
    values = {
        "step": step.model_dump(include=_PROMPT_FIELDS),
        "names": list(inputs),
        "fault": progress.fault,
        "advice": list(advice),
    }
    is_retry = progress.transcript.is_retry or bool(progress.tries)
    return PromptMessage(prompt="step", values=values | {"alone": False}, outputs=outputs, includes_effects=is_retry)


async def _verify_result(ctx: Engine, step: PlanStep, progress: StepProgress) -> str | None:
    """Return why the step's result does not meet its criterion, or None if it does."""
    if not (step.criterion and ctx.options["verify"] and progress.result):
        return None
    judge_transcript = progress.transcript.branch()
    judge_transcript.add_prompt_with_trace(
        "verify", progress.transcript.path, {"result": progress.result}, task=step.task, criterion=step.criterion
    )
    verdict = await ctx.request_structured_output(judge_transcript, "verify", CriterionVerdict)
    return get_verdict_fault(verdict, "It does not meet its criterion.")
