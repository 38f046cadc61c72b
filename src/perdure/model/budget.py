"""Budget arithmetic: fit a call to the remaining budget and quota before it is sent, and compute its usage after."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from perdure.core.payloads.base import UsageCeiling
from perdure.core.payloads.contract import Budget, Usage
from perdure.core.payloads.names import QUOTA_LIMIT
from perdure.core.payloads.steps import ModelCallRequest
from perdure.core.utils.text import count_bytes
from perdure.model import compaction
from perdure.model.prompt import BYTES_PER_TOKEN, Prompt
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.prices import ServiceTier
from perdure.store.quotas import Amount

_MIN_STEP_TOKENS = 64  # the lowest `max_tokens` of an ordinary step
_MIN_REPLY_TOKENS = 16  # no call is made with a lower `max_tokens`
_LAST_STEP_TOKENS = 256  # the tokens that the last step adds to the prompt
_MIN_HISTORY_BYTES = 1000
_MIN_RATE = 1e-18  # replaces a price of zero in a divisor
_COST_TOLERANCE_USD = 1e-9


@dataclass(frozen=True)
class BudgetExhausted:
    """Not even a final answer fits. `limit_name` is "steps", "tokens", "cost_usd" or the name of the quota limit."""

    limit_name: str


@dataclass(frozen=True)
class CallSize:
    """The inputs that determine the maximum usage of a call."""

    prompt: Prompt
    max_tokens: int
    tiers: list[ServiceTier]  # the service tiers in which the provider may serve the call
    middleware_tokens: int  # the most tokens that middleware adds to the prompt

    @property
    def max_input_tokens(self) -> int:
        """An upper bound on the input tokens, including those that middleware adds."""
        return self.prompt.max_input_tokens + self.middleware_tokens

    def get_token_prices(self) -> tuple[float, float]:
        """Return the highest possible prices of one input token and one output token, in USD."""
        # Prices can rise with the prompt's length, and a cache write can cost more than uncached input.
        input_tokens = self.prompt.max_input_tokens
        estimate_cost = partial(self.prompt.endpoint.prices.estimate_cost, tiers=self.tiers)
        input_cost = estimate_cost(RequestUsage(input_tokens=input_tokens)) or 0
        cache_write_cost = estimate_cost(RequestUsage(input_tokens=input_tokens, cache_write_tokens=input_tokens)) or 0
        total_cost = estimate_cost(RequestUsage(input_tokens=input_tokens, output_tokens=self.max_tokens)) or 0
        return max(input_cost, cache_write_cost) / input_tokens, (total_cost - input_cost) / self.max_tokens

    def get_max_usage(self) -> Usage:
        """Return the usage of the call if its reply has the maximum length."""
        input_tokens = self.max_input_tokens
        input_price, output_price = self.get_token_prices()
        token_cost = self.prompt.endpoint.prices.estimate_cost(RequestUsage(input_tokens=1), tiers=self.tiers)
        cost_usd = None if token_cost is None else input_tokens * input_price + self.max_tokens * output_price
        return Usage(input_tokens=input_tokens, output_tokens=self.max_tokens, cost_usd=cost_usd)


@dataclass(frozen=True)
class _Limit:
    """The remainder of one limit, and the amount of it that one input token and one output token consume."""

    name: str
    remaining: float
    input_rate: float = 1
    output_rate: float = 1

    def get_last_call_allowance(self, input_tokens: int) -> float:
        """Return how many tokens a call may write if no call follows it."""
        return (self.remaining - input_tokens * self.input_rate) / (self.output_rate or _MIN_RATE)

    def get_step_allowance(self, input_tokens: int) -> float:
        """Return how many tokens a call may write and still leave enough for a last call, which reads it all again."""
        input_amount = (2 * input_tokens + _LAST_STEP_TOKENS) * self.input_rate
        spare_amount = self.remaining - input_amount - _MIN_STEP_TOKENS * self.output_rate
        return spare_amount / (self.input_rate + self.output_rate or _MIN_RATE)


def fit_to_budget(
    size: CallSize, request: ModelCallRequest, remaining_quota: Amount | None
) -> CallSize | BudgetExhausted:
    """Reduce `size` until the request's `tokens` and `cost_usd`, and `remaining_quota`, cover the longest reply.

    A call with tools must leave enough for a last call that answers. If it cannot, it becomes that last call.
    """
    limits = _list_limits(size, request, remaining_quota or Amount(math.inf, math.inf))
    if not limits:
        return size
    prompt = size.prompt
    min_step_tokens = min(_MIN_STEP_TOKENS, size.max_tokens)

    if prompt.has_callable_tools:
        allowance, limit_name = _find_tightest_limit(limits, _Limit.get_step_allowance, prompt)
        # Shorten the conversation history before removing the tools.
        while allowance < min_step_tokens and (smaller_prompt := _halve_history(prompt)):
            prompt = smaller_prompt
            allowance, limit_name = _find_tightest_limit(limits, _Limit.get_step_allowance, prompt)
        if allowance >= min_step_tokens:
            return replace(size, prompt=prompt, max_tokens=int(min(allowance, size.max_tokens)))
        prompt = prompt.as_last_call(limit_name)

    allowance, limit_name = _find_tightest_limit(limits, _Limit.get_last_call_allowance, prompt)
    while allowance < min_step_tokens and (smaller_prompt := _shrink_last_call(prompt)):
        prompt = smaller_prompt
        allowance, limit_name = _find_tightest_limit(limits, _Limit.get_last_call_allowance, prompt)
    if allowance < min(_MIN_REPLY_TOKENS, size.max_tokens):
        return BudgetExhausted(limit_name)
    return replace(size, prompt=prompt, max_tokens=int(min(allowance, size.max_tokens)))


def _list_limits(size: CallSize, request: ModelCallRequest, remaining_quota: Amount) -> list[_Limit]:
    """Return the finite limits on a call, less the amount that middleware's additions consume."""
    limits = []
    for name, tokens in (("tokens", request.tokens), (QUOTA_LIMIT, remaining_quota.tokens)):
        if tokens is not None and tokens < math.inf:
            limits.append(_Limit(name, tokens - size.middleware_tokens))
    for name, cost_usd in (("cost_usd", request.cost_usd), (QUOTA_LIMIT, remaining_quota.cost_usd)):
        if cost_usd is not None and cost_usd < math.inf:
            input_price, output_price = size.get_token_prices()
            limits.append(_Limit(name, cost_usd - size.middleware_tokens * input_price, input_price, output_price))
    return limits


def _find_tightest_limit(
    limits: list[_Limit], get_allowance: Callable[[_Limit, int], float], prompt: Prompt
) -> tuple[float, str]:
    """Return the lowest allowance of output tokens, and the name of the limit that sets it."""
    input_tokens = prompt.max_input_tokens
    return min((get_allowance(limit, input_tokens), limit.name) for limit in limits)


def _halve_history(prompt: Prompt) -> Prompt | None:
    """Return `prompt` with half its conversation history. This is possible only at the first call of a thread."""
    max_history_bytes = prompt.visible_history.size // 2
    if prompt.transcript.entries or not _MIN_HISTORY_BYTES <= max_history_bytes < prompt.max_history_bytes:
        return None
    return replace(prompt, max_history_bytes=max_history_bytes)


def _shrink_last_call(prompt: Prompt) -> Prompt | None:
    """Return `prompt` compacted by a third, or else without its tool definitions. Return None if neither applies."""
    compacted_prompt = compaction.shrink_prompt(prompt, prompt.size * 2 // 3)
    if compacted_prompt.size < prompt.size:
        return compacted_prompt
    return replace(prompt, calls_as_text=True) if prompt.declares_disabled_tools else None


class QuotaClaim:
    """Computes the amount that a call reserves. If the quota has shrunk since fitting, it lowers `max_tokens`."""

    def __init__(self, size: CallSize) -> None:
        self.max_tokens = size.max_tokens
        self._fitted_max_tokens = size.max_tokens
        self._input_tokens = size.max_input_tokens
        self._input_price, self._output_price = size.get_token_prices()

    def __call__(self, remaining_quota: Amount) -> Amount:
        """Set `max_tokens` to what `remaining_quota` allows, and return the amount to reserve."""
        limits = (
            _Limit(QUOTA_LIMIT, remaining_quota.tokens),
            _Limit(QUOTA_LIMIT, remaining_quota.cost_usd, self._input_price, self._output_price),
        )
        allowance = min(limit.get_last_call_allowance(self._input_tokens) for limit in limits)
        self.max_tokens = int(min(self._fitted_max_tokens, max(allowance, _LAST_STEP_TOKENS)))

        cost_usd = self._input_tokens * self._input_price + self.max_tokens * self._output_price
        # A rounding error must not reject a call that was fitted to exactly the remaining amount.
        if cost_usd <= remaining_quota.cost_usd + _COST_TOLERANCE_USD:
            cost_usd = min(cost_usd, remaining_quota.cost_usd)
        return Amount(self._input_tokens + self.max_tokens, cost_usd)


def compute_usage(prompt: Prompt, response: ModelResponse, requested_tier: ServiceTier) -> Usage:
    """Return the tokens and cost of a call. A count that the server omitted is estimated, so that budgets apply."""
    usage = copy(response.usage)
    usage.unmeasured_requests = 0
    usage.input_tokens = usage.input_tokens or prompt.size // BYTES_PER_TOKEN
    # An interrupted stream has reported at most the first of its output tokens.
    if not usage.output_tokens or response.state == "incomplete":
        contents = [getattr(part, "content", None) or getattr(part, "args", "") for part in response.parts]
        output_bytes = sum(count_bytes(str(content)) for content in contents)
        usage.output_tokens = max(usage.output_tokens or 0, math.ceil(output_bytes / BYTES_PER_TOKEN))
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost_usd=prompt.endpoint.prices.compute_cost(replace(response, usage=usage), requested_tier),
        cached_tokens=usage.cache_read_tokens or 0,
    )


def find_exceeded_limit(request: ModelCallRequest, usage: Usage) -> str | None:
    """Return the name of a limit of `request` that `usage` exceeds, or None."""
    if request.tokens is not None and usage.input_tokens + usage.output_tokens > request.tokens:
        return "tokens"
    if request.cost_usd is not None and (usage.cost_usd or 0) > request.cost_usd:
        return "cost_usd"
    return None


async def limit_to_unspent_budget(
    runtime: Runtime, task: RunningTask, request: ModelCallRequest
) -> ModelCallRequest | BudgetExhausted:
    """Limit a call of a rerun to the part of the task's budget, and of its root's, that the ledger shows as unspent.

    After a workflow reset or retry, the workflow counts a recorded call only when a branch reaches it again. Until
    then, another branch would treat that call's usage as unspent.
    """
    if request.ceiling is None:
        return request
    limited_request = await _limit_to_ceiling(runtime, task, request, request.ceiling)
    if isinstance(limited_request, BudgetExhausted) or not task.record.parent:
        return limited_request

    # A member's share depends on the order in which other members finish, so it can be larger than in the first run.
    root_task = await runtime.get_task(task.record.root)
    budget = root_task.spec.task_settings.budget.restrict_to(Budget(**root_task.record.budget or {}))
    root_ceiling = UsageCeiling(steps=budget.steps, tokens=budget.tokens, cost_usd=budget.cost_usd)
    return await _limit_to_ceiling(runtime, root_task, limited_request, root_ceiling)


async def _limit_to_ceiling(
    runtime: Runtime, task: RunningTask, request: ModelCallRequest, ceiling: UsageCeiling
) -> ModelCallRequest | BudgetExhausted:
    usage = await runtime.tasks.get_usage_until_answer(task.record)
    limited_request = request.model_copy()
    if ceiling.steps is not None:
        remaining_steps = ceiling.steps - usage.steps
        if remaining_steps <= 0:
            return BudgetExhausted("steps")
        if remaining_steps == 1:
            limited_request.last_call_reason = request.last_call_reason or "steps"
    if ceiling.tokens is not None:
        remaining_tokens = max(0, ceiling.tokens - usage.input_tokens - usage.output_tokens)
        limited_request.tokens = remaining_tokens if request.tokens is None else min(request.tokens, remaining_tokens)
    if ceiling.cost_usd is not None:
        remaining_cost = max(0, ceiling.cost_usd - (usage.cost_usd or 0))
        limited_request.cost_usd = remaining_cost if request.cost_usd is None else min(request.cost_usd, remaining_cost)
    return limited_request
