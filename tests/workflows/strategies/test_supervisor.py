"""The `supervisor` strategy, which assigns work to members and reviews their results."""

import pytest

from perdure import tool
from perdure.strategies import Supervisor
from perdure.testing import ScriptedModel, call
from tests.support.smollm2 import ScriptedSmolLM2
from tests.support.teams import TeamScript, make_agent

ACCEPT_ALL = {"assignments": []}


def make_assignment(assignment_id, member, **fields):
    return {"id": assignment_id, "member": member, "task": f"do {assignment_id}", **fields}


def make_decision(*assignments):
    return {"assignments": list(assignments)}


def make_supervisor(member_names="a", tools=(), **options):
    members = [make_agent(name, tools=tools) for name in member_names]
    return make_agent("lead", strategy=Supervisor(**options), members=members)


@pytest.fixture
def payments():
    return []


@pytest.fixture
def payment_tool(payments):
    @tool(name="pay")
    def send_payment(amount):
        payments.append(amount)
        return "Paid."

    return send_payment


async def test_a_supervisor_assigns_requests_a_revision_and_integrates(start_harness):
    first_decision = make_decision(
        make_assignment("find", "a", standard="three sources"),
        make_assignment("sum", "b", after=["find"]),
        make_assignment("art", "c"),
    )
    revision = make_decision(make_assignment("sum", "b", task="shorter, please"))
    script = TeamScript(
        aside=[first_decision, revision, ACCEPT_ALL], a="sources", b=["long summary", "short summary"], lead="All done."
    )
    harness = await start_harness(make_supervisor("abc"), script)
    task = await harness.start("A secret goal.")
    assert (await task.result()).answer == "All done."
    assert "Does b work." in script.requests["aside"][0].text

    assert "three sources" in script.get_goal("a")
    assert "sources" in script.get_goal("b")
    assert script.get_goal("c") == "do art"
    for expected_text in ("shorter, please", "long summary", "do sum", "sources"):
        assert expected_text in script.get_goal("b", 1)
    assert not any("secret" in request.text for name in "abc" for request in script.requests[name])

    assert "short summary" in script.get_goal("lead")
    assert "long summary" not in script.get_goal("lead")
    assert (await task.status()).plan == [{"id": "sum", "task": "b: shorter, please", "status": "completed"}]


async def test_a_member_does_not_repeat_its_writes_in_a_revision(start_harness, payment_tool, payments):
    decisions = [
        make_decision(make_assignment("x", "a")),
        make_decision(make_assignment("x", "a", task="Pay the tip too.")),
        ACCEPT_ALL,
    ]
    replies = [call("pay", amount=30), "Done.", [call("pay", amount=30), call("pay", amount=5)], "Done."]
    harness = await start_harness(make_supervisor(tools=[payment_tool]), TeamScript(aside=decisions, a=replies))
    await harness.run("Go.")
    assert payments == [30, 5]


async def test_assignments_start_in_priority_order_and_their_deadlines_are_enforced(start_harness):
    decision = make_decision(
        make_assignment("low", "a", priority=1),
        make_assignment("high", "b", priority=9),
        make_assignment("late", "c", seconds=1e-3),
    )
    script = TeamScript(aside=[decision, ACCEPT_ALL])
    harness = await start_harness(make_supervisor("abc", concurrency=1, min_seconds=0), script)
    result = await harness.run("Go.")
    assert list(script.requests) == ["aside", "b", "a", "lead"]  # in the order of their first request
    assert "c is exhausted: The budget's seconds" in result.reason


async def test_cyclic_assignments_are_rejected_and_revisions_are_limited(start_harness):
    cyclic_decision = make_decision(make_assignment("x", "a", after=["y"]), make_assignment("y", "a", after=["x"]))
    revisions = [make_decision(make_assignment("x", "a", task=f"try {number}")) for number in range(9)]
    script = TeamScript(aside=["Let me think.", cyclic_decision, *revisions])
    harness = await start_harness(make_supervisor(), script)
    result = await harness.run("Go.")
    assert "wait for each other" in script.requests["aside"][2].last
    assert (result.status, result.reason) == ("exhausted", "The supervisor never accepted x.")
    assert len(script.requests["a"]) == 3


async def test_a_supervisor_that_repeats_one_decision_ends_and_repeats_no_write(start_harness, payment_tool, payments):
    script = TeamScript(aside=make_decision(make_assignment("x", "a")), a=[call("pay", amount=30), "Done."] * 3)
    harness = await start_harness(make_supervisor(tools=[payment_tool]), script)
    result = await harness.run("Go.")
    assert (result.status, result.reason) == ("exhausted", "The supervisor never accepted x.")
    assert payments == [30]
    assert len(script.requests["a"]) == 6
    assert "repeating_accepts" not in script.requests["aside"][0].text


async def test_each_assignment_runs_once_when_smollm2_repeats_itself_and_sets_infeasible_deadlines(start_harness):
    decision = make_decision(make_assignment("x", "a", seconds=1e-3), make_assignment("y", "a", seconds=0))
    script = TeamScript(aside=decision)
    harness = await start_harness(make_supervisor(), model=ScriptedSmolLM2(script))
    result = await harness.run("Go.")
    assert (result.status, result.reason) == ("completed", None)
    assert len(script.requests["a"]) == 2


@pytest.mark.parametrize(
    ("fallback", "expected_feedback"),
    [(make_agent("spare"), "spare is done"), (None, "no member 'ghost'. The members are: a")],
    ids=["fallback", "no fallback"],
)
async def test_an_assignment_for_an_unknown_member_uses_the_fallback_or_is_rejected(
    start_harness, fallback, expected_feedback
):
    script = TeamScript(aside=[make_decision(make_assignment("x", "ghost")), ACCEPT_ALL])
    harness = await start_harness(make_supervisor(fallback=fallback), script)
    await harness.run("Go.")
    assert expected_feedback in script.requests["aside"][1].last


async def test_a_supervisor_without_valid_assignments_answers_itself_and_reports_the_reason(start_harness):
    harness = await start_harness(make_supervisor(), TeamScript(aside="I would rather chat."))
    result = await harness.run("Go.")
    assert result.answer == "lead is done"
    assert "no valid assignments" in result.reason


@pytest.mark.parametrize(("model_class", "is_rejected"), [(ScriptedSmolLM2, False), (ScriptedModel, True)])
async def test_a_single_first_assignment_with_an_unknown_dependency_is_rejected_except_from_smollm2(
    start_harness, model_class, is_rejected
):
    script = TeamScript(aside=[make_decision(make_assignment("x", "a", after=["task"])), ACCEPT_ALL])
    harness = await start_harness(make_supervisor(), model=model_class(script))
    await harness.run("Go.")
    assert ("does not fit" in script.requests["aside"][1].last) == is_rejected
    assert len(script.requests["a"]) == (0 if is_rejected else 1)
