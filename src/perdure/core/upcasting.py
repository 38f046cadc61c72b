"""Converts data that an earlier release stored, and that no migration can rewrite, to the current format.

This applies to the payloads in Temporal's histories, which are immutable, and to encrypted columns, which SQL cannot
read. `workflows/versioning.py` handles the differences in the commands that a workflow schedules.
"""

import re
from typing import Any

# 0.2.0 marked ("fenced") some payloads, so that a 0.1.0 worker treated them as encrypted and did not run them.
# A plain payload has this metadata value, and the key label of an encrypted one has this suffix.
_FENCE_METADATA_VALUE = b"2\n\x08encoding\x12\x18binary/perdure-encrypted"
_FENCE_LABEL_SUFFIX = "format-2"
_EXHAUSTED_LIMIT_PATTERN = re.compile(r"The budget's (steps|tokens|cost_usd|seconds) ran out\.")
_RETRIEVED_LINE_PATTERN = re.compile(r'^- (?:\[(.+?)\]|[\d-]+:) "(.*)"$', re.MULTILINE)


def remove_payload_fences(serialized_message: bytes) -> bytes:
    """Remove the metadata that makes a plain payload of 0.2.0 look encrypted. The result is for searching only."""
    return serialized_message.replace(_FENCE_METADATA_VALUE, b"")


def upcast_key_label(label: str) -> str:
    """Return `label` without the suffix that 0.2.0 appended to it."""
    return label.removesuffix(_FENCE_LABEL_SUFFIX)


def upcast_call(fields: Any) -> Any:
    """Add `tool` to a `Call` of 0.1.0, which has the tool's name only in `text`."""
    if not isinstance(fields, dict) or fields.get("tool"):
        return fields
    return fields | {"tool": fields.get("text", "").partition("(")[0]}


def upcast_model_call_result(fields: Any) -> Any:
    """Add `cut` to a `ModelCallResult` of 0.1.0, which marks a truncated `text` only with an ellipsis."""
    if not isinstance(fields, dict) or fields.get("cut", fields.get("is_truncated")) is not None:
        return fields
    return fields | {"cut": fields.get("text", "").endswith("…")}


def upcast_member_report(fields: Any) -> Any:
    """Add `limit` to a `MemberReport` of 0.1.0, which names the limit only in `reason`."""
    if not isinstance(fields, dict) or fields.get("limit"):
        return fields
    match = _EXHAUSTED_LIMIT_PATTERN.search(fields.get("reason") or "")
    return fields | {"limit": match[1]} if match else fields


def upcast_exchange(fields: Any) -> Any:
    """Convert the `unfinished` flag of an `Exchange` of 0.2.0 to the `fault` of the same name."""
    if isinstance(fields, dict) and fields.get("unfinished"):
        return fields | {"fault": "unfinished"}
    return fields


def derive_vote(decision: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the single vote on a wait of 0.1.0, which stored only its `decision`."""
    return {name: decision[name] for name in ("decision", "by", "text")}


def parse_retrieved_quotes(prompt_text: str) -> list[dict[str, str]]:
    """Parse the passages or memories in `prompt_text`, which is all that a task of 0.1.0 stored."""
    lines = _RETRIEVED_LINE_PATTERN.findall(prompt_text)
    return [{"source": source, "text": text.replace("\\n", " ")} for source, text in lines]
