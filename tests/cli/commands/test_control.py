"""The commands that read tasks and act on them, against a worker in this process."""

import asyncio
import json
import uuid

import pytest

from perdure import Agent, tool
from perdure.store.database import Database
from perdure.store.tasks import TaskStore
from perdure.testing import call
from tests.support.commands import assert_refused
from tests.support.processes import wait_until

REFUND_CALL = call("refund", amount=140)


@pytest.fixture
def start_shop(start_harness, project, shop):
    return lambda *replies: start_harness(project.directory / shop, *replies, home=project.directory / ".perdure")


async def run_json_command(run_cli, *arguments):
    return json.loads((await run_cli(*arguments, "--json")).stdout)


async def test_runs_lists_newest_first_and_filters(start_shop, run_cli):
    harness = await start_shop("Hello.", REFUND_CALL)
    first = await harness.run("Hi", user="ana")
    second = await harness.start("Refund me", user="bo")
    await harness.pending(second)
    rows = [line.split() for line in (await run_cli("runs")).stdout.splitlines()[1:3]]
    assert [(row[0], *row[3:7]) for row in rows] == [
        (second.id, "shop", "bo", "waiting", "1"),
        (first.task_id, "shop", "ana", "completed", "1"),
    ]
    for options, expected in [
        (["--user", "ana"], [first.task_id]),
        (["--state", "waiting"], [second.id]),
        (["--since", "1h", "--limit", "1"], [second.id]),
        (["--until", "2001-05-01"], []),
    ]:
        assert [task["task_id"] for task in await run_json_command(run_cli, "runs", *options)] == expected


async def test_runs_json_lists_all_matches_or_warns_of_truncation(start_shop, run_cli):
    harness = await start_shop(lambda request: "Hello.")
    await asyncio.gather(*(harness.run("Hi") for _ in range(23)))
    assert len(await run_json_command(run_cli, "runs")) == 23
    assert "Only the newest 22" in (await run_cli("runs", "--json", "--limit", 22)).stderr


async def test_read_commands_without_a_database_create_no_files(project, run_cli):
    assert (await run_cli("runs")).stdout == "No tasks yet.\n"
    assert_refused(await run_cli("show", "task-1"), "no database", "PERDURE_DATABASE_URL")
    assert_refused(await run_cli("watch", "task-1"), "not known")
    assert list(project.directory.iterdir()) == []


async def test_markup_and_control_codes_are_escaped_in_the_terminal(start_shop, run_cli):
    text = "[red]é[/red] :smile: \x1b[2J\x00"
    task = (await (await start_shop(text)).run(text)).task_id
    for command in (["runs"], ["show", task], ["show", task, "--full"], ["watch", task]):
        stdout = (await run_cli(*command)).stdout
        assert "[red]é[/red] :smile: \\x1b[2J" in stdout
        assert not {"\x1b", "\x00"} & set(stdout)


async def test_steer_and_respond_reach_a_task_and_a_second_response_is_refused(start_shop, project, run_cli):
    harness = await start_shop(REFUND_CALL, call("refund", amount=5), "Done.")
    task = await harness.start("Refund me")
    [first] = await harness.pending(task)
    assert f"perdure respond {task.id} {first.id} approve|reject" in (await run_cli("show", task.id)).stdout
    assert_refused(await run_cli("respond", task.id, "nope", "approve"), first.id)
    assert_refused(await run_cli("respond", task.id, first.id, "retry"), "approve or reject")
    assert (await run_cli("steer", task.id, "Be brief.")).exit_code == 0
    assert (await run_cli("respond", task.id, first.id, "approve", "--by", "ana")).exit_code == 0
    assert_refused(await run_cli("respond", task.id, first.id, "reject"), "already decided by ana: approve")

    [second] = await harness.pending(task)
    await run_cli("respond", task.id, second.id, "reject", "One is enough.", "--by", "bo")
    assert "Done." in (await run_cli("watch", task.id)).stdout
    assert_refused(await run_cli("respond", task.id, second.id, "approve"), "already decided by bo: reject")
    assert "Be brief." in harness.model.requests[1].text
    assert "One is enough." in harness.model.requests[2].last
    assert project.read_lines("effects") == ["refunded 140"]
    audit_entries = [
        (action["input"], action["decided_by"])
        for action in await run_json_command(run_cli, "audit", "--outcome", "rejected")
    ]
    assert audit_entries == [({"amount": 5}, "bo")]
    assert "ana" in (await run_cli("audit", "--tool", "refund", "--outcome", "succeeded")).stdout


async def test_cancel_ends_a_task_once(start_shop, run_cli):
    harness = await start_shop(REFUND_CALL)
    task = await harness.start("Refund me")
    await harness.pending(task)
    assert_refused(await run_cli("undo", task.id), "still running", "perdure cancel")
    assert (await run_cli("cancel", task.id)).exit_code == 0
    assert_refused(await run_cli("watch", task.id), "was cancelled")
    assert_refused(await run_cli("cancel", task.id), "already ended")


async def test_the_task_continues_after_one_call_is_cancelled(start_harness, project, run_cli):
    started = asyncio.Event()

    @tool(effect="read", timeout=600)
    async def search() -> str:
        """Search."""
        started.set()
        await asyncio.Future()

    harness = await start_harness(Agent(name="desk", tools=[search]), call("search"), "Gave up.")
    task = await harness.start("Search")
    await started.wait()
    [running_call] = (await task.status()).running
    assert_refused(await run_cli("cancel", task.id, "--action", "nope"), running_call.id)
    assert (await run_cli("cancel", task.id, "--action", running_call.id, "--by", "ana")).exit_code == 0
    assert (await task.result()).answer == "Gave up."
    assert [(action.status, action.decided_by) for action in await harness.actions(task, "tool")] == [
        ("cancelled", "ana")
    ]


async def test_undo_compensates_once_and_lists_irreversible_calls(start_shop, project, run_cli):
    harness = await start_shop(REFUND_CALL, call("email"), "Done.")
    task = await harness.start("Refund me")
    await task.respond((await harness.pending(task))[0].id, "approve")
    await task.result()
    command_result = await run_cli("undo", task.id)
    stdout = command_result.stdout
    assert command_result.exit_code == 3
    assert "Undone: refund(amount=140)" in stdout
    assert "Cannot be undone: email()" in stdout
    assert (await run_json_command(run_cli, "undo", task.id))["undone"] == []
    assert project.read_lines("effects") == ["refunded 140", "emailed", "took back 140"]


async def test_retry_repeats_a_failed_call_until_it_succeeds_once(project, shop, run_cli):
    project.script_model(call("email"), "Could not send it.")
    (project.directory / "down").touch()
    task = (await run_json_command(run_cli, "run", "Write to me", "--app", shop))["task_id"]
    [failed_call] = await run_json_command(run_cli, "audit", "--outcome", "failed")
    action = failed_call["key"][:10]
    assert_refused(await run_cli("retry", task, "nope"), "perdure show")
    assert (await run_cli("retry", task, action)).exit_code == 3
    (project.directory / "down").unlink()
    command_result = await run_cli("retry", task, action)
    assert command_result.exit_code == 0
    assert "email() succeeded: Sent" in command_result.stdout
    assert_refused(await run_cli("retry", task, action), "already retried", "succeeded")
    assert project.read_lines("effects") == ["emailed"]


async def test_a_terminated_task_is_not_shown_as_running_even_if_its_id_is_reused(start_shop, project, run_cli):
    harness = await start_shop(REFUND_CALL, REFUND_CALL, "Hello.")
    tasks = []
    for _ in range(2):
        tasks.append(await harness.start("Refund me", id=uuid.uuid4().hex))
        await harness.pending(tasks[-1])
        await project.temporal.get_workflow_handle(tasks[-1].id).terminate()
    await project.temporal.execute_workflow("AgentTask", "Hi", id=tasks[1].id, task_queue=harness.settings.task_queue)
    output = await run_json_command(run_cli, "show", tasks[0].id)
    assert output["status"] == "failed"
    assert output["reason"] == "The workflow was terminated."
    assert output["pending"] == []
    assert [task["status"] for task in await run_json_command(run_cli, "runs")] == ["completed", "failed", "failed"]


async def test_run_records_a_termination_in_the_database(project, shop, run_cli):
    model = project.script_model(REFUND_CALL)
    command_task = asyncio.create_task(run_cli("run", "Refund me", "--app", shop))
    await wait_until(lambda: model.requests)
    async with Database.open(project.client.settings) as database:
        [record] = await TaskStore(database).find_tasks()
    await project.temporal.get_workflow_handle(record.id).terminate()
    assert_refused(await command_task, "erminated")
    assert [task["status"] for task in json.loads((await run_cli("runs", "--json", TEMPORAL_ADDRESS=None)).stdout)] == [
        "failed"
    ]


async def test_a_terminated_task_no_longer_waits_in_its_status_or_the_audit(start_shop, project, run_cli):
    harness = await start_shop(REFUND_CALL)
    await harness.pending(task := await harness.start("Refund me"))
    assert len(await run_json_command(run_cli, "audit", "--outcome", "pending")) == 1
    await project.temporal.get_workflow_handle(task.id).terminate()
    status = await task.status()
    assert status.state == "failed"
    assert status.pending == []
    assert [action["status"] for action in await run_json_command(run_cli, "audit")] == ["cancelled"]
    assert await run_json_command(run_cli, "audit", "--outcome", "pending") == []


async def test_an_empty_action_id_neither_cancels_nor_undoes_the_task(start_shop, project, run_cli):
    harness = await start_shop(REFUND_CALL, "Done.")
    [pending] = await harness.pending(task := await harness.start("Refund me"))
    assert_refused(await run_cli("cancel", task.id, "--action", ""), "running action")
    await task.respond(pending.id, "approve")
    await task.result()
    assert_refused(await run_cli("retry", task.id, ""), "not the id")
    assert project.read_lines("effects") == ["refunded 140"]


async def test_the_audit_omits_a_forks_reused_and_overridden_calls(start_shop, project, run_cli):
    harness = await start_shop(call("email"), "Sent.", "Sent again.", "Not sent.")
    await (task := await harness.start("Write to me")).result()
    for start_fork in (lambda: task.fork(2), lambda: task.fork("1.1", result="Bounced")):
        await (await start_fork()).result()
    assert [action["task_id"] for action in await run_json_command(run_cli, "audit")] == [task.id]
    assert project.read_lines("effects") == ["emailed"]


async def test_watch_warns_if_the_queue_has_no_worker(project):
    task = await project.client.start(None, "Hi")
    watch_process = project.spawn_command("watch", task.id)
    await wait_until(
        lambda: f"Waiting for a worker on the task queue {project.task_queue}" in watch_process.stderr.read_text()
    )
    await project.temporal.get_workflow_handle(task.id).terminate()
