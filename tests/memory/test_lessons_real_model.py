"""The prompts of reflection, on the default local model."""

import pytest

from perdure import Agent, Reflection
from tests.memory.test_lessons import find_order, list_lessons
from tests.support.strategies import list_notes

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]


async def test_a_tool_error_produces_a_redacted_lesson_that_can_be_distilled(start_harness, monkeypatch):
    monkeypatch.setattr("perdure.memory.lessons.MIN_GROUP_SIZE", 1)
    harness = await start_harness(
        Agent("a", "Be brief.", tools=[find_order], reflection=Reflection(per_task=0)), model=None
    )
    task = await harness.start("I am Ann Okafor. Where is order ord-4471?", context={"detail": "Ids are uppercase."})
    assert await task.settled() == {}
    [lesson] = await list_lessons(harness)
    print(await list_notes(harness, task, "reflection"), lesson.text, lesson.data, flush=True)
    assert "Okafor" not in lesson.text
    assert "4471" not in lesson.text
    [distillation] = await harness.client.experience("a").distil()
    print(distillation)
    assert distillation["way"]
