"""Exports spans to Langfuse over OTLP, with Langfuse's own attributes, and exports grades as scores.

The SDK's OTLP exporter is not used, because it would send Langfuse the headers and certificates of a collector.
"""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, override

import httpx2
import tenacity
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from pydantic import BaseModel, ValidationError

from perdure.core.logging import log_notice
from perdure.core.utils.text import describe_error, make_preview
from perdure.services.telemetry.destinations import LangfuseConfig

_MAX_REQUEST_BYTES = 2_000_000
_REQUEST_TIMEOUT_SECONDS = 10
_BACKOFF_SECONDS = (0.25, 1, 4)  # before each retry of a network or server error
_MAX_ATTEMPTS = 10  # including those that were rate limited
_MAX_RATE_LIMIT_SECONDS = 60  # Langfuse's rate limits are per minute
_OBSERVATION_TYPES = {
    "embeddings": "embedding",
    "invoke_workflow": "chain",
    "invoke_agent": "agent",
    "chat": "generation",
    "execute_tool": "tool",
    "retrieval": "retriever",
    "check": "guardrail",
    "note": "event",
}
_SCORE_VALUE = "gen_ai.evaluation.score.value"
_SCORE_LABEL = "gen_ai.evaluation.score.label"
_CONTENT_ATTRIBUTES = {
    "input": ("gen_ai.input.messages", "gen_ai.tool.call.arguments", "gen_ai.retrieval.query.text", "perdure.input"),
    "output": ("gen_ai.output.messages", "gen_ai.tool.call.result", "gen_ai.retrieval.documents", "perdure.output"),
}


class LangfuseProcessor(SpanProcessor):
    """Samples spans and queues them. Scores have a separate queue and thread, so that they do not delay spans."""

    def __init__(self, config: LangfuseConfig) -> None:
        self._api = _LangfuseApi(config)
        self._sampler = TraceIdRatioBased(config.sample_rate)
        self._span_queue = BatchSpanProcessor(_SpanExporter(config, self._api))
        self._score_queue = BatchSpanProcessor(_ScoreExporter(config, self._api))

    def get_rate_limit_deadline(self) -> float:
        """Return the `time.monotonic()` value at which the latest wait for a rate limit ends."""
        return self._api.rate_limit_deadline

    @override
    def on_end(self, span: ReadableSpan) -> None:
        if self._sampler.should_sample(None, span.context.trace_id, "").decision is Decision.DROP:
            return
        queue = self._score_queue if _is_score(span.attributes or {}) else self._span_queue
        queue.on_end(span)

    @override
    def shutdown(self) -> None:
        score_thread = threading.Thread(
            target=_drain_queue, args=[self._score_queue], name="perdure-scores", daemon=True
        )
        score_thread.start()
        _drain_queue(self._span_queue)
        score_thread.join()
        self._api.close()


def _drain_queue(queue: BatchSpanProcessor) -> None:
    """Flush `queue` and shut it down. `shutdown` alone times out after 30 s, and a rate limit can last longer."""
    queue.force_flush()
    queue.shutdown()  # type: ignore[no-untyped-call]


class _BatchExporter(SpanExporter, ABC):
    """Encodes and sends a batch, which it splits recursively until each request is within `_MAX_REQUEST_BYTES`."""

    def __init__(self, config: LangfuseConfig, api: _LangfuseApi) -> None:
        self._config = config
        self._api = api

    @override
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        body = self._encode_batch(spans)
        if len(spans) > 1 and len(body) > _MAX_REQUEST_BYTES:
            middle_index = len(spans) // 2
            results = {self.export(spans[:middle_index]), self.export(spans[middle_index:])}
            is_sent = results == {SpanExportResult.SUCCESS}
        else:
            is_sent = self._send_batch(body)
        return SpanExportResult.SUCCESS if is_sent else SpanExportResult.FAILURE

    @abstractmethod
    def _encode_batch(self, spans: Sequence[ReadableSpan]) -> bytes: ...

    @abstractmethod
    def _send_batch(self, body: bytes) -> bool: ...


class _SpanExporter(_BatchExporter):
    @override
    def _encode_batch(self, spans: Sequence[ReadableSpan]) -> bytes:
        return encode_spans([self._build_observation(span) for span in spans]).SerializePartialToString()

    @override
    def _send_batch(self, body: bytes) -> bool:
        headers = {"Content-Type": "application/x-protobuf", "x-langfuse-ingestion-version": "4"}
        return self._api.post_with_retries("/api/public/otel/v1/traces", body, headers)

    def _build_observation(self, span: ReadableSpan) -> ReadableSpan:
        """Return a copy of `span` that has Langfuse's attributes."""
        attributes: dict[str, Any] = dict(span.attributes or {})
        operation = attributes.get("gen_ai.operation.name") or attributes.get("perdure.kind", "")
        langfuse_values = {
            "trace.name": attributes.get("perdure.root_agent"),
            "trace.tags": [attributes["perdure.trial"]] if "perdure.trial" in attributes else None,
            "trace.metadata.task_id": attributes.get("perdure.task.id"),
            "trace.metadata.tenant": attributes.get("perdure.tenant"),
            "environment": self._config.environment,
            "release": self._config.release,
            "observation.type": _OBSERVATION_TYPES.get(operation),
            "observation.metadata.agent": attributes.get("gen_ai.agent.name"),
            "observation.metadata.purpose": attributes.get("perdure.purpose"),
        }
        if span.instrumentation_scope and span.instrumentation_scope.name == "perdure":
            langfuse_values |= _pop_content(attributes)
        if "gen_ai.usage.input_tokens" in attributes and "perdure.kind" in attributes:
            langfuse_values |= _build_generation_values(attributes, (span.start_time or 0) / 1e9)

        added_attributes = {f"langfuse.{name}": value for name, value in langfuse_values.items() if value is not None}
        return ReadableSpan(
            name=span.name,
            context=span.context,
            parent=span.parent,
            resource=span.resource,
            attributes=added_attributes | attributes,
            events=span.events,
            links=span.links,
            kind=span.kind,
            status=span.status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )


class _ScoreExporter(_BatchExporter):
    @override
    def _encode_batch(self, spans: Sequence[ReadableSpan]) -> bytes:
        return json.dumps({"batch": [self._build_score_event(span) for span in spans]}).encode()

    @override
    def _send_batch(self, body: bytes) -> bool:
        # Every Langfuse release accepts batches here. Only recent releases accept them at `/api/public/scores`.
        return self._api.post_with_retries("/api/public/ingestion", body, {"Content-Type": "application/json"})

    def _build_score_event(self, span: ReadableSpan) -> dict[str, Any]:
        attributes = span.attributes or {}
        trace_id = f"{span.context.trace_id:032x}"
        score_id = f"{trace_id}-{span.context.span_id:016x}"  # deterministic, so that a retry creates no duplicate
        score = {
            "id": score_id,
            "traceId": trace_id,
            "name": attributes["gen_ai.evaluation.name"],
            "value": attributes.get(_SCORE_VALUE, attributes.get(_SCORE_LABEL)),
            "dataType": _get_score_type(attributes),
            "comment": attributes.get("gen_ai.evaluation.explanation"),
            "environment": self._config.environment,
        }
        return {
            "id": score_id,
            "type": "score-create",
            "timestamp": datetime.fromtimestamp((span.end_time or 0) / 1e9, UTC).isoformat(),
            "body": {name: value for name, value in score.items() if value is not None},
        }


def _is_score(attributes: Mapping[str, Any]) -> bool:
    return "gen_ai.evaluation.name" in attributes and (_SCORE_VALUE in attributes or _SCORE_LABEL in attributes)


def _get_score_type(attributes: Mapping[str, Any]) -> str:
    if _SCORE_VALUE not in attributes:
        return "CATEGORICAL"
    return "BOOLEAN" if _SCORE_LABEL in attributes else "NUMERIC"


def _pop_content(attributes: dict[str, Any]) -> dict[str, Any]:
    """Remove the content from `attributes`, and return it as an observation's input and output.

    For a task's span, these are the plain text of the goal and of the answer.
    """
    is_task_span = attributes.get("gen_ai.operation.name", "").startswith("invoke_")
    content = {}
    for direction, names in _CONTENT_ATTRIBUTES.items():
        for name in names:
            if name not in attributes:
                continue
            value = attributes.pop(name)
            if is_task_span:
                value = "".join(part["content"] for part in _parse_list(value)[0]["parts"])
            content[direction] = value

    if system_parts := attributes.pop("gen_ai.system_instructions", None):
        system_message = {"role": "system", "parts": _parse_list(system_parts)}
        content["input"] = [system_message, *_parse_list(content.get("input", []))]
    return {
        f"observation.{direction}": value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, default=dict)
        for direction, value in content.items()
    }


def _parse_list(value: Any) -> Any:
    """Return a list attribute in its structured form. Other instrumentations may record it as a JSON string."""
    return json.loads(value) if isinstance(value, str) else value


def _build_generation_values(attributes: Mapping[str, Any], start_timestamp: float) -> dict[str, Any]:
    usage = {direction: attributes.get(f"gen_ai.usage.{direction}_tokens", 0) for direction in ("input", "output")}
    if cached_tokens := attributes.get("gen_ai.usage.cache_read.input_tokens"):
        # Langfuse sums all token types, so `input` must exclude the cached tokens.
        usage["input"] -= cached_tokens
        usage["input_cached_tokens"] = cached_tokens

    values = {
        "observation.model.name": attributes["gen_ai.request.model"],
        "observation.usage_details": json.dumps(usage),
    }
    if "perdure.cost_usd" in attributes:
        values["observation.cost_details"] = json.dumps({"total": attributes["perdure.cost_usd"]})
    first_chunk_seconds = attributes.get("gen_ai.response.time_to_first_chunk")
    if first_chunk_seconds is not None:
        completion_start = datetime.fromtimestamp(start_timestamp + first_chunk_seconds, UTC)
        values["observation.completion_start_time"] = completion_start.isoformat()
    return values


class _EventError(BaseModel):
    status: int
    message: str | None = None


class _BatchResponse(BaseModel):
    """The body of a 207 response to a batch, which lists the rejected events."""

    errors: list[_EventError] = []


@dataclass(frozen=True)
class _RequestFailure:
    description: str
    status: int | None = None  # None for a network error
    retry_after: str = ""  # the response header

    @property
    def is_rate_limit(self) -> bool:
        return self.status == HTTPStatus.TOO_MANY_REQUESTS

    @property
    def is_retryable(self) -> bool:
        return self.is_rate_limit or self.status is None or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def remedy(self) -> str:
        if self.is_rate_limit:
            return "Lower LANGFUSE_SAMPLE_RATE, or raise the project's rate limit."
        if self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "Check LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY, and the region in LANGFUSE_BASE_URL."
        return "Check LANGFUSE_BASE_URL."


class _LangfuseApi:
    """A blocking HTTP client for Langfuse's ingestion endpoints."""

    def __init__(self, config: LangfuseConfig) -> None:
        self.rate_limit_deadline = 0.0
        self._client = httpx2.Client(
            base_url=config.url, auth=(config.public_key, config.secret_key), timeout=_REQUEST_TIMEOUT_SECONDS
        )

    def post_with_retries(self, path: str, body: bytes, headers: dict[str, str]) -> bool:
        """Return whether Langfuse accepted `body`, and log the failure if not. Requests are idempotent by their ids."""
        failures: list[_RequestFailure] = []

        def try_request() -> bool:
            failure = self._post_once(path, body, headers)
            if failure:
                failures.append(failure)
            return failure is None

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda is_sent: not is_sent and _should_retry(failures)),
            wait=lambda _: self._schedule_retry(failures),
        )
        if retrying(try_request):
            return True
        log_notice("could not send to Langfuse", path=path, error=f"{failures[-1].description}. {failures[-1].remedy}")
        return False

    def close(self) -> None:
        self._client.close()

    def _post_once(self, path: str, body: bytes, headers: dict[str, str]) -> _RequestFailure | None:
        try:
            response = self._client.post(path, content=body, headers=headers)
        except httpx2.HTTPError as error:
            return _RequestFailure(describe_error(error))

        rejection = _find_rejection(response)
        if rejection is None:
            return None
        description = f"HTTP {rejection.status}, {make_preview(rejection.message or '')}"
        return _RequestFailure(description, rejection.status, response.headers.get("Retry-After", ""))

    def _schedule_retry(self, failures: Sequence[_RequestFailure]) -> float:
        """Return the delay before the next attempt. For a rate limit, also advance `rate_limit_deadline`."""
        failure = failures[-1]
        if not failure.is_rate_limit:
            return _BACKOFF_SECONDS[_count_errors(failures) - 1]

        delay_seconds = (
            max(1, int(failure.retry_after)) if failure.retry_after.isdecimal() else 2 ** (len(failures) - 1)
        )
        delay_seconds = min(delay_seconds, _MAX_RATE_LIMIT_SECONDS)
        self.rate_limit_deadline = max(self.rate_limit_deadline, time.monotonic() + delay_seconds)
        return delay_seconds


def _should_retry(failures: Sequence[_RequestFailure]) -> bool:
    has_attempts_left = len(failures) < _MAX_ATTEMPTS and _count_errors(failures) <= len(_BACKOFF_SECONDS)
    return failures[-1].is_retryable and has_attempts_left


def _count_errors(failures: Sequence[_RequestFailure]) -> int:
    """Return the number of `failures` that were not rate limits."""
    return sum(not failure.is_rate_limit for failure in failures)


def _find_rejection(response: httpx2.Response) -> _EventError | None:
    """Return the error in `response`. Of a batch's errors, return the highest status, since a 5xx is retryable."""
    if not response.is_success:
        return _EventError(status=response.status_code, message=response.text)
    if response.status_code != HTTPStatus.MULTI_STATUS:
        return None
    try:
        errors = _BatchResponse.model_validate_json(response.content).errors
    except ValidationError:
        return _EventError(status=response.status_code, message=response.text)
    return max(errors, key=lambda error: error.status, default=None)
