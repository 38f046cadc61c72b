"""The jobs that update a conversation's summary and store a user's memories."""

from temporalio.exceptions import FailureError

from perdure.core.payloads.jobs import StoreFactRequest, SummarizeTurnsRequest
from perdure.core.payloads.operations import STORE_EPISODE, STORE_FACT, SUMMARIZE_TURNS
from perdure.core.payloads.steps import CallMode, Step
from perdure.core.payloads.structured_outputs import MAX_FACTS, Fact, FactComparison, Facts
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.state import TranscriptState

STEPS = 2 + MAX_FACTS
_MAX_COMPARISONS = 3  # of one fact; a second is needed only if another task stores a similar memory meanwhile


async def summarise_conversation(ctx: Engine, transcript: TranscriptState, outcome: TaskOutcome) -> None:
    """Replace the conversation's older turns with a model's summary, if any are due."""
    step = ctx.build_step(transcript.allocate_path(), outcome.to_payload())
    if not (
        turns := (await ctx.run(SUMMARIZE_TURNS, SummarizeTurnsRequest(**step), "Find the turns to summarise")).value
    ):
        return
    transcript.mode = CallMode(tools="none", is_final=False, purpose="summarise")
    reply = await ctx.call_model(transcript.add_prompt("conversation_summary", {"turns": turns}))
    if not reply.fault:
        await ctx.run(
            SUMMARIZE_TURNS,
            SummarizeTurnsRequest(**step, summary=transcript.window.head),
            "Keep the conversation's summary",
        )


async def store_memories(ctx: Engine, transcript: TranscriptState, outcome: TaskOutcome) -> None:
    """Store the task's episode, then extract facts from the user's text and store each."""
    step = Step(**ctx.build_step(transcript.allocate_path()))
    if not (source_key := (await ctx.run(STORE_EPISODE, step, "Keep the episode and the notes")).value):
        return
    extracted = await ctx.request_structured_output(
        transcript.branch().add_prompt("extract", {"said": source_key}), "extract", Facts
    )
    for fact in extracted.facts if extracted else ():
        await _store_fact(ctx, transcript.branch(), fact, source_key)


async def _store_fact(ctx: Engine, transcript: TranscriptState, fact: Fact, source_key: str) -> None:
    request = StoreFactRequest(
        **ctx.build_step(transcript.allocate_path(), fact.text), fact=fact, source_key=source_key
    )
    for attempt in range(_MAX_COMPARISONS + 1):
        request.is_last_attempt = attempt == _MAX_COMPARISONS
        if not (
            similar := (await ctx.run(STORE_FACT, request, ctx.format_summary("Remember", fact.text))).similar_memories
        ):
            return
        branch = transcript.branch().add_prompt("compare", new=fact.text, old=list(similar.values()))
        ids = list(similar)
        try:
            verdict = await ctx.request_structured_output(branch, "compare", FactComparison, tries=1)
        except BudgetExhaustedError, FailureError:  # a fact kept twice is better than one lost
            verdict = None
        request.compared_ids += ids
        if verdict and verdict.relation != "unrelated":
            matched = [memory_id for number, memory_id in enumerate(ids, 1) if number in verdict.old]
            (request.duplicate_ids if verdict.relation == "same" else request.replaced_ids).extend(matched)
