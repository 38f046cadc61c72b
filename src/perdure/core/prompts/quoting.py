"""Quoting that keeps interpolated text inside its delimiter, so that it cannot be mistaken for part of the prompt.

`quote_value` runs on every `{{ expression }}` of every template. A template opts out with the `verbatim` filter.
The text itself is never escaped, because a model may have to copy it exactly.
"""

import json
import re
import unicodedata
from itertools import count
from typing import Any

from perdure.core.utils.text import escape_line_separators

# The opening and closing tags that templates use as delimiters.
_DELIMITER = re.compile(r"<(?=\s*/?\s*(?:quote|file|tool))", re.IGNORECASE)


class Verbatim(str):
    """Text that `quote_value` leaves unchanged: it is an instruction to the model, or is already quoted."""

    __slots__ = ()


def quote_value(value: Any) -> Verbatim:
    """Return `value` as text, enclosed in `<quote>` tags unless it is safe inline."""
    if isinstance(value, Verbatim):
        return value
    text = str(value)
    return Verbatim(text) if _is_safe_inline(text) else enclose_in_tag(text)


def enclose_in_tag(text: str, tag: str = "quote", **attributes: str) -> Verbatim:
    """Enclose `text` in a tag that `text` cannot close.

    If `text` could contain a tag, the tag name gets a number that does not occur in `text`, as in `<file-2>`.
    """
    normalized_text = unicodedata.normalize("NFKC", text)
    if "<" in normalized_text:
        used_numbers = set(re.findall(r"\d+", normalized_text))
        tag += next(f"-{number}" for number in count(2) if str(number) not in used_numbers)
    attribute_list = "".join(f" {name}={format_json(value)}" for name, value in attributes.items())
    return Verbatim(f"<{tag}{attribute_list}>\n{text}\n</{tag}>")


def format_json(value: Any) -> Verbatim:
    """Serialize `value` as JSON on one line, with delimiter tags written as Unicode escapes."""
    text = json.dumps(value, ensure_ascii=False)
    return Verbatim(escape_line_separators(_DELIMITER.sub(r"\\u003c", text)))


def _is_safe_inline(text: str) -> bool:
    """Return whether `text` can end neither its line, nor a tag, nor a `[bracketed note]` around it."""
    return len(text.splitlines()) <= 1 and not _DELIMITER.search(text) and not _has_unmatched_closing_bracket(text)


def _has_unmatched_closing_bracket(text: str) -> bool:
    depth = 0
    for bracket in re.findall(r"[\[\]]", text):
        depth += 1 if bracket == "[" else -1
        if depth < 0:
            return True
    return False
