"""Conversion of YAML values to the types that Python classes declare, so that a new option needs no YAML code."""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic

from perdure.app.loading.yaml_document import YamlError, YamlValue
from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.utils.text import format_nearest_names
from perdure.core.utils.validation import create_declaration_error, describe_validation_error, get_signature
from perdure.strategies.base import Strategy

Reader = Callable[[YamlValue], Any]

_PRIMITIVE_TYPES = (int, float, bool, str)  # in the order in which they are tried
_IMPORTABLE_TYPES = (Callable, type)
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "text",
    re.Pattern: "text",
}


class TypedReader:
    """Reads YAML values as Python types. Every method raises `YamlError` for a value that does not match its type.

    Args:
        import_object: Resolves a value that is an import path.
        field_type_overrides: By class, the types of the fields whose YAML form differs from their annotation.
    """

    def __init__(self, import_object: Reader, field_type_overrides: Mapping[type, Mapping[str, Any]]) -> None:
        self._import_object = import_object
        self._field_type_overrides = field_type_overrides

    def read_value(self, value: YamlValue, annotation: Any) -> Any:
        """Convert `value` to the type `annotation`. `{import: module:name}` is accepted for any type."""
        if isinstance(value.content, dict) and value.content.keys() == {"import"}:
            return self._import_object(value.content["import"])

        candidate_types = list(_iterate_union_members(annotation))
        if Any in candidate_types or pydantic.JsonValue in candidate_types:
            return value.to_json()
        # None requires an explicit null, because an accidentally omitted value must not lift a permission or a filter.
        if value.is_empty and value.content and type(None) in candidate_types:
            return None

        if isinstance(value.content, dict):
            return self._read_mapping(value, candidate_types)
        if isinstance(value.content, list):
            return self._read_list(value, candidate_types)
        return self._read_scalar(value, candidate_types)

    def read_arguments(
        self, value: YamlValue, field_types: Mapping[str, Any], **custom_readers: Reader
    ) -> dict[str, Any]:
        """Read a mapping's fields as keyword arguments, using `custom_readers` for the fields that they name.

        An empty field of a list or mapping type is omitted, so that all of its lines can be commented out. Any other
        empty field is an error.
        """
        arguments = {}
        for name, field_value in value.get_fields(field_types).items():
            if field_value.is_empty and _is_collection(field_types[name]):
                continue
            if name in custom_readers:
                arguments[name] = custom_readers[name](field_value)
            else:
                arguments[name] = self.read_value(field_value, field_types[name])
        return arguments

    def build_instance(self, value: YamlValue, cls: type, **custom_readers: Reader) -> Any:
        """Construct a dataclass or a Pydantic model from a mapping of its fields."""
        field_types = {**get_field_types(cls), **self._field_type_overrides.get(cls, {})}
        return call_factory(value, cls, self.read_arguments(value, field_types, **custom_readers))

    def _read_mapping(self, value: YamlValue, candidate_types: list[Any]) -> Any:
        if Strategy in candidate_types:
            return self._read_strategy(value)
        for candidate_type in candidate_types:
            base_type = _get_base_type(candidate_type)
            if get_field_types(base_type):
                return self.build_instance(value, base_type)
            if _is_subclass(candidate_type, Mapping):
                _, value_type = get_args(_strip_metadata(candidate_type)) or (str, Any)
                return {name: self.read_value(child, value_type) for name, child in value.get_fields().items()}
        raise _create_type_error(value, candidate_types)

    def _read_strategy(self, value: YamlValue) -> Any:
        """Construct the strategy class that the field `name` selects, from the other fields."""
        strategy_classes = Strategy.registry
        name_value = value.get_fields().get("name")
        if not name_value:
            raise value.create_error(f"name is missing. Use one of: {', '.join(strategy_classes)}")
        if name_value.token not in strategy_classes:
            suggestions = format_nearest_names(name_value.token, strategy_classes)
            raise name_value.create_error(f"expected one of {suggestions}, found {name_value.display_text}")
        return self.build_instance(value.exclude_fields("name"), strategy_classes[name_value.token])

    def _read_list(self, value: YamlValue, candidate_types: list[Any]) -> list[Any]:
        list_type = next(filter(_is_list, candidate_types), None)
        if list_type is None:
            raise _create_type_error(value, candidate_types)

        items = value.get_items()
        item_types = get_args(_strip_metadata(list_type)) or (Any,)
        is_homogeneous = len(item_types) == 1 or item_types[1] is ...
        if is_homogeneous:
            item_types = item_types[:1] * len(items)
        if len(item_types) != len(items):
            raise value.create_error(f"expected a list of {len(item_types)} values, found {len(items)}")
        return [self.read_value(item, item_type) for item, item_type in zip(items, item_types, strict=True)]

    def _read_scalar(self, value: YamlValue, candidate_types: list[Any]) -> Any:
        if value.is_empty:
            raise _create_type_error(value, candidate_types)

        token = value.token
        for literal in _list_literals(candidate_types):
            if str(literal) == token:
                return literal
        primitive = _read_primitive(value, candidate_types)
        if primitive is not None:
            return primitive

        base_types = list(map(_get_base_type, candidate_types))
        if re.Pattern in base_types:
            return _compile_pattern(value)
        if Path in base_types:
            return value.file.parent / value.text
        if any(base_type in _IMPORTABLE_TYPES for base_type in base_types) and re.search("[.:]", token):
            return self._import_object(value)
        raise _create_type_error(value, candidate_types)


def call_factory(value: YamlValue, factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Return `factory(**arguments)`.

    Raises:
        YamlError: If an argument is missing or invalid. It points to the field of `value` that caused the error.
    """
    for name, parameter in get_signature(factory).parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        if is_required and name not in arguments:
            raise value.create_error(f"{name} is missing. Add it")

    try:
        return factory(**arguments)
    except YamlError:
        raise
    except pydantic.ValidationError as error:
        field_error: InvalidValueError = create_declaration_error("value", error)
    except InvalidValueError as error:
        field_error = error
    except (PerdureError, ValueError, TypeError) as error:
        field_error = InvalidValueError(str(error))
    raise value.get_fields().get(field_error.field or "", value).create_error(field_error.reason)


@cache
def get_field_types(cls: Any) -> dict[str, Any]:
    """Return the annotations of a dataclass's or a Pydantic model's constructor fields, or {} for any other type."""
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, pydantic.BaseModel):
        return {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
    if dataclasses.is_dataclass(cls):
        type_hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
        return {field.name: type_hints[field.name] for field in dataclasses.fields(cls) if field.init}
    return {}


def _read_primitive(value: YamlValue, candidate_types: list[Any]) -> int | float | str | None:
    """Return `value` as the first primitive type that accepts it, or None if it parses as none of them.

    Raises:
        YamlError: If it parses, but violates a constraint of every matching type.
    """
    # A quoted scalar is always a string, if the field accepts one.
    is_string = value.is_quoted and str in map(_get_base_type, candidate_types)
    constraint_error = None
    for primitive_type in (str,) if is_string else _PRIMITIVE_TYPES:
        for candidate_type in candidate_types:
            if _get_base_type(candidate_type) is not primitive_type:
                continue
            primitive = _parse_primitive(value, primitive_type)
            if primitive is None:
                continue
            try:
                return typing.cast(int | float | str, pydantic.TypeAdapter(candidate_type).validate_python(primitive))
            except pydantic.ValidationError as error:
                message = f"{value.display_text} is not valid: {describe_validation_error(error)}"
                constraint_error = value.create_error(message)
    if constraint_error:
        raise constraint_error
    return None


def _parse_primitive(value: YamlValue, primitive_type: type) -> Any:
    if primitive_type is str:
        return value.text
    try:
        return pydantic.TypeAdapter(primitive_type).validate_python(value.token)
    except pydantic.ValidationError:
        return None


def _compile_pattern(value: YamlValue) -> re.Pattern[str]:
    try:
        return re.compile(value.text)
    except (re.error, OverflowError) as error:
        raise value.create_error(f"{value.display_text} is not a valid regular expression: {error}") from None


def _iterate_union_members(annotation: Any) -> Iterator[Any]:
    """Yield the members of a union, flattening nested unions. Any other annotation is yielded itself."""
    bare_annotation = _strip_metadata(annotation)
    if annotation is not pydantic.JsonValue and get_origin(bare_annotation) in (typing.Union, types.UnionType):
        for member in get_args(bare_annotation):
            yield from _iterate_union_members(member)
    else:
        yield annotation


def _list_literals(annotations: list[Any]) -> list[Any]:
    literal_types = [annotation for annotation in annotations if get_origin(annotation) is Literal]
    return [literal for literal_type in literal_types for literal in get_args(literal_type)]


def _strip_metadata(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _get_base_type(annotation: Any) -> Any:
    """Return the class of `annotation`, without metadata or type arguments."""
    bare_annotation = _strip_metadata(annotation)
    return get_origin(bare_annotation) or bare_annotation


def _is_subclass(annotation: Any, base_class: Any) -> bool:
    with suppress(TypeError):
        return issubclass(_get_base_type(annotation), base_class)
    return False


def _is_list(annotation: Any) -> bool:
    return _is_subclass(annotation, Sequence | set | frozenset) and not _is_subclass(annotation, str)


def _is_collection(annotation: Any) -> bool:
    return all(_is_list(member) or _is_subclass(member, Mapping) for member in _iterate_union_members(annotation))


def _create_type_error(value: YamlValue, candidate_types: list[Any]) -> YamlError:
    descriptions = [description for description in map(_describe_type, candidate_types) if description]
    if literal_names := list(map(str, _list_literals(candidate_types))):
        actual_text = value.content if isinstance(value.content, str) else ""
        descriptions.insert(0, f"one of {format_nearest_names(actual_text, literal_names)}")
    expected = " or ".join(dict.fromkeys(descriptions)) or "{import: module:name}"

    actual = value.display_text
    if isinstance(value.content, dict) and _TYPE_DESCRIPTIONS[str] in descriptions:
        actual += " (quote text that contains ': ')"
    return value.create_error(f"expected {expected}, found {actual}")


def _describe_type(annotation: Any) -> str | None:
    """Describe the YAML syntax for `annotation`, for an error message."""
    base_type = _get_base_type(annotation)
    if base_type in _TYPE_DESCRIPTIONS:
        return _TYPE_DESCRIPTIONS[base_type]
    if _is_list(annotation):
        return "a list, such as [a, b]"
    if base_type in _IMPORTABLE_TYPES:
        return "an import path, such as module:name"
    if _is_subclass(annotation, Mapping) or get_field_types(base_type) or base_type is Strategy:
        return "lines of 'field: value'"
    return None
