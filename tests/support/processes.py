"""Running the `perdure` command, and waiting on state."""

import asyncio
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.reduction import DupFd

import temporalio.client

from perdure import Client
from perdure.core.settings import Settings
from perdure.testing import ScriptedModel

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


async def wait_until(condition, timeout_seconds=240):
    """Wait for a function, sync or async, to return something true, and return that."""
    delay_seconds = 0.01
    async with asyncio.timeout(timeout_seconds):
        while True:
            is_async = inspect.isawaitable(value := condition())
            if value := await value if is_async else value:
                return value
            await asyncio.sleep(delay_seconds := min(delay_seconds * 1.5, 0.3 if is_async else 0.02))


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


class ForkedProcess(FORK_CONTEXT.Process):
    """`perdure …` in a process of its own that has its imports done, which saves seconds. It acts like a `Popen`."""

    returncode = property(lambda self: self.exitcode)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()

    def send_signal(self, signal_number):
        if self.exitcode is None:
            os.kill(self.pid, signal_number)


def _run_forked_command(arguments, directory, variables, stdin, *outputs):
    os.setsid()  # when the shell that began the tests exits, the kernel thaws and hangs up on what is frozen in its job
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    if stdin:
        os.dup2(stdin.detach(), 0)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    from perdure import cli

    cli.main(arguments)


class Project:
    def __init__(self, directory, address, settings, *, forks=False):
        self.directory = directory
        self.address = address
        self._forks = forks
        self.task_queue = f"test-{uuid.uuid4().hex}"
        self.env = {f"PERDURE_{name.upper()}": str(value) for name, value in settings.items()}
        self.env |= {"TEMPORAL_ADDRESS": address, "PERDURE_TASK_QUEUE": self.task_queue}
        self.sqlite_url = f"sqlite:///{directory / '.perdure' / 'perdure.db'}"  # what commands use when none is named
        self._stack = ExitStack()

    async def __aenter__(self):
        self.temporal = await temporalio.client.Client.connect(self.address)
        return self

    async def __aexit__(self, *_):
        self._stack.close()

    @property
    def client(self):
        settings = Settings(home=self.directory / ".perdure", database_url=self.env.get("PERDURE_DATABASE_URL"))
        return Client(self.temporal, task_queue=self.task_queue, settings=settings)

    def script_model(self, *replies):
        model = self._stack.enter_context(ScriptedModel(*replies))
        self.env |= model.env
        return model

    def write_file(self, source, name="app.py"):
        (self.directory / name).write_text(textwrap.dedent(source))
        return name

    def read_lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def spawn_command(self, *arguments, stdin=subprocess.DEVNULL, **env):
        """Start `perdure …`. `process.stdout` and `process.stderr` are file paths. None in `env` unsets a variable."""
        name = uuid.uuid4().hex[:6]
        stdout_path = self.directory / f"{name}.out"
        stderr_path = self.directory / f"{name}.err"
        variables = {name: value for name, value in {**os.environ, **self.env, **env}.items() if value is not None}
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            arguments = list(map(str, arguments))
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            if self._forks and "PYTHONPATH" not in env:
                stdin_descriptor = (
                    None if stdin is subprocess.DEVNULL else DupFd(stdin if isinstance(stdin, int) else stdin.fileno())
                )
                process = ForkedProcess(
                    target=_run_forked_command,
                    args=(arguments, self.directory, variables, stdin_descriptor, stdout_path, stderr_path),
                )
                process.start()
            else:
                command = [sys.executable, "-m", "perdure", *arguments]
                process = subprocess.Popen(command, cwd=self.directory, env=variables, **streams)
        process.stdout = stdout_path
        process.stderr = stderr_path
        self._stack.callback(self.kill_process, process)
        return process

    async def run_command(self, *arguments, **env):
        return await self.wait_for_exit(self.spawn_command(*arguments, **env))

    async def wait_for_exit(self, process):
        await wait_until(lambda: process.poll() is not None)
        return CommandResult(process.returncode, process.stdout.read_text(), process.stderr.read_text())

    async def start_worker(self, app="app.py", *arguments, **env):
        env.setdefault("PERDURE_DATABASE_URL", self.env.get("PERDURE_DATABASE_URL", self.sqlite_url))
        process = self.spawn_command("worker", app, *arguments, **env)
        await wait_until(lambda: "worker running" in process.stderr.read_text() or process.poll() is not None)
        assert "worker running" in process.stderr.read_text(), process.stderr.read_text()
        return process

    @staticmethod
    def kill_process(process):
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
        process.wait()
