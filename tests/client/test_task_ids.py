"""A task's id stays used after Temporal, or retention, has deleted the task."""

import asyncio
import uuid

import pytest

from perdure import Agent, Client, PerdureError, TaskFailed, tool
from perdure.client import connection, retention
from perdure.core.settings import Settings
from perdure.testing import call
from tests.client.test_isolation import delete_history


async def delete_histories(temporal, *task_ids):
    await asyncio.gather(*(delete_history(temporal, task_id) for task_id in task_ids))


@pytest.fixture
def payments():
    return []


@pytest.fixture
async def harness(start_harness, payments):
    payment_tool = tool(lambda: payments.append(1) or "Paid.", name="pay")
    clerk = Agent("clerk", tools=[payment_tool], subscribes=["invoices"])
    return await start_harness(
        clerk, lambda request: request.last if request.messages[-1]["role"] == "tool" else call("pay")
    )


async def test_an_id_that_the_ledger_knows_starts_no_second_task(harness, payments, tmp_path):
    task_id = uuid.uuid4().hex
    first_result = await harness.run("Pay.", id=task_id, user="ann", conversation="c")
    fork = await harness.client.task(task_id).fork(2, id=f"{task_id}-fork")
    await fork.result()
    await delete_histories(harness.client.temporal, task_id, fork.id)

    assert await harness.run("Pay.", id=task_id, user="ann", conversation="c") == first_result
    assert len(await harness.client.messages("c", user="ann")) == 2
    await harness.client.task(task_id).fork(2, id=fork.id)
    assert await connection.describe_workflow(harness.client.temporal, fork.id) is None
    with pytest.raises(PerdureError, match="another tenant or user"):
        await harness.start("Pay.", id=task_id, user="bob")

    settings_without_database = Settings(home=tmp_path, task_queue=harness.settings.task_queue)
    duplicate = await Client(harness.client.temporal, settings=settings_without_database).start(
        None, "Pay.", id=task_id, user="ann"
    )
    with pytest.raises(TaskFailed, match="earlier task"):
        await duplicate.result()
    assert payments == [1]


async def test_an_id_stays_used_after_retention_until_its_user_is_forgotten(harness, payments):
    client = harness.client
    task_id = uuid.uuid4().hex
    await harness.run("Pay.", id=task_id, user="ann")
    [subscriber] = await client.publish("invoices", "Pay.", id=task_id, user="ann")
    await subscriber.result()
    assert (await retention.prune_tasks(client.temporal, harness.plugin.runtime.database, 1e-9)).tasks == 2
    await delete_histories(client.temporal, task_id, subscriber.id)

    repeated_tasks = [await harness.start("Pay.", id=task_id, user="ann")]
    repeated_tasks += await client.publish("invoices", "Pay.", id=task_id, user="ann")
    for task in repeated_tasks:
        with pytest.raises(PerdureError, match="retention has removed"):
            await task.result()
    assert payments == [1, 1]

    await client.forget("ann")
    assert (await harness.run("Pay.", id=task_id, user="bob")).answer == "Paid."


async def test_the_http_api_refuses_the_id_of_a_task_that_retention_has_removed(start_api_server):
    api = await start_api_server(Agent("a", public=True), "Once.", "Twice.")
    client_task_id = uuid.uuid4().hex
    await api.read_events(task_id := await api.start_task(id=client_task_id))
    temporal = api.harness.client.temporal
    await api.harness.client.task(task_id).result()
    await retention.prune_tasks(temporal, api.harness.plugin.runtime.database, 1e-9)
    await delete_histories(temporal, task_id)
    assert (await api.post("/v1/tasks", {"agent": "a", "goal": "Go.", "id": client_task_id})).status_code == 409
