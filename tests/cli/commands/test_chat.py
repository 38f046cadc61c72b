"""`perdure show`, `chat`, `runs` and `eval` on a conversation."""

import json
import os
import pty

from perdure.testing import call
from tests.support.conversations import ANN_CONVERSATION, follow_commands, wait_for_state
from tests.support.evals import index_by_case
from tests.support.processes import wait_until

APP = """
import asyncio
from perdure import Agent, tool

@tool(approval=True)
def pay(what: str):
    open("effects", "a").write(what + "\\n")
    return "paid"

@tool(effect="read", timeout=170)
async def slow():
    await asyncio.Event().wait()

desk = Agent("desk", tools=[pay, slow])
"""


async def test_show_and_runs_have_the_queued_and_waiting_turns(project, run_cli):
    project.script_model(follow_commands)
    project.env["PERDURE_DATABASE_URL"] = f"sqlite:///{project.directory}/.perdure/perdure.db"
    await project.start_worker(project.write_file(APP))
    start_task = project.client.start
    await (await start_task("desk", "Hello.", **ANN_CONVERSATION)).result()
    waiting_task = await wait_for_state(await start_task("desk", "Do: pay me.", **ANN_CONVERSATION), "waiting")
    await wait_for_state(await start_task("desk", "Do: slow.", **ANN_CONVERSATION), "running")
    queued_task = await wait_for_state(await start_task("desk", "And then?", **ANN_CONVERSATION), "queued")

    async def has_expected_statuses():
        turns = json.loads((await run_cli("show", "c", "--json")).stdout)["turns"]
        return [entry["status"] for entry in turns] == ["completed", "waiting", "running", "queued"]

    await wait_until(has_expected_statuses)
    output = (await run_cli("show", queued_task.id, "--conversation")).stdout
    assert "> And then?" in output
    assert "Fine." in output
    assert f"perdure respond {waiting_task.id}" in output
    output = (await run_cli("show", queued_task.id)).stdout
    assert "Queued" in output
    assert "Do: slow." in output
    assert [
        entry["task_id"] for entry in json.loads((await run_cli("runs", "--state", "queued", "--json")).stdout)
    ] == [queued_task.id]
    await (await start_task("desk", "Hello.", user="bob", conversation="c")).result()
    assert "Several users or agents" in (await run_cli("show", "c")).stderr


async def test_chat_continues_with_a_pending_approval_and_a_later_chat_withdraws_it(project):
    project.script_model(follow_commands)
    options = "chat", "--app", project.write_file(APP), "--conversation", "c"
    master_fd, slave_fd = pty.openpty()
    chat = project.spawn_command(*options, stdin=slave_fd)
    os.write(master_fd, b"Do: pay me.\n")
    await wait_until(lambda: "go on talking" in chat.stderr.read_text())
    os.write(master_fd, b"a moment, please\n")
    await wait_until(lambda: "Fine." in chat.stdout.read_text())
    os.write(master_fd, b"\x04")
    assert (await project.wait_for_exit(chat)).exit_code == 0

    chat = project.spawn_command(*options, stdin=slave_fd)
    await wait_until(lambda: "Waiting for a person: Approve pay" in chat.stdout.read_text())
    os.write(master_fd, b"Stop. Do: withdraw.\n")
    await wait_until(lambda: "About 'Do: pay me.'" in chat.stderr.read_text())
    os.write(master_fd, b"\x04")
    assert (await project.wait_for_exit(chat)).exit_code == 0
    assert not project.read_lines("effects")


def reply_with_results(request):
    """`stock X` looks X up. Anything else is answered with every result so far."""
    verb, _, item = request.last.partition(" ")
    return call("stock", item=item) if verb == "stock" else f"Seen: {' '.join(request.results)}"


async def test_each_turn_of_a_case_sees_the_ones_before_and_has_its_own_expectations(run_evaluation, project):
    project.script_model(reply_with_results)
    cases = """
    - name: talk
      user: ann
      turns:
        - {goal: stock tea, tools: [stock]}
        - stock coffee
        - {goal: So, answer: "Seen: 3 6", tools: []}
        - {goal: Sure, contains: "7"}
    - {name: alone, goal: So, answer: "Seen:"}
    """
    _, report = await run_evaluation(cases, "--repeats", "2")
    assert {case["name"]: case["passed"] for case in report["cases"]} == {
        **{f"talk, turn {turn_number}": turn_number < 4 for turn_number in (1, 2, 3, 4)},
        "alone": True,
    }
    for invalid_cases, expected_error in {
        "- turns: []": "1 to 500 turns",
        "- {turns: [Hi], contains: x}": "Move it into one",
    }.items():
        assert expected_error in (await run_evaluation(invalid_cases))[0].stderr


async def test_a_recorded_conversation_is_a_case(run_evaluation, run_cli, project):
    project.script_model(
        lambda request: {"reason": "Same.", "meets": True} if request.purpose else reply_with_results(request)
    )
    for goal in ("stock tea", "So?"):
        command_result = await run_cli(
            "run", goal, "--app", "shop.py", "--user", "ann", "--conversation", "c", "--json"
        )
    project.write_file((project.directory / "shop.py").read_text().replace("len(item)", "0"), "emptied.py")
    command_result, report = await run_evaluation(
        None, "--run", json.loads(command_result.stdout)["task_id"], "--conversation", "--app", "emptied.py"
    )
    assert command_result.exit_code == 0
    assert list(index_by_case(report, "answer").values()) == ["Seen: 3"] * 2
    assert (await run_cli("eval", "--run", "c", "--app", "shop.py", "--save-cases", "saved.yaml")).exit_code == 0
    command_result, report = await run_evaluation(None, "saved.yaml", "--app", "emptied.py")
    assert command_result.exit_code == 0
    assert index_by_case(report, "answer") == {"c, turn 1": "Seen: 3", "c, turn 2": "Seen: 3"}


async def test_commands_apply_custom_masking_and_do_not_truncate_a_pending_call(project, run_cli):
    project.script_model(follow_commands)
    project.env["PERDURE_DATABASE_URL"] = f"sqlite:///{project.directory}/.perdure/perdure.db"
    masking_source = (
        'from perdure import Masking\ndesk = Agent("desk", tools=[pay], masking=Masking({"patient id": r"PT-\\d{6}"}))'
    )
    await project.start_worker(project.write_file(APP + masking_source))
    task = await wait_for_state(
        await project.client.start("desk", f"Do: pay PT-123456 {'x' * 1200} to-Eve.", **ANN_CONVERSATION), "waiting"
    )
    assert (await task.status()).pending[0].text.startswith("Part of this is hidden")
    for command in (["runs"], ["show", task.id, "--full"], ["show", "c"], ["audit"]):
        for format_options in ([], ["--json"]):
            output = (await run_cli(*command, *format_options)).stdout
            assert "PT-123456" not in output, command
            assert "[patient id]" in output, command
    assert "PT-123456" not in (await run_cli("show", task.id, "--html")).stdout
    output = (await run_cli("show", task.id)).stdout
    assert output.index("see it whole with: perdure watch") < output.rindex("to-Eve") < output.index("perdure respond")
