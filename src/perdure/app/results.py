"""Conversion of any tool result to JSON, and the `Deferred` marker for a result that arrives later.

Conversion never raises, because the tool's side effect has already happened. A value that cannot be converted is
replaced with a placeholder that names its type. The model reads those placeholders.
"""

import asyncio
import base64
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from dataclasses import dataclass, is_dataclass
from itertools import islice
from typing import Any

import pydantic_core
from pydantic import BaseModel, RootModel
from pydantic_core import core_schema

from perdure.app.file import File, collect_files, serialize_file
from perdure.core.utils.text import MAX_DEPTH, describe_error, replace_surrogates

MAX_RESULT_CHARS = 16_000_000

# A call into C holds the GIL until it returns. Long lists are therefore converted in batches, so that the event loop
# can run between the batches while the conversion is in a thread.
_BATCH_SIZE = 500
# To find nested long lists, a dict within these limits is converted key by key.
_MAX_SPLIT_DEPTH = 3
_MAX_SPLIT_KEYS = 20

_MAX_CYCLES = 100
_TO_LIST_METHODS = ("to_dicts", "to_pylist", "tolist")  # Polars, Arrow and NumPy
_MAX_JSON_ESCAPE_CHARS = 6  # the length of an escape such as \u0000


@dataclass(frozen=True)
class Deferred:
    """Returned by a tool that has started an external operation whose result arrives later.

    The task waits until `client.complete` or the tool's `poll` hook provides the result.

    Args:
        reference: The id of the external operation. A value of another type is converted to a string.

    Raises:
        ValueError: If `reference` is empty or None.
    """

    reference: str

    def __post_init__(self) -> None:
        if self.reference in (None, ""):
            raise ValueError("Deferred requires a non-empty reference, which identifies the result when it arrives")
        # The side effect has already happened, so an id of another type, such as an int, must not fail the call.
        object.__setattr__(self, "reference", replace_surrogates(str(self.reference)))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Give the class no JSON Schema, because it does not describe the result, and never parse JSON into it."""
        return core_schema.is_instance_schema(cls)


def to_jsonable(value: Any) -> Any:
    """Return a copy of `value` that contains only JSON types."""
    return _JsonConverter().convert_value(value)


def serialize_result(result: Any, files: dict[str, File] | None = None) -> Any:
    """Convert a tool's result to the form that the ledger stores.

    Args:
        result: The tool's return value. A `Deferred` is returned unchanged.
        files: Receives each `File` in the result, under the placeholder string that replaces it.

    Returns:
        A JSON value, or its truncated text if that exceeds `MAX_RESULT_CHARS`.
    """
    if isinstance(result, Deferred):
        return result

    converter = _JsonConverter()
    with collect_files({} if files is None else files):
        value = converter.convert_value(result)
    if converter.last_placeholder and value == converter.last_placeholder:
        return f"The call succeeded. {value}"

    if isinstance(value, str) or converter.max_text_length > MAX_RESULT_CHARS:
        text = value if isinstance(value, str) else "".join(_encode_json_chunks(value))
        excess_chars = len(text) - MAX_RESULT_CHARS
        if excess_chars > 0:
            return f"{text[:MAX_RESULT_CHARS]}\n[The other {excess_chars} characters were not kept.]"
    return "null" if value is None else value


async def serialize_result_async(result: Any, files: dict[str, File] | None = None) -> Any:
    """Call `serialize_result`, in a thread if `result` is large enough to block the event loop."""
    if _is_large(result):
        return await asyncio.to_thread(serialize_result, result, files)
    return serialize_result(result, files)


def _is_large(value: Any, depth: int = 0) -> bool:
    """Return whether `value` has a long collection or a table within its top levels.

    A database cursor does not count, because it may be bound to its thread.
    """
    if isinstance(value, BaseModel):
        value = vars(value)
    if type(value) not in (list, tuple, dict):
        return any(hasattr(type(value), method_name) for method_name in (*_TO_LIST_METHODS, "to_dict"))
    if len(value) > _BATCH_SIZE:
        return True
    children = value.values() if type(value) is dict else value
    return depth < _MAX_SPLIT_DEPTH and any(_is_large(child, depth + 1) for child in children)


class _JsonConverter:
    """Converts one value to JSON types, and tracks the size of the result.

    Attributes:
        max_text_length: An upper bound on the length of the converted value's JSON text.
        last_placeholder: The text that replaced the last value that could not be converted.
    """

    def __init__(self) -> None:
        self.max_text_length = 0
        self.last_placeholder: str | None = None
        self._ancestor_ids: set[int] = set()
        self._cycle_count = 0

    def convert_value(self, value: Any, depth: int = 0) -> Any:
        """Return `value` as JSON types, or a placeholder string if the conversion fails."""
        try:
            if depth > MAX_DEPTH:
                raise ValueError(f"its nesting exceeds {MAX_DEPTH} levels")
            if id(value) in self._ancestor_ids:
                self._cycle_count += 1
                raise ValueError("it contains itself")
            self._ancestor_ids.add(id(value))
            try:
                return self._convert_by_type(value, depth)
            finally:
                self._ancestor_ids.remove(id(value))
        except BaseException as error:  # a __repr__ or a property can raise anything, even SystemExit
            cause = _describe_error_safely(error)
            self.last_placeholder = f"[A value of type {type(value).__name__} could not be stored: {cause}]"
            return self._convert_text(self.last_placeholder)

    def _convert_by_type(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self._convert_text(str.__str__(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return self._convert_text(_decode_bytes(bytes(value)))
        if isinstance(value, sqlite3.Cursor) and value.description:  # by default, its rows are plain tuples
            return self._convert_in_batches(_read_cursor(value), depth)

        is_long_list = type(value) in (list, tuple) and len(value) > _BATCH_SIZE
        if is_long_list or isinstance(value, Iterator):
            return self._convert_in_batches(value, depth)

        is_small_dict = type(value) is dict and depth < _MAX_SPLIT_DEPTH and len(value) <= _MAX_SPLIT_KEYS
        if is_small_dict and all(type(key) is str for key in value):
            return self._convert_item_by_item(value, depth)
        return self._convert_with_pydantic(value, depth)

    def _convert_in_batches(self, values: Iterable[Any], depth: int) -> list[Any]:
        iterator = iter(values)
        may_be_infinite = iterator is values
        json_items = []
        while batch := list(islice(iterator, _BATCH_SIZE)):
            json_items += self._convert_with_pydantic(batch, depth)
            if may_be_infinite and self.max_text_length > 2 * MAX_RESULT_CHARS:
                return [*json_items, self._convert_text("[The rest of this iterator was not read.]")]
        return json_items

    def _convert_with_pydantic(self, value: Any, depth: int) -> Any:
        try:
            json_bytes = pydantic_core.to_json(value, fallback=_convert_unknown_type, inf_nan_mode="strings")
            json_value = pydantic_core.from_json(json_bytes, cache_strings="keys")
        except ValueError:
            return self._convert_item_by_item(value, depth)
        # The stored text has a space after each separator, which Pydantic's output lacks.
        self.max_text_length += len(json_bytes) + json_bytes.count(b",") + json_bytes.count(b":")
        may_have_tuple = isinstance(value, tuple) or json_bytes.find(b"[", 1) >= 0
        return self._restore_field_names(json_value, value) if may_have_tuple else json_value

    def _restore_field_names(self, json_value: Any, value: Any) -> Any:
        """Replace each list in `json_value` that Pydantic made from a named tuple in `value` with a dict, in place."""
        if isinstance(value, RootModel):
            value = value.root
        for key, child in _pair_children(json_value, value):
            if isinstance(json_value[key], list | dict):
                json_value[key] = self._restore_field_names(json_value[key], child)

        field_names = _get_column_names(value) if isinstance(value, tuple) else None
        if field_names and isinstance(json_value, list) and len(json_value) == len(field_names):
            self.max_text_length += len(json.dumps(field_names))
            return _convert_row_to_dict(field_names, json_value)
        return json_value

    def _convert_item_by_item(self, value: Any, depth: int) -> Any:
        """Convert each item separately, so that one item's failure does not lose the others."""
        if self._cycle_count > _MAX_CYCLES:  # a cyclic graph can have exponentially many paths
            raise ValueError("the result contains itself in many places")

        column_names = _get_column_names(value)
        if column_names is not None:
            value = _convert_row_to_dict(column_names, value)

        if isinstance(value, Mapping):
            self.max_text_length += len("{}") + len(": , ") * len(value)
            return {self._convert_text(str(key)): self.convert_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence | Set):
            self.max_text_length += len("[]") + len(", ") * len(value)
            return [self.convert_value(item, depth + 1) for item in value]
        if hasattr(value, "__pydantic_serializer__"):
            return self.convert_value(value.__pydantic_serializer__.to_python(value, by_alias=True), depth + 1)
        if field_names := getattr(value, "__dataclass_fields__", None):
            return self._convert_item_by_item({name: getattr(value, name) for name in field_names}, depth)
        return self.convert_value(_convert_unknown_type(value), depth + 1)

    def _convert_text(self, text: str) -> str:
        self.max_text_length += len('""') + _MAX_JSON_ESCAPE_CHARS * len(text)
        return replace_surrogates(text)


def _pair_children(json_value: Any, value: Any) -> Iterable[tuple[Any, Any]]:
    """Return each index or key of `json_value` with the item or field of `value` from which it was serialized."""
    match json_value, value:
        case list(), Sequence() | Set() if len(json_value) == len(value):
            return enumerate(value)
        case dict(), Mapping() if len(json_value) == len(value):
            return zip(json_value, value.values(), strict=True)
        case dict(), BaseModel():
            names = {field.serialization_alias or name: name for name, field in type(value).model_fields.items()}
            return [(key, getattr(value, names.get(key) or key, None)) for key in json_value]
        case dict(), _ if is_dataclass(value):
            return [(key, getattr(value, key, None)) for key in json_value]
    return ()


def _convert_unknown_type(value: Any) -> Any:
    """Convert a type that Pydantic does not support: to its contents if it is a container, or else to its text."""
    value_type: Any = type(value)
    if isinstance(value, File):
        return serialize_file(value)
    if isinstance(value, Mapping):
        return dict(value)

    column_names = _get_column_names(value)
    if column_names is not None:
        return _convert_row_to_dict(column_names, value)
    if isinstance(value, Sequence | Set | MappingView):
        return list(value)  # type: ignore[arg-type]
    if hasattr(value_type, "reset_index") and hasattr(value_type, "to_dict"):
        return _convert_pandas(value)
    for method_name in _TO_LIST_METHODS:
        if hasattr(value_type, method_name):
            return getattr(value, method_name)()

    has_custom_str = value_type.__str__ is not object.__str__
    if not has_custom_str and value_type.__repr__ is object.__repr__:
        raise TypeError("JSON cannot hold it. The tool should return a dict, a dataclass or a Pydantic model")
    if has_custom_str and not hasattr(value_type, "__len__"):
        return str(value)
    # A repr is meant for debugging, and a container's text is often truncated, so the model is warned.
    return f"{value}\n[This is only how a value of type {value_type.__name__} prints, which may leave things out.]"


def _get_column_names(value: Any) -> Sequence[str] | None:
    """Return the column names of a database row or a named tuple, or None if `value` is neither."""
    row_type = type(value)
    if isinstance(value, sqlite3.Row):
        return value.keys()
    is_sqlalchemy_row = hasattr(row_type, "_mapping")
    if hasattr(row_type, "_fields") and (is_sqlalchemy_row or isinstance(value, tuple)):
        return list(value._fields)
    return None


def _convert_row_to_dict(column_names: Sequence[str], row: Iterable[Any]) -> dict[str, Any]:
    """Map `column_names` to the values of `row`. If a join repeats a name, return the names and values as two lists."""
    if len(set(column_names)) < len(column_names):
        return {"columns": list(column_names), "values": list(row)}
    return dict(zip(column_names, row, strict=True))


def _read_cursor(cursor: sqlite3.Cursor) -> Iterator[Any]:
    column_names = [column[0] for column in cursor.description]
    return (_convert_row_to_dict(column_names, row) if type(row) is tuple else row for row in cursor)


def _convert_pandas(table: Any) -> Any:
    """Return the rows of a DataFrame or the values of a Series. The index is included unless it is the default one."""
    has_default_index = table.index.names == [None] and table.index.tolist() == list(range(len(table)))
    if has_default_index and table.ndim == 1:
        return _replace_missing_with_none(table).tolist()

    frame = _replace_missing_with_none(table if has_default_index else table.reset_index(allow_duplicates=True))
    column_names = frame.columns.tolist()
    rows = frame.to_numpy().tolist()
    if len(set(column_names)) < len(column_names):
        return {"columns": column_names, "rows": rows}
    return [dict(zip(column_names, row, strict=True)) for row in rows]


def _replace_missing_with_none(table: Any) -> Any:
    return table.astype(object).where(table.notna(), None)


def _decode_bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"[{len(data)} bytes that are not UTF-8 text, in base64:] {base64.b64encode(data).decode()}"


def _describe_error_safely(error: BaseException) -> str:
    try:
        return describe_error(error)
    except BaseException:  # the error's __str__ is user code, and can raise too
        return type(error).__name__


def _encode_json_chunks(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield the same text as `to_text(value)` in chunks, so that no single call holds the GIL for long."""
    if isinstance(value, list) and len(value) > _BATCH_SIZE:
        for start in range(0, len(value), _BATCH_SIZE):
            yield ", " if start else "["
            yield json.dumps(value[start : start + _BATCH_SIZE], ensure_ascii=False)[1:-1]
        yield "]"
    elif isinstance(value, dict) and depth < _MAX_SPLIT_DEPTH and 0 < len(value) <= _MAX_SPLIT_KEYS:
        for index, (key, item) in enumerate(value.items()):
            yield ", " if index else "{"
            yield f"{json.dumps(key, ensure_ascii=False)}: "
            yield from _encode_json_chunks(item, depth + 1)
        yield "}"
    else:
        yield json.dumps(value, ensure_ascii=False)
