import uuid
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model

from perdure.client.check.schema_diff import compare_schemas


class Tree(BaseModel):
    name: str
    children: list[Tree] = []


class NumberedTree(BaseModel):
    name: int
    children: list[NumberedTree] = []


def build_model(**fields):
    return create_model("Model", **fields)


def get_change_level(old, new):
    differences = compare_schemas(*(build_model(value=item).model_json_schema() for item in (old, new)))
    return min((item.level for item in differences), default=None)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (int, float),
        (str, str | None),
        (str, object),
        (Literal["a"], Literal["a", "b"]),
        (Literal["a", "b"], str),
        (Annotated[int, Field(le=5)], Annotated[int, Field(le=9)]),
        (Annotated[int, Field(ge=1)], Annotated[int, Field(ge=0)]),
        (Annotated[str, Field(pattern="^a")], str),
        (uuid.UUID, str),
        (list[int], list[int | str]),
        (tuple[int, int], tuple[int, float]),
        (dict[str, int], dict[str, float]),
        (build_model(a=int), build_model(a=(int, 1))),
        (build_model(a=int), build_model(a=int, b=(int, 1))),
        (build_model(a=int) | None, build_model(a=float) | None),
    ],
    ids=str,
)
def test_widening_is_minor_and_narrowing_major(narrow, wide):
    assert [get_change_level(narrow, wide), get_change_level(wide, narrow), get_change_level(wide, wide)] == [
        "minor",
        "major",
        None,
    ]


def test_comparison_of_recursive_types_terminates():
    assert [get_change_level(Tree, Tree), get_change_level(Tree, NumberedTree)] == [None, "major"]
    assert (
        compare_schemas(*[TypeAdapter(Literal["a", "b"]).json_schema(), {"enum": ["b", "a"], "type": "string"}]) == []
    )
