import asyncio
import json
import re

import pytest

from perdure import Agent, Budget, PerdureError, TaskFailed, tool
from perdure.core.settings import Settings
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.database import Database
from perdure.strategies import Route, Router
from perdure.testing import ScriptedModel, call
from tests.support.conversations import ANN_CONVERSATION, Desk, follow_commands, list_tool_calls
from tests.support.memory import MemoryScript, run_until_settled
from tests.support.processes import wait_until


async def test_a_turn_sees_earlier_ones_of_its_own_tenant_user_and_conversation_only(start_harness, database_url):
    harness = await start_harness(Agent(name="a"), script := MemoryScript("Hello Ann."), database_url=database_url)
    first_turn = await harness.run("I am Ann.", user="ann", conversation="c")
    for overrides in ({"user": "bob"}, {"user": None}, {"tenant": "t"}, {"conversation": "d"}):
        await harness.run("Who am I?", **{"user": "ann", "conversation": "c", **overrides})
        assert script.agent_requests[-1].text == "Who am I?"
    await harness.run("Who am I?", user="ann", conversation="c")
    assert [(message["role"], message["content"]) for message in script.agent_requests[-1].messages] == [
        ("user", "I am Ann."),
        ("assistant", "Hello Ann."),
        ("user", "Who am I?"),
    ]
    messages = await harness.client.messages("c", user="ann")
    assert [(message.role, message.text) for message in messages[:3]] == [
        ("user", "I am Ann."),
        ("assistant", "Hello Ann."),
        ("user", "Who am I?"),
    ]
    assert messages[0].task_id == first_turn.task_id
    assert await harness.client.messages("c", user="ann", turns=1) == messages[2:]


async def test_messages_rejects_a_turn_count_of_zero(start_harness):
    harness = await start_harness(Agent(name="a"))
    with pytest.raises(PerdureError, match="turns must be"):
        await harness.client.messages("c", turns=0)


async def test_turns_that_leave_the_window_go_into_a_running_summary(start_harness):
    harness = await start_harness(Agent(name="a", turns=2), script := MemoryScript(summary="So far, so good."))
    for number in range(5):
        await run_until_settled(harness, f"Turn {number}.", conversation="c")
    assert "Turn 0." in script.summaries[0]
    assert "Turn 1." not in script.summaries[0]
    assert "So far, so good." in script.summaries[1]
    assert "Turn 1." in script.summaries[1]
    prompt = script.agent_requests[-1].text
    assert "So far, so good." in prompt
    assert [number for number in range(5) if f"Turn {number}." in prompt] == [2, 3, 4]
    assert len(await harness.client.messages("c", user="ann")) == 10


async def test_a_summary_needs_no_step_but_does_need_tokens(start_harness):
    harness = await start_harness(Agent(name="a", turns=1, budget=Budget(steps=1)), script := MemoryScript())
    for number in range(3):
        await run_until_settled(harness, f"Turn {number}.", conversation="c")
    assert "A summary." in script.agent_requests[-1].text
    assert "Turn 0." not in script.agent_requests[-1].text
    underfunded_task = await harness.start("Turn 3.", user="ann", conversation="c", budget={"tokens": 150})
    assert await harness.settled(underfunded_task) == {"summarise": "The budget's tokens ran out."}


async def test_long_turns_are_clipped_to_fit_the_window(start_harness):
    harness = await start_harness(Agent(name="a"), script := MemoryScript("word " * 3000), context_window=2000)
    for number in range(3):
        await run_until_settled(harness, f"Turn {number}.", conversation="c")
    assert script.summaries
    assert len(script.agent_requests[-1].text) < 2000
    assert "Turn 1." in script.agent_requests[-1].text


async def test_a_conflicting_summary_leaves_its_turns_unsummarised(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        conversation = Conversation(database, ConversationId(None, "ann", "c"))
        for key in "abc":
            await conversation.end_turn(key, key, "goal", "answer", "completed")
        await conversation.save_summary(["a"], "Of a.", previous_last_turn="")
        await conversation.save_summary(["b"], "Of b alone.", previous_last_turn="")
        await conversation.save_summary(["gone"], "Of a turn that was removed.", previous_last_turn="a")
        assert (await conversation.get_summary()).text == "Of a."
        assert [turn.key for turn in await conversation.list_unsummarised_turns()] == ["b", "c"]


async def test_a_conversation_continues_after_a_turn_is_cancelled_during_a_call(start_harness):
    started = asyncio.Event()

    @tool(name="refund", effect="idempotent")
    async def refund_order(order: str) -> str:
        """Refund an order."""
        return "refunded"

    @tool(name="wait", effect="read")
    async def block_forever() -> None:
        """Wait."""
        started.set()
        await asyncio.Event().wait()

    harness = await start_harness(
        Agent(name="a", tools=[refund_order, block_forever]), call("refund", order="7"), call("wait"), "It was."
    )
    task = await harness.start("Refund order 7.", conversation="c")
    await wait_until(started.is_set)
    await task.cancel()
    with pytest.raises(TaskFailed):
        await task.result()
    assert (await harness.run("Was it refunded?", conversation="c")).answer == "It was."
    request = harness.model.requests[-1]
    assert list_tool_calls(request) == [("refund", {"order": "7"}), ("wait", {})]
    assert request.results[0] == "refunded"
    assert "did not finish: cancelled" in request.text
    assert 'refund(order="7") took effect' in (await harness.client.messages("c"))[1].text


async def test_a_turn_begins_with_the_last_prompt_of_the_turn_before(start_harness, database_url):
    harness = await start_harness(Desk().agent(instructions="Help."), follow_commands, database_url=database_url)
    await harness.run("Do: look a, ship b.", **ANN_CONVERSATION)
    await harness.run("Cancel it.", **ANN_CONVERSATION)
    previous_request, next_request = harness.model.requests[-2:]
    assert next_request.messages[: len(previous_request.messages)] == previous_request.messages
    assert "BK-a-7731" in next_request.results[0]


async def test_steering_stays_in_the_conversation(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    first_turn = await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    await first_turn.steer("In French, please.")
    desk.release.set()
    await harness.run("And now?", **ANN_CONVERSATION)
    assert [message["role"] for message in harness.model.requests[-1].messages] == [
        *("user", "assistant", "tool", "user", "assistant", "user")
    ]
    assert harness.model.requests[-1].messages[3]["content"] == "In French, please."


@pytest.mark.parametrize(
    ("protocol", "has_tools"), [("native", True), ("native", False), ("json", True), ("text", True)]
)
async def test_earlier_calls_suit_another_agent_and_protocol(start_harness, tmp_path, protocol, has_tools):
    desk = Desk()
    shared_settings = {"database_url": f"sqlite:///{tmp_path}/shared.db"}
    await (await start_harness(desk.agent(), follow_commands, **shared_settings)).run("Do: look a.", **ANN_CONVERSATION)
    other_agent = Agent("other", tools=desk.tools[1:] if has_tools else [])
    harness = await start_harness(other_agent, "Final Answer: Yes.", protocol=protocol, **shared_settings)
    assert (await harness.run("Is it booked?", **ANN_CONVERSATION)).status == "completed"
    [request] = harness.model.requests
    assert "BK-a-7731" in request.text
    assert bool(list_tool_calls(request)) == (protocol == "native" and has_tools)


async def test_a_team_routes_by_the_earlier_turns_and_its_members_know_their_ids_and_writes(start_harness):
    desk = Desk()
    routes = [Route(name, f"For {name}.", to=desk.agent(name)) for name in ("sales", "billing")]

    def respond(request):
        if request.purpose == "route":
            return {"route": "billing" if "Cancel" in request.last else "sales", "confidence": 1}
        return follow_commands(request)

    harness = await start_harness(Agent("front", strategy=Router(routes)), respond)
    await harness.run("Do: look a, ship b.", **ANN_CONVERSATION)
    await harness.run("Cancel it.", **ANN_CONVERSATION)
    routing_request, member_request = harness.model.requests[-2:]
    assert "BK-a-7731" in routing_request.last
    assert list_tool_calls(member_request) == [("look", {"what": "a"}), ("ship", {"what": "b"})]
    assert member_request.last == "Cancel it."


async def test_the_oldest_results_are_shortened_first_and_stay_readable(start_harness):
    lookup_tool = tool(lambda what: f"{'.' * 2500} code-{what}", name="look", effect="read")

    def respond(request):
        if "Reread" not in request.text:
            return follow_commands(request) if request.messages[-1]["role"] == "user" else "Seen."
        if request.messages[-1]["role"] == "user":
            return call("read_result", id=re.search(r'id="(\w+)"', request.results[0])[1], offset=2000)
        return request.last

    harness = await start_harness(Agent("a", tools=[lookup_tool]), respond, context_window=8000)
    for name in "abcd":
        await harness.run(f"Do: look {name}.", **ANN_CONVERSATION)
    assert "code-a" in (await harness.run("Reread the first.", **ANN_CONVERSATION)).answer
    results = harness.model.requests[-2].results
    assert [f"code-{name}" in result for name, result in zip("abcd", results, strict=True)] == [
        False,
        False,
        True,
        True,
    ]
    other_user_model = ScriptedModel(
        call("read_result", id=re.search(r'id="(\w+)"', results[0])[1]), lambda request: request.last
    )
    other_harness = await start_harness(
        Agent("a"), model=other_user_model, database_url=f"sqlite:///{harness.settings.home}/perdure.db"
    )
    assert "No result has the id" in (await other_harness.run("Read it.", user="bob", conversation="c")).answer


async def test_writes_survive_summaries_and_the_prompt_size_is_constant(start_harness):
    ship_tool = tool(lambda what: f"did {what}", name="ship", undo=lambda result: None)
    agent = Agent("a", tools=[ship_tool, Desk().tools[0]], turns=2)
    harness = await start_harness(agent, model=ScriptedModel(follow_commands, summarise="Nothing happened."))
    first_turn = await run_until_settled(harness, "Do: ship X-1.", conversation="c")
    sizes = []
    for number in range(10, 22):
        await run_until_settled(harness, f"Do: look {number}.", conversation="c")
        agent_requests = [request for request in harness.model.requests if not request.purpose]
        sizes.append(len(json.dumps(agent_requests[-1].messages)))
    assert 'ship(what="X-1") took effect: did X-1' in agent_requests[-1].text
    assert "Do: ship" not in agent_requests[-1].text
    assert len(set(sizes[3:])) == 1
    await harness.client.task(first_turn.task_id).undo()
    await harness.run("And now?", **ANN_CONVERSATION)
    assert any('ship(what="X-1") was undone' in request.text for request in harness.model.requests[-2:])
