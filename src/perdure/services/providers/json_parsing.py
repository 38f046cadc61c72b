"""Lenient parsing of the JSON in a model's text. The messages of its errors are sent to the model as feedback."""

import json
import re
from typing import Any

from perdure.core.utils.text import replace_surrogates, sanitize_json, to_text

THINK_START_TAG = "<think>"
THINK_END_TAG = "</think>"
_CODE_FENCE = re.compile(r"\A```[a-z]*+(.*)```\Z", re.DOTALL)
_LENIENT_DECODER = json.JSONDecoder(strict=False, parse_constant=str)


def strip_code_fence(text: str) -> str:
    """Return `text` without surrounding whitespace, and without a Markdown code fence that encloses all of it."""
    text = text.strip()
    match = _CODE_FENCE.match(text)
    return match[1].strip() if match else text


def parse_first_json(text: str) -> tuple[Any, int]:
    """Return the first JSON object or array in `text` and its end index, or raise `ValueError`."""
    start_match = re.search(r"[\[{]", text)
    if not start_match:
        raise ValueError("there is no JSON in it")
    return parse_json_at(text, start_match.start())


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at index `start` and its end index, or raise `ValueError`."""
    try:
        value, end = _LENIENT_DECODER.raw_decode(text, start)
        return sanitize_json(value), end
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_arguments(raw_arguments: Any) -> dict[str, Any] | str:
    """Parse a tool call's arguments as an object, which is empty if the model gave none.

    Any other value is returned as text, so that the call can be rejected with a reason.
    """
    text = strip_code_fence(to_text(raw_arguments))
    if text in ("", "null", "None", "none"):
        return {}
    try:
        value, end = parse_json_at(text, 0)
    except ValueError:
        return replace_surrogates(text)
    if end == len(text) and isinstance(value, str) and value.lstrip().startswith("{"):  # it was encoded twice
        return parse_arguments(value)
    return value if isinstance(value, dict) and end == len(text) else replace_surrogates(text)
