import json
import uuid
from datetime import timedelta

import sqlalchemy as sa

from perdure import Agent
from perdure.client import retention
from perdure.core.utils.clock import get_utc_now
from perdure.store import retention as old_tasks
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.schema import actions, drafts, tasks
from perdure.store.tasks import TaskRecord
from perdure.testing import call
from tests.support.at_rest import KEY, MARKER, build_command_env, dump_database
from tests.support.at_rest import desk as desk
from tests.support.commands import assert_refused
from tests.support.processes import wait_until


async def list_remaining_task_ids(harness):
    return {record.root_id for record in await harness.plugin.runtime.tasks.find_tasks()}


async def wait_for_visibility(harness, workflow_id, *, running):
    """Temporal's list lags."""

    async def is_visibility_current():
        response = await harness.client.temporal.count_workflows(
            f"WorkflowId = '{workflow_id}' AND ExecutionStatus = 'Running'"
        )
        return response.count == running

    await wait_until(is_visibility_current)


async def prune_tasks(harness, days=0, **options):
    return await retention.prune_tasks(harness.client.temporal, harness.plugin.runtime.database, days, **options)


async def test_an_old_tree_is_deleted_in_batches_and_a_newer_or_running_one_is_kept(
    start_harness, desk, database_url, monkeypatch
):
    monkeypatch.setattr(old_tasks, "_TASK_BATCH_SIZE", 1)
    monkeypatch.setattr(old_tasks, "_ROW_BATCH_SIZE", 2)
    team = Agent(name="team", strategy="pipeline", members=[desk])
    replies = call("pay", note="tea"), call("look", what="it"), MARKER, "New.", "Paid."
    harness = await start_harness(team, *replies, database_url=database_url)
    database = harness.plugin.runtime.database
    waiting_task = await harness.start("Pay")
    [pending] = await harness.pending(waiting_task)
    old_result = await harness.run(MARKER, user="u", conversation="c")
    conversation = Conversation(database, ConversationId(None, "u", "c"))
    await conversation.save_summary([turn.key for turn in await conversation.list_turns()], MARKER, "")
    await wait_for_visibility(harness, old_result.task_id, running=False)
    cutoff = get_utc_now()
    count = len(await harness.actions(old_result))
    new_result = await harness.run("Hello")
    assert await prune_tasks(harness, 1) == retention.PruneReport()

    monkeypatch.setattr(retention, "get_utc_now", lambda: cutoff + timedelta(days=30))
    expected = retention.PruneReport(tasks=1, actions=count, turns=1, in_use=1)
    assert await prune_tasks(harness, 30, dry_run=True) == expected
    assert await prune_tasks(harness, 30) == expected
    assert await list_remaining_task_ids(harness) == {waiting_task.id, new_result.task_id}
    assert MARKER not in await dump_database(database)
    await waiting_task.respond(pending.id, "approve")
    assert (await waiting_task.result()).answer == "Paid."


async def test_dependencies_of_running_tasks_are_kept_until_those_end(start_harness, desk):
    harness = await start_harness(
        desk, "1", "2", call("pay", note="a"), "3", call("pay", note="b"), encryption_keys=KEY
    )
    temporal = harness.client.temporal
    forked_task_id = (await harness.run("One")).task_id
    queued_task_id = (await harness.run("Two")).task_id
    fork = await harness.client.task(forked_task_id).fork(1)
    await harness.pending(fork)
    unstarted_fork = await harness.client.task(queued_task_id).fork(1, task_queue=uuid.uuid4().hex)
    await harness.run("Three", conversation="c")
    open_turn = await harness.start("Four", conversation="c")
    await harness.pending(open_turn)
    for task in (fork, unstarted_fork, open_turn):
        await wait_for_visibility(harness, task.id, running=True)
    assert await prune_tasks(harness) == retention.PruneReport(in_use=5)

    # A terminated task never records its end.
    for task in (fork, unstarted_fork, open_turn):
        await temporal.get_workflow_handle(task.id).terminate()
        await wait_for_visibility(harness, task.id, running=False)
    assert (await prune_tasks(harness)).tasks == 5
    assert await list_remaining_task_ids(harness) == set()


async def test_a_task_that_runs_again_or_is_being_repaired_or_evaluated_is_kept(start_harness, desk):
    harness = await start_harness(desk, call("pay", note="a"), "Done.", "Done.")
    reset_task = await harness.start("Pay")
    await harness.pending(reset_task)
    # As after a reset, which takes a task up again without telling the database.
    await harness.plugin.runtime.database.execute(tasks.update().values(status="cancelled", ended_at=get_utc_now()))
    undo_workflow_id = f"{(await harness.run('Hello')).task_id}/undo"
    await harness.client.temporal.start_workflow("AgentRepair", id=undo_workflow_id, task_queue=uuid.uuid4().hex)
    await harness.run("A case", id=f"{(evaluation := uuid.uuid4().hex)}/1.1")
    await harness.client.temporal.start_workflow("AgentEvaluation", id=evaluation, task_queue=uuid.uuid4().hex)
    for workflow_id in (undo_workflow_id, evaluation):
        await wait_for_visibility(harness, workflow_id, running=True)
    assert await prune_tasks(harness) == retention.PruneReport(in_use=3)


async def test_workers_remove_old_tasks_by_themselves(start_harness, desk):
    harness = await start_harness(desk, "Done.", retention_days=1 / 86_400)
    await harness.run("Hello")

    async def are_all_pruned():
        return not await list_remaining_task_ids(harness)

    await wait_until(are_all_pruned)
    assert await harness.plugin.runtime.database.execute(sa.select(actions.c.key)) == []


async def test_prune_keeps_a_task_unknown_to_temporal_without_the_abandoned_flag(start_harness, desk, run_cli):
    harness = await start_harness(desk, MARKER)
    await harness.run("Hello")
    orphaned_record = TaskRecord(
        key="k", id="lost", root="k", root_id="lost", agent="desk", definition="d", task_queue="q"
    )
    await harness.plugin.runtime.tasks.record_start(orphaned_record)
    assert_refused(await run_cli("prune", **build_command_env(harness)), "--days", "PERDURE_RETENTION_DAYS")
    assert_refused(await run_cli("prune", "--days", "nan", **build_command_env(harness)), "--days takes")
    assert_refused(
        await run_cli("prune", **build_command_env(harness, RETENTION_DAYS="1e99")), "PERDURE_RETENTION_DAYS"
    )
    command_result = await run_cli("prune", "--days", 0, **build_command_env(harness))
    assert "Removed: tasks 1, actions 1" in command_result.stdout
    assert "--abandoned" in command_result.stdout
    assert not any(MARKER.encode() in file.read_bytes() for file in harness.settings.home.glob("perdure.db*"))
    command_result = await run_cli("prune", "--abandoned", "--json", **build_command_env(harness, RETENTION_DAYS=1e-9))
    assert json.loads(command_result.stdout)["tasks"] == 1
    assert await list_remaining_task_ids(harness) == set()


async def test_forgetting_a_user_removes_their_drafts_and_nobody_elses(start_harness, desk):
    harness = await start_harness(desk, "One.", "Two.", encryption_keys=KEY)
    database = harness.plugin.runtime.database
    for name in ("u", "other"):
        key = (await harness.plugin.runtime.tasks.require_by_id((await harness.run("Hi", user=name)).task_id)).key
        await database.execute(
            drafts.insert().values(key=key, root=key, task=key, attempt="1", text=name, expires=2e10)
        )
    await harness.client.forget("u")
    assert await database.execute(sa.select(drafts.c.text)) == [("other",)]
