"""A worker of an earlier release, run from its real code, blocks the migration and is rejected after it."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.testing import call
from tests.releases import released
from tests.support.processes import Project, wait_until

REJECTION_MESSAGE = "A newer Perdure has migrated this database"

APP_SOURCE = """
import os

from perdure import Agent, tool

@tool(name="book", effect="transactional", approval=True)
async def book_order():
    with open("effects", "a") as effects:
        effects.write(os.environ["RELEASE"] + "\\n")
    return "booked"

clerk = Agent("clerk", tools=[book_order])
"""

# A worker checks its lease before it claims a call, but can be suspended in between. These are its next statements.
CLAIM_SCRIPT = """
import asyncio
from dataclasses import replace

from perdure.settings import Settings
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.schema import actions

async def main():
    async with Database.open(Settings.load()) as database:
        ledger = Ledger(database)
        [waiting_call] = await ledger.find(actions.c.kind == "tool")
        claim_of_waiting_call = ledger.change(waiting_call.key, status="executing", owner="old")
        claim_of_new_call = ledger.record(replace(waiting_call, key="new", status="executing", owner="old"))
        for claim in claim_of_waiting_call, claim_of_new_call:
            try:
                print((await claim).status)
            except Exception as error:
                print(str(error).splitlines()[0])

asyncio.run(main())
"""


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """Unlike the usual fixture's, this database has no tables yet."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'perdure.db'}"
    return request.getfixturevalue("postgres").create_database(migrated=False)


async def suspend_worker(worker, database_url):
    """Suspend the process `worker` while it does not hold SQLite's write lock."""
    database = Database(Settings(database_url=database_url))
    with database.sync_transaction_engine.begin():
        worker.send_signal(signal.SIGSTOP)
        await wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
    database.sync_transaction_engine.dispose()


def list_rejections(worker):
    return [line for line in worker.stderr.read_text().splitlines() if REJECTION_MESSAGE in line]


@pytest.mark.parametrize("version", released.COMMITS)
async def test_an_old_worker_blocks_the_migration_and_runs_no_write_after_it(temporal, tmp_path, database_url, version):
    if not released.is_available(version):
        pytest.skip("the repository's history is not here")
    release_env = released.extract_release(version, tmp_path) | {"RELEASE": version}
    async with Project(tmp_path, temporal.address, {"database_url": database_url}, forks=True) as project:
        project.script_model(call("book"), "Booked.")
        old_worker = await project.start_worker(project.write_file(APP_SOURCE), **release_env)
        handle = await project.temporal.start_workflow(
            "AgentTask", "Book it.", id=project.task_queue, task_queue=project.task_queue
        )
        [approval] = await wait_until(lambda: list_pending(handle))

        for command in ["migrate"], ["worker", "app.py"]:
            command_result = await project.run_command(*command)
            assert command_result.exit_code == 1
            assert "Stop every old worker" in " ".join(command_result.stderr.split())

        await suspend_worker(old_worker, database_url)
        assert (await project.run_command("migrate")).exit_code == 0

        claim_output = await asyncio.to_thread(
            subprocess.check_output,
            [sys.executable, "-c", CLAIM_SCRIPT],
            env=os.environ | project.env | release_env,
            text=True,
        )
        assert [REJECTION_MESSAGE in line for line in claim_output.splitlines()] == [True, True]

        late_worker = project.spawn_command("worker", "app.py", PERDURE_LOG_LEVEL="debug", **release_env)
        await wait_until(lambda: list_rejections(late_worker))
        assert "worker running" not in late_worker.stderr.read_text()

        # A transactional call needs no lease, so the resumed worker attempts it.
        old_worker.send_signal(signal.SIGCONT)
        await handle.signal("respond", {"id": approval["id"], "decision": "approve", "by": "kim"})
        await wait_until(lambda: any("lease" not in line for line in list_rejections(old_worker)))
        project.kill_process(old_worker)
        assert project.read_lines("effects") == []

        await project.start_worker(RELEASE="current")
        assert (await project.client.task(handle.id).result()).answer == "Booked."
        assert project.read_lines("effects") == ["current"]


async def list_pending(handle):
    return (await handle.query("status"))["pending"]
