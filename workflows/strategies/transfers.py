"""Transferring a request. The agent that takes it over runs as a child workflow, and its outcome becomes the task's."""

from typing import Any

from perdure.core.errors import PerdureError
from perdure.core.payloads.steps import PromptMessage, ToolCallSummary
from perdure.core.payloads.task import TaskOutcome, TransferHistory
from perdure.workflows import versioning
from perdure.workflows.engine.answers import get_member_answer
from perdure.workflows.engine.delegation import Handoff
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState


async def transfer(ctx: Engine, transcript: TranscriptState, call: ToolCallSummary) -> TaskOutcome | None:
    """Carry out a transfer that the transcript's model has asked for. None if the agent is not available after all."""
    task = ctx.task
    name = call.transfer or ""
    strategy = dict[str, Any]()
    if call.shares_transcript:
        shared_transcript = TranscriptState(window=transcript.window, results=transcript.results)
        shared_transcript.steering_offset = len(task.steering) - len(ctx.get_unseen_steering(transcript))
        shared_transcript.prompt_messages = [PromptMessage(prompt="takeover", values={"agent": name}, is_pinned=True)]
        strategy = {"thread": shared_transcript.to_payload()}
    history = (task.link and task.link.transfers) or TransferHistory(path=[task.settings.agent], origin=task.key)
    if not (outcome := await _run_handoff(ctx, transcript.branch(), Handoff(history.add_transfer(name), strategy))):
        transcript.add_prompt("not_available", agent=name)
    return outcome


async def route_to_active_agent(ctx: Engine) -> TaskOutcome | None:
    """Give a turn to the agent that an earlier turn was transferred to, if there is one and it is available."""
    path = ctx.task.settings.transfer_path
    ctx.task.settings.transfer_path = []
    if not path:
        return None
    return await _run_handoff(
        ctx, TranscriptState(path="0."), Handoff(TransferHistory(path=path, origin=ctx.task.key), {})
    )


async def _run_handoff(ctx: Engine, transcript: TranscriptState, handoff: Handoff) -> TaskOutcome | None:
    name = handoff.transfers.path[-1]
    prompt_message = PromptMessage(prompt="transfer", values={"sender": ctx.task.settings.agent}, trace_path="")
    report = await ctx.team.delegate(transcript, name, prompt_message, about="the transferred request", handoff=handoff)
    if report.status == "unavailable":
        return None
    if report.status == "failed" or report.status == "cancelled":
        raise PerdureError(f"{name}, to whom the request was transferred: {report.reason}")
    answer = get_member_answer(ctx, report)
    if answer == report.key:
        ctx.task.passed_answer = answer  # the agent that answered has applied this agent's rules too
    elif answer is None and not versioning.checks_every_answer():
        answer = ctx.task.latest_text_key
    outcome = TaskOutcome(status=report.status, reason=report.reason, answer=answer, limit=report.limit)
    outcome.agent = report.agent or name
    outcome.is_transferred = True
    return outcome
