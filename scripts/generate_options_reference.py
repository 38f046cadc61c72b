"""Write docs/reference/options.md from the signatures and the `Args:` sections of the public API."""

import dataclasses
import inspect
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import docstring_parser
from pydantic.fields import FieldInfo

import perdure
import perdure.server
import perdure.strategies
import perdure.testing
from perdure.app.tool import ToolOptions, ToolOptionsDict

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"
INTRODUCTION = """# Options

Every option of the public API, with its type and its default. An option with no default is required. Durations are
seconds or a `timedelta`. [Commands and settings](commands.md) lists the environment variables.

`scripts/generate_options_reference.py` writes this page from the docstrings.
"""
DOCUMENTED_NAMES = {
    perdure: "Agent tool Approval Breaker Budget Model Memory Knowledge Reflection Grading Masking MCP Skills Sandbox "
    "python_sandbox File Deferred TaskInput PerdurePlugin",
    perdure.strategies: " ".join(perdure.strategies.__all__),
    perdure.server: "create_app",
    perdure.testing: "Harness ScriptedModel",
}
NO_DEFAULT = inspect.Parameter.empty


class Option(NamedTuple):
    """One parameter or field of a public class or function."""

    name: str
    annotation: Any
    default: Any


def format_type(annotation: Any) -> str:
    """Format `annotation` for a reader: with aliases expanded, and without validators or module names."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(annotation, typing.TypeAliasType):
        return format_type(annotation.__value__)
    if isinstance(annotation, ForwardRef):
        return format_type(annotation.evaluate(locals={"Agent": perdure.Agent}))
    if annotation in (None, types.NoneType):
        return "None"
    if annotation is ...:
        return "..."
    if origin is typing.Annotated:
        return format_type(arguments[0])
    if origin is typing.Literal:
        return " | ".join(map(format_default, arguments))
    if origin is typing.Union:
        return " | ".join(dict.fromkeys(map(format_type, arguments)))
    if origin is Callable:
        return "Callable"
    if origin is not None:
        return f"{format_type(origin)}[{', '.join(map(format_type, arguments))}]"
    return getattr(annotation, "__name__", str(annotation))


def format_default(value: Any) -> str:
    """Format a default value as Python source."""
    if isinstance(value, str):
        return f'"{value}"'
    if inspect.isclass(value) or inspect.isfunction(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return repr(value)


def get_field_default(field: dataclasses.Field[Any]) -> Any:
    """Return the default of a dataclass field, or `NO_DEFAULT`."""
    if isinstance(field.default, FieldInfo):
        return NO_DEFAULT if field.default.is_required() else field.default.get_default(call_default_factory=True)
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return NO_DEFAULT if field.default is dataclasses.MISSING else field.default


def list_options(public_object: Any) -> list[Option]:
    """Return the options of a public class or function, in the order of their declaration."""
    if public_object is perdure.tool:
        annotations = ToolOptionsDict.__annotations__
        return [
            Option(name, annotations[name], field.get_default(call_default_factory=True))
            for name, field in ToolOptions.model_fields.items()
        ]
    if dataclasses.is_dataclass(public_object):
        fields = [field for field in dataclasses.fields(public_object) if field.init]
        return [Option(field.name, field.type, get_field_default(field)) for field in fields]

    options = []
    for parameter in inspect.signature(public_object, annotation_format=Format.FORWARDREF).parameters.values():
        prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        options.append(Option(prefix + parameter.name, parameter.annotation, parameter.default))
    return options


def format_section(name: str, public_object: Any) -> Iterator[str]:
    """Yield the lines of one section. Raises ValueError if an option has no `Args:` entry."""
    docstring = docstring_parser.parse(inspect.getdoc(public_object) or "", docstring_parser.DocstringStyle.GOOGLE)
    descriptions = {entry.arg_name.lstrip("*"): entry.description or "" for entry in docstring.params}
    yield f"\n## {name}\n\n{docstring.short_description}"

    options = list_options(public_object)
    if options:
        yield "\n| Option | Type | Default | Description |\n|---|---|---|---|"
    for option in options:
        description = descriptions.get(option.name.lstrip("*"))
        if not description:
            raise ValueError(f"The docstring of {name} has no `Args:` entry for {option.name}. Add one.")
        default = "" if option.default is NO_DEFAULT else f"`{format_default(option.default)}`"
        cells = [f"`{option.name}`", f"`{format_type(option.annotation)}`", default, " ".join(description.split())]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def render_page() -> str:
    """Return the text of the page."""
    lines = [INTRODUCTION.rstrip()]
    for module, names in DOCUMENTED_NAMES.items():
        for name in names.split():
            public_object = getattr(module, name)
            lines.extend(format_section(name, public_object if callable(public_object) else type(public_object)))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
