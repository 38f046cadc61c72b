"""A validated tool call, with the resources and hooks that its execution needs, and the format of its errors."""

import asyncio
import random
import time
from asyncio import sleep
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from perdure.app.tool import AnyTool
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, HookError, call_hook, describe_user_error, run_user_code
from perdure.core.hooks.context import ToolContext
from perdure.core.logging import log
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import describe_error, format_traceback, replace_surrogates
from perdure.runtime.cancellation import raise_if_cancelled
from perdure.runtime.runtime import Runtime
from perdure.store.action_metadata import CallMetadata
from perdure.store.actions import CallAction, ToolAction
from perdure.tools.execution import process

# Runs the tool's code once, on the event loop, in a thread or in a subprocess, and returns its result.
type ToolRunner = Callable[[], Awaitable[Any]]

_MAX_AUTHORIZATION_AGE_SECONDS = 1  # a call whose authorization is older is authorized again before it starts
_CANCELLATION_CHECK_SECONDS = 1  # a write that has waited longer first checks that its activity is not cancelled
_MAX_BACKOFF_SECONDS = 60
_MAX_BACKOFF_EXPONENT = 20
_BACKOFF_JITTER = 0.2


def create_error_output(kind: str, message: str, **details: Any) -> dict[str, Any]:
    """Build the output of a call that has no result. Every tool error reaches a model in this format."""
    return {"error": kind, "message": replace_surrogates(message), **details}


class CallRefusedError(Exception):
    """The call will not run. `output` is the error that is recorded and shown to the model."""

    def __init__(self, kind: str, message: str, **details: Any) -> None:
        self.output = create_error_output(kind, message, **details)
        super().__init__(self.output["message"])


@dataclass
class Invocation:
    """A call whose tool is resolved and whose arguments are validated."""

    runtime: Runtime
    tool: AnyTool
    # The call's ledger row, not yet recorded. Its `input` has the arguments as JSON.
    action: CallAction
    ctx: ToolContext
    # The validated arguments, as Python values.
    arguments: dict[str, Any]
    # Returns the function to run, with a context and the arguments bound: the tool, its undo hook or its activity.
    bind_function: Callable[[ToolContext], Hook]
    is_async: bool
    reconcile: Hook | None
    timeout: float
    workflow_id: str = ""
    # Whether validation replaced a placeholder in the arguments with its secret.
    has_secret_arguments: bool = False
    # The `once_per` keys to take in the transaction that claims the call.
    business_keys: Sequence[str] = ()
    # Set if the tool raised an error that is marked non-retryable, which fails the task.
    fatal_error: PerdureError | None = None
    # Evaluates the policies again, and raises unless they still allow the call.
    reauthorize: Callable[[], Awaitable[None]] | None = None
    # The monotonic time of the last authorization, or None after a write attempt has used that authorization.
    authorized_at: float | None = None

    @property
    def is_adapted(self) -> bool:
        """Whether `adapt` converted `arguments` from those of an older version, which `action.input` still has."""
        return bool(self.tool.options.adapt) and self.action.arguments_version != self.tool.options.version

    @property
    def is_out_of_time(self) -> bool:
        """Whether the task's time budget shortened the timeout, and has no time left for a retry."""
        elapsed_seconds = (get_utc_now() - self.action.started_at).total_seconds()
        return self.timeout < self.tool.options.timeout and elapsed_seconds >= self.timeout

    async def acquire_resources(self, stack: AsyncExitStack) -> ToolRunner:
        """Wait for the call's locks, its rate limit, and a thread or process. Return the function that runs the tool.

        The resources are held until `stack` closes. A call that has waited is authorized again.
        """
        await self._acquire_locks_and_rate_limit(stack)
        run_tool = await self._create_runner(stack)

        if self.reauthorize and self._is_authorization_stale():
            await self.reauthorize()
        if self.action.effect != "read":
            self.authorized_at = None
            await raise_if_cancelled(max_staleness_seconds=_CANCELLATION_CHECK_SECONDS)
        return run_tool

    async def run_hook(self, option_name: str, hook: Hook) -> Any:
        """Call one of the tool's hooks with the call's arguments, within the tool's timeout.

        Raises:
            HookError: The hook raised an exception or timed out. The message names `option_name`.
        """
        try:
            async with asyncio.timeout(self.tool.options.timeout):
                return await call_hook(hook, self.ctx, **self.arguments)
        except HookError:
            raise
        except Exception as error:
            description = describe_user_error(error)
            raise HookError(f"The {option_name} function of {self.tool.name} failed: {description}") from None

    async def sleep_before_retry(self, attempt_count: int) -> None:
        """Sleep for the exponential backoff, with jitter, that follows `attempt_count` failed attempts."""
        exponent = min(attempt_count - 1, _MAX_BACKOFF_EXPONENT)
        backoff_seconds = min(self.tool.options.backoff * 2**exponent, _MAX_BACKOFF_SECONDS)
        await sleep(backoff_seconds * random.uniform(1 - _BACKOFF_JITTER, 1 + _BACKOFF_JITTER))

    def handle_error(self, error: BaseException) -> str:
        """Log an unexpected error of the tool, add its traceback to `action`, and return its description.

        A non-retryable error also sets `fatal_error`.
        """
        log_failure = partial(log.warning, "tool call failed", task_id=self.ctx.task_id, tool=self.action.name)
        is_call_timeout = isinstance(error, TimeoutError) and not error.args  # as `asyncio.timeout` raises it
        if is_call_timeout:
            cause = f"it gave no result within {self.timeout:g} s"
            log_failure(error=cause)
        else:
            cause = describe_error(error)
            log_failure(error=cause, exc_info=error)
            self.action.add_metadata(CallMetadata(traceback=format_traceback(error)))

        if getattr(error, "non_retryable", False):
            self.fatal_error = PerdureError(f"{self.action.name} raised an error that is marked non-retryable: {cause}")
        return cause

    async def record_outcome(self, **columns: Any) -> CallAction:
        """Record the end of a call that needed no claim. An existing row is overwritten only if it is `pending`."""
        return await self.runtime.call_states.finish_unclaimed(replace(self.action, **columns))

    def _is_authorization_stale(self) -> bool:
        options = self.tool.options
        if self.authorized_at is None or options.lock or options.concurrency or options.rate:
            return True
        return time.monotonic() - self.authorized_at > _MAX_AUTHORIZATION_AGE_SECONDS

    async def _acquire_locks_and_rate_limit(self, stack: AsyncExitStack) -> None:
        options = self.tool.options
        lease = self.runtime.lease
        limit_name = " ".join(filter(None, ["tool", self.tool.name, self.tool.credentials_key]))
        if options.lock:
            lock_key = await self.run_hook("lock", options.lock)
            await stack.enter_async_context(lease.hold_lock(f"key {lock_key}"))
        if options.concurrency:
            await stack.enter_async_context(lease.hold_lock(limit_name, options.concurrency))
        if options.rate:
            await sleep(await lease.reserve_start_time(limit_name, options.rate))

    async def _create_runner(self, stack: AsyncExitStack) -> ToolRunner:
        thread_slot = self.runtime.tool_threads.acquire_thread(self.tool.name, self.timeout)
        if self.tool.options.process and isinstance(self.action, ToolAction):
            await stack.enter_async_context(thread_slot)  # The thread pool also limits the number of processes.
            bound_function = self.bind_function(replace(self.ctx, deps=None))
            return await stack.enter_async_context(process.start_tool_process(self.tool, bound_function, self.timeout))

        # A sync transactional tool acquires its thread later, together with its transaction.
        if self.is_async or self.action.effect == "transactional":
            return lambda: run_user_code(self.bind_function(self.ctx))

        run_in_thread = await stack.enter_async_context(thread_slot)
        return lambda: run_in_thread(self.bind_function(self.ctx))
