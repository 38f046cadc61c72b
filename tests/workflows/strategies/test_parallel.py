"""The `parallel` strategy: voting, model merges and confidence thresholds."""

import re

import pytest
from pydantic import create_model

from perdure import PerdureError
from perdure.app.app import App
from perdure.strategies import Parallel
from tests.support.teams import UNAUTHORIZED_REPLY, ScoredAnswer, TeamScript, make_agent


async def test_a_vote_reports_the_minority_and_tolerates_a_failed_member(start_harness):
    team = make_agent("team", strategy=Parallel(merge="vote"), members=[make_agent(name) for name in "abcd"])
    harness = await start_harness(team, TeamScript(a="Lyon", b="Oslo.", c=" oslo", d=UNAUTHORIZED_REPLY))
    result = await harness.run("Where?")
    assert (result.status, result.answer) == ("completed", "Oslo.")
    assert result.conflicts == ["b, c (support 2): Oslo.", "a (support 1): Lyon"]
    assert "d is failed" in result.reason


async def test_weight_times_confidence_can_outweigh_a_majority(start_harness):
    script = TeamScript(
        a={"answer": "Lyon", "confidence": 0.9},
        b={"answer": "Oslo", "confidence": 0.8},
        c={"answer": "Oslo", "confidence": 0.5},
    )
    members = [make_agent(name, output=ScoredAnswer) for name in "abc"]
    team = make_agent("team", strategy=Parallel(merge="weighted", weights={"a": 2}), members=members)
    harness = await start_harness(team, script)
    result = await harness.run("Where?")
    assert result.output["answer"] == "Lyon"
    assert [re.search(r"support (.*?)\)", conflict)[1] for conflict in result.conflicts] == ["1.8", "1.3"]


@pytest.mark.parametrize(("second_answer", "conflicts"), [("Lyon", []), ("Oslo", ["a says Lyon, b says Oslo"])])
async def test_the_merge_prompt_contains_the_answers_and_their_conflicts(start_harness, second_answer, conflicts):
    team = make_agent("team", strategy="parallel", members=[make_agent("a"), make_agent("b")])
    script = TeamScript(a="Lyon", b=second_answer, aside={"conflicts": conflicts}, team="Merged.")
    harness = await start_harness(team, script)
    result = await harness.run("Go.")
    assert (result.answer, result.conflicts) == ("Merged.", conflicts)
    assert len(script.requests["aside"]) == len(conflicts)
    for expected_text in ["a: Lyon", f"b: {second_answer}", *conflicts]:
        assert expected_text in script.get_goal("team")


def make_scored_team(min_confidence):
    members = [make_agent(name, output=ScoredAnswer) for name in "ab"]
    return make_agent("team", strategy=Parallel(min_confidence=min_confidence), members=members)


@pytest.fixture
def scored_script():
    return TeamScript(a={"answer": "Lyon", "confidence": 0.6}, b={"answer": "Lyon", "confidence": 0.2}, team="Merged.")


async def test_the_merge_prompt_contains_the_confidences(start_harness, scored_script):
    harness = await start_harness(make_scored_team(min_confidence=0.6), scored_script)
    assert (await harness.run("Where?")).answer == "Merged."
    assert "a has confidence 0.6, b has confidence 0.2." in scored_script.get_goal("team")


async def test_a_team_escalates_if_no_member_reaches_min_confidence(start_harness, scored_script):
    harness = await start_harness(make_scored_team(min_confidence=0.7), scored_script)
    result = await harness.run("Where?")
    assert (result.status, result.usage.steps) == ("escalated", 2)
    assert "Lyon" in result.handoff["draft"]
    assert "The highest confidence is 0.6, from a." in result.reason


@pytest.mark.parametrize(
    "output_type", [None, dict, create_model("A", confidence=str), create_model("A", confidence=float | None)]
)
def test_min_confidence_requires_a_numeric_confidence_field_in_each_members_output(output_type):
    with pytest.raises(PerdureError, match="member 'a' has no field `confidence`"):
        App([make_agent("team", strategy=Parallel(min_confidence=0.5), members=[make_agent("a", output=output_type)])])
