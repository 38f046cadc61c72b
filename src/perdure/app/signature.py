"""Tool signatures: deriving a JSON Schema from a function, and validating a model's arguments against it."""

import inspect
import json
import re
import typing
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, Protocol, override

import docstring_parser
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from perdure.app.json_schema import coerce_value
from perdure.app.results import to_jsonable
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook, has_context_parameter
from perdure.core.utils.validation import describe_undefined_name, describe_validation_error, get_signature

# A Google-style section. `docstring_parser` drops one that starts on its heading's line, and reads a colon as a type.
_RETURNS_SECTION = re.compile(r"^Returns?:(.*(?:\n+[ \t]+.*)*)", re.MULTILINE)


class InvalidArgumentsError(ValueError):
    """The arguments of a tool call do not match the tool's signature. The model receives the message."""


class Signature(Protocol):
    """Describes a tool to a model, and validates the model's arguments."""

    description: str
    result_description: str
    schema: dict[str, Any]  # the JSON Schema of the arguments
    takes_context: bool  # whether the function's first parameter receives the `ToolContext`

    @property
    def returns(self) -> dict[str, Any] | None:
        """The JSON Schema of the result, or None if its type is not declared."""

    def validate_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert a model's JSON arguments to keyword arguments for the function.

        Raises:
            InvalidArgumentsError: If `arguments` do not match the schema.
        """

    def restore_result(self, result: Any) -> Any:
        """Convert a stored JSON result back to the function's return type, where possible."""


class CompactSchemaGenerator(GenerateJsonSchema):
    """Omits field titles and the string form of decimals, which cost tokens without informing the model."""

    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def decimal_schema(self, schema: pydantic_core.core_schema.DecimalSchema) -> JsonSchemaValue:
        json_schema = super().decimal_schema(schema)
        return next((branch for branch in json_schema.get("anyOf", ()) if branch.get("type") == "number"), json_schema)

    @override
    def named_tuple_schema(self, schema: pydantic_core.core_schema.NamedTupleSchema) -> JsonSchemaValue:
        if self.mode == "validation":
            return super().named_tuple_schema(schema)
        # In a tool's result, a named tuple is converted to an object.
        properties = {field["name"]: self.generate_inner(field["schema"]) for field in schema["fields"]}
        return {"type": "object", "properties": properties, "required": list(properties)}


class FunctionSignature:
    """The `Signature` of a Python function, derived from its annotations and its docstring.

    Arguments that `functools.partial` binds are hidden from the model.

    Raises:
        PerdureError: If a parameter cannot be described in JSON Schema.
    """

    def __init__(self, function: Hook, name: str) -> None:
        self._function, bound_args, self._bound_kwargs = unwrap_partial(function)

        parameters = list(get_signature(partial(self._function, *bound_args)).parameters.values())
        if get_activity_name(function) and is_unbound_method(function):  # another worker has the instance
            del parameters[0]
        self.takes_context = has_context_parameter(parameters) and parameters[0].name not in self._bound_kwargs
        if self.takes_context:
            del parameters[0]
        parameters = [parameter for parameter in parameters if parameter.name not in self._bound_kwargs]

        has_own_docstring = getattr(function, "__doc__", None) not in (None, partial.__doc__)
        docstring = inspect.getdoc(function if has_own_docstring else self._function) or ""
        parsed_docstring = docstring_parser.parse(docstring)
        self.description = (parsed_docstring.description or "").strip()
        self.result_description = _parse_result_description(docstring, parsed_docstring)

        try:
            self._model = _create_arguments_model(name, self._function, parameters, parsed_docstring)
            self.schema = self._model.model_json_schema(schema_generator=CompactSchemaGenerator)
        except NameError as error:
            cause = describe_undefined_name(error)
            raise PerdureError(f"Tool {name!r} cannot be described to a model: {cause}") from None
        except (pydantic.PydanticUserError, TypeError) as error:
            cause = str(error).partition("\n")[0].partition(". Set `")[0]  # without advice on Pydantic's configuration
            raise PerdureError(
                f"Tool {name!r} cannot be described to a model: {cause}. Use named parameters with JSON-compatible "
                "types, and access anything else through a first parameter `ctx: ToolContext`."
            ) from None
        self.schema.pop("title", None)

    @cached_property
    def returns(self) -> dict[str, Any] | None:
        """The JSON Schema of the return annotation, or None if it has none."""
        # The type may have no schema, as for a DataFrame, or be imported only for type checkers.
        with suppress(pydantic.PydanticUserError, NameError, TypeError, AttributeError, SyntaxError):
            adapter = self._create_result_adapter()
            return adapter.json_schema(mode="serialization", schema_generator=CompactSchemaGenerator) or None
        return None

    def validate_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert a model's JSON arguments to keyword arguments of the annotated types.

        Raises:
            InvalidArgumentsError: If an argument is unknown, missing or invalid.
        """
        # A running task's pinned schema may show a bound argument with its value as the default. Its calls include it.
        arguments = {name: value for name, value in arguments.items() if not self._is_bound_to(name, value)}
        if unknown_names := [name for name in arguments if name not in self.schema["properties"]]:
            raise InvalidArgumentsError("; ".join(f"{name}: unknown argument" for name in unknown_names))

        try:
            instance = self._validate_with_coercion(arguments)
        except pydantic.ValidationError as error:
            raise InvalidArgumentsError(describe_validation_error(error)) from None
        return {str(field.alias): getattr(instance, name) for name, field in self._model.model_fields.items()}

    def restore_result(self, result: Any) -> Any:
        """Validate a stored JSON result as the return type, or return it unchanged if it does not match."""
        # A person or `reconcile` may have supplied a result of another shape.
        with suppress(pydantic.PydanticUserError, ValueError, NameError):
            return self._create_result_adapter().validate_json(json.dumps(result))
        return result

    def _create_result_adapter(self) -> pydantic.TypeAdapter[Any]:
        annotation = get_signature(self._function).return_annotation
        return pydantic.TypeAdapter(_resolve_annotation(self._function, annotation))

    def _is_bound_to(self, name: str, value: Any) -> bool:
        return name in self._bound_kwargs and value == to_jsonable(self._bound_kwargs[name])

    def _validate_with_coercion(self, arguments: dict[str, Any]) -> pydantic.BaseModel:
        """Validate `arguments`. If that fails, coerce the invalid ones and validate once more."""
        try:
            return self._model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            invalid_names = arguments.keys() & {detail["loc"][0] for detail in error.errors() if detail["loc"]}

        coerced_arguments = {
            name: coerce_value(arguments[name], self.schema["properties"][name], self.schema) for name in invalid_names
        }
        return self._model.model_validate_json(json.dumps(arguments | coerced_arguments))


def unwrap_partial(function: Hook) -> tuple[Hook, tuple[Any, ...], dict[str, Any]]:
    """Return the function inside any nested `functools.partial`, with the bound positional and keyword arguments."""
    wrapped_function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, partial))
    if not isinstance(wrapped_function, partial):
        return function, (), {}
    inner_function, bound_args, bound_kwargs = unwrap_partial(wrapped_function.func)
    return inner_function, (*bound_args, *wrapped_function.args), bound_kwargs | wrapped_function.keywords


def get_activity_name(function: Hook) -> str | None:
    """Return the activity name if `function` is decorated with Temporal's `@activity.defn`, or else None."""
    return getattr(getattr(function, "__temporal_activity_definition", None), "name", None)


def is_unbound_method(function: Hook) -> bool:
    """Return whether the first parameter of `function` is `self`."""
    return next(iter(get_signature(function).parameters), None) == "self"


def _parse_result_description(docstring: str, parsed_docstring: docstring_parser.Docstring) -> str:
    """Return the `Returns` section of `docstring` on one line, or "" if the description already includes it."""
    if section_match := _RETURNS_SECTION.search(docstring):
        text = "" if _RETURNS_SECTION.search(parsed_docstring.description or "") else section_match[1]
    else:
        text = "; ".join(
            f"{result.return_name}: {result.description}" if result.return_name else result.description
            for result in parsed_docstring.many_returns
            if result.description
        )
    return " ".join(text.split())


def _create_arguments_model(
    name: str, function: Hook, parameters: list[inspect.Parameter], docstring: docstring_parser.Docstring
) -> type[pydantic.BaseModel]:
    descriptions = {entry.arg_name: entry.description for entry in docstring.params}
    # Parameter names become aliases, because a Pydantic field cannot be named `schema`, `copy` or `_id`.
    fields: dict[str, Any] = {
        f"a{index}": _create_field(function, parameter, descriptions.get(parameter.name))
        for index, parameter in enumerate(parameters)
    }
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    model: type[pydantic.BaseModel] = pydantic.create_model(name, __config__=config, **fields)
    model.model_rebuild()  # raises NameError for an undefined name in a nested type
    return model


def _create_field(function: Hook, parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    """Return the annotation and the Pydantic field for `parameter`."""
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter} cannot be passed by name")
    if "ToolContext" in str(parameter.annotation):
        raise TypeError(f"the context {parameter.name!r} is not its first argument")

    annotation = _resolve_annotation(function, parameter.annotation)
    field_options: dict[str, Any] = {"description": description} if description else {}
    if isinstance(parameter.default, FieldInfo):
        annotation = Annotated[annotation, parameter.default]
    elif parameter.default is not parameter.empty:
        field_options["default"] = parameter.default
    return annotation, pydantic.Field(alias=parameter.name, **field_options)


def _resolve_annotation(function: Hook, annotation: Any) -> Any:
    """Resolve the forward references in a single annotation of `function`.

    Resolving all annotations at once could fail, because the type of `ctx` or of the result may be imported only for
    type checking.
    """
    if annotation is inspect.Parameter.empty:
        return Any
    carrier_class = type("AnnotationCarrier", (), {"__annotations__": {"value": annotation}})
    global_names = getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(carrier_class, global_names, {}, include_extras=True)["value"]
