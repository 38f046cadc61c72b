"""Replies with more tool calls than the concurrency window admits, and bursts of responses to them."""

import asyncio

import pytest

from perdure import Agent, Deferred, tool
from perdure.testing import call
from perdure.workflows.engine import call_window
from tests.support.processes import wait_until


@tool(effect="idempotent")
async def pay_invoice(invoice: int) -> Deferred:
    return Deferred(str(invoice))


@tool(effect="read", approval=True)
async def open_file(number: int) -> str:
    return "Opened."


async def wait_for_pending(harness, count):
    async def list_if_complete():
        items = (await harness.client.pending(limit=1000)).items
        return items if len(items) == count else None

    return await wait_until(list_if_complete, 200)


@pytest.mark.timeout(400)
async def test_201_waiting_calls_are_all_listed_and_all_decided_while_the_worker_is_down(start_harness, tmp_path):
    agent = Agent("a", tools=[open_file])
    database_url = f"sqlite:///{tmp_path}/shared.db"
    calls = [call("open_file", number=number) for number in range(201)]
    first_harness = await start_harness(agent, calls, database_url=database_url)
    task = await first_harness.start("Open them.")
    pending = await wait_for_pending(first_harness, 201)
    assert len(await first_harness.pending(task, 201)) == 201
    await first_harness.__aexit__()

    handle = first_harness.client.temporal.get_workflow_handle(task.id)
    for item in pending:
        await handle.signal("respond", {"id": item.id, "decision": "approve", "by": "kim"})
    second_harness = await start_harness(
        agent, "Done.", database_url=database_url, task_queue=first_harness.settings.task_queue
    )

    assert (await task.result()).answer == "Done."
    assert [action.status for action in await second_harness.actions(task, "tool")] == ["succeeded"] * 201


@pytest.mark.timeout(400)
async def test_120_deferred_calls_are_completed_while_the_worker_is_down(start_harness, tmp_path):
    agent = Agent("a", tools=[pay_invoice])
    database_url = f"sqlite:///{tmp_path}/shared.db"
    first_harness = await start_harness(
        agent, [call("pay_invoice", invoice=number) for number in range(120)], database_url=database_url
    )
    task = await first_harness.start("Pay them.")
    await wait_for_pending(first_harness, 120)
    await first_harness.pending(task, 120)
    await first_harness.__aexit__()

    async with first_harness.client as client:
        for number in range(120):
            await client.complete(str(number), f"Paid {number}.")
    second_harness = await start_harness(
        agent, "Done.", database_url=database_url, task_queue=first_harness.settings.task_queue
    )

    assert (await task.result()).answer == "Done."
    assert second_harness.model.requests[0].results == [f"Paid {number}." for number in range(120)]


async def test_a_slow_call_does_not_delay_the_calls_behind_the_window(start_harness, monkeypatch):
    monkeypatch.setattr(call_window, "MAX_STARTING_CALLS", 2)
    last_call_ran = asyncio.Event()

    @tool(effect="idempotent")
    async def process_item(number: int) -> str:
        if number == 0:
            await last_call_ran.wait()
        if number == 4:
            last_call_ran.set()
        return "Worked."

    harness = await start_harness(
        Agent("a", tools=[process_item]), [call("process_item", number=number) for number in range(5)], "Done."
    )
    await harness.run("Work.")
    assert harness.model.requests[-1].results == ["Worked."] * 5


async def test_calls_beyond_the_open_limit_are_counted_and_start_one_by_one(start_harness, monkeypatch):
    monkeypatch.setattr(call_window, "MAX_OPEN_CALLS", 2)
    harness = await start_harness(
        Agent("a", tools=[pay_invoice]), [call("pay_invoice", invoice=number) for number in range(5)]
    )
    task = await harness.start("Pay them.")
    await harness.pending(task, 2)
    assert (await task.status()).queued_calls == 3

    await harness.client.complete("0", "Paid.")

    async def has_next_call_started():
        return sorted(item.reference for item in (await task.status()).pending) == ["1", "2"]

    await wait_until(has_next_call_started)
    assert (await task.status()).queued_calls == 2
