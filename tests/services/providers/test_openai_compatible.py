"""What chat-completion servers really send, over HTTP."""

import socket

import pytest

from perdure import Budget, Model, TaskFailed
from perdure.core.errors import UnavailableError
from perdure.core.settings import Settings
from perdure.services.providers.registry import EndpointRegistry
from perdure.testing import Raw, call
from tests.support.responses import (
    COMPLETION_FIELDS,
    build_chat_completion,
    build_chat_stream,
    build_error_response,
    build_function_call,
    build_stock_call,
    streamed_and_unstreamed,
)
from tests.support.shop import shop as shop


@streamed_and_unstreamed
async def test_a_call_with_blank_arguments_runs(start_harness, shop, stream):
    calls = [build_function_call("hours", blank, id=f"c{index}") for index, blank in enumerate(["", None, "null", " "])]
    harness = await start_harness(shop.create_agent(), build_chat_completion(stream, *calls), "Open.", stream=stream)
    assert (await harness.run("When?")).answer == "Open."
    assert harness.model.requests[1].results == ["9 to 5"] * 4


@streamed_and_unstreamed
async def test_calls_with_empty_missing_or_shared_ids_each_run_once(start_harness, shop, stream):
    first_reply = build_chat_completion(
        stream,
        build_stock_call("a", id=""),
        build_stock_call("b"),
        build_stock_call("c", id="same"),
        build_stock_call("d", id="same"),
    )
    harness = await start_harness(
        shop.create_agent(),
        first_reply,
        build_chat_completion(stream, build_stock_call("e", id="same")),
        "Done.",
        stream=stream,
    )
    assert (await harness.run("Count.")).answer == "Done."
    assert sorted(shop.calls) == list("abcde")
    messages = harness.model.requests[-1].messages
    items_by_call_id = {
        tool_call["id"]: tool_call["function"]["arguments"][-3]
        for message in messages
        for tool_call in message.get("tool_calls", ())
    }
    assert {
        message["tool_call_id"]: message["content"][-1] for message in messages if message["role"] == "tool"
    } == items_by_call_id


@pytest.mark.parametrize("ids", [["1", "2", "3"], [None] * 3, ["1"] * 3])
async def test_whole_calls_streamed_under_one_index_stay_apart(start_harness, shop, ids):
    deltas = [
        {"tool_calls": [build_stock_call(item, index=0, id=call_id)]} for item, call_id in zip("abc", ids, strict=True)
    ]
    harness = await start_harness(shop.create_agent(), build_chat_stream(*deltas), "Done.", stream=True)
    await harness.run("Count.")
    assert harness.model.requests[1].results == ["7 of a", "7 of b", "7 of c"]


@pytest.mark.parametrize("name", [None, "stock"], ids=["named once", "named in every piece"])
async def test_a_call_streamed_in_pieces_is_one_call(start_harness, shop, name):
    fragments = [
        build_function_call("stock", '{"it', id="1"),
        build_function_call(name, 'em": "a}'),
        build_function_call(name, '"}'),
    ]
    first_reply = build_chat_stream(*({"tool_calls": [{"index": 0, **fragment}]} for fragment in fragments))
    harness = await start_harness(shop.create_agent(), first_reply, "Done.", stream=True)
    await harness.run("Count.")
    assert shop.calls == ["a}"]


@pytest.mark.parametrize(
    "partial_delta", [{"content": "The answer is"}, {"tool_calls": [build_stock_call("a", index=0, id="1")]}]
)
async def test_a_stream_with_no_finish_reason_is_retried(start_harness, shop, partial_delta):
    harness = await start_harness(
        shop.create_agent(), build_chat_stream(partial_delta, finish=None), "The answer is 7.", stream=True
    )
    result = await harness.run("Count.")
    assert result.answer == "The answer is 7."
    assert result.usage.steps == 1
    assert shop.calls == []


@pytest.mark.parametrize(
    "invalid_response",
    [Raw({}), Raw({**COMPLETION_FIELDS, "object": "chat.completion", "choices": []})],
    ids=["no fields", "no choices"],
)
async def test_a_body_that_is_no_completion_is_retried(start_harness, shop, invalid_response):
    harness = await start_harness(shop.create_agent(), invalid_response, "Seven.")
    assert (await harness.run("Count.")).answer == "Seven."


@streamed_and_unstreamed
async def test_a_reply_truncated_at_max_tokens_is_neither_answer_nor_call(start_harness, shop, stream):
    truncated_reply = build_chat_completion(stream, build_stock_call("a", id="1"), content="The ans", finish="length")
    harness = await start_harness(shop.create_agent(), truncated_reply, "Seven.", stream=stream)
    assert (await harness.run("Count.")).answer == "Seven."
    assert shop.calls == []
    assert "cut off" in harness.model.requests[1].last


@streamed_and_unstreamed
async def test_an_empty_reply_is_asked_again_and_never_sent_back(start_harness, shop, stream):
    replies = [build_chat_completion(stream), call("hours"), build_chat_completion(stream, content=" \n"), "Open."]
    harness = await start_harness(shop.create_agent(), *replies, stream=stream)
    assert (await harness.run("When?")).answer == "Open."
    assert [message["role"] for message in harness.model.requests[-1].messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]


async def test_empty_replies_are_bounded(start_harness, shop):
    harness = await start_harness(shop.create_agent(), lambda _: build_chat_completion(False))
    result = await harness.run("When?")
    assert result.status == "exhausted"
    assert result.usage.steps == 4
    assert "no answer" in result.reason


@pytest.mark.parametrize(
    "refusal",
    [
        build_error_response(503, "Overloaded"),
        build_error_response(429, "Slow down", {"Retry-After": "0.1"}),
        build_error_response(408, "Timed out"),
    ],
    ids=["503", "429", "408"],
)
async def test_a_transient_failure_is_retried_by_temporal_and_billed_once(
    start_harness, shop, start_model_server, refusal
):
    server = start_model_server(refusal, "Seven.")
    harness = await start_harness(shop.create_agent(), model=server.model(price=(1, 2)))
    result = await harness.run("Count.")
    [action] = await harness.actions(result, "model")
    assert action.attempts == 2
    assert len(server.requests) == 2
    assert result.usage.steps == 1
    assert result.usage.cost_usd == pytest.approx((action.input_tokens + 2 * action.output_tokens) / 1e6)


@pytest.mark.parametrize("status", [429, 503])
async def test_retry_after_sets_the_delay_of_the_next_attempt(start_harness, shop, status):
    harness = await start_harness(shop.create_agent(), build_error_response(status, "Later", {"Retry-After": "234"}))
    task = await harness.start("Count.")
    handle = harness.client.temporal.get_workflow_handle(task.id)
    while not (
        retrying_activities := [
            activity
            for activity in (await handle.describe()).raw_description.pending_activities
            if activity.attempt > 1
        ]
    ):
        assert await task.is_running()
    assert retrying_activities[0].last_failure.application_failure_info.next_retry_delay.seconds == 234
    assert len(harness.model.requests) == 1
    await handle.terminate()


@pytest.mark.parametrize(
    ("refusal", "expected_message"),
    [
        (build_error_response(401, "Incorrect API key", code="invalid_api_key"), "had none.*api_key_env"),
        (
            build_error_response(429, "No quota", code="insufficient_quota", type="insufficient_quota"),
            "spent.*api_key_env",
        ),
        (build_error_response(402, "Insufficient credits"), "spent.*api_key_env"),
        (build_error_response(404, "No such model", code="model_not_found"), "PERDURE_MODEL"),
        (build_error_response(400, "temperature is too high"), "temperature is too high.*model_settings"),
    ],
    ids=["key", "quota", "credit", "name", "setting"],
)
async def test_a_permanent_error_is_not_retried_and_names_the_setting(start_harness, shop, refusal, expected_message):
    harness = await start_harness(shop.create_agent(), refusal, "Never asked for.")
    with pytest.raises(TaskFailed, match=expected_message):
        await harness.run("Count.")
    assert len(harness.model.requests) == 1


async def test_an_unreachable_server_ends_with_its_address_but_not_its_password(start_harness, shop):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        model = Model("openai-chat:any", base_url=f"http://me:secret@{address}/v1")
        harness = await start_harness(shop.create_agent(), model=model, model_retry_seconds=0.01)
        with pytest.raises(
            TaskFailed, match=f"Cannot reach .* at http://{address}.*base_url.*4 attempts"
        ) as error_info:
            await harness.run("Count.")
    assert "secret" not in str(error_info.value)


OVERFLOWS = {
    "openai": build_error_response(
        400, "Your input exceeds the context window of this model.", code="context_length_exceeded"
    ),
    "anthropic": build_error_response(
        400, "prompt is too long: 210000 tokens > 200000 maximum", type="invalid_request_error"
    ),
    "llama.cpp": build_error_response(
        400, "the request exceeds the available context size", type="exceed_context_size_error"
    ),
    "vllm": Raw({"object": "error", "message": "This model's maximum context length is 4096 tokens."}, 400),
    "gemini": build_error_response(
        400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."
    ),
    "proxy": build_error_response(413, "Payload Too Large"),
}


@pytest.mark.parametrize(("provider", "stream"), [*((provider, False) for provider in OVERFLOWS), ("llama.cpp", True)])
async def test_each_providers_overflow_error_triggers_compaction(start_harness, shop, provider, stream):
    pages = [call("leaflet", page=page) for page in range(3)]
    harness = await start_harness(shop.create_agent(), *pages, OVERFLOWS[provider], "Read.", stream=stream)
    result = await harness.run("Read it all.")
    assert result.answer == "Read."
    assert result.usage.steps == 4
    prompt = harness.model.requests[-1].text
    assert "page 0:" not in prompt
    assert all(required_text in prompt for required_text in ("Serve the shop.", "Read it all.", "page 2:"))


async def test_a_goal_that_cannot_fit_fails_with_the_remedy(start_harness, shop):
    harness = await start_harness(shop.create_agent(), lambda _: OVERFLOWS["openai"])
    with pytest.raises(TaskFailed, match="larger window"):
        await harness.run("Count.")


async def test_a_token_rate_limit_is_not_a_context_overflow(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(), build_error_response(429, "Request too large: token limit per minute"), "Seven."
    )
    assert (await harness.run("Count.")).answer == "Seven."


@pytest.mark.parametrize(
    "refusal", [build_error_response(503, "Down"), build_error_response(401, "Bad key")], ids=["down", "refused"]
)
async def test_a_fallback_takes_over_mid_task_in_its_own_protocol(start_harness, shop, start_model_server, refusal):
    primary_server = start_model_server(call("stock", item="a"), refusal)
    fallback_server = start_model_server("Final Answer: Seven.")
    model = primary_server.model(fallback=fallback_server.model("openai-chat:spare", protocol="text"))
    harness = await start_harness(shop.create_agent(model=model), model=None)
    result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert fallback_server.requests[0].last == "Observation: 7 of a"
    assert [action.name for action in await harness.actions(result, "model")] == [model.name, "openai-chat:spare"]


async def test_the_key_comes_from_the_named_variable(start_harness, shop, start_model_server, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-shop")
    server = start_model_server(build_error_response(401, "Bad key"))
    harness = await start_harness(shop.create_agent(), model=server.model(api_key_env="SHOP_KEY"))
    with pytest.raises(TaskFailed, match="Check SHOP_KEY"):
        await harness.run("Count.")
    assert server.requests[0].headers["authorization"] == "Bearer sk-shop"


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        (Model("gpt-6.1-sol"), "names no provider"),
        (Model("nobody:x"), "take names like"),
        (Model("openai:gpt-6.1-sol"), "Set OPENAI_API_KEY"),
        (Model("anthropic:claude"), "Set ANTHROPIC_API_KEY"),
        (Model("openai:gpt-6.1-sol", api_key_env="UNSET_KEY"), "UNSET_KEY, which is not set"),
    ],
)
async def test_a_model_that_cannot_be_used_says_why(model, expected_message):
    with pytest.raises(Exception, match=expected_message) as error_info:
        await EndpointRegistry(Settings(), None, None).get_endpoint(model)
    assert not isinstance(error_info.value, UnavailableError)


async def test_a_server_that_reports_no_usage_still_spends_the_budget(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(budget=Budget(tokens=100_000)), build_chat_completion(False, content="Seven."), stream=False
    )
    usage = (await harness.run("Count.")).usage
    assert usage.input_tokens > 0
    assert usage.output_tokens > 0
    assert usage.cost_usd is None


async def test_model_settings_reach_the_server(start_harness, shop):
    harness = await start_harness(shop.create_agent(model_settings={"temperature": 0.25, "max_tokens": 99}), "Seven.")
    await harness.run("Count.")
    body = harness.model.requests[0].body
    assert body["temperature"] == 0.25
    assert (body.get("max_completion_tokens") or body["max_tokens"]) == 99
