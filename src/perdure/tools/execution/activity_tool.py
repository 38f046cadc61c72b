"""Runs an existing Temporal activity as a tool.

Each call starts a workflow that executes the activity once. The workflow's id is derived from the call's key, so after
a crash its result can be fetched from Temporal. This package does not import Temporal, so the worker supplies the
implementation in `ACTIVITY_EXECUTOR`.
"""

import re
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import pydantic
import pydantic_core

from perdure.app.results import Deferred, serialize_result, to_jsonable
from perdure.core.errors import ToolError
from perdure.core.hooks.calling import HookError, call_hook
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.validation import get_signature
from perdure.tools.invocation import Invocation

# Temporal deletes a closed workflow after its namespace's retention period, which is never shorter than this.
_MIN_RETENTION = timedelta(hours=1)
_ANY_SERIALIZER = pydantic_core.SchemaSerializer(pydantic_core.core_schema.any_schema())


class ActivityNotFoundError(Exception):
    """Temporal has no workflow for this call."""


class ActivityNotStartedError(Exception):
    """No worker started the activity within its timeout."""


class ActivityFailedError(Exception):
    """The activity failed. `has_stopped` is False after a timeout, when its code may still be running."""

    def __init__(self, message: str, *, has_stopped: bool, non_retryable: bool = False) -> None:
        super().__init__(message)
        self.has_stopped = has_stopped
        self.non_retryable = non_retryable


class ActivityExecutor(Protocol):
    """Starts and awaits the workflows that execute activities. Each is identified by the `key` of its tool call."""

    async def start_activity(
        self, key: str, name: str, arguments: list[Any], task_queue: str | None, seconds: float, /
    ) -> None:
        """Start the activity with a timeout of `seconds`, unless it is running or has succeeded under `key`."""

    async def wait_for_result(self, key: str, /) -> Any:
        """Return the result of the newest run under `key`, or raise `ToolError` or one of this module's errors."""


ACTIVITY_EXECUTOR: ContextVar[ActivityExecutor] = ContextVar("activity_executor")


def bind_to_activity(call: Invocation) -> None:
    """Make `call` execute and reconcile through Temporal, instead of calling the tool's function directly."""
    call.bind_function = lambda tool_context: partial(_run_activity, call)
    call.is_async = True
    call.reconcile = partial(_reconcile_activity, call)


async def _run_activity(call: Invocation) -> Any:
    tool = call.tool
    assert tool.activity_name
    values = list(call.arguments.values())
    if tool.signature.takes_context:
        values.insert(0, replace(call.ctx, deps=None))
    arguments = [to_jsonable(_unwrap_secrets(value)) for value in values]

    await ACTIVITY_EXECUTOR.get().start_activity(
        call.action.key, tool.activity_name, arguments, tool.declared_options.task_queue, call.timeout
    )
    try:
        return await _wait_for_result(call)
    except ActivityNotStartedError as error:
        if call.action.effect == "once":  # With any other effect, an earlier attempt may have run.
            raise ToolError(str(error)) from None
        raise


async def _wait_for_result(call: Invocation) -> Any:
    """Return the activity's result. A `Deferred` arrives as plain JSON, so the return annotation identifies it."""
    match await ACTIVITY_EXECUTOR.get().wait_for_result(call.action.key):
        case {"reference": str(reference), **other_fields} if not other_fields and _may_return_deferred(call):
            return Deferred(reference)
        case result:
            return result


def _may_return_deferred(call: Invocation) -> bool:
    return_annotation = str(get_signature(call.tool.function).return_annotation)
    return Deferred.__name__ in re.findall(r"\w+", return_annotation)


def _unwrap_secrets(value: Any) -> Any:
    """Unwrap Pydantic's secret types in a value, which would otherwise reach the activity as asterisks."""
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        return value.get_secret_value()
    if isinstance(value, pydantic.BaseModel) or is_dataclass(value):
        return _unwrap_secrets(_ANY_SERIALIZER.to_python(value, by_alias=True))
    if isinstance(value, dict):
        return {key: _unwrap_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_unwrap_secrets(item) for item in value]
    return value


async def _reconcile_activity(call: Invocation) -> Any:
    """Return the activity's result from Temporal, or None if it had no effect.

    If Temporal cannot determine that, the tool's own `reconcile` hook is asked. Its None is accepted only if the
    activity has stopped.

    Raises:
        HookError: The outcome is unknown.
    """
    try:
        return serialize_result(await _wait_for_result(call))
    except ToolError:
        return None
    except ActivityNotStartedError as error:
        if call.action.effect == "once":
            return None
        cause = str(error)
        has_stopped = False
    except ActivityNotFoundError:
        row = await call.runtime.ledger.require_action(call.action.key)
        if get_utc_now() - row.started_at < _MIN_RETENTION:  # The workflow was never started.
            return None
        cause = "Temporal has no record of the activity, and may have deleted it"
        has_stopped = True
    except ActivityFailedError as error:
        cause = str(error)
        has_stopped = error.has_stopped

    if reconcile_hook := call.tool.options.reconcile:
        result = await call_hook(reconcile_hook, call.ctx, **call.arguments)
        if result is not None or has_stopped:
            return result
    raise HookError(cause)
