"""Outcomes that arrive while a call that may return their reference is still executing."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from perdure import Agent, Deferred, ToolContext, tool
from perdure.client import completion
from perdure.core.payloads.names import IGNORED
from perdure.store.database import Database
from perdure.store.deferrals import DeferralStore
from perdure.store.ledger import Ledger
from perdure.store.writes import LateOutcomeStore
from tests.support.processes import wait_until
from tests.tools.support import call_pay_once, list_call_outcomes, wait_for_pending


class BlockingBank:
    """Returns the reference "ref" to Ann at once. Bob's call blocks until `may_return` is set."""

    def __init__(self):
        self.has_blocked = asyncio.Event()
        self.may_return = asyncio.Event()
        self.second_reference = "ref"
        self.undone_results = []

        async def undo_payment(result):
            self.undone_results.append(result)

        @tool(name="pay", effect="idempotent", undo=undo_payment)
        async def send_payment(ctx: ToolContext, invoice: str) -> Deferred:
            if ctx.user == "ann":
                return Deferred("ref")
            self.has_blocked.set()
            await self.may_return.wait()
            return Deferred(self.second_reference)

        self.send_payment = send_payment


@pytest.fixture
def bank():
    return BlockingBank()


@pytest.fixture
async def harness(start_harness, bank, database_url):
    yield await start_harness(Agent("a", tools=[bank.send_payment]), call_pay_once, database_url=database_url)
    bank.may_return.set()


async def run_first_payment(harness, outcome):
    """Run Ann's payment to its end, with its undo scheduled unless it succeeds."""
    task = await harness.start("Pay.", user="ann")
    pending = await wait_for_pending(task, "deferred")
    if outcome == "result":
        await harness.client.complete("ref", "Ann has paid.")
    elif outcome == "error":
        await harness.client.complete("ref", error="No funds.")
    else:
        await task.respond(pending.id, "fail", by="kim")
    await task.result()

    if outcome != "result":
        [action] = await harness.actions(task, "tool")
        await LateOutcomeStore(harness.plugin.runtime.database).schedule_undo(action)
    return task


async def start_blocked_payment(harness, bank):
    task = await harness.start("Pay.", user="bob")
    await bank.has_blocked.wait()
    return task


@pytest.mark.parametrize("first_outcome", ["error", "manual failure", "result"])
async def test_an_early_result_does_not_change_an_earlier_call(harness, bank, first_outcome):
    first_task = await run_first_payment(harness, first_outcome)
    expected_outcomes = await list_call_outcomes(harness, first_task)
    second_task = await start_blocked_payment(harness, bank)

    report_status = await harness.client.complete("ref", "Bob has paid.")
    assert await list_call_outcomes(harness, first_task) == expected_outcomes
    assert report_status == "kept"

    bank.may_return.set()
    assert (await second_task.result()).answer == "Bob has paid."
    assert await list_call_outcomes(harness, first_task) == expected_outcomes
    assert IGNORED not in [note.name for note in await harness.actions(first_task, "note")]
    assert bank.undone_results == []


async def test_a_held_result_applies_once_the_executing_call_returns_another_reference(harness, bank):
    await run_first_payment(harness, "error")
    bank.second_reference = "other"
    await start_blocked_payment(harness, bank)
    await harness.client.complete("ref", "Ann has paid.")

    bank.may_return.set()
    assert await wait_until(lambda: bank.undone_results, 60) == ["Ann has paid."]


async def test_a_worker_still_releases_held_outcomes_after_an_unexpected_error(harness, bank, monkeypatch):
    release_held_outcomes = DeferralStore.release_held_outcomes
    errors = [LookupError("the action has been deleted")]

    def fail_once(deferral_store):
        if errors:
            raise errors.pop()
        return release_held_outcomes(deferral_store)

    monkeypatch.setattr(completion, "_HELD_OUTCOME_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(DeferralStore, "release_held_outcomes", fail_once)
    await run_first_payment(harness, "error")
    bank.second_reference = "other"
    await start_blocked_payment(harness, bank)
    await harness.client.complete("ref", "Ann has paid.")
    await wait_until(lambda: not errors, 60)

    bank.may_return.set()
    assert await wait_until(lambda: bank.undone_results, 60) == ["Ann has paid."]


@pytest.fixture
async def recheck_statements(start_harness, bank):
    """The SQLite connection and the statements, with parameters, of one pass over an outcome that remains held."""
    harness = await start_harness(Agent("a", tools=[bank.send_payment]), call_pay_once)
    await run_first_payment(harness, "error")
    await start_blocked_payment(harness, bank)
    await harness.client.complete("ref", "Bob has paid.")
    statements = []

    async with Database.open(harness.settings) as database:

        def record_statement(connection, cursor, statement, parameters, context, executemany):
            statements.append((statement, parameters))

        sa.event.listen(database._pool._engine, "before_cursor_execute", record_statement)
        async for _ in DeferralStore(database, Ledger(database)).release_held_outcomes():
            pass
        with closing(sqlite3.connect(database.url.database)) as connection:
            yield connection, statements
    bank.may_return.set()


async def test_rechecking_a_held_outcome_does_not_update_its_deferral(recheck_statements):
    _, statements = recheck_statements
    deferral_statements = [statement for statement, _ in statements if "perdure_deferrals" in statement]
    assert {statement.split()[0] for statement in deferral_statements} == {"SELECT"}


async def test_rechecking_a_held_outcome_reads_only_unsettled_calls(recheck_statements):
    connection, statements = recheck_statements
    [(query, parameters)] = [entry for entry in statements if "perdure_actions.started_at >" in entry[0]]
    query_plan = connection.execute(f"EXPLAIN QUERY PLAN {query}", parameters).fetchall()
    assert "USING INDEX ix_perdure_actions_unsettled" in query_plan[0][-1]
