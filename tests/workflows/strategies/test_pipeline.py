"""The `pipeline` strategy, which runs its members sequentially."""

import pytest

from perdure import TaskFailed
from tests.support.teams import UNAUTHORIZED_REPLY, ScoredAnswer, TeamScript, make_agent

PIPELINE = make_agent("team", strategy="pipeline", members=[make_agent("writer"), make_agent("editor")])


async def test_a_pipeline_passes_each_result_to_the_next_member(start_harness, database_url):
    script = TeamScript(writer="a draft \0", editor="the final text")
    harness = await start_harness(PIPELINE, script, database_url=database_url)
    result = await harness.run("Write.")
    assert (result.status, result.answer, result.usage.steps) == ("completed", "the final text", 2)
    assert script.get_goal("writer") == "Write."
    assert "a draft \0" in script.get_goal("editor")
    messages = await harness.actions(result, "message")
    assert [(message.name, message.input["from"], message.input["to"], message.status) for message in messages] == [
        ("assignment", "team", "writer", "processed"),
        ("result", "writer", "team", "processed"),
        ("assignment", "team", "editor", "processed"),
        ("result", "editor", "team", "processed"),
    ]


async def test_a_pipeline_stops_at_a_member_that_fails(start_harness):
    script = TeamScript(writer=UNAUTHORIZED_REPLY)
    harness = await start_harness(PIPELINE, script)
    with pytest.raises(TaskFailed, match=r"writer: .*bad key"):
        await harness.run("Write.")
    assert "editor" not in script.requests


async def test_a_team_with_an_output_type_generates_the_typed_output(start_harness):
    team = make_agent("team", strategy="pipeline", members=[make_agent("a")], output=ScoredAnswer)
    harness = await start_harness(team, TeamScript(team={"answer": "42", "confidence": 1}))
    assert (await harness.run("Guess.")).output == {"answer": "42", "confidence": 1}
