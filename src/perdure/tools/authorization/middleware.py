"""The policy that runs the app's `before_tool` middleware."""

from dataclasses import asdict, replace
from typing import Any, Literal

from perdure.app.middleware import ToolCall
from perdure.app.results import to_jsonable
from perdure.core.errors import Denied
from perdure.core.hooks.calling import Hook, HookError
from perdure.core.payloads.contract import Approval
from perdure.runtime import middleware
from perdure.store.actions import MiddlewareAction, UndoAction
from perdure.tools.authorization.decisions import (
    Allow,
    Deny,
    PolicyDecision,
    PolicyRequest,
    RequireApproval,
    create_rules,
)
from perdure.tools.matching import are_values_equal

type RequestedApproval = Approval | Literal[True]


async def run_before_tool(request: PolicyRequest) -> PolicyDecision:
    """Run the `before_tool` hooks, which can deny the call, change its arguments, or require approvals."""
    hooks = await middleware.get_middleware_hooks(request.runtime, request.task, "before_tool")
    if not hooks:  # Middleware that a deployment has removed may have changed the arguments earlier.
        return Allow(arguments=_merge_arguments(request, changes={}, deleted_names=set()))

    try:
        tool_call, approvals = await _run_hooks(request, hooks)
    except Denied as denial:
        reason = middleware.get_denial_reason(denial)
        denial_row = _create_audit_row(request, reason, "failed")
        return Deny("denied", f"This call was refused: {reason}", audit_row=denial_row)

    deleted_names = request.call.arguments.keys() - tool_call.arguments.keys()
    arguments = _merge_arguments(request, _get_changed_arguments(request, tool_call), deleted_names)

    audit_row = None
    previous = request.previous
    if previous is None or request.is_edit or (arguments is not None and arguments != previous.input):
        audit_row = _create_audit_row(request, _create_audit_output(approvals, arguments), "succeeded")
    if approvals:
        return RequireApproval(create_rules(*approvals), arguments=arguments, audit_row=audit_row)
    return Allow(arguments=arguments, audit_row=audit_row)


async def _run_hooks(request: PolicyRequest, hooks: list[Hook]) -> tuple[ToolCall, list[RequestedApproval]]:
    """Return the call after all the hooks have run, and the approvals that they require.

    A hook that ran before the last change has not seen the final arguments. It runs again on those, and can then only
    deny the call or require an approval.
    """
    action = request.call.action
    tool_call = ToolCall(action.name, request.call.arguments, action.effect, undo=isinstance(action, UndoAction))
    approvals: list[RequestedApproval] = []

    last_change_index = 0
    for index, hook in enumerate(hooks):
        changed_call, hook_approvals = await _run_hook(request, hook, tool_call)
        approvals += hook_approvals
        if changed_call != tool_call:
            tool_call = changed_call
            last_change_index = index

    for hook in hooks[:last_change_index]:
        _, hook_approvals = await _run_hook(request, hook, tool_call)
        approvals += hook_approvals
    return tool_call, approvals


async def _run_hook(
    request: PolicyRequest, hook: Hook, tool_call: ToolCall
) -> tuple[ToolCall, list[RequestedApproval]]:
    """Run one hook on a copy of `tool_call`. Return the call as the hook left it, and any approval that it requires."""
    call_copy = replace(tool_call, arguments={**tool_call.arguments})
    return_value, changed_call = await middleware.call_middleware_hook(
        request.runtime, request.task, request.call.action.key, hook, call_copy
    )
    approvals: list[RequestedApproval] = []
    match return_value:
        case False:
            raise Denied
        case True | Approval():
            approvals.append(return_value)
        case ToolCall():
            changed_call = return_value
        case None:
            pass
        case _:
            expected_types = "None, an Approval or the call, or raise Denied"
            raise middleware.build_return_type_error(hook, return_value, expected_types)

    if changed_call.name != tool_call.name:
        raise HookError("before_tool can change only the arguments of a call, and not its name.")
    if tool_call.undo:  # An undo has the arguments with which its call ran, which already include any change.
        return tool_call, approvals
    return changed_call, approvals


def _get_changed_arguments(request: PolicyRequest, tool_call: ToolCall) -> dict[str, Any]:
    """Return the arguments that the hooks have added or replaced, as JSON."""
    call = request.call
    changes = {
        name: to_jsonable(value)
        for name, value in tool_call.arguments.items()
        if name not in call.arguments or value != call.arguments[name]
    }
    if not call.is_adapted:
        return changes

    # The stored arguments are those of an older version, so a changed value would go through `adapt` a second time.
    converted_names = [
        name
        for name in changes
        if not are_values_equal(call.action.input.get(name), to_jsonable(call.arguments.get(name)))
    ]
    if request.previous and not request.is_edit:
        return {name: value for name, value in changes.items() if name not in converted_names}
    if converted_names:
        raise HookError(f"before_tool changed {', '.join(converted_names)}, which the tool's adapt has converted.")
    return changes


def _merge_arguments(request: PolicyRequest, changes: dict[str, Any], deleted_names: set[str]) -> dict[str, Any] | None:
    """Return the call's JSON arguments after middleware, or None if they equal the requested ones.

    A value that an earlier evaluation replaced or deleted stays as it was approved. Otherwise a hook that adds a
    timestamp would invalidate every approval.
    """
    requested_arguments = request.call.action.input
    previous = request.previous
    if previous and not request.is_edit:
        earlier_changes = {
            name: value for name, value in previous.input.items() if (name, value) not in requested_arguments.items()
        }
        changes = changes | earlier_changes
        deleted_names = deleted_names | (requested_arguments.keys() - previous.input.keys())

    arguments = {name: value for name, value in requested_arguments.items() if name not in deleted_names} | changes
    return None if arguments == requested_arguments else arguments


def _create_audit_output(approvals: list[RequestedApproval], arguments: dict[str, Any] | None) -> dict[str, Any] | None:
    """Describe what the hooks required and changed, or return None if they did neither."""
    output: dict[str, Any] = {}
    if approvals:
        output["approvals"] = [approval is True or asdict(approval) for approval in approvals]
    if arguments is not None:
        output["arguments"] = arguments
    return output or None


def _create_audit_row(request: PolicyRequest, output: Any, status: Literal["succeeded", "failed"]) -> MiddlewareAction:
    row = middleware.create_decision_action(request.task, request.step, "before_tool", status, output)
    return replace(row, status=status, output=output)
