"""Sources of a task's status other than its own workflow: the ledger, and the workflows of its team members."""

import asyncio
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, cast

from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError

from perdure.core.errors import TaskFailed
from perdure.core.payloads.contract import TaskResult, TaskStatus, UndoReport, Usage
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.placeholders import PlaceholderStore
from perdure.store.tasks import TaskRecord, TaskStore

_MEMBER_QUERY_TIMEOUT = timedelta(seconds=3)


@dataclass(frozen=True)
class EndedTask:
    """An ended task as recorded in the ledger, which outlives Temporal's history of it."""

    record: TaskRecord
    usage: Usage
    plan: list[dict[str, Any]]

    @classmethod
    async def load(cls, database: Database, task_id: str) -> Self | None:
        """Load the latest task with `task_id`. Return None if there is none, or if it has not ended."""
        task_store = TaskStore(database)
        record = await task_store.get_latest_by_id(task_id)
        if not record or not record.ended_at:
            return None
        plan_notes = await Ledger(database).list_notes(record, "plan", limit=1)
        record = await PlaceholderStore(database).reveal_answer(record)
        usage = await task_store.get_usage_until_answer(record)
        return cls(record, usage, plan_notes[0].output if plan_notes else [])

    def get_result(self) -> TaskResult:
        """Return the result that the workflow returned, or raise `TaskFailed` as `TaskHandle.result` does."""
        task = self.record
        if task.status == "cancelled":
            raise TaskFailed(f"Task {task.id} was cancelled.", "cancelled")
        if task.status not in ("completed", "exhausted", "escalated"):
            raise TaskFailed(f"Task {task.id} failed: {task.reason}")
        return TaskResult(
            task_id=task.id,
            status=cast(Any, task.status),
            reason=task.reason,
            answer=task.answer or "",
            output=task.output,
            usage=self.usage,
            handoff=task.handoff,
            undo=UndoReport(**task.undo) if task.undo else None,
            conflicts=task.conflicts or [],
            files=task.output_files,
            agent=task.answered_by or task.agent,
        )

    def get_status(self) -> TaskStatus:
        """Return the final status, which has no pending requests and no running calls."""
        return TaskStatus(self.record.status, self.usage, self.plan, [], [])


async def query_member_statuses(temporal: Client, member_ids: list[str]) -> dict[str, TaskStatus]:
    """Query the workflows in `member_ids` and their descendants, and return the statuses by task id.

    A member that has not started, or that has no worker, is omitted.
    """

    async def query_subtree(member_id: str) -> dict[str, TaskStatus]:
        handle = temporal.get_workflow_handle(member_id)
        try:
            status = await handle.query("status", result_type=TaskStatus, rpc_timeout=_MEMBER_QUERY_TIMEOUT)
        except RPCError, WorkflowQueryFailedError:
            return {}
        return {member_id: status, **await query_member_statuses(temporal, status.members)}

    statuses: dict[str, TaskStatus] = {}
    for subtree_statuses in await asyncio.gather(*map(query_subtree, member_ids)):
        statuses |= subtree_statuses
    return statuses


async def add_member_statuses(temporal: Client, status: TaskStatus) -> TaskStatus:
    """Return `status` with the usage, running calls and queued calls of all its members added."""
    member_statuses = await query_member_statuses(temporal, status.members)
    for member_status in member_statuses.values():
        status = replace(
            status,
            usage=status.usage + member_status.usage,
            running=[*status.running, *member_status.running],
            queued_calls=status.queued_calls + member_status.queued_calls,
        )
    return status
