"""The tools that stand for other agents: one that runs an agent, and one that transfers the request to it.

Both only check the call. The workflow then starts the agent: see `workflows/engine/tool_calls.py` and
`workflows/strategies/transfers.py`.
"""

import copy
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from perdure.app.agent import Agent
from perdure.app.definition import build_output_schema
from perdure.app.tool import AnyTool, Tool, tool
from perdure.core.errors import AgentDisabledError, ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.names import make_transfer_tool_name
from perdure.store import deployments
from perdure.strategies.base import get_agent_name
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin


@tool(effect="read")
@mark_builtin
async def run_agent(request: Annotated[str, Field(pattern=r"\S")]) -> None:
    """Ask another agent to do something, and get its answer.

    Args:
        request: What it should do, with all that it needs to know.
    """
    raise ToolError("This tool has changed since the task began. Find another way.")


@tool(effect="read")
@mark_builtin
async def transfer(ctx: ToolContext, reason: str = "") -> str:
    """Transfer the request to another agent, who then answers the user.

    Args:
        reason: Why, in a few words.
    """
    deps: BuiltinToolDeps = ctx.deps
    runtime = deps.runtime
    call = deps.call
    targets = {name: spec.transfer for name, spec in deps.task.permitted_tools.items() if spec.transfer}
    target = targets.get(call.name)
    if not target:
        raise ToolError("This request has been transferred too often. Answer it yourself, as well as you can.")
    exchange = await runtime.transcripts.get_exchange(call.parent or "")
    first_transfer = next(tool_call.tool for tool_call in exchange.calls if tool_call.tool in targets)
    if first_transfer != call.name:
        raise ToolError(f"Only one transfer can be made, and {first_transfer} came first.")
    try:
        await deployments.require_enabled(runtime.database, target)
    except AgentDisabledError:
        raise ToolError(f"{target} is not available. Answer yourself, as well as you can.") from None
    return f"Transferred to {target}."


def build_agent_tools(agents: Mapping[str, Agent], agent: Agent) -> list[AnyTool]:
    """Build a tool for each agent that `agent` can call or transfer to. `agents` has the app's agents by name."""
    tools = []
    for callee in (agents[get_agent_name(reference)] for reference in agent.agent_tools):
        description = callee.description or f"Ask the agent {callee.name} to do something, and get its answer."
        tools.append(agent_tool := _copy_tool(run_agent, callee.name, description))
        agent_tool.delegate_agent = callee.name
        vars(agent_tool.signature)["returns"] = build_output_schema(callee)
    for callee in (agents[get_agent_name(reference)] for reference in agent.transfers):
        description = f"Transfer the request to {callee.name}, who then answers the user. {callee.description}".rstrip()
        tools.append(agent_tool := _copy_tool(transfer, make_transfer_tool_name(callee.name), description))
        agent_tool.transfer_target = callee.name
    return tools


def _copy_tool(template: AnyTool, name: str, description: str) -> AnyTool:
    options = template.declared_options.model_copy(update={"name": name, "description": description, "breaker": None})
    return Tool(template.function, options, copy.copy(template.signature))
