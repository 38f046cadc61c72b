"""Runs Temporal's development server: either one that all commands of a home directory share, or an ephemeral one.

The shared server's directory contains three lock files and no process id, so a crash or a reboot leaves no stale state:

- `gate` serializes the commands that start or join the server.
- `lease` has a shared lock from every client. The server stops when it has none.
- `alive` is locked by the server process itself.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import filelock
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.filesystem import create_home_subdirectory, explain_write_errors
from perdure.services.local_servers.processes import (
    LOOPBACK_HOST,
    POLL_INTERVAL_SECONDS,
    Command,
    ServerExitedError,
    find_free_ports,
    hold_file_lock,
    hold_lease,
    is_locked,
    is_port_free,
    require_unix,
    run_child_server,
    spawn_server,
    wait_until_ready,
)
from perdure.services.local_servers.programs import ensure_program

type StartupCallback = Callable[[], object]

SERVER_NAME = "Temporal's development server"
DEFAULT_PORT = 7233
DEFAULT_UI_PORT = 8233
STOP_TIMEOUT_SECONDS = 10
_START_ATTEMPTS = 3
_PROBE_TIMEOUT = timedelta(seconds=2)
# With its default configuration, the server adds about 150 ms of latency to each step of an agent.
PERFORMANCE_CONFIG = {
    "history.transferProcessorMaxPollRPS": "1000",
    "history.timerProcessorMaxPollRPS": "1000",
    "system.enableActivityEagerExecution": "true",
    "matching.enableFairness": "true",  # without it, one tenant's backlog delays the tasks of other tenants
}
_EPHEMERAL_CONFIG = {
    # Each test has its own task queue, for which the server would create four partitions.
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    # Deleting a history that has just closed would take up to a minute.
    "history.transferProcessorEnsureCloseBeforeDelete": "false",
}


@dataclass(frozen=True)
class DevServer:
    """The addresses of a development server.

    Attributes:
        port: The gRPC port.
        ui_port: The Web UI's port. Only an ephemeral server can lack one.
        codec_port: With encryption enabled, the port at which the Web UI has payloads decoded. The commands that use
            the server listen on it.
        codec_token: The secret path segment of the codec endpoint.
    """

    port: int
    ui_port: int | None
    codec_port: int | None = None
    codec_token: str = field(default="", repr=False)

    @property
    def address(self) -> str:
        """The `host:port` for a Temporal client."""
        return f"{LOOPBACK_HOST}:{self.port}"

    @property
    def ui_url(self) -> str | None:
        """The URL of the Web UI, if it is enabled."""
        return f"http://{LOOPBACK_HOST}:{self.ui_port}" if self.ui_port else None

    @property
    def codec_url(self) -> str | None:
        """The URL of the codec endpoint, if encryption is enabled."""
        return f"http://{LOOPBACK_HOST}:{self.codec_port}/{self.codec_token}" if self.codec_port else None


@asynccontextmanager
async def use_dev_server(
    settings: Settings,
    *,
    port: int | None = None,
    ui_port: int | None = None,
    while_starting: StartupCallback = lambda: None,
) -> AsyncIterator[DevServer]:
    """Join the shared server of `settings.home`, or start it. It stops when its last client leaves or is killed.

    Args:
        settings: Provides the home directory, the cache directory and the encryption keys.
        port: The required gRPC port. By default it is 7233, or any free port if that is in use.
        ui_port: The required Web UI port. By default it is 8233, or any free port if that is in use.
        while_starting: Called after a new server is spawned, to overlap other slow work with its startup.

    Raises:
        PerdureError: A required port is unavailable, or the server did not start.
    """
    require_unix()
    directory = _get_server_directory(settings)
    with explain_write_errors(directory):
        create_home_subdirectory(directory)

    async with AsyncExitStack() as stack:
        async with hold_file_lock(directory / "gate"):
            stack.push_async_callback(_wait_for_shutdown, directory)
            await stack.enter_async_context(hold_lease(directory / "lease"))
            if is_locked(directory / "alive"):
                server, _ = _read_server_state(directory)
                _check_ports_match(server, port, ui_port, settings.home)
                await _wait_for_shared_server(server, directory)
            else:
                server = await _retry_start(lambda: _start_shared_server(settings, port, ui_port, while_starting))
            (directory / "creating").unlink(missing_ok=True)
            _write_server_state(directory, server, is_ready=True)
        yield server


def find_running_server(settings: Settings) -> DevServer | None:
    """Return the shared server of `settings.home` if it is ready. This neither starts it nor keeps it running."""
    directory = _get_server_directory(settings)
    if not is_locked(directory / "alive"):
        return None
    server, is_ready = _read_server_state(directory)
    return server if is_ready else None


@asynccontextmanager
async def run_ephemeral_server(cache_directory: Path, *, with_ui: bool = False) -> AsyncIterator[DevServer]:
    """Run a private server on free ports, with its state in memory."""
    executable = await ensure_program("temporal", "temporalio-cli", cache_directory)
    remedy = "Check that `temporal server start-dev` works on this machine."
    async with AsyncExitStack() as stack:

        async def start_server() -> DevServer:
            port, ui_port = find_free_ports(2)
            server = DevServer(port, ui_port if with_ui else None)
            command = [*build_server_command(executable, server), *_format_dynamic_config(_EPHEMERAL_CONFIG)]
            await stack.enter_async_context(
                run_child_server(SERVER_NAME, command, lambda: is_server_ready(server), remedy=remedy)
            )
            return server

        yield await _retry_start(start_server)


def build_server_command(executable: Path, server: DevServer) -> Command:
    """Return the command line that starts an in-memory server on the ports of `server`."""
    command: list[str | int | Path] = [executable, "server", "start-dev", "--ip", LOOPBACK_HOST, "--port", server.port]
    command += ["--ui-ip", LOOPBACK_HOST, "--ui-port", server.ui_port] if server.ui_port else ["--headless"]
    if server.codec_url:
        command += ["--ui-codec-endpoint", server.codec_url]
    return [*command, *_format_dynamic_config(PERFORMANCE_CONFIG)]


async def is_server_ready(server: DevServer) -> bool:
    """Return whether a request about a workflow in the default namespace reaches the history service."""
    try:
        for port in filter(None, (server.port, server.ui_port)):
            _, writer = await asyncio.open_connection(LOOPBACK_HOST, port)
            writer.close()
        client = await asyncio.wait_for(Client.connect(server.address), _PROBE_TIMEOUT.total_seconds())
        request = DescribeNamespaceRequest(namespace="default")
        await client.workflow_service.describe_namespace(request, timeout=_PROBE_TIMEOUT)
    except OSError, RuntimeError, RPCError:
        return False

    try:
        await client.get_workflow_handle("perdure-readiness-probe").describe(rpc_timeout=_PROBE_TIMEOUT)
    except RPCError as error:
        return error.status == RPCStatusCode.NOT_FOUND and not error.message.startswith("Namespace")
    return True


async def _retry_start(start_server: Callable[[], Awaitable[DevServer]]) -> DevServer:
    """Retry a server that exits at startup, which happens if another process binds a chosen port first."""
    for _ in range(_START_ATTEMPTS - 1):
        with suppress(ServerExitedError):
            return await start_server()
    return await start_server()


def _get_server_directory(settings: Settings) -> Path:
    return settings.home.absolute() / "temporal"


def _format_dynamic_config(config: dict[str, str]) -> list[str]:
    return [f"--dynamic-config-value={key}={value}" for key, value in config.items()]


async def _start_shared_server(
    settings: Settings, port: int | None, ui_port: int | None, while_starting: StartupCallback
) -> DevServer:
    directory = _get_server_directory(settings)
    executable = await ensure_program("temporal", "temporalio-cli", settings.cache)
    # Without this lock, two homes could both choose the default ports, and one would connect to the other's server.
    async with hold_file_lock(settings.cache / "ports.lock"):
        server = _choose_ports(port, ui_port)
        if settings.encryption_keys:
            codec_port = min(set(find_free_ports(3)) - {server.port, server.ui_port})
            server = replace(server, codec_port=codec_port, codec_token=secrets.token_urlsafe(24))

        with explain_write_errors(directory):
            _write_server_state(directory, server, is_ready=False)
            database_path = _prepare_database(directory)
            alive_file = (directory / "alive").open("ab")

        command = [
            *build_server_command(executable, server),
            *("--db-filename", database_path, "--sqlite-pragma", "journal_mode=WAL"),
        ]
        # The server inherits this lock. The file is closed without unlocking, which would release the server's lock.
        with alive_file:
            filelock.lock_descriptor(alive_file.fileno(), poll_interval=POLL_INTERVAL_SECONDS)
            spawn_server(
                command,
                lease_path=directory / "lease",
                log_path=directory / "server.log",
                inherited_descriptors=[alive_file.fileno()],
            )

        while_starting()
        await _wait_for_shared_server(server, directory)
    return server


def _prepare_database(directory: Path) -> Path:
    """Return the database path, after deleting any files from an interrupted first start.

    The server creates its tables only if the file is missing.
    """
    database_path = directory / "temporal.db"
    creation_marker = directory / "creating"
    if creation_marker.exists() or not database_path.exists():
        creation_marker.touch()
        for path in directory.glob("temporal.db*"):
            path.unlink()
    return database_path


def _choose_ports(port: int | None, ui_port: int | None) -> DevServer:
    requested_ports = [requested_port for requested_port in (port, ui_port) if requested_port is not None]
    for requested_port in requested_ports:
        if not 0 < requested_port < 65536:
            raise PerdureError(f"{requested_port} is not a port. Choose a number from 1 to 65535.")
        if not is_port_free(requested_port):
            raise PerdureError(
                f"Port {requested_port} is in use or reserved. Stop the program that uses it, choose another port, "
                "or omit the port to get a free one."
            )
    if port is not None and port == ui_port:
        raise PerdureError(f"Temporal and its Web UI cannot share port {port}. Choose two ports.")

    fallback_ports = find_free_ports(2)

    def choose_port(default_port: int) -> int:
        is_available = default_port not in requested_ports and is_port_free(default_port)
        return default_port if is_available else fallback_ports.pop()

    return DevServer(port or choose_port(DEFAULT_PORT), ui_port or choose_port(DEFAULT_UI_PORT))


def _check_ports_match(server: DevServer, port: int | None, ui_port: int | None, home_directory: Path) -> None:
    if port not in (None, server.port) or ui_port not in (None, server.ui_port):
        raise PerdureError(
            f"{SERVER_NAME} for {home_directory} is already running on ports {server.port} and {server.ui_port}. "
            "Omit the ports to share it, stop the commands that use it, or set PERDURE_HOME to another directory."
        )


def _write_server_state(directory: Path, server: DevServer, *, is_ready: bool) -> None:
    temporary_path = directory / "server.json.partial"
    temporary_path.write_text(json.dumps({"server": asdict(server), "ready": is_ready}))
    temporary_path.replace(directory / "server.json")


def _read_server_state(directory: Path) -> tuple[DevServer, bool]:
    """Return the server's addresses, and whether it has finished starting."""
    state = json.loads((directory / "server.json").read_text())
    return DevServer(**state["server"]), state["ready"]


async def _wait_for_shared_server(server: DevServer, directory: Path) -> None:
    await wait_until_ready(
        SERVER_NAME,
        lambda: is_server_ready(server),
        is_alive=lambda: is_locked(directory / "alive"),
        log_path=directory / "server.log",
        remedy=f"If its database is corrupt, move {directory} away to reset it. That discards its unfinished tasks.",
    )


async def _wait_for_shutdown(directory: Path) -> None:
    """If the server has no other client, wait until its supervisor has stopped it."""
    for _ in range(int(STOP_TIMEOUT_SECONDS / POLL_INTERVAL_SECONDS)):
        if not is_locked(directory / "alive") or _has_clients(directory / "lease"):
            return
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


def _has_clients(lease_path: Path) -> bool:
    """Return whether the lease has a shared lock. An exclusive lock belongs to the supervisor, which is stopping."""
    with lease_path.open("ab") as lease_file:
        return not filelock.lock_descriptor(lease_file.fileno(), blocking=False) and not is_locked(lease_path)
