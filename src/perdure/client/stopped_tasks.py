"""Records the end of tasks whose workflows Temporal closed without running their code, such as terminated ones."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import batched

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from perdure.client import connection
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.services.local_servers.temporal import find_running_server
from perdure.store.tasks import TaskRecord, TaskStore

_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_REQUESTS = 50
_OPEN_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW, None)
_REASON_BY_STATUS: dict[object, str] = {
    WorkflowExecutionStatus.TERMINATED: "The workflow was terminated.",
    WorkflowExecutionStatus.TIMED_OUT: "The workflow timed out.",
    WorkflowExecutionStatus.FAILED: "The workflow failed.",
}


async def record_if_stopped(
    client: Client, task_store: TaskStore, record: TaskRecord, *, must_be_known: bool = False
) -> bool:
    """Return whether the task's workflow has closed. If so, mark a task that is still `running` as failed.

    A workflow that this server does not have may be on another server, so it counts as closed only with
    `must_be_known`.
    """
    handle = client.get_workflow_handle(record.id)
    try:
        description = await handle.describe(rpc_timeout=timedelta(seconds=_TIMEOUT_SECONDS))
    except RPCError as error:
        if not (must_be_known and error.status == RPCStatusCode.NOT_FOUND):
            return False
        reason = "The workflow is no longer known to Temporal."
        ended_at = get_utc_now()
    else:
        if connection.is_id_reused(description, record.key, record.started_at):
            reason = "The workflow was stopped, and a later one has its id."
            ended_at = description.start_time
        elif description.status in _OPEN_STATUSES:
            return False
        else:
            reason = _REASON_BY_STATUS.get(description.status, "The workflow has closed.")
            ended_at = description.close_time or get_utc_now()

    # Reload the record, because the task may have recorded its own end in the meantime.
    current_record = await task_store.get_task(record.key)
    if current_record and current_record.status == "running":
        await task_store.update_task(record.key, status="failed", reason=reason, ended_at=ended_at)
    return True


async def record_stopped_if_reachable(settings: Settings, task_store: TaskStore, records: list[TaskRecord]) -> None:
    """Call `record_if_stopped` for each of `records`, if Temporal is reachable.

    Commands that read the ledger must work without Temporal, so this starts no server and has a short timeout.
    """
    if not (connection.has_configured_server() or find_running_server(settings)):
        return
    with suppress(PerdureError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            client = await connection.connect_to_temporal(settings)
            for batch in batched(records, _MAX_CONCURRENT_REQUESTS, strict=False):
                await asyncio.gather(*(record_if_stopped(client, task_store, record) for record in batch))
