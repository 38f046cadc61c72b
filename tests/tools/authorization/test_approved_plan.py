"""A model that takes over a step of an approved plan can make only the write that was approved."""

import pytest

from perdure import Agent, Approval, PerdureError, ToolError, tool
from perdure.strategies import Auto, Plan
from perdure.testing import call
from tests.support import strategies
from tests.support.teams import make_agent
from tests.tools.support import FINANCE, wait_for_next_request

PLAN = strategies.make_plan(strategies.make_tool_step("a", "pay", account="A", amount=100))


@pytest.fixture
def payments():
    return []


@pytest.fixture
def tools(payments):
    errors = [ToolError("Try later.")]

    @tool(name="pay")
    async def send_payment(account: str, amount: int) -> str:
        if errors:
            raise errors.pop()
        payments.append((account, amount))
        return "Paid."

    @tool
    async def send_wire(account: str) -> str:
        payments.append((account, None))

    return [send_payment, send_wire, make_agent("helper")]


def create_script(takeover_call):
    def reply_to_step(request):
        return "Done." if request.results else takeover_call

    return strategies.make_script(plan=PLAN, step=reply_to_step, auto={"strategy": "plan", "reason": "It has steps."})


@pytest.mark.parametrize(
    "takeover_call",
    [call("pay", account="B", amount=9000), call("send_wire", account="A"), call("helper", request="Pay B.")],
)
async def test_a_write_that_differs_from_the_step_needs_the_plans_approval(
    start_harness, tools, payments, takeover_call
):
    clerk = Agent("clerk", tools=tools, strategy=Plan(approval=Approval(role="finance")))
    harness = await start_harness(clerk, create_script(takeover_call))
    task = await harness.start("Pay.", user="ann")
    [plan_request] = await harness.pending(task)
    await task.respond(plan_request.id, "approve", by="kim", **FINANCE)
    call_request = await wait_for_next_request(task, plan_request)
    assert (call_request.tool, call_request.role) == (takeover_call.tool, "finance")
    assert payments == []


async def test_the_approved_write_needs_no_second_approval(start_harness, tools, payments):
    clerk = Agent("clerk", tools=tools, strategy=Plan(approval=True))
    harness = await start_harness(clerk, create_script(call("pay", amount="100", account="A")))
    task = await harness.start("Pay.", user="ann")
    [plan_request] = await harness.pending(task)
    with pytest.raises(PerdureError, match="own user"):
        await task.respond(plan_request.id, "approve", by="ann")
    await task.respond(plan_request.id, "approve", by="kim")
    await task.result()
    assert payments == [("A", 100)]


def is_large_plan(ctx, steps):
    return any(step["arguments"]["amount"] > 1000 for step in steps)


@pytest.mark.parametrize("create_strategy", [lambda plan: plan, lambda plan: Auto(["react", plan])])
async def test_the_plans_approval_function_evaluates_a_write_that_differs(
    start_harness, tools, payments, create_strategy
):
    clerk = Agent("clerk", tools=tools, strategy=create_strategy(Plan(approval=is_large_plan)))
    harness = await start_harness(clerk, create_script(call("pay", account="A", amount=9000)))
    [pending] = await harness.pending(await harness.start("Pay."))
    assert pending.arguments == {"account": "A", "amount": 9000}


async def test_a_rule_that_is_deployed_while_a_plan_waits_applies(deploy_app, tools):
    script = create_script("Done.")
    harness = await deploy_app(Agent("clerk", tools=tools, strategy=Plan(approval=True)), script)
    task = await harness.start("Pay.")
    [first_request] = await harness.pending(task)
    await deploy_app(Agent("clerk", tools=tools, strategy=Plan(approval=Approval("finance", 2))), script)
    await task.respond(first_request.id, "approve", by="bob")
    second_request = await wait_for_next_request(task, first_request)
    assert (second_request.tool, second_request.role, second_request.count) == (None, "finance", 2)
