"""Matching outcomes with deferred calls, when references are reused and calls are deleted."""

import json
from datetime import timedelta

import pytest

from perdure import Agent, Deferred, tool
from perdure.client import retention
from perdure.core.utils.clock import get_utc_now
from perdure.store import deferrals, schema
from perdure.store.retention import RetentionStore
from tests.support import at_rest
from tests.support.processes import wait_until
from tests.tools.support import DeferringBank, call_pay_once, list_call_outcomes, wait_for_pending


@pytest.fixture
def bank():
    return DeferringBank()


@pytest.fixture
async def harness(start_harness, bank):
    return await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)


async def start_payment(harness, user, **fields):
    task = await harness.start("Pay.", user=user, **fields)
    await wait_for_pending(task, "deferred")
    return task


async def run_payment(harness, user, **outcome):
    task = await start_payment(harness, user)
    await harness.client.complete("ref", **outcome)
    await task.result()
    return task


async def delete_tasks(harness, user, deletion_method):
    if deletion_method == "forget":
        await harness.client.forget(user)
        return
    retention_store = RetentionStore(harness.plugin.runtime.database)
    batches = [batch async for batch in retention_store.iterate_expired_tasks(get_utc_now() + timedelta(days=1))]
    await retention_store.delete_tasks([task for batch in batches for task in batch if task.user == user])


async def list_stored_outcomes(harness):
    rows = await harness.plugin.runtime.database.execute(schema.completions.select())
    return sorted(row.output for row in rows)


@pytest.mark.parametrize("deletion_method", ["prune", "forget"])
async def test_a_call_gets_its_own_outcome_after_an_earlier_call_is_deleted(
    start_harness, bank, database_url, deletion_method
):
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once, database_url=database_url)
    await run_payment(harness, "ann", result="Ann has paid.")
    second_task = await start_payment(harness, "bob")
    await delete_tasks(harness, "ann", deletion_method)

    assert await list_stored_outcomes(harness) == []
    assert await harness.client.complete("ref", error="No funds.") == "recorded"
    assert json.loads((await second_task.result()).answer) == {"error": "tool_error", "message": "No funds."}


@pytest.mark.parametrize("deletion_method", ["prune", "forget"])
async def test_a_failed_call_does_not_inherit_the_result_of_a_deleted_later_call(
    start_harness, bank, database_url, deletion_method
):
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once, database_url=database_url)
    first_task = await run_payment(harness, "ann", error="No funds.")
    await run_payment(harness, "bob", result="Bob has paid.")
    await delete_tasks(harness, "bob", deletion_method)

    assert await list_stored_outcomes(harness) == ["No funds."]
    assert await harness.client.complete("ref", "Bob has paid.") == "kept"
    assert (await list_call_outcomes(harness, first_task))[0][0] == "failed"


async def test_a_manually_failed_call_does_not_receive_a_later_calls_result(harness):
    first_task = await start_payment(harness, "ann")
    await first_task.respond((await wait_for_pending(first_task, "deferred")).id, "fail", by="kim")
    await first_task.result()
    await run_payment(harness, "bob", result="Bob has paid.")
    assert (await list_call_outcomes(harness, first_task))[0][0] == "failed"


async def test_a_redelivery_of_another_users_result_makes_the_outcome_unknown(harness):
    await run_payment(harness, "ann", result="Ann has paid.")
    second_task = await start_payment(harness, "bob")
    await harness.client.complete("ref", "Ann has paid.")
    await wait_for_pending(second_task, "unknown_outcome")
    await harness.client.complete("ref", error="No funds.")
    assert "No funds." in (await second_task.result()).answer


async def test_one_users_calls_can_have_equal_results(harness):
    await run_payment(harness, "ann", result="Paid.")
    second_task = await run_payment(harness, "ann", result="Paid.")
    assert await list_call_outcomes(harness, second_task) == [("succeeded", "Paid.")]


async def test_two_calls_that_wait_for_one_reference_share_its_outcome(harness):
    tasks = [await start_payment(harness, "ann"), await start_payment(harness, "ann")]
    await harness.client.complete("ref", "Paid.")
    assert [(await task.result()).answer for task in tasks] == ["Paid.", "Paid."]


async def test_a_polled_result_applies_only_to_the_call_that_polled(start_harness):
    results = {}
    payment_tool = DeferringBank(poll=lambda ctx, reference: results.get(ctx.user), every=0.05).pay
    harness = await start_harness(Agent("a", tools=[payment_tool]), call_pay_once)
    first_task = await start_payment(harness, "ann")
    second_task = await start_payment(harness, "bob")
    results["ann"] = "Ann has paid."
    assert (await first_task.result()).answer == "Ann has paid."
    results["bob"] = "Bob has paid."
    assert (await second_task.result()).answer == "Bob has paid."


@pytest.mark.parametrize("stale_outcome", [{"result": "An earlier customer has paid."}, {"error": "No funds."}])
async def test_an_outcome_from_before_the_calls_start_is_ignored(harness, stale_outcome):
    assert await harness.client.complete("ref", **stale_outcome) == "kept"
    task = await harness.start("Pay.", user="ann")
    await harness.pending(task)
    assert await harness.client.complete("ref", error="No funds.") == "recorded"
    assert "No funds." in (await task.result()).answer


async def test_an_early_outcome_applies_despite_clock_skew_in_the_sender(harness, bank, monkeypatch):
    async def complete_with_slow_clock():
        with monkeypatch.context() as patch:
            patch.setattr(deferrals, "get_utc_now", lambda: get_utc_now() - timedelta(hours=1))
            await harness.client.complete("ref", "Paid.")

    bank.before_return = complete_with_slow_clock
    assert (await harness.run("Pay.")).answer == "Paid."


async def test_a_manual_retry_receives_the_outcome_of_the_attempt_whose_response_was_lost(start_harness):
    attempts = []

    @tool(name="pay", effect="idempotent", retries=0)
    async def send_payment(invoice: str) -> Deferred:
        attempts.append(invoice)
        if len(attempts) == 1:
            raise ConnectionError
        return Deferred(invoice)

    harness = await start_harness(Agent("a", tools=[send_payment]), call_pay_once)
    task = await harness.start("Pay.")
    pending = await wait_for_pending(task, "unknown_outcome")
    assert await harness.client.complete("ref", "Paid.") == "kept"
    await task.respond(pending.id, "retry", by="kim")
    assert (await task.result()).answer == "Paid."


async def test_forget_deletes_the_unmatched_outcomes_that_no_call_can_claim(start_harness, bank, database_url):
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once, database_url=database_url)
    await harness.client.complete("TR-9", at_rest.MARKER, tenant="acme")

    async def complete_and_forget():
        await harness.client.complete("ref", "Bob has paid.", tenant="acme")
        await harness.client.forget("ann", tenant="acme")

    bank.before_return = complete_and_forget
    assert (await harness.run("Pay.", user="bob", tenant="acme")).answer == "Bob has paid."
    assert await list_stored_outcomes(harness) == ["Bob has paid."]


async def test_unmatched_outcomes_expire_with_no_retention_period(harness):
    runtime = harness.plugin.runtime
    await harness.client.complete("ref", "Stale.")
    await run_payment(harness, "ann", result="Matched.")
    await harness.client.complete("other", "Old.")
    for table, column in ((schema.completions, "received_at"), (schema.deferrals, "since")):
        for row in await runtime.database.execute(table.select()):
            backdated_values = {column: getattr(row, column) - timedelta(days=8)}
            await runtime.database.execute(table.update().where(table.c.key == row.key).values(backdated_values))
    await harness.client.complete("other", "Recent.")
    await runtime.database.execute(schema.rates.delete())  # so that the hourly job is due

    async def are_expired_outcomes_deleted():
        return await list_stored_outcomes(harness) == ["Matched.", "Recent."]

    async with retention.enforce_retention(harness.client.temporal, runtime.database, runtime.lease, None):
        await wait_until(are_expired_outcomes_deleted, 20)
