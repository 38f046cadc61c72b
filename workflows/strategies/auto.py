"""Auto: one model call selects a strategy for the goal, or answers directly if the goal needs no more."""

from collections.abc import Callable, Coroutine
from typing import Any

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.steps import PromptMessage
from perdure.core.payloads.structured_outputs import StrategyChoice
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows import versioning
from perdure.workflows.engine.answers import check_answer
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies import chain, plan, react, reflexion, tree
from perdure.workflows.strategies.plan_execution import PlanState

# `auto` chooses among the strategies for a single agent. `registry.py` explains the entries.
CHOICES: dict[str, tuple[type[PayloadModel], Callable[[Engine, Any], Coroutine[Any, Any, TaskOutcome]]]] = {
    "react": (react.ReactState, react.run),
    "chain": (PlanState, chain.run),
    "plan": (PlanState, plan.run),
    "tree": (tree.TreeState, tree.run),
    "reflexion": (reflexion.ReflexionState, reflexion.run),
}


class AutoState(PayloadModel):
    """The name of the selected strategy, and its serialized state."""

    chosen: str | None = None
    inner: dict[str, Any] = Field(default_factory=dict)


async def run(ctx: Engine, state: AutoState) -> TaskOutcome:
    """Select a strategy unless one has been selected, and run it."""
    if not state.chosen:
        transcript = TranscriptState(path="auto.")
        candidates = ctx.options["among"]
        choice = await _choose_strategy(ctx, transcript, candidates)
        await ctx.record_note(transcript, "strategy", {"strategy": choice.strategy, "reason": choice.reason})
        if choice.strategy == "reply" and choice.reply.strip():
            answer = await ctx.record_note(
                transcript, "reply", prompt_message=PromptMessage(prompt="text", values={"text": choice.reply})
            )
            if not await check_answer(ctx, transcript, answer) and not ctx.get_unseen_steering(transcript):
                return TaskOutcome(answer=answer)
        state.chosen = choice.strategy if choice.strategy in candidates else _get_fallback_strategy(candidates)
        ctx.task.settings.options = ctx.options["each"].get(state.chosen, {})
    state_type, run_chosen = CHOICES[state.chosen]
    inner = state_type.model_validate(state.inner)
    try:
        return await run_chosen(ctx, inner)
    finally:
        state.inner = inner.model_dump(mode="json")


async def _choose_strategy(ctx: Engine, transcript: TranscriptState, candidates: list[str]) -> StrategyChoice:
    try:
        with ctx.reserve_for_answer():
            choice = await ctx.request_structured_output(
                transcript.add_prompt("auto", among=candidates), "choose a strategy", StrategyChoice, among=candidates
            )
    except BudgetExhaustedError:
        return StrategyChoice(
            strategy=_get_fallback_strategy(candidates), reason="The budget leaves no room for choosing."
        )
    return choice or StrategyChoice(
        strategy=candidates[0], reason=f"The model made no valid choice ({transcript.fault})."
    )


def _get_fallback_strategy(candidates: list[str]) -> str:
    """The strategy for when none was chosen. It must be on offer, or it could bypass the approval of a plan."""
    return "react" if "react" in candidates or not versioning.falls_back_to_offered_strategy() else candidates[0]
