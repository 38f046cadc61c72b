"""Queries on the JSON Schema of a tool's result, for planning and for `perdure check`."""

from collections.abc import Iterator, Sequence
from typing import Any

from perdure.app.file import FILE_SCHEMA_FORMAT
from perdure.app.json_schema import Schema, list_alternatives
from perdure.core.utils.text import format_nearest_names, to_text

_MAX_OUTLINE_DEPTH = 3
_MAX_FLATTEN_DEPTH = 6


def format_outline(root: Schema, schema: Any = None, depth: int = 0) -> str:
    """Format a type compactly for a planner's prompt, such as `{id: string, items: [{sku: string}]}`.

    Args:
        root: The schema against which `$ref` is resolved.
        schema: The subschema to format. None formats `root`.
        depth: The nesting depth of `schema`.
    """
    alternatives = list_alternatives(root if schema is None else schema, root)
    return "|".join(dict.fromkeys(_format_alternative(alternative, root, depth) for alternative in alternatives))


def list_field_descriptions(root: Schema) -> list[str]:
    """Return `name: description` for each described field of the result, and of the types that it refers to."""
    descriptions = []
    for schema in (root, *root.get("$defs", {}).values()):
        if not isinstance(schema, dict):
            continue
        for name, field_schema in schema.get("properties", {}).items():
            if isinstance(field_schema, dict) and field_schema.get("description"):
                descriptions.append(f"{name}: {' '.join(str(field_schema['description']).split())}")
    return descriptions


def explain_missing_path(root: Schema, path: Sequence[str]) -> str | None:
    """Return why no instance of `root` can have a value at `path`, or None if one can. A planner reads the text."""
    alternatives = list_alternatives(root, root)
    for segment in path:
        child_schemas = [child for parent in alternatives for child in _iterate_child_schemas(parent, segment)]
        if not child_schemas:
            return _describe_valid_segments(alternatives, segment)
        alternatives = [alternative for child in child_schemas for alternative in list_alternatives(child, root)]
    return None


def flatten_types(root: Schema) -> dict[str, set[str]]:
    """Map each path in a result, such as `.items[].sku`, to its possible types. The result itself has the path ""."""
    types_by_path: dict[str, set[str]] = {}

    def visit_schema(schema: Any, path: str, ancestor_ids: tuple[int, ...]) -> None:
        for alternative in list_alternatives(schema, root):
            types_by_path.setdefault(path, set()).update(_list_type_labels(alternative))
            is_recursive = id(schema) in ancestor_ids
            if is_recursive or len(ancestor_ids) == _MAX_FLATTEN_DEPTH:
                continue
            for suffix, child_schema in _get_children_by_suffix(alternative).items():
                visit_schema(child_schema, path + suffix, (*ancestor_ids, id(schema)))

    visit_schema(root, "", ())
    return types_by_path


def _format_alternative(schema: Schema, root: Schema, depth: int) -> str:
    if schema.get("format") == FILE_SCHEMA_FORMAT:
        return "file"
    if depth < _MAX_OUTLINE_DEPTH and schema.get("properties"):
        fields = [f"{name}: {format_outline(root, child, depth + 1)}" for name, child in schema["properties"].items()]
        return "{" + ", ".join(fields) + "}"
    if depth < _MAX_OUTLINE_DEPTH and schema.get("items"):
        return f"[{format_outline(root, schema['items'], depth + 1)}]"
    return "|".join(_list_type_labels(schema))


def _describe_valid_segments(alternatives: list[Schema], invalid_segment: str) -> str:
    field_names = [name for alternative in alternatives for name in alternative.get("properties", ())]
    if field_names:
        return f"the fields there: {format_nearest_names(invalid_segment, field_names)}"
    if any("array" in _list_types(alternative) for alternative in alternatives):
        return "that is a list, whose items are .0, .1 and so on"
    return "that value has no fields"


def _iterate_child_schemas(schema: Schema, segment: str) -> Iterator[Any]:
    """Yield the schemas that the field or list item named `segment` can have."""
    types = _list_types(schema)
    if not types or "string" in types:  # a plan's reference can also index into a string that contains JSON
        yield True

    if "array" in types and segment.isdecimal():
        index = int(segment)
        prefix_items = schema.get("prefixItems", ())
        yield prefix_items[index] if index < len(prefix_items) else schema.get("items", True)

    if "object" in types:
        properties = schema.get("properties", {})
        additional_schema = schema.get("additionalProperties", not properties)
        if segment in properties:
            yield properties[segment]
        elif additional_schema is not False:
            yield additional_schema


def _get_children_by_suffix(schema: Schema) -> dict[str, Any]:
    """Map path suffixes (`.name`, `[0]` or `[]`) to the schemas of the nested values."""
    children = {f".{name}": child for name, child in schema.get("properties", {}).items()}
    children |= {f"[{index}]": child for index, child in enumerate(schema.get("prefixItems", ()))}
    for keyword in ("items", "additionalProperties"):
        element_schema = schema.get(keyword)
        if isinstance(element_schema, dict) and element_schema:
            children["[]"] = element_schema
    return children


def _list_types(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def _list_type_labels(schema: Schema) -> list[str]:
    """Return the literal values that `schema` allows, or else its type names, or else `any`."""
    literals = [schema["const"]] if "const" in schema else schema.get("enum", ())
    if literals:
        return [f'"{literal}"' if isinstance(literal, str) else to_text(literal) for literal in literals]
    return _list_types(schema) or ["any"]
