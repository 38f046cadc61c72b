import pytest

from perdure import Agent, Masking, ToolError, tool
from perdure.core.masking.previews import build_redacted_preview
from perdure.testing import call
from tests.support.at_rest import MARKER, fetch_history_events, find_events_containing, look_up_item

TOKEN = "ghp_" + "a1B2" * 9
PASSWORD = "hunter2x9"


async def query_workflow_metadata(harness, task):
    return str(await harness.client.temporal.get_workflow_handle(task.id).query("__temporal_workflow_metadata"))


@pytest.mark.parametrize("secret", [TOKEN, f"eyJhbGciOiJI.{'a1B2' * 300}.a1B2", 'password: "a1B2 a1B2 a1B2"'])
def test_a_preview_leaks_no_secret_at_any_truncation_offset(secret):
    for prefix in ("word ", " ", f"{TOKEN} "):
        for count in range(0, 1000, 7):
            assert "a1" not in build_redacted_preview(f"{prefix * count}{secret} and more" + " text" * 200)
    assert build_redacted_preview("word " * 1000).startswith("word " * 39)


async def test_secrets_reach_the_tool_but_no_preview(start_harness):
    received_passwords = []

    @tool(approval=True, undo=lambda result, password: None)
    async def log_in(password: str) -> dict:
        """Log in."""
        received_passwords.append(password)
        return {"user": "ana", "access_token": TOKEN, "record": "PT-123456"}

    member = Agent(name="member", tools=[log_in])
    team = Agent(name="team", strategy="pipeline", members=[member], masking=Masking({"patient id": r"PT-\d{6}"}))
    harness = await start_harness(team, [f"I will use {TOKEN}", call("log_in", password=PASSWORD)], "Logged in.")
    task = await harness.start(f"Log in. My password is {PASSWORD}")
    [pending] = await harness.pending(task)
    metadata = await query_workflow_metadata(harness, task)
    assert "Approve log" in metadata
    assert PASSWORD not in metadata
    await task.respond(pending.id, "approve")
    await task.result()
    assert received_passwords == [PASSWORD]
    assert (await task.undo()).undone == ['log_in(password="[password]")']

    events = await fetch_history_events(harness.client.temporal, task.id) + await fetch_history_events(
        harness.client.temporal, f"{task.id}/undo"
    )
    assert find_events_containing("I will use [key]", events)
    assert find_events_containing("[patient id]", events)
    assert find_events_containing(TOKEN, events) == find_events_containing("PT-123456", events) == []
    # The task's input is not a preview. It is in the first event, and nowhere else.
    assert find_events_containing(PASSWORD, events) == events[:1]
    assert PASSWORD.encode() not in events[0].user_metadata.summary.data


async def test_previews_are_redacted_for_an_agent_whose_model_sees_secrets(start_harness):
    harness = await start_harness(
        Agent(name="vault", tools=[look_up_item], masking=False), call("look", what=TOKEN), "Done."
    )
    result = await harness.run("Look")
    assert TOKEN in harness.model.requests[1].last
    assert find_events_containing(TOKEN, await fetch_history_events(harness.client.temporal, result.task_id)) == []


async def test_disabling_previews_removes_content_from_history_but_not_from_prompts(start_harness):
    @tool(name="book", effect="idempotent", undo=lambda result, what: None)
    async def book_item(what: str) -> str:
        """Book."""
        if what != MARKER:
            raise ToolError(f"Only the {MARKER} is free")
        return f"Booked the {MARKER}"

    def require_booking(answer):
        return None if "booked" in answer else f"Say that the {MARKER} is booked"

    member = Agent(name="member", tools=[look_up_item, book_item], strategy="reflexion", checks=[require_booking])
    team = Agent(name="team", strategy="pipeline", members=[member, Agent(name="last")])
    insight = '{"analysis": "a", "root_cause": "r", "improvement": "i", "lesson": "l"}'
    replies = [[MARKER, call("look", what=MARKER), call("book", what="x")], call("book", what=MARKER), MARKER, insight]
    harness = await start_harness(team, *replies, f"The {MARKER} is booked", "All done.", previews=False)
    task = await harness.start("Book a quagga")
    assert (await task.result()).answer == "All done."
    assert f"That attempt fell short: Say that the {MARKER} is booked" in str(harness.model.requests[4].messages)
    assert f"The {MARKER} is booked" in harness.model.requests[5].last
    [undone] = (await task.undo()).undone
    assert undone == f"book(…) [action {(await harness.actions(task, 'tool'))[-1].key[:10]}]"

    events = await fetch_history_events(harness.client.temporal, task.id) + await fetch_history_events(
        harness.client.temporal, f"{task.id}/undo"
    )
    assert find_events_containing(MARKER, events) == []
    assert find_events_containing("quagga", events) == events[:1]
    assert not events[0].user_metadata.summary.data
    assert find_events_containing("look(", events)
    assert "quagga" not in await query_workflow_metadata(harness, task)
