"""The turns of a conversation run one at a time, in FIFO order."""

import asyncio
import threading
from datetime import timedelta

import pytest

from perdure import PerdureError, TaskFailed
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.database import Database
from tests.support.conversations import ANN_CONVERSATION, Desk, follow_commands, list_tool_calls, wait_for_state
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts, wait_until_or_closed


async def test_a_second_turn_is_queued_and_its_history_includes_the_first(start_harness, database_url):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands, database_url=database_url)
    first_turn = await harness.start("Do: slow, ship Oslo.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    second_turn = await wait_for_state(await harness.start("Do: ship Bergen.", **ANN_CONVERSATION), "queued")
    assert [(message.text, message.status) for message in await harness.client.messages("c", user="ann")] == [
        ("Do: slow, ship Oslo.", "running"),
        ("Do: ship Bergen.", "queued"),
    ]
    description = (await harness.client.temporal.get_workflow_handle(second_turn.id).describe()).raw_description
    assert not description.pending_activities
    desk.release.set()
    await second_turn.result()
    assert desk.done == ["Oslo", "Bergen"]
    assert ("ship", {"what": "Oslo"}) in list_tool_calls(harness.model.requests[-2])
    messages = await harness.client.messages("c", user="ann")
    assert [message.task_id for message in messages] == [first_turn.id, first_turn.id, second_turn.id, second_turn.id]
    assert messages[0].at < messages[2].at < messages[1].at < messages[3].at


async def test_a_burst_from_a_plain_client_runs_in_order_on_two_workers(start_harness, postgres):
    desk = Desk()
    shared_settings = {"database_url": postgres.create_database()}
    harness = await start_harness(desk.agent(), follow_commands, **shared_settings)
    await start_harness(desk.agent(), follow_commands, task_queue=harness.settings.task_queue, **shared_settings)
    await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    start_workflow = harness.client.temporal.start_workflow
    queue = harness.settings.task_queue
    handles = [
        await start_workflow(
            "AgentTask", {"goal": f"Do: ship {number}.", **ANN_CONVERSATION}, id=f"{queue}-{number}", task_queue=queue
        )
        for number in range(12)
    ]
    desk.release.set()
    await asyncio.gather(*(handle.result() for handle in handles))
    assert desk.done == [str(number) for number in range(12)]


async def test_only_one_concurrent_turn_acquires_the_conversation_lock(database_url):
    async with Database.open(Settings(database_url=database_url), retries_outages=True) as database:
        conversation = Conversation(database, ConversationId(None, "ann", "c"))
        keys = list("abcdefgh")

        async def enqueue_and_start(key):
            await conversation.enqueue_turn(key, key, "goal", get_utc_now() - timedelta(seconds=keys.index(key)))
            return await conversation.try_start_turn(key)

        await asyncio.gather(*map(enqueue_and_start, keys))
        assert sum(await asyncio.gather(*map(conversation.try_start_turn, keys))) == 1


async def test_a_turn_that_is_recorded_late_runs_next_and_is_told_when_it_was_sent(start_harness, database_url):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands, database_url=database_url)
    late_turn = await harness.start(
        "Do: ship Oslo.", task_queue=(idle_queue := f"{harness.settings.task_queue}-2"), **ANN_CONVERSATION
    )
    await harness.run("Do: ship Bergen.", **ANN_CONVERSATION)
    other_harness = await start_harness(desk.agent(), follow_commands, database_url=database_url, task_queue=idle_queue)
    await late_turn.result()
    assert "arrived late" in other_harness.model.requests[0].last
    assert "UTC" in other_harness.model.requests[0].last
    assert ("ship", {"what": "Bergen"}) in list_tool_calls(other_harness.model.requests[0])
    assert (await harness.client.messages("c", user="ann"))[0].task_id == late_turn.id


async def test_time_in_the_queue_does_not_spend_seconds(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    second_turn = await wait_for_state(
        await harness.start("Do: ship it.", budget={"seconds": 3600}, **ANN_CONVERSATION), "queued"
    )
    await asyncio.sleep(1)  # a lower bound on the time in the queue
    desk.release.set()
    assert (await second_turn.result()).status == "completed"
    assert desk.done == ["it"]

    events = (await harness.client.temporal.get_workflow_handle(second_turn.id).fetch_history()).events
    original_deadline = events[0].event_time.ToDatetime() + timedelta(seconds=3600)
    timer = next(event for event in events if event.HasField("timer_started_event_attributes"))
    deadline = timer.event_time.ToDatetime() + timer.timer_started_event_attributes.start_to_fire_timeout.ToTimedelta()
    assert deadline - original_deadline > timedelta(seconds=0.9)


@pytest.mark.parametrize("stop_method", ["terminate", "cancel", "time out"])
async def test_the_next_turn_runs_after_a_stopped_turn_and_sees_its_write(start_harness, stop_method):
    for seconds in iterate_timeouts():
        desk = Desk()
        harness = await start_harness(desk.agent(), follow_commands)
        queue = harness.settings.task_queue
        run_timeout = timedelta(seconds=seconds) if stop_method == "time out" else None
        goal = {"goal": "Do: ship once, slow.", **ANN_CONVERSATION}
        first_turn = await harness.client.temporal.start_workflow(
            "AgentTask", goal, id=queue, task_queue=queue, run_timeout=run_timeout
        )
        if await wait_until_or_closed(first_turn, lambda desk=desk: desk.entered):
            break
    second_turn = await harness.start("Was it shipped?", **ANN_CONVERSATION)
    if not run_timeout:
        await wait_for_state(second_turn, "queued")
        await getattr(first_turn, stop_method)()
    await second_turn.result()
    request = harness.model.requests[-1]
    assert ("ship", {"what": "once"}) in list_tool_calls(request)
    assert "did once" in request.results
    assert "did not finish" in request.text
    statuses = [message.status for message in await harness.client.messages("c", user="ann")]
    assert statuses == ["cancelled" if stop_method == "cancel" else "failed"] * 2 + ["completed"] * 2


async def test_cancelled_or_terminated_turns_do_not_block_the_queue(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(), follow_commands)
    await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    cancelled_turn, terminated_turn, last_turn = [
        await wait_for_state(await harness.start(f"Do: ship {number}.", **ANN_CONVERSATION), "queued")
        for number in (1, 2, 3)
    ]
    await cancelled_turn.cancel()
    await harness.client.temporal.get_workflow_handle(terminated_turn.id).terminate()
    assert (await harness.client.messages("c", user="ann"))[-2].status == "failed"
    desk.release.set()
    await last_turn.result()
    assert desk.done == ["3"]


async def test_a_steering_message_joins_the_working_turn_and_shares_its_result(start_harness, database_url):
    request_started = threading.Event()
    release = threading.Event()

    def respond(request):
        request_started.set()
        release.wait()
        return "To Bergen." if "Bergen" in request.text else "To Oslo."

    harness = await start_harness(Desk().agent(overlap="steer"), respond, database_url=database_url)
    first_turn = await harness.start("Ship to Oslo.", **ANN_CONVERSATION)
    await wait_until(request_started.is_set)
    second_turn = await wait_for_state(await harness.start("No, Bergen.", **ANN_CONVERSATION), "queued")
    admin_turn = await wait_for_state(
        await harness.start("Hello.", permissions=["admin"], **ANN_CONVERSATION), "queued"
    )
    release.set()
    assert (await first_turn.result()).answer == (await second_turn.result()).answer == "To Bergen."
    assert (await second_turn.result()).usage.steps == 0
    assert (await admin_turn.result()).usage.steps == 1
    assert harness.model.requests[-1].text.count("No, Bergen.") == 1
    assert [message.status for message in await harness.client.messages("c", user="ann")] == ["completed"] * 6


async def test_an_undelivered_steering_message_runs_as_its_own_turn(start_harness):
    desk = Desk()
    harness = await start_harness(desk.agent(overlap="steer"), follow_commands)
    first_turn = await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    second_turn = await wait_for_state(await harness.start("Do: ship it.", **ANN_CONVERSATION), "queued")
    await first_turn.cancel()
    assert (await second_turn.result()).answer == "It said: did it"


async def test_a_message_that_joined_a_turn_fails_with_it(start_harness):
    desk = Desk()
    message_received = threading.Event()

    def respond(request):
        if "Also this." in request.text:
            message_received.set()
            return follow_commands(request) if not request.results else threading.Event().wait(100)
        return follow_commands(request)

    harness = await start_harness(desk.agent(overlap="steer"), respond)
    first_turn = await harness.start("Do: slow.", **ANN_CONVERSATION)
    await wait_until(lambda: desk.entered)
    second_turn = await wait_for_state(await harness.start("Also this.", **ANN_CONVERSATION), "queued")
    desk.release.set()
    await wait_until(message_received.is_set)
    await harness.client.temporal.get_workflow_handle(first_turn.id).terminate()
    with pytest.raises(TaskFailed, match="The turn that this message joined ended as failed"):
        await second_turn.result()


async def test_a_conversation_with_no_user_belongs_to_its_agent(start_harness, database_url):
    desk = Desk()
    harness = await start_harness([desk.agent("a"), desk.agent("b")], follow_commands, database_url=database_url)
    await harness.run("For a only.", agent="a", conversation="c")
    assert len(await harness.client.messages("c")) == 2
    await harness.run("For b only.", agent="b", conversation="c")
    await harness.run("Again.", agent="a", conversation="c")
    assert [("For a only." in request.text, "For b only." in request.text) for request in harness.model.requests] == [
        (True, False),
        (False, True),
        (True, False),
    ]
    assert [message.text for message in await harness.client.messages("c", agent="b")] == ["For b only.", "Fine."]
    with pytest.raises(PerdureError, match=r"agents a, b each have .* agent="):
        await harness.client.messages("c")
