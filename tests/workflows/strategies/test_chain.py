"""The `chain` strategy, which splits a goal into subtasks and runs them sequentially."""

import pytest

from perdure import Agent
from perdure.strategies import Chain
from tests.support.strategies import (
    get_step_statuses,
    get_step_task,
    list_notes,
    list_requests,
    make_script,
    make_subtasks,
)


async def test_subtasks_run_in_order_and_receive_their_specification_and_earlier_results(start_harness):
    harness = await start_harness(Agent("a", "Be exact.", strategy="chain"), make_script(split=make_subtasks(3)))
    task = await harness.start("Write it.")
    result = await task.result()
    assert (result.status, result.answer, result.usage.steps) == ("completed", "Done.", 9)
    step_requests = list_requests(harness, "step")
    assert [get_step_task(request) for request in step_requests] == ["part 1", "part 2", "part 3"]
    expected_texts = "Be exact.", "Write it.", "did <part 1>", "did <part 2>", "the notes", "a line", "It is there."
    for expected_text in expected_texts:
        assert expected_text in step_requests[2].text
    assert await get_step_statuses(task) == dict.fromkeys("123", "completed")


@pytest.mark.parametrize(
    ("complexity", "invalid_count", "valid_count"), [("simple", 2, 3), ("moderate", 8, 5), ("complex", 11, 10)]
)
async def test_the_estimated_complexity_bounds_the_subtask_count(start_harness, complexity, invalid_count, valid_count):
    splits = make_subtasks(invalid_count), make_subtasks(valid_count)
    script = make_script(complexity={"complexity": complexity}, split=splits)
    harness = await start_harness(Agent("a", strategy=Chain(verify=False)), script)
    result = await harness.run("Go.")
    assert f"not {invalid_count}" in list_requests(harness, "split")[1].last
    assert len(list_requests(harness, "step")) == valid_count
    assert list_requests(harness, "verify") == []
    assert await list_notes(harness, result, "complexity") == [complexity]


async def test_a_model_that_returns_only_prose_gets_the_default_steps(start_harness):
    harness = await start_harness(Agent("a", strategy="chain"), lambda request: "Well, it depends.")
    result = await harness.run("Go.")
    assert (result.status, result.usage.steps) == ("completed", 9)
    assert "no valid plan" in result.reason


async def test_after_a_failure_only_the_remaining_work_is_split_again(start_harness):
    verdicts = tuple({"reason": "Hm.", "met": is_met} for is_met in (True, False, True))
    script = make_script(split=(make_subtasks(3), make_subtasks(1, "other")), verify=verdicts)
    harness = await start_harness(Agent("a", strategy=Chain(complexity="simple", retries=0)), script)
    assert (await harness.run("Go.")).status == "completed"
    assert list_requests(harness, "complexity") == []
    step_requests = list_requests(harness, "step")
    assert [get_step_task(request) for request in step_requests] == ["part 1", "part 2", "other 1"]
    assert "did <part 1>" in step_requests[-1].text
