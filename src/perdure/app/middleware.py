"""The `Middleware` base class, and the values that its hooks receive."""

from dataclasses import dataclass
from typing import Any, Literal

from perdure.core.errors import InvalidValueError
from perdure.core.payloads.base import Effect
from perdure.core.utils.text import format_nearest_names

HOOK_NAMES = ("before_model", "after_model", "before_tool", "after_tool")


@dataclass
class ModelMessage:
    """One message of a `ModelRequest`.

    Args:
        role: The author of the message.
        text: The text content, without images or tool call arguments.
    """

    role: Literal["system", "user", "assistant", "tool"]
    text: str


@dataclass
class ModelRequest:
    """A request that is about to be sent to a model. `before_model` receives it.

    Args:
        model: The model's name.
        purpose: None for a step of the agent's own loop, and otherwise a label such as `plan` or `remember`.
        messages: The prompt. Middleware can change the text of any message, and append system or user messages.
        tools: The names of the tools that the model is offered.
    """

    model: str
    purpose: str | None
    messages: list[ModelMessage]
    tools: tuple[str, ...]

    @property
    def text(self) -> str:
        """The text of all messages, joined with newlines."""
        return "\n".join(message.text for message in self.messages)


@dataclass
class ToolCall:
    """A tool call, as `before_tool` and `after_tool` receive it.

    Args:
        name: The tool's name.
        arguments: The validated arguments. `before_tool` can change them.
        effect: The tool's `effect`, or None if it is not known.
        undo: Whether the call is being undone, rather than executed.
        failed: In `after_tool`, whether the result is an error, which is a dict with `error` and `message`.
    """

    name: str
    arguments: dict[str, Any]
    effect: Effect | None
    undo: bool = False
    failed: bool = False


@dataclass
class ModelReply:
    """A model's reply. `after_model` receives it.

    Args:
        model: The model's name.
        purpose: The `purpose` of the request.
        text: The reply's text. Middleware can change it.
        calls: The tool calls in the reply. Each is passed to `before_tool` later.
    """

    model: str
    purpose: str | None
    text: str
    calls: tuple[ToolCall, ...]


class Middleware:
    """Base class for rules that apply to every model call and tool call.

    A subclass defines any of these hooks, as synchronous or asynchronous methods:

    - `before_model(ctx, request)`
    - `after_model(ctx, reply)`
    - `before_tool(ctx, call)`
    - `after_tool(ctx, call, result)`

    Raises:
        PerdureError: If a subclass defines any other method whose name starts with `before_` or `after_`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, attribute in vars(cls).items():
            if name.startswith(("before_", "after_")) and name not in HOOK_NAMES and callable(attribute):
                suggestions = format_nearest_names(name, HOOK_NAMES)
                raise InvalidValueError(f"{cls.__name__}.{name} would never be called. The hooks are: {suggestions}")


def validate_middleware(value: Any) -> list[Middleware]:
    """Convert None, one `Middleware` or a sequence of them to a list.

    Raises:
        InvalidValueError: If an entry is not a `Middleware` instance.
    """
    entries = _convert_to_list(value)
    for entry in entries:
        if isinstance(entry, type) and issubclass(entry, Middleware):
            message = f"middleware contains the class {entry.__name__}; call it: {entry.__name__}()"
            raise InvalidValueError(message, "middleware")
        if not isinstance(entry, Middleware):
            message = f"middleware contains {entry!r}; make its class a subclass of perdure.Middleware"
            raise InvalidValueError(message, "middleware")
    return entries


def is_middleware(value: Any) -> bool:
    """Return whether `value` is or contains middleware for Perdure, as opposed to that of a web framework."""
    for entry in _convert_to_list(value):
        entry_class = entry if isinstance(entry, type) else type(entry)
        if issubclass(entry_class, Middleware) or any(hasattr(entry_class, name) for name in HOOK_NAMES):
            return True
    return False


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
