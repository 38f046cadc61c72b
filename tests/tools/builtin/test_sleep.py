"""The built-in tool `sleep`."""

from datetime import timedelta

import pytest

import perdure
from perdure import Agent, Budget, tool
from perdure.testing import call
from tests.support.conversations import wait_for_state
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent

DAY_SECONDS = 86_400


def sleep_until_woken(request):
    is_woken = request.messages[-1]["role"] == "tool" or "up!" in request.last
    return request.last if is_woken else call("sleep", seconds=DAY_SECONDS)


async def test_calls_between_sleeps_are_not_detected_as_a_loop(start_harness):
    pings = []

    @tool(repeatable=True)
    async def ping_service() -> str:
        pings.append(1)
        return "not yet"

    replies = [call("ping_service"), call("sleep", seconds=0.01)] * 5
    harness = await start_harness(
        Agent("a", tools=[ping_service, perdure.sleep], budget=Budget(steps=20)),
        *replies,
        "Gave up.",
        history_events=40,
    )
    assert (await harness.run("Watch.")).status == "completed"
    assert len(pings) == 5


async def test_a_sleeping_member_releases_its_conversation_and_steering_wakes_it(start_harness):
    team = Agent("top", strategy="pipeline", members=[make_agent("clerk", tools=[perdure.sleep])])
    script = TeamScript(clerk=[sleep_until_woken, "Hello.", sleep_until_woken])
    harness = await start_harness(team, script)
    task = await harness.start("Wait.", conversation="c", user="ann")
    await wait_for_state(task, "sleeping")
    assert (await task.status()).pending == (await harness.client.pending()).items == []
    assert (await harness.run("Hi.", conversation="c", user="ann")).answer == "Hello."
    await task.steer("Wake up!")
    await task.result()
    assert "A new message ended the sleep early" in script.requests["clerk"][-1].text


async def test_an_operator_or_the_budgets_seconds_end_a_sleep(start_harness):
    harness = await start_harness(
        Agent("a", tools=[perdure.sleep]),
        lambda request: request.results[0] if request.results else sleep_until_woken(request),
    )
    task = await harness.start("Wait.")
    await wait_for_state(task, "sleeping")
    await task.cancel((await task.status()).running[0].id)
    assert "An operator ended the sleep early" in (await task.result()).answer
    assert (await harness.run("Wait.", budget=Budget(seconds=2))).status == "exhausted"


async def test_a_teams_status_has_the_sleep_and_usage_of_its_members_and_cancels_their_calls(start_harness):
    inner_team = make_agent("inner", strategy="pipeline", members=[make_agent("clerk", tools=[perdure.sleep])])
    team = Agent("top", strategy="pipeline", members=[make_agent("first"), inner_team])
    harness = await start_harness(team, TeamScript(clerk=sleep_until_woken))
    task = await harness.start("Wait.")
    await wait_for_state(task, "sleeping")
    status = await task.status()
    assert status.usage.steps == 2
    assert [running_call.call for running_call in status.running] == [f"sleep(seconds={DAY_SECONDS})"]
    query_result = await harness.client.temporal.get_workflow_handle(task.id).query("status")
    assert (query_result["state"], query_result["usage"]["steps"], query_result["members"]) == (
        "sleeping",
        1,
        status.members,
    )
    with pytest.raises(perdure.PerdureError, match=r"These members may be running others: .*/inner-"):
        await task.cancel("0123456789")
    await task.cancel(status.running[0].id)
    result = await task.result()
    assert "An operator ended the sleep early" in result.answer
    assert await task.status() == perdure.TaskStatus("completed", result.usage, [], [], [])


async def test_a_member_without_a_worker_does_not_block_its_teams_status(start_harness, monkeypatch):
    monkeypatch.setattr("perdure.client.task_status._MEMBER_QUERY_TIMEOUT", timedelta(seconds=0.2))
    harness = await start_harness(Agent("top", strategy="pipeline", members=[make_agent("far", task_queue="nobody")]))
    task = await harness.start("Go.")

    async def list_members():
        return (await task.status()).members

    await wait_until(list_members)
    assert (await task.status()).state == "running"
