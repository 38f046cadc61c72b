"""Concurrent inserts, cancellation, text encoding and outage retries in the database layer."""

import asyncio
import threading

import pytest
import sqlalchemy as sa

from perdure import Agent, tool
from perdure.core.settings import Settings
from perdure.store.actions import Action
from perdure.store.connections import ThreadPool
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.testing import call
from tests.support import servers
from tests.support.processes import wait_until


def create_action(key, **fields):
    return Action(key=key, task="t", root="t", path="1", kind="tool", name="x", **fields)


async def test_concurrent_inserts_of_one_key_all_return_the_stored_action(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        ledger = Ledger(database)
        recorded_actions = await asyncio.gather(
            *(ledger.record_action(create_action("k", output=index)) for index in range(8))
        )
        assert {action.output for action in recorded_actions} == {(await ledger.require_action("k")).output}


async def test_a_cancelled_statement_completes_before_the_next_statement():
    pool = ThreadPool(sa.create_engine("sqlite://"))
    has_started = threading.Event()
    may_finish = threading.Event()
    execution_order = []

    async def run_statements():
        try:
            await pool.run(lambda _: (has_started.set(), may_finish.wait(60), execution_order.append("cancelled")))
        finally:
            await pool.run(lambda _: execution_order.append("next"))

    statement_task = asyncio.create_task(run_statements())
    await wait_until(has_started.is_set)
    statement_task.cancel()
    await asyncio.wait([statement_task], timeout=0.1)  # give the next statement time to run out of order
    may_finish.set()
    await asyncio.wait([statement_task])
    assert execution_order == ["cancelled", "next"]
    assert statement_task.cancelled()


@pytest.mark.parametrize("special_text", ["nul \0 here", "'; DROP TABLE x; -- %s :name \\u0000", "中文 🚚 \r\n"])
async def test_special_characters_round_trip_through_tasks_and_actions(start_harness, database_url, special_text):
    @tool(name="echo", effect="read")
    def echo_text(text: str) -> dict:
        return {text: text}

    replies = call("echo", text=special_text), call(special_text), f"<{special_text}>"
    harness = await start_harness(Agent("a", tools=[echo_text]), *replies, database_url=database_url)
    result = await harness.run(f"<{special_text}>", context={special_text: special_text})
    record = await harness.plugin.runtime.tasks.require_by_id(result.task_id)
    echo_call, unknown_call = await harness.actions(result, "tool")
    assert result.answer == record.answer == f"<{special_text}>"
    assert record.goal == f"<{special_text}>"
    assert record.context == {special_text: special_text}
    assert echo_call.input == {"text": special_text}
    assert echo_call.output == {special_text: special_text}
    assert unknown_call.error == "unknown_tool"


async def test_a_database_outage_is_retried_without_failing_or_repeating_the_tool_call(start_harness):
    calls = []
    with servers.start_postgres() as server:

        @tool(name="pay")
        async def send_payment() -> str:
            calls.append("pay")
            await asyncio.to_thread(server.stop)
            return "paid"

        harness = await start_harness(
            Agent("a", tools=[send_payment]), call("pay"), "Done.", database_url=server.create_database()
        )
        task = await harness.start("Pay.")
        await wait_until(lambda: calls and not harness.plugin.runtime.lease.is_fresh)
        await asyncio.to_thread(server.start)
        assert (await task.result()).answer == "Done."
        assert calls == ["pay"]
        assert harness.model.requests[-1].results == ["paid"]
        await harness.__aexit__()
