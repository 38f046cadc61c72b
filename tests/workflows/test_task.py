"""Starting a task and responding to it from each of Temporal's own clients."""

import asyncio
import json
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec, WorkflowFailureError
from temporalio.common import RawValue
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from perdure import Agent, PerdurePlugin
from perdure.core.settings import Settings
from perdure.testing import ScriptedModel, call
from tests.support.processes import wait_until
from tests.support.refund_desk import REFUND_CALL
from tests.support.refund_desk import desk as desk
from tests.support.refund_desk import refunds as refunds
from tests.workflows.parent_workflow import TicketWorkflow

REPOSITORY_ROOT = Path(__file__).parents[2]


async def start_task_workflow(harness, *arguments, **options):
    return await harness.client.temporal.start_workflow(
        "AgentTask", args=arguments, id=uuid.uuid4().hex, task_queue=harness.settings.task_queue, **options
    )


async def run_python_script(script, *arguments):
    """Run `script` in a new interpreter, and return its standard output parsed as JSON."""
    command = [sys.executable, "-c", script, *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, cwd=REPOSITORY_ROOT)
    stdout, _ = await process.communicate()
    assert process.returncode == 0
    return json.loads(stdout)


@pytest.mark.parametrize("task_input", [{"agent": "desk", "goal": "Where is ORD-1?", "user": "u17"}, "Where is ORD-1?"])
async def test_the_temporal_cli_starts_a_task_and_reads_its_result(start_harness, desk, temporal_cli, task_input):
    harness = await start_harness(desk, call("get_order", order_id="ORD-1"), "Delivered.")
    options = "--type", "AgentTask", "--task-queue", harness.settings.task_queue, "--input", json.dumps(task_input)
    output = json.loads((await temporal_cli("execute", *options)).stdout)
    result = output["result"]
    assert (result["status"], result["answer"]) == ("completed", "Delivered.")
    assert result["task_id"] == output["workflowId"]
    assert (result["usage"]["steps"], result["usage"]["tool_calls"], result["usage"]["cost_usd"]) == (2, 1, None)
    assert "Where is ORD-1?" in harness.model.requests[0].last


@pytest.mark.parametrize("subcommand", [("update", "execute"), ("signal",)], ids=["update", "signal"])
async def test_the_temporal_cli_queries_steers_and_approves(start_harness, desk, refunds, temporal_cli, subcommand):
    harness = await start_harness(desk, REFUND_CALL, "Refunded.")
    task = await harness.start("Refund ORD-1")
    await harness.pending(task)
    [status] = json.loads((await temporal_cli("query", "-w", task.id, "--name", "status")).stdout)["queryResult"]
    [pending] = status["pending"]
    assert status["state"] == "waiting"
    assert (pending["kind"], pending["arguments"]) == ("approval", REFUND_CALL.arguments)

    await temporal_cli("signal", "-w", task.id, "--name", "steer", "--input", '"Answer in French."')
    response = json.dumps({"id": pending["id"], "decision": "approve", "by": "ana"})
    assert (await temporal_cli(*subcommand, "-w", task.id, "--name", "respond", "--input", response)).exit_code == 0
    assert (await task.result()).answer == "Refunded."
    assert refunds == [140]
    assert "Answer in French." in harness.model.requests[1].text
    assert [action.decided_by for action in await harness.actions(task, "tool")] == ["ana"]


async def test_a_client_needs_no_perdure_code(start_harness, desk, temporal):
    harness = await start_harness(desk, "Hello.")
    script = """
import asyncio, json, sys
from temporalio.client import Client
sys.modules["perdure"] = None
async def main():
    client = await Client.connect(sys.argv[1])
    return await client.execute_workflow("AgentTask", {"goal": "Hi"}, id=sys.argv[2], task_queue=sys.argv[2])
print(json.dumps(asyncio.run(main())))
"""
    result = await run_python_script(script, temporal.address, harness.settings.task_queue)
    assert (result["status"], result["answer"], result["output"]) == ("completed", "Hello.", None)


async def test_each_run_of_a_schedule_is_a_separate_task(start_harness, desk):
    harness = await start_harness(desk, "Monday's report.", "Tuesday's report.")
    client = harness.client.temporal
    task_queue = harness.settings.task_queue
    action = ScheduleActionStartWorkflow("AgentTask", {"goal": "Report"}, id=task_queue, task_queue=task_queue)
    schedule = await client.create_schedule(task_queue, Schedule(action, ScheduleSpec()))

    async def trigger_and_get_answer(run_index):
        async def list_new_runs():
            return (await schedule.describe()).info.recent_actions[run_index:]

        await schedule.trigger()
        [run] = await wait_until(list_new_runs)
        handle = client.get_workflow_handle(run.action.workflow_id, run_id=run.action.first_execution_run_id)
        return (await handle.result())["answer"]

    assert await trigger_and_get_answer(0) == "Monday's report."
    assert await trigger_and_get_answer(1) == "Tuesday's report."
    assert len(await harness.plugin.runtime.tasks.find_tasks()) == 2


async def test_a_cron_workflow_fails_and_recommends_a_schedule(start_harness, desk):
    harness = await start_harness(desk)
    handle = await start_task_workflow(harness, "Report", cron_schedule="@every 1s")
    first_run = harness.client.temporal.get_workflow_handle(handle.id, run_id=handle.first_execution_run_id)
    events = [event async for event in first_run.fetch_history_events(wait_new_event=True)]
    await harness.client.temporal.get_workflow_handle(handle.id).terminate()
    assert "Use a Schedule" in events[-1].workflow_execution_failed_event_attributes.failure.message


@pytest.mark.parametrize("converter", [DataConverter.default, pydantic_data_converter], ids=["default", "pydantic"])
async def test_a_sandboxed_workflow_runs_a_task_as_its_child_on_a_worker_with_the_plugin(
    temporal, desk, tmp_path, converter
):
    client = await Client.connect(temporal.address, data_converter=converter)
    task_queue = uuid.uuid4().hex
    with ScriptedModel(call("get_order", order_id="ORD-1"), "Delivered.") as model:
        plugin = PerdurePlugin(desk, model=model.model(), settings=Settings(home=tmp_path))
        async with Worker(client, task_queue=task_queue, workflows=[TicketWorkflow], plugins=[plugin]):
            result = await client.execute_workflow(TicketWorkflow.run, task_queue, id=task_queue, task_queue=task_queue)
    assert result == [True, True, "Delivered.", 2]


async def test_a_worker_without_the_plugin_runs_the_parent_and_imports_no_model_or_database_code(
    start_harness, desk, temporal
):
    harness = await start_harness(desk, "Default.", "Pydantic.")
    script = """
import asyncio, json, sys
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Worker
from tests.workflows.parent_workflow import TicketWorkflow
async def run_parent(converter):
    client = await Client.connect(sys.argv[1], data_converter=converter)
    task_queue = f"{sys.argv[2]}-{id(converter)}"
    async with Worker(client, task_queue=task_queue, workflows=[TicketWorkflow]):
        return await client.execute_workflow(TicketWorkflow.run, sys.argv[2], id=task_queue, task_queue=task_queue)
results = [asyncio.run(run_parent(converter)) for converter in (DataConverter.default, pydantic_data_converter)]
print(json.dumps([results, sorted({"pydantic_ai", "sqlalchemy"} & set(sys.modules))]))
"""
    results, unexpected_modules = await run_python_script(script, temporal.address, harness.settings.task_queue)
    assert results == [[True, True, "Default.", 1], [True, True, "Pydantic.", 1]]
    assert unexpected_modules == []


def create_raw_payload(encoding, data):
    return RawValue(Payload(metadata={"encoding": encoding}, data=data))


INVALID_INPUTS = [
    ([{"goal": "Hi", "usr": "u17"}], "usr: unknown field"),
    ([{"goal": 7}], "goal: Input should be a valid string"),
    ([{"goal": "Hi", "permissions": "refunds"}], "permissions: "),
    ([{"goal": "Hi", "budget": {"steps": 0}}], "steps must be a positive"),
    ([{"goal": "Hi", "budget": {"step": 1}}], "budget.step: unknown field"),
    ([{"goal": "Hi", "user": "a\x00b"}], "user must be"),
    ([{"goal": "Hi", "agent": "dsek"}], "agent 'dsek' is not in this app. Its agents: desk"),
    ([{"goal": "Hi"}], "agent is needed"),
    ([{}], "goal: Field required"),
    ([" "], "goal is empty"),
    (["x" * 300_000], "goal is over"),
    ([["Hi"]], "expected a JSON object"),
    ([], "Its fields: goal"),
    ([create_raw_payload(b"binary/plain", b"\xff")], "expected a JSON object"),
    # These two never reach the workflow, so the messages come from the SDK.
    ([create_raw_payload(b"json/plain", b"{goal")], "Payload at index 0"),
    ([create_raw_payload(b"binary/encrypted", b"abc")], "Failed decoding arguments"),
    (["desk", "Hi"], "takes one argument"),
    (["Hi", {"key": "k"}], "takes one argument"),
    (["desk", "Hi", "u17"], "takes one argument"),
]


async def test_invalid_input_fails_the_workflow_immediately_and_names_the_field(start_harness, desk):
    harness = await start_harness([desk, Agent(name="faq")])
    unexpected_errors = {}
    for arguments, expected_error in INVALID_INPUTS:
        handle = await start_task_workflow(harness, *arguments, execution_timeout=timedelta(seconds=60))
        with pytest.raises(WorkflowFailureError) as failure:
            await handle.result()
        if expected_error not in failure.value.cause.message:
            unexpected_errors[repr(arguments)[:200]] = failure.value.cause.message
    assert unexpected_errors == {}
    assert harness.model.requests == []
    assert await harness.plugin.runtime.tasks.find_tasks() == []
