"""One task's id, size or absence does not reach another."""

import asyncio
from contextlib import aclosing

import pytest
import sqlalchemy as sa
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure import Agent, Budget, Client, MemoryStore, PerdureError, TaskFailed, tool
from perdure.cli.commands import show
from perdure.client import connection, retention
from perdure.client.repairs import get_repair_workflow_id
from perdure.core.payloads.task import Trial
from perdure.core.settings import Settings
from perdure.core.utils.text import compute_digest
from perdure.runtime import runtime
from perdure.testing import Raw, call
from tests.support.processes import wait_until


def echo_last_message(request):
    return request.last


async def test_an_id_that_another_tenant_or_user_holds_is_refused(start_harness):
    harness = await start_harness(Agent("a"), echo_last_message)
    task_id = harness.settings.task_queue
    await harness.run("Secret.", id=task_id, tenant="x", user="ann")
    assert (await harness.run("Again.", id=task_id, tenant="x", user="ann")).answer == "Secret."
    for other_owner in ({"tenant": "y", "user": "ann"}, {"tenant": "x", "user": "bob"}, {}):
        with pytest.raises(PerdureError, match="another tenant or user"):
            await harness.start("Mine.", id=task_id, **other_owner)


async def test_a_task_reaches_the_worker_that_has_its_agent_and_its_tool(start_harness, tmp_path):
    def generate_reply(request):
        return request.last if request.results else call("added")

    shared_settings = {"database_url": f"sqlite:///{tmp_path}/shared.db"}
    added_tool = tool(lambda: "ran", name="added")
    old_harness = await start_harness(Agent("a"), generate_reply, **shared_settings)
    await start_harness(
        [Agent("a"), Agent("b", tools=[added_tool])],
        generate_reply,
        task_queue=old_harness.settings.task_queue,
        **shared_settings,
    )
    await wait_until(
        lambda: old_harness.plugin.runtime.lease.is_served_by_other_worker(old_harness.settings.task_queue, "b")
    )
    results = await asyncio.gather(*(old_harness.run("Go.", agent="b") for _ in range(8)))
    assert {result.answer for result in results} == {"ran"}
    with pytest.raises(TaskFailed, match="not in this app"):
        await old_harness.run("Go.", agent="nobody")


async def test_long_human_answers_fit_the_continue_as_new_payload(start_harness):
    def generate_reply(request):
        return (
            call("ask_person", question=f"{len(harness.model.requests)}?")
            if len(harness.model.requests) < 11
            else "Done."
        )

    harness = await start_harness(Agent("a", asks=True, budget=Budget(steps=20)), generate_reply, history_events=20)
    task = await harness.start("Go.")
    async for event in task.events():
        if event.pending:
            await task.respond(event.pending.id, "answer", "word " * 51_000)
    assert (await task.result()).answer == "Done."


@pytest.mark.parametrize("typed", [False, True])
async def test_an_answer_too_large_for_a_result_is_whole_in_the_ledger(start_harness, typed):
    oversized_answer = {"text": "word " * 600_000} if typed else "word " * 600_000
    harness = await start_harness(Agent("a", output=dict[str, str] if typed else None), oversized_answer, stream=False)
    result = await harness.run("Go.")
    assert result.status == "completed"
    assert "perdure show" in result.reason
    assert len(result.answer) < 300_000
    assert result.output is None
    assert len((await harness.plugin.runtime.tasks.require_by_id(result.task_id)).answer) > 2_900_000


async def test_events_follow_the_new_task_of_an_id_that_is_used_again(start_harness):
    harness = await start_harness(Agent("a", lambda: asyncio.sleep(0.5, "")), echo_last_message)
    queue = harness.settings.task_queue
    for goal in ("Old.", "New."):
        await harness.client.temporal.start_workflow("AgentTask", goal, id=queue, task_queue=queue)
        texts = [event.text async for event in harness.client.task(queue).events() if event.kind == "text"]
        assert "".join(texts) == goal


async def test_events_with_the_wrong_database_name_the_setting(start_harness, tmp_path):
    harness = await start_harness(Agent("a", tools=[tool(lambda: 1, name="pay", approval=True)]), call("pay"))
    await harness.pending(task := await harness.start("Go."))
    misconfigured_client = Client(harness.client.temporal, settings=Settings(home=tmp_path / "elsewhere"))
    with pytest.raises(PerdureError, match="PERDURE_DATABASE_URL"):
        await anext(misconfigured_client.task(task.id).events())
    assert not (tmp_path / "elsewhere").exists()


async def test_many_followers_share_one_pool(start_harness, postgres):
    url = postgres.create_database()
    harness = await start_harness(
        Agent("a", tools=[tool(lambda: 1, name="pay", approval=True)]), call("pay"), "Done.", database_url=url
    )
    [pending] = await harness.pending(task := await harness.start("Go."))
    pending_markers = []

    async def follow_events():
        async with aclosing(task.events()) as events:
            async for event in events:
                pending_markers.extend([1] if event.pending else [])
        return event.text

    followers = asyncio.gather(*(follow_events() for _ in range(110)))
    await wait_until(lambda: len(pending_markers) == 110)
    session_count_query = sa.text("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
    assert (await harness.plugin.runtime.database.execute(session_count_query))[0][0] <= 15
    await task.respond(pending.id, "approve")
    assert await followers == ["Done."] * 110


async def test_a_burst_of_first_tasks_opens_one_store(start_harness, monkeypatch):
    open_calls = []
    open_store = runtime.open_partitions
    monkeypatch.setattr(
        runtime, "open_partitions", lambda *args, **kwargs: open_calls.append(1) or open_store(*args, **kwargs)
    )
    harness = await start_harness(Agent("a", memory=True), echo_last_message)
    await asyncio.gather(*(harness.run("Hello!", user=f"u{index}") for index in range(6)))
    assert len(open_calls) == 1


async def delete_history(temporal, task_id):
    execution = WorkflowExecution(workflow_id=task_id)
    request = DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=execution)
    await temporal.workflow_service.delete_workflow_execution(request)
    await wait_until(lambda: is_deleted(temporal, task_id), 170)


async def is_deleted(temporal, task_id):
    return not await connection.describe_workflow(temporal, task_id)


async def test_a_task_without_temporal_history_is_read_from_the_ledger(start_harness):
    harness = await start_harness(
        Agent("a", output=list[int], tools=[tool(lambda: 1, name="look")]), call("look"), "[1]"
    )
    task = await harness.start("Go.")
    result = await task.result()
    status = await task.status()
    await delete_history(harness.client.temporal, task.id)
    assert await task.result() == result
    assert await task.status() == status
    assert [event.result async for event in task.events()][-1] == result
    with pytest.raises(PerdureError, match="not known"):
        await harness.client.task("never").result()


async def test_forget_reaches_the_histories_and_lessons_of_tasks_that_retention_has_removed(start_harness, monkeypatch):
    harness = await start_harness(Agent("team", strategy="pipeline", members=[Agent("a")]), echo_last_message)
    results = [await harness.run("Go.", user="ann") for _ in range(5)]
    temporal = harness.client.temporal
    database = harness.plugin.runtime.database
    async with MemoryStore.open(harness.settings) as store:
        await store.add("Look first.", layer="lesson", data={"owner": f"u{compute_digest(None, 'ann', None)}"})

    async def prune_all_tasks():
        await retention.prune_tasks(temporal, database, 1e-9)
        return not await harness.plugin.runtime.tasks.find_tasks()

    await wait_until(prune_all_tasks)
    queries = []
    list_workflows = temporal.list_workflows
    monkeypatch.setattr(temporal, "list_workflows", lambda query: queries.append(query) or list_workflows(query))
    report = await harness.client.forget("ann")
    assert (report.histories, report.memories) == (2 * len(results), 1)
    assert len(queries) <= 2


def test_ids_that_are_derived_from_a_long_one_fit_and_differ():
    ids = [get_repair_workflow_id("x" * 254 + suffix, action) for suffix in "ab" for action in (None, "0123456789abc")]
    assert len(set(ids)) == 4
    assert max(map(len, ids)) <= 255


async def test_show_has_the_traceback_of_what_failed_a_task(start_harness, capsys, monkeypatch):
    @tool(effect="read", retries=0)
    def divide():
        return 1 / 0

    harness = await start_harness(
        Agent("a", tools=[divide]), call("divide"), Raw({"error": {"message": "No such setting."}}, 400)
    )
    task = await harness.start("Go.")
    with pytest.raises(TaskFailed):
        await task.result()
    monkeypatch.setenv("PERDURE_HOME", str(harness.settings.home))
    await show.print_task_or_conversation(task.id, True, False, False, None)
    output = capsys.readouterr().out
    assert "return 1 / 0" in output
    assert "The model call failed" in output
    assert output.count("Traceback") >= 2


async def test_a_trial_gives_several_results_of_one_call_in_their_order(start_harness):
    replies = [call("status")] * 4
    harness = await start_harness(
        Agent("a", tools=[tool(lambda: "real", name="status", effect="read")]), *replies, "Done."
    )
    trial = Trial(calls=[("status", {}, result) for result in ("queued", "rolling", "done")])
    queue = harness.settings.task_queue
    await harness.client.temporal.execute_workflow(
        "AgentTask", args=["Go.", {"trial": trial.to_payload()}], id=queue, task_queue=queue
    )
    assert harness.model.requests[-1].results == ["queued", "rolling", "done", "done"]
