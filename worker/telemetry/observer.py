"""The worker's `Observer`, which forwards task events to traces and metrics if they are configured."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, override

from perdure.core.logging import log
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.steps import Step, ToolCallRequest
from perdure.core.utils import lazy
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.observer import Observer, Retrieval
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.telemetry import destinations
from perdure.store.actions import Action, WaitAction
from perdure.worker.telemetry.scope import CURRENT_SCOPE, ActivityScope

if TYPE_CHECKING:
    from perdure.worker.telemetry import metrics, traces
else:
    metrics = lazy.import_lazily("perdure.worker.telemetry.metrics")
    traces = lazy.import_lazily("perdure.worker.telemetry.traces")


class Telemetry(Observer):
    """Reports tasks, ledger rows and searches. `metrics` and `traces` are None unless they are configured."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.metrics: metrics.Metrics | None = None
        self.traces: traces.Traces | None = None

    @asynccontextmanager
    async def run_exporters(self) -> AsyncIterator[None]:
        """Set up the configured traces and metrics. On exit, flush the queued spans."""
        settings = self._runtime.settings
        exporter_names = destinations.read_exporter_names()
        langfuse_config = destinations.read_langfuse_config()
        if settings.health_port:
            self.metrics = metrics.Metrics(self._runtime)
        if exporter_names or langfuse_config:
            self.traces = traces.Traces(exporter_names, langfuse_config, include_content=settings.trace_content)
        if self.metrics or self.traces:
            self._runtime.ledger.on_end = self._report_action

        try:
            yield
        finally:
            if self.traces:
                await self.traces.close()

    @override
    async def bind_task(self, task: RunningTask, step: Step | None = None) -> None:
        await super().bind_task(task, step)
        scope = await self._create_scope(task, step)
        CURRENT_SCOPE.set(scope)
        if self.traces:
            self.traces.attach_context(scope)

    @override
    @contextmanager
    def observe_retrieval(self, task: RunningTask, source: str, query: str) -> Iterator[Retrieval]:
        retrieval = Retrieval(source, query)
        try:
            yield retrieval
        except Exception as error:
            retrieval.error = error
            raise
        finally:
            retrieval.ended_at = get_utc_now()
            if self.metrics:
                self.metrics.record_retrieval(task, retrieval)
            if scope := CURRENT_SCOPE.get():
                scope.retrievals[source] = retrieval

    @override
    def on_task_started(self) -> None:
        scope = CURRENT_SCOPE.get()
        if scope and scope.is_traced and self.traces:
            with _log_and_suppress_errors():
                self.traces.send_initial_retrievals(scope)

    @override
    def on_model_failed(self, task: RunningTask, model: str, error: Exception, started_at: datetime) -> None:
        if self.metrics:
            self.metrics.record_error("model", task.record.agent, model, type(error).__name__)
        scope = CURRENT_SCOPE.get()
        if scope and scope.is_traced and self.traces:
            with _log_and_suppress_errors():
                self.traces.send_failed_model_call(scope, model, error, started_at)

    @override
    def on_step_failed(self, name: str, error: Exception) -> None:
        if self.metrics:
            scope = CURRENT_SCOPE.get()
            agent_name = scope.task.record.agent if scope else ""
            self.metrics.record_error("worker", agent_name, name, type(error).__name__)

    @override
    async def on_task_ended(self, key: str, usage: Usage | None = None) -> None:
        if self.metrics or self.traces:
            with _log_and_suppress_errors():
                await self._report_task(key, usage)

    async def _report_task(self, key: str, usage: Usage | None) -> None:
        """Report a task's outcome, unless a retry or a reset has only repeated an outcome that was reported."""
        claim = await self._runtime.tasks.claim_outcome_report(key)
        if not claim:
            return

        record, has_ended_before = claim
        task = await self._runtime.get_task(key)
        has_write_tools = any(tool.effect != "read" for tool in task.spec.tools.values())
        if has_write_tools and not has_ended_before:
            for unsettled_call in await self._runtime.ledger.list_unknown_outcomes(record):
                await self._report_action(replace(unsettled_call, error="unknown_outcome"))

        if self.metrics:
            self.metrics.record_task(record)
        scope = await self._create_scope(task)
        if scope.is_traced and self.traces:
            self.traces.send_task(scope, record, usage, has_ended_before=has_ended_before)

    async def _report_action(self, action: Action) -> None:
        with _log_and_suppress_errors():
            scope = await self._get_scope_for_action(action)
            step = scope.step if scope.step and scope.step.key == action.key else None
            started_at = action.started_at
            if step and not isinstance(action, WaitAction):
                # The row of a call that waited for approval is older than its execution.
                started_at = max(started_at, scope.started_at)

            if self.metrics and not action.reused:
                self.metrics.record_action(scope.task, action, started_at)
            if scope.is_traced and self.traces:
                self.traces.send_action(scope, action, started_at, await self._find_tool_call_id(step))

    async def _get_scope_for_action(self, action: Action) -> ActivityScope:
        """Return the current scope, rebound to the action's task if an activity of another task recorded it."""
        current_scope = CURRENT_SCOPE.get()
        if current_scope and current_scope.task.record.key == action.task:
            return current_scope
        scope = await self._create_scope(await self._runtime.get_task(action.task))
        if current_scope:
            return replace(scope, step=current_scope.step, started_at=current_scope.started_at)
        return scope

    async def _find_tool_call_id(self, step: Step | None) -> str | None:
        """Return the provider's id of the tool call that `step` executes, if a model requested that call."""
        if not isinstance(step, ToolCallRequest) or step.operation != "call" or step.direct:
            return None
        exchange = await self._runtime.transcripts.get_exchange(step.source)
        return exchange.calls[step.index].id

    async def _create_scope(self, task: RunningTask, step: Step | None = None) -> ActivityScope:
        if not (self.traces and self.traces.is_sampled(task.record.root)):
            return ActivityScope(task, step)
        root_task = await self._runtime.get_task(task.record.root) if task.record.parent else task
        return ActivityScope(task, step, root_task.record.conversation, is_traced=True)


@contextmanager
def _log_and_suppress_errors() -> Iterator[None]:
    """Log an exception instead of raising it, because a failure to report completed work must not fail the step."""
    try:
        yield
    except Exception:
        log.exception("could not report to traces or metrics")
