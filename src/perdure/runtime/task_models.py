"""Resolving a task's model and API key, either of which an app can provide through a function."""

from typing import Any

from pydantic import SecretStr

from perdure.app.model import Model
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, call_hook_with_retries, describe_user_error
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.endpoint import Endpoint


class MissingApiKeyError(PerdureError):
    """A task's own API key is unavailable. No fallback is tried, because it could use the worker's key."""


async def get_model_chain(runtime: Runtime, task: RunningTask) -> list[Model]:
    """Return the task's model and its fallbacks. A worker calls the agent's model function once for each task."""
    if not task.spec.model_in_code or runtime.endpoints.model_override:
        return runtime.endpoints.get_fallback_chain(task.spec.model)
    if not task.cached_model_chain:
        model = runtime.get_agent(task).model
        selected_model = (
            await _call_resolver(runtime, task, model, f"model function of {task.record.agent!r}")
            if callable(model)
            else model
        )
        if not isinstance(selected_model, Model | str | None):
            raise PerdureError(
                f"The model function of {task.record.agent!r} returned a {type(selected_model).__name__}. "
                "Return a Model, a model's name, or None for the default."
            )
        task.cached_model_chain = runtime.endpoints.get_fallback_chain(selected_model)
    return task.cached_model_chain


async def get_endpoint(runtime: Runtime, task: RunningTask, model: Model) -> Endpoint:
    """Return the endpoint for `model` with the task's API key, which is resolved each time so that it can rotate."""
    if model.api_key is None:
        return await runtime.endpoints.get_endpoint(model)
    description = f"api_key function of {model.name}"
    try:
        api_key = (
            await _call_resolver(runtime, task, model.api_key, description)
            if callable(model.api_key)
            else model.api_key
        )
    except PerdureError as error:
        raise MissingApiKeyError(str(error)) from None
    api_key = api_key.get_secret_value() if isinstance(api_key, SecretStr) else api_key

    stripped_key = api_key.strip() if isinstance(api_key, str) else ""
    # Without a key, the provider's SDK would use the worker's own.
    if not (stripped_key and stripped_key.isascii() and stripped_key.isprintable()):
        problem = "None" if api_key is None else "not a key"
        raise MissingApiKeyError(
            f"{model.name} has no usable api_key for the tenant {task.record.tenant!r}: it is {problem}. "
            "Have api_key give this tenant's key, as one line of ASCII text."
        )
    return await runtime.endpoints.get_endpoint(model, stripped_key)


async def get_keyless_endpoint(runtime: Runtime, task: RunningTask) -> Endpoint:
    """Return the task's first model, to read properties such as its context window. It has no API key."""
    return await runtime.endpoints.get_endpoint((await get_model_chain(runtime, task))[0])


async def _call_resolver(runtime: Runtime, task: RunningTask, function: Hook, description: str) -> Any:
    try:
        return await call_hook_with_retries(function, runtime.create_tool_context(task.record, task.record.key))
    except Exception as error:
        raise PerdureError(f"The {description} failed: {describe_user_error(error)}") from None
