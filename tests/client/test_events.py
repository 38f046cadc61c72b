"""Tokens, calls and waits as they happen."""

import asyncio
import threading
from collections import defaultdict
from contextlib import aclosing

import pytest
import sqlalchemy as sa

from perdure import Agent, PerdureError, tool
from perdure.model.protocols import parse_partial_reply, parse_reply
from perdure.store.drafts import DraftReader
from perdure.store.schema import drafts
from perdure.testing import Raw, call
from tests.support.processes import wait_until
from tests.support.responses import COMPLETION_FIELDS, build_chat_stream, build_error_response
from tests.support.teams import TeamScript, make_agent


@tool(name="look", effect="read")
async def look_up_item() -> str:
    """Look."""
    return "seen"


@tool(name="pay", effect="once", approval=True)
async def send_payment() -> str:
    """Pay."""
    return "paid"


@pytest.fixture
def gate():
    """Each `release` lets a scripted stream past one `hold`."""
    gate = threading.Semaphore(0)
    gate.hold = lambda: gate.acquire(timeout=60)
    yield gate
    gate.release(100)


def create_stream_response(*parts, finish="stop"):
    def build_chunk(**choice):
        return {
            **COMPLETION_FIELDS,
            "object": "chat.completion.chunk",
            "choices": [{"index": 0, "delta": {}, **choice}],
        }

    chunks = [part if callable(part) else build_chunk(delta={"content": part}) for part in parts]
    return Raw([*chunks, *([build_chunk(finish_reason=finish)] if finish else []), "[DONE]"])


def get_displayed_texts(events):
    """What a page that follows the events would show."""
    text_by_call = defaultdict(str)
    for event in events:
        if event.kind in ("text", "reset"):
            text_by_call[event.id] = text_by_call[event.id] + event.text if event.kind == "text" else ""
    return [text for text in text_by_call.values() if text]


async def read_events_until(task, kind, after=None):
    """Read events up to and including the first of `kind`, then disconnect."""
    received_events = []
    async with aclosing(task.events(after=after)) as events:
        async for event in events:
            received_events.append(event)
            if event.kind == kind:
                return received_events
    raise AssertionError(f"no {kind} in {received_events}")


async def test_tokens_come_before_their_call_ends_and_a_watcher_can_reconnect(start_harness, gate, database_url):
    reply = create_stream_response("It is", gate.hold, " in 奥斯", gate.hold, "陆.")
    harness = await start_harness(Agent("a"), reply, database_url=database_url)
    task = await harness.start("Where?")
    first_events = await read_events_until(task, "text")
    gate.release()
    second_events = await read_events_until(task, "text", first_events[-1].cursor)
    assert [event.text for event in first_events + second_events] == ["It is", " in 奥斯"]
    assert get_displayed_texts(await read_events_until(task, "text")) == ["It is in 奥斯"], (
        "one who joins late gets all so far"
    )
    gate.release()
    third_events = await read_events_until(task, "done", second_events[-1].cursor)
    assert [(event.kind, event.text) for event in third_events] == [("text", "陆."), ("done", "It is in 奥斯陆.")]
    assert [event.kind for event in await read_events_until(task, "done", third_events[-1].cursor)] == ["done"]
    assert await harness.plugin.runtime.database.execute(sa.select(drafts)) == []
    [action] = await harness.actions(task)
    assert 0 < action.first_token < (action.ended_at - action.started_at).total_seconds()


@pytest.mark.parametrize("connected", [True, False], ids=["connected", "away meanwhile"])
async def test_a_retried_call_is_reset_so_the_text_shows_once(start_harness, gate, connected):
    harness = await start_harness(
        Agent("a"), create_stream_response("In Par", gate.hold, finish=None), "In Oslo.", stream=True
    )
    task = await harness.start("Where?")
    received_events = await read_events_until(task, "text")
    gate.release()
    if not connected:
        await task.result()
    received_events += await read_events_until(task, "done", received_events[-1].cursor)
    assert [event.kind for event in received_events[:2]] == ["text", "reset"]
    assert received_events[0].text == "In Par"
    assert get_displayed_texts(received_events) == ["In Oslo."]


async def test_every_cursor_gives_exactly_what_follows_it(start_harness, database_url):
    replies = ["First.", call("look"), call("look")], ["Then.", call("look")], "Done."
    harness = await start_harness(Agent("a", tools=[look_up_item]), *replies, database_url=database_url)
    task = await harness.start("Go.")
    await task.result()
    all_events = await read_events_until(task, "done")
    assert [event.kind for event in all_events] == ["text", "tool", "tool", "text", "tool", "text", "done"]
    for index, event in enumerate(all_events[:-1]):
        remaining_events = await read_events_until(task, "done", event.cursor)
        assert [(entry.kind, entry.id) for entry in remaining_events] == [
            (entry.kind, entry.id) for entry in all_events[index + 1 :]
        ]
    with pytest.raises(PerdureError, match="'nonsense' is not an event's cursor"):
        await read_events_until(task, "done", "nonsense")


async def test_a_teams_events_name_their_agent(start_harness, gate):
    script = TeamScript(payer=[call("pay"), "Paid."], writer=create_stream_response("Dear", gate.hold, " Ana."))
    team = make_agent(
        "team", strategy="pipeline", members=[make_agent("payer", tools=[send_payment]), make_agent("writer")]
    )
    harness = await start_harness(team, script)
    task = await harness.start("Go.")
    received_events = []
    async for event in task.events():
        received_events.append((event.agent, event.kind, event.status if event.tool and event.status else event.text))
        if event.pending:
            await task.respond(event.id, "approve")
        if event.text == "Dear":
            gate.release()
    assert [entry for entry in received_events if entry[2] != "executing"] == [
        ("payer", "pending", "Approve pay()?"),
        ("payer", "tool", "succeeded"),
        ("payer", "text", "Paid."),
        ("writer", "text", "Dear"),
        ("writer", "text", " Ana."),
        (None, "done", "Dear Ana."),
    ]


async def test_a_members_request_can_be_answered_before_the_root_is_notified(start_harness):
    team = make_agent(
        "team", strategy="pipeline", members=[make_agent("payer", tools=[send_payment]), make_agent("writer")]
    )
    harness = await start_harness(team, TeamScript(payer=[call("pay"), "Paid."], writer="Done."))
    ledger = harness.plugin.runtime.ledger
    record_action = ledger.record_action

    async def record_action_with_delay(action):
        recorded = await record_action(action)
        if recorded is action and action.kind == "human":
            await asyncio.sleep(1)
        return recorded

    ledger.record_action = record_action_with_delay
    task = await harness.start("Go.")
    async for event in task.events():
        if event.pending:
            await task.respond(event.id, "approve", by="kim")
            with pytest.raises(PerdureError, match="already decided by kim"):
                await task.respond(event.id, "reject")
    assert event.kind == "done"
    assert event.text == "Done."


async def test_only_a_watched_task_streams_past_its_first_call_or_writes_drafts(start_harness, gate):
    harness = await start_harness(
        Agent("a", tools=[look_up_item]), lambda request: "Done." if request.results else call("look")
    )
    runtime = harness.plugin.runtime
    statements = []
    execute = runtime.database.execute
    runtime.database.execute = lambda statement, *params: statements.append(statement) or execute(statement, *params)
    await harness.run("Go.")
    assert [bool(request.body.get("stream")) for request in harness.model.requests] == [True, False]
    written_tables = {executed.table.name for executed in statements if executed.is_dml}
    assert "perdure_actions" in written_tables
    assert "perdure_drafts" not in written_tables

    harness = await start_harness(Agent("a", tools=[send_payment]), call("pay"), "Done.")
    task = await harness.start("Go.")
    [*_, pending_event] = await read_events_until(task, "pending")
    root = (await harness.actions(task))[0].root
    await wait_until(lambda: harness.plugin.runtime.drafts.is_watched(root))
    await task.respond(pending_event.id, "approve")
    await task.result()
    assert [bool(request.body.get("stream")) for request in harness.model.requests] == [True, True]


async def test_streaming_is_disabled_after_the_provider_refuses_it(start_harness):
    refusal = build_error_response(400, "Your organization must be verified to stream this model.")
    harness = await start_harness(Agent("a"), lambda request: refusal if request.body.get("stream") else "Hello.")
    assert [(await harness.run("Hi.")).answer for _ in range(2)] == ["Hello.", "Hello."]
    assert len(harness.model.requests) == 3


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        ("json", 'Let me look. <tool_call>[{"name": "look", "arguments": {}}]</tool_call>'),
        ("json", '[{"name": "look", "arguments": {}}]'),
        ("json", "  1 < 2, so <b>yes</b>.\n"),
        ("text", "Thought: Easy.\n**Final Answer:** It is 4."),
        ("text", "Thought: I must look.\nAction: look\nAction Input: {}\nFinal Answer: made up"),
    ],
)
def test_a_partial_reply_is_a_prefix_of_the_final_text(protocol, reply):
    parsed_reply = parse_reply(protocol, reply, may_call_tools=True)
    partial_texts = [parse_partial_reply(protocol, reply[:length]) for length in range(len(reply) + 1)]
    assert all(parsed_reply.text.startswith(partial_text) for partial_text in partial_texts)
    assert parsed_reply.calls or partial_texts[-1] == parsed_reply.text


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
async def test_many_followers_get_each_token_by_notification_or_else_by_polling(
    start_harness, request, monkeypatch, server
):
    if server == "postgres":  # only a notification can bring the first word
        monkeypatch.setattr(DraftReader, "list_versions", lambda self: asyncio.sleep(0, set()))
    first_chunk_released = threading.Event()
    remainder_released = threading.Event()
    received_texts = []
    chunks = build_chat_stream({"content": "One"}, {"content": " two."}).body
    stream = Raw([lambda: first_chunk_released.wait(60), chunks[0], lambda: remainder_released.wait(60), *chunks[1:]])
    harness = await start_harness(Agent("a"), stream, database_url=request.getfixturevalue(server).create_database())
    task = await harness.start("Count.")

    async def collect_text():
        fragments = []
        async for event in task.events():
            fragments += [event.text] if event.kind == "text" else []
            received_texts.append(event.text)
        return "".join(fragments)

    followers = asyncio.gather(*(collect_text() for _ in range(20)))
    poller = await wait_until(lambda: harness.client.session.poller._poller)
    await wait_until(lambda: poller._is_listening or server == "pgbouncer")
    first_chunk_released.set()
    await wait_until(lambda: received_texts == ["One"] * 20)
    remainder_released.set()
    assert await followers == ["One two."] * 20
    assert poller._is_listening == (server == "postgres")
