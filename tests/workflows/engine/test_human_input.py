"""Approvals and questions: how a task waits for a person and applies the response."""

import json
from contextlib import aclosing

import pytest

from perdure import Agent, Budget, PerdureError, TaskFailed, tool
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts

LARGE_REFUND_CALL = call("refund_order", order="A", amount=500)
TWO_LARGE_REFUND_CALLS = [call("refund_order", order=order, amount=500) for order in "AB"]


def echo_results(request):
    return json.dumps(request.results)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund_tool(refunds):
    @tool(approval=lambda amount: amount > 100)
    def refund_order(order: str, amount: int, reason: str = "damaged") -> str:
        refunds.append((order, amount, reason))
        return f"refunded {order}"

    return refund_order


async def test_only_calls_that_match_the_rule_wait_and_they_run_with_the_displayed_arguments(
    start_harness, refund_tool, refunds
):
    replies = call("refund_order", order="A", amount=5), call("refund_order", order="B", amount="500"), "Done."
    harness = await start_harness(Agent("a", tools=[refund_tool]), *replies)
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    assert (pending.kind, pending.tool) == ("approval", "refund_order")
    assert pending.arguments == {"order": "B", "amount": "500", "reason": "damaged"}
    assert (await task.status()).state == "waiting"
    assert len(refunds) == 1

    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert refunds == [("A", 5, "damaged"), ("B", 500, "damaged")]
    assert [action.decided_by for action in await harness.actions(task, "tool")] == [None, "kim"]


async def test_responses_in_reverse_order_apply_to_the_matching_parallel_calls(start_harness, refund_tool, refunds):
    harness = await start_harness(Agent("a", tools=[refund_tool]), TWO_LARGE_REFUND_CALLS, echo_results)
    task = await harness.start("Refund.")
    pending_ids = {pending.arguments["order"]: pending.id for pending in await harness.pending(task, 2)}
    await task.respond(pending_ids["B"], "approve")
    await wait_until(lambda: refunds)
    await task.respond(pending_ids["A"], "reject", "too much")
    rejected_result, approved_result = json.loads((await task.result()).answer)
    assert json.loads(rejected_result)["error"] == "rejected"
    assert "too much" in rejected_result
    assert approved_result == "refunded B"


async def test_the_first_valid_response_is_final_and_invalid_responses_are_ignored(start_harness, refund_tool, refunds):
    harness = await start_harness(Agent("a", tools=[refund_tool]), TWO_LARGE_REFUND_CALLS, "Done.")
    task = await harness.start("Refund.")
    first_approval, second_approval = await harness.pending(task, 2)
    with pytest.raises(PerdureError, match="takes the decision approve or reject"):
        await task.respond(first_approval.id, "happened")
    with pytest.raises(PerdureError, match=first_approval.id):
        await task.respond("nonsense", "approve")
    await task.respond(first_approval.id, "reject", by="kim")
    with pytest.raises(PerdureError, match="already decided by kim: reject"):
        await task.respond(first_approval.id, "approve", by="lee")

    handle = harness.client.temporal.get_workflow_handle(task.id)
    await handle.signal("respond", "junk")
    await handle.signal("respond", {"id": first_approval.id, "decision": "approve"})
    await handle.signal("respond", {"id": second_approval.id, "decision": "reject", "by": "max"})
    await task.result()
    with pytest.raises(PerdureError, match="already decided by max"):
        await task.respond(second_approval.id, "approve")
    assert refunds == []


@pytest.mark.parametrize("timeout_owner", ["agent", "tool"])
async def test_an_expired_approval_is_a_rejection(start_harness, refund_tool, refunds, timeout_owner):
    if timeout_owner == "agent":
        agent = Agent("a", tools=[refund_tool], wait=0.1)
    else:
        agent = Agent("a", tools=[tool(refund_tool, wait=0.1)])
    harness = await start_harness(agent, LARGE_REFUND_CALL, echo_results)
    assert "Nobody answered" in (await harness.run("Refund.")).answer
    assert refunds == []


@pytest.mark.parametrize(("decision", "expected_result"), [("answer", "Blue."), ("reject", "rejected")])
async def test_the_response_to_a_question_is_returned_to_the_model(start_harness, decision, expected_result):
    harness = await start_harness(Agent("a", asks=True), call("ask_person", question="Which colour?"), echo_results)
    task = await harness.start("Paint.")
    [pending] = await harness.pending(task)
    assert (pending.kind, pending.text) == ("question", "Which colour?")
    await task.respond(pending.id, decision, "Blue.")
    assert expected_result in (await task.result()).answer


async def test_a_failed_on_pending_hook_is_retried_with_the_same_idempotency_key(start_harness, refund_tool):
    notifications = []

    async def notify_operator(ctx, pending):
        notifications.append((ctx.task_id, ctx.idempotency_key, pending))
        if len(notifications) == 1:
            raise ConnectionError

    agent = Agent("a", tools=[refund_tool], on_pending=notify_operator)
    harness = await start_harness(agent, LARGE_REFUND_CALL, "Done.")
    task = await harness.start("Refund.")
    await wait_until(lambda: len(notifications) == 2)
    assert notifications[0] == notifications[1]
    task_id, _, pending = notifications[0]
    assert task_id == task.id
    assert await harness.pending(task) == [pending]
    await task.respond(pending.id, "approve")
    assert (await task.result()).answer == "Done."


async def test_a_waiting_task_runs_no_activity_and_survives_a_worker_restart(
    start_harness, refund_tool, refunds, database_url
):
    agent = Agent("a", tools=[refund_tool])
    harness = await start_harness(agent, LARGE_REFUND_CALL, database_url=database_url)
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    handle = harness.client.temporal.get_workflow_handle(task.id)
    assert not (await handle.describe()).raw_description.pending_activities

    await harness.__aexit__()
    await handle.signal("respond", {"id": pending.id, "decision": "approve"})
    await start_harness(agent, "Done.", task_queue=harness.client.task_queue, database_url=database_url)
    assert (await task.result()).answer == "Done."
    assert len(refunds) == 1


async def test_a_task_that_reaches_its_deadline_cancels_its_pending_approval(start_harness, refund_tool, refunds):
    harness = await start_harness(Agent("a", tools=[refund_tool]), lambda request: LARGE_REFUND_CALL)
    for timeout_seconds in iterate_timeouts():
        result = await harness.run("Refund.", budget=Budget(seconds=timeout_seconds))
        if await harness.actions(result, "human"):
            break
    assert result.status == "exhausted"
    assert refunds == []
    assert [action.status for action in await harness.actions(result)] == ["succeeded", "cancelled", "cancelled"]


async def test_a_cancelled_task_cancels_its_pending_approval(start_harness, refund_tool, refunds):
    harness = await start_harness(Agent("a", tools=[refund_tool]), LARGE_REFUND_CALL)
    task = await harness.start("Refund.")
    await harness.pending(task)
    await task.cancel()
    with pytest.raises(TaskFailed):
        await task.result()
    assert refunds == []
    assert [action.status for action in await harness.actions(task)] == ["succeeded", "cancelled", "cancelled"]


async def test_an_approval_rule_that_raises_blocks_the_call(start_harness, refund_tool, refunds):
    agent = Agent("a", tools=[tool(refund_tool, approval=lambda order: 1 / 0)])
    harness = await start_harness(agent, call("refund_order", order="A", amount=1), echo_results)
    assert "ZeroDivisionError" in (await harness.run("Refund.")).answer
    assert refunds == []


async def test_an_approver_receives_the_unmasked_and_untruncated_arguments(start_harness):
    @tool(approval=True)
    def run_command(command: str) -> str:
        return "ran"

    commands = ["ls", "DB_PASSWORD=x1;./drop_all.sh", "echo " + "a" * 2000 + "; ./drop_all.sh"]
    notifications = []
    agent = Agent("a", tools=[run_command], on_pending=lambda pending: notifications.append(pending))
    harness = await start_harness(agent, [call("run_command", command=command) for command in commands])
    task = await harness.start("Go")
    await wait_until(lambda: len(notifications) == 3)

    texts_by_command = {pending.arguments["command"]: pending.text for pending in notifications}
    assert ["is hidden here" in texts_by_command[command] for command in commands] == [False, True, True]
    assert {pending.text for pending in (await task.status()).pending} == set(texts_by_command.values())
    async with aclosing(task.events()) as events:
        streamed_commands = [(await anext(events)).arguments["command"] for _ in commands]
    assert sorted(streamed_commands) == sorted(commands)
