"""The `tree` strategy, a search over thoughts that the model proposes."""

import threading

import pytest

from perdure import Agent, PerdureError, tool
from perdure.strategies import Tree
from perdure.testing import call
from tests.support.strategies import call_then_answer, get_step_statuses, list_requests, make_script, propose_thought


def make_scorer(scores_by_path):
    return lambda ctx, goal, thoughts: scores_by_path.get(thoughts[-1].strip("<>"), 0)


async def test_the_search_prunes_expands_and_backtracks(start_harness):
    scorer = make_scorer({"1": 0.1, "2": 0.9, "3": 0.5, "21": 0.6, "32": 0.7, "321": 1})
    agent = Agent("a", strategy=Tree(score=scorer), budget={"steps": 30})
    harness = await start_harness(agent, make_script(propose=propose_thought))
    task = await harness.start("Solve it.")
    assert (await task.result()).status == "completed"
    expanded_paths = [propose_thought(request)[1:-2] for request in list_requests(harness, "propose")]
    assert list(dict.fromkeys(expanded_paths)) == ["", "2", "21", "3", "32"]
    assert "1. <3>\n2. <32>\n3. <321>" in list_requests(harness, "answer")[0].text
    statuses = await get_step_statuses(task)
    assert [node_id for node_id, status in statuses.items() if status == "chosen"] == ["3", "3.2", "3.2.1"]
    assert statuses["1"] == "pruned"


async def test_branches_are_proposed_concurrently_and_a_duplicate_is_not_scored(start_harness):
    barrier = threading.Barrier(3, timeout=60)

    def propose_with_duplicate(request):
        barrier.wait()
        return propose_thought(request).replace("3", "1")

    def rate_thought(request):
        return {"score": 0.9, "solved": True} if "<2>" in request.text else {"score": 0.95, "solved": False}

    script = make_script(propose=propose_with_duplicate, rate=rate_thought)
    harness = await start_harness(Agent("a", strategy="tree"), script)
    result = await harness.run("Solve it.")
    assert (result.status, result.usage.steps) == ("completed", 6)
    assert "<2>" in list_requests(harness, "answer")[0].text


async def test_only_read_tools_run_until_a_solution_is_chosen(start_harness):
    executed_tools = []
    read_tool = tool(lambda: executed_tools.append("read"), name="read", effect="read")
    write_tool = tool(lambda: executed_tools.append("write"), name="write")

    def call_both_tools_then_propose(request):
        return "<1>" if request.results else [call("read"), call("write")]

    agent = Agent("a", strategy=Tree(branches=1, score=make_scorer({"1": 1})), tools=[read_tool, write_tool])
    script = make_script(propose=call_both_tools_then_propose, answer=call_then_answer("write"))
    harness = await start_harness(agent, script)
    await harness.run("Solve it.")
    assert executed_tools == ["read", "write"]
    assert list_requests(harness, "propose")[0].tools == ["read"]
    assert "only looking is allowed" in list_requests(harness, "propose")[1].results[1]


async def test_a_search_without_a_solution_is_exhausted_and_offers_no_write_tool(start_harness):
    agent = Agent("a", strategy="tree", tools=[tool(lambda: None, name="write")])
    harness = await start_harness(agent, make_script(propose=propose_thought, rate="It looks nice."))
    result = await harness.run("Solve it.")
    assert (result.status, result.answer) == ("exhausted", "Done.")
    assert "pruned" in result.reason
    assert list_requests(harness, "answer")[0].tools == []


async def test_the_error_for_an_out_of_range_score_names_the_valid_range(start_harness):
    agent = Agent("a", strategy=Tree(score=lambda goal, thoughts: 7))
    harness = await start_harness(agent, make_script(propose=propose_thought))
    with pytest.raises(PerdureError, match=r"score returned 7\. Return a number from 0 to 1"):
        await harness.run("Solve it.")
