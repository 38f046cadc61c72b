"""The tools with which members send messages to their coordinator and to each other."""

from perdure.teams import ask_coordinator, publish, read_shared, send_message, write_shared
from perdure.testing import call
from tests.support.teams import TeamScript, make_agent
from tests.tools.support import call_once


async def test_a_member_asks_its_coordinator_and_waits(start_harness):
    script = TeamScript(a=call_once("ask_coordinator", question="Which year?"), aside={"answer": "2024"})
    team = make_agent("team", strategy="pipeline", members=[make_agent("a", tools=[ask_coordinator])])
    harness = await start_harness(team, script)
    result = await harness.run("Report on 2024.")
    assert (result.answer, result.usage.steps) == ("2024", 3)
    assert "Which year?" in script.requests["aside"][0].text
    assert [(message.name, message.status) for message in await harness.actions(result, "message")] == [
        (name, "processed") for name in ("assignment", "question", "answer", "result")
    ]


async def test_members_communicate_directly_by_topic_and_through_shared_state(start_harness):
    sender_calls = [
        call("send_message", to="b", text="for b alone"),
        call("publish", topic="prices", text="prices are up"),
        call("write_shared", name="budget", value={"eur": 5}),
        call("send_message", to="ghost", text="boo"),
    ]
    script = TeamScript(
        a=[sender_calls, "Told them."],
        b=[call("send_message", to="a", text="too late"), "Ok."],
        c=[call("read_shared"), "Ok."],
    )
    members = [
        make_agent("a", tools=[send_message, publish, write_shared]),
        make_agent("b", tools=[send_message]),
        make_agent("c", tools=[read_shared], topics=["prices"]),
    ]
    harness = await start_harness(make_agent("team", strategy="pipeline", members=members), script)
    result = await harness.run("Go.")

    recipient_request = script.requests["b"][-1]
    assert recipient_request.text.count("for b alone") == 1
    assert "prices are up" not in recipient_request.text
    subscriber_request = script.requests["c"][-1]
    assert subscriber_request.text.count("prices are up") == 1
    assert "for b alone" not in subscriber_request.text
    assert subscriber_request.results == ['{"budget": {"eur": 5}}']
    assert "Your colleagues: " in script.requests["a"][-1].results[3]
    messages = await harness.actions(result, "message")
    notice_statuses = {message.text: message.status for message in messages if message.name == "notice"}
    assert notice_statuses == {"for b alone": "processed", "prices are up": "processed", "too late": "unread"}
