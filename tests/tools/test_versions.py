"""Tasks that start under one deployment and continue under the next."""

import json

import pytest

from perdure import Agent, tool
from perdure.client.check.in_flight import find_broken_tasks
from perdure.testing import call
from tests.support.processes import wait_until
from tests.tools.support import ASK_PERSON_CALL, echo_last_message

REFUND_CALL = call("refund_order", order="A", euros=5)


def refund_order(order: str, euros: int, reason: str = "damaged") -> str:
    return f"R-{order}"


def convert_to_cents(arguments, version):
    assert version == "1.0.0"
    return {"order_id": arguments["order"], "cents": arguments["euros"] * 100, "reason": arguments["reason"]}


def create_second_version(effects):
    def reverse_refund(result, order_id, cents):
        effects.append(("undo", result, order_id, cents))

    @tool(version="2.0.0", formerly=["refund_order"], adapt=convert_to_cents, undo=reverse_refund)
    def issue_refund(order_id: str, cents: int, reason: str = "other", currency: str = "EUR") -> str:
        effects.append((order_id, cents, reason, currency))
        return "paid back"

    return issue_refund


async def test_an_approval_resumes_into_a_renamed_tool_with_renamed_arguments_and_new_defaults(run_across_deployments):
    effects = []
    old_agent = Agent("a", tools=[tool(refund_order, approval=True)])
    new_agent = Agent("a", tools=[create_second_version(effects)])
    _, task = await run_across_deployments(old_agent, [REFUND_CALL], new_agent, [echo_last_message])
    assert (await task.result()).answer == "paid back"
    assert effects == [("A", 500, "damaged", "EUR")]


@pytest.mark.parametrize("approval", [False, True])
async def test_a_rollback_runs_a_call_whose_newer_argument_has_its_default(run_across_deployments, approval):
    def send_mail(order: str, urgent: bool = False): ...

    first_agent = Agent("a", asks=True, tools=[tool(send_mail, name="mail", version="1.1.0", approval=approval)])
    rollback_agent = Agent("a", asks=True, tools=[tool(lambda order: f"Sent {order}.", name="mail", approval=approval)])
    replies = [call("mail", order="7"), echo_last_message]
    if not approval:
        replies.insert(0, ASK_PERSON_CALL)
    _, task = await run_across_deployments(first_agent, replies[:1], rollback_agent, replies[1:])
    assert (await task.result()).answer == "Sent 7."


async def test_a_newer_version_undoes_an_older_versions_call(run_across_deployments):
    effects = []
    old_agent = Agent("a", tools=[refund_order], asks=True)
    new_agent = Agent("a", tools=[create_second_version(effects)])
    _, task = await run_across_deployments(old_agent, [REFUND_CALL, ASK_PERSON_CALL], new_agent, ["Done."])
    await task.result()
    assert len((await task.undo()).undone) == 1
    assert effects == [("undo", "R-A", "A", 500)]


async def test_an_approved_call_whose_arguments_have_become_invalid_is_not_run(run_across_deployments):
    effects = []
    old_agent = Agent("a", tools=[tool(refund_order, approval=True)])
    new_agent = Agent("a", tools=[tool(create_second_version(effects), adapt=None)])
    _, task = await run_across_deployments(old_agent, [REFUND_CALL], new_agent, [echo_last_message])
    assert json.loads((await task.result()).answer)["error"] == "invalid_arguments"
    assert effects == []


async def test_a_task_keeps_its_instructions_and_tools_and_a_new_task_gets_the_new_ones(run_across_deployments):
    old_agent = Agent("a", "Be brief.", tools=[refund_order], asks=True)
    new_agent = Agent("a", "Be kind.", tools=[create_second_version([])])
    harness, task = await run_across_deployments(old_agent, [ASK_PERSON_CALL], new_agent, [lambda _: "Done."])
    await task.result()
    await harness.run("Go.")
    assert [(request.messages[0]["content"], request.tools) for request in harness.model.requests] == [
        ("Be brief.", ["refund_order", "ask_person"]),
        ("Be kind.", ["issue_refund"]),
    ]


@pytest.mark.parametrize("stricter_version", ["pinned", "deployed"])
@pytest.mark.parametrize(
    ("options", "expected_outcome", "expected_attempt_count"),
    [
        ({"approval": True}, "pending", 0),
        ({"approval": lambda: True}, "pending", 0),
        ({"effect": "once"}, "unknown", 1),
        ({"permission": "admin"}, "denied", 0),
    ],
    ids=["approval", "approval rule", "effect", "permission"],
)
async def test_the_deployed_code_runs_with_the_stricter_options(
    run_across_deployments, stricter_version, options, expected_outcome, expected_attempt_count
):
    attempts = []

    @tool(effect="read")
    def raise_error():
        attempts.append(1)
        raise ConnectionError

    agents = [Agent("a", tools=[version], asks=True) for version in (tool(raise_error, **options), raise_error)]
    old_agent, new_agent = agents if stricter_version == "pinned" else agents[::-1]
    harness, task = await run_across_deployments(
        old_agent, [ASK_PERSON_CALL], new_agent, [call("raise_error"), "Done."]
    )
    await (task.result() if "permission" in options else harness.pending(task))
    row = (await harness.actions(task, "tool"))[-1]
    assert (row.name, row.error or row.status) == ("raise_error", expected_outcome)
    assert len(attempts) == expected_attempt_count


def create_payment_agent(payments, version, unit):
    def send_payment(amount: int):
        payments.append((amount, unit))

    return Agent("a", tools=[tool(send_payment, name="pay", version=version, approval=True)])


@pytest.mark.parametrize(
    ("pinned_version", "deployed_version"), [("2.0.0", "1.0.0"), ("1.0.0", "2.0.0"), ("0.2.0", "0.1.0")]
)
async def test_a_call_waits_for_a_worker_with_a_compatible_version(deploy_app, pinned_version, deployed_version):
    payments = []
    harness = await deploy_app(create_payment_agent(payments, pinned_version, "cents"), call("pay", amount=50000))
    task = await harness.start("Pay.")
    [approval] = await harness.pending(task)

    harness = await deploy_app(create_payment_agent(payments, deployed_version, "euros"))
    runtime = harness.plugin.runtime
    records = await runtime.tasks.find_tasks()
    [broken_task] = [report async for report in find_broken_tasks(runtime.database, records, runtime.app, None)]
    assert f"would wait. It is for pay {pinned_version}" in broken_task.reasons[-1]
    await task.respond(approval.id, "approve")

    async def list_blocked_reasons():
        return [running_call.blocked for running_call in (await task.status()).running if running_call.blocked]

    [reason] = await wait_until(list_blocked_reasons)
    assert f"pay {pinned_version}, and the worker has {deployed_version}" in reason

    patch_version = pinned_version[:-1] + "7"
    harness = await deploy_app(create_payment_agent(payments, patch_version, "cents"), "Paid.")
    await task.result()
    [row] = await harness.actions(task, "tool")
    assert payments == [(50000, "cents")]
    assert (row.version, row.arguments_version) == (patch_version, pinned_version)
