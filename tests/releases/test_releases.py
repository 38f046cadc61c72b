"""Each release's archived database must be readable, and its tasks must finish. record.py creates an archive."""

import asyncio
from contextlib import suppress

import pytest

from perdure import PerdureError
from tests.releases import app, business_app
from tests.releases.record import ARCHIVE_DIRECTORY, IN_FLIGHT_TASKS, extract_archive, open_project, wait_for_pending
from tests.support.processes import wait_until

ARCHIVE_PATHS = sorted(ARCHIVE_DIRECTORY.glob("*.tar.xz"))


def test_archives_exist_for_both_database_backends():
    assert {path.name.removesuffix(".tar.xz").rpartition("-")[2] for path in ARCHIVE_PATHS} == {"sqlite", "postgresql"}


@pytest.mark.parametrize("path", ARCHIVE_PATHS, ids=lambda path: path.name)
async def test_an_archived_database_migrates_and_its_tasks_complete(path, tmp_path, request):
    extract_archive(path, tmp_path)
    database_url = f"sqlite:///{tmp_path}/perdure.db"
    if (dump_path := tmp_path / "perdure.sql").exists():
        postgres = request.getfixturevalue("postgres")
        database_url = postgres.create_database(migrated=False)
        postgres.run_program("psql", database_url, "--set=ON_ERROR_STOP=1", stdin_data=dump_path.read_bytes())

    async def finish_task(task_id):
        task = client.task(task_id)
        if "refund" in IN_FLIGHT_TASKS[task_id][1]:
            pending = await wait_for_pending(task)

            async def is_listed():
                return pending in (await task.status()).pending

            await wait_until(is_listed)
            await task.respond(pending.id, "approve")
        return await task.result()

    async with open_project(tmp_path, database_url) as (project, client, model):
        archived_effects = set(project.read_lines("effects"))
        has_business_tasks = not path.name.startswith("0.1.0")
        await project.start_worker((business_app if has_business_tasks else app).__name__)
        results = await asyncio.gather(*map(finish_task, IN_FLIGHT_TASKS))
        assert [result.status for result in results] == ["completed"] * len(IN_FLIGHT_TASKS)
        assert [result.usage.steps for result in results] == [3, 3, 3, 2]
        # Each task makes only its final model call, and repeats no recorded one.
        request_count = sum("Payer." not in model_request.text for model_request in model.requests)
        assert request_count == len(IN_FLIGHT_TASKS)
        assert len((await client.task("ended").undo()).undone) == 1
        new_effects = {"approval refund", "member refund", "plan refund", "ended release"}
        assert sorted(project.read_lines("effects")) == sorted(archived_effects | new_effects)

        question = "I keep bees. Can a grinder be returned?"
        await (await client.start("host", question, user="ann", conversation="c")).result()
        prompt_text = next(model_request.text for model_request in model.requests if question in model_request.text)
        assert [
            expected_text
            for expected_text in ("I am Ann", "The user keeps bees.", "within 30 days")
            if expected_text not in prompt_text
        ] == []
        if has_business_tasks:
            await finish_business_tasks(project, client)


async def finish_business_tasks(project, client):
    [pending] = (await client.pending(tenant="acme", role="finance", labels={"job": "bills"})).items
    await client.task("votes").respond(pending.id, "approve", by="lee", roles=["finance"])
    for task_id in ("votes", "deferred"):
        await client.complete(task_id, {"shown": "Paid.", "hidden": 1}, tenant="acme")
        assert (await client.task(task_id).result()).answer == "Paid."
        assert project.read_lines("effects").count(f"{task_id} wire INV-7 ['kim', 'lee']") == 1
    with suppress(PerdureError):  # its timer may have fired since it was archived
        await client.task("sleep").steer("Wake up.")
    assert (await client.task("sleep").result()).status == "completed"
    assert [quota.tokens for quota in await client.quotas("acme")] == [10**6]
