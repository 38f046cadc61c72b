"""Every team strategy under a worker crash, with the workers and commands in separate processes."""

import asyncio
import json
from collections import Counter
from pathlib import Path

from perdure.testing import call
from tests.support.processes import wait_until

APP_PATH = Path(__file__).with_name("crashing_teams.py")
TEAM_NAMES = ["pipeline", "parallel", "supervisor", "router", "graph"]


def generate_reply(request):
    instructions = request.messages[0]["content"]  # a member's instructions are its name
    if request.tools:
        blocking_calls = [call("wait_if_blocked")] if instructions == "slow" else []
        return [call("record_effect", member=instructions), *blocking_calls, "Done."][len(request.results)]
    if "assignments" not in instructions:
        return "Done."
    assignees = [] if len(request.messages) > 2 else ["quick", "slow"]
    return {"assignments": [{"id": name, "member": name, "task": "Work."} for name in assignees]}


def is_final_request_of_quick_member(request):
    return bool(request.tools and request.results and "quick" in request.messages[0]["content"])


async def test_each_team_survives_a_worker_crash_during_delegation_and_runs_no_member_twice(project):
    model = project.script_model(generate_reply)
    worker = await project.start_worker(APP_PATH, BLOCK="1")
    tasks = [await project.client.start(name, "Go.") for name in TEAM_NAMES]
    await wait_until(lambda: len(project.read_lines("blocked")) == len(TEAM_NAMES))
    await wait_until(lambda: sum(map(is_final_request_of_quick_member, model.requests)) == len(TEAM_NAMES))
    project.kill_process(worker)
    await project.start_worker(APP_PATH)

    results = await asyncio.gather(*(task.result() for task in tasks))
    assert [result.status for result in results] == ["completed"] * len(TEAM_NAMES)
    assert [result.usage.steps for result in results] == [5, 5, 8, 6, 5]
    expected_effects = {f"{task.id} {name}": 1 for task in tasks for name in ("quick", "slow")}
    assert Counter(project.read_lines("effects")) == expected_effects

    # The commands report the recovered task tree, and count only the live worker.
    output = (await project.run_command("show", tasks[0].id)).stdout
    assert output.index("quick") < output.index(f"{tasks[0].id}/quick-") < output.index(f"{tasks[0].id}/slow-")
    assert (await project.run_command("agents", "disable", "slow")).exit_code == 0
    agents = {agent["name"]: agent for agent in json.loads((await project.run_command("agents", "--json")).stdout)}
    assert agents["slow"]["tools"] == ["record_effect", "wait_if_blocked"]
    assert (agents["slow"]["workers"], agents["slow"]["enabled"]) == (1, False)
    assert (agents["router"]["members"], agents["router"]["enabled"]) == (["quick", "slow"], True)
