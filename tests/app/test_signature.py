"""Tool signatures: partials, typed dicts, argument coercion and result descriptions."""

import functools
import typing
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal, NotRequired, TypeVar

import pytest
from pydantic import BaseModel, SecretStr
from temporalio import activity

from perdure import Agent, ToolContext, tool
from perdure.app.mcp.schema import SchemaSignature
from perdure.app.results import to_jsonable
from perdure.app.signature import InvalidArgumentsError
from perdure.testing import call

T = TypeVar("T")


def get_balance(ctx: ToolContext, account: str, currency: str, licence: object = None) -> str:
    """Read the balance.

    Args:
        account: Whose it is.
        currency: As three letters.
    """
    return f"{account} {currency} {licence} {ctx.user}"


async def test_a_partials_bound_arguments_are_hidden_from_the_model_and_cannot_be_overridden(start_harness):
    partial_function = functools.partial(get_balance, account="acct-17", licence="lic-4711")
    calls = [call("get_balance", currency="EUR", account="acct-99"), call("get_balance", currency="EUR")]
    harness = await start_harness(Agent("a", tools=[partial_function]), calls, "Done.")
    await harness.run("Go.", user="ann")
    [declared] = harness.model.requests[0].body["tools"]
    assert declared["function"]["description"] == "Read the balance."
    assert declared["function"]["parameters"]["properties"] == {
        "currency": {"type": "string", "description": "As three letters."}
    }
    error_result, success_result = harness.model.requests[1].results
    assert "account: unknown argument" in error_result
    assert success_result == "acct-17 EUR lic-4711 ann"


def send_payment(bank: object, account: str, cents: int) -> str:
    """Pay."""
    return f"{bank} {account} {cents}"


def wrap_function(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(send_payment, "B", "A"),
        functools.partial(send_payment, account="A", bank="B"),
        functools.update_wrapper(functools.partial(send_payment, "B", account="A"), send_payment),
        functools.partial(
            functools.update_wrapper(functools.partial(send_payment, bank="B"), send_payment), account="A"
        ),
        wrap_function(functools.update_wrapper(functools.partial(send_payment, "B", account="A"), send_payment)),
    ],
    ids=["positional", "by name", "with the function's name", "nested", "decorated"],
)
def test_positional_keyword_nested_and_wrapped_partials_have_the_same_signature(function):
    partial_tool = tool(function)
    assert partial_tool.name == "send_payment"
    assert partial_tool.description == "Pay."
    assert list(partial_tool.signature.schema["properties"]) == ["cents"]
    assert (
        partial_tool.bind_arguments(ToolContext(), partial_tool.signature.validate_arguments({"cents": 5}))() == "B A 5"
    )


def test_a_partial_of_a_tool_keeps_its_approval():
    assert tool(functools.partial(tool(send_payment, approval=True), "B", "A")).options.approval is True


def test_a_bound_argument_that_is_passed_with_its_bound_value_is_accepted():
    signature = tool(functools.partial(send_payment, "B", account="A")).signature
    assert signature.validate_arguments({"account": "A", "cents": 5}) == {"cents": 5}


async def test_a_partial_runs_in_a_subprocess(start_harness, tmp_path):
    (app := tmp_path / "partial_app.py").write_text(
        "import functools\n"
        "from perdure import Agent, tool\n"
        "def greet(name: str, greeting: str) -> str:\n"
        "    return f'{greeting}, {name}'\n"
        "agent = Agent('a', tools=[tool(functools.partial(greet, greeting='Hei'), process=True)])\n"
    )
    harness = await start_harness(Path(app), call("greet", name="Ann"), lambda request: request.last)
    assert (await harness.run("Go.")).answer == "Hei, Ann"


class Line(typing.TypedDict):
    item: str
    count: NotRequired[int]


class Part(typing.TypedDict, total=False):
    name: typing.Required[str]
    parts: list[Part]


class Page[T](typing.TypedDict):
    items: list[T]


@dataclass
class Basket:
    page: Page[Line]


def test_a_typed_dict_of_the_standard_library_is_described_and_checked_at_any_depth():
    @tool
    def place_order(lines: list[Line] | None, part: Part, basket: Basket): ...

    valid_arguments = {"lines": [{"item": "a"}], "part": {"name": "a", "parts": [{"name": "b"}]}}
    basket = {"page": {"items": [{"item": "b", "count": 2}]}}
    assert place_order.signature.validate_arguments({**valid_arguments, "basket": basket}) == {
        **valid_arguments,
        "basket": Basket(**basket),
    }
    assert place_order.signature.schema["$defs"]["Line"]["required"] == ["item"]
    with pytest.raises(InvalidArgumentsError, match=r"part.parts.0.name: Field required; basket.page.items.0.count"):
        invalid_arguments = {
            "part": {"name": "a", "parts": [{}]},
            "basket": {"page": {"items": [{"item": "b", "count": "x"}]}},
        }
        place_order.signature.validate_arguments(valid_arguments | invalid_arguments)


async def test_a_typed_dict_of_the_standard_library_is_an_output(start_harness):
    class Total(typing.TypedDict):
        cents: int

    harness = await start_harness(Agent("a", output=list[Total]), '[{"cents": 5}]')
    assert (await harness.run("Go.")).output == [{"cents": 5}]


class Address(BaseModel):
    city: str
    floors: list[int] = []


def build_signatures(annotation):
    """Return a function signature and an MCP schema signature for one parameter of type `annotation`."""

    def accept_value(value): ...

    accept_value.__annotations__["value"] = annotation
    function_signature = tool(accept_value).signature
    return [function_signature, SchemaSignature("", function_signature.schema)]


@pytest.mark.parametrize(
    ("annotation", "sent_value", "expected"),
    [
        (list[str], '["a", "b"]', ["a", "b"]),
        (list[int] | None, "[1, 2]", [1, 2]),
        (list[int] | None, "None", None),
        (dict[str, bool], '{"a": "true"}', {"a": True}),
        (Address, {"city": "Oslo", "floors": "[1]"}, {"city": "Oslo", "floors": [1]}),
        (list[Address], ['{"city": "Oslo", "floors": []}'], [{"city": "Oslo", "floors": []}]),
        (tuple[int, str], '["1", 2]', [1, "2"]),
        (Literal[1, 2], "2", 2),
        (float, "19.99", 19.99),
        (bool, "True", True),
        (str, 1042, "1042"),
        # These already have a type that the schema allows.
        (str, "[1]", "[1]"),
        (str | None, "null", "null"),
        (list[str] | str, '["a"]', '["a"]'),
        (list[str], '["[1]", "007"]', ["[1]", "007"]),
    ],
)
def test_a_value_of_another_json_type_is_coerced_to_the_schemas_type(annotation, sent_value, expected):
    assert [
        to_jsonable(signature.validate_arguments({"value": sent_value})) for signature in build_signatures(annotation)
    ] == [{"value": expected}] * 2


@pytest.mark.parametrize(
    ("annotation", "sent_value"),
    [
        (list[str], "a, b"),
        (list[str], '"a"'),
        (list[int], "[1.5]"),
        (list[float], "[NaN]"),
        (list[Decimal], "[0.10000000000000000001]"),
        (str, 1.10),
        (str, True),
        (str, ["a"]),
    ],
)
def test_an_ambiguous_or_lossy_coercion_is_refused(annotation, sent_value):
    for signature in build_signatures(annotation):
        with pytest.raises(InvalidArgumentsError, match="value"):
            signature.validate_arguments({"value": sent_value})


class Login(BaseModel):
    password: SecretStr


async def test_an_activity_gets_converted_arguments_and_the_values_of_secret_types(start_harness):
    @activity.defn
    async def enrol_user(tags: list[str], login: dict[str, str]) -> str:
        return f"{tags} {login['password'][::-1]}"

    enrol_user.__annotations__["login"] = Login  # as the tool declares it; the activity has been defined with a dict
    reply = call("enrol_user", tags='["a"]', login={"password": "otter"})
    harness = await start_harness(Agent("a", tools=[enrol_user]), reply, lambda request: request.last)
    assert (await harness.run("Go.")).answer == "['a'] retto"


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        ("Get it.\n\nReturns:\n    The total: in cents,\n    with tax.", "The total: in cents, with tax."),
        (
            "Get it.\n\nArgs:\n    order: Its id.\n\nReturns: the total in cents\n\nRaises:\n    X: no",
            "the total in cents",
        ),
        ("Get it.\n\n:param order: Its id.\n:return: the total in cents", "the total in cents"),
        ("Get it.\n\nReturns\n-------\ntotal : int\n    in cents", "total: in cents"),
        ("Get it.\n\nReturns: the total in cents", ""),  # the description already includes it
        ("Get it.", ""),
    ],
)
def test_the_result_description_is_parsed_from_each_docstring_style(docstring, expected):
    def get_total(order: str): ...

    get_total.__doc__ = docstring
    assert tool(get_total).signature.result_description == expected
