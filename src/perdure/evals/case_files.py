"""The syntax of case files: reads YAML, JSON and JSON Lines into values that know their line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perdure.app.loading import yaml_document
from perdure.app.loading.yaml_document import YamlError, YamlValue
from perdure.app.loading.yaml_types import get_field_types
from perdure.core.errors import PerdureError
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import make_preview, replace_surrogates
from perdure.evals import measures
from perdure.evals.cases import CASE_LEVEL_FIELDS, MAX_TURNS, Case

INTERNAL_FIELDS = {"file", "line", "origin", "turn"}
# The fields that users write, with their types.
FIELD_TYPES = {
    **{name: annotation for name, annotation in get_field_types(Case).items() if name not in INTERNAL_FIELDS},
    "run": str,
}
_CASE_FIELDS = [*FIELD_TYPES, "turns"]
_TURN_FIELDS = [name for name in FIELD_TYPES if name not in (*CASE_LEVEL_FIELDS, "run")]
# The fields that a multi-turn case can set for all of its turns. Any other field belongs to one turn.
_SHARED_FIELDS = {
    *CASE_LEVEL_FIELDS,
    "agent",
    "permissions",
    "context",
    "budget",
    "results",
    "optional_tools",
    "status",
}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_YAML_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass
class CaseFile:
    """A parsed file. Each case has the file's defaults merged in, but its values are not yet validated."""

    cases: list[YamlValue]
    thresholds: dict[str, float | None]


def read_case_file(path: Path) -> CaseFile:
    """Parse the file at `path`, in the format that its suffix indicates.

    Raises:
        PerdureError: The file is not a valid case file. The message names the line.
    """
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        root = YamlValue(path, 1, "", list(_read_json_lines(path)))
    elif path.suffix.lower() in _YAML_SUFFIXES:
        root = yaml_document.read_yaml(path, expand_variables=False)
    else:
        raise PerdureError(f"{path} is not a file of cases. Give one that ends in .yaml or .jsonl.")

    case_list = root
    defaults: dict[str, YamlValue] = {}
    thresholds: dict[str, float | None] = {}
    if isinstance(root.content, dict):
        sections = _get_sections(root)
        case_list = sections.get("cases", replace(root, content=""))
        if "defaults" in sections:
            defaults = sections["defaults"].get_fields(FIELD_TYPES)
        if "thresholds" in sections:
            thresholds = _parse_thresholds(sections["thresholds"])

    if not case_list.content:
        raise case_list.create_error("there is no case. Each needs at least a goal")
    return CaseFile([_apply_defaults(case_value, defaults) for case_value in case_list.get_items()], thresholds)


def is_null(value: YamlValue) -> bool:
    """Return whether `value` is an explicit null, as opposed to a field with nothing after its colon."""
    return value.is_empty and bool(value.content)


@contextmanager
def locate_errors(value: YamlValue) -> Iterator[None]:
    """Add the file and line of `value` to a `PerdureError` that has no location."""
    try:
        yield
    except YamlError:
        raise
    except PerdureError as error:
        raise value.create_error(str(error)) from None


def _get_sections(root: YamlValue) -> dict[str, YamlValue]:
    """Return the non-empty top-level sections. Keys that start with "x-" are ignored, so they can hold anchors."""
    field_names = root.get_fields().keys()
    if "goal" in field_names or "turns" in field_names:
        raise root.create_error("start each case with '- ', as in '- goal: …'")
    extension_names = [name for name in field_names if name.startswith("x-")]
    sections = root.exclude_fields(*extension_names).get_fields(["cases", "defaults", "thresholds"])
    return {name: section for name, section in sections.items() if section.content}


def _parse_thresholds(section: YamlValue) -> dict[str, float | None]:
    thresholds = {}
    for name, value in section.get_fields().items():
        with locate_errors(value):
            thresholds[name] = measures.parse_threshold(name, value.text)
    return thresholds


def _apply_defaults(case_value: YamlValue, defaults: dict[str, YamlValue]) -> YamlValue:
    fields = case_value.get_fields(_CASE_FIELDS)
    if "turns" not in fields or is_null(fields["turns"]):
        return replace(case_value, content=defaults | fields).exclude_fields("turns")
    turns = replace(fields["turns"], content=_expand_turns(fields, defaults))
    return replace(case_value, content=fields | {"turns": turns})


def _expand_turns(case_fields: dict[str, YamlValue], defaults: dict[str, YamlValue]) -> list[YamlValue]:
    """Return each turn as a complete case, with the file's defaults and the case's shared fields merged in."""
    shared_fields = {name: value for name, value in case_fields.items() if name != "turns"}
    for name, value in shared_fields.items():
        if name not in _SHARED_FIELDS:
            raise value.create_error("a case with turns has this in each turn. Move it into one")

    turn_list = case_fields["turns"]
    turn_values = [] if turn_list.is_empty else turn_list.get_items()
    if not 0 < len(turn_values) <= MAX_TURNS:
        raise turn_list.create_error(f"give 1 to {MAX_TURNS} turns, each with a goal")

    turns = []
    for turn_value in turn_values:
        is_mapping = isinstance(turn_value.content, dict)  # a turn without expectations can be a plain goal
        turn_fields = turn_value.get_fields(_TURN_FIELDS) if is_mapping else {"goal": turn_value}
        turns.append(replace(turn_value, content=defaults | shared_fields | turn_fields))
    return turns


def _read_json_lines(path: Path) -> Iterator[YamlValue]:
    for line_number, raw_line in enumerate(read_text(path).split("\n"), 1):
        if line := raw_line.strip():
            yield _parse_json_line(YamlValue(path, line_number, "", "", expand_variables=False), line)


def _parse_json_line(location: YamlValue, line: str) -> YamlValue:
    if not line.startswith("{"):
        remedy = "For a list of cases, name the file .json" if line.startswith("[") else "Remove this line"
        raise location.create_error(
            f'expected one case, as in {{"goal": "…"}}, found {make_preview(line, 30)!r}. {remedy}'
        )
    try:
        return _convert_json_value(location, json.loads(line, object_pairs_hook=_reject_duplicate_keys, strict=False))
    except json.JSONDecodeError as error:
        message = f"this is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise location.create_error(f"{message}. Write each case as one object, on one line") from None
    except ValueError as error:
        raise location.create_error(str(error)) from None
    except RecursionError:
        raise location.create_error("this is nested too deeply") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{max(keys, key=keys.count)!r} is given twice. Keep one")
    return fields


def _convert_json_value(location: YamlValue, value: Any) -> YamlValue:
    """Convert parsed JSON to a tree of `YamlValue`, each with the line of `location` and its own field path."""

    def convert_child(path_suffix: str, child: Any) -> YamlValue:
        return _convert_json_value(replace(location, field=f"{location.field}{path_suffix}".lstrip(".")), child)

    match value:
        case dict():
            fields = {replace_surrogates(key): convert_child(f".{key}", child) for key, child in value.items()}
            return replace(location, content=fields)
        case list():
            return replace(location, content=[convert_child(f"[{index}]", child) for index, child in enumerate(value)])
        case str():
            return replace(location, content=replace_surrogates(value), is_quoted=True)
        case _:
            return replace(location, content=json.dumps(value), is_quoted=False)
