"""Writes whose outcome arrives after their task has ended."""

import asyncio
import threading
from contextlib import suppress

import pytest

from perdure import Agent, TaskFailed, ToolError, tool
from perdure.core.payloads.names import make_late_outcome_id
from perdure.testing import call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent
from tests.tools.support import DeferringBank, call_pay_once, expire_request, list_call_statuses, wait_for_pending


class PolledBank(DeferringBank):
    def __init__(self, **options):
        super().__init__(poll=self.poll_payment, every=0.05, **options)
        self.outcome = None

    async def poll_payment(self, reference):
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


async def cancel_during_payment(harness):
    task = await harness.start("Pay.")
    await wait_for_pending(task, "deferred")
    await task.cancel()
    with suppress(TaskFailed):
        await task.result()
    return task


async def wait_for_listing(harness, kind):
    async def list_pending():
        return (await harness.client.pending(kind=kind)).items

    [item] = await wait_until(list_pending, 30)
    return item


async def wait_for_late_outcome_workflow(harness, task):
    [payment] = await harness.actions(task, "tool")
    await harness.client.temporal.get_workflow_handle(make_late_outcome_id(task.id, payment.key)).result()


async def get_status(harness, task):
    return (await list_call_statuses(harness, task))[0]


@pytest.mark.parametrize("is_member", [False, True])
async def test_a_polled_write_is_listed_after_a_cancel_and_undone_when_it_settles(start_harness, is_member):
    bank = PolledBank()
    clerk = make_agent("clerk", tools=[bank.pay], undo_on=["cancelled"])
    app = Agent("team", strategy="pipeline", members=[clerk], undo_on=["cancelled"]) if is_member else clerk
    harness = await start_harness(app, TeamScript(clerk=call_pay_once))
    task = await cancel_during_payment(harness)

    item = await wait_for_listing(harness, "deferred")
    assert (item.task_id, item.reference) == (task.id, "ref")
    bank.outcome = "Paid."
    await wait_for_late_outcome_workflow(harness, task)

    assert bank.undone_results == ["Paid."]
    assert await get_status(harness, task) == "undone"
    assert (await harness.client.pending()).items == []
    assert (await task.undo()).undone == []


@pytest.mark.parametrize(
    ("undo_on", "outcome", "status"), [([], "Paid.", "succeeded"), (["cancelled"], ToolError("Bounced."), "failed")]
)
async def test_a_late_outcome_is_recorded_without_an_undo_that_is_not_due(start_harness, undo_on, outcome, status):
    bank = PolledBank()
    harness = await start_harness(Agent("a", tools=[bank.pay], undo_on=undo_on), call_pay_once)
    task = await cancel_during_payment(harness)
    bank.outcome = outcome
    await wait_for_late_outcome_workflow(harness, task)
    assert await get_status(harness, task) == status
    assert bank.undone_results == []


async def test_a_write_is_undone_once_though_an_operator_and_repeated_webhooks_race(start_harness, database_url):
    bank = DeferringBank(effect="once")
    harness = await start_harness(Agent("a", tools=[bank.pay]), call_pay_once, database_url=database_url)
    task = await cancel_during_payment(harness)
    assert (await task.undo()).unknown == ['pay(invoice="ref")']

    await harness.client.complete("ref", "Paid.")
    await asyncio.gather(task.undo(), harness.client.complete("ref", "Paid."))
    await wait_for_late_outcome_workflow(harness, task)

    assert bank.undone_results == ["Paid."]
    assert len(await harness.actions(task, "undo")) == 1


async def test_a_write_abandoned_at_its_deadline_is_still_undone_when_its_webhook_arrives(start_harness):
    bank = DeferringBank()
    harness = await start_harness(Agent("a", tools=[bank.pay], undo_on=["cancelled"]), call_pay_once)
    task = await cancel_during_payment(harness)
    item = await wait_for_listing(harness, "deferred")
    await expire_request(harness, item.respond_to, item.id)
    unknown_outcome = await wait_for_listing(harness, "unknown_outcome")
    await harness.client.task(unknown_outcome.respond_to).respond(unknown_outcome.id, "retry", by="kim")
    await wait_for_late_outcome_workflow(harness, task)
    assert await get_status(harness, task) == "unknown"
    assert bank.started_invoices == ["ref"]

    await harness.client.complete("ref", "Paid.")
    await wait_for_late_outcome_workflow(harness, task)
    assert bank.undone_results == ["Paid."]


async def test_a_thread_that_returns_after_its_task_was_cancelled_is_undone(start_harness):
    release = threading.Event()
    undone_results = []

    @tool(timeout=0.1, undo=lambda result: undone_results.append(result))
    def send_payment():
        release.wait()
        return "Paid."

    harness = await start_harness(Agent("a", tools=[send_payment], undo_on=["cancelled"]), call("send_payment"))
    task = await harness.start("Pay.")
    await harness.pending(task)
    await task.cancel()
    with suppress(TaskFailed):
        await task.result()
    release.set()
    assert await wait_until(lambda: undone_results, 30) == ["Paid."]


async def test_a_task_whose_undo_is_scheduled_fails_after_a_reset(start_harness):
    harness = await start_harness(Agent("a", tools=[DeferringBank().pay], undo_on=["cancelled"]), call_pay_once)
    task = await cancel_during_payment(harness)
    await reset_workflow_to_start(harness.client.temporal, task.id)
    with pytest.raises(TaskFailed, match="side effects were undone"):
        await task.result()
