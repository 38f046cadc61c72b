"""Prompt caching: cache markers, prefix stability and the price of cached tokens."""

import json
from itertools import pairwise

import pytest

from perdure import Agent, Budget, tool
from perdure.cli.commands import show
from perdure.testing import Raw, call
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


def get_cache_markers(request):
    """Return the sections of an Anthropic request that have `cache_control`."""
    return {part for part in ("tools", "system") if "cache_control" in json.dumps(request.body.get(part))} | (
        {"messages"} if "cache_control" in request.body else set()
    )


@pytest.mark.parametrize(
    ("options", "conversation", "expected"),
    [
        ({"tools": [tool(lambda: 1, name="count")]}, None, {"tools", "system", "messages"}),
        ({}, "c", {"system", "messages"}),
        ({}, None, {"system"}),
        ({"model_settings": {"cache": False}}, "c", set()),
    ],
    ids=["with tools", "in a conversation", "a single call", "turned off"],
)
async def test_anthropic_cache_markers_cover_reused_prefixes(
    start_harness, start_model_server, create_claude_model, options, conversation, expected
):
    server = start_model_server(build_anthropic_message(SEVEN))
    harness = await start_harness(Agent("a", "Be brief.", **options), model=create_claude_model(server))
    await harness.run("Count.", conversation=conversation)
    assert get_cache_markers(server.requests[0]) == expected


async def test_prompt_cache_options_are_sent_only_to_openai(start_harness, shop, start_model_server):
    openai_server = start_model_server(build_openai_response(build_message_item("Seven.")))
    compatible_server = start_model_server("Seven.")
    for model in (openai_server.model("openai:gpt-6.1-sol"), compatible_server.model("openai-chat:house-model")):
        await (await start_harness(shop.create_agent(), model=model)).run("Count.")
    assert [
        "prompt_cache" in json.dumps(model_server.requests[0].body)
        for model_server in (openai_server, compatible_server)
    ] == [True, False]


async def test_cache_markers_are_dropped_after_a_rejection(
    start_harness, shop, start_model_server, create_claude_model
):
    def reject_cache_markers(request):
        return (
            build_error_response(400, "cache_control: Extra inputs are not permitted")
            if get_cache_markers(request)
            else build_anthropic_message(SEVEN)(request)
        )

    harness = await start_harness(
        shop.create_agent(), model=create_claude_model(server := start_model_server(reject_cache_markers))
    )
    assert [(await harness.run("Count.")).answer for _ in range(2)] == ["Seven."] * 2
    assert [bool(get_cache_markers(request)) for request in server.requests] == [True, False, False]


@streamed_and_unstreamed
@pytest.mark.parametrize(
    ("price", "expected_microdollars"),
    [
        (None, 100 * 3 + 8000 * 0.3 + 1000 * 3.75 + 10 * 15),
        ((2, 10), 100 * 2 + 8000 * 0.2 + 1000 * 2.5 + 10 * 10),
        ((2, 10, 1), 100 * 2 + 8000 * 1 + 1000 * 2.5 + 10 * 10),
    ],
    ids=["published", "stated", "stated for the cache too"],
)
async def test_cached_tokens_are_counted_at_their_price(
    start_harness, start_model_server, create_claude_model, stream, price, expected_microdollars
):
    name = "claude-sonnet-4-5"
    cache_usage = {"cache_read_input_tokens": 8000, "cache_creation_input_tokens": 1000}
    model = create_claude_model(
        start_model_server(build_anthropic_message(SEVEN, model=name, **cache_usage)), name, price=price
    )
    usage = (await (await start_harness(Agent("a"), model=model, stream=stream)).run("Count.")).usage
    assert usage.input_tokens == 9100
    assert usage.cached_tokens == 8000
    assert usage.cost_usd == pytest.approx(expected_microdollars / 1e6)


async def test_cached_tokens_are_shown_and_exported(start_harness, start_model_server, monkeypatch, capsys):
    body = add_usage(build_chat_completion(False, content="Seven."), 1000, 10).body
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": 900}
    harness = await start_harness(
        Agent("a"), model=start_model_server(Raw(body)).model(price=(1, 0)), stream=False, health_port=1
    )
    result = await harness.run("Count.")
    runtime = harness.plugin.runtime
    assert result.usage.cost_usd == 1000 / 1e6  # no price is known for this model's cache
    assert await runtime.tasks.get_subtree_usage(await runtime.tasks.require_by_id(result.task_id)) == result.usage
    monkeypatch.setenv("PERDURE_HOME", str(harness.settings.home))
    await show.print_task_or_conversation(result.task_id, False, False, False, None)
    assert capsys.readouterr().out.count("(900 cached)") == 2
    metric_lines = (await harness.plugin.telemetry.metrics.render_exposition()).decode().splitlines()
    assert [line.split()[-1] for line in metric_lines if line.startswith("perdure_cached_tokens_total")] == ["900.0"]


def count_prefix_changes(requests):
    """Count the requests that do not have the previous request as a prefix."""
    return sum(
        (current.body.get("tools"), current.messages[: len(previous.messages)])
        != (previous.body.get("tools"), previous.messages)
        for previous, current in pairwise(requests)
    )


async def test_the_tools_stay_the_same_through_a_long_result_and_an_approval(start_harness, start_model_server):
    tools = [tool(lambda: "x" * 50_000, name="look", effect="read"), tool(lambda: 1, name="pay", approval=True)]
    server = start_model_server(call("look"), "Seen.", call("pay"), "It waits.")
    harness = await start_harness(Agent("a", tools=tools), model=server.model(price=(1, 1, 0.1)))
    await harness.run("Look.", conversation="c")
    await harness.pending(await harness.start("Pay.", conversation="c"))
    await harness.run("Well?", conversation="c")
    assert [request.tools for request in server.requests] == [["look", "pay", "withdraw", "read_result"]] * 4


async def test_a_long_task_is_compacted_in_few_steps(start_harness):
    lookup_tool = tool(lambda n: f"{n} " + "word " * 200, name="look", effect="read")
    replies = [call("look", n=number) for number in range(40)]
    harness = await start_harness(
        Agent("a", tools=[lookup_tool], budget=Budget(steps=50)), *replies, "Done.", context_window=8000
    )
    await harness.run("Go.")
    assert 1 <= count_prefix_changes(harness.model.requests) <= 4


async def test_conversation_compaction_rarely_changes_the_prefix(start_harness):
    def respond(request):
        return "Done." if request.messages[-1]["role"] == "tool" else call("look", n=len(harness.model.requests))

    lookup_tool = tool(lambda n: f"{n} " + "word " * 400, name="look", effect="read")
    harness = await start_harness(Agent("a", tools=[lookup_tool], turns=50), respond, context_window=24_000)
    for _ in range(18):
        await harness.run("Go.", conversation="c")
    assert 1 <= count_prefix_changes(harness.model.requests) <= 4
