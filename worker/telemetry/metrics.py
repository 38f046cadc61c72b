"""Prometheus metrics. Label values come from the app's declarations and from task labels, never from model output."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from perdure.core.payloads.base import FinalStatus
from perdure.core.payloads.contract import DEFAULT_PRIORITY
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.observer import Retrieval
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, EmbeddingAction, MiddlewareAction, ModelAction, NoteAction, WaitAction
from perdure.store.listings import ListingStore
from perdure.store.tasks import TaskRecord
from perdure.worker.telemetry.scope import get_action_label, get_error_label

DURATION_BUCKETS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 900, 3600),
)
WAIT_BUCKETS = (1, 5, 15, 60, 300, 900, 1800, 3600, 4 * 3600, 12 * 3600, 86_400, 3 * 86_400, 7 * 86_400)
# The cardinality limit of one metric. An MCP server can rename its tools, and a fork can name any model.
MAX_SERIES = 500
MAX_LABEL_NAMES = 10
MAX_LABEL_VALUES = 20
_UNBOUNDED_LABELS = ("name", "model", "tool", "value")
_OVERFLOW_VALUE = "other"
_QUERY_TIMEOUT_SECONDS = 2


class _SeriesCache(dict[tuple[str, ...], Any]):
    """The series of one metric by label values. A lookup here is faster than `metric.labels`.

    After `MAX_SERIES` series, the unbounded label of any new series is replaced with `_OVERFLOW_VALUE`.
    """

    def __init__(self, metric: Counter | Histogram, label_names: list[str]) -> None:
        self._metric = metric
        unbounded_indexes = (index for index, name in enumerate(label_names) if name in _UNBOUNDED_LABELS)
        self._unbounded_index = next(unbounded_indexes, 0)

    def __missing__(self, label_values: tuple[str, ...]) -> Any:
        if len(self) < MAX_SERIES:
            return self.setdefault(label_values, self._metric.labels(*label_values))
        overflow_values = list(label_values)
        overflow_values[self._unbounded_index] = _OVERFLOW_VALUE
        return self._metric.labels(*overflow_values)


class Metrics:
    """The metrics of one worker, which is also their Prometheus collector."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._values_by_task_label: dict[str, set[str]] = {}
        self._gauges: list[Metric] = []

        self._stage_seconds = self._add_histogram(
            "stage_seconds", "Duration of each stage.", ["stage", "agent", "name"], DURATION_BUCKETS
        )
        self._first_token_seconds = self._add_histogram(
            "first_token_seconds", "Time to a streamed call's first token.", ["agent", "model"], DURATION_BUCKETS
        )
        self._wait_seconds = self._add_histogram(
            "wait_seconds", "Duration of waits for human input.", ["agent", "kind", "decision"], WAIT_BUCKETS
        )

        model_labels = ["agent", "model", "purpose"]
        self._tokens = self._add_counter("tokens", "Input and output tokens.", [*model_labels, "type"])
        self._cached_tokens = self._add_counter("cached_tokens", "Input tokens read from a prompt cache.", model_labels)
        self._cost = self._add_counter("cost_usd", "Cost of calls to models with a known price.", model_labels)
        self._tasks = self._add_counter("tasks", "Root tasks that ended.", ["agent", "status"])
        self._errors = self._add_counter("errors", "Failures by kind.", ["stage", "agent", "name", "kind"])
        self._retries = self._add_counter("tool_retries", "Attempts of a tool call after the first.", ["agent", "tool"])

        task_labels = ["label", "value", "priority"]
        self._labelled_tasks = self._add_counter(
            "labelled_tasks", "Root tasks that ended, by task label and priority.", [*task_labels, "status"]
        )
        self._labelled_tokens = self._add_counter("labelled_tokens", "Tokens by task label and priority.", task_labels)
        self._labelled_cost = self._add_counter("labelled_cost_usd", "Cost by task label and priority.", task_labels)

        # These series start at 0, because Prometheus's `rate` misses the event that creates a series.
        for agent_name, status in product(runtime.app.agents, get_args(FinalStatus)):
            self._tasks[agent_name, status].inc(0)

    def record_action(self, task: RunningTask, action: Action, started_at: datetime) -> None:
        """Record the duration, the error and the usage of a completed ledger row."""
        agent_name = task.record.agent
        action_label = get_action_label(task, action)
        duration = _compute_duration(started_at, action.ended_at)
        if isinstance(action, WaitAction):
            decision = action.response.decision if action.response else "withdrawn"
            self._wait_seconds[agent_name, action_label, decision].observe(duration)
            return
        if isinstance(action, MiddlewareAction | NoteAction) or action.status == "cancelled":
            return

        self._stage_seconds[action.kind, agent_name, action_label].observe(duration)
        if error_kind := get_error_label(action):
            self.record_error(action.kind, agent_name, action_label, error_kind)
        if isinstance(action, ModelAction | EmbeddingAction):
            self._record_usage(task.record, action)
        elif action.attempts > 1:
            self._retries[agent_name, action_label].inc(action.attempts - 1)

    def record_retrieval(self, task: RunningTask, retrieval: Retrieval) -> None:
        """Record the duration of a search, and its error if it failed."""
        labels = ("retrieval", task.record.agent, retrieval.source)
        self._stage_seconds[labels].observe(_compute_duration(retrieval.started_at, retrieval.ended_at))
        if retrieval.error:
            self.record_error(*labels, type(retrieval.error).__name__)

    def record_task(self, record: TaskRecord) -> None:
        """Record the duration and the final status of a root task or a team member."""
        stage = "member" if record.parent else "task"
        self._stage_seconds[stage, record.agent, ""].observe(_compute_duration(record.started_at, record.ended_at))
        if not record.parent:
            self._tasks[record.agent, record.status].inc()
            for task_labels in self._iterate_task_labels(record):
                self._labelled_tasks[*task_labels, record.status].inc()
        if record.status == "failed":
            self.record_error(stage, record.agent, "", "failed")

    def record_error(self, stage: str, agent_name: str, name: str, error_kind: str) -> None:
        """Increment `perdure_errors_total`. `name` is the model, tool, source or activity that failed."""
        self._errors[stage, agent_name, name, error_kind].inc()

    async def render_exposition(self) -> bytes:
        """Return all metrics in Prometheus's text format. The wait gauges are omitted if the database times out."""
        breaker_gauge = self._build_breaker_gauge()
        wait_gauges: list[Metric] = []
        if self._runtime.lease.is_fresh:
            query = self._runtime.run_in_background(self._query_wait_gauges())
            # The query is shielded, because waiting for its cancellation can take as long as the query itself.
            with suppress(TimeoutError):
                wait_gauges = await asyncio.wait_for(asyncio.shield(query), _QUERY_TIMEOUT_SECONDS)
            query.cancel()
        self._gauges = [breaker_gauge, *wait_gauges]
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yield every metric family without its `_created` samples. `generate_latest` calls this."""
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        yield from self._gauges

    def _add_counter(self, name: str, description: str, label_names: list[str]) -> _SeriesCache:
        counter = Counter(name, description, label_names, namespace="perdure", registry=self._registry)
        return _SeriesCache(counter, label_names)

    def _add_histogram(
        self, name: str, description: str, label_names: list[str], buckets: tuple[float, ...]
    ) -> _SeriesCache:
        histogram = Histogram(
            name, description, label_names, namespace="perdure", registry=self._registry, buckets=buckets
        )
        return _SeriesCache(histogram, label_names)

    def _record_usage(self, record: TaskRecord, action: ModelAction | EmbeddingAction) -> None:
        default_purpose = "step" if isinstance(action, ModelAction) else "embed"
        labels = (record.agent, action.name, action.purpose or default_purpose)
        self._cached_tokens[labels].inc(action.cached_tokens or 0)
        self._tokens[*labels, "input"].inc(action.input_tokens)
        self._tokens[*labels, "output"].inc(action.output_tokens)
        if action.cost_usd is not None:
            self._cost[labels].inc(action.cost_usd)
        if action.first_token is not None:
            self._first_token_seconds[record.agent, action.name].observe(action.first_token)

        for task_labels in self._iterate_task_labels(record):
            self._labelled_tokens[task_labels].inc(action.input_tokens + action.output_tokens)
            self._labelled_cost[task_labels].inc(action.cost_usd or 0)

    def _iterate_task_labels(self, record: TaskRecord) -> Iterator[tuple[str, str, str]]:
        """Yield the label name, value and priority of the series for all tasks, and of one series per task label.

        Clients can choose any labels, so only the first `MAX_LABEL_NAMES` names and the first `MAX_LABEL_VALUES` values
        of each name get a series.
        """
        priority = str(record.priority or DEFAULT_PRIORITY)
        yield "", "", priority
        for name, value in (record.labels or {}).items():
            if name not in self._values_by_task_label and len(self._values_by_task_label) >= MAX_LABEL_NAMES:
                continue
            tracked_values = self._values_by_task_label.setdefault(name, set())
            if len(tracked_values) < MAX_LABEL_VALUES:
                tracked_values.add(value)
            yield name, value if value in tracked_values else _OVERFLOW_VALUE, priority

    def _build_breaker_gauge(self) -> Metric:
        is_open_by_tool: dict[tuple[str, str], bool] = {}
        for (agent_name, tool_name, _), breaker in self._runtime.circuit_breakers.items():
            labels = (agent_name, tool_name)
            is_open_by_tool[labels] = is_open_by_tool.get(labels, False) or breaker.is_open

        gauge = GaugeMetricFamily(
            "perdure_breaker_open", "1 while a tool's circuit breaker is open for any tenant.", labels=["agent", "tool"]
        )
        for labels, is_open in is_open_by_tool.items():
            gauge.add_metric(labels, is_open)
        return gauge

    async def _query_wait_gauges(self) -> list[Metric]:
        """Return the gauges of pending waits. They come from the database, because a wait occupies no worker."""
        label_names = ["agent", "kind"]
        count_gauge = GaugeMetricFamily(
            "perdure_waiting", "Pending waits for human input, in the whole database.", labels=label_names
        )
        age_gauge = GaugeMetricFamily(
            "perdure_waiting_oldest_seconds", "Age of the oldest pending wait.", labels=label_names
        )
        for agent_name, kind, wait_count, oldest_started_at in await ListingStore(self._runtime.database).count_waits():
            count_gauge.add_metric([agent_name, kind], wait_count)
            age_gauge.add_metric([agent_name, kind], _compute_duration(oldest_started_at, None))
        return [count_gauge, age_gauge]


def _compute_duration(started_at: datetime, ended_at: datetime | None) -> float:
    """Return the seconds until `ended_at`, or until now. Clock skew between machines cannot make it negative."""
    return max(0, ((ended_at or get_utc_now()) - started_at).total_seconds())
