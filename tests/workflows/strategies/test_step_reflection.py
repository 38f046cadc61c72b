"""Reflections during a task, whose advice is added to later prompts."""

import pytest

from perdure import Agent, Reflection
from perdure.strategies import Plan
from perdure.testing import Raw, call
from tests.support.strategies import (
    INSIGHT,
    answer_using_advice,
    call_then_answer,
    check_politeness,
    get_order,
    get_step_task,
    list_notes,
    list_requests,
    make_plan,
    make_script,
    make_step,
    make_tool_step,
    raise_tool_error,
)

INSIGHT_WITHOUT_LESSON = INSIGHT | {"lesson": ""}  # storing a lesson would load the embedding model


def create_agent(triggers=("failure", "off_target", "repetition"), **fields):
    """Return an agent that reflects on steps, but not after the task."""
    reflection = Reflection(on=triggers, per_hour=0, lessons=0)
    return Agent("a", tools=[raise_tool_error, get_order], reflection=reflection, **fields)


def repeat_until_advised(reply):
    return lambda request: "Done." if "To do better: Slow down." in request.text else reply


@pytest.mark.parametrize(
    ("trigger", "answer", "checks", "expected_evidence"),
    [
        ("failure", repeat_until_advised(call("broken")), [], "broken() (failed)"),
        ("repetition", repeat_until_advised(call("order", number=1)), [], "keeps repeating"),
        ("off_target", answer_using_advice, [check_politeness], "Say please."),
    ],
)
async def test_each_trigger_causes_a_reflection_whose_improvement_is_in_the_next_prompt(
    start_harness, trigger, answer, checks, expected_evidence
):
    script = make_script(answer=answer, reflect=INSIGHT_WITHOUT_LESSON)
    harness = await start_harness(create_agent(checks=checks), script)
    result = await harness.run("Go.")
    assert result.status == "completed"
    assert expected_evidence in list_requests(harness, "reflect")[0].text
    expected_note = {"level": "step", "trigger": trigger, **INSIGHT_WITHOUT_LESSON}
    assert await list_notes(harness, result, "reflection") == [expected_note]


async def test_a_run_without_errors_makes_no_reflection_call(start_harness):
    agent = Agent("a", tools=[get_order], reflection=Reflection(lessons=0))
    harness = await start_harness(agent, call_then_answer("order", number=1))
    await harness.settled(await harness.start("Go."))
    assert len(harness.model.requests) == 2


async def test_a_disabled_trigger_makes_no_reflection_call(start_harness):
    harness = await start_harness(create_agent(triggers=["repetition"]), call_then_answer("broken"))
    await harness.settled(await harness.start("Go."))
    assert len(harness.model.requests) == 2


async def test_reflections_have_a_minimum_interval_and_a_maximum_count(start_harness):
    def make_eight_invalid_calls(request):
        return "Done." if len(request.results) == 8 else call("order", number=f"x{len(request.results)}")

    script = make_script(answer=make_eight_invalid_calls, reflect=INSIGHT_WITHOUT_LESSON)
    harness = await start_harness(create_agent(), script)
    assert (await harness.run("Go.")).status == "completed"
    assert [harness.model.requests.index(request) for request in list_requests(harness, "reflect")] == [1, 4]


@pytest.mark.parametrize("reply", ["Well.", Raw({"error": {"message": "no"}}, 401)], ids=["prose", "HTTP 401"])
async def test_a_failed_reflection_does_not_fail_the_task(start_harness, reply):
    agent = Agent("a", tools=[raise_tool_error], reflection=Reflection(lessons=0))
    harness = await start_harness(agent, make_script(answer=call_then_answer("broken"), reflect=reply, review=reply))
    result = await harness.run("Go.")
    assert (result.status, result.answer) == ("completed", "Done.")
    assert list(await harness.settled(result)) == ["reflect"]
    assert list_requests(harness, "reflect")


async def test_a_reflection_is_skipped_if_the_answer_needs_the_remaining_steps(start_harness):
    harness = await start_harness(create_agent(budget={"steps": 3}), make_script(answer=call_then_answer("broken")))
    assert (await harness.run("Go.")).status == "completed"
    assert list_requests(harness, "reflect") == []


async def test_an_improvement_triggers_replanning_of_the_remaining_steps(start_harness):
    plans = make_plan(make_tool_step("a", "broken"), make_step("b", "a")), make_plan(make_step("c", "a"))
    script = make_script(
        plan=plans, reflect=INSIGHT_WITHOUT_LESSON, step=(call("order", number=1), "Found another way.")
    )
    harness = await start_harness(create_agent(strategy=Plan()), script)
    assert (await harness.run("Go.")).status == "completed"
    assert "To do better: Slow down." in list_requests(harness, "plan")[1].text
    step_requests = list_requests(harness, "step")
    assert [get_step_task(request) for request in step_requests] == ["task a", "task a", "task c"]
    assert all("Slow down." in request.text for request in step_requests)
