"""The attribution of an answer to its author, in the model's prompt and in memory."""

import pytest

from perdure import Agent
from perdure.testing import call
from tests.support.memory import MemoryScript, list_memories

QUESTION = call("ask_person", question="Do you agree to the fee?")
ANSWER = "I agree, and I live in Lyon."


@pytest.fixture
async def answer_question(start_harness):
    """Answer a task's question with `send_answer`. Return the tool's result, and the facts that were remembered."""

    async def run_task(send_answer):
        script = MemoryScript(answer="Done.", facts={"Lyon": [("The user lives in Lyon.", 7)]})
        harness = await start_harness(Agent("a", asks=True, memory=True), QUESTION, script)
        task = await harness.start("Change my flight.", user="ann")
        [pending] = await harness.pending(task)
        await send_answer(harness, task, pending.id)
        assert await harness.settled(task) == {}
        facts = [memory.text for memory in await list_memories(harness, "semantic")]
        return script.agent_requests[-1].results[0], facts

    return run_task


async def test_an_operators_answer_names_the_operator_and_is_not_remembered(answer_question):
    result, facts = await answer_question(
        lambda _, task, request_id: task.respond(request_id, "answer", ANSWER, by="kim")
    )
    assert '"kim"' in result
    assert result.endswith(ANSWER)
    assert facts == []


async def test_an_anonymous_answer_from_a_temporal_client_is_not_the_users(answer_question):
    def send_update(harness, task, request_id):
        handle = harness.client.temporal.get_workflow_handle(task.id)
        return handle.execute_update("respond", {"id": request_id, "decision": "answer", "text": ANSWER})

    result, facts = await answer_question(send_update)
    assert "Temporal client" in result
    assert facts == []


@pytest.mark.parametrize("responder", ["ann", None])
async def test_the_users_answer_is_unchanged_and_remembered(answer_question, responder):
    result, facts = await answer_question(
        lambda _, task, request_id: task.respond(request_id, "answer", ANSWER, by=responder)
    )
    assert result == ANSWER
    assert facts == ["The user lives in Lyon."]
