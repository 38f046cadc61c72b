"""One agent for each strategy. While BLOCK is set, each blocks halfway, so that one SIGKILL interrupts them all."""

import asyncio
import os
from pathlib import Path

from perdure import Agent, ToolContext, tool
from perdure.strategies import Auto, Plan, Reflexion, Tree


def append_line(path, line):
    with Path(path).open("a") as file:
        file.write(f"{line}\n")


@tool
def record_effect(ctx: ToolContext, label: str):
    append_line(ctx.context["effects"], label)
    return f"wrote {label}"


@tool(effect="read")
async def wait_if_blocked(ctx: ToolContext):
    if os.environ.get("BLOCK"):
        append_line("blocked", ctx.task_id)
        await asyncio.Event().wait()
    return "continued"


def require_improved_answer(answer):
    return None if answer == "Better." else "Not yet."


TOOLS = [record_effect, wait_if_blocked]
chain = Agent("chain", strategy="chain", tools=TOOLS)
plan = Agent("plan", strategy=Plan(concurrency=2), tools=TOOLS)
tree = Agent("tree", strategy=Tree(branches=2, depth=2), tools=TOOLS)
reflexion = Agent("reflexion", strategy=Reflexion(), tools=TOOLS, checks=[require_improved_answer])
auto = Agent("auto", strategy=Auto(["react", "plan"]), tools=TOOLS)
AGENTS = [chain, plan, tree, reflexion, auto]
