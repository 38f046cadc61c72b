"""The earlier turns of a conversation as a model sees them, and how they shrink to a size limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from perdure.core.masking.masker import PLACEHOLDER_PATTERN
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import compute_clip_length, count_bytes, format_call, to_text
from perdure.runtime.transcript import TranscriptEntry
from perdure.runtime.write_summaries import WriteSummary, render_writes_note
from perdure.store.exchange import MESSAGE_OVERHEAD_BYTES, Exchange, PromptFile, PromptResult, RequestedCall

_CALL_FRAMING_BYTES = 180  # bytes that a tool protocol puts around a call and its result, at most
_MIN_TEXT_BYTES = 256
_CLIP_MARKER_BYTES = 10
_SHRINK_STEP_COUNT = 4


@dataclass(frozen=True)
class PastCall:
    """A tool call of an earlier turn, with its result."""

    call: RequestedCall
    result: PromptResult
    # The start of the result, with instructions for reading the rest.
    clipped_result: PromptResult
    write: WriteSummary | None = None

    @cached_property
    def size(self) -> int:
        """The bytes that the call and its result use in a prompt."""
        call_text = self.call.id + self.call.tool + to_text(self.call.arguments)
        return count_bytes(call_text) + count_bytes(self.result.text) + _CALL_FRAMING_BYTES


@dataclass(frozen=True)
class PastStep:
    """The user's messages, followed by the agent's text and calls. A turn's last step has its answer and no calls."""

    user_messages: Sequence[str] = ()
    text: str = ""
    calls: Sequence[PastCall] = ()
    files: Sequence[PromptFile] = ()  # shown to the agent before this step

    @property
    def size(self) -> int:
        """The bytes that the step uses in a prompt."""
        text_bytes = sum(count_bytes(text) + MESSAGE_OVERHEAD_BYTES for text in (*self.user_messages, self.text))
        return text_bytes + sum(call.size for call in self.calls) + sum(file.size for file in self.files)


PastTurn = Sequence[PastStep]


@dataclass(frozen=True)
class ConversationHistory:
    """The earlier turns of a conversation, and the summary of those before them. All of its text is masked."""

    summary: str = ""
    omitted_turn_count: int = 0  # the turns that are in neither `summary` nor `turns`
    writes: Sequence[WriteSummary] = ()  # the side effects that are not in `turns`
    turns: Sequence[PastTurn] = ()
    # The size to which this history has been shrunk. The list of `writes` may use up to half of it.
    max_bytes: int = 0
    _shrunk_by_size: dict[int, ConversationHistory] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def preface(self) -> list[str]:
        """The notes that precede the oldest turn: the summary, and the list of earlier writes."""
        notes = []
        if self.summary or self.omitted_turn_count:
            notes.append(render_prompt("earlier", summary=self.summary, missing=self.omitted_turn_count))
        notes.append(render_writes_note(self.writes, self.max_bytes // 2))
        return [note for note in notes if note]

    @cached_property
    def size(self) -> int:
        """The bytes that the history uses in a prompt."""
        step_bytes = sum(step.size for turn in self.turns for step in turn)
        return step_bytes + sum(count_bytes(text) + MESSAGE_OVERHEAD_BYTES for text in self.preface)

    @cached_property
    def entries(self) -> list[TranscriptEntry]:
        """The steps as transcript entries. As in a transcript, each entry has the results of the previous one."""
        entries = []
        results: list[PromptResult] = []
        for step in self._steps:
            calls = [past_call.call for past_call in step.calls]
            exchange = Exchange(
                results=results, notes=list(step.user_messages), files=list(step.files), text=step.text, calls=calls
            )
            entries.append(TranscriptEntry(exchange))
            results = [past_call.result for past_call in step.calls]
        return entries

    def render_text(self) -> str:
        """Render the history as one text, for a prompt about the conversation, such as a planner's or a summary's."""
        writes_note = render_writes_note(self.writes, self.max_bytes // 2)
        turns_text = render_prompt("turns", summary=self.summary, turns=[_render_turn(turn) for turn in self.turns])
        return f"{writes_note}\n{turns_text}".strip()

    def shrink_to(self, max_bytes: int) -> ConversationHistory:
        """Return this history, shrunk to `max_bytes`.

        First the oldest results and files are shortened, then the longest messages are clipped, and then the oldest
        turns are dropped.
        """
        if max_bytes not in self._shrunk_by_size:
            history = replace(self, max_bytes=max_bytes)._shorten_results()._clip_messages()
            target_bytes = history.size - history._excess_bytes
            while history.size > target_bytes and history.turns:
                history = history._drop_oldest_turn()
            self._shrunk_by_size[max_bytes] = history
        return self._shrunk_by_size[max_bytes]

    @property
    def _steps(self) -> list[PastStep]:
        return [step for turn in self.turns for step in turn]

    @property
    def _excess_bytes(self) -> int:
        """The bytes to remove, rounded up so that the next few turns remove the same and keep the cached prefix."""
        step_bytes = max(1, self.max_bytes // _SHRINK_STEP_COUNT)
        return math.ceil(max(0, self.size - self.max_bytes) / step_bytes) * step_bytes

    def _shorten_results(self) -> ConversationHistory:
        excess_bytes = self._excess_bytes

        def shorten_call(call: PastCall) -> PastCall:
            nonlocal excess_bytes
            if excess_bytes <= 0:
                return call
            excess_bytes -= count_bytes(call.result.text) - count_bytes(call.clipped_result.text)
            return replace(call, result=call.clipped_result)

        def omit_file_contents(prompt_file: PromptFile) -> PromptFile:
            nonlocal excess_bytes
            if excess_bytes <= 0:
                return prompt_file
            heading_entry = PromptFile(
                file=prompt_file.file,
                text=f"{prompt_file.heading}\n{render_prompt('file_left_out')}",
                heading=prompt_file.heading,
            )
            excess_bytes -= prompt_file.size - heading_entry.size
            return heading_entry

        def shorten_step(step: PastStep) -> PastStep:
            return replace(
                step, files=list(map(omit_file_contents, step.files)), calls=list(map(shorten_call, step.calls))
            )

        return replace(self, turns=[list(map(shorten_step, turn)) for turn in self.turns])

    def _clip_messages(self) -> ConversationHistory:
        excess_bytes = self.size - self.max_bytes
        if excess_bytes <= 0:
            return self
        texts = [self.summary]
        for step in self._steps:
            texts += [*step.user_messages, step.text]
        text_sizes = [count_bytes(text) for text in texts]
        clip_bytes = compute_clip_length(text_sizes, sum(text_sizes) - excess_bytes) - _CLIP_MARKER_BYTES
        clip_bytes = max(clip_bytes, self.max_bytes // 16, _MIN_TEXT_BYTES)
        clip_bytes = 2 ** int(math.log2(clip_bytes))  # A power of two rarely changes from one turn to the next.

        def clip_step(step: PastStep) -> PastStep:
            user_messages = [_clip_middle(text, clip_bytes) for text in step.user_messages]
            return replace(step, user_messages=user_messages, text=_clip_middle(step.text, clip_bytes))

        turns = [list(map(clip_step, turn)) for turn in self.turns]
        return replace(self, summary=_clip_middle(self.summary, max(clip_bytes, self.max_bytes // 4)), turns=turns)

    def _drop_oldest_turn(self) -> ConversationHistory:
        """Drop the oldest turn or, if it is the only one, the older half of its calls. Their writes stay listed."""
        oldest_turn, *newer_turns = self.turns
        call_steps = [step for step in oldest_turn if step.calls]
        dropped_steps = call_steps if newer_turns else call_steps[: (len(call_steps) + 1) // 2]
        writes = [*self.writes, *(call.write for step in dropped_steps for call in step.calls if call.write)]
        if newer_turns or not dropped_steps:
            return replace(self, omitted_turn_count=self.omitted_turn_count + 1, writes=writes, turns=newer_turns)

        dropped_ids = set(map(id, dropped_steps))
        steps = [PastStep(step.user_messages) if id(step) in dropped_ids else step for step in oldest_turn]
        return replace(self, writes=writes, turns=[steps])


@dataclass(frozen=True)
class TurnContext:
    """The conversation's input to one model call."""

    history: ConversationHistory = field(default_factory=ConversationHistory)
    resumed_at: datetime | None = None  # when the turn last started or resumed
    interim_note: str = ""  # the messages of other turns while this one waited, unless the thread has seen them
    may_withdraw: bool = False  # an earlier turn has a pending request that the model can withdraw


def _render_turn(turn: PastTurn) -> tuple[str, str]:
    """Return the user's side and the agent's side of `turn` as text."""
    user_lines: list[str] = []
    agent_lines = []
    for step in turn:
        user_lines += step.user_messages
        if step.text:
            agent_lines.append(step.text)
        for past_call in step.calls:
            call_text = format_call(past_call.call.tool, past_call.call.arguments)
            agent_lines.append(f"{call_text} returned: {past_call.result.text}")
    return "\n".join(user_lines), "\n".join(agent_lines)


def _clip_middle(text: str, max_bytes: int) -> str:
    """Shorten `text` to about `max_bytes` by removing its middle. A placeholder is never split."""
    text_bytes = count_bytes(text)
    if text_bytes <= max_bytes:
        return text
    max_chars = len(text) * max_bytes // text_bytes
    head_end = max_chars * 2 // 3
    tail_start = len(text) - max_chars // 3
    for match in PLACEHOLDER_PATTERN.finditer(text):
        if match.start() < head_end < match.end():
            head_end = match.start()
        if match.start() < tail_start < match.end():
            tail_start = match.end()
    return f"{text[:head_end]} […] {text[tail_start:]}"
