"""A user gets the real value of a placeholder in an answer. What Perdure stores or shows to others stays masked."""

from perdure import Agent, tool
from perdure.core.masking.masker import PLACEHOLDER_PATTERN
from perdure.testing import ScriptedModel, call
from tests.core.masking.test_placeholders import CARD, KEY
from tests.support.api_server import create_token
from tests.support.memory import list_memories

PASSWORD = "sunflower22"
ANSWER = f"Use {PASSWORD} to connect."


@tool(effect="read")
def get_room() -> dict:
    """Get a room's details."""
    return {"wifi": f"The guest password is {PASSWORD}"}


def answer_with_password(request):
    if not request.results:
        return call("get_room")
    return f"Use {PLACEHOLDER_PATTERN.search(request.results[-1])[0]} to connect."


async def test_the_result_the_events_and_the_messages_have_the_value(start_harness):
    harness = await start_harness(Agent("desk", tools=[get_room]), answer_with_password, stream=True)
    task = await harness.start("How do I connect?", user="ann", conversation="stay")
    streamed_text = "".join([event.text async for event in task.events() if event.kind == "text"])
    assert (await task.result()).answer == ANSWER
    assert streamed_text == ANSWER
    assert (await harness.client.messages("stay", user="ann"))[-1].text == ANSWER


async def test_no_model_and_no_memory_gets_the_value(start_harness):
    model = ScriptedModel(answer_with_password)
    harness = await start_harness(Agent("desk", tools=[get_room], memory=True), model=model)
    for goal in ("How do I connect?", "And with my phone?"):
        await harness.settled(await harness.run(goal, user="ann", conversation="stay"))
    memories = await list_memories(harness, "episodic")
    assert memories
    assert not any(PASSWORD in memory.text for memory in memories)
    assert not any(PASSWORD in request.text for request in model.requests)


async def test_a_members_answer_is_restored_only_for_the_user(start_harness):
    team = Agent("team", strategy="pipeline", members=[Agent("desk", tools=[get_room]), Agent("editor")])

    def respond(request):
        return answer_with_password(request) if request.tools else PLACEHOLDER_PATTERN.search(request.text)[0]

    harness = await start_harness(team, respond)
    assert (await harness.run("How do I connect?")).answer == PASSWORD
    assert not any(PASSWORD in request.text for request in harness.model.requests)


async def test_a_check_sees_the_answer_that_the_user_would_get(start_harness):
    def refuse_password(answer):
        return f"Leave out {PASSWORD}." if PASSWORD in answer else None

    agent = Agent("desk", tools=[get_room], checks=[refuse_password])
    harness = await start_harness(
        agent, lambda request: "Ask us." if "Leave out" in request.last else answer_with_password(request)
    )
    assert (await harness.run("How do I connect?")).answer == "Ask us."
    assert not any(PASSWORD in request.text for request in harness.model.requests)


async def test_a_key_or_a_card_number_is_never_restored(start_harness):
    harness = await start_harness(Agent("desk"), lambda request: request.last)
    answer = (await harness.run(f"My card {CARD}, and {KEY}")).answer
    assert [match[1] for match in PLACEHOLDER_PATTERN.finditer(answer)] == ["card number", "key"]


async def test_the_api_and_the_chat_have_the_value_and_the_run_page_does_not(start_api_server):
    api_server = await start_api_server(Agent("a", tools=[get_room], public=True), answer_with_password)
    task_id = await api_server.start_task("How do I connect?", conversation="stay")
    assert (await api_server.read_events(task_id))[-1]["text"] == ANSWER
    assert (await api_server.get(f"/v1/tasks/{task_id}")).json()["result"]["answer"] == ANSWER
    assert (await api_server.get("/v1/conversations/stay")).json()["messages"][-1]["text"] == ANSWER
    assert ANSWER in (await api_server.http.get("/chat/stay", headers=await api_server.sign_in(create_token()))).text
    run_page = await api_server.http.get(
        f"/runs/{task_id}", headers=await api_server.sign_in(create_token("olga", "operator"))
    )
    assert "Use [password] to connect." in run_page.text
