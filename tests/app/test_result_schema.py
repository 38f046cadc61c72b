from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field, computed_field

from perdure import Agent, tool
from perdure.app.app import App, build_declared_definition
from perdure.app.definition import ToolSpec
from perdure.app.mcp.schema import SchemaSignature
from perdure.app.results import serialize_result
from perdure.client.check.changes import find_changes
from perdure.tools.arguments import substitute_references


@dataclass
class Line:
    sku: str
    price: Decimal


class Order(BaseModel):
    number: int = Field(serialization_alias="id")
    state: Literal["open", "paid"]
    lines: list[Line]
    notes: dict[str, Any]
    replaces: Order | None = None

    @computed_field
    def count(self) -> int:
        return len(self.lines)


def create_tool_returning(annotation):
    def get_result(): ...

    get_result.__annotations__["return"] = annotation
    return tool(get_result)


def test_the_declared_fields_match_the_paths_that_references_resolve():
    spec = ToolSpec.from_tool(create_tool_returning(Order))
    order = Order(number=1, state="paid", lines=[Line("a", Decimal(2))], notes={"gift": {"to": "Bo"}})
    result = serialize_result(order.model_copy(update={"replaces": order}))
    for path, value in {"id": 1, "count": 1, "lines.0.price": "2", "notes.gift.to": "Bo", "replaces.id": 1}.items():
        assert spec.explain_missing_path(path.split(".")) is None
        assert substitute_references(f"$a.{path}", {"a": result}) == value
    for path, expected_explanation in {
        "number": "fields there",
        "lines.sku": "a list",
        "id.x": "no fields",
        "lines.0.skew": "sku",
    }.items():
        assert expected_explanation in spec.explain_missing_path(path.split("."))
    assert spec.result_outline.startswith('{id: integer, state: "open"|"paid", lines: [{sku: string, price: string}]')


@pytest.mark.parametrize("annotation", [Any, str, dict, "NotImported", "not python", object, type("Frame", (), {})])
def test_a_result_of_unknown_shape_may_have_any_field(annotation):
    assert ToolSpec.from_tool(create_tool_returning(annotation)).explain_missing_path(["a", "0"]) is None


def test_a_servers_wrapped_result_is_described_as_it_is_stored():
    wrapped = {"type": "object", "properties": {"result": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
    spec = ToolSpec.from_tool(create_tool_returning(Any)).model_copy(
        update={"returns": SchemaSignature("", {}, wrapped).returns}
    )
    assert spec.result_outline == "integer"
    assert substitute_references(["$a.0", "$a.result.0"], {"a": {"_text": "Found 1", "result": [7]}}) == [7, 7]
    assert SchemaSignature("", {}, {"properties": ["broken"]}).returns is None


def create_typed_dict(**types):
    return TypedDict("Result", types)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (Order, Order, []),
        (Any, Order, []),
        (create_typed_dict(a=int), create_typed_dict(a=int, b=str), [("minor", ["result.b is new"])]),
        (
            list[create_typed_dict(a=int, b=str)],
            list[create_typed_dict(a=int)],
            [("major", ["result[].b was removed"])],
        ),
        (
            create_typed_dict(a=int),
            create_typed_dict(a=int | None),
            [("major", ["result.a was integer and is integer|null"])],
        ),
        (Literal["a", "b"], Literal["a"], [("major", ['result was "a"|"b" and is "a"'])]),
        (Order, Any, [("major", ["the type of the result is no longer declared"])]),
    ],
)
def test_a_removed_or_retyped_result_field_is_a_major_change(old, new, expected):
    deployed = build_declared_definition(App([Agent("a", tools=[create_tool_returning(old)])]))
    changes = find_changes(deployed, App([Agent("a", tools=[create_tool_returning(new)])]))
    assert [(change.level, change.details) for change in changes] == expected
