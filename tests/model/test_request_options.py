"""Token limits, service tiers, tool declarations and thinking blocks in model requests."""

import json
from itertools import count

import pytest
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from perdure import Agent, Budget
from perdure.core.settings import Settings
from perdure.core.utils.text import compute_digest
from perdure.services.providers.registry import EndpointRegistry
from perdure.testing import call
from tests.support.models import disable_transcript_cache, send_request
from tests.support.responses import (
    add_usage,
    build_anthropic_message,
    build_chat_completion,
    build_error_response,
    build_message_item,
    build_openai_response,
    streamed_and_unstreamed,
)
from tests.support.shop import shop as shop

SEVEN = {"type": "text", "text": "Seven."}


def list_token_limits(server):
    fields = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    return [next(request.body[name] for name in fields if name in request.body) for request in server.requests]


async def test_the_budget_holds_on_a_server_that_knows_only_max_tokens(start_harness):
    def respond_at_token_limit(request):
        output_tokens = min(9000, request.body.get("max_tokens", 9000))
        return add_usage(
            build_chat_completion(False, content="On and on", finish="length" if output_tokens < 9000 else "stop"),
            20,
            output_tokens,
        )

    usage = (
        await (await start_harness(Agent("a", budget=Budget(tokens=3000)), respond_at_token_limit, stream=False)).run(
            "Talk."
        )
    ).usage
    assert 2000 < usage.input_tokens + usage.output_tokens <= 3000


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *((name, "max_tokens") for name in ("openai-chat:llama3", "vllm:qwen", "together:a/b", "litellm:alias")),
        *((name, "max_completion_tokens") for name in ("openai-chat:o3", "azure:desk")),
    ],
)
async def test_a_request_has_the_one_limit_field_that_its_server_knows(start_model_server, name, field):
    await send_request((server := start_model_server("Seven.")).model(name))
    assert [key for key in server.requests[0].body if key.startswith("max_")] == [field]


async def test_a_reasoning_model_behind_an_alias_gets_the_field_that_it_asks_for(start_model_server):
    message = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    refusal = build_error_response(400, message, param="max_tokens", code="unsupported_parameter")
    server = start_model_server(lambda request: refusal if "max_tokens" in request.body else "Seven.")
    assert (await send_request(server.model())).text == "Seven."
    assert list_token_limits(server) == [100, 100]


async def test_a_reply_over_max_tokens_emits_a_notice(start_harness, monkeypatch):
    monkeypatch.setattr("perdure.core.logging.notice_listeners", [(notices := []).append])
    long_reply = add_usage(build_chat_completion(False, content="On and on."), 20, 9000)
    result = await (await start_harness(Agent("a", budget=Budget(tokens=3000)), long_reply, stream=False)).run("Talk.")
    assert result.status == "exhausted"
    assert result.answer == "On and on."
    assert result.usage.output_tokens == 9000
    assert "wrote 9000 tokens, though max_tokens was" in notices[0]


def create_reasoning_script(reasoning_tokens, server_limit=10**6):
    """Return a script whose replies are truncated if `max_tokens` is below `reasoning_tokens`."""

    def respond(request):
        if (limit := request.body["max_tokens"]) > server_limit:
            return build_error_response(
                400, f"Invalid max_tokens value, the valid range of max_tokens is [1, {server_limit}]"
            )
        if limit < reasoning_tokens:
            return add_usage(build_chat_completion(False, content="<think>Hm", finish="length"), 50, limit)
        return "Open." if request.results else call("hours")

    return respond


@pytest.mark.parametrize(
    ("model", "options", "expected_limits", "answer"),
    [
        (create_reasoning_script(10_000), {}, [4096, 16_384, 16_384], "Open."),
        (create_reasoning_script(6000, server_limit=8192), {}, [4096, 16_384, 8192, 8192], "Open."),
        (create_reasoning_script(10_000), {"model_settings": {"max_tokens": 500}}, [500] * 4, ""),
    ],
    ids=["more room", "as much as the server allows", "a stated limit stays"],
)
async def test_a_truncated_reply_raises_max_tokens_for_later_calls(
    start_harness, shop, model, options, expected_limits, answer
):
    harness = await start_harness(shop.create_agent(**options), model, stream=False)
    assert (await harness.run("When?")).answer == answer
    assert list_token_limits(harness.model) == expected_limits


async def test_a_raised_max_tokens_stays_within_the_budget(start_harness):
    harness = await start_harness(
        Agent("a", budget=Budget(tokens=30_000)), create_reasoning_script(10**5), stream=False
    )
    usage = (await harness.run("Think.")).usage
    assert list_token_limits(harness.model)[1] > 4096
    assert usage.input_tokens + usage.output_tokens <= 30_000


async def test_a_reasoning_model_has_a_higher_default_token_limit(
    start_harness, start_model_server, create_claude_model
):
    openai_server = start_model_server(build_openai_response(build_message_item("7")))
    anthropic_server = start_model_server(build_anthropic_message(SEVEN))
    agents = [
        Agent("a", model=openai_server.model("openai:gpt-6.1-sol")),
        Agent("b", model=create_claude_model(anthropic_server)),
    ]
    harness = await start_harness(agents, model=None)
    assert [(await harness.run("Count.", agent=name)).status for name in "ab"] == ["completed"] * 2
    assert list_token_limits(openai_server) == list_token_limits(anthropic_server) == [25_000]


@pytest.mark.parametrize(
    "settings",
    [
        {"thinking": "high"},
        {"anthropic_thinking": {"type": "enabled", "budget_tokens": 10_000}},
        {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 10_000}}},
    ],
    ids=lambda settings: next(iter(settings)),
)
async def test_anthropics_thinking_budget_stays_under_max_tokens(
    start_harness, start_model_server, create_claude_model, settings
):
    def validate_thinking_budget(request):
        if request.body.get("thinking", {}).get("budget_tokens", 1024) < 1024:
            return build_error_response(400, "budget_tokens: Input should be greater than or equal to 1024")
        if request.body.get("thinking", {}).get("budget_tokens", 0) >= request.body["max_tokens"]:
            return build_error_response(400, "`max_tokens` must be greater than `thinking.budget_tokens`")
        return build_anthropic_message(SEVEN)(request)

    server = start_model_server(validate_thinking_budget)
    harness = await start_harness(
        Agent("a", model_settings=settings), model=create_claude_model(server, "claude-haiku-4-5")
    )
    for tokens in (None, 5000, 1500):
        assert (await harness.run("Count.", budget=Budget(tokens=tokens))).answer == "Seven."
    full_budget, lowered_budget, omitted_budget = (
        request.body.get("thinking", {}).get("budget_tokens") for request in server.requests
    )
    assert full_budget >= 10_000
    assert lowered_budget < 5000
    assert omitted_budget is None


def compute_price(model, provider, **details):
    usage = RequestUsage(input_tokens=100, output_tokens=10)
    response = ModelResponse([], usage=usage, model_name=model, provider_name=provider, provider_details=details)
    return float(response.cost().total_price)


@streamed_and_unstreamed
@pytest.mark.parametrize("service_tier", ["priority", "default"])
async def test_cost_uses_the_service_tier_of_the_response(start_harness, start_model_server, service_tier, stream):
    model = start_model_server(build_openai_response(build_message_item("7"), service_tier=service_tier)).model(
        "openai:gpt-6.1-sol"
    )
    harness = await start_harness(Agent("a", model_settings={"service_tier": "priority"}), model=model, stream=stream)
    cost = (await harness.run("Count.")).usage.cost_usd
    assert cost == pytest.approx(compute_price("gpt-6.1-sol", "openai") * (2 if service_tier == "priority" else 1))


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_a_cost_budget_is_enforced_in_a_premium_tier(start_harness, start_model_server, create_claude_model, api):
    def respond_at_token_limit(request):
        if api == "anthropic":
            output_tokens = request.body["max_tokens"]
            return build_anthropic_message(SEVEN, model="claude-opus-5-5", speed="fast", output_tokens=output_tokens)(
                request
            )
        usage = {"input_tokens": 20, "output_tokens": request.body["max_output_tokens"]}
        return build_openai_response(build_message_item("7"), service_tier="priority", usage=usage)(request)

    server = start_model_server(respond_at_token_limit)
    model = create_claude_model(server, "claude-opus-5-5") if api == "anthropic" else server.model("openai:gpt-6.1-sol")
    settings = {"anthropic_speed": "fast"} if api == "anthropic" else {"openai_service_tier": "priority"}
    harness = await start_harness(Agent("a", model_settings=settings, budget=Budget(cost_usd=0.03)), model=model)
    result = await harness.run("Count.")
    name, details = (
        ("claude-opus-5-5", {"speed": "fast"}) if api == "anthropic" else ("gpt-6.1-sol", {"service_tier": "priority"})
    )
    usage = RequestUsage(input_tokens=result.usage.input_tokens, output_tokens=result.usage.output_tokens)
    expected_cost = ModelResponse([], usage=usage, model_name=name, provider_name=api, provider_details=details).cost()
    assert 0.015 < result.usage.cost_usd == pytest.approx(float(expected_cost.total_price))
    assert expected_cost.total_price <= 0.03


async def test_a_provider_reported_cost_takes_precedence(start_model_server):
    response = add_usage(build_chat_completion(False, content="Seven."), 100, 10)
    response.body["provider"] = "Any"
    response.body["usage"]["cost"] = 0.25
    model = start_model_server(response).model("openrouter:any/model")
    prices = (await EndpointRegistry(Settings(), None, None).get_endpoint(model)).prices
    assert prices.compute_cost(await send_request(model), {}) == 0.25


@pytest.mark.parametrize(("settings", "store"), [({}, False), ({"openai_store": True}, True)])
async def test_openai_stores_nothing_unless_asked(start_harness, start_model_server, settings, store):
    server = start_model_server(build_openai_response(build_message_item("7")))
    await (await start_harness(Agent("a", model_settings=settings), model=server.model("openai:gpt-6.1-sol"))).run(
        "Count."
    )
    assert server.requests[0].body["store"] is store


def create_gateway_script(*, supports_tool_choice=True, honors_tool_choice=True):
    """Return a script that rejects tool results in a request that declares no tools."""

    def respond(request):
        if request.results and not request.body.get("tools"):
            return build_error_response(
                400, "toolConfig must be defined when using toolUse and toolResult content blocks"
            )
        if request.body.get("tool_choice") == "none" and not supports_tool_choice:
            return build_error_response(400, "This route does not support tool_choice=none")
        if request.tools or (request.body.get("tools") and not honors_tool_choice):
            return call("hours")
        return "Open." if "9 to 5" in request.text else "I do not know."

    return respond


@pytest.mark.parametrize(
    ("name", "script", "expected_requests"),
    [
        ("openai-chat:any", create_gateway_script(), 2),
        ("openai-chat:any", create_gateway_script(supports_tool_choice=False), 3),
        ("ollama:any", create_gateway_script(honors_tool_choice=False), 2),
    ],
    ids=["needs tools", "has no tool_choice", "ignores tool_choice"],
)
async def test_a_budgets_last_call_is_accepted_and_answered(
    start_harness, shop, start_model_server, name, script, expected_requests
):
    server = start_model_server(script)
    harness = await start_harness(shop.create_agent(budget=Budget(steps=2)), model=server.model(name))
    assert (await harness.run("When?")).answer == "Open."
    assert len(server.requests) == expected_requests


async def test_a_last_call_is_accepted_with_the_calls_of_an_earlier_turn(start_harness, shop):
    harness = await start_harness(shop.create_agent(budget=Budget(steps=2)), create_gateway_script())
    await harness.run("When?", conversation="c")
    assert (await harness.run("When, again?", conversation="c", budget=Budget(steps=1))).answer == "Open."
    assert len(harness.model.requests) == 3


class SignatureCheckingModel:
    """Signs each thinking block with a digest of the prompt prefix, and rejects a block whose prefix has changed."""

    def __init__(self, *replies):
        self.replies = iter(replies)
        self.ids = count()
        self.rejection_count = 0
        self.thinking_counts = []

    def __call__(self, request):
        signed_prefix = [request.body.get("system"), request.body.get("tools")]
        thinking_count = 0
        for message in request.messages:
            for block in message["content"]:
                if block["type"] == "thinking" and block["signature"] != compute_digest(json.dumps(signed_prefix)):
                    self.rejection_count += 1
                    return build_error_response(
                        400, "Invalid `signature`. The block is bound to a different conversation."
                    )
                thinking_count += block["type"] == "thinking"
                signed_prefix.append([message["role"], block])
        self.thinking_counts.append(thinking_count)
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": compute_digest(json.dumps(signed_prefix))}
        if isinstance(next_reply := next(self.replies), str):
            return build_anthropic_message(thinking, {"type": "text", "text": next_reply}, input_tokens=0)(request)
        tool_use = {
            "type": "tool_use",
            "id": f"toolu_{next(self.ids)}",
            "name": next_reply.tool,
            "input": next_reply.arguments,
        }
        return build_anthropic_message(thinking, tool_use, stop="tool_use", input_tokens=0)(request)


@pytest.mark.parametrize("is_cache_warm", [True, False], ids=["warm", "cold"])
async def test_thinking_is_left_out_once_a_tool_is_added_and_kept_otherwise(
    start_harness, shop, start_model_server, create_claude_model, is_cache_warm
):
    pages = [call("leaflet", page=page, length=50_000 if page == 2 else 100) for page in range(5)]
    model = SignatureCheckingModel(*pages, "Read.")
    uncached_model = create_claude_model(
        start_model_server(model), price=(1, 1, 1)
    )  # so `read_result` is added only when it is needed
    harness = await start_harness(shop.create_agent(model_settings={"thinking": False}), model=uncached_model)
    if not is_cache_warm:
        disable_transcript_cache(harness)
    assert (await harness.run("Read.")).answer == "Read."
    assert model.rejection_count == 0
    assert model.thinking_counts == [0, 1, 2, 0, 1, 2]


async def test_thinking_stays_valid_through_compaction_and_in_a_later_turn(
    start_harness, shop, start_model_server, create_claude_model
):
    pages = [call("leaflet", page=page, length=1500) for page in range(12)]
    model = SignatureCheckingModel(*pages[:2], "Read.", *pages[2:], "Read more.")
    server = start_model_server(model)
    harness = await start_harness(
        shop.create_agent(budget=Budget(steps=20)), model=create_claude_model(server, context_window=6000)
    )
    answers = [(await harness.run("Read.", conversation="c")).answer for _ in range(2)]
    assert answers == ["Read.", "Read more."]
    assert model.rejection_count == 0
    assert "page 2:" not in server.requests[-1].text
    assert 0 in model.thinking_counts[4:]
    assert max(model.thinking_counts[4:]) > 1
