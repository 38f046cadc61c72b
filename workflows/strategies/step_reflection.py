"""Reflecting on a step that went wrong, or on progress so far, while the task can still do better."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.core.payloads.base import ReflectionTrigger, StructuredOutput
from perdure.core.payloads.structured_outputs import Insight, ProgressAssessment
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import get_root_cause
from perdure.workflows.engine.state import TranscriptState

# The model calls from one reflection to the next, so that advice is tried before more is paid for.
_MIN_STEPS_BETWEEN = 3


async def add_reflection_advice(
    ctx: Engine, transcript: TranscriptState, trigger: ReflectionTrigger, fault: str = ""
) -> None:
    """Reflect on a problem in `transcript` if the limits allow it, and add the advice to its next model call."""
    if not await claim_reflection(ctx, transcript, trigger):
        return
    if insight := await reflect(ctx, transcript, trigger, fault):
        transcript.add_prompt("advice", advice=[insight.improvement])


async def review_progress(ctx: Engine, transcript: TranscriptState) -> None:
    """Assess the whole task at the configured interval, and add advice to `transcript` if it is off track."""
    task = ctx.task
    spent = ctx.budget.spent.steps
    interval = task.settings.reflection and task.settings.reflection.every
    if not interval:
        return
    is_due = spent >= task.progress_reviewed_at + interval
    if is_due:
        task.progress_reviewed_at = spent + 1
    if not await ctx.record_branch_decision(transcript, "review the progress", is_due):
        return
    progress = await _request_reflection(
        ctx, transcript.branch().add_prompt_with_trace("progress", ""), ProgressAssessment, "progress"
    )
    if progress and not progress.on_track:
        record_reflection_trigger(ctx, "off_target")
        transcript.add_prompt("advice", advice=[progress.advice or progress.assessment])


def record_reflection_trigger(ctx: Engine, trigger: ReflectionTrigger) -> None:
    """Record `trigger` for the reflection that follows the task."""
    if trigger not in ctx.task.reflection_triggers:
        ctx.task.reflection_triggers.append(trigger)


async def claim_reflection(ctx: Engine, transcript: TranscriptState, trigger: ReflectionTrigger) -> bool:
    """Record `trigger`, and return whether to reflect now. If so, the reflection counts against the limits."""
    record_reflection_trigger(ctx, trigger)
    task = ctx.task
    spent = ctx.budget.spent.steps
    if not (options := task.settings.reflection) or trigger not in options.triggers:
        return False
    is_in_cooldown = task.reflected_at is not None and spent < task.reflected_at + _MIN_STEPS_BETWEEN
    is_allowed = task.reflections < options.per_task and not is_in_cooldown
    if is_allowed:  # counted before the `await`, so that another branch cannot claim the same reflection
        task.reflections += 1
        task.reflected_at = spent
    recorded = await ctx.record_branch_decision(transcript, f"reflect on {trigger}", is_allowed)
    task.reflections += int(recorded) - int(is_allowed)  # a rerun counts the reflections that it really makes
    return recorded


async def reflect(
    ctx: Engine,
    transcript: TranscriptState,
    trigger: ReflectionTrigger,
    fault: str,
    *,
    step: str = "",
    answer: str | None = None,
) -> Insight | None:
    """Request a reflection on the steps of `transcript`."""
    reflection_transcript = transcript.branch()
    outputs = {"answers": [answer] if answer else []}
    reflection_transcript.add_prompt_with_trace(
        "reflect", transcript.path, {**outputs}, trigger=trigger, fault=fault, step=step
    )
    return await _request_reflection(ctx, reflection_transcript, Insight, "reflection", level="step", trigger=trigger)


async def _request_reflection[S: StructuredOutput](
    ctx: Engine, reflection_transcript: TranscriptState, output_type: type[S], note: str, **labels: Any
) -> S | None:
    """Make and record a reflection. Returns None if that fails, or would leave no time or budget to act on it."""
    if ctx.is_near_deadline:
        return None
    try:
        with ctx.reserve_for_answer(2):
            insight = await ctx.request_structured_output(reflection_transcript, "reflect", output_type, tries=1)
        if insight:
            await ctx.record_note(reflection_transcript, note, labels | insight.model_dump())
    except BudgetExhaustedError:
        return None
    except (ActivityError, ApplicationError) as error:
        workflow.logger.warning("a reflection failed: %s", get_root_cause(error))
        return None
    return insight
