"""Fast read-only tool calls run inline, in the activity of the model call that requests them."""

import threading

import pytest
from temporalio.exceptions import ApplicationError

from perdure import Agent, TaskFailed, tool
from perdure.activities import model
from perdure.testing import call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def treat_every_read_as_fast(monkeypatch):
    monkeypatch.setattr("perdure.tools.execution.dispatch.FAST_CALL_SECONDS", 3600)


@pytest.fixture
def reads():
    return []


def create_agent(reads, **tool_options):
    """Return an agent whose `read_item` tool appends its argument to `reads`, and fails the task if it is negative."""

    async def read_item(number: int):
        reads.append(number)
        if number < 0:
            raise ApplicationError("The shop has closed.", non_retryable=True)
        return f"item {number}"

    payment_tool = tool(lambda: "paid", name="pay", repeatable=True)
    return Agent("a", tools=[tool(read_item, effect="read", **tool_options), payment_tool])


def create_read_call(number):
    return call("read_item", number=number)


def list_activity_names(history):
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events)
    return [name.removeprefix("perdure.") for name in names if name]


def count_local_activities(history):
    return sum(event.marker_recorded_event_attributes.marker_name == "core_local_activity" for event in history.events)


async def test_a_fast_read_schedules_no_activity_and_a_write_always_does(start_harness, reads):
    replies = create_read_call(1), [create_read_call(2), create_read_call(3)], call("pay"), call("pay"), "Done."
    harness = await start_harness(create_agent(reads), *replies)
    task = await harness.start("Go.")
    result = await task.result()
    history = await harness.client.temporal.get_workflow_handle(task.id).fetch_history()
    assert list_activity_names(history) == ["think", "act", "think", "think", "act", "think", "act", "think"]
    assert count_local_activities(history) == 2
    assert harness.model.requests[-1].results == ["item 1", "item 2", "item 3", "paid", "paid"]
    assert result.usage.tool_calls == 5

    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert await task.result() == result
    assert reads == [1, 2, 3]


async def test_an_inline_read_is_not_repeated_when_its_activity_is_retried(start_harness, reads, monkeypatch):
    run_inline_read = model._run_inline_read

    async def read_and_fail(*arguments):
        await run_inline_read(*arguments)
        raise ConnectionError

    monkeypatch.setattr(model, "_run_inline_read", read_and_fail)
    replies = create_read_call(1), create_read_call(2), lambda request: request.last
    harness = await start_harness(create_agent(reads), *replies)
    assert (await harness.run("Go.")).answer == "item 2"
    assert reads == [1, 2]
    assert len(harness.model.requests) == 3


async def test_a_fast_read_still_waits_for_approval_and_can_fail_its_task(start_harness, reads):
    agent = create_agent(reads, approval=lambda number: number > 100)
    harness = await start_harness(agent, create_read_call(1), create_read_call(200), create_read_call(-1))
    task = await harness.start("Go.")
    [pending] = await harness.pending(task)
    assert reads == [1]
    await task.respond(pending.id, "approve")
    with pytest.raises(TaskFailed, match="The shop has closed"):
        await task.result()
    assert reads == [1, 200, -1]


async def test_a_task_that_is_terminated_during_a_model_call_runs_no_further_read(start_harness, reads, monkeypatch):
    raise_if_cancelled = model.raise_if_cancelled
    monkeypatch.setattr(model, "raise_if_cancelled", lambda unconfirmed_for: raise_if_cancelled(unconfirmed_for=0))
    task_terminated = threading.Event()

    def reply_after_termination(request):
        task_terminated.wait(60)
        return create_read_call(2)

    harness = await start_harness(create_agent(reads), create_read_call(1), reply_after_termination)
    task = await harness.start("Go.")
    await wait_until(lambda: len(harness.model.requests) == 2)
    await harness.client.temporal.get_workflow_handle(task.id).terminate()
    task_terminated.set()
    await wait_until(lambda: not harness.plugin._activities.by_workflow)
    assert reads == [1]
