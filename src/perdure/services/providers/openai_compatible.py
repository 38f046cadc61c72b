"""Repairs for the responses of servers that deviate from OpenAI's Chat Completions API."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from openai.resources.chat import AsyncCompletions
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessage
from openai.types.chat.chat_completion_chunk import ChoiceDelta, ChoiceDeltaToolCall
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.profiles.openai import OpenAIModelProfile

from perdure.services.providers.json_parsing import THINK_END_TAG, THINK_START_TAG, parse_arguments

_MAX_COMPLETION_TOKENS_FLAG = "openai_chat_supports_max_completion_tokens"


def wrap_chat_model(model: Model) -> Model:
    """Return a copy of `model` that repairs its server's responses, through Pydantic AI's hooks for subclasses.

    Most servers support `max_tokens`, and some silently ignore `max_completion_tokens`. The newer field is therefore
    sent only if a profile requires it, to OpenAI and Azure, and to OpenAI's reasoning models, which reject the older.
    """
    host = f".{urlsplit(model.base_url or '').hostname}"
    is_first_party = model.system == "azure" or host.endswith((".openai.com", ".azure.com"))
    is_reasoning_model = model.profile.get("openai_supports_reasoning", False)
    uses_new_field = model.profile.get(_MAX_COMPLETION_TOKENS_FLAG, is_first_party or is_reasoning_model)
    profile = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=bool(uses_new_field))

    model_class = _combine_classes(_RepairingModel, type(model))
    wrapped_model: _RepairingModel = model_class(model.model_name, provider=model.provider, profile=profile)
    wrapped_model.client.chat.completions = _UnvalidatedCompletions(wrapped_model.client)  # type: ignore[misc]
    return wrapped_model


class _UnvalidatedCompletions(AsyncCompletions):
    """Sends the messages and the tools in `extra_body`, which the SDK does not validate against its types.

    That validation changes nothing, and uses a fifth of a worker's time in a task of 100 steps. The SDK has no option
    to disable it, so this class replaces an attribute of the client.
    """

    async def create(self, *, messages: Any, tools: Any = None, extra_body: Any = None, **options: Any) -> Any:
        unvalidated_fields = {"messages": messages, **({"tools": tools} if tools else {})}
        return await super().create(messages=[], extra_body=unvalidated_fields | (extra_body or {}), **options)


@cache
def _combine_classes(repairing_class: type, provider_class: type) -> Any:
    """Return a subclass of both. Ollama, OpenRouter and others have their own classes, whose behaviour must stay."""
    return (
        repairing_class
        if issubclass(repairing_class, provider_class)
        else type(provider_class.__name__, (repairing_class, provider_class), {})
    )


class _RepairingModel(OpenAIChatModel):
    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        stream_class: type[OpenAIStreamedResponse] = _combine_classes(_RepairingStream, super().streamed_response_cls)
        return stream_class

    def validate_completion(self, response: ChatCompletion) -> Any:
        response.id = str(response.id or "")
        response.model = response.model or self.model_name
        response.object = "chat.completion"
        response.usage = _repair_usage(response.usage)
        for index, choice in enumerate(response.choices or ()):
            choice.index = index
            if choice.message:
                _repair_message(choice.message, is_truncated=choice.finish_reason == "length")
        return super().validate_completion(response)


class _RepairingStream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        """Separate the tool calls that share an index, and reject a stream that ends without a finish reason."""
        call_indexer = _CallIndexer()
        has_finish_reason = False
        async for chunk in super().validate_chunks():
            chunk.usage = _repair_usage(chunk.usage)
            for choice in chunk.choices or ():
                has_finish_reason = has_finish_reason or bool(choice.finish_reason)
                choice.delta = choice.delta or ChoiceDelta()  # Pydantic AI skips a choice with no delta.
                for delta in choice.delta.tool_calls or ():
                    call_indexer.repair_delta(delta)
            yield chunk
        if not has_finish_reason:
            raise ModelConnectionError(self.model_name, "the stream ended with no finish reason", phase="read")


@dataclass
class _StreamedCall:
    index: int
    id: str | None
    name: str | None
    arguments: str = ""

    def is_ended_by(self, call_id: str | None, name: str) -> bool:
        """Return whether a delta with `name` starts another call. Some servers repeat the name in every delta."""
        has_complete_arguments = bool(self.arguments.strip()) and isinstance(parse_arguments(self.arguments), dict)
        has_other_id = bool(call_id) and call_id != self.id
        return bool(self.name) and (has_complete_arguments or name != self.name or has_other_id)


class _CallIndexer:
    """Gives each tool call of a stream its own index, even if the server uses one index for several."""

    def __init__(self) -> None:
        self._calls_by_server_index: dict[int | None, _StreamedCall] = {}
        self._call_count = 0

    def repair_delta(self, delta: ChoiceDeltaToolCall) -> None:
        delta.id = str(delta.id) if delta.id else None
        name: str | None = ""
        arguments = ""
        if delta.function:
            name = delta.function.name
            arguments = _serialize_arguments(delta.function.arguments)
            delta.function.arguments = arguments

        call = self._calls_by_server_index.get(delta.index)
        if call is None or (name and call.is_ended_by(delta.id, name)):
            call = _StreamedCall(self._call_count, delta.id, name)
            self._calls_by_server_index[delta.index] = call
            self._call_count += 1
        elif delta.function and name == call.name:
            delta.function.name = None
        call.arguments += arguments
        delta.index = call.index


def _repair_message(message: ChatCompletionMessage, *, is_truncated: bool) -> None:
    message.role = "assistant"
    text = message.content if isinstance(message.content, str) else ""
    # Close truncated reasoning, or it would be parsed as the start of an answer.
    if is_truncated and text.lstrip().startswith(THINK_START_TAG) and THINK_END_TAG not in text:
        message.content = text + THINK_END_TAG
    for call in message.tool_calls or ():
        call.id = str(call.id or "")
        if function := getattr(call, "function", None):
            call.type = "function"
            function.arguments = _serialize_arguments(function.arguments)


def _serialize_arguments(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments) if arguments else ""


def _repair_usage(usage: Any) -> CompletionUsage | None:
    """Replace a token count that is null or not a number with 0, so that it is estimated later."""
    if not isinstance(usage, CompletionUsage):
        return None
    for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
        count = getattr(usage, name, None)
        setattr(usage, name, max(0, int(count)) if isinstance(count, int | float) else 0)
    usage.total_tokens = usage.total_tokens or usage.prompt_tokens + usage.completion_tokens
    return usage
