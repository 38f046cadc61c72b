import asyncio
import uuid
from itertools import groupby

import pytest

from perdure import Agent, Client, PerdureError, TaskFailed, tool
from perdure.testing import Raw, call
from perdure.worker.lifecycle import run_worker
from tests.support.refund_desk import REFUND_CALL
from tests.support.refund_desk import desk as desk
from tests.support.refund_desk import refunds as refunds


async def test_the_same_id_is_the_same_task_while_it_runs_and_after(start_harness, desk):
    harness = await start_harness(desk, "Once.")
    task_id = uuid.uuid4().hex
    handles = await asyncio.gather(harness.start("Hi", id=task_id), harness.start("Hi", id=task_id))
    results = [await task.result() for task in handles] + [await harness.run("Hi again", id=task_id)]
    assert [(result.task_id, result.answer) for result in results] == [(task_id, "Once.")] * 3
    assert len(harness.model.requests) == 1


async def test_connect_follows_the_standard_variables(start_harness, desk, temporal, monkeypatch):
    harness = await start_harness(desk, "Hello.")
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    monkeypatch.setenv("PERDURE_TASK_QUEUE", harness.settings.task_queue)
    client = await Client.connect()
    assert (await client.task((await client.start("desk", "Hi")).id).result()).answer == "Hello."


async def test_events_list_each_step_in_order_live_and_after_completion(start_harness, desk):
    harness = await start_harness(desk, ["Let me look.", call("get_order", order_id="ORD-1")], REFUND_CALL, "Refunded.")
    task = await harness.start("Refund ORD-1")
    live_events = []
    async for event in task.events():
        live_events.append(event)
        if event.kind == "pending":
            await task.steer("Be brief.")
            await task.respond(event.id, "approve", by="ana")
    event_summaries = [(event.kind, event.tool or event.text) for event in live_events if event.status != "executing"]
    # A reply can arrive in several pieces.
    event_summaries = [
        (kind, "".join(text for _, text in group))
        for kind, group in groupby(event_summaries, key=lambda summary: summary[0])
    ]
    steps = [("text", "Let me look."), ("tool", "get_order"), ("pending", "refund"), ("tool", "refund")]
    assert event_summaries == [*steps, ("text", "Refunded."), ("done", "Refunded.")]
    assert "Be brief." in harness.model.requests[-1].text
    assert [event.kind async for event in task.events()] == ["text", "tool", "tool", "text", "done"]
    status = await task.status()
    assert status.state == "completed"
    assert status.usage == live_events[-1].result.usage
    assert status.pending == []


async def test_a_failed_task_ends_its_events_with_the_cause(start_harness, desk):
    harness = await start_harness(desk, Raw({"error": {"message": "Incorrect key"}}, 401))
    [done_event] = [event async for event in (await harness.start("Hi")).events()]
    assert done_event.kind == "done"
    assert done_event.status == "failed"
    assert done_event.result is None
    assert "refused the key" in done_event.text


async def test_invalid_calls_raise_with_their_cause(start_harness, desk):
    harness = await start_harness(desk, "Hello.")
    completed_task = harness.client.task((await harness.run("Hi")).task_id)
    unknown_task = harness.client.task("no-such-task")
    for invalid_call, expected in [
        (lambda: harness.start(""), "goal is empty"),
        (lambda: harness.start("Hi", context={"lock": asyncio.Lock()}), "JSON-serializable"),
        (lambda: harness.start("Hi", budget={"steps": -1}), "steps must be"),
        (lambda: completed_task.steer("More"), "already ended"),
        (lambda: completed_task.respond("abc", "approve"), "already ended"),
        (lambda: completed_task.respond("abc", "maybe"), "decision"),
        (completed_task.cancel, "already ended"),
        (unknown_task.result, "not known"),
        (unknown_task.status, "not known"),
        (lambda: anext(unknown_task.events()), "not known"),
    ]:
        with pytest.raises(PerdureError, match=expected):
            await invalid_call()


async def test_a_task_cancelled_before_any_worker_saw_it_is_recorded_and_calls_no_model(start_harness, desk):
    harness = await start_harness(desk)
    queue = uuid.uuid4().hex
    task = await harness.start("Hi", task_queue=queue)
    await task.cancel()
    async with run_worker(harness.client.temporal, harness.plugin, queue, fast_shutdown=True):
        with pytest.raises(TaskFailed) as failure:
            await task.result()
    record = await harness.plugin.runtime.tasks.require_by_id(task.id)
    assert failure.value.status == "cancelled"
    assert record.status == "cancelled"
    assert harness.model.requests == []


async def test_a_callers_timeout_around_respond_raises_timeout_error(start_harness, desk):
    task = await (await start_harness(desk)).start("Hi", task_queue=f"unserved-{uuid.uuid4().hex}")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2):
            await task.respond("abc", "approve")


async def test_cancelling_a_task_interrupts_its_running_call(start_harness):
    started = asyncio.Event()
    interrupted = asyncio.Event()

    @tool(effect="read", timeout=600)
    async def search() -> str:
        """Search."""
        started.set()
        try:
            await asyncio.Future()
        finally:
            interrupted.set()

    harness = await start_harness(Agent(name="desk", tools=[search]), call("search"))
    task = await harness.start("Search")
    await started.wait()
    await task.cancel()
    with pytest.raises(TaskFailed, match="was cancelled"):
        await task.result()
    await interrupted.wait()
    assert [action.status for action in await harness.actions(task, "tool")] == ["cancelled"]
