"""Checks and team options take effect, and an option that cannot take effect is rejected."""

import asyncio

import pytest

from perdure import Agent, PerdureError, TaskFailed, tool
from perdure.strategies import Parallel
from tests.support.strategies import get_order


async def test_a_check_is_retried_and_has_a_timeout(start_harness):
    errors = [ConnectionError()]

    async def check_answer(answer):
        if errors:
            raise errors.pop()
        if answer == "Hang.":
            await asyncio.Event().wait()

    harness = await start_harness(Agent("a", checks=[check_answer]), "Fine.", "Hang.", hook_timeout_seconds=0.2)
    assert (await harness.run("Go.")).status == "completed"
    with pytest.raises(TaskFailed, match=r"no result within 0\.2 s"):
        await harness.run("Go.")


async def test_a_value_that_the_checks_rejected_is_not_the_output(start_harness):
    agent = Agent("a", output=dict[str, int], checks=[lambda answer: "Too much."])
    harness = await start_harness(agent, lambda request: {"amount": 9000})
    result = await harness.run("Go.")
    assert (result.status, result.output) == ("exhausted", None)


async def test_the_merge_prompt_has_the_members_weights(start_harness):
    team = Agent("t", strategy=Parallel(weights={"b": 3}), members=[Agent("a"), Agent("b")])
    harness = await start_harness(team, lambda request: "Same.")
    await harness.run("Go.")
    assert "a has weight 1, b has weight 3." in harness.model.requests[-1].last


@pytest.mark.parametrize(
    "create_declaration",
    [
        lambda: Parallel(merge="vote", weights={"a": 2}),
        lambda: tool(len, effect="read", undo=print),
        lambda: tool(len, effect="transactional", reconcile=print),
        lambda: Agent("t", strategy="pipeline", members=["a"], tools=[get_order]),
    ],
)
def test_an_option_that_cannot_apply_is_rejected(create_declaration):
    with pytest.raises(PerdureError, match=r"[Rr]emove|move"):
        create_declaration()
