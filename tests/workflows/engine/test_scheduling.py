"""Cancellation of the signals and activities that a workflow has started."""

import asyncio
import gc
import uuid

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from perdure.workflows.engine.scheduling import _await_cancellable, signal


@workflow.defn(sandboxed=False)
class SignalCancellingWorkflow:
    @workflow.run
    async def run(self, yield_count: int) -> bool:
        signal_task = asyncio.create_task(signal("a workflow that has ended", "news", None))
        for _ in range(yield_count):
            await asyncio.sleep(0)
        signal_task.cancel()
        await workflow.wait([signal_task])
        return signal_task.cancelled()


@pytest.mark.parametrize("yield_count", [1, 3])
async def test_a_cancellation_during_a_signal_is_not_lost(temporal, yield_count):
    client = await Client.connect(temporal.address)
    task_queue = uuid.uuid4().hex
    async with Worker(client, task_queue=task_queue, workflows=[SignalCancellingWorkflow]):
        assert await client.execute_workflow(
            SignalCancellingWorkflow.run, yield_count, id=task_queue, task_queue=task_queue
        )


@workflow.defn(sandboxed=False)
class BlockedWorkflow:
    @workflow.run
    async def run(self) -> None:
        await _await_cancellable(asyncio.Future(), interrupt=True)  # an activity that is slow to stop

    @workflow.query
    def has_started(self) -> bool:
        return True


async def test_evicting_a_workflow_from_the_cache_during_an_activity_emits_no_warning(temporal, recwarn):
    client = await Client.connect(temporal.address)
    task_queue = uuid.uuid4().hex
    async with Worker(client, task_queue=task_queue, workflows=[BlockedWorkflow], max_cached_workflows=0):
        handle = await client.start_workflow(BlockedWorkflow.run, id=task_queue, task_queue=task_queue)
        assert await handle.query(BlockedWorkflow.has_started)
    await handle.terminate()
    gc.collect()
    assert [str(warning.message) for warning in recwarn if "never awaited" in str(warning.message)] == []
