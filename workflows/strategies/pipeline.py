"""Pipeline: the members work in order, and each gets the result of the one before."""

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.steps import PromptMessage
from perdure.core.payloads.task import MemberReport, TaskOutcome
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.teams import adopt_member_result


class PipelineState(PayloadModel):
    """The index of the next stage, and the previous stage's report."""

    transcript: TranscriptState = Field(default_factory=TranscriptState, alias="thread")
    stage: int = 0
    last: MemberReport | None = None


async def run(ctx: Engine, state: PipelineState) -> TaskOutcome:
    """Run the members in order, and stop at the first that does not complete."""
    members = ctx.options["order"]
    while state.stage < len(members) and (not state.last or state.last.status == "completed"):
        ctx.checkpoint()
        prompt_message = PromptMessage(prompt="goal")
        if state.last:
            prompt_message = PromptMessage(
                prompt="pipeline", values={"name": state.last.member}, outputs={"result": state.last.key}
            )
        about = f"stage {state.stage + 1} of {len(members)}"
        state.last = await ctx.team.delegate(state.transcript, members[state.stage], prompt_message, about=about)
        state.stage += 1
    assert state.last
    return await adopt_member_result(ctx, state.transcript, state.last)
