"""The team strategies' prompts, on the default local model."""

import pytest
from pydantic import BaseModel

from perdure import Agent
from perdure.strategies import Graph, Node

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]


def create_agent(*arguments, **options):
    return Agent(*arguments, model_settings={"max_tokens": 120}, **options)


async def run_on_local_model(start_harness, team, goal):
    """Run a task and return its result. Print the model's replies, which pytest displays if the test fails."""
    harness = await start_harness(team, model=None, lease_seconds=60)
    result = await harness.run(goal)
    for action in await harness.actions(result, "model"):
        print(f"{action.purpose}: {action.text!r}")
    print(result)
    return result


async def test_a_supervisor_assigns_accepts_and_answers(start_harness):
    member = create_agent(
        "keeper", "The door code is 4711. Answer in one sentence.", description="Knows the door code."
    )
    team = create_agent("lead", strategy="supervisor", members=[member])
    result = await run_on_local_model(start_harness, team, "What is the door code?")
    assert result.status == "completed"
    assert "4711" in result.answer


async def test_parallel_results_are_compared_and_merged(start_harness):
    """The default model hallucinates prices, so the merged answer is checked only in part."""
    members = [
        create_agent("hotel", "Reply only: The hotel costs 90 euros."),
        create_agent("train", "Reply only: The train costs 40 euros."),
    ]
    team = create_agent("trip", strategy="parallel", members=members)
    result = await run_on_local_model(start_harness, team, "What do the hotel and the train cost?")
    assert result.status == "completed"
    assert "90" in result.answer
    assert "could not be compared" not in str(result.conflicts)


async def test_a_graph_node_uses_the_state_that_an_earlier_node_wrote(start_harness):
    class Location(BaseModel):
        capital: str = ""
        river: str = ""

    nodes = {
        "first": Node(create_agent("capitals", "Name only the country's capital."), into="capital"),
        "second": Node(create_agent("rivers", "Name only the river of the capital."), into="river"),
    }
    team = Agent("atlas", strategy=Graph(Location, nodes, [("first", "second")], answer="river"))
    result = await run_on_local_model(start_harness, team, "Which river runs through the capital of France?")
    assert result.status == "completed"
    assert "Seine" in result.answer
