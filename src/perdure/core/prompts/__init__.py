"""Rendering of the prompts, which are the Jinja templates in this directory. An agent can override any of them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2

from perdure.core.errors import PerdureError
from perdure.core.prompts import quoting
from perdure.core.utils.text import describe_error

_Overrides = tuple[tuple[str, str], ...]
_overrides: ContextVar[_Overrides] = ContextVar("prompts", default=())
# Variables that hold the app's or the user's instructions, which are not quoted by default.
_INSTRUCTION_VARIABLES = {"instructions", "rubric", "goal"}


def render_prompt(name: str, /, **values: Any) -> str:
    """Render the template `name`, or its override, with `values` as its variables.

    Raises:
        PerdureError: Rendering failed while an agent's overrides were active.
    """
    overrides = _overrides.get()
    for variable in values.keys() & _INSTRUCTION_VARIABLES:
        values[variable] = quoting.Verbatim(values[variable])
    if "background" in values:  # each entry is a rendered prompt
        values["background"] = {source: quoting.Verbatim(text) for source, text in values["background"].items()}
    try:
        return get_environment(overrides).get_template(f"{name}.md").render(values).strip()
    except Exception as error:
        if not overrides:
            raise
        raise PerdureError(
            f"The prompt {name!r} failed with the agent's prompts in place: {describe_error(error)}. "
            f"Its variables: {', '.join(values) or 'none'}."
        ) from None


@contextmanager
def override_prompts(texts: Mapping[str, str]) -> Iterator[None]:
    """Within this block, replace each template with the text of the same name in `texts`."""
    token = _overrides.set(tuple(texts.items()))
    try:
        yield
    finally:
        _overrides.reset(token)


@lru_cache(100)
def get_environment(overrides: _Overrides = ()) -> jinja2.Environment:
    """Return the Jinja environment for `overrides`, which are pairs of a name and a template."""
    builtin_loader = jinja2.FileSystemLoader(Path(__file__).parent)
    override_loader = jinja2.DictLoader({f"{name}.md": text for name, text in overrides})
    # An override can include the prompt that it replaces, as "perdure/NAME.md". Jinja drops a template's
    # last line break, so one is added.
    original_loader = jinja2.FunctionLoader(lambda name: builtin_loader.get_source(environment, name)[0] + "\n")
    environment: jinja2.Environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [override_loader, builtin_loader, jinja2.PrefixLoader({"perdure": original_loader})]
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=quoting.quote_value,
    )
    environment.filters["verbatim"] = quoting.Verbatim
    environment.filters["quote"] = lambda value: quoting.quote_value(str(value))  # `str` drops the `Verbatim` type
    environment.filters["enclose"] = quoting.enclose_in_tag
    environment.filters["json"] = quoting.format_json
    environment.filters["parameters"] = _format_parameters
    return environment


def _format_parameters(schema: dict[str, Any]) -> str:
    """Format an object schema as a parameter list, such as `city: string, days?: integer`."""
    required_names = schema.get("required", ())
    fields = schema.get("properties", {}).items()
    return ", ".join(
        f"{name}{'' if name in required_names else '?'}: {_format_type(field_schema)}" for name, field_schema in fields
    )


def _format_type(schema: Any) -> str:
    """Format a JSON Schema as a short type name."""
    if not isinstance(schema, dict):
        return "any"
    if schema.get("format") == "file":
        return "file"
    options = [*map(json.dumps, schema.get("enum", ())), *map(_format_type, schema.get("anyOf", ()))]
    return "|".join(options) or str(schema.get("type", "object" if "$ref" in schema else "any"))
