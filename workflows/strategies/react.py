"""ReAct (Yao et al. 2022): call the model, execute its tool calls, and repeat until it returns an answer."""

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.steps import CallOutcome, ModelCallResult, PromptMessage, ToolCallSummary
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows import versioning
from perdure.workflows.engine.answers import check_answer
from perdure.workflows.engine.engine import MAX_REPLY_RETRIES, Engine
from perdure.workflows.engine.state import TranscriptState
from perdure.workflows.strategies.step_reflection import add_reflection_advice, review_progress
from perdure.workflows.strategies.transfers import transfer

# The model is warned after this many consecutive repeated rounds. After one more, it must answer without tools.
_MAX_REPEATED_ROUNDS = 2
_FAULT_DESCRIPTIONS = {
    "empty": "the model gave no answer",
    "format": "the model did not keep to the format",
    "output": "the answer did not fit the output type",
    "truncated": "the answer was cut off at max_tokens",
}


class ReactState(PayloadModel):
    """The loop's state across continue-as-new. A round is the tool calls of one reply."""

    transcript: TranscriptState = Field(
        default_factory=lambda: TranscriptState(prompt_messages=[PromptMessage(prompt="goal")]), alias="thread"
    )
    invalid_reply_count: int = Field(default=0, alias="faults")  # consecutive replies only
    rejected_answer_count: int = Field(default=0, alias="rejected")
    # The digests of recent calls with their results, and the number of consecutive rounds that only repeated them.
    recent_digests: list[str] = Field(default_factory=list, alias="recent")
    repeated_round_count: int = Field(default=0, alias="stale")
    # The action key of each tool's latest successful call, by tool name.
    successful_calls: dict[str, str] = Field(default_factory=dict, alias="worked")
    last_round_digests: list[str] = Field(default_factory=list, alias="round")
    # The digests of the writes that are refused because two consecutive rounds made them with the same results.
    refused_write_digests: list[str] = Field(default_factory=list, alias="looping")
    reply_preview: str = Field(default="", alias="gist")  # the start of the latest reply, or its digest
    is_preview_truncated: bool = Field(default=False, alias="gist_is_cut")

    @property
    def is_looping(self) -> bool:
        """Whether the model repeated its calls after it was warned."""
        return self.repeated_round_count > _MAX_REPEATED_ROUNDS

    def clear_write_cycles(self) -> None:
        """Allow the writes that were refused as repetitions."""
        self.last_round_digests = []
        self.refused_write_digests = []


async def run(ctx: Engine, state: ReactState, *, checkpoints: bool = True, checked: bool = True) -> TaskOutcome:
    """Run the loop until the model answers, transfers the request or reaches a limit.

    Args:
        ctx: The task's engine.
        state: The loop's state, which is updated in place.
        checkpoints: Allow continue-as-new between rounds.
        checked: Apply the agent's checks to a final answer.
    """
    transcript = state.transcript
    checks_answer = checked and transcript.mode.is_final
    while True:
        if checkpoints:
            ctx.checkpoint()
        if ctx.get_unseen_steering(transcript):  # the user may be requesting the same write again
            state.clear_write_cycles()

        final_call_reason = "repetition" if state.is_looping else None
        reply = await ctx.call_model(transcript, final_call_reason=final_call_reason, runs_quick_reads=True)
        answer_key = transcript.window.head if reply.text else ctx.task.latest_text_key

        if reply.limit:
            outcome: TaskOutcome | None = TaskOutcome.from_limit(reply.limit, answer_key)
        elif reply.fault:
            outcome = _handle_invalid_reply(state, reply.fault, answer_key)
        else:
            _record_valid_reply(state, reply)
            if reply.calls:
                outcome = await _execute_round(ctx, state, reply)
            else:
                outcome = await _handle_answer(ctx, state, answer_key, checks_answer=checks_answer)
        if outcome:
            return outcome


def _handle_invalid_reply(state: ReactState, fault: str, answer_key: str | None) -> TaskOutcome | None:
    """Count an invalid reply. Return an outcome if no retry remains."""
    # These need no retry: the next call asks the model to continue, or asks only for the answer.
    if fault in ("unfinished", "declined"):
        return None
    state.invalid_reply_count += 1
    if state.invalid_reply_count <= MAX_REPLY_RETRIES and not state.is_looping:
        return None
    return TaskOutcome(status="exhausted", reason=f"Out of retries: {_FAULT_DESCRIPTIONS[fault]}.", answer=answer_key)


def _record_valid_reply(state: ReactState, reply: ModelCallResult) -> None:
    state.invalid_reply_count = 0
    state.reply_preview = reply.digest or reply.text
    state.is_preview_truncated = bool(reply.is_truncated)


async def _execute_round(ctx: Engine, state: ReactState, reply: ModelCallResult) -> TaskOutcome | None:
    """Execute the tool calls of `reply`. Return an outcome only if one of them transferred the request."""
    transcript = state.transcript
    outcomes = await ctx.execute_tool_calls(transcript, reply)
    results = zip(reply.calls, outcomes, transcript.results, strict=True)
    succeeded = [(call, key) for call, outcome, key in results if outcome.status == "succeeded"]

    transfer_call = next((call for call, _ in succeeded if call.transfer), None)
    if transfer_call and (transfer_outcome := await transfer(ctx, transcript, transfer_call)):
        return transfer_outcome

    state.successful_calls |= {call.tool: key for call, key in succeeded}
    _track_repetition(state, reply.calls, outcomes)
    if state.repeated_round_count == _MAX_REPEATED_ROUNDS:
        transcript.add_prompt("repeating")
        await add_reflection_advice(ctx, transcript, "repetition")
    elif errors := [outcome.text for outcome in outcomes if outcome.status == "failed"]:
        await add_reflection_advice(ctx, transcript, "failure", errors[0])
    await review_progress(ctx, transcript)
    return None


async def _handle_answer(
    ctx: Engine, state: ReactState, answer_key: str | None, *, checks_answer: bool
) -> TaskOutcome | None:
    """Return the loop's outcome, or None if the model must correct the answer or read new steering."""
    transcript = state.transcript
    if checks_answer and answer_key and (fault := await check_answer(ctx, transcript, answer_key, is_validated=True)):
        state.rejected_answer_count += 1
        if state.rejected_answer_count > MAX_REPLY_RETRIES:
            return TaskOutcome(status="exhausted", reason=f"Out of retries: a check failed: {fault}", answer=answer_key)
        await add_reflection_advice(ctx, transcript, "off_target", fault)
        return None
    return None if ctx.get_unseen_steering(transcript) else TaskOutcome(answer=answer_key)


def _track_repetition(state: ReactState, calls: list[ToolCallSummary], outcomes: list[CallOutcome]) -> None:
    """Compare a round with the recent ones, and update the repetition fields of `state`."""
    digests = [call.digest + outcome.digest for call, outcome in zip(calls, outcomes, strict=True)]
    has_refused_write = any(call.digest in state.refused_write_digests for call in calls)
    if has_refused_write or set(digests) <= set(state.recent_digests):
        state.repeated_round_count += 1
    else:
        state.repeated_round_count = 0
    if versioning.detects_call_cycles():
        _update_refused_writes(state, calls, outcomes, digests)
    state.recent_digests = [*state.recent_digests[-4:], *digests][-50:]
    if any(outcome.has_slept for outcome in outcomes):  # a call that is repeated after a sleep is polling
        state.recent_digests = []
        state.repeated_round_count = 0
        state.clear_write_cycles()


def _update_refused_writes(
    state: ReactState, calls: list[ToolCallSummary], outcomes: list[CallOutcome], digests: list[str]
) -> None:
    """Refuse the writes of a round that equals the previous one, for as long as the model keeps making them."""
    repeats_last_round = sorted(digests) == state.last_round_digests
    state.refused_write_digests = [
        call.digest
        for call, outcome in zip(calls, outcomes, strict=True)
        if call.may_write
        and (call.digest in state.refused_write_digests or (repeats_last_round and outcome.status == "succeeded"))
    ]
    state.last_round_digests = sorted(digests)
