"""The `@tool` decorator, its options, and the `Tool` and `Toolset` types.

To add an option, add it to `ToolOptions`, to `ToolOptionsDict`, and to the `Args:` of `tool`.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, Protocol, TypedDict, Unpack, overload, runtime_checkable

import pydantic
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from perdure.app.options import Breaker
from perdure.app.sandbox import Sandbox
from perdure.app.signature import FunctionSignature, Signature, get_activity_name, unwrap_partial
from perdure.core.errors import DeclarationError, InvalidValueError, PerdureError
from perdure.core.hooks.calling import Hook, is_async
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.base import Effect
from perdure.core.payloads.contract import Approval
from perdure.core.utils.validation import Seconds, create_declaration_error

NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]{1,64}")
# The names of the tools that Perdure can add to any agent.
BUILTIN_TOOL_NAMES = frozenset({"read_result", "find_tools", "ask_person"})
_UNUSED_HOOKS_BY_EFFECT = {"read": ("reconcile", "undo"), "transactional": ("reconcile",)}


class ToolOptions(pydantic.BaseModel):
    """The validated options of a tool. The docstring of `tool` describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | None = None
    description: str | None = None
    effect: Effect = "once"
    timeout: Seconds = 30
    retries: NonNegativeInt = 3
    backoff: Seconds = 0.1
    breaker: Breaker | None = Breaker()
    permission: str | None = None
    approval: pydantic.StrictBool | Approval | Hook = False
    wait: Seconds | None = None
    poll: Hook | None = None
    every: Seconds = 60
    reconcile: Hook | None = None
    undo: Hook | None = None
    once_per: tuple[str, ...] = ()
    repeatable: pydantic.StrictBool = False
    secrets: bool = False
    lock: Hook | None = None
    concurrency: PositiveInt | None = None
    rate: PositiveFloat | None = None
    task_queue: str | None = None
    process: bool | Sandbox = False
    memory_mb: PositiveInt | None = None
    env: tuple[str, ...] = ()
    group: str | None = None
    condense: str | tuple[str, ...] | None = None
    version: str = Field("1.0.0", pattern=r"^\d+(\.\d+){0,2}([-+][0-9A-Za-z.+-]+)?$")
    formerly: tuple[str, ...] = ()
    adapt: Hook | None = None

    @pydantic.model_validator(mode="after")
    def _validate_combinations(self) -> ToolOptions:
        if (self.memory_mb or self.env) and not self.process:
            message = "memory_mb and env apply only to a separate process; add process=True"
            raise InvalidValueError(message, "env" if self.env else "memory_mb")
        if self.process and self.effect == "transactional":
            message = "a transactional tool needs the worker's database session; remove process=True"
            raise InvalidValueError(message, "process")
        if self.once_per and self.effect == "read":
            message = 'once_per requires a tool with a side effect; remove either it or effect="read"'
            raise InvalidValueError(message, "once_per")
        if self.repeatable and self.effect == "read":
            message = 'a read can always be repeated; remove either repeatable or effect="read"'
            raise InvalidValueError(message, "repeatable")
        return self


class ToolOptionsDict(TypedDict, total=False):
    """The fields of `ToolOptions` as keyword arguments, for type checkers."""

    name: str
    description: str
    effect: Effect
    timeout: float | timedelta
    retries: int
    backoff: float | timedelta
    breaker: Breaker | None
    permission: str | None
    approval: bool | Approval | Hook
    wait: float | timedelta | None
    poll: Hook | None
    every: float | timedelta
    reconcile: Hook | None
    undo: Hook | None
    once_per: Sequence[str]
    repeatable: bool
    secrets: bool
    lock: Hook | None
    concurrency: int | None
    rate: float | None
    task_queue: str | None
    process: bool | Sandbox
    memory_mb: int | None
    env: Sequence[str]
    group: str | None
    condense: str | Sequence[str] | None
    version: str
    formerly: Sequence[str]
    adapt: Hook | None


class Tool[**P, R]:
    """A function with its tool options. It remains callable like the function.

    Attributes:
        function: The wrapped function.
        name: The name that the model uses.
        activity_name: The activity's name, if `function` is a Temporal activity.
        declared_options: The options as the user declared them.
        options: The options for Perdure's own activity. If `function` is a Temporal activity, they omit `task_queue`.
        delegate_agent: For an agent that is used as a tool, the agent that a call runs.
        transfer_target: For a transfer tool, the agent to which a call transfers the request.
        credentials_key: Set if the tool uses one tenant's credentials. It scopes `rate` and `concurrency` to them.
    """

    delegate_agent: str | None = None
    transfer_target: str | None = None
    credentials_key: str | None = None

    def __init__(self, function: Callable[P, R], options: ToolOptions, signature: Signature | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = options.name or _get_function_name(function)
        self.activity_name = get_activity_name(function)
        self.declared_options = options
        # The worker on an activity's `task_queue` may not run Perdure. So only the user's activity is sent there, and
        # Perdure's activities before and after it are not.
        self.options = options.model_copy(update={"task_queue": None}) if self.activity_name else options
        if signature:
            self.signature = signature

        if not NAME_PATTERN.fullmatch(self.name):
            raise PerdureError(
                f"{self.name!r} is not a valid tool name. Pass @tool(name=…) with 1 to 64 letters, digits, _ or -."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise PerdureError(f"Tool {self.name!r} is a generator. Return its result instead of yielding it.")
        if self.activity_name and (options.process or options.effect == "transactional"):
            raise PerdureError(
                f"Tool {self.name!r} is a Temporal activity, so it cannot be transactional or have process=True. "
                "Set task_queue instead, or use a plain function."
            )

    @functools.cached_property
    def signature(self) -> Signature:
        """The signature. It is built on first use, when methods are bound and forward references can be resolved."""
        return FunctionSignature(self.function, self.name)

    @property
    def description(self) -> str:
        """The `description` option, or else the description in the function's docstring."""
        return self.options.description or self.signature.description

    @functools.cached_property
    def is_async(self) -> bool:
        """Whether calling the function returns a coroutine."""
        return is_async(self.function)

    def bind_arguments(self, ctx: ToolContext, arguments: dict[str, Any]) -> Hook:
        """Return a callable without parameters that calls the function, passing `ctx` if the function takes it."""
        context_args = (ctx,) if self.signature.takes_context else ()
        return functools.partial(self.function, *context_args, **arguments)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function directly, without validation, approval or recording."""
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        """Bind a tool that is a method to `instance`, together with any hooks that are methods of the same class."""
        if instance is None:
            return self
        methods = [member for base in owner.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
        bound_hooks = {
            name: hook.__get__(instance) for name, hook in self.options if callable(hook) and hook in methods
        }
        return Tool(self.function.__get__(instance), self.declared_options.model_copy(update=bound_hooks))

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


AnyTool = Tool[..., Any]


@runtime_checkable
class Toolset(Protocol):
    """A source of tools that can change while a worker runs, such as an MCP server."""

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Return a context manager that a worker enters at startup and exits at shutdown."""

    async def bind_to_task(self, ctx: ToolContext) -> Toolset:
        """Return this toolset with the credentials of the task that `ctx` describes."""

    async def list_tools(self) -> Sequence[AnyTool]:
        """Return the tools that are currently available."""

    async def read_resources(self) -> dict[str, str]:
        """Return the texts, by name, that are added to a new task's prompt before the goal."""

    def resolve_name_conflicts(self, tools: Sequence[object], index: int) -> Toolset:
        """Return a copy whose tool names cannot conflict with an agent's other `tools`. This one is `tools[index]`."""


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptionsDict]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptionsDict]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptionsDict]) -> Any:
    """Declare a function as a tool that a model can call. Its schema is derived from its signature and docstring.

    Use it as `@tool`, as `@tool(…)` or as `tool(function, …)`. Durations are in seconds, or are a `timedelta`. A hook
    can be synchronous or asynchronous. It takes an optional `ctx`, and those of the call's arguments that it declares.

    Args:
        function: The function, method, `functools.partial` or Temporal activity. If it is already a tool, `options`
            override its options.
        name: The name that the model sees. The default is the function's name.
        description: The description that the model sees. The default comes from the docstring.
        effect: The kind of side effect, which determines whether a call can be retried: `read`, `idempotent`,
            `transactional` or `once`.
        timeout: The time limit for one attempt.
        retries: The maximum number of retries, where `effect` allows them.
        backoff: The delay before the first retry. It doubles for each further retry, with 20% jitter.
        breaker: The circuit breaker that pauses a failing tool. None disables it.
        permission: The permission that a task needs. Without it, the tool is neither offered nor run.
        approval: Requires a person's approval before the call runs. Pass True, an `Approval`, or a hook that returns
            one of those or False for each call.
        wait: The timeout for an approval or for a deferred result. None uses the agent's `wait`.
        poll: A hook `poll(ctx, reference)` that fetches the result of a deferred call.
        every: The interval between calls of `poll`.
        reconcile: A hook that determines whether an interrupted call took effect. It returns the call's result if so,
            and None if not. None is accepted only once `timeout` has elapsed since the attempt ended.
        undo: A compensation hook `undo(ctx, result, **arguments)` that reverses the call's side effect.
        once_per: The names of the arguments that form a business key. The tool takes effect once for each key, across
            all tasks of a tenant.
        repeatable: Whether an identical call can take effect again within the same task. A strategy's later attempt
            still receives the results of the earlier attempts' calls.
        secrets: Whether the model can pass a masked value, such as a password or a card number, without approval.
        lock: A hook that returns a lock key. Calls with the same key never overlap, even across tools and workers.
        concurrency: The maximum number of concurrent calls, across all workers that use the same database.
        rate: The maximum number of calls started per second, across all workers that use the same database.
        task_queue: The task queue whose workers run the tool. None uses the task's queue.
        process: Runs each call in a separate process. Pass a `Sandbox` to restrict that process's access too.
        memory_mb: The memory limit of the process, in MiB. Requires `process`.
        env: The names of the environment variables that the process inherits. Requires `process`.
        group: A name shared by related tools, which tool search offers together.
        condense: Shortens the result for the model. Pass the names of the fields to keep, or an instruction for a
            model call that summarises the result.
        version: The tool's semantic version, which `perdure check` compares with the deployed one.
        formerly: The tool's previous names, which running tasks may still call.
        adapt: A hook that converts the arguments of a call that was made for an older major version.

    Returns:
        The tool, which remains callable like the function. Without `function`, a decorator that creates the tool.

    Raises:
        PerdureError: If `function` cannot be a tool, an option is invalid, or two options are incompatible.
    """
    if function is None:
        return functools.partial(tool, **options)
    if not callable(function):
        raise PerdureError(f'@tool takes a function, not {function!r}. Name its options, as in @tool(effect="read").')

    function, inherited_options = _unwrap_tool(function)
    subject = f"@tool options on {getattr(function, '__name__', function)}"
    try:
        tool_options = ToolOptions(**{**inherited_options, **options})
    except pydantic.ValidationError as error:
        raise create_declaration_error(subject, error, options) from None
    _reject_ineffective_options(subject, tool_options, options)
    return Tool(function, tool_options)


def _unwrap_tool(function: Hook) -> tuple[Hook, dict[str, Any]]:
    """Return the plain function and the declared options of a `Tool`, or of a `functools.partial` of one."""
    if isinstance(function, Tool):
        return function.function, dict(function.declared_options)
    if isinstance(function, functools.partial) and isinstance(function.func, Tool):
        plain_partial = functools.partial(function.func.function, *function.args, **function.keywords)
        return plain_partial, dict(function.func.declared_options)
    return function, {}


def _reject_ineffective_options(subject: str, options: ToolOptions, explicit_options: Mapping[str, Any]) -> None:
    if "every" in explicit_options and not options.poll:
        raise DeclarationError(subject, "every is the interval for `poll`. Add poll, or remove every.", "every")
    for hook_name in _UNUSED_HOOKS_BY_EFFECT.get(options.effect, ()):
        if explicit_options.get(hook_name):
            reason = f'{hook_name} is never called for effect="{options.effect}". Remove one of the two.'
            raise DeclarationError(subject, reason, hook_name)


def _get_function_name(function: Hook) -> str:
    inner_function, _, _ = unwrap_partial(function)
    return getattr(function, "__name__", getattr(inner_function, "__name__", ""))
