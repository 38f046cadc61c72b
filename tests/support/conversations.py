"""An agent whose scripted model follows the commands in each message, with a tool that blocks until released."""

import asyncio
import json
import re

from perdure import Agent, tool
from perdure.testing import call
from tests.support.processes import wait_until

ANN_CONVERSATION = {"user": "ann", "conversation": "c"}
_COMMAND_PATTERN = re.compile(r"Do: (.*?)\.(?:\s|$)")


def follow_commands(request):
    """`Do: look a, pay b.` makes those calls one after the other, and the answer is the last result."""
    command_indexes = [
        index
        for index, message in enumerate(request.messages)
        if message["role"] == "user" and "Do: " in message["content"]
    ]
    if not command_indexes or any(
        message["role"] == "assistant" and not message.get("tool_calls")
        for message in request.messages[command_indexes[-1] :]
    ):
        return "Fine."
    user_text = re.sub(r"(?s)\[While you waited.*", "", request.messages[command_indexes[-1]]["content"])
    if not (commands := _COMMAND_PATTERN.findall(user_text)):
        return "Fine."
    results = [message["content"] for message in request.messages[command_indexes[-1] :] if message["role"] == "tool"]
    if len(results) < len(steps := commands[-1].split(", ")):
        name, _, what = steps[len(results)].partition(" ")
        return call(name, **({"id" if name == "withdraw" else "what": what} if what else {}))
    return f"It said: {results[-1]}"


class Desk:
    def __init__(self, **pay_options):
        self.done = []
        self.entered = []
        self.release = asyncio.Event()

        @tool(name="look", effect="read")
        async def look_up_booking(what: str):
            return {"booking": f"BK-{what}-7731"}

        @tool(name="slow", effect="read", timeout=170)
        async def wait_for_release(what: str = ""):
            self.entered.append(what)
            await self.release.wait()
            return "waited"

        async def record_effect(what: str):
            self.done.append(what)
            return f"did {what}"

        self.tools = [
            look_up_booking,
            wait_for_release,
            tool(record_effect, name="ship"),
            tool(record_effect, name="pay", approval=True, **pay_options),
        ]

    def agent(self, name="desk", **options):
        return Agent(name, **{"tools": self.tools, **options})


async def wait_for_state(task, state):
    async def has_state():
        return (await task.status()).state == state

    await wait_until(has_state)
    return task


def list_tool_calls(request):
    functions = (tool_call["function"] for message in request.messages for tool_call in message.get("tool_calls") or ())
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
