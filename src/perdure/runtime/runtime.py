"""`Runtime`: the stores, clients and caches that one worker shares between all of its tasks."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Protocol

import pydantic
from cachetools import LRUCache, TTLCache

from perdure.app.agent import Agent
from perdure.app.app import App
from perdure.app.definition import Definition
from perdure.app.skills import SkillSet
from perdure.app.tool import AnyTool
from perdure.core.errors import UnavailableError
from perdure.core.hooks.context import ToolContext
from perdure.core.logging import log_notice
from perdure.core.payloads.contract import Response, get_type_adapter
from perdure.core.settings import Settings
from perdure.runtime.file_contents import FileContentsCache
from perdure.runtime.observer import Observer
from perdure.runtime.task import RunningTask
from perdure.runtime.tool_isolation import CircuitBreaker, ToolThreadPool
from perdure.runtime.transcript import TranscriptCache
from perdure.services.providers.rate_limit import RateLimiter
from perdure.services.providers.registry import EndpointRegistry, validate_model_settings
from perdure.services.search.maintenance import open_partitions
from perdure.services.search.partitions import Partitions
from perdure.store.actions import CallAction
from perdure.store.calls import CallStateMachine
from perdure.store.database import Database
from perdure.store.deferrals import DeferralStore
from perdure.store.drafts import DraftWriter
from perdure.store.files import FileStore
from perdure.store.leases import Lease
from perdure.store.ledger import Ledger
from perdure.store.model_requests import ModelRequestStore
from perdure.store.placeholders import PlaceholderStore
from perdure.store.quotas import QuotaStore
from perdure.store.tasks import TaskRecord, TaskStore

# Returns the built-in tools that an agent's option adds, such as the memory tools.
ToolSource = Callable[[Agent], list[AnyTool]]


class WorkflowAccess(Protocol):
    """The operations that an activity can perform on another task's workflow."""

    async def send_signal(self, task_id: str, name: str, argument: Any = None) -> None:
        """Signal a task's workflow. Do nothing if the task has ended."""

    async def send_response(self, task_id: str, response: Response, *, request_id: str) -> str | None:
        """Send a response to a task, and return the reason if it is refused. `request_id` is an idempotency key."""

    async def get_responder_identity(self, task_id: str, pending_id: str) -> str | None:
        """Return the identity of the Temporal client that sent the response to `pending_id`."""

    async def has_stopped(self, record: TaskRecord) -> bool:
        """Return whether the task's workflow has closed. Record its outcome if the task could not do so."""

    async def follow_call(self, call: CallAction) -> None:
        """Start the workflow that waits for a write's late outcome, unless it is running."""


class Runtime:
    """The stores, model clients, limiters and caches of one worker. Every activity receives it."""

    def __init__(
        self,
        app: App,
        settings: Settings,
        database: Database,
        endpoints: EndpointRegistry,
        tool_sources: Sequence[ToolSource],
    ) -> None:
        self.tool_sources = tool_sources
        self.app = app
        self.settings = settings
        self.database = database
        self.endpoints = endpoints
        self.tasks = TaskStore(database)
        self.ledger = Ledger(database)
        self.call_states = CallStateMachine(database, self.ledger)
        self.deferrals = DeferralStore(database, self.ledger)
        self.transcripts = TranscriptCache(self.ledger)
        self.files = FileStore(database)
        self.file_contents = FileContentsCache(self.files)
        self.drafts = DraftWriter(database)
        self.placeholder_store = PlaceholderStore(database)
        self.lease = Lease(database, settings.lease_seconds, settings.settle_seconds)
        self.lease.tools = {
            name: [tool_name for tool in agent.function_tools for tool_name in (tool.name, *tool.options.formerly)]
            for name, agent in app.agents.items()
        }
        self.rate_limiter = RateLimiter(self.lease)
        self.quotas = QuotaStore(database, self.lease.worker_id)
        self.model_requests = ModelRequestStore(database)
        self.tool_threads = ToolThreadPool(settings.tool_threads)
        self.telemetry = Observer()
        self.deps: Any = None
        self.workflows: WorkflowAccess  # set when a worker starts
        # The monotonic time at which a worker that is shutting down stops waiting for calls with side effects.
        self.drain_deadline = 0.0
        # Each breaker's state, by agent, tool and tenant.
        self.circuit_breakers: LRUCache[tuple[str, str, str | None], CircuitBreaker] = LRUCache(10_000)
        # Whether a tool's last call was quick, by agent and tool.
        self.last_call_was_quick: dict[tuple[str, str], bool] = {}
        self._tasks: TTLCache[str, RunningTask] = TTLCache(4 * settings.max_activities, 600)
        self._definitions: LRUCache[str, Definition] = LRUCache(100)
        self._pinned_skills: set[str] = set()
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._search_partitions: Partitions | None = None
        self._search_lock = asyncio.Lock()
        self._exit_stack = AsyncExitStack()

    @asynccontextmanager
    async def open_resources(self) -> AsyncIterator[None]:
        """Hold the worker's lease and the app's `lifespan()`. On exit, wait for the calls that have side effects."""
        async with (
            self._exit_stack,
            self.lease.keep_renewed(lambda: self.tool_threads.is_in_use),
            self.app.run_lifespan() as self.deps,
        ):
            try:
                yield
            finally:
                await self._drain_background_tasks()
                await self.drafts.close()

    async def get_task(self, key: str) -> RunningTask:
        """Return the task with the ledger key `key`, from the cache or the database.

        Raises:
            UnavailableError: The task is not in this worker's database.
        """
        if task := self._tasks.get(key):
            return task
        if not (record := await self.tasks.get_task(key)):
            log_notice(
                "a task began in another database", error="check PERDURE_DATABASE_URL", url=str(self.database.url)
            )
            raise UnavailableError(
                f"This task began in another database than this worker's, {self.database.url}. "
                "Give all workers of a task queue the same PERDURE_DATABASE_URL.",
                retry_after=5,
            )
        if not (definition := self._definitions.get(record.definition)):
            definition = Definition.model_validate(await self.tasks.get_pinned_definition(record.definition))
            self._definitions[record.definition] = definition
        return self.register_task(record, definition)

    async def get_search_partitions(self) -> Partitions:
        """Return the search index partitions for memory and knowledge, which are opened on first use."""
        async with self._search_lock:
            if not self._search_partitions:
                self._search_partitions = await self._exit_stack.enter_async_context(
                    open_partitions(self.settings, self.database, self.ledger)
                )
        return self._search_partitions

    async def pin_definition(self, definition: Definition) -> Definition:
        """Store `definition`, so that its tasks keep it across deployments, and return the stored version."""
        definition = definition if self.settings.previews else definition.copy_without_previews()
        if definition.key not in self._definitions:
            await self.tasks.pin_definition(definition.key, definition.to_payload())
            self._definitions[definition.key] = definition
        return self._definitions[definition.key]

    async def pin_skills(self, skills: SkillSet) -> None:
        """Store `skills`. They are stored separately from the definitions that use them, because they can be large."""
        if skills.key not in self._pinned_skills:
            await self.tasks.pin_definition(skills.key, skills.skills)
            self._pinned_skills.add(skills.key)

    def register_task(self, record: TaskRecord, definition: Definition) -> RunningTask:
        """Create the `RunningTask` for `record`, and cache it if the record is final."""
        task = RunningTask(record, definition)
        # An empty `history` marks a turn that has not started. Another worker may still complete its record.
        if record.history != {} and not record.provisional:
            self._tasks[record.key] = task
        return task

    def evict_task(self, key: str) -> None:
        """Remove a task from the cache, so that its record is read again."""
        self._tasks.pop(key, None)

    def get_agent(self, task: RunningTask) -> Agent:
        """Return the task's agent as it is currently deployed. Unlike the pinned definition, it includes code."""
        if agent := self.app.agents.get(task.record.agent):
            return agent
        raise UnavailableError(
            f"The agent {task.record.agent!r} is no longer in the app. Deploy it again.", retry_after=2
        )

    def get_output_adapter(self, task: RunningTask) -> pydantic.TypeAdapter[Any]:
        """Return the validator for the deployed agent's `output` type."""
        return get_type_adapter(self.get_agent(task).output or Any)

    def create_tool_context(self, record: TaskRecord, idempotency_key: str) -> ToolContext:
        """Create the `ctx` that a tool or hook of the task receives."""
        return ToolContext(
            user=record.user,
            tenant=record.tenant,
            context=record.context,
            labels=record.labels or {},
            entities=self._parse_entities(record),
            task_id=record.root_id,
            agent=record.agent,
            idempotency_key=idempotency_key,
            deps=self.deps,
        )

    def _parse_entities(self, record: TaskRecord) -> Any:
        """Return a member's entities as their type. They stay JSON if this worker's type is missing or different."""
        if not record.entities:
            return None
        team_agent = self.app.agents.get(record.entities["from"])
        with suppress(pydantic.ValidationError):
            return get_type_adapter((team_agent and team_agent.resolved_strategy.entity_type) or Any).validate_json(
                json.dumps(record.entities["value"])
            )
        return record.entities["value"]

    def run_in_background[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a coroutine that must outlive the current activity. The worker waits for it at shutdown."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def check_models(self) -> None:
        """Validate model names, settings and keys, and start local models, before any task needs them."""
        for agent in self.app.agents.values():
            validate_model_settings(agent)
            if callable(agent.model):
                continue
            for model in self.endpoints.get_fallback_chain(agent.model):
                await self.endpoints.get_endpoint(model)
            if agent.budget.cost_usd:
                await self.endpoints.require_prices(agent.model)

    async def _drain_background_tasks(self) -> None:
        if self._background_tasks:
            _, unfinished_tasks = await asyncio.wait(
                self._background_tasks, timeout=max(1, self.drain_deadline - time.monotonic())
            )
            for task in unfinished_tasks:
                task.cancel()
