"""The last stage of a tool call: `after_tool` middleware.

The ledger withholds a call's result or error from models and events until this stage has released it.
"""

from contextlib import suppress
from typing import Any

from perdure.app.middleware import ToolCall
from perdure.app.results import serialize_result
from perdure.core.errors import Denied
from perdure.core.hooks.calling import HookError
from perdure.core.payloads.files import find_file_references
from perdure.core.utils.text import to_text
from perdure.runtime import middleware
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import CallAction, UndoAction
from perdure.store.task_files import TaskFileStore
from perdure.tools.invocation import CallRefusedError, Invocation, create_error_output
from perdure.tools.validation import ActivityAttempt, WorkerMismatchError, validate_recorded_call


async def filter_result(
    runtime: Runtime, attempt: ActivityAttempt, row: CallAction, call: Invocation | None
) -> CallAction:
    """Pass a withheld result or error through middleware, and return the row as models and events will see it."""
    if not row.awaits_middleware:
        return row

    task = await runtime.get_task(row.task)
    if call is None:
        # If the deployed tool cannot validate the arguments, middleware receives them as JSON.
        with suppress(CallRefusedError, HookError, WorkerMismatchError):
            call = await validate_recorded_call(runtime, row, attempt)
    arguments = call.arguments if call else row.input
    has_failed = row.status != "succeeded"
    tool_call = ToolCall(row.name, arguments, row.effect, undo=isinstance(row, UndoAction), failed=has_failed)

    if has_failed:
        return await _release_error(runtime, task, row, tool_call)
    return await _release_result(runtime, task, row, tool_call)


async def _release_result(runtime: Runtime, task: RunningTask, row: CallAction, tool_call: ToolCall) -> CallAction:
    """Record the filtered result, and release the files that it still refers to."""
    try:
        output = serialize_result(await _run_after_tool_hooks(runtime, task, row, tool_call, row.raw))
    except (Denied, HookError) as error:
        reason = middleware.get_denial_reason(error) if isinstance(error, Denied) else str(error)
        is_read = row.effect == "read"  # A write has taken effect, so it stays `succeeded` without its result.
        summary = "The result is withheld" if is_read else "The call took effect, but its result is withheld"
        error_output = create_error_output("withheld", f"{summary}: {reason}")
        return await runtime.call_states.release_result(row, error_output, failed=is_read)

    file_ids = [file.id for file in (*find_file_references(output), *row.enclosed_files)]
    if file_ids:
        await TaskFileStore(runtime.database, task.record).release_files(file_ids)
    return await runtime.call_states.release_result(row, output)


async def _release_error(runtime: Runtime, task: RunningTask, row: CallAction, tool_call: ToolCall) -> CallAction:
    """Record the filtered error. Middleware can change its text, but not its kind or the call's status."""
    text_field = "cause" if row.status == "unknown" else "message"
    error_output = create_error_output(row.output["error"], row.output.get(text_field, ""))
    try:
        filtered_error = await _run_after_tool_hooks(runtime, task, row, tool_call, error_output)
        message = filtered_error.get("message", "") if isinstance(filtered_error, dict) else filtered_error
        text = to_text(serialize_result(message))
    except Denied as denial:
        text = f"The error is withheld: {middleware.get_denial_reason(denial)}"
    except HookError:  # Its description is omitted, because it could quote the unfiltered error.
        text = "The error is withheld, because middleware failed on it."

    output = {name: value for name, value in row.output.items() if name != "first_cause"}
    output[text_field] = text
    return await runtime.call_states.release_error(row, output)


async def _run_after_tool_hooks(
    runtime: Runtime, task: RunningTask, row: CallAction, tool_call: ToolCall, result: Any
) -> Any:
    for hook in await middleware.get_middleware_hooks(runtime, task, "after_tool"):
        return_value, mutated_result = await middleware.call_middleware_hook(
            runtime, task, row.key, hook, tool_call, result
        )
        result = mutated_result if return_value is None else return_value
    return result
