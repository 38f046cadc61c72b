"""The state that all requests share, including the connections to Temporal and the database, which open lazily."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from perdure.app.agent import Agent
from perdure.app.app import App
from perdure.client import connection
from perdure.client.client import Client
from perdure.client.lists import ListReader
from perdure.core.errors import OutageError, PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.concurrency import run_in_background
from perdure.server.monitors import CompletionMonitor, RevocationMonitor
from perdure.server.tokens import TokenVerifier
from perdure.store import rate_limits
from perdure.store.database import Database, DatabaseError
from perdure.store.ledger import Ledger
from perdure.store.sessions import RevocationStore, SessionStore
from perdure.store.tasks import TaskStore

TEMPORAL_TIMEOUT_SECONDS = 6
_CLEANUP_INTERVAL_SECONDS = 600


@dataclass(frozen=True)
class Connections:
    """The open client and database, with the stores and monitors that use them."""

    client: Client
    database: Database
    tasks: TaskStore
    ledger: Ledger
    lists: ListReader
    completion_monitor: CompletionMonitor
    sessions: SessionStore
    revocations: RevocationStore
    revocation_monitor: RevocationMonitor


class Backend:
    """The settings, the token verifier, the public agents and the connections of one server."""

    def __init__(self, app: App, settings: Settings, client: Client | None) -> None:
        self.settings = settings
        self.token_verifier = TokenVerifier(settings)
        self.agents: dict[str, Agent] = {name: agent for name, agent in app.agents.items() if agent.public}
        self._external_client = client
        self._connections_future: asyncio.Future[Connections] | None = None
        self._owner_task: asyncio.Task[None] | None = None

    async def get_connections(self) -> Connections:
        """Return the connections, opening them on first use. After a failure, the next call tries again.

        A mounted app receives no lifespan events, so a background task owns the connections.
        """
        if not self._connections_future:
            self._connections_future = asyncio.get_running_loop().create_future()
            self._owner_task = asyncio.create_task(self._run_connections(self._connections_future), context=Context())
        if self._connections_future.done():
            return self._connections_future.result()
        return await asyncio.shield(self._connections_future)

    async def close(self) -> None:
        """Stop the monitors and close the connections."""
        if self._owner_task:
            self._owner_task.cancel()
            await asyncio.wait([self._owner_task])

    async def _run_connections(self, future: asyncio.Future[Connections]) -> None:
        """Open the connections, publish them or the error in `future`, and keep them open until cancelled."""
        try:
            async with self._open_connections() as connections:
                future.set_result(connections)
                await _delete_expired_rows_forever(connections)
        except Exception as error:
            future.set_exception(error)
        finally:
            future.cancel()
            self._connections_future = None

    @asynccontextmanager
    async def _open_connections(self) -> AsyncIterator[Connections]:
        if self._external_client:
            # A separate `Client` shares the Temporal connection, so that closing it leaves the user's client open.
            temporal = self._external_client.temporal
            client = Client(temporal, task_queue=self._external_client.task_queue, settings=self.settings)
        else:
            client = Client(await connection.connect_to_temporal(self.settings), settings=self.settings)

        async with client, client.session.open_database() as database:
            task_store = TaskStore(database)
            revocation_store = RevocationStore(database)
            connections = Connections(
                client=client,
                database=database,
                tasks=task_store,
                ledger=Ledger(database),
                lists=ListReader(database),
                completion_monitor=CompletionMonitor(task_store),
                sessions=SessionStore(database),
                revocations=revocation_store,
                revocation_monitor=RevocationMonitor(revocation_store),
            )
            async with (
                run_in_background(connections.completion_monitor.poll_forever()),
                run_in_background(connections.revocation_monitor.poll_forever()),
            ):
                yield connections


def get_backend(request: HTTPConnection) -> Backend:
    """Return the backend of the app that is handling `request`."""
    backend: Backend = request.app.state.backend
    return backend


@asynccontextmanager
async def enforce_temporal_timeout(seconds: float = TEMPORAL_TIMEOUT_SECONDS) -> AsyncIterator[None]:
    """Raise `OutageError` after `seconds`. Temporal's client would retry for longer than an HTTP caller should wait."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise OutageError(f"Temporal or a worker did not respond within {seconds:g} s.") from None


async def _delete_expired_rows_forever(connections: Connections) -> None:
    while True:
        await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)
        with suppress(PerdureError, DatabaseError):
            await rate_limits.delete_idle_limits(connections.database)
            await connections.sessions.delete_expired()
            await connections.revocations.delete_expired()
