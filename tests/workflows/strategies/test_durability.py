"""Every single-agent strategy under a worker crash, continue-as-new, and each budget limit."""

import asyncio
import json
from pathlib import Path

import pytest

from perdure import Agent
from perdure.strategies import Plan
from perdure.testing import ScriptedModel, call
from tests.support import strategies
from tests.support.histories import fetch_run_histories
from tests.support.processes import wait_until
from tests.support.strategies import get_step_task, make_plan, make_script, make_step, make_tool_step
from tests.workflows.strategies import crashing_agents

AGENT_NAMES = [agent.name for agent in crashing_agents.AGENTS]
# The model call count and the ordered side effects of an uninterrupted run.
EXPECTED_OUTCOMES = {
    "chain": (12, ["part 1", "part 3"]),
    "plan": (5, ["a", "task c"]),
    "tree": (11, ["chosen"]),
    "reflexion": (6, ["once"]),
    "auto": (6, ["a", "task c"]),
}
EXPECTED_REQUEST_COUNT = sum(step_count for step_count, _ in EXPECTED_OUTCOMES.values())
BLOCKING_CALL = call("wait_if_blocked")


def record_effect_then_answer(request, label):
    return "Done." if request.results else call("record_effect", label=label)


def reply_to_step(request):
    step_task = get_step_task(request)
    if step_task == "x":
        return "Nothing to do."
    if step_task == "part 2":
        return "Done." if request.results else BLOCKING_CALL
    return record_effect_then_answer(request, step_task)


def propose_or_block(request):
    thought = strategies.propose_thought(request)
    return BLOCKING_CALL if thought == "<21>" and not request.results else thought


def generate_answer(request):
    if "Follow these steps" in request.text:
        return record_effect_then_answer(request, "chosen")
    if "Try again" in request.text:
        return [BLOCKING_CALL, call("record_effect", label="once"), "Better."][len(request.results)]
    return record_effect_then_answer(request, "once") if request.tools else "Done."


def make_script_for_all_strategies():
    return make_script(
        auto={"strategy": "plan", "reason": "It has parts."},
        split=strategies.make_subtasks(3),
        plan=make_plan(
            make_tool_step("a", "record_effect", label="a"),
            make_tool_step("b", "wait_if_blocked", "a"),
            make_step("c", "b"),
            make_step("d", "b", task="x"),
        ),
        step=reply_to_step,
        propose=propose_or_block,
        rate=lambda request: {"score": 0.9 if "<2>" in request.text else 0.5, "solved": "<21>" in request.text},
        answer=generate_answer,
    )


async def start_all_agents(client, effects_directory, **fields):
    return {
        name: await client.start(name, f"Go, {name}.", context={"effects": str(effects_directory / name)}, **fields)
        for name in AGENT_NAMES
    }


async def collect_outcomes(tasks, effects_directory):
    """Assert that all `tasks` complete, and return their outcomes in the format of `EXPECTED_OUTCOMES`."""
    outcomes = {}
    for name, task in tasks.items():
        result = await task.result()
        assert (result.status, result.reason) == ("completed", None), name
        outcomes[name] = result.usage.steps, (effects_directory / name).read_text().splitlines()
    return outcomes


async def test_each_strategy_survives_a_worker_crash_and_repeats_no_call(project):
    model = project.script_model(make_script_for_all_strategies())
    app_path = Path(crashing_agents.__file__)
    worker = await project.start_worker(app_path, BLOCK="1")
    tasks = await start_all_agents(project.client, project.directory)

    async def has_unblocked_branch_finished():
        return "2.2" in await strategies.get_step_statuses(tasks["tree"])

    await wait_until(lambda: len(project.read_lines("blocked")) == len(AGENT_NAMES))
    # A model call that is in flight at the crash is retried, which would change the request count.
    await wait_until(has_unblocked_branch_finished)
    project.kill_process(worker)
    await project.start_worker(app_path)
    assert await collect_outcomes(tasks, project.directory) == EXPECTED_OUTCOMES
    assert len(model.requests) == EXPECTED_REQUEST_COUNT


async def test_each_strategy_continues_as_new_at_every_checkpoint_and_repeats_no_call(start_harness, tmp_path):
    harness = await start_harness(crashing_agents.AGENTS, make_script_for_all_strategies())
    harness.settings.history_events = 1
    tasks = await start_all_agents(harness.client, tmp_path)
    assert await collect_outcomes(tasks, tmp_path) == EXPECTED_OUTCOMES
    assert len(harness.model.requests) == EXPECTED_REQUEST_COUNT
    for name, task in tasks.items():
        assert len(await fetch_run_histories(harness.client.temporal, task.id)) >= 4, name


async def test_the_continue_as_new_input_does_not_grow_with_step_results(start_harness):
    steps = [make_step("s0"), *(make_step(f"s{index}", f"s{index - 1}") for index in range(1, 12))]
    script = make_script(plan=make_plan(*steps), step="long" * 2500)
    harness = await start_harness(Agent("a", strategy="plan"), script, history_events=40)
    result = await harness.run("Go.")
    assert result.usage.steps == 14
    histories = await fetch_run_histories(harness.client.temporal, result.task_id)
    assert len(histories) > 2
    for history in histories:
        assert history.events[0].workflow_execution_started_event_attributes.input.ByteSize() < 8000


@pytest.mark.parametrize(
    "budget", [{"steps": 1}, {"steps": 2}, {"steps": 4}, {"tokens": 900}, {"cost_usd": 0.0009}], ids=json.dumps
)
async def test_each_strategy_stays_within_its_budget_and_names_the_exhausted_limit(start_harness, tmp_path, budget):
    with ScriptedModel(make_script_for_all_strategies()) as model:
        harness = await start_harness(crashing_agents.AGENTS, model=model.model(price=(1, 1)))
        tasks = await start_all_agents(harness.client, tmp_path, budget=budget)
        results = {name: await task.result() for name, task in tasks.items()}
    [(resource, limit)] = budget.items()
    for name, result in results.items():
        model_calls = await harness.actions(result, "model")
        totals = {
            "steps": len(model_calls),
            "tokens": sum(action.input_tokens + action.output_tokens for action in model_calls),
            "cost_usd": sum(action.cost_usd for action in model_calls),
        }
        assert totals[resource] <= limit, name
        assert (result.status, result.usage.steps) == ("exhausted", len(model_calls)), name
        assert f"{resource} ran out" in result.reason, name
        if name == "reflexion":  # None of its answers has passed the checks, so none is released.
            assert result.answer == ""
        elif resource == "steps":
            assert result.answer, name


async def test_each_strategy_ends_at_its_deadline(start_harness, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLOCK", "1")
    harness = await start_harness(crashing_agents.AGENTS, make_script_for_all_strategies())
    tasks = await start_all_agents(harness.client, tmp_path, budget={"seconds": 3})
    for result in await asyncio.gather(*(task.result() for task in tasks.values())):
        assert result.status == "exhausted"
        assert "seconds ran out" in result.reason


async def test_a_plan_continues_when_a_member_releases_the_budget_that_a_step_needs(start_harness):
    agent = Agent("a", strategy=Plan(), members=[Agent("m")], budget={"steps": 8})
    plan = make_plan(make_step("a", member="m"), make_step("b"), make_step("c", "b"), make_step("d", "c"))
    harness = await start_harness(agent, make_script(plan=plan))
    result = await harness.run("Go.")
    assert (result.status, result.usage.steps) == ("completed", 6)


async def test_a_step_interrupted_by_continue_as_new_finishes_before_replanning(start_harness):
    def answer_after_eight_calls(request):
        return "It took a while." if len(request.results) == 8 else call("order", number=len(request.results))

    plans = (
        make_plan(make_step("a"), make_tool_step("b", "broken")),
        make_plan(make_tool_step("c", "order", "a", number=1)),
    )
    agent = Agent("a", strategy=Plan(retries=0), tools=[strategies.get_order, strategies.raise_tool_error])
    harness = await start_harness(agent, make_script(plan=plans, step=answer_after_eight_calls), history_events=30)
    result = await harness.run("Go.")
    assert result.status == "completed"
    assert len(await fetch_run_histories(harness.client.temporal, result.task_id)) > 1
    assert "Finished: a (task a): It took a while." in strategies.list_requests(harness, "plan")[1].text
