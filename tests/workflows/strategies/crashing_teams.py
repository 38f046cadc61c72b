"""One team for each team strategy. While BLOCK is set, the member `slow` never finishes."""

import asyncio
import os

from pydantic import BaseModel

from perdure import Agent, tool
from perdure.strategies import Graph, Node, Parallel, Route, Router


def append_line(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


@tool
def record_effect(ctx, member: str):
    append_line("effects", f"{ctx.task_id} {member}")


@tool(effect="read")
async def wait_if_blocked(ctx):
    if os.environ.get("BLOCK"):
        append_line("blocked", ctx.task_id)
        await asyncio.Event().wait()


class State(BaseModel):
    text: str = ""


MEMBERS = [Agent(name, instructions=name, tools=[record_effect, wait_if_blocked]) for name in ("quick", "slow")]
NODES = {member.name: Node(member, into="text") for member in MEMBERS}
pipeline = Agent("pipeline", strategy="pipeline", members=MEMBERS)
parallel = Agent("parallel", strategy=Parallel(merge="vote"), members=MEMBERS)
supervisor = Agent("supervisor", strategy="supervisor", members=MEMBERS)
router = Agent("router", strategy=Router([Route("all", to=MEMBERS, patterns=["."])]))
graph = Agent("graph", strategy=Graph(State, NODES, [("quick", "slow")]))
