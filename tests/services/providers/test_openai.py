"""OpenAI's and Azure's limits, on servers that enforce them."""

import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from perdure import Model, PerdureError, TaskFailed
from perdure.core.errors import UnavailableError
from perdure.testing import call
from tests.support import http_mocks
from tests.support.models import send_request
from tests.support.responses import (
    build_chat_completion,
    build_error_response,
    build_message_item,
    build_openai_response,
    streamed_and_unstreamed,
)
from tests.support.shop import shop as shop

TOOLS_REFUSED = (
    "Function tools with reasoning_effort are not supported for gpt-5.6-sol in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def count_requested_tokens(request):
    return len(json.dumps(request.messages)) // 4 + (
        request.body.get("max_completion_tokens") or request.body["max_tokens"]
    )


def limit_tokens_per_minute(limit, replies):
    """Return a script that gives `replies` in order, and refuses a request that alone exceeds `limit`."""
    remaining_replies = iter(replies)

    def respond(request):
        requested = count_requested_tokens(request)
        if requested <= limit:
            return next(remaining_replies)
        message = (
            f"Request too large for gpt in organization org-1 on tokens per min (TPM): Limit {limit}, "
            f"Requested {requested}. The input or output tokens must be reduced in order to run successfully."
        )
        return build_error_response(429, message, type="tokens", code="rate_limit_exceeded")

    return respond


@streamed_and_unstreamed
async def test_a_request_over_the_rate_limit_is_compacted(start_harness, shop, stream):
    calls = [call("leaflet", page=page, length=6000) for page in range(4)]
    harness = await start_harness(
        shop.create_agent(), limit_tokens_per_minute(9000, [*calls, "Read."]), stream=stream, model_retry_seconds=1
    )
    assert (await harness.run("Read.")).answer == "Read."
    *_, refused, accepted = map(count_requested_tokens, harness.model.requests)
    assert refused > 9000 >= accepted


async def test_the_reply_limit_is_lowered_if_that_alone_fits_the_rate_limit(start_harness, shop, start_model_server):
    server = start_model_server(limit_tokens_per_minute(10_000, ["Seven."]))
    harness = await start_harness(
        shop.create_agent(tools=[]), model=server.model("openai-chat:gpt-5"), model_retry_seconds=1
    )
    assert (await harness.run("Count.")).answer == "Seven."
    refused, accepted = server.requests
    assert refused.messages == accepted.messages
    assert count_requested_tokens(accepted) == 10_000


async def test_a_request_that_can_never_fit_the_rate_limit_fails_at_once(start_harness, shop):
    harness = await start_harness(shop.create_agent(), limit_tokens_per_minute(10, []), model_retry_seconds=1)
    with pytest.raises(TaskFailed, match=r"exceed the account's rate limit.*have the limit raised"):
        await harness.run("Count.")
    assert len(harness.model.requests) == 1


async def test_an_exhausted_rate_limit_is_retryable(start_model_server):
    message = "Rate limit reached for gpt on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."
    with pytest.raises(UnavailableError):
        await send_request(
            start_model_server(build_error_response(429, message, type="tokens", code="rate_limit_exceeded")).model()
        )


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("azure:gpt-5.6-sol", "azure-responses:gpt-5.6-sol"),
        ("azure:desk", "azure-responses:desk"),
        ("openai-chat:gpt-6.1-sol", "openai:gpt-6.1-sol"),
        ("openai-chat:desk", "openai:desk"),
    ],
)
async def test_refused_tools_name_the_prefix_that_works(start_harness, shop, start_model_server, name, expected_name):
    def respond(request):
        if "messages" in request.body:
            return build_error_response(400, TOOLS_REFUSED, type="invalid_request_error", param="reasoning_effort")
        return build_openai_response(build_message_item("Seven."))(request)

    server = start_model_server(respond)
    harness = await start_harness(shop.create_agent(), model=server.model(name))
    with pytest.raises(TaskFailed, match=f"Name the model {expected_name},"):
        await harness.run("Count.")
    assert len(server.requests) <= 1

    harness = await start_harness(shop.create_agent(), model=server.model(expected_name))
    assert (await harness.run("Count.")).answer == "Seven."


async def test_a_model_that_chat_completions_does_not_serve_names_the_prefix_that_works(start_model_server):
    server = start_model_server(
        build_error_response(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    )
    with pytest.raises(PerdureError, match="Name the model openai:desk,"):
        await send_request(server.model("openai-chat:desk"))


@pytest.mark.parametrize(
    ("prefix", "endpoint_path", "api_version", "expected_path"),
    [
        ("azure", "/", None, "/openai/v1/chat/completions"),
        ("azure", "/openai/v1/chat/completions", None, "/openai/v1/chat/completions"),
        ("azure", "", "2025-01-01", "/openai/deployments/desk/chat/completions?api-version=2025-01-01"),
        ("azure-responses", "", None, "/openai/v1/responses"),
        ("azure-responses", "/openai/responses?api-version=7", None, "/openai/responses?api-version=7"),
    ],
)
async def test_azure_needs_only_an_endpoint_and_a_key(monkeypatch, prefix, endpoint_path, api_version, expected_path):
    requests = []

    async def handle_request(request):
        requests.append((request.path_qs, "azure-key" in str(request.headers)))
        if prefix == "azure":
            return web.json_response(build_chat_completion(False, content="Seven.").body)
        return web.json_response(build_openai_response(build_message_item("Seven."))(SimpleNamespace(body={})).body)

    async with http_mocks.serve_http(handle_request) as url:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", url + endpoint_path)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
        if api_version:
            monkeypatch.setenv("OPENAI_API_VERSION", api_version)
        assert (await send_request(Model(f"{prefix}:desk"))).text == "Seven."
    assert requests == [(expected_path, True)]
