"""Running activities and branches so that a cancellation is never lost, and leaves none of them running."""

import asyncio
import sys
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError, WorkflowAlreadyStartedError

from perdure.core.payloads.base import EmptyPayload, PayloadModel
from perdure.core.payloads.names import FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS, HEARTBEAT_TIMEOUT_SECONDS
from perdure.core.payloads.operations import INTERRUPT_ACTIVITIES, Operation
from perdure.core.utils.text import format_ui_label
from perdure.workflows import versioning

# Activities enforce their own timeouts, so Temporal's is long.
_TIMEOUT = timedelta(days=7)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=10), backoff_coefficient=1.5)
_LOCAL_TIMEOUT = timedelta(seconds=60)
_LOCAL_RETRY = RetryPolicy(maximum_attempts=1)


class SuspendError(Exception):
    """Raised at a checkpoint, to unwind a strategy before continue-as-new."""


async def schedule[In: PayloadModel, Out: PayloadModel](
    operation: Operation[In, Out],
    request: In,
    summary: str,
    *,
    local: bool = False,
    task_queue: str | None = None,
    drain: bool = False,
    retry: RetryPolicy = _RETRY,
    priority: Priority = Priority.default,
) -> Out:
    """Run an activity. A local one that fails is run again as an ordinary one, which any worker can take.

    With `drain`, a cancellation waits until the activity has really stopped.
    """
    # Evaluated before any command: a history of format 2 has its patch marker before its first activity.
    interrupt = versioning.interrupts_cancelled_activities()
    payload = request.to_payload()
    summary = format_ui_label(summary, markdown=False)
    if local:
        try:
            result = await _await_cancellable(
                workflow.execute_local_activity(
                    operation.name,
                    payload,
                    start_to_close_timeout=_LOCAL_TIMEOUT,
                    retry_policy=_LOCAL_RETRY,
                    summary=summary,
                )
            )
            return operation.result_type.model_validate(result)
        except (ActivityError, ApplicationError) as error:
            if getattr(error.cause or error, "non_retryable", False):
                raise
    on_cancel = workflow.ActivityCancellationType
    heartbeat_seconds = HEARTBEAT_TIMEOUT_SECONDS if interrupt else FORMAT_1_HEARTBEAT_TIMEOUT_SECONDS
    result = await _await_cancellable(
        workflow.execute_activity(
            operation.name,
            payload,
            task_queue=task_queue,
            start_to_close_timeout=_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=heartbeat_seconds),
            retry_policy=retry,
            cancellation_type=on_cancel.WAIT_CANCELLATION_COMPLETED if drain else on_cancel.TRY_CANCEL,
            summary=summary,
            priority=priority,
        ),
        interrupt=interrupt,
    )
    return operation.result_type.model_validate(result)


async def signal(workflow_id: str, name: str, argument: Any) -> None:
    """Signal another workflow of the tree, which may have ended meanwhile."""

    async def send_signal() -> None:
        with suppress(FailureError):
            await workflow.get_external_workflow_handle(workflow_id).signal(name, argument)

    # The SDK would drop a cancellation that comes meanwhile, and whoever waits for it would wait for ever.
    await (run_shielded(send_signal()) if versioning.shields_signals_from_cancellation() else send_signal())


def get_root_cause(error: BaseException) -> BaseException:
    """Return the last error in the `cause` chain of `error`."""
    while cause := getattr(error, "cause", None):
        error = cause
    return error


def get_failure_reason(error: FailureError) -> str:
    """Return the message of the root cause of `error`."""
    return str(getattr(get_root_cause(error), "message", error)) or "It was stopped."


async def start_child(kind: str, **options: Any) -> workflow.ChildWorkflowHandle[Any, Any]:
    """Start a child workflow of the type `kind`. If its id is in use, retry every second."""
    while True:
        try:
            return await workflow.start_child_workflow(kind, **options)
        # The run before a reset left a child with this id, which is about to be terminated.
        except WorkflowAlreadyStartedError:
            await workflow.sleep(1)


async def gather[T](branches: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run branches concurrently, and return their results in order.

    If a branch fails, the others are cancelled. If a branch raises `SuspendError`, the others continue until they end
    or reach a checkpoint too.
    """
    coroutines = list(branches)
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]

    def list_errors() -> list[BaseException]:
        exceptions = (task.exception() for task in tasks if task.done() and not task.cancelled())
        return [error for error in exceptions if error and not isinstance(error, SuspendError)]

    try:
        while (unfinished_tasks := [task for task in tasks if not task.done()]) and not list_errors():
            await workflow.wait(unfinished_tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        await stop(*tasks)
    for error in list_errors():
        raise error
    return [task.result() for task in tasks]


async def stop(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks, and wait for them to clean up."""
    if isinstance(sys.exception(), GeneratorExit):  # the workflow is being garbage-collected after a shutdown
        return
    if unfinished_tasks := [task for task in tasks if task.cancel()]:
        await run_shielded(asyncio.gather(*unfinished_tasks, return_exceptions=True))


async def run_shielded[T](awaitable: Awaitable[T]) -> T:
    """Complete `awaitable` even if cancelled meanwhile. The cancellation is raised afterwards."""
    task = asyncio.ensure_future(awaitable)
    cancelled = None
    while not task.done():
        try:
            await workflow.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()


async def run_ignoring_cancellation[T](awaitable: Awaitable[T]) -> T:
    """Finish `awaitable`, and ignore any cancellation meanwhile."""
    task = asyncio.ensure_future(awaitable)
    with suppress(asyncio.CancelledError):
        await run_shielded(task)
    return task.result()


async def _await_cancellable[T](awaitable: Awaitable[T], *, interrupt: bool = False) -> T:
    """Await an activity, and raise `CancelledError` if cancelled meanwhile.

    The SDK would turn the cancellation into the activity's error, or drop it if the activity finished first.

    With `interrupt`, the activity's worker is told of the cancellation. Temporal tells it only at its next heartbeat.
    """
    task = asyncio.ensure_future(awaitable)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if interrupt and not task.done():
            stop_task = asyncio.create_task(stop(task))  # raises if the workflow is only leaving the worker's cache
            await run_shielded(asyncio.gather(stop_task, _interrupt_activities()))
        else:
            await stop(task)
        raise


async def _interrupt_activities() -> None:
    with suppress(FailureError):  # the next heartbeat will do
        await workflow.execute_local_activity(
            INTERRUPT_ACTIVITIES.name,
            EmptyPayload().to_payload(),
            start_to_close_timeout=_LOCAL_TIMEOUT,
            retry_policy=_LOCAL_RETRY,
            summary="Tell the worker to stop",
        )
