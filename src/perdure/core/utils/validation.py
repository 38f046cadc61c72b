"""Validation of users' declarations and function signatures, and the wording of Pydantic's errors."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, dataclass_transform

import pydantic
from pydantic import BeforeValidator, Field, ValidationError

from perdure.core.errors import DeclarationError
from perdure.core.utils.text import make_preview


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """As `inspect.signature`, but an undefined name in an annotation becomes a `ForwardRef` instead of a `NameError`.

    Such a name is usually imported under `TYPE_CHECKING`.
    """
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def describe_undefined_name(error: NameError) -> str:
    """Return the cause and remedy of a `NameError` in an annotation."""
    return f"{error.name!r} is not defined at run time. Define it, or import it outside `if TYPE_CHECKING`."


Seconds = Annotated[
    float,
    BeforeValidator(lambda value: value.total_seconds() if isinstance(value, timedelta) else value),
    Field(gt=0, lt=1e9),
]
Duration = float | timedelta
if not TYPE_CHECKING:
    Duration = Seconds

_PLAIN_MESSAGES = {
    "extra_forbidden": "unknown field",
    "unexpected_keyword_argument": "unknown field",
    "unexpected_positional_argument": "give this argument by its name",
    "bool_parsing": "Input should be a valid boolean",
    "sequence_str": "Input should be a list; put the text in [brackets]",
}


@dataclass_transform(field_specifiers=(field,))
def validated_dataclass[T](cls: type[T]) -> type[T]:
    """Make a class a dataclass that validates its arguments, and names a wrong one in a `PerdureError`."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    validated_class: Any = pydantic.dataclasses.dataclass(cls, config=config)
    original_init = validated_class.__init__
    positional_names = [class_field.name for class_field in fields(validated_class) if not class_field.kw_only]

    def validate_and_init(self: object, *args: Any, **kwargs: Any) -> None:
        if len(args) <= len(positional_names) and kwargs.keys().isdisjoint(positional_names[: len(args)]):
            # Pass every argument by name, or an error would identify it only by its position.
            kwargs = dict(zip(positional_names, args, strict=False)) | kwargs
            args = ()
        try:
            original_init(self, *args, **kwargs)
        except pydantic.ValidationError as error:
            name = kwargs.get("name", args[0] if args else None)
            displayed_name = repr(name) if isinstance(name, str) else "…"
            raise create_declaration_error(f"{cls.__name__}({displayed_name})", error, kwargs) from None

    validated_class.__init__ = validate_and_init
    return validated_class  # type: ignore[no-any-return]


def create_declaration_error(
    declaration: str, error: ValidationError, arguments: Mapping[str, Any] = {}
) -> DeclarationError:
    """Convert a `ValidationError` into a `DeclarationError` that records the first invalid field."""
    first_error = error.errors()[0]
    field = (
        first_error["loc"][0] if first_error["loc"] else getattr(first_error.get("ctx", {}).get("error"), "field", None)
    )
    return DeclarationError(
        declaration, f"{describe_validation_error(error, arguments)}.", str(field) if field else None
    )


def describe_validation_error(error: ValidationError, arguments: Mapping[str, Any] = {}) -> str:
    """Format a validation error as one line that names each field.

    If `arguments` is passed, the errors for the several types of a union are joined into one.
    """
    messages_by_field: dict[str, list[str]] = {}
    for detail in error.errors()[:10]:
        message = _PLAIN_MESSAGES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
        location = detail["loc"]
        is_union_member = (
            len(location) == 2 and location[0] in arguments and detail["input"] is arguments[str(location[0])]
        )
        if is_union_member and detail["type"] != "missing":
            location = location[:1]  # the rest is Pydantic's name for one of the union's types
        messages_by_field.setdefault(".".join(map(str, location)), []).append(message)
    messages = {
        location: ", or ".join(field_messages).replace(", or Input should be", ", or")
        for location, field_messages in messages_by_field.items()
    }
    return make_preview(
        "; ".join(f"{location}: {text}" if location else text for location, text in messages.items()), 1000
    )
