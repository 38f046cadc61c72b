"""Removing tasks that ended longer ago than the retention period.

The database alone cannot say that a task has ended. A reset or a repair takes a task up again, and a terminated task
never records its end. So Temporal is asked too, and nothing is removed while Temporal cannot be reached.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure.client import connection
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.names import ID_CHARS
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.concurrency import run_in_background
from perdure.core.utils.text import compute_digest, describe_error
from perdure.store import secure_delete
from perdure.store.database import Database, DatabaseError
from perdure.store.files import FileStore
from perdure.store.leases import Lease
from perdure.store.outcome_retention import UNMATCHED_OUTCOME_LIFETIME, delete_unmatched_outcomes
from perdure.store.retention import ExpiredTask, RetentionStore, TreeWorkflow

_LIST_SECONDS = 30  # how long a list of running workflows is relied on
_KINDS = ("AgentTask", "AgentRepair", "AgentAfterwards", "AgentFeedback", "AgentEvaluation")
_RUNNING = f"ExecutionStatus = 'Running' AND WorkflowType IN {_KINDS}"
_FOLLOW_UP_SUFFIX = re.compile(r"/(?:undo|(?:retry|result|late|afterwards|feedback)-\w+)\Z")


@dataclass
class PruneReport:
    """The number of items that one pruning pass removed."""

    tasks: int = 0
    actions: int = 0
    turns: int = 0
    files: int = 0
    # These count tasks that are old enough but were kept. `in_use` tasks are running, have just closed, or are needed
    # by a running task. `abandoned` tasks never ended, and this Temporal server does not know them.
    in_use: int = 0
    abandoned: int = 0


@dataclass
class _Needed:
    """What the workflows that are running may yet read."""

    ids: set[str] = field(default_factory=set)
    roots: set[str] = field(default_factory=set)
    conversations: set[tuple[str | None, str | None, str]] = field(default_factory=set)
    listed: float = field(default_factory=time.monotonic)

    def covers(self, task: ExpiredTask) -> bool:
        conversation = (task.tenant, task.user, task.conversation)
        named = {task.id[:ID_CHARS], task.id.rpartition("/")[0]}  # for a case's task, the second is its evaluation's id
        return bool(named & self.ids) or task.key in self.roots or conversation in self.conversations


async def prune_tasks(
    temporal: Client,
    database: Database,
    days: float,
    *,
    abandoned: bool = False,
    dry_run: bool = False,
    progress: Callable[[PruneReport], None] = lambda so_far: None,
) -> PruneReport:
    """Remove old tasks with their members, ledgers and turns. Safe to interrupt, and to run in several places."""
    cutoff, pruned, needed, old = get_utc_now() - timedelta(days=days), PruneReport(), None, RetentionStore(database)
    try:
        # A day more, since the server deletes a history some time after it is due.
        kept_for = await connection.get_history_retention(temporal) + timedelta(days=1)
        if not dry_run:
            await old.delete_pruned_workflows(before=get_utc_now() - kept_for)
            await old.delete_orphans(before=cutoff)
        async for batch in old.iterate_expired_tasks(cutoff):
            if not needed or time.monotonic() - needed.listed > _LIST_SECONDS:
                needed = await _needed(temporal, old)
            due = []
            for task in batch:
                over = False if needed.covers(task) else await _closed_before(temporal, task, cutoff)
                if over or (over is None and abandoned):
                    due.append(task)
                elif over is None:
                    pruned.abandoned += 1
                else:
                    pruned.in_use += 1
            if not dry_run:
                await _note_histories(temporal, old, due, kept_for)
            actions, turns = await (old.count_rows if dry_run else old.delete_tasks)(due)
            pruned.tasks += len(due)
            pruned.actions += actions
            pruned.turns += turns
            progress(pruned)
    except RPCError as error:
        raise PerdureError(
            f"Temporal did not say which tasks are running: {error.message}. "
            "Check this client's right to list and describe workflows, and run it again."
        ) from None
    if not dry_run:
        pruned.files = await FileStore(database).delete_unused(before=cutoff)
    if (pruned.tasks or pruned.files) and not dry_run:
        await secure_delete.truncate_wal(database)
    return pruned


@asynccontextmanager
async def enforce_retention(
    temporal: Client, database: Database, lease: Lease, days: float | None
) -> AsyncIterator[None]:
    """Prune in the background, once an hour or every tenth of the retention period, whichever is shorter.

    Without `days`, this only expires unmatched outcomes. Of all the workers that share a database, only one prunes
    each time.
    """
    seconds = min(3600, max(0.5, days * 8640)) if days else 3600

    async def prune_once() -> None:
        await delete_unmatched_outcomes(database, before=get_utc_now() - UNMATCHED_OUTCOME_LIFETIME)
        if days:
            pruned = await prune_tasks(temporal, database, days)
            if pruned.tasks or pruned.abandoned:
                log.info("removed old tasks", **vars(pruned))

    async def keep_pruning() -> None:
        while True:
            try:
                # A worker with no retention period must not use up the turn of one that has.
                if await lease.try_claim_periodic_job("retention" if days else "unmatched outcomes", seconds):
                    await prune_once()
            except (PerdureError, DatabaseError) as error:
                log.warning("could not remove old tasks", error=describe_error(error))
            await asyncio.sleep(min(seconds, 60))

    async with run_in_background(keep_pruning()):
        yield


async def _needed(temporal: Client, old: RetentionStore) -> _Needed:
    running = {each.id: each.workflow_type async for each in temporal.list_workflows(_RUNNING)}
    tasks = [id for id, kind in running.items() if kind == "AgentTask"]
    used = await old.get_referenced_data(tasks)
    origins = [
        *used.fork_origin_keys,
        *[await _queued_origin(temporal, id) for id in tasks if id not in used.started_task_ids],
    ]
    roots = [await old.get_root_key(origin) for origin in origins if origin]
    ids = {_FOLLOW_UP_SUFFIX.sub("", id)[:ID_CHARS] for id, kind in running.items() if kind != "AgentTask"}
    return _Needed(ids, set(filter(None, roots)), used.conversations)


async def _queued_origin(temporal: Client, id: str) -> str | None:
    """The task that a fork will copy from, while the fork waits for a worker and so is not in the database."""
    with connection.suppress_not_found():
        first = await anext(aiter(temporal.get_workflow_handle(id).fetch_history_events(page_size=1)))
        match await connection.decode_arguments(temporal, first.workflow_execution_started_event_attributes):
            case [_, {"trial": {"origin": str(origin)}}]:
                return origin
    return None


async def _closed_before(temporal: Client, task: ExpiredTask, cutoff: datetime) -> bool | None:
    """Did the task close before the cutoff? None if neither the database nor this server knows."""
    try:
        described = await temporal.get_workflow_handle(task.id).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return True if task.ended_at else None
    if connection.is_id_reused(described, task.key, task.started_at):
        return bool(task.ended_at) or described.start_time < cutoff
    return described.close_time is not None and described.close_time < cutoff


async def _note_histories(temporal: Client, old: RetentionStore, due: list[ExpiredTask], kept_for: timedelta) -> None:
    """Record whose workflows these tasks had, so that `forget` can still find them once the tasks are deleted.

    Temporal may keep a history for longer than the database keeps its task.
    """
    recent = [task for task in due if task.user and (task.ended_at or get_utc_now()) > get_utc_now() - kept_for]
    if not (owners := {task.key: compute_digest(task.tenant, task.user) for task in recent}):
        return
    workflows, calls = await old.list_workflows(owners), await old.get_tool_call_roots(owners)
    async for listed in connection.list_activity_workflows(temporal, list(calls)):
        root = calls[key := listed.id.rpartition("-")[2]]
        workflows.append(TreeWorkflow(key, listed.id, root, root))
    await old.record_pruned_workflows(workflows, owners)
