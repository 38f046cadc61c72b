"""The `auto` strategy, in which the model selects another strategy or replies directly."""

import pytest
from pydantic import BaseModel

from perdure import Agent, PerdureError
from perdure.strategies import Auto, Plan, Tree
from tests.support.strategies import list_notes, list_requests, make_plan, make_script, make_step

DIRECT_REPLY = {"strategy": "reply", "reason": "A greeting.", "reply": "Hello!"}


async def test_a_direct_reply_costs_one_model_call(start_harness):
    harness = await start_harness(Agent("a", strategy="auto"), DIRECT_REPLY)
    result = await harness.run("Hi")
    assert (result.status, result.answer, result.usage.steps) == ("completed", "Hello!", 1)


async def test_the_selected_strategy_is_recorded_and_runs_with_its_own_options(start_harness):
    reviewed_steps = []
    agent = Agent("a", strategy=Auto(["react", Plan(approval=lambda ctx, steps: reviewed_steps.extend(steps))]))
    invalid_choice = {"strategy": "tree", "reason": ""}
    choice = {"strategy": "plan", "reason": "It has parts."}
    harness = await start_harness(agent, make_script(auto=(invalid_choice, choice), plan=make_plan(make_step("a"))))
    result = await harness.run("Go.")
    assert await list_notes(harness, result, "strategy") == [choice]
    assert [step["id"] for step in reviewed_steps] == ["a"]
    assert len(list_requests(harness, "step")) == 1


async def test_without_a_valid_choice_the_first_strategy_runs(start_harness):
    harness = await start_harness(Agent("a", strategy="auto"), make_script(auto="Any will do."))
    result = await harness.run("Go.")
    [choice] = await list_notes(harness, result, "strategy")
    assert result.answer == "Done."
    assert choice["strategy"] == "react"
    assert "no valid choice" in choice["reason"]


async def test_an_empty_direct_reply_does_not_bypass_plan_approval(start_harness):
    script = make_script(auto=DIRECT_REPLY | {"reply": ""}, plan=make_plan(make_step("a")))
    harness = await start_harness(Agent("a", strategy=Auto([Plan(approval=True)])), script)
    [pending] = await harness.pending(await harness.start("Go."))
    assert pending.text.startswith("Approve this plan?")


async def test_a_direct_reply_does_not_bypass_the_checks(start_harness):
    agent = Agent("a", strategy="auto", checks=[lambda answer: "No shouting." if "!" in answer else None])
    harness = await start_harness(agent, make_script(auto=DIRECT_REPLY, answer="hello"))
    assert (await harness.run("Hi")).answer == "hello"


async def test_a_direct_reply_does_not_bypass_the_output_type(start_harness):
    class Reply(BaseModel):
        text: str

    agent = Agent("a", strategy="auto", output=Reply)
    harness = await start_harness(agent, make_script(auto=DIRECT_REPLY, answer={"text": "hello"}))
    assert (await harness.run("Hi")).output == {"text": "hello"}


@pytest.mark.parametrize(
    ("create_strategy", "expected_error"),
    [
        (lambda: Auto(["supervisor"]), "among takes one or more of"),
        (lambda: Auto(["tre"]), "there is no strategy 'tre'"),
        (lambda: Tree(depth=0), "depth"),
        (lambda: Plan(retry=1), "retry: unknown field"),
    ],
)
def test_the_error_for_an_invalid_option_names_it(create_strategy, expected_error):
    with pytest.raises(PerdureError, match=expected_error):
        create_strategy()
