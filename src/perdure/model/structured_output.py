"""Structured output: the type that a reply must have, and the extraction and validation of its JSON value."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pydantic

from perdure.app.signature import CompactSchemaGenerator
from perdure.core.masking.placeholders import may_contain_placeholder
from perdure.core.payloads.base import StructuredOutput
from perdure.core.payloads.contract import get_type_adapter
from perdure.core.payloads.steps import CallMode
from perdure.core.utils.text import sanitize_json
from perdure.core.utils.validation import describe_validation_error
from perdure.model.profiles import ModelProfile
from perdure.model.protocols import ParsedReply
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.json_parsing import parse_json_at, strip_code_fence

_JSON_START = re.compile(r"[\[{]")
_UNAMBIGUOUS_JSON_START = re.compile(r'\{\s*["\']|\[\s*["{\[]')
_MAX_JSON_STARTS = 1000
_PYTHON_TYPES = {"object": dict, "array": list}


def extract_json_answer(text: str, schema: dict[str, Any]) -> Any:
    """Return the one JSON value in `text`, which may be surrounded by prose.

    Raises:
        ValueError: There is no value, one is malformed, or several could match `schema`. The message is for the model.
    """
    with suppress(json.JSONDecodeError, RecursionError):
        return sanitize_json(json.loads(strip_code_fence(text)))

    values = _find_json_values(text)
    expected_type = _PYTHON_TYPES.get(str(schema.get("type")), object)
    candidates = [value for value in values if isinstance(value, expected_type)] or values
    if not candidates:
        raise ValueError("there is no JSON in it that stands alone")
    if len(candidates) > 1:
        raise ValueError("it holds more than one JSON value")
    return candidates[0]


def _find_json_values(text: str) -> list[Any]:
    """Return the distinct top-level objects and arrays in `text`, except those that read as prose."""
    values: list[Any] = []
    position = 0
    for _ in range(_MAX_JSON_STARTS):
        start_match = _JSON_START.search(text, position)
        if not start_match:
            return values
        start = start_match.start()
        try:
            value, position = parse_json_at(text, start)
        except ValueError:
            # A value that is nested in a malformed one must not be taken as the answer.
            follows_code_fence = re.search(r"```\w*\s*\Z", text[max(0, start - 40) : start])
            if follows_code_fence or _UNAMBIGUOUS_JSON_START.match(text, start):
                raise
            position = start + 1
            continue
        if not _is_prose(value, text, start, position) and value not in values:
            values.append(value)
    raise ValueError("it has too much beside the JSON")


def _is_prose(value: Any, text: str, start: int, end: int) -> bool:
    """Return whether `value` could be prose, such as a citation [2], a check box, or an index as in row["id"]."""
    line_prefix = text[text.rfind("\n", 0, start) + 1 : start]
    line_suffix = text[end : end + 200].partition("\n")[0]
    is_alone_on_line = re.fullmatch(r"\s*(```\w*)?\s*", line_prefix) and re.fullmatch(r"\s*(```)?\s*", line_suffix)
    if is_alone_on_line:
        return False
    is_subscript = isinstance(value, list) and re.search(r"[\w\])]\Z", line_prefix[-1:])
    if not value or is_subscript:
        return True
    if not isinstance(value, list) or not all(type(item) is int for item in value):
        return False
    # Within a sentence, a list of numbers is the answer only if it ends the text and the text has no other numbers.
    return len(value) == 1 or bool(re.search(r"\w", text[end:]) or re.search(r"\d", text[:start]))


@dataclass(frozen=True)
class ReplyType:
    """The type that a reply must have: the agent's output type, a team's entities, or a strategy's output."""

    schema: dict[str, Any]
    adapter: pydantic.TypeAdapter[Any]
    context: dict[str, Any] | None = None  # the validation context, which only a `StructuredOutput` has
    # The value keeps the fields that `adapter` does not declare, for the output types of the request's earlier holders.
    keeps_extra_fields: bool = False

    @classmethod
    def for_request(
        cls, runtime: Runtime, task: RunningTask, mode: CallMode, profile: ModelProfile
    ) -> ReplyType | None:
        """Return the reply type of a call in `mode`, or None if the reply is free text."""
        if mode.extracts_entities and task.spec.entities:
            entity_type = runtime.get_agent(task).resolved_strategy.entity_type
            return cls(task.spec.entities, get_type_adapter(entity_type or Any))

        if mode.output_name:
            output_class, schema = _get_output_class(mode.output_name)
            context = {
                "tools": task.permitted_tools,
                "members": task.member_descriptions,
                "given": mode.validation_context,
                "output": task.output_schema,
                **profile.validation_flags,
            }
            schema = _narrow_schema(schema, output_class.get_field_choices(context))
            return cls(schema, get_type_adapter(output_class), context)

        if not (mode.is_final and task.output_schema):
            return None
        adapter = runtime.get_output_adapter(task) if task.spec.output else get_type_adapter(Any)
        return cls(task.output_schema, adapter, keeps_extra_fields=task.output_schema != task.spec.output)

    async def parse_output(self, reply: ParsedReply, restore: Callable[[Any], Awaitable[Any]]) -> ParsedReply:
        """Return `reply` with its validated `output` as JSON, or with the fault "output" if it has no valid value.

        `restore` replaces the placeholders in an agent's output with their values. A `StructuredOutput` keeps its
        placeholders, because it is stored in Temporal's history.
        """
        json_text = strip_code_fence(reply.text)
        try:
            if self.context is None and may_contain_placeholder(json_text):
                json_text = json.dumps(await restore(extract_json_answer(reply.text, self.schema)))
            try:
                value = self.adapter.validate_json(json_text, context=self.context)
            except pydantic.ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid":
                    raise
                json_text = json.dumps(extract_json_answer(reply.text, self.schema))
                value = self.adapter.validate_json(json_text, context=self.context)
        except pydantic.ValidationError as error:
            return replace(reply, fault="output", detail=describe_validation_error(error))
        except ValueError as error:
            return replace(reply, fault="output", detail=str(error))

        output = self.adapter.dump_python(value, mode="json", by_alias=True)
        if self.keeps_extra_fields and isinstance(output, dict):
            raw_value = json.loads(json_text)
            if isinstance(raw_value, dict):
                output = raw_value | output
        return replace(reply, output=output)


@cache
def _get_output_class(name: str) -> tuple[type[StructuredOutput], dict[str, Any]]:
    output_class = StructuredOutput.classes_by_name[name]
    return output_class, output_class.model_json_schema(schema_generator=CompactSchemaGenerator)


def _narrow_schema(schema: dict[str, Any], choices: dict[str, list[str]]) -> dict[str, Any]:
    """Return the schema to show to a model.

    A field with `choices` becomes an enum, and an optional field with empty choices is removed. Titles and descriptions
    of types are removed too, because they were written for programmers.
    """
    narrow_schema = {keyword: value for keyword, value in schema.items() if keyword not in ("title", "description")}
    if "$defs" in schema:
        narrow_schema["$defs"] = {
            name: _narrow_schema(definition, choices) for name, definition in schema["$defs"].items()
        }
    if "properties" in schema:
        properties = {}
        for name, field_schema in schema["properties"].items():
            is_required = name in schema.get("required", ())
            if choices.get(name):
                # Models write every field, so an optional one must allow null, or a grammar would force a choice.
                properties[name] = {"enum": list(choices[name]) if is_required else [*choices[name], None]}
            elif is_required or name not in choices:
                properties[name] = field_schema
        narrow_schema["properties"] = properties
    return narrow_schema
