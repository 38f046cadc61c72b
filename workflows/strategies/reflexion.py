"""Reflexion (Shinn et al. 2023): attempt, evaluate, reflect, and try again with the lesson."""

from pydantic import Field

from perdure.core.payloads.base import PayloadModel, ReflectionTrigger
from perdure.core.payloads.task import TaskOutcome
from perdure.core.utils.text import make_preview
from perdure.workflows.engine.answers import check_answer
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import react
from perdure.workflows.strategies.step_reflection import record_reflection_trigger, reflect

_MAX_LESSON_COUNT = 3


class ReflexionState(PayloadModel):
    """The current attempt, and the lessons from earlier ones."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    attempts: int = 0
    attempt: react.ReactState | None = None
    lessons: list[str] = Field(default_factory=list)


async def run(ctx: Engine, state: ReflexionState) -> TaskOutcome:
    """Attempt the goal until an answer passes its checks or the `attempts` option is reached."""
    state.attempt = state.attempt or await _start_attempt(ctx, state)
    while True:
        transcript = state.attempt.transcript
        outcome = await react.run(ctx, state.attempt, checked=False)
        trigger: ReflectionTrigger = "off_target" if outcome.status == "completed" else "failure"
        fault = outcome.reason
        if outcome.answer and not fault:
            fault = await check_answer(ctx, transcript, outcome.answer, is_validated=True)
        ctx.task.plan[-1]["status"] = "failed" if fault else "completed"
        await ctx.record_note(state.transcript, "step", {**ctx.task.plan[-1], "fault": fault})
        if not fault or outcome.exhausted_limit:
            return outcome
        record_reflection_trigger(ctx, trigger)
        if state.attempts == ctx.options["attempts"]:
            reason = f"Out of attempts, after {state.attempts}. The last fell short: {fault}"
            return TaskOutcome(status="exhausted", reason=reason, answer=outcome.answer)
        if insight := await reflect(ctx, transcript, trigger, fault, answer=outcome.answer):
            state.lessons = [*state.lessons, f"{insight.improvement} {insight.lesson}"][-_MAX_LESSON_COUNT:]
        state.attempt = await _start_attempt(ctx, state)
        previous_answers = [outcome.answer] if outcome.answer else []
        state.attempt.transcript.add_prompt(
            "retry", {"earlier": previous_answers}, fault=fault, advice=state.lessons
        ).mark_as_retry()


async def _start_attempt(ctx: Engine, state: ReflexionState) -> react.ReactState:
    state.attempts += 1
    task = make_preview(f"Try again: {state.lessons[-1]}" if state.lessons else "Attempt the goal")
    ctx.task.plan.append({"id": str(state.attempts), "task": task, "status": "running"})
    await ctx.record_note(state.transcript, "plan", ctx.task.plan)
    return react.ReactState(transcript=state.transcript.branch(final=True).add_prompt("goal"))
