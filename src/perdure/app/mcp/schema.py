"""The `Signature` of an MCP tool, which is defined by a JSON Schema instead of a Python function."""

import base64
import copy
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jsonschema
import referencing

from perdure.app.file import FILE_SCHEMA_FORMAT, resolve_file
from perdure.app.json_schema import Schema, coerce_value, list_alternatives, resolve_reference
from perdure.app.mcp.content import get_structured_content
from perdure.app.signature import InvalidArgumentsError
from perdure.core.utils.text import make_preview

_COMPOSITION_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}
# With any of these, a schema can allow arguments that its `properties` do not list.
_OPEN_SCHEMA_KEYWORDS = {"additionalProperties", "patternProperties", "if", *_COMPOSITION_KEYWORDS}
# Anthropic or OpenAI reject the entire request if one tool's schema has any of these at its top level.
_UNSUPPORTED_ROOT_KEYWORDS = {"not", "enum", "const", *_COMPOSITION_KEYWORDS}
_BASE64_PATTERN = re.compile(r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/=]{4})?")
_MAX_REPORTED_ERRORS = 10


class SchemaSignature:
    """The signature of a server's tool.

    The model receives `schema`, which is simplified to what providers accept. Arguments are validated against the
    server's original schema.

    Raises:
        ValueError: If `input_schema` is invalid, or cannot be simplified.
    """

    takes_context = True
    result_description = ""

    def __init__(self, description: str, input_schema: Schema, output_schema: Schema | None = None) -> None:
        self.returns = output_schema and _build_result_schema(output_schema)
        self._server_schema: Schema = {"type": "object", "properties": {}, **input_schema}
        self._validator = _create_validator(self._server_schema)

        alternatives = list_alternatives(self._server_schema, self._server_schema)
        object_schemas = [alternative for alternative in alternatives if "object" in alternative.get("type", "object")]
        if not object_schemas:
            raise ValueError("its schema does not describe an object")
        self.schema = copy.deepcopy(_merge_object_schemas(self._server_schema, object_schemas))
        argument_hint = _describe_required_sets(object_schemas)
        self.description = f"{description}\n{argument_hint}".strip() if argument_hint else description

        self._reject_broken_references()
        self._remove_invalid_defaults()
        self._file_arguments = [name for name, schema in self.schema["properties"].items() if _is_base64(schema)]
        self._declare_file_arguments()

    def validate_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments to send to the server, with file names replaced by base64 content.

        Raises:
            InvalidArgumentsError: If the arguments do not match the server's schema, even after coercion.
        """
        file_contents = {
            name: _encode_file(name, arguments[name]) for name in self._file_arguments if name in arguments
        }
        arguments = arguments | file_contents

        error_messages = self._list_errors(arguments)
        if error_messages:
            arguments = coerce_value(arguments, self._server_schema, self._server_schema)
            error_messages = self._list_errors(arguments)

        # Most servers ignore a misspelt argument, and then the call would not do what was approved.
        properties = self.schema["properties"]
        if properties and _OPEN_SCHEMA_KEYWORDS.isdisjoint(self._server_schema):
            error_messages += [f"{name}: unknown argument" for name in arguments if name not in properties]
        if error_messages:
            raise InvalidArgumentsError("; ".join(error_messages))
        return arguments

    def restore_result(self, result: Any) -> Any:
        """Return the structured content of a stored result, without the text and files that were added to it."""
        return get_structured_content(result)

    def _list_errors(self, arguments: dict[str, Any], argument_name: str | None = None) -> list[str]:
        """Return the validation errors of `arguments`, or only those that concern `argument_name`."""
        errors = (error for error in self._validator.iter_errors(arguments) if argument_name in (None, *error.path))
        try:
            return [
                f"{'.'.join(map(str, error.path)) or 'arguments'}: {make_preview(error.message)}"
                for error in islice(errors, _MAX_REPORTED_ERRORS)
            ]
        except Exception:  # a pattern or a `$ref` that only the server can evaluate
            return []

    def _reject_broken_references(self) -> None:
        """Raise if simplifying the schema removed the target of a `$ref`."""
        for reference in _iterate_references(self.schema):
            was_valid = resolve_reference(reference, self._server_schema) is not None
            if was_valid and resolve_reference(reference, self.schema) is None:
                raise ValueError(
                    f"its schema refers to {make_preview(reference)}, which providers do not accept at the top level"
                )

    def _remove_invalid_defaults(self) -> None:
        """Remove defaults that violate their own schema. Defaults are added to each call, so every call would fail."""
        for name, schema in self.schema["properties"].items():
            if isinstance(schema, dict) and "default" in schema and self._list_errors({name: schema["default"]}, name):
                del schema["default"]

    def _declare_file_arguments(self) -> None:
        """Ask the model for a file name wherever the server expects base64."""
        for name in self._file_arguments:
            schema = self.schema["properties"][name]
            schema.pop("contentEncoding", None)
            schema["format"] = FILE_SCHEMA_FORMAT
            schema["description"] = f"{schema.get('description', '')} Give a file's name.".lstrip()


def _create_validator(schema: Schema) -> Any:
    validator_class: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        # Formats are not checked, so that a tool with a pattern in JavaScript's regex dialect remains usable.
        jsonschema.validate(schema, validator_class.META_SCHEMA, validator_class)
    except jsonschema.ValidationError as error:
        raise ValueError(f"its schema is not valid: {make_preview(error.message)}") from None
    # With the default registry, a server could make the worker fetch any URL through a `$ref`.
    return validator_class(schema, registry=referencing.Registry())


def _build_result_schema(output_schema: Schema) -> Schema | None:
    """Return the schema of the value from `convert_result`, which unwraps a lone `result`. None if it is invalid."""
    if not jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(output_schema):
        return None
    if output_schema.get("properties", {}).keys() == {"result"}:
        return {"allOf": [output_schema["properties"]["result"]], "$defs": output_schema.get("$defs", {})}
    return output_schema


def _merge_object_schemas(root: Schema, alternatives: list[Schema]) -> Schema:
    """Return one object schema with the properties of all `alternatives`, which requires only what they all require."""
    base_schema = alternatives[0] if len(alternatives) == 1 else root
    merged_schema = {
        keyword: value
        for keyword, value in base_schema.items()
        if keyword not in _UNSUPPORTED_ROOT_KEYWORDS and keyword != "title"
    }
    merged_schema["type"] = "object"
    merged_schema["properties"] = {
        name: variants[0] if len(variants) == 1 else {"anyOf": variants}
        for name, variants in _collect_property_variants(alternatives).items()
    }

    required_lists = [alternative.get("required", ()) for alternative in alternatives]
    required_names = [name for name in required_lists[0] if all(name in names for names in required_lists)]
    if required_names:
        merged_schema["required"] = required_names
    return merged_schema


def _collect_property_variants(alternatives: list[Schema]) -> dict[str, list[Any]]:
    """Map each property name to its distinct schemas in `alternatives`."""
    property_maps = [alternative.get("properties", {}) for alternative in alternatives]
    variants_by_name: dict[str, list[Any]] = {}
    for properties in property_maps:
        for name, schema in properties.items():
            if schema is False:
                continue
            # One alternative's default would be added to calls that use another alternative, which may forbid it.
            variant = schema
            if isinstance(schema, dict) and any(other_map.get(name) != schema for other_map in property_maps):
                variant = {keyword: value for keyword, value in schema.items() if keyword != "default"}
            variants = variants_by_name.setdefault(name, [])
            if variant not in variants:
                variants.append(variant)
    return variants_by_name


def _describe_required_sets(alternatives: list[Schema]) -> str:
    """Return a sentence that tells the model which arguments belong together, which the merged schema cannot."""
    required_sets = dict.fromkeys(", ".join(alternative.get("required", ())) or "none" for alternative in alternatives)
    return f"It needs one of these sets of arguments: {'; or '.join(required_sets)}." if len(required_sets) > 1 else ""


def _iterate_references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from _iterate_references(child)


def _is_base64(schema: Any) -> bool:
    return isinstance(schema, dict) and any(
        schema.get(keyword) in ("base64", "byte") for keyword in ("contentEncoding", "format")
    )


def _encode_file(argument_name: str, value: Any) -> Any:
    """Return the base64 content of the file that `value` names. None and valid base64 are returned unchanged."""
    try:
        return base64.b64encode(resolve_file(value).data).decode()
    except ValueError as error:
        if value is None or (isinstance(value, str) and _BASE64_PATTERN.fullmatch(value)):
            return value
        raise InvalidArgumentsError(f"{argument_name}: {error}") from None
