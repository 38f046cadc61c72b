"""Roles, several approvers, confirmations, edits and notes."""

import asyncio
import json

import pytest
from pydantic import PositiveInt

from perdure import Agent, Approval, PerdureError, ToolContext, tool
from perdure.core.payloads.approvals import get_refusal_reason
from perdure.core.payloads.contract import Pending, Response
from perdure.strategies import Plan
from perdure.testing import call
from tests.support import strategies
from tests.support.at_rest import build_command_env
from tests.support.commands import assert_refused
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent
from tests.tools.support import FINANCE, call_once, echo_last_result, wait_for_next_request


@pytest.fixture
def payments():
    return []


@pytest.fixture
def payment_tool(payments):
    def require_finance(amount):
        return amount > 1000 and Approval(role="finance", count=2 if amount > 10_000 else 1)

    @tool(name="pay", approval=require_finance)
    async def send_payment(ctx: ToolContext, amount: PositiveInt, to: str = "acme") -> str:
        payments.append((amount, ctx.approved_by))
        return "paid"

    return send_payment


async def wait_for_listed_votes(harness, vote_count):
    async def find_requests():
        return [item for item in (await harness.client.pending()).items if len(item.approved_by) == vote_count]

    return (await wait_until(find_requests))[0]


@pytest.mark.parametrize(
    ("rule", "response", "expected_reason"),
    [
        ({"role": "finance", "count": 2}, {"by": "kim", **FINANCE}, None),
        ({"role": "finance", "count": 2}, FINANCE, "needs a named person"),
        ({"role": "finance", "count": 2}, {"by": "kim", "roles": ["sales"]}, "needs the role finance"),
        ({"role": "finance", "count": 2}, {"by": "kim", "decision": "reject"}, "needs the role finance"),
        ({"role": "finance", "count": 2}, {"by": "ANN ", **FINANCE}, "the task's own user"),
        ({"count": 2, "approved_by": ["kim"]}, {"by": "Kim"}, "already approved"),
        ({"count": 2, "approved_by": ["kim"]}, {"by": "kim", "decision": "reject"}, None),
        ({"role": "user", "count": 1}, {"by": "kim", "roles": ["user"]}, "Only the task's own user"),
        ({"role": "user", "count": 1}, {"by": "ann"}, None),
        ({}, {"by": "ann"}, "the task's own user"),
        ({}, {"by": "ann", "decision": "reject"}, None),
        ({}, {}, None),
        ({}, {"decision": "complete"}, "approve or reject"),
    ],
)
def test_a_refusal_names_the_rule_that_was_not_met(rule, response, expected_reason):
    pending = Pending("p", "approval", "?", "pay", user="ann", **rule)
    reason = get_refusal_reason(pending, Response(**{"id": "p", "decision": "approve", **response}))
    assert expected_reason in reason if expected_reason else reason is None


@pytest.mark.parametrize("fields", [{"count": 0}, {"count": True}, {"role": ""}, {"role": "user", "count": 2}])
def test_an_unsatisfiable_approval_is_rejected(fields):
    with pytest.raises(PerdureError):
        Approval(**fields)


async def test_two_people_approve_a_nested_members_call_from_any_client_and_only_the_audit_has_their_notes(
    start_harness, payment_tool, payments, run_cli, temporal_cli, database_url
):
    inner_team = Agent("inner", strategy="pipeline", members=[make_agent("clerk", tools=[payment_tool])])
    team = Agent("top", strategy="pipeline", members=[inner_team])
    harness = await start_harness(team, TeamScript(clerk=call_once("pay", amount=20_000)), database_url=database_url)
    env = build_command_env(harness)
    task = await harness.start("Pay.", user="ann", tenant="acme")
    [pending] = await harness.pending(task)
    assert (pending.role, pending.count) == ("finance", 2)
    for ineligible_voter in ({"by": "ann", **FINANCE}, {"by": "kim"}, FINANCE, {}):
        with pytest.raises(PerdureError, match=r"own user|role finance|named person"):
            await task.respond(pending.id, "approve", **ineligible_voter)

    vote_command = ["respond", task.id, pending.id, "approve", "--by", "kim", "--role", "finance"]
    command_result = await run_cli(*vote_command, "--note", "Rang the supplier.", **env)
    assert (command_result.exit_code, command_result.stdout) == (0, "Approved by kim: 1 of 2.\n")
    assert_refused(await run_cli(*vote_command, **env), "already approved")
    item = await wait_for_listed_votes(harness, 1)
    assert (item.task_id, item.tenant, item.votes[0].note) == (task.id, "acme", None)
    assert payments == []
    listing = (await run_cli("pending", "--role", "finance", **env)).stdout
    assert "2 people with the role finance, other than ann. Approved so far by kim" in listing
    assert (await run_cli("pending", "--role", "sales", **env)).stdout == "Nothing waits.\n"

    vote = json.dumps({"id": pending.id, "decision": "approve", "by": "lee", **FINANCE})
    assert (await temporal_cli("update", "execute", "-w", task.id, "--name", "respond", "--input", vote)).exit_code == 0
    await task.result()
    assert payments == [(20_000, ["kim", "lee"])]
    assert (await harness.client.pending()).items == []

    [entry] = json.loads((await run_cli("audit", "--json", **env)).stdout)
    assert [(vote["by"], vote["note"]) for vote in entry["votes"]] == [("kim", "Rang the supplier."), ("lee", None)]
    assert entry["decided_by"] == "kim, lee"
    assert "Rang the supplier." in (await run_cli("audit", **env)).stdout
    assert "Rang" not in str([request.text for request in harness.model.requests])
    assert "Rang" not in str([event async for event in task.events()])
    assert "Rang" not in str(await task.status())


async def test_concurrent_votes_to_the_member_and_the_root_both_count(start_harness, payment_tool, payments):
    team = Agent("top", strategy="pipeline", members=[make_agent("clerk", tools=[payment_tool])])
    harness = await start_harness(team, TeamScript(clerk=call_once("pay", amount=20_000)))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    [row] = await harness.actions(task, "tool")
    member = harness.client.task((await harness.plugin.runtime.get_task(row.task)).record.id)
    await asyncio.gather(*(handle.respond(pending.id, "approve", by=handle.id, **FINANCE) for handle in (task, member)))
    await task.result()
    assert [(amount, set(approvers)) for amount, approvers in payments] == [(20_000, {task.id, member.id})]


async def test_an_edit_is_validated_voids_earlier_votes_and_sets_the_arguments(start_harness, payment_tool, payments):
    harness = await start_harness(Agent("a", tools=[payment_tool]), call("pay", amount=20_000), echo_last_result)
    task = await harness.start("Pay.", user="ann")
    [first_request] = await harness.pending(task)
    await task.respond(first_request.id, "approve", by="kim", arguments={"amount": 20_000}, **FINANCE)  # no change
    for invalid_edit in ({"amount": -1}, {"amount": 5, "iban": "x"}, {"amount": None}):
        with pytest.raises(PerdureError, match=r"refused, and .* still waits"):
            await task.respond(first_request.id, "approve", by="lee", arguments=invalid_edit, **FINANCE)
    assert (await task.status()).pending[0].approved_by == ["kim"]

    edit = {"amount": 90_000, "to": "lee"}
    await task.respond(first_request.id, "approve", by="lee", arguments=edit, **FINANCE)
    second_request = await wait_for_next_request(task, first_request)
    assert (second_request.arguments, second_request.approved_by) == (edit, ["lee"])
    assert payments == []
    [item] = (await harness.client.pending()).items
    assert [(vote.by, vote.arguments) for vote in item.votes] == [("lee", edit)]
    with pytest.raises(PerdureError, match="lee has changed the arguments"):
        await task.respond(first_request.id, "approve", by="max", **FINANCE)

    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert await harness.pending(task) == [second_request]
    await task.respond(second_request.id, "approve", by="kim", arguments={"amount": 2000}, **FINANCE)
    await task.respond((await wait_for_next_request(task, second_request)).id, "approve", by="max", **FINANCE)
    assert 'changed the arguments of this call to {"amount": 2000, "to": "lee"}' in (await task.result()).answer
    assert payments == [(2000, ["kim", "max"])]
    assert (await harness.actions(task, "tool"))[0].input["amount"] == 2000


async def test_approved_by_names_who_edited_a_call_to_below_the_limit(start_harness, payment_tool, payments):
    harness = await start_harness(Agent("a", tools=[payment_tool]), call_once("pay", amount=5000))
    task = await harness.start("Pay.", user="ann")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="lee", arguments={"amount": 1000}, **FINANCE)
    await task.result()
    assert payments == [(1000, ["lee"])]


async def test_a_vote_survives_a_reset_and_one_rejection_decides(start_harness, payment_tool, payments):
    harness = await start_harness(Agent("a", tools=[payment_tool]), call("pay", amount=20_000), echo_last_result)
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="kim", **FINANCE)
    await wait_for_listed_votes(harness, 1)
    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert (await harness.pending(task))[0].approved_by == ["kim"]

    await task.respond(pending.id, "reject", "Wrong supplier.", by="lee", note="Looks like fraud.", **FINANCE)
    answer = (await task.result()).answer
    assert "Wrong supplier." in answer
    assert "fraud" not in answer
    assert payments == []


async def test_a_confirmation_needs_a_user_and_an_edit_needs_the_unmasked_values(start_harness, payments):
    @tool(approval=lambda amount: Approval(role="user") if amount < 100 else True)
    async def send_tip(amount: int, password: str = "") -> None:
        payments.append(amount)

    script = call_once("send_tip", amount=5, password="sk-" + "a1B2" * 10)
    harness = await start_harness(Agent("a", tools=[send_tip], masking=True), script)
    assert "the task has no user" in (await harness.run("Tip.")).answer

    task = await harness.start("Tip.", user="ann")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="masked or cut copy"):
        await task.respond(pending.id, "approve", by="ann", arguments=pending.arguments | {"amount": 500})
    assert payments == []


async def test_a_plans_approval_can_require_a_role(start_harness):
    planner = Agent("a", strategy=Plan(approval=Approval(role="ops")))
    harness = await start_harness(planner, strategies.make_script(plan=strategies.make_plan(strategies.make_step("a"))))
    task = await harness.start("Go.", user="ann")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="own user"):
        await task.respond(pending.id, "approve", by="ann", roles=["ops"])
    with pytest.raises(PerdureError, match="not a tool call"):
        await task.respond(pending.id, "approve", by="kim", roles=["ops"], arguments={})
    await task.respond(pending.id, "approve", by="kim", roles=["ops"])
    assert (await task.result()).status == "completed"


async def test_an_anonymous_edit_is_not_a_vote_for_a_role(start_harness):
    @tool(approval=lambda amount: Approval(role="finance") if amount > 1000 else True)
    async def send_payment(amount: int) -> str:
        return "paid"

    harness = await start_harness(Agent("a", tools=[send_payment]), call_once("send_payment", amount=100))
    task = await harness.start("Pay.", user="ann")
    [first_request] = await harness.pending(task)
    await task.respond(first_request.id, "approve", arguments={"amount": 50_000}, **FINANCE)
    second_request = await wait_for_next_request(task, first_request)
    assert (second_request.role, second_request.approved_by) == ("finance", [])


@pytest.mark.parametrize("channel", ["client", "update", "signal"])
async def test_an_anonymous_decision_is_recorded_with_its_senders_identity(start_harness, channel):
    member = Agent("m", tools=[tool(lambda: "ok", name="pay", approval=True)])
    harness = await start_harness(Agent("team", strategy="pipeline", members=[member]), call("pay"), "Done.")
    task = await harness.start("Go.")
    [pending] = await harness.pending(task)
    if channel == "client":
        await task.respond(pending.id, "approve")
    else:
        handle = harness.client.temporal.get_workflow_handle(task.id)
        send_message = handle.execute_update if channel == "update" else handle.signal
        await send_message("respond", {"id": pending.id, "decision": "approve"})
    await task.result()
    assert harness.client.temporal.identity in (await harness.actions(task, "tool"))[0].decided_by
