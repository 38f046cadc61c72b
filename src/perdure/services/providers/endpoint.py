"""`Endpoint`: one model at one address. It sends a single request, and converts failures to Perdure's errors."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic_ai import direct, exceptions, models
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.usage import RequestUsage

from perdure.app.file import File
from perdure.app.model import Model
from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.settings import ToolProtocol
from perdure.core.utils.text import compute_digest
from perdure.services.providers.clients import CAPTURED_RESPONSES, is_instance_by_name
from perdure.services.providers.errors import (
    BilledRequestError,
    ContextOverflowError,
    PossiblyPermanentError,
    RequestRejectedError,
    diagnose_error,
)
from perdure.services.providers.prices import ModelPricing

# Non-standard finish reasons of compatible servers, which Pydantic AI treats as a complete reply.
_INTERRUPTED_FINISH_REASONS = {
    "error",
    "abort",
    "aborted",
    "cancelled",
    "network_error",
    "insufficient_system_resource",
}
_TRUNCATED_FINISH_REASONS = {"model_length", "max_tokens", "model_context_window_exceeded"}
_STREAMING_ERROR = re.compile(
    r"(?=.*\bstream(ing|_options)?\b)(^stream|.*(support|verified|allow|permit|disabled|unknown|unrecogni))",
    re.IGNORECASE | re.DOTALL,
)
_CACHE_CONTROL_ERROR = re.compile(r"cache_control|prompt_cache|cachePoint")
_MAX_TOKENS_FIELD_ERROR = re.compile(r"max_tokens .*max_completion_tokens")
# Models that are known to accept files. Pydantic AI's profiles assume that any model does, but some servers silently
# drop an image, and their model then invents its contents.
_IMAGE_AND_PDF_MODELS = re.compile(
    r"claude|gemini|gpt-(?:4o|4\.\d|[5-9])|(?:^|/)o[1-9](?:$|-pro|-2)|o4-mini", re.IGNORECASE
)
_IMAGE_MODELS = re.compile(r"vl\b|vision|llava|pixtral|llama-?4", re.IGNORECASE)
_STREAMING_DISABLED_SECONDS = 300
_OLLAMA_PORT = 11434
_URL_VARIABLES_BY_PROVIDER = {
    "azure": "AZURE_OPENAI_ENDPOINT",
    "bedrock": "AWS_REGION",
    "google": "GOOGLE_GEMINI_BASE_URL",
}
_PDF_MEDIA_TYPE = "application/pdf"
_BEDROCK_MAX_PDFS = 5  # in one request
_BEDROCK_MAX_PDF_BYTES = 4_500_000


@dataclass
class StreamBuffer:
    """The part of a streamed reply that has arrived."""

    text_chunks: list[str] = field(default_factory=list)
    first_event_at: datetime | None = None

    def add_event(self, event: ModelResponseStreamEvent) -> None:
        """Append the text of a stream event, and note the time of the first event."""
        self.first_event_at = self.first_event_at or datetime.now(UTC)
        if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            self.text_chunks.append(event.delta.content_delta)
        elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
            self.text_chunks.append(event.part.content)


@dataclass
class Endpoint:
    """A model's client, its resolved limits, and the features that its server has been found to reject."""

    declaration: Model
    model: models.Model
    protocol: ToolProtocol
    context_window: int
    is_local: bool
    api_key: str | None = field(default=None, repr=False)  # from the model's `api_key`
    _streaming_disabled_until: float = 0  # on the monotonic clock
    _rejects_cache_control: bool = False

    @property
    def name(self) -> str:
        """The model's name as the app declares it, such as `openai:NAME`."""
        return self.declaration.name

    @property
    def supports_streaming(self) -> bool:
        """Whether to stream. It is false for a few minutes after the server has rejected a streaming request."""
        return time.monotonic() >= self._streaming_disabled_until

    @property
    def supports_cache_control(self) -> bool:
        """Whether the provider caches a prompt only, or more effectively, if the request asks for it."""
        return bool(self.model.profile.get("supports_cache")) and not self._rejects_cache_control

    @property
    def ignores_tool_choice(self) -> bool:
        """Whether the server is Ollama, which lets a model call tools despite a `tool_choice` of "none"."""
        return self.model.system == "ollama" or urlsplit(self.model.base_url or "").port == _OLLAMA_PORT

    def supports_media_type(self, media_type: str) -> bool:
        """Return whether the model accepts an image or a PDF of `media_type` as native input."""
        file_kind = "image" if media_type.startswith("image/") else "pdf"
        if self.declaration.reads is not None:
            return file_kind in self.declaration.reads
        if self.is_local:
            return False
        model_name = self.model.model_name
        return bool(
            _IMAGE_AND_PDF_MODELS.search(model_name) or (file_kind == "image" and _IMAGE_MODELS.search(model_name))
        )

    def accepts_file(self, file: File, other_files: Iterable[File]) -> bool:
        """Return whether a request that already holds `other_files` can also hold this image or PDF."""
        if not self.supports_media_type(file.media_type):
            return False
        if file.media_type != _PDF_MEDIA_TYPE or not is_instance_by_name(self.model, "BedrockConverseModel"):
            return True
        pdf_count = sum(other_file.media_type == _PDF_MEDIA_TYPE for other_file in other_files)
        return pdf_count < _BEDROCK_MAX_PDFS and len(file.data) <= _BEDROCK_MAX_PDF_BYTES

    @property
    def image_tokens(self) -> int:
        """An upper bound on the tokens of an image or a page. OpenAI counts more for GPT-4o mini's cheap tokens."""
        return 50_000 if "4o-mini" in self.model.model_name else 6000

    @property
    def max_result_chars(self) -> int:
        """The most characters of one tool result that the model sees at a time."""
        return min(20_000, self.context_window // 2)

    @property
    def max_history_bytes(self) -> int:
        """The size limit for a conversation's earlier turns, which is about a third of the context window."""
        return min(240_000, self.context_window)

    @cached_property
    def prices(self) -> ModelPricing:
        """The model's declared or published prices."""
        return ModelPricing(self.model, self.declaration.price, self.is_local)

    @property
    def account_id(self) -> str | None:
        """An identifier that distinguishes the accounts at one provider without revealing a key."""
        return compute_digest(self.api_key) if self.api_key else self.declaration.api_key_env

    def require_price(self, limit_name: str) -> None:
        """Raise `PerdureError` if the price is unknown, because the cost limit `limit_name` could not be enforced."""
        if not self.prices.is_known:
            raise PerdureError(
                f"{limit_name} cannot be kept, since the price of {self.name} is not known. Limit tokens "
                "instead, or state the price: Model(name, price=(input, output)), in USD a million tokens."
            )

    async def send_request(
        self,
        messages: list[ModelMessage],
        settings: dict[str, Any],
        parameters: models.ModelRequestParameters,
        stream: StreamBuffer | None,
    ) -> ModelResponse:
        """Send a request, streamed into `stream` if that is set. If the server rejects a feature, resend without it.

        Raises:
            BilledRequestError: The request failed after the provider had started to process it.
            PerdureError: The request failed and was not billed.
        """
        try:
            return await self._send_once(messages, settings, parameters, stream)
        except RequestRejectedError as error:
            if stream and _STREAMING_ERROR.match(error.server_message):
                response = await self.send_request(messages, settings, parameters, None)
                self._streaming_disabled_until = time.monotonic() + _STREAMING_DISABLED_SECONDS
                return response
            # A gateway may not support the cache fields.
            if settings.get("cache") and _CACHE_CONTROL_ERROR.search(error.server_message):
                response = await self.send_request(messages, settings | {"cache": False}, parameters, stream)
                self._rejects_cache_control = True
                return response
            # A gateway can serve an OpenAI reasoning model under another name, and those models reject `max_tokens`.
            if "max_tokens" in settings and _MAX_TOKENS_FIELD_ERROR.match(error.server_message):
                return await self.send_request(messages, _rename_max_tokens(settings), parameters, stream)
            raise

    async def _send_once(
        self,
        messages: list[ModelMessage],
        settings: dict[str, Any],
        parameters: models.ModelRequestParameters,
        stream: StreamBuffer | None,
    ) -> ModelResponse:
        # Temporal makes the retries, so the SDK must make none. Setting `max_retries` for one request copies the
        # client, so it is set only if the client has retries enabled.
        has_retries_disabled = getattr(getattr(self.model, "client", None), "max_retries", None) == 0
        settings = {**settings, "max_retries": None if has_retries_disabled else 0}
        options: dict[str, Any] = {"model_settings": settings, "model_request_parameters": parameters}

        events = None
        http_responses: list[httpx2.Response] = []
        context_token = CAPTURED_RESPONSES.set(http_responses)
        try:
            if stream:
                async with direct.model_request_stream(self.model, messages, **options) as events:
                    async for event in events:
                        stream.add_event(event)
                response = events.get()
            else:
                response = await direct.model_request(self.model, messages, **options)
        except Exception as error:
            # An SDK does not validate a response, so a malformed one can cause any exception.
            if not (http_responses or isinstance(error, exceptions.AgentRunError | exceptions.UserError)):
                raise
            partial_response = events.get() if events else _parse_reported_usage(http_responses)
            if _was_billed(error, partial_response):
                raise BilledRequestError(self._convert_error(error), partial_response or ModelResponse([])) from None
            raise self._convert_error(error) from None
        finally:
            CAPTURED_RESPONSES.reset(context_token)
        return self._check_finish_reason(response)

    def _check_finish_reason(self, response: ModelResponse) -> ModelResponse:
        finish_reason = str((response.provider_details or {}).get("finish_reason"))
        if (
            response.state == "incomplete"
            or response.finish_reason == "error"
            or finish_reason in _INTERRUPTED_FINISH_REASONS
        ):
            message = f"The reply of {self.name} broke off before its end. Try again, or give the Model a fallback."
            raise BilledRequestError(UnavailableError(message), response)
        if response.finish_reason == "content_filter":
            message = f"The provider of {self.name} withheld the reply under its content policy."
            raise BilledRequestError(PerdureError(message), response)
        if finish_reason in _TRUNCATED_FINISH_REASONS:
            response.finish_reason = "length"
        return response

    def _convert_error(self, error: Exception) -> PerdureError:
        """Return the Perdure error for a provider's `error`, with a message that names the setting to change."""
        diagnosis = diagnose_error(error)
        declaration = self.declaration
        name = self.name
        cause = diagnosis.cause.replace(self.api_key, "[secret]") if self.api_key else diagnosis.cause
        key_variables = getattr(self.model.provider, "credential_env_vars", ())
        key_source = (
            "its api_key" if self.api_key else declaration.api_key_env or " or ".join(key_variables) or "the API key"
        )
        has_no_key = declaration.base_url and not self.account_id
        url_variable = _URL_VARIABLES_BY_PROVIDER.get(self.model.system, f"{self.model.system.upper()}_BASE_URL")
        url_source = "the Model's base_url" if declaration.base_url else url_variable
        url = re.sub(r"//[^/]*@", "//", str(self.model.base_url))

        match diagnosis.category:
            case "quota":
                remedy = "name a key with api_key_env" if has_no_key else f"change {key_source}"
                return PerdureError(f"The quota for {name} is spent ({cause}). Add credit, or {remedy}.")
            case "key" if has_no_key:
                return PerdureError(
                    f"The provider of {name} refused the key, since the request had none ({cause}). A Model with a "
                    "base_url sends none unless you name its variable, as in Model(…, api_key_env='MY_KEY')."
                )
            case "key":
                return PerdureError(f"The provider of {name} refused the key ({cause}). Check {key_source}.")
            case "not_found":
                return PerdureError(f"{url} has no {name} ({cause}). Check PERDURE_MODEL and {url_source}.")
            case "overflow":
                message = f"The instructions, tools and goal alone do not fit the window of {name} ({cause})."
                return ContextOverflowError(
                    f"{message} Shorten them, or use a model with a larger window.", diagnosis.server_message
                )
            case "over_rate_limit":
                message = (
                    f"The instructions, tools and goal alone exceed the account's rate limit for {name} ({cause})."
                )
                return ContextOverflowError(
                    f"{message} Shorten them, lower max_tokens, or have the limit raised.", diagnosis.server_message
                )
            case "needs_responses_api":
                provider_name = "azure-responses" if self.model.system == "azure" else "openai"
                return PerdureError(
                    f"{name} uses Chat Completions, which does not serve this request ({cause}). "
                    f"Name the model {provider_name}:{self.model.model_name}, which uses the Responses API."
                )
            case "refused":
                return RequestRejectedError(
                    f"{name} refused the request ({cause}). Check the agent's model_settings.", diagnosis.server_message
                )
            case "possibly_permanent":
                return PossiblyPermanentError(
                    f"{name} gave no usable reply ({cause}). Check {url_source} and the server's log."
                )
            case "unreachable":
                return UnavailableError(f"Cannot reach {name} at {url} ({cause}). Check {url_source} and the server.")
        message = f"{name} is failing ({cause}). Try again later, or give the Model a fallback."
        return UnavailableError(message, diagnosis.retry_after)


def _rename_max_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the reply limit sent as `max_completion_tokens`."""
    new_settings = dict(settings)
    max_tokens = new_settings.pop("max_tokens")
    new_settings["extra_body"] = {"max_completion_tokens": max_tokens, **settings.get("extra_body", {})}
    return new_settings


def _was_billed(error: Exception, partial_response: ModelResponse | None) -> bool:
    """A provider bills a request that it has started to process, even if the client stops waiting."""
    is_read_timeout = isinstance(error, exceptions.ModelTimeoutError) and error.phase == "read"
    if is_read_timeout or isinstance(error, exceptions.ModelRequestTimeout):
        return True
    if not partial_response:
        return False
    # Anthropic starts a stream with the input token count, even if it then rejects the request as overloaded.
    is_overloaded = isinstance(error, exceptions.ModelOverloadedError)
    return bool(partial_response.parts or (partial_response.usage.total_tokens and not is_overloaded))


def _parse_reported_usage(http_responses: list[httpx2.Response]) -> ModelResponse | None:
    """Return an empty response with the usage in the body of the last HTTP response, or None if it has none."""
    with suppress(httpx2.StreamError, ValueError, LookupError, TypeError, AttributeError):
        usage = http_responses[-1].json()["usage"]
        input_tokens = int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0)
        output_tokens = int(usage.get("completion_tokens") or usage.get("output_tokens") or 0)
        return ModelResponse([], usage=RequestUsage(input_tokens=input_tokens, output_tokens=output_tokens))
    return None
