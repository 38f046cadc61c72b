"""A tenant's own model, key and MCP credentials."""

import pytest

from perdure import MCP, Agent, Model, TaskFailed
from perdure.testing import Raw, call
from tests.app.mcp.conftest import (
    http_server,  # noqa: F401
    serve_mcp,  # noqa: F401
)
from tests.support import at_rest

KEYS = {"acme": "key-of-acme", "zeta": "key-of-zeta", "blank": ""}


async def test_each_tenant_has_its_own_model_key_and_rate_limit_and_no_key_is_kept(
    start_harness, start_model_server, monkeypatch
):
    monkeypatch.setattr("perdure.core.hooks.calling._RETRY_DELAYS_SECONDS", ())

    def respond(request):
        key = request.headers["authorization"]
        return Raw({"error": {"message": f"{key} is revoked"}}, 401) if "revoked" in key else "Hi."

    model_server = start_model_server(respond)
    keys = dict(KEYS, late="old-revoked-key")
    for name, value in {
        **model_server.env,
        "OPENAI_API_KEY": "the-workers-key",
        "OPENAI_ORG_ID": "the-workers-org",
    }.items():
        monkeypatch.setenv(name, value)

    def select_model(ctx):
        return Model(
            f"openai-chat:{ctx.context.get('size', 'small')}",
            api_key=lambda ctx: keys[ctx.tenant],
            requests_per_minute=0.001,
            fallback=None if ctx.tenant == "late" else "openai-chat:on-the-workers-key",
        )

    harness = await start_harness(Agent("a", model=select_model), model=None)
    results = [await harness.run("Hi.", tenant="acme"), await harness.run("Hi.", tenant="zeta")]
    await harness.run("Hi.", tenant="zeta", context={"size": "large"})
    credentials = [(request.body["model"], request.headers["authorization"]) for request in model_server.requests]
    assert credentials == [
        ("small", "Bearer key-of-acme"),
        ("small", "Bearer key-of-zeta"),
        ("large", "Bearer key-of-zeta"),
    ]
    for tenant, expected_message in {
        "blank": "no usable api_key",
        "nobody": "KeyError",
        "late": r"\[secret\] is revoked",
    }.items():
        with pytest.raises(TaskFailed, match=expected_message):
            await harness.run("Hi.", tenant=tenant)
    assert "the-workers" not in str([request.headers for request in model_server.requests])
    database_dump = await at_rest.dump_database(harness.plugin.runtime.database)
    history = await at_rest.fetch_history_events(harness.client.temporal, results[0].task_id)
    assert "key-of" not in database_dump
    assert "revoked-key" not in database_dump
    assert at_rest.find_events_containing("key-of", history) == []


async def test_a_key_given_as_text_is_used_and_not_stored(start_harness, start_model_server):
    model_server = start_model_server("Hi.")
    declared_model = model_server.model(api_key="key-of-acme")
    harness = await start_harness(Agent("a", model=declared_model), model=None)
    await harness.run("Hi.")
    assert model_server.requests[0].headers["authorization"] == "Bearer key-of-acme"
    assert "key-of" not in repr(declared_model) + await at_rest.dump_database(harness.plugin.runtime.database)


async def test_each_tenant_has_its_own_connection_to_an_mcp_server(start_harness, http_server):  # noqa: F811
    def get_headers(ctx):
        return {"Authorization": f"Bearer {KEYS[ctx.tenant]}"} if ctx.tenant else None

    def respond(request):
        return request.results[0] if request.results else call("refund", amount=1) if request.tools else "No tools."

    server = MCP(http_server.url, headers=get_headers, include=["refund"], rate=0.001)
    harness = await start_harness(Agent("a", tools=[server]), respond)
    assert (await harness.run("Go.")).answer == "No tools."
    assert http_server.headers == [{}][: len(http_server.headers)]
    for tenant in ("acme", "zeta"):
        assert "refunded" in (await harness.run("Go.", tenant=tenant)).answer
    calls = [headers["authorization"] for headers in http_server.headers if headers.get("mcp-method") == "tools/call"]
    assert calls == ["Bearer key-of-acme", "Bearer key-of-zeta"]
    assert "key-of" not in await at_rest.dump_database(harness.plugin.runtime.database)
    http_server.refuse["*"] = 401
    with pytest.raises(TaskFailed, match="401"):
        await harness.run("Go.", tenant="blank")
