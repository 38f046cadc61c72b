"""Conversion of exchanges to Pydantic AI messages, in the strict alternation that providers require."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from perdure.app.file import File
from perdure.core.prompts import render_prompt
from perdure.core.settings import ToolProtocol
from perdure.core.utils.text import format_call
from perdure.model import protocols
from perdure.model.profiles import ModelProfile
from perdure.runtime.transcript import TranscriptEntry
from perdure.store.exchange import Exchange, PromptFile, RequestedCall

# The syntax of earlier tool calls. `plain` has none, because a small model would copy it instead of answering.
CallStyle = ToolProtocol | Literal["plain"]

# The first character of a control token, in the chat templates of ChatML, Llama, Phi, Gemma, DeepSeek and Mistral.
_CONTROL_TOKEN_START = re.compile(
    r"<(?=[|\uff5c][^\s<>]{1,40}[|\uff5c]>|/?tool_response>|(?:start|end)_of_turn>)|\[(?=/?(?:INST|TOOL_RESULTS)\])"
)
_ZERO_WIDTH_SPACE = "\u200b"


class MessageFormat(NamedTuple):
    """Determines how tool calls and their results are rendered."""

    style: CallStyle
    profile: ModelProfile

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that select this format in the prompt templates."""
        return {"style": self.style, **self.profile.prompt_variables}


def convert_transcript(
    message_format: MessageFormat, preface: list[str], entries: Sequence[TranscriptEntry], new_exchange: Exchange
) -> list[ModelMessage]:
    """Convert `entries`, and then the input of `new_exchange`, to messages. `preface` starts the first request."""
    first_exchange = entries[0].exchange if entries else new_exchange
    first_parts = [*_build_user_parts([*preface, *first_exchange.notes]), *_list_file_parts(first_exchange)]
    messages: list[ModelMessage] = [ModelRequest(first_parts)]
    append_exchanges(messages, message_format, entries, new_exchange)
    return messages


def append_exchanges(
    messages: list[ModelMessage],
    message_format: MessageFormat,
    entries: Sequence[TranscriptEntry],
    new_exchange: Exchange,
    *,
    stale_count: int = 0,
) -> None:
    """Append `entries` and the input of `new_exchange` to `messages`, starting with the oldest entry's reply.

    That entry's input is omitted, because it has the results of calls that are not shown. The oldest `stale_count`
    replies are appended without their thinking.
    """
    next_entries = [*entries[1:], TranscriptEntry(new_exchange)]
    for index, (entry, next_entry) in enumerate(zip(entries, next_entries, strict=False)):
        omits_thinking = index < stale_count
        cache_key = (message_format, omits_thinking)
        if cache_key not in next_entry.rendered_messages:
            next_entry.rendered_messages[cache_key] = (
                _build_reply(entry.exchange, message_format.style, omits_thinking),
                _build_request(message_format, entry.exchange, next_entry.exchange),
            )
        _append_reply_and_request(messages, *next_entry.rendered_messages[cache_key])


def insert_files(messages: list[ModelMessage], native_files: Mapping[str, File]) -> list[ModelMessage]:
    """Replace each `PromptFile` part with its content. A file in `native_files` is sent only at its last occurrence."""
    unsent_files = dict(native_files)
    reversed_messages = []
    for message in reversed(messages):
        parts: list[Any] = list(message.parts)
        prompt_files = [part for part in parts if isinstance(part, PromptFile)]
        if not prompt_files:
            reversed_messages.append(message)
            continue

        contents: list[Any] = [part.content for part in parts if isinstance(part, UserPromptPart)]
        for prompt_file in prompt_files:
            contents += _build_file_contents(prompt_file, unsent_files.pop(prompt_file.key, None))
        # Some servers accept only a single text, and not a list of texts.
        is_text_only = all(isinstance(content, str) for content in contents)
        user_part = UserPromptPart("\n\n".join(contents) if is_text_only else contents)
        result_parts = [part for part in parts if not isinstance(part, PromptFile | UserPromptPart)]
        reversed_messages.append(ModelRequest([*result_parts, user_part]))
    return reversed_messages[::-1]


def prepend_system_prompt(messages: list[ModelMessage], system_prompt: str) -> list[ModelMessage]:
    """Return `messages` with `system_prompt`, unless it is empty, at the start of the first request."""
    if not system_prompt:
        return messages
    first_parts: list[Any] = [SystemPromptPart(system_prompt), *messages[0].parts]
    return [ModelRequest(first_parts), *messages[1:]]


def escape_special_tokens(messages: list[ModelMessage]) -> list[ModelMessage]:
    """Turn each control token in a user message or tool result into ordinary text, so that it cannot end a turn.

    llama.cpp tokenizes the whole rendered chat template, so it reads `<|im_end|>` in a document as a control token.
    """
    return [
        replace(message, parts=[_escape_part(part) for part in message.parts])
        if isinstance(message, ModelRequest)
        else message
        for message in messages
    ]


def build_call_part(call: RequestedCall, template_part: ToolCallPart) -> ToolCallPart:
    """Return `template_part` with the name, arguments and id of `call`, in a form that providers accept."""
    arguments = call.arguments if isinstance(call.arguments, dict) else {"invalid_json": call.arguments}
    return replace(template_part, tool_name=_sanitize_tool_name(call.tool), args=arguments, tool_call_id=call.id)


def _append_reply_and_request(messages: list[ModelMessage], reply: ModelResponse | None, request: ModelRequest) -> None:
    """Append a reply and the request after it, merging any two consecutive messages that have the same role."""
    last_message = messages[-1]
    if reply and isinstance(last_message, ModelResponse):  # The reply continues a turn that the provider paused.
        messages[-1] = replace(reply, parts=[*last_message.parts, *reply.parts])
    elif reply:
        messages.append(reply)
    if not request.parts:
        return
    if isinstance(messages[-1], ModelResponse):
        messages.append(request)
        return

    # Providers reject an empty reply, and some reject two consecutive user messages.
    parts: list[Any] = [*last_message.parts, *request.parts]
    result_parts = [part for part in parts if isinstance(part, ToolReturnPart)]
    user_parts = _build_user_parts(part.content for part in parts if not isinstance(part, ToolReturnPart | PromptFile))
    file_parts: list[Any] = [part for part in parts if isinstance(part, PromptFile)]
    messages[-1] = ModelRequest([*result_parts, *user_parts, *file_parts])


def _build_request(message_format: MessageFormat, previous_exchange: Exchange, exchange: Exchange) -> ModelRequest:
    """Build the message with the input of `exchange`, whose results answer the calls of `previous_exchange`."""
    call_results = list(zip(previous_exchange.calls, exchange.results, strict=True))
    if message_format.style == "native":
        result_parts = [
            ToolReturnPart(_sanitize_tool_name(call.tool), result.text or "(empty)", call.id)
            for call, result in call_results
        ]
        return ModelRequest([*result_parts, *_build_user_parts(exchange.notes), *_list_file_parts(exchange)])

    results_text = ""
    if call_results:
        is_plain = message_format.style == "plain"
        labelled_results = [
            (format_call(call.tool, call.arguments) if is_plain else call.tool, result.text)
            for call, result in call_results
        ]
        results_text = render_prompt("results", **message_format.template_variables, results=labelled_results)
    return ModelRequest([*_build_user_parts([results_text, *exchange.notes]), *_list_file_parts(exchange)])


def _build_reply(exchange: Exchange, style: CallStyle, omits_thinking: bool) -> ModelResponse | None:
    """Build the message with the reply of `exchange`. Return None if there is nothing to show in this style."""
    has_content = bool(exchange.text or exchange.calls)
    if style == "native" and exchange.provider_message and (has_content or exchange.is_unfinished):
        message = cast(ModelResponse, ModelMessagesTypeAdapter.validate_python([exchange.provider_message])[0])
        parts = [part for part in message.parts if not (omits_thinking and isinstance(part, ThinkingPart))]
        return replace(message, parts=parts) if parts else None
    if not has_content:
        return None

    match style:
        case "plain":
            has_call_syntax = exchange.calls or exchange.fault == "format"
            return None if has_call_syntax else ModelResponse([TextPart(exchange.text)])
        case "native":
            text_parts = [TextPart(exchange.text)] if exchange.text else []
            return ModelResponse([*text_parts, *(build_call_part(call, ToolCallPart("")) for call in exchange.calls)])
        case _:
            text = protocols.format_reply(style, exchange.text, exchange.calls, has_fault=bool(exchange.fault))
            return ModelResponse([TextPart(text)])


def _build_user_parts(texts: Iterable[str]) -> list[ModelRequestPart]:
    text = "\n\n".join(filter(None, texts))
    return [UserPromptPart(text)] if text else []


def _list_file_parts(exchange: Exchange) -> list[Any]:
    """An exchange's files act as parts of a request until `insert_files` replaces them."""
    return list(exchange.files)


def _build_file_contents(prompt_file: PromptFile, native_file: File | None) -> list[Any]:
    if native_file:
        return [prompt_file.text, BinaryContent(native_file.data, media_type=native_file.media_type)]
    return [prompt_file.text, render_prompt("file_left_out")] if prompt_file.native_size else [prompt_file.text]


def _sanitize_tool_name(name: str) -> str:
    """Return `name` in a form that providers accept, even if the model invented it."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def _escape_part(part: ModelRequestPart) -> ModelRequestPart:
    if isinstance(part, UserPromptPart | ToolReturnPart) and isinstance(part.content, str):
        escaped_text: Any = _CONTROL_TOKEN_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", part.content)
        return replace(part, content=escaped_text)
    return part
