"""The wrapper around every activity: payload decoding, error classification and the task's context."""

import json
import random
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.activities import forks
from perdure.activities.cancellation import RunningActivities
from perdure.core.errors import AgentDisabledError, PerdureError, TaskUndoneError, UnavailableError
from perdure.core.logging import log
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.operations import Operation
from perdure.core.payloads.steps import (
    AnswerCheckRequest,
    ModelCallRequest,
    Step,
    StrategyMethodRequest,
    ToolCallRequest,
)
from perdure.core.payloads.task import FinishTaskRequest
from perdure.core.prompts import override_prompts
from perdure.core.utils.text import compute_digest, describe_error, format_traceback, replace_surrogates
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.errors import ModelCallFailedError
from perdure.store.action_metadata import NoteMetadata
from perdure.store.actions import NoteAction

type ActivityHandler[In: PayloadModel, Out: PayloadModel] = Callable[[Runtime, In], Awaitable[Out]]

# An unexpected error may be transient, so it is retried, up to this many attempts.
_UNEXPECTED_ERROR_ATTEMPTS = 5
_MAX_RESULT_BYTES = 2_000_000
_STEPS_WITHOUT_FAILURE_ROW = (ModelCallRequest, AnswerCheckRequest, StrategyMethodRequest)


def define_activity[In: PayloadModel, Out: PayloadModel](
    operation: Operation[In, Out],
    handler: Callable[[In], Awaitable[Out]],
    running_activities: RunningActivities,
    on_unexpected_error: Callable[[Exception], None] = lambda error: None,
) -> Callable[[Any], Awaitable[Any]]:
    """Make `handler` a Temporal activity, whose errors tell Temporal whether and when to retry it."""

    # Payloads are plain JSON, so they suit whichever data converter the user's worker has.
    # An activity that 0.2.0 scheduled has a second argument, which is ignored.
    @activity.defn(name=operation.name)
    async def run_activity(payload: Any, _format: Any = None) -> Any:
        info = activity.info()
        try:
            async with running_activities.track_current_activity():
                result = (await handler(operation.input_type.model_validate(payload))).to_payload()
            # Temporal would refuse a larger result, and retry the activity indefinitely.
            if (size := len(json.dumps(result))) > _MAX_RESULT_BYTES:
                raise PerdureError(
                    f"The result of {operation.name} is {size:,} bytes; the limit is {_MAX_RESULT_BYTES:,}. "
                    "Lower max_tokens."
                )
            return result
        except UnavailableError as error:
            backoff = min(0.5 * 2 ** min(info.attempt - 1, 10), 30) * random.uniform(0.8, 1.2)
            delay = timedelta(seconds=error.retry_after or backoff)
            raise _create_application_error(error, str(error), next_retry_delay=delay) from None
        except PerdureError as error:
            raise _create_application_error(error, str(error), non_retryable=True) from None
        except Exception as error:
            log.exception("activity failed", task_id=info.workflow_id, activity=operation.name)
            on_unexpected_error(error)
            has_attempt_limit = info.retry_policy and info.retry_policy.maximum_attempts
            is_last_attempt = info.attempt >= _UNEXPECTED_ERROR_ATTEMPTS and not has_attempt_limit
            raise _create_application_error(error, describe_error(error), non_retryable=is_last_attempt) from None

    return run_activity


def bind_to_task[In: PayloadModel, Out: PayloadModel](
    operation: Operation[In, Out], handler: ActivityHandler[In, Out]
) -> ActivityHandler[In, Out]:
    """Run `handler` for the task that its request names, with that task's prompts, log fields and trace."""

    async def run_in_task_context(runtime: Runtime, request: In) -> Out:
        if not (key := getattr(request, "task", None)):
            return await handler(runtime, request)
        task = await runtime.get_task(key)
        await runtime.telemetry.bind_task(task, request if isinstance(request, Step) else None)
        if task.trial and isinstance(request, Step):
            await forks.reuse_original_step(runtime, task, request)
            request.first_run_suffix = ""
        try:
            if _resumes_work(request):
                await _refuse_if_undone(runtime, task, activity.info().workflow_run_id)
            with override_prompts(task.definition.get_prompt_overrides(task.record.agent)):
                return await handler(runtime, request)
        except PerdureError as error:
            if isinstance(request, _STEPS_WITHOUT_FAILURE_ROW) and not isinstance(error, UnavailableError):
                await _record_error(runtime, task, request, operation.name, error)
            raise

    return run_in_task_context


def may_be_recorded(step: Step) -> bool:
    """Whether `step` could be in the ledger already, which is possible after a retry or a reset, and in a fork.

    Otherwise the activity need not read the ledger first.
    """
    info = activity.info()
    return (
        info.attempt > 1
        or not step.first_run_suffix
        or not (info.workflow_run_id or "").endswith(step.first_run_suffix)
    )


def _create_application_error(error: Exception, message: str, **options: Any) -> ApplicationError:
    """Convert `error` for Temporal. It is marked benign, or the SDK would log it again with a useless traceback."""
    error_type = error.failure_type if isinstance(error, AgentDisabledError | TaskUndoneError) else type(error).__name__
    details = error.details if isinstance(error, ModelCallFailedError) else ()
    category = ApplicationErrorCategory.BENIGN
    return ApplicationError(redact_secrets(message), *details, type=error_type, category=category, **options)


async def _record_error(runtime: Runtime, task: RunningTask, step: Step, operation: str, error: Exception) -> None:
    """Record the error of a failed step, for `perdure show`. A model call that fails has no row of its own."""
    if not await runtime.tasks.get_task(task.record.key):  # its user has been forgotten
        return
    note = task.create_action(
        NoteAction,
        step,
        name="error",
        status="failed",
        input={"step": operation},
        output=replace_surrogates(str(error)),
    )
    note.key = compute_digest(step.key, "error", note.output)
    note.add_metadata(NoteMetadata(traceback=format_traceback(error)))
    await runtime.ledger.record_action(note)


async def _refuse_if_undone(runtime: Runtime, task: RunningTask, run_id: str | None) -> None:
    """Raise `TaskUndoneError` if the task's side effects were undone.

    Each run is checked only once, since nothing is undone while it is running.
    """
    if task.undo_checked_run_id != run_id and await runtime.call_states.has_been_undone(task.record):
        raise TaskUndoneError(
            "This task's side effects were undone, so it cannot go on from them. Start a new task instead of "
            "resetting or retrying this one."
        )
    task.undo_checked_run_id = run_id


def _resumes_work(request: PayloadModel) -> bool:
    """Whether `request` continues a task after a reset or a retry, and is not an undo, a repair or a post-task job."""
    match request:
        case ModelCallRequest(job=None) | ToolCallRequest(operation="call", is_closing=False):
            return may_be_recorded(request)
        case FinishTaskRequest(resumed=True, undo=None):
            return request.outcome.status not in ("failed", "cancelled")
    return False
