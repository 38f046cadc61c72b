"""Server-sent events."""

import asyncio

from perdure import Agent
from perdure.server import streams
from perdure.testing import call
from tests.client.test_events import create_stream_response, gate, look_up_item, send_payment  # noqa: F401
from tests.support.api_server import create_token, get_bearer_headers
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts

AGENT = Agent("a", tools=[look_up_item, send_payment], public=True)


async def test_a_stream_resumes_on_another_replica_with_no_gap_or_repeat_and_then_gives_204(start_api_server, gate):  # noqa: F811
    reply = create_stream_response("It is\n\nid: x", gate.hold, " in 奥斯", gate.hold, "陆.")
    api_client = await start_api_server(AGENT, call("look"), reply, stream=True)
    replica = await start_api_server(AGENT, beside=api_client)
    task_id = await api_client.start_task()
    events = await api_client.read_events(task_id, until="text")
    for server, kind in ((replica, "text"), (api_client, "done")):
        gate.release()
        events += await server.read_events(task_id, after=events[-1]["cursor"], until=kind)
    assert [event["kind"] for event in events][:2] == ["tool", "text"]
    assert events[0]["tool"] == "look"
    assert (
        "".join(event["text"] for event in events[:-1]) == events[-1]["result"]["answer"] == "It is\n\nid: x in 奥斯陆."
    )
    for after, status in {events[-1]["cursor"]: 204, "nonsense": 422}.items():
        assert (
            await api_client.get(f"/v1/tasks/{task_id}/events", headers={"Last-Event-ID": after})
        ).status_code == status


async def test_a_stream_sends_keep_alives_is_limited_per_caller_and_closes_at_token_expiry(
    start_api_server, monkeypatch
):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.05)
    api_client = await start_api_server(AGENT, call("pay"), "Paid.", streams_per_caller=1)
    task_id = await api_client.start_task()
    task = api_client.harness.client.task(task_id)
    stream_registry = api_client.app.state.stream_registry
    [pending] = await api_client.harness.pending(task)
    async with api_client.http.stream("GET", path := f"/v1/tasks/{task_id}/events", headers=get_bearer_headers(None)):
        throttled_response = await api_client.get(path)
        assert throttled_response.status_code == 429
        assert throttled_response.headers["Retry-After"] == "5"
    await wait_until(lambda: not stream_registry.total_count)
    for seconds in iterate_timeouts():
        expired_stream = await api_client.get(path, create_token(lifetime_seconds=seconds))
        if expired_stream.text.count(": ping") > 2 and "event: pending" in expired_stream.text:
            break
        await wait_until(lambda: not stream_registry.total_count)
    assert "event: done" not in expired_stream.text
    await task.respond(pending.id, "approve")
    assert (await task.result()).answer == "Paid."


async def test_a_stream_ends_when_its_task_is_cancelled_or_terminated(start_api_server, monkeypatch):
    monkeypatch.setattr("perdure.server.monitors._UNSTARTED_CHECK_SECONDS", 0.1)
    monkeypatch.setattr("perdure.server.monitors._STARTED_CHECK_SECONDS", 0.2)
    api_client = await start_api_server(AGENT, lambda request: call("pay"))
    cancelled_id, terminated_id = task_ids = [await api_client.start_task(), await api_client.start_task()]
    cursors = [(await api_client.read_events(task_id, until="pending"))[-1]["cursor"] for task_id in task_ids]
    event_readers = asyncio.gather(
        *(api_client.read_events(task_id, after=cursor) for task_id, cursor in zip(task_ids, cursors, strict=True))
    )
    assert (await api_client.post(f"/v1/tasks/{cancelled_id}/cancel")).status_code == 202
    await api_client.harness.client.temporal.get_workflow_handle(terminated_id).terminate()
    assert [events[-1]["status"] for events in await event_readers] == ["cancelled", "failed"]
    for task_id, status in zip(task_ids, ("cancelled", "failed"), strict=True):
        task = (await api_client.get(f"/v1/tasks/{task_id}")).json()
        assert task["status"] == status
        assert task["result"]["status"] == status
        assert task["pending"] == []


async def test_only_an_operator_sees_an_answer_that_a_check_rejected(start_api_server):
    agent = Agent("a", checks=[lambda answer: "It reveals the margin."], escalate_on=["exhausted"], public=True)
    api_client = await start_api_server(agent, lambda request: "Our margin is 62%.", stream=True)
    task_id = await api_client.start_task(conversation="c")
    assert "62%" not in str(await api_client.read_events(task_id))
    for path in (f"/v1/tasks/{task_id}", "/v1/conversations/c", "/chat/c"):
        response = await api_client.get(path, headers=await api_client.sign_in(create_token()))
        assert response.status_code == 200, path
        assert "62%" not in response.text, path
    operator_token = create_token("kim", "operator")
    for path in (f"/v1/tasks/{task_id}", f"/runs/{task_id}"):
        assert (
            "62%" in (await api_client.get(path, operator_token, headers=await api_client.sign_in(operator_token))).text
        ), path
