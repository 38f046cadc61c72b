"""A call's approval rules only accumulate, and what runs is what the votes were given for."""

import pytest

from perdure import Agent, Approval, Denied, PerdureError, ToolContext, tool
from perdure.core.payloads.approvals import ApprovalRule, ApprovalState, ApprovalVote
from tests.tools.support import FINANCE, call_once, create_middleware, deny_blocked_accounts, wait_for_next_request


@pytest.fixture
def payments():
    return []


@pytest.fixture
def create_desk(payments):
    @tool(name="pay")
    async def send_payment(ctx: ToolContext, account: str, amount: int) -> str:
        payments.append((account, amount, ctx.approved_by))
        return "Paid."

    return lambda approval, **fields: Agent("desk", tools=[tool(send_payment, approval=approval)], **fields)


def require_finance(amount):
    return amount > 1000 and Approval(role="finance", count=2 if amount > 10_000 else 1)


@pytest.mark.parametrize("edited_amount", [10_000, 5])
async def test_an_edit_keeps_the_rule_of_the_first_arguments(start_harness, create_desk, payments, edited_amount):
    harness = await start_harness(create_desk(require_finance), call_once("pay", account="SELLER", amount=50_000))
    task = await harness.start("Pay.", user="ann")
    [first_request] = await harness.pending(task)
    await task.respond(
        first_request.id, "approve", by="kim", arguments={"account": "OTHER", "amount": edited_amount}, **FINANCE
    )

    second_request = await wait_for_next_request(task, first_request)
    assert (second_request.role, second_request.count, second_request.approved_by) == ("finance", 2, ["kim"])
    assert payments == []
    await task.respond(second_request.id, "approve", by="lee", **FINANCE)
    await task.result()
    assert payments == [("OTHER", edited_amount, ["kim", "lee"])]


async def test_a_confirmation_cannot_edit(start_harness, create_desk, payments):
    harness = await start_harness(create_desk(Approval(role="user")), call_once("pay", account="A", amount=20))
    task = await harness.start("Refund.", user="ann")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="A confirmation cannot change the arguments"):
        await task.respond(pending.id, "approve", by="ann", arguments={"amount": 5000})
    await task.respond(pending.id, "approve", by="ann", arguments={"amount": 20})
    await task.result()
    assert payments == [("A", 20, ["ann"])]


async def test_an_edit_voids_the_users_confirmation(start_harness, create_desk, payments):
    confirmation = create_middleware(before_tool=lambda ctx, call: Approval(role="user"))
    desk = create_desk(Approval(role="finance"), middleware=[confirmation])
    harness = await start_harness(desk, call_once("pay", account="A", amount=20))
    task = await harness.start("Refund.", user="ann")
    [first_request] = await harness.pending(task)
    await task.respond(first_request.id, "approve", by="ann")
    second_request = await wait_for_next_request(task, first_request)
    await task.respond(second_request.id, "approve", by="kim", arguments={"amount": 10}, **FINANCE)

    third_request = await wait_for_next_request(task, second_request)
    assert (third_request.role, third_request.arguments["amount"]) == ("user", 10)
    await task.respond(third_request.id, "approve", by="ann")
    await task.result()
    assert payments == [("A", 10, ["ann", "kim"])]


async def test_an_edit_that_middleware_denies_leaves_the_request_open(start_harness, create_desk, payments):
    desk = create_desk(True, middleware=[deny_blocked_accounts({"B"})])
    harness = await start_harness(desk, call_once("pay", account="A", amount=20))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match=r"still waits.*The account is frozen"):
        await task.respond(pending.id, "approve", by="kim", arguments={"account": "B"})
    await task.respond(pending.id, "approve", by="kim", arguments={"account": "C"})
    await task.result()
    assert payments == [("C", 20, ["kim"])]


async def test_an_edit_that_is_denied_only_after_its_check_reopens_the_request(start_harness, create_desk, payments):
    checked_accounts = []

    def deny_second_check(ctx, call):
        checked_accounts.append(call.arguments["account"])
        if checked_accounts[-2:] == ["B", "B"]:
            raise Denied("The account is frozen.")

    desk = create_desk(True, middleware=[create_middleware(before_tool=deny_second_check)])
    harness = await start_harness(desk, call_once("pay", account="A", amount=20))
    task = await harness.start("Pay.")
    [first_request] = await harness.pending(task)
    await task.respond(first_request.id, "approve", by="kim", arguments={"account": "B"})
    second_request = await wait_for_next_request(task, first_request)
    assert second_request.arguments == {"account": "A", "amount": 20}
    assert payments == []


@pytest.mark.parametrize("name", ["ann", " ANN"])
async def test_the_tasks_own_user_cannot_give_a_plain_approval(start_harness, create_desk, payments, name):
    harness = await start_harness(create_desk(True), call_once("pay", account="A", amount=20))
    task = await harness.start("Pay.", user="ann")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="own user"):
        await task.respond(pending.id, "approve", by=name)
    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert payments == [("A", 20, ["kim"])]


@pytest.mark.parametrize(("roles", "counted_votes"), [([], []), (["finance"], ["bob"])])
async def test_a_rule_that_is_deployed_during_the_wait_applies(deploy_app, create_desk, payments, roles, counted_votes):
    script = call_once("pay", account="A", amount=50_000)
    harness = await deploy_app(create_desk(True), script)
    task = await harness.start("Pay.", user="ann")
    [first_request] = await harness.pending(task)
    await deploy_app(create_desk(Approval(role="finance", count=2)), script)
    await task.respond(first_request.id, "approve", by="bob", roles=roles)

    second_request = await wait_for_next_request(task, first_request)
    assert (second_request.role, second_request.count, second_request.approved_by) == ("finance", 2, counted_votes)
    assert payments == []


async def test_a_rule_survives_the_deployment_that_removes_it(deploy_app, create_desk, payments):
    script = call_once("pay", account="A", amount=50_000)
    second_rule = create_middleware(before_tool=lambda ctx, call: Approval(role="legal"))
    harness = await deploy_app(create_desk(require_finance, middleware=[second_rule]), script)
    task = await harness.start("Pay.")
    [first_request] = await harness.pending(task)
    await deploy_app(create_desk(lambda: False), script)
    for name in ("kim", "lee"):
        await task.respond(first_request.id, "approve", by=name, **FINANCE)
    assert (await wait_for_next_request(task, first_request)).role == "legal"


async def test_one_vote_counts_for_every_rule_that_it_meets(start_harness, create_desk, payments):
    rules = [create_middleware(before_tool=lambda ctx, call, rule=rule: rule) for rule in (Approval("legal"), True)]
    harness = await start_harness(
        create_desk(Approval("finance"), middleware=rules), call_once("pay", account="A", amount=1)
    )
    task = await harness.start("Pay.", user="ann")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="kim", roles=["finance", "legal"])
    await task.result()
    assert payments == [("A", 1, ["kim"])]


async def test_the_model_is_told_that_nobody_answered(start_harness, create_desk):
    harness = await start_harness(create_desk(True, wait=0.1), call_once("pay", account="A", amount=1))
    answer = (await harness.run("Pay.")).answer
    assert "Nobody answered" in answer
    assert "declined" not in answer


async def test_the_model_is_told_why_an_unknown_outcome_was_abandoned(start_harness):
    @tool
    async def send_payment() -> str:
        raise ConnectionError

    harness = await start_harness(Agent("desk", tools=[send_payment]), call_once("send_payment"))
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "reject", "The bank will write to her.", by="kim")
    assert "The bank will write to her." in (await task.result()).answer


def test_a_vote_does_not_count_for_a_reason_that_its_voter_was_not_shown():
    state = ApprovalState(votes=[ApprovalVote(by="kim")])
    state.add_rules([ApprovalRule(), ApprovalRule(reason="duplicate_write")])
    state.count_votes("ann")
    assert [rule.is_met for rule in state.rules] == [True, False]


def test_the_user_is_asked_first_and_a_rule_without_a_role_last():
    state = ApprovalState()
    rule_fields = [{}, {"role": "a", "count": 1}, {"role": "a", "count": 3}, {"role": "user", "count": 1}]
    state.add_rules(ApprovalRule(**fields) for fields in rule_fields)
    order = []
    while rule := state.open_rule:
        order.append((rule.role, rule.count))
        state.rules.remove(rule)
    assert order == [("user", 1), ("a", 3), (None, None)]
