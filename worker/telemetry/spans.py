"""Builds the spans of tasks, ledger rows and searches, following OpenTelemetry's GenAI semantic conventions 0.1.0."""

from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from math import isfinite
from typing import Any

from perdure.core.payloads.contract import Usage
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, describe_error, to_text
from perdure.runtime.observer import Retrieval
from perdure.store.actions import (
    Action,
    CallAction,
    CheckAction,
    EmbeddingAction,
    ModelAction,
    NoteAction,
    ToolAction,
    WaitAction,
)
from perdure.store.exchange import Exchange
from perdure.store.tasks import TaskRecord
from perdure.tools import catalog
from perdure.worker.telemetry.scope import ActivityScope, get_action_label, get_error_label

# The value of `gen_ai.provider.name`, where it differs from the prefix of a model name.
_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "local": "llama.cpp",
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "moonshotai": "moonshot_ai",
    "xai": "x_ai",
}
_MAX_RETRIEVED_DOCUMENTS = 10
_SPAN_ID_CHARS = 16
_REQUEST_SETTINGS = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty")

_MAX_ATTRIBUTE_DEPTH = 20  # Protobuf parsers accept 100 nested messages, and each JSON object takes three

type _Attributes = dict[str, Any]  # an attribute whose value is None is not exported


@dataclass
class SpanData:
    """A finished span, independent of the OpenTelemetry SDK. Ids are hexadecimal."""

    name: str
    id: str
    parent_id: str | None
    started_at: datetime
    ended_at: datetime | None
    attributes: _Attributes = field(default_factory=dict)
    error_type: str | None = None
    error_message: str | None = None  # exported only if there is an `error_type`
    is_client_call: bool = False


def derive_span_id(key: str, *qualifiers: object) -> str:
    """Return a deterministic span id, so that any worker can refer to the span of a task or of a ledger row.

    Without `qualifiers`, the id is a prefix of `key`.
    """
    source = compute_digest(key, *qualifiers) if qualifiers else key
    return source[:_SPAN_ID_CHARS]


def derive_action_span_id(action: Action) -> str:
    """Return the span id of `action`. A cancelled action has a different id, because a reset may still run it."""
    if action.status == "cancelled":
        return derive_span_id(action.key, str(action.ended_at))
    return derive_span_id(action.key)


def build_common_attributes(scope: ActivityScope) -> _Attributes:
    """Return the attributes that every span of a task repeats, because backends filter spans individually."""
    task = scope.task
    trial_kind = None
    if task.trial:
        trial_kind = "fork" if task.trial.fork_action_key else "evaluation"
    return {
        "perdure.task.id": task.record.root_id,
        "perdure.tenant": task.record.tenant,
        "perdure.trial": trial_kind,
        "perdure.root_agent": next(iter(task.definition.agents)),
        "gen_ai.agent.name": task.record.agent,
        "gen_ai.conversation.id": scope.conversation,
        "session.id": scope.conversation,
        "user.id": task.record.user,
    }


class SpanBuilder:
    """Builds one task's spans for one destination.

    Args:
        scope: The task and its redactor.
        max_text_chars: The length at which each text is truncated. With 0, spans have no content.
    """

    def __init__(self, scope: ActivityScope, max_text_chars: int) -> None:
        self._scope = scope
        self._task = scope.task
        self._max_text_chars = max_text_chars
        self._agent_span_id = derive_span_id(scope.task.record.key)

    def build_task_spans(self, record: TaskRecord, usage: Usage | None, *, has_ended_before: bool) -> list[SpanData]:
        """Return the `invoke_agent` span and, for a root task, the `invoke_workflow` span that is its parent.

        Token totals use `perdure.usage`. Backends sum `gen_ai.usage` over all spans, so they would count them twice.
        """
        answer = record.answer if record.output is None else record.output
        usage_totals = asdict(usage) if usage else {}
        attributes = {
            "perdure.status": record.status,
            "perdure.reason": self._redact_text(record.reason),
            "gen_ai.input.messages": self._export_list([self._build_message("user", record.goal)]),
            "gen_ai.output.messages": self._export_list([self._build_message("assistant", answer)]),
            **{f"perdure.usage.{name}": total for name, total in usage_totals.items()},
        }
        parent_id = derive_span_id(record.parent) if record.parent else derive_span_id(record.key, "task")
        agent_span = SpanData(
            f"invoke_agent {record.agent}", self._agent_span_id, parent_id, record.started_at, record.ended_at
        )
        agent_span.attributes = attributes | {
            "gen_ai.operation.name": "invoke_agent",
            "perdure.workflow.id": record.id,
            "perdure.strategy": self._task.spec.task_settings.strategy,
        }
        if record.status == "failed":
            agent_span.error_type = "failed"
            agent_span.error_message = self._redact_text(record.reason)

        if has_ended_before:  # an exported span cannot be changed, so the new outcome gets its own span
            return [replace(agent_span, id=derive_span_id(record.key, str(record.ended_at)))]
        if record.parent:
            return [agent_span]
        workflow_span = replace(
            agent_span,
            name=f"invoke_workflow {record.agent}",
            id=parent_id,
            parent_id=None,
            attributes=attributes | {"gen_ai.operation.name": "invoke_workflow"},
        )
        return [agent_span, workflow_span]

    def build_action_span(self, action: Action, started_at: datetime, tool_call_id: str | None) -> SpanData:
        """Return the span of a completed ledger row. `tool_call_id` is the provider's id of a tool call."""
        label = get_action_label(self._task, action)
        span = SpanData(
            name=f"{action.kind} {label}",
            id=derive_action_span_id(action),
            parent_id=self._agent_span_id,
            started_at=started_at,
            ended_at=action.ended_at,
            error_type=get_error_label(action),
        )
        match action:
            case ModelAction():
                span = self._describe_model_call(span, action)
            case EmbeddingAction():
                span = _describe_embedding(span, action)
            case CallAction():
                span = self._describe_tool_call(span, action, label, tool_call_id)
            case WaitAction():
                span = self._describe_wait(span, action)
            case NoteAction() if label == "grade":
                span = self._describe_grade(span, action.output)
            case _:
                span = self._describe_other_action(span, action)

        span.attributes |= {
            "perdure.kind": action.kind,
            "perdure.path": action.path,
            "perdure.status": action.status,
            "perdure.attempts": action.attempts,
            "perdure.decided_by": action.decided_by,
            "perdure.reused": True if action.reused else None,
        }
        return span

    def build_failed_call_span(self, model_name: str, error: Exception, started_at: datetime) -> SpanData:
        """Return the span of a model call attempt that got no reply, and therefore has no ledger row."""
        span = SpanData(
            name="",
            id=derive_span_id(self._agent_span_id, model_name, str(started_at), id(error)),
            parent_id=self._agent_span_id,
            started_at=started_at,
            ended_at=get_utc_now(),
            error_type=type(error).__name__,
            error_message=self._redact_text(str(error)),
        )
        return self._describe_chat_request(span, model_name)

    def build_retrieval_span(self, retrieval: Retrieval, parent_id: str) -> SpanData:
        """Return the span of a search of memory, knowledge or lessons."""
        documents = [self._redact_value(item._asdict()) for item in retrieval.items[:_MAX_RETRIEVED_DOCUMENTS]]
        span = SpanData(
            name=f"retrieval {retrieval.source}",
            id=derive_span_id(parent_id, retrieval.source),
            parent_id=parent_id,
            started_at=retrieval.started_at,
            ended_at=retrieval.ended_at,
            attributes={
                "gen_ai.operation.name": "retrieval",
                "gen_ai.data_source.id": retrieval.source,
                "gen_ai.retrieval.query.text": self._redact_text(retrieval.query),
                "gen_ai.retrieval.documents": self._export_list(documents),
                "perdure.found": len(retrieval.items),
            },
        )
        if retrieval.error:
            span.error_type = type(retrieval.error).__name__
            span.error_message = self._redact_text(describe_error(retrieval.error))
        return span

    def _describe_chat_request(self, span: SpanData, model_name: str) -> SpanData:
        span = _describe_provider_call(span, "chat", model_name)
        settings = self._task.spec.model_settings
        span.attributes |= {f"gen_ai.request.{name}": settings[name] for name in _REQUEST_SETTINGS if name in settings}
        return span

    def _describe_model_call(self, span: SpanData, action: ModelAction) -> SpanData:
        span = self._describe_chat_request(span, action.name)
        span.attributes |= {
            "gen_ai.response.finish_reasons": [_get_finish_reason(action.exchange)],
            "gen_ai.response.time_to_first_chunk": action.first_token,
            "gen_ai.usage.input_tokens": action.input_tokens,
            "gen_ai.usage.output_tokens": action.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": action.cached_tokens or None,
            "perdure.cost_usd": action.cost_usd,
            "perdure.purpose": action.purpose,
        }
        if self._max_text_chars:
            span.error_message = self._redact_text(action.exchange.detail)
            span.attributes |= self._build_model_content(action)
        return span

    def _build_model_content(self, action: ModelAction) -> _Attributes:
        """Return a call's messages. Only new input is included, or a trace would grow quadratically with its steps."""
        exchange = action.exchange
        input_messages = [
            {"role": "tool", "parts": [{"type": "tool_call_response", "response": self._redact_value(result.text)}]}
            for result in exchange.results
        ]
        input_messages += [self._build_message("user", text) for text in exchange.input_texts]

        output_parts = self._build_parts("reasoning", action.thinking) + self._build_parts("text", exchange.text)
        output_parts += [
            {
                "type": "tool_call",
                "id": tool_call.id,
                "name": self._redact_text(tool_call.tool),
                "arguments": self._redact_value(tool_call.arguments),
            }
            for tool_call in exchange.calls
        ]

        attributes = {
            "gen_ai.input.messages": self._export_list(input_messages),
            "gen_ai.output.messages": self._export_list([{"role": "assistant", "parts": output_parts}]),
            "perdure.thought": output_parts[0].get("content") if action.thinking or exchange.calls else None,
        }
        is_first_step = not action.parent and not action.purpose
        if is_first_step:
            instruction_parts = self._build_parts("text", self._task.record.instructions)
            attributes["gen_ai.system_instructions"] = self._export_list(instruction_parts)
        return attributes

    def _describe_tool_call(self, span: SpanData, action: CallAction, label: str, tool_call_id: str | None) -> SpanData:
        # The name of an undeclared tool is model output, so it is content.
        is_declared = catalog.get_pinned_spec(self._task, action.name)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": label if is_declared else self._redact_text(action.name) or label,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": tool_call_id,
            "gen_ai.tool.call.arguments": _to_attribute_value(self._redact_value(action.input)),
            "gen_ai.tool.call.result": _to_attribute_value(self._redact_value(action.output)),
            "perdure.effect": action.effect,
        }
        return replace(
            span,
            name=f"execute_tool {label}" if isinstance(action, ToolAction) else span.name,
            attributes=attributes,
            error_message=self._redact_text(action.explanation) if span.error_type else None,
        )

    def _describe_wait(self, span: SpanData, action: WaitAction) -> SpanData:
        attributes = {"perdure.input": self._redact_text(action.pending.text)}
        if response := action.response:
            attributes["perdure.decision"] = response.decision
            attributes["perdure.output"] = self._redact_text(response.text)
        return replace(span, name=f"wait {action.name}", attributes=attributes)

    def _describe_grade(self, span: SpanData, grade: dict[str, Any]) -> SpanData:
        value = grade["value"]
        is_numeric = isinstance(value, int | float) and isfinite(value)
        attributes = {
            "gen_ai.evaluation.name": grade["name"],
            "gen_ai.evaluation.score.value": float(value) if is_numeric else None,
            "gen_ai.evaluation.score.label": to_text(value) if isinstance(value, str | bool) else None,
            "gen_ai.evaluation.explanation": self._redact_text(grade.get("comment")),
        }
        return replace(span, name=f"grade {grade['name']}", attributes=attributes)

    def _describe_other_action(self, span: SpanData, action: Action) -> SpanData:
        output_text = self._redact_text(action.output)
        return replace(
            span,
            name="check" if isinstance(action, CheckAction) else span.name,
            attributes={"perdure.input": self._redact_text(action.input), "perdure.output": output_text},
            error_message=output_text,
        )

    def _build_message(self, role: str, content: Any) -> dict[str, Any]:
        return {"role": role, "parts": self._build_parts("text", content)}

    def _build_parts(self, part_type: str, content: Any) -> list[dict[str, Any]]:
        text = self._redact_text(content)
        return [{"type": part_type, "content": text}] if text else []

    def _redact_value(self, value: Any) -> Any:
        """Return a JSON value with its secrets redacted and its strings truncated, or None if content is disabled."""
        if not self._max_text_chars:
            return None
        return self._scope.redactor.redact_and_truncate(value, self._max_text_chars)

    def _redact_text(self, value: Any) -> str | None:
        """Return `_redact_value(value)` as text, or None if `value` is empty or content is disabled."""
        if not self._max_text_chars or value is None or value == "":
            return None
        return to_text(self._redact_value(value))

    def _export_list(self, redacted_items: list[Any]) -> Any:
        """Return a list as an attribute value, or None if it is empty or content is disabled."""
        if not self._max_text_chars or not redacted_items:
            return None
        return _to_attribute_value(redacted_items)


def _to_attribute_value(value: Any, depth: int = 0) -> Any:
    """Return a JSON value in which the parts that OTLP cannot encode are replaced with their JSON text."""
    match value:
        case dict() | list() if depth >= _MAX_ATTRIBUTE_DEPTH:
            return to_text(value)
        case dict():
            return {key: _to_attribute_value(item, depth + 1) for key, item in value.items()}
        case list():
            return [_to_attribute_value(item, depth + 1) for item in value]
        case int() if not -(2**63) <= value < 2**63:
            return str(value)
    return value


def _describe_provider_call(span: SpanData, operation: str, model_name: str) -> SpanData:
    provider, _, model = model_name.partition(":")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": model,
    }
    return replace(span, name=f"{operation} {model}", attributes=attributes, is_client_call=True)


def _describe_embedding(span: SpanData, action: EmbeddingAction) -> SpanData:
    span = _describe_provider_call(span, "embeddings", action.name)
    span.attributes |= {"gen_ai.usage.input_tokens": action.input_tokens, "perdure.cost_usd": action.cost_usd}
    return span


def _get_finish_reason(exchange: Exchange) -> str:
    if exchange.fault == "truncated":
        return "length"
    return "tool_call" if exchange.calls else "stop"
