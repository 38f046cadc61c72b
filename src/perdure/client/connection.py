"""Connects to the Temporal server, queries it about workflows, and translates its errors."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import batched
from typing import Any

from temporalio.api.history.v1 import WorkflowExecutionStartedEventAttributes
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
)
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from perdure.core.encryption.codec import ENCRYPTED_ENCODING, add_encryption
from perdure.core.encryption.keys import DecryptionError, KeyRing, build_missing_key_error
from perdure.core.errors import OutageError, PerdureError
from perdure.core.payloads.names import make_activity_tool_id
from perdure.core.settings import Settings
from perdure.core.utils.filesystem import DATABASE_FILE
from perdure.core.utils.text import compute_digest, make_preview
from perdure.services.local_servers.temporal import find_running_server

_DEFAULT_ADDRESS = "localhost:7233"
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_IDS_PER_QUERY = 500
_OUTAGE_STATUS_CODES = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
}

# The server closes a workflow with these statuses without running its code, so the task cannot record its end.
STOPPED_STATUSES = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)


class WorkflowNotFoundError(PerdureError):
    """Temporal has no workflow with this id. It may have existed, because a namespace deletes old histories."""


def load_connect_config() -> dict[str, Any]:
    """Load the connection options from the Temporal SDK's standard variables and profile file."""
    try:
        return dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, ValueError, OSError) as error:
        raise PerdureError(f"Cannot read Temporal's settings: {error}. Check the TEMPORAL_* variables.") from None


def has_configured_server() -> bool:
    """Return whether `TEMPORAL_ADDRESS` or a Temporal profile specifies a server."""
    return bool(load_connect_config().get("target_host"))


def require_shared_database(settings: Settings) -> None:
    """Raise if a Temporal server is configured without a database URL.

    That server may have other workers, whose tasks would not be in this process's default SQLite file.
    """
    if has_configured_server() and not settings.database_url:
        raise PerdureError(
            "TEMPORAL_ADDRESS or a Temporal profile names a server, but PERDURE_DATABASE_URL is not set. Set it to the "
            "database that the workers share. If they all run on this machine, use "
            f"sqlite:///{settings.home / DATABASE_FILE}"
        )


async def connect_to_temporal(settings: Settings, address: str | None = None) -> Client:
    """Connect to the first of: `address`, the configured server, a running development server, and localhost.

    Raises:
        OutageError: The server is unreachable.
        PerdureError: The namespace does not exist.
    """
    options = load_connect_config()
    key_ring = KeyRing.from_settings(settings)
    address = address or options.get("target_host")
    if not address:
        dev_server = find_running_server(settings)
        address = dev_server.address if dev_server else _DEFAULT_ADDRESS

    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            client = await Client.connect(**{**options, "target_host": address})
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except (RuntimeError, ValueError, TimeoutError, RPCError) as error:
        if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
            raise PerdureError(f"{error.message} Create it at {address}, or set TEMPORAL_NAMESPACE.") from None
        is_refused = "refused" in str(error).lower()
        cause = "connection refused" if is_refused else make_preview(str(error) or "no response", 200)
        raise OutageError(
            f"Cannot reach Temporal at {address}: {cause}. Set TEMPORAL_ADDRESS, or start a server with `perdure dev`."
        ) from None
    return add_encryption(client, key_ring)


@contextmanager
def translate_errors(task_id: str) -> Iterator[None]:
    """Convert RPC errors, and a response that this client has no key to decrypt, to `PerdureError`s with a remedy."""
    try:
        yield
    except KeyError as error:
        if ENCRYPTED_ENCODING not in str(error):
            raise
        raise build_missing_key_error() from None
    except RPCError as error:
        raise _convert_rpc_error(error, task_id) from None


def _convert_rpc_error(error: RPCError, task_id: str) -> PerdureError:
    if error.status == RPCStatusCode.NOT_FOUND:
        if "completed" in error.message:
            return PerdureError(f"Task {task_id!r} has already ended. `perdure runs` lists tasks.")
        return WorkflowNotFoundError(
            f"Task {task_id!r} is not known to this Temporal server. `perdure runs` lists tasks."
        )

    is_timeout = error.status == RPCStatusCode.DEADLINE_EXCEEDED or "Timeout" in error.message
    if is_timeout or "no poller" in error.message:
        return OutageError(f"No worker answered for task {task_id!r}. Start one on its task queue.")

    error_class = OutageError if error.status in _OUTAGE_STATUS_CODES else PerdureError
    return error_class(f"Temporal refused a request about task {task_id!r}: {error.message}")


@contextmanager
def suppress_not_found() -> Iterator[None]:
    """Suppress the RPC error for a workflow that does not exist or has already closed."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def describe_workflow(client: Client, task_id: str) -> WorkflowExecutionDescription | None:
    """Return the description of the latest run of `task_id`, or None if the server has no such workflow."""
    with translate_errors(task_id), suppress_not_found():
        return await client.get_workflow_handle(task_id).describe()
    return None


def is_id_reused(description: WorkflowExecutionDescription, task_key: str, started_at: datetime) -> bool:
    """Return whether `description` is of a later task that reused the id of the task with this key and start time."""
    if description.id.endswith(f"-{task_key[:8]}"):  # The id of a team member is derived from its key.
        return False
    first_run_id = description.raw_description.workflow_execution_info.first_run_id
    return bool(first_run_id) and compute_digest(first_run_id) != task_key and description.start_time > started_at


async def fetch_start_event(handle: WorkflowHandle[Any, Any]) -> WorkflowExecutionStartedEventAttributes:
    """Fetch the attributes of the first history event, which include the workflow's type and input."""
    first_event = await anext(aiter(handle.fetch_history_events(page_size=1)))
    return first_event.workflow_execution_started_event_attributes


async def decode_arguments(client: Client, start_event: WorkflowExecutionStartedEventAttributes) -> list[Any]:
    """Decode a workflow's input. Return an empty list if that requires a codec or a key that `client` lacks."""
    try:
        return await client.data_converter.decode(start_event.input.payloads)
    except KeyError, RuntimeError, ValueError, DecryptionError:
        return []


async def get_task_owner(client: Client, task_id: str) -> tuple[str | None, str | None] | None:
    """Return the tenant and user in a task's input, or None for a member, another workflow or an unreadable input."""
    start_event = await fetch_start_event(client.get_workflow_handle(task_id))
    if start_event.workflow_type.name != "AgentTask":
        return None
    match await decode_arguments(client, start_event):
        case [_, {"link": _}]:  # A team member.
            return None
        case [dict(task_input), *_]:
            return task_input.get("tenant"), task_input.get("user")
        case [str(), *_]:  # The input is only a goal.
            return None, None
    return None


async def list_activity_workflows(client: Client, call_keys: Sequence[str]) -> AsyncIterator[WorkflowExecution]:
    """Yield the `AgentActivity` runs that executed users' Temporal activities for the tool calls in `call_keys`."""
    if not call_keys:
        return
    activity_workflows = await client.count_workflows("WorkflowType = 'AgentActivity'")
    if not activity_workflows.count:
        return
    for key_batch in batched(call_keys, _MAX_IDS_PER_QUERY, strict=False):
        quoted_ids = ", ".join(repr(make_activity_tool_id(key)) for key in key_batch)
        async for execution in client.list_workflows(f"WorkflowId IN ({quoted_ids})"):
            yield execution


async def get_history_retention(client: Client) -> timedelta:
    """Return how long the namespace keeps the history of a closed workflow."""
    namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    return namespace.config.workflow_execution_retention_ttl.ToTimedelta()


async def has_worker(client: Client, task_queue: str) -> bool:
    """Return whether a worker has polled `task_queue` in the last few minutes."""
    request = DescribeTaskQueueRequest(namespace=client.namespace, task_queue=TaskQueue(name=task_queue))
    response = await client.workflow_service.describe_task_queue(request)
    return bool(response.pollers)
