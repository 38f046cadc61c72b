"""Checks that run on each tool when its app is loaded, so that a mistake fails at startup instead of during a task."""

import sys
from typing import Any

from perdure.app.file import schema_contains_file
from perdure.app.pickling import pickle_value
from perdure.app.tool import AnyTool
from perdure.core.errors import InvalidValueError
from perdure.core.hooks.calling import Hook, bind_hook
from perdure.core.hooks.context import ToolContext
from perdure.core.utils.text import describe_error, format_nearest_names
from perdure.core.utils.validation import get_signature

# The positional parameters that each hook receives after `ctx`, before the call's arguments.
_POSITIONAL_PARAMETERS_BY_HOOK = {
    "approval": (),
    "lock": (),
    "reconcile": (),
    "undo": ("result",),
    "poll": ("reference",),
}


def validate_tool(tool: AnyTool) -> None:
    """Check the options of `tool` against its signature.

    Raises:
        InvalidValueError: If the tool or one of its hooks could not be called at run time.
    """
    if tool.options.process:
        _validate_process_support(tool)
    if tool.activity_name and schema_contains_file([tool.signature.schema, tool.signature.returns]):
        raise InvalidValueError(
            f"Tool {tool.name!r} is a Temporal activity, so its files would be copied into Temporal's history. "
            "Make it a plain function, with a task_queue if it must run on other workers."
        )

    argument_names = list(tool.signature.schema.get("properties", ()))
    for name in tool.options.once_per:
        if name not in argument_names:
            raise InvalidValueError(
                f"The once_per of tool {tool.name!r} names {name!r}, which is not one of its arguments: "
                f"{format_nearest_names(name, argument_names)}.",
                "once_per",
            )

    for hook_name in _POSITIONAL_PARAMETERS_BY_HOOK:
        hook = getattr(tool.options, hook_name)
        if callable(hook):
            _validate_hook(hook, hook_name, tool.name, argument_names)


def _validate_hook(hook: Hook, hook_name: str, tool_name: str, argument_names: list[str]) -> None:
    """Bind dummy arguments to `hook`, to check that every required parameter will receive a value."""
    positional_names = _POSITIONAL_PARAMETERS_BY_HOOK[hook_name]
    bound_hook: Any = bind_hook(hook, ToolContext(), *positional_names, **dict.fromkeys(argument_names))
    try:
        get_signature(hook).bind(*bound_hook.args, **bound_hook.keywords)
    except TypeError as error:
        allowed_parameters = ", ".join([*positional_names, *argument_names]) or "nothing"
        raise InvalidValueError(
            f"The {hook_name} function of tool {tool_name!r} cannot be called: {error}. "
            f"After an optional ctx it may take: {allowed_parameters}.",
            hook_name,
        ) from None


def _validate_process_support(tool: AnyTool) -> None:
    if sys.platform == "win32":
        message = f"Tool {tool.name!r} has process=True, which needs Linux or macOS. Use a task_queue."
        raise InvalidValueError(message, "process")
    try:
        pickle_value(tool.function)
    except Exception as error:
        raise InvalidValueError(
            f"Tool {tool.name!r} cannot be sent to a separate process: {describe_error(error)}. "
            "Make it a function at module level, or a method of an object that can be pickled.",
            "process",
        ) from None
