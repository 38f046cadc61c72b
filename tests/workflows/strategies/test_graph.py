"""Execution of a `Graph`: loops, state merging and invalid state updates."""

import pytest

from perdure import TaskFailed
from perdure.strategies import Edge, Graph
from tests.support.review_loop import ReviewState, make_review_loop
from tests.support.teams import TeamScript, make_agent


async def test_a_graph_loops_while_its_condition_is_true_and_applies_its_merge_rules(start_harness):
    reviews = [{"approved": False, "remarks": ["no tests"]}, {"approved": True, "remarks": ["fine"]}]
    script = TeamScript(coder=["v1", "v2"], reviewer=reviews)
    harness = await start_harness(make_agent("team", strategy=make_review_loop()), script, history_events=30)
    result = await harness.run("Sort a list.")
    assert (result.status, result.answer) == ("completed", "v2")
    assert result.output == {
        "goal": "Sort a list.",
        "code": "v2",
        "approved": True,
        "remarks": ["no tests", "fine"],
        "rounds": 2,
    }
    assert script.get_goal("reviewer", 1) == "Review v2"
    assert "no tests" in script.get_goal("coder", 1)


async def test_a_graph_stops_at_its_limit_of_20_steps(start_harness):
    nodes = {"spin": lambda state: {"rounds": state.rounds + 1}}
    graph = Graph(ReviewState, nodes, [Edge("spin", "spin", lambda state: True)])
    harness = await start_harness(make_agent("team", strategy=graph))
    result = await harness.run("Spin.")
    assert result.status == "exhausted"
    assert "cap of 20 steps" in result.reason
    assert '"rounds": 20' in result.answer


@pytest.mark.parametrize(
    ("faulty_node", "expected_error"),
    [
        (lambda state: {"code": "b"}, "both wrote 'code'"),
        (lambda state: {"cod": "b"}, "wrote 'cod'. The state's fields: code"),
        (lambda state: {"rounds": "many"}, "not a valid ReviewState: rounds"),
        (lambda state: 1 / 0, r"test_graph\.py, line \d+: ZeroDivisionError"),
    ],
)
async def test_an_invalid_state_update_fails_the_task_with_its_cause(start_harness, faulty_node, expected_error):
    graph = Graph(ReviewState, {"a": lambda state: {"code": "a"}, "b": faulty_node}, start=["a", "b"])
    harness = await start_harness(make_agent("team", strategy=graph))
    with pytest.raises(TaskFailed, match=expected_error):
        await harness.run("Go.")
