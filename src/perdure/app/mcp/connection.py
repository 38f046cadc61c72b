"""A worker's connections to MCP servers: reconnection, caching of listings, pagination and per-tenant pooling."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.app.mcp.address import ServerAddress
from perdure.app.mcp.errors import McpRequestError, RequestNotSentError, ServerReportedError
from perdure.core.logging import log_notice
from perdure.core.utils import lazy

if TYPE_CHECKING:
    import mcp
    import mcp_types

    from perdure.app.mcp import session
    from perdure.app.mcp.session import McpSession
else:
    session = lazy.import_lazily("perdure.app.mcp.session")

ListMethod = Callable[..., Awaitable[Any]]

_REFRESH_WAIT_SECONDS = 2  # the timeout for a new listing when a stale one is available
_MAX_PAGES = 1000
_MAX_CONNECTIONS = 200
_IDLE_SECONDS = 600

# JSON-RPC error codes.
_METHOD_NOT_FOUND = -32601
_INVALID_PARAMS = -32602


@dataclass(frozen=True)
class ServerListing:
    """A server's tools, and whether it has any resources or prompts."""

    tools: list[mcp_types.Tool]
    has_resources: bool
    has_prompts: bool


class Connection:
    """A logical connection to one server, which caches its listing and replaces its session after a failure."""

    def __init__(self, address: ServerAddress, connect_timeout: float, listing_ttl: float) -> None:
        self.address = address
        self._connect_timeout = connect_timeout
        self._listing_ttl = listing_ttl
        self._reference_count = 0

        self._current_session: McpSession | None = None
        self._open_sessions: set[McpSession] = set()  # includes replaced sessions that still have calls in flight
        self._needs_health_check = False
        self._uses_legacy_protocol = False

        self._listing: ServerListing | None = None
        self._listing_expires_at = -math.inf
        self._refresh_task: asyncio.Task[ServerListing | RequestNotSentError] | None = None

    @asynccontextmanager
    async def keep_open(self) -> AsyncIterator[None]:
        """Hold a reference to the connection. Its sessions are closed when the last reference is released."""
        self._reference_count += 1
        try:
            yield
        finally:
            self._reference_count -= 1
            if not self._reference_count:
                await self._close_sessions()

    async def get_listing(self) -> ServerListing:
        """Return the cached listing, after refreshing it if it has expired. During an outage, return the stale one."""
        if not self._listing:
            return await self.refresh_listing()

        is_expired = time.monotonic() >= self._listing_expires_at
        is_update_imminent = self._refresh_task and not self._needs_health_check
        if is_expired or is_update_imminent:
            with suppress(RequestNotSentError, TimeoutError):
                await asyncio.wait_for(self.refresh_listing(), _REFRESH_WAIT_SECONDS)
        return self._listing

    async def refresh_listing(self) -> ServerListing:
        """Fetch the listing now, which also serves as a health check. Concurrent callers share one request.

        Raises:
            RequestNotSentError: If the server is unavailable.
        """
        if not self._refresh_task:
            self._refresh_task = asyncio.create_task(self._run_refresh(), context=Context())
        outcome = await asyncio.shield(self._refresh_task)
        if isinstance(outcome, RequestNotSentError):
            raise RequestNotSentError(str(outcome), is_permanent=outcome.is_permanent)
        return outcome

    async def send_request[T](self, request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        """Run `request` with the client of a healthy session.

        Raises:
            McpRequestError: If the request fails.
        """
        while self._needs_health_check or not self._current_session:
            await self.refresh_listing()
        try:
            return await self._current_session.send_request(request)
        except ServerReportedError:
            raise
        except BaseException:  # a timeout arrives as a cancellation
            self._needs_health_check = True
            raise

    async def _run_refresh(self) -> ServerListing | RequestNotSentError:
        """Fetch the listing on the current session, or else on a new one. The error is returned for all waiters."""
        try:
            if self._current_session:
                with suppress(McpRequestError):
                    return await self._update_listing(self._current_session)
            try:
                return await self._open_session(self._uses_legacy_protocol)
            except RequestNotSentError as error:
                if self.address.url or not error.is_permanent:
                    raise
            # A stdio server that was built with an early SDK exits when it receives the current protocol's handshake.
            return await self._open_session(not self._uses_legacy_protocol)
        except McpRequestError as error:
            log_notice("MCP server unavailable", server=self.address.display_name, error=str(error))
            return RequestNotSentError(str(error), is_permanent=error.is_permanent)
        finally:
            self._refresh_task = None

    async def _open_session(self, use_legacy_protocol: bool) -> ServerListing:
        session_class = await asyncio.to_thread(lambda: session.McpSession)  # the import would block the event loop
        mcp_session = session_class(self.address, self._invalidate_listing, use_legacy_protocol)
        self._open_sessions.add(mcp_session)
        mcp_session.owner_task.add_done_callback(lambda _: self._open_sessions.discard(mcp_session))

        listing = await self._update_listing(mcp_session)
        self._uses_legacy_protocol = use_legacy_protocol
        return listing

    async def _update_listing(self, mcp_session: McpSession) -> ServerListing:
        """Fetch the listing. On success `mcp_session` becomes the current session, and on failure it is discarded."""
        # Set the expiry first, so that a change notification during the request invalidates the new listing.
        self._listing_expires_at = time.monotonic() + self._listing_ttl
        try:
            async with asyncio.timeout(self._connect_timeout):
                self._listing = await mcp_session.send_request(_fetch_listing)
        except (McpRequestError, TimeoutError) as error:
            self._current_session = None
            self._needs_health_check = True
            mcp_session.close_when_idle()
            if isinstance(error, McpRequestError):
                raise
            raise RequestNotSentError(
                f"The MCP server {self.address.display_name} did not answer within {self._connect_timeout:g} s. "
                "If it is only slow, raise connect_timeout."
            ) from None

        self._current_session = mcp_session
        self._needs_health_check = False
        return self._listing

    def _invalidate_listing(self) -> None:
        self._listing_expires_at = -math.inf

    async def _close_sessions(self) -> None:
        background_tasks: list[asyncio.Task[Any]] = [mcp_session.owner_task for mcp_session in self._open_sessions]
        if self._refresh_task:
            self._refresh_task.cancel()
            background_tasks.append(self._refresh_task)
        for mcp_session in self._open_sessions:
            mcp_session.close()

        self._current_session = None
        self._listing = None
        self._refresh_task = None
        await asyncio.gather(*background_tasks, return_exceptions=True)


class _PoolKey(NamedTuple):
    tenant: str | None
    headers_digest: str


@dataclass
class PoolEntry:
    """A pooled connection."""

    connection: Connection
    last_used_at: float = 0
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)  # holds the pool's reference to `connection`
    bound_toolsets: dict[int, Any] = field(default_factory=dict)  # each agent's `MCP` copy, by the original's `id()`


class ConnectionPool:
    """The connections to a server whose headers depend on the task: one for each tenant and set of headers."""

    def __init__(self) -> None:
        self._entries: dict[_PoolKey, PoolEntry] = {}  # ordered from least to most recently used

    async def get_entry(
        self, tenant: str | None, headers_digest: str, create_connection: Callable[[], Connection]
    ) -> PoolEntry:
        """Return the entry for these credentials, creating it if necessary, and evict idle or surplus entries."""
        key = _PoolKey(tenant, headers_digest)
        entry = self._entries.pop(key, None)
        if not entry:
            entry = PoolEntry(create_connection())
            await entry.exit_stack.enter_async_context(entry.connection.keep_open())
        entry.last_used_at = time.monotonic()
        self._entries[key] = entry

        while evicted_key := self._select_key_to_evict():
            # A call in flight has its own reference, which keeps the connection open until the call ends.
            await self._entries.pop(evicted_key).exit_stack.aclose()
        return entry

    async def close(self) -> None:
        """Release all connections."""
        while self._entries:
            _, entry = self._entries.popitem()
            await entry.exit_stack.aclose()

    def _select_key_to_evict(self) -> _PoolKey | None:
        """Select an idle entry, or if the pool is full, the oldest entry of the tenant with the most connections."""
        if not self._entries:
            return None
        oldest_key, oldest_entry = next(iter(self._entries.items()))
        if oldest_entry.last_used_at <= time.monotonic() - _IDLE_SECONDS:
            return oldest_key
        if len(self._entries) <= _MAX_CONNECTIONS:
            return None
        [(largest_tenant, _)] = Counter(key.tenant for key in self._entries).most_common(1)
        return next(key for key in self._entries if key.tenant == largest_tenant)


async def fetch_all_pages(list_method: ListMethod, field_name: str) -> list[Any]:
    """Follow the cursors of `list_method`, and return the items in `field_name` of all pages.

    In the protocol only a missing cursor ends a list, so an empty string is followed. Some servers do end a list with
    an empty cursor, and then reject it or respond with their first page.

    Raises:
        ValueError: If there are more than `_MAX_PAGES` pages.
    """
    all_items: list[Any] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await list_method(cursor=cursor)
        except Exception as error:
            if cursor == "" and getattr(error, "code", None) == _INVALID_PARAMS:
                return all_items
            raise

        page_items = getattr(page, field_name)
        may_have_restarted = cursor == "" and (page_items or page.next_cursor == "")
        if may_have_restarted and _get_item_ids(page_items) <= _get_item_ids(all_items):
            return all_items
        all_items += page_items
        cursor = page.next_cursor
        if cursor is None:
            return all_items
    raise ValueError(f"its list of {field_name} exceeds {_MAX_PAGES} pages")


async def ignore_unknown_method(list_request: Awaitable[list[Any]]) -> list[Any]:
    """Await `list_request`, and return an empty list if the server does not implement its method.

    Many servers declare the resources or prompts capability without implementing all of its list methods.
    """
    try:
        return await list_request
    except Exception as error:
        if getattr(error, "code", None) == _METHOD_NOT_FOUND:
            return []
        raise


def _get_item_ids(items: list[Any]) -> set[str]:
    """Return the URIs of resources, and the names of other items."""
    return {str(getattr(item, "uri", item.name)) for item in items}


async def _fetch_listing(client: mcp.Client) -> ServerListing:
    capabilities = client.server_capabilities
    has_resources = capabilities.resources is not None and (
        await _has_items(client.list_resources, "resources")
        or await _has_items(client.list_resource_templates, "resource_templates")
    )
    has_prompts = capabilities.prompts is not None and await _has_items(client.list_prompts, "prompts")
    tools = await ignore_unknown_method(fetch_all_pages(client.list_tools, "tools"))
    return ServerListing(tools, has_resources, has_prompts)


async def _has_items(list_method: ListMethod, field_name: str) -> bool:
    # A failure to list resources or prompts must not make the server's tools unavailable.
    with suppress(Exception):
        first_page = await list_method()
        if getattr(first_page, field_name):
            return True
        return first_page.next_cursor is not None and bool(await fetch_all_pages(list_method, field_name))
    return False
