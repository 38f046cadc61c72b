"""Runs the current code on tasks that an earlier release stopped or finished. record_strategies.py archives them.

`0.2.0.tar.xz` was recorded shortly before that release, and `0.2.0-f4cec2d.tar.xz` at its commit.
"""

import asyncio
import sqlite3
import threading
from collections import Counter
from contextlib import closing

import pytest

from perdure.workflows.strategies.registry import STRATEGIES
from tests.releases import released, strategies_app
from tests.releases.record import ARCHIVE_DIRECTORY, extract_archive, open_project
from tests.support.histories import reset_workflow_to_start
from tests.support.strategies import make_script, propose_thought


def count_model_calls(database_path):
    """Return the number of recorded model calls by user. Each task's user has the same name as its id."""
    with closing(sqlite3.connect(database_path)) as connection:
        zero_counts = dict(connection.execute("SELECT user_id, 0 FROM perdure_tasks"))
        query = "SELECT user_id, count(*) FROM perdure_actions WHERE kind = 'model' GROUP BY 1"
        return zero_counts | dict(connection.execute(query))


def test_the_archived_app_has_an_agent_for_every_strategy():
    assert {agent.resolved_strategy.name for agent in strategies_app.AGENTS} == set(STRATEGIES)


@pytest.mark.parametrize("path", sorted(ARCHIVE_DIRECTORY.glob("strategies/*.tar.xz")), ids=lambda path: path.name)
async def test_stopped_tasks_finish_with_no_step_repeated_and_a_reset_makes_no_call(path, tmp_path):
    """The task `plan-3` was stopped at its third model call. The task `plan-0` finished, and is its baseline."""

    async def finish_task(task_id):
        if task_id.endswith("-0"):
            await reset_workflow_to_start(project.temporal, task_id)
        task = client.task(task_id)
        return (await task.result()).status, await task.settled()

    extract_archive(path, tmp_path)
    database_path = tmp_path / "perdure.db"
    archived_counts = count_model_calls(database_path)
    baseline_ids = {task_id: f"{task_id.partition('-')[0]}-0" for task_id in archived_counts}
    assert len(archived_counts) == sum(1 + archived_counts[task_id] for task_id in set(baseline_ids.values()))

    database_url = f"sqlite:///{database_path}"
    async with open_project(tmp_path, database_url, strategies_app.generate_reply) as (project, client, model):
        await project.start_worker(strategies_app.__name__, PERDURE_HISTORY_EVENTS=None)
        outcomes = await asyncio.gather(*map(finish_task, archived_counts))
        assert outcomes == [("completed", {})] * len(archived_counts)

    expected_counts = {task_id: archived_counts[baseline_id] for task_id, baseline_id in baseline_ids.items()}
    request_counts = Counter(strategies_app.TASK_ID_PATTERN.search(request.text)[1] for request in model.requests)
    assert {task_id: count + request_counts[task_id] for task_id, count in archived_counts.items()} == expected_counts
    assert count_model_calls(database_path) == expected_counts

    effect_counts = Counter(line.split()[0] for line in project.read_lines("effects"))
    expected_effect_counts = {task_id: effect_counts[baseline_id] for task_id, baseline_id in baseline_ids.items()}
    assert effect_counts.total() > 0
    assert {task_id: effect_counts[task_id] for task_id in baseline_ids} == expected_effect_counts


@pytest.mark.skipif(not released.is_available("0.2.0"), reason="the repository's history is not here")
async def test_a_tree_search_that_exhausted_its_budget_in_the_last_release_makes_no_call_after_a_reset(project):
    """The first branch is slow in the first run, so the others spend the steps that it would get in the rerun."""
    budget_exhausted = threading.Event()
    generate_tree_reply = make_script(propose=propose_thought, rate={"score": 0.6, "solved": False})

    def generate_reply(request):
        if len(model.requests) >= 5:
            budget_exhausted.set()
        if "only number 1" in request.text:
            budget_exhausted.wait()
        return generate_tree_reply(request)

    model = project.script_model(generate_reply)
    app_path = project.write_file(
        'from perdure import Agent\n\nagent = Agent("a", strategy="tree", budget={"steps": 6})'
    )
    old_worker = await project.start_worker(app_path, **released.extract_release("0.2.0", project.directory))
    first_result = await project.temporal.execute_workflow(
        "AgentTask", "Solve it.", id=project.task_queue, task_queue=project.task_queue
    )
    project.kill_process(old_worker)
    await project.start_worker(app_path)
    await reset_workflow_to_start(project.temporal, project.task_queue)
    result = await project.client.task(project.task_queue).result()
    assert len(model.requests) == 6
    assert (result.status, result.answer) == (first_result["status"], first_result["answer"])
