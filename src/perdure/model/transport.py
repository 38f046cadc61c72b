"""Stage 3 of a model call: wait for the rate limit, reserve quota, send one request, and account for its usage."""

import asyncio
import time
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, replace

from pydantic_ai.messages import ModelResponse, TextPart

from perdure.core.errors import QuotaExhaustedError
from perdure.core.payloads.contract import DEFAULT_PRIORITY, Usage
from perdure.model.budget import QuotaClaim, compute_usage
from perdure.model.context import ModelCallContext
from perdure.model.fitting import FittedPrompt, load_quotas
from perdure.model.prompt import BYTES_PER_TOKEN, Prompt
from perdure.model.request_options import build_request_parameters, build_request_settings
from perdure.runtime.cancellation import raise_if_cancelled
from perdure.services.providers.endpoint import StreamBuffer
from perdure.services.providers.errors import BilledRequestError, PossiblyPermanentError, RequestRejectedError
from perdure.services.providers.prices import get_requested_tier
from perdure.store.model_requests import OpenRequest
from perdure.store.quotas import Amount, Reservation

_MAX_QUOTA_AGE_SECONDS = 0.5
_RECORD_TIMEOUT_SECONDS = 5  # how long a cancelled call waits for its usage to be recorded
_CANCELLATION_CHECK_SECONDS = 4  # a call that has waited longer checks for cancellation before it is sent


@dataclass(frozen=True)
class CompletedRequest:
    """The provider returned a response."""

    prompt: Prompt
    max_tokens: int
    response: ModelResponse
    usage: Usage
    open_request: OpenRequest  # the caller must close it once `usage` is in the ledger


@dataclass(frozen=True)
class QuotaChanged:
    """Other calls have consumed the quota since the prompt was fitted, so it must be fitted again."""


@dataclass(frozen=True)
class RequestRejected:
    """The provider rejected the request, for example because it overflows the context window."""

    error: RequestRejectedError


async def send_prompt(
    context: ModelCallContext, fitted_prompt: FittedPrompt, stream: StreamBuffer | None
) -> CompletedRequest | QuotaChanged | RequestRejected:
    """Send one request.

    Raises:
        PerdureError: The provider failed. If it billed the request, the usage has been recorded.
    """
    runtime = context.runtime
    record = context.task.record
    size = fitted_prompt.size
    priority = record.priority or DEFAULT_PRIORITY
    estimated_tokens = size.prompt.size // BYTES_PER_TOKEN + size.max_tokens

    queued_at = time.monotonic()
    await runtime.rate_limiter.wait_for_capacity(context.endpoint, record.tenant, priority, estimated_tokens)
    quotas = fitted_prompt.quotas
    if time.monotonic() - queued_at > _MAX_QUOTA_AGE_SECONDS:  # An operator may have set a quota to stop queued calls.
        quotas = await load_quotas(context)

    request_key = uuid.uuid4().hex
    claim = QuotaClaim(size) if quotas else None
    reservation_scope = (
        runtime.quotas.reserve_amount(quotas, claim, priority, request_key) if claim else nullcontext(Reservation())
    )
    try:
        async with reservation_scope as reservation:
            await raise_if_cancelled(max_staleness_seconds=_CANCELLATION_CHECK_SECONDS)
            if claim:
                size = replace(size, max_tokens=claim.max_tokens)
            reserved_prompt = replace(fitted_prompt, size=size, quotas=quotas)
            return await _send_request(context, reserved_prompt, request_key, reservation, stream)
    except QuotaExhaustedError:
        return QuotaChanged()
    except RequestRejectedError as error:
        return RequestRejected(error)


async def _send_request(
    context: ModelCallContext,
    fitted_prompt: FittedPrompt,
    request_key: str,
    reservation: Reservation,
    stream: StreamBuffer | None,
) -> CompletedRequest:
    """Send the request, and account for its usage whether it succeeds, fails or is cancelled."""
    attempts = context.attempts
    prompt = fitted_prompt.prompt
    max_tokens = fitted_prompt.size.max_tokens
    model_settings = context.task.spec.model_settings
    settings = build_request_settings(
        prompt,
        model_settings,
        max_tokens,
        timeout_seconds=context.runtime.settings.model_timeout_seconds,
        purpose=context.request.purpose,
        in_conversation=context.task.record.history is not None and not context.request.purpose,
    )
    parameters = build_request_parameters(prompt)

    def charge_usage(response: ModelResponse) -> Usage:
        usage = compute_usage(prompt, response, get_requested_tier(model_settings))
        reservation.used_amount = Amount(usage.input_tokens + usage.output_tokens, usage.cost_usd or 0)
        return usage

    usage_if_lost = _estimate_usage_if_lost(context, fitted_prompt)
    open_request = await attempts.open_request(request_key, context.endpoint.name, usage_if_lost)
    try:
        response = await context.endpoint.send_request(fitted_prompt.messages, settings, parameters, stream)
    except BilledRequestError as failure:
        await attempts.record_failure(open_request, failure.error, charge_usage(failure.response))
        raise failure.error from None
    except PossiblyPermanentError as error:
        await attempts.record_failure(open_request, error, Usage())
        raise
    except asyncio.CancelledError:
        partial_response = ModelResponse([TextPart("".join(stream.text_chunks))] if stream else [])
        # The workflow reads the usage from the ledger as soon as this activity has stopped.
        recording = attempts.record_discarded_request(open_request, charge_usage(partial_response))
        await asyncio.wait([context.runtime.run_in_background(recording)], timeout=_RECORD_TIMEOUT_SECONDS)
        raise
    except Exception:  # The provider did not accept the request, so it is not billed.
        await attempts.close_request(open_request)
        raise
    return CompletedRequest(prompt, max_tokens, response, charge_usage(response), open_request)


def _estimate_usage_if_lost(context: ModelCallContext, fitted_prompt: FittedPrompt) -> Usage:
    """Return the usage to charge if this worker dies before it records the response.

    A budget or quota must hold whatever the model wrote, so under either the request is charged its maximum.
    """
    request = context.request
    if fitted_prompt.quotas or request.tokens is not None or request.cost_usd is not None:
        return fitted_prompt.size.get_max_usage()
    return compute_usage(fitted_prompt.prompt, ModelResponse([]), get_requested_tier(context.task.spec.model_settings))
