"""A turn that waits for human input releases the conversation lock."""

import asyncio

import pytest

from perdure import Agent, tool
from perdure.store.conversations import Conversation
from perdure.strategies import Parallel
from perdure.testing import call
from tests.support.conversations import ANN_CONVERSATION, Desk, follow_commands, list_tool_calls, wait_for_state
from tests.support.processes import wait_until


def create_single_agent(desk):
    return desk.agent()


def create_nested_team(desk):
    return Agent("top", strategy="pipeline", members=[Agent("mid", strategy="pipeline", members=[desk.agent()])])


@pytest.mark.parametrize("create_agent", [create_single_agent, create_nested_team])
async def test_the_next_turn_sees_a_waiting_call_and_cannot_raise_it_again(start_harness, create_agent, database_url):
    desk = Desk()
    harness = await start_harness(create_agent(desk), follow_commands, database_url=database_url)
    first_turn = await harness.start("Do: pay me.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    second_turn = await harness.run("Did it work? Do: pay me.", **ANN_CONVERSATION)
    assert "an earlier turn has made it and is still waiting" in second_turn.answer
    assert approval.id in harness.model.requests[-1].text
    assert "has not run" in harness.model.requests[-1].results[0]
    assert (await harness.client.messages("c", user="ann"))[0].status == "waiting"
    await first_turn.respond(approval.id, "approve")
    await first_turn.result()
    assert desk.done == ["me"]
    last_message = harness.model.requests[-1].last
    assert "While you waited" in last_message
    assert "Did it work?" in last_message


@pytest.mark.parametrize("create_agent", [create_single_agent, create_nested_team])
async def test_an_approved_call_waits_for_the_turn_that_is_working(start_harness, create_agent):
    desk = Desk()
    harness = await start_harness(create_agent(desk), follow_commands)
    first_turn = await harness.start("Do: pay first.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    await harness.start("Do: slow, ship second.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    await first_turn.respond(approval.id, "approve")

    async def is_requeued():
        return (await harness.client.messages("c", user="ann"))[0].status == "queued"

    await wait_until(is_requeued)
    desk.release.set()
    await first_turn.result()
    assert desk.done == ["second", "first"]


async def test_a_queued_step_resumes_after_another_step_acquires_the_lock(start_harness, monkeypatch):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    first_turn = await harness.start("Do: pay first.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    await first_turn.respond(approval.id, "approve")

    async def is_requeued():
        return (await harness.client.messages("c", user="ann"))[0].status == "queued"

    async def end_turn_and_start_next(conversation, *arguments):
        await end_turn(conversation, *arguments)
        for turn in await conversation.list_open_turns():
            await conversation.try_start_turn(turn.key)

    await wait_until(is_requeued)
    await wait_for_state(first_turn, "queued")
    end_turn = Conversation.end_turn
    monkeypatch.setattr(Conversation, "end_turn", end_turn_and_start_next)
    desk.release.set()
    await asyncio.wait_for(first_turn.result(), 60)
    assert desk.done == ["first"]


async def test_a_turn_releases_the_lock_only_when_all_members_wait(start_harness):
    desk = Desk()
    members = [desk.agent("payer", instructions="Pay."), desk.agent("reader", instructions="Read.")]

    def respond(request):
        if "Next." in request.last or request.results:
            return "Fine."
        return call("pay", what="it") if "Pay." in request.text else call("slow")

    harness = await start_harness(Agent("team", strategy=Parallel(merge="vote"), members=members), respond)
    first_turn = await harness.start("Go.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    await wait_until(lambda: desk.entered)
    second_turn = await wait_for_state(await harness.start("Next.", **ANN_CONVERSATION), "queued")
    desk.release.set()
    await second_turn.result()
    await first_turn.respond(approval.id, "approve")
    assert (await first_turn.result()).status == "completed"


async def test_a_turn_releases_the_lock_between_two_approvals(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), [call("pay", what="a"), call("pay", what="b")], lambda request: "Fine.")
    first_turn = await harness.start("Pay both.", **ANN_CONVERSATION)
    first_approval, second_approval = await harness.pending(first_turn, 2)
    await first_turn.respond(first_approval.id, "approve")
    await wait_until(lambda: desk.done)
    await harness.run("Hello?", **ANN_CONVERSATION)
    await first_turn.respond(second_approval.id, "approve")
    await first_turn.result()
    assert sorted(desk.done) == ["a", "b"]


@pytest.mark.parametrize("create_agent", [create_single_agent, create_nested_team])
async def test_the_model_withdraws_an_approval(start_harness, create_agent):
    desk = Desk()
    harness = await start_harness(create_agent(desk), follow_commands)
    first_turn = await harness.start("Do: pay me.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    assert "withdraw" not in harness.model.requests[0].tools
    assert "Withdrawn" in (await harness.run(f"Stop. Do: withdraw {approval.id}.", **ANN_CONVERSATION)).answer
    await first_turn.result()
    assert not desk.done
    assert "withdrawn in a later turn" in harness.model.requests[-1].results[-1]


async def test_withdraw_reports_an_already_decided_approval(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    first_turn = await harness.start("Do: pay me.", **ANN_CONVERSATION)
    [approval] = await harness.pending(first_turn)
    second_turn = await harness.start("Do: slow, withdraw.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    await first_turn.respond(approval.id, "approve", by="kim")
    desk.release.set()
    assert "already decided by kim: approve" in (await second_turn.result()).answer
    await first_turn.result()
    assert desk.done == ["me"]


async def test_withdraw_reaches_no_other_conversation_and_no_unknown_outcome(start_harness):
    desk = Desk()

    @tool(name="wire", retries=0)
    async def send_wire(what: str):
        raise ConnectionError

    harness = await start_harness(desk.agent(tools=[*desk.tools, send_wire]), follow_commands)
    [other_approval] = await harness.pending(await harness.start("Do: pay bob.", user="bob", conversation="c"))
    [unknown_outcome] = await harness.pending(await harness.start("Do: wire it.", **ANN_CONVERSATION))
    for request_id in (other_approval.id, unknown_outcome.id):
        assert "The ids: none" in (await harness.run(f"Do: withdraw {request_id}.", **ANN_CONVERSATION)).answer


async def test_an_agent_with_a_withdraw_of_its_own_keeps_it(start_harness):
    desk = Desk()
    custom_tool = tool(lambda id: f"took {id}", name="withdraw")
    harness = await start_harness(desk.agent(tools=[*desk.tools, custom_tool]), follow_commands)
    await harness.pending(first_turn := await harness.start("Do: pay me.", **ANN_CONVERSATION))
    assert (await harness.run("Do: withdraw 5.", **ANN_CONVERSATION)).answer == "It said: took 5"
    assert "Withdrawn" in (await harness.run("Do: withdraw_request.", **ANN_CONVERSATION)).answer
    await first_turn.result()


async def test_the_approval_of_a_terminated_turn_does_not_block_the_same_write(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    await harness.pending(first_turn := await harness.start("Do: pay me.", **ANN_CONVERSATION))
    await harness.run("Hello?", **ANN_CONVERSATION)
    await harness.client.temporal.get_workflow_handle(first_turn.id).terminate()
    second_turn = await harness.start("Do: pay me.", **ANN_CONVERSATION)
    [approval] = await harness.pending(second_turn)
    assert "withdraw" not in harness.model.requests[-1].tools
    assert list_tool_calls(harness.model.requests[-1]) == [("pay", {"what": "me"})]
    await second_turn.respond(approval.id, "approve")
    await asyncio.wait_for(second_turn.result(), 60)
    assert desk.done == ["me"]


async def test_a_write_that_an_earlier_turn_gave_up_as_unknown_needs_approval(start_harness):
    @tool(name="wire", retries=0)
    async def send_wire(what: str):
        raise ConnectionError

    harness = await start_harness(Agent("a", tools=[send_wire]), follow_commands)
    [unknown_outcome] = await harness.pending(first_turn := await harness.start("Do: wire it.", **ANN_CONVERSATION))
    await first_turn.respond(unknown_outcome.id, "reject")
    await first_turn.result()
    [pending] = await harness.pending(await harness.start("Do: wire it.", **ANN_CONVERSATION))
    assert pending.kind == "approval"
