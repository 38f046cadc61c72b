"""Each kind of effect under exceptions, timeouts, cancellation, reset and retry."""

import asyncio
import json
import sys
import threading
import uuid
from datetime import timedelta

import pytest
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from perdure import Agent, Budget, PerdureError, TaskFailed, ToolContext, ToolError, tool
from perdure.testing import Raw, call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts, wait_until_or_closed
from tests.tools.support import echo_last_message, list_call_statuses

METADATA_QUERY = "__temporal_workflow_metadata"
PAYMENT_CALL = call("send_payment")
BAD_REQUEST_REPLY = Raw({"error": {"message": "no"}}, 400)


class PaymentService:
    """Each attempt takes the next of `faults`.

    It raises "before" or "after" its effect, is "hanging" until `release` is set, or is "refusing" with a `ToolError`.
    """

    def __init__(self, *faults):
        self.faults = list(faults)
        self.attempt_keys = []
        self.effect_count = 0
        self.release = asyncio.Event()

    @property
    def attempt_count(self):
        return len(self.attempt_keys)

    async def send_payment(self, ctx: ToolContext) -> str:
        self.attempt_keys.append(ctx.idempotency_key)
        fault = self.faults.pop(0) if self.faults else None
        if fault == "refusing":
            raise ToolError("No funds.")
        if fault == "before":
            raise ConnectionError("reset by peer")
        if fault == "hanging":
            await self.release.wait()
        self.effect_count += 1
        if fault == "after":
            raise ConnectionError("reset by peer")
        return "paid"

    def find_payment(self):
        return "paid, as it turns out" if self.effect_count else None


@pytest.fixture
def start_payment(start_harness):
    """Start a task that calls the service once, and answers with the result. Return the harness and the task."""

    async def start_task(service, budget=None, **options):
        agent = Agent("a", tools=[tool(service.send_payment, backoff=0.001, **options)])
        harness = await start_harness(agent, PAYMENT_CALL, echo_last_message)
        return harness, await harness.start("Pay.", budget=budget)

    return start_task


@pytest.mark.parametrize("effect", ["read", "idempotent", "transactional"])
async def test_a_transient_error_is_retried_with_the_same_idempotency_key(start_payment, effect):
    service = PaymentService("before", "before", "before")
    harness, task = await start_payment(service, effect=effect)
    assert (await task.result()).answer == "paid"
    assert service.attempt_keys == [service.attempt_keys[0]] * 4
    assert (await harness.actions(task, "tool"))[0].attempts == 4


async def test_retries_wait_100_200_and_400_ms_with_jitter(start_harness, monkeypatch):
    delays = []
    service = PaymentService(*["before"] * 9)
    monkeypatch.setattr("perdure.tools.invocation.sleep", lambda seconds: asyncio.sleep(0, delays.append(seconds)))
    agent = Agent("a", tools=[tool(service.send_payment, effect="read")])
    harness = await start_harness(agent, PAYMENT_CALL, echo_last_message)
    assert json.loads((await harness.run("Pay.")).answer)["error"] == "failed"
    assert delays == pytest.approx([0.1, 0.2, 0.4], rel=0.2)
    assert delays != [0.1, 0.2, 0.4]


@pytest.mark.parametrize("effect", ["idempotent", "transactional", "once"])
async def test_a_tool_error_fails_the_call_without_a_retry(start_payment, effect):
    service = PaymentService("refusing")
    _, task = await start_payment(service, effect=effect)
    assert json.loads((await task.result()).answer) == {"error": "tool_error", "message": "No funds."}
    assert service.attempt_count == 1


async def test_a_tool_error_after_a_lost_response_leaves_the_outcome_unknown(start_payment):
    harness, task = await start_payment(PaymentService("after", "refusing"), effect="idempotent", retries=1)
    [pending] = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert "reset by peer" in pending.text
    assert "No funds." in pending.text


async def test_a_read_that_times_out_is_cancelled_and_retried(start_payment):
    service = PaymentService("hanging")
    _, task = await start_payment(service, effect="read", timeout=0.2)
    assert (await task.result()).answer == "paid"
    assert (service.attempt_count, service.effect_count) == (2, 1)


@pytest.mark.parametrize(("effect", "attempt_count"), [("once", 1), ("idempotent", 4)])
@pytest.mark.parametrize(
    ("decision", "response_text", "expected_answer", "retry_count"),
    [
        ("happened", "receipt 7", "receipt 7", 0),
        ("retry", None, "paid", 1),
        ("reject", None, "Do not make it again", 0),
    ],
)
async def test_an_unknown_outcome_waits_for_a_person(
    start_payment, effect, attempt_count, decision, response_text, expected_answer, retry_count
):
    service = PaymentService(*["before"] * attempt_count)
    harness, task = await start_payment(service, effect=effect)
    [pending] = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert "reset by peer" in pending.text
    assert service.attempt_count == attempt_count
    assert len(harness.model.requests) == 1

    await task.respond(pending.id, decision, response_text, by="kim")
    assert expected_answer in (await task.result()).answer
    assert service.attempt_count == attempt_count + retry_count
    assert (await harness.actions(task, "tool"))[0].decided_by == "kim"


async def test_a_retry_with_an_unknown_outcome_opens_a_new_request(start_payment):
    service = PaymentService("before", "after")
    harness, task = await start_payment(service)
    [first_request] = await harness.pending(task)
    await task.respond(first_request.id, "retry")
    [second_request] = await harness.pending(task)
    await task.respond(second_request.id, "happened")
    assert second_request.id != first_request.id
    assert (await task.result()).status == "completed"
    assert service.effect_count == 1


async def test_a_call_with_an_abandoned_outcome_is_repeated_only_with_approval(start_harness):
    service = PaymentService("after")
    harness = await start_harness(Agent("a", tools=[service.send_payment]), PAYMENT_CALL, PAYMENT_CALL, "Sorry.")
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "reject")
    [second_request] = await harness.pending(task)
    await task.respond(second_request.id, "reject")
    assert second_request.kind == "approval"
    assert (await task.result()).answer == "Sorry."
    assert service.effect_count == 1


@pytest.mark.parametrize(
    ("fault", "expected_answer", "attempt_count"), [("after", "paid, as it turns out", 1), ("before", "paid", 2)]
)
async def test_reconcile_resolves_an_unknown_outcome(start_payment, fault, expected_answer, attempt_count):
    service = PaymentService(fault)
    _, task = await start_payment(service, reconcile=service.find_payment, timeout=1)
    assert (await task.result()).answer == expected_answer
    assert (service.attempt_count, service.effect_count) == (attempt_count, 1)


async def test_a_call_fails_if_reconcile_finds_no_effect_after_the_last_retry(start_payment):
    service = PaymentService(*["before"] * 9)
    _, task = await start_payment(service, reconcile=service.find_payment, retries=1, timeout=1)
    assert "did not take effect" in (await task.result()).answer
    assert service.attempt_count == 2


async def test_an_error_in_reconcile_leaves_the_outcome_unknown(start_payment):
    service = PaymentService("after")
    harness, task = await start_payment(service, reconcile=lambda: 1 / 0)
    [pending] = await harness.pending(task)
    assert "ZeroDivisionError" in pending.text
    assert service.attempt_count == 1


@pytest.mark.parametrize("falsy_value", [False, [], 0])
async def test_a_falsy_value_from_reconcile_is_not_a_result(start_payment, falsy_value):
    service = PaymentService("before")
    harness, task = await start_payment(service, reconcile=lambda: falsy_value)
    [pending] = await harness.pending(task)
    assert f"reconcile returned {falsy_value!r}" in pending.text
    assert service.attempt_count == 1


async def test_a_result_after_the_timeout_withdraws_the_request(start_payment):
    service = PaymentService("hanging")
    harness, task = await start_payment(service, timeout=0.1)
    assert "within 0.1 s" in (await harness.pending(task))[0].text
    service.release.set()
    assert (await task.result()).answer == "paid"
    assert service.effect_count == 1


async def test_none_from_reconcile_is_ignored_while_the_call_is_running(start_harness):
    release = threading.Event()
    lookups = []
    effects = []

    @tool(timeout=0.1, reconcile=lambda: lookups.append(1))
    def send_payment():
        release.wait()
        effects.append(1)
        return "paid"

    harness = await start_harness(Agent("a", tools=[send_payment]), PAYMENT_CALL, echo_last_message, lease_seconds=1)
    task = await harness.start("Pay.")
    [pending] = await harness.pending(task)
    assert pending.kind == "unknown_outcome"
    assert lookups
    release.set()
    assert (await task.result()).answer == "paid"
    assert effects == [1]


async def test_a_call_that_hangs_is_cancelled_and_then_reconciled(start_payment):
    service = PaymentService("hanging")
    _, task = await start_payment(service, timeout=0.1, reconcile=service.find_payment)
    assert (await task.result()).answer == "paid"
    assert (service.attempt_count, service.effect_count) == (2, 1)


@pytest.mark.parametrize("effect", ["once", "idempotent", "transactional"])
@pytest.mark.parametrize("stop_cause", ["cancel", "seconds"])
async def test_stopping_a_task_never_interrupts_a_write(start_payment, effect, stop_cause):
    service = PaymentService("hanging")
    for seconds in iterate_timeouts():
        budget = Budget(seconds=seconds) if stop_cause == "seconds" else None
        harness, task = await start_payment(service, effect=effect, budget=budget)
        handle = harness.client.temporal.get_workflow_handle(task.id)
        if await wait_until_or_closed(handle, lambda: service.attempt_count):
            break
    if stop_cause == "cancel":
        await task.cancel()

    async def has_cancellation_reached_call():
        activities = harness.plugin._activities.by_workflow.get(task.id, ())
        if any(activity.is_stopped for activity in activities):
            return True
        return "Cancel send_payment" in str(await handle.query(METADATA_QUERY))

    await wait_until(has_cancellation_reached_call)
    service.release.set()
    if stop_cause == "cancel":
        with pytest.raises(TaskFailed, match="cancelled"):
            await task.result()
    else:
        assert (await task.result()).status == "exhausted"
    assert await list_call_statuses(harness, task) == ["succeeded"]
    assert service.effect_count == 1


async def test_an_operator_cancels_one_read_and_the_task_continues(start_payment):
    service = PaymentService("hanging")
    harness, task = await start_payment(service, effect="read")
    await wait_until(lambda: service.attempt_count)
    await task.cancel((await task.status()).running[0].id, by="kim")
    assert json.loads((await task.result()).answer)["error"] == "cancelled"
    assert (await harness.actions(task, "tool"))[0].decided_by == "kim"


@pytest.mark.parametrize(("has_reconcile", "expected_error"), [(True, "cancelled"), (False, "unknown_outcome")])
async def test_an_interrupted_write_is_reconciled_or_unknown_and_never_retried(
    start_payment, has_reconcile, expected_error
):
    service = PaymentService("hanging")
    harness, task = await start_payment(service, reconcile=service.find_payment if has_reconcile else None, timeout=8)
    await wait_until(lambda: service.attempt_count)
    await task.cancel((await task.status()).running[0].id)
    if not has_reconcile:
        await task.respond((await harness.pending(task))[0].id, "reject")
    assert json.loads((await task.result()).answer)["error"] == expected_error
    assert service.attempt_count == 1


async def test_an_operator_retries_a_failed_call_once(start_payment):
    service = PaymentService("refusing")
    harness, task = await start_payment(service)
    await task.result()
    [failed_row] = await harness.actions(task, "tool")
    retry = await task.retry(failed_row.key[:10], by="kim")
    with pytest.raises(PerdureError, match=f"already retried as {retry['id']}"):
        await task.retry(failed_row.key[:10], by="kim")
    assert (retry["status"], retry["result"]) == ("succeeded", "paid")
    assert service.effect_count == 1


@pytest.mark.parametrize("effect", ["read", "idempotent", "transactional", "once"])
async def test_a_reset_reuses_every_finished_action_and_decision(start_payment, effect):
    service = PaymentService()
    harness, task = await start_payment(service, effect=effect, approval=True)
    await task.respond((await harness.pending(task))[0].id, "approve")
    first_result = await task.result()
    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert await task.result() == first_result
    assert service.attempt_count == 1
    assert len(harness.model.requests) == 2


async def test_a_reset_during_a_write_waits_for_it(start_payment):
    service = PaymentService("hanging")
    harness, task = await start_payment(service)
    await wait_until(lambda: service.attempt_count)
    await reset_workflow_to_start(harness.client.temporal, task.id)

    async def list_running_calls():
        return (await task.status()).running

    await wait_until(list_running_calls)
    service.release.set()
    assert (await task.result()).answer == "paid"
    assert service.attempt_count == 1


async def test_a_workflow_retry_reuses_actions_and_a_reused_id_does_not(start_harness):
    service = PaymentService()
    replies = [PAYMENT_CALL, Raw({"error": {"message": "bad key"}}, 401), "Done.", PAYMENT_CALL, "Again."]
    harness = await start_harness(Agent("a", tools=[service.send_payment]), *replies)
    options = {"id": str(uuid.uuid4()), "task_queue": harness.client.task_queue}
    execute_workflow = harness.client.temporal.execute_workflow

    result = await execute_workflow("AgentTask", "Pay.", retry_policy=RetryPolicy(maximum_attempts=2), **options)
    assert result["answer"] == "Done."
    assert service.effect_count == 1

    result = await execute_workflow("AgentTask", "Pay.", **options)
    assert result["answer"] == "Again."
    assert service.effect_count == 2


@pytest.mark.parametrize(("effect", "expected_status"), [("read", "failed"), ("once", "unknown")])
async def test_a_non_retryable_error_fails_the_task_with_its_cause(start_harness, effect, expected_status):
    def send_payment():
        raise ApplicationError("the account is closed", non_retryable=True)

    harness = await start_harness(Agent("a", tools=[tool(send_payment, effect=effect)]), PAYMENT_CALL)
    task = await harness.start("Go.")
    with pytest.raises(TaskFailed, match="the account is closed"):
        await task.result()
    [row] = await harness.actions(task, "tool")
    assert (row.status, row.attempts) == (expected_status, 1)


async def test_system_exit_in_a_tools_asyncio_task_fails_only_that_call(start_harness):
    async def exit_process():
        sys.exit(3)

    @tool(effect="read", retries=0)
    async def gather_tasks():
        await asyncio.gather(exit_process(), asyncio.sleep(0))

    harness = await start_harness(Agent("a", tools=[gather_tasks]), call("gather_tasks"), echo_last_message)
    assert "sys.exit(3)" in (await harness.run("Go.")).answer


def create_undoing_agent(effects, **options):
    charge_tool = tool(lambda: effects.append("charge"), name="charge", undo=lambda result: effects.append("refund"))
    return Agent("a", tools=[charge_tool, tool(lambda: effects.append("ship"), name="ship")], **options)


@pytest.mark.parametrize("is_member", [False, True])
async def test_a_task_that_was_undone_fails_after_a_reset(start_harness, is_member):
    effects = []
    agent = create_undoing_agent(effects, undo_on=[] if is_member else ["failed"])
    app = Agent("team", strategy="pipeline", members=[agent], undo_on=["failed"]) if is_member else agent
    harness = await start_harness(app, call("charge"), BAD_REQUEST_REPLY, call("ship"), "Charged.")
    task = await harness.start("Go.")
    with pytest.raises(TaskFailed):
        await task.result()
    await reset_workflow_to_start(harness.client.temporal, task.id)
    with pytest.raises(TaskFailed, match="side effects were undone"):
        await task.result()
    assert effects == ["charge", "refund"]


async def test_a_task_that_was_undone_is_not_retried(start_harness):
    effects = []
    agent = create_undoing_agent(effects, undo_on=["failed"])
    harness = await start_harness(agent, call("charge"), BAD_REQUEST_REPLY, call("ship"), "Charged.")
    task_queue = harness.settings.task_queue
    retry_policy = RetryPolicy(initial_interval=timedelta(milliseconds=10))
    with pytest.raises(WorkflowFailureError) as error:
        await harness.client.temporal.execute_workflow(
            "AgentTask", "Go.", id=task_queue, task_queue=task_queue, retry_policy=retry_policy
        )
    assert "undone, so it is not tried again" in error.value.cause.message
    assert effects == ["charge", "refund"]
