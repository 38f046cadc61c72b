"""`File`, the type in which tools receive and return files, and its conversion from and to JSON.

File contents never appear in JSON. A model passes a file as its name, which validation resolves among the files from
`provide_files`. A returned file is serialized as a placeholder, which `replace_file_placeholders` later replaces with
a reference to the stored file.
"""

import hashlib
import mimetypes
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import GetJsonSchemaHandler
from pydantic_core import core_schema

from perdure.core.payloads.contract import MAX_NAME_CHARS
from perdure.core.payloads.files import MAX_FILE_BYTES, parse_file_reference, resolve_name
from perdure.core.utils.text import format_nearest_names, make_preview

FILE_SCHEMA_FORMAT = "file"  # the JSON Schema `format` that marks a file
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,80}/[\w.+-]{1,120}", re.ASCII)
_CHARSET_PARAMETER = re.compile(r';\s*charset\s*=\s*"?([\w.:-]{1,40})', re.ASCII)
# Clients send these by default, whatever the bytes are, and text that really has them needs no declaration.
_DEFAULT_CHARSETS = ("utf-8", "utf8", "us-ascii", "binary")
_AVAILABLE_FILES: ContextVar[Mapping[str, File | None]] = ContextVar("available files")
_COLLECTED_FILES: ContextVar[dict[str, File]] = ContextVar("collected files")


class File:
    """A named file in memory. Tasks accept files as attachments, and tools can accept and return them.

    Args:
        name: The file name, by which a model refers to the file.
        media_type: The MIME type, such as `"text/csv"`. By default it is derived from `name`. A `charset` parameter
            declares a legacy encoding, and other parameters are removed.
        data: The contents, which are required. A string is encoded as UTF-8.

    Raises:
        TypeError: `data` is missing, or is neither bytes nor a string.
    """

    # This is not a dataclass, because Pydantic would serialize a dataclass's bytes into the ledger.
    __slots__ = ("data", "media_type", "name")

    def __init__(self, name: str, media_type: str | None = None, data: bytes | str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview | str):
            raise TypeError(f"a File needs data=, as bytes or text, not {type(data).__name__}")
        self.name = make_preview(str(name), MAX_NAME_CHARS) or "file"
        self.media_type = _normalize_media_type(media_type or "", self.name)
        self.data = data.encode(errors="replace") if isinstance(data, str) else bytes(data)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return False
        return (self.name, self.media_type, self.data) == (other.name, other.media_type, other.data)

    def __hash__(self) -> int:
        return hash((self.name, self.media_type, self.data))

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, data=<{len(self.data)} bytes>)"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        serializer = core_schema.plain_serializer_function_ser_schema(serialize_file, when_used="json")
        return core_schema.no_info_plain_validator_function(resolve_file, serialization=serializer)

    @classmethod
    def __get_pydantic_json_schema__(cls, _: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        if handler.mode == "validation":
            return {"type": "string", "format": FILE_SCHEMA_FORMAT, "description": "The name of a file."}
        properties = {name: {"type": "string"} for name in ("file", "id", "media_type")}
        properties["size"] = {"type": "integer"}
        return {"type": "object", "format": FILE_SCHEMA_FORMAT, "properties": properties}


def schema_contains_file(schema: Any) -> bool:
    """Return whether a JSON Schema has a `File` at any depth."""
    if isinstance(schema, dict):
        return schema.get("format") == FILE_SCHEMA_FORMAT or any(map(schema_contains_file, schema.values()))
    return isinstance(schema, list) and any(map(schema_contains_file, schema))


@contextmanager
def provide_files(files: Mapping[str, File | None]) -> Iterator[None]:
    """Within this block, make validation resolve file names in `files`.

    The value is None for a file of the task that was not loaded, because no argument names it.
    """
    token = _AVAILABLE_FILES.set(files)
    try:
        yield
    finally:
        _AVAILABLE_FILES.reset(token)


@contextmanager
def collect_files(files: dict[str, File]) -> Iterator[None]:
    """Within this block, serialize each `File` as a unique placeholder, and add it to `files` under that key."""
    token = _COLLECTED_FILES.set(files)
    try:
        yield
    finally:
        _COLLECTED_FILES.reset(token)


def serialize_file(file: File) -> str:
    """Return the string that represents `file` in JSON.

    Within `collect_files` it is a placeholder. Elsewhere it is a content hash, so that a business key depends only on
    the file's contents.
    """
    collected_files = _COLLECTED_FILES.get(None)
    if collected_files is None:
        return f"[a file with the SHA-256 {hashlib.sha256(file.data).hexdigest()}]"
    if len(file.data) > MAX_FILE_BYTES:
        return f"[The file {file.name} was not kept, because it is over {MAX_FILE_BYTES:,} bytes.]"

    placeholder = f"[file {uuid.uuid4().hex}]"
    collected_files[placeholder] = file
    return placeholder


def replace_file_placeholders(value: Any, files: Mapping[str, Any]) -> Any:
    """Return a copy of the JSON `value` in which each placeholder is replaced with its entry in `files`."""
    if not files:
        return value
    match value:
        case dict():
            return {key: replace_file_placeholders(item, files) for key, item in value.items()}
        case list():
            return [replace_file_placeholders(item, files) for item in value]
        case str():
            return files.get(value, value)
    return value


def resolve_file(value: Any) -> File:
    """Return the file from `provide_files` that a name or a file reference identifies.

    Raises:
        ValueError: The task has no such file. The message, which the model sees, lists similar names.
    """
    if isinstance(value, File):
        return value

    reference = parse_file_reference(value)
    name = reference.name if reference else value
    available_files = _AVAILABLE_FILES.get({})
    file = available_files.get(resolve_name(name, available_files) or name) if isinstance(name, str) else None
    if file:
        return file

    suggestions = format_nearest_names(str(name), available_files)
    raise ValueError(
        f"there is no file {make_preview(str(name), 80)!r}; give the name of one of the task's files: {suggestions}"
    )


def _normalize_media_type(media_type: str, file_name: str) -> str:
    """Return `media_type` in lower case with no parameter but a legacy charset, or else the type of `file_name`."""
    media_type = media_type.strip().lower()
    type_match = _MEDIA_TYPE.match(media_type)
    if not type_match:
        return mimetypes.guess_type(file_name)[0] or "application/octet-stream"

    charset_match = _CHARSET_PARAMETER.search(media_type)
    is_binary = media_type.startswith(("image/", "application/pdf"))
    if not charset_match or charset_match[1] in _DEFAULT_CHARSETS or is_binary:
        return type_match[0]
    return f"{type_match[0]}; charset={charset_match[1]}"
