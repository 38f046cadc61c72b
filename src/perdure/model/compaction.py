"""Compaction: shrink a prompt by dropping its oldest exchanges, or build the prompt that summarises them.

A summary is a separate model call, which the workflow schedules when a call returns `SummaryRequired`.
"""

from dataclasses import replace
from itertools import pairwise

from perdure.core.prompts import render_prompt
from perdure.core.utils.text import format_call, make_preview
from perdure.model.history import ConversationHistory
from perdure.model.prompt import Prompt
from perdure.runtime.transcript import Transcript

_MIN_RESULT_CHARS = 200
_MAX_CARRIED_NOTES = 20
_MIN_SUMMARY_LINE_CHARS = 20
_MAX_SUMMARY_GOAL_CHARS = 2000


def shrink_prompt(prompt: Prompt, max_bytes: int) -> Prompt:
    """Shrink `prompt` to `max_bytes`, or as close to that as possible.

    First the conversation history shrinks to a quarter of `max_bytes`, and the oldest calls are dropped with their
    results. If that is not enough, the new results are clipped, and then the history shrinks further.
    """
    prompt = replace(prompt, max_writes_bytes=min(prompt.max_writes_bytes, max_bytes // 3))
    prompt = _shrink_history(prompt, max_bytes, min_history_bytes=max_bytes // 4)
    # This needs a loop, because each dropped write adds a line to the list of writes.
    while prompt.size > max_bytes and len(prompt.transcript.entries) > 1:
        prompt = drop_oldest_exchanges(prompt, _count_exchanges_to_drop(prompt, max_bytes))
    while prompt.size > max_bytes and prompt.max_result_chars > _MIN_RESULT_CHARS and prompt.tool_results:
        prompt = replace(prompt, max_result_chars=max(_MIN_RESULT_CHARS, prompt.max_result_chars * 2 // 3))
    return _shrink_history(prompt, max_bytes, min_history_bytes=max_bytes // 8)


def drop_oldest_exchanges(prompt: Prompt, count: int) -> Prompt:
    """Return `prompt` without its oldest `count` exchanges. Their persistent notes, such as steering, are kept."""
    entries = prompt.transcript.entries
    carried_notes = list(prompt.carried_notes)
    for entry in entries[:count]:
        if entry is not prompt.transcript.first:  # The first exchange's notes are always shown.
            carried_notes += entry.exchange.persistent_notes
    transcript = prompt.transcript.keep_newest(len(entries) - count)
    return replace(prompt, transcript=transcript, carried_notes=carried_notes[-_MAX_CARRIED_NOTES:])


def build_summary_prompt(prompt: Prompt, count: int, max_bytes: int) -> Prompt:
    """Return a prompt that shows the oldest `count` exchanges in about `max_bytes`, and asks for their summary."""
    exchanges = [entry.exchange for entry in prompt.transcript.entries]
    lines = []
    for exchange, next_exchange in pairwise(exchanges[: count + 1]):
        lines.append(exchange.text)
        for call, result in zip(exchange.calls, next_exchange.results, strict=True):
            lines.append(f"{format_call(call.tool, call.arguments)} returned: {result.text}")
        lines += next_exchange.input_texts
    lines = [line for line in lines if line]

    max_line_chars = max(max_bytes // max(1, len(lines)), _MIN_SUMMARY_LINE_CHARS)
    steps_text = "\n".join(make_preview(line, max_line_chars) for line in lines)
    goal = make_preview(prompt.opening_notes[0], _MAX_SUMMARY_GOAL_CHARS)
    return replace(
        prompt,
        instructions="",
        output_schema=None,
        transcript=Transcript(),
        history=ConversationHistory(),
        carried_notes=[],
        notes=[render_prompt("summarise", goal=goal, summary=prompt.summary, steps=steps_text)],
        files=(),
    )


def _count_exchanges_to_drop(prompt: Prompt, max_bytes: int) -> int:
    """Return how many of the oldest exchanges account for the excess over `max_bytes`. The newest is always kept."""
    excess_bytes = prompt.size - max_bytes
    drop_count = 0
    for entry, next_entry in pairwise(prompt.transcript.entries):
        if excess_bytes <= 0:
            break
        excess_bytes -= entry.exchange.reply_bytes + next_entry.exchange.request_bytes
        drop_count += 1
    return drop_count


def _shrink_history(prompt: Prompt, max_bytes: int, *, min_history_bytes: int) -> Prompt:
    excess_bytes = prompt.size - max_bytes
    history_bytes = prompt.visible_history.size
    if excess_bytes <= 0 or history_bytes <= min_history_bytes:
        return prompt
    return replace(prompt, max_history_bytes=max(history_bytes - excess_bytes, min_history_bytes))
