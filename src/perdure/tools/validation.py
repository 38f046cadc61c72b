"""The first two stages of a tool call: resolve the tool's code, and validate the arguments."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from perdure.app.definition import ToolSpec
from perdure.app.file import provide_files
from perdure.app.tool import AnyTool
from perdure.core.hooks.calling import bind_hook, is_async
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.base import Effect
from perdure.core.payloads.steps import ToolCallRequest
from perdure.core.utils.text import format_nearest_names
from perdure.runtime.middleware import get_middleware_hooks
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.action_metadata import CallMetadata
from perdure.store.actions import CallAction, ToolAction, UndoAction
from perdure.store.states import MiddlewareState
from perdure.tools import catalog, files
from perdure.tools.arguments import validate_arguments
from perdure.tools.builtin.base import BuiltinToolDeps, is_builtin
from perdure.tools.execution import activity_tool, workflow_calls
from perdure.tools.invocation import CallRefusedError, Invocation
from perdure.tools.versions import describe_version_mismatch


@dataclass(frozen=True)
class ActivityAttempt:
    """The current attempt of a Temporal activity, for code that does not import Temporal."""

    workflow_id: str
    run_id: str
    task_queue: str
    number: int
    # False only if no earlier attempt or run can have recorded this step.
    may_have_run: bool
    # Withdraws the request with the given id. Called when a result arrives after a person may have been asked about it.
    on_late_result: Callable[[str], Awaitable[None]]
    # Called before a call in a conversation starts. Returns the unsettled equal writes of other turns.
    acquire_turn: Callable[[RunningTask, CallAction], Awaitable[list[ToolAction]]]


class WorkerMismatchError(Exception):
    """The call must wait for a worker with a different version of the app. The message gives the reason."""


@dataclass(frozen=True)
class CallContext:
    """The worker, task, workflow step and activity attempt in which one tool call runs."""

    runtime: Runtime
    task: RunningTask
    step: ToolCallRequest
    attempt: ActivityAttempt
    source: CallAction | None = None  # the call that this one undoes or retries

    @property
    def skips_writes(self) -> bool:
        """Whether the task is an evaluation or a fork that runs no writes and asks no person."""
        trial = self.task.trial
        return trial is not None and trial.writes == "skip"


async def resolve_tool(context: CallContext, action: CallAction) -> tuple[ToolSpec, AnyTool]:
    """Find the tool that `action` names, as the task pinned it and as it is deployed.

    Raises:
        CallRefusedError: The task was never offered the tool, or the tool is no longer deployed.
        WorkerMismatchError: The call needs a worker with a different version of the tool.
    """
    runtime = context.runtime
    task = context.task
    name = action.name

    spec = catalog.get_pinned_spec(task, name)
    if spec is None:
        suggestions = format_nearest_names(name, task.permitted_tools)
        raise CallRefusedError("unknown_tool", f"There is no tool {name!r}. The tools are: {suggestions}.")
    if not task.has_permission(spec.permission):
        raise CallRefusedError("denied", f"This task has no permission to use {name}.")

    tool = await catalog.find_task_tool(runtime, task, name)
    if tool is None:
        if await runtime.lease.is_served_by_other_worker(context.attempt.task_queue, task.record.agent, name):
            raise WorkerMismatchError(f"Only another worker has the tool {name}.")
    else:
        arguments = action.input if isinstance(action.input, dict) else {}
        if mismatch := describe_version_mismatch(tool, action.version or spec.version, spec, arguments):
            raise WorkerMismatchError(mismatch)

    if tool is None or (isinstance(action, UndoAction) and not tool.options.undo):
        raise CallRefusedError("unavailable", f"The tool {name} no longer exists. Find another way.")
    return spec, tool


async def validate_call(context: CallContext, spec: ToolSpec, tool: AnyTool, action: CallAction) -> Invocation:
    """Validate the arguments of `action`, and bind them to `tool`.

    This also completes `action`, which is not yet recorded, with its effect, its version and its default arguments.

    Raises:
        CallRefusedError: The arguments are invalid.
        HookError: A validator or an `adapt` hook of the app raised an exception.
    """
    runtime = context.runtime
    task = context.task
    action.effect = _get_stricter_effect(spec.effect, tool.options.effect)
    has_result_hooks = bool(await get_middleware_hooks(runtime, task, "after_tool"))
    action.middleware_state = MiddlewareState.PENDING if has_result_hooks else MiddlewareState.NOT_REQUIRED
    arguments, has_secret_arguments = await validate_arguments(runtime, task, context.step.direct, action, spec, tool)

    timeout = tool.options.timeout
    if action.effect == "read":  # The task's time budget can shorten a read, but never interrupts a write.
        timeout = min(timeout, context.step.seconds or math.inf)
    call = Invocation(
        runtime=runtime,
        tool=tool,
        action=action,
        ctx=_create_tool_context(context, tool, action),
        arguments=arguments,
        bind_function=partial(tool.bind_arguments, arguments=arguments),
        is_async=tool.is_async or bool(tool.options.process),
        reconcile=tool.options.reconcile,
        timeout=timeout,
        workflow_id=context.attempt.workflow_id,
        has_secret_arguments=has_secret_arguments,
    )
    if isinstance(action, UndoAction):
        await _bind_undo_hook(context, call)
    elif tool.activity_name:
        activity_tool.bind_to_activity(call)
    _add_tool_metadata(action, spec, tool)
    return call


async def resolve_and_validate(context: CallContext, action: CallAction) -> Invocation:
    """Run the first two stages, for a call that has already been authorized."""
    spec, tool = await resolve_tool(context, action)
    return await validate_call(context, spec, tool, action)


async def validate_recorded_call(runtime: Runtime, row: CallAction, attempt: ActivityAttempt) -> Invocation:
    """Resolve and validate the call in `row` outside the step that makes it, as a poll must. It is not authorized."""
    step = ToolCallRequest(task=row.task, key=row.key, path=row.path)
    context = CallContext(runtime, await runtime.get_task(row.task), step, attempt)
    return await resolve_and_validate(context, replace(row, version=row.arguments_version))


def _create_tool_context(context: CallContext, tool: AnyTool, action: CallAction) -> ToolContext:
    tool_context = context.runtime.create_tool_context(context.task.record, action.key)
    tool_context = replace(tool_context, approved_by=action.approvals.approved_by)
    if is_builtin(tool):
        return replace(tool_context, deps=BuiltinToolDeps(runtime=context.runtime, task=context.task, call=action))
    return tool_context


def _add_tool_metadata(action: CallAction, spec: ToolSpec, tool: AnyTool) -> None:
    """Store in `action` what readers of the ledger need to know about the tool without having its code."""
    if isinstance(action, ToolAction) and isinstance(tool.options.condense, tuple):
        action.add_metadata(CallMetadata(key_fields=list(tool.options.condense)))
    if spec.agent:
        workflow_calls.mark_agent_call(action)
    if action.version != tool.options.version:
        action.add_metadata(CallMetadata(arguments_version=action.version))
        action.version = tool.options.version


async def _bind_undo_hook(context: CallContext, call: Invocation) -> None:
    """Make `call` run its tool's `undo` hook on the result of the original call."""
    undo_hook = call.tool.options.undo
    assert undo_hook
    runtime = context.runtime
    original_call = context.source or await runtime.ledger.require_action(call.action.parent or "", CallAction)
    result_files = await files.load_referenced_files(
        runtime, context.task, call.tool, original_call.result, for_undo=True
    )
    with provide_files(result_files):
        result = call.tool.signature.restore_result(original_call.result)

    call.bind_function = lambda tool_context: bind_hook(undo_hook, tool_context, result, **call.arguments)
    call.is_async = is_async(undo_hook)
    call.reconcile = None


def _get_stricter_effect(pinned_effect: Effect, deployed_effect: Effect) -> Effect:
    """Return the effect that is safe for both versions of a tool. Only the deployed code can be transactional."""
    if deployed_effect == "transactional":
        return "transactional"
    effects = {pinned_effect, deployed_effect}
    if effects & {"once", "transactional"}:
        return "once"
    return "idempotent" if "idempotent" in effects else "read"
