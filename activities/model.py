"""The activity that calls a model. It also runs the reply's tool calls inline if they are all quick reads."""

import asyncio

from temporalio import activity

from perdure.activities import tools
from perdure.activities.wrapper import bind_to_task, may_be_recorded
from perdure.core.errors import PerdureError, TurnQueuedError, UnavailableError
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.operations import EXECUTE_TOOL_CALL
from perdure.core.payloads.steps import (
    CallOutcome,
    ModelCallRequest,
    ModelCallResult,
    ToolCallRequest,
    ToolCallSummary,
    make_call_path,
    make_step_key,
)
from perdure.memory.conversations.step_hooks import prepare_model_call
from perdure.model import call
from perdure.model.attempts import AttemptLog
from perdure.model.budget import BudgetExhausted, limit_to_unspent_budget
from perdure.runtime import team_messages
from perdure.runtime.cancellation import raise_if_cancelled
from perdure.runtime.runtime import Runtime
from perdure.store.actions import FINISHED_STATUSES

_MAX_INLINE_READS = 20


async def call_model(runtime: Runtime, request: ModelCallRequest) -> ModelCallResult:
    """Make one model call, or return its result if the ledger already has it."""
    activity_info = activity.info()
    is_resumed = may_be_recorded(request)
    elapsed_seconds = (activity_info.started_time - activity_info.scheduled_time).total_seconds()
    task = await runtime.get_task(request.task)
    attempts = AttemptLog(runtime, task, request, activity_info.attempt, elapsed_seconds)
    if is_resumed:
        await attempts.load_failed_attempts()
        if recorded_result := await call.get_recorded_result(attempts):
            return _mark_reads_as_started(recorded_result, request)
    if request.recorded_only:
        return ModelCallResult(limit="steps", usage=attempts.usage)

    limited_request = await limit_to_unspent_budget(runtime, task, request)
    if isinstance(limited_request, BudgetExhausted):
        return ModelCallResult(limit=limited_request.limit_name, usage=attempts.usage)
    request = limited_request
    attempts.request = limited_request

    try:
        turn = await prepare_model_call(runtime, task, request, resumed=is_resumed)
    except TurnQueuedError:
        return ModelCallResult(queued=True)
    if not (request.mode.purpose or request.exchanges_to_summarize):
        request.prompt_messages += await team_messages.list_unread_messages(runtime, task)

    result = await call.call_model(attempts, turn)
    if is_resumed:
        return _mark_reads_as_started(result, request)
    if request.runs_quick_reads and _has_only_quick_reads(result) and not (result.limit or task.trial):
        await raise_if_cancelled(max_staleness_seconds=1)  # The task may have been terminated during the model call.
        reads = [_run_inline_read(runtime, request, index, tool_call) for index, tool_call in enumerate(result.calls)]
        await asyncio.gather(*reads)
    return result


async def settle_model_call(runtime: Runtime, request: ModelCallRequest) -> ModelCallResult:
    """Return the usage of a model call that was cancelled, or that failed without reporting it."""
    attempts = AttemptLog(runtime, await runtime.get_task(request.task), request)
    await attempts.load_failed_attempts()
    action = await runtime.ledger.get_action(request.key)
    return ModelCallResult(usage=attempts.usage + action.usage if action else attempts.usage)


def _has_only_quick_reads(result: ModelCallResult) -> bool:
    if not 0 < len(result.calls) <= _MAX_INLINE_READS:
        return False
    return all(tool_call.is_quick and not tool_call.is_write for tool_call in result.calls)


def _mark_reads_as_started(result: ModelCallResult, request: ModelCallRequest) -> ModelCallResult:
    """An earlier attempt may have run the reply's reads, so their own activities must check the ledger first."""
    for tool_call in result.calls:
        tool_call.may_have_started = request.runs_quick_reads and not tool_call.is_write
    return result


async def _run_inline_read(runtime: Runtime, request: ModelCallRequest, index: int, tool_call: ToolCallSummary) -> None:
    """Run a quick read as its own activity would. If it has to wait, the workflow schedules it instead."""
    path = make_call_path(request.path, index)
    tool_request = ToolCallRequest(
        task=request.task,
        key=make_step_key(request.task, path, tool_call.digest),
        path=path,
        on_blocked="report",
        source=request.key,
        index=index,
        read_only=request.mode.tools == "read",
        first_run_suffix=request.first_run_suffix,
        requires_turn=request.requires_turn,
    )
    try:
        outcome = await bind_to_task(EXECUTE_TOOL_CALL, tools.execute_tool_call)(runtime, tool_request)
    except UnavailableError:
        outcome = CallOutcome(status="pending")
    except PerdureError as error:
        outcome = CallOutcome(status="failed", fatal_error=redact_secrets(str(error)))
    if outcome.status in FINISHED_STATUSES:
        tool_call.outcome = outcome
    else:
        tool_call.may_have_started = True
