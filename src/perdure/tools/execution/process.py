"""Runs a call in a subprocess, for a tool with the `process` option. `process_child.py` is the subprocess's side.

The protocol has two requests on the subprocess's stdin. Each gets its reply as lines of JSON on its stdout.

1. The pickled settings and the pickled function. The subprocess imports the tool's module, and replies `{}`.
2. One byte, which starts the call. The subprocess replies with a `file` line for each file in the result, and then with
   one of `result`, `deferred` and `tool_error`.

A reply with `error` can replace either reply. Writing to a separate pipe, or closing it, kills the subprocess.
"""

import asyncio
import base64
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from perdure.app import sandbox
from perdure.app.file import File, replace_file_placeholders
from perdure.app.pickling import pickle_value
from perdure.app.results import MAX_RESULT_CHARS, Deferred
from perdure.app.signature import unwrap_partial
from perdure.app.tool import AnyTool
from perdure.core.errors import ToolError
from perdure.core.hooks.calling import Hook, HookError
from perdure.core.utils.text import describe_error
from perdure.tools.execution.sandbox_monitor import enforce_limits

# The variables that programs need in order to start and to decode text. None of them holds a secret.
_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH")
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from perdure.tools.execution.process_child import main; main(int(sys.argv[1]))"
)
_STARTUP_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 5
_DEFAULT_MEMORY_MB = 1024
_BYTES_PER_MB = 2**20
_MAX_LINE_BYTES = 13 * MAX_RESULT_CHARS  # JSON encodes one character in up to 12 bytes
_STDERR_CHUNK_BYTES = 2**16
_STDERR_FD = 2


class ToolProcessError(Exception):
    """The tool raised an unexpected exception in its subprocess, or the subprocess exited or exceeded a limit."""

    def __init__(self, message: str, non_retryable: bool = False) -> None:
        super().__init__(message)
        self.non_retryable = non_retryable


@asynccontextmanager
async def start_tool_process(
    tool: AnyTool, bound_function: Hook, timeout: float
) -> AsyncIterator[Callable[[], Awaitable[Any]]]:
    """Start a subprocess, load the tool's code in it, and yield a function that runs `bound_function` there.

    Loading the code therefore does not count against `timeout`. The subprocess is killed when the block ends.

    Raises:
        HookError: The subprocess could not start, or could not load the tool.
    """
    tool_process = _ToolProcess(tool, timeout)
    try:
        try:
            await tool_process.load_function(bound_function)
        except Exception as error:
            raise HookError(_describe_startup_failure(tool, error)) from None
        yield tool_process.run_function
    finally:
        await tool_process.close()


class _ToolProcess:
    """The worker's side of one subprocess, which runs one attempt of one call."""

    def __init__(self, tool: AnyTool, timeout: float) -> None:
        options = tool.options
        self._tool = tool
        self._timeout = timeout
        self._memory_mb = options.memory_mb or _DEFAULT_MEMORY_MB
        self._sandbox = options.process if isinstance(options.process, sandbox.Sandbox) else None
        self._kill_read_fd, self._kill_write_fd = os.pipe()
        self._process: asyncio.subprocess.Process | None = None
        self._stderr_task: asyncio.Task[None] | None = None
        self._files_by_placeholder: dict[str, File] = {}

    async def load_function(self, bound_function: Hook) -> None:
        """Start the subprocess, and wait until it has imported the tool's module and unpickled `bound_function`."""
        sandbox_command = sandbox.build_command(self._sandbox) if self._sandbox else []
        python_command = [sys.executable, "-c", _BOOTSTRAP_CODE, str(self._kill_read_fd), *map(str, sys.path)]
        variable_names = (*_INHERITED_VARIABLES, *self._tool.options.env)
        self._process = await asyncio.create_subprocess_exec(
            *sandbox_command,
            *python_command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            # If a sandboxed process inherited the worker's stderr, it could reopen the worker's log and read it.
            stderr=asyncio.subprocess.PIPE if self._sandbox else None,
            env={name: os.environ[name] for name in variable_names if name in os.environ},
            pass_fds=[self._kill_read_fd],
            start_new_session=True,
            limit=_MAX_LINE_BYTES,
        )
        if self._process.stderr:
            self._stderr_task = asyncio.create_task(_copy_to_stderr(self._process.stderr))

        function, *_ = unwrap_partial(self._tool.function)
        module_name = function.__module__
        module_path = getattr(sys.modules.get(module_name), "__file__", None)
        max_processes = self._sandbox.max_processes if self._sandbox else None
        settings = (module_name, module_path, self._memory_mb, max_processes)
        await self._send_request(pickle_value(settings) + pickle_value(bound_function), _STARTUP_TIMEOUT_SECONDS)

    async def run_function(self) -> Any:
        """Run the loaded function, kill the subprocess, and return the function's result."""
        assert self._process
        monitor_task = None
        if self._sandbox:
            monitor_task = asyncio.create_task(
                enforce_limits(self._process.pid, self._sandbox.max_processes, self._memory_mb)
            )

        try:
            reply = await self._send_request(b".", self._timeout)
        except ToolProcessError:
            if monitor_task and monitor_task.done() and monitor_task.result():
                raise ToolProcessError(monitor_task.result()) from None
            raise
        finally:
            try:
                await self._kill_process()
            finally:
                if monitor_task:
                    monitor_task.cancel()

        if "tool_error" in reply:
            raise ToolError(reply["tool_error"])
        if "deferred" in reply:
            return Deferred(reply["deferred"])
        return replace_file_placeholders(reply["result"], self._files_by_placeholder)

    async def close(self) -> None:
        """Kill the subprocess if it is still running, and release its pipes."""
        try:
            if self._process and self._process.returncode is None:
                await self._kill_process()
        finally:
            os.close(self._kill_write_fd)
            os.close(self._kill_read_fd)
            if self._stderr_task:
                self._stderr_task.cancel()

    async def _send_request(self, request: bytes, timeout: float) -> dict[str, Any]:
        """Send `request`, collect any files in the response, and return its last line."""
        assert self._process and self._process.stdin
        async with asyncio.timeout(timeout):
            self._process.stdin.write(request)
            reply = await self._read_reply()
            while "file" in reply:
                self._add_file(reply)
                reply = await self._read_reply()
        if "error" in reply:
            raise ToolProcessError(reply["error"], reply.get("non_retryable", False))
        return reply

    async def _read_reply(self) -> dict[str, Any]:
        assert self._process and self._process.stdout
        line = await self._process.stdout.readline()
        if not line:
            raise ToolProcessError("its process was killed")
        return dict(json.loads(line))

    def _add_file(self, reply: dict[str, Any]) -> None:
        name, media_type, encoded_data = reply["file"]
        self._files_by_placeholder[reply["placeholder"]] = File(name, media_type, base64.b64decode(encoded_data))
        total_bytes = sum(len(file.data) for file in self._files_by_placeholder.values())
        if total_bytes > self._memory_mb * _BYTES_PER_MB:
            raise ToolProcessError("its files are larger than its memory_mb")

    async def _kill_process(self) -> None:
        """Tell the subprocess to kill its process group, and wait for it to exit."""
        process = self._process
        assert process and process.stdin and process.stdout
        os.write(self._kill_write_fd, b".")
        process.stdin.close()
        try:
            await asyncio.wait_for(asyncio.gather(process.stdout.read(), process.wait()), _STOP_TIMEOUT_SECONDS)
        except TimeoutError:  # A program that left the process group holds the pipes, or the subprocess is frozen.
            with suppress(ProcessLookupError):
                process.kill()


def _describe_startup_failure(tool: AnyTool, error: Exception) -> str:
    cause = str(error) if isinstance(error, ToolProcessError) else describe_error(error)
    message = (
        f"The process of {tool.name} could not start: {cause.rstrip('.')}. "
        "Its module is imported there with only the variables that the tool's `env` names."
    )
    if isinstance(tool.options.process, sandbox.Sandbox):
        message += " A sandbox also hides the files that its `read` does not name."
    return message


async def _copy_to_stderr(stream: asyncio.StreamReader) -> None:
    with open(_STDERR_FD, "wb", buffering=0, closefd=False) as worker_stderr:
        while chunk := await stream.read(_STDERR_CHUNK_BYTES):
            worker_stderr.write(chunk)
