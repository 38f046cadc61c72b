"""Following a server's cursors."""

import pytest
from mcp import MCPError
from mcp.server import Server
from mcp_types import ListResourcesResult, ListToolsResult, Resource, Tool

from perdure import MCP


@pytest.mark.parametrize(
    ("pages_by_cursor", "expected_names"),
    [
        ({None: (["a"], ""), "": (["b"], "2"), "2": (["c"], None)}, ["a", "b", "c"]),
        ({None: ([], ""), "": ([], "2"), "2": (["a"], None)}, ["a"]),
        ({None: (["a"], "1"), "1": (["b"], ""), "": (["a"], "1")}, ["a", "b"]),
        ({None: (["a", "b"], ""), "": (["b", "a"], "")}, ["a", "b"]),
        ({None: (["a"], ""), "": ([], "")}, ["a"]),
        ({None: (["a"], "")}, ["a"]),
    ],
    ids=["continues", "empty pages", "restarts", "repeats", "stays empty", "is refused"],
)
async def test_an_empty_cursor_is_followed_and_no_tool_is_listed_twice(serve_mcp, pages_by_cursor, expected_names):
    async def list_tools(ctx, params):
        cursor = params.cursor if params else None
        if cursor not in pages_by_cursor:
            raise MCPError(-32602, "Invalid cursor")
        names, next_cursor = pages_by_cursor[cursor]
        tools = [Tool(name=name, input_schema={"type": "object"}) for name in names]
        return ListToolsResult(tools=tools, next_cursor=next_cursor)

    server = MCP((await serve_mcp(Server("paged", on_list_tools=list_tools))).url)
    async with server.connect():
        assert [tool.name for tool in await server.list_tools()] == expected_names


async def test_resources_after_an_empty_first_page_are_offered(serve_mcp):
    async def list_resources(ctx, params):
        if params is None or params.cursor is None:
            return ListResourcesResult(resources=[], next_cursor="")
        return ListResourcesResult(resources=[Resource(name="fees", uri="shop://fees")])

    server = MCP((await serve_mcp(Server("paged", on_list_resources=list_resources))).url)
    async with server.connect():
        assert [tool.name for tool in await server.list_tools() if tool.name.endswith("read_resource")]
