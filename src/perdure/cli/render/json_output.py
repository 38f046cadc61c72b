"""Tasks and actions as `--json` prints them."""

from dataclasses import asdict
from typing import Any

from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import DEFAULT_PRIORITY, Usage
from perdure.store.actions import Action, CallAction, ModelAction, Vote, WaitAction
from perdure.store.tasks import TaskRecord

# The fields of an action that programs may rely on. The ledger's other columns are internal.
PUBLIC_ACTION_FIELDS = (
    *("key", "parent", "path", "kind", "name", "status", "error", "user", "tenant", "input", "output", "effect"),
    *("version", "attempts", "decided_by", "reused", "first_token", "input_tokens", "output_tokens", "cost_usd"),
    *("cached_tokens", "started_at", "ended_at"),
)


def serialize_task(task: TaskRecord, usage: Usage, status: str, feedback: list[dict[str, Any]]) -> dict[str, Any]:
    """Build the `--json` form of a task, with secrets redacted."""
    field_names = ("agent", "user", "tenant", "conversation", "goal", "reason", "started_at", "ended_at")
    fields = {name: getattr(task, name) for name in field_names} | redact_secrets(
        {"goal": task.goal, "reason": task.reason}
    )
    return {
        "task_id": task.id,
        "status": status,
        **fields,
        "labels": task.labels or {},
        "priority": task.priority or DEFAULT_PRIORITY,
        "usage": usage,
        "feedback": redact_secrets(feedback),
    }


def serialize_votes(votes: list[Vote]) -> list[dict[str, Any]]:
    """Build the `--json` form of votes, with secrets redacted."""
    redacted_fields = ("text", "note", "arguments")
    return [asdict(vote) | redact_secrets({name: getattr(vote, name) for name in redacted_fields}) for vote in votes]


def serialize_action(action: Action) -> dict[str, Any]:
    """Build the `--json` form of an action, with secrets redacted."""
    fields = {name: getattr(action, name) for name in PUBLIC_ACTION_FIELDS}
    if action.traceback:
        fields["traceback"] = redact_secrets(action.traceback)
    if isinstance(action, WaitAction):
        fields["votes"] = serialize_votes(action.votes)
    if isinstance(action, CallAction):
        fields |= {"approved_by": action.approvals.approved_by, "changed_by": action.changed_by}
    if isinstance(action, ModelAction):
        exchange = action.exchange
        fields |= {
            "told": exchange.input_texts,
            "calls": [call.to_payload() for call in exchange.calls],
            "fault": exchange.fault,
        }
    return fields | redact_secrets(
        {name: fields[name] for name in fields.keys() & {"input", "output", "told", "calls"}}
    )
