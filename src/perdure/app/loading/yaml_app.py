"""The loader that builds an `App` from a YAML file, including its tools, MCP servers and import paths."""

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.app.agent import Agent, AgentReference
from perdure.app.app import App
from perdure.app.definition import AgentSpec
from perdure.app.loading.yaml_document import YamlError, YamlValue, read_yaml
from perdure.app.loading.yaml_types import TypedReader, call_factory, get_field_types
from perdure.app.mcp.options import ServerOptions
from perdure.app.mcp.toolset import MCP
from perdure.app.middleware import Middleware, validate_middleware
from perdure.app.model import Model
from perdure.app.sandbox import Sandbox
from perdure.app.skills import Skills
from perdure.app.tool import AnyTool, Tool, ToolOptions, Toolset, tool
from perdure.app.tool_validation import validate_tool
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, describe_user_error
from perdure.core.utils.module_loader import add_to_sys_path, import_file
from perdure.core.utils.text import format_nearest_names
from perdure.strategies import Graph, Node, Route, Supervisor

_TOOL_OPTION_TYPES = get_field_types(ToolOptions)
# Fields whose YAML type differs from their annotation. For example, YAML refers to an agent by its name.
_FIELD_TYPE_OVERRIDES: dict[type, dict[str, Any]] = {
    Agent: {"members": list[str], "transfers": list[str]},
    Graph: {"nodes": dict[str, Node | str]},
    Model: {"api_key": Callable[..., Any]},
    Node: {"agent": str},
    Route: {"to": str | list[str]},
    Sandbox: {"read": list[Path], "write": list[Path]},
    Supervisor: {"fallback": str | None},
}
_TOP_LEVEL_FIELDS = ["agents", "lifespan", "middleware"]
_IMPORT_PATH = re.compile(r"([\w.]+):([\w.]+)|([\w.]+)\.(\w+)")  # module:attribute, or module.attribute
_MAX_SUGGESTIONS = 5


def load_yaml_app(path: Path) -> App:
    """Load the app in the YAML file at `path`.

    Raises:
        PerdureError: If the file is invalid. The message has the line number and the field.
    """
    root = read_yaml(path)
    try:
        return _YamlAppLoader(path).build_app(root)
    except RecursionError:
        raise root.create_error("the file is nested too deeply") from None


def import_object(value: YamlValue) -> Any:
    """Import the object that `value` names, as `module:name`. Modules next to the YAML file take precedence.

    Raises:
        YamlError: If `value` is not an import path, or the import fails.
    """
    return _YamlAppLoader(value.file.resolve()).import_object(value)


class _YamlAppLoader:
    """Builds the objects that one YAML file declares."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._import_file = functools.cache(import_file)
        self._reader = TypedReader(self.import_object, _FIELD_TYPE_OVERRIDES)
        self._agent_entries: dict[str, YamlValue] = {}
        self._servers_by_options: dict[str, MCP] = {}

    def build_app(self, root: YamlValue) -> App:
        if root.is_empty:
            raise root.create_error("the file is empty. Begin it with 'agents:'")
        # As in a Compose file, fields named x-… are ignored, so that they can define anchors.
        extension_names = [name for name in root.get_fields() if name.startswith("x-")]
        fields = root.exclude_fields(*extension_names).get_fields(_TOP_LEVEL_FIELDS)

        agents_value = fields.get("agents")
        if not agents_value or not agents_value.content:
            raise (agents_value or root).create_error("there is no agent. Add 'agents:', and under it '- name: …'")
        self._index_agent_entries(agents_value)
        agents = [self._build_agent(entry) for entry in self._agent_entries.values()]

        lifespan = self._read_lifespan(fields["lifespan"]) if "lifespan" in fields else None
        middleware = self._read_middleware(fields["middleware"]) if "middleware" in fields else None
        try:
            return App(agents, lifespan, str(self._path), middleware=middleware)
        except PerdureError as error:
            raise agents_value.create_error(str(error)) from None

    def import_object(self, value: YamlValue) -> Any:
        match = _IMPORT_PATH.fullmatch(value.token)
        module_name, attribute_path = filter(None, match.groups()) if match else ("", "")
        if not all(part.isidentifier() for part in f"{module_name}.{attribute_path}".split(".")):
            raise value.create_error(f"expected an import path, such as module:name, found {value.display_text}")

        target: Any = self._import_module(module_name.removesuffix(".py"), value)
        for name in attribute_path.split("."):
            if not hasattr(target, name):
                public_names = [attribute for attribute in dir(target) if not attribute.startswith("_")]
                suggestions = format_nearest_names(name, public_names, _MAX_SUGGESTIONS)
                raise value.create_error(f"{module_name} has no {name!r}. The nearest names: {suggestions}")
            target = getattr(target, name)
        return target

    def _import_module(self, name: str, value: YamlValue) -> ModuleType:
        directory = self._path.parent
        add_to_sys_path(directory)
        try:
            sibling_file = directory / f"{name}.py"
            return self._import_file(sibling_file) if sibling_file.is_file() else importlib.import_module(name)
        except YamlError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                sibling_names = [path.stem for path in directory.glob("*.py")]
                suggestions = format_nearest_names(name, sibling_names, _MAX_SUGGESTIONS)
                raise value.create_error(
                    f"there is no module {name!r}. Modules next to this file: {suggestions}"
                ) from None
            raise value.create_error(f"{name} cannot be imported: {describe_user_error(error)}") from None

    def _index_agent_entries(self, agents_value: YamlValue) -> None:
        """Record all entries by name before any is built, so that an agent can refer to a later one."""
        for entry in _list_agent_entries(agents_value):
            name_value = entry.get_fields(get_field_types(Agent)).get("name")
            if not name_value:
                raise entry.create_error("name is missing. Add it")
            first_entry = self._agent_entries.setdefault(name_value.text, entry)
            if first_entry is not entry:
                raise name_value.create_error(
                    f"the agent on line {first_entry.line} is called {name_value.display_text} too. Use unique names"
                )

    def _build_agent(self, entry: YamlValue) -> Agent:
        agent: Agent = self._reader.build_instance(
            entry,
            Agent,
            tools=self._read_tools,
            instructions=self._read_instructions,
            output=self._read_output,
            middleware=self._read_middleware,
        )

        # `App` repeats these two checks, but cannot report the line.
        for delegate in agent.direct_delegates:
            if isinstance(delegate, str) and delegate not in self._agent_entries:
                suggestions = format_nearest_names(delegate, self._agent_entries, _MAX_SUGGESTIONS)
                message = f"there is no agent {delegate!r} in this file. The nearest: {suggestions}"
                raise (entry.find_scalar(delegate) or entry).create_error(message)
        try:
            AgentSpec.from_agent(agent, agent.function_tools)
        except PerdureError as error:
            raise entry.get_fields().get("output", entry).create_error(str(error)) from None
        return agent

    def _read_lifespan(self, value: YamlValue) -> Hook | None:
        lifespan: Hook | None = self._reader.read_value(value, Callable[..., Any] | None)
        if lifespan is not None and not callable(lifespan):
            raise value.create_error("this is not a function")
        return lifespan

    def _read_middleware(self, value: YamlValue) -> list[Middleware]:
        return [middleware for entry in value.get_items() for middleware in self._import_middleware(entry)]

    def _import_middleware(self, entry: YamlValue) -> Any:
        """Import an instance, a list of instances, or a class without constructor arguments. Return a list."""
        target = self.import_object(entry)

        def create_middleware() -> list[Middleware]:
            return validate_middleware(target() if isinstance(target, type) else target)

        return call_factory(replace(entry, content={}), create_middleware, {})

    def _read_output(self, value: YamlValue) -> Any:
        return None if value.is_empty else self.import_object(value)

    def _read_instructions(self, value: YamlValue) -> Any:
        if not isinstance(value.content, dict) or "mcp" not in value.content:
            return self._reader.read_value(value, get_field_types(Agent)["instructions"])

        server = self._read_server(value.exclude_fields("prompt", "arguments"))
        prompt_value = value.content.get("prompt")
        if not prompt_value:
            raise value.create_error("prompt is missing. Name one of the server's prompts")

        arguments_value = value.content.get("arguments")
        arguments = self._reader.read_value(arguments_value, dict[str, str]) if arguments_value else {}
        if not (isinstance(arguments, dict) and all(isinstance(name, str) for name in arguments)):
            raise (arguments_value or value).create_error("this is not a mapping of names to values")
        return server.prompt(prompt_value.text, **arguments)

    def _read_tools(self, value: YamlValue) -> list[Any]:
        return [self._read_tool_entry(entry) for entry in value.get_items()]

    def _read_tool_entry(self, entry: YamlValue) -> Any:
        match entry.content:
            case {"mcp": _}:
                return self._read_server(entry)
            case {"skills": _}:
                return Skills(self._reader.read_arguments(entry, {"skills": Path})["skills"].absolute())
            case {"agent": _}:
                return AgentReference(self._reader.read_arguments(entry, {"agent": str})["agent"])
            case {"tool": YamlValue() as import_path}:
                options = self._reader.read_arguments(entry.exclude_fields("tool"), _TOOL_OPTION_TYPES)
                return self._import_tool(entry, import_path, options)
            case dict():
                raise entry.create_error(
                    "expected 'tool: module:function' with its options, 'mcp: URL or command', "
                    "'skills: directory' or 'agent: name'"
                )
            case _:
                return self._import_tool(entry, entry, {})

    def _import_tool(self, entry: YamlValue, import_path: YamlValue, options: dict[str, Any]) -> Any:
        target = self.import_object(import_path)
        if not options and not isinstance(target, Tool) and isinstance(target, Toolset | Skills | Agent):
            return target
        if not callable(target):
            raise import_path.create_error(f"{import_path.display_text} is not a function")

        def create_tool(**tool_options: Any) -> AnyTool:
            function_tool = target if isinstance(target, Tool) and not tool_options else tool(target, **tool_options)
            validate_tool(function_tool)
            return function_tool

        return call_factory(entry if options else replace(entry, content={}), create_tool, options)

    def _read_server(self, value: YamlValue) -> MCP:
        field_types = _TOOL_OPTION_TYPES | get_field_types(ServerOptions)
        field_types["mcp"] = field_types.pop("server")
        options = self._reader.read_arguments(value, field_types)
        options["server"] = options.pop("mcp", "")
        # Paths are relative to the YAML file, regardless of the worker's working directory.
        options["cwd"] = self._path.parent / (options.get("cwd") or "")

        # Agents that declare the same server share one connection.
        cache_key = repr(sorted(options.items()))
        if cache_key not in self._servers_by_options:
            self._servers_by_options[cache_key] = call_factory(value, MCP, options)
        return self._servers_by_options[cache_key]


def _list_agent_entries(agents_value: YamlValue) -> list[YamlValue]:
    """Return one mapping with a `name` for each agent. `agents` is either a list, or a mapping by name."""
    if not isinstance(agents_value.content, dict):
        return agents_value.get_items()

    name_value = agents_value.content.get("name")
    if name_value and isinstance(name_value.content, str) and not name_value.is_empty:
        raise name_value.create_error("start each agent with '- ', as in '- name: …'")

    entries = []
    for name, entry in agents_value.content.items():
        fields = {} if entry.is_empty else entry.get_fields()
        entries.append(replace(entry, content={"name": replace(entry, content=name), **fields}))
    return entries
