"""Running the `perdure` command in the test's own process, and Temporal's CLI."""

import asyncio
import sys

import pytest
import structlog.testing

from perdure import cli
from perdure.cli import event_loop
from perdure.core.settings import Settings
from perdure.services.local_servers.programs import ensure_program
from tests.support.processes import CommandResult


@pytest.fixture
async def run_cli(project, monkeypatch, capsys):
    """`await run_cli("runs")`: the command in `project`, but in this process, which saves its start-up."""
    loop = asyncio.get_running_loop()
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(
        event_loop, "run_command", lambda coroutine, **_: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    )

    def call_main(arguments):
        with pytest.raises(SystemExit) as exit_info:
            cli.main([str(argument) for argument in arguments])
        return exit_info.value.code or 0

    async def run_command(*arguments, **env):
        with monkeypatch.context() as patch:
            for name, value in {**project.env, **env}.items():
                patch.delenv(name, raising=False) if value is None else patch.setenv(name, str(value))
            capsys.readouterr()
            return CommandResult(await asyncio.to_thread(call_main, arguments), *capsys.readouterr())

    with structlog.testing.capture_logs():
        yield run_command


def assert_refused(result, *expected_texts):
    """Assert that a command failed with a one-line error that contains each of `expected_texts`."""
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1), result
    assert result.stderr.startswith("Error: ")
    assert [text for text in expected_texts if text not in result.stderr] == [], result.stderr


@pytest.fixture
async def temporal_cli(temporal):
    executable = await ensure_program("temporal", "temporalio-cli", Settings.load().cache)

    async def run_workflow_command(*arguments):
        pipe = asyncio.subprocess.PIPE
        command = [executable, "workflow", *arguments, "--address", temporal.address, "--output", "json"]
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        stdout, stderr = await process.communicate()
        return CommandResult(process.returncode, stdout.decode(), stderr.decode())

    return run_workflow_command
