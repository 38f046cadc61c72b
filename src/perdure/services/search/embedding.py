"""Text embeddings, computed by a local model or by a provider's API."""

import asyncio
import math
import os
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import tenacity
from numpy.typing import NDArray

from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.hub_client import limit_hub_timeouts
from perdure.core.utils.optional_dependencies import require_embedder, require_stemmer
from perdure.core.utils.text import count_bytes, describe_error, format_nearest_names, make_preview, replace_surrogates
from perdure.services.search.billing import Payer, record_embedding_call, reserve_quota
from perdure.store.ledger import Ledger
from perdure.store.quotas import Amount, QuotaStore

if TYPE_CHECKING:
    import fastembed

    from perdure.services.providers import embeddings
else:
    embeddings = lazy.import_lazily("perdure.services.providers.embeddings")
    fastembed = lazy.import_lazily("fastembed")

Vectors = NDArray[np.float32]
EmbeddingPurpose = Literal["query", "document"]

SEARCH_TIMEOUT_SECONDS = 300  # the first search may have to download the embedding model

_BATCH_SIZE = 64
_SPECIAL_TOKENS_PER_TEXT = 2
# Texts are truncated to a length that providers accept even in Chinese. Keyword search still indexes the full text.
_MAX_TEXT_CHARS = 4000

_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=4)
# How long one call retries in this process, without and with a Retry-After from the provider.
_RETRY_TIMEOUT_SECONDS = 15
_RETRY_AFTER_TIMEOUT_SECONDS = 75
# Two failures belong to different outages if they are further apart than this, not counting a Retry-After delay.
_OUTAGE_GAP_SECONDS = 180

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"  # not in fastembed's list, so it is registered as a custom model
_model_load_lock = threading.Lock()


class _ProviderResult(NamedTuple):
    vectors: Vectors
    token_count: int
    cost_usd: float | None
    started_at: datetime


class Embedder:
    """Converts texts to unit vectors. The model or the provider's client is loaded on first use."""

    def __init__(self, settings: Settings, ledger: Ledger, quotas: QuotaStore) -> None:
        self.name = settings.embedder
        self._ledger = ledger
        self._quotas = quotas
        self._cache_directory = settings.cache / "embedders"
        self._provider: embeddings.ProviderEmbedder | None = None
        self._outage_tracker = _OutageTracker(self.name, settings.model_retry_seconds)

    async def embed(self, texts: Sequence[str], payer: Payer, purpose: EmbeddingPurpose = "document") -> Vectors:
        """Return a matrix with one unit vector for each of `texts`, which must not be empty.

        Raises:
            UnavailableError: The provider is down, and the caller should retry later.
            PerdureError: The embedder is misconfigured, or its outage has outlasted `PERDURE_MODEL_RETRY_SECONDS`.
        """
        # Every write and search embeds first, so these checks run before anything is billed or stored.
        require_stemmer("Storing or searching memories and knowledge")
        require_embedder(self.name)

        # A batch is padded to its longest text, so texts of similar length are batched together.
        indexes_by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vector_batches = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch_indexes = indexes_by_length[start : start + _BATCH_SIZE]
            batch_texts = [replace_surrogates(texts[index][:_MAX_TEXT_CHARS]) for index in batch_indexes]
            if self.name.startswith("local:"):
                vector_batches.append(await asyncio.to_thread(self._embed_locally, batch_texts, purpose))
            else:
                vector_batches.append(await self._embed_remotely(batch_texts, payer, purpose))

        vectors = np.concatenate(vector_batches)[np.argsort(indexes_by_length)]
        unit_vectors: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return unit_vectors

    def _embed_locally(self, texts: list[str], purpose: EmbeddingPurpose) -> Vectors:
        with _model_load_lock:
            model = _load_local_model(self.name.removeprefix("local:"), self._cache_directory)
        embed_texts = model.query_embed if purpose == "query" else model.passage_embed
        return np.array(list(embed_texts(texts)), dtype=np.float32)

    async def _embed_remotely(self, texts: list[str], payer: Payer, purpose: EmbeddingPurpose) -> Vectors:
        """Call the provider, retry through a short outage, and record the cost.

        A longer outage raises `UnavailableError`, so that Temporal retries the step.
        """
        retrier = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=_compute_retry_delay,
            stop=_exceeds_retry_timeout,
            reraise=True,
        )
        result: _ProviderResult = await retrier(self._attempt_request, texts, payer, purpose)
        self._outage_tracker.record_success()
        await record_embedding_call(
            self._ledger, self.name, payer, result.token_count, result.cost_usd, result.started_at
        )
        return result.vectors

    async def _attempt_request(self, texts: list[str], payer: Payer, purpose: EmbeddingPurpose) -> _ProviderResult:
        started_at = get_utc_now()
        max_tokens = sum(count_bytes(text) + _SPECIAL_TOKENS_PER_TEXT for text in texts)
        try:
            provider = await self._get_provider()
            async with reserve_quota(self._quotas, self.name, payer, max_tokens, provider.estimate_cost) as reservation:
                with self._translate_provider_errors():
                    response = await provider.embed(texts, purpose)
                    vectors = _validate_vectors(response.vectors, expected_count=len(texts))
                reservation.used_amount = Amount(response.tokens, response.cost_usd or 0)
        except UnavailableError as error:
            raise self._outage_tracker.record_failure(error) from None
        return _ProviderResult(vectors, response.tokens, response.cost_usd, started_at)

    async def _get_provider(self) -> embeddings.ProviderEmbedder:
        if not self._provider:
            with self._translate_provider_errors():
                # The lambda moves the slow lazy import into the thread too.
                self._provider = await asyncio.to_thread(lambda: embeddings.ProviderEmbedder(self.name))
        return self._provider

    @contextmanager
    def _translate_provider_errors(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError:
            raise
        except Exception as error:  # each provider's SDK has its own exception classes
            raise PerdureError(
                f"The embedder {self.name} failed: {make_preview(describe_error(error), 300)}. Check PERDURE_EMBEDDER "
                "(local:MODEL or PROVIDER:MODEL), and the provider's key and address."
            ) from None


class _OutageTracker:
    """Limits retries to `max_outage_seconds`, counted from an outage's first failure in this process.

    The state outlives a single call, so the limit also covers Temporal's retries of the step.
    """

    def __init__(self, embedder_name: str, max_outage_seconds: float) -> None:
        self._embedder_name = embedder_name
        self._max_outage_seconds = max_outage_seconds
        # Both times are on the monotonic clock.
        self._first_failure_time = -math.inf
        self._last_failure_time = -math.inf
        self._last_retry_after: float | None = None

    def record_success(self) -> None:
        self._last_failure_time = -math.inf

    def record_failure(self, error: UnavailableError) -> PerdureError:
        """Return the error to raise, which is retryable until the outage reaches its limit."""
        failure_time = time.monotonic()
        is_new_outage = failure_time - self._last_failure_time > _OUTAGE_GAP_SECONDS + (self._last_retry_after or 0)
        if is_new_outage:
            self._first_failure_time = failure_time
        self._last_failure_time = failure_time

        remaining_seconds = self._max_outage_seconds - (failure_time - self._first_failure_time)
        self._last_retry_after = error.retry_after and min(error.retry_after, remaining_seconds)
        message = f"The embedder {self._embedder_name} is failing ({error}). Check PERDURE_EMBEDDER's provider."
        if remaining_seconds <= 0:
            return PerdureError(message)
        return UnavailableError(message, self._last_retry_after)


def _get_retry_after(retry_state: tenacity.RetryCallState) -> float:
    """Return the delay in seconds that the provider requested after the last attempt, or 0."""
    error = retry_state.outcome.exception() if retry_state.outcome else None
    return (error.retry_after or 0) if isinstance(error, UnavailableError) else 0


def _compute_retry_delay(retry_state: tenacity.RetryCallState) -> float:
    return max(_get_retry_after(retry_state), _BACKOFF(retry_state) * random.uniform(0.8, 1.2))


def _exceeds_retry_timeout(retry_state: tenacity.RetryCallState) -> bool:
    timeout_seconds = _RETRY_AFTER_TIMEOUT_SECONDS if _get_retry_after(retry_state) else _RETRY_TIMEOUT_SECONDS
    return tenacity.stop_before_delay(timeout_seconds)(retry_state)


def _validate_vectors(rows: Sequence[Sequence[float]], expected_count: int) -> Vectors:
    vectors = np.array(rows, np.float32)
    if vectors.ndim != 2 or len(vectors) != expected_count or not np.isfinite(vectors).all():
        raise ValueError("the response does not contain one vector for each text")
    return vectors


@cache
def _load_local_model(model_name: str, cache_directory: Path) -> fastembed.TextEmbedding:
    supported_names = [description["model"] for description in fastembed.TextEmbedding.list_supported_models()]
    if model_name.lower() not in map(str.lower, supported_names):
        if model_name != _DEFAULT_MODEL:
            raise PerdureError(
                f"PERDURE_EMBEDDER names {model_name!r}, which fastembed does not support. "
                f"The nearest are: {format_nearest_names(model_name, supported_names, 5)}."
            )
        _register_default_model()

    # Use at most half of the cores. The worker needs the rest, and ONNX's idle threads busy-wait.
    thread_count = min(4, max(1, (os.cpu_count() or 1) // 2))
    try:
        limit_hub_timeouts()
        return fastembed.TextEmbedding(model_name, cache_dir=str(cache_directory), threads=thread_count)
    except Exception as error:  # fastembed, the Hugging Face client and ONNX have no common exception class
        raise PerdureError(
            f"Cannot load the embedding model {model_name}: {make_preview(describe_error(error), 300)} "
            f"Its first use downloads it from Hugging Face into {cache_directory}. "
            "Check the connection and that directory, or set PERDURE_EMBEDDER."
        ) from None


def _register_default_model() -> None:
    model_description = fastembed.common.model_description
    fastembed.TextEmbedding.add_custom_model(
        _DEFAULT_MODEL,
        pooling=model_description.PoolingType.MEAN,
        normalization=True,
        sources=model_description.ModelSource(hf=_DEFAULT_MODEL),
        dim=384,
    )
