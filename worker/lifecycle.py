"""Starts and drains a dedicated Temporal worker that is tuned for agents."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib.metadata import version

from temporalio.client import Client
from temporalio.worker import FixedSizeSlotSupplier, Worker, WorkerTuner

from perdure.core.errors import PerdureError
from perdure.core.utils.text import describe_error
from perdure.worker.plugin import PerdurePlugin as PerdurePlugin
from perdure.worker.slots import ActivitySlotSupplier

_MAX_CONCURRENT_WORKFLOW_TASKS = 100
# How long Temporal waits for a worker that may have died before it dispatches that worker's workflows to another.
_STICKY_QUEUE_TIMEOUT = timedelta(seconds=3)
_FAST_SHUTDOWN_SECONDS = 0.001


@asynccontextmanager
async def run_worker(
    client: Client, plugin: PerdurePlugin, task_queue: str, *, fast_shutdown: bool = False, check_models: bool = True
) -> AsyncIterator[asyncio.Task[None]]:
    """Run a worker during the block, and drain it on exit.

    Args:
        client: A connected Temporal client.
        plugin: The app and its settings.
        task_queue: The task queue to poll.
        fast_shutdown: On exit, wait only for calls with side effects, and cancel all other activities.
        check_models: Verify the agents' models before polling.

    Yields:
        The worker's asyncio task. It finishes before the end of the block only if the worker fails.
    """
    settings = plugin.settings
    shutdown_seconds = _FAST_SHUTDOWN_SECONDS if fast_shutdown else settings.drain_seconds
    async with plugin.open_runtime(check_models=check_models) as runtime:
        worker = Worker(
            client,
            task_queue=task_queue,
            plugins=[plugin],
            # Workflows run no user code, so the release identifies the build. The default hashes every loaded module.
            build_id=f"perdure-{version('perdure')}",
            tuner=WorkerTuner.create_composite(
                workflow_supplier=FixedSizeSlotSupplier(_MAX_CONCURRENT_WORKFLOW_TASKS),
                activity_supplier=ActivitySlotSupplier(settings.max_activities),
                local_activity_supplier=FixedSizeSlotSupplier(settings.max_activities),
                nexus_supplier=FixedSizeSlotSupplier(1),
            ),
            graceful_shutdown_timeout=timedelta(seconds=shutdown_seconds),
            sticky_queue_schedule_to_start_timeout=_STICKY_QUEUE_TIMEOUT,
            # This is the SDK's only way to run workflow code on the event loop instead of in a thread, which gives 10%
            # more steps per second with 20 concurrent tasks. It disables deadlock detection, which is for user code.
            debug_mode=True,
        )
        worker_task = asyncio.create_task(_run_until_shutdown(worker))
        try:
            await asyncio.sleep(0)  # Let the worker's task start.
            yield worker_task
        finally:
            runtime.drain_deadline = time.monotonic() + settings.drain_seconds
            shutdown_task = asyncio.create_task(worker.shutdown())
            await asyncio.wait([worker_task])
            shutdown_task.cancel()
            worker_task.result()


async def _run_until_shutdown(worker: Worker) -> None:
    try:
        await worker.run()
    except RuntimeError as error:
        cause = describe_error(error.__cause__ or error)
        raise PerdureError(f"The worker stopped: {cause}. Check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE.") from None
