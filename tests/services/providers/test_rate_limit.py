"""Rate limits, priorities and fairness between tenants."""

import asyncio
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from perdure import Agent, Model
from perdure.core.payloads.names import make_fairness_key
from perdure.core.settings import Settings
from perdure.services.providers import rate_limit
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.store.schema import rates
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent


def create_limited_endpoint(**limits):
    return SimpleNamespace(declaration=Model("a:b", **limits), account_id=None)


async def test_workers_share_a_limit_by_priority_and_tenants_alternate(database_url):
    endpoint = create_limited_endpoint(requests_per_minute=0.1)
    order = []

    async def acquire_capacity(limiter, tenant, priority):
        await limiter.wait_for_capacity(endpoint, tenant, priority, 1)
        order.append(tenant)

    async def release_next_request(*limiters):
        """Wait until all `limiters` are blocked, then admit one request."""
        count = len(order)
        await wait_until(lambda: all(limiter.is_waiting for limiter in limiters))
        await database.execute(rates.update().values(free_at=database.epoch_seconds))
        for limiter in limiters:
            limiter.is_waiting = False
            next(iter(limiter._queues.values())).head_changed.set()
            await wait_until(lambda: limiter.is_waiting or not limiter._queues)  # noqa: B023
        await wait_until(lambda: len(order) > count)

    def create_limiter():
        lease = Lease(database, 6, 2)
        limiter = rate_limit.RateLimiter(lease)
        try_start = lease.try_start

        async def record_wait(*arguments):
            limiter.is_waiting = bool(seconds := await try_start(*arguments))
            return seconds

        limiter.is_waiting = False
        lease.try_start = record_wait
        return limiter

    async with Database.open(Settings(database_url=database_url)) as database:
        first_limiter = create_limiter()
        second_limiter = create_limiter()
        await acquire_capacity(first_limiter, "first", 3)
        waiters = [
            asyncio.create_task(acquire_capacity(first_limiter, tenant, 5))
            for tenant in ["gone", *["flood"] * 3, "small"]
        ]
        await wait_until(lambda: first_limiter.is_waiting)
        waiters.pop(0).cancel()
        waiters.append(asyncio.create_task(acquire_capacity(second_limiter, "chat", 3)))
        await release_next_request(first_limiter, second_limiter)
        for _ in range(4):
            await release_next_request(first_limiter)
        await asyncio.gather(*waiters)
    assert order == ["first", "chat", "flood", "small", "flood", "flood"]


@pytest.mark.parametrize(("tokens", "expected_interval"), [(10, 600), (3000, 1800)])
async def test_the_stricter_limit_sets_the_request_interval(tmp_path, tokens, expected_interval):
    async with Database.open(Settings(home=tmp_path)) as database:
        limiter = rate_limit.RateLimiter(Lease(database, 6, 2))
        await limiter.wait_for_capacity(
            create_limited_endpoint(requests_per_minute=0.1, tokens_per_minute=100), None, 3, tokens
        )
        await limiter.wait_for_capacity(create_limited_endpoint(), None, 3, tokens)
        [(seconds,)] = await database.execute(sa.select(rates.c.free_at - database.epoch_seconds))
    assert round(seconds / 600) * 600 == expected_interval


async def test_a_tenants_work_carries_its_fairness_key_whoever_starts_it(start_harness):
    harness = await start_harness(Agent("team", strategy="pipeline", members=[make_agent("clerk")]), TeamScript())
    temporal = harness.client.temporal
    queue = harness.client.task_queue
    root = await temporal.start_workflow(
        "AgentTask", {"goal": "Go.", "tenant": "acme", "priority": 5}, id=queue, task_queue=queue
    )
    await root.result()
    [child] = [
        event.start_child_workflow_execution_initiated_event_attributes
        for event in (await root.fetch_history()).events
        if event.HasField("start_child_workflow_execution_initiated_event_attributes")
    ]
    assert child.priority.fairness_key == make_fairness_key("acme") != make_fairness_key("other")
    assert child.priority.priority_key == 5
