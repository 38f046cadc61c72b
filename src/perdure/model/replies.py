"""Stage 4 of a model call: parse the response into reasoning, text, tool calls and typed output.

A malformed reply is not an error. Its exchange gets a `fault`, and feedback that the next call sends to the model.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)

from perdure.core.logging import log_notice
from perdure.core.masking.placeholders import find_tags
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import replace_surrogates
from perdure.model import protocols
from perdure.model.budget import find_exceeded_limit
from perdure.model.context import ModelCallContext
from perdure.model.messages import build_call_part
from perdure.model.prompt import Prompt
from perdure.model.prompt_builder import BuiltPrompt
from perdure.model.protocols import ParsedReply
from perdure.model.transport import CompletedRequest
from perdure.services.providers.json_parsing import parse_arguments
from perdure.services.providers.prices import get_served_tier
from perdure.store.exchange import Exchange, RequestedCall

_VALID_CALL_ID = re.compile(r"[\x21-\x7e]{1,128}")


@dataclass(frozen=True)
class ParsedResponse:
    """The exchange to record, and the reasoning that preceded the reply."""

    exchange: Exchange
    thinking: str


async def parse_response(
    context: ModelCallContext, built_prompt: BuiltPrompt, completed_request: CompletedRequest
) -> ParsedResponse:
    """Parse the response, apply the model's profile and the `after_model` hooks, and validate the reply.

    Raises:
        ModelMiddlewareError: A hook denied the reply, or failed.
    """
    prompt = completed_request.prompt
    response = _separate_reasoning(completed_request.response)
    reply = _extract_reply(prompt, response, context.request.key)
    reply = context.profile.filter_reply(reply, prompt, response)
    reply = await context.middleware.filter_reply(context.endpoint.name, reply)
    reply = await _validate_reply(context, prompt, response, reply)

    exchange = _create_exchange(context, built_prompt, completed_request, reply)
    if response.usage.output_tokens > completed_request.max_tokens:
        _report_overrun(context, completed_request)
        # An answer that exceeded the budget ends its task as exhausted.
        if not (exchange.calls or exchange.limit or context.request.is_partial_budget):
            exchange.limit = find_exceeded_limit(context.attempts.get_remaining_budget(), completed_request.usage)

    reasoning = " ".join(part.content for part in response.parts if isinstance(part, ThinkingPart))
    commentary = response.text if exchange.is_unfinished else None
    return ParsedResponse(exchange, replace_surrogates(f"{reasoning} {commentary or ''}".strip()))


def _separate_reasoning(response: ModelResponse) -> ModelResponse:
    """Move reasoning that has no opening tag to a `ThinkingPart`. Pydantic AI does so only if it has both tags."""
    first_part = response.parts[0] if response.parts else None
    if not isinstance(first_part, TextPart):
        return response
    reasoning, text = protocols.split_reasoning(first_part.content)
    if text == first_part.content:
        return response

    thinking_part = ThinkingPart(reasoning, id="content", provider_name=response.provider_name)
    text_parts = [replace(first_part, content=text)] if text else []
    return replace(response, parts=[thinking_part, *text_parts, *response.parts[1:]])


def _extract_reply(prompt: Prompt, response: ModelResponse, step_key: str) -> ParsedReply:
    """Return the response's text and tool calls, with the provider's message if it must be sent back unchanged."""
    call_parts = [part for part in response.parts if isinstance(part, ToolCallPart)]
    if call_parts:
        calls = [_convert_call_part(part) for part in call_parts]
        reply = ParsedReply(replace_surrogates(response.text or "").strip(), calls)
    else:
        reply = _parse_text(prompt, response)
    if reply.calls:
        reply.calls = _assign_unique_ids(reply.calls, prompt, step_key)

    has_calls_in_text = not call_parts and (reply.calls or reply.fault)
    has_provider_data = response.state == "suspended" or not all(map(_is_plain_part, response.parts))
    if prompt.endpoint.protocol == "native" and has_provider_data and not has_calls_in_text:
        reply.provider_message = _serialize_response(response, reply.calls)
    return reply


def _convert_call_part(part: ToolCallPart) -> RequestedCall:
    tool_name = replace_surrogates(part.tool_name)
    return RequestedCall(id=part.tool_call_id, tool=tool_name, arguments=parse_arguments(part.args))


def _parse_text(prompt: Prompt, response: ModelResponse) -> ParsedReply:
    """Parse a response that has no native tool calls. Commentary is dropped if there is a final answer."""
    if not _is_unfinished(response):
        response = replace(response, parts=[part for part in response.parts if not _is_commentary(part)])
    text = replace_surrogates(response.text or "")
    if prompt.endpoint.protocol == "native":
        return protocols.parse_native_reply(text, prompt.tool_names)
    return protocols.parse_reply(prompt.endpoint.protocol, text, prompt.has_callable_tools, prompt.tool_names)


def _assign_unique_ids(calls: list[RequestedCall], prompt: Prompt, step_key: str) -> list[RequestedCall]:
    """Replace each call id that is missing, invalid, or already used in the prompt or the reply."""
    used_ids = {call.id for entry in prompt.visible_entries for call in entry.exchange.calls}
    unique_calls = []
    for index, call in enumerate(calls):
        if call.id in used_ids or not _VALID_CALL_ID.fullmatch(call.id):
            call = call.model_copy(update={"id": f"call_{step_key[:20]}_{index}"})
        used_ids.add(call.id)
        unique_calls.append(call)
    return unique_calls


def _serialize_response(response: ModelResponse, calls: list[RequestedCall]) -> dict[str, Any]:
    """Serialize `response`, with its tool calls replaced by the repaired `calls`."""
    remaining_calls = iter(calls)
    parts = [
        build_call_part(next(remaining_calls), part) if isinstance(part, ToolCallPart) else part
        for part in response.parts
    ]
    # The metadata contains this request's deadline, which would otherwise apply to the request that continues it.
    message = replace(response, parts=parts, metadata=None)
    serialized_message: dict[str, Any] = ModelMessagesTypeAdapter.dump_python([message], mode="json")[0]
    return serialized_message


async def _validate_reply(
    context: ModelCallContext, prompt: Prompt, response: ModelResponse, reply: ParsedReply
) -> ParsedReply:
    """Return `reply` with a `fault` if it cannot be used, or with its typed `output` if the call requires one."""
    if response.finish_reason == "length":
        return ParsedReply(reply.text, fault="truncated")
    if reply.calls:
        forbids_calls = not prompt.may_call_tools or (context.request.mode.purpose and not prompt.tools)
        return ParsedReply(reply.text, fault="empty") if forbids_calls else reply
    if _is_unfinished(response):
        return ParsedReply(fault="unfinished", provider_message=reply.provider_message)
    if reply.fault:
        return reply
    if not reply.text:
        return replace(reply, fault="empty")
    if prompt.output_schema and context.reply_type:
        restore_secrets = partial(
            context.runtime.placeholder_store.restore_secrets, context.task.masker, allow_certain=False
        )
        return await context.reply_type.parse_output(reply, restore_secrets)
    return reply


def _create_exchange(
    context: ModelCallContext, built_prompt: BuiltPrompt, completed_request: CompletedRequest, reply: ParsedReply
) -> Exchange:
    """Combine the prompt's new input and the reply with the state that the thread's next call needs."""
    prompt = completed_request.prompt
    usage = completed_request.response.usage
    exchange = prompt.new_exchange.model_copy()

    exchange.text = reply.text
    exchange.calls = reply.calls
    exchange.provider_message = reply.provider_message
    exchange.output = reply.output
    exchange.fault = reply.fault
    exchange.detail = reply.detail
    exchange.feedback = _render_feedback(prompt, reply)
    exchange.withheld = context.request.is_withheld
    exchange.request_key = completed_request.open_request.key

    exchange.steering = built_prompt.steering_texts
    exchange.reads_files = built_prompt.can_read_files
    exchange.may_withdraw = built_prompt.may_withdraw
    exchange.files_refused = prompt.files_as_text
    exchange.as_of = context.turn.resumed_at
    has_placeholders = any(find_tags(call.arguments) for call in reply.calls)
    exchange.has_restored_secrets = has_placeholders or bool(context.task.masker.restored_secrets)

    exchange.window_length = len(prompt.transcript.entries) + 1
    exchange.is_plain_text = prompt.style == "plain" and bool(prompt.tools)
    exchange.tokens = usage.total_tokens if usage.input_tokens and usage.output_tokens else 0
    exchange.max_tokens = context.reply_limit.get_next_limit(reply)
    exchange.fixed_bytes = prompt.fixed_bytes
    exchange.prefix = prompt.prefix_digest
    exchange.tier = get_served_tier(completed_request.response)
    return exchange


def _render_feedback(prompt: Prompt, reply: ParsedReply) -> str | None:
    """Render the message that asks the model to continue or to correct its reply."""
    match reply.fault:
        case None | "declined":
            return None
        case "unfinished":
            return render_prompt("go_on", tools=prompt.has_callable_tools)
        case fault:
            protocol = prompt.endpoint.protocol
            return render_prompt(
                "fault", fault=fault, detail=reply.detail, protocol=protocol, tools=prompt.has_callable_tools
            )


def _report_overrun(context: ModelCallContext, completed_request: CompletedRequest) -> None:
    """Warn that the server has ignored `max_tokens`."""
    message = (
        f"{context.endpoint.name} wrote {completed_request.usage.output_tokens} tokens, though max_tokens was "
        f"{completed_request.max_tokens}. Budgets cannot be enforced on this server. Configure a limit on the server, "
        "or pass its limit field in extra_body."
    )
    log_notice("a reply went beyond its limit", task_id=context.task.record.id, error=message)


def _is_unfinished(response: ModelResponse) -> bool:
    """Return whether the provider paused the turn, or the model wrote only commentary on what it will do next."""
    text_parts = [part for part in response.parts if isinstance(part, TextPart) and part.content.strip()]
    return response.state == "suspended" or (bool(text_parts) and all(map(_is_commentary, text_parts)))


def _is_commentary(part: ModelResponsePart) -> bool:
    return isinstance(part, TextPart) and (part.provider_details or {}).get("phase") == "commentary"


def _is_plain_part(part: ModelResponsePart) -> bool:
    return isinstance(part, TextPart | ToolCallPart) and not part.provider_details
