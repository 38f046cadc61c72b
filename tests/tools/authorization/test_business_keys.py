"""With `once_per`, one call takes effect for each value, across tasks, spellings and deployments."""

import asyncio
import json
from decimal import Decimal

import pytest
from sqlalchemy import text

from perdure import Agent, PerdureError, ToolContext, ToolError, tool
from perdure.app.tool_validation import validate_tool
from perdure.client import retention
from perdure.core.utils.text import compute_digest
from perdure.store.schema import business_keys
from perdure.testing import call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.tools.support import create_refund_tool


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def create_desk(refunds):
    async def refund_item(order: str, item: str = "") -> str:
        refunds.append((order, item))
        return "Refunded."

    return lambda *fields: Agent("desk", tools=[tool(refund_item, name="refund", once_per=fields)])


def refund_goal(request):
    """The goal is the JSON of the arguments."""
    return request.last if request.results else call("refund", **json.loads(request.last))


def create_goal(order, item=""):
    return json.dumps({"order": order, "item": item})


@pytest.mark.parametrize("is_pruned", [False, True])
async def test_keys_still_match_when_the_fields_are_reordered(deploy_app, create_desk, refunds, is_pruned):
    harness = await deploy_app(create_desk("order", "item"), refund_goal)
    await harness.run(create_goal("1", "2"))
    if is_pruned:
        await harness.plugin.runtime.database.execute(text("DELETE FROM perdure_actions"))
    harness = await deploy_app(create_desk("item", "order"), refund_goal)
    assert "key_taken" in (await harness.run(create_goal("1", "2"))).answer
    assert refunds == [("1", "2")]


@pytest.mark.parametrize("second_fields", [("order", "item"), ("item", "order")])
async def test_swapped_values_are_another_key(deploy_app, create_desk, refunds, second_fields):
    await (await deploy_app(create_desk("order", "item"), refund_goal)).run(create_goal("1", "2"))
    await (await deploy_app(create_desk(*second_fields), refund_goal)).run(create_goal("2", "1"))
    assert refunds == [("1", "2"), ("2", "1")]


@pytest.mark.parametrize("fields", [("order", "item"), ("item", "order")])
async def test_a_key_that_release_0_2_0_stored_matches_in_any_order(start_harness, create_desk, refunds, fields):
    harness = await start_harness(create_desk(*fields), refund_goal)
    [row] = await harness.actions(await harness.run(create_goal("1", "2")), "tool")
    database = harness.plugin.runtime.database
    await database.execute(business_keys.delete())
    await database.execute(
        business_keys.insert().values(key=compute_digest("once_per", None, "refund", ["1", "2"]), action=row.key)
    )
    assert "key_taken" in (await harness.run(create_goal("1", "2"))).answer
    await harness.run(create_goal("2", "1"))
    assert refunds == [("1", "2"), ("2", "1")]


async def test_keys_still_match_when_a_field_is_renamed(deploy_app, create_desk, refunds):
    await (await deploy_app(create_desk("order", "item"), refund_goal)).run(create_goal("1", "2"))

    @tool(name="refund", once_per=["order", "line"])
    async def refund_item(order: str, line: str) -> None:
        refunds.append((order, line))

    harness = await deploy_app(Agent("desk", tools=[refund_item]), refund_goal)
    assert "key_taken" in (await harness.run('{"order": "1", "line": "2"}')).answer


@pytest.mark.parametrize("spelling", ["ord-1 ", "ORD - 1", "ORD-1\u200b"])
async def test_another_spelling_of_a_used_value_needs_an_approval(start_harness, create_desk, refunds, spelling):
    harness = await start_harness(create_desk("order"), refund_goal)
    await harness.run(create_goal("ORD-1"))
    task = await harness.start(create_goal(spelling))
    [pending] = await harness.pending(task)
    assert len(refunds) == 1
    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert refunds[1:] == [(spelling, "")]


async def test_only_one_of_two_concurrent_spellings_runs_without_approval(
    start_harness, create_desk, refunds, database_url
):
    calls = [call("refund", order=order) for order in ("ORD-1", "ord-1")]
    harness = await start_harness(create_desk("order"), calls, "Done.", database_url=database_url)
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "reject")
    await task.result()
    assert len(refunds) == 1


def refund_goal_order(request):
    """Call the first tool with the goal as its `order`."""
    return request.last if request.results else call(request.tools[0], order=request.last)


@pytest.mark.parametrize("effect", ["once", "idempotent", "transactional"])
async def test_concurrent_tasks_have_one_effect_for_each_value_and_tenant(start_harness, refunds, database_url, effect):
    agent = Agent("a", tools=[create_refund_tool(refunds, once_per=["order"], effect=effect)])
    harness = await start_harness(agent, refund_goal_order, database_url=database_url)
    await asyncio.gather(*(harness.run(order, tenant=tenant) for order in "AAAAB" for tenant in "xy"))
    assert sorted(refunds) == ["A", "A", "B", "B"]


async def test_only_the_same_user_sees_the_first_calls_arguments_and_result(start_harness):
    harness = await start_harness(Agent("a", tools=[create_refund_tool([], once_per=["order"])]), refund_goal_order)
    await harness.run("A", user="ann")
    assert "took effect: refunded" in (await harness.run("A", user="ann")).answer
    for other_user in ("bob", None):
        answer = (await harness.run("A", user=other_user)).answer
        assert "key_taken" in answer
        assert "refunded" not in answer
        assert "80" not in answer


async def test_only_an_undo_or_a_known_failure_releases_a_key(start_harness, database_url):
    errors = [ToolError("Closed."), None, ConnectionError()]
    attempts = []

    @tool(once_per=["order"], undo=lambda result: None, retries=0)
    async def refund_order(order: str):
        attempts.append(order)
        if error := errors.pop(0):
            raise error

    harness = await start_harness(Agent("a", tools=[refund_order]), refund_goal_order, database_url=database_url)
    await harness.run("A")
    second_task = await harness.start("A")
    await second_task.result()
    await reset_workflow_to_start(harness.client.temporal, second_task.id)
    assert "key_taken" not in (await second_task.result()).answer
    assert "key_taken" in (await harness.run("A")).answer

    await second_task.undo()
    third_task = await harness.start("A")
    [unknown_outcome] = await harness.pending(third_task)
    await third_task.respond(unknown_outcome.id, "reject")
    await third_task.result()
    assert "key_taken" in (await harness.run("A")).answer
    assert len(attempts) == 3


async def test_a_transaction_that_rolls_back_releases_its_key(start_harness, database_url):
    errors = [ToolError("Full.")]

    @tool(effect="transactional", once_per=["order"])
    async def book_order(ctx: ToolContext, order: str):
        await ctx.db.execute(text("SELECT 1"))
        if errors:
            raise errors.pop()
        return "booked"

    harness = await start_harness(Agent("a", tools=[book_order]), refund_goal_order, database_url=database_url)
    assert [(await harness.run("A")).answer == "booked" for _ in range(3)] == [False, True, False]


async def test_one_of_two_approved_calls_runs_and_a_later_call_requests_no_approval(start_harness, refunds):
    agent = Agent("a", tools=[create_refund_tool(refunds, once_per=["order"], approval=True)])
    harness = await start_harness(agent, refund_goal_order)
    tasks = [await harness.start("A"), await harness.start("A")]
    for task, [approval] in [(task, await harness.pending(task)) for task in tasks]:
        await task.respond(approval.id, "approve")
    await asyncio.gather(*(task.result() for task in tasks))
    assert "key_taken" in (await harness.run("A")).answer
    assert refunds == ["A"]


async def test_a_key_survives_a_rename_retention_and_forget(deploy_app, refunds):
    @tool(once_per=["order"])
    async def refund_order(order: Decimal):
        if order == 9:
            raise ToolError("Closed.")

    old_harness = await deploy_app(Agent("a", tools=[refund_order]), refund_goal_order)
    await old_harness.run("7.0")
    await old_harness.run("9")
    await old_harness.run("8", user="ann")
    await old_harness.client.forget("ann")
    database = old_harness.plugin.runtime.database

    async def try_prune_all_tasks():
        await retention.prune_tasks(old_harness.client.temporal, database, 1e-9)
        return not await database.execute(text("SELECT 1 FROM perdure_actions"))

    await wait_until(try_prune_all_tasks)
    renamed_tool = create_refund_tool(refunds, name="issue_refund", formerly=["refund_order"], once_per=["order"])
    new_harness = await deploy_app(Agent("a", tools=[renamed_tool]), refund_goal_order)
    for order in "789":
        await new_harness.run(order, user="ann")
    assert refunds == ["9"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"once_per": ["ordr"]}, "not one of its arguments: order"),
        ({"once_per": ["order"], "effect": "read"}, "side effect"),
        ({"once_per": "order"}, "once_per"),
    ],
)
def test_an_invalid_once_per_is_rejected(options, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        validate_tool(create_refund_tool([], **options))
