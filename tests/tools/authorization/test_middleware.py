"""`before_tool` decides at the moment that a call starts."""

import asyncio
import json
from itertools import count

import pytest

from perdure import Agent, tool
from perdure.testing import call
from tests.tools.support import call_once, create_middleware, deny_blocked_accounts, wait_for_next_request


@pytest.fixture
def payments():
    return []


@pytest.fixture
def payment_tool(payments):
    @tool(name="pay")
    async def send_payment(account: str, amount: int = 1, stamp: int = 0) -> str:
        payments.append((account, amount, stamp))
        return "Paid."

    return send_payment


async def test_an_account_that_is_frozen_during_an_approval_is_not_paid(start_harness, payment_tool, payments):
    frozen_accounts = set()
    desk = Agent("desk", tools=[tool(payment_tool, approval=True)], middleware=[deny_blocked_accounts(frozen_accounts)])
    harness = await start_harness(desk, call_once("pay", account="A"))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    frozen_accounts.add("A")
    await task.respond(pending.id, "approve", by="kim")
    assert json.loads((await task.result()).answer)["error"] == "denied"
    assert payments == []


@pytest.mark.parametrize("effect", ["once", "idempotent", "transactional"])
@pytest.mark.parametrize("limit", [{"lock": lambda account: account}, {"concurrency": 1}])
async def test_a_call_that_waited_for_a_lock_is_checked_again(start_harness, effect, limit):
    frozen_accounts = set()
    amounts = []
    checked_amounts = set()
    both_checked = asyncio.Event()

    async def wait_for_both_checks(ctx, call):
        checked_amounts.add(call.arguments["amount"])
        if len(checked_amounts) == 2:
            both_checked.set()
        await both_checked.wait()

    @tool(name="pay", effect=effect, **limit)
    async def send_payment(account: str, amount: int) -> str:
        amounts.append(amount)
        frozen_accounts.add(account)
        return "Paid."

    rules = [deny_blocked_accounts(frozen_accounts), create_middleware(before_tool=wait_for_both_checks)]
    calls = [call("pay", account="A", amount=amount) for amount in (1, 2)]
    harness = await start_harness(Agent("desk", tools=[send_payment], middleware=rules), calls, "Done.")
    rows = await harness.actions(await harness.run("Pay."), "tool")
    assert len(amounts) == 1
    assert {row.error for row in rows} == {None, "denied"}


async def test_a_persons_retry_of_an_unknown_outcome_is_checked_again(start_harness):
    frozen_accounts = set()
    attempts = []

    @tool(name="pay")
    async def send_payment(account: str) -> str:
        attempts.append(account)
        raise ConnectionError

    desk = Agent("desk", tools=[send_payment], middleware=[deny_blocked_accounts(frozen_accounts)])
    harness = await start_harness(desk, call_once("pay", account="A"))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    frozen_accounts.add("A")
    await task.respond(pending.id, "retry", by="kim")
    assert "The account is frozen" in json.loads((await task.result()).answer)["reason"]
    assert attempts == ["A"]


async def test_false_from_before_tool_denies_the_call(start_harness, payment_tool, payments):
    desk = Agent("desk", tools=[payment_tool], middleware=[create_middleware(before_tool=lambda ctx, call: False)])
    harness = await start_harness(desk, call_once("pay", account="A"))
    assert json.loads((await harness.run("Pay.")).answer)["error"] == "denied"
    assert payments == []


async def test_a_value_that_middleware_generates_stays_as_it_was_approved(start_harness, payment_tool, payments):
    stamps = count(1)
    stamp_middleware = create_middleware(before_tool=lambda ctx, call: call.arguments.update(stamp=next(stamps)))
    desk = Agent("desk", tools=[tool(payment_tool, approval=True)], middleware=[stamp_middleware])
    harness = await start_harness(desk, call_once("pay", account="A"))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert payments == [("A", 1, pending.arguments["stamp"])]


async def test_a_change_that_is_deployed_during_the_wait_voids_the_vote(deploy_app, payment_tool, payments):
    script = call_once("pay", account="A", amount=500)
    tools = [tool(payment_tool, approval=True)]
    harness = await deploy_app(Agent("desk", tools=tools), script)
    task = await harness.start("Pay.")
    [first_request] = await harness.pending(task)
    cap_middleware = create_middleware(before_tool=lambda ctx, call: call.arguments.update(amount=100))
    await deploy_app(Agent("desk", tools=tools, middleware=[cap_middleware]), script)
    await task.respond(first_request.id, "approve", by="kim")

    second_request = await wait_for_next_request(task, first_request)
    assert second_request.arguments["amount"] == 100
    await task.respond(second_request.id, "approve", by="kim")
    await task.result()
    assert payments == [("A", 100, 0)]
