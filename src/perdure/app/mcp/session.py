"""One session with an MCP server. Only this module imports the MCP SDK at run time, because that import is slow."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from contextvars import Context, ContextVar
from typing import Any, TextIO

import httpx2
import mcp
import mcp_types as types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from perdure.app.mcp.address import ServerAddress
from perdure.app.mcp.errors import McpRequestError, RequestNotSentError, ResponseLostError, ServerReportedError
from perdure.core.logging import log
from perdure.core.utils.text import describe_error, make_preview

# The HTTP status codes of the current request, which the SDK's errors do not include.
_status_codes: ContextVar[list[int]] = ContextVar("status_codes")

# With these statuses, the server has rejected the request without executing it.
_REMEDY_BY_STATUS = {
    401: "Check the credentials in headers.",
    403: "Check the credentials in headers.",
    404: "Check the URL, which often ends in /mcp.",
    405: "Check the URL: it must be that of streamable HTTP, not of the older SSE transport.",
    413: "The request is too large.",
    429: "It is limiting the rate of requests.",
}
_PERMANENT_STATUSES = {401, 403, 404, 405}

_HTTP_TIMEOUT_SECONDS = 30
_MAX_SSE_EVENT_BYTES = 2**26
_RESUBSCRIBE_DELAY_SECONDS = 5
_STDERR_TAIL_LINES = 3
_MAX_MESSAGE_CHARS = 500


class McpSession:
    """A session over HTTP or stdio, which starts connecting when it is created.

    Attributes:
        owner_task: The asyncio task that enters and exits the SDK's client, which requires a single task for both.
    """

    def __init__(self, address: ServerAddress, on_list_changed: Callable[[], None], use_legacy_protocol: bool) -> None:
        self._address = address
        self._on_list_changed = on_list_changed
        self._use_legacy_protocol = use_legacy_protocol

        self._client_future: asyncio.Future[mcp.Client | McpRequestError] = asyncio.Future()
        self._close_requested = asyncio.Event()
        self._active_request_count = 0
        self._is_draining = False

        self._stderr_tail: deque[str] = deque(maxlen=_STDERR_TAIL_LINES)
        self._stderr_thread: threading.Thread | None = None
        # The session outlives the task that opens it, so it must not inherit that task's context variables.
        self.owner_task = asyncio.create_task(self._run_client(), context=Context())

    async def send_request[T](self, request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        """Wait for the session to connect, and run `request` with its client.

        Raises:
            McpRequestError: For any failure. The subclass tells whether the request may have had a side effect.
        """
        self._active_request_count += 1
        status_codes: list[int] = []
        context_token = _status_codes.set(status_codes)
        try:
            client = await asyncio.shield(self._client_future)
            if isinstance(client, McpRequestError):
                raise client
            if self.owner_task.done():
                raise RequestNotSentError(f"The MCP server {self._address.display_name} has closed the connection.")
            return await request(client)
        except McpRequestError:
            raise
        except Exception as error:
            raise self._classify_error(error, status_codes) from None
        finally:
            _status_codes.reset(context_token)
            self._active_request_count -= 1
            if self._is_draining:
                self.close_when_idle()

    def close_when_idle(self) -> None:
        """Close the session once no request is in flight, so that one call's failure cannot interrupt another call."""
        self._is_draining = True
        if not self._active_request_count:
            self.close()

    def close(self) -> None:
        """Begin to close the session now. `owner_task` ends when it is closed."""
        is_connecting = not self._client_future.done()
        if is_connecting and not self._close_requested.is_set():
            self.owner_task.cancel()
        self._close_requested.set()

    async def _run_client(self) -> None:
        """Connect, publish the client or the error in `_client_future`, and stay connected until `close`."""
        status_codes: list[int] = []
        _status_codes.set(status_codes)
        try:
            async with AsyncExitStack() as stack:
                client = mcp.Client(
                    await self._open_transport(stack),
                    list_roots_callback=self._list_roots if self._address.roots else None,
                    message_handler=self._handle_message,
                    mode="legacy" if self._use_legacy_protocol else "auto",
                    cache=None,
                    # When a result arrives the side effect has happened, so an invalid result is better than none.
                    validate_tool_results=False,
                )
                self._client_future.set_result(await stack.enter_async_context(client))
                subscription_task = asyncio.create_task(self._subscribe_to_changes(client))
                stack.callback(subscription_task.cancel)
                await self._close_requested.wait()
        except Exception as error:
            if self._stderr_thread:
                await asyncio.to_thread(self._stderr_thread.join, 1)  # collect the server's last lines for the message
            if not self._client_future.done():
                request_error = self._classify_error(error, status_codes)
                is_permanent = request_error.is_permanent or not self._address.url
                self._client_future.set_result(RequestNotSentError(str(request_error), is_permanent=is_permanent))
        finally:
            if not self._client_future.done():
                message = f"The connection to the MCP server {self._address.display_name} was closed."
                self._client_future.set_result(RequestNotSentError(message))

    async def _open_transport(self, stack: AsyncExitStack) -> Any:
        address = self._address
        if address.url:
            http_client = httpx2.AsyncClient(
                headers=address.headers,
                timeout=httpx2.Timeout(_HTTP_TIMEOUT_SECONDS, read=None),  # each tool's `timeout` limits the read
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [_record_status_code]},
            )
            await stack.enter_async_context(http_client)
            return streamable_http_client(
                address.url,
                http_client=http_client,
                keep_open_on_network_error=True,
                max_sse_event_size=_MAX_SSE_EVENT_BYTES,
            )

        program, *arguments = address.command
        parameters = mcp.StdioServerParameters(command=program, args=arguments, env=address.env, cwd=address.cwd)
        return stdio_client(parameters, stack.enter_context(self._open_stderr_pipe()))

    def _open_stderr_pipe(self) -> TextIO:
        """Return a pipe for the server's standard error. A thread redacts and logs the lines that are written to it."""
        read_descriptor, write_descriptor = os.pipe()

        def log_lines() -> None:
            with open(read_descriptor, encoding="utf-8", errors="replace") as pipe:
                for line in filter(str.strip, pipe):
                    redacted_line = make_preview(self._address.redact_text(line), _MAX_MESSAGE_CHARS)
                    self._stderr_tail.append(redacted_line)
                    log.debug("MCP server printed", server=self._address.display_name, line=redacted_line)

        self._stderr_thread = threading.Thread(target=log_lines, name="perdure-mcp", daemon=True)
        self._stderr_thread.start()
        return open(write_descriptor, "w", encoding="utf-8")

    async def _list_roots(self, context: object) -> types.ListRootsResult:
        roots = [{"uri": root.as_uri(), "name": root.name} for root in self._address.roots]
        return types.ListRootsResult.model_validate({"roots": roots})

    async def _handle_message(self, message: object) -> None:
        if getattr(message, "method", "").endswith("/list_changed"):
            self._on_list_changed()

    async def _subscribe_to_changes(self, client: mcp.Client) -> None:
        """Subscribe to list changes. Servers with an older protocol send them to `_handle_message` unprompted."""
        while client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            with suppress(Exception):
                async with client.listen(
                    tools_list_changed=True, prompts_list_changed=True, resources_list_changed=True
                ) as notifications:
                    self._on_list_changed()  # a change may have been missed before the subscription
                    async for _ in notifications:
                        self._on_list_changed()
            await asyncio.sleep(_RESUBSCRIBE_DELAY_SECONDS)

    def _classify_error(self, error: BaseException, status_codes: list[int]) -> McpRequestError:
        """Convert an SDK or transport error. Unless it is proven that nothing was sent, assume that something was."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        subject = f"The MCP server {self._address.display_name}"
        redact_text = self._address.redact_text
        cause = error.__cause__ or error
        last_status = status_codes[-1] if status_codes else 0

        may_have_been_accepted = any(status < 300 or status >= 500 for status in status_codes)
        if not may_have_been_accepted and last_status in _REMEDY_BY_STATUS:
            message = f"{subject} answered HTTP {last_status}. {_REMEDY_BY_STATUS[last_status]}"
            return RequestNotSentError(message, is_permanent=last_status in _PERMANENT_STATUSES)
        if not may_have_been_accepted and isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            detail = redact_text(describe_error(cause))
            return RequestNotSentError(f"{subject} cannot be reached: {detail}. Check that it is running.")
        if isinstance(error, OSError) and not self._client_future.done():
            detail = redact_text(str(error))
            return RequestNotSentError(f"{subject} cannot be started: {detail}. Check its command and cwd.")

        if isinstance(error, ConnectionClosedError):
            stderr_note = f" It last printed: {' | '.join(self._stderr_tail)}" if self._stderr_tail else ""
            return ResponseLostError(f"{subject} closed the connection before it answered.{stderr_note}")
        if last_status > 500:
            return ResponseLostError(f"{subject} answered HTTP {last_status}.")
        if isinstance(error, MCPError) and error.code not in (types.PARSE_ERROR, types.CONNECTION_CLOSED):
            # The SDK also uses these two codes for its own failures, so they do not prove that the server responded.
            is_ambiguous = error.code in (types.INVALID_REQUEST, types.INTERNAL_ERROR)
            error_class = ResponseLostError if is_ambiguous else ServerReportedError
            return error_class(f"{subject} answered with an error: {redact_text(error.message)}")
        detail = make_preview(redact_text(describe_error(error)), _MAX_MESSAGE_CHARS)
        return ResponseLostError(f"{subject} gave no readable answer: {detail}")


async def _record_status_code(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        _status_codes.get([]).append(response.status_code)
