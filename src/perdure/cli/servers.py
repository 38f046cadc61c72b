"""Starting the servers and the worker that a command needs, where none is configured."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import filelock

from perdure.app.app import App
from perdure.client import connection
from perdure.client.client import Client
from perdure.core.encryption.keys import KeyRing
from perdure.core.payloads.names import PRIVATE_QUEUE_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.core.utils.filesystem import create_home_subdirectory, explain_write_errors
from perdure.services.local_servers.processes import LOOPBACK_HOST
from perdure.services.local_servers.temporal import DevServer, use_dev_server
from perdure.store.database import Database
from perdure.store.tasks import TaskRecord, TaskStore
from perdure.worker import codec_server

if TYPE_CHECKING:
    from perdure.worker import lifecycle
else:
    lifecycle = lazy.import_lazily("perdure.worker.lifecycle")


@dataclass
class TemporalConnection:
    """A connected client, and the URLs of the development server's Web UI and codec endpoint."""

    client: Client
    ui_url: str | None
    codec_url: str | None = None  # with its token


@asynccontextmanager
async def connect_or_start_temporal(settings: Settings, **server_options: Any) -> AsyncIterator[TemporalConnection]:
    """Connect to the configured server, or else to the development server, started with `server_options`."""
    if connection.load_connect_config().get("target_host"):
        yield TemporalConnection(Client(await connection.connect_to_temporal(settings), settings=settings), None)
        return
    keys = KeyRing.from_settings(settings)
    async with use_dev_server(settings, **server_options) as server, _serve_codec_endpoint(server, keys):
        client = Client(await connection.connect_to_temporal(settings, server.address), settings=settings)
        yield TemporalConnection(client, server.ui_url, server.codec_url if keys else None)


def _serve_codec_endpoint(server: DevServer, keys: KeyRing) -> AbstractAsyncContextManager[None]:
    """Serve the endpoint at which the development server's Web UI has encrypted payloads decoded."""
    if not (keys and server.codec_port and server.ui_port):
        return nullcontext()

    app = codec_server.create_codec_app(keys, server.codec_token, codec_server.get_local_origins(server.ui_port))
    return codec_server.serve_on_shared_port(app, LOOPBACK_HOST, server.codec_port)


async def find_task_record(settings: Settings, task_id: str) -> TaskRecord | None:
    """Return the latest record of `task_id`, or None if it or the database does not exist."""
    if not Database.exists(settings):
        return None
    async with Database.open(settings) as database:
        return await TaskStore(database).get_latest_by_id(task_id)


@asynccontextmanager
async def serve_private_queue(
    client: Client, app: App | str | None, task_queue: str, *, check_models: bool = False
) -> AsyncIterator[asyncio.Task[None] | None]:
    """Run a worker for the private queue of a `perdure run`, unless another command already does.

    For any other queue this yields None, since that queue has workers of its own.
    """
    if not app or not is_orphaned_queue(client.settings, task_queue):
        yield None
        return
    settings = client.settings.model_copy(update={"one_queue": True})
    if "model_retry_seconds" not in settings.model_fields_set:  # someone is waiting at a terminal
        settings = settings.model_copy(update={"model_retry_seconds": 10})
    plugin = lifecycle.PerdurePlugin(app, settings=settings)
    with _hold_queue_lock(settings, task_queue):
        async with lifecycle.run_worker(
            client.temporal, plugin, task_queue, fast_shutdown=True, check_models=check_models
        ) as worker:
            yield worker


def is_orphaned_queue(settings: Settings, task_queue: str) -> bool:
    """Return whether `task_queue` is the private queue of a `perdure run` that has exited."""
    if not task_queue.startswith(PRIVATE_QUEUE_PREFIX):
        return False
    try:
        with _hold_queue_lock(settings, task_queue):
            return True
    except filelock.Timeout:
        return False


@contextmanager
def _hold_queue_lock(settings: Settings, task_queue: str) -> Iterator[None]:
    """Hold the file lock that marks this process as the worker of `task_queue`."""
    path = settings.home / "attended" / task_queue
    with explain_write_errors(path.parent):
        create_home_subdirectory(path.parent)
    with filelock.FileLock(path, timeout=0.2):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
