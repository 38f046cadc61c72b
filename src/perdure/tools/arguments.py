"""Converts the JSON arguments that a model or a plan wrote to the Python values that a tool receives.

The steps are: substitute a plan's references to earlier results, restore masked secrets, add default values, adapt the
arguments of an older version, and validate them against the tool's signature.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from perdure.app.definition import ToolSpec
from perdure.app.file import provide_files
from perdure.app.mcp.content import get_structured_content
from perdure.app.signature import InvalidArgumentsError
from perdure.app.tool import AnyTool
from perdure.core.errors import UnavailableError
from perdure.core.hooks.calling import HookError, call_hook, describe_user_error
from perdure.core.masking.placeholders import InvalidPlaceholderError
from perdure.core.payloads.names import STEP_REFERENCE
from perdure.core.payloads.steps import DirectToolCall
from perdure.core.utils.concurrency import run_in_thread_if_long
from perdure.core.utils.text import format_nearest_names, sanitize_json, to_text
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import CallAction, UndoAction
from perdure.tools import files
from perdure.tools.builtin.base import ask_coordinator, is_builtin
from perdure.tools.invocation import CallRefusedError
from perdure.tools.versions import drop_newer_defaults

CORRECTION_ADVICE = " Correct the call."


async def validate_arguments(
    runtime: Runtime,
    task: RunningTask,
    direct_call: DirectToolCall | None,
    action: CallAction,
    spec: ToolSpec,
    tool: AnyTool,
) -> tuple[dict[str, Any], bool]:
    """Return the keyword arguments for `tool`, and whether a masked secret was restored in them.

    This also sets `action.input` to the JSON arguments with their references, secrets and defaults filled in.

    Raises:
        CallRefusedError: The arguments are invalid, or contain a placeholder that cannot be restored.
        HookError: A validator or an `adapt` hook of the app raised an exception.
    """
    try:
        arguments, has_secrets = await _expand_arguments(runtime, task, direct_call, action, tool)
        action.input = add_pinned_defaults(spec, arguments)

        arguments = drop_newer_defaults(tool, action.version or spec.version, spec, action.input)
        if action.version != tool.options.version and tool.options.adapt:
            tool_context = runtime.create_tool_context(task.record, action.key)
            arguments = await call_hook(tool.options.adapt, tool_context, dict(arguments), version=action.version)

        with provide_files(await files.load_referenced_files(runtime, task, tool, arguments)):
            return tool.signature.validate_arguments(arguments), has_secrets
    except InvalidArgumentsError as error:
        schema = spec.parameters if action.version == tool.options.version else tool.signature.schema
        raise CallRefusedError("invalid_arguments", f"{error}.{CORRECTION_ADVICE}", parameters=schema) from None
    except InvalidPlaceholderError as error:
        raise CallRefusedError("masked_value", f"The call was not run. {error}.") from None
    except UnavailableError:  # for example a missing encryption key, which another worker may have
        raise
    except Exception as error:
        raise HookError(f"The arguments of {action.name} could not be read: {describe_user_error(error)}") from None


def add_pinned_defaults(spec: ToolSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults that the model was shown, so that they are stored and approved with the call."""
    defaults = {}
    for name, schema in spec.parameters.get("properties", {}).items():
        if name not in arguments and isinstance(schema, dict) and schema.get("default") is not None:
            defaults[name] = schema["default"]
    return arguments | defaults


def substitute_references(value: Any, results: Mapping[str, Any]) -> Any:
    """Replace each "$name" or "$name.field.0" in a JSON value with that result, or with that part of it.

    A string that is exactly one reference becomes the referenced value. A reference within a longer string becomes the
    value's text. A "$name" that is not in `results` is left unchanged.

    Raises:
        InvalidArgumentsError: A reference names a field that its result does not have.
    """

    def format_reference(reference: re.Match[str]) -> str:
        return to_text(_get_referenced_value(reference, results)) if reference[1] in results else reference[0]

    match value:
        case dict():
            return {name: substitute_references(item, results) for name, item in value.items()}
        case list():
            return [substitute_references(item, results) for item in value]
        case str():
            reference = STEP_REFERENCE.fullmatch(value)
            if reference and reference[1] in results:
                return _get_referenced_value(reference, results)
            return STEP_REFERENCE.sub(format_reference, value)
    return value


def _get_referenced_value(reference: re.Match[str], results: Mapping[str, Any]) -> Any:
    """Follow the dotted path of `reference` through objects, lists, and strings that contain JSON."""
    value = results[reference[1]]
    for field_name in reference[2].split(".")[1:]:
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = sanitize_json(json.loads(value))
        if isinstance(value, dict) and field_name not in value:
            value = get_structured_content(value)  # An MCP result that also has text nests its fields one level deeper.
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}

        if not isinstance(value, dict) or field_name not in value:
            suggestions = format_nearest_names(field_name, value) if isinstance(value, dict) else "none"
            raise InvalidArgumentsError(f"{reference[0]} does not exist (the fields there: {suggestions})")
        value = value[field_name]
    return value


async def _expand_arguments(
    runtime: Runtime, task: RunningTask, direct_call: DirectToolCall | None, action: CallAction, tool: AnyTool
) -> tuple[dict[str, Any], bool]:
    """Return `action.input` with its references and placeholders replaced, and whether it had any placeholder."""
    if not isinstance(action.input, dict):
        raise InvalidArgumentsError("the arguments are not a JSON object")

    arguments = action.input
    masked_arguments = arguments
    if direct_call and arguments is direct_call.arguments:  # The arguments of a recorded call are already expanded.
        arguments, masked_arguments = await _resolve_references(runtime, task, direct_call)
    if not _receives_real_values(task, action, tool):
        return masked_arguments, False

    if action.approval or tool.options.secrets:
        # Another worker may have restored secrets for this call, and previews must mask those too.
        await runtime.placeholder_store.load_restored(task.masker)
    restored_arguments = await _restore_secrets(runtime, task, masked_arguments, tool)
    has_secrets = restored_arguments != masked_arguments
    if arguments != masked_arguments:
        # Masking converts a number to text, so take a plan's referenced values from the unmasked results.
        restored_arguments = await _restore_secrets(runtime, task, arguments, tool)
    return restored_arguments, has_secrets


async def _resolve_references(
    runtime: Runtime, task: RunningTask, direct_call: DirectToolCall
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a plan step's arguments with the earlier results substituted: unmasked, and masked.

    Each result is masked as a whole, because the label that identifies a secret is outside the referenced field.
    """
    actions = await runtime.ledger.get_actions(direct_call.outputs.values())
    results = {name: actions[key].output for name, key in direct_call.outputs.items()}
    arguments = substitute_references(direct_call.arguments, results)
    if arguments == direct_call.arguments or not task.masking.enabled:
        return arguments, arguments

    await runtime.placeholder_store.load_restored(task.masker)
    result_size = sum(len(action.text) for action in actions.values())
    masked_values = await run_in_thread_if_long(result_size, partial(task.masker.mask_value, list(results.values())))
    await runtime.placeholder_store.save_placeholders(task.masker, task.record)
    masked_results = dict(zip(results, masked_values, strict=True))
    return arguments, substitute_references(direct_call.arguments, masked_results)


def _receives_real_values(task: RunningTask, action: CallAction, tool: AnyTool) -> bool:
    """Return whether placeholders are restored. Arguments that go to a memory or to another model keep theirs."""
    if tool is ask_coordinator or is_builtin(tool) or isinstance(action, UndoAction):
        return False
    return any(task.definition.get_masking(agent_name).enabled for agent_name in task.definition.agents)


async def _restore_secrets(
    runtime: Runtime, task: RunningTask, arguments: dict[str, Any], tool: AnyTool
) -> dict[str, Any]:
    # A recorded evaluation case has `[card number]` in place of the number, including in the calls that it expects.
    skips_writes = task.trial is not None and task.trial.writes == "skip"
    restored_arguments: dict[str, Any] = await runtime.placeholder_store.restore_secrets(
        task.masker, arguments, allow_certain=tool.options.secrets, allow_untagged=skips_writes
    )
    return restored_arguments
