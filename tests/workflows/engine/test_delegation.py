"""Budgets, approvals, permissions and cancellation across a tree of delegated tasks."""

import itertools
import json

import pytest

from perdure import Budget, Model, PerdureError, TaskFailed, tool
from perdure.core.payloads.contract import Usage
from perdure.store import deployments
from perdure.store.schema import tasks
from perdure.strategies import Parallel, Supervisor
from perdure.testing import ScriptedModel, call
from tests.support.processes import wait_until
from tests.support.responses import add_usage, build_chat_completion
from tests.support.teams import UNAUTHORIZED_REPLY, TeamScript, make_agent


def make_nested_team(member, **options):
    """Return the pipeline `top`, which delegates to the pipeline `middle`, which delegates to `member`."""
    inner_team = make_agent("middle", strategy="pipeline", members=[member])
    return make_agent("top", strategy="pipeline", members=[inner_team], **options)


async def list_tree_records(harness, task):
    """Return the records of `task` and its descendants, newest first."""
    store = harness.plugin.runtime.tasks
    root_record = await store.require_by_id(task.id)
    return await store.find_tasks(tasks.c.root == root_record.key)


async def get_ledger_usage(harness, task):
    store = harness.plugin.runtime.tasks
    root_record = await store.require_by_id(task.id)
    return (await store.get_tree_usage([root_record.key]))[root_record.key]


@tool(effect="read")
async def read_item(number: int) -> int:
    return number


@pytest.mark.parametrize(
    ("member_count", "budget", "min_active_members"),
    [(50, Budget(steps=120), 50), (12, Budget(tokens=9000), 3), (12, Budget(cost_usd=0.03), 3)],
)
async def test_non_terminating_parallel_members_stay_within_the_shared_budget(
    start_harness, postgres, member_count, budget, min_active_members
):
    counter = itertools.count()

    def read_while_tool_is_offered(request):
        return call("read_item", number=next(counter)) if request.tools else "So far, nothing."

    members = [make_agent(f"m{index}", tools=[read_item]) for index in range(member_count)]
    team = make_agent("team", strategy=Parallel(merge="vote"), members=members, budget=budget)
    with ScriptedModel(read_while_tool_is_offered) as script:
        harness = await start_harness(team, model=script.model(price=(1, 2)), database_url=postgres.create_database())
        task = await harness.start("Search.")
        result = await task.result()

    usage = result.usage
    totals = {"steps": usage.steps, "tokens": usage.input_tokens + usage.output_tokens, "cost_usd": usage.cost_usd}
    [(resource, limit)] = [(resource, limit) for resource, limit in vars(budget).items() if limit]
    assert result.status == "exhausted"
    assert limit / 3 < totals[resource] <= limit
    assert usage == await get_ledger_usage(harness, task)
    assert usage.steps == len(script.requests)
    assert len({request.messages[0]["content"] for request in script.requests}) >= min_active_members


async def test_the_usage_of_a_failed_member_is_counted(start_harness):
    members = [make_nested_team(make_agent("a", tools=[read_item])), make_agent("b")]
    script = TeamScript(a=[call("read_item", number=1), UNAUTHORIZED_REPLY])
    harness = await start_harness(make_agent("team", strategy=Parallel(merge="vote"), members=members), script)
    task = await harness.start("Go.")
    usage = (await task.result()).usage
    assert (usage.steps, usage.tool_calls) == (2, 1)
    assert usage == await get_ledger_usage(harness, task)


async def test_a_cost_budget_is_rejected_if_a_members_model_has_no_price(start_harness):
    with ScriptedModel() as script:
        member = make_agent("a", model=Model("openai-chat:x", base_url=script.url))
        team = make_agent("t", model=script.model(price=(1, 1)), strategy="pipeline", members=[member])
        harness = await start_harness(team, model=None)
        with pytest.raises(TaskFailed, match="price of openai-chat:x"):
            await harness.run("Go.", budget=Budget(cost_usd=1))


async def test_a_nested_members_call_is_approved_at_the_root_from_the_temporal_cli(start_harness, temporal_cli):
    refunded_users = []
    notifications = []
    refund_tool = tool(lambda ctx: refunded_users.append(ctx.user), name="refund", approval=True, permission="refunds")
    team = make_nested_team(
        make_agent("clerk", tools=[refund_tool]),
        on_pending=lambda ctx, pending: notifications.append((ctx.task_id, pending.id)),
    )
    harness = await start_harness(team, TeamScript(clerk=[call("refund"), "Refunded."]))
    task = await harness.start("Refund.", user="u1", permissions=["refunds"])
    [pending] = await harness.pending(task)
    assert await wait_until(lambda: notifications) == [(task.id, pending.id)]

    response = json.dumps({"id": pending.id, "decision": "approve", "by": "kim"})
    command_result = await temporal_cli("update", "execute", "-w", task.id, "--name", "respond", "--input", response)
    assert command_result.exit_code == 0
    assert (await task.result()).answer == "Refunded."
    assert refunded_users == ["u1"]
    assert (await task.status()).pending == []
    assert (await harness.actions(task, "tool"))[0].decided_by == "kim"


async def test_a_question_that_is_answered_at_the_member_is_no_longer_pending_at_the_root(start_harness):
    script = TeamScript(a=[call("ask_person", question="1"), call("ask_person", question="2"), "Ok."])
    harness = await start_harness(make_nested_team(make_agent("a", asks=True)), script)
    task = await harness.start("Go.")
    [first_question] = await harness.pending(task)
    member_task = harness.client.task((await list_tree_records(harness, task))[0].id)
    await member_task.respond(first_question.id, "answer", "Blue.", by="kim")

    async def find_second_question():
        return next((pending for pending in (await task.status()).pending if pending.text == "2"), None)

    second_question = await wait_until(find_second_question)
    with pytest.raises(PerdureError, match="already decided by kim"):
        await task.respond(first_question.id, "answer", "Red.")
    await task.respond(second_question.id, "answer", "Large.")
    assert (await task.result()).answer == "Ok."


async def test_a_terminated_member_counts_as_failed_and_leaves_no_pending_request(start_harness):
    members = [make_nested_team(make_agent("a", asks=True)), make_agent("b", asks=True)]
    script = TeamScript(a=call("ask_person", question="a?"), b=[call("ask_person", question="b?"), "Ok."])
    harness = await start_harness(make_agent("team", strategy=Parallel(merge="vote"), members=members), script)
    task = await harness.start("Go.")
    await harness.pending(task, 2)
    [member_record] = [record for record in await list_tree_records(harness, task) if record.agent == "top"]
    await harness.client.temporal.get_workflow_handle(member_record.id).terminate()

    async def get_only_pending_request():
        requests = (await task.status()).pending
        return requests[0] if len(requests) == 1 else None

    await task.respond((await wait_until(get_only_pending_request)).id, "answer", "Yes.")
    result = await task.result()
    assert (result.answer, result.usage.steps) == ("Ok.", 3)
    assert "running" not in {record.status for record in await list_tree_records(harness, task)}


async def test_members_can_only_narrow_permissions(start_harness):
    tools = [tool(lambda: "", name=name, permission=name) for name in ("read", "write", "admin")]
    member = make_agent("a", tools=tools)
    inner_team = make_agent("middle", strategy="pipeline", members=[member], permissions=["read", "admin"])
    script = TeamScript()
    harness = await start_harness(make_agent("top", strategy="pipeline", members=[inner_team]), script)
    await harness.run("Go.", permissions=["read", "write"])
    assert script.requests["a"][0].tools == ["read"]


async def test_cancellation_and_undo_propagate_to_every_descendant(start_harness):
    cancelled_rooms = []

    @tool(undo=lambda result: cancelled_rooms.append(result))
    def book_room(room: str):
        return room

    def make_member(name):
        return make_agent(name, tools=[book_room], asks=True)

    script = TeamScript(**{name: [call("book_room", room=name), call("ask_person", question="Sure?")] for name in "ab"})
    members = [make_nested_team(make_member("a")), make_member("b")]
    team = make_agent("team", strategy="parallel", members=members, undo_on=["cancelled"])
    harness = await start_harness(team, script)
    task = await harness.start("Book.")
    await harness.pending(task, 2)
    await task.cancel()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()

    records = await list_tree_records(harness, task)
    assert sorted(cancelled_rooms) == ["a", "b"]
    assert [record.status for record in records] == ["cancelled"] * 5
    assert not any([await harness.client.task(record.id).is_running() for record in records])
    assert (await task.status()).pending == []


async def test_steering_propagates_to_the_running_member_and_later_members(start_harness):
    team = make_agent("team", strategy="pipeline", members=[make_agent("a", asks=True), make_agent("b")])
    script = TeamScript(a=[call("ask_person", question="Ready?"), "Ok."])
    harness = await start_harness(team, script)
    task = await harness.start("Go.")
    [pending] = await harness.pending(task)
    await task.steer("In French.")
    await task.respond(pending.id, "answer", "Yes.")
    await task.result()
    assert "In French." in script.requests["a"][-1].text
    assert "In French." in script.requests["b"][0].text


async def test_cyclic_delegation_fails_at_the_depth_limit(start_harness):
    first_team = make_agent("ping", strategy="pipeline", members=["pong"])
    harness = await start_harness([first_team, make_agent("pong", strategy="pipeline", members=[first_team])])
    task = await harness.start("Go.", agent="ping")
    with pytest.raises(TaskFailed, match="greatest depth"):
        await task.result()
    assert len(await list_tree_records(harness, task)) == 6


async def test_running_members_do_not_exceed_the_concurrency_limit(start_harness):
    members = [make_agent(name, asks=True) for name in "abc"]
    team = make_agent("team", strategy=Parallel(merge="vote", concurrency=2), members=members)
    script = TeamScript(**{name: [call("ask_person", question=name), "Ok."] for name in "abc"})
    harness = await start_harness(team, script)
    task = await harness.start("Go.")
    questions = await harness.pending(task, 2)
    assert len(await list_tree_records(harness, task)) == 3
    for question in questions:
        await task.respond(question.id, "answer", "Yes.")
    assert (await harness.pending(task))[0].text == "c"


async def test_a_supervisor_delegates_across_continue_as_new_and_its_history_contains_no_results(start_harness):
    batches = [[f"{batch_number}-{index}" for index in range(6)] for batch_number in "123"]
    decisions = [
        {"assignments": [{"id": job_id, "member": "a", "task": f"job {job_id}"} for job_id in batch]}
        for batch in batches
    ]
    script = TeamScript(aside=[*decisions, {"assignments": []}], a="x" * 9000)
    team = make_agent("lead", strategy=Supervisor(concurrency=3), members=[make_agent("a")], budget=Budget(steps=100))
    harness = await start_harness(team, script, history_events=40)
    result = await harness.run("Go.")

    member_goals = [script.get_goal("a", index) for index in range(len(script.requests["a"]))]
    assert sorted(member_goals) == [f"job {job_id}" for batch in batches for job_id in batch]
    assert result.usage.steps == 18 + 5
    history = await harness.client.temporal.get_workflow_handle(result.task_id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert not any(b"x" * 300 in event.SerializeToString() for event in history.events)


async def test_a_member_runs_on_its_own_task_queue_in_a_worker_with_only_that_agent(
    start_harness, database_url, request
):
    task_queue = f"gpu-{request.node.name}"
    undo_workers = []

    @tool(undo=lambda ctx, result: undo_workers.append(ctx.deps))
    def get_worker_name(ctx):
        return ctx.deps

    member = make_agent("remote", tools=[get_worker_name], task_queue=task_queue)
    team = make_agent("team", strategy="pipeline", members=[member])
    harness = await start_harness(team, lifespan=lambda: "main", database_url=database_url)
    replies = call("get_worker_name"), lambda request: request.last
    await start_harness(member, *replies, lifespan=lambda: "gpu", task_queue=task_queue, database_url=database_url)

    task = await harness.start("Go.")
    assert (await task.result()).answer == "gpu"
    assert (await task.undo()).undone == ["get_worker_name()"]
    assert undo_workers == ["gpu"]
    assert (await harness.run("Directly.", agent="remote")).answer == "Directly."


async def test_a_disabled_member_is_replaced_by_the_fallback_until_it_is_enabled(start_harness):
    def assign_once(request):
        return {"assignments": [] if len(request.messages) > 2 else [{"id": "x", "member": "a", "task": "t"}]}

    script = TeamScript(aside=assign_once)
    team = make_agent("lead", strategy=Supervisor(fallback=make_agent("spare")), members=[make_agent("a")])
    harness = await start_harness(team, script)
    database = harness.plugin.runtime.database
    await wait_until(lambda: deployments.list_deployed_agents(database))
    await deployments.set_agent_enabled(database, "a", enabled=False)
    await harness.run("Go.")
    assert "a" not in script.requests
    assert "spare" in script.requests

    await deployments.set_agent_enabled(database, "a", enabled=True)
    await harness.run("Go.")
    assert "a" in script.requests


async def test_a_retried_member_is_not_charged_twice_for_a_failed_call(start_harness):
    members = [make_agent("a"), make_agent("b")]
    team = make_agent("top", strategy=Parallel(), members=members, budget=Budget(tokens=20_000))
    failed_reply = add_usage(build_chat_completion(False, content="Half", finish="error"), 10_000, 0)
    harness = await start_harness(team, TeamScript(a=[failed_reply, "a is done"]), stream=False)
    result = await harness.run("Go.")
    ledger_usage = sum((action.usage for action in await harness.actions(result, "model")), Usage())
    assert result.usage.input_tokens == ledger_usage.input_tokens > 10_000
