"""Evaluations on separate workers, and the sampling of live runs for grading."""

import asyncio
import json
import threading

import pytest

from perdure import Agent, Budget, Grading, Model, PerdureError
from perdure.store.schema import actions, tasks
from perdure.testing import ScriptedModel
from tests.support.evals import index_by_case, reply_as_shop
from tests.support.histories import fetch_run_histories
from tests.support.processes import wait_until


class ConcurrencyRecordingScript:
    """Records how many requests are in flight as each one starts. The first two wait for each other."""

    def __init__(self):
        self.concurrency_samples = []
        self._active_count = 0
        self._lock = threading.Lock()
        self._barrier = threading.Barrier(2, timeout=60)

    def __call__(self, request):
        with self._lock:
            self._active_count += 1
            self.concurrency_samples.append(self._active_count)
            is_in_first_pair = len(self.concurrency_samples) <= 2
        if is_in_first_pair:
            self._barrier.wait()
        with self._lock:
            self._active_count -= 1
        return reply_as_shop(request)


async def start_shop_worker(start_harness, project, script, **settings):
    """Start a worker for the app that the `run_evaluation` fixture wrote, on the project's database."""
    return await start_harness(project.directory / "shop.py", script, home=project.directory / ".perdure", **settings)


async def get_grades(harness, task):
    grade_outputs = [action.output for action in await harness.actions(task) if action.name == "grade"]
    return {grade["name"]: grade["value"] for grade in grade_outputs}


async def test_a_long_suite_continues_as_new_within_its_concurrency_and_a_user_can_be_forgotten(
    run_evaluation, start_harness, project
):
    script = ConcurrencyRecordingScript()
    harness = await start_shop_worker(start_harness, project, script, history_events=20)
    cases = [
        {"goal": "a private matter", "user": "ann", "rubric": "Says private"},
        *({"goal": str(number)} for number in range(4)),
    ]
    options = "--task-queue", harness.client.task_queue, "--concurrency", 2
    command_result, report = await run_evaluation("\n".join(map(json.dumps, cases)), *options, name="cases.jsonl")
    assert command_result.exit_code == 0, command_result
    assert max(script.concurrency_samples) == 2
    assert len(script.concurrency_samples) == 6
    assert list(index_by_case(report, "answer").values()) == [case["goal"] for case in cases]

    histories = await fetch_run_histories(harness.client.temporal, report["id"])
    assert len(histories) > 1
    for history in histories:
        assert "private" not in str(history.events)
        assert "ann" not in str(history.events)

    assert (await harness.client.forget("ann")).histories == 2  # the task's, and that of the workflow that graded it
    for table in (tasks, actions):
        assert "private" not in str(await harness.plugin.runtime.database.execute(table.select()))
    _, resumed_report = await run_evaluation(None, "--resume", report["id"])
    assert list(index_by_case(resumed_report)) == ["0", "1", "2", "3"]


async def test_a_killed_evaluation_resumes_and_repeats_no_finished_run(run_evaluation, project):
    second_case_started = threading.Event()
    process_killed = threading.Event()

    def block_on_second_case(request):
        if request.last == "two" and not process_killed.is_set():
            second_case_started.set()
            process_killed.wait(120)
        return request.last

    script = project.script_model(block_on_second_case)
    cases_file = project.write_file(
        "[{goal: one, answer: one}, {goal: two, answer: two}, {goal: three, answer: four}]", "cases.yaml"
    )
    process = project.spawn_command("eval", cases_file, "--app", "shop.py", "--concurrency", 1)
    await wait_until(lambda: second_case_started.is_set() or process.poll())
    project.kill_process(process)
    process_killed.set()

    evaluation_id = process.stderr.read_text().split()[1]
    command_result, report = await run_evaluation(None, "--resume", evaluation_id)
    assert command_result.exit_code == 3
    assert [grades["accuracy"] for grades in index_by_case(report).values()] == [1, 1, 0]
    assert [request.last for request in script.requests] == ["one", "two", "two", "three"]


async def test_a_write_can_wait_for_approval_and_cancellation_stops_the_cases(run_evaluation, start_harness, project):
    harness = await start_shop_worker(start_harness, project, reply_as_shop)
    options = "--task-queue", harness.client.task_queue, "--concurrency", 1, "--writes", "ask"
    evaluation = asyncio.create_task(run_evaluation("[{goal: refund 1}, {goal: refund 2}, {goal: refund 3}]", *options))
    store = harness.plugin.runtime.tasks

    async def wait_for_approval_request(goal):
        async def find_case_record():
            return next((record for record in await store.find_tasks() if record.goal == goal), None)

        task = harness.client.task((await wait_until(find_case_record)).id)
        return task, (await harness.pending(task))[0]

    task, pending = await wait_for_approval_request("refund 1")
    assert project.read_lines("effects") == []
    await task.respond(pending.id, "approve")
    await wait_for_approval_request("refund 2")
    evaluation_id = task.id.partition("/")[0]
    await harness.client.task(evaluation_id).cancel()
    command_result, _ = await evaluation
    assert command_result.exit_code == 1
    assert "cancelled" in command_result.stderr
    assert project.read_lines("effects") == ["1.0"]
    assert [record.status for record in await store.find_tasks()] == ["cancelled", "completed", "cancelled"]

    command_result, report = await run_evaluation(None, "--resume", evaluation_id)
    assert command_result.exit_code == 3
    assert list(index_by_case(report, "status").values()) == ["completed", "ungraded", "ungraded"]


async def test_live_runs_are_graded_after_their_answer_up_to_the_daily_limit(
    run_evaluation, start_harness, project, database_url
):
    first_task_completed = threading.Event()

    def grade_after_completion(request):
        assert first_task_completed.wait(60)
        return reply_as_shop(request)

    with ScriptedModel(reply_as_shop) as agent_script, ScriptedModel(grade_after_completion) as judge_script:
        grading = Grading("Says please", share=1, per_day=3, model=judge_script.model())
        # The answer uses the task's whole budget, so grading must have a separate one.
        agent = Agent("echo", model=agent_script.model(), budget=Budget(steps=1), grading=grading)
        harness = await start_harness(agent, model=None, database_url=database_url)
        first_result = await harness.run("please")
        first_task_completed.set()
        assert await harness.settled(first_result) == {}
        later_results = await asyncio.gather(*(harness.run(f"now {number}") for number in range(4)))
        await asyncio.gather(*map(harness.settled, later_results))

    assert await get_grades(harness, first_result) == {"success": 1, "accuracy": 1}
    later_grades = [await get_grades(harness, result) for result in later_results]
    assert [grades for grades in later_grades if grades] == [{"success": 1, "accuracy": 0}] * 2
    assert len(agent_script.requests) == 5
    assert len(judge_script.requests) == 3

    project.env["PERDURE_DATABASE_URL"] = database_url
    command_result, report = await run_evaluation(None, "--live", "--agent", "echo")
    assert command_result.exit_code == 3
    assert report["measures"]["accuracy"]["value"] == pytest.approx(1 / 3)
    assert (report["usage"]["steps"], report["judging"]["steps"]) == (3, 3)


@pytest.mark.parametrize(
    ("grading", "expected_error"),
    [
        (Grading("Says hi", share=1, budget=Budget(tokens=20)), "tokens ran out"),
        (Grading("Says hi", share=1, budget=Budget(cost_usd=0.01)), "price of"),
        (Grading("Says hi", share=1, model=Model("nowhere:model")), "nowhere"),
        (Grading("mumble", share=1), "not valid"),
    ],
    ids=["token budget", "unknown price", "unknown provider", "invalid verdict"],
)
async def test_a_judge_error_fails_the_grade_but_not_the_task(start_harness, grading, expected_error):
    with ScriptedModel(reply_as_shop) as script:
        harness = await start_harness(Agent("a", model=script.model(), grading=grading), model=None)
        result = await harness.run("hi")
        job_errors = await harness.settled(result)
    assert result.answer == "hi"
    assert expected_error in job_errors["grade"]
    assert await get_grades(harness, result) == {"success": 1, "accuracy": 0}


async def test_a_share_of_zero_grades_no_task(start_harness):
    harness = await start_harness(Agent("a", grading=Grading(share=0)), reply_as_shop)
    result = await harness.run("hi")
    assert await harness.settled(result) == {}
    assert await get_grades(harness, result) == {}


@pytest.mark.parametrize(("share", "expected_count"), [(0, 0), (0.0495, 50), (1, 1000)])
def test_the_sampled_fraction_equals_the_configured_share(share, expected_count):
    uniform_keys = [f"{index * 16**8 // 1000:08x}" for index in range(1000)]
    assert sum(map(Grading(share=share).is_sampled, uniform_keys)) == expected_count


def test_a_share_above_one_is_rejected():
    with pytest.raises(PerdureError, match="share"):
        Grading(share=5)
