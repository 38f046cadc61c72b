"""`perdure run` and `perdure dev`."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from perdure import Client
from perdure.core.settings import Settings
from perdure.services.local_servers.processes import find_free_ports, is_port_free
from perdure.services.local_servers.temporal import find_running_server
from perdure.testing import call
from tests.support.commands import assert_refused
from tests.support.processes import wait_until


def reply_with_order(request):
    return request.results[0] if request.results else call("get_order", order_id=request.last[-10:])


async def wait_for_pending_ids(process):
    """Return the task id and the pending request's id that `perdure run` prints."""
    return (await wait_until(lambda: re.search(r"perdure respond (\S+) (\S+) ", process.stdout.read_text()))).groups()


async def test_run_prints_the_steps_the_answer_and_the_show_command(project, run_cli):
    project.script_model(reply_with_order)
    command_result = await run_cli("run", "Where is ORD-123456")
    steps = [line for line in command_result.stdout.splitlines() if re.match(r" +\d", line)]
    assert command_result.exit_code == 0
    assert command_result.stderr == ""
    assert len(steps) == 3
    assert 'get_order(order_id="ORD-123456") → ORD-123456 is in Rotterdam' in steps[1]
    assert (
        "\nORD-123456 is in Rotterdam and arrives on Thursday.\n\nCompleted: 2 steps, 1 tool call"
        in command_result.stdout
    )
    show_result = await run_cli(*shlex.split(command_result.stdout.split("See it again: perdure ")[1]))
    assert set(steps) < set(show_result.stdout.splitlines())


async def test_an_unfinished_task_exits_with_3(project, run_cli):
    project.script_model(call("get_order", order_id="ORD-123456"), "So far, Rotterdam.")
    app = project.write_file("""
        from perdure import Agent, Budget
        from perdure.demo import get_order
        desk = Agent(name="desk", tools=[get_order], budget=Budget(steps=2))""")
    command_result = await run_cli("run", "Where?", "--app", app, "--json")
    assert command_result.exit_code == 3
    assert json.loads(command_result.stdout)["status"] == "exhausted"


async def test_two_runs_at_once_share_a_server_that_they_start_and_stop(project):
    barrier = threading.Barrier(2, timeout=120)

    def reply_after_barrier(request):
        barrier.wait()
        return reply_with_order(request)

    project.script_model(reply_after_barrier)
    orders = ["ORD-123456", "ORD-654321"]
    runs = await asyncio.gather(
        *(project.run_command("run", order, "--json", TEMPORAL_ADDRESS=None) for order in orders)
    )
    assert [
        (command_result.exit_code, json.loads(command_result.stdout)["answer"][:10]) for command_result in runs
    ] == [(0, order) for order in orders]
    assert (
        len({re.search(r"http://127.0.0.1:(\d+)/namespaces", command_result.stderr)[1] for command_result in runs}) == 1
    )
    assert find_running_server(Settings(home=project.directory / ".perdure")) is None


async def test_sigint_prints_the_resume_command_and_the_task_survives_a_server_restart(project, shop, run_cli):
    model = project.script_model(call("refund", amount=140), "Refunded.")
    project.env["TEMPORAL_ADDRESS"] = None
    process = project.spawn_command("run", "Refund me", "--app", shop)
    task, pending = await wait_for_pending_ids(process)
    process.send_signal(signal.SIGINT)
    command_result = await project.wait_for_exit(process)
    assert command_result.exit_code == 130
    assert "Traceback" not in command_result.stderr
    assert f"perdure run --resume {task}" in command_result.stderr

    assert "perdure run --resume" in (await run_cli("respond", task, pending, "approve", "--by", "ana")).stdout
    resume_result = await run_cli("run", "--resume", task, "--json")
    assert resume_result.exit_code == 0
    assert json.loads(resume_result.stdout)["answer"] == "Refunded."
    assert project.read_lines("effects") == ["refunded 140"]
    assert len(model.requests) == 2


async def test_a_run_that_was_killed_can_be_cancelled(project, shop, run_cli):
    project.script_model(call("refund", amount=140))
    process = project.spawn_command("run", "Refund me", "--app", shop)
    task, _ = await wait_for_pending_ids(process)
    project.kill_process(process)
    assert f"Cancelled {task}" in (await run_cli("cancel", task)).stdout
    output = json.loads((await run_cli("show", task, "--json")).stdout)
    assert output["status"] == "cancelled"
    assert output["pending"] == []
    assert project.read_lines("effects") == []


async def test_the_terminal_prompt_repeats_until_the_decision_is_valid(project, shop, run_cli):
    project.script_model(call("refund", amount=140), "Refunded.")
    master_fd, slave_fd = os.openpty()
    with open(master_fd, "wb", buffering=0) as terminal_input, open(slave_fd) as stdin:
        process = project.spawn_command("run", "Refund me", "--app", shop, stdin=stdin, LOGNAME="ana")
        for count, input_line in enumerate([b"perhaps\n", b"y it was broken\n"], 1):
            await wait_until(lambda count=count: process.stdout.read_text().count("approve or reject") == count)
            assert project.read_lines("effects") == []
            terminal_input.write(input_line)
        command_result = await project.wait_for_exit(process)
    assert command_result.exit_code == 0
    assert project.read_lines("effects") == ["refunded 140"]
    assert command_result.stdout.count("approve or reject") == 2
    assert re.search(r"approve \(it was broken\).*by ana", command_result.stdout)


async def test_dev_serves_an_app_that_other_commands_and_clients_find(project, run_cli):
    project.script_model(reply_with_order)
    port, ui_port = find_free_ports(2)
    project.env["TEMPORAL_ADDRESS"] = None
    process = project.spawn_command("dev", "--port", port, "--ui-port", ui_port)
    await wait_until(lambda: "temporal workflow execute" in process.stdout.read_text())
    assert f"http://127.0.0.1:{ui_port}" in process.stdout.read_text()
    assert find_running_server(project.client.settings).port == port

    task = await (await Client.connect(task_queue=project.task_queue)).start(None, "ORD-654321")
    assert "delivered to a neighbour" in (await run_cli("watch", task.id)).stdout
    assert_refused(await run_cli("dev", "--port", port, PERDURE_HOME="other"), f"Port {port} is in use")
    process.send_signal(signal.SIGINT)
    assert (await project.wait_for_exit(process)).exit_code == 0
    assert is_port_free(ui_port)


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [
        ([], {"pydantic", "sqlalchemy", "structlog", "temporalio"}),
        (["audit"], {"numpy", "pydantic_ai", "temporalio.client"}),
        (["respond"], {"pydantic_ai", "qdrant_client", "alembic"}),
        (["run"], {"pydantic_ai"}),
    ],
)
def test_a_command_does_not_import_unneeded_slow_modules(command, forbidden_modules):
    help_call = f"perdure.cli.create_cli()({[*command, '--help']})"
    script = (
        f"import gc, sys, perdure.cli; gc.disable(); {help_call}; print(*sys.modules, file=sys.stderr); gc.freeze()"
    )
    command_result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert forbidden_modules & set(command_result.stderr.split()) == set()


async def test_app_output_goes_to_stderr_with_json_and_a_notice_is_printed_once(project):
    app = project.write_file('''
        from perdure import Agent, tool
        print("loading")

        @tool(effect="read")
        def look() -> str:
            """Look."""
            print("looking")
            return "Seen"

        agent = Agent("a", tools=[look], knowledge="hadnbook")
    ''')
    project.script_model(call("look"), "Done.")
    command_result = await project.run_command("run", "Look.", "--app", app, "--json")
    assert json.loads(command_result.stdout)["answer"] == "Done."
    assert [
        command_result.stderr.count(text) for text in ("loading\n", "looking\n", "'hadnbook' has no documents")
    ] == [1, 1, 1]
