"""Budgets and quotas hold, and `usage` is accurate, when calls are interrupted and members compete."""

import asyncio
import threading

import pytest

from perdure import Agent, Budget, TaskFailed, tool
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.store.schema import model_requests
from perdure.strategies import Parallel
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent

LONG_INSTRUCTIONS = "You are expert. " + "Follow the policy. " * 1300
APP = """
    from perdure import Agent
    agent = Agent("desk", "Follow the policy. " * 1000)
"""


@tool(effect="read")
async def read_item(number: int) -> int:
    return number


@pytest.fixture
def blocking_reply():
    """A scripted reply that blocks until the test ends."""
    test_ended = threading.Event()
    yield lambda request: test_ended.wait(120) and "Too late."
    test_ended.set()


def count_tokens(usage):
    return usage.input_tokens + usage.output_tokens


def make_multi_step_script(step_count):
    """Return a script that calls `read_item` until its answer is model call number `step_count`."""

    def generate_reply(request):
        is_early = len(request.results) < step_count - 1
        return call("read_item", number=len(request.results)) if is_early and request.tools else "Found."

    return generate_reply


async def test_the_calls_of_members_that_reach_their_deadline_count_against_the_budget(start_harness, blocking_reply):
    def call_expert(request):
        return call("expert", request=f"Attempt {len(request.results)}") if request.tools else "No result."

    expert = Agent("expert", LONG_INSTRUCTIONS, budget=Budget(seconds=3))
    coordinator = make_agent("desk", tools=[expert], budget=Budget(tokens=40_000, steps=6))
    script = TeamScript(desk=call_expert, expert=blocking_reply)
    harness = await start_harness(coordinator, script)
    result = await harness.run("Research this.", agent="desk")
    assert count_tokens(result.usage) == (await harness.client.usage()).tokens
    assert 6000 * len(script.requests["expert"]) <= count_tokens(result.usage) <= 40_000


async def test_the_usage_of_a_cancelled_task_includes_its_open_call(start_harness, blocking_reply):
    harness = await start_harness(Agent("expert", LONG_INSTRUCTIONS), blocking_reply)
    task = await harness.start("Research this.")
    await wait_until(lambda: harness.model.requests)
    await task.cancel()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()
    assert count_tokens((await task.status()).usage) == (await harness.client.usage()).tokens > 6000


async def test_the_open_call_of_a_terminated_member_is_counted(start_harness, blocking_reply):
    team = make_agent(
        "team", strategy=Parallel(merge="vote"), members=[Agent("expert", LONG_INSTRUCTIONS), make_agent("other")]
    )
    script = TeamScript(expert=blocking_reply)
    harness = await start_harness(team, script)
    task = await harness.start("Research this.")
    await wait_until(lambda: script.requests["expert"])
    [member_id] = [workflow_id for workflow_id in (await task.status()).members if "expert" in workflow_id]
    await harness.client.temporal.get_workflow_handle(member_id).terminate()
    assert count_tokens((await task.result()).usage) > 6000


async def start_task_and_kill_worker(project, blocking_reply, **fields):
    """Return the task and the scripted model, after the only worker has died during the first model call."""
    model = project.script_model(blocking_reply, "Hello.")
    worker = await project.start_worker(project.write_file(APP))
    if "tenant" in fields:
        await project.client.set_quota(fields["tenant"], tokens=1_000_000)
    task = await project.client.start("desk", "Hello.", **fields)
    await wait_until(lambda: model.requests)
    project.kill_process(worker)
    return task, model


async def test_the_reservation_of_a_dead_worker_is_charged_to_the_quota_and_the_usage(project, blocking_reply):
    task, _ = await start_task_and_kill_worker(project, blocking_reply, tenant="acme")
    await project.start_worker()
    result = await task.result()
    [quota] = await project.client.quotas("acme")
    assert (result.answer, result.usage.steps) == ("Hello.", 1)
    assert quota.spent_tokens == count_tokens(result.usage) == (await project.client.usage()).tokens
    assert quota.spent_tokens > 19_000 + 4096


async def test_a_retry_after_a_worker_crash_must_fit_the_budget_that_remains_after_the_lost_call(
    project, blocking_reply
):
    task, model = await start_task_and_kill_worker(project, blocking_reply, budget=Budget(tokens=30_000))
    await project.start_worker()
    result = await task.result()
    assert (result.status, len(model.requests)) == ("exhausted", 1)
    assert 19_000 < count_tokens(result.usage) <= 30_000


async def test_a_dead_workers_call_is_charged_even_if_its_task_was_terminated(project, blocking_reply):
    task, _ = await start_task_and_kill_worker(project, blocking_reply)
    await project.temporal.get_workflow_handle(task.id).terminate()
    await project.start_worker()

    async def get_charged_tokens():
        return (await project.client.usage()).tokens

    assert 4000 < await wait_until(get_charged_tokens) < 19_000  # without a limit, the prompt's size is estimated


async def test_a_call_that_ended_leaves_no_open_request(start_harness, tmp_path):
    database_url = f"sqlite:///{tmp_path}/test.db"
    harness = await start_harness(
        make_agent("desk", tools=[read_item]), make_multi_step_script(3), database_url=database_url
    )
    await harness.run("Look.")
    async with Database.open(Settings(database_url=database_url)) as database:

        async def has_no_open_request():
            return not await database.execute(model_requests.select())

        await wait_until(has_no_open_request)
    assert len(await harness.actions(await harness.run("Look."), "model")) == 3


async def test_fifty_parallel_calls_of_an_agent_all_finish_within_a_budget_that_covers_them(start_harness):
    calls = [call("clerk", request=f"Item {number}") for number in range(50)]
    coordinator = make_agent("desk", tools=[make_agent("clerk", tools=[read_item])], budget=Budget(steps=160))
    harness = await start_harness(coordinator, TeamScript(desk=[calls, "Done."], clerk=make_multi_step_script(3)))
    result = await harness.run("Look up all items.", agent="desk")
    statuses = [action.status for action in await harness.actions(result, "tool") if action.name == "clerk"]
    assert statuses == ["succeeded"] * 50
    assert (result.status, result.usage.steps) == ("completed", 152)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("budget", [Budget(steps=12), Budget(tokens=40_000)], ids=["steps", "tokens"])
async def test_a_member_gets_the_budget_that_the_others_leave_unused(start_harness, budget, depth):
    expert = Agent("expert", "You are expert. " + "Follow the policy. " * 300, tools=[read_item])
    if depth == 2:
        expert = make_agent("department", strategy="pipeline", members=[expert])
    members = [expert, make_agent("a"), make_agent("b"), make_agent("c")]
    team = make_agent("team", strategy=Parallel(merge="vote"), members=members, budget=budget)
    harness = await start_harness(
        team, TeamScript(expert=make_multi_step_script(8), a="Found.", b="Found.", c="Found.")
    )
    result = await harness.run("Research this.", agent="team")
    assert (result.status, result.reason, result.usage.steps) == ("completed", None, 11)


async def test_a_member_never_gets_more_than_its_own_budget(start_harness):
    members = [
        make_agent("expert", tools=[read_item], budget=Budget(steps=5)),
        make_agent("a"),
        make_agent("b"),
        make_agent("c"),
    ]
    team = make_agent("team", strategy=Parallel(merge="vote"), members=members, budget=Budget(steps=12))
    script = TeamScript(expert=make_multi_step_script(8))
    harness = await start_harness(team, script)
    await harness.run("Research this.", agent="team")
    assert len(script.requests["expert"]) == 5


async def test_a_team_can_be_cancelled_while_a_member_waits_for_more_budget(start_harness):
    members = [make_agent("expert", tools=[read_item]), make_agent("asker", asks=True)]
    team = make_agent("team", strategy=Parallel(merge="vote"), members=members, budget=Budget(steps=6))
    script = TeamScript(expert=make_multi_step_script(8), asker=call("ask_person", question="Which?"))
    harness = await start_harness(team, script)
    task = await harness.start("Research this.", agent="team")
    await asyncio.gather(harness.pending(task), wait_until(lambda: len(script.requests["expert"]) == 2))
    await task.cancel()
    with pytest.raises(TaskFailed, match="cancelled"):
        await task.result()
    assert (await task.status()).usage.steps == (await harness.client.usage()).steps
