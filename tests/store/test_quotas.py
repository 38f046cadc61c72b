"""Quota enforcement across workers, under concurrent load, and for every kind of billed call."""

import asyncio
import json
from datetime import timedelta

import pytest

from perdure import Agent, PerdureError, TaskFailed
from perdure.core.errors import QuotaExhaustedError
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.store import quotas
from perdure.store.database import Database
from perdure.store.quotas import Amount, QuotaStore
from tests.services.search.test_billing import embedder  # noqa: F401
from tests.support.at_rest import build_command_env
from tests.support.commands import assert_refused
from tests.support.processes import wait_until
from tests.support.teams import make_agent


async def test_concurrent_workers_never_exceed_a_quota_which_resets_each_period(database_url, monkeypatch):
    settings = Settings(database_url=database_url)
    active_calls = []
    concurrency_samples = []

    async def spend_quota(quota_store):
        try:
            async with quota_store.reserve_amount(
                await quota_store.list_applicable_quotas("acme", None, None), lambda remaining: Amount(30)
            ) as reservation:
                active_calls.append(1)
                concurrency_samples.append(len(active_calls))
                await asyncio.sleep(0.01)
                reservation.used_amount = Amount(10 * active_calls.pop())
        except QuotaExhaustedError:
            return False
        return True

    async with Database.open(settings) as first_database, Database.open(settings) as second_database:
        quota_stores = QuotaStore(first_database), QuotaStore(second_database)
        await quota_stores[0].set_quota("acme", "day", {}, 100, None)
        admissions = await asyncio.gather(*(spend_quota(quota_store) for quota_store in quota_stores * 10))
        assert sum(admissions) == 8
        assert max(concurrency_samples) <= 3
        assert [quota.spent_tokens for quota in await quota_stores[0].list_quotas()] == [80]
        monkeypatch.setattr(quotas, "get_utc_now", lambda: get_utc_now() + timedelta(days=1))
        assert await spend_quota(quota_stores[1])
        assert [quota.spent_tokens for quota in await quota_stores[0].list_quotas()] == [10]


async def test_a_lost_workers_reservation_counts_as_spent_until_it_reports_its_usage(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        unleased_store = QuotaStore(database, "no lease")
        live_store = QuotaStore(database)
        await unleased_store.set_quota("acme", "day", {}, 100, None)
        applicable_quotas = await unleased_store.list_applicable_quotas("acme", None, None)
        async with unleased_store.reserve_amount(applicable_quotas, lambda remaining: Amount(80)) as reservation:
            assert [quota.spent_tokens for quota in await live_store.list_quotas()] == [80]
            with pytest.raises(QuotaExhaustedError):
                async with live_store.reserve_amount(applicable_quotas, lambda remaining: Amount(30)):
                    pass
            reservation.used_amount = Amount(7)
        assert [quota.spent_tokens for quota in await live_store.list_quotas()] == [7]


async def test_concurrent_teams_are_exhausted_within_the_quota_of_their_tenant_and_labels(
    start_harness, start_model_server, run_cli
):
    team = Agent("top", strategy="pipeline", members=[make_agent("one"), make_agent("two")])
    harness = await start_harness(team, model=start_model_server(lambda request: "word " * 400).model(price=(1, 10)))
    client = harness.client
    batch_scope = {"tenant": "acme", "labels": {"job": "batch", "region": "eu"}}
    first_result = await harness.run("Go.", **batch_scope)
    quota_options = "--cost-usd", 0.04, "--per", "day", "--label", "job=batch"
    command_result = await run_cli("quota", "acme", *quota_options, "--json", **build_command_env(harness))
    assert json.loads(command_result.stdout)[0]["spent_usd"] == pytest.approx(first_result.usage.cost_usd)
    results = await asyncio.gather(*(harness.run("Go.", **batch_scope) for _ in range(8)))
    assert "exhausted" in {result.status for result in results} <= {"completed", "exhausted"}
    assert all("quota ran out" in result.reason for result in results if result.status == "exhausted")
    [quota] = await client.quotas("acme")
    usage = await client.usage(**batch_scope)
    assert 0.03 < quota.spent_usd == pytest.approx(usage.cost_usd)
    assert usage.cost_usd <= 0.04 + 1e-9
    for unrestricted_scope in ({"tenant": "acme"}, batch_scope | {"tenant": "other"}):
        assert (await harness.run("Go.", **unrestricted_scope)).status == "completed"
    await client.set_quota("acme", per="day", labels={"job": "batch"})
    assert (await harness.run("Go.", **batch_scope)).status == "completed"


async def test_the_quota_command_rejects_a_missing_tenant_and_a_negative_limit(start_harness, run_cli):
    harness = await start_harness(Agent("a"))
    assert_refused(await run_cli("quota", "--tokens", 5, **build_command_env(harness)), "Name a tenant")
    assert_refused(await run_cli("quota", "acme", "--tokens=-5", **build_command_env(harness)), "tokens must be")


async def test_embeddings_and_background_jobs_count_against_a_quota(
    start_harness,
    embedder,  # noqa: F811
    tmp_path,
):
    harness = await start_harness(Agent("a", memory=True, knowledge=True), lambda request: "Hi.", embedder=embedder)
    client = harness.client
    await client.set_quota("acme", tokens=100_000)
    path = tmp_path / "terms.md"
    path.write_text("Refunds take 14 days.")
    await harness.load_knowledge(path, tenant="acme")
    result = await harness.run("I live in Oslo. How long do refunds take?", user="ann", tenant="acme")
    await harness.settled(result)
    spent_tokens = (await client.quotas())[0].spent_tokens
    assert spent_tokens == (await client.usage(tenant="acme")).tokens > result.usage.input_tokens + 3000
    await client.forget("ann", tenant="acme")
    await client.set_quota("acme", tokens=spent_tokens)
    result = await harness.run("Hi.", user="ann", tenant="acme")
    assert result.status == "exhausted"
    assert (await client.quotas())[0].spent_tokens == spent_tokens


async def test_a_cost_quota_fails_a_task_whose_model_has_no_price(start_harness):
    harness = await start_harness(Agent("a"), "Hi.")
    await harness.client.set_quota("other", cost_usd=5)
    with pytest.raises(TaskFailed, match="price of openai-chat:scripted is not known"):
        await harness.run("Hi.", tenant="other")


async def test_an_invalid_period_is_rejected(start_harness):
    harness = await start_harness(Agent("a"))
    with pytest.raises(PerdureError, match="per must be"):
        await harness.client.set_quota("acme", tokens=1, per="week")


async def test_a_high_priority_call_is_admitted_before_other_waiting_calls(tmp_path):
    async with Database.open(Settings(home=tmp_path)) as database:
        quota_store = QuotaStore(database)
        admission_order = []
        await quota_store.set_quota("acme", "day", {}, 100, None)
        applicable_quotas = await quota_store.list_applicable_quotas("acme", None, None)

        async def spend_quota(priority):
            async with quota_store.reserve_amount(applicable_quotas, lambda remaining: remaining, priority):
                admission_order.append(priority)

        async with quota_store.reserve_amount(applicable_quotas, lambda remaining: remaining):
            calls = [asyncio.create_task(spend_quota(priority)) for priority in (5, 5, 5, 1)]
            await asyncio.sleep(0.3)
        await asyncio.gather(*calls)
        assert admission_order.index(1) <= 1  # one call may already have been in its reservation transaction


async def test_a_new_quota_stops_the_calls_that_wait_for_a_rate_limit(start_harness, start_model_server):
    model = start_model_server(lambda request: "Hi.")
    harness = await start_harness(Agent("a"), model=model.model(requests_per_minute=20))
    await harness.run("Hi.", tenant="acme")
    task = await harness.start("Hi.", tenant="acme")
    await wait_until(lambda: harness.plugin.runtime.rate_limiter._queues)
    await harness.client.set_quota("acme", tokens=0)
    assert (await task.result()).status == "exhausted"
    assert len(model.requests) == 1
