"""`Sandbox`, on the real bubblewrap, with the test's own files and server."""

import json
import os
import shutil
import socket
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from perdure import Agent, PerdureError, Sandbox, tool
from perdure.app.app import App
from perdure.app.loading import yaml_app
from perdure.core.settings import Settings
from perdure.services.local_servers.programs import ensure_program
from perdure.testing import call
from tests.support.processes import wait_until
from tests.support.strategies import get_order

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux"), pytest.mark.server]


@pytest.fixture(autouse=True)
async def _install_bubblewrap(monkeypatch):
    bwrap_path = await ensure_program("bwrap", "bubblewrap", Settings.load().cache)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{bwrap_path.parent}")


def has_process_with_argument(argument):
    return any(argument in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


async def test_a_tool_accesses_only_declared_resources_and_leaves_no_process_running(
    start_harness, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("SECRET", "s3cret")
    (tmp_path / "data/out").mkdir(parents=True)
    (tmp_path / "data/in.txt").write_text("given")
    (tmp_path / ".env").write_text("s3cret")
    (tmp_path / "data/link").symlink_to(tmp_path / ".env")
    app_path = shutil.copy(Path(__file__).with_name("sandboxed_app.py"), tmp_path)
    marker = uuid.uuid4().hex
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        calls = [call("confined", port=port), call("online", port=port), call("leave_child_running", marker=marker)]
        harness = await start_harness(app_path, calls, "Done.")
        await harness.run("Go.")
    confined_access, online_access, timeout_error = map(json.loads, harness.model.requests[1].results)
    denied_access = dict.fromkeys(("hidden", "link", "overwrite", "source"), "refused")
    common_access = denied_access | {"processes": 3, "log": "pipe", "program": "ran\n"}
    assert confined_access == common_access | {"data": "given", "out": 4, "server": "refused", "variables": ["PASSED"]}
    assert online_access == common_access | {"data": "refused", "out": "refused", "server": None, "variables": []}
    assert [(tmp_path / name).read_text() for name in ("data/in.txt", "data/out/made.txt")] == ["given", "made"]
    assert "printed in the sandbox" in capfd.readouterr().err
    assert "no result within 1 s" in timeout_error["message"]
    await wait_until(lambda: not has_process_with_argument(marker), 20)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("missing", "bubblewrap is not installed"), ("forbidden", "No permissions"), ("no directory", "nowhere")],
)
async def test_a_worker_that_cannot_create_a_sandbox_does_not_start(monkeypatch, tmp_path, fault, cause):
    if fault != "no directory":
        monkeypatch.setenv("PATH", str(tmp_path))
    if fault == "forbidden":
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    app = App([Agent("a", tools=[tool(get_order, process=Sandbox(read=[tmp_path / "nowhere"]))])])
    with pytest.raises(PerdureError, match=f"sandbox of tool 'order' cannot start: .*{cause}"):
        async with app.run_lifespan():
            pass


async def test_only_the_workers_of_a_tools_own_queue_need_its_sandbox(project):
    project.script_model("Done.")
    project.write_file("""
        from perdure import Agent, Sandbox, tool

        @tool(task_queue="confined", process=Sandbox(read=["nowhere"]))
        def read_data(): ...

        a = Agent("a", tools=[read_data])
    """)
    await project.start_worker()
    command_result = await project.run_command(
        "worker", "app.py", "--task-queue", "confined", PERDURE_DATABASE_URL=project.sqlite_url
    )
    assert command_result.exit_code == 1
    assert "sandbox of tool 'read_data' cannot start" in command_result.stderr
    assert "Traceback" not in command_result.stderr


def test_paths_in_a_yaml_app_are_relative_to_its_file(tmp_path):
    tools = "[{tool: 'tests.support.strategies:get_order', process: {read: [data], network: true}}]"
    (tmp_path / "app.yaml").write_text(f"agents:\n  - name: a\n    tools: {tools}")
    [sandboxed_tool] = yaml_app.load_yaml_app(tmp_path / "app.yaml").agents["a"].function_tools
    assert sandboxed_tool.options.process == Sandbox(network=True, read=[tmp_path / "data"])


async def test_a_sandbox_limits_its_temporary_files_processes_and_total_memory(start_harness, tmp_path):
    (tmp_path / "data/out").mkdir(parents=True)
    app_path = shutil.copy(Path(__file__).with_name("sandboxed_app.py"), tmp_path / "limited_app.py")
    fill_calls = [call("fill_directory", directory=directory) for directory in ("/tmp", "/dev/shm", "/dev")]
    harness = await start_harness(app_path, [*fill_calls, call("spawn_children"), call("allocate_memory")], "Done.")
    await harness.run("Go.")
    *fill_results, spawn_result, allocation_result = harness.model.requests[1].results
    assert fill_results == ["refused"] * 3
    assert ("max_processes=12" if os.getuid() == 0 else "BlockingIOError") in spawn_result
    assert "memory_mb=300" in allocation_result
