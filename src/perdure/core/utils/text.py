"""Pure functions for hashing, sanitizing and formatting the text of users and models."""

import hashlib
import json
import re
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

MAX_DEPTH = 100  # levels of nesting in JSON; Pydantic gives up at 200
# Control codes, and the marks that reorder text on screen.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Only the characters that Markdown would read as markup are escaped, since parts of the Web UI show the backslashes.
_MARKDOWN = re.compile(r"(?i)[\\`*\[\]<>#|~&@$]|(?<![a-z0-9])_|_(?![a-z0-9])|:(?=//)|(?<=mailto):|(?<=www)\.|^[-+=:]")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)] )")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n+")


def compute_digest(*parts: object) -> str:
    """Return a stable hash of JSON values, as 32 hex digits."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which no database or provider accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def sanitize_json(value: Any) -> Any:
    """Clean a value from Python's lenient JSON parser, so that a payload and a provider accept it.

    NaN and Infinity become text, and lone surrogates are replaced. Raises ValueError if the value is nested too deeply.
    """
    if exceeds_max_depth(value):
        raise ValueError(f"JSON nesting exceeds {MAX_DEPTH} levels")
    return json.loads(replace_surrogates(json.dumps(value, ensure_ascii=False)), parse_constant=str)


def exceeds_max_depth(value: Any) -> bool:
    """Return whether the containers in `value` nest more than `MAX_DEPTH` levels deep, as a cycle does."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return False
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    return True


def count_bytes(text: str) -> int:
    """Return the length of `text` in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other JSON value serialized."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def escape_line_separators(json_text: str) -> str:
    """Escape the characters that JSON allows in a string, but that many readers take for the end of a line."""
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", json_text)


def escape_control_codes(text: str) -> str:
    """Escape the control codes that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def make_preview(text: str, limit: int = 200) -> str:
    """Return the start of `text` on one line, of at most `limit` characters."""
    line = escape_control_codes(" ".join(text[: limit * 4].split()))
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"


def compute_clip_length(lengths: list[int], max_total_length: int) -> int:
    """Return the length to clip texts to, so that together they fit `max_total_length`.

    Short texts are not clipped, and long ones share the remaining length equally.
    """
    for count, length in enumerate(sorted(lengths)):
        if length > (share := max_total_length // (len(lengths) - count)):
            return max(share, 100)
        max_total_length -= length
    return max(lengths, default=0)


def format_ui_label(text: str, limit: int = 300, *, markdown: bool = True) -> str:
    """Return one line of at most `limit` bytes that Temporal's Web UI shows literally.

    The Web UI renders a workflow's summary and details as Markdown, and an activity's summary as plain text.
    """
    line = make_preview(text, limit)
    if markdown:
        line = _LIST_NUMBER.sub(r"\1\\", _MARKDOWN.sub(r"\\\g<0>", line))
    if count_bytes(line) <= limit:
        return line
    return line.encode()[: limit - 3].decode(errors="ignore").rstrip("\\") + "…"


def format_call(tool: str, arguments: Any) -> str:
    """Format a call as `tool(name="value")`."""
    if not isinstance(arguments, dict):
        return f"{tool}({to_text(arguments)})"
    return (
        f"{tool}({', '.join(f'{name}={json.dumps(value, ensure_ascii=False)}' for name, value in arguments.items())})"
    )


def format_nearest_names(invalid_name: str, names: Iterable[str], limit: int = 30) -> str:
    """List up to `limit` of `names`, the most similar to `invalid_name` first."""
    names = list(names)
    ranked_names = get_close_matches(invalid_name, names, n=limit, cutoff=0)
    return ", ".join(ranked_names) + (", …" if len(names) > limit else "") if ranked_names else "none"


def describe_error(error: BaseException) -> str:
    """Return an exception's type and message."""
    return replace_surrogates(f"{type(error).__name__}: {error}" if str(error) else type(error).__name__)[:2000]


def format_traceback(error: BaseException) -> str:
    """Return the end of an error's traceback, including its causes even where `from None` hides them."""
    traceback_exception = traceback.TracebackException.from_exception(error)
    traceback_exception.__suppress_context__ = False
    return replace_surrogates("".join(traceback_exception.format()))[-20_000:]


def split_sentences(text: str) -> list[str]:
    """Split `text` at line breaks, and at Latin and CJK sentence punctuation."""
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]
