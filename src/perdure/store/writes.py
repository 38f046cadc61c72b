"""Queries for two rules on writes: late outcomes, and duplicate detection.

A late outcome arrives after the write's task has stopped waiting for it.

To detect duplicates, a write's row has a digest of its arguments as requested, another as authorized, and its index
among the equal writes of its task tree. Unique indexes on each digest with that index reject one of two concurrent
equal writes.

A write without digests has its root's key in `write_digest`, and is compared by its arguments. This applies to the
writes of earlier releases, and to a fork's copies of writes.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

import sqlalchemy as sa

from perdure.core.payloads.names import DECIDED_BY_EQUAL_CALL
from perdure.core.utils.text import compute_digest
from perdure.store.actions import IN_EFFECT_STATUSES, CallAction, NoteAction, ToolAction, UndoAction, WaitAction
from perdure.store.calls import SCHEDULED_UNDO
from perdure.store.database import Database
from perdure.store.ledger import IS_WRITE, Ledger
from perdure.store.schema import IS_OPEN_WAIT, actions
from perdure.store.tasks import TaskRecord, TaskStore


class LateOutcomeStore:
    """Queries deferred writes, and schedules their undos."""

    def __init__(self, database: Database) -> None:
        self._ledger = Ledger(database)

    async def list_deferred_writes(self, task: TaskRecord) -> list[ToolAction]:
        """Return the deferred writes of `task` and its members."""
        return await self._ledger.find_actions(
            TaskStore.match_subtree_actions(task), IS_WRITE, actions.c.status == "deferred"
        )

    async def schedule_undo(self, call: ToolAction) -> None:
        """Record that `call`, which has no outcome yet, is to be undone if it succeeds."""
        note = NoteAction(
            key=_get_note_key(call),
            task=call.task,
            root=call.root,
            path=call.path,
            parent=call.key,
            user=call.user,
            tenant=call.tenant,
            name=SCHEDULED_UNDO,
            output=f"{call.name} is undone if it takes effect.",
        )
        await self._ledger.record_action(note)

    async def is_undo_due(self, call: CallAction) -> bool:
        """Return whether `call` has succeeded and has a scheduled undo."""
        return call.status == "succeeded" and bool(await self._ledger.filter_existing_keys([_get_note_key(call)]))

    async def get_undo_keys(self, root: str) -> dict[str, str]:
        """Return the key of each call's scheduled or started undo, by call key. Failed undos are omitted.

        Every workflow that undoes the call must use that key, so that only one of them can claim the undo.
        """
        is_in_tree = actions.c.root == root
        notes: list[NoteAction] = await self._ledger.find_actions(
            is_in_tree, actions.c.kind == NoteAction.kind, actions.c.name == SCHEDULED_UNDO
        )
        undos: list[UndoAction] = await self._ledger.find_actions(is_in_tree, actions.c.kind == UndoAction.kind)
        failed_keys = {undo.key for undo in undos if undo.status in ("failed", "cancelled")}
        pairs = [(note.parent, get_scheduled_undo_key(note.parent)) for note in notes if note.parent]
        pairs += [(undo.parent, undo.key) for undo in undos if undo.parent]
        return {call_key: undo_key for call_key, undo_key in pairs if undo_key not in failed_keys}

    async def list_waiting_repairs(self, call: CallAction) -> list[str]:
        """Return the ids of the repair workflows that have an open wait for `call`."""
        waits: list[WaitAction] = await self._ledger.find_actions(
            sa.and_(IS_OPEN_WAIT, actions.c.task == call.task), actions.c.parent == call.key
        )
        return [wait.repair_workflow_id for wait in waits if wait.repair_workflow_id]


def get_scheduled_undo_key(call_key: str) -> str:
    """Return the ledger key of the scheduled undo of the call `call_key`."""
    return compute_digest(call_key, SCHEDULED_UNDO, UndoAction.kind)


def _get_note_key(call: CallAction) -> str:
    return compute_digest(call.key, SCHEDULED_UNDO)


@dataclass(frozen=True)
class WriteIdentity:
    """The columns of a row that identify its write. `index` is None if the call cannot conflict with another."""

    requested_digest: str
    write_digest: str
    index: int | None
    user_message_count: int

    def without_index(self) -> Self:
        """Return a copy whose `index` is None."""
        return replace(self, index=None)

    def copy_to(self, action: CallAction) -> None:
        """Set the identity columns of `action`."""
        action.requested_digest = self.requested_digest
        action.write_digest = self.write_digest
        action.write_index = self.index
        action.user_message_count = self.user_message_count


class EqualWriteStore:
    """Finds the equal writes of a task tree."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def list_by_digest(self, call: CallAction, digests: Collection[str]) -> list[ToolAction]:
        """Return the other calls of the same tool that have one of `digests` or no digest, oldest first."""
        has_digest = actions.c.write_digest.in_([*digests, call.root]) | actions.c.requested_digest.in_(digests)
        return await self._ledger.find_actions(has_digest, actions.c.name == call.name, actions.c.key != call.key)

    async def list_in_effect(self, call: CallAction, *, since: datetime | None = None) -> list[ToolAction]:
        """Return the tree's other writes of the same tool that are or may be in effect."""
        is_counted = actions.c.write_digest.is_not(None) & actions.c.decided_by.is_distinct_from(DECIDED_BY_EQUAL_CALL)
        has_same_tool = (actions.c.root == call.root) & (actions.c.name == call.name) & (actions.c.key != call.key)
        is_recent = actions.c.ended_at.is_(None) | (actions.c.ended_at >= since) if since else sa.true()
        return await self._ledger.find_actions(
            has_same_tool, is_counted, is_recent, actions.c.status.in_(IN_EFFECT_STATUSES)
        )

    async def list_calls_since(self, call: CallAction, tools: Collection[str], *, until: datetime) -> list[ToolAction]:
        """Return the tree's calls of `tools` that succeeded between the start of `call` and `until`."""
        is_in_tree = (actions.c.root == call.root) & (actions.c.kind == ToolAction.kind) & actions.c.name.in_(tools)
        is_in_period = actions.c.ended_at.between(call.started_at, until)
        return await self._ledger.find_actions(is_in_tree, is_in_period, actions.c.status == "succeeded")
