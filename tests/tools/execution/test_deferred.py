"""Calls whose results arrive later, from a webhook, a poll or a person."""

import asyncio
import json
from contextlib import suppress

import pytest
from temporalio import activity

from perdure import Agent, Deferred, PerdureError, TaskFailed, ToolContext, ToolError, tool
from perdure.client import retention
from perdure.testing import call
from tests.support import at_rest
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent
from tests.tools.execution.deferring_app import defer_in_process
from tests.tools.support import (
    DeferringBank,
    call_once_per_turn,
    call_pay_once,
    expire_request,
    list_call_outcomes,
    list_call_statuses,
    wait_for_pending,
)


async def expire_deferred_call(harness, task):
    """Expire the task's deferred call, and return the request about its unknown outcome."""
    await expire_request(harness, task.id, (await wait_for_pending(task, "deferred")).id)
    return await wait_for_pending(task, "unknown_outcome")


async def expire_and_retry_call(harness, task):
    await task.respond((await expire_deferred_call(harness, task)).id, "retry")


async def test_a_webhook_completes_a_members_call_once_and_only_in_its_tenant(start_harness, database_url, run_cli):
    bank = DeferringBank()
    notifications = []
    clerk = make_agent("clerk", tools=[bank.pay])
    team = Agent("top", strategy="pipeline", members=[clerk], on_pending=notifications.append)
    options = {"database_url": database_url, "history_events": 20, "encryption_keys": at_rest.KEY}
    harness = await start_harness(team, TeamScript(clerk=call_pay_once), **options)
    client = harness.client
    env = at_rest.build_command_env(harness)
    task = await harness.start("Pay.", tenant="acme", user="ann")
    assert (await wait_for_pending(task, "deferred")).reference == "ref"
    assert [item.kind for item in (await client.pending(tenant="acme")).items] == ["deferred"]
    assert "perdure complete ref RESULT --tenant acme" in (await run_cli("pending", **env)).stdout

    payment = {"paid": at_rest.MARKER}
    assert [await client.complete("ref", "forged", tenant=tenant) for tenant in ("other", None)] == ["kept", "kept"]
    statuses = await asyncio.gather(*(client.complete("ref", payment, tenant="acme") for _ in range(4)))
    assert sorted(statuses) == ["duplicate"] * 3 + ["recorded"]
    assert json.loads((await task.result()).answer) == payment
    assert notifications == []
    assert bank.started_invoices == ["ref"]

    command_result = await run_cli("complete", "ref", "--error", "Bounced.", "--tenant", "acme", **env)
    assert "already has its outcome" in command_result.stdout
    assert "does not count" in (await run_cli("show", task.id, **env)).stdout
    assert await list_call_outcomes(harness, task) == [("succeeded", payment)]

    database = harness.plugin.runtime.database
    assert at_rest.MARKER not in await at_rest.dump_database(database)
    await client.forget("ann", tenant="acme")
    tables = json.loads(await at_rest.dump_database(database))
    assert tables["perdure_deferrals"] == []
    assert len(tables["perdure_completions"]) == 2
    await retention.prune_tasks(client.temporal, database, 1e-9)
    assert json.loads(await at_rest.dump_database(database))["perdure_completions"] == []


async def test_a_webhook_can_arrive_before_the_tool_returns_and_its_reference_can_be_reused(start_harness):
    bank = DeferringBank()
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    bank.before_return = lambda: harness.client.complete("ref", "early")
    assert (await harness.run("Pay.")).answer == "early"

    bank.before_return = None
    task = await harness.start("Pay.")
    await wait_for_pending(task, "deferred")
    await harness.client.complete("ref", error="No funds.")
    assert "No funds." in (await task.result()).answer


async def test_complete_requires_exactly_one_of_result_and_error(start_harness):
    harness = await start_harness(Agent("a"))
    for invalid_outcome in ({}, {"result": 1, "error": "x"}):
        with pytest.raises(PerdureError, match="either a result"):
            await harness.client.complete("ref", **invalid_outcome)


@pytest.mark.parametrize(
    ("decision", "outcome_field", "expected_status"),
    [
        (None, "result", "succeeded"),
        ("reject", "result", "succeeded"),
        ("happened", "result", "succeeded"),
        ("happened", "error", "failed"),
    ],
)
async def test_a_webhook_after_the_deadline_corrects_the_ledger(
    start_harness, decision, outcome_field, expected_status
):
    bank = DeferringBank()
    harness = await start_harness(Agent("a", tools=[bank.pay], wait=1000), call_pay_once)
    task = await harness.start("Pay.")
    pending = await expire_deferred_call(harness, task)
    if decision:
        await task.respond(pending.id, decision)
        await task.result()
    await harness.client.complete("ref", **{outcome_field: "from the bank"})
    await task.result()

    [row] = await harness.actions(task, "tool")
    assert row.status == expected_status
    assert "from the bank" in str(row.output)
    assert row.decided_by == ("the call's own result" if decision else None)
    assert bank.started_invoices == ["ref"]
    await task.undo()
    assert bank.undone_results == (["from the bank"] if expected_status == "succeeded" else [])


@pytest.mark.parametrize(("effect", "expected_status"), [("read", "failed"), ("idempotent", "unknown")])
async def test_at_its_deadline_a_read_fails_and_a_write_is_unknown(start_harness, effect, expected_status):
    bank = DeferringBank(effect=effect, undo=None, wait=0.2)
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    result = await harness.run("Pay.")
    assert "No result came within 0.2 s" in result.answer
    assert await list_call_statuses(harness, result) == [expected_status]
    assert bank.started_invoices == ["ref"]


async def test_a_retried_call_has_two_effects_if_both_references_succeed(start_harness):
    bank = DeferringBank(effect="once")
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    task = await harness.start("Pay.")
    await expire_and_retry_call(harness, task)
    assert (await wait_for_pending(task, "deferred")).reference == "second"
    await harness.client.complete("ref", error="The first bounced.")
    assert (await list_call_statuses(harness, task))[0] == "deferred"
    for reference in ("second", "ref", "ref"):
        await harness.client.complete(reference, reference)
    await task.result()
    await task.undo()
    assert sorted(bank.undone_results) == ["ref", "second"]


async def test_a_cancelled_tasks_write_keeps_its_business_key_and_is_undone_when_it_succeeds(start_harness):
    bank = DeferringBank(once_per=["invoice"])
    harness = await start_harness(Agent("a", tools=[bank.pay], undo_on=["cancelled"]), call_pay_once)
    task = await harness.start("Pay.")
    await wait_for_pending(task, "deferred")
    await task.cancel()
    with suppress(TaskFailed):
        await task.result()
    assert "key_taken" in (await harness.run("Pay.")).answer
    assert (await task.undo()).unknown == ['pay(invoice="ref")']
    await harness.client.complete("ref", {"id": 7})
    assert await wait_until(lambda: bank.undone_results) == [{"id": 7}]


async def test_polling_adds_no_history_events_and_survives_errors_and_a_reset(start_harness):
    polled_references = []
    outcomes_by_task_id = {}

    async def poll_payment(ctx: ToolContext, reference: str):
        polled_references.append(reference)
        if len(polled_references) % 2:
            raise ConnectionError("down")
        if isinstance(outcome := outcomes_by_task_id.get(ctx.task_id), Exception):
            raise outcome
        return outcome

    bank = DeferringBank(poll=poll_payment, every=0.01)
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    task = await harness.start("Pay.")
    handle = harness.client.temporal.get_workflow_handle(task.id)
    await wait_until(lambda: polled_references)
    history_length = (await handle.describe()).history_length
    await wait_until(lambda: len(polled_references) > 6)
    assert (await handle.describe()).history_length == history_length

    await reset_workflow_to_start(harness.client.temporal, task.id)
    outcomes_by_task_id[task.id] = {"live": True}
    assert (await task.result()).answer == '{"live": true}'
    assert bank.started_invoices == ["ref"]

    outcomes_by_task_id["other"] = ToolError("It was rolled back.")
    assert "rolled back" in (await harness.run("Pay.", id="other")).answer


async def test_every_kind_of_tool_can_defer_and_a_person_can_complete_it(start_harness):
    @tool(effect="transactional")
    def defer_in_transaction(job: str) -> Deferred:
        return Deferred(job)

    @activity.defn
    async def defer_in_activity(job: str) -> Deferred:
        return Deferred(job)

    @tool(reconcile=lambda job: Deferred(job))
    async def defer_in_reconcile(job: str):
        raise ConnectionError

    agent = Agent("a", tools=[defer_in_transaction, defer_in_activity, defer_in_process, defer_in_reconcile])
    jobs = ["transaction", "activity", "process", "reconcile"]
    calls = [call(f"defer_in_{job}", job=job) for job in jobs]
    harness = await start_harness(agent, calls, lambda request: str(request.results))
    task = await harness.start("Go.")
    for pending in await harness.pending(task, 4):
        decision = "fail" if pending.reference == "reconcile" else "complete"
        await task.respond(pending.id, decision, f"{pending.reference} ended")
    answer = (await task.result()).answer
    assert all(f"{job} ended" in answer for job in jobs)
    assert sorted(await list_call_statuses(harness, task)) == ["failed", *["succeeded"] * 3]


async def test_the_next_turn_runs_and_cannot_repeat_or_withdraw_a_deferred_call(start_harness):
    bank = DeferringBank()
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_once_per_turn("pay", invoice="ref"))
    first_turn = await harness.start("Pay.", conversation="c", user="ann")
    await wait_for_pending(first_turn, "deferred")
    assert "repeated" in (await harness.run("Pay again.", conversation="c", user="ann")).answer
    second_turn_request = harness.model.requests[1]
    assert "its result has not come yet" in second_turn_request.text
    assert "withdraw" not in second_turn_request.tools
    assert bank.started_invoices == ["ref"]


@pytest.mark.parametrize("is_webhook_early", [False, True])
async def test_a_failed_call_does_not_take_the_result_of_a_later_call_with_its_reference(
    start_harness, is_webhook_early
):
    bank = DeferringBank()
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    client = harness.client
    first_task = await harness.start("Pay.")
    await wait_for_pending(first_task, "deferred")
    await client.complete("ref", error="No funds.")
    await first_task.result()

    bank.before_return = (lambda: client.complete("ref", "paid")) if is_webhook_early else None
    second_task = await harness.start("Pay.")
    if not is_webhook_early:
        await wait_for_pending(second_task, "deferred")
        await client.complete("ref", error="No funds.")  # This may be a redelivery of the first call's error.
        await wait_for_pending(second_task, "unknown_outcome")
        assert await client.complete("ref", "paid") == "recorded"
    assert (await second_task.result()).answer == "paid"
    assert await list_call_statuses(harness, first_task) == ["failed"]
    assert [await client.complete("ref", result) for result in ("paid", "paid twice")] == ["duplicate", "conflict"]


async def test_a_call_ignores_an_outcome_that_arrived_while_it_awaited_approval(start_harness):
    bank = DeferringBank(approval=True)
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    for result in ("first", "second"):
        task = await harness.start("Pay.")
        approval = await wait_for_pending(task, "approval")
        if result == "second":
            assert await harness.client.complete("ref", "first") == "duplicate"
        await task.respond(approval.id, "approve")
        await wait_for_pending(task, "deferred")
        await harness.client.complete("ref", result)
        assert (await task.result()).answer == result


async def test_a_reported_outcome_overrides_a_persons_decision(start_harness):
    harness = await start_harness(Agent("a", tools=[DeferringBank().pay]), call_pay_once)
    task = await harness.start("Pay.")
    await task.respond((await wait_for_pending(task, "deferred")).id, "complete", '{"paid": true}', by="ann")
    await task.result()
    assert await list_call_outcomes(harness, task) == [("succeeded", {"paid": True})]
    assert await harness.client.complete("ref", error="Bounced.") == "recorded"
    assert await list_call_statuses(harness, task) == ["failed"]


async def test_failing_a_retry_leaves_the_first_attempts_outcome_unknown(start_harness):
    harness = await start_harness(Agent("a", tools=[DeferringBank(effect="once").pay]), call_pay_once)
    task = await harness.start("Pay.")
    await expire_and_retry_call(harness, task)
    await task.respond((await wait_for_pending(task, "deferred")).id, "fail")
    assert "an earlier attempt may have taken effect" in (await wait_for_pending(task, "unknown_outcome")).text


async def test_a_retry_is_recorded_if_the_first_result_arrives_while_it_runs(start_harness):
    bank = DeferringBank(effect="once")
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once)
    task = await harness.start("Pay.")
    await wait_for_pending(task, "deferred")
    bank.before_return = lambda: harness.client.complete("ref", "ref")
    await expire_and_retry_call(harness, task)
    await task.result()

    async def is_retry_recorded():
        return len(await list_call_statuses(harness, task)) == 2

    async def have_both_succeeded():
        return await list_call_statuses(harness, task) == ["succeeded"] * 2

    await wait_until(is_retry_recorded)
    await harness.client.complete("second", "second")
    await wait_until(have_both_succeeded)
    await task.undo()
    assert sorted(bank.undone_results) == ["ref", "second"]
