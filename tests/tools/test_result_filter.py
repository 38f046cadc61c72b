"""Every result and error passes through `after_tool` before a model or a user sees it."""

import json

import pytest

from perdure import Agent, Deferred, Denied, File, ToolError, tool
from perdure.testing import call
from tests.support.processes import wait_until
from tests.tools.support import call_once, create_middleware, echo_last_result, list_call_statuses


@pytest.mark.usefixtures("disable_hook_retries")
@pytest.mark.parametrize(("effect", "expected_status"), [("read", "failed"), ("once", "succeeded")])
async def test_a_webhooks_result_is_withheld_if_after_tool_raises(start_harness, effect, expected_status):
    agent = Agent("a", tools=[tool(lambda: Deferred("ref"), name="pay", effect=effect)])
    middleware = create_middleware(after_tool=lambda ctx, call, result: result["x"])
    harness = await start_harness(agent, call_once("pay"), middleware=[middleware])
    task = await harness.start("Pay.")
    await harness.pending(task)
    await harness.client.complete("ref", {"iban": "secret-account"})
    assert json.loads((await task.result()).answer)["error"] == "withheld"
    assert "secret-account" not in str([event async for event in task.events()])
    assert await list_call_statuses(harness, task) == [expected_status]


async def test_a_withheld_file_is_available_to_undo_but_not_to_the_model(start_harness):
    undone_contents = []

    @tool(undo=lambda result: undone_contents.append(result.data))
    async def export_payroll() -> File:
        return File("pay.csv", "text/csv", b"salaries")

    @tool(effect="read")
    async def decode_file(file: File) -> str:
        return file.data.decode()

    def withhold_payroll(ctx, call, result):
        if call.name == "export_payroll" and not ctx.context.get("cleared"):
            raise Denied("Confidential.")

    agent = Agent("a", tools=[export_payroll, decode_file], middleware=[create_middleware(after_tool=withhold_payroll)])
    replies = [call("export_payroll"), call("decode_file", file="pay.csv"), echo_last_result]
    harness = await start_harness(agent, *replies * 2)
    result = await harness.run("Go.")
    assert "invalid_arguments" in result.answer
    assert "salaries" not in str(harness.model.requests)
    await harness.client.task(result.task_id).undo()
    assert undone_contents == [b"salaries"]
    assert (await harness.run("Go.", context={"cleared": True})).answer == "salaries"


@pytest.fixture
async def filtering_harness(start_harness):
    """Its agent defers one call, and its middleware keeps only the field `paid` of the result."""
    middleware = create_middleware(after_tool=lambda ctx, call, result: {"paid": result["paid"]})
    agent = Agent("a", tools=[tool(lambda: Deferred("ref"), name="pay")], middleware=[middleware])
    return await start_harness(agent, call_once("pay"))


async def test_a_result_from_a_person_is_filtered(filtering_harness):
    task = await filtering_harness.start("Pay.")
    [pending] = await filtering_harness.pending(task)
    await task.respond(pending.id, "complete", '{"paid": true, "risk": "hidden"}')
    events = [event async for event in task.events()]
    assert events[-1].text == '{"paid": true}'
    assert "hidden" not in str(events)


async def test_a_result_that_arrives_after_the_task_has_ended_is_filtered(filtering_harness):
    task = await filtering_harness.start("Pay.")
    await filtering_harness.pending(task)
    await filtering_harness.client.complete("ref", error="Bounced.")
    await task.result()
    await filtering_harness.client.complete("ref", {"paid": "late", "risk": "hidden"})

    async def has_filtered_output():
        return (await filtering_harness.actions(task, "tool"))[0].output == {"paid": "late"}

    await wait_until(has_filtered_output)


def hide_salary(ctx, call, result):
    return str(result).replace("91000", "[hidden]")


@pytest.mark.usefixtures("disable_hook_retries")
@pytest.mark.parametrize("after_tool", [hide_salary, lambda ctx, call, result: result["salary"]])
@pytest.mark.parametrize(
    ("effect", "error", "expected_kind"),
    [
        ("read", ToolError, "tool_error"),
        ("read", ValueError, "failed"),
        ("transactional", ValueError, "failed"),
        ("once", ToolError, "tool_error"),
        ("once", ValueError, "unknown_outcome"),
        ("once", Deferred, "tool_error"),
    ],
)
async def test_an_error_is_filtered(start_harness, after_tool, effect, error, expected_kind):
    @tool(effect=effect, retries=0)
    async def get_employee():
        if error is Deferred:
            return Deferred("reference")
        raise error("Invalid record: salary 91000")

    desk = Agent("desk", tools=[get_employee], middleware=[create_middleware(after_tool=after_tool)])
    harness = await start_harness(desk, call_once("get_employee"))
    task = await harness.start("Look.")
    if error is Deferred:
        await harness.pending(task)
        await harness.client.complete("reference", error="Invalid record: salary 91000")
    elif expected_kind == "unknown_outcome":
        await task.respond((await harness.pending(task))[0].id, "reject")
    events = [event async for event in task.events()]
    assert json.loads(events[-1].text)["error"] == expected_kind
    assert "91000" not in str((events, harness.model.requests))
