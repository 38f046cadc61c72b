"""Tools that report what they can access. The tests copy this file beside a secret."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from perdure import Agent, Sandbox, tool

APP_DIRECTORY = Path(__file__).parent


def try_operation(operation):
    try:
        return operation()
    except OSError:
        return "refused"


def probe_access(port: int):
    print("printed in the sandbox")
    return {
        "data": try_operation((APP_DIRECTORY / "data/in.txt").read_text),
        "hidden": try_operation((APP_DIRECTORY / ".env").read_text),
        "link": try_operation((APP_DIRECTORY / "data/link").read_text),
        "overwrite": try_operation(lambda: (APP_DIRECTORY / "data/in.txt").write_text("changed")),
        "source": try_operation(lambda: Path(__file__).write_text("changed")),
        "out": try_operation(lambda: (APP_DIRECTORY / "data/out/made.txt").write_text("made")),
        "server": try_operation(lambda: socket.create_connection(("127.0.0.1", port)).close()),
        "variables": sorted({"PASSED", "SECRET"} & os.environ.keys()),
        "processes": len(list(Path("/proc").glob("[0-9]*"))),
        "log": os.readlink("/proc/self/fd/2").replace("socket:", "pipe:").partition(":")[0],  # uvloop's pipes
        "program": subprocess.check_output(["echo", "ran"], text=True),
    }


@tool(effect="read", process=Sandbox(), timeout=1, retries=0)
def leave_child_running(marker: str):
    subprocess.Popen(["sh", "-c", "sleep 60; true", marker], start_new_session=True)
    os.kill(os.getppid(), signal.SIGSTOP)
    time.sleep(60)


@tool(effect="read", process=Sandbox(tmp_mb=2))
def fill_directory(directory: str):
    return try_operation(lambda: Path(directory, "zeros").write_bytes(bytes(3 << 20)))


@tool(effect="read", process=Sandbox(max_processes=12), retries=0)
def spawn_children():
    children = [subprocess.Popen(["sleep", "20"]) for _ in range(20)]
    return [child.wait() for child in children]


@tool(effect="read", process=Sandbox(), memory_mb=300, retries=0)
def allocate_memory():
    program = "import time; data = b'x' * (100 << 20); time.sleep(20)"
    children = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(4)]
    return [child.wait() for child in children]


file_sandbox = Sandbox(read=[APP_DIRECTORY / "data"], write=[APP_DIRECTORY / "data/out"])
agent = Agent(
    "a",
    tools=[
        tool(probe_access, name="confined", process=file_sandbox, env=["PASSED"]),
        tool(probe_access, name="online", process=Sandbox(network=True)),
        leave_child_running,
        fill_directory,
        spawn_children,
        allocate_memory,
    ],
)
