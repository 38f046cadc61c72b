"""The payloads of a task's input and output files, and the references to files in tool results."""

import base64
import binascii
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, with_config

from perdure.core.errors import InvalidValueError

MAX_FILE_BYTES = 64_000_000
MAX_INLINE_BYTES = 2**20
MAX_ATTACHMENTS = 100
_REFERENCE = {"file": str, "id": str, "media_type": str, "size": int}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class FileInput:
    """One of a task's `files`: the `id` of an upload, or else a `name` and the `data` in base64."""

    id: str | None = None
    name: str | None = None
    media_type: str | None = None
    data: str | None = None
    size: int | None = None  # ignored, so that a file of one task's result can be given to the next as it is

    def __post_init__(self) -> None:
        if bool(self.id) == (self.data is not None) or not (self.id or (self.name or "").strip()):
            raise InvalidValueError('a file has either an "id", or a "name" and its "data" in base64')

    def decode_data(self) -> bytes:
        """Return the inline bytes, or raise `InvalidValueError` if `data` is not base64."""
        try:
            return base64.b64decode("".join((self.data or "").split()), validate=True)
        except binascii.Error, ValueError:
            raise InvalidValueError(
                f"the data of {self.name!r} is not base64; encode it, with no data: prefix"
            ) from None


def check_attachments(files: list[FileInput]) -> None:
    """Raise `InvalidValueError` if there are too many `files`, or too much inline data."""
    if len(files) > MAX_ATTACHMENTS:
        raise InvalidValueError(
            f"files has more than {MAX_ATTACHMENTS} entries; send an archive, or start several tasks"
        )
    if sum(len(file.decode_data()) for file in files) > MAX_INLINE_BYTES:
        raise InvalidValueError("files has over 1 MB of data; store a larger file with client.upload, and give its id")


@dataclass(frozen=True)
class FileInfo:
    """A stored file. `client.file(id)` fetches its bytes."""

    id: str
    name: str
    media_type: str
    size: int

    @property
    def reference(self) -> dict[str, Any]:
        """The JSON value that replaces the file in a tool's result."""
        return {"file": self.name, "id": self.id, "media_type": self.media_type, "size": self.size}


def parse_file_reference(value: Any) -> FileInfo | None:
    """Return the file that `value` refers to, or None if it is not a file reference."""
    if isinstance(value, dict) and {name: type(item) for name, item in value.items()} == _REFERENCE:
        return FileInfo(value["id"], value["file"], value["media_type"], value["size"])
    return None


def find_file_references(value: Any) -> Iterator[FileInfo]:
    """Yield the file references in a JSON value. Anyone can forge one, so look it up before trusting it."""
    if isinstance(value, dict | list):
        if file := parse_file_reference(value):
            yield file
        else:
            for item in value.values() if isinstance(value, dict) else value:
                yield from find_file_references(item)


def normalize_name(name: str) -> str:
    """Return the form in which names are compared. macOS decomposes accents, and a model composes them."""
    return unicodedata.normalize("NFKC", name)


def resolve_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the entry of `known_names` that matches `name`, or None if there is none or several."""
    matches = {known_name for known_name in known_names if normalize_name(known_name) == normalize_name(name)}
    if name in matches:
        return name
    return matches.pop() if len(matches) == 1 else None


def is_named_in(text: str, name: str) -> bool:
    """Return whether `text` contains all of `name`. Only ASCII counts as a word boundary: Chinese has no spaces."""
    text = normalize_name(text)
    name = normalize_name(name)
    pattern = rf"(?<![\w-]){re.escape(name)}(?![\w-]|\.\w)"
    return json.dumps(name, ensure_ascii=False) in text or bool(re.search(pattern, text, re.ASCII))
