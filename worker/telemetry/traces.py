"""Exports spans. A span is created only after its work has ended, so none stays open and no context is propagated."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from importlib.metadata import version
from typing import Any, override

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.steps import ToolCallRequest
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import describe_error
from perdure.services.telemetry.destinations import LangfuseConfig
from perdure.services.telemetry.exporters import create_pipelines
from perdure.store.actions import Action
from perdure.store.tasks import TaskRecord
from perdure.worker.telemetry.scope import CURRENT_SCOPE, ActivityScope
from perdure.worker.telemetry.spans import (
    SpanBuilder,
    SpanData,
    build_common_attributes,
    derive_action_span_id,
    derive_span_id,
)

# The attributes in which instrumented libraries record prompts, replies, arguments, results and error messages.
_CONTENT_ATTRIBUTE_PREFIXES = (
    "gen_ai.input.",
    "gen_ai.output.messages",
    "gen_ai.system_instructions",
    "gen_ai.prompt",
    "gen_ai.completion",
    "gen_ai.tool.call.arguments",
    "gen_ai.tool.call.result",
    "gen_ai.retrieval.",
    "gen_ai.memory.query.text",
    "gen_ai.memory.records",
    "gen_ai.evaluation.explanation",
    "exception.message",
    "exception.stacktrace",
)

_CURRENT_TRACES: ContextVar[Traces | None] = ContextVar("perdure.traces", default=None)


class Traces:
    """Sends one worker's spans to every destination. `create_pipelines` describes the constructor's arguments.

    Raises:
        PerdureError: An `OTEL_*` variable is invalid.
    """

    def __init__(
        self, exporter_names: Collection[str], langfuse_config: LangfuseConfig | None, *, include_content: bool | None
    ) -> None:
        self._instrumentation_scope = InstrumentationScope("perdure", version("perdure"))
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "perdure"}))

        try:
            self._provider = TracerProvider(resource=self._resource, shutdown_on_exit=False)
            self._pipelines = create_pipelines(exporter_names, langfuse_config, include_content=include_content)
        except (ValueError, RuntimeError, OSError) as error:
            raise PerdureError(f"Cannot set up tracing: {describe_error(error)}. Check the OTEL_* variables.") from None
        self._provider.add_span_processor(_UserSpanForwarder())

    def is_sampled(self, root_key: str) -> bool:
        """Return whether a root task is traced. This depends only on the trace id, so all workers agree."""
        sampling_result = self._provider.sampler.should_sample(context.Context(), int(root_key, 16), "")
        return sampling_result.decision is Decision.RECORD_AND_SAMPLE

    def attach_context(self, scope: ActivityScope) -> None:
        """Make the tool call's span, or otherwise the agent's span, the parent of spans that user code starts."""
        _CURRENT_TRACES.set(self)
        # The global provider is set this late so that an app has had the chance to set its own.
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self._provider)

        parent_key = scope.step.key if isinstance(scope.step, ToolCallRequest) else scope.task.record.key
        parent_span = trace.NonRecordingSpan(_build_span_context(scope, derive_span_id(parent_key)))
        context.attach(trace.set_span_in_context(parent_span))

    def send_initial_retrievals(self, scope: ActivityScope) -> None:
        """Export the searches that ran while the task started, as children of the agent's span."""
        self._send_retrievals(scope, derive_span_id(scope.task.record.key))

    def send_task(
        self, scope: ActivityScope, record: TaskRecord, usage: Usage | None, *, has_ended_before: bool
    ) -> None:
        """Export the spans of a task that has ended."""
        self._send_spans(
            scope, lambda builder: builder.build_task_spans(record, usage, has_ended_before=has_ended_before)
        )

    def send_action(self, scope: ActivityScope, action: Action, started_at: datetime, tool_call_id: str | None) -> None:
        """Export the span of a completed ledger row, and the searches of its step."""
        self._send_spans(scope, lambda builder: [builder.build_action_span(action, started_at, tool_call_id)])
        if scope.step and scope.step.key == action.key:
            self._send_retrievals(scope, derive_action_span_id(action))

    def send_failed_model_call(
        self, scope: ActivityScope, model_name: str, error: Exception, started_at: datetime
    ) -> None:
        """Export the span of a model call attempt that got no reply."""
        self._send_spans(scope, lambda builder: [builder.build_failed_call_span(model_name, error, started_at)])

    def send_user_span(self, scope: ActivityScope, span: ReadableSpan) -> None:
        """Redact and export a span that user code or an instrumented library created."""
        for pipeline in self._pipelines:
            redacted_span = self._redact_user_span(scope, span, include_content=pipeline.max_text_chars > 0)
            pipeline.processor.on_end(redacted_span)

    async def close(self) -> None:
        """Flush and close all destinations concurrently."""
        await asyncio.gather(*(pipeline.flush_and_close() for pipeline in self._pipelines))

    def _redact_user_span(self, scope: ActivityScope, span: ReadableSpan, *, include_content: bool) -> ReadableSpan:
        redactor = scope.redactor

        def redact_attributes(attributes: Mapping[str, Any] | None) -> Any:
            allowed_attributes = {
                name: value
                for name, value in (attributes or {}).items()
                if include_content or not name.startswith(_CONTENT_ATTRIBUTE_PREFIXES)
            }
            return redactor.redact_value(allowed_attributes)

        events = [
            Event(redactor.redact_text(event.name), redact_attributes(event.attributes), event.timestamp)
            for event in span.events
            if include_content or not event.name.startswith("gen_ai.")
        ]
        description = span.status.description if include_content else None
        return ReadableSpan(
            name=redactor.redact_text(span.name),
            context=span.context,
            parent=span.parent,
            resource=self._resource,
            attributes=_drop_none_values(build_common_attributes(scope)) | redact_attributes(span.attributes),
            events=events,
            links=span.links,
            kind=span.kind,
            status=Status(span.status.status_code, redactor.redact_text(description) if description else None),
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )

    def _send_retrievals(self, scope: ActivityScope, parent_id: str) -> None:
        retrievals = scope.retrievals.values()
        self._send_spans(
            scope, lambda builder: [builder.build_retrieval_span(retrieval, parent_id) for retrieval in retrievals]
        )
        scope.retrievals.clear()

    def _send_spans(self, scope: ActivityScope, build_spans: Callable[[SpanBuilder], Iterable[SpanData]]) -> None:
        """Build the spans separately for each destination, so that content reaches only those that allow it."""
        for pipeline in self._pipelines:
            for span in build_spans(SpanBuilder(scope, pipeline.max_text_chars)):
                pipeline.processor.on_end(self._convert_span(scope, span))

    def _convert_span(self, scope: ActivityScope, span: SpanData) -> ReadableSpan:
        attributes = build_common_attributes(scope) | span.attributes | {"error.type": span.error_type}
        return ReadableSpan(
            name=span.name,
            context=_build_span_context(scope, span.id),
            parent=_build_span_context(scope, span.parent_id) if span.parent_id else None,
            resource=self._resource,
            attributes=_drop_none_values(attributes),
            kind=SpanKind.CLIENT if span.is_client_call else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, span.error_message or span.error_type) if span.error_type else Status(),
            start_time=_to_nanoseconds(span.started_at),
            end_time=_to_nanoseconds(max(span.started_at, span.ended_at or get_utc_now())),
            instrumentation_scope=self._instrumentation_scope,
        )


class _UserSpanForwarder(SpanProcessor):
    """Forwards spans from the global provider to the current worker's `Traces`.

    The global provider can be set only once in a process, so the worker is looked up for each span.
    """

    @override
    def on_end(self, span: ReadableSpan) -> None:
        scope = CURRENT_SCOPE.get()
        traces = _CURRENT_TRACES.get()
        if scope and scope.is_traced and traces:
            traces.send_user_span(scope, span)


def _build_span_context(scope: ActivityScope, span_id: str) -> SpanContext:
    """Return the context of a span in the task's trace, whose id is the root task's key."""
    flags = TraceFlags(TraceFlags.SAMPLED if scope.is_traced else TraceFlags.DEFAULT)
    return SpanContext(int(scope.task.record.root, 16), int(span_id, 16), is_remote=False, trace_flags=flags)


def _drop_none_values(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _to_nanoseconds(timestamp: datetime) -> int:
    return round(timestamp.timestamp() * 1e6) * 1000
