"""Starts a server as a child process, waits until it is ready, and stops it.

Processes coordinate through file locks. The kernel releases a lock when its holder exits, so no lock is ever stale.
"""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO

import filelock

from perdure.core.errors import PerdureError
from perdure.core.utils.filesystem import explain_write_errors
from perdure.core.utils.progress import print_status

if sys.platform != "win32":
    import fcntl

LOOPBACK_HOST = "127.0.0.1"
POLL_INTERVAL_SECONDS = 0.02
DEFAULT_START_TIMEOUT_SECONDS = 60
_LOG_TAIL_LINE_COUNT = 12
_MAX_LOG_LINE_CHARS = 300

type Command = Sequence[str | int | Path]
type ReadinessProbe = Callable[[], Awaitable[bool]]


class ServerExitedError(PerdureError):
    """A server exited before it was ready."""


def require_unix() -> None:
    """Raise `PerdureError` on Windows, which has no `flock`."""
    if sys.platform == "win32":
        raise PerdureError(
            "Perdure can run its own servers on Linux and macOS only. "
            "Use WSL, or set TEMPORAL_ADDRESS and PERDURE_MODEL to servers that you run."
        )


@asynccontextmanager
async def hold_file_lock(path: Path, *, wait_message: str | None = None) -> AsyncIterator[None]:
    """Hold an exclusive lock on `path`. Print `wait_message` if another process holds it now."""
    async with AsyncExitStack() as stack:
        with explain_write_errors(path.parent):
            if wait_message and is_locked(path):
                print_status(wait_message)
            await stack.enter_async_context(filelock.AsyncFileLock(path, poll_interval=POLL_INTERVAL_SECONDS))
        yield


@asynccontextmanager
async def hold_lease(lease_path: Path) -> AsyncIterator[None]:
    """Hold a shared lock on a server's lease file, which keeps the server running. See `supervisor.py`."""
    with explain_write_errors(lease_path.parent):
        lease_file = lease_path.open("ab")
    with lease_file:
        # While a supervisor stops its server, it holds the lease exclusively.
        while not _try_shared_lock(lease_file):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        yield


def is_locked(path: Path) -> bool:
    """Return whether a process holds an exclusive lock on `path`. Concurrent checks do not affect each other."""
    try:
        with path.open("rb") as file:
            return not _try_shared_lock(file)
    except FileNotFoundError, NotADirectoryError:
        return False


def _try_shared_lock(file: IO[bytes]) -> bool:
    """Acquire a shared lock without blocking. filelock supports only exclusive locks on a plain file."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are unused now. They are not reserved."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def is_port_free(port: int) -> bool:
    """Return whether a server could bind `port`."""
    # macOS lets a loopback socket shadow one that is bound to the wildcard address, so both are checked.
    for host in (LOOPBACK_HOST, ""):
        with socket.socket() as probe_socket:
            probe_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe_socket.bind((host, port))
            except OSError:
                return False
    return True


def spawn_server(
    command: Command,
    *,
    lease_path: Path,
    log_path: Path,
    inherited_descriptors: Sequence[int] = (),
    user: str | None = None,
) -> subprocess.Popen[bytes]:
    """Start a server under a supervisor, in a new session so that the terminal's Ctrl-C does not reach them.

    Args:
        command: The server's command line.
        lease_path: The server runs until no process has a shared lock on this file. The caller must already have one.
        log_path: The file that receives the server's output. Its directory is the working directory.
        inherited_descriptors: File descriptors that the server inherits.
        user: The account that runs the server, if it is not the current one.

    Returns:
        The supervisor process, which exits immediately after the server.
    """
    supervisor_arguments = {
        "command": [str(argument) for argument in command],
        "lease_path": str(lease_path),
        "inherited_descriptors": inherited_descriptors,
        "user": user,
    }
    with log_path.open("wb") as log_file:
        supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("supervisor.py"), json.dumps(supervisor_arguments)],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            cwd=log_path.parent,
            pass_fds=inherited_descriptors,
            start_new_session=True,
        )
    threading.Thread(target=supervisor.wait, daemon=True).start()  # sets `returncode`, and reaps the process
    return supervisor


async def wait_until_ready(
    name: str,
    is_ready: ReadinessProbe,
    *,
    is_alive: Callable[[], bool],
    log_path: Path,
    remedy: str,
    timeout_seconds: float = DEFAULT_START_TIMEOUT_SECONDS,
) -> None:
    """Poll `is_ready` until it returns True. An error message has `name`, `remedy` and the tail of `log_path`.

    Raises:
        ServerExitedError: `is_alive` returned False first.
        PerdureError: `timeout_seconds` passed first.
    """
    deadline = time.monotonic() + timeout_seconds
    while is_alive() and time.monotonic() < deadline:
        if await is_ready():
            return
        await asyncio.sleep(POLL_INTERVAL_SECONDS)

    has_exited = not is_alive()
    log_lines = log_path.read_text(errors="replace").strip().splitlines()[-_LOG_TAIL_LINE_COUNT:]
    log_tail = "".join(f"\n  {line[:_MAX_LOG_LINE_CHARS]}" for line in log_lines) or " (empty)"
    if has_exited:
        raise ServerExitedError(f"{name} stopped while starting. {remedy} Its log ends:{log_tail}")
    raise PerdureError(f"{name} was not ready after {timeout_seconds:g} seconds. {remedy} Its log ends:{log_tail}")


@asynccontextmanager
async def run_child_server(
    name: str,
    command: Command,
    is_ready: ReadinessProbe,
    *,
    remedy: str,
    timeout_seconds: float = DEFAULT_START_TIMEOUT_SECONDS,
) -> AsyncIterator[None]:
    """Run a server that only this process uses. Entering waits until it is ready, and leaving until it has exited."""
    with tempfile.TemporaryDirectory(prefix="perdure-") as directory:
        lease_path = Path(directory, "lease")
        log_path = Path(directory, "server.log")
        supervisor = None
        try:
            async with hold_lease(lease_path):
                supervisor = spawn_server(command, lease_path=lease_path, log_path=log_path)
                await wait_until_ready(
                    name,
                    is_ready,
                    is_alive=lambda: supervisor.returncode is None,
                    log_path=log_path,
                    remedy=remedy,
                    timeout_seconds=timeout_seconds,
                )
                yield
        finally:
            while supervisor and supervisor.returncode is None:
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
