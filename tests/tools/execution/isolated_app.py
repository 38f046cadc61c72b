"""Tools that run in separate processes. The tests load this file by its path."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from perdure import Agent, ToolContext, ToolError, tool


@dataclass
class Item:
    price: Decimal


@tool(process=True, effect="read", env=["PASSED"])
async def inspect_process(ctx: ToolContext, item: Item) -> dict:
    print("not a part of the result")
    variables = {name: os.environ.get(name) for name in ("PASSED", "SECRET")}
    return {"pid": os.getpid(), "user": ctx.user, "price": repr(item.price), **variables}


@tool(process=True)
def raise_tool_error() -> None:
    raise ToolError("Not today.")


@tool(process=True, effect="read", retries=0, memory_mb=200)
def allocate_memory() -> int:
    return len(bytearray(400 << 20))


@tool(process=True)
def exit_process() -> None:
    os._exit(3)


def block_with_child(pid_path: str) -> None:
    child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"])
    with open(pid_path, "a") as pid_file:
        print(os.getpid(), child.pid, file=pid_file)
    time.sleep(600)


@dataclass
class Printer:
    label: str

    @tool(process=True, undo=lambda result, path: Path(path).write_text(f"undid {result} in {os.getpid()}"))
    def print_label(self, path: str) -> str:
        return self.label


# The first three timeouts are those of `iterate_timeouts`, which a tool's process would be slow to import.
blocking_tools = [
    tool(block_with_child, name=f"block_{seconds}", process=True, timeout=seconds) for seconds in (3, 15, 75, 600)
]
other_tools = [inspect_process, raise_tool_error, allocate_memory, exit_process, Printer("paid").print_label]
agent = Agent("a", tools=[*blocking_tools, *other_tools])
