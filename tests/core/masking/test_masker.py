"""No secret reaches a model."""

import json

import pytest

from perdure import Agent, Masking, tool
from perdure.testing import Raw, ScriptedModel, call
from tests.support.memory import MemoryScript, list_memories

CARD = "4111 1111 1111 1111"


@tool(name="account", effect="read")
def get_account() -> dict:
    """Look up the account."""
    return {"card": CARD, "password": "opensesame", "order": "ORD-123456", "patient": "PT-123456"}


async def test_no_secret_reaches_a_model_a_memory_or_a_conversation(start_harness):
    script = MemoryScript(facts={"card": [("The user's card is 4111111111111111.", 7)]})
    agent = Agent(
        name="a", instructions="Our api key: sk-abcdefghij0123456789abcd", tools=[get_account], asks=True, memory=True
    )
    harness = await start_harness(agent, call("account"), call("ask_person", question="Who?"), script)
    task = await harness.start(f"My card is {CARD}.", user="ann", conversation="c")
    [pending] = await harness.pending(task)
    await task.steer("My password is hunter22")
    await task.respond(pending.id, "answer", "SSN 078-05-1120")
    assert await harness.settled(task) == {}
    request_bodies = json.dumps([request.body for request in harness.model.requests])
    stored = [*await list_memories(harness, "semantic"), *await list_memories(harness, "episodic")]
    stored = str([message.text for message in (*stored, *await harness.client.messages("c", user="ann"))])
    for secret in ("4111 1", "41111111", "opensesame", "hunter22", "078-05", "sk-abc"):
        assert secret not in request_bodies
        assert secret not in stored
    assert "ORD-123456" in request_bodies
    assert "[national id]" in script.extractions[0]
    assert stored.count("[card number]") == 3


async def test_a_fallback_model_is_not_shown_secrets_either(start_harness):
    refusal = Raw({"error": {"message": "no"}}, 400)
    with ScriptedModel(refusal, refusal) as primary_server, ScriptedModel(call("account"), "Done.") as fallback_server:
        harness = await start_harness(
            Agent(name="a", tools=[get_account], model=primary_server.model(fallback=fallback_server.model())),
            model=None,
        )
        await harness.run(f"My card is {CARD}.")
    assert "4111" not in fallback_server.requests[-1].text
    assert fallback_server.requests[-1].text.count("[card number ~") == 2


async def test_a_secret_cannot_be_read_in_pieces(start_harness):
    @tool(name="dump", effect="read")
    def dump_cards() -> str:
        """Dump the cards."""
        return f"{CARD}, " * 5000

    def read_next_page(request):
        return call("read_result", id=request.last.partition('id="')[2][:10], offset=7)

    harness = await start_harness(Agent(name="a", tools=[dump_cards]), call("dump"), read_next_page, "Done.")
    await harness.run("Dump.")
    results = harness.model.requests[-1].results
    assert all("[card number ~" in result and " 1111" not in result for result in results)
    assert len(results) == 2


@pytest.mark.parametrize(
    ("masking", "expected_visibility"), [(Masking({"patient id": r"PT-\d{6}"}), (False, False)), (False, (True, True))]
)
async def test_the_top_agent_adds_patterns_or_turns_masking_off_for_its_team(
    start_harness, masking, expected_visibility
):
    team = Agent(name="team", strategy="pipeline", members=[Agent(name="a", tools=[get_account])], masking=masking)
    harness = await start_harness(team, call("account"), "Done.")
    await harness.run("Look it up.")
    assert tuple(text in harness.model.requests[-1].text for text in (CARD, "PT-123456")) == expected_visibility
