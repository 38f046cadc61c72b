"""The ASGI middleware that authenticates API requests, limits body sizes and adds security headers."""

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.core.payloads.files import MAX_FILE_BYTES
from perdure.server.access import Caller
from perdure.server.authentication import Authenticator
from perdure.server.cookies import get_session_cookie
from perdure.server.errors import HANDLED_ERRORS, HttpError, to_http_error

CALLER_SCOPE_KEY = "perdure.caller"  # the ASGI scope entry with the authenticated `Caller`
MAX_BODY_BYTES = 2_000_000
_MAX_UPLOAD_BYTES = MAX_FILE_BYTES + 100_000  # includes the multipart overhead
_MAX_CONTENT_LENGTH_DIGITS = 20  # `int()` raises for a very long string
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    """Runs before FastAPI, whose dependencies could authenticate a request only after reading its entire body."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Reject an unauthenticated or oversized request, and pass any other to the app."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        request = HTTPConnection(scope)
        max_bytes = _MAX_UPLOAD_BYTES if get_app_path(request) == "/v1/files" else MAX_BODY_BYTES
        send = _add_security_headers(send)
        try:
            if is_api_request(request):
                scope[CALLER_SCOPE_KEY] = await self._authenticate_request(request)
            _check_content_length(request, max_bytes)
        except HANDLED_ERRORS as error:
            response = build_error_response(to_http_error(error))
            return await response(scope, receive, send)
        return await self._app(scope, _limit_body_size(receive, max_bytes), send)

    async def _authenticate_request(self, request: HTTPConnection) -> Caller:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token.strip():
            return await self._authenticator.authenticate_token(token.strip())
        cookie = "" if scheme else get_session_cookie(request)
        if cookie:
            return await self._authenticator.authenticate_session(cookie)
        raise HttpError(401, "Send a token, in the header Authorization: Bearer TOKEN.")


def get_app_path(request: HTTPConnection) -> str:
    """Return the request's path relative to the app's mount point."""
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", ""))


def is_api_request(request: HTTPConnection) -> bool:
    """Return whether `request` is for the REST API, as opposed to a page."""
    return get_app_path(request).startswith("/v1")


def build_error_response(error: HttpError) -> Response:
    """Return `error` as a JSON response in the format of `ErrorReply`."""
    return JSONResponse({"error": error.detail, "field": error.field}, error.status_code, error.headers)


def _add_security_headers(send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in _SECURITY_HEADERS.items():
                headers.setdefault(name, value)
        await send(message)

    return send_with_headers


def _check_content_length(request: HTTPConnection, max_bytes: int) -> None:
    content_length = request.headers.get("Content-Length", "")
    if content_length.isdecimal() and int(content_length[:_MAX_CONTENT_LENGTH_DIGITS]) > max_bytes:
        raise _create_too_large_error(max_bytes)


def _limit_body_size(receive: Receive, max_bytes: int) -> Receive:
    """Enforce `max_bytes` while the body is read, because a chunked request has no `Content-Length`."""
    received_bytes = 0

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise _create_too_large_error(max_bytes)
        return message

    return receive_within_limit


def _create_too_large_error(max_bytes: int) -> HttpError:
    remedy = " Upload large files to /v1/files." if max_bytes == MAX_BODY_BYTES else ""
    return HttpError(413, f"The body is over {max_bytes // 10**6} MB.{remedy}", "body")
