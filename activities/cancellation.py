"""Sends the heartbeats of running activities, and stops those that are cancelled or have moved to another worker.

Heartbeats could also deliver cancellations, but Temporal Cloud bills each one, so they are sent rarely. Instead, a
workflow that cancels an activity records an interrupt in the database. The activity's worker sees it, and asks Temporal
to describe that workflow, which is not billed. It then stops the activities that are no longer listed as started.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState, WorkflowExecutionStatus
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from perdure.core.logging import log
from perdure.core.payloads.base import EmptyPayload
from perdure.core.payloads.names import FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.concurrency import run_in_background
from perdure.core.utils.text import describe_error
from perdure.runtime import cancellation
from perdure.runtime.runtime import Runtime
from perdure.store.database import DatabaseError
from perdure.store.workers import InterruptStore

RPC_TIMEOUT = timedelta(seconds=3)
_INTERRUPT_POLL_SECONDS = 0.5
_INTERRUPT_WRITE_TIMEOUT_SECONDS = 1
_LEASE_POLL_SECONDS = 2
_FORMAT_1_HEARTBEAT_INTERVAL_SECONDS = 1
_MAX_CONCURRENT_CHECKS = 10


async def broadcast_cancellation(runtime: Runtime, request: EmptyPayload) -> EmptyPayload:
    """Tell all workers that this activity's workflow has cancelled another activity."""
    # The workflow sends its cancellation only after this local activity ends, so a database outage must not block it.
    workflow_id = activity.info().workflow_id or ""
    write_task = runtime.run_in_background(InterruptStore(runtime.database).record_interrupt(workflow_id))
    await asyncio.wait([write_task], timeout=_INTERRUPT_WRITE_TIMEOUT_SECONDS)
    return EmptyPayload()


async def describe_pending_activities(
    client: Client, workflow_id: str, run_id: str = ""
) -> tuple[str, list[PendingActivityInfo]]:
    """Return a run's id and its pending activities. A run that has closed, or that Temporal has deleted, has none."""
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
    request = DescribeWorkflowExecutionRequest(namespace=client.namespace, execution=execution)
    try:
        description = await client.workflow_service.describe_workflow_execution(request, timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return run_id, []
        raise

    execution_info = description.workflow_execution_info
    is_running = execution_info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    pending_activities = list(description.pending_activities) if is_running else []
    return execution_info.execution.run_id, pending_activities


class RunningActivity:
    """One attempt of an activity in this process. Create it in the activity's own task, to start its heartbeats."""

    def __init__(self, info: activity.Info) -> None:
        self.info = info
        self.is_stopped = False  # whether this class has cancelled the activity's task
        self._has_ended = False
        self._client = activity.client()
        self._task = asyncio.current_task()

        # The last time at which Temporal was known to list this attempt as started. In a frozen worker, that can be
        # long before the activity's code begins.
        startup_delay_seconds = max(0, (get_utc_now() - info.started_time).total_seconds())
        self._confirmed_at = time.monotonic() - startup_delay_seconds

        self._heartbeat_interval_seconds = _get_heartbeat_interval(info)
        self.heartbeat_timer = self._schedule_heartbeat()

    async def raise_if_cancelled(self, max_staleness_seconds: float) -> None:
        """Check with Temporal if the last check is older than `max_staleness_seconds`, and raise `CancelledError`."""
        if time.monotonic() - self._confirmed_at > max_staleness_seconds:
            await _stop_cancelled_activities([self])
            await asyncio.sleep(0)  # The cancellation is raised here.

    def stop_unless_pending(self, pending_activities: list[PendingActivityInfo]) -> None:
        """Cancel the activity's task, unless Temporal lists this very attempt as started."""
        is_current_attempt = any(
            pending_activity.activity_id == self.info.activity_id
            and pending_activity.attempt == self.info.attempt
            and pending_activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
            for pending_activity in pending_activities
        )
        if is_current_attempt:
            self._confirmed_at = time.monotonic()
        elif self._task and not (self.is_stopped or self._has_ended):
            self.is_stopped = self._task.cancel()

    async def list_pending_activities(self) -> list[PendingActivityInfo]:
        """Ask Temporal for the pending activities of this activity's workflow run."""
        _, pending_activities = await describe_pending_activities(
            self._client, self.info.workflow_id or "", self.info.workflow_run_id or ""
        )
        return pending_activities

    async def report_cancellation(self) -> None:
        """End the activity as cancelled. The SDK does that only if a heartbeat delivered the cancellation."""
        try:
            handle = self._client.get_async_activity_handle(task_token=self.info.task_token)
            await handle.report_cancellation(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise ApplicationError("The activity was stopped.", category=ApplicationErrorCategory.BENIGN) from None
        activity.raise_complete_async()

    def mark_ended(self) -> None:
        """Stop the heartbeats, and keep a check that is in flight from cancelling the task after the activity."""
        self._has_ended = True
        self.heartbeat_timer.cancel()

    def _schedule_heartbeat(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._heartbeat_interval_seconds, self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        activity.heartbeat()
        self.heartbeat_timer = self._schedule_heartbeat()


class RunningActivities:
    """The activities that one process is running, by the id of their workflow."""

    def __init__(self) -> None:
        self.by_workflow: dict[str, set[RunningActivity]] = {}

    @asynccontextmanager
    async def track_current_activity(self) -> AsyncIterator[None]:
        """During the block, send the current activity's heartbeats, and stop it if it is cancelled."""
        info = activity.info()
        if info.is_local:
            yield
            return

        running_activity = RunningActivity(info)
        cancellation.CURRENT_ACTIVITY.set(running_activity)
        workflow_id = info.workflow_id or ""
        workflow_activities = self.by_workflow.setdefault(workflow_id, set())
        workflow_activities.add(running_activity)
        try:
            yield
        except asyncio.CancelledError:
            if running_activity.is_stopped and not activity.is_cancelled():
                await running_activity.report_cancellation()
            raise
        finally:
            running_activity.mark_ended()
            workflow_activities.discard(running_activity)
            if not workflow_activities:
                del self.by_workflow[workflow_id]

    @asynccontextmanager
    async def watch_for_cancellations(self, runtime: Runtime) -> AsyncIterator[None]:
        """During the block, stop the activities that are cancelled, or that another worker has taken over."""
        runtime.lease.workflow_ids = self.by_workflow  # The lease's thread reads the keys at each renewal.
        async with (
            run_in_background(self._poll_interrupts(InterruptStore(runtime.database))),
            run_in_background(self._poll_lease(runtime)),
        ):
            yield

    async def _poll_interrupts(self, interrupt_store: InterruptStore) -> None:
        while True:
            await asyncio.sleep(_INTERRUPT_POLL_SECONDS)
            try:
                if self.by_workflow:
                    await self._check_workflows(await interrupt_store.filter_interrupted(self.by_workflow))
            except DatabaseError as error:
                log.warning("could not look for cancellations", error=describe_error(error))

    async def _poll_lease(self, runtime: Runtime) -> None:
        """Check all workflows after a gap in the lease: this worker may have been replaced, or missed an interrupt."""
        checked_at = time.monotonic()
        while True:
            await asyncio.sleep(_LEASE_POLL_SECONDS)
            has_lease_gap = not runtime.lease.is_held_since(checked_at)
            checked_at = time.monotonic()
            if has_lease_gap:
                await self._check_workflows(list(self.by_workflow))

    async def _check_workflows(self, workflow_ids: list[str]) -> None:
        for batch in itertools.batched(workflow_ids, _MAX_CONCURRENT_CHECKS, strict=False):
            checks = [_stop_cancelled_activities(list(self.by_workflow.get(workflow_id, ()))) for workflow_id in batch]
            await asyncio.gather(*checks)


def _get_heartbeat_interval(info: activity.Info) -> float:
    timeout_seconds = info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else 0
    # A run of format 1 records no interrupts, so its activities learn of a cancellation only through heartbeats.
    if timeout_seconds <= FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS:
        return _FORMAT_1_HEARTBEAT_INTERVAL_SECONDS
    return timeout_seconds / 2


async def _stop_cancelled_activities(activities: list[RunningActivity]) -> None:
    """Stop those of one workflow's activities that Temporal no longer lists. If it is unreachable, they continue."""
    activities_by_run: dict[str | None, list[RunningActivity]] = defaultdict(list)
    for running_activity in activities:
        activities_by_run[running_activity.info.workflow_run_id].append(running_activity)

    for run_activities in activities_by_run.values():
        with suppress(RPCError):
            pending_activities = await run_activities[0].list_pending_activities()
            for running_activity in run_activities:
                running_activity.stop_unless_pending(pending_activities)
