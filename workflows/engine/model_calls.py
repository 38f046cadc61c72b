"""Model calls, each within what is left of the budget."""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.core.payloads.base import StructuredOutput
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.names import QUOTA_LIMIT
from perdure.core.payloads.operations import CALL_MODEL, SETTLE_MODEL_CALL
from perdure.core.payloads.steps import CallMode, ModelCallRequest, ModelCallResult, PromptMessage, TranscriptWindow
from perdure.core.utils.text import make_preview
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError, Share
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.member_budgets import BudgetExtensions
from perdure.workflows.engine.scheduling import run_shielded, schedule
from perdure.workflows.engine.state import TranscriptState

# A branch's call first reserves only an eighth of the tokens and cost that are left, so others can run beside it.
_BUDGET_PARTS = 8


class ModelCalls:
    """Schedules a task's model calls, and reserves budget for each."""

    def __init__(self, ctx: TaskContext, extensions: BudgetExtensions) -> None:
        self._ctx = ctx
        self._extensions = extensions
        self._in_flight = 0
        self._whole_budget = asyncio.Lock()

    async def call_model(
        self, transcript: TranscriptState, *, final_call_reason: str | None = None, runs_quick_reads: bool = False
    ) -> ModelCallResult:
        """Make one model call, and advance `transcript` past it.

        Args:
            transcript: Supplies the new tool results and prompt messages.
            final_call_reason: If set, the model must answer without tools, for this reason.
            runs_quick_reads: Run the reply's quick reads in the same activity. The caller must execute the other calls.

        Raises:
            BudgetExhaustedError: The budget allows no further call.
        """
        while self._is_last_step() and await self._extensions.request("steps"):
            pass
        steering = self._ctx.get_unseen_steering(transcript)
        transcript.prompt_messages += [
            PromptMessage(prompt="steer", values={"text": text}, is_pinned=True) for text in steering
        ]
        transcript.steering_offset = self._ctx.task.steering_count
        transcript.user_message_count = self._ctx.task.user_message_count
        fields: dict[str, Any] = {
            "result_keys": transcript.results,
            "prompt_messages": transcript.prompt_messages,
            "mode": transcript.mode,
        }
        # A read's timeout depends on how much of the task's time is left after the model call.
        fields["runs_quick_reads"] = (
            runs_quick_reads and versioning.runs_reads_with_model_call() and self._ctx.task.deadline is None
        )
        fields["is_withheld"] = self._ctx.withholds_text
        purpose = (transcript.mode.purpose or "think").capitalize()
        key, reply = await self._call_within_budget(
            transcript, purpose, last_call_reason=final_call_reason or self._get_final_call_reason(), **fields
        )
        if overflow_count := reply.overflow_count:
            if not self._get_final_call_reason(extra_steps=1):
                summary_key, summary_reply = await self._call_within_budget(
                    transcript, "Summarise the oldest steps", exchanges_to_summarize=overflow_count
                )
                if summary_reply.text:
                    transcript.window = transcript.window.model_copy(update={"summary": summary_key})
            key, reply = await self._call_within_budget(
                transcript,
                purpose,
                last_call_reason=self._get_final_call_reason(),
                summarized_count=overflow_count,
                **fields,
            )
        window = transcript.window
        transcript.window = TranscriptWindow(
            first=window.first or key, head=key, exchange_count=reply.exchange_count, summary=window.summary
        )
        transcript.results = []
        transcript.prompt_messages = []
        transcript.fault = reply.detail or reply.fault
        if reply.text and not reply.fault and not transcript.mode.purpose:
            self._ctx.task.latest_text_key = key
        return reply

    async def request_structured_output[S: StructuredOutput](
        self,
        transcript: TranscriptState,
        purpose: str,
        output_type: type[S],
        *,
        tries: int = 2,
        **validation_context: Any,
    ) -> S | None:
        """Request an `output_type` from the model, without tools. Return None if no reply is valid in `tries` calls.

        After an invalid reply, the next call includes the validation error.
        """
        transcript.mode = CallMode(
            tools="none",
            is_final=False,
            purpose=purpose,
            output_name=output_type.permanent_name,
            validation_context=validation_context,
        )
        for _ in range(tries):
            if not (reply := await self.call_model(transcript)).fault:
                return output_type.model_validate(reply.value)
        return None

    async def _call_within_budget(
        self, transcript: TranscriptState, purpose: str, **fields: Any
    ) -> tuple[str, ModelCallResult]:
        """Make a call within the budget, or raise `BudgetExhaustedError`. Returns the action's key and the reply."""
        request = ModelCallRequest(task="", key="", path="", window=transcript.window, **fields)
        step = self._ctx.build_step(transcript.allocate_path(), request.identity)
        request = request.model_copy(update=step)
        budget = self._ctx.budget.limits
        reply = None
        if not (budget.tokens or budget.cost_usd):
            reply = await self._reserve_and_call(request, purpose)
        elif transcript.path:
            async with self._whole_budget:
                pass  # only wait, so that a call which needs the whole budget goes first
            reply = await self._reserve_and_call(
                request.model_copy(update={"is_partial_budget": True}), purpose, _BUDGET_PARTS
            )
        if reply is None or reply.is_refused:
            # Near a budget's end, calls go one at a time, each with all that is left.
            async with self._whole_budget:
                await workflow.wait_condition(lambda: not self._in_flight)
                reply = await self._call_with_whole_budget(request, purpose, reply)
        if reply.limit and reply.is_refused:
            raise BudgetExhaustedError(reply.limit)
        self._ctx.latest = make_preview(reply.text)
        return request.key, reply

    async def _call_with_whole_budget(
        self, request: ModelCallRequest, purpose: str, refusal: ModelCallResult | None
    ) -> ModelCallResult:
        """Make a call with all the budget that is left. A member requests more rather than shorten its call.

        `refusal` is the result of an earlier try with a part of the budget.
        """
        while self._extensions.can_request("tokens"):
            uncut_request = request.model_copy(update={"is_partial_budget": True})
            if refusal and refusal.usage != Usage():  # the activity reads the failed attempts again, and reports them
                self._ctx.budget.refund(refusal.usage)
                uncut_request.first_run_suffix = ""
            reply = await self._reserve_and_call(uncut_request, purpose)
            if not reply.is_refused:
                return reply
            refusal = reply
            if reply.limit in (QUOTA_LIMIT, "steps") or not await self._extensions.request("tokens"):
                break
        return await self._reserve_and_call(request, purpose)

    async def _reserve_and_call(self, request: ModelCallRequest, purpose: str, parts: int = 1) -> ModelCallResult:
        """Make a call with one of `parts` equal parts of the tokens and cost that are left."""
        remaining = self._ctx.budget.remaining
        is_out_of_steps = remaining.steps == 0
        # In a rerun, branches reach the last steps in another order, so the ledger may have this call even now.
        # This must not depend on `task.rerun`, which is also true while the events before a reset point are replayed.
        if is_out_of_steps and (request.job or not versioning.reuses_recorded_calls_without_budget()):
            raise BudgetExhaustedError("steps")
        share = Share(
            0 if is_out_of_steps else 1,
            remaining.tokens and remaining.tokens // parts,
            remaining.cost_usd and remaining.cost_usd / parts,
        )
        request = request.model_copy(update={"tokens": share.tokens, "cost_usd": share.cost_usd})
        request.recorded_only = is_out_of_steps
        if self._ctx.task.rerun and not request.job:
            request.ceiling = self._ctx.budget.ceiling
        summary = f"{purpose} (step {self._ctx.budget.spent.steps + self._in_flight + 1})"
        if is_out_of_steps:
            summary = f"{purpose} (out of steps; looks for a recorded reply)"
        started_at = workflow.time() - self._ctx.queue.queued_seconds
        self._in_flight += 1
        try:
            with self._ctx.budget.reserve(share):
                reply = await self._run_and_count(
                    request, f"{summary} after {self._ctx.latest}" if self._ctx.latest else summary
                )
        finally:
            self._in_flight -= 1
        self._ctx.task.max_model_call_seconds = max(
            self._ctx.task.max_model_call_seconds, workflow.time() - self._ctx.queue.queued_seconds - started_at
        )
        return reply

    async def _run_and_count(self, request: ModelCallRequest, summary: str) -> ModelCallResult:
        """Run the activity, and add its usage to the task's however it ends."""
        settles_usage = versioning.settles_interrupted_model_calls()
        try:
            reply = await self._ctx.run(CALL_MODEL, request, summary, drain=settles_usage)
        except asyncio.CancelledError:
            if settles_usage:
                await run_shielded(self._count_recorded_usage(request))
            raise
        except ActivityError as error:
            details = error.cause.details if isinstance(error.cause, ApplicationError) else ()
            if details and versioning.counts_failed_model_call_usage():
                self._ctx.budget.spent += Usage(**details[0])  # what the failed attempts were billed
            elif settles_usage:
                await run_shielded(self._count_recorded_usage(request))
            raise
        self._ctx.budget.spent += reply.usage
        return reply

    async def _count_recorded_usage(self, request: ModelCallRequest) -> None:
        recorded = await schedule(SETTLE_MODEL_CALL, request, "Count the usage of a stopped model call", local=True)
        self._ctx.budget.spent += recorded.usage

    def _is_last_step(self) -> bool:
        steps_left = self._ctx.budget.remaining.steps
        return steps_left is not None and steps_left <= 1

    def _get_final_call_reason(self, extra_steps: int = 0) -> str | None:
        """The name of the limit, if any, that leaves room only for an answer once `extra_steps` more steps are taken.

        Tokens and cost are not checked here. The activity checks them, since it knows the prompt's size.
        """
        if (steps := self._ctx.budget.remaining.steps) is not None and steps <= 1 + extra_steps:
            return "steps"
        return "seconds" if self._ctx.is_near_deadline else None
