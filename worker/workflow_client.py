"""Gives activities access to other tasks' workflows, through the worker's Temporal client."""

from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowUpdateFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from perdure.client import connection, repairs, stopped_tasks
from perdure.core.errors import OutageError, UnavailableError
from perdure.core.payloads.contract import Response
from perdure.store.actions import CallAction
from perdure.store.tasks import TaskRecord, TaskStore

_SIGNAL_TIMEOUT = timedelta(seconds=5)


class TemporalWorkflows:
    """Implements the runtime's `WorkflowAccess` protocol, so that the layers below need not import Temporal."""

    def __init__(self, client: Client, task_store: TaskStore) -> None:
        self._client = client
        self._task_store = task_store

    async def send_signal(self, task_id: str, name: str, argument: Any = None) -> None:
        """Send the signal `name`. Do nothing if the task has ended."""
        try:
            with connection.suppress_not_found():
                await self._client.get_workflow_handle(task_id).signal(name, argument, rpc_timeout=_SIGNAL_TIMEOUT)
        except RPCError as error:
            raise UnavailableError(f"Temporal did not accept a signal for task {task_id!r}: {error.message}") from None

    async def send_response(self, task_id: str, response: Response, *, request_id: str) -> str | None:
        """Send a `respond` update, deduplicated by `request_id`. Return the reason if it is rejected."""
        handle = self._client.get_workflow_handle(task_id)
        with connection.suppress_not_found():
            try:
                await handle.execute_update("respond", asdict(response), id=request_id, result_type=RawValue)
            except WorkflowUpdateFailedError as failure:
                return str(getattr(failure.cause, "message", failure))
            return None
        return "Its task has ended."

    async def get_responder_identity(self, task_id: str, pending_id: str) -> str | None:
        """Search the task's history for the Temporal identity of the client that responded to `pending_id`."""
        with suppress(RPCError):
            async for event in self._client.get_workflow_handle(task_id).fetch_history_events():
                update = event.workflow_execution_update_accepted_event_attributes.accepted_request
                signal = event.workflow_execution_signaled_event_attributes
                for name, arguments, identity in (
                    (update.input.name, update.input.args, update.meta.identity),
                    (signal.signal_name, signal.input, signal.identity),
                ):
                    if name != "respond":
                        continue
                    match await self._client.data_converter.decode(arguments.payloads):
                        case [{"id": str(response_id)}, *_] if response_id == pending_id:
                            return identity or None
        return None

    async def has_stopped(self, record: TaskRecord) -> bool:
        """Return whether the task's workflow has closed or is unknown, and record the task's end if so."""
        return await stopped_tasks.record_if_stopped(self._client, self._task_store, record, must_be_known=True)

    async def follow_call(self, call: CallAction) -> None:
        """Start a workflow that waits for the late outcome of `call`."""
        try:
            await repairs.start_late_outcome_wait(self._client, self._task_store, call)
        except OutageError as error:
            raise UnavailableError(str(error)) from None
