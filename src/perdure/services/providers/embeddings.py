"""A provider's embedding model. It follows the same rules for credentials and errors as a chat model."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic_ai import Embedder
from pydantic_ai.embeddings import EmbeddingResult, infer_embedding_model
from pydantic_ai.usage import RequestUsage

from perdure.core.errors import UnavailableError
from perdure.core.utils.text import count_bytes
from perdure.services.providers.clients import create_provider
from perdure.services.providers.errors import diagnose_error

_TIMEOUT_SECONDS = 60


class EmbeddingBatch(NamedTuple):
    """The vectors and the usage of one request. `cost_usd` is None if the price is unknown."""

    vectors: Sequence[Sequence[float]]
    tokens: int
    cost_usd: float | None


class ProviderEmbedder:
    """A client for the embedding model with the given `provider:model` name."""

    def __init__(self, name: str) -> None:
        self._embedder = Embedder(infer_embedding_model(name, provider_factory=create_provider))

    def estimate_cost(self, tokens: int) -> float | None:
        """Return the published price of `tokens` input tokens in USD, or None if there is none."""
        model: Any = self._embedder.model
        usage = RequestUsage(input_tokens=tokens)
        return _compute_cost(
            EmbeddingResult(
                [], inputs=[], input_type="query", model_name=model.model_name, provider_name=model.system, usage=usage
            )
        )

    async def embed(self, texts: list[str], purpose: Literal["query", "document"]) -> EmbeddingBatch:
        """Send one request.

        Raises:
            UnavailableError: The provider has an outage. Other errors of its SDK propagate unchanged.
        """
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                result = await self._embedder.embed(texts, input_type=purpose)
        except TimeoutError:
            raise UnavailableError(f"no reply within {_TIMEOUT_SECONDS} s") from None
        except Exception as error:
            diagnosis = diagnose_error(error)
            if diagnosis.category in ("outage", "unreachable"):
                raise UnavailableError(diagnosis.cause, diagnosis.retry_after) from None
            raise
        # As for a chat model, a count that the server leaves out is estimated.
        result.usage.input_tokens = result.usage.input_tokens or sum(map(count_bytes, texts)) // 3
        return EmbeddingBatch(result.embeddings, result.usage.input_tokens, _compute_cost(result))


def _compute_cost(result: EmbeddingResult) -> float | None:
    with suppress(LookupError, ValueError):
        return float(result.cost().total_price)
    return None
