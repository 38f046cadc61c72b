"""The cost of a model call, from the app's declared price, the provider's reported cost, or the published price."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_ai import models
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

# The service options that change the price of a call, such as {"service_tier": "priority"}.
ServiceTier = dict[str, str]
_MINIMAL_USAGE = RequestUsage(input_tokens=1, output_tokens=1)


class _CacheRatios(NamedTuple):
    """The prices of a cache read and a cache write, as multiples of the input price. They are 1 if unpublished."""

    read: float
    write: float


def get_requested_tier(settings: Mapping[str, Any]) -> ServiceTier:
    """Return the service tier that an agent's `model_settings` request."""
    extra_body = settings.get("extra_body")
    if not isinstance(extra_body, dict):
        extra_body = {}
    tier = {
        "service_tier": extra_body.get("service_tier")
        or settings.get("openai_service_tier")
        or settings.get("service_tier"),
        "speed": extra_body.get("speed") or settings.get("anthropic_speed"),
    }
    return {name: value for name, value in tier.items() if isinstance(value, str)}


def get_served_tier(response: ModelResponse) -> ServiceTier:
    """Return the service tier in which the provider reports that it served `response`."""
    details = response.provider_details or {}
    return {name: details[name] for name in ("service_tier", "speed") if isinstance(details.get(name), str)}


@dataclass(frozen=True)
class ModelPricing:
    """Prices the calls to one model. `declared_price` is the `price` of its `Model`, in USD per million tokens."""

    model: models.Model
    declared_price: tuple[float, ...] | None
    is_local: bool
    # Served models that have no published price. A failed lookup is slow, because it tries every listed model.
    _unpriced_model_names: set[str | None] = field(default_factory=set)

    @cached_property
    def is_known(self) -> bool:
        """Whether the model has a declared or published price."""
        return self.estimate_cost(_MINIMAL_USAGE, []) is not None

    def estimate_cost(self, usage: RequestUsage, tiers: list[ServiceTier]) -> float | None:
        """Return the highest cost of `usage` in the standard tier or in any of `tiers`, or None if it is unknown."""
        response = self._create_empty_response(usage)
        costs = [self._price_response(replace(response, provider_details=tier)) for tier in [{}, *filter(None, tiers)]]
        return max((cost for cost in costs if cost is not None), default=None)

    def compute_cost(self, response: ModelResponse, requested_tier: ServiceTier) -> float | None:
        """Return the cost of `response` for the model and tier that served it, or None if it is unknown.

        If the server reports no service tier, `requested_tier` is assumed.
        """
        if response.usage.cost is not None and not self.declared_price:
            return float(response.usage.cost)
        if response.model_name in self._unpriced_model_names:
            return None
        # Anthropic names the speed only when it was fast, so the requested one is not assumed.
        assumed_tier = {name: value for name, value in requested_tier.items() if name == "service_tier"}
        served_response = replace(
            response,
            provider_details=assumed_tier | (response.provider_details or {}),
            provider_name=response.provider_name or self.model.system,
            provider_url=response.provider_url or self.model.base_url,
        )
        cost = self._price_response(served_response)
        if cost is None and served_response.model_name != self.model.model_name:
            cost = self._price_response(replace(served_response, model_name=self.model.model_name))
        if (
            cost is None
            and not self.is_known
            and self._price_response(replace(served_response, usage=_MINIMAL_USAGE)) is None
        ):
            self._unpriced_model_names.add(response.model_name)
        return cost

    def _price_response(self, response: ModelResponse) -> float | None:
        if not self.declared_price:
            return self._get_published_cost(response)
        input_price, output_price, *cache_prices = self.declared_price
        usage = response.usage
        cache_read_tokens = usage.cache_read_tokens or 0
        cache_write_tokens = usage.cache_write_tokens or 0
        uncached_tokens = usage.input_tokens - cache_read_tokens - cache_write_tokens

        cost = uncached_tokens * input_price + usage.output_tokens * output_price
        if cache_read_tokens:
            cost += cache_read_tokens * (cache_prices[0] if cache_prices else input_price * self._cache_ratios.read)
        if cache_write_tokens:
            cost += cache_write_tokens * input_price * self._cache_ratios.write
        return cost / 1e6

    @cached_property
    def _cache_ratios(self) -> _CacheRatios:
        def get_cost(**cache_counts: Any) -> float | None:
            return self._get_published_cost(
                self._create_empty_response(RequestUsage(input_tokens=1000, **cache_counts))
            )

        uncached_cost = get_cost()
        read_cost = get_cost(cache_read_tokens=1000)
        write_cost = get_cost(cache_write_tokens=1000)
        if uncached_cost and read_cost and write_cost:
            return _CacheRatios(read_cost / uncached_cost, write_cost / uncached_cost)
        return _CacheRatios(1, 1)

    @property
    def has_cache_discount(self) -> bool:
        """Whether cached input is known to be cheaper than uncached input."""
        input_price, _, *cache_prices = self.declared_price or (0, 0)
        return cache_prices[0] < input_price if cache_prices else self._cache_ratios.read < 1

    def _create_empty_response(self, usage: RequestUsage) -> ModelResponse:
        model = self.model
        return ModelResponse(
            [], usage=usage, model_name=model.model_name, provider_name=model.system, provider_url=model.base_url
        )

    def _get_published_cost(self, response: ModelResponse) -> float | None:
        if not self.is_local:
            with suppress(LookupError, ValueError):
                return float(response.cost().total_price)
        return None
