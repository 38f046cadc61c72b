"""Compares an app with its last deployment, and checks its tools' versions and descriptions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from perdure.app import result_schema
from perdure.app.agent import Agent
from perdure.app.app import App, build_declared_definition
from perdure.app.definition import AgentSpec, Definition, ToolSpec
from perdure.app.model import Model
from perdure.app.tool import AnyTool
from perdure.client.check.schema_diff import Difference, Level, compare_schemas, resolve_reference
from perdure.core.payloads.contract import Budget
from perdure.core.utils.text import make_preview
from perdure.tools.versions import parse_version

# Matches a tool description that says when to use the tool.
_USAGE_HINT_PATTERN = re.compile(
    r"(?i)\b(when|whenever|if|unless|before|after|once|use (it|this)|call (it|this)|useful for)\b"
)
# Definition fields that are compared separately, or that are derived from other fields.
_NON_OPTION_FIELDS = {
    "task_settings",
    "tools",
    "output",
    "instructions_digest",
    "tool_queues",
    "has_explicit_steps",
    "callees",
}
# The names in the report of definition fields whose public option has another name.
_OPTION_NAME_BY_FIELD = {
    "options": "the strategy's options",
    "has_pending_hook": "on_pending",
    "has_check_functions": "checks",
    "wait_seconds": "wait",
    "summarise": "compaction",
}


@dataclass(frozen=True)
class AppChange:
    """A change to an agent, or to one of its tools. The field names are keys of `perdure check --json`."""

    agent: str
    tool: str | None
    level: Level
    details: list[str]
    # Set if the tool's version was not raised enough for a change of this level.
    version_fault: str | None = None


@dataclass(frozen=True)
class Advice:
    """A suggestion for improving a tool's description."""

    agent: str
    tool: str
    text: str


def find_current_tool(agent: Agent, name: str) -> AnyTool | None:
    """Return the tool of `agent` that is called `name`, or else one that lists `name` in `formerly`."""
    for tool in agent.function_tools:
        if tool.name == name:
            return tool
    return next((tool for tool in agent.function_tools if name in tool.options.formerly), None)


def find_changes(deployed: Definition, app: App) -> Iterator[AppChange]:
    """Yield each difference between the `deployed` definition and `app`."""
    current_specs = build_declared_definition(app).agents
    for name in deployed.agents | current_specs:
        if name not in current_specs:
            yield AppChange(name, None, "major", ["the agent was removed"])
        elif name not in deployed.agents:
            yield AppChange(name, None, "minor", ["the agent is new"])
        else:
            yield from _compare_agents(deployed.agents[name], current_specs[name], app.agents[name])


def find_advice(app: App) -> Iterator[Advice]:
    """Yield advice for each tool whose description or parameter descriptions are missing or unclear."""
    for agent in app.agents.values():
        for tool in agent.function_tools:
            if not tool.description:
                yield Advice(agent.name, tool.name, "it has no description; say what it does and when to use it")
            elif not _USAGE_HINT_PATTERN.search(tool.description):
                yield Advice(agent.name, tool.name, 'its description does not say when to use it; add "Use it when …"')

            schema = tool.signature.schema
            undocumented_names = [
                name
                for name, parameter_schema in schema.get("properties", {}).items()
                if not resolve_reference(parameter_schema, schema).get("description")
            ]
            if undocumented_names:
                text = f"nothing explains {', '.join(undocumented_names)}; add Args: to its docstring"
                yield Advice(agent.name, tool.name, text)


def compare_outputs(old_spec: AgentSpec, new_spec: AgentSpec) -> list[Difference]:
    """Compare the output types of two versions of an agent. Adding or removing the type is a major change."""
    if old_spec.output is not None and new_spec.output is not None:
        return compare_schemas(old_spec.output, new_spec.output, "the output")
    if old_spec.output == new_spec.output:
        return []
    return [Difference("major", "the type of the output changed")]


def _compare_agents(old_spec: AgentSpec, new_spec: AgentSpec, agent: Agent) -> Iterator[AppChange]:
    if differences := compare_outputs(old_spec, new_spec):
        details = [f"output: {difference.text}" for difference in differences]
        yield AppChange(agent.name, None, _get_highest_level(differences), details)
    if details := list(_describe_option_changes(old_spec, new_spec)):
        yield AppChange(agent.name, None, "minor", details)

    matched_names = set()
    for old_tool in old_spec.tools.values():
        # A definition can include built-in tools, which are not among the agent's function tools.
        function_tool = find_current_tool(agent, old_tool.name)
        new_tool = new_spec.tools.get(function_tool.name if function_tool else old_tool.name)
        if not new_tool:
            yield AppChange(agent.name, old_tool.name, "major", ["the tool was removed"])
            continue
        matched_names.add(new_tool.name)
        if differences := sorted(_compare_tools(old_tool, new_tool)):
            level = _get_highest_level(differences)
            version_error = _check_version_bump(old_tool.version, new_tool.version, level) if function_tool else None
            details = [difference.text for difference in differences]
            yield AppChange(agent.name, new_tool.name, level, details, version_error)

    for name in new_spec.tools:
        if name not in matched_names:
            yield AppChange(agent.name, name, "minor", ["the tool is new"])


def _describe_option_changes(old_spec: AgentSpec, new_spec: AgentSpec) -> Iterator[str]:
    """Compare every field of the two specs, so that an option that is added later is covered automatically."""
    if old_spec.instructions_digest not in (None, new_spec.instructions_digest):
        yield "the instructions changed"
    old_options = _get_options(old_spec)
    for field_name, new_value in _get_options(new_spec).items():
        old_value = old_options[field_name]
        if old_value == new_value:
            continue
        option_name = _OPTION_NAME_BY_FIELD.get(field_name, field_name)
        old_text = _format_option(old_value)
        new_text = _format_option(new_value)
        # A model's address and settings can contain credentials, so they are compared but not printed.
        if None in (old_text, new_text) or old_text == new_text:
            yield f"{option_name} changed"
        else:
            yield f"{option_name} was {old_text} and is {new_text}"


def _get_options(spec: AgentSpec) -> dict[str, Any]:
    fields = dict(spec) | dict(spec.task_settings)
    return {name: value for name, value in fields.items() if name not in _NON_OPTION_FIELDS}


def _format_option(value: Any) -> str | None:
    """Return a short form of `value`, or None if its type has none."""
    match value:
        case None:
            return "not set"
        case Model():
            return value.name
        case Budget():
            return ", ".join(f"{name}={limit}" for name, limit in vars(value).items() if limit is not None)
        case str() | int() | float():
            return make_preview(repr(value), 60)
        case list() if all(isinstance(item, str) for item in value):
            return make_preview(str(value), 200)
    return None


def _compare_tools(old_tool: ToolSpec, new_tool: ToolSpec) -> Iterator[Difference]:
    yield from compare_schemas(old_tool.parameters, new_tool.parameters)
    yield from _compare_result_types(old_tool, new_tool)
    if old_tool.name != new_tool.name:
        yield Difference("minor", f"renamed from {old_tool.name}")
    if old_tool.description != new_tool.description:
        yield Difference("minor", "the description changed")
    if old_tool.result_description not in ("", new_tool.result_description):
        yield Difference("minor", "the description of the result changed")

    if set(old_tool.once_per) != set(new_tool.once_per):
        old_fields = ", ".join(old_tool.once_per) or "none"
        new_fields = ", ".join(new_tool.once_per) or "none"
        yield Difference("minor", f"once_per was {old_fields} and is {new_fields}")
    elif old_tool.once_per != new_tool.once_per:
        yield Difference("minor", "the fields of once_per were reordered, which frees no key")

    for option_name, old_value, new_value in (
        ("permission", old_tool.permission, new_tool.permission),
        ("effect", old_tool.effect, new_tool.effect),
        ("approval", old_tool.approval, new_tool.approval),
        ("rule", old_tool.approval_rule, new_tool.approval_rule),
        ("task_queue", old_tool.task_queue, new_tool.task_queue),
    ):
        if old_value != new_value:
            level: Level = "major" if option_name == "permission" and new_value else "minor"
            yield Difference(level, f"{option_name} was {old_value or 'none'} and is {new_value or 'none'}")


def _compare_result_types(old_tool: ToolSpec, new_tool: ToolSpec) -> Iterator[Difference]:
    """A running plan can refer to the fields of a result, so removing a field or changing its type is major."""
    if not old_tool.returns:
        return
    if not new_tool.returns:
        yield Difference("major", "the type of the result is no longer declared")
        return

    old_types = result_schema.flatten_types(old_tool.returns)
    new_types = result_schema.flatten_types(new_tool.returns)
    for path in old_types | new_types:
        if path not in new_types:
            yield Difference("major", f"result{path} was removed")
        elif path not in old_types:
            yield Difference("minor", f"result{path} is new")
        elif old_types[path] != new_types[path]:
            old_text = "|".join(sorted(old_types[path]))
            new_text = "|".join(sorted(new_types[path]))
            level: Level = "minor" if old_types[path] == {"any"} else "major"
            yield Difference(level, f"result{path} was {old_text} and is {new_text}")


def _get_highest_level(differences: list[Difference]) -> Level:
    return "major" if any(difference.level == "major" for difference in differences) else "minor"


def _check_version_bump(old_version: str, new_version: str, level: Level) -> str | None:
    """Return an error message if `new_version` is too low for a change of `level`.

    Before 1.0.0, a major change increments the second component, and a minor change the third.
    """
    old_components = parse_version(old_version)
    index = 1 if level == "minor" else 0
    if old_components[0] == 0:
        index += 1
    min_components = [*old_components[:index], old_components[index] + 1, 0, 0][:3]
    if parse_version(new_version) >= min_components:
        return None

    min_version = ".".join(map(str, min_components))
    change = f"is still {old_version}" if old_version == new_version else f"went from {old_version} to {new_version}"
    return f"its version {change}, but the change is {level}; make it {min_version}"
