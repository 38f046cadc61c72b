"""Conversion of MCP results, resources and prompts to the values that a model receives."""

import base64
import json
import mimetypes
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from perdure.app.file import File
from perdure.app.mcp.address import redact_secrets
from perdure.app.mcp.connection import Connection, fetch_all_pages, ignore_unknown_method
from perdure.app.mcp.errors import McpRequestError, ServerReportedError
from perdure.core.errors import ToolError
from perdure.core.hooks.calling import Hook
from perdure.core.utils.text import format_nearest_names, to_text

if TYPE_CHECKING:
    import mcp
    import mcp_types

# Fields that are added to a result's structured content. Its own fields stay at the top level, where plans use them.
_TEXT_FIELD = "_text"
_FILES_FIELD = "_files"
_EMPTY_RESULT = "The call succeeded, and returned nothing."
_MAX_SUGGESTIONS = 10


def convert_result(result: mcp_types.CallToolResult) -> Any:
    """Convert a tool result to JSON and `File` objects."""
    text_blocks, files = _extract_files(result.content)
    return _attach_files(_merge_content(result.structured_content, text_blocks), files)


def get_error_text(result: mcp_types.CallToolResult) -> str:
    """Return the message of a failed tool result, including any structured content."""
    if result.structured_content:
        return to_text(_merge_content(result.structured_content, result.content))
    return join_text_blocks(result.content)


def get_structured_content(value: Any) -> Any:
    """Remove the text and files that `convert_result` added to a result's structured content."""
    added_fields = {_TEXT_FIELD, _FILES_FIELD}
    if isinstance(value, dict) and value.keys() & added_fields:
        return _unwrap_result({key: item for key, item in value.items() if key not in added_fields})
    return value


def join_text_blocks(blocks: Iterable[Any]) -> str:
    """Return the text of content blocks, one block per line, with a placeholder for each binary block."""
    return "\n".join(map(_get_block_text, blocks))


def redact_value(value: Any, connection: Connection) -> Any:
    """Recursively redact the credentials of `connection` in a JSON value, because a server may echo them."""
    secrets = connection.address.list_secrets(include_all_values=False)

    def redact_node(node: Any) -> Any:
        if isinstance(node, dict):
            return {redact_node(key): redact_node(child) for key, child in node.items()}
        if isinstance(node, list):
            return [redact_node(child) for child in node]
        return redact_secrets(node, secrets) if isinstance(node, str) else node

    return redact_node(value) if secrets else value


class ResourceReader:
    """The tools with which a model reads a server's resources and prompts.

    The names and docstrings of the public methods are the names and descriptions that the model sees.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def list_resources(self) -> Any:
        """List the documents and data that can be read. Use it to find the URI of one."""

        async def fetch_resources(client: mcp.Client) -> list[dict[str, Any]]:
            resources = await ignore_unknown_method(fetch_all_pages(client.list_resources, "resources"))
            templates = await ignore_unknown_method(
                fetch_all_pages(client.list_resource_templates, "resource_templates")
            )
            return _summarize_items(resources + templates, "uri", "uri_template")

        return await self._send_request(fetch_resources)

    async def read_resource(self, uri: str) -> Any:
        """Read a document or other data. Use it when you know its URI.

        Args:
            uri: A listed uri, or a listed uri_template with its {parts} filled in.
        """

        async def fetch_resource(client: mcp.Client) -> Any:
            text_blocks, files = _extract_files((await client.read_resource(uri)).contents)
            return _attach_files(join_text_blocks(text_blocks), files)

        return await self._send_request(fetch_resource, uri, self.list_resources)

    async def list_prompts(self) -> Any:
        """List the prepared instructions for common jobs. Use it to find the name and arguments of one."""

        async def fetch_prompts(client: mcp.Client) -> list[dict[str, Any]]:
            return _summarize_items(await fetch_all_pages(client.list_prompts, "prompts"), "arguments")

        return await self._send_request(fetch_prompts)

    async def get_prompt(self, name: str, arguments: dict[str, str] | None = None) -> Any:
        """Read the prepared instructions for a job. Use it when you know their name.

        Args:
            name: A listed prompt's name.
            arguments: Values for the arguments that it lists.
        """

        async def fetch_prompt(client: mcp.Client) -> str:
            messages = (await client.get_prompt(name, arguments)).messages
            if all(message.role == "user" for message in messages):
                return "\n\n".join(_get_block_text(message.content) for message in messages)
            return "\n\n".join(f"{message.role}: {_get_block_text(message.content)}" for message in messages)

        return await self._send_request(fetch_prompt, name, self.list_prompts)

    async def _send_request[T](
        self, request: Callable[[mcp.Client], Awaitable[T]], requested_name: str = "", list_items: Hook | None = None
    ) -> Any:
        """Return the redacted response. If the server reports an error, raise a `ToolError` with suggestions."""
        try:
            return redact_value(await self._connection.send_request(request), self._connection)
        except ServerReportedError as error:
            suggestions = await _suggest_names(requested_name, list_items) if list_items else ""
            raise ToolError(f"{error}{suggestions}") from None


async def _suggest_names(requested_name: str, list_items: Hook) -> str:
    """Return a sentence with the valid names nearest to `requested_name`. Small models guess instead of listing."""
    with suppress(ToolError, McpRequestError):
        names = [item.get("uri") or item.get("uri_template") or item.get("name", "") for item in await list_items()]
        return f". There are: {format_nearest_names(requested_name, names, _MAX_SUGGESTIONS)}"
    return ""


def _summarize_items(items: list[Any], *extra_fields: str) -> list[dict[str, Any]]:
    """Return the name, the description and `extra_fields` of each item, omitting empty values."""
    field_names = {"name", "description", *extra_fields}
    summaries = (item.model_dump(mode="json", include=field_names, exclude_none=True) for item in items)
    return [{name: value for name, value in summary.items() if value} for summary in summaries]


def _extract_files(blocks: Iterable[Any]) -> tuple[list[Any], list[File]]:
    """Return the blocks that are not binary, and a `File` for each one that is."""
    text_blocks = []
    files = []
    for block in blocks:
        if file := _convert_block_to_file(block):
            files.append(file)
        else:
            text_blocks.append(block)
    return text_blocks, files


def _attach_files(value: Any, files: list[File]) -> Any:
    if not files:
        return value
    if value in ("", _EMPTY_RESULT):
        return files if len(files) > 1 else files[0]
    if isinstance(value, dict):
        return {**value, _FILES_FIELD: files}
    value_field = _TEXT_FIELD if isinstance(value, str) else "result"
    return {value_field: value, _FILES_FIELD: files}


def _convert_block_to_file(block: Any) -> File | None:
    block = getattr(block, "resource", block)
    base64_data = getattr(block, "blob", None) or getattr(block, "data", None)
    if not isinstance(base64_data, str):
        return None

    uri_path = unquote(urlsplit(str(getattr(block, "uri", ""))).path)
    file_name = uri_path.rpartition("/")[2] or getattr(block, "type", "file")
    if "." not in file_name:
        file_name += mimetypes.guess_extension(block.mime_type or "") or ""
    try:
        return File(file_name, block.mime_type, base64.b64decode(base64_data))
    except ValueError:
        return None


def _merge_content(structured_content: Any, blocks: list[Any]) -> Any:
    """Combine a result's structured content with the text blocks that do not merely duplicate it."""
    if structured_content is None:
        return join_text_blocks(blocks) or _EMPTY_RESULT

    # For older clients, servers duplicate the structured content as text: in one block, or in one block per list item.
    value = _unwrap_result(structured_content)
    texts = [_get_block_text(block) for block in blocks]
    if isinstance(value, list) and len(value) == len(texts) and all(map(_is_text_of, texts, value, strict=True)):
        return value
    extra_texts = [
        text
        for text in texts
        if text.strip() and not (_is_text_of(text, value) or _is_text_of(text, structured_content))
    ]
    if not extra_texts:
        return value

    can_add_field = isinstance(structured_content, dict) and _TEXT_FIELD not in structured_content
    fields = structured_content if can_add_field else {"result": structured_content}
    return {_TEXT_FIELD: "\n".join(extra_texts), **fields}


def _unwrap_result(structured_content: Any) -> Any:
    """Remove the `{"result": …}` wrapper that servers put around a result that is not an object."""
    is_wrapped = isinstance(structured_content, dict) and structured_content.keys() == {"result"}
    return structured_content["result"] if is_wrapped else structured_content


def _is_text_of(text: str, value: Any) -> bool:
    """Return whether `text` equals `value`, or is its JSON encoding."""
    try:
        return bool(text == value or json.loads(text) == value)
    except ValueError, RecursionError:
        return False


def _get_block_text(block: Any) -> str:
    block = getattr(block, "resource", block)
    text = getattr(block, "text", None)
    if isinstance(text, str):
        return text
    if getattr(block, "type", None) == "resource_link":
        return f"[resource {block.name}: {block.uri}]"
    return f"[{getattr(block, 'mime_type', None) or 'binary'} content, which cannot be shown]"
