"""Gemini, through Google's SDK, on a scripted server."""

import pytest
from aiohttp import web

from perdure import Model
from perdure.core.errors import UnavailableError
from tests.support import http_mocks
from tests.support.models import send_request
from tests.support.shop import shop as shop


@pytest.fixture(autouse=True)
def _set_keys(monkeypatch):
    monkeypatch.delenv("GOOGLE_GENAI_USE_VERTEXAI", raising=False)
    monkeypatch.setenv("GOOGLE_API_KEY", "worker-key")
    monkeypatch.setenv("HOUSE_KEY", "house-key")


def create_model(url):
    return Model("google:gemini-3-flash-preview", base_url=url, api_key_env="HOUSE_KEY")


async def test_a_tool_round_trip_keeps_the_thought_signature(start_harness, shop):
    call_part = {"functionCall": {"name": "stock", "args": {"item": "fig"}}, "thoughtSignature": "c2lnbmVk"}
    parts = [call_part, {"text": "Seven."}]
    bodies = []

    async def handle_request(request):
        assert request.headers["x-goog-api-key"] == "house-key"
        bodies.append(await request.json())
        candidate = {"content": {"role": "model", "parts": [parts.pop(0)]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10}
        return web.json_response({"candidates": [candidate], "usageMetadata": usage})

    async with http_mocks.serve_http(handle_request) as url:
        harness = await start_harness(shop.create_agent(), model=create_model(url), stream=False)
        result = await harness.run("Count.")
    assert result.answer == "Seven."
    assert result.usage.input_tokens == 200
    assert shop.calls == ["fig"]
    assert bodies[1]["contents"][1]["parts"][0]["thoughtSignature"] == "c2lnbmVk"


async def test_an_attempt_is_one_request():
    paths = []

    async def handle_request(request):
        paths.append(request.path)
        return web.json_response(
            {"error": {"code": 503, "message": "Overloaded.", "status": "UNAVAILABLE"}}, status=503
        )

    async with http_mocks.serve_http(handle_request) as url:
        with pytest.raises(UnavailableError, match="Overloaded"):
            await send_request(create_model(url))
    assert len(paths) == 1
