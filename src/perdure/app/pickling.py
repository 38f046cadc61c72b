"""Pickling of tool calls that run in a separate process."""

import importlib
import io
import pickle
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, override

from perdure.app.tool import Tool


def pickle_value(value: Any) -> bytes:
    """Pickle `value`, which may refer to functions that are decorated with `@tool`."""
    buffer = io.BytesIO()
    _ToolPickler(buffer).dump(value)
    return buffer.getvalue()


class _ToolPickler(pickle.Pickler):
    """A pickler that supports functions decorated with `@tool`.

    Pickle looks a function up by its qualified name, but `@tool` has rebound that name to the `Tool` object.
    """

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return _bind_method, (value.__func__, value.__self__)
        if isinstance(value, FunctionType) and value.__module__ != __name__:
            with suppress(AttributeError, ImportError):
                if _import_function(value.__module__, value.__qualname__) is value:
                    return _import_function, (value.__module__, value.__qualname__)
        return NotImplemented


def _import_function(module_name: str, qualified_name: str) -> Any:
    """Import a function by name. If the name refers to a `Tool`, return the function that it wraps."""
    target: Any = importlib.import_module(module_name)
    for attribute_name in qualified_name.split("."):
        target = getattr(target, attribute_name)
    return target.function if isinstance(target, Tool) else target


def _bind_method(function: Any, instance: object) -> MethodType:
    return MethodType(function, instance)
