"""Error classification, retries, and usage accounting for failed requests."""

import asyncio
import threading
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from perdure import Agent, Budget, Model, PerdureError, TaskFailed
from perdure.core.errors import UnavailableError
from perdure.core.settings import Settings
from perdure.services.providers.errors import (
    BilledRequestError,
    ContextOverflowError,
    PossiblyPermanentError,
    RequestRejectedError,
)
from perdure.services.search.billing import Payer
from perdure.services.search.embedding import Embedder
from perdure.testing import Raw
from tests.support import http_mocks
from tests.support.histories import reset_workflow_to_start
from tests.support.models import send_request
from tests.support.processes import wait_until
from tests.support.responses import (
    add_usage,
    build_anthropic_message,
    build_chat_completion,
    build_chat_stream,
    build_error_response,
    build_message_item,
    build_openai_response,
    streamed_and_unstreamed,
)
from tests.support.shop import shop as shop
from tests.support.timeouts import iterate_timeouts

NO_TEMPLATE = "Jinja Exception: Conversation roles must alternate"


@pytest.mark.parametrize(
    ("response", "expected_type"),
    [
        (build_error_response(503, "The token limit of the pool was reached"), UnavailableError),
        (build_error_response(502, "Workers with this maximum context length are restarting"), UnavailableError),
        (build_error_response(429, "Please reduce the length of the messages, or wait"), UnavailableError),
        (build_error_response(500, "The server had an error", type="server_error"), UnavailableError),
        (build_error_response(400, "Slow down", code="rate_limit_exceeded"), UnavailableError),
        (Raw({"error": {"message": "Provider is down", "code": 502}}), UnavailableError),
        (build_error_response(500, "No room", type="exceed_context_size_error"), ContextOverflowError),
        (build_error_response(500, "This model's maximum context length is 4096 tokens"), ContextOverflowError),
        (build_error_response(500, "Unknown field", type="invalid_request_error"), RequestRejectedError),
        (build_error_response(501, "This server has no chat"), RequestRejectedError),
        (build_error_response(405, "Method not allowed"), RequestRejectedError),
        (build_error_response(503, "No such model", code="model_not_found"), PerdureError),
        (Raw({"error": {"message": "Bad key", "code": "invalid_api_key"}}), PerdureError),
        (build_error_response(500, NO_TEMPLATE, type="server_error"), PossiblyPermanentError),
        (build_error_response(500, "It failed", {"x-should-retry": "false"}), PossiblyPermanentError),
        (build_error_response(400, "upstream connect error"), PossiblyPermanentError),
        (Raw({"choices": "none"}), PossiblyPermanentError),
        (Raw(["<html>"], headers={"Content-Type": "text/html"}), PossiblyPermanentError),
        (Raw({}, 302, {"Location": "/login"}), PossiblyPermanentError),
    ],
    ids=lambda value: getattr(value, "__name__", None) or f"{value.status} {str(value.body)[:50]}",
)
async def test_a_failure_is_classified_by_its_type_status_and_code(start_model_server, response, expected_type):
    with pytest.raises(PerdureError) as error_info:
        await send_request(start_model_server(response).model())
    assert type(error_info.value) is expected_type


async def test_an_unparsable_reply_fails_after_four_attempts(start_harness, shop):
    harness = await start_harness(shop.create_agent(), lambda _: Raw({"choices": [{"message": 7}]}))
    with pytest.raises(TaskFailed, match=r"no usable reply.*after 4 attempts"):
        await harness.run("Count.")
    assert len(harness.model.requests) == 4


async def test_an_unreadable_reply_late_in_an_outage_does_not_end_the_task(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(), *[build_error_response(503, "Down", {"Retry-After": "0.01"})] * 3, Raw({}), "Seven."
    )
    assert (await harness.run("Count.")).answer == "Seven."


def respond_with_billed_error(request):
    return add_usage(build_chat_completion(request.body.get("stream"), content="The ans", finish="error"), 400, 100)


@streamed_and_unstreamed
async def test_a_failed_attempt_is_counted_in_the_ledger_and_in_usage(start_harness, shop, start_model_server, stream):
    server = start_model_server(
        respond_with_billed_error, add_usage(build_chat_completion(stream, content="Seven."), 400, 10)
    )
    harness = await start_harness(shop.create_agent(), model=server.model(price=(1, 2)), stream=stream)
    result = await harness.run("Count.")
    usage = result.usage
    rows = await harness.actions(result, "model")
    assert result.answer == "Seven."
    assert usage.steps == 1
    assert usage.input_tokens == 800
    assert usage.output_tokens == 110
    assert usage.cost_usd == pytest.approx(1020 / 1e6)
    assert [(action.status, action.output_tokens) for action in rows] == [("failed", 100), ("succeeded", 10)]
    assert await harness.plugin.runtime.tasks.get_tree_usage([rows[0].root]) == {rows[0].root: usage}


async def test_failed_attempts_use_up_the_budget(start_harness):
    harness = await start_harness(Agent("a", budget=Budget(tokens=1040)), respond_with_billed_error)
    result = await harness.run("Count.")
    assert result.status == "exhausted"
    assert result.reason == "The budget's tokens ran out."
    assert result.usage.input_tokens + result.usage.output_tokens == 1000
    assert len(harness.model.requests) == 2


async def test_billed_failures_are_bounded_and_counted_when_they_end_the_task(start_harness, shop):
    harness = await start_harness(shop.create_agent(escalate_on=["failed"]), respond_with_billed_error)
    result = await harness.run("Count.")
    assert "broke off" in result.reason
    assert len(harness.model.requests) == 4
    assert result.usage.steps == 0
    assert result.usage.input_tokens == 1600
    assert result.usage.output_tokens == 400


async def test_what_a_model_was_billed_counts_when_its_fallback_answers(start_harness, shop, start_model_server):
    filtered_response = add_usage(build_chat_completion(False, finish="content_filter"), 400, 100)
    fallback = start_model_server(add_usage(build_chat_completion(False, content="Seven."), 300, 10)).model(
        "openai-chat:spare"
    )
    harness = await start_harness(
        shop.create_agent(), model=start_model_server(filtered_response).model(fallback=fallback), stream=False
    )
    result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert result.usage.input_tokens == 700
    assert result.usage.output_tokens == 110


FAILED = build_openai_response(
    build_message_item("Sev"), status="failed", error={"code": "server_error", "message": "It broke."}
)


@pytest.mark.parametrize(
    ("name", "response", "stream"),
    [
        ("openai:gpt-6.1-sol", FAILED, False),
        ("openai:gpt-6.1-sol", FAILED, True),
        ("openai-chat:any", add_usage(Raw({"choices": []}), 100, 10), False),
        (
            "openrouter:any/model",
            add_usage(build_chat_completion(False, content="Sev", finish="error"), 100, 10),
            False,
        ),
    ],
    ids=["responses", "responses streamed", "no choices", "openrouter"],
)
async def test_the_usage_in_a_failed_response_is_found(start_model_server, name, response, stream):
    with pytest.raises(BilledRequestError) as error_info:
        await send_request(start_model_server(response).model(name), stream=stream)
    assert error_info.value.response.usage.input_tokens == 100
    assert error_info.value.response.usage.output_tokens == 10


async def test_an_interrupted_stream_is_billed_for_the_received_tokens(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(), build_chat_stream({"content": "x" * 900}, finish=None), "Seven.", stream=True
    )
    failed_call, _ = await harness.actions(await harness.run("Count."), "model")
    assert failed_call.input_tokens > 0
    assert failed_call.output_tokens == 300


async def test_an_overload_at_the_start_of_a_stream_is_an_outage(start_model_server, create_claude_model):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    with pytest.raises(UnavailableError, match="is failing"):
        await send_request(
            create_claude_model(
                start_model_server(lambda request: Raw([build_anthropic_message()(request).body[0], overloaded]))
            ),
            stream=True,
        )


@streamed_and_unstreamed
@pytest.mark.parametrize("counts", [(None, None), (50, None)], ids=str)
async def test_an_answer_with_null_counts_stands_and_is_estimated(start_harness, shop, stream, counts):
    harness = await start_harness(
        shop.create_agent(), add_usage(build_chat_completion(stream, content="Seven."), *counts), stream=stream
    )
    result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert len(harness.model.requests) == 1
    assert result.usage.input_tokens >= 50
    assert result.usage.output_tokens > 0


@streamed_and_unstreamed
@pytest.mark.parametrize("api", ["anthropic", "responses"])
async def test_null_counts_do_not_invalidate_an_answer_in_the_other_apis(
    start_harness, start_model_server, create_claude_model, api, stream
):
    null_usage = {"input_tokens": None, "output_tokens": None}
    server = start_model_server(
        build_anthropic_message({"type": "text", "text": "7"}, **null_usage)
        if api == "anthropic"
        else build_openai_response(build_message_item("7"), usage=null_usage)
    )
    model = create_claude_model(server) if api == "anthropic" else server.model("openai:gpt-6.1-sol")
    result = await (await start_harness(Agent("a"), model=model, stream=stream)).run("Count.")
    assert result.answer == "7"
    assert result.usage.input_tokens > 0
    assert result.usage.cost_usd > 0


@streamed_and_unstreamed
async def test_the_timeout_applies_despite_keep_alive_data(start_harness, shop, start_model_server, stream):
    async def handle_request(request):
        kind, filler = ("text/event-stream", b": keep-alive\n\n") if stream else ("application/json", b" ")
        await (stream_response := web.StreamResponse(headers={"Content-Type": kind})).prepare(request)
        with suppress(ConnectionError):
            while True:
                await stream_response.write(filler)
                await asyncio.sleep(0.02)
        return stream_response

    async with http_mocks.serve_http(handle_request) as url:
        for seconds in iterate_timeouts():  # the fallback has the same timeout
            model = Model("openai-chat:stuck", base_url=url, fallback=start_model_server(lambda _: "Seven.").model())
            harness = await start_harness(
                shop.create_agent(), model=model, stream=stream, model_timeout_seconds=seconds
            )
            result = await harness.run("Count.")
            model_calls = await harness.actions(result, "model")
            if len(model_calls) <= 2:
                break
    failed_call, successful_call = model_calls
    assert (result.answer, failed_call.status) == ("Seven.", "failed")
    assert failed_call.input_tokens > 0
    assert result.usage.input_tokens == failed_call.input_tokens + successful_call.input_tokens


@streamed_and_unstreamed
async def test_a_call_that_is_cancelled_is_counted(start_harness, start_model_server, stream):
    release = threading.Event()
    server = start_model_server(lambda request: release.wait(60) and "Late.")
    harness = await start_harness(Agent("a"), model=server.model(price=(1, 2)), stream=stream)
    task = await harness.start("Count. " * 300)
    await wait_until(lambda: server.requests)
    await task.cancel()
    [cancelled_call] = await wait_until(lambda: harness.actions(task, "model"))
    release.set()
    assert cancelled_call.status == "failed"
    assert cancelled_call.input_tokens >= 700
    assert cancelled_call.cost_usd == cancelled_call.input_tokens / 1e6


async def test_a_reply_that_arrives_after_a_reset_is_billed(start_harness):
    release = threading.Event()
    harness = await start_harness(Agent("a"), lambda request: release.wait(60) and "Late.", "Seven.", stream=False)
    task = await harness.start("Count.")
    await wait_until(lambda: harness.model.requests)
    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert (await task.result()).answer == "Seven."
    release.set()
    await wait_until(lambda: not harness.plugin._activities.by_workflow)
    late_call, successful_call = await harness.actions(task, "model")
    assert (late_call.status, successful_call.status) == ("failed", "succeeded")
    assert late_call.output_tokens > 0


async def test_retry_after_is_kept_only_until_the_time_for_retries_is_up(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(),
        lambda _: build_error_response(429, "Later", {"Retry-After": "86400"}),
        model_retry_seconds=0.5,
    )
    with pytest.raises(TaskFailed, match="Gave up after 4 attempts"):
        await harness.run("Count.")


async def test_a_failure_upstream_is_retried_and_does_not_turn_streaming_off(start_harness, shop):
    harness = await start_harness(
        shop.create_agent(), build_error_response(400, "upstream connect error"), "Seven.", "Eight.", stream=True
    )
    assert [(await harness.run("Count.")).answer for _ in range(2)] == ["Seven.", "Eight."]
    assert [request.body["stream"] for request in harness.model.requests] == [True] * 3


async def test_a_server_that_refused_to_stream_is_asked_again_later(start_harness, shop, monkeypatch):
    monkeypatch.setattr("perdure.services.providers.endpoint._STREAMING_DISABLED_SECONDS", 0)
    harness = await start_harness(
        shop.create_agent(), build_error_response(400, "Streaming is not supported"), "Seven.", "Eight.", stream=True
    )
    assert [(await harness.run("Count.")).answer for _ in range(2)] == ["Seven.", "Eight."]
    assert [request.body["stream"] for request in harness.model.requests] == [True, False, True]


@pytest.fixture
async def embeddings(monkeypatch):
    """An embedding provider that first answers with the statuses in its `failures`."""
    provider = http_mocks.EmbeddingProvider()
    provider.failures = []

    async def handle_request(request):
        provider.status = provider.failures.pop(0) if provider.failures else 200
        return await provider.handle_request(request)

    async with http_mocks.serve_http(handle_request) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        yield provider


@pytest.mark.parametrize("retry_timeout", [15, 0], ids=["within the step", "by retrying the step"])
async def test_a_task_with_knowledge_retries_during_an_embedder_outage(
    start_harness, embeddings, tmp_path, monkeypatch, retry_timeout
):
    monkeypatch.setattr("perdure.services.search.embedding._RETRY_TIMEOUT_SECONDS", retry_timeout)
    (path := tmp_path / "terms.md").write_text("Refunds take 14 days.")
    harness = await start_harness(Agent("a", knowledge=True), "Soon.", embedder="openai:size-16")
    await harness.load_knowledge(path)
    embeddings.failures = [429, 503, 429]
    assert (await harness.run("Refunds take how long?")).status == "completed"
    assert "14 days" in harness.model.requests[0].text
    assert not embeddings.failures


async def test_embedder_retries_are_bounded_and_skip_authentication_errors(embeddings):
    embedder = Embedder(
        Settings(embedder="openai:size-16", model_retry_seconds=0.1),
        None,
        AsyncMock(list_applicable_quotas=AsyncMock(return_value=[])),
    )
    for status, attempts in ((503, 2), (401, 1)):
        embeddings.failures = [status] * attempts
        with pytest.raises(PerdureError, match=str(status)) as error_info:
            await embedder.embed(["tea"], Payer())
        assert not isinstance(error_info.value, UnavailableError)
