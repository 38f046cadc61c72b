"""Loads an evaluation suite from a case file and recorded runs, validates it against the app, and serializes it."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from perdure.app.app import App
from perdure.app.file import File
from perdure.app.loading import yaml_app
from perdure.app.loading.yaml_document import YamlValue
from perdure.app.loading.yaml_types import TypedReader, call_factory, get_field_types
from perdure.core.errors import PerdureError
from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.files import MAX_FILE_BYTES, FileInput
from perdure.core.settings import Settings
from perdure.core.utils.text import format_nearest_names
from perdure.evals import recorded_cases
from perdure.evals.case_files import (
    FIELD_TYPES,
    INTERNAL_FIELDS,
    JSON_LINES_SUFFIXES,
    is_null,
    locate_errors,
    read_case_file,
)
from perdure.evals.cases import CASE_LEVEL_FIELDS, Case, ExpectedCall, ExpectedStatus
from perdure.memory.knowledge.retrieval import get_knowledge_tools
from perdure.memory.long_term.tools import get_memory_tools
from perdure.store.database import Database
from perdure.store.files import FileOwner, FileStore
from perdure.tools import catalog
from perdure.tools.builtin.agent_tools import build_agent_tools

_STRING_LIST_FIELDS = ("contains", "steps", "optional_tools", "permissions")
_NONBLANK_FIELDS = ("rubric", "reference", "name")
_MAX_DEFAULT_NAME_CHARS = 60
_TYPED_READER = TypedReader(lambda value: {"import": value.to_json()}, {})


@dataclass
class Suite:
    """The cases of an evaluation, and the thresholds that its file sets."""

    cases: list[Case] = field(default_factory=list)
    thresholds: dict[str, float | None] = field(default_factory=dict)


async def load_suite(
    path: Path | None, run_ids: Sequence[str], app: App, settings: Settings, *, whole_conversation: bool = False
) -> Suite:
    """Return the cases in the file at `path`, followed by a case for each recorded run.

    With `whole_conversation`, a run's case contains every turn of the run's conversation.

    Raises:
        PerdureError: A case is invalid. For a case in the file, the message names its line.
    """
    suite = Suite()
    lines_by_name: dict[str, int] = {}
    if path:
        case_file = read_case_file(path)
        suite.thresholds = case_file.thresholds
        parser = _CaseParser(app, settings)
        for case_value in case_file.cases:
            turns = await parser.parse_turns(case_value)
            name = _choose_unique_name(turns[0].name, case_value, lines_by_name)
            lines_by_name[name] = case_value.line
            suite.cases += _rename_turns(turns, name)

    for run_id in dict.fromkeys(run_ids):
        if run_id not in lines_by_name:
            turns = await _load_recorded_case(run_id, app, settings, whole_conversation=whole_conversation)
            suite.cases += _rename_turns(turns, run_id)
    return suite


def serialize_cases(cases: Sequence[Case], path: Path) -> str:
    """Return the content of a case file, in the format that the suffix of `path` indicates."""
    entries: list[dict[str, Any]] = []
    for case in cases:
        fields = {name: value for name, value in case.to_payload().items() if name not in INTERNAL_FIELDS}
        if not case.turn:
            entries.append(fields)
            continue
        case_level_fields = {name: fields.pop(name) for name in CASE_LEVEL_FIELDS if name in fields}
        if case.turn == 1:
            entries.append(case_level_fields | {"name": case.name.removesuffix(format_turn_name("", 1)), "turns": []})
        entries[-1]["turns"].append(fields)

    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
    return yaml.dump(entries, Dumper=_QuotingDumper, allow_unicode=True, sort_keys=False, width=120)


def format_turn_name(case_name: str, turn_number: int) -> str:
    """Return the name under which reports list one turn of a case. Turn 0 is a single-turn case."""
    return f"{case_name}, turn {turn_number}" if turn_number else case_name


class _QuotingDumper(yaml.SafeDumper):
    """Quotes strings such as "1e3", which PyYAML leaves bare but `yaml_document` would parse as a number."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and re.match(r"[-+.\d]|(?i:true|false)$", data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def _choose_unique_name(name: str, case_value: YamlValue, lines_by_name: dict[str, int]) -> str:
    """Return `name`, with a counter appended if it is a default name that is taken. An explicit name must be unique.

    A default name comes from the goal and not from the line, so results stay comparable after a case is moved.
    """
    name_value = case_value.get_fields().get("name")
    if name_value and name in lines_by_name:
        raise name_value.create_error(f"the case on line {lines_by_name[name]} has this name too. Change one")

    unique_name = name
    counter = 1
    while unique_name in lines_by_name:
        counter += 1
        unique_name = f"{name} ({counter})"
    return unique_name


def _rename_turns(turns: list[Case], case_name: str) -> list[Case]:
    return [case.model_copy(update={"name": format_turn_name(case_name, case.turn)}) for case in turns]


async def _load_recorded_case(run_id: str, app: App, settings: Settings, *, whole_conversation: bool) -> list[Case]:
    try:
        turn_fields = await recorded_cases.load_recorded_turns(settings, run_id, whole_conversation=whole_conversation)
        turns = [Case(**fields) for fields in turn_fields]
    except ValueError:
        raise PerdureError(f"The run {run_id!r} is too large for a case. Write one with shorter results.") from None
    for turn in turns:
        app.get_agent(turn.agent)  # raises if this app lacks the agent
    return turns


@dataclass
class _AgentCapabilities:
    """The tools and steps that a case may name for an agent, including those of its members."""

    tool_parameters: dict[str, set[str] | None]  # each tool's parameter names, or None if it accepts any name
    step_names: list[str]
    is_complete: bool  # False if an agent has a toolset, whose tools are unknown until it connects


class _CaseParser:
    """Converts the values from a case file to `Case` objects, and validates them against the app."""

    def __init__(self, app: App, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._capabilities_by_agent: dict[str, _AgentCapabilities] = {}

    async def parse_turns(self, case_value: YamlValue) -> list[Case]:
        """Return one `Case` for each turn of `case_value`, or of the recorded run that it names."""
        fields = case_value.get_fields()
        if turn_list := fields.get("turns"):
            return [
                await self._parse_case(turn_value, {"turn": turn_number})
                for turn_number, turn_value in enumerate(turn_list.get_items(), 1)
            ]

        run_value = fields.get("run")
        if not run_value or run_value.is_empty:
            return [await self._parse_case(case_value, {})]
        with locate_errors(run_value):
            recorded_turns = await recorded_cases.load_recorded_turns(self._settings, run_value.text)
        return [await self._parse_case(case_value, recorded_fields) for recorded_fields in recorded_turns]

    async def _parse_case(self, case_value: YamlValue, base_fields: dict[str, Any]) -> Case:
        """Build a case from `base_fields`, overridden by the fields of `case_value`."""
        # Generated files use null for an omitted field. A field with no value at all is an error.
        null_names = [name for name, value in case_value.get_fields().items() if is_null(value)]
        case_value = case_value.exclude_fields(*null_names)
        values = case_value.get_fields()

        fields = base_fields | _parse_fields(case_value)
        if "goal" not in fields:
            raise case_value.create_error("goal is missing. Say what the agent is asked, or name a recorded run")
        if "files" in values:
            owner = FileOwner(fields.get("tenant"), fields.get("user"))
            fields["files"] = [await self._parse_file(file_value, owner) for file_value in fields["files"]]
        with locate_errors(values.get("agent", case_value)):
            fields["agent"] = self._app.get_agent(fields.get("agent")).name
        fields |= {"file": str(case_value.file.resolve()), "line": case_value.line}
        fields.setdefault("name", build_redacted_preview(fields["goal"], _MAX_DEFAULT_NAME_CHARS))
        case: Case = call_factory(case_value, lambda: Case(**fields), {})

        check_value = values.get("check")
        if check_value and not callable(yaml_app.import_object(check_value)):
            raise check_value.create_error(f"{check_value.display_text} is not a function")
        _validate_names(values, await self._get_capabilities(fields["agent"]))
        return case

    async def _parse_file(self, file_value: YamlValue, owner: FileOwner) -> FileInput:
        """Parse a stored file's id, or store the file at a path relative to the case file."""
        if isinstance(file_value.content, dict):
            file_input: FileInput = _TYPED_READER.build_instance(file_value, FileInput)
            return file_input

        path = file_value.file.parent / file_value.text
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise file_value.create_error(
                f"{file_value.display_text} is not a file of up to {MAX_FILE_BYTES // 10**6} MB beside this one"
            )
        file = File(path.name, data=path.read_bytes())
        async with Database.open(self._settings) as database:
            stored_file = await FileStore(database).add_file(file, owner, str(path.resolve()))
        return FileInput(stored_file.id)

    async def _get_capabilities(self, agent_name: str) -> _AgentCapabilities:
        if agent_name not in self._capabilities_by_agent:
            self._capabilities_by_agent[agent_name] = await _collect_capabilities(self._app, agent_name)
        return self._capabilities_by_agent[agent_name]


def _parse_fields(case_value: YamlValue) -> dict[str, Any]:
    """Convert the case's fields to Python values, except `files`, which remains a list of `YamlValue`."""
    for name, value in case_value.get_fields().items():
        if value.is_empty or (name in _NONBLANK_FIELDS and not value.text.strip()):
            raise value.create_error("this is empty. Fill it in, or remove it")

    fields = _TYPED_READER.read_arguments(
        case_value,
        FIELD_TYPES,
        **dict.fromkeys(_STRING_LIST_FIELDS, _parse_strings),
        status=_parse_statuses,
        tools=_parse_expected_calls,
        files=_to_list,
    )
    fields.pop("run", None)
    return fields


def _to_list(value: YamlValue | None) -> list[YamlValue]:
    """Return the items of a list field. A single item can be written without a list, and a missing field has none."""
    if value is None:
        return []
    return value.content if isinstance(value.content, list) else [value]


def _parse_strings(list_value: YamlValue) -> list[str]:
    return [value.text for value in _to_list(list_value)]


def _parse_statuses(list_value: YamlValue) -> list[ExpectedStatus]:
    return [_TYPED_READER.read_value(value, ExpectedStatus) for value in _to_list(list_value)]


def _parse_expected_calls(list_value: YamlValue) -> list[ExpectedCall]:
    return [_parse_expected_call(value) for value in _to_list(list_value)]


def _parse_expected_call(call_value: YamlValue) -> ExpectedCall:
    if not isinstance(call_value.content, dict):
        return ExpectedCall(name=call_value.text)
    if "name" not in call_value.get_fields(get_field_types(ExpectedCall)):
        raise call_value.create_error("name is missing. Add the tool's name")
    expected_call: ExpectedCall = _TYPED_READER.build_instance(call_value, ExpectedCall)
    return expected_call


async def _collect_capabilities(app: App, agent_name: str) -> _AgentCapabilities:
    agents = app.list_reachable_agents(app.agents[agent_name])
    builtin_tool_sources = (get_memory_tools, get_knowledge_tools, partial(build_agent_tools, app.agents))
    step_names = [member.name for member in agents[1:]]
    tool_parameters: dict[str, set[str] | None] = {}
    for agent in agents:
        step_names += [route.name for route in getattr(agent.resolved_strategy, "routes", ())]
        tools = (
            agent.function_tools if agent.toolsets else await catalog.list_deployed_tools(agent, builtin_tool_sources)
        )
        for tool in tools:
            # If several agents have a tool of this name, a case may use the parameters of any of them.
            schema = tool.signature.schema
            parameter_names = tool_parameters.get(tool.name, set())
            if parameter_names is None or schema.get("additionalProperties"):
                tool_parameters[tool.name] = None
            else:
                tool_parameters[tool.name] = {*parameter_names, *schema.get("properties", ())}

    is_complete = not any(agent.toolsets for agent in agents)
    return _AgentCapabilities(tool_parameters, [*step_names, *tool_parameters], is_complete)


def _validate_names(values: dict[str, YamlValue], capabilities: _AgentCapabilities) -> None:
    """Reject a step, tool or argument that the agent does not have. A typo would otherwise count against the agent."""

    def require_name(kind: str, name: str, location: YamlValue, valid_names: Collection[str]) -> None:
        if capabilities.is_complete and name not in valid_names:
            suggestions = format_nearest_names(name, valid_names, 5)
            raise location.create_error(f"the agent has no {kind} {name!r}. The nearest: {suggestions}")

    for step_value in _to_list(values.get("steps")):
        require_name("tool, member or route", step_value.text, step_value, capabilities.step_names)
    for tool_value in _to_list(values.get("optional_tools")):
        require_name("tool", tool_value.text, tool_value, capabilities.tool_parameters)
    if "results" in values:
        for tool_name, result_value in values["results"].get_fields().items():
            require_name("tool", tool_name, result_value, capabilities.tool_parameters)
    for call_value in _to_list(values.get("tools")):
        expected_call = _parse_expected_call(call_value)
        require_name("tool", expected_call.name, call_value, capabilities.tool_parameters)
        parameter_names = capabilities.tool_parameters.get(expected_call.name)
        if expected_call.arguments and parameter_names is not None:
            call_value.get_fields()["arguments"].get_fields(parameter_names)  # raises on an unknown name
