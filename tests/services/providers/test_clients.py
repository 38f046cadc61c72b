"""A provider's key goes to the provider's own address, and to another server only if the app names it."""

from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from perdure import Model, PerdureError
from perdure.core.settings import Settings
from perdure.services.search.billing import Payer
from perdure.services.search.embedding import Embedder
from tests.support import http_mocks
from tests.support.models import send_request
from tests.support.responses import build_chat_completion, build_error_response

VARIABLES = (
    *("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_API_KEY", "VLLM_API_KEY"),
    *("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "OLLAMA_API_KEY", "DEEPSEEK_API_KEY"),
    *("OPENROUTER_API_KEY", "TOGETHER_API_KEY", "PYDANTIC_AI_GATEWAY_API_KEY"),
)
PROVIDERS = (
    "openai",
    "openai-chat",
    "anthropic",
    "azure",
    "ollama",
    "vllm",
    "litellm",
    "deepseek",
    "openrouter",
    "together",
)


@pytest.fixture(autouse=True)
def set_provider_keys(monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, f"secret-{name}")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "X-Gateway-Key: secret-gateway")
    monkeypatch.setenv("HOUSE_KEY", "house-1")


@pytest.fixture
def server(start_model_server):
    return start_model_server(lambda _: build_error_response(401, "Who are you?"))


@pytest.mark.parametrize("provider", [*PROVIDERS, "gateway/openai"])
async def test_a_base_url_gets_no_key_unless_one_is_named(server, provider):
    with pytest.raises(PerdureError, match=r"sends none unless you name its variable.*api_key_env"):
        await send_request(server.model(f"{provider}:any/model"))
    with pytest.raises(PerdureError, match="Check HOUSE_KEY"):
        await send_request(server.model(f"{provider}:any/model", api_key_env="HOUSE_KEY"))
    anonymous_headers, keyed_headers = (request.headers for request in server.requests)
    assert not anonymous_headers.keys() & {"authorization", "api-key", "x-api-key"}
    assert "secret-" not in str(anonymous_headers)
    assert "house-1" in str(keyed_headers)
    assert "secret-" not in str(keyed_headers)


async def test_a_providers_own_variables_go_together(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    with pytest.raises(PerdureError, match="Check OPENAI_API_KEY"):
        await send_request(Model("openai-chat:any"))
    headers = server.requests[0].headers
    assert headers["authorization"] == "Bearer secret-OPENAI_API_KEY"
    assert headers["x-gateway-key"] == "secret-gateway"


async def test_another_providers_embedder_gets_nothing_of_openais(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", server.url)
    with pytest.raises(PerdureError, match="Who are you"):
        await Embedder(
            Settings(embedder="ollama:any"), None, AsyncMock(list_applicable_quotas=AsyncMock(return_value=[]))
        ).embed(["tea"], Payer())
    assert [value for value in server.requests[0].headers.values() if "secret-" in value] == [
        "Bearer secret-OLLAMA_API_KEY"
    ]


async def test_a_provider_that_would_send_its_own_login_takes_no_base_url(server):
    with pytest.raises(PerdureError, match="cannot be given a base_url"):
        await send_request(server.model("openai-codex:any"))


@pytest.mark.parametrize(
    ("base_path", "version", "expected_path"),
    [
        ("", None, "/openai/v1/chat/completions"),
        ("/openai/v1/", "2025-01-01", "/openai/v1/chat/completions"),
        ("/", "2025-01-01", "/openai/deployments/desk/chat/completions?api-version=2025-01-01"),
        ("/openai/deployments/desk?api-version=7", None, "/openai/deployments/desk/chat/completions?api-version=7"),
    ],
)
async def test_azure_is_reached_at_its_base_url(monkeypatch, base_path, version, expected_path):
    requests = []

    async def handle_request(request):
        requests.append((request.path_qs, "house-1" in str(request.headers), "secret-" in str(request.headers)))
        return web.json_response(build_chat_completion(False, content="Seven.").body)

    if version:
        monkeypatch.setenv("OPENAI_API_VERSION", version)
    async with http_mocks.serve_http(handle_request) as url:
        response = await send_request(Model("azure:desk", base_url=url + base_path, api_key_env="HOUSE_KEY"))
    assert response.text == "Seven."
    assert requests == [(expected_path, True, False)]
