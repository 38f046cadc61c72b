"""Provider errors, and their classification into those to retry, to fix by compaction, or to report at once."""

import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic_ai import exceptions
from pydantic_ai.messages import ModelResponse

from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.payloads.contract import Usage
from perdure.core.utils.text import make_preview

# `possibly_permanent` is a failure such as an unparsable response. It gets only a few attempts.
# `over_rate_limit` is a single request with more tokens than the account's limit per minute, so waiting cannot help.
ErrorCategory = Literal[
    "outage",
    "unreachable",
    "possibly_permanent",
    "overflow",
    "over_rate_limit",
    "needs_responses_api",
    "quota",
    "key",
    "not_found",
    "refused",
]

_OUTAGE_STATUSES = {408, 409, 423, 424, 425, 429, 498, 499}
_PERMANENT_SERVER_STATUSES = {501, 505, 506, 508, 510, 511}
_CATEGORIES_BY_STATUS: dict[int, ErrorCategory] = {
    401: "key",
    402: "quota",
    403: "key",
    404: "not_found",
    413: "overflow",
}
# The category for each `code` or `type` of error. Gateways pass these on under a status of their own.
_CATEGORIES_BY_CODE: dict[str, ErrorCategory] = {
    **dict.fromkeys(("context_length_exceeded", "exceed_context_size_error", "request_too_large"), "overflow"),
    **dict.fromkeys(("insufficient_quota", "billing_error"), "quota"),
    **dict.fromkeys(("invalid_api_key", "authentication_error", "permission_error"), "key"),
    **dict.fromkeys(("model_not_found", "not_found_error"), "not_found"),
    **dict.fromkeys(("rate_limit_exceeded", "rate_limit_error", "overloaded_error", "unavailable_error"), "outage"),
}
_REJECTION_CODES = {
    "invalid_request_error",
    "not_supported_error",
    "BadRequestError",
    "invalid_prompt",
    "content_filter",
}
_OUTAGE_ERRORS = (exceptions.ModelRateLimitError, exceptions.ModelUnavailableError, exceptions.ModelServerError)
_REJECTION_ERRORS = (exceptions.ModelRequestRejectedError, exceptions.ContentFilterError, exceptions.UserError)
# Many servers give no code, so these patterns read the message. Each is used only for statuses that it can explain.
_OVERFLOW_MESSAGE = re.compile(
    r"context[ _-](size|length|window|limit)|(prompt|input|request) (is )?too (long|large)|too many (input )?tokens"
    r"|(maximum|max) (prompt|input|model)[ _](length|len|tokens)|exceeds? the (maximum|max|token)|token limit",
    re.IGNORECASE,
)
# OpenAI has no specific code for the next errors. A transient rate limit error says "Rate limit reached" instead.
_OVER_RATE_LIMIT_MESSAGE = re.compile(r"Request too large for .{0,300}?tokens per ")
_REQUESTED_TOKENS = re.compile(r"Limit:? (\d+), Requested:? (\d+)")
_RESPONSES_API_MESSAGE = re.compile(
    r"tools with reasoning_effort are not supported|(use|only supported in) /?v1/responses|Use `OpenAIResponsesModel`"
)
_UPSTREAM_MESSAGE = re.compile(r"\bupstream\b", re.IGNORECASE)
_CANNOT_SERVE_MESSAGE = re.compile(
    r"template|jinja|grammar|failed to parse|not support|unsupported|context size|requires more", re.IGNORECASE
)


class RequestRejectedError(PerdureError):
    """The server rejected the request. `server_message` has the parameter that it names, and its message."""

    def __init__(self, message: str, server_message: str = "") -> None:
        super().__init__(message)
        self.server_message = server_message


class ContextOverflowError(RequestRejectedError):
    """The request exceeds the model's context window, or the account's rate limit."""

    @property
    def excess_tokens(self) -> int | None:
        """The tokens by which the prompt and `max_tokens` exceed a rate limit, if the server reports them."""
        token_counts = _REQUESTED_TOKENS.search(self.server_message)
        return int(token_counts[2]) - int(token_counts[1]) if token_counts else None


class PossiblyPermanentError(UnavailableError):
    """A failure that may be permanent, so it gets only a few attempts instead of the retry period of an outage."""


class BilledRequestError(Exception):
    """A request failed with `error` after the provider had started it. `response` is the partial response."""

    def __init__(self, error: PerdureError, response: ModelResponse) -> None:
        super().__init__(error)
        self.error = error
        self.response = response


class ModelCallFailedError(PerdureError):
    """A model call failed permanently. `usage` is the billed usage of its attempts."""

    def __init__(self, message: str, usage: Usage) -> None:
        super().__init__(message)
        self.details = [asdict(usage)]  # these reach the workflow with the failure


@dataclass(frozen=True)
class ErrorDiagnosis:
    """The classification of a provider's error."""

    category: ErrorCategory
    cause: str  # the HTTP status and the start of the server's message, for users
    server_message: str  # the parameter that the server names, and its whole message
    retry_after: float | None


def diagnose_error(error: Exception) -> ErrorDiagnosis:
    """Extract the status, codes and message from an error of Pydantic AI or of a provider's SDK, and classify it."""
    body = getattr(error, "body", None)
    fields = _get_error_fields(body)
    message = str(fields.get("message") or fields.get("Message") or fields.get("detail") or error)
    codes = [str(getattr(error, f"provider_error_{name}", None) or fields.get(name)) for name in ("code", "type")]
    status = getattr(error, "status_code", None)
    if not status and re.fullmatch(r"[45]\d\d", codes[0]):  # Some servers send an error in a successful response.
        status = int(codes[0])

    status_prefix = f"HTTP {status}, " if status else ""
    return ErrorDiagnosis(
        category=_classify_error(error, status, codes, f"{body} {message}"),
        cause=status_prefix + make_preview(message, 300).rstrip("."),
        server_message=f"{fields.get('param') or ''} {message}",
        retry_after=getattr(error, "retry_after", None),
    )


def _get_error_fields(body: Any) -> dict[str, Any]:
    if isinstance(body, dict):
        body = body.get("error") or body.get("Error") or body
    return body if isinstance(body, dict) else {"message": body}


def _classify_error(error: Exception, status: int | None, codes: list[str], message: str) -> ErrorCategory:
    """Classify an error by its code or type, then by its status, and only then by its message."""
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return "quota"
    if _OVER_RATE_LIMIT_MESSAGE.search(message):
        return "over_rate_limit"
    if status in (None, 400, 404) and _RESPONSES_API_MESSAGE.search(message):
        return "needs_responses_api"
    for code in codes:
        if code in _CATEGORIES_BY_CODE:
            # With 413, this one request is larger than the rate limit allows, so waiting would not help.
            return "overflow" if status == 413 else _CATEGORIES_BY_CODE[code]

    has_rejection_code = not _REJECTION_CODES.isdisjoint(codes)
    status_category = _classify_by_status(error, status, message, has_rejection_code)
    return status_category or _classify_rejection(error, status, message, has_rejection_code)


def _classify_by_status(
    error: Exception, status: int | None, message: str, has_rejection_code: bool
) -> ErrorCategory | None:
    if status in _CATEGORIES_BY_STATUS:
        return _CATEGORIES_BY_STATUS[status]
    if isinstance(error, exceptions.ModelConnectionError) and not status:
        return "unreachable"
    if status in _OUTAGE_STATUSES or isinstance(error, exceptions.ModelRequestTimeout):
        return "outage"
    if not status:
        return "outage" if isinstance(error, _OUTAGE_ERRORS) else None
    if status < 500 or status in _PERMANENT_SERVER_STATUSES or has_rejection_code:
        return None

    if status == 500 and isinstance(error, exceptions.ModelContextWindowExceededError):
        return "overflow"
    # llama.cpp and Ollama return 500 for a request that they can never serve.
    cannot_serve = status == 500 and _CANNOT_SERVE_MESSAGE.search(message)
    forbids_retry = getattr(error, "provider_retry_hint", None) is False
    return "possibly_permanent" if cannot_serve or forbids_retry else "outage"


def _classify_rejection(error: Exception, status: int | None, message: str, has_rejection_code: bool) -> ErrorCategory:
    is_rejected = bool(status) or isinstance(error, _REJECTION_ERRORS) or has_rejection_code
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return "overflow"
    if is_rejected and _OVERFLOW_MESSAGE.search(message):
        return "overflow"
    if isinstance(error, exceptions.ModelAuthenticationError):
        return "key"
    if isinstance(error, exceptions.ModelNotFoundError):
        return "not_found"
    # Some gateways report a failure of their upstream server as a 400.
    return "refused" if is_rejected and not _UPSTREAM_MESSAGE.search(message) else "possibly_permanent"
