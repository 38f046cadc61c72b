"""Lost workers and cancellations are noticed with no heartbeat, and a living worker keeps its calls."""

import asyncio
import signal
import threading

import pytest
import sqlalchemy as sa

from perdure import Agent, TaskFailed, tool
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.leases import Lease
from perdure.store.process_evidence import LockState, ProcessLock
from perdure.store.workers import PollerStore
from perdure.testing import call
from tests.support.processes import wait_until

APP = """
    import asyncio, os
    from pathlib import Path
    from perdure import Agent, tool

    async def look():
        Path("started").touch()
        if os.environ.get("DIES"):  # before the lease can name this workflow
            os._exit(1)
        await asyncio.sleep(3600 if os.environ.get("HANGS") else 0)
        return "seen"

    agent = Agent("a", tools=[tool(look, effect="read", timeout=3600, task_queue=os.environ.get("TOOLS"))])
"""


async def list_last_failures(temporal, task):
    events = (await temporal.get_workflow_handle(task.id).fetch_history()).events
    failures = (item.activity_task_started_event_attributes.last_failure for item in events)
    return [item.application_failure_info.type or item.message for item in failures if item.message]


@pytest.mark.parametrize("fault", ["freeze", "exit at once", "exit on the tool's own queue"])
async def test_a_lost_workers_call_is_taken_over_before_any_timeout(project, postgres, fault):
    project.env["PERDURE_DATABASE_URL"] = postgres.create_database()
    project.script_model(call("look"), "Done.")
    app = project.write_file(APP)
    queue = []
    if "queue" in fault:
        queue = ["--task-queue", project.env.setdefault("TOOLS", f"{project.task_queue}'s tools")]
        await project.start_worker(app)
    lost_process = await project.start_worker(app, *queue, **{"HANGS" if fault == "freeze" else "DIES": "1"})
    task = await project.client.start("a", "Look.")
    await wait_until((project.directory / "started").exists)
    lost_process.send_signal(signal.SIGSTOP)
    await project.start_worker(app, *queue)
    assert (await task.result()).answer == "Done."
    assert await list_last_failures(project.temporal, task) == ["WorkerLost"]


async def test_only_a_worker_that_has_held_its_own_lease_acts_on_an_expired_lease(
    migrated_sqlite, tmp_path, monkeypatch
):
    """After an outage of the database every lease has lapsed, and the first worker back must not act on that."""
    monkeypatch.setattr(ProcessLock, "get_state", lambda self, worker: LockState.UNKNOWN)
    (path := tmp_path / "db").write_bytes(migrated_sqlite.read_bytes())
    async with Database.open(Settings(database_url=f"sqlite:///{path}")) as database:
        lapsed_lease = Lease(database, 2, 0)
        recovered_lease = Lease(database, 2, 0)
        async with lapsed_lease.keep_renewed():
            await PollerStore(database, lapsed_lease, "q").register_identity("late")
        await database.execute(sa.text("UPDATE perdure_leases SET expires = expires - 60"))
        async with recovered_lease.keep_renewed():
            pollers = PollerStore(database, recovered_lease, "q")
            assert await pollers.list_lost_workers() == []
            [lost_worker] = await wait_until(pollers.list_lost_workers)
            assert lost_worker.identity == "late"
            assert await PollerStore(database, recovered_lease, "another").list_lost_workers() == []
            await pollers.mark_taken_over(lost_worker)
            assert await pollers.list_lost_workers() == []


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_a_cancelled_call_stops_with_no_heartbeat(start_harness, tmp_path, worker_count):
    started = asyncio.Event()
    stopped = asyncio.Event()
    shared_settings = {"database_url": f"sqlite:///{tmp_path}/shared.db"}

    async def block_until_cancelled():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    tool_queue = f"tools-{tmp_path.name}" if worker_count == 2 else None
    agent = Agent(
        "a", tools=[tool(block_until_cancelled, name="look", effect="read", timeout=3600, task_queue=tool_queue)]
    )
    harness = await start_harness(agent, call("look"), **shared_settings)
    tool_harness = await start_harness(agent, task_queue=tool_queue, **shared_settings) if tool_queue else harness
    task = await harness.start("Look.")
    await started.wait()
    [activity] = tool_harness.plugin._activities.by_workflow[task.id]
    activity.heartbeat_timer.cancel()
    await task.cancel()
    await stopped.wait()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()


@pytest.mark.parametrize(("timeout", "expects_heartbeat"), [(60, False), (8, True)], ids=["today's", "of format 1"])
async def test_a_slow_model_call_sends_heartbeats_only_if_its_timeout_is_short(
    start_harness, monkeypatch, timeout, expects_heartbeat
):
    monkeypatch.setattr("perdure.workflows.engine.scheduling.HEARTBEAT_TIMEOUT_SECONDS", timeout)
    release = threading.Event()
    harness = await start_harness(Agent("a"), lambda request: release.wait(60) and "Done.")
    task = await harness.start("Go.")
    await wait_until(lambda: harness.model.requests)
    [activity] = harness.plugin._activities.by_workflow[task.id]

    async def has_heartbeat():
        return (await activity.list_pending_activities())[0].HasField("last_heartbeat_time")

    if expects_heartbeat:
        await wait_until(has_heartbeat)
    else:
        assert activity.heartbeat_timer.when() - asyncio.get_running_loop().time() > 10
        assert not await has_heartbeat()
    release.set()
    assert (await task.result()).answer == "Done."


async def test_a_write_that_waited_does_not_start_once_its_task_is_terminated(start_harness, monkeypatch):
    monkeypatch.setattr("perdure.tools.invocation._CANCELLATION_CHECK_SECONDS", 0)
    payments = []
    lock_requests = []
    payment_tool = tool(lambda: payments.append(1), name="pay", lock=lambda: lock_requests.append(1) or "account")
    harness = await start_harness(Agent("a", tools=[payment_tool]), call("pay"))
    async with harness.plugin.runtime.lease.hold_lock("key account"):
        task = await harness.start("Pay.")
        await wait_until(lambda: lock_requests)
        await harness.client.temporal.get_workflow_handle(task.id).terminate()
    await wait_until(lambda: not harness.plugin._activities.by_workflow)
    assert payments == []
