"""A provider's embeddings are part of what a tenant costs."""

import pytest

from perdure import Agent
from perdure.cli.commands import show
from perdure.client import retention
from perdure.store.listings import ListingStore, TaskFilter
from perdure.store.schema import actions
from tests.support import http_mocks
from tests.support.processes import wait_until

TOKEN_PRICE_USD = 0.02 / 1e6


@pytest.fixture
async def embedder(monkeypatch):
    """A priced embedder, each of whose calls is billed 1,000 tokens."""
    provider = http_mocks.EmbeddingProvider(size=16, tokens=1000)
    async with http_mocks.serve_http(provider.handle_request) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        yield "openai:text-embedding-3-small"


async def test_tenant_cost_includes_embeddings_and_post_task_jobs(
    start_harness, start_model_server, embedder, database_url, tmp_path, monkeypatch, capsys
):
    model = start_model_server("Soon.").model(price=(1, 1))
    agent = Agent("a", knowledge=True, memory=True)
    harness = await start_harness(agent, model=model, embedder=embedder, database_url=database_url)
    (path := tmp_path / "terms.md").write_text("Refunds take 14 days.")
    await harness.load_knowledge(path, tenant="acme")
    await harness.load_knowledge(path, tenant="other")
    result = await harness.run("Refunds take how long?", user="ann", tenant="acme")
    await harness.settled(result)

    runtime = harness.plugin.runtime
    (answer_call, extraction_call) = await harness.actions(result, "model")
    embedding_calls = await harness.actions(result, "embedding")
    assert [(action.tenant, action.user, action.input_tokens) for action in embedding_calls] == [
        ("acme", "ann", 1000)
    ] * 2
    assert result.usage.cost_usd == answer_call.cost_usd
    totals = await ListingStore(runtime.database).get_totals(TaskFilter(tenant="acme"))
    assert totals.cost_usd == pytest.approx(answer_call.cost_usd + extraction_call.cost_usd + 3000 * TOKEN_PRICE_USD)
    assert totals.model_calls == 2
    assert totals.unpriced_calls == 0
    monkeypatch.setenv("PERDURE_DATABASE_URL", database_url)
    await show.print_task_or_conversation(result.task_id, False, False, False, None)
    assert capsys.readouterr().out.count(f"embed   {embedder}") == 2

    async def prune_and_check_empty():
        await retention.prune_tasks(harness.client.temporal, runtime.database, 1e-9)
        return not await runtime.ledger.find_actions(actions.c.kind == "embedding")

    await wait_until(prune_and_check_empty)
