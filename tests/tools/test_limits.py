"""Permissions, circuit breakers, locks, thread pools, and limits on rate and concurrency."""

import asyncio
import json
import threading

import pytest

from perdure import Agent, Breaker, Budget, ToolContext, ToolError, tool
from perdure.core.settings import Settings
from perdure.runtime.tool_isolation import CircuitBreaker, ToolThreadPool
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.testing import call
from perdure.worker.health import Health
from tests.support.processes import wait_until
from tests.tools.support import call_once, echo_last_message


async def test_a_tool_without_permission_is_neither_offered_nor_run_and_the_denial_is_recorded(start_harness):
    events = []
    refund_tool = tool(
        lambda: events.append("ran"), name="refund", permission="refunds", approval=lambda: events.append("hook")
    )
    harness = await start_harness(Agent("a", tools=[refund_tool, tool(lambda: "", name="look")]), call_once("refund"))
    [row] = await harness.actions(await harness.run("Refund.", user="u1", permissions=["other"]), "tool")
    assert harness.model.requests[0].tools == ["look"]
    assert (row.error, row.user) == ("denied", "u1")
    assert events == []

    await harness.run("Refund.", permissions=["refunds"])
    assert harness.model.requests[-1].tools == ["refund", "look"]
    assert events == ["hook", "ran"]


async def test_no_hook_receives_invalid_arguments(start_harness):
    hook_calls = []

    @tool(approval=lambda **arguments: hook_calls.append(arguments), lock=lambda amount: hook_calls.append(amount))
    def refund_order(amount: int): ...

    harness = await start_harness(Agent("a", tools=[refund_order]), call_once("refund_order", amount="lots"))
    error = json.loads((await harness.run("Refund.")).answer)
    assert error["error"] == "invalid_arguments"
    assert error["parameters"]["required"] == ["amount"]
    assert hook_calls == []


async def test_an_open_breaker_fails_calls_without_running_the_tool(start_harness):
    call_indexes = []

    @tool(effect="read", retries=0)
    async def raise_error(index: int):
        call_indexes.append(index)
        raise ToolError("no") if index % 2 else ConnectionError

    replies = [call("raise_error", index=index) for index in range(11)]
    harness = await start_harness(Agent("a", tools=[raise_error], budget=Budget(steps=20)), *replies, "Sorry.")
    await harness.run("Go.")
    assert call_indexes == list(range(9))
    assert [json.loads(result)["error"] for result in harness.model.requests[-1].results[-2:]] == ["circuit_open"] * 2


async def test_one_tenants_failures_do_not_open_another_tenants_breaker(start_harness):
    @tool(effect="read", retries=0, breaker=Breaker(calls=2))
    async def check_tenant(ctx: ToolContext):
        return 1 / (ctx.tenant == "fine")

    harness = await start_harness(Agent("a", tools=[check_tenant]), call_once("check_tenant"))
    answers = [(await harness.run("Go.", tenant=tenant)).answer for tenant in ("broken", "broken", "fine")]
    assert "circuit_open" in answers[1]
    assert answers[2] == "1.0"


def test_a_breaker_probes_one_call_at_a_time_and_closes_on_success(monkeypatch):
    now = 0
    monkeypatch.setattr("perdure.runtime.tool_isolation.monotonic", lambda: now)
    breaker = CircuitBreaker(Breaker(failures=0.5, calls=4, seconds=10))
    for has_failed in (True, False, False, False, True):
        breaker.record_outcome(has_failed)
    assert breaker.try_admit_call() == 0
    breaker.record_outcome(True)
    assert breaker.try_admit_call() == 10
    now = 10
    assert [breaker.try_admit_call(), breaker.try_admit_call()] == [0, 10]
    breaker.record_outcome(True)
    now = 20
    assert breaker.try_admit_call() == 0
    breaker.record_outcome(False)
    breaker.record_outcome(True)
    assert [breaker.try_admit_call(), breaker.try_admit_call()] == [0, 0]


@pytest.mark.parametrize(("options", "max_running"), [({"lock": lambda order: order}, 2), ({"concurrency": 3}, 3)])
async def test_locks_and_concurrency_apply_across_tasks_and_workers(start_harness, database_url, options, max_running):
    running_orders = []
    snapshots = []  # `running_orders` at the start of each call
    release = asyncio.Event()

    async def update_order(order: str):
        running_orders.append(order)
        snapshots.append(sorted(running_orders))
        await release.wait()
        running_orders.remove(order)

    def create_reply(request):
        return "Done." if request.results else [call("update_order", order=order) for order in "AB"]

    agent = Agent("a", tools=[tool(update_order, **options)])
    harnesses = [await start_harness(agent, create_reply, database_url=database_url) for _ in range(2)]
    tasks = [await harness.start("Go.") for harness in harnesses]

    async def are_all_calls_scheduled():
        return all([len((await task.status()).running) == 2 for task in tasks])

    await wait_until(are_all_calls_scheduled)
    await wait_until(lambda: len(running_orders) >= max_running)
    release.set()
    await asyncio.gather(*(task.result() for task in tasks))
    assert len(snapshots) == 4
    assert max(map(len, snapshots)) == max_running
    if "lock" in options:
        assert all(len(set(orders)) == len(orders) for orders in snapshots)


async def test_a_dead_workers_lock_is_released(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        dead_lease = Lease(database, 0.6, 0.05)
        live_lease = Lease(database, 0.6, 0.05)
        async with dead_lease.keep_renewed():
            abandoned_lock = dead_lease.hold_lock("order 1")
            await abandoned_lock.__aenter__()
        async with live_lease.keep_renewed(), live_lease.hold_lock("order 1"):
            assert not await live_lease.has_live_lease(dead_lease.create_owner_id())
        await abandoned_lock.__aexit__(None, None, None)


async def test_a_rate_limit_applies_across_workers(start_harness, database_url, monkeypatch):
    delays = []
    monkeypatch.setattr("perdure.tools.invocation.sleep", lambda seconds: asyncio.sleep(0, delays.append(seconds)))
    agent = Agent("a", tools=[tool(lambda: "", name="slow", effect="read", rate=0.001)])
    for _ in range(3):
        harness = await start_harness(agent, call("slow"), "Done.", database_url=database_url)
        await harness.run("Go.")
    assert delays == pytest.approx([0, 1000, 2000], abs=180)


async def test_a_tool_runs_on_its_own_task_queue(start_harness, database_url, request):
    task_queue = f"gpu-{request.node.name}"
    agent = Agent("a", tools=[tool(lambda ctx: ctx.deps, name="get_deps", effect="read", task_queue=task_queue)])
    replies = [call("get_deps"), call("get_deps"), "Done."]
    harness = await start_harness(agent, *replies, lifespan=lambda: "main", database_url=database_url)
    await start_harness(agent, lifespan=lambda: "gpu", task_queue=task_queue, database_url=database_url)
    await harness.run("Go.")
    assert harness.model.requests[-1].results == ["gpu", "gpu"]


async def test_a_tool_that_hangs_does_not_exhaust_the_threads_of_other_tools(start_harness):
    release = threading.Event()
    tools = [
        tool(lambda index: release.wait(), name="hang", effect="read", timeout=0.05),
        tool(lambda: "fine", name="other"),
    ]
    replies = [[call("hang", index=index) for index in range(3)], call("other"), echo_last_message]
    harness = await start_harness(Agent("a", tools=tools), *replies, tool_threads=2)
    thread_pool = harness.plugin.runtime.tool_threads
    assert (await harness.run("Go.")).answer == "fine"
    status_code, body = Health("running", lambda: True, thread_pool).get_probe_response("/ready")
    assert status_code == 503
    assert body["stuck_threads"]["hang"] >= 2
    release.set()
    await wait_until(lambda: not thread_pool.stuck_counts)


async def test_a_tool_with_no_running_call_does_not_wait_for_a_full_pool():
    thread_pool = ToolThreadPool(1)
    async with thread_pool.acquire_thread("busy", 10), thread_pool.acquire_thread("other", 10) as run_in_thread:
        assert await run_in_thread(lambda: "ran") == "ran"
