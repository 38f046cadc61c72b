"""A server built with the official SDK. Run as a script, it uses stdio and appends its side effects to a file."""

import asyncio
import os
import sys
import time
from pathlib import Path
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.resolve import ListRoots, Resolve
from mcp_types import ListRootsResult, ToolAnnotations


def request_roots() -> ListRoots:
    return ListRoots()


def create_shop_server(record_effect):
    server = MCPServer("shop", log_level="CRITICAL")
    add_tools(server, record_effect)
    add_resources_and_prompts(server)
    return server


def add_tools(server, record_effect):
    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def get_order(order: str) -> dict[str, str]:
        """Look up an order."""
        if order == "none":
            raise ToolError("No such order.")
        return {"order": order, "state": "shipped"}

    @server.tool(name="refund")
    async def issue_refund(ctx: Context, amount: int, then: str = "return") -> str:
        """Refund an amount."""
        record_effect(f"refund {amount}")
        if then == "exit":
            os._exit(1)
        if then == "freeze":
            time.sleep(600)
        if then == "wait":
            await asyncio.Event().wait()
        if then == "fail":
            raise ToolError(f"The receipt could not be sent with {(ctx.headers or {}).get('authorization')}.")
        return "refunded"

    @server.tool(name="key", annotations=ToolAnnotations(idempotent_hint=True))
    def get_idempotency_key(ctx: Context) -> str:
        return ctx.request_context.meta["perdure/idempotency_key"]

    @server.tool(name="about")
    def describe_process(roots: Annotated[ListRootsResult, Resolve(request_roots)]) -> dict[str, object]:
        return {"pid": os.getpid(), "roots": [str(root.uri) for root in roots.roots], "env": dict(os.environ)}

    @server.tool(name="swap")
    async def replace_refund_tool(ctx: Context) -> str:
        server.remove_tool("refund")
        server.add_tool(lambda: "credited", name="credit")
        await ctx.notify_tools_changed()
        return "swapped"


def add_resources_and_prompts(server):
    @server.resource("shop://policy", name="policy")
    def get_policy() -> str:
        return "Refunds within 30 days."

    @server.resource("shop://orders/{order}", name="receipt")
    def get_receipt(order: str) -> str:
        return f"Receipt of {order}."

    @server.prompt(name="support")
    def render_support_prompt(customer: str, tone: str = "kind") -> str:
        return f"Be {tone} to {customer}."


if __name__ == "__main__":

    def record_effect(line):
        with Path(sys.argv[1]).open("a") as file:
            print(line, file=file)

    create_shop_server(record_effect).run()
