"""A reset task repeats the first run's path, although its parallel branches finish in another order.

Each test delays one branch in the first run, and another in the rerun.
"""

import pytest
from temporalio import activity

from perdure import Agent, Reflection, TaskFailed, tool
from perdure.activities import model as model_activities
from perdure.store.schema import branch_decisions
from perdure.strategies import Parallel, Plan, Tree
from perdure.testing import Raw, call
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.strategies import (
    INSIGHT,
    call_then_answer,
    get_order,
    get_step_task,
    list_requests,
    make_plan,
    make_script,
    make_step,
    make_tool_step,
    propose_thought,
    raise_tool_error,
)


class BranchDelay:
    """Delays the first model call whose "AGENT/PATH" starts with `prefix`, until its tree has nothing else to run."""

    def __init__(self):
        self.prefix = None
        self.delay_count = 0

    async def delay_if_matching(self, runtime, request):
        record = (await runtime.get_task(request.task)).record
        if not self.prefix or not f"{record.agent}/{request.path}".startswith(self.prefix):
            return
        self.prefix = None
        self.delay_count += 1
        client = activity.client()

        async def is_only_pending_work():
            return await count_pending_work(client, record.root_id) == 1

        await wait_until(is_only_pending_work)


async def count_pending_work(client, workflow_id):
    description = (await client.get_workflow_handle(workflow_id).describe()).raw_description
    count = len(description.pending_activities) + description.HasField("pending_workflow_task")
    for child in description.pending_children:
        has_started = bool(child.workflow_id and child.run_id)
        count += await count_pending_work(client, child.workflow_id) if has_started else 1
    return count


@pytest.fixture
def branch_delay(monkeypatch):
    branch_delay = BranchDelay()
    call_model = model_activities.call_model

    async def call_model_after_delay(runtime, request):
        await branch_delay.delay_if_matching(runtime, request)
        return await call_model(runtime, request)

    monkeypatch.setattr(model_activities, "call_model", call_model_after_delay)
    return branch_delay


async def run_and_reset(harness, branch_delay, first_prefix, second_prefix):
    """Assert that the rerun makes no model call and has the first run's result, which is returned."""
    branch_delay.prefix = first_prefix
    task = await harness.start("Solve it.")
    result = await task.result()
    await task.settled()
    request_count = len(harness.model.requests)
    branch_delay.prefix = second_prefix
    await reset_workflow_to_start(harness.client.temporal, task.id)
    rerun_result = await task.result()
    await task.settled()
    assert branch_delay.delay_count == 2
    assert len(harness.model.requests) == request_count
    assert rerun_result == result
    return result


def read_while_tool_is_offered(request):
    """Look up a different order in each step, and answer once the tool is no longer offered."""
    return call("order", number=len(request.results)) if request.tools else "Enough."


def propose_after_reading(request):
    return (
        read_while_tool_is_offered(request) if request.tools and len(request.results) < 4 else propose_thought(request)
    )


@pytest.mark.parametrize("budget", [{"steps": 14}, {"steps": 100, "tokens": 4000}], ids=["steps", "tokens"])
async def test_a_tree_that_spent_its_budget_makes_no_call_in_a_rerun(start_harness, branch_delay, budget):
    agent = Agent("a", strategy="tree", tools=[get_order], budget=budget)
    harness = await start_harness(
        agent, make_script(propose=propose_after_reading, rate={"score": 0.6, "solved": False})
    )
    result = await run_and_reset(harness, branch_delay, "a/t1-", "a/t3-")
    assert "budget" in result.reason


async def test_a_plan_that_spent_its_budget_makes_no_call_in_a_rerun(start_harness, branch_delay):
    agent = Agent("a", strategy="plan", tools=[get_order], budget={"steps": 10})
    harness = await start_harness(
        agent, make_script(plan=make_plan(make_step("x"), make_step("y")), step=read_while_tool_is_offered)
    )
    result = await run_and_reset(harness, branch_delay, "a/1-x.", "a/1-y.")
    assert result.usage.steps == 10


async def test_members_that_spent_their_teams_budget_make_no_call_in_a_rerun(start_harness, branch_delay):
    """`third` and `fourth` wait for a budget share, whose size depends on whether `quick` or `greedy` has finished."""
    members = [Agent("quick"), *(Agent(name, tools=[get_order]) for name in ("greedy", "third", "fourth"))]
    team = Agent("team", strategy=Parallel(merge="vote", concurrency=2), members=members, budget={"steps": 16})
    harness = await start_harness(team, read_while_tool_is_offered)
    result = await run_and_reset(harness, branch_delay, "quick/", "greedy/")
    assert result.usage.steps == 16


async def test_a_rerun_scores_the_same_one_of_two_equal_thoughts(start_harness, branch_delay):
    agent = Agent("a", strategy=Tree(branches=2))
    harness = await start_harness(agent, make_script(propose="<1>", rate={"score": 1, "solved": True}))
    await run_and_reset(harness, branch_delay, "a/t1-", "a/t2-")
    assert len(list_requests(harness, "rate")) == 1


async def test_a_rerun_does_not_start_a_step_that_a_failure_had_stopped(start_harness, branch_delay):
    payments = []
    payment_tool = tool(lambda: payments.append("paid"), name="pay")
    plan = make_plan(
        make_step("check", criterion="It passes."), make_step("prepare"), make_tool_step("payment", "pay", "prepare")
    )
    agent = Agent("a", strategy=Plan(replans=0, retries=0), tools=[payment_tool])
    harness = await start_harness(agent, make_script(plan=plan, verify={"reason": "It fails.", "met": False}))
    await run_and_reset(harness, branch_delay, "a/1-prepare.", "a/1-check.")
    assert payments == []


async def test_a_rerun_reflects_in_the_same_branch(start_harness, branch_delay):
    reflection = Reflection(on=["failure"], per_task=1, lessons=0)
    agent = Agent("a", strategy="plan", tools=[raise_tool_error], reflection=reflection, budget={"steps": 30})
    review = dict.fromkeys(("goal", "decisions", "process", "tools", "quality"), "Fine.") | INSIGHT
    harness = await start_harness(
        agent,
        make_script(plan=make_plan(make_step("x"), make_step("y")), step=call_then_answer("broken"), review=review),
    )
    await run_and_reset(harness, branch_delay, "a/1-x.", "a/1-y.")
    assert len(list_requests(harness, "reflect")) == 1


async def test_a_rerun_of_a_failed_task_stays_within_its_budget(start_harness, branch_delay):
    """The first run fails in `y`, after `x` has spent five steps. In the rerun, `y` goes first."""
    provider_errors = [Raw({"error": {"message": "no"}}, 400)]

    def reply_to_step(request):
        if get_step_task(request) == "task x":
            return read_while_tool_is_offered(request) if len(request.results) < 4 else "Done."
        return provider_errors.pop() if provider_errors else read_while_tool_is_offered(request)

    agent = Agent("a", strategy="plan", tools=[get_order], budget={"steps": 10})
    harness = await start_harness(
        agent, make_script(plan=make_plan(make_step("x"), make_step("y")), step=reply_to_step)
    )
    branch_delay.prefix = "a/1-y."
    task = await harness.start("Solve it.")
    with pytest.raises(TaskFailed):
        await task.result()
    branch_delay.prefix = "a/1-x."
    await reset_workflow_to_start(harness.client.temporal, task.id)
    result = await task.result()
    replies = [action for action in await harness.actions(task, "model") if action.status == "succeeded"]
    assert len(replies) == 10
    assert result.usage.steps == 10
    assert result.answer == "Done."


async def test_forgetting_a_user_deletes_their_branch_decisions(start_harness):
    agent = Agent("a", strategy=Tree(branches=1))
    harness = await start_harness(agent, make_script(propose="<1>", rate={"score": 1, "solved": True}))
    database = harness.plugin.runtime.database
    await harness.run("Solve it.", user="ann")
    assert len(await database.execute(branch_decisions.select())) == 1
    await harness.client.forget("ann")
    assert await database.execute(branch_decisions.select()) == []
