"""The interface through which a worker reports events to telemetry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import structlog

from perdure.core.masking.redaction import AGENT_PATTERNS
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.steps import Step
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.task import RunningTask
from perdure.services.search.billing import PAYING_TASK


class RetrievedItem(NamedTuple):
    """One result of a search."""

    id: str
    score: float
    content: str


@dataclass
class Retrieval:
    """One search of memory, knowledge or lessons."""

    source: str
    query: str
    items: list[RetrievedItem] = field(default_factory=list)
    error: Exception | None = None
    started_at: datetime = field(default_factory=get_utc_now)
    ended_at: datetime = field(default_factory=get_utc_now)


class Observer:
    """The default observer, which only adds the task to log entries. A subclass exports traces and metrics."""

    async def bind_task(self, task: RunningTask, step: Step | None = None) -> None:
        """Attribute the rest of this activity, including user code, to `task`. The trace id is the root task's key."""
        record = task.record
        structlog.contextvars.bind_contextvars(task_id=record.id, trace_id=record.root, agent=record.agent)
        PAYING_TASK.set(record)
        AGENT_PATTERNS.set(tuple(task.masking.patterns.items()))

    @contextmanager
    def observe_retrieval(self, task: RunningTask, source: str, query: str) -> Iterator[Retrieval]:
        """Observe a search of memory, knowledge or lessons. The caller fills in the yielded `Retrieval`."""
        yield Retrieval(source, query)

    def on_task_started(self) -> None:
        """Report that a task has been recorded for the first time. A retry or a reset is not reported."""

    def on_model_failed(self, task: RunningTask, model: str, error: Exception, started_at: datetime) -> None:
        """Report a failed model attempt that has no ledger row."""

    def on_step_failed(self, name: str, error: Exception) -> None:
        """Report that an activity has raised an unexpected error."""

    async def on_task_ended(self, key: str, usage: Usage | None = None) -> None:
        """Report that a task's outcome has been recorded."""
