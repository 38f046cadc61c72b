"""`Prompt`: the contents of one model request, their size, and their conversion to messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from pydantic_ai.messages import ModelMessage

from perdure.app.file import File
from perdure.core.masking.masker import Masker
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import compute_digest, count_bytes, to_text
from perdure.model.history import ConversationHistory
from perdure.model.messages import (
    CallStyle,
    MessageFormat,
    append_exchanges,
    convert_transcript,
    escape_special_tokens,
    insert_files,
    prepend_system_prompt,
)
from perdure.model.profiles import DEFAULT_PROFILE, get_profile
from perdure.runtime.transcript import Transcript, TranscriptEntry, render_result
from perdure.runtime.write_summaries import render_writes_note
from perdure.services.providers.endpoint import Endpoint
from perdure.store.actions import Action
from perdure.store.exchange import MESSAGE_OVERHEAD_BYTES, Exchange, PromptFile

BYTES_PER_TOKEN = 3
# Tokens that a provider adds to a request: its chat template, and its own system prompt for native tools.
_CHAT_TEMPLATE_TOKENS = 32
_TOOL_PROMPT_TOKENS_BY_PROVIDER = {"anthropic": 600}
# Bytes that the `json` and `text` protocols add around the new results, and around each of them.
_RESULTS_FRAMING_BYTES = 100
_RESULT_FRAMING_BYTES = 120

_PLAIN_FORMAT = MessageFormat("plain", DEFAULT_PROFILE)


@dataclass(frozen=True)
class Prompt:
    """The contents of one model request. It is immutable, so fitting it to a limit creates a smaller copy.

    In order, the model sees the system prompt, the conversation's earlier turns (`history`), the thread's opening
    messages, the `transcript`, and this call's new `tool_results`, `notes` and `files`.
    """

    endpoint: Endpoint
    instructions: str
    output_schema: dict[str, Any] | None
    tools: list[dict[str, Any]]
    transcript: Transcript
    summary: str  # of the exchanges that compaction has dropped
    carried_notes: list[str]  # the persistent notes of those exchanges
    tool_results: Sequence[Action]
    notes: list[str]
    persistent_notes: list[str]  # the new notes that must survive compaction
    max_result_chars: int
    masker: Masker
    history: ConversationHistory
    max_history_bytes: int
    max_writes_bytes: int  # for the list of the writes whose exchanges have been dropped
    # A grammar constrains the reply to `output_schema`. The prompt names the fields, and omits the schema.
    is_grammar_constrained: bool = False
    has_clipped_note: bool = False
    files: Sequence[PromptFile] = ()
    files_as_text: bool = False  # no image or PDF is sent, because one was rejected or exceeded the budget
    may_call_tools: bool = True
    calls_as_text: bool = False  # no tools are declared, so the earlier calls are shown as text
    limit_name: str | None = None  # the limit that makes this the last call

    @cached_property
    def new_exchange(self) -> Exchange:
        """The input of this call's exchange, with its results masked and clipped."""
        results = [render_result(action, self.max_result_chars, self.masker) for action in self.tool_results]
        return Exchange(
            results=results,
            notes=self.notes,
            persistent_notes=self.persistent_notes,
            carried_notes=self.carried_notes,
            has_clipped_note=self.has_clipped_note,
            files=list(self.files),
            limit=self.limit_name,
            history_max_bytes=self.max_history_bytes if self.history.size else None,
        )

    @property
    def visible_history(self) -> ConversationHistory:
        """The conversation history, shrunk to `max_history_bytes`."""
        return self.history.shrink_to(self.max_history_bytes)

    @property
    def visible_entries(self) -> list[TranscriptEntry]:
        """The recorded exchanges that the model sees, from both the history and the transcript."""
        return [*self.visible_history.entries, *self.transcript.entries]

    @property
    def exchanges(self) -> list[Exchange]:
        """All exchanges that the model sees, including the new one."""
        return [*(entry.exchange for entry in self.visible_entries), self.new_exchange]

    @property
    def turns(self) -> list[list[Exchange]]:
        """`exchanges`, grouped by conversation turn. The last turn is the task's own."""
        exchanges = iter(self.exchanges)
        past_turns = [list(islice(exchanges, len(turn))) for turn in self.visible_history.turns]
        return [*past_turns, list(exchanges)]

    @property
    def input_texts(self) -> list[str]:
        """The instructions, and all messages and results that the model sees."""
        texts = [self.instructions, *self.visible_history.preface, *self.opening_notes]
        for exchange in self.exchanges:
            texts += exchange.notes
            texts += [result.text for result in exchange.results]
        return texts

    @property
    def has_clipped_result(self) -> bool:
        """Whether the model sees only a part of some tool result."""
        return any(result.clipped for exchange in self.exchanges for result in exchange.results)

    @property
    def tool_names(self) -> list[str]:
        """The names of `tools`."""
        return [tool["name"] for tool in self.tools]

    @property
    def has_callable_tools(self) -> bool:
        """Whether the reply may call a tool."""
        return bool(self.tools) and self.may_call_tools

    @cached_property
    def declared_tools(self) -> list[dict[str, Any]]:
        """The tools to declare. Some providers and gateways require them whenever the transcript contains calls."""
        if self.may_call_tools:
            return self.tools
        shows_native_calls = self._uses_native_calls and any(entry.exchange.calls for entry in self.visible_entries)
        return self.tools if shows_native_calls else []

    @property
    def declares_disabled_tools(self) -> bool:
        """Whether the request declares tools, but forbids calling them through `tool_choice`."""
        return bool(self.declared_tools) and not self.may_call_tools

    @property
    def style(self) -> CallStyle:
        """The syntax in which the transcript's tool calls are shown."""
        return self.endpoint.protocol if self.declared_tools or self._uses_native_calls else "plain"

    @cached_property
    def system_prompt(self) -> str:
        """The instructions, with the tool protocol and the output schema if the request does not carry them."""
        if self.output_schema and self.is_grammar_constrained:
            return render_prompt("constrained")
        if not self.output_schema and self.style in ("native", "plain"):
            return self.instructions.strip()
        return render_prompt(
            "system",
            **self._message_format.template_variables,
            instructions=self.instructions,
            tools=self.declared_tools,
            output=self.output_schema,
        )

    @cached_property
    def opening_notes(self) -> list[str]:
        """The thread's first messages, such as its goal, followed by an account of any dropped exchanges."""
        first_entry = self.transcript.first
        if not first_entry:
            return self.notes
        if self.transcript.is_complete:
            return first_entry.exchange.notes

        # The input of the oldest visible exchange is not shown, so its persistent notes are listed here too.
        persistent_notes = [*self.carried_notes, *self.transcript.entries[0].exchange.persistent_notes]
        notes = [*first_entry.exchange.notes, render_prompt("dropped", summary=self.summary, notes=persistent_notes)]
        visible_keys = {entry.key for entry in self.transcript.entries}
        dropped_writes = [write for write in self.transcript.writes or () if write.model_call_key not in visible_keys]
        if writes_note := render_writes_note(dropped_writes, self.max_writes_bytes):
            notes.append(writes_note)
        return notes

    @cached_property
    def fixed_bytes(self) -> int:
        """The size of the system prompt, tools, conversation history and opening messages."""
        has_native_tools = self.endpoint.protocol == "native" and self.declared_tools
        texts = [self.system_prompt, *self.opening_notes, to_text(self.declared_tools) if has_native_tools else ""]
        text_bytes = sum(count_bytes(text) + MESSAGE_OVERHEAD_BYTES for text in texts)
        file_bytes = sum(file.size for file in self._opening_files)
        return self.visible_history.size + file_bytes + text_bytes

    @cached_property
    def size(self) -> int:
        """The size of the whole prompt in bytes."""
        entries = self.transcript.entries
        if not entries:
            return self.fixed_bytes
        transcript_bytes = sum(entry.size for entry in entries) - entries[0].exchange.request_bytes
        return self.fixed_bytes + transcript_bytes + self._new_input_bytes

    @property
    def max_input_tokens(self) -> int:
        """An upper bound on the prompt's tokens.

        The provider has counted the part that was in the previous call. In the rest, each byte counts as one token.
        """
        tool_prompt_tokens = _TOOL_PROMPT_TOKENS_BY_PROVIDER.get(self.endpoint.model.system, 0)
        byte_bound = self.size + _CHAT_TEMPLATE_TOKENS + tool_prompt_tokens
        previous_exchange = self.transcript.last_exchange
        if not previous_exchange.tokens or previous_exchange.is_plain_text:
            return byte_bound

        added_bytes = self._new_input_bytes + max(0, self.fixed_bytes - previous_exchange.fixed_bytes)
        count_bound = previous_exchange.tokens + added_bytes + _CHAT_TEMPLATE_TOKENS
        is_compacted = len(self.transcript.entries) != previous_exchange.window_length
        return min(count_bound, byte_bound) if is_compacted else count_bound

    @property
    def visible_files(self) -> list[PromptFile]:
        """All files in the prompt, oldest first."""
        history_files = [file for entry in self.visible_history.entries for file in entry.exchange.files]
        # The opening messages replace the input of the oldest exchange.
        transcript_files = [file for exchange in self.turns[-1][1:] for file in exchange.files]
        return [*history_files, *self._opening_files, *transcript_files]

    @property
    def sends_native_files(self) -> bool:
        """Whether the request contains an image or a PDF."""
        return not self.files_as_text and any(file.native_size for file in self.visible_files)

    @property
    def has_new_native_files(self) -> bool:
        """Whether this call adds an image or a PDF."""
        return any(file.native_size for file in self.files)

    @cached_property
    def prefix_digest(self) -> str | None:
        """A hash of the prompt's prefix, for the Anthropic models that reject earlier thinking if it has changed."""
        if not self.endpoint.model.profile.get("anthropic_binds_thinking_blocks"):
            return None
        oldest_key = "" if self.transcript.is_complete else self.transcript.entries[0].key
        history = self.visible_history
        history_payload = [history.preface, [entry.exchange.to_payload() for entry in history.entries]]
        return compute_digest(
            self.style, self.system_prompt, self.declared_tools, history_payload, self.opening_notes, oldest_key
        )

    def build_messages(self, native_files: Mapping[str, File] | None = None) -> list[ModelMessage]:
        """Convert the prompt to messages. `native_files` has the images and PDFs to send, by `PromptFile.key`."""
        history = self.visible_history
        opening_exchange = Exchange(notes=self.opening_notes, files=self._opening_files)
        # Providers reject calls in a request that declares no tools, so the history's calls are then shown as text.
        history_format = self._message_format if self.tools else _PLAIN_FORMAT
        messages = convert_transcript(history_format, history.preface, history.entries, opening_exchange)
        append_exchanges(
            messages,
            self._message_format,
            self.transcript.entries,
            self.new_exchange,
            stale_count=self._count_stale_replies(),
        )

        if self.visible_files:
            messages = insert_files(messages, native_files or {})
        if self.endpoint.is_local:
            messages = escape_special_tokens(messages)
        return prepend_system_prompt(messages, self.system_prompt)

    def with_tools(self, tools: list[dict[str, Any]]) -> Prompt:
        """Return a copy with `tools`. It shares the cached `new_exchange`, because masking the results is slow."""
        prompt = replace(self, tools=tools)
        vars(prompt)["new_exchange"] = self.new_exchange
        return prompt

    def as_last_call(self, limit_name: str) -> Prompt:
        """Return a copy that forbids tool calls and asks for an answer, because `limit_name` has been reached."""
        if not self.has_callable_tools:
            return self
        notes = [*self.notes, render_prompt("last_step")]
        prompt = replace(self, may_call_tools=False, limit_name=limit_name, notes=notes)
        if prompt.declared_tools and self.endpoint.ignores_tool_choice:
            return replace(prompt, calls_as_text=True)
        return prompt

    def _count_stale_replies(self) -> int:
        """Return how many of the oldest replies must be sent without their thinking.

        They extend to the last reply that had a different `prefix_digest`. Thinking that has been omitted once must
        stay omitted, because the later thinking is bound to its absence.
        """
        if not self.prefix_digest:
            return 0
        entries = enumerate(self.transcript.entries, start=1)
        return max((number for number, entry in entries if entry.exchange.prefix != self.prefix_digest), default=0)

    @property
    def _uses_native_calls(self) -> bool:
        return self.endpoint.protocol == "native" and not self.calls_as_text

    @property
    def _message_format(self) -> MessageFormat:
        return _PLAIN_FORMAT if self.style == "plain" else MessageFormat(self.style, get_profile(self.endpoint))

    @property
    def _opening_files(self) -> list[PromptFile]:
        return self.transcript.first.exchange.files if self.transcript.first else list(self.files)

    @property
    def _new_input_bytes(self) -> int:
        if self.endpoint.protocol == "native":
            return self.new_exchange.request_bytes
        return self.new_exchange.request_bytes + _RESULTS_FRAMING_BYTES + _RESULT_FRAMING_BYTES * len(self.tool_results)
