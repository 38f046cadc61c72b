"""`HttpError`, and the mapping from other exceptions to HTTP errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from temporalio.service import RPCError

from perdure.core.errors import OutageError, PerdureError, UnavailableError
from perdure.core.logging import log
from perdure.core.utils.text import describe_error, make_preview
from perdure.store.database import DatabaseError, is_transient
from perdure.store.object_store import ObjectAccessError

HANDLED_ERRORS = (HTTPException, RequestValidationError, PerdureError, DatabaseError, RPCError)
_MAX_VALIDATION_ERRORS = 10


class HttpError(HTTPException):
    """An error whose message is safe to send to the caller. `field` names the invalid part of the request."""

    def __init__(self, status: int, message: str, field: str | None = None, *, retry_after: int | None = None) -> None:
        headers = {}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        if retry_after:
            headers["Retry-After"] = str(retry_after)
        super().__init__(status, message, headers)
        self.field = field


def create_not_found_error(resource_type: str) -> HttpError:
    """Return a 404. A forbidden resource gets the same error as a missing one, so that its existence does not leak."""
    return HttpError(404, f"There is no such {resource_type}, or you do not have access to it.")


def create_unavailable_error(service_name: str) -> HttpError:
    """Return a 503 with `Retry-After`."""
    return HttpError(503, f"{service_name} is temporarily unavailable. Try again shortly.", retry_after=5)


@contextmanager
def translate_errors(status: int, field: str | None = None) -> Iterator[None]:
    """Convert a `PerdureError` that the caller's input caused to an `HttpError` with `status` and the same message.

    Infrastructure errors propagate, so that `to_http_error` logs their messages instead of exposing them.
    """
    try:
        yield
    except OutageError, UnavailableError, ObjectAccessError:
        raise
    except PerdureError as error:
        raise HttpError(status, str(error), getattr(error, "field", None) or field) from None


def to_http_error(error: Exception) -> HttpError:
    """Convert any of `HANDLED_ERRORS` to the error that the caller receives."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        http_error = HttpError(error.status_code, error.detail)
        http_error.headers = error.headers
        return http_error
    if isinstance(error, RequestValidationError):
        return _convert_validation_error(error)

    # The remaining messages can contain addresses and settings, so they are logged and not returned.
    log.error("a request failed", error=describe_error(error))
    if isinstance(error, OutageError | UnavailableError | RPCError) or is_transient(error):
        return create_unavailable_error("Temporal, a worker or the database")
    return HttpError(500, "An internal error occurred. The server's log has the cause.")


def _convert_validation_error(error: RequestValidationError) -> HttpError:
    details = error.errors()[:_MAX_VALIDATION_ERRORS]
    messages = [f"{_get_field_path(detail)}: {detail['msg'].removeprefix('Value error, ')}" for detail in details]
    return HttpError(422, make_preview("; ".join(messages), 2000), _get_field_path(details[0]))


def _get_field_path(detail: dict[str, Any]) -> str:
    """Return the dotted path of the invalid field, or else the part of the request, such as `body`."""
    request_part, *path = detail["loc"]
    if not path or detail["type"] == "json_invalid":
        return str(request_part)
    return make_preview(".".join(map(str, path)), 200)
