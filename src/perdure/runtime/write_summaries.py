"""One-line summaries of side effects. A model still sees them after compaction has dropped their exchanges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.core.masking.masker import Masker
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import count_bytes, format_call, to_text
from perdure.store.actions import Action, CallAction

MAX_WRITES = 2000  # how many of the newest writes are kept for a thread, or read for a conversation
_MAX_ARGUMENT_CHARS = 100
_MAX_CALL_CHARS = 400
_MAX_RESULT_CHARS = 160
_LINE_OVERHEAD_BYTES = 24


@dataclass(frozen=True)
class WriteSummary:
    """A write, with masked excerpts of its call and its result."""

    tool: str
    call: str
    status: str
    result: str
    model_call_key: str | None  # the model call that requested the write

    @classmethod
    def from_call(
        cls, tool: str, arguments: Any, action: Action, model_call_key: str | None, masker: Masker
    ) -> WriteSummary:
        """Summarise a call. Each argument is clipped separately, so that a long body cannot displace a later id."""
        if isinstance(action, CallAction) and action.changed_by:
            arguments = action.input
        if isinstance(arguments, dict):
            clipped_arguments = {
                name: build_excerpt(value, _MAX_ARGUMENT_CHARS, masker)
                for name, value in arguments.items()
                if len(to_text(value)) > _MAX_ARGUMENT_CHARS
            }
            arguments = masker.mask_value(arguments | clipped_arguments)
        result_text = build_excerpt(action, _MAX_RESULT_CHARS, masker) if action.status == "succeeded" else ""
        call_text = build_excerpt(format_call(tool, arguments), _MAX_CALL_CHARS, masker)
        return cls(tool, call_text, action.status, result_text, model_call_key)

    @property
    def size(self) -> int:
        """The bytes that the summary uses in a prompt."""
        return count_bytes(self.call) + count_bytes(self.result) + _LINE_OVERHEAD_BYTES


def render_writes_note(writes: Sequence[WriteSummary], max_bytes: int) -> str:
    """Render the list of side effects for a model, in about `max_bytes`.

    To fit, the oldest results are dropped first. Then the oldest calls of the most frequent tool are only counted.
    """
    if not writes:
        return ""
    excess_bytes = sum(write.size for write in writes) - max_bytes
    dropped_result_count = 0
    while excess_bytes > 0 and dropped_result_count < len(writes):
        excess_bytes -= count_bytes(writes[dropped_result_count].result)
        dropped_result_count += 1
    omitted_counts = _count_calls_to_omit(writes, excess_bytes) if excess_bytes > 0 else Counter()

    lines = []
    skipped_counts: Counter[str] = Counter()
    for index, write in enumerate(writes):
        if skipped_counts[write.tool] < omitted_counts[write.tool]:
            skipped_counts[write.tool] += 1
        else:
            lines.append((write.call, write.status, write.result if index >= dropped_result_count else ""))
    return render_prompt("writes", writes=lines, counted=omitted_counts)


def _count_calls_to_omit(writes: Sequence[WriteSummary], excess_bytes: int) -> Counter[str]:
    """Return how many of each tool's oldest calls to omit to save `excess_bytes`. Its newest call is always listed."""
    line_sizes_by_tool: dict[str, list[int]] = {}
    for write in writes:
        line_sizes_by_tool.setdefault(write.tool, []).append(write.size - count_bytes(write.result))

    listed_counts = Counter(write.tool for write in writes)
    omitted_counts: Counter[str] = Counter()
    while excess_bytes > 0:
        [(tool, listed_count)] = listed_counts.most_common(1)
        if listed_count <= 1:
            break
        excess_bytes -= line_sizes_by_tool[tool][omitted_counts[tool]]
        listed_counts[tool] -= 1
        omitted_counts[tool] += 1
    return omitted_counts


def build_excerpt(value: Any, limit: int, masker: Masker) -> str:
    """Return the first `limit` characters of a JSON value or of an action's output, masked and on one line."""
    if isinstance(value, Action):
        if len(value.text) > limit:  # Use the cached text, because serializing megabytes again is slow.
            excerpt, _ = masker.mask_range(value.text, 0, limit, is_json=value.text is not value.output)
            return " ".join(excerpt.split()) + "…"
        value = value.output
    return " ".join(masker.mask_prefix(value, limit).split())
