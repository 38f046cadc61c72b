"""A task that is not admitted is still recorded and listed: its agent is disabled, or it exceeds the hop limit."""

import pytest

from perdure import Agent, Budget, Client, TaskFailed, tool
from perdure.store import deployments
from perdure.testing import call
from tests.support.processes import wait_until


async def set_agent_enabled(harness, name, is_enabled):
    database = harness.plugin.runtime.database
    await wait_until(lambda: deployments.list_deployed_agents(database))
    await deployments.set_agent_enabled(database, name, enabled=is_enabled)


async def wait_for_tasks(harness, status):
    async def list_tasks():
        return (await harness.client.tasks(status=status)).items

    return await wait_until(list_tasks)


@pytest.mark.parametrize("conversation", [None, "c"])
async def test_a_task_for_a_disabled_agent_is_listed_and_runs_once_it_is_enabled(start_harness, conversation):
    instructions = ["Old instructions."]
    agent = Agent("mailbox", lambda ctx: instructions[-1], budget=Budget(seconds=60))
    harness = await start_harness(agent, "Handled.")
    await set_agent_enabled(harness, "mailbox", False)
    task = await harness.start("An e-mail.", conversation=conversation)
    [summary] = await wait_for_tasks(harness, "waiting")
    assert summary.task_id == task.id
    assert "perdure agents enable mailbox" in summary.reason
    assert harness.model.requests == []

    instructions.append("New instructions.")
    await set_agent_enabled(harness, "mailbox", True)
    result = await task.result()
    assert (result.answer, result.reason) == ("Handled.", None)
    assert "New instructions." in harness.model.requests[0].text


async def test_a_task_that_waits_for_a_disabled_agent_can_be_cancelled(start_harness):
    harness = await start_harness(Agent("mailbox"))
    await set_agent_enabled(harness, "mailbox", False)
    task = await harness.start("An e-mail.", conversation="c")
    await wait_for_tasks(harness, "waiting")
    await task.cancel()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()
    assert [summary.status for summary in (await harness.client.tasks()).items] == ["cancelled"]


@pytest.mark.parametrize("uses_idempotency_key", [True, False])
async def test_two_agents_that_publish_to_each_other_stop_at_the_hop_limit(start_harness, uses_idempotency_key):
    @tool(effect="idempotent")
    async def publish_event(ctx) -> str:
        topic = "pong" if ctx.agent == "ping" else "ping"
        await harness.client.publish(topic, "Your turn.", id=ctx.idempotency_key if uses_idempotency_key else None)
        return "Published."

    agents = [Agent(name, tools=[publish_event], subscribes=[name]) for name in ("ping", "pong")]
    harness = await start_harness(
        agents, lambda request: "Done." if request.results else call("publish_event"), max_event_hops=3
    )
    await wait_until(lambda: deployments.list_deployed_agents(harness.plugin.runtime.database))
    await harness.client.publish("ping", "Your turn.")
    [failed_task] = await wait_for_tasks(harness, "failed")
    assert "PERDURE_MAX_EVENT_HOPS" in failed_task.reason
    assert failed_task.usage.steps == 0
    assert len((await harness.client.tasks()).items) == 4


async def test_an_event_from_another_process_is_counted_by_its_idempotency_key(start_harness):
    keys = []
    recording_tool = tool(lambda ctx: keys.append(ctx.idempotency_key), name="record_key")
    harness = await start_harness(Agent("a", tools=[recording_tool], subscribes=["t"]), call("record_key"), "Done.")
    await harness.run("Go.", hops=8)
    other_client = Client(harness.client.temporal, settings=harness.settings)
    [task] = await other_client.publish("t", "Again.", id=keys[0])
    with pytest.raises(TaskFailed, match="chain of 9 published events"):
        await task.result()
