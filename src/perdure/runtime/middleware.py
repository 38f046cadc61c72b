"""Finding and calling the middleware hooks that apply to a task, and creating the ledger rows for their decisions."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from perdure.app.middleware import Middleware
from perdure.core.errors import Denied, PerdureError
from perdure.core.hooks.calling import Hook, HookError, call_hook, call_hook_with_retries, describe_user_error
from perdure.core.hooks.context import ToolContext
from perdure.core.logging import log
from perdure.core.payloads.steps import Step
from perdure.core.utils.text import compute_digest, replace_surrogates
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import MiddlewareAction


async def get_middleware_hooks(runtime: Runtime, task: RunningTask, name: str) -> list[Hook]:
    """Return the hooks called `name` that apply to `task`: the app's, its ancestors', and then its own agent's.

    The `after_` hooks are returned in the reverse order.
    """
    if task.cached_middleware is None:
        task.cached_middleware = await _collect_middleware(runtime, task)
    hooks = [hook for middleware in task.cached_middleware if (hook := getattr(middleware, name, None))]
    return hooks[::-1] if name.startswith("after_") else hooks


async def _collect_middleware(runtime: Runtime, task: RunningTask) -> list[Middleware]:
    agent_middleware: list[Middleware] = []
    ancestor = task
    while True:
        if agent := runtime.app.agents.get(ancestor.record.agent):
            agent_middleware = [*agent.middleware, *agent_middleware]
        elif ancestor.spec.middleware and ancestor is task:
            runtime.get_agent(task)  # This raises an error that asks for the agent to be deployed again.
        elif ancestor.spec.middleware:
            raise PerdureError(
                f"The middleware of the agent {ancestor.record.agent!r} covers its members, but this worker's app "
                "lacks that agent. Add the agent to the app, or move its middleware to both apps."
            )
        if not ancestor.record.parent:
            break
        ancestor = await runtime.get_task(ancestor.record.parent)

    middleware_by_id = {id(middleware): middleware for middleware in (*runtime.app.middleware, *agent_middleware)}
    return list(middleware_by_id.values())


async def call_middleware_hook(
    runtime: Runtime, task: RunningTask, key: str, hook: Hook, *arguments: Any
) -> tuple[Any, Any]:
    """Call `hook`, and return its result and its last argument, which it may have modified.

    Each attempt receives copies of `arguments`, so that no modification is applied twice.

    Raises:
        Denied: The hook denied the operation.
        HookError: The hook failed or timed out.
    """

    async def call_with_copies(ctx: ToolContext) -> tuple[Any, Any]:
        argument_copies = arguments
        with suppress(Exception):  # An argument's type may not support copying.
            argument_copies = deepcopy(arguments)
        return await call_hook(hook, ctx, *argument_copies), argument_copies[-1]

    call_with_copies.__name__ = getattr(hook, "__name__", "it")
    try:
        outcome: tuple[Any, Any] = await call_hook_with_retries(
            call_with_copies, runtime.create_tool_context(task.record, key)
        )
        return outcome
    except Denied:
        raise
    except Exception as error:
        log.warning("middleware failed", task_id=task.record.id, exc_info=error)
        raise HookError(f"The middleware {get_hook_name(hook)} failed: {describe_user_error(error)}") from None


def get_hook_name(hook: Hook) -> str:
    """Return the hook's qualified name, for error messages."""
    return str(getattr(hook, "__qualname__", hook)).rpartition("<locals>.")[2]


def build_return_type_error(hook: Hook, hook_result: object, expected_types: str) -> HookError:
    """Create the error for a hook that returned a value of the wrong type."""
    return HookError(
        f"The middleware {get_hook_name(hook)} returned a {type(hook_result).__name__}. Return {expected_types}."
    )


def get_denial_reason(denial: Denied) -> str:
    """Return the message of `denial`, or a default if it has none."""
    return replace_surrogates(str(denial)) or "It is against the rules."


def create_decision_action(task: RunningTask, step: Step, name: str, *key_parts: object) -> MiddlewareAction:
    """Create the row for a decision of the hooks called `name`. `key_parts` distinguish decisions in one step."""
    action = task.create_action(MiddlewareAction, step, name=name, parent=step.key)
    action.key = compute_digest(step.key, name, *key_parts)
    return action
