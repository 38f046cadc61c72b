"""Stage 2 of a model call: fit the prompt and `max_tokens` to the context window, the budget and the quotas."""

import re
from dataclasses import dataclass, replace
from functools import partial

from pydantic_ai.messages import ModelMessage

from perdure.core.errors import PerdureError
from perdure.core.logging import log_notice
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.model import compaction, files
from perdure.model.budget import BudgetExhausted, CallSize, fit_to_budget
from perdure.model.context import ModelCallContext
from perdure.model.middleware import FilteredRequest
from perdure.model.prompt import BYTES_PER_TOKEN, Prompt
from perdure.services.providers.errors import ContextOverflowError, RequestRejectedError
from perdure.services.providers.prices import get_requested_tier
from perdure.store.quotas import Quota, get_minimum_amount
from perdure.tools import catalog

_TOOL_CHOICE_ERROR = re.compile(r"tool.?choice", re.IGNORECASE)


@dataclass(frozen=True)
class SummaryRequired:
    """The prompt overflows. The workflow must first have the oldest `exchange_count` exchanges summarised."""

    exchange_count: int


@dataclass(frozen=True)
class FilesRejected:
    """The provider rejected a request that contained an image or a PDF."""


@dataclass(frozen=True)
class FittedPrompt:
    """A request that fits all limits and has passed the `before_model` hooks."""

    size: CallSize
    messages: list[ModelMessage]
    quotas: list[Quota]  # the tenant's quotas that apply to the call

    @property
    def prompt(self) -> Prompt:
        """The prompt from which `messages` were built."""
        return self.size.prompt


async def fit_to_window(context: ModelCallContext, prompt: Prompt) -> Prompt | SummaryRequired:
    """Compact `prompt` if it exceeds the context window."""
    if prompt.size <= context.max_prompt_bytes:
        return prompt
    compact = partial(_compact_prompt, context, prompt, context.compacted_prompt_bytes)
    return await run_in_thread_if_long(prompt.size, compact)


class BudgetFitter:
    """Fits the successive requests of one call to the budget and quotas, allowing for the text that middleware adds."""

    def __init__(self, context: ModelCallContext, prompt: Prompt) -> None:
        previous_exchange = prompt.transcript.last_exchange
        context.reply_limit.inherit_limit(previous_exchange, prompt_tokens=prompt.size // BYTES_PER_TOKEN)
        self._context = context
        # The provider may serve this call in the requested tier, or in the tier of the previous call.
        self._tiers = [get_requested_tier(context.task.spec.model_settings), previous_exchange.tier]
        self._middleware_tokens = 0

    async def fit_prompt(self, prompt: Prompt) -> FittedPrompt | BudgetExhausted:
        """Shrink `prompt` and `max_tokens` until the longest possible reply is covered, and run `before_model`."""
        context = self._context
        while True:
            remaining_budget = context.attempts.get_remaining_budget()
            if remaining_budget.cost_usd is not None:
                context.endpoint.require_price("budget.cost_usd")
            quotas = await load_quotas(context)
            remaining_quota = get_minimum_amount([quota.get_remaining() for quota in quotas]) if quotas else None

            full_size = CallSize(prompt, context.reply_limit.max_tokens, self._tiers, self._middleware_tokens)
            size = fit_to_budget(full_size, remaining_budget, remaining_quota)
            if isinstance(size, BudgetExhausted):
                return size
            is_reduced = size.prompt is not prompt or size.max_tokens < context.reply_limit.min_branch_tokens
            if is_reduced and context.request.is_partial_budget:  # The branch will ask again with the whole budget.
                return BudgetExhausted("tokens")

            prompt = size.prompt
            filtered_request = await self._apply_middleware(prompt)
            if filtered_request.added_bytes <= self._middleware_tokens:
                return FittedPrompt(size, filtered_request.messages, quotas)
            self._middleware_tokens = filtered_request.added_bytes  # A byte is at most one token.

    async def _apply_middleware(self, prompt: Prompt) -> FilteredRequest:
        context = self._context
        native_files = {}
        if prompt.sends_native_files:
            native_files = await files.load_native_files(
                context.runtime, context.task, prompt.visible_files, context.endpoint
            )
        tool_names = prompt.tool_names if prompt.may_call_tools else []
        messages = prompt.build_messages(native_files)
        return await context.middleware.filter_request(context.endpoint.name, messages, tool_names)


async def load_quotas(context: ModelCallContext) -> list[Quota]:
    """Return the quotas that apply to the task. A cost quota requires a model with a known price."""
    record = context.task.record
    quotas = await context.runtime.quotas.list_applicable_quotas(record.tenant, record.labels, record.key)
    if any(quota.cost_usd is not None for quota in quotas):
        context.endpoint.require_price("The tenant's quota of dollars")
    return quotas


def adjust_after_rejection(
    context: ModelCallContext, fitted_prompt: FittedPrompt, error: RequestRejectedError
) -> Prompt | SummaryRequired | FilesRejected:
    """Return the prompt to send after the provider has rejected `fitted_prompt`. This may also lower `max_tokens`.

    Raises:
        PerdureError: No adjustment can make the provider accept the request.
    """
    prompt = fitted_prompt.prompt
    if context.reply_limit.lower_after_rejection(error, fitted_prompt.size.max_tokens):
        return prompt

    if isinstance(error, ContextOverflowError):
        compacted_prompt = _compact_prompt(context, prompt, prompt.size // 2)
        if isinstance(compacted_prompt, SummaryRequired) or compacted_prompt.size < prompt.size:
            return compacted_prompt
        if prompt.sends_native_files:
            return FilesRejected()
        raise error

    if prompt.declares_disabled_tools and _TOOL_CHOICE_ERROR.search(error.server_message):
        return replace(prompt, calls_as_text=True)
    if prompt.sends_native_files:
        log_notice("a model refused a file", model=context.endpoint.name, error=str(error))
        return FilesRejected()
    raise PerdureError(str(error))


def _compact_prompt(context: ModelCallContext, prompt: Prompt, max_bytes: int) -> Prompt | SummaryRequired:
    """Shrink `prompt` to `max_bytes`, unless the agent requires a summary of the exchanges that would be dropped."""
    request = context.request
    compacted_prompt = compaction.shrink_prompt(prompt, max_bytes)
    dropped_count = len(prompt.transcript.entries) - len(compacted_prompt.transcript.entries)
    can_summarize = context.task.spec.summarise and not (request.summarized_count or request.last_call_reason)
    if dropped_count and can_summarize:
        return SummaryRequired(dropped_count)

    if compacted_prompt.tools and compacted_prompt.has_clipped_result:
        return compacted_prompt.with_tools(catalog.add_read_result_tool(compacted_prompt.tools))
    return compacted_prompt
