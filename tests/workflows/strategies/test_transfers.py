"""Transfers, in which one agent passes a request and its transcript to another."""

import json

import pytest

from perdure import Agent, Budget, File, PerdureError, TaskFailed, tool
from perdure.app.app import App
from perdure.core.payloads.task import MAX_TRANSFERS
from perdure.store import deployments
from perdure.testing import call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import UNAUTHORIZED_REPLY, ScoredAnswer, TeamScript, make_agent

CARD_NUMBER = "4111 1111 1111 1111"
CYCLIC_AGENTS = [make_agent("ping", transfers=["pong"]), make_agent("pong", transfers=["ping"])]


@tool(effect="read")
def get_receipt():
    return f"Paid with {CARD_NUMBER}. " + "More. " * 5000


def transfer_while_possible(request):
    return call(request.tools[0]) if request.tools else "I give in."


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"transfers": ["biling"]}, "'biling', named by 'a' is not in the app. Its agents: billing"),
        ({"transfers": ["a"]}, "that agent's own"),
        ({"transfers": ["billing"], "strategy": "plan"}, "cannot transfer"),
        ({"transfers": ["b" * 60]}, "up to 52"),
        ({"transfers": [get_receipt]}, "neither an Agent"),
    ],
)
def test_an_invalid_transfer_target_is_rejected_when_the_app_loads(fields, expected_error):
    with pytest.raises(PerdureError, match=expected_error):
        App([Agent("a", **fields), Agent("billing")])


async def test_the_target_receives_the_transcript_and_later_turns_until_it_transfers_back(start_harness):
    def read_truncated_result(request):
        result_id = request.results[0].partition('id="')[2][:10]
        return call("read_result", id=result_id, offset=20_000)

    agents = [
        make_agent("front", tools=[get_receipt], transfers=["billing"]),
        make_agent("billing", transfers=["front"]),
    ]
    script = TeamScript(
        front=[[call("get_receipt"), call("transfer_to_billing")], "Back at the front.", "Still the front."],
        billing=[read_truncated_result, "Billing here.", "Billing again.", call("transfer_to_front")],
    )
    harness = await start_harness(agents, script)
    conversation = {"agent": "front", "user": "ann", "conversation": "c"}
    results = [await harness.run("My bill.", files=[File("bill.txt", data="40 euros")], **conversation)]
    results += [await harness.run(goal, **conversation) for goal in ("And?", "Something else.", "Thanks.")]
    assert [(result.agent, result.answer, result.usage.steps) for result in results] == [
        ("billing", "Billing here.", 3),
        ("billing", "Billing again.", 1),
        ("front", "Back at the front.", 2),
        ("front", "Still the front.", 1),
    ]

    first_request, request_after_read, second_turn_request, _ = script.requests["billing"]
    assert first_request.messages[1] == script.requests["front"][0].messages[1]
    assert "40 euros" in first_request.messages[1]["content"]
    assert first_request.results[1] == "Transferred to billing."
    assert "get_receipt" not in first_request.tools
    assert "More. More." in request_after_read.results[-1]
    assert "Billing here." in second_turn_request.text
    assert second_turn_request.last.endswith("And?")

    await reset_workflow_to_start(harness.client.temporal, results[2].task_id)
    assert await harness.client.task(results[2].task_id).result() == results[2]
    assert len(script.requests["front"]) == 3
    assert (await harness.run("Hello.", agent="front", user="bob", conversation="c")).agent == "front"


async def test_cyclic_transfers_stop_at_the_transfer_limit(start_harness):
    harness = await start_harness(CYCLIC_AGENTS, transfer_while_possible)
    result = await harness.run("Go.", agent="ping")
    assert (result.status, result.answer, result.usage.tool_calls) == ("completed", "I give in.", MAX_TRANSFERS)


async def test_agents_share_one_budget_across_transfers(start_harness):
    harness = await start_harness(CYCLIC_AGENTS, transfer_while_possible)
    result = await harness.run("Go.", agent="ping", budget=Budget(steps=3))
    assert (result.status, result.usage.steps) == ("exhausted", 3)


async def test_permissions_that_a_transfer_removed_are_not_restored_in_later_turns(start_harness):
    tools = [tool(lambda: "", name=name, permission=name) for name in ("refund", "view")]
    middle_agent = make_agent("middle", transfers=[make_agent("last", tools=tools)], permissions=["view"])
    script = TeamScript(first=call("transfer_to_middle"), middle=call("transfer_to_last"))
    harness = await start_harness(make_agent("first", transfers=[middle_agent]), script)
    for goal in ("One.", "Two."):
        assert (await harness.run(goal, conversation="c", permissions=["refund", "view"])).agent == "last"
    assert [request.tools for request in script.requests["last"]] == [["view"], ["view"]]
    assert len(script.requests["first"]) == 1


async def test_a_target_with_another_strategy_or_stricter_masking_receives_the_earlier_calls_as_text(start_harness):
    def read_then_transfer(request):
        if not request.results:
            return call("get_receipt")
        return [call(f"transfer_to_{name}") for name in request.messages[1]["content"].split()]

    targets = [
        make_agent("strict", masking=True, output=ScoredAnswer),
        make_agent("planner", strategy="pipeline", members=[make_agent("clerk")]),
    ]
    script = TeamScript(front=read_then_transfer, strict={"answer": "Fine.", "confidence": 1})
    harness = await start_harness(make_agent("front", tools=[get_receipt], transfers=targets, masking=False), script)

    result = await harness.run("strict planner")  # only the first of the two transfers takes effect
    assert (result.agent, result.output["answer"]) == ("strict", "Fine.")
    assert "clerk" not in script.requests
    assert "get_receipt(): Paid with [card" in script.get_goal("strict")
    assert CARD_NUMBER not in script.requests["strict"][0].text

    assert (await harness.run("planner")).agent == "clerk"
    assert "get_receipt(): Paid with" in script.get_goal("clerk")


async def test_a_failed_target_fails_the_task_and_a_disabled_target_receives_no_transfer(start_harness):
    def transfer_or_report_error(request):
        return request.results[-1] if len(request.results) > 1 else call("transfer_to_billing")

    script = TeamScript(front=transfer_or_report_error, billing=UNAUTHORIZED_REPLY)
    harness = await start_harness(make_agent("front", transfers=[make_agent("billing")]), script)
    with pytest.raises(TaskFailed, match=r"billing, to whom the request was transferred: .*bad key"):
        await harness.run("Go.", conversation="c")

    await deployments.set_agent_enabled(harness.plugin.runtime.database, "billing", enabled=False)
    result = await harness.run("Again.", conversation="c")
    assert result.agent == "front"
    assert "not available" in json.loads(result.answer)["message"]


async def test_repeating_a_write_with_an_unknown_outcome_needs_approval_after_a_transfer(start_harness):
    def send_payment() -> str:
        raise ConnectionError

    agent = make_agent("front", tools=[send_payment], transfers=[make_agent("billing", tools=[send_payment])])
    payment_call = call("send_payment")
    script = TeamScript(front=[payment_call, call("transfer_to_billing")], billing=[payment_call, "Done."])
    harness = await start_harness(agent, script)
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "reject")
    await wait_until(lambda: "billing" in script.requests)
    assert [pending.kind for pending in await harness.pending(task)] == ["approval"]
