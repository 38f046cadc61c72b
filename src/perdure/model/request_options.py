"""The options of a model request: the reply limit, the tool definitions and the provider settings."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from perdure.core.payloads.names import PURPOSE_HEADER
from perdure.model.profiles import get_profile
from perdure.model.prompt import Prompt
from perdure.model.protocols import ParsedReply
from perdure.services.providers.clients import is_instance_by_name
from perdure.services.providers.endpoint import Endpoint
from perdure.services.providers.errors import ContextOverflowError, RequestRejectedError
from perdure.store.exchange import Exchange

_DEFAULT_MAX_TOKENS = 4096
_LOCAL_MAX_TOKENS = 768
_REASONING_MAX_TOKENS = 25_000  # reasoning counts against the limit, and OpenAI advises at least this much
_MAX_TOKENS_CEILING = 128_000
_MIN_THINKING_BUDGET = 1024  # the lowest that Anthropic accepts
_MAX_TOKENS_ERROR = re.compile(r"max_(completion_|output_|new_)?tokens|in the completion")
_SETTINGS_THAT_NEED_STORE = ("openai_previous_response_id", "openai_conversation_id")


class ReplyLimit:
    """A call's `max_tokens`, before the budget lowers it. A limit that the agent sets explicitly is never raised."""

    def __init__(self, endpoint: Endpoint, model_settings: Mapping[str, Any]) -> None:
        context_window = endpoint.context_window
        self._endpoint = endpoint
        self._is_explicit = "max_tokens" in model_settings
        self._tokens_without_reasoning = min(
            _LOCAL_MAX_TOKENS if endpoint.is_local else _DEFAULT_MAX_TOKENS, context_window // 4
        )

        if thinking_budget := _get_thinking_config(model_settings).get("budget_tokens"):
            default_tokens = min(thinking_budget + _DEFAULT_MAX_TOKENS, context_window // 2)
        elif _is_reasoning_enabled(endpoint, model_settings):
            default_tokens = min(_REASONING_MAX_TOKENS, context_window // 4)
        else:
            default_tokens = self._tokens_without_reasoning
        self.max_tokens: int = model_settings.get("max_tokens", default_tokens)
        self._initial_tokens = self.max_tokens
        self._ceiling = _MAX_TOKENS_CEILING

    @property
    def min_branch_tokens(self) -> int:
        """The lowest limit that a parallel branch accepts. With less, it waits until it can use the whole budget."""
        if self._is_explicit or self.max_tokens > self._initial_tokens:
            return self.max_tokens
        return min(self.max_tokens, self._tokens_without_reasoning)

    def set_ceiling(self, tokens: int) -> None:
        """Lower the limit to at most `tokens`, and prevent it from being raised again."""
        self.max_tokens = min(self.max_tokens, tokens)
        self._ceiling = self.max_tokens

    def inherit_limit(self, previous_exchange: Exchange, *, prompt_tokens: int) -> None:
        """Raise the limit to what an earlier reply of the thread needed, as far as the context window allows."""
        if previous_exchange.max_tokens and not self._is_explicit:
            free_tokens = self._endpoint.context_window - prompt_tokens
            self.max_tokens = max(self.max_tokens, min(previous_exchange.max_tokens, free_tokens, self._ceiling))

    def lower_after_rejection(self, error: RequestRejectedError, sent_max_tokens: int) -> bool:
        """Lower a default limit if it may have caused `error`. Return whether it was lowered."""
        if self._is_explicit:
            return False
        excess_tokens = error.excess_tokens if isinstance(error, ContextOverflowError) else None
        if excess_tokens and self._tokens_without_reasoning <= sent_max_tokens - excess_tokens < sent_max_tokens:
            self.set_ceiling(sent_max_tokens - excess_tokens)
            return True

        mentions_limit = _MAX_TOKENS_ERROR.search(error.server_message)
        min_tokens = self._tokens_without_reasoning if mentions_limit else self._initial_tokens
        if sent_max_tokens <= min_tokens:
            return False
        self.max_tokens = max(min_tokens, sent_max_tokens // 2)
        self._ceiling = self.max_tokens
        return True

    def get_next_limit(self, reply: ParsedReply) -> int | None:
        """Return the limit for the thread's next call, or None if it is not above the default."""
        next_tokens = self.max_tokens
        if reply.fault == "truncated" and not reply.text:  # The reply was all reasoning.
            next_tokens = min(next_tokens * 4, self._ceiling)
        elif reply.fault == "truncated" and get_profile(self._endpoint).raises_limit_for_truncated_text:
            next_tokens = min(next_tokens * 2, self._ceiling)
        return next_tokens if next_tokens > self._initial_tokens and not self._is_explicit else None


def build_request_settings(
    prompt: Prompt,
    model_settings: Mapping[str, Any],
    max_tokens: int,
    *,
    timeout_seconds: float,
    purpose: str | None,
    in_conversation: bool,
) -> dict[str, Any]:
    """Combine Perdure's defaults, the agent's `model_settings` and the fitted `max_tokens`."""
    endpoint = prompt.endpoint
    # `timeout` applies to each chunk of a reply, and `request_timeout` to the whole request.
    settings: dict[str, Any] = {"timeout": timeout_seconds, "request_timeout": timeout_seconds}
    settings |= _build_default_settings(prompt, model_settings, in_conversation)
    settings |= {**model_settings, "max_tokens": max_tokens}

    if endpoint.is_local:  # On a CPU, reasoning takes minutes and fills the reply limit.
        template_options = {"chat_template_kwargs": {"enable_thinking": bool(model_settings.get("thinking"))}}
        settings["extra_body"] = template_options | settings.get("extra_body", {})
    if purpose:  # The header is for a scripted model, and for a gateway's logs.
        settings["extra_headers"] = {PURPOSE_HEADER: purpose, **settings.get("extra_headers", {})}
    if prompt.style == "native" and prompt.declares_disabled_tools:
        settings["tool_choice"] = "none"
    return _fit_thinking_budget(endpoint, settings)


def build_request_parameters(prompt: Prompt) -> ModelRequestParameters:
    """Return the native tool definitions or, for a local model with no tools, the schema that constrains its reply."""
    parameters = ModelRequestParameters()
    if prompt.style == "native" and prompt.declared_tools:
        parameters.function_tools = [
            ToolDefinition(
                name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"]
            )
            for tool in prompt.declared_tools
        ]
    elif prompt.output_schema and prompt.endpoint.is_local and not prompt.declared_tools:
        parameters.output_mode = "native"
        parameters.output_object = OutputObjectDefinition(prompt.output_schema, name="answer", strict=False)
    return parameters


def _build_default_settings(prompt: Prompt, model_settings: Mapping[str, Any], in_conversation: bool) -> dict[str, Any]:
    """Return the settings that the agent's `model_settings` can override."""
    endpoint = prompt.endpoint
    settings: dict[str, Any] = {}
    if endpoint.is_local:
        settings["temperature"] = 0
        # A profile inspects the log probabilities of tool calls that do not follow a result.
        if get_profile(endpoint).uses_logprobs and prompt.style != "plain" and not prompt.tool_results:
            settings["openai_logprobs"] = True
    if endpoint.protocol == "text":
        settings["stop_sequences"] = ["\nObservation"]
    if _stores_by_default(endpoint) and not any(model_settings.get(name) for name in _SETTINGS_THAT_NEED_STORE):
        settings["openai_store"] = False
    if endpoint.supports_cache_control:
        # A cache write costs extra, so a prompt that no later call will extend caches only its fixed prefix.
        may_be_extended = prompt.tools or prompt.transcript.entries or in_conversation
        settings["cache"] = True if may_be_extended else {"messages": False}
    if endpoint.model.profile.get("bedrock_supports_citations"):
        settings["citations"] = True  # Without this, Bedrock passes only a PDF's text to the model, and not its images.
    return settings


def _stores_by_default(endpoint: Endpoint) -> bool:
    """Return whether the server stores responses by default. Some other servers reject the `store` field."""
    host = urlsplit(endpoint.model.base_url or "").hostname or ""
    return host.endswith(".openai.com") or is_instance_by_name(endpoint.model, "OpenAIResponsesModel")


def _is_reasoning_enabled(endpoint: Endpoint, settings: Mapping[str, Any]) -> bool:
    provider_profile = endpoint.model.profile
    if provider_profile.get("thinking_always_enabled"):
        return True
    if reasoning_mode := _get_thinking_config(settings).get("type") or settings.get("openai_reasoning_effort"):
        return reasoning_mode not in ("disabled", "none")
    return bool(settings.get("thinking", provider_profile.get("thinking_enabled_by_default")))


def _get_thinking_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return Anthropic's `thinking` object from `settings`, or an empty dict."""
    extra_body = settings.get("extra_body")
    body_config = extra_body.get("thinking") if isinstance(extra_body, dict) else None
    config = body_config or settings.get("anthropic_thinking")
    return config if isinstance(config, dict) else {}


def _fit_thinking_budget(endpoint: Endpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """Anthropic rejects a thinking budget that is not below `max_tokens`, which a task's budget may have lowered."""
    max_tokens = settings["max_tokens"]
    config = _get_thinking_config(settings)
    if not config and settings.get("thinking") and max_tokens <= _MIN_THINKING_BUDGET:
        # Pydantic AI lowers a thinking budget that it chose, but no valid budget is below this limit.
        requires_budget = endpoint.model.profile.get("anthropic_supports_adaptive_thinking") is False
        return settings | {"thinking": False} if requires_budget else settings
    if config.get("budget_tokens", 0) < max_tokens:
        return settings

    budget_tokens = max(_MIN_THINKING_BUDGET, max_tokens - min(_DEFAULT_MAX_TOKENS, max_tokens // 2))
    fitted_config = config | {"budget_tokens": budget_tokens} if budget_tokens < max_tokens else {"type": "disabled"}
    if config is settings.get("anthropic_thinking"):
        return settings | {"anthropic_thinking": fitted_config}
    return settings | {"extra_body": settings["extra_body"] | {"thinking": fitted_config}}
