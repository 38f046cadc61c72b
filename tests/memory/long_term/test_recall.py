"""The recall prompt when the search fails or the memories exceed the token limit."""

from perdure import Agent, Memory

ALLERGY = "The user is allergic to peanuts."


async def test_core_facts_are_recalled_and_the_model_is_told_when_the_search_fails(start_harness, provider):
    harness = await start_harness(Agent("desk", memory=Memory(extract=False)), "Soup.", embedder="openai:size-16")
    await harness.remember(ALLERGY, user="ann", core=True)
    await harness.remember("The user likes soup.", user="ann")
    provider.status = 401
    await harness.run("Which soup should I order?", user="ann")
    prompt = harness.model.requests[0].text
    assert ALLERGY in prompt
    assert "memory search is unavailable" in prompt


async def test_the_model_is_told_how_many_core_facts_do_not_fit(start_harness, provider):
    harness = await start_harness(
        Agent("desk", memory=Memory(tokens=40, extract=False)), "Soup.", embedder="openai:size-16"
    )
    for food in ("peanuts", "celery", "shrimp", "sesame", "lupins"):
        await harness.remember(f"The user is allergic to {food}.", user="ann", core=True)
    await harness.run("Which soup should I order?", user="ann")
    prompt = harness.model.requests[0].text
    assert prompt.count("allergic to") == 2
    assert "for lack of space: 3." in prompt
