"""Chain: classify the goal's complexity, split it into that many subtasks, and run them in order."""

from perdure.core.payloads.plans import ComplexChain, Complexity, ModerateChain, PlanStep, RemainingChain, SimpleChain
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.engine import MAX_REPLY_RETRIES, Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.plan_execution import PlanState, build_planner_prompt, execute_plan

_ChainPlan = SimpleChain | ModerateChain | ComplexChain | RemainingChain
_CHAIN_PLAN_TYPES: dict[str, tuple[type[_ChainPlan], str]] = {
    "simple": (SimpleChain, "3 or 4"),
    "moderate": (ModerateChain, "4 to 7"),
    "complex": (ComplexChain, "7 to 10"),
    "rest": (RemainingChain, "at most 10"),
}


async def run(ctx: Engine, state: PlanState) -> TaskOutcome:
    """Plan a sequence of subtasks, and execute it."""
    return await execute_plan(ctx, state, _split_goal)


async def _split_goal(ctx: Engine, state: PlanState, transcript: TranscriptState) -> list[PlanStep] | None:
    plan_type, count = _CHAIN_PLAN_TYPES[
        "rest" if state.plan_count else ctx.options["complexity"] or await _classify_complexity(ctx, state.transcript)
    ]
    transcript.prompt_messages.append(build_planner_prompt(state, "chain", count=count))
    split: _ChainPlan | None = await ctx.request_structured_output(
        transcript, "plan", plan_type, tries=MAX_REPLY_RETRIES
    )
    steps = []
    preceding_ids = state.finished
    for subtask in split.steps if split else ():
        steps.append(PlanStep(id=str(len(preceding_ids) + 1), after=list(preceding_ids), **subtask.model_dump()))
        preceding_ids.append(steps[-1].id)
    return steps


async def _classify_complexity(ctx: Engine, transcript: TranscriptState) -> str:
    classification = await ctx.request_structured_output(
        transcript.branch().add_prompt("complexity"), "judge complexity", Complexity, tries=1
    )
    complexity = classification.complexity if classification else "moderate"
    await ctx.record_note(transcript, "complexity", complexity)
    return complexity
