"""Temporal activities as tools."""

import asyncio
import json
import uuid
from dataclasses import dataclass

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from perdure import Agent, PerdureError, TaskFailed, ToolError, tool
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts, wait_until_or_closed
from tests.tools.support import echo_last_message

PAYMENT_CALL = call("send_payment", cents=5)


@dataclass
class Charge:
    account: str
    cents: int


@activity.defn(name="billing.charge")
def charge_account(request: Charge, note: str = "none") -> Charge:
    activity.heartbeat()
    if not request.cents:
        raise ToolError("Nothing to charge.")
    return Charge(f"{request.account} {note} {activity.info().activity_type}", request.cents)


class Bank:
    """Its activity waits until `can_respond` is set, and raises each of `errors` once before it succeeds."""

    def __init__(self, *errors):
        self.attempt_ids = []
        self.errors = list(errors)
        self.can_respond = asyncio.Event()
        self.can_respond.set()

    @activity.defn
    async def send_payment(self, cents: int) -> str:
        self.attempt_ids.append((activity.info().workflow_id, activity.info().activity_id))
        await self.can_respond.wait()
        if self.errors:
            raise self.errors.pop(0)
        return f"paid {cents} on {activity.info().task_queue}"


async def test_a_sync_activity_with_a_dataclass_runs_as_an_activity_and_can_be_undone(start_harness):
    undone_results = []
    calls = [call("charge_account", request={"account": "A", "cents": cents}) for cents in (5, 0)]
    charge_tool = tool(charge_account, undo=lambda result: undone_results.append(result))
    harness = await start_harness(Agent("a", tools=[charge_tool]), calls, "Done.")
    task = await harness.start("Charge.")
    await task.result()
    await task.undo()
    assert [json.loads(result) for result in harness.model.requests[1].results] == [
        {"account": "A none billing.charge", "cents": 5},
        {"error": "tool_error", "message": "Nothing to charge."},
    ]
    assert undone_results == [Charge("A none billing.charge", 5)]


async def test_an_activity_that_raises_has_an_unknown_outcome_until_a_person_retries_it(start_harness):
    bank = Bank(ConnectionError("reset"))
    harness = await start_harness(Agent("a", tools=[bank.send_payment]), PAYMENT_CALL, echo_last_message)
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert "ConnectionError: reset" in pending.text
    assert len(bank.attempt_ids) == 1

    await task.respond(pending.id, "retry")
    assert (await task.result()).answer == f"paid 5 on {harness.client.task_queue}"
    assert len(bank.attempt_ids) == 2


@pytest.mark.parametrize(
    "options",
    [{"effect": "read"}, {"effect": "idempotent"}, {"reconcile": lambda cents: None, "timeout": 5}],
    ids=["read", "idempotent", "reconciled"],
)
async def test_a_safe_retry_has_the_same_workflow_and_activity_ids(start_harness, options):
    bank = Bank(ConnectionError())
    agent = Agent("a", tools=[tool(bank.send_payment, **options)])
    harness = await start_harness(agent, PAYMENT_CALL, echo_last_message)
    assert (await harness.run("Pay.")).answer.startswith("paid 5")
    assert bank.attempt_ids == [bank.attempt_ids[0]] * 2


async def test_a_non_retryable_error_fails_the_task(start_harness):
    bank = Bank(ApplicationError("account closed", non_retryable=True))
    harness = await start_harness(Agent("a", tools=[tool(bank.send_payment, effect="read")]), PAYMENT_CALL)
    with pytest.raises(TaskFailed, match="account closed"):
        await harness.run("Pay.")


async def test_the_result_from_a_plain_temporal_worker_is_fetched_after_the_agents_worker_restarts(deploy_app):
    bank = Bank()
    bank.can_respond.clear()
    task_queue = uuid.uuid4().hex
    agent = Agent("a", tools=[tool(Bank.send_payment, task_queue=task_queue)])
    harness = await deploy_app(agent, PAYMENT_CALL)
    async with Worker(harness.client.temporal, task_queue=task_queue, activities=[bank.send_payment]):
        task = await harness.start("Pay.")
        await wait_until(lambda: bank.attempt_ids)
        await harness.__aexit__()
        bank.can_respond.set()
        await deploy_app(agent, echo_last_message)
        assert (await task.result()).answer == f"paid 5 on {task_queue}"
        assert len(bank.attempt_ids) == 1


async def test_an_activity_that_no_worker_starts_fails_without_an_effect(start_harness):
    agent = Agent("a", tools=[tool(Bank.send_payment, task_queue="nobody", timeout=1, retries=2)])
    harness = await start_harness(agent, PAYMENT_CALL, echo_last_message)
    assert "No worker took the activity send_payment" in (await harness.run("Pay.")).answer


async def test_none_from_reconcile_is_ignored_while_the_activity_may_be_running(start_harness):
    bank = Bank()
    bank.can_respond.clear()
    for seconds in iterate_timeouts():
        agent = Agent("a", tools=[tool(bank.send_payment, timeout=seconds, reconcile=lambda: None)])
        harness = await start_harness(agent, PAYMENT_CALL, "Not paid.")
        task = await harness.start("Pay.")
        if await wait_until_or_closed(harness.client.temporal.get_workflow_handle(task.id), lambda: bank.attempt_ids):
            break
    [pending] = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert len(bank.attempt_ids) == 1


def test_an_activity_cannot_share_the_ledgers_transaction():
    with pytest.raises(PerdureError, match="is a Temporal activity"):
        tool(charge_account, effect="transactional")
