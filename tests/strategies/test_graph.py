"""Validation and rendering of a `Graph` definition."""

import pytest

from perdure import PerdureError
from perdure.strategies import Graph
from tests.support.review_loop import ReviewState, is_rejected, make_review_loop
from tests.support.teams import make_agent


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"edges": [("a", "bb")]}, "no node 'bb'; the nodes are: b"),
        ({"edges": []}, "no path leads to 'b'"),
        ({"edges": [("a", "b"), ("b", "a")]}, "never ends"),
        ({"merge": {"remark": "add"}}, "no field 'remark'; its fields are: remarks"),
        ({"nodes": {"a": make_agent("mute"), "b": is_rejected}}, "'a' writes nothing"),
        ({"nodes": {}}, "needs a node"),
    ],
)
def test_an_invalid_graph_is_rejected_when_it_is_defined(options, expected_error):
    with pytest.raises(PerdureError, match=expected_error):
        Graph(ReviewState, **{"nodes": {"a": is_rejected, "b": is_rejected}, "edges": [("a", "b")], **options})


def test_a_graph_is_rendered_as_mermaid():
    assert [line.strip() for line in make_review_loop().mermaid().splitlines()] == [
        "flowchart TD",
        "start((start))",
        'n0["code"]',
        'n1["review"]',
        'n2["count"]',
        "start --> n0",
        "n0 --> n1",
        "n0 --> n2",
        'n1 -. "is_rejected" .-> n0',
    ]


def test_node_names_are_escaped_in_mermaid():
    assert 'n0["#34;#93; end"]' in Graph(ReviewState, {'"] end': is_rejected}).mermaid()
