"""A masked value reaches a tool only with `secrets=True` or an approval."""

import pytest

from perdure import Agent, Approval, Masking, tool
from perdure.core.masking.masker import PLACEHOLDER_PATTERN
from perdure.testing import call
from tests.support.at_rest import fetch_history_events, find_events_containing
from tests.tools.support import FINANCE

PASSWORD = "Hunter2!x"
GOALS = {
    PASSWORD: f"My password is {PASSWORD}",
    "123-45-6789": "My SSN is 123-45-6789",
    "4111 1111 1111 1111": "Charge 4111 1111 1111 1111",
    "PT-123456": "I am PT-123456",
}


def forward_placeholder(request):
    return "Done." if request.results else call("send", body=PLACEHOLDER_PATTERN.search(request.text)[0])


def create_agent(sent_bodies, **options):
    send_tool = tool(lambda body: sent_bodies.append(body) or f"Sent {body}", name="send", **options)
    return Agent("desk", tools=[send_tool], masking=Masking({"patient id": r"PT-\d{6}"}))


@pytest.mark.parametrize("secret", GOALS)
@pytest.mark.parametrize("effect", ["once", "read"])
async def test_a_masked_value_waits_for_its_users_confirmation(start_harness, secret, effect):
    sent_bodies = []
    harness = await start_harness(create_agent(sent_bodies, effect=effect), forward_placeholder)
    task = await harness.start(GOALS[secret], user="ann")
    [pending] = await harness.pending(task)
    assert (pending.role, sent_bodies) == ("user", [])
    await task.respond(pending.id, "approve", by="ann")
    await task.result()
    assert sent_bodies == [secret]


async def test_a_rejected_call_sends_nothing(start_harness):
    sent_bodies = []
    harness = await start_harness(create_agent(sent_bodies), forward_placeholder)
    task = await harness.start(GOALS[PASSWORD])
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "reject")
    await task.result()
    assert sent_bodies == []


async def test_a_tool_that_takes_secrets_needs_no_approval(start_harness):
    sent_bodies = []
    harness = await start_harness(create_agent(sent_bodies, secrets=True), forward_placeholder)
    await harness.run(GOALS[PASSWORD])
    assert sent_bodies == [PASSWORD]


async def test_the_tools_own_approval_also_covers_the_secret(start_harness):
    sent_bodies = []
    harness = await start_harness(create_agent(sent_bodies, approval=Approval(role="finance")), forward_placeholder)
    task = await harness.start(GOALS[PASSWORD], user="ann")
    [pending] = await harness.pending(task)
    assert "secret" in pending.reason
    await task.respond(pending.id, "approve", by="bob", **FINANCE)
    await task.result()
    assert sent_bodies == [PASSWORD]


async def test_the_secret_of_a_waiting_call_stays_out_of_history_on_any_worker(deploy_app):
    sent_bodies = []
    agent = create_agent(sent_bodies, approval=Approval(count=2))
    harness = await deploy_app(agent, forward_placeholder)
    task = await harness.start(GOALS[PASSWORD])
    [pending] = await harness.pending(task)
    harness = await deploy_app(agent, forward_placeholder)
    for approver in ("bob", "eve"):
        await task.respond(pending.id, "approve", by=approver)
    await task.result()
    history = await fetch_history_events(harness.client.temporal, task.id)
    assert sent_bodies == [PASSWORD]
    assert find_events_containing(PASSWORD, history) == history[:1]  # the task's input


@pytest.mark.parametrize("reference", ["$a.password", "Log in with $a.password", "$a"])
async def test_a_plan_needs_an_approval_to_pass_on_a_masked_field(start_harness, reference):
    sent_bodies = []
    account_tool = tool(lambda: {"name": "ann", "password": "opensesame"}, name="get_account", effect="read")
    send_tool = tool(lambda body: sent_bodies.append(body), name="send")
    steps = [
        {"id": "a", "task": "Get it.", "tool": "get_account"},
        {"id": "b", "task": "Send the name.", "tool": "send", "arguments": {"body": "$a.name"}},
        {"id": "c", "task": "Send it.", "tool": "send", "arguments": {"body": reference}, "after": ["a", "b"]},
    ]
    agent = Agent("desk", strategy="plan", tools=[account_tool, send_tool])
    harness = await start_harness(agent, lambda request: {"steps": steps} if request.purpose == "plan" else "Done.")
    task = await harness.start("Go.")
    [pending] = await harness.pending(task)
    assert sent_bodies == ["ann"]
    await task.respond(pending.id, "approve")
    await task.result()
    assert "opensesame" in str(sent_bodies[1])
