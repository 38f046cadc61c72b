"""The prompts, on the default local model."""

import pytest

from perdure import Agent, Knowledge, Memory, MemoryStore
from perdure.memory.knowledge.store import KnowledgeStore
from perdure.testing import Harness

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]
BRIEF = {"instructions": "Answer in one short sentence.", "model_settings": {"max_tokens": 80}}


async def test_a_fact_told_in_one_conversation_is_used_in_another_after_a_restart(temporal, tmp_path):
    agent = Agent(name="friend", memory=Memory(tools=False), **BRIEF)
    async with Harness(agent, address=temporal.address, home=tmp_path) as harness:
        for conversation, goal in enumerate(["I live in Lyon.", "I moved to Oslo."]):
            assert not await harness.settled(await harness.start(goal, user="ann", conversation=str(conversation)))
    async with Harness(agent, address=temporal.address, home=tmp_path) as harness:
        result = await harness.run("Which city do I live in?", user="ann", conversation="new")
        await harness.settled(result)
    async with MemoryStore.open(harness.settings) as store:
        facts = await store.list(user="ann", layers=["semantic"], superseded=True)
    assert "Oslo" in result.answer
    assert "Lyon" not in result.answer
    assert [("Oslo" in fact.text, bool(fact.superseded_at)) for fact in facts] == [(True, False), (False, True)]


async def test_an_answer_comes_from_a_passage_and_cites_it(start_harness, tmp_path):
    harness = await start_harness(Agent(name="faq", knowledge=Knowledge(tools=False), **BRIEF), model=None)
    (tmp_path / "returns.md").write_text("Shoes can be returned within 45 days.")
    async with KnowledgeStore.open(harness.settings) as store:
        await store.load(tmp_path / "returns.md")
    answer = (await harness.run("How long can I return shoes?")).answer
    assert "45" in answer
    assert "returns.md" in answer


async def test_a_turn_uses_the_summary_of_earlier_ones(start_harness):
    harness = await start_harness(Agent(name="friend", turns=1, **BRIEF), model=None)
    for goal in ["My cat is called Biscuit.", "What is 2+2?"]:
        assert not await harness.settled(await harness.start(goal, conversation="c"))
    assert "Biscuit" in (await harness.run("What is my cat called?", conversation="c")).answer
