"""JSON Schema utilities: expanding unions and references, and coercing wrongly encoded values."""

import json
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from perdure.core.utils.text import MAX_DEPTH, sanitize_json

Schema = dict[str, Any]

_JSON_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Jinja chat templates print these values as Python literals.
_JSON_BY_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}
_COMPOSITION_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_ALTERNATIVES = 200
_MAX_EXPANSION_DEPTH = 20  # a `$ref` can be cyclic


def coerce_value(value: Any, schema: Any, root: Schema, depth: int = 0) -> Any:
    """Recursively convert `value` to a type that `schema` allows, if the conversion is unambiguous and lossless.

    Some model servers send a list, an object or a number as a JSON string, and others send a string of digits as a
    number. Any other mismatch is returned unchanged, so that validation rejects it.

    Args:
        value: A JSON value.
        schema: The schema of `value`.
        root: The schema against which `$ref` is resolved.
        depth: The nesting depth of `value`.
    """
    alternatives = list_alternatives(schema, root)
    if not any(_allows_type(alternative, value) for alternative in alternatives):
        candidate = _reinterpret_scalar(value)
        if not any(_allows_type(alternative, candidate) for alternative in alternatives):
            return value
        value = candidate
    if depth > MAX_DEPTH or not isinstance(value, dict | list):
        return value

    matching_schemas = [alternative for alternative in alternatives if _allows_type(alternative, value)]

    def coerce_child(key: Any) -> Any:
        child_schema = {"anyOf": [_get_child_schema(parent, key) for parent in matching_schemas]}
        return coerce_value(value[key], child_schema, root, depth + 1)

    if isinstance(value, dict):
        return {key: coerce_child(key) for key in value}
    return [coerce_child(index) for index in range(len(value))]


def list_alternatives(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Expand `schema` into a union of schemas that have no top-level `$ref`, `allOf`, `anyOf` or `oneOf`.

    The union can allow more values than `schema` does, so it is not a substitute for validation.
    """
    if schema is False:
        return []
    if not isinstance(schema, dict) or depth > _MAX_EXPANSION_DEPTH:
        return [{}]

    # A value must match at least one schema in each of these unions.
    unions = [[subschema] for subschema in schema.get("allOf", ())]
    unions += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    if "$ref" in schema:
        unions.append([resolve_reference(schema["$ref"], root)])

    alternatives = [{keyword: value for keyword, value in schema.items() if keyword not in _COMPOSITION_KEYWORDS}]
    for union in unions:
        branches = [branch for subschema in union for branch in list_alternatives(subschema, root, depth + 1)]
        if len(alternatives) * len(branches) > _MAX_ALTERNATIVES:
            return [{}]
        alternatives = [
            _merge_schemas(alternative, branch)
            for alternative in alternatives
            for branch in branches
            if _have_compatible_types(alternative, branch)
        ]
    return alternatives


def resolve_reference(reference: str, root: Schema) -> Any:
    """Return the target of a `$ref` within `root`, or None if the reference is external or dangling."""
    if reference != "#" and not reference.startswith("#/"):
        return None

    target: Any = root
    for segment in unquote(reference).split("/")[1:]:
        try:
            key = int(segment) if isinstance(target, list) else segment.replace("~1", "/").replace("~0", "~")
            target = target[key]
        except LookupError, TypeError, ValueError:
            return None
    return target


def _have_compatible_types(first: Schema, second: Schema) -> bool:
    first_type = first.get("type")
    second_type = second.get("type")
    if not (isinstance(first_type, str) and isinstance(second_type, str)):
        return True
    return first_type == second_type or {first_type, second_type} == {"integer", "number"}


def _merge_schemas(first: Schema, second: Schema) -> Schema:
    """Approximate the intersection of two schemas by merging their `properties` and `required`."""
    merged_schema = second | first
    if "properties" in first and "properties" in second:
        merged_schema["properties"] = first["properties"] | second["properties"]
        for name, first_property in first["properties"].items():
            second_property = second["properties"].get(name)
            if isinstance(first_property, dict) and isinstance(second_property, dict):
                merged_schema["properties"][name] = first_property | second_property
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged_schema["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged_schema


def _allows_type(schema: Schema, value: Any) -> bool:
    """Return whether `schema` allows the JSON type of `value`. Other constraints are ignored."""
    if type_keyword := schema.get("type"):
        allowed_types = {type_keyword} if isinstance(type_keyword, str) else set(type_keyword)
    elif "const" in schema or "enum" in schema:
        allowed_types = {_JSON_TYPE_NAMES[type(literal)] for literal in schema.get("enum", [schema.get("const")])}
    else:
        return True

    value_type = _JSON_TYPE_NAMES.get(type(value))
    is_integral = value_type == "integer" or (value_type == "number" and value.is_integer())
    return value_type in allowed_types or (is_integral and bool(allowed_types & {"integer", "number"}))


def _get_child_schema(schema: Schema, key: str | int) -> Any:
    """Return the schema of the property or array item at `key`."""
    if isinstance(key, str):
        if "patternProperties" in schema:
            default_schema = True
        else:
            default_schema = schema.get("additionalProperties", "properties" not in schema)
        return schema.get("properties", {}).get(key, default_schema)

    items = schema.get("items", True)
    if isinstance(items, list):  # the tuple syntax of older drafts
        return items[key] if key < len(items) else True
    prefix_items = schema.get("prefixItems", [])
    return prefix_items[key] if key < len(prefix_items) else items


def _reinterpret_scalar(value: Any) -> Any:
    """Parse a string as JSON, or format an integer as a string. Return any other value unchanged.

    A float is not formatted, because its original text is lost: 1.1 may have been "1.10".
    """
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        return value
    try:
        text = _JSON_BY_PYTHON_LITERAL.get(value, value)
        return sanitize_json(json.loads(text, parse_float=_parse_exact_float, parse_constant=_parse_exact_float))
    except ValueError, ArithmeticError, RecursionError:
        return value


def _parse_exact_float(text: str) -> float:
    number = float(text)
    if not Decimal(text).is_finite() or Decimal(repr(number)) != Decimal(text):
        raise ValueError(f"{text} cannot be represented exactly as a float")
    return number
