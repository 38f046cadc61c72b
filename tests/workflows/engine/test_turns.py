"""A turn's state in its conversation's queue, when idle signals from its members arrive late."""

import threading

import sqlalchemy as sa

from perdure import Agent, tool
from perdure.strategies import Parallel
from perdure.testing import call
from tests.support.processes import wait_until


async def test_a_late_idle_signal_does_not_leave_an_approved_call_blocked(start_harness):
    payees = []
    second_turn_released = threading.Event()

    def generate_reply(request):
        if "Hold on." in request.last:
            second_turn_released.wait(60)
            return "Held."
        return "Done." if request.results else call("send_payment", payee=request.messages[0]["content"])

    @tool(approval=True)
    def send_payment(payee):
        payees.append(payee)

    members = [Agent(name, instructions=name, tools=[send_payment]) for name in "ab"]
    team = Agent("team", strategy=Parallel(merge="vote"), members=members)
    harness = await start_harness([team, Agent("other")], generate_reply)
    runtime = harness.plugin.runtime
    conversation = {"user": "ann", "conversation": "c"}
    task = await harness.start("Pay.", agent="team", **conversation)

    async def has_turn_state(state):
        query = sa.text("SELECT state FROM perdure_turns WHERE task = :id")
        return (await runtime.database.execute(query, {"id": task.id}))[0][0] == state

    approval, _ = await harness.pending(task, 2)
    await harness.start("Hold on.", agent="other", **conversation)
    await wait_until(lambda: "Hold on." in harness.model.requests[-1].last)
    await task.respond(approval.id, "approve")
    await wait_until(lambda: has_turn_state("queued"))

    # Deliver the member's `idle: True` and `idle: False` signals only after the turn has been queued.
    member_name = approval.arguments["payee"]
    root_handle = harness.client.temporal.get_workflow_handle(task.id)
    [member_id] = [record.id for record in await runtime.tasks.find_tasks() if record.agent == member_name]

    async def signal_idle_and_check_waiting():
        await root_handle.signal("perdure.idle", {"member": member_id, "idle": True})
        return await has_turn_state("waiting")

    await wait_until(signal_idle_and_check_waiting)
    await root_handle.signal("perdure.idle", {"member": member_id, "idle": False})
    second_turn_released.set()
    assert await wait_until(lambda: payees) == [member_name]
