"""Calls a function of the app, which can be sync or async, and may or may not take a `ToolContext`.

This module also keeps `sys.exit` in the app's code from stopping the worker's event loop.
"""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from perdure.core.errors import Denied, PerdureError
from perdure.core.hooks.context import ToolContext
from perdure.core.utils.concurrency import run_in_daemon_thread
from perdure.core.utils.text import describe_error
from perdure.core.utils.validation import get_signature

Hook = Callable[..., Any]

HOOK_TIMEOUT_SECONDS: ContextVar[float] = ContextVar("hook_timeout_seconds", default=60)
_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.5)
# True while the app's code runs, and therefore inherited by every asyncio task that it starts.
_IN_USER_CODE: ContextVar[bool] = ContextVar("in_user_code", default=False)
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


class HookError(Exception):
    """A hook or another prerequisite of a call has failed, as opposed to the tool itself."""


def has_context_parameter(parameters: list[inspect.Parameter]) -> bool:
    """Return whether the first parameter is named `ctx` or is annotated as a `ToolContext`."""
    if not parameters:
        return False
    return parameters[0].name == "ctx" or "ToolContext" in str(parameters[0].annotation)


def is_async(function: Hook) -> bool:
    """Return whether `function` is a coroutine function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def bind_hook(hook: Hook, ctx: ToolContext, /, *args: Any, **optional_kwargs: Any) -> Hook:
    """Bind `ctx` if the hook takes it, then `args`, and then those of `optional_kwargs` that the hook declares."""
    parameters = list(get_signature(hook).parameters.values())
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters
    )
    # If nothing is passed by name, an extra required parameter can only be the context, whatever its name.
    has_extra_parameter = not optional_kwargs and required_count > len(args)
    if has_context_parameter(parameters) or has_extra_parameter:
        args = (ctx, *args)

    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return partial(hook, *args, **optional_kwargs)
    unbound_names = [parameter.name for parameter in parameters[len(args) :]]
    kwargs = {name: optional_kwargs[name] for name in unbound_names if name in optional_kwargs}
    return partial(hook, *args, **kwargs)


async def call_hook(hook: Hook, ctx: ToolContext, /, *args: Any, **optional_kwargs: Any) -> Any:
    """Call `hook` once, with the arguments that `bind_hook` selects. A sync hook runs in a thread."""
    bound_hook = bind_hook(hook, ctx, *args, **optional_kwargs)
    try:
        if is_async(hook):
            return await run_user_code(bound_hook)
        return await run_in_daemon_thread(bound_hook)
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


async def call_hook_with_retries(hook: Hook, ctx: ToolContext, /, *args: Any) -> Any:
    """Call a hook that has no tool's options, such as a check or a graph node, with a timeout and retries.

    `Denied` is not retried. Two consecutive timeouts end the retries early.

    Raises:
        PerdureError: The last attempt timed out. Any other error of the last attempt is raised unchanged.
    """
    timeout_seconds = HOOK_TIMEOUT_SECONDS.get()
    remaining_delays = list(_RETRY_DELAYS_SECONDS)
    has_just_timed_out = False
    while True:
        try:
            async with asyncio.timeout(timeout_seconds) as timeout:
                return await call_hook(hook, ctx, *args)
        except Denied:
            raise
        except Exception:
            if timeout.expired() and (has_just_timed_out or not remaining_delays):
                hook_name = getattr(hook, "__name__", "it")
                raise PerdureError(
                    f"{hook_name} gave no result within {timeout_seconds:g} s. "
                    "If it needs more, raise PERDURE_HOOK_TIMEOUT_SECONDS"
                ) from None
            if not remaining_delays:
                raise
            has_just_timed_out = timeout.expired()
        await asyncio.sleep(remaining_delays.pop(0))


async def run_user_code(function: Hook) -> Any:
    """Await an async function of the app, and mark the asyncio tasks that it starts for `install_exit_guard`."""
    token = _IN_USER_CODE.set(True)
    try:
        return await function()
    finally:
        with suppress(ValueError):  # The garbage collector is closing the coroutine, in another context.
            _IN_USER_CODE.reset(token)


def describe_user_error(error: BaseException) -> str:
    """Describe an error from the app's code, with the file and line of the app's innermost frame."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{Path(error.filename or '').name}, line {error.lineno}: SyntaxError: {error.msg}."

    message = str(error) if isinstance(error, PerdureError) else describe_error(error)
    message = message.rstrip(".")
    library_prefixes = (sys.prefix, sys.base_prefix, str(_PACKAGE_DIRECTORY), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(library_prefixes):
            return f"{Path(frame.filename).name}, line {frame.lineno}: {message}."
    return f"{message}."


def install_exit_guard(loop: asyncio.AbstractEventLoop) -> None:
    """Make `sys.exit` raise `RuntimeError` in the asyncio tasks that the app's code starts, and only in those."""
    current_factory = loop.get_task_factory()
    if not isinstance(current_factory, _ExitGuardTaskFactory):
        loop.set_task_factory(_ExitGuardTaskFactory(current_factory))


class _ExitGuardTaskFactory:
    """Guards the coroutines of the app's code, and then delegates to the loop's previous task factory."""

    def __init__(self, previous_factory: Any) -> None:
        self._previous_factory = previous_factory

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if _IN_USER_CODE.get():
            coroutine = _ExitGuardCoroutine(coroutine)
        if self._previous_factory:
            return self._previous_factory(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)


class _ExitGuardCoroutine(Coroutine[Any, Any, Any]):
    """Wraps a coroutine, and converts its `SystemExit` to a `RuntimeError`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._resume_coroutine(self._coroutine.send, value)

    def throw(self, *exception_info: Any) -> Any:
        return self._resume_coroutine(self._coroutine.throw, *exception_info)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        """Forward other attributes, because libraries such as anyio inspect a task's coroutine."""
        return getattr(self._coroutine, name)

    @staticmethod
    def _resume_coroutine(method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except SystemExit as error:
            raise RuntimeError(f"a task that it started called sys.exit({error.code!r})") from error
