"""A tool's result is serialized completely, or the output states what was omitted."""

import itertools
import json
import sqlite3
from collections import deque
from contextlib import closing
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from pydantic import BaseModel, Field

from perdure import Agent, tool
from perdure.app.results import serialize_result
from perdure.core.utils.text import to_text
from perdure.testing import call


async def test_the_model_sees_every_row_of_a_data_frame(start_harness):
    @tool(effect="read")
    def get_sales():
        return pd.DataFrame({"day": range(80), "sold": [1.5, None] * 40})

    harness = await start_harness(Agent("a", tools=[get_sales]), call("get_sales"), "Done.")
    await harness.run("Go.")
    rows = [{"day": day, "sold": None if day % 2 else 1.5} for day in range(80)]
    assert json.loads(harness.model.requests[1].results[0]) == rows


class Address(BaseModel):
    city: str
    floors: list[int] = []


class Named:
    def __str__(self):
        return "odd"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"a": Decimal("1.50"), "b": Named(), "c": float("nan")}, {"a": "1.50", "b": "odd", "c": "NaN"}),
        ([Address(city="\ud800"), b"caf\xc3\xa9"], [{"city": "\ufffd", "floors": []}, "café"]),
        ({"all": np.arange(2000)}, {"all": list(range(2000))}),
        ([np.int64(7), np.bool_(True), np.float32(0.5)], [7, True, 0.5]),
        (pd.Series(range(100)), list(range(100))),
        (pd.Series({"Oslo": 3}, name="n"), [{"index": "Oslo", "n": 3}]),
        (pd.DataFrame({"city": ["a", "a"], "n": [1, 2]}).groupby("city").sum(), [{"city": "a", "n": 3}]),
        (pd.DataFrame({"id": [2**60 + 1], "x": [0.5]}), [{"id": 2**60 + 1, "x": 0.5}]),
        (pd.DataFrame({"at": pd.to_datetime(["2026-01-02", None])}), [{"at": "2026-01-02T00:00:00"}, {"at": None}]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2]]}),
        ([MappingProxyType({"a": 1}), {"a": 1}.values(), range(2), deque([1])], [{"a": 1}, [1], [0, 1], [1]]),
        ([{"n": index} for index in range(1234)], [{"n": index} for index in range(1234)]),
        (b"\xff\x00", "[2 bytes that are not UTF-8 text, in base64:] /wA="),
    ],
    ids=range(13),
)
def test_a_result_is_serialized_without_loss(result, expected):
    assert serialize_result(result) == expected


def create_unprintable_object(error):
    class Receipt:
        def __repr__(self):
            raise error

    return Receipt()


def test_an_unserializable_value_gets_a_placeholder_and_other_values_are_preserved():
    cyclic_list = []
    nested_list = []
    cyclic_list.append(cyclic_list)
    for _ in range(5000):
        nested_list = [nested_list]
    unserializable_values = {
        "plain": object(),
        "repr": create_unprintable_object(SystemExit(1)),
        "loop": cyclic_list,
        "deep": nested_list,
        "huge": 10**5000,
    }
    serialized = serialize_result([{"id": 7, **unserializable_values, "shown": SimpleNamespace(a=1)}])[0]
    assert serialized["id"] == 7
    assert to_text(serialized).count("could not be stored") == 5
    assert "type object" in serialized["plain"]
    assert "type Receipt" in serialized["repr"]
    assert "contains itself" in serialized["loop"][0]
    assert "a=1" in serialized["shown"]
    assert "SimpleNamespace prints, which may leave things out" in serialized["shown"]


def test_serialization_of_a_densely_cyclic_graph_is_aborted():
    nodes = [{"id": index} for index in range(30)]
    for node in nodes:
        node["peers"] = list(nodes)
    assert "contains itself in many places" in to_text(serialize_result(nodes))


async def test_a_write_whose_result_cannot_be_printed_has_succeeded(start_harness):
    refunds = []

    @tool
    def issue_refund():
        refunds.append(1)
        return create_unprintable_object(RuntimeError("The session is closed."))

    harness = await start_harness(Agent("a", tools=[issue_refund]), call("issue_refund"), lambda request: request.last)
    result = await harness.run("Go.")
    assert [action.status for action in await harness.actions(result, "tool")] == ["succeeded"]
    assert refunds == [1]
    assert result.answer.startswith("The call succeeded. [A value of type Receipt could not be stored")


def test_a_long_or_infinite_result_is_truncated_at_the_limit(monkeypatch):
    monkeypatch.setattr("perdure.app.results.MAX_RESULT_CHARS", 20_000)
    result = {"rows": [{"n": index, "é": ",:"} for index in range(1500)], "more": {}}
    text = to_text(result)
    assert serialize_result(result) == f"{text[:20_000]}\n[The other {len(text) - 20_000} characters were not kept.]"
    assert serialize_result([",:" * 9000]) == [",:" * 9000]
    assert serialize_result(itertools.count()).startswith("[0, 1, 2, ")


ORDER_QUERY = "select 'A-17' as id, 120 as total, 45 as refunded"
ORDER = {"id": "A-17", "total": 120, "refunded": 45}


def test_sqlalchemy_rows_keep_their_column_names():
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as connection:
        query = sqlalchemy.text(ORDER_QUERY)
        assert serialize_result(connection.execute(query)) == [ORDER]
        assert serialize_result(connection.execute(query).one()) == ORDER
        assert serialize_result({"orders": connection.execute(query).all()}) == {"orders": [ORDER]}
        assert serialize_result(connection.execute(query).mappings().all()) == [ORDER]


class Stock(NamedTuple):
    sku: str
    quantity: int


def test_named_tuples_keep_their_field_names():
    stock = Stock("A-17", 120)
    expected = {"sku": "A-17", "quantity": 120}
    assert serialize_result(stock) == expected
    assert serialize_result([stock] * 600) == [expected] * 600
    assert serialize_result([{"rows": (stock, (1, 2))}]) == [{"rows": [expected, [1, 2]]}]


def test_a_named_tuple_in_a_model_keeps_its_field_names():
    class Report(BaseModel):
        low_stock: list[Stock] = Field(serialization_alias="lowStock")

    assert serialize_result(Report(low_stock=[Stock("A-17", 2)])) == {"lowStock": [{"sku": "A-17", "quantity": 2}]}


def test_the_result_schema_of_a_named_tuple_is_an_object():
    @tool(effect="read")
    def get_stock() -> Stock:
        """Look up the stock."""
        return Stock("A-17", 120)

    assert get_stock.signature.returns["properties"] == {"sku": {"type": "string"}, "quantity": {"type": "integer"}}


def test_sqlite_rows_keep_their_column_names():
    with closing(sqlite3.connect(":memory:")) as connection:
        assert serialize_result(connection.execute(ORDER_QUERY)) == [ORDER]
        connection.row_factory = sqlite3.Row
        assert serialize_result(connection.execute(ORDER_QUERY).fetchall()) == [ORDER]
        assert serialize_result(connection.execute("select 1 as id, 2 as id").fetchone()) == {
            "columns": ["id", "id"],
            "values": [1, 2],
        }
        assert list(serialize_result(connection.execute("select x'ff' as photo").fetchone())) == ["photo"]
