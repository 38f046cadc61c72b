"""Plan: a dependency graph of steps. Each step starts as soon as the steps that it needs have finished."""

from typing import Any

from perdure.core.payloads.plans import DependencyPlan, PlanStep
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.engine import MAX_REPLY_RETRIES, Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.plan_execution import PlanState, build_planner_prompt, execute_plan


async def run(ctx: Engine, state: PlanState) -> TaskOutcome:
    """Plan a dependency graph of steps, and execute it."""
    return await execute_plan(ctx, state, _make_plan)


async def _make_plan(ctx: Engine, state: PlanState, transcript: TranscriptState) -> list[PlanStep] | None:
    transcript.prompt_messages.append(build_planner_prompt(state, "plan"))
    adapt_options: dict[str, Any] = (
        {"adapt": True} if ctx.options.get("adapt") else {}
    )  # a false one would change old keys
    graph = await ctx.request_structured_output(
        transcript, "plan", DependencyPlan, tries=MAX_REPLY_RETRIES, done=state.finished, **adapt_options
    )
    return [PlanStep(**step.model_dump()) for step in graph.steps] if graph else None
