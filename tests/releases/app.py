"""The app whose tasks the release archives contain, and its scripted model.

It represents a user's existing program, and also runs under old releases. Do not change its agents' and tools' names or
schemas.
"""

import asyncio
import os
from pathlib import Path

from perdure import Agent, Budget, ToolContext, tool
from perdure.testing import call

KEY_FILE = "key"
EFFECTS_PATH = Path("effects")


def record_effect(line):
    with EFFECTS_PATH.open("a") as effects_file:
        effects_file.write(f"{line}\n")
    return f"Did {line}."


async def block_if_requested(task_id):
    if os.environ.get("BLOCK_WRITES"):
        Path(f"blocked-{task_id}").touch()
        await asyncio.Event().wait()


@tool(name="reserve", effect="idempotent", undo=lambda ctx, result: record_effect(f"{ctx.task_id} release"))
async def reserve_item(ctx: ToolContext):
    return record_effect(f"{ctx.task_id} reserve")


@tool(name="refund", approval=True)
async def refund_order(ctx: ToolContext):
    return record_effect(f"{ctx.task_id} refund")


@tool(name="ship", reconcile=lambda ctx: "Shipped." if f"{ctx.task_id} ship" in EFFECTS_PATH.read_text() else None)
async def ship_order(ctx: ToolContext):
    record_effect(f"{ctx.task_id} ship")
    await block_if_requested(ctx.task_id)
    return "Shipped."


clerk_agent = Agent("clerk", "Clerk.", tools=[reserve_item, refund_order, ship_order], budget=Budget(steps=10))
team_agent = Agent("team", strategy="pipeline", members=[clerk_agent])
planner_agent = Agent("planner", "Planner.", strategy="plan", tools=[reserve_item, refund_order, ship_order])
host_agent = Agent("host", "Host.", memory=True, knowledge="handbook")


def generate_reply(request):
    """Call the tools that a goal of the form "Do: TOOL TOOL." lists."""
    tool_names = request.text.partition("Do: ")[2].partition(".")[0].split()
    if request.tools and len(request.results) < len(tool_names):
        return call(tool_names[len(request.results)])
    if '"steps"' in request.messages[0]["content"]:
        steps = [
            {"id": name, "task": name, "tool": name, "after": tool_names[:index][-1:]}
            for index, name in enumerate(tool_names)
        ]
        return {"steps": steps}
    if '"facts"' in request.messages[0]["content"]:
        return {"facts": [{"text": "The user keeps bees.", "importance": 7}] if "Ann" in request.last else []}
    return "Done."
