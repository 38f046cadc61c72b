"""Fails over the activities of a worker whose lease has expired, long before their heartbeats would time out.

Temporal records which worker identity started each activity. A live worker of the same task queue finds the activities
of the lost worker and fails their current attempts, so that Temporal retries them. For the activity, this is equivalent
to a timeout.
"""

import asyncio
import re
import time
from collections.abc import Collection
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from perdure.activities.cancellation import RPC_TIMEOUT, describe_pending_activities
from perdure.client.connection import suppress_not_found
from perdure.core.errors import PerdureError
from perdure.core.logging import log, log_notice
from perdure.core.utils.text import describe_error
from perdure.model.attempts import charge_lost_requests
from perdure.runtime.runtime import Runtime
from perdure.store.database import DatabaseError
from perdure.store.workers import InterruptStore, LostWorker, PollerStore

_POLL_INTERVAL_SECONDS = 1
# How long one worker's search prevents the other workers from starting one.
_SEARCH_LOCK_SECONDS = 8
_MAX_LISTED_WORKFLOWS = 1000
_MAX_CONCURRENT_REQUESTS = 10
# After a lease expires, the search is repeated for this long, because Temporal's workflow list lags.
_VISIBILITY_LAG_SECONDS = 3
# It is repeated for this long if the process may only be suspended, because Temporal keeps dispatching activities to
# the process until its long polls expire.
_LONG_POLL_SECONDS = 70
_STARTED_STATES = (
    PendingActivityState.PENDING_ACTIVITY_STATE_STARTED,
    PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED,
)


class Takeover:
    """Detects the lost workers of one task queue, and fails over their activities."""

    def __init__(self, client: Client, runtime: Runtime, task_queue: str) -> None:
        self._client = client
        self._runtime = runtime
        self._lease = runtime.lease
        self._task_queue = task_queue
        qualified_queue = f"{client.namespace}/{task_queue}"
        self._job_name = f"takeover {qualified_queue}"
        self.poller_store = PollerStore(runtime.database, runtime.lease, qualified_queue)

    async def watch_for_lost_workers(self) -> None:
        """Poll for lost workers until cancelled. Every worker runs this, but only one searches at a time."""
        while True:
            try:
                await self._search_if_due()
            except (DatabaseError, RPCError, PerdureError) as error:
                log_notice("could not take over from a lost worker", error=describe_error(error))
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _search_if_due(self) -> None:
        lost_workers = await self.poller_store.list_lost_workers()
        if not lost_workers or not await self._lease.try_claim_periodic_job(self._job_name, _SEARCH_LOCK_SECONDS):
            return

        start_time = time.monotonic()
        try:
            await self._take_over_workers(lost_workers)
        finally:
            # The delay grows with the duration of the search, to limit the load on the server.
            delay_seconds = max(_POLL_INTERVAL_SECONDS / 2, 2 * (time.monotonic() - start_time))
            delay_seconds = min(delay_seconds, _SEARCH_LOCK_SECONDS)
            self._runtime.run_in_background(self._lease.reschedule_periodic_job(self._job_name, delay_seconds))

    async def _take_over_workers(self, lost_workers: list[LostWorker]) -> None:
        # Finish before the last search, so that a search that keeps failing is not repeated indefinitely.
        for worker in lost_workers:
            if worker.lapsed_seconds > _LONG_POLL_SECONDS:
                await self._finish_takeover(worker)

        worker_id_by_identity = {worker.identity: worker.worker_id for worker in lost_workers}
        recorded_ids = {workflow_id for worker in lost_workers for workflow_id in worker.workflow_ids}
        await self._search_workflows(recorded_ids, worker_id_by_identity)
        # An activity that started after the last lease renewal can belong to any workflow.
        other_ids = [
            workflow_id for workflow_id in await self._list_newest_workflows() if workflow_id not in recorded_ids
        ]
        await self._search_workflows(other_ids, worker_id_by_identity)

        for worker in lost_workers:
            is_list_current = worker.lapsed_seconds > _VISIBILITY_LAG_SECONDS
            if is_list_current and await self._lease.has_process_exited(worker.worker_id):
                await self._finish_takeover(worker)

    async def _finish_takeover(self, worker: LostWorker) -> None:
        """Stop searching for `worker`. Charge its remaining model requests, which belong to terminated tasks."""
        lost_requests = await self._runtime.model_requests.list_for_worker(worker.worker_id)
        await charge_lost_requests(self._runtime, lost_requests)
        await self.poller_store.mark_taken_over(worker)

    async def _list_newest_workflows(self) -> list[str]:
        """List this task queue's newest running workflows, or those of all queues, since it may serve only tools."""
        conditions = ["WorkflowType IN ('AgentTask', 'AgentRepair')"]
        # Servers parse escape sequences differently, so a queue name that needs one is not used in a query.
        if not re.search(r"""['"\\]""", self._task_queue):
            conditions.insert(0, f"TaskQueue = '{self._task_queue}'")

        for condition in conditions:
            query = f"ExecutionStatus = 'Running' AND {condition}"
            executions = self._client.list_workflows(query, limit=_MAX_LISTED_WORKFLOWS, rpc_timeout=RPC_TIMEOUT)
            if workflow_ids := [execution.id async for execution in executions]:
                return workflow_ids
        return []

    async def _search_workflows(self, workflow_ids: Collection[str], worker_id_by_identity: dict[str, str]) -> None:
        """Search all of `workflow_ids` concurrently, and then raise the first error, if any."""
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

        async def search_workflow(workflow_id: str) -> None:
            async with semaphore:
                await self._fail_lost_activities(workflow_id, worker_id_by_identity)

        for error in await asyncio.gather(*map(search_workflow, workflow_ids), return_exceptions=True):
            if error:
                raise error

    async def _fail_lost_activities(self, workflow_id: str, worker_id_by_identity: dict[str, str]) -> None:
        run_id, pending_activities = await describe_pending_activities(self._client, workflow_id)
        for activity in pending_activities:
            identity = activity.last_worker_identity
            # The app's own activities have their own timeouts, and may not be safe to retry.
            is_perdure_activity = activity.activity_type.name.startswith("perdure.")
            if not (is_perdure_activity and activity.state in _STARTED_STATES and identity in worker_id_by_identity):
                continue
            if await self._lease.has_live_lease(worker_id_by_identity[identity]):  # It recovered during the search.
                continue
            log.warning("taking over an activity", task_id=workflow_id, worker=identity)
            with suppress_not_found():
                await self._fail_activity(workflow_id, run_id, activity.activity_id)

    async def _fail_activity(self, workflow_id: str, run_id: str, activity_id: str) -> None:
        # Without this reset, Temporal would first offer the next workflow task to the lost worker's sticky queue.
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = ResetStickyTaskQueueRequest(namespace=self._client.namespace, execution=execution)
        await self._client.workflow_service.reset_sticky_task_queue(request, timeout=RPC_TIMEOUT)

        error = ApplicationError(
            "The worker's lease has lapsed.",
            type="WorkerLost",
            next_retry_delay=timedelta(milliseconds=1),
            category=ApplicationErrorCategory.BENIGN,
        )
        handle = self._client.get_async_activity_handle(workflow_id=workflow_id, run_id=run_id, activity_id=activity_id)
        await handle.fail(error, rpc_timeout=RPC_TIMEOUT)
        # If the lost worker recovers now, this tells it to stop the attempt.
        await InterruptStore(self._runtime.database).record_interrupt(workflow_id)
