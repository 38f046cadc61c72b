"""The `plan` strategy: scheduling, validation, retries, replanning and approval."""

import asyncio
from collections import defaultdict

import pytest
from pydantic import BaseModel

from perdure import Agent, tool
from perdure.strategies import Plan
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.strategies import (
    call_then_answer,
    get_order,
    get_step_statuses,
    get_step_task,
    list_notes,
    list_requests,
    make_plan,
    make_script,
    make_step,
    make_tool_step,
    raise_tool_error,
)

FAILING_VERDICT = {"reason": "Too vague.", "met": False}


class Bill(BaseModel):
    total: int


class BlockingTool:
    """A tool whose calls each block until `release_calls` is called with their `name` argument."""

    def __init__(self):
        self.started_calls = []
        self._release_events = defaultdict(asyncio.Event)

    @tool(name="wait", effect="read")
    async def wait_for_release(self, name: str):
        self.started_calls.append(name)
        await self._release_events[name].wait()
        return name

    def release_calls(self, *names):
        for name in names:
            self._release_events[name].set()


@pytest.fixture
def payments():
    return []


@pytest.fixture
def payment_tool(payments):
    @tool(name="pay")
    def send_payment(amount: int, currency: str = "EUR"):
        payments.append(amount)
        return f"receipt {len(payments)}"

    return send_payment


async def test_a_step_starts_when_its_own_dependencies_finish_and_the_status_shows_progress(start_harness):
    blocker = BlockingTool()
    dependencies = {"a": [], "b": [], "c": ["a"], "d": ["b", "c"]}
    plan = make_plan(*(make_tool_step(name, "wait", *dependencies[name], name=name) for name in dependencies))
    harness = await start_harness(Agent("a", strategy="plan", tools=[blocker.wait_for_release]), make_script(plan=plan))
    task = await harness.start("Go.")
    blocker.release_calls("a")
    await wait_until(lambda: sorted(blocker.started_calls) == ["a", "b", "c"])
    assert await get_step_statuses(task) == {"a": "completed", "b": "running", "c": "running", "d": "pending"}
    metadata = await harness.client.temporal.get_workflow_handle(task.id).query("__temporal_workflow_metadata")
    assert "b (running): task b" in metadata.current_details

    blocker.release_calls("b", "c", "d")
    assert (await task.result()).status == "completed"
    initial_steps, final_steps = await list_notes(harness, task, "plan")
    assert {step["status"] for step in initial_steps} == {"pending"}
    assert {step["status"] for step in final_steps} == {"completed"}
    assert sorted(step["id"] for step in await list_notes(harness, task, "step")) == list("abcd")


async def test_ready_steps_start_in_priority_order_within_the_concurrency_limit(start_harness):
    blocker = BlockingTool()
    priorities = {"a": 1, "b": 9, "c": 5, "d": 7}
    plan = make_plan(*(make_tool_step(name, "wait", name=name) | {"priority": priorities[name]} for name in priorities))
    agent = Agent("a", strategy=Plan(concurrency=2), tools=[blocker.wait_for_release])
    harness = await start_harness(agent, make_script(plan=plan))
    task = await harness.start("Go.")
    await wait_until(lambda: sorted(blocker.started_calls) == ["b", "d"])
    assert await get_step_statuses(task) == {"a": "pending", "b": "running", "c": "pending", "d": "running"}
    blocker.release_calls("d")
    assert await wait_until(lambda: blocker.started_calls[2:]) == ["c"]
    blocker.release_calls("a", "b", "c")
    await task.result()


async def test_a_step_receives_only_the_outputs_of_its_dependencies(start_harness):
    plan = make_plan(make_step("a"), make_step("b"), make_step("c", "a"))
    harness = await start_harness(Agent("a", strategy="plan"), make_script(plan=plan))
    await harness.run("Go.")
    [prompt] = [request.text for request in list_requests(harness, "step") if get_step_task(request) == "task c"]
    assert "did <task a>" in prompt
    assert "task b" not in prompt
    assert all(f"did <task {name}>" in list_requests(harness, "answer")[0].text for name in "abc")


async def test_tool_steps_use_earlier_results_with_no_model_call(start_harness, payment_tool, payments):
    plan = make_plan(
        make_tool_step("p", "pay", amount="$o.total") | {"criterion": "It is paid."},
        make_tool_step("o", "order", number=7),
    )
    harness = await start_harness(Agent("a", strategy="plan", tools=[get_order, payment_tool]), make_script(plan=plan))
    result = await harness.run("Pay order 7.")
    assert payments == [30]
    assert (result.usage.steps, result.usage.tool_calls) == (2, 2)
    assert "order(number: integer): Look up an order." in list_requests(harness, "plan")[0].text


async def test_a_failed_tool_step_is_retried_by_the_model(start_harness, payment_tool, payments):
    plan = make_plan(make_tool_step("o", "order", number=7), make_tool_step("p", "pay", amount="$o.sum"))
    script = make_script(plan=plan, step=call_then_answer("pay", amount=30))
    harness = await start_harness(Agent("a", strategy="plan", tools=[get_order, payment_tool]), script)
    assert (await harness.run("Pay.")).status == "completed"
    assert payments == [30]
    assert "$o.sum does not exist" in list_requests(harness, "step")[0].text


async def test_a_tool_step_completes_only_with_a_successful_call_and_outputs_its_result(
    start_harness, payment_tool, payments
):
    plan = make_plan(make_tool_step("o", "order", number="seven"), make_tool_step("p", "pay", amount="$o.total"))
    script = make_script(plan=plan, step=("I could not find it.", call("order", number=7), "Found."))
    harness = await start_harness(Agent("a", strategy="plan", tools=[get_order, payment_tool]), script)
    assert (await harness.run("Pay.")).status == "completed"
    assert payments == [30]
    assert [get_step_task(request) for request in list_requests(harness, "step")] == ["task o"] * 3


INVALID_PLANS_BY_ERROR = {
    "at least 1 item": make_plan(),
    "at most 100 items": make_plan(*(make_step(f"s{index}") for index in range(101))),
    "steps.0.task: Field required": make_plan({"id": "a"}),
    "priority: Input should be less than or equal to 10": make_plan(make_step("a", priority=11)),
    "two steps have the id 'a'": make_plan(make_step("a"), make_step("a")),
    "steps.0.id: String should match pattern": make_plan(make_step("a.b")),
    "a comes after 'z', but nothing has that id": make_plan(make_step("a", "z")),
    "wait for each other: a → b → a": make_plan(make_step("a", "b"), make_step("b", "a")),
    "names no tool: 'orders'; the tools: order": make_plan(make_tool_step("a", "orders")),
    "names no tool: 'secret'": make_plan(make_tool_step("a", "secret")),
    "a lacks the argument 'number' of order": make_plan(make_tool_step("a", "order")),
    "a uses $z.total, but no step has the id 'z'": make_plan(make_tool_step("a", "order", number="$z.total")),
    "names no member: 'bob'": make_plan(make_step("a", member="bob")),
    "longer than 60000 characters": make_plan(make_step("a", criterion="x" * 60_000)),
}


async def test_an_invalid_plan_is_returned_to_the_model_with_its_validation_error(start_harness):
    def generate_plan(request):
        """Return the invalid plan that the goal names, and a valid plan after the error."""
        if "does not fit" in request.last:
            return make_plan(make_step("a"))
        return next(plan for error, plan in INVALID_PLANS_BY_ERROR.items() if error in request.text)

    tools = [get_order, tool(get_order, name="secret", permission="admin")]
    harness = await start_harness(Agent("a", strategy="plan", tools=tools), make_script(plan=generate_plan))
    results = await asyncio.gather(*map(harness.run, INVALID_PLANS_BY_ERROR))
    assert {(result.status, result.reason) for result in results} == {("completed", None)}
    feedback = "\n".join(request.last for request in list_requests(harness, "plan") if "does not fit" in request.last)
    assert [error for error in INVALID_PLANS_BY_ERROR if error not in feedback] == []


async def test_a_reference_to_a_field_that_a_tool_does_not_return_is_rejected_before_any_step_runs(
    start_harness, payment_tool, payments
):
    def get_bill() -> Bill:
        return Bill(total=30)

    bill_step = make_tool_step("a", "get_bill")
    plans = (
        make_plan(make_tool_step("x", "pay", amount=1), bill_step, make_tool_step("b", "pay", amount="$a.sum")),
        make_plan(bill_step, make_tool_step("b", "pay", amount="$a.total")),
    )
    harness = await start_harness(Agent("a", strategy="plan", tools=[get_bill, payment_tool]), make_script(plan=plans))
    await harness.run("Pay.")
    first_request, second_request = list_requests(harness, "plan")
    assert "get_bill() -> {total: integer}" in first_request.text
    assert "b uses $a.sum, which get_bill does not return (the fields there: total)" in second_request.last
    assert payments == [30]


@pytest.mark.parametrize("reply", ["First I would think, then act.", '{"steps": [{"id": "a", "task": "Lo'])
async def test_prose_or_a_truncated_plan_falls_back_to_the_four_default_steps(
    start_harness, payment_tool, payments, reply
):
    def pay_unless_denied(request):
        # A read-only step is offered no tool, so its denied call appears in the prompt as text.
        return "Done." if request.results or "denied" in request.text else call("pay", amount=1)

    agent = Agent("a", strategy="plan", tools=[payment_tool])
    harness = await start_harness(agent, make_script(plan=reply, step=pay_unless_denied))
    task = await harness.start("Go.")
    result = await task.result()
    assert result.status == "completed"
    assert "gave no valid plan" in result.reason
    assert list(await get_step_statuses(task)) == ["analyse", "design", "execute", "verify"]
    assert len(list_requests(harness, "plan")) == 3
    assert payments == [1]


async def test_a_step_is_retried_three_times_and_replanning_keeps_completed_steps(start_harness):
    plans = (
        make_plan(make_step("a"), make_step("b", "a", criterion="It is exact."), make_step("c", "b")),
        make_plan(make_step("a")),
        make_plan(make_step("d", "a")),
    )
    harness = await start_harness(Agent("a", strategy="plan"), make_script(plan=plans, verify=FAILING_VERDICT))
    task = await harness.start("Go.")
    assert (await task.result()).status == "completed"
    assert await get_step_statuses(task) == {"a": "completed", "d": "completed"}

    step_requests = list_requests(harness, "step")
    assert [get_step_task(request)[-1] for request in step_requests] == list("abbbbd")
    assert "Too vague." in step_requests[2].text
    assert "did <task a>" in step_requests[-1].text

    _, replan_request, correction_request = list_requests(harness, "plan")
    assert "Finished: a (task a): did <task a>" in replan_request.text
    assert "Failed: b (task b): Too vague." in replan_request.text
    assert "a is finished" in correction_request.last


async def test_a_replan_that_repeats_the_failed_plan_ends_the_task_with_the_reason(start_harness):
    plans = tuple(make_plan(make_tool_step(name, "broken") | {"task": "Try it."}) for name in "ab")
    agent = Agent("a", strategy=Plan(retries=0), tools=[raise_tool_error])
    harness = await start_harness(agent, make_script(plan=plans))
    result = await harness.run("Go.")
    assert (result.status, result.answer, result.usage.steps) == ("exhausted", "Done.", 3)
    assert "out of order" in result.reason
    assert "the same plan again" in result.reason


async def test_a_rejected_plan_with_reordered_steps_counts_as_a_new_plan(start_harness):
    plans = make_plan(make_step("a"), make_step("b", "a")), make_plan(make_step("b"), make_step("a", "b"))
    harness = await start_harness(Agent("a", strategy=Plan(approval=True)), make_script(plan=plans))
    task = await harness.start("Go.")
    [first_approval] = await harness.pending(task)
    await task.respond(first_approval.id, "reject", "Do b first.")
    [second_approval] = await harness.pending(task)
    await task.respond(second_approval.id, "approve")
    assert (await task.result()).status == "completed"


async def test_the_number_of_replans_is_limited(start_harness):
    plans = tuple(make_plan(make_tool_step(name, "broken")) for name in "abcd")
    agent = Agent("a", strategy=Plan(retries=0), tools=[raise_tool_error])
    harness = await start_harness(agent, make_script(plan=plans))
    result = await harness.run("Go.")
    assert result.status == "exhausted"
    assert "No more plans" in result.reason
    assert len(list_requests(harness, "plan")) == 3


async def test_neither_a_retry_nor_a_replan_repeats_a_side_effect(start_harness, payment_tool, payments):
    plans = (
        make_plan(make_step("a", criterion="Paid.")),
        make_plan(make_tool_step("b", "pay", amount=5, currency="EUR")),
    )
    script = make_script(plan=plans, step=call_then_answer("pay", amount=5), verify=FAILING_VERDICT)
    harness = await start_harness(Agent("a", strategy=Plan(retries=1), tools=[payment_tool]), script)
    result = await harness.run("Pay.")
    assert (result.status, result.usage.tool_calls) == ("completed", 3)
    assert payments == [5]
    assert "receipt 1" in list_requests(harness, "plan")[1].text
    assert "receipt 1" in list_requests(harness, "answer")[0].text


async def test_a_call_that_a_person_rejected_is_not_retried(start_harness, payment_tool, payments):
    agent = Agent("a", strategy=Plan(replans=0), tools=[tool(payment_tool, approval=True)])
    harness = await start_harness(agent, make_script(plan=make_plan(make_tool_step("a", "pay", amount=5))))
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "reject")
    assert "declined" in (await task.result()).reason
    assert payments == []
    assert list_requests(harness, "step") == []


async def test_a_plan_waits_for_approval_and_a_rejection_with_a_comment_triggers_replanning(
    start_harness, payment_tool, payments
):
    plans = make_plan(make_tool_step("a", "pay", amount=500)), make_plan(make_tool_step("a", "pay", amount=5))
    agent = Agent("a", strategy=Plan(approval=True), tools=[payment_tool])
    harness = await start_harness(agent, make_script(plan=plans))
    task = await harness.start("Pay.")
    [first_approval] = await harness.pending(task)
    assert first_approval.kind == "approval"
    assert "pay(amount=500)" in first_approval.text

    await task.respond(first_approval.id, "reject", "Too much.")
    [second_approval] = await harness.pending(task)
    assert "Too much." in list_requests(harness, "plan")[1].text
    assert second_approval.arguments["steps"][0]["arguments"] == {"amount": 5}
    assert payments == []

    await task.respond(second_approval.id, "approve")
    assert (await task.result()).status == "completed"
    assert payments == [5]


async def test_a_rule_selects_plans_for_approval_and_a_rejection_without_a_comment_ends_the_task(
    start_harness, payment_tool, payments
):
    strategy = Plan(approval=lambda ctx, steps: any(step.get("tool") == "pay" for step in steps))
    plans = make_plan(make_step("a")), make_plan(make_tool_step("a", "pay", amount=5))
    harness = await start_harness(Agent("a", strategy=strategy, tools=[payment_tool]), make_script(plan=plans))
    assert (await harness.run("Think.")).status == "completed"
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "reject", by="ann")
    result = await task.result()
    assert (result.status, result.reason) == ("exhausted", "The plan was rejected by ann.")
    assert payments == []


async def test_a_step_is_delegated_to_a_member_which_repeats_no_side_effect_on_retry(
    start_harness, payment_tool, payments
):
    member = Agent("cashier", description="Pays bills.", tools=[payment_tool])
    plan = make_plan(make_tool_step("o", "order", number=7), make_step("p", "o", member="cashier", criterion="Paid."))
    verdicts = FAILING_VERDICT, {"reason": "", "met": True}
    script = make_script(plan=plan, step=call_then_answer("pay", "It is paid.", amount=30), verify=verdicts)
    harness = await start_harness(Agent("a", strategy="plan", tools=[get_order], members=[member]), script)
    result = await harness.run("A private goal.")
    assert (result.status, result.usage.steps) == ("completed", 8)
    assert payments == [30]
    assert "cashier: Pays bills." in list_requests(harness, "plan")[0].text
    member_prompt = list_requests(harness, "step")[0].text
    assert '"total": 30' in member_prompt
    assert "private" not in member_prompt
    assert "It is paid." in list_requests(harness, "answer")[0].text


async def test_the_output_type_and_the_checks_apply_only_to_the_final_answer(start_harness):
    agent = Agent("a", strategy="plan", output=Bill, checks=[lambda bill: "Too low." if bill.total < 2 else None])
    script = make_script(plan=make_plan(make_step("a")), answer=({"total": 1}, {"total": 2}))
    harness = await start_harness(agent, script)
    assert (await harness.run("Go.")).output == {"total": 2}


async def test_a_step_that_repeats_one_call_is_stopped_and_fails(start_harness):
    def repeat_same_call(request):
        return call("order", number=1) if request.tools else "I am stuck."

    agent = Agent("a", strategy=Plan(retries=0, replans=0), tools=[get_order])
    harness = await start_harness(agent, make_script(plan=make_plan(make_step("a")), step=repeat_same_call))
    result = await harness.run("Go.")
    assert result.status == "exhausted"
    assert "kept repeating" in result.reason


KEEP_PLAN = {"reason": "As expected.", "change": False}
CHANGE_PLAN = {"reason": "It is dearer.", "change": True}
THREE_STAGE_PLAN = make_plan(
    make_tool_step("a", "pay", amount=1),
    make_tool_step("b", "pay", "a", amount=2),
    make_tool_step("c", "pay", "b", amount=3),
)


@pytest.mark.parametrize(
    ("verdicts", "revised_plan", "expected_payments", "expected_status", "plan_count", "review_count"),
    [
        ((KEEP_PLAN,), None, [1, 2, 3], "completed", 1, 2),
        (("Who knows?",), "No plan.", [1], "exhausted", 4, 2),
        ((KEEP_PLAN, CHANGE_PLAN), make_plan(make_tool_step("d", "pay", "b", amount=4)), [1, 2, 4], "completed", 2, 2),
        ((CHANGE_PLAN, KEEP_PLAN), make_plan(*THREE_STAGE_PLAN["steps"][1:]), [1, 2, 3], "completed", 2, 2),
        ((CHANGE_PLAN,), "No plan.", [1], "exhausted", 4, 1),
    ],
    ids=["unchanged", "invalid verdict", "revised", "identical revision", "invalid revision"],
)
async def test_an_adaptive_plan_is_reviewed_after_each_stage(
    start_harness,
    payment_tool,
    payments,
    verdicts,
    revised_plan,
    expected_payments,
    expected_status,
    plan_count,
    review_count,
):
    agent = Agent("a", strategy=Plan(adapt=True, replans=1), tools=[payment_tool])
    script = make_script(plan=(THREE_STAGE_PLAN, revised_plan), surprise=verdicts)
    harness = await start_harness(agent, script, history_events=20)
    assert (await harness.run("Pay.")).status == expected_status
    assert payments == expected_payments

    plan_requests = list_requests(harness, "plan")
    assert len(plan_requests) == plan_count
    reason = "It is dearer." if CHANGE_PLAN in verdicts else "The review of the results returned no valid verdict."
    assert all(f"call for a change: {reason}" in request.text for request in plan_requests[1:])

    review_requests = list_requests(harness, "surprise")
    assert len(review_requests) == review_count
    assert "Finished: a" in review_requests[0].text
    assert "Next: b" in review_requests[0].text
