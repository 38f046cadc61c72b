"""Transcripts, and the rendering of the tool results in them.

Each model call's ledger row stores one exchange and links to the previous one. A transcript is such a chain.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cachetools import TTLCache

from perdure.core.masking.masker import Masker
from perdure.core.payloads.files import MAX_ATTACHMENTS, FileInfo
from perdure.core.payloads.names import CHANGED_BY_MIDDLEWARE, DECIDED_BY_EQUAL_CALL, SHORT_ID_CHARS
from perdure.core.payloads.steps import TranscriptWindow
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import to_text
from perdure.runtime.write_summaries import WriteSummary
from perdure.store.actions import Action, ModelAction, ToolAction
from perdure.store.exchange import Exchange, PromptResult
from perdure.store.ledger import Ledger

_FOOTER_CHARS = 300  # a result is not clipped by less than the length of the footer that would replace the rest
_MAX_EDITED_ARGUMENT_CHARS = 2000
_CACHE_BYTES = 128_000_000
_CACHE_TTL_SECONDS = 600
_ACTION_OVERHEAD_BYTES = 1000


def select_key_fields(result: Any, fields: Sequence[str]) -> Any:
    """Return the dotted `fields` of `result`. A result with none of them, such as a human's reply, is unchanged."""
    value = result
    if isinstance(result, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(result)
    selection = _select_paths(value, [field.split(".") for field in fields])
    return selection if _has_any_field(selection) and selection != value else result


def _select_paths(value: Any, paths: list[list[str]]) -> Any:
    if [] in paths:
        return value
    if isinstance(value, list):
        return [_select_paths(item, paths) for item in value]
    if not isinstance(value, dict):
        return value
    subpaths_by_name = {name: [path[1:] for path in paths if path[0] == name] for name in value}
    return {name: _select_paths(value[name], subpaths) for name, subpaths in subpaths_by_name.items() if subpaths}


def _has_any_field(selection: Any) -> bool:
    if isinstance(selection, list):
        return any(map(_has_any_field, selection))
    return isinstance(selection, dict) and bool(selection)


def render_result_page(action: Action, offset: int, limit: int, masker: Masker) -> str:
    """Render `limit` masked characters of an action's output, with a footer that explains how to read the rest.

    `offset` counts characters of the stored, unmasked output.
    """
    text = action.text
    is_json = not isinstance(action.output, str)
    page_text, end = masker.mask_range(text, offset, min(offset + limit, len(text)), is_json=is_json)
    footer = render_prompt("clipped", start=offset, end=end, length=len(text), id=action.key[:SHORT_ID_CHARS])
    return f"{page_text}\n{footer}"


def render_result(action: Action, limit: int, masker: Masker) -> PromptResult:
    """Render about `limit` characters of an action's output for a model. Only that part is scanned for secrets."""
    result = _render_output(action, limit, masker)
    if isinstance(action, ToolAction) and action.changed_by:
        arguments = masker.mask_prefix(action.input, _MAX_EDITED_ARGUMENT_CHARS)
        edit_note = render_prompt("edited", person=action.changed_by != CHANGED_BY_MIDDLEWARE, arguments=arguments)
        result.text = f"{edit_note}\n{result.text}"
    if isinstance(action, ToolAction) and action.decided_by == DECIDED_BY_EQUAL_CALL:
        result.text = f"{render_prompt('duplicate')}\n{result.text}"
    if files := action.enclosed_files:
        result.text += f"\n[{masker.mask_text(render_file_list('made', files))}]"
    return result


def render_file_list(kind: str, files: Sequence[FileInfo]) -> str:
    """Render the names of the newest `files` for a model. `kind` selects the introduction in `files.md`."""
    if not files:
        return ""
    return render_prompt("files", kind=kind, files=files[-MAX_ATTACHMENTS:], more=len(files[:-MAX_ATTACHMENTS]))


def _render_output(action: Action, limit: int, masker: Masker) -> PromptResult:
    output = action.output
    fields = action.key_fields if isinstance(action, ToolAction) and action.status == "succeeded" else None
    selection = select_key_fields(output, fields) if fields else output
    if selection is not output:
        footer = render_prompt("condensed", id=action.key[:SHORT_ID_CHARS])
        return PromptResult(text=f"{masker.mask_prefix(selection, limit)}\n{footer}", clipped=True)
    if isinstance(action, ModelAction) and action.condensed_call_key:
        footer = render_prompt("condensed", id=action.condensed_call_key[:SHORT_ID_CHARS])
        return PromptResult(text=f"{masker.mask_text(action.text)}\n{footer}", clipped=True)
    if len(action.text) > limit + _FOOTER_CHARS:
        return PromptResult(text=render_result_page(action, 0, limit, masker), clipped=True)
    return PromptResult(text="" if output is None else to_text(masker.mask_value(output)))


@dataclass
class TranscriptEntry:
    """A recorded exchange, with caches for its size and its rendered messages."""

    exchange: Exchange
    key: str = ""
    rendered_messages: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        """The bytes that the exchange uses in a prompt."""
        return self.exchange.request_bytes + self.exchange.reply_bytes


@dataclass(frozen=True)
class Transcript:
    """The exchanges of a thread that a model sees: the `first` one, and the newest `entries`."""

    first: TranscriptEntry | None = None
    entries: Sequence[TranscriptEntry] = ()
    # The side effects of the whole thread, including those of dropped exchanges. None until they have been loaded.
    writes: Sequence[WriteSummary] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether no exchange has been dropped."""
        return not self.first or bool(self.entries and self.entries[0] is self.first)

    @property
    def last_exchange(self) -> Exchange:
        """The newest exchange, or an empty one if the thread has had no call."""
        return self.entries[-1].exchange if self.entries else Exchange()

    def keep_newest(self, count: int) -> Transcript:
        """Return a copy with only the newest `count` entries."""
        return replace(self, entries=self.entries[max(0, len(self.entries) - count) :])

    def with_exchange(self, exchange: Exchange, key: str) -> Transcript:
        """Return a copy with `exchange`, whose ledger key is `key`, appended."""
        entry = TranscriptEntry(exchange, key)
        return replace(self, first=self.first or entry, entries=[*self.entries, entry])


class TranscriptCache:
    """A worker's cache of transcripts and outputs. A step that finds them here does not read the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._transcripts: TTLCache[str, Transcript] = TTLCache(
            _CACHE_BYTES,
            _CACHE_TTL_SECONDS,
            getsizeof=lambda transcript: sum(entry.size for entry in transcript.entries),
        )
        self._outputs: TTLCache[str, Action] = TTLCache(
            _CACHE_BYTES // 4, _CACHE_TTL_SECONDS, getsizeof=lambda action: len(action.text) + _ACTION_OVERHEAD_BYTES
        )

    async def load_transcript(self, window: TranscriptWindow) -> Transcript:
        """Return the transcript that `window` refers to, from the cache or from the ledger."""
        if not window.head or not window.first:
            return Transcript()
        cached_transcript = self._transcripts.get(window.head)
        if cached_transcript and len(cached_transcript.entries) >= window.exchange_count:
            return cached_transcript.keep_newest(window.exchange_count)
        rows = await self._ledger.load_exchange_chain(window.first, window.head, window.exchange_count)
        entries = {key: TranscriptEntry(Exchange.model_validate(message), key) for key, (_, message) in rows.items()}
        newest_first: list[TranscriptEntry] = []
        key: str | None = window.head
        while key and len(newest_first) < window.exchange_count:
            newest_first.append(entries[key])
            key = rows[key][0]
        return Transcript(entries[window.first], newest_first[::-1])

    async def get_exchange(self, key: str) -> Exchange:
        """Return the exchange of the model call with the ledger key `key`."""
        if cached_transcript := self._transcripts.get(key):
            return cached_transcript.entries[-1].exchange
        return (await self._ledger.require_action(key, ModelAction)).exchange

    async def get_answer(self, key: str) -> tuple[str, Any]:
        """Return the text and the typed output of an action of any kind."""
        if cached_transcript := self._transcripts.get(key):
            return cached_transcript.entries[-1].exchange.text, cached_transcript.entries[-1].exchange.output
        action = await self._ledger.require_action(key)
        return action.answer_text, action.typed_output

    def advance_head(self, old_head: str | None, head: str, transcript: Transcript) -> None:
        """Cache `transcript` under its newest key, `head`, and evict the version that ended at `old_head`."""
        self.evict_transcript(old_head)
        self._transcripts[head] = transcript

    def evict_transcript(self, head: str | None) -> None:
        """Remove the transcript that ends at `head` from the cache."""
        self._transcripts.pop(head or "", None)

    def cache_output(self, action: Action) -> None:
        """Cache an action for the model call that is about to read it."""
        self._outputs[action.key] = action

    async def take_outputs(self, keys: Sequence[str]) -> list[Action]:
        """Return the actions for `keys` in order, and remove them from the cache."""
        actions_by_key = {key: action for key in keys if (action := self._outputs.pop(key, None))}
        actions_by_key |= await self._ledger.get_actions([key for key in keys if key not in actions_by_key])
        return [actions_by_key[key] for key in keys]
