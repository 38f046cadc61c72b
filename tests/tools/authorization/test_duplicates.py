"""An equal write takes effect once in a task tree, unless the user or an approver requests it again."""

import asyncio
from datetime import datetime
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from perdure import Agent, Deferred, PerdureError, ToolError, sleep, tool
from perdure.strategies import Plan, Reflexion
from perdure.testing import call
from tests.support import strategies
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent
from tests.tools.support import call_once, create_middleware, wait_for_next_request

REFUND_CALL = call("refund", order="A", amount=90)
DUPLICATE_NOTICE = "This call was not run, because an equal call"


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund_tool(refunds):
    @tool(name="refund")
    async def refund_order(order: str, amount: Decimal, stamp: str = "") -> str:
        refunds.append(order)
        return f"Refund RF-{len(refunds)}."

    return refund_order


@pytest.fixture
def flaky_refund_tool(refunds):
    """A refund whose first call fails without an effect."""
    errors = [ToolError("Try later.")]

    @tool(name="refund")
    async def refund_order(order: str, amount: int) -> str:
        if errors:
            raise errors.pop()
        refunds.append(order)

    return refund_order


@pytest.mark.parametrize("effect", ["once", "idempotent", "transactional"])
async def test_a_repeat_gets_the_first_result(start_harness, refund_tool, refunds, effect):
    equivalent_call = call("refund", amount="90.00", order="A", stamp="")
    harness = await start_harness(
        Agent("desk", tools=[tool(refund_tool, effect=effect)]), REFUND_CALL, equivalent_call, "Done."
    )
    await harness.run("Refund.")
    assert refunds == ["A"]
    assert DUPLICATE_NOTICE in harness.model.requests[-1].results[1]
    assert harness.model.requests[-1].results[1].endswith("Refund RF-1.")


@pytest.mark.parametrize(("user", "role", "approver"), [(None, None, "kim"), ("ann", "user", "ann")])
async def test_a_second_repeat_needs_an_approval(start_harness, refund_tool, refunds, user, role, approver):
    harness = await start_harness(Agent("desk", tools=[refund_tool]), REFUND_CALL, REFUND_CALL, REFUND_CALL, "Done.")
    task = await harness.start("Refund.", user=user)
    [pending] = await harness.pending(task)
    assert pending.role == role
    assert "already taken effect" in pending.reason
    assert refunds == ["A"]
    await task.respond(pending.id, "approve", by=approver)
    await task.result()
    assert refunds == ["A", "A"]


async def test_a_repeat_after_another_write_of_the_tool_needs_an_approval(start_harness, refund_tool, refunds):
    harness = await start_harness(
        Agent("desk", tools=[refund_tool]), REFUND_CALL, call("refund", order="B", amount=1), REFUND_CALL, "Done."
    )
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "reject", by="kim")
    await task.result()
    assert refunds == ["A", "B"]


async def test_a_repeated_batch_gets_its_first_results(start_harness, refund_tool, refunds):
    batch = [REFUND_CALL, call("refund", order="B", amount=1), REFUND_CALL, REFUND_CALL]
    harness = await start_harness(Agent("desk", tools=[refund_tool]), batch[:2], batch, "Done.")
    await harness.run("Refund.")
    assert sorted(refunds) == ["A", "B"]


@pytest.mark.parametrize("effect", ["once", "idempotent", "transactional"])
async def test_parallel_members_make_an_equal_write_once(start_harness, refund_tool, refunds, database_url, effect):
    barrier = asyncio.Barrier(3)
    checked_agents = set()

    async def wait_for_all_members(ctx):
        """This runs after the check for duplicates, so all three members race for the claim."""
        if ctx.agent not in checked_agents:
            checked_agents.add(ctx.agent)
            await barrier.wait()

    racing_refund = tool(refund_tool, effect=effect, approval=wait_for_all_members)
    team = Agent("team", strategy="parallel", members=[make_agent(name, tools=[racing_refund]) for name in "abc"])
    harness = await start_harness(team, reply_with_refund, database_url=database_url)
    rows = await harness.actions(await harness.run("Refund."), "tool")
    assert refunds == ["A"]
    assert [row.output for row in rows] == ["Refund RF-1."] * 3


def reply_with_refund(request):
    return REFUND_CALL if request.tools and not request.results else "Done."


async def wait_until_held(task, count=1):
    async def list_held_calls():
        held_calls = [running_call for running_call in (await task.status()).running if running_call.blocked]
        return held_calls if len(held_calls) == count else None

    return await wait_until(list_held_calls)


async def test_repeats_wait_for_the_approval_of_the_first_call(start_harness, refund_tool, refunds):
    members = [make_agent(name, tools=[tool(refund_tool, approval=True)]) for name in "abc"]
    harness = await start_harness(Agent("team", strategy="parallel", members=members), reply_with_refund)
    task = await harness.start("Refund.")
    await wait_until_held(task, 2)
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert refunds == ["A"]


async def test_a_repeat_runs_if_the_call_that_it_waited_for_fails(start_harness):
    references = iter(["first", "second"])

    @tool(name="refund")
    async def refund_order(order: str, amount: int) -> Deferred:
        return Deferred(next(references))

    harness = await start_harness(Agent("desk", tools=[refund_order]), [REFUND_CALL, REFUND_CALL], "Done.")
    task = await harness.start("Refund.")
    await wait_until_held(task)
    await harness.client.complete("first", error="Bounced.")

    async def is_second_deferred():
        return [pending.reference for pending in (await task.status()).pending] == ["second"]

    await wait_until(is_second_deferred)


async def test_a_held_repeat_does_not_block_the_next_turn_and_can_be_cancelled(start_harness, refund_tool, refunds):
    harness = await start_harness(
        Agent("desk", tools=[tool(refund_tool, approval=True)]), [REFUND_CALL, REFUND_CALL], "Hello.", "Done."
    )
    task = await harness.start("Refund.", conversation="c", user="ann")
    [held_call] = await wait_until_held(task)
    assert (await harness.run("Hi.", conversation="c", user="ann")).answer == "Hello."
    await task.cancel(held_call.id, by="kim")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "approve", by="kim")
    await task.result()
    assert sorted(row.status for row in await harness.actions(task, "tool")) == ["cancelled", "succeeded"]


async def test_a_repeat_of_a_call_with_an_abandoned_outcome_needs_an_approval(start_harness):
    @tool(name="refund")
    async def refund_order(order: str, amount: int) -> str:
        raise ConnectionError

    harness = await start_harness(
        Agent("desk", tools=[refund_order]), REFUND_CALL, call("refund", order="A", amount="90")
    )
    task = await harness.start("Refund.")
    [unknown_outcome] = await harness.pending(task)
    await task.steer("Hurry.")
    await task.respond(unknown_outcome.id, "reject", by="kim")
    [approval] = await harness.pending(task)
    assert approval.kind == "approval"
    assert "may have taken effect" in approval.reason


@pytest.mark.parametrize(("responder", "expected_count"), [("ann", 2), ("kim", 1)])
async def test_only_the_users_answer_makes_a_new_write(start_harness, refund_tool, refunds, responder, expected_count):
    question = call("ask_person", question="Again?")
    harness = await start_harness(
        Agent("desk", tools=[refund_tool], asks=True), REFUND_CALL, question, REFUND_CALL, "Done."
    )
    task = await harness.start("Refund.", user="ann")
    [pending] = await harness.pending(task)
    await task.respond(pending.id, "answer", "Yes.", by=responder)
    await task.result()
    assert len(refunds) == expected_count


async def test_steering_makes_one_new_write(start_harness, refund_tool, refunds):
    harness = await start_harness(
        Agent("desk", tools=[refund_tool, sleep]),
        REFUND_CALL,
        call("sleep", seconds=3600),
        REFUND_CALL,
        REFUND_CALL,
        "Done.",
    )
    task = await harness.start("Refund.")

    async def is_sleeping():
        return (await task.status()).state == "sleeping"

    await wait_until(is_sleeping)
    await task.steer("Refund it once more.")
    await task.result()
    assert refunds == ["A", "A"]


@pytest.mark.parametrize(("min_seconds", "expected_count"), [(0.05, 2), (60, 1)])
async def test_only_a_long_sleep_makes_a_new_write(
    start_harness, refund_tool, refunds, monkeypatch, min_seconds, expected_count
):
    monkeypatch.setattr("perdure.tools.authorization.duplicates.MIN_SLEEP_SECONDS", min_seconds)
    harness = await start_harness(
        Agent("desk", tools=[refund_tool, sleep]), REFUND_CALL, call("sleep", seconds=0.05), REFUND_CALL, "Done."
    )
    await harness.run("Refund.")
    assert len(refunds) == expected_count


async def test_a_repeatable_tool_runs_every_time(start_harness, refund_tool, refunds):
    harness = await start_harness(
        Agent("desk", tools=[tool(refund_tool, repeatable=True)]), [REFUND_CALL, REFUND_CALL], REFUND_CALL, "Done."
    )
    await harness.run("Refund.")
    assert refunds == ["A"] * 3


def create_reflexion_agent(refund_tool, attempt_count):
    """Return an agent with a repeatable refund, whose check accepts only the answer "Done."."""
    return make_agent(
        "desk",
        tools=[tool(refund_tool, repeatable=True)],
        strategy=Reflexion(attempts=attempt_count),
        checks=[lambda answer: None if answer == "Done." else "It is only a draft."],
    )


def create_attempt_replies(*attempts):
    """Return the replies of consecutive attempts. Each but the last ends with an answer that the check rejects."""
    replies = [reply for attempt in attempts for reply in (*attempt, "Draft.")]
    return [*replies[:-1], "Done."]


def create_attempt_script(replies):
    return TeamScript(desk=replies, aside=strategies.INSIGHT)


@pytest.mark.parametrize(
    ("call_counts", "expected_numbers"),
    [((1, 1), [1, 1]), ((2, 1), [1, 2, 1]), ((2, 3), [1, 2, 1, 2, 3]), ((1, 2, 2), [1, 1, 2, 1, 2])],
)
async def test_a_later_attempt_reuses_each_earlier_result_of_a_repeatable_tool_once(
    start_harness, refund_tool, refunds, call_counts, expected_numbers
):
    replies = create_attempt_replies(*([REFUND_CALL] * call_count for call_count in call_counts))
    harness = await start_harness(create_reflexion_agent(refund_tool, len(call_counts)), create_attempt_script(replies))
    rows = await harness.actions(await harness.run("Refund."), "tool")
    assert len(refunds) == max(call_counts)
    assert [row.output for row in rows] == [f"Refund RF-{number}." for number in expected_numbers]


async def test_concurrent_calls_of_a_later_attempt_do_not_reuse_the_same_result(
    start_harness, refund_tool, refunds, database_url
):
    script = create_attempt_script(create_attempt_replies([[REFUND_CALL] * 2], [[REFUND_CALL] * 4]))
    harness = await start_harness(create_reflexion_agent(refund_tool, 2), script, database_url=database_url)
    rows = await harness.actions(await harness.run("Refund."), "tool")
    assert len(refunds) == 4
    assert sorted(row.output for row in rows[2:]) == [f"Refund RF-{number}." for number in (1, 2, 3, 4)]


@pytest.mark.parametrize("redo_attempts", [[[REFUND_CALL]], [[], [REFUND_CALL]]], ids=["first attempt", "retry"])
async def test_a_members_redo_reuses_the_result_of_a_repeatable_tool(
    start_harness, refund_tool, refunds, redo_attempts
):
    assignments = {"assignments": [{"id": "a", "member": "desk", "task": "Refund."}]}
    team_script = TeamScript(
        desk=[REFUND_CALL, "Done.", *create_attempt_replies(*redo_attempts)],
        aside=[assignments, assignments, {"assignments": []}],
    )

    def create_reply(request):
        return strategies.INSIGHT if strategies.get_request_kind(request) == "reflect" else team_script(request)

    team = Agent("team", strategy="supervisor", members=[create_reflexion_agent(refund_tool, 2)])
    harness = await start_harness(team, create_reply)
    rows = await harness.actions(await harness.run("Refund."), "tool")
    assert refunds == ["A"]
    assert [row.output for row in rows] == ["Refund RF-1."] * 2


async def test_a_later_attempt_does_not_reuse_another_members_repeatable_write(start_harness, refund_tool, refunds):
    members = [make_agent("clerk", tools=[tool(refund_tool, repeatable=True)]), create_reflexion_agent(refund_tool, 2)]
    script = TeamScript(
        clerk=[REFUND_CALL, "Done."], desk=create_attempt_replies([], [REFUND_CALL]), aside=strategies.INSIGHT
    )
    harness = await start_harness(Agent("team", strategy="pipeline", members=members), script)
    await harness.run("Refund.")
    assert refunds == ["A", "A"]


async def test_a_later_attempt_needs_an_approval_if_a_repeatable_writes_outcome_is_unknown(start_harness):
    @tool(name="refund")
    async def refund_order(order: str, amount: int) -> str:
        raise ConnectionError

    script = create_attempt_script(create_attempt_replies([REFUND_CALL], [REFUND_CALL]))
    harness = await start_harness(create_reflexion_agent(refund_order, 2), script)
    task = await harness.start("Refund.")
    [unknown_outcome] = await harness.pending(task)
    await task.respond(unknown_outcome.id, "reject", by="kim")
    assert (await wait_for_next_request(task, unknown_outcome)).kind == "approval"


async def test_a_reused_result_is_neither_undone_nor_run_by_a_reset(start_harness, refund_tool, refunds):
    undone_results = []
    undoable_refund = tool(refund_tool, undo=lambda result: undone_results.append(result))
    harness = await start_harness(Agent("desk", tools=[undoable_refund]), REFUND_CALL, REFUND_CALL, "Done.")
    task = await harness.start("Refund.")
    await task.result()
    await reset_workflow_to_start(harness.client.temporal, task.id)
    await task.result()
    await task.undo()
    assert refunds == ["A"]
    assert undone_results == ["Refund RF-1."]


@pytest.mark.parametrize(
    ("rewrite", "second_order"),
    [
        (lambda ctx, call: call.arguments.update(stamp=uuid4().hex), "A"),
        (lambda ctx, call: call.arguments.update(order=call.arguments["order"].upper()), "a"),
    ],
)
async def test_writes_are_equal_before_or_after_middleware(start_harness, refund_tool, refunds, rewrite, second_order):
    desk = Agent("desk", tools=[refund_tool], middleware=[create_middleware(before_tool=rewrite)])
    harness = await start_harness(desk, [REFUND_CALL, call("refund", order=second_order, amount=90)], "Done.")
    await harness.run("Refund.")
    assert refunds == ["A"]


async def test_an_edit_cannot_turn_a_call_into_a_repeat(start_harness, refund_tool, refunds):
    desk = Agent("desk", tools=[tool(refund_tool, approval=lambda amount: amount > 100)])
    harness = await start_harness(desk, REFUND_CALL, call("refund", order="A", amount=500), "Done.")
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    with pytest.raises(PerdureError, match="already taken effect"):
        await task.respond(pending.id, "approve", by="kim", arguments={"amount": 90})


async def test_a_parameter_that_a_deployment_adds_does_not_make_a_new_write(deploy_app, refunds):
    @tool(name="refund")
    async def refund_order(order: str, amount: int) -> str:
        refunds.append(order)

    async def refund_with_currency(order: str, amount: int, currency: str = "EUR") -> str:
        refunds.append(order)

    harness = await deploy_app(
        Agent("desk", tools=[refund_order], asks=True), REFUND_CALL, call("ask_person", question="Well?")
    )
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    new_tool = tool(refund_with_currency, name="refund", version="1.1.0")
    await deploy_app(Agent("desk", tools=[new_tool], asks=True), REFUND_CALL, "Done.")
    await task.respond(pending.id, "answer", "Go on.")
    await task.result()
    assert refunds == ["A"]


class Line(BaseModel):
    sku: str
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("annotation", "first_value", "second_value", "expected_count"),
    [
        (Line, {"sku": "x"}, {"sku": "x"}, 1),
        (set[int], [1, 2, 3], [3, 2, 1], 1),
        (datetime, "2030-01-01T12:00:00Z", "2030-01-01T13:00:00+01:00", 1),
        (dict[str, float], {"a": 1, "b": 2}, {"b": 2.0, "a": 1}, 1),
        (SecretStr, "one", "two", 2),
        (str, "7", "7.0", 2),
        (Decimal, "1" * 40, "1" * 39 + "2", 2),
        (list[int], [1, 2], [2, 1], 2),
    ],
)
async def test_arguments_are_compared_by_their_validated_values(
    start_harness, annotation, first_value, second_value, expected_count
):
    values = []

    async def store_value(value):
        values.append(value)

    store_value.__annotations__ = {"value": annotation}
    harness = await start_harness(
        Agent("desk", tools=[store_value]),
        call("store_value", value=first_value),
        call("store_value", value=second_value),
        "Done.",
    )
    await harness.run("Store.")
    assert len(values) == expected_count


async def test_an_operator_cannot_retry_a_call_that_the_model_has_made_again(start_harness, flaky_refund_tool, refunds):
    harness = await start_harness(Agent("desk", tools=[flaky_refund_tool]), REFUND_CALL, REFUND_CALL, "Done.")
    task = await harness.start("Refund.")
    await task.result()
    failed_row, _ = await harness.actions(task, "tool")
    with pytest.raises(PerdureError, match="has already made it"):
        await task.retry(failed_row.key[:12])
    assert refunds == ["A"]


async def test_the_notice_of_an_operators_retry_is_not_a_user_message(start_harness, flaky_refund_tool, refunds):
    harness = await start_harness(
        Agent("desk", tools=[flaky_refund_tool], asks=True),
        REFUND_CALL,
        call("ask_person", question="?"),
        REFUND_CALL,
        "Done.",
    )
    task = await harness.start("Refund.")
    [pending] = await harness.pending(task)
    await task.retry((await harness.actions(task, "tool"))[0].key[:12])
    await task.respond(pending.id, "answer", "Go on.")
    await task.result()
    assert "An operator made the failed call" in harness.model.requests[-1].text
    assert refunds == ["A"]


async def test_a_later_attempt_that_rewords_a_write_needs_an_approval(start_harness):
    bodies = []

    @tool
    async def send_mail(body: str) -> str:
        bodies.append(body)

    def create_reply(request):
        if request.results:
            return strategies.answer_using_advice(request)
        is_second_attempt = "Slow down." in request.text
        return call("send_mail", body="Hi" if is_second_attempt else "Hello")

    desk = Agent("desk", tools=[send_mail], strategy=Reflexion(), checks=[strategies.check_politeness])
    harness = await start_harness(desk, strategies.make_script(answer=create_reply))
    [pending] = await harness.pending(await harness.start("Write."))
    assert "with other arguments" in pending.reason
    assert bodies == ["Hello"]


async def test_the_retry_of_one_step_ignores_the_writes_of_other_steps(start_harness, refunds):
    @tool(name="refund")
    async def refund_order(order: str) -> str:
        if order == "typo":
            raise ToolError("No such order.")
        refunds.append(order)

    plan = strategies.make_plan(
        strategies.make_tool_step("a", "refund", order="A"), strategies.make_tool_step("b", "refund", "a", order="typo")
    )
    script = strategies.make_script(plan=plan, step=call_once("refund", order="B"))
    await (await start_harness(Agent("desk", tools=[refund_order], strategy=Plan()), script)).run("Refund.")
    assert refunds == ["A", "B"]


@pytest.mark.parametrize(("second_order", "needs_approval"), [("C", False), ("A again", True)])
async def test_a_new_plan_needs_approval_only_for_writes_that_it_changed(
    start_harness, refunds, second_order, needs_approval
):
    @tool(name="refund")
    async def refund_order(order: str) -> str:
        if order == "B":
            raise ToolError("Closed.")
        refunds.append(order)

    steps = [
        strategies.make_tool_step("a", "refund", order="A"),
        strategies.make_tool_step("b", "refund", "a", order="B"),
    ]
    first_plan = strategies.make_plan(*steps, strategies.make_tool_step("c", "refund", "b", order="C"))
    second_plan = strategies.make_plan(strategies.make_tool_step("c", "refund", order=second_order))
    desk = Agent("desk", tools=[refund_order], strategy=Plan(retries=0))
    harness = await start_harness(desk, strategies.make_script(plan=(first_plan, second_plan)))
    task = await harness.start("Refund.")
    if needs_approval:
        await task.respond((await harness.pending(task))[0].id, "reject")
    await task.result()
    assert refunds == (["A"] if needs_approval else ["A", "C"])
