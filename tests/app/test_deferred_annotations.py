"""Annotations that name what is defined later, locally, or only for type checkers. None of them is quoted."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypedDict

import pydantic
import pytest

from perdure import Agent, PerdureError, tool
from perdure.app.app import App
from perdure.testing import call

if TYPE_CHECKING:
    from decimal import Decimal

    from perdure import ToolContext


def needs_approval(context: ToolContext, parcel: Parcel) -> Decimal:
    return parcel.weight > 100


def undo_shipment(ctx: ToolContext, result: Decimal) -> None:
    pass


@tool(approval=needs_approval, undo=undo_shipment)
def ship(context: ToolContext, parcel: Parcel, labels: Annotated[list[Label], "labels"] | None = None) -> Receipt:
    return Receipt(lines=[Line(f"{context.user}: {parcel.weight} kg, {labels[0]['text']}")])


class Receipt(pydantic.BaseModel):
    lines: list[Line]


class Parcel(pydantic.BaseModel):
    weight: int


class Label(TypedDict):
    text: str


@dataclass
class Line:
    text: str


def get_price(ctx: ToolContext, currency: str, parcel: Parcel) -> Decimal:
    return f"{parcel.weight} {currency}"


def wrap_function(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Shop:
    class Size(pydantic.BaseModel):
        weight: int

    def __call__(self, ctx: ToolContext, currency: str, parcel: Parcel) -> Decimal:
        return f"{parcel.weight} {currency}"

    @tool
    def get_price(self, ctx: ToolContext, currency: str, parcel: Size) -> Decimal:
        return f"{parcel.weight} {currency}"


async def test_a_tool_its_hooks_and_an_output_may_name_later_and_type_checking_only_types(start_harness):
    def get_instructions(ctx: ToolContext) -> Decimal:
        return f"Serve {ctx.user}."

    def check_answer(ctx: ToolContext, answer: Receipt) -> Decimal | None:
        return None

    agent = Agent("a", get_instructions, tools=[ship], output=Receipt, checks=[check_answer])
    arguments = {"parcel": {"weight": 2}, "labels": [{"text": "fragile"}]}
    harness = await start_harness(agent, call("ship", **arguments), lambda request: request.last)
    result = await harness.run("Ship.", user="ann")
    assert result.output == {"lines": [{"text": "ann: 2 kg, fragile"}]}


def test_a_result_is_restored_to_a_type_that_is_defined_after_its_tool():
    assert ship.signature.restore_result({"lines": [{"text": "a"}]}) == Receipt(lines=[Line("a")])


@pytest.mark.parametrize(
    "function",
    [get_price, wrap_function(get_price), functools.partial(get_price), Shop(), Shop().get_price],
    ids=["function", "decorated", "partial", "callable", "method"],
)
def test_a_result_type_that_is_imported_only_for_type_checkers_is_treated_as_undeclared(function):
    signature = tool(function, name="get_price").signature
    assert signature.takes_context
    assert signature.validate_arguments({"currency": "EUR", "parcel": {"weight": "2"}})["parcel"].weight == 2
    assert signature.returns is None
    assert signature.restore_result("2 EUR") == "2 EUR"


def test_a_tool_may_name_local_classes_that_are_defined_after_it():
    @tool
    def pack_boxes(ctx: ToolContext, boxes: list[Box]) -> Box:
        return boxes[0]

    class Box(pydantic.BaseModel):
        inner: Box | None = None

    App([Agent("a", tools=[pack_boxes], output=Box)])
    assert pack_boxes.signature.validate_arguments({"boxes": [{"inner": {}}]}) == {"boxes": [Box(inner=Box())]}
    assert pack_boxes.signature.restore_result({"inner": None}) == Box()


def test_an_argument_whose_type_is_imported_only_for_type_checkers_is_refused_by_name():
    class Bill(pydantic.BaseModel):
        total: Decimal

    def pay_amounts(amounts: list[Decimal]) -> str:
        return "paid"

    def pay_bill(bill: Bill) -> str:
        return "paid"

    for function in (pay_amounts, pay_bill):
        with pytest.raises(PerdureError, match=r"Tool 'pay_.*'Decimal' is not defined.*TYPE_CHECKING"):
            App([Agent("a", tools=[function])])


@pytest.mark.parametrize("base", [pydantic.BaseModel, TypedDict])
def test_an_output_whose_field_type_is_imported_only_for_type_checkers_is_refused_by_name(base):
    class Bill(base):
        total: Decimal

    with pytest.raises(PerdureError, match=r"output of agent 'a'.*'Decimal' is not defined.*TYPE_CHECKING"):
        App([Agent("a", output=Bill)])


async def test_a_yaml_app_runs_a_tool_with_deferred_annotations_in_a_subprocess(start_harness, tmp_path):
    (tmp_path / "deferred_scales.py").write_text(
        "from typing import TYPE_CHECKING\n"
        "import pydantic\n"
        "if TYPE_CHECKING:\n"
        "    from perdure import ToolContext\n"
        "def weigh(ctx: ToolContext, parcel: Weight) -> Weight:\n"
        "    return parcel\n"
        "class Weight(pydantic.BaseModel):\n"
        "    grams: int\n"
    )
    app = tmp_path / "app.yaml"
    app.write_text(
        "agents:\n"
        "  - name: a\n"
        "    output: deferred_scales:Weight\n"
        "    tools:\n"
        "      - { tool: 'deferred_scales:weigh', process: true }\n"
    )
    harness = await start_harness(app, call("weigh", parcel={"grams": 5}), lambda request: request.last)
    assert (await harness.run("Weigh.")).output == {"grams": 5}
