"""Graph: nodes over a shared state.

In each step the active nodes run at once, their writes are merged, and the edges pick the next nodes.
"""

from pydantic import Field

from perdure.core.payloads.base import OutputKeys, PayloadModel
from perdure.core.payloads.steps import PromptMessage
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.workflows.engine.answers import check_answer
from perdure.workflows.engine.dependencies import run_by_dependencies
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.teams import adopt_member_result


class GraphState(PayloadModel):
    """The active nodes, the step count, and the reports of the current step's members."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    shared: str | None = None  # the key of the action that holds the graph's state
    active: list[str] = Field(default_factory=list)
    steps: int = 0
    reports: dict[str, MemberReport] = Field(default_factory=dict)


async def run(ctx: Engine, state: GraphState) -> TaskOutcome:
    """Advance the graph until no node is active or the step limit is reached."""
    transcript = state.transcript
    members = ctx.options["members"]
    if not state.shared:
        state.shared, state.active = await ctx.evaluate(transcript, "begin")

    async def run_node(node: str) -> None:
        branch = transcript.branch(f"{state.steps + 1}.{node}")
        prompt, _ = await ctx.evaluate(branch, "prompt", {"state": state.shared or ""}, node=node)
        prompt_message = PromptMessage(prompt="text", outputs={"text": prompt})
        state.reports[node] = await ctx.team.delegate(branch, members[node], prompt_message, about=f"node {node}")

    while state.active and state.steps < ctx.options["steps"]:
        ctx.checkpoint()
        delegated = [node for node in state.active if node in members]
        await run_by_dependencies(
            ctx, dict.fromkeys(delegated, ()), state.reports, run_node, ctx.options["concurrency"]
        )
        for report in state.reports.values():
            if report.status != "completed":
                return await adopt_member_result(ctx, transcript, report)
        outputs: OutputKeys = {"state": state.shared, "results": [state.reports[node].key for node in delegated]}
        state.shared, state.active = await ctx.evaluate(transcript, "advance", outputs, nodes=state.active)
        state.steps = state.steps + 1
        state.reports = {}

    answer, _ = await ctx.evaluate(transcript, "conclude", {"state": state.shared})
    if state.active:
        reason = f"The graph reached its cap of {state.steps} steps, with {', '.join(state.active)} still to run."
        return TaskOutcome(status="exhausted", reason=reason, answer=answer)
    if fault := await check_answer(ctx, transcript.branch(), answer):
        return TaskOutcome(status="exhausted", reason=f"A check failed: {fault}", answer=answer)
    return TaskOutcome(answer=answer)
