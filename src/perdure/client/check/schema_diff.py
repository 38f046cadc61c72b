"""Compares two JSON Schemas. A difference is major if a value that was valid before may now be invalid."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from perdure.core.utils.text import make_preview, to_text

Level = Literal["major", "minor"]
Schema = dict[str, Any]
# The object ids of the (old, new) schema pairs that are being compared further up the recursion.
_Ancestors = tuple[tuple[int, int], ...]

_LOWER_BOUND_KEYWORDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUND_KEYWORDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_UNORDERED_KEYWORDS = ("pattern", "format", "multipleOf", "uniqueItems", "propertyNames", "allOf", "not")


class Difference(NamedTuple):
    """One difference between two schemas or definitions. Major differences sort first."""

    level: Level
    text: str


def compare_schemas(old_schema: Schema, new_schema: Schema, root_name: str = "the arguments") -> list[Difference]:
    """Return the distinct differences. Their texts refer to the top-level value as `root_name`."""
    comparison = _SchemaComparison(old_schema, new_schema, root_name)
    return list(dict.fromkeys(comparison.compare_nodes(old_schema, new_schema, "", ())))


def resolve_reference(schema: Schema | bool, root: Schema) -> Schema:
    """Inline a `$ref` from the `$defs` of `root`, and convert a boolean schema to an equivalent dict."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if "$ref" not in schema:
        return schema
    target = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    return {**target, **{keyword: value for keyword, value in schema.items() if keyword != "$ref"}}


class _SchemaComparison:
    """Walks two schemas in parallel. It keeps their roots to resolve references."""

    def __init__(self, old_root: Schema, new_root: Schema, root_name: str) -> None:
        self._old_root = old_root
        self._new_root = new_root
        self._root_name = root_name

    def compare_nodes(self, old_node: Any, new_node: Any, path: str, ancestors: _Ancestors) -> Iterator[Difference]:
        """Compare two subschemas. Each variant of a union is compared with the new variant that fits it best."""
        node_ids = (id(old_node), id(new_node))
        if node_ids in ancestors:  # The type is recursive.
            return
        ancestors = (*ancestors, node_ids)
        old_schema = resolve_reference(old_node, self._old_root)
        new_schema = resolve_reference(new_node, self._new_root)
        name = path or self._root_name

        for keyword in ("description", "default"):
            if old_schema.get(keyword) != new_schema.get(keyword):
                yield Difference("minor", f"the {keyword} of {name} changed")

        old_variants = _list_variants(old_schema, self._old_root)
        new_variants = _list_variants(new_schema, self._new_root)
        for old_variant in old_variants:
            candidates = [
                list(self._compare_variants(old_variant, new_variant, path, ancestors))
                for new_variant in new_variants
                if _accepts_type(new_variant, old_variant)
            ]
            if candidates:
                yield from min(candidates, key=_count_major_and_total)
            else:
                yield Difference("major", f"{name} no longer takes {old_variant.get('type', 'any value')}")
        for new_variant in new_variants:
            if not any(_accepts_type(old_variant, new_variant) for old_variant in old_variants):
                yield Difference("minor", f"{name} now takes {new_variant.get('type', 'any value')}")

    def _compare_variants(
        self, old_schema: Schema, new_schema: Schema, path: str, ancestors: _Ancestors
    ) -> Iterator[Difference]:
        name = path or self._root_name
        yield from _compare_enums(old_schema, new_schema, name)
        yield from _compare_constraints(old_schema, new_schema, name)

        old_items = old_schema.get("items", True)
        if "items" in old_schema or "items" in new_schema:
            yield from self.compare_nodes(old_items, new_schema.get("items", True), f"{path}[]", ancestors)
        old_prefix_items = old_schema.get("prefixItems", ())
        for index, new_item in enumerate(new_schema.get("prefixItems", ())):
            old_item = old_prefix_items[index] if index < len(old_prefix_items) else old_items
            yield from self.compare_nodes(old_item, new_item, f"{path}[{index}]", ancestors)

        yield from self._compare_properties(old_schema, new_schema, f"{path}." if path else "", ancestors)

    def _compare_properties(
        self, old_schema: Schema, new_schema: Schema, path_prefix: str, ancestors: _Ancestors
    ) -> Iterator[Difference]:
        old_properties = old_schema.get("properties", {})
        new_properties = new_schema.get("properties", {})
        for name in old_properties | new_properties:
            path = path_prefix + name
            if name not in new_properties:
                yield Difference("major", f"{path} was removed")
                continue

            is_new = name not in old_properties
            was_required = name in old_schema.get("required", ())
            is_required = name in new_schema.get("required", ())
            qualifier = "new and" if is_new else "now"
            if is_required and not was_required:
                yield Difference("major", f"{path} is {qualifier} required")
            elif is_new or (was_required and not is_required):
                yield Difference("minor", f"{path} is {qualifier} optional")
            if not is_new:
                yield from self.compare_nodes(old_properties[name], new_properties[name], path, ancestors)

        old_extras = old_schema.get("additionalProperties", True)
        new_extras = new_schema.get("additionalProperties", True)
        if old_extras is not False and (old_extras, new_extras) != (True, True):
            yield from self.compare_nodes(old_extras, new_extras, f"{path_prefix}*", ancestors)


def _compare_enums(old_schema: Schema, new_schema: Schema, name: str) -> Iterator[Difference]:
    old_values = _get_allowed_values(old_schema)
    new_values = _get_allowed_values(new_schema)
    if not _is_subset(old_values, new_values):
        yield Difference("major", f"{name} now takes only {make_preview(to_text(new_values), 100)}")
    elif not _is_subset(new_values, old_values):
        yield Difference("minor", f"{name} takes more values")


def _compare_constraints(old_schema: Schema, new_schema: Schema, name: str) -> Iterator[Difference]:
    for keyword in (*_LOWER_BOUND_KEYWORDS, *_UPPER_BOUND_KEYWORDS, *_UNORDERED_KEYWORDS):
        old_value = old_schema.get(keyword)
        new_value = new_schema.get(keyword)
        if old_value != new_value:
            level: Level = "minor" if _is_relaxed(keyword, old_value, new_value) else "major"
            yield Difference(level, f"the {keyword} of {name} is now {to_text(new_value)}")


def _is_relaxed(keyword: str, old_value: Any, new_value: Any) -> bool:
    if new_value is None:
        return True
    if old_value is None or keyword in _UNORDERED_KEYWORDS:
        return False
    return bool(new_value < old_value if keyword in _LOWER_BOUND_KEYWORDS else new_value > old_value)


def _list_variants(schema: Schema, root: Schema) -> list[Schema]:
    """Flatten a union into schemas of one type each. Any other schema is its own only variant."""
    if members := schema.get("anyOf") or schema.get("oneOf"):
        common_keywords = {keyword: value for keyword, value in schema.items() if keyword not in ("anyOf", "oneOf")}
        variants = []
        for member in members:
            variants += _list_variants(common_keywords | resolve_reference(member, root), root)
        return variants
    if isinstance(schema.get("type"), list):
        return [schema | {"type": type_name} for type_name in schema["type"]]
    return [schema]


def _accepts_type(schema: Schema, other_schema: Schema) -> bool:
    """Return whether the `type` of `schema` includes the `type` of `other_schema`."""
    type_name = schema.get("type")
    other_type_name = other_schema.get("type")
    return type_name in (None, other_type_name) or (type_name, other_type_name) == ("number", "integer")


def _get_allowed_values(schema: Schema) -> list[Any] | None:
    """Return the values of `const` or `enum`, or None if the schema allows any value."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _is_subset(values: list[Any] | None, other_values: list[Any] | None) -> bool:
    """Compare two results of `_get_allowed_values`."""
    if other_values is None:
        return True
    return values is not None and all(value in other_values for value in values)


def _count_major_and_total(differences: list[Difference]) -> tuple[int, int]:
    return sum(difference.level == "major" for difference in differences), len(differences)
