"""Feedback on a task, in the ledger, episodic memory, reflections, `perdure runs` and evaluations."""

import asyncio
import json

import pytest

from perdure import Agent, Budget, Memory, PerdureError, Reflection, ToolError, tool
from perdure.activities import memory
from perdure.evals import recorded_cases
from perdure.testing import call
from tests.memory.test_lessons import build_review, list_lessons
from tests.support.commands import assert_refused
from tests.support.memory import list_memories, run_until_settled
from tests.support.processes import wait_until
from tests.support.strategies import list_requests, make_script

EPISODES_ONLY = Memory(extract=False, tools=False)


@tool(effect="read")
def check_stock() -> str:
    raise ToolError("Offline.")


@tool
def issue_refund() -> str:
    return "Refunded."


async def test_an_episode_records_the_tools_used_and_the_outcome(start_harness, database_url):
    agent = Agent("a", tools=[check_stock, issue_refund], memory=EPISODES_ONLY)
    replies = [call("check_stock"), call("issue_refund")], "Sorted out."
    harness = await start_harness(agent, *replies, database_url=database_url)
    await run_until_settled(harness, "Check the stock and refund me.")
    [episode] = await list_memories(harness, "episodic")
    assert "Approach: used issue_refund; tried in vain check_stock. Outcome: completed." in episode.text
    assert episode.importance == 4


async def test_an_episode_is_updated_with_the_latest_feedback(start_harness, database_url):
    harness = await start_harness(Agent("a", memory=EPISODES_ONLY), "Sorted out.", database_url=database_url)
    await run_until_settled(harness, "Is the shop open?")
    [original_episode] = await list_memories(harness, "episodic")
    assert original_episode.text == "The user asked: Is the shop open? Outcome: completed. Answer: Sorted out."
    assert original_episode.importance == 2

    task = harness.client.task(original_episode.source)
    for score, comment, expected_suffix, expected_importance in [
        (0, "Wrong! My card is 4111 1111 1111 1111", "Feedback: bad. Wrong! My card is [card number]", 5),
        (True, None, "Feedback: good.", 4),
    ]:
        await task.feedback(score, comment, by="ann")
        assert await task.settled() == {}
        [episode] = await list_memories(harness, "episodic")
        assert episode.id == original_episode.id
        assert episode.text == f"{original_episode.text} {expected_suffix}"
        assert episode.importance == expected_importance


async def test_feedback_that_arrives_before_the_episode_is_stored_is_included(start_harness, monkeypatch):
    store_episode = memory.episodes.store_episode
    feedback_processed = asyncio.Event()

    async def store_episode_after_feedback(*arguments):
        await feedback_processed.wait()
        return await store_episode(*arguments)

    monkeypatch.setattr(memory.episodes, "store_episode", store_episode_after_feedback)
    harness = await start_harness(Agent("a", memory=EPISODES_ONLY), "Yes.")
    task = await harness.start("Is the shop open?", user="ann")
    await task.result()
    await task.feedback(0.2, "It was shut.")
    await harness.client.temporal.get_workflow_handle(*task.feedback_jobs).result()
    feedback_processed.set()
    await task.settled()
    [episode] = await list_memories(harness, "episodic")
    assert episode.text.partition("Feedback: ")[2] == "bad. It was shut."


async def test_negative_feedback_triggers_one_reflection_whose_lesson_omits_the_users_details(start_harness):
    review = build_review("Give the opening hours of Zanzibar too.")
    harness = await start_harness(Agent("a", reflection=True), make_script(answer="Yes.", review=review))
    task = await harness.start("Is the shop open?", user="ann")
    result = await task.result()
    for score, author in ((1, "cy"), (0, "ann"), (0.1, "bob")):
        await task.feedback(score, "No hours for the one in Zanzibar!", by=author)
        assert await task.settled() == {}

    [review_request] = list_requests(harness, "review")
    for expected_text in ("not satisfied", '"No hours for the one', "It answered: Yes."):
        assert expected_text in review_request.text
    assert [lesson.text for lesson in await list_lessons(harness)] == ["Give the opening hours of […] too."]
    store = harness.plugin.runtime.tasks
    assert await store.get_usage_until_answer(await store.require_by_id(task.id)) == result.usage


async def test_forgetting_a_user_deletes_the_history_of_their_feedback_workflow(start_harness):
    harness = await start_harness(Agent("a", memory=EPISODES_ONLY), "Yes.")
    task = harness.client.task((await run_until_settled(harness, "Is the shop open?")).task_id)
    await task.feedback(0)
    await task.settled()

    async def list_feedback_workflows():
        query = f"WorkflowId = '{task.feedback_jobs[0]}'"
        return [execution async for execution in harness.client.temporal.list_workflows(query)]

    await wait_until(list_feedback_workflows)
    assert (await harness.client.forget("ann")).histories == 3


@pytest.mark.parametrize(
    ("reflection", "budget", "expected_job_errors"),
    [
        (Reflection(on=["failure"]), None, {}),
        (Reflection(per_hour=0), None, {}),
        (True, Budget(steps=1), {"feedback": "The budget's steps ran out."}),
    ],
)
async def test_a_reflection_on_feedback_respects_the_options_and_the_budget(
    start_harness, reflection, budget, expected_job_errors
):
    harness = await start_harness(Agent("a", reflection=reflection), make_script(answer="Yes.", review=build_review()))
    task = await harness.start("Is the shop open?", budget=budget)
    await task.result()
    await task.feedback(0)
    assert await task.settled() == expected_job_errors
    assert len(harness.model.requests) == 1


async def test_invalid_feedback_is_rejected_with_the_cause(start_harness):
    harness = await start_harness(Agent("a", asks=True), call("ask_person", question="Which?"))
    task = await harness.start("Is the shop open?")
    await harness.pending(task)
    for arguments, expected_error in [
        ((5,), "from 0 .bad. to 1"),
        ((float("nan"),), "score"),
        (("good",), "score"),
        ((1, "x" * 10_001), "shorten"),
        ((1,), "has not ended"),
    ]:
        with pytest.raises(PerdureError, match=expected_error):
            await task.feedback(*arguments)
    with pytest.raises(PerdureError, match="No task 'nothing'"):
        await harness.client.task("nothing").feedback(1)


async def test_feedback_appears_in_the_runs_show_and_eval_commands(run_cli, project):
    project.script_model(lambda request: "Sorted out.")
    project.write_file("from perdure import Agent, Memory\na = Agent('a', memory=Memory(extract=False))")

    async def run_task():
        command_result = await run_cli("run", "Open?", "--app", "app.py", "--user", "u", "--json")
        return json.loads(command_result.stdout)["task_id"]

    good_task_id, bad_task_id, _ = [await run_task() for _ in range(3)]
    assert_refused(await run_cli("feedback", good_task_id, "meh"), "good, bad")
    assert (await run_cli("feedback", good_task_id, "good", "--by", "ann")).stdout == "Recorded.\n"
    await run_cli("feedback", bad_task_id, "0.25", "Too [red]short\x1b[2J", "--by", "bob")
    assert "Feedback: bad. Too [red]short" in (await run_cli("memory", "list", "--user", "u", "--json")).stdout

    rows = (await run_cli("runs")).stdout.splitlines()
    assert [row.split()[-2] for row in rows[:4]] == ["FEEDBACK", "-", "0.25", "1"]
    unrated_summary, _, good_summary = json.loads((await run_cli("runs", "--json")).stdout)
    assert unrated_summary["feedback"] == []
    assert good_summary["feedback"] == [{"score": 1, "text": None, "by": "ann"}]
    assert "feedback 0.25: Too [red]short\\x1b[2J" in (await run_cli("show", bad_task_id)).stdout

    thresholds = "--threshold=feedback=80%", "--threshold=p50=off", "--threshold=p99=off"
    command_result = await run_cli("eval", "--live", "--json", "-", *thresholds)
    measure = json.loads(command_result.stdout)["measures"]["feedback"]
    assert command_result.exit_code == 3
    assert (measure["value"], measure["count"]) == (0.5, 2)

    [good_case] = await recorded_cases.load_recorded_turns(project.client.settings, good_task_id)
    [bad_case] = await recorded_cases.load_recorded_turns(project.client.settings, bad_task_id)
    assert good_case["reference"] == "Sorted out."
    assert "reference" not in bad_case
    assert "Too [red]short" in bad_case["rubric"]
