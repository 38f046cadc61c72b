"""Tool calls on worker processes that are killed or frozen."""

import asyncio
import signal
from collections import Counter
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.exceptions import ApplicationError

from perdure.activities.cancellation import describe_pending_activities
from perdure.testing import call
from tests.support.processes import wait_until
from tests.tools.support import wait_for_pending_event

APP_PATH = Path(__file__).with_name("crashing_app.py")
CRASH_POINTS = ["before the claim", "before the effect", "after the effect", "after the record"]
TOOL_NAMES = ["read", "idempotent", "transactional", "once", "reconciled"]

STALLING_APP = """
    import asyncio, time
    from pathlib import Path
    from perdure import Agent, tool

    def find_payment():
        Path("reconciled").touch()
        return "paid" if Path("effects").exists() else None

    async def send_payment():
        Path("started").touch()
        while not Path("go").exists():
            time.sleep(0.02)  # This blocks the event loop, and so every heartbeat.
        with open("effects", "a") as effects:
            effects.write("paid\\n")
        return "paid"

    async def send_cancellable_payment():
        Path("started").touch()
        try:
            while not Path("go").exists():
                await asyncio.sleep(0.5)
            return await send_payment()
        finally:
            with open("ended", "a") as log_file:
                log_file.write("ended\\n")

    agent = Agent("a", tools=[
        tool(send_payment, reconcile=find_payment, timeout=100),
        tool(send_cancellable_payment, reconcile=find_payment, timeout=100),
        tool(send_payment, name="send_unreconciled_payment", timeout=100),
    ])
"""

SHORT_TIMEOUT_APP = """
    import time
    from pathlib import Path
    from perdure import Agent, tool

    @tool(reconcile=lambda: "paid" if Path("effects").exists() else None, timeout=3)
    {keyword} send_payment():
        Path("started").touch()
        while not Path("go").exists():
            time.sleep(0.02)
        with open("effects", "a") as effects:
            effects.write("paid\\n")
        return "paid"

    agent = Agent("a", tools=[send_payment])
"""


def create_job_call(job):
    """The first word of a job is the name of its tool."""
    return call(job.split()[0], job=job)


def call_tool_for_goal(request):
    return request.last if request.results else create_job_call(request.messages[0]["content"])


async def describe_workflow(project, task):
    """Tests use this instead of a query, which could go to a frozen worker."""
    return (await project.temporal.get_workflow_handle(task.id).describe()).raw_description


async def is_workflow_idle(project, task):
    description = await describe_workflow(project, task)
    return not (description.pending_activities or description.HasField("pending_workflow_task"))


async def has_pending_activity(project, task):
    return bool((await describe_workflow(project, task)).pending_activities)


async def signal_retry(project, task, pending):
    await wait_until(lambda: is_workflow_idle(project, task))
    await project.temporal.get_workflow_handle(task.id).signal("respond", {"id": pending.id, "decision": "retry"})


async def start_blocked_payment(project, app_source):
    """Start a worker and a task. Return both when the task's tool call has started."""
    worker = await project.start_worker(project.write_file(app_source))
    task = await project.client.start("a", "Pay.")
    await wait_until((project.directory / "started").exists)
    return worker, task


def resume_worker(worker):
    assert psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED
    assert worker.poll() is None
    worker.send_signal(signal.SIGCONT)


async def test_a_crash_at_any_point_of_any_effect_repeats_and_loses_nothing(project, postgres):
    database_url = postgres.create_database()
    project.env["PERDURE_DATABASE_URL"] = database_url
    connection = sa.create_engine(database_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect()
    connection.execute(sa.text("CREATE TABLE effects (job text)"))
    model = project.script_model(call_tool_for_goal)
    jobs = [f"{tool_name} {crash_point}" for tool_name in TOOL_NAMES for crash_point in CRASH_POINTS]
    first_worker = await project.start_worker(APP_PATH, BLOCK_CALLS="1")
    tasks = {job: await project.client.start("a", job) for job in jobs}
    await wait_until(lambda: len(project.read_lines("blocked")) == len(jobs))
    project.kill_process(first_worker)
    await project.start_worker(APP_PATH)

    # These two have the same state in the ledger, so a person must decide.
    for job, decision in (("once before the effect", "retry"), ("once after the effect", "happened")):
        pending = await wait_for_pending_event(tasks[job])
        assert (pending.kind, pending.tool, pending.arguments) == ("unknown_outcome", "once", {"job": job})
        await tasks[job].respond(pending.id, decision, f"did {job}")
    results = await asyncio.gather(*(task.result() for task in tasks.values()))

    effect_counts = Counter([*project.read_lines("effects"), *connection.scalars(sa.text("SELECT job FROM effects"))])
    connection.close()
    assert effect_counts == dict.fromkeys(jobs, 1) | {"read after the effect": 2}
    assert [result.answer for result in results] == [f"did {job}" for job in jobs]
    assert len(model.requests) == 2 * len(jobs)


async def test_a_killed_task_repeats_no_model_call_and_pairs_each_result_with_its_call(project):
    jobs = ["read after the effect", "read at once", "reconciled after the record"]
    model = project.script_model(call("read", job="first"), [create_job_call(job) for job in jobs], "Done.")
    first_worker = await project.start_worker(APP_PATH, BLOCK_CALLS="1")
    task = await project.client.start("a", "Go.")
    await wait_until(lambda: len(project.read_lines("blocked")) == 2)
    await wait_until(lambda: "read at once" in project.read_lines("effects"))
    project.kill_process(first_worker)
    await project.start_worker(APP_PATH)

    result = await task.result()
    assert result.answer == "Done."
    assert result.usage.steps == len(model.requests) == 3
    assistant_message, *tool_messages = model.requests[-1].messages[-4:]
    assert [(message["tool_call_id"], message["content"]) for message in tool_messages] == [
        (tool_call["id"], f"did {job}") for tool_call, job in zip(assistant_message["tool_calls"], jobs, strict=True)
    ]


async def test_a_stalled_worker_keeps_its_call_after_a_heartbeat_timeout(project):
    model = project.script_model(call("send_payment"), "Done.")
    _, task = await start_blocked_payment(project, STALLING_APP)
    other_worker = await project.start_worker()

    async def try_move_activity():
        """Fail an attempt on the stalled worker, as its heartbeat timeout would. Return whether the other has one."""
        run_id, [activity] = await describe_pending_activities(project.temporal, task.id)
        if activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
            return False
        if activity.last_worker_identity.startswith(f"{other_worker.pid}@"):
            return True
        handle = project.temporal.get_async_activity_handle(
            workflow_id=task.id, run_id=run_id, activity_id=activity.activity_id
        )
        await handle.fail(ApplicationError("No heartbeat", next_retry_delay=timedelta(milliseconds=1)))
        return False

    await wait_until(try_move_activity)
    (project.directory / "go").touch()
    assert (await task.result()).answer == "Done."
    assert project.read_lines("effects") == ["paid"]
    assert model.requests[-1].results == ["paid"]
    assert not (project.directory / "reconciled").exists()


async def test_a_frozen_workers_late_result_is_recorded_and_withdraws_the_request(project, postgres):
    project.env["PERDURE_DATABASE_URL"] = postgres.create_database()
    model = project.script_model(call("send_unreconciled_payment"), "Done.")
    frozen_worker, task = await start_blocked_payment(project, STALLING_APP)
    frozen_worker.send_signal(signal.SIGSTOP)
    await project.start_worker()

    assert (await wait_for_pending_event(task)).kind == "unknown_outcome"
    (project.directory / "go").touch()
    resume_worker(frozen_worker)
    assert (await task.result()).answer == "Done."
    assert project.read_lines("effects") == ["paid"]
    assert model.requests[-1].results == ["paid"]


async def test_a_resumed_worker_cancels_a_call_that_another_worker_has_retried(project, postgres):
    project.env["PERDURE_DATABASE_URL"] = postgres.create_database()
    project.script_model(call("send_cancellable_payment"), "Done.")
    frozen_worker, task = await start_blocked_payment(project, STALLING_APP)
    frozen_worker.send_signal(signal.SIGSTOP)
    (project.directory / "go").touch()
    other_host_directory = project.directory / "other host"
    other_host_directory.mkdir()
    await project.start_worker(TMPDIR=str(other_host_directory))  # It cannot see the frozen worker's lock file.

    await signal_retry(project, task, await wait_for_pending_event(task))
    assert (await task.result()).answer == "Done."
    resume_worker(frozen_worker)
    await wait_until(lambda: len(project.read_lines("ended")) == 2)
    assert project.read_lines("effects") == ["paid"]


@pytest.mark.parametrize(("keyword", "fault"), [("def", "freeze"), ("async def", "freeze"), ("def", "kill")])
async def test_a_call_is_taken_over_only_after_its_process_has_exited(project, postgres, keyword, fault):
    project.env["PERDURE_DATABASE_URL"] = postgres.create_database()
    project.script_model(call("send_payment"), "Done.")
    first_worker, task = await start_blocked_payment(project, SHORT_TIMEOUT_APP.format(keyword=keyword))
    first_worker.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
    (project.directory / "go").touch()
    await project.start_worker()
    if fault == "freeze":
        pending = await wait_for_pending_event(task)
        assert pending.kind == "unknown_outcome"
        await signal_retry(project, task, pending)
        await wait_until(lambda: has_pending_activity(project, task))
        resume_worker(first_worker)
    assert (await task.result()).answer == "Done."
    assert project.read_lines("effects") == ["paid"]
