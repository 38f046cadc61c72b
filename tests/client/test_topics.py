import asyncio

import pytest

from perdure import Agent, PerdureError
from perdure.store import deployments
from tests.support.commands import assert_refused
from tests.support.processes import wait_until

APP = """
    import os
    from perdure import Agent

    billing = Agent("billing", subscribes=["orders", "refunds"], task_queue=os.environ["BILLING"])
    shipping = Agent("shipping", subscribes=["orders"])
    other = Agent("other")
"""


async def test_an_event_starts_each_subscriber_once_on_its_own_queue(project):
    model = project.script_model(lambda request: f"Saw {request.last}")
    project.env["BILLING"] = f"{project.task_queue}-billing"
    project.write_file(APP)
    await project.start_worker()
    await project.start_worker("app.py", "--task-queue", project.env["BILLING"])
    client = project.client
    event = f"order-{project.task_queue}"
    concurrent_results = await asyncio.gather(
        *(client.publish("orders", "Order 7", id=event, tenant="acme") for _ in range(3))
    )
    [ids] = {tuple(task.id for task in tasks) for tasks in concurrent_results}
    assert [(await task.result()).answer for task in concurrent_results[0]] == ["Saw Order 7"] * 2
    queues = [(await project.temporal.get_workflow_handle(task_id).describe()).task_queue for task_id in ids]
    assert queues == [project.env["BILLING"], project.task_queue]

    command_result = await project.run_command("publish", "orders", "Order 7", "--id", event, "--tenant", "acme")
    assert command_result.stdout.split() == list(ids)
    assert len(model.requests) == 2
    other_tasks = await client.publish("orders", "Order 7", id=event, tenant="globex")
    other_tasks += await client.publish("refunds", "Order 7", id=event, tenant="acme")
    assert len({task.id for task in other_tasks} - set(ids)) == 3
    assert await client.publish("order", "Order 7") == []
    assert_refused(await project.run_command("publish", "order", "Order 7"), "No enabled agent subscribes", "orders")


async def test_an_event_waits_for_a_disabled_agent_and_never_reaches_another_users_task(start_harness):
    harness = await start_harness(Agent("a", subscribes=["t"]), "Done.")
    client = harness.client
    database = harness.plugin.runtime.database

    async def has_worker():
        return any(entry.workers for entry in await deployments.list_deployed_agents(database))

    await wait_until(has_worker)
    await deployments.set_agent_enabled(database, "a", enabled=False)
    [task] = await client.publish("t", "Go.", id=client.task_queue, user="ann")
    await deployments.set_agent_enabled(database, "a", enabled=True)
    assert (await task.result()).answer == "Done."
    with pytest.raises(PerdureError, match="another user"):
        await client.publish("t", "Go.", id=client.task_queue, user="bob")


async def test_a_disabled_subscriber_whose_queue_has_no_worker_gets_no_event(start_harness):
    harness = await start_harness(Agent("a", subscribes=["t"], task_queue="abandoned"))
    database = harness.plugin.runtime.database
    await wait_until(lambda: deployments.list_deployed_agents(database))
    await deployments.set_agent_enabled(database, "a", enabled=False)
    assert await harness.client.publish("t", "Go.") == []
