"""`MCP`: the `Toolset` that wraps each tool of a server as a Perdure `Tool`."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import mcp_types

from perdure.app.mcp.address import ServerAddress, create_option_error
from perdure.app.mcp.connection import Connection, ConnectionPool, ServerListing
from perdure.app.mcp.content import ResourceReader, convert_result, get_error_text, redact_value
from perdure.app.mcp.errors import McpRequestError, RequestNotSentError, ServerReportedError
from perdure.app.mcp.options import make_tool_name, parse_options
from perdure.app.tool import BUILTIN_TOOL_NAMES, AnyTool, Tool, ToolOptions, ToolOptionsDict
from perdure.core.errors import PerdureError, ToolError, UnavailableError
from perdure.core.hooks.calling import Hook, call_hook, call_hook_with_retries, describe_user_error
from perdure.core.hooks.context import ToolContext
from perdure.core.logging import log_notice
from perdure.core.payloads.base import Effect
from perdure.core.utils import lazy
from perdure.core.utils.text import compute_digest, format_nearest_names, make_preview

if TYPE_CHECKING:
    from perdure.app.mcp import schema
else:
    schema = lazy.import_lazily("perdure.app.mcp.schema")

_MAX_RESOURCE_CHARS = 100_000


class MCP:
    """An MCP server, whose tools, resources and prompts an agent can use. Put it in an agent's `tools`.

    Args:
        server: A URL for the streamable HTTP transport, or the command that starts a stdio server. A command is a
            string or a list of words, and is not run through a shell.
        include: The tools to offer, by the server's own names or by wildcard patterns. The default is all tools.
        exclude: The tools not to offer, in the same format as `include`.
        prefix: A prefix for the tool names: `shop` turns `refund` into `shop_refund`. By default, a prefix is derived
            from the host or command if the agent has several servers. An empty string disables that.
        tools: Options of `@tool` for individual tools, by name or pattern. An exact name overrides a pattern. `name`,
            `description` and `formerly` are allowed only here.
        trust_annotations: Whether the server's `readOnlyHint` and `idempotentHint` select the effects `read` and
            `idempotent`. They override `effect`, but not an effect in `tools`. The default is False.
        harmless_errors: True, or the names or patterns of the tools for which a reported error means that no side
            effect happened. The default is False.
        headers: HTTP headers for a URL, or a function of `ctx` that returns each tenant's headers. If the function
            returns None, the task runs without this server.
        env: Environment variables for a command. It otherwise inherits only a few, such as `PATH` and `HOME`.
        cwd: The working directory of a command. The default is the worker's.
        roots: The directories that the server is told to work in. They are advisory, and not a sandbox.
        resources: The URIs of resources that are added to each task's prompt before the goal.
        connect_timeout: The timeout in seconds for connecting to the server and listing its tools. The default is 20.
        refresh: The number of seconds for which the tool list is cached, unless the server announces a change. The
            default is 10.
        **tool_options: Options of `@tool`, such as `effect`, `approval` or `timeout`, for all of the server's tools.

    Raises:
        PerdureError: If an option is invalid, or does not apply to the server's transport.
    """

    def __init__(
        self,
        server: str | Sequence[str | Path],
        *,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        prefix: str | None = None,
        tools: Mapping[str, ToolOptionsDict | ToolOptions] | None = None,
        trust_annotations: bool | None = None,
        harmless_errors: bool | Sequence[str] | None = None,
        headers: Mapping[str, str] | Hook | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        roots: Sequence[str | Path] | None = None,
        resources: Sequence[str] | None = None,
        connect_timeout: float | None = None,
        refresh: float | None = None,
        **tool_options: Any,
    ) -> None:
        # `ServerOptions` has a field for each named parameter, and provides its default in place of None.
        server_arguments = {name: value for name, value in locals().items() if value is not None}
        self._options, self._default_tool_options = parse_options(server_arguments, tool_options)

        # With a headers function this object never connects. `bind_to_task` returns copies with pooled connections.
        headers_option = self._options.headers
        self._headers_hook: Hook | None = headers_option if callable(headers_option) else None
        self._connection = self._create_connection({} if callable(headers_option) else headers_option)
        self._pool = ConnectionPool()
        self._credentials_key: str | None = None
        if self._headers_hook and not self._address.url:
            raise create_option_error("headers", "headers are for a URL, which starts with https://.")

        # `_assign_unique_prefixes` sets these three on each agent's copy.
        self._prefix = self._options.prefix
        self._reserved_names: frozenset[str] = frozenset()  # the names of the agent's function tools
        self._was_unprefixed = False  # whether running tasks may know the tools by their names without a prefix

        self._cached_listing: ServerListing | None = None
        self._cached_tools: list[AnyTool] = []

    def __repr__(self) -> str:
        return f"<MCP {self._address.display_name}>"

    def prompt(self, name: str, /, **arguments: str | Hook) -> Hook:
        """Use one of the server's prompts as an agent's `instructions`. It is read once for each task.

        Args:
            name: The prompt's name.
            **arguments: The prompt's arguments. Each is a string, or a function of `ctx` that returns one.

        Returns:
            A function to pass as `instructions`.
        """

        async def get_instructions(ctx: ToolContext) -> Any:
            prompt_arguments = {}
            for argument_name, source in arguments.items():
                value = await call_hook(source, ctx) if callable(source) else source
                if value is not None:
                    prompt_arguments[argument_name] = str(value)

            server = await self.bind_to_task(ctx)
            if server._headers_hook:
                raise PerdureError(f"the task has no headers for {self!r}")
            return await server._read_for_prompt(
                f"prompt {name!r}", lambda reader: reader.get_prompt(name, prompt_arguments)
            )

        return get_instructions

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        """Keep the connection open while a worker runs. A server that is only down is retried by each task.

        Raises:
            PerdureError: If the server is misconfigured, so that the worker fails at startup.
        """
        if self._headers_hook:
            try:
                yield
            finally:
                await self._pool.close()
            return

        async with self._connection.keep_open():
            await self._check_configuration()
            yield

    async def bind_to_task(self, ctx: ToolContext) -> MCP:
        """Return a copy that connects with the task's headers.

        If the headers function returns None, the result is this object, which has no tools.

        Raises:
            PerdureError: If the headers function fails, or returns an invalid value.
        """
        if not self._headers_hook:
            return self
        try:
            headers = await _call_headers_hook(self._headers_hook, ctx)
            if headers is None:
                return self
            entry = await self._pool.get_entry(
                ctx.tenant, compute_digest(headers), lambda: self._create_connection(headers)
            )
        except Exception as error:
            raise PerdureError(f"The headers function of {self!r} failed: {describe_user_error(error)}") from None

        if id(self) not in entry.bound_toolsets:
            bound_toolset = self._copy_without_cache()
            bound_toolset._headers_hook = None
            bound_toolset._connection = entry.connection
            # Rate limits are keyed by tenant, because the headers may contain a new token for every call.
            bound_toolset._credentials_key = compute_digest(ctx.tenant)
            entry.bound_toolsets[id(self)] = bound_toolset
        return cast(MCP, entry.bound_toolsets[id(self)])

    async def list_tools(self) -> Sequence[AnyTool]:
        """Return the server's tools that the options select.

        Raises:
            UnavailableError: If the server has never been reached, so that the task retries.
            PerdureError: If the server rejects a tenant's credentials.
        """
        if self._headers_hook:
            return []
        try:
            listing = await self._connection.get_listing()
        except RequestNotSentError as error:
            # A tenant's credentials are not checked at worker startup, and a retry will not fix them.
            error_class = PerdureError if error.is_permanent and self._credentials_key else UnavailableError
            raise error_class(str(error)) from None

        if listing != self._cached_listing:
            self._cached_tools = self._build_tools(listing)
        self._cached_listing = listing
        return self._cached_tools

    async def read_resources(self) -> dict[str, str]:
        """Return the text of each URI in `resources`.

        Raises:
            UnavailableError: If the server is down, so that the task retries.
            PerdureError: If a resource cannot be read, or is too long for a prompt.
        """
        if self._headers_hook:
            return {}
        texts_by_uri = {}
        for uri in self._options.resources:
            text = await self._read_for_prompt(f"resource {uri!r}", partial(ResourceReader.read_resource, uri=uri))
            if len(text) > _MAX_RESOURCE_CHARS:
                raise PerdureError(
                    f"The resource {uri!r} is over {_MAX_RESOURCE_CHARS:,} characters. Remove it from `resources`, "
                    "and let the model read it in pages with read_resource."
                )
            texts_by_uri[uri] = text
        return texts_by_uri

    def resolve_name_conflicts(self, tools: Sequence[object], index: int) -> MCP:
        """Return a copy whose tool names cannot conflict with an agent's other `tools`. This one is `tools[index]`."""
        return cast(MCP, _assign_unique_prefixes(tools)[index])

    @property
    def _address(self) -> ServerAddress:
        return self._connection.address

    def _copy_without_cache(self) -> MCP:
        """Return a shallow copy, which shares the connection and the pool."""
        toolset = copy.copy(self)
        toolset._cached_listing = None
        toolset._cached_tools = []
        return toolset

    def _create_connection(self, headers: Mapping[str, str]) -> Connection:
        options = self._options
        address = ServerAddress(options.server, headers, options.env, options.cwd, options.roots)
        return Connection(address, options.connect_timeout, options.refresh)

    async def _check_configuration(self) -> None:
        try:
            listing = await self._connection.get_listing()
        except RequestNotSentError as error:
            if error.is_permanent:
                raise PerdureError(str(error)) from None
            return
        for message in self._options.find_misnamed_guards(self._index_remote_tools(listing), self._prefix).values():
            raise PerdureError(f"Bad MCP(…) for {self._address.display_name}: {message}")

    async def _read_for_prompt(self, description: str, read: Callable[[ResourceReader], Awaitable[Any]]) -> Any:
        """Read a resource or a prompt that a task needs in order to start. While the server is down, the task waits."""
        async with self._connection.keep_open():
            try:
                await self._connection.refresh_listing()
                return await read(ResourceReader(self._connection))
            except RequestNotSentError as error:
                error_class = PerdureError if error.is_permanent else UnavailableError
                raise error_class(str(error)) from None
            except (McpRequestError, ToolError) as error:
                raise PerdureError(f"The {description} cannot be read. {error}") from None

    def _index_remote_tools(self, listing: ServerListing) -> dict[str, Hook | mcp_types.Tool]:
        """Map remote names to the server's tools, and to the functions that read its resources and prompts."""
        reader = ResourceReader(self._connection)
        reader_functions: list[Hook] = []
        if listing.has_resources:
            reader_functions += [reader.list_resources, reader.read_resource]
        if listing.has_prompts:
            reader_functions += [reader.list_prompts, reader.get_prompt]
        return {
            **{function.__name__: function for function in reader_functions},
            **{remote_tool.name: remote_tool for remote_tool in listing.tools},
        }

    def _build_tools(self, listing: ServerListing) -> list[AnyTool]:
        remote_tools = self._index_remote_tools(listing)
        for pattern in self._options.list_unmatched_patterns(remote_tools):
            message = f"{pattern!r}. The nearest are: {format_nearest_names(pattern, remote_tools, 5)}."
            self._log_tool_notice("MCP server has no such tool", pattern, message)

        withheld_names = self._find_withheld_tools(remote_tools)
        tools = []
        for remote_name in sorted(remote_tools):
            if remote_name in withheld_names or not self._options.is_included(remote_name):
                continue
            if tool := self._build_tool(remote_name, remote_tools[remote_name]):
                tool.credentials_key = self._credentials_key
                tools.append(tool)
        return tools

    def _find_withheld_tools(self, remote_names: Collection[str]) -> set[str]:
        """Return the tools that may have lost their guard, and log the reason.

        While a guard matches nothing, any tool that the options do not name exactly may be the guarded tool, renamed.
        """
        unmatched_guards = self._options.list_unmatched_guards(remote_names)
        implicit_names = self._options.find_implicit_tools(remote_names) if unmatched_guards else set()
        if implicit_names:
            tool_list = make_preview(", ".join(sorted(implicit_names)), 500)
            message = (
                f"{', '.join(map(repr, unmatched_guards))} in tools or exclude matches no tool, and the server may "
                f"have renamed it. These tools are not offered: {tool_list}. "
                "Correct or remove the entry, or list each tool by its exact name in include."
            )
            self._log_tool_notice("a guarded MCP tool is missing", unmatched_guards[0], message)

        misnamed_guards = self._options.find_misnamed_guards(remote_names, self._prefix)
        for remote_name, message in sorted(misnamed_guards.items()):
            self._log_tool_notice("MCP tool left out", remote_name, message)
        return implicit_names | misnamed_guards.keys()

    def _build_tool(self, remote_name: str, remote_tool: Hook | mcp_types.Tool) -> AnyTool | None:
        """Wrap one remote tool. Return None, and log the reason, if its schema is unusable."""
        if not isinstance(remote_tool, mcp_types.Tool):
            return Tool(remote_tool, self._resolve_tool_options(remote_name, "read"))

        declaration = [remote_tool.description or "", remote_tool.input_schema, remote_tool.output_schema]
        try:
            signature = schema.SchemaSignature(*redact_value(declaration, self._connection))
        except ValueError as error:
            self._log_tool_notice("MCP tool left out", remote_name, f"{remote_name}: {error}")
            return None

        hinted_effect = _get_hinted_effect(remote_tool.annotations) if self._options.trust_annotations else None
        options = self._resolve_tool_options(remote_name, hinted_effect)
        return Tool(self._create_call_function(remote_name, options), options, signature)

    def _resolve_tool_options(self, remote_name: str, hinted_effect: Effect | None) -> ToolOptions:
        """Apply `hinted_effect`, and then the matching entries of `tools`, on top of the options for all tools."""
        overrides: dict[str, Any] = {"effect": hinted_effect} if hinted_effect else {}
        overrides |= self._options.get_tool_overrides(remote_name)

        if not overrides.get("name"):
            name = make_tool_name(self._prefix, remote_name)
            if name in self._reserved_names or name in BUILTIN_TOOL_NAMES:
                name = make_tool_name(self._address.default_prefix, name)
            overrides["name"] = name
            if self._was_unprefixed:
                overrides["formerly"] = (*overrides.get("formerly", ()), make_tool_name(None, remote_name))
        return self._default_tool_options.model_copy(update=overrides)

    def _create_call_function(self, remote_name: str, options: ToolOptions) -> Hook:
        """Return the tool's function. It raises `ToolError` only if it is certain that no side effect happened."""
        connection = self._connection
        is_pooled = self._credentials_key is not None
        is_error_harmless = options.effect == "read" or self._options.has_harmless_errors(remote_name)

        async def call_tool(ctx: ToolContext, /, **arguments: Any) -> Any:
            try:
                # The pool can evict the connection at any time, so the call holds its own reference.
                async with connection.keep_open() if is_pooled else nullcontext():
                    return await _call_remote_tool(connection, remote_name, options, arguments, ctx)
            except RequestNotSentError as error:
                # Calls with other effects are retried. An earlier attempt of an idempotent call may also have arrived.
                if options.effect == "once":
                    raise ToolError(f"The call was not made. {error}") from None
                raise
            except ServerReportedError as error:
                if is_error_harmless:
                    raise ToolError(str(error)) from None
                raise

        return call_tool

    def _log_tool_notice(self, event: str, tool_name: str, message: str) -> None:
        log_notice(event, server=self._address.display_name, tool=tool_name, error=message)


async def _call_remote_tool(
    connection: Connection, remote_name: str, options: ToolOptions, arguments: dict[str, Any], ctx: ToolContext
) -> Any:
    # If a dead or changed server is detected before a write is sent, no person has to resolve an unknown outcome.
    if options.effect != "read":
        listing = await connection.refresh_listing()
        if all(remote_tool.name != remote_name for remote_tool in listing.tools):
            raise RequestNotSentError(f"The tool {options.name} no longer exists. Find another way.")

    metadata: Any = {"perdure/idempotency_key": ctx.idempotency_key}
    result = await connection.send_request(lambda client: client.call_tool(remote_name, arguments, meta=metadata))
    if result.is_error:
        message = connection.address.redact_text(get_error_text(result))
        raise ServerReportedError(message or "The tool failed, without a reason.")
    return redact_value(convert_result(result), connection)


async def _call_headers_hook(hook: Hook, ctx: ToolContext) -> dict[str, str] | None:
    headers = await call_hook_with_retries(hook, ctx)
    if headers is None:
        return None
    if not (isinstance(headers, Mapping) and all(isinstance(text, str) for text in (*headers, *headers.values()))):
        raise PerdureError("it must return a dict of strings, or None")
    return dict(headers)


def _assign_unique_prefixes(tools: Iterable[Any]) -> list[Any]:
    """Return an agent's tools, with each server replaced by a copy whose tool names cannot conflict with any other.

    The names depend only on the app. If they depended on the servers' current tools, a name could move to another
    server while a call to it waits for approval.
    """
    entries = list(tools)
    servers = [entry for entry in entries if isinstance(entry, MCP)]
    reserved_names = frozenset(entry.name for entry in entries if isinstance(entry, Tool))
    used_prefixes = {server._prefix for server in servers}

    for index, entry in enumerate(entries):
        if not isinstance(entry, MCP):
            continue
        server = entry._copy_without_cache()  # other agents may use the original too
        server._reserved_names = reserved_names
        if len(servers) > 1 and server._prefix is None:
            server._prefix = _find_unused_prefix(server._address.default_prefix, used_prefixes)
            server._was_unprefixed = entry is servers[0]
            used_prefixes.add(server._prefix)
        entries[index] = server
    return entries


def _find_unused_prefix(base_prefix: str, used_prefixes: Collection[str | None]) -> str:
    if base_prefix not in used_prefixes:
        return base_prefix
    numbered_prefixes = (f"{base_prefix}{number}" for number in count(2))
    return next(prefix for prefix in numbered_prefixes if prefix not in used_prefixes)


def _get_hinted_effect(annotations: mcp_types.ToolAnnotations | None) -> Effect | None:
    if not annotations or (annotations.read_only_hint is None and annotations.idempotent_hint is None):
        return None
    if annotations.read_only_hint:
        return "read"
    return "idempotent" if annotations.idempotent_hint else "once"
