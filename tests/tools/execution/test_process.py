"""Tools with `process=True`."""

import json
import os
import textwrap
from pathlib import Path

import psutil
import pytest

from perdure import Agent, PerdureError, tool
from perdure.app.app import App
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.timeouts import iterate_timeouts
from tests.tools.support import echo_last_message

APP_PATH = Path(__file__).with_name("isolated_app.py")


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def have_tool_and_child_exited(pid_path):
    pids = [int(pid) for pid in pid_path.read_text().split()]
    return len(pids) == 2 and all(map(has_exited, pids))


async def test_results_errors_and_undo_cross_the_process_boundary_with_only_the_declared_variables(
    start_harness, monkeypatch, tmp_path
):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("SECRET", "s3cret")
    undo_path = tmp_path / "undone"
    calls = [
        call("inspect_process", item={"price": 1.5}),
        call("raise_tool_error"),
        call("allocate_memory"),
        call("print_label", path=str(undo_path)),
    ]
    harness = await start_harness(APP_PATH, calls, "Done.")
    task = await harness.start("Go.", user="u1")
    await task.result()

    *json_results, label = harness.model.requests[1].results
    process_info, tool_error, memory_error = map(json.loads, json_results)
    assert process_info.pop("pid") != os.getpid()
    assert process_info == {"user": "u1", "price": "Decimal('1.5')", "PASSED": "yes", "SECRET": None}
    assert tool_error == {"error": "tool_error", "message": "Not today."}
    assert memory_error["error"] == "failed"
    assert "more than its 200 MB" in memory_error["message"]
    assert label == "paid"
    await task.undo()
    assert undo_path.read_text() == f"undid paid in {os.getpid()}"


async def test_a_write_that_crashes_or_times_out_is_unknown_and_its_children_are_killed(start_harness, tmp_path):
    pid_path = tmp_path / "pids"
    for seconds in iterate_timeouts():
        calls = [call(f"block_{seconds}", pid_path=str(pid_path)), call("exit_process")]
        harness = await start_harness(APP_PATH, calls)
        pending_by_tool = {pending.tool: pending for pending in await harness.pending(await harness.start("Go."), 2)}
        if pid_path.exists() and pid_path.read_text():
            break
    assert {pending.kind for pending in pending_by_tool.values()} == {"unknown_outcome"}
    assert f"within {seconds} s" in pending_by_tool[f"block_{seconds}"].text
    assert "exit code 3" in pending_by_tool["exit_process"].text
    await wait_until(lambda: have_tool_and_child_exited(pid_path))


async def test_a_process_does_not_outlive_a_killed_worker(project):
    pid_path = project.directory / "pids"
    project.script_model(call("block_600", pid_path=str(pid_path)))
    worker = await project.start_worker(APP_PATH)
    await project.client.start("a", "Go.")
    await wait_until(lambda: project.read_lines("pids"))
    assert not have_tool_and_child_exited(pid_path)
    project.kill_process(worker)
    await wait_until(lambda: have_tool_and_child_exited(pid_path))


async def test_an_import_error_in_the_process_fails_the_call_without_an_unknown_outcome(
    start_harness, monkeypatch, tmp_path
):
    monkeypatch.setenv("SECRET", "s3cret")
    source = """\
        import os
        from perdure import Agent, tool
        KEY = os.environ["SECRET"]
        @tool(process=True)
        def send_payment(): ...
        agent = Agent("a", tools=[send_payment])
    """
    app_path = tmp_path / "calendar.py"  # The standard library has this name, so the app is loaded under another.
    app_path.write_text(textwrap.dedent(source))
    harness = await start_harness(app_path, call("send_payment"), echo_last_message)
    error = json.loads((await harness.run("Go.")).answer)
    assert error["error"] == "failed"
    assert "calendar.py, line 3: KeyError: 'SECRET'" in error["message"]


def do_nothing(): ...


@pytest.mark.parametrize(
    ("declare_tool", "expected_message"),
    [
        (lambda: tool(lambda: 1, name="one", process=True), "at module level"),
        (lambda: tool(do_nothing, memory_mb=100), "add process=True"),
        (lambda: tool(do_nothing, process=True, env="HOME"), "env: Input should be a valid tuple"),
        (lambda: tool(do_nothing, process=True, effect="transactional"), "remove process=True"),
    ],
)
def test_invalid_process_options_are_rejected_when_the_app_loads(declare_tool, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        App([Agent("a", tools=[declare_tool()])])
