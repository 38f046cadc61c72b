"""Archives the state that this version leaves when its worker is killed with tasks in flight.

Run `python -m tests.releases.record` once for each release that changes the schema or a workflow, and never replace an
existing archive. An archive contains Temporal's database, with the histories, and Perdure's database: unencrypted for
SQLite, and encrypted for PostgreSQL.
"""

import asyncio
import io
import sqlite3
import tarfile
import tempfile
from contextlib import aclosing, asynccontextmanager, closing
from importlib.metadata import version
from pathlib import Path

from perdure import Client, File
from perdure.core.encryption.keys import generate_key
from perdure.core.settings import Settings
from tests.releases import app, business_app
from tests.support import servers
from tests.support.processes import Project, wait_until

ARCHIVE_DIRECTORY = Path(__file__).parent
TASK_QUEUE = "release"
IN_FLIGHT_TASKS = {
    "approval": ("clerk", "Do: reserve refund."),
    "write": ("clerk", "Do: reserve ship."),
    "member": ("team", "Do: reserve refund."),
    "plan": ("planner", "Do: reserve ship refund."),
}


@asynccontextmanager
async def open_project(directory, database_url, generate_reply=business_app.generate_reply, *, forks=True):
    """Start Temporal on the database in `directory`, and yield a project, its client and its scripted model."""
    temporal = servers.TemporalServer(directory)
    key_path = directory / app.KEY_FILE
    settings = {
        "database_url": database_url,
        **({"encryption_keys": key_path.read_text()} if key_path.exists() else {}),
    }
    try:
        await temporal.start()
        async with Project(
            directory, temporal.server.address, {**settings, "history_events": 20}, forks=forks
        ) as project:
            project.env["PERDURE_TASK_QUEUE"] = TASK_QUEUE
            yield (
                project,
                Client(project.temporal, task_queue=TASK_QUEUE, settings=Settings(**settings)),
                project.script_model(generate_reply),
            )
    finally:
        temporal.kill()


async def wait_for_pending(task):
    async with aclosing(task.events()) as events:
        return await anext(event.pending async for event in events if event.pending)


async def start_tasks(directory, database_url):
    async with open_project(directory, database_url) as (project, client, _):
        project.write_file("# Returns\n\nA grinder can be returned within 30 days.", "returns.md")
        assert (await project.run_command("knowledge", "add", "returns.md", "--collection", "handbook")).exit_code == 0
        await project.start_worker(business_app.__name__, BLOCK_WRITES="1")
        await (await client.start("clerk", "Do: reserve.", id="ended")).result()
        conversation_task = await client.start(
            "host", "I am Ann, and I keep bees.", id="talk", user="ann", conversation="c"
        )
        await conversation_task.result()
        await conversation_task.settled()
        tasks = {task_id: await client.start(*arguments, id=task_id) for task_id, arguments in IN_FLIGHT_TASKS.items()}
        await asyncio.gather(wait_for_pending(tasks["approval"]), wait_for_pending(tasks["member"]))
        await wait_until(lambda: len(list(directory.glob("blocked-*"))) == 2)
        await start_business_tasks(client)
        await asyncio.sleep(2)  # let Temporal persist the activity results that the ledger already has


async def start_business_tasks(client):
    """Start a task that has one of two approvals, one that waits for a webhook, and one that sleeps."""
    task_options = {"tenant": "acme", "labels": {"job": "bills"}}
    invoice = File("invoice.txt", "text/plain", b"INV-7")
    await client.set_quota("acme", tokens=10**6)
    for task_id, voters in {"votes": ["kim"], "deferred": ["kim", "lee"]}.items():
        task = await client.start("payer", "Pay.", id=task_id, files=[invoice], **task_options)
        pending = await wait_for_pending(task)
        for voter in voters:
            await task.respond(pending.id, "approve", by=voter, roles=["finance"])
    sleeping_task = await client.start("payer", "Sleep.", id="sleep", **task_options)

    async def are_all_waiting():
        return (await client.pending(kind="deferred")).items and (await sleeping_task.status()).state == "sleeping"

    await wait_until(are_all_waiting)


def create_archive(directory, name):
    for database_path in directory.glob("*.db"):
        with closing(sqlite3.connect(database_path, isolation_level=None)) as database:
            database.executescript("PRAGMA journal_mode=DELETE; VACUUM")
    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz", "x:xz") as archive:
        for file_name in ("temporal.db", "perdure.db", "perdure.sql", "effects", app.KEY_FILE):
            if (directory / file_name).exists():
                entry = tarfile.TarInfo(file_name)
                content = (directory / file_name).read_bytes()
                for path in (directory, ARCHIVE_DIRECTORY.parents[1]):
                    content = content.replace(bytes(path), b"x" * len(bytes(path)))
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")


async def main():
    with tempfile.TemporaryDirectory() as directory:
        await start_tasks(Path(directory), f"sqlite:///{directory}/perdure.db")
        create_archive(Path(directory), f"{version('perdure')}-sqlite")
    with tempfile.TemporaryDirectory() as directory, servers.start_postgres() as postgres:
        (Path(directory) / app.KEY_FILE).write_text(generate_key())
        await start_tasks(Path(directory), postgres.url)
        (Path(directory) / "perdure.sql").write_bytes(postgres.run_program("pg_dump", postgres.url, "--no-owner"))
        create_archive(Path(directory), f"{version('perdure')}-postgresql")


if __name__ == "__main__":
    asyncio.run(main())
