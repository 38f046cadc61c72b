"""Tool round trips through Anthropic's Messages API and OpenAI's Responses API."""

import pytest

from perdure import Budget, TaskFailed
from perdure.testing import Raw
from tests.support.models import disable_transcript_cache
from tests.support.responses import build_anthropic_message, build_openai_response, streamed_and_unstreamed
from tests.support.shop import shop as shop

THINKING = {"type": "thinking", "thinking": "Count the figs.", "signature": "c2lnbmVk+/=="}
REDACTED = {"type": "redacted_thinking", "data": "aGlkZGVu"}
TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {"item": "fig"}}


@streamed_and_unstreamed
@pytest.mark.parametrize("is_cache_warm", [True, False], ids=["warm", "cold"])
async def test_signed_thinking_goes_back_unchanged_also_on_the_last_step(
    start_harness, shop, start_model_server, create_claude_model, is_cache_warm, stream
):
    first_response = build_anthropic_message(THINKING, REDACTED, TOOL_USE, stop="tool_use")
    second_response = build_anthropic_message({**TOOL_USE, "id": "toolu_2", "input": {"item": "nut"}}, stop="tool_use")
    server = start_model_server(
        first_response, second_response, build_anthropic_message({"type": "text", "text": "Seven each."})
    )
    harness = await start_harness(
        shop.create_agent(budget=Budget(steps=3)), model=create_claude_model(server), stream=stream
    )
    if not is_cache_warm:
        disable_transcript_cache(harness)
    result = await harness.run("Count.")
    assert result.answer == "Seven each."
    assert result.status == "exhausted"
    assert shop.calls == ["fig", "nut"]
    for request in server.requests[1:]:
        assert request.messages[1]["content"] == [THINKING, REDACTED, TOOL_USE]
        assert request.messages[2]["content"][0]["tool_use_id"] == "toolu_1"
    last_request = server.requests[2]
    assert last_request.body["tool_choice"] == {"type": "none"}
    assert "stock" in last_request.tools
    assert [part["type"] for part in last_request.messages[-1]["content"]] == ["tool_result", "text"]
    assert result.usage.cost_usd > 0


@pytest.mark.parametrize(
    ("status", "kind", "text", "expected_message"),
    [
        (401, "authentication_error", "invalid x-api-key", "refused the key.*ANTHROPIC_API_KEY"),
        (400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API.", "spent"),
        (400, "invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum", "larger window"),
    ],
)
async def test_anthropics_errors_are_classified(
    start_harness, shop, start_model_server, create_claude_model, status, kind, text, expected_message
):
    server = start_model_server(Raw({"type": "error", "error": {"type": kind, "message": text}}, status))
    harness = await start_harness(shop.create_agent(), model=create_claude_model(server))
    with pytest.raises(TaskFailed, match=expected_message):
        await harness.run("Count.")
    assert len(server.requests) == 1


@streamed_and_unstreamed
async def test_a_round_trip_through_the_responses_api_keeps_its_reasoning(
    start_harness, shop, start_model_server, stream
):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2VjcmV0"}
    function_call = {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "call_1",
        "name": "stock",
        "arguments": '{"item":"fig"}',
    }
    text = [{"type": "output_text", "text": "Seven.", "annotations": []}]
    answer = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": text}
    server = start_model_server(build_openai_response(reasoning, function_call), build_openai_response(answer))
    harness = await start_harness(shop.create_agent(), model=server.model("openai:gpt-6.1-sol"), stream=stream)
    result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert result.usage.input_tokens == 200
    reasoning_item, call_item, output_item = server.requests[1].body["input"][-3:]
    assert reasoning_item["id"] == "rs_1"
    assert reasoning_item["encrypted_content"] == "c2VjcmV0"
    assert call_item["id"] == "fc_1"
    assert call_item["call_id"] == "call_1"
    assert output_item["call_id"] == "call_1"
    assert output_item["output"] == "7 of fig"


@pytest.mark.parametrize("api", ["anthropic", "responses"])
async def test_an_interrupted_stream_is_retried(start_harness, shop, start_model_server, create_claude_model, api):
    def build_response(text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        return (
            build_anthropic_message({"type": "text", "text": text})
            if api == "anthropic"
            else build_openai_response(item)
        )

    server = start_model_server(lambda request: Raw(build_response("Sev")(request).body[:3]), build_response("Seven."))
    model = create_claude_model(server) if api == "anthropic" else server.model("openai:gpt-6.1-sol")
    harness = await start_harness(shop.create_agent(), model=model, stream=True)
    assert (await harness.run("Count.")).answer == "Seven."
