"""`PerdurePlugin`, which adds agents to a Temporal worker."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, override

from temporalio.plugin import SimplePlugin
from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkerConfig

from perdure.activities.cancellation import RunningActivities
from perdure.activities.registry import create_activities
from perdure.app.agent import Agent
from perdure.app.app import App, list_search_options
from perdure.app.loading.loader import load_app
from perdure.app.middleware import Middleware, validate_middleware
from perdure.app.model import Model
from perdure.client import completion, retention
from perdure.client.session import ClientSession
from perdure.core.encryption import codec
from perdure.core.encryption.keys import KeyRing
from perdure.core.hooks.calling import HOOK_TIMEOUT_SECONDS, Hook, install_exit_guard
from perdure.core.settings import Settings
from perdure.core.utils.concurrency import run_in_background
from perdure.core.utils.optional_dependencies import require_embedder
from perdure.memory.conversations import queue
from perdure.memory.knowledge.retrieval import get_knowledge_tools
from perdure.memory.long_term.tools import get_memory_tools
from perdure.runtime.runtime import Runtime, ToolSource
from perdure.services.local_servers import llama
from perdure.services.providers.registry import EndpointRegistry, LocalModelServer
from perdure.services.search.index_manager import check_server
from perdure.store import deployments, key_rotation
from perdure.store.database import Database
from perdure.tools.builtin.agent_tools import build_agent_tools
from perdure.tools.execution.activity_tool import ACTIVITY_EXECUTOR
from perdure.worker import activity_tools
from perdure.worker.activity_tools import TemporalExecutor
from perdure.worker.keyless_runner import KeylessRunner
from perdure.worker.takeover import Takeover
from perdure.worker.telemetry.observer import Telemetry
from perdure.worker.workflow_client import TemporalWorkflows
from perdure.workflows.activity_tool import AgentActivity
from perdure.workflows.jobs import evals
from perdure.workflows.jobs.feedback import AgentFeedback
from perdure.workflows.jobs.post_task import AgentAfterwards
from perdure.workflows.jobs.reflection import AgentExperience
from perdure.workflows.repair import AgentRepair
from perdure.workflows.task import AgentTask

WORKFLOWS = [AgentTask, AgentRepair, AgentActivity, AgentAfterwards, AgentFeedback, AgentExperience, *evals.WORKFLOWS]
AppSource = Agent | Iterable[Agent] | str | Path | App


class PerdurePlugin(SimplePlugin):
    """Registers Perdure's workflows and activities with a Temporal `Worker` or `Replayer`.

    Pass it as `plugins=[PerdurePlugin([desk], lifespan=lifespan)]`. If the settings have encryption keys, all payloads
    of the worker are encrypted, including those of its other workflows.

    Args:
        app: An agent, a list of agents, or the path or module name of an app.
        lifespan: A function that opens the tools' dependencies when the first worker starts, and closes them when the
            last one stops. It is used only if `app` is an agent or a list of agents.
        middleware: Middleware for all agents. It runs before the app's own.
        model: Replaces the model of every agent.
        settings: The settings to use. Defaults to the `PERDURE_*` environment variables.

    Raises:
        PerdureError: The app cannot be loaded, or it needs an embedding library that is not installed.
    """

    def __init__(
        self,
        app: AppSource,
        *,
        lifespan: Hook | None = None,
        middleware: Sequence[Middleware] = (),
        model: Model | None = None,
        settings: Settings | None = None,
    ) -> None:
        if isinstance(app, str | Path | App):
            self.app = load_app(app)
        else:
            self.app = App([app] if isinstance(app, Agent) else app, lifespan)
        self.app.middleware = [*validate_middleware(middleware), *self.app.middleware]
        self.settings = settings or Settings.load()
        self.telemetry: Telemetry  # Assigned when the first worker starts.

        self._uses_search = any(map(list_search_options, self.app.agents.values()))
        if self._uses_search:
            require_embedder(self.settings.embedder)
        self._model_override = model
        self._key_ring = KeyRing.from_settings(self.settings)
        self._shared_runtime: _SharedRuntime | None = None
        self._activities = RunningActivities()

        activities = create_activities(lambda: self.runtime, self._activities)
        super().__init__("perdure", workflows=WORKFLOWS, activities=activities)
        self.data_converter = lambda base_converter: codec.build_data_converter(base_converter, self._key_ring)

    @property
    def runtime(self) -> Runtime:
        """The runtime that this plugin's workers share. It is available only while a worker is running."""
        assert self._shared_runtime, "the worker is not running"
        return self._shared_runtime.future.result()

    @override
    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        # By default, the SDK cancels running activities as soon as a shutdown begins.
        if not config.get("graceful_shutdown_timeout"):
            config["graceful_shutdown_timeout"] = timedelta(seconds=self.settings.drain_seconds)
        activity_tools.register_activity_tools(self.app, config)

        # A restarted container has the same host name and process id, so a suffix makes the new identity unique.
        base_identity = config.get("identity") or config["client"].identity
        config["identity"] = f"{base_identity} {uuid.uuid4().hex[:8]}"

        config["client"] = codec.add_encryption(config["client"], self._key_ring)
        if not self._key_ring and type(config.get("unsandboxed_workflow_runner")) is UnsandboxedWorkflowRunner:
            config["unsandboxed_workflow_runner"] = KeylessRunner()
        return super().configure_worker(config)

    @override
    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        if self._key_ring:
            # The setter passes the encrypting client to activities, which would otherwise get the original client.
            worker.client = worker.client

        def is_served_here(task_queue: str | None) -> bool:
            return task_queue is not None and (self.settings.one_queue or task_queue == worker.task_queue)

        async with self.open_runtime() as runtime:
            await self.app.check_sandboxes(is_served_here)
            await deployments.record_deployment(runtime.database, self.app, worker.task_queue)
            runtime.lease.task_queues.append(worker.task_queue)
            runtime.workflows = TemporalWorkflows(worker.client, runtime.tasks)

            # The worker's activities inherit these context variables.
            ACTIVITY_EXECUTOR.set(TemporalExecutor())
            HOOK_TIMEOUT_SECONDS.set(self.settings.hook_timeout_seconds)
            install_exit_guard(asyncio.get_running_loop())

            takeover = Takeover(worker.client, runtime, worker.task_queue)
            await takeover.poller_store.register_identity(worker.config(active_config=True)["identity"] or "")
            retention_days = self.settings.retention_days
            session = ClientSession(worker.client, self.settings)
            async with (
                run_in_background(completion.watch_held_outcomes(session, runtime.database)),
                run_in_background(takeover.watch_for_lost_workers()),
                retention.enforce_retention(worker.client, runtime.database, runtime.lease, retention_days),
                run_in_background(queue.watch_blocked_conversations(runtime, worker.task_queue)),
            ):
                await next(worker)

    @override
    def run_replayer(self, replayer: Any, histories: Any, next: Any) -> Any:
        # A replay runs no activities, so it needs no runtime.
        return next(replayer, histories)

    @asynccontextmanager
    async def open_runtime(self, *, check_models: bool = True) -> AsyncIterator[Runtime]:
        """Open the database, the app and its models. Overlapping calls share one runtime, which the last one closes."""
        if not self._shared_runtime:
            self._shared_runtime = _SharedRuntime(self._create_runtime(check_models))
        shared_runtime = self._shared_runtime
        shared_runtime.reference_count += 1
        try:
            yield await shared_runtime.wait_until_open()
        finally:
            shared_runtime.reference_count -= 1
            if not shared_runtime.reference_count:
                self._shared_runtime = None
                await shared_runtime.close()

    @asynccontextmanager
    async def _create_runtime(self, check_models: bool) -> AsyncIterator[Runtime]:
        """Open a runtime, and verify its external dependencies so that a misconfigured worker fails at startup."""
        async with AsyncExitStack() as exit_stack:

            async def start_local_model(model_spec: str) -> LocalModelServer:
                return await exit_stack.enter_async_context(llama.serve_local_model(model_spec, self.settings))

            database = await exit_stack.enter_async_context(
                Database.open(self.settings, retries_outages=True, migrate=True)
            )
            endpoints = EndpointRegistry(self.settings, start_local_model, self._model_override)
            tool_sources: list[ToolSource] = [
                get_memory_tools,
                get_knowledge_tools,
                partial(build_agent_tools, self.app.agents),
            ]
            runtime = Runtime(self.app, self.settings, database, endpoints, tool_sources)
            self.telemetry = Telemetry(runtime)
            runtime.telemetry = self.telemetry

            async with (
                self.telemetry.run_exporters(),
                runtime.open_resources(),
                self._activities.watch_for_cancellations(runtime),
            ):
                await key_rotation.require_keys(runtime.database)
                if database.object_store:
                    await database.object_store.check_access()
                if self._uses_search:
                    await check_server(runtime.database, self.settings)
                if check_models:
                    await runtime.check_models()
                yield runtime


class _SharedRuntime:
    """Keeps a runtime open in its own asyncio task, because the worker that opens it may not be the last to stop."""

    def __init__(self, runtime_context: AbstractAsyncContextManager[Runtime]) -> None:
        self.reference_count = 0
        self.future: asyncio.Future[Runtime] = asyncio.Future()
        self._close_event = asyncio.Event()
        self._owner_task = asyncio.create_task(self._keep_open(runtime_context))

    async def wait_until_open(self) -> Runtime:
        """Return the runtime, or raise the error with which opening it failed."""
        futures: list[asyncio.Future[Any]] = [self.future, self._owner_task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self._owner_task.done():
            self._owner_task.result()
        return self.future.result()

    async def close(self) -> None:
        """Close the runtime, or cancel its startup if it is not open yet."""
        self._close_event.set()
        if self.future.done():
            await self._owner_task
        else:
            self._owner_task.cancel()
            await asyncio.wait([self._owner_task])

    async def _keep_open(self, runtime_context: AbstractAsyncContextManager[Runtime]) -> None:
        async with runtime_context as runtime:
            self.future.set_result(runtime)
            await self._close_event.wait()
