"""Looks up an agent's tools, and selects those that a model is offered.

A *pinned* tool is the `ToolSpec` that was stored when the task started, and is what its model sees. A *deployed* tool
is the code that this worker has now. A deployment can make the two differ.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from perdure.app.agent import Agent
from perdure.app.definition import AgentSpec, Definition, ToolSpec
from perdure.app.tool import AnyTool
from perdure.core.errors import PerdureError
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.steps import ToolCallSummary
from perdure.core.utils.text import compute_digest
from perdure.runtime.runtime import Runtime, ToolSource
from perdure.runtime.task import RunningTask
from perdure.store.exchange import Exchange, RequestedCall
from perdure.store.tasks import TaskRecord
from perdure.tools import files
from perdure.tools.builtin import skills
from perdure.tools.builtin.base import ask_person, read_result
from perdure.tools.builtin.tool_search import ToolIndex, find_tools
from perdure.tools.builtin.withdraw import withdraw

# A tool's name, description and parameter schema, as they are sent to a model.
type ToolDeclaration = dict[str, Any]

_READ_RESULT_SPEC = ToolSpec.from_tool(read_result)
_FIND_TOOLS_SPEC = ToolSpec.from_tool(find_tools)
_READ_ATTACHMENT_SPEC = ToolSpec.from_tool(files.read_attachment)
_WITHDRAW_SPEC = ToolSpec.from_tool(withdraw)
_MAX_LISTED_GROUPS = 50
_CALL_DIGEST_CHARS = 16


async def build_current_definition(runtime: Runtime, agent: Agent, ctx: ToolContext | None = None) -> Definition:
    """Describe `agent` and every agent that it can reach, as they are deployed now, for the task of `ctx` to pin."""
    reachable_agents = runtime.app.list_reachable_agents(agent)
    for reachable_agent in reachable_agents:
        if reachable_agent.skills:
            await runtime.pin_skills(reachable_agent.skills)

    specs = {}
    for reachable_agent in reachable_agents:
        agent_context = ctx and replace(ctx, agent=reachable_agent.name)
        tools = await list_deployed_tools(reachable_agent, runtime.tool_sources, agent_context)
        specs[reachable_agent.name] = AgentSpec.from_agent(reachable_agent, tools, runtime.app.agents)

    definition = Definition(agents=specs)
    return definition.copy_without_task_queues() if runtime.settings.one_queue else definition


async def list_deployed_tools(
    agent: Agent, tool_sources: Iterable[ToolSource], ctx: ToolContext | None = None
) -> list[AnyTool]:
    """List the agent's tools as they are deployed now. Without `ctx`, omit those that need a task's credentials.

    Raises:
        PerdureError: Two of the tools have the same name.
    """
    tools = list(agent.function_tools)
    if agent.asks:
        tools.append(ask_person)
    if agent.skills:
        tools.append(skills.create_read_skill_tool(agent.skills))
    for tool_source in tool_sources:
        tools += tool_source(agent)
    for toolset in agent.toolsets:
        task_toolset = await toolset.bind_to_task(ctx) if ctx else toolset
        tools += await task_toolset.list_tools()

    name_counts = Counter([read_result.name, find_tools.name, *(tool.name for tool in tools)])
    for name, count in name_counts.items():
        if count > 1:
            raise PerdureError(
                f"Agent {agent.name!r} has two tools called {name!r}, counting built-in ones. Rename one."
            )
    return tools


async def find_task_tool(runtime: Runtime, task: RunningTask, name: str) -> AnyTool | None:
    """Return the deployed code of the tool that `task` knows as `name`, including the task's built-in tools."""
    if task.record.history and name == get_withdraw_tool_name(task):
        return withdraw
    if name == files.get_attachment_tool_name(task):
        return files.read_attachment
    if task.spec.skills and name == skills.read_skill.name:  # The deployed agent may no longer have skills.
        return skills.read_skill
    return await find_deployed_tool(runtime, runtime.get_agent(task), task.record, name)


async def find_deployed_tool(runtime: Runtime, agent: Agent, record: TaskRecord, name: str) -> AnyTool | None:
    """Return the agent's deployed tool that has `name`, or else the one that lists `name` in `formerly`."""
    # Check these first, because listing a toolset can need a network request.
    for tool in (*agent.function_tools, read_result, find_tools, ask_person):
        if tool.name == name:
            return tool

    tools = await list_deployed_tools(agent, runtime.tool_sources, runtime.create_tool_context(record, record.key))
    for tool in tools:
        if tool.name == name:
            return tool
    return next((tool for tool in tools if name in tool.options.formerly), None)


def get_pinned_spec(task: RunningTask, name: str) -> ToolSpec | None:
    """Return the spec of the pinned or built-in tool that `task` knows as `name`, or None if there is none."""
    if name == _FIND_TOOLS_SPEC.name and _has_too_many_tools(task):
        return _FIND_TOOLS_SPEC
    if task.record.history and name == get_withdraw_tool_name(task):
        return _WITHDRAW_SPEC.model_copy(update={"name": name})
    if name == files.get_attachment_tool_name(task):
        return _READ_ATTACHMENT_SPEC.model_copy(update={"name": name})
    if name == _READ_RESULT_SPEC.name:
        return _READ_RESULT_SPEC
    return task.spec.tools.get(name)


def list_offered_tools(task: RunningTask, turns: Sequence[Sequence[Exchange]]) -> list[ToolDeclaration]:
    """List the tools to offer in the task's next model call.

    Every tool lengthens the prompt, so `read_result` is offered only while the prompt has a truncated result.

    Args:
        task: The task that calls the model.
        turns: The exchanges of each earlier turn in the prompt, followed by those of the task itself.
    """
    if _has_too_many_tools(task):
        declarations = _select_relevant_tools(task, turns)
    else:
        declarations = [_create_declaration(spec) for spec in task.permitted_tools.values()]

    exchanges = (exchange for turn in turns for exchange in turn)
    has_truncated_result = any(result.clipped for exchange in exchanges for result in exchange.results)
    return add_read_result_tool(declarations) if has_truncated_result else declarations


def list_planner_tools(task: RunningTask) -> list[ToolSpec]:
    """List the tools to describe to a planner: all permitted ones, or the best matches if there are too many."""
    if not _has_too_many_tools(task):
        return list(task.permitted_tools.values())
    selected_names = ToolIndex.for_task(task).select_tools([(_build_search_query(task), [])])
    return [spec for name, spec in task.permitted_tools.items() if name in selected_names]


def add_read_result_tool(tools: list[ToolDeclaration]) -> list[ToolDeclaration]:
    """Return `tools` with `read_result` at the end, unless it is already among them."""
    declaration = _create_declaration(_READ_RESULT_SPEC)
    return tools if declaration in tools else [*tools, declaration]


def add_read_attachment_tool(task: RunningTask, tools: list[ToolDeclaration]) -> list[ToolDeclaration]:
    """Return `tools` with the built-in tool that reads the task's files."""
    return _add_builtin_tool(tools, _READ_ATTACHMENT_SPEC, files.get_attachment_tool_name(task))


def add_withdraw_tool(task: RunningTask, tools: list[ToolDeclaration]) -> list[ToolDeclaration]:
    """Return `tools` with the built-in tool that withdraws a request of an earlier turn."""
    return _add_builtin_tool(tools, _WITHDRAW_SPEC, get_withdraw_tool_name(task))


def may_need_withdraw(task: RunningTask) -> bool:
    """Return whether `task` is a turn of a conversation whose agent can wait for a person."""
    if task.trial or not task.record.history:
        return False
    return any(spec.approval != "never" or spec.name == ask_person.name for spec in task.permitted_tools.values())


def get_withdraw_tool_name(task: RunningTask) -> str:
    """Return an unused name for the built-in `withdraw` tool. A bank's agent may have its own `withdraw`."""
    return task.get_unused_tool_name(withdraw.name, "_request")


def create_call_summary(runtime: Runtime, task: RunningTask, call: RequestedCall) -> ToolCallSummary:
    """Describe a call that a model requested, with the fields that the workflow needs to schedule it."""
    spec = get_pinned_spec(task, call.tool)
    transfer_target = spec.transfer if spec else None
    return ToolCallSummary(
        text=task.build_call_preview(call.tool, call.arguments),
        digest=compute_digest(call.tool, call.arguments)[:_CALL_DIGEST_CHARS],
        tool=spec.name if spec else "",
        is_write=bool(spec and spec.effect != "read"),
        is_quick=runtime.last_call_was_quick.get((task.record.agent, call.tool), False),
        condense=spec and spec.condense,
        task_queue=spec and spec.task_queue,
        runs_agent=bool(spec and spec.agent),
        transfer=transfer_target,
        shares_transcript=bool(transfer_target and _can_share_transcript(task, transfer_target)),
    )


def _can_share_transcript(task: RunningTask, agent_name: str) -> bool:
    """Return whether that agent can continue the task's transcript, which is stored with the task's masking applied."""
    definition = task.definition
    uses_react = definition.agents[agent_name].task_settings.strategy == "react"
    return uses_react and definition.get_masking(agent_name) == task.masking


def _has_too_many_tools(task: RunningTask) -> bool:
    return len(task.permitted_tools.keys() - {ask_person.name}) > task.spec.max_tools


def _build_search_query(task: RunningTask) -> str:
    """Return the text by which tools are selected. A lesson can name a tool that the goal does not suggest."""
    return f"{task.record.background.get('lessons', '')} {task.record.goal}".lstrip()


def _select_relevant_tools(task: RunningTask, turns: Sequence[Sequence[Exchange]]) -> list[ToolDeclaration]:
    """Return the tools that best match the task, followed by `find_tools`.

    They keep the agent's own order, so that the prompt changes only when the selection does.
    """
    index = ToolIndex.for_task(task)
    earlier_goals = [" ".join(turn[0].notes[:1]) for turn in turns[:-1]]
    queries = [*earlier_goals, _build_search_query(task)]
    selected_names = index.select_tools(list(zip(queries, turns, strict=True))) | {ask_person.name}
    declarations = [_create_declaration(spec) for name, spec in task.permitted_tools.items() if name in selected_names]

    search_declaration = _create_declaration(_FIND_TOOLS_SPEC)
    if index.groups:
        search_declaration["description"] += f" Groups: {', '.join(index.groups[:_MAX_LISTED_GROUPS])}."
    return [*declarations, search_declaration]


def _add_builtin_tool(tools: list[ToolDeclaration], spec: ToolSpec, name: str) -> list[ToolDeclaration]:
    """Append a tool, but keep `read_result` last, so that the order does not depend on which was needed first."""
    declarations = [*tools, _create_declaration(spec) | {"name": name}]
    return sorted(declarations, key=lambda declaration: declaration["name"] == _READ_RESULT_SPEC.name)


def _create_declaration(spec: ToolSpec) -> ToolDeclaration:
    return {"name": spec.name, "description": spec.full_description, "parameters": spec.parameters}
