"""Conversion of tasks, results, pending requests and events to responses, with only the fields that a caller may see.

Each function lists the fields that it exposes, so a new field of a source object stays private until it is added here.
"""

from typing import Any

from perdure.client.events import Event
from perdure.client.pagination import PendingItem, TaskSummary
from perdure.core.payloads.contract import Pending, TaskResult
from perdure.core.utils.text import to_text
from perdure.server.access import Caller, Owned, get_access
from perdure.server.schemas import PendingReply, ResultReply, TaskReply, TurnReply
from perdure.store.conversations import Turn
from perdure.store.tasks import TaskRecord


def serialize_task(caller: Caller, summary: TaskSummary) -> TaskReply:
    """Convert a task summary. Only operators get its labels, priority, reason and usage."""
    fields = _select_fields(
        summary, "task_id", "status", "agent", "user", "tenant", "conversation", "goal", "started_at", "ended_at"
    )
    if get_access(caller, summary).can_view_details:
        fields |= _select_fields(summary, "labels", "priority", "reason", "usage")
    return TaskReply(**fields)


def serialize_result(caller: Caller, owner: Owned, result: TaskResult) -> ResultReply:
    """Convert a result. Only operators get `reason`, which can quote a tool's result or an approver's objection."""
    fields = _select_fields(result, "task_id", "status", "answer", "files", "agent")
    if get_access(caller, owner).can_view_details:
        fields |= _select_fields(result, "output", "reason", "usage", "handoff", "undo", "conflicts")
    elif not _is_graph_state(result):
        fields["output"] = result.output
    return ResultReply(**fields)


def serialize_pending(caller: Caller, owner: Owned, pending: Pending, task_id: str) -> PendingReply:
    """Convert a pending request. Only operators and those who can decide it get its text and arguments."""
    access = get_access(caller, owner, pending)
    fields = _select_fields(pending, "id", "kind", "tool", "role", "count")
    if access.can_decide or access.can_view_details:
        fields |= _select_fields(pending, "text", "arguments", "approved_by", "reference", "reason")
    if isinstance(pending, PendingItem):
        fields |= _select_fields(pending, "agent", "user", "tenant", "since", "deadline")
        if access.can_view_details:
            fields["votes"] = pending.votes
    return PendingReply(**fields, task_id=task_id, can_decide=access.can_decide)


def serialize_event(caller: Caller, owner: Owned, task_id: str, event: Event) -> dict[str, Any]:
    """Convert an event to the data of a server-sent event. Only operators get a tool's arguments and result."""
    fields = _select_fields(event, "kind", "id", "tool", "status", "agent", "task_id")
    if event.pending:
        pending_reply = serialize_pending(caller, owner, event.pending, task_id)
        fields |= {"pending": pending_reply, "text": pending_reply.text, "arguments": pending_reply.arguments}
    elif event.result:
        fields |= {"result": serialize_result(caller, owner, event.result), "text": event.text}
    elif event.kind == "text" or get_access(caller, owner).can_view_details:
        fields |= {"text": event.text, "arguments": event.arguments, "files": event.files or None}
    return {"text": ""} | {name: value for name, value in fields.items() if value is not None}


def serialize_turn(turn: Turn, task: TaskRecord) -> list[TurnReply]:
    """Return the user's message of a turn, followed by the assistant's if the turn has ended."""
    common_fields: dict[str, Any] = {"task_id": task.id, "status": turn.display_status}
    user_message = TurnReply(role="user", text=task.goal, at=turn.sent_at, files=task.attached_files, **common_fields)
    if turn.state:  # queued or running
        return [user_message]
    assistant_message = TurnReply(
        role="assistant", text=task.answer or "", at=turn.ended_at, files=task.output_files, **common_fields
    )
    return [user_message, assistant_message]


def _is_graph_state(result: TaskResult) -> bool:
    """Detect a graph's state, which contains its members' private messages. The answer is then one of its fields."""
    return isinstance(result.output, dict) and result.answer in map(to_text, result.output.values())


def _select_fields(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
