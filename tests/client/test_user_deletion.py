import asyncio
import threading

import sqlalchemy as sa
import temporalio.client

from perdure import Agent, Client, MemoryStore, tool
from perdure.activities import memory
from perdure.client import user_deletion
from perdure.core.payloads.jobs import Fact, StoreFactRequest
from perdure.services.local_servers.temporal import use_dev_server
from perdure.store import deployments
from perdure.store.schema import metadata
from perdure.testing import call
from tests.support.memory import MemoryScript, list_memories, run_until_settled
from tests.support.processes import wait_until


async def dump_all_tables(harness):
    database = harness.plugin.runtime.database
    return str([await database.execute(sa.select(table)) for table in metadata.tables.values()])


async def list_workflow_runs(harness):
    executions = harness.client.temporal.list_workflows(f"TaskQueue = '{harness.settings.task_queue}'")
    return [(execution.id, execution.run_id) async for execution in executions]


async def test_forgetting_stops_and_removes_all_of_one_user_and_nothing_of_another(
    start_harness, database_url, monkeypatch
):
    monkeypatch.setattr(user_deletion, "SETTLE_SECONDS", 0)
    page_numbers = iter(range(1000))

    @tool(name="page", effect="read")
    def read_page(number: int) -> int:
        """Read a page."""
        return number

    def generate_reply(request):
        if "Wait" in request.last:
            return call("ask_person", question="Zanzibar?")
        return (
            call("page", number=next(page_numbers)) if "Long" in request.text and len(request.results) < 3 else "Noted."
        )

    member = Agent(name="a", tools=[read_page], asks=True)
    team = Agent(name="team", strategy="pipeline", members=[member], memory=True, turns=1)
    script = MemoryScript(
        generate_reply, facts={"Zanzibar": [("The user lives in Zanzibar.", 7)]}, summary="About Zanzibar."
    )
    harness = await start_harness(team, script, database_url=database_url, history_events=20)
    temporal = harness.client.temporal
    queue = harness.settings.task_queue
    escaped_id = f"{harness.settings.task_queue} \"'\\é"
    await run_until_settled(harness, "I live in Zanzibar.", conversation="c", id=escaped_id)
    await run_until_settled(harness, "Long read on Zanzibar.", conversation="c")
    waiting_task = await harness.start("Wait in Zanzibar.", user="ann")
    await harness.pending(waiting_task)
    await deployments.record_deployment(harness.plugin.runtime.database, harness.plugin.app, f"{queue}-idle")
    other_app_task = await harness.start("Another app's.", user="ann", task_queue=f"{queue}-foreign")
    queued_task = await harness.start("Zanzibar.", user="ann", task_queue=f"{queue}-idle")
    await wait_until(lambda: anext(aiter(temporal.list_workflows(f"WorkflowId = '{queued_task.id}'")), None))
    user_runs = await list_workflow_runs(harness)
    assert len(user_runs) > len(dict(user_runs))  # some continued as new
    reused_id_handle = await temporal.start_workflow(
        "AgentTask", {"goal": "Tea?", "user": "bob"}, id=escaped_id, task_queue=queue
    )
    await harness.settled(harness.client.task(escaped_id))
    await run_until_settled(harness, "Coffee?", tenant="t")
    async with MemoryStore.open(harness.settings) as store:
        await store.add("Zanzibar is far.", layer="lesson", source=waiting_task.id)

    deleted_runs = []
    delete_execution = temporal.workflow_service.delete_workflow_execution

    async def record_deletion(request):
        deleted_runs.append((request.workflow_execution.workflow_id, request.workflow_execution.run_id))
        return await delete_execution(request)

    monkeypatch.setattr(temporal.workflow_service, "delete_workflow_execution", record_deletion)
    report = await harness.client.forget("ann")
    remaining_content = await dump_all_tables(harness)
    assert "Zanzibar" not in remaining_content
    assert "Tea?" in remaining_content
    assert "Coffee?" in remaining_content
    # If the waiting task's member is stopped first, the task may end by itself and start its last job.
    late_runs = {run for run in deleted_runs if run[0].startswith(f"{waiting_task.id}/")} - set(user_runs)
    assert {run for run in deleted_runs if run[0] != queued_task.id} == set(user_runs) | late_runs
    assert (escaped_id, reused_id_handle.result_run_id) not in deleted_runs
    assert report.turns == 2
    assert report.histories == len(user_runs) + len(late_runs) + 1
    assert 2 <= report.stopped <= 3 + len(late_runs)  # a member may already have ended with its coordinator
    assert "tenant 't'" in report.out_of_reach[0]
    assert await other_app_task.is_running()


async def test_late_writes_of_in_flight_activities_are_deleted(start_harness, monkeypatch):
    extraction_started = threading.Event()
    user_deleted = threading.Event()

    def extract_facts(request):
        extraction_started.set()
        assert user_deleted.wait(60)
        return {"facts": []}

    harness = await start_harness(Agent(name="a", memory=True), "Noted.", extract_facts)
    result = await harness.run("I live in Zanzibar.", user="ann")
    await wait_until(extraction_started.is_set)
    runtime = harness.plugin.runtime
    [note_action] = await harness.actions(result, "note")

    async def write_during_deletion(seconds):
        await runtime.ledger.record_action(note_action)
        fact = Fact(text="The user lives in Zanzibar.", importance=7)
        await memory.store_fact(
            runtime,
            StoreFactRequest(task=note_action.task, key="late", path="1", fact=fact, source_key=note_action.key),
        )
        assert await list_memories(harness, "semantic") == []
        assert "Zanzibar" in await dump_all_tables(harness)

    monkeypatch.setattr(user_deletion, "sleep", write_during_deletion)
    assert (await harness.client.forget("ann")).stopped == 1
    assert "Zanzibar" not in await dump_all_tables(harness)
    user_deleted.set()


async def test_chat_remembers_through_a_restart_until_the_user_is_forgotten(project):
    project.write_file("from perdure import Agent\nfriend = Agent(name='friend', memory=True)")
    project.script_model(script := MemoryScript(facts={"Zanzibar": [("The user lives in Zanzibar.", 7)]}))
    (project.directory / "typed").write_bytes("\ufeffI live in Zanzibar.\r\n\r\nHello!\r\n".encode())
    with (project.directory / "typed").open() as stdin:
        chat = await project.wait_for_exit(
            project.spawn_command("chat", "--app", "app.py", "--user", "ann", stdin=stdin)
        )
    assert (chat.exit_code, chat.stdout) == (0, "Noted.\nNoted.\n")
    assert "I live in Zanzibar.\n" in script.agent_requests[1].text
    assert (await project.run_command("run", "Where do I live?", "--app", "app.py", "--user", "ann")).exit_code == 0
    assert "The user lives in Zanzibar." in script.agent_requests[2].text
    assert script.extractions[-1] == "Where do I live?"
    forget_result = await project.run_command("forget", "ann")
    assert "tasks 3" in forget_result.stdout
    assert "histories 6" in forget_result.stdout
    assert "providers" in forget_result.stdout
    assert not any(b"Zanzibar" in file.read_bytes() for file in (project.directory / ".perdure").glob("perdure.db*"))


async def test_a_run_that_failed_before_it_began_is_forgotten_too(project):
    project.script_model()
    project.env["TEMPORAL_ADDRESS"] = None
    app = project.write_file("from perdure import Agent\na = Agent('a', lambda: 1 / 0)")
    async with use_dev_server(project.client.settings) as server:
        assert "ZeroDivisionError" in (await project.run_command("run", "Hi", "--app", app, "--user", "ann")).stderr
        client = Client(await temporalio.client.Client.connect(server.address), settings=project.client.settings)
        while not (deleted_count := (await client.forget("ann")).histories):  # Temporal's list lags
            await asyncio.sleep(0.1)
    assert deleted_count == 1
