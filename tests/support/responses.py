"""Scripted responses in the wire formats of chat completions, Anthropic's Messages API and OpenAI's Responses API."""

import json

import pytest

from perdure.testing import Raw

COMPLETION_FIELDS = {"id": "c1", "created": 1, "model": "scripted"}
USAGE = {"input_tokens": 100, "output_tokens": 10}
streamed_and_unstreamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def build_chat_stream(*deltas, finish="stop"):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": finish}] if finish else []
    return Raw(
        [
            *({**COMPLETION_FIELDS, "object": "chat.completion.chunk", "choices": [choice]} for choice in choices),
            "[DONE]",
        ]
    )


def build_chat_completion(stream, *calls, content=None, finish="stop"):
    if stream:
        deltas = [{"tool_calls": [{"index": index, **tool_call}]} for index, tool_call in enumerate(calls)]
        return build_chat_stream({"role": "assistant", "content": content}, *deltas, finish=finish)
    message = {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {})}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return Raw({**COMPLETION_FIELDS, "object": "chat.completion", "choices": choices})


def build_function_call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def build_stock_call(item, **fields):
    return build_function_call("stock", f'{{"item": "{item}"}}', **fields)


def build_error_response(status, message, headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


def build_anthropic_message(*content, stop="end_turn", model="claude-sonnet-5-5", **usage):
    usage = USAGE | usage
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "usage": usage}
    events = [{"type": "message_start", "message": {**body, "content": []}}]
    for index, block in enumerate(content):
        empty_fields = {}
        deltas = []
        if block["type"] == "tool_use":
            empty_fields = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        for name in ("text", "thinking", "signature"):
            if name in block:
                empty_fields[name] = ""
                deltas.append({"type": f"{name}_delta", name: block[name]})
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty_fields})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return lambda request: Raw(
        events if request.body.get("stream") else {**body, "content": content, "stop_reason": stop}
    )


def build_openai_response(*output, **fields):
    common_fields = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-6.1-sol"}
    body = {**common_fields, "status": "completed", "output": output, "usage": {**USAGE, "total_tokens": 110}, **fields}
    events = [{"type": "response.created", "response": {**common_fields, "status": "in_progress", "output": []}}]
    for index, item in enumerate(output):
        item_position = {"output_index": index, "item_id": item["id"]}
        empty_fields = {}
        deltas = []
        if item["type"] == "function_call":
            empty_fields = {"arguments": ""}
            deltas = [("function_call_arguments", item["arguments"])]
        elif item["type"] == "message":
            empty_fields = {"content": []}
            deltas = [("output_text", item["content"][0]["text"])]
        events.append({"type": "response.output_item.added", **item_position, "item": item | empty_fields})
        events += [
            {"type": f"response.{kind}.delta", **item_position, "content_index": 0, "delta": text}
            for kind, text in deltas
        ]
        events.append({"type": "response.output_item.done", **item_position, "item": item})
    events.append({"type": f"response.{body['status']}", "response": body})
    return lambda request: Raw(events if request.body.get("stream") else body)


def build_message_item(text, phase=None):
    """An item of the Responses API."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": f"msg_{phase}", "role": "assistant", "status": "completed", "content": content}
    return item | ({"phase": phase} if phase else {})


def add_usage(raw, input_tokens, output_tokens):
    """A chat completion, whole or streamed, with these counts."""
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens and output_tokens and input_tokens + output_tokens,
    }
    if isinstance(raw.body, dict):
        return Raw(raw.body | {"usage": usage})
    return Raw(
        [
            *raw.body[:-1],
            {**COMPLETION_FIELDS, "object": "chat.completion.chunk", "choices": [], "usage": usage},
            "[DONE]",
        ]
    )
