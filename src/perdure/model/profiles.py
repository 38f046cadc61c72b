"""Model profiles: the rules that apply to one model only.

The stages of a model call consult a `ModelProfile`, and never test a model's name. To add rules for a model, subclass
`ModelProfile` and return an instance from `get_profile`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, override

from pydantic_ai.messages import ModelResponse

from perdure.core.utils.text import to_text
from perdure.model.protocols import ParsedReply
from perdure.runtime.transcript import Transcript
from perdure.services.providers.endpoint import Endpoint
from perdure.store.actions import Action
from perdure.store.exchange import Exchange, RequestedCall


class PromptContents(Protocol):
    """The attributes of a `Prompt` that a profile can read."""

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The definitions of the tools."""

    @property
    def has_callable_tools(self) -> bool:
        """Whether the reply may call a tool."""

    @property
    def transcript(self) -> Transcript:
        """The earlier exchanges of the thread."""

    @property
    def tool_results(self) -> Sequence[Action]:
        """The results that are new in this call."""

    @property
    def notes(self) -> list[str]:
        """The messages that are new in this call."""

    @property
    def input_texts(self) -> list[str]:
        """The instructions, and all messages and results that the model sees."""


class ModelProfile:
    """The default profile, which applies to every model that has no profile of its own."""

    # Variables that select model-specific text in the prompt templates.
    prompt_variables: ClassVar[Mapping[str, bool]] = {"smollm2": False}
    # Flags for the validators of structured outputs, in `core/payloads/structured_outputs.py`.
    validation_flags: ClassVar[Mapping[str, bool]] = {}
    # Whether a reply whose text was truncated at `max_tokens` raises the limit for later calls.
    raises_limit_for_truncated_text: ClassVar[bool] = True
    # Whether `filter_reply` reads log probabilities. They are requested only from Perdure's own llama.cpp server.
    uses_logprobs: ClassVar[bool] = False

    def requires_answer_call(self, previous_exchange: Exchange) -> bool:
        """Return whether the call after `previous_exchange` must ask for an answer, with no tools in the prompt."""
        return False

    def filter_reply(self, reply: ParsedReply, prompt: PromptContents, response: ModelResponse) -> ParsedReply:
        """Return `reply` with only the tool calls that should run. By default, an empty list of calls is a fault."""
        return ParsedReply(fault="empty") if reply.fault == "declined" else reply


# SmolLM2's uncertainty is the probability that it assigned to all first tokens other than the one that it wrote.
_LOW_UNCERTAINTY = 0.03
_HIGH_UNCERTAINTY = 0.25
_TOOL_REFUSAL = re.compile(r"\b(provided|given|available) (tools?|functions?)\b|\bparameters\b", re.IGNORECASE)
_WORD = re.compile(r"\d+(?:\.\d+)?|[a-z]+|\w")


class SmolLM2Profile(ModelProfile):
    """The rules for SmolLM2, which were tuned partly on BFCL's cases.

    SmolLM2 calls tools that do not apply, and copies any call syntax in its prompt. Some of its calls are therefore
    dropped, and the reply is marked `declined`. A separate call with no tools then asks for the answer.
    """

    # Selects the system prompt `core/prompts/smollm2.md`, and variants of `results.md` and `extract.md`.
    prompt_variables: ClassVar[Mapping[str, bool]] = {"smollm2": True}
    validation_flags: ClassVar[Mapping[str, bool]] = {
        "repeating_accepts": True,  # As a supervisor, it accepts a result by repeating the finished assignment.
        "fills_unused_fields": True,  # It writes a value in every field, even one that cannot apply.
    }
    raises_limit_for_truncated_text = False  # When it fills the limit with text, it is usually repeating itself.
    uses_logprobs = True

    @override
    def requires_answer_call(self, previous_exchange: Exchange) -> bool:
        if previous_exchange.fault in ("declined", "output"):
            return True
        return previous_exchange.is_plain_text and bool(previous_exchange.fault)

    @override
    def filter_reply(self, reply: ParsedReply, prompt: PromptContents, response: ModelResponse) -> ParsedReply:
        if not prompt.has_callable_tools:
            return super().filter_reply(reply, prompt, response)
        if not reply.calls:
            # It may have declined the tools in prose that would be meaningless to a user.
            is_refusal = not (prompt.tool_results or reply.fault) and _TOOL_REFUSAL.search(reply.text)
            return ParsedReply(fault="declined") if is_refusal else reply

        if prompt.tool_results:
            calls = _drop_repeated_calls(reply.calls, prompt)
        else:
            uncertainty = _get_uncertainty(response)
            if reply.text or uncertainty is None:
                return reply
            calls = [call for call in reply.calls if not _is_guess(call, prompt, uncertainty)]
        return ParsedReply(reply.text, calls) if calls else ParsedReply(fault="declined")


DEFAULT_PROFILE = ModelProfile()
_SMOLLM2_PROFILE = SmolLM2Profile()


def get_profile(endpoint: Endpoint) -> ModelProfile:
    """Return the profile for the endpoint's model and tool protocol."""
    if endpoint.protocol == "json" and "smollm2" in endpoint.model.model_name.lower():
        return _SMOLLM2_PROFILE
    return DEFAULT_PROFILE


def _drop_repeated_calls(calls: list[RequestedCall], prompt: PromptContents) -> list[RequestedCall]:
    """SmolLM2 had little training on tool results, and signals that it has finished by repeating its last call."""
    if prompt.notes:  # A new message can be a reason to make the same call again.
        return calls
    previous_calls = [(call.tool, call.arguments) for call in prompt.transcript.last_exchange.calls]
    return [call for call in calls if (call.tool, call.arguments) not in previous_calls]


def _get_uncertainty(response: ModelResponse) -> float | None:
    """Return the uncertainty of the first token, or None if the server sent no log probabilities."""
    logprobs = (response.provider_details or {}).get("logprobs")
    return 1 - math.exp(logprobs[0]["logprob"]) if logprobs else None


def _is_guess(call: RequestedCall, prompt: PromptContents, uncertainty: float) -> bool:
    """The higher the uncertainty, the more of the required arguments must be grounded in the prompt's words."""
    schema = next((tool["parameters"] for tool in prompt.tools if tool["name"] == call.tool), None)
    arguments = call.arguments
    if schema is None or not isinstance(arguments, dict):
        return uncertainty > _LOW_UNCERTAINTY

    prompt_words = _extract_words(prompt.input_texts)
    required_arguments = {
        name: arguments.get(name) for name in schema.get("required", ()) if not isinstance(arguments.get(name), bool)
    }
    grounded_flags = [
        name in arguments and _extract_words(value) <= prompt_words | _extract_enum_words(schema, name)
        for name, value in required_arguments.items()
    ]
    if uncertainty > _LOW_UNCERTAINTY:
        return uncertainty > _HIGH_UNCERTAINTY or not all(grounded_flags)

    # A single value, or any text, may legitimately be reworded or translated.
    has_number = any(isinstance(value, int | float) for value in required_arguments.values())
    return len(grounded_flags) > 1 and not any(grounded_flags) and has_number


def _extract_enum_words(schema: dict[str, Any], parameter_name: str) -> set[str]:
    parameter_schema = schema.get("properties", {}).get(parameter_name)
    return _extract_words(parameter_schema.get("enum", [])) if isinstance(parameter_schema, dict) else set()


def _extract_words(value: Any) -> set[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return {word for item in value for word in _extract_words(item)}
    return {word.removesuffix(".0") for word in _WORD.findall(to_text(value).lower().replace("_", " "))}
