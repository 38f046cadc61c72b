"""The entry point of a tool's subprocess. `process.py` is the worker's side, and describes the protocol.

The subprocess first forks. The child runs the tool. The parent runs no user code, so it can always kill the child and
every process that the child has started. It does so when the worker tells it to, or when the worker dies.
"""

import asyncio
import base64
import inspect
import json
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from perdure.app.file import File
from perdure.app.results import Deferred, serialize_result
from perdure.core.errors import ToolError
from perdure.core.hooks.calling import describe_user_error
from perdure.core.utils.module_loader import import_under_name
from perdure.core.utils.text import describe_error

_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2
_BYTES_PER_MB = 2**20


def main(kill_fd: int) -> None:
    """Serve one call, and kill the process group when the call ends or `kill_fd` becomes readable."""
    # Move the protocol to new descriptors. The tool gets an empty stdin, and its output goes to the worker's log.
    request_stream = os.fdopen(os.dup(_STDIN_FD), "rb")
    reply_fd = os.dup(_STDOUT_FD)
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)

    child_pid = os.fork()
    if child_pid == 0:
        try:
            _serve_call(request_stream, reply_fd)
        finally:
            os._exit(0)

    def kill_child_on_request() -> None:
        os.read(kill_fd, 1)  # This also returns when the worker dies, which closes the pipe.
        os.kill(child_pid, signal.SIGKILL)

    threading.Thread(target=kill_child_on_request, daemon=True).start()
    try:
        _, wait_status = os.waitpid(child_pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        exit_reason = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
        # The worker reads this line only if the child has not replied.
        _send_reply(reply_fd, error=f"its process ended with {exit_reason}")
    finally:
        os.killpg(0, signal.SIGKILL)


def _serve_call(request_stream: BinaryIO, reply_fd: int) -> None:
    """Load the tool's function, apply the resource limits, and run the function when the worker requests it."""
    module_name, module_path, memory_mb, max_processes = pickle.load(request_stream)
    try:
        import_under_name(module_name, module_path)
        bound_function = pickle.load(request_stream)
        memory_bytes = memory_mb * _BYTES_PER_MB
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        if max_processes:
            _limit_sandbox(max_processes)
    except BaseException as error:
        _send_reply(reply_fd, error=describe_user_error(error))
        return
    _send_reply(reply_fd)

    if not request_stream.read(1):  # The worker closed stdin without starting the call.
        return
    try:
        _run_and_send_result(bound_function, reply_fd)
    except ToolError as error:
        _send_reply(reply_fd, tool_error=str(error))
    except MemoryError:
        _send_reply(reply_fd, error=f"it needed more than its {memory_mb} MB of memory")
    except BaseException as error:
        traceback.print_exc()
        _send_reply(reply_fd, error=describe_error(error), non_retryable=bool(getattr(error, "non_retryable", False)))


def _run_and_send_result(bound_function: Callable[[], Any], reply_fd: int) -> None:
    result = bound_function()
    if inspect.iscoroutine(result):
        result = asyncio.run(result)

    files_by_placeholder: dict[str, File] = {}
    output = serialize_result(result, files_by_placeholder)
    for placeholder, file in files_by_placeholder.items():  # one line each, because the worker limits a line's length
        encoded_data = base64.b64encode(file.data).decode()
        _send_reply(reply_fd, placeholder=placeholder, file=[file.name, file.media_type, encoded_data])

    if isinstance(output, Deferred):
        _send_reply(reply_fd, deferred=output.reference)
    else:
        _send_reply(reply_fd, result=output)


def _send_reply(reply_fd: int, **fields: Any) -> None:
    sys.stdout.flush()  # The worker may kill this process as soon as it has the reply.
    with open(reply_fd, "w", closefd=False) as reply_stream:
        print(json.dumps(fields), file=reply_stream)


def _limit_sandbox(max_processes: int) -> None:
    """Limit the processes of the sandbox's user namespace, and make them the first choice of the OOM killer."""
    _, inherited_limit = resource.getrlimit(resource.RLIMIT_NPROC)
    if inherited_limit == resource.RLIM_INFINITY or inherited_limit > max_processes:
        resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))
    Path("/proc/self/oom_score_adj").write_text("1000")
