"""`Harness`: a worker, a database and a Temporal server that run for the duration of a test."""

import tempfile
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

import temporalio.client
import tenacity
from temporalio.service import GrpcCompression

from perdure.app.middleware import Middleware
from perdure.app.model import Model
from perdure.client.client import Client
from perdure.client.handle import TaskHandle
from perdure.core.hooks.calling import Hook
from perdure.core.payloads.contract import Pending, TaskResult
from perdure.core.settings import Settings
from perdure.memory.knowledge.loading import LoadReport
from perdure.memory.knowledge.store import KnowledgeStore
from perdure.memory.long_term.store import MemoryStore
from perdure.services.local_servers.temporal import run_ephemeral_server
from perdure.store.actions import Action
from perdure.store.memories import StoredMemory
from perdure.testing.scripted_model import ScriptedModel
from perdure.worker.lifecycle import run_worker
from perdure.worker.plugin import AppSource, PerdurePlugin


class Harness:
    """An async context manager that runs an app's worker for a test.

    Use it as `async with Harness(agent, ScriptedModel(…)) as harness: result = await harness.run("goal")`.

    Args:
        app: An agent, a list of agents, or the path of an app.
        model: The model that replaces every agent's. If None, each agent uses its own.
        lifespan: The app's lifespan function. It is read from the module if `app` is a path.
        middleware: The app's middleware. It is read from the module if `app` is a path.
        address: The address of a running Temporal server. If None, the harness starts its own.
        **settings: Settings by lower-case name, such as `protocol="text"`. The database is a new SQLite file unless
            `database_url` is given here. The environment's database is never used.

    Attributes:
        client: A `Client` that is connected to the worker's task queue.
    """

    client: Client

    def __init__(
        self,
        app: AppSource,
        model: ScriptedModel | Model | None = None,
        *,
        lifespan: Hook | None = None,
        middleware: Sequence[Middleware] = (),
        address: str | None = None,
        **settings: Any,
    ) -> None:
        self.model = model
        self._app = app
        self._lifespan = lifespan
        self._address = address
        self._middleware = middleware
        self._settings = settings
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            home_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-test-")))
            isolation_settings = {
                "home": home_directory,
                "database_url": None,
                "qdrant_url": None,
                "task_queue": f"test-{uuid.uuid4().hex}",
            }
            self.settings = Settings(**{"drain_seconds": 1, "one_queue": True, **isolation_settings, **self._settings})
            model = self.model
            if isinstance(model, ScriptedModel):
                model = stack.enter_context(model).model()
            self.plugin = PerdurePlugin(
                self._app, lifespan=self._lifespan, middleware=self._middleware, model=model, settings=self.settings
            )

            address = self._address
            if not address:
                server = await stack.enter_async_context(run_ephemeral_server(self.settings.cache))
                address = server.address
            temporal_client = await temporalio.client.Client.connect(address, grpc_compression=GrpcCompression.NONE)
            self.client = Client(temporal_client, settings=self.settings)
            await stack.enter_async_context(
                run_worker(self.client.temporal, self.plugin, self.settings.task_queue, fast_shutdown=True)
            )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def start(self, goal: str, *, agent: str | None = None, **fields: Any) -> TaskHandle:
        """Start a task.

        Args:
            goal: The request for the agent.
            agent: The agent's name. If None, the app's default agent is used.
            **fields: Other options of `Client.start`, such as `user` or `budget`.

        Returns:
            The task's handle.
        """
        return await self.client.start(agent, goal, **fields)

    async def run(self, goal: str, **fields: Any) -> TaskResult:
        """Start a task and wait for it to finish.

        Args:
            goal: The request for the agent.
            **fields: Other options of `start`.

        Returns:
            The task's result.

        Raises:
            TaskFailed: The task failed or was cancelled.
        """
        return await (await self.start(goal, **fields)).result()

    async def load_knowledge(self, path: str | Path, **options: Any) -> LoadReport:
        """Load documents, as `perdure knowledge add` does.

        Args:
            path: A file or a directory.
            **options: Options of `KnowledgeStore.load`, such as `collection` and `tenant`.

        Returns:
            A report of the files that were added, updated or skipped.
        """
        async with KnowledgeStore.open(self.settings) as store:
            return await store.load(path, **options)

    async def remember(self, text: str, *, user: str, **details: Any) -> StoredMemory:
        """Store a memory.

        Args:
            text: The memory's text.
            user: The user who owns the memory.
            **details: Other options of `MemoryStore.add`, such as `tenant`.

        Returns:
            The stored memory.
        """
        async with MemoryStore.open(self.settings) as store:
            return await store.add(text, user=user, **details)

    async def settled(self, task: TaskHandle | TaskResult) -> dict[str, str]:
        """Wait for the jobs that run after a task's answer, such as storing memories.

        Args:
            task: The task's handle or result.

        Returns:
            The reason for each job that did not finish, by job name.
        """
        return await (task if isinstance(task, TaskHandle) else self.client.task(task.task_id)).settled()

    async def pending(self, task: TaskHandle, count: int = 1) -> list[Pending]:
        """Wait until a task has pending requests, such as approvals.

        Args:
            task: The task's handle.
            count: The minimum number of pending requests.

        Returns:
            All of the task's pending requests.

        Raises:
            AssertionError: The task ended first.
        """

        async def query_pending() -> list[Pending]:
            status = await task._query_status()
            if len(status.pending) < count and not await task.is_running():
                raise AssertionError(f"the task ended without waiting for a person: {await task.result()}")
            return status.pending

        # Each query is work for the server and the worker, so the polling interval grows.
        poll = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda requests: len(requests) < count),
            wait=tenacity.wait_exponential(multiplier=0.03, exp_base=1.5, max=0.3),
        )
        return await poll(query_pending)

    async def actions(self, task: TaskHandle | TaskResult, kind: str | None = None) -> list[Action]:
        """Read the ledger of a task and its members.

        Args:
            task: The task's handle or result.
            kind: The kind of action to return, such as "tool" or "model". If None, all actions are returned.

        Returns:
            The actions, oldest first.
        """
        runtime = self.plugin.runtime
        record = await runtime.tasks.require_by_id(task.id if isinstance(task, TaskHandle) else task.task_id)
        return [
            action for action in await runtime.ledger.list_tree_actions([record.root]) if kind in (None, action.kind)
        ]
