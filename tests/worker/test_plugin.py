import asyncio
import uuid

from temporalio.worker import Worker

from perdure import Client, PerdurePlugin
from perdure.core.settings import Settings
from perdure.testing import Harness, ScriptedModel
from tests.support.processes import wait_until
from tests.support.refund_desk import REFUND_CALL
from tests.support.refund_desk import desk as desk
from tests.support.refund_desk import refunds as refunds


async def test_a_worker_with_another_database_refuses_a_task_and_loses_nothing(temporal, desk, refunds, tmp_path):
    queue = uuid.uuid4().hex
    with ScriptedModel(REFUND_CALL, "Refunded.") as model:

        def create_harness(database):
            url = f"sqlite:///{tmp_path / database}"
            return Harness(desk, model.model(), address=temporal.address, task_queue=queue, database_url=url)

        async with create_harness("right.db") as harness:
            task = await harness.start("Refund ORD-1")
            [pending] = await harness.pending(task)

        async def get_failure_messages():
            description = await harness.client.temporal.get_workflow_handle(task.id).describe()
            return "".join(activity.last_failure.message for activity in description.raw_description.pending_activities)

        async with create_harness("wrong.db"):
            await task.respond(pending.id, "approve")
            assert "the same PERDURE_DATABASE_URL" in await wait_until(get_failure_messages)
        assert refunds == []
        async with create_harness("right.db"):
            assert (await task.result()).answer == "Refunded."
    assert refunds == [140]
    assert len(model.requests) == 2


async def test_workers_that_share_a_plugin_keep_it_open_until_the_last_one_stops(temporal, desk, tmp_path):
    with ScriptedModel("Hello.") as model:
        plugin = PerdurePlugin(desk, model=model.model(), settings=Settings(home=tmp_path))
        client = await Client.connect(temporal.address)
        queue = uuid.uuid4().hex
        first_worker = Worker(client.temporal, task_queue=f"{queue}-first", plugins=[plugin])
        second_worker = Worker(client.temporal, task_queue=queue, plugins=[plugin])
        worker_tasks = [asyncio.create_task(worker.run()) for worker in (first_worker, second_worker)]
        await wait_until(lambda: first_worker.is_running and second_worker.is_running)
        await first_worker.shutdown()
        await worker_tasks[0]
        assert (await (await client.start("desk", "Hi", task_queue=queue)).result()).answer == "Hello."
        await second_worker.shutdown()
        await worker_tasks[1]
