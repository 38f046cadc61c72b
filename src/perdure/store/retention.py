"""Finds and deletes expired tasks. `client/retention.py` decides which of them are no longer in use."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store import business_keys, last_turns, outcome_retention, secure_delete
from perdure.store.actions import ToolAction
from perdure.store.database import Database
from perdure.store.schema import IS_EMBEDDING, actions, metadata, pruned_workflows, summaries, tasks, turns
from perdure.store.table_policies import list_root_key_columns

_TASK_BATCH_SIZE = 100
_ROW_BATCH_SIZE = 1000


class ExpiredTask(NamedTuple):
    """A task without its content, which need not be decrypted in order to be deleted."""

    key: str
    id: str
    tenant: str | None
    user: str | None
    conversation: str | None
    started_at: datetime
    ended_at: datetime | None


class TreeWorkflow(NamedTuple):
    """A workflow in the tree of the task `root`."""

    key: str
    id: str
    parent: str | None
    root: str


@dataclass
class ReferencedData:
    """The data that running tasks may still read."""

    started_task_ids: set[str] = field(default_factory=set)  # the ids of the running tasks that the database has
    fork_origin_keys: set[str] = field(default_factory=set)  # the keys of the tasks that they were forked from
    conversations: set[tuple[str | None, str | None, str]] = field(default_factory=set)


class RetentionStore:
    """The queries and deletions of `prune`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def iterate_expired_tasks(self, cutoff: datetime) -> AsyncIterator[list[ExpiredTask]]:
        """Yield batches of the root tasks whose tree has had no activity since `cutoff`, oldest first."""
        has_recent_action = sa.exists().where(actions.c.root == tasks.c.key, actions.c.updated_at >= cutoff)
        has_no_recent_end = tasks.c.ended_at.is_(None) | (tasks.c.ended_at < cutoff)
        query = sa.select(*(tasks.c[name] for name in ExpiredTask._fields))
        query = query.where(
            tasks.c.key == tasks.c.root, tasks.c.started_at < cutoff, has_no_recent_end, ~has_recent_action
        )
        query = query.order_by(tasks.c.started_at, tasks.c.key).limit(_TASK_BATCH_SIZE)
        page_query = query
        while batch := [ExpiredTask(*row) for row in await self._database.execute(page_query)]:
            yield batch
            started_at = batch[-1].started_at
            key = batch[-1].key
            page_query = query.where(
                tasks.c.started_at >= started_at, (tasks.c.started_at > started_at) | (tasks.c.key > key)
            )

    async def get_referenced_data(self, ids: Sequence[str]) -> ReferencedData:
        """Return the data that the running tasks with `ids` may still read."""
        referenced_data = ReferencedData()
        query = sa.select(tasks.c.id, tasks.c.trial, tasks.c.tenant, tasks.c.user, tasks.c.conversation)
        for start in range(0, len(ids), _ROW_BATCH_SIZE):
            is_in_batch = tasks.c.id.in_(ids[start : start + _ROW_BATCH_SIZE])
            for id, trial, tenant, user, conversation in await self._database.execute(query.where(is_in_batch)):
                referenced_data.started_task_ids.add(id)
                referenced_data.fork_origin_keys.update(filter(None, [(trial or {}).get("origin")]))
                referenced_data.conversations.update([(tenant, user, conversation)] if conversation else [])
        return referenced_data

    async def get_root_key(self, key: str) -> str | None:
        """Return the root key of the task `key`, or None if the task does not exist."""
        rows = await self._database.execute(sa.select(tasks.c.root).where(tasks.c.key == key))
        return next((root for (root,) in rows), None)

    async def list_workflows(self, roots: Collection[str]) -> list[TreeWorkflow]:
        """Return the task workflows in the trees of `roots`."""
        query = sa.select(tasks.c.key, tasks.c.id, tasks.c.parent, tasks.c.root).where(tasks.c.root.in_(roots))
        return [TreeWorkflow(*row) for row in await self._database.execute(query)]

    async def get_tool_call_roots(self, roots: Collection[str]) -> dict[str, str]:
        """Return the root key of each tool call in the trees of `roots`, by call key."""
        is_tool_call = actions.c.root.in_(roots), actions.c.kind == ToolAction.kind
        return {
            row.key: row.root
            for row in await self._database.execute(sa.select(actions.c.key, actions.c.root).where(*is_tool_call))
        }

    async def record_pruned_workflows(self, workflows: Sequence[TreeWorkflow], owners: Mapping[str, str]) -> None:
        """Record workflows, so that `forget` can still find them once their tasks are deleted.

        `owners` has the digest of each root's tenant and user.
        """
        rows = [
            {"key": key, "id": id, "parent": parent, "owner": owners[root], "pruned_at": get_utc_now()}
            for key, id, parent, root in workflows
        ]
        await self._database.execute(self._database.build_insert(pruned_workflows).on_conflict_do_nothing(), rows)

    async def delete_pruned_workflows(self, before: datetime) -> None:
        """Delete the records of the workflows that were pruned earlier than `before`."""
        await self._database.execute(pruned_workflows.delete().where(pruned_workflows.c.pruned_at < before))

    async def delete_orphans(self, before: datetime) -> None:
        """Delete the old embedding calls that belong to no task, and the old outcomes that no call has asked for."""
        await outcome_retention.delete_unmatched_outcomes(self._database, before)
        is_orphan = ~sa.exists().where(tasks.c.key == actions.c.root)
        await self._database.execute(actions.delete().where(IS_EMBEDDING, is_orphan, actions.c.started_at < before))

    async def count_rows(self, expired_tasks: Sequence[ExpiredTask]) -> tuple[int, int]:
        """Return the number of actions and of turns that `expired_tasks` have."""
        roots = [task.key for task in expired_tasks]
        count_query = sa.select(sa.func.count())
        [(action_count,)] = await self._database.execute(count_query.where(actions.c.root.in_(roots)))
        [(turn_count,)] = await self._database.execute(count_query.where(turns.c.key.in_(roots)))
        return action_count, turn_count

    async def delete_tasks(self, expired_tasks: Sequence[ExpiredTask]) -> tuple[int, int]:
        """Delete `expired_tasks` from every table that is `KeptWithTask`, and return the numbers of `count_rows`.

        The task rows are deleted last, so that the next pass finds them again if this one is interrupted.
        """
        roots = [task.key for task in expired_tasks]
        if not roots:
            return 0, 0
        await self._database.execute(business_keys.build_key_release(actions.c.root.in_(roots)))
        row_counts = {
            column.table: await self._delete_in_batches(column, roots)
            for column in list_root_key_columns(metadata)
            if column.table is not tasks
        }
        for statement in outcome_retention.build_deletions(roots):
            await self._execute_securely(statement)
        conversations = {(task.tenant, task.user, task.conversation) for task in expired_tasks if task.conversation}
        for tenant, user, name in conversations:
            await self._update_conversation(tenant, user, name)
        await self._execute_securely(tasks.delete().where(tasks.c.root.in_(roots)))
        return row_counts[actions], row_counts[turns]

    async def _update_conversation(self, tenant: str | None, user: str | None, name: str) -> None:
        """Recompute the conversation's last turn, and delete each summary that has no turns left."""
        turn_conditions = turns.c.tenant == tenant, turns.c.user == user, turns.c.conversation == name
        await self._database.execute(last_turns.build_unmark_superseded(*turn_conditions))
        # A conversation with no user has a summary for each agent, whose key is the scope of that agent's turns.
        has_same_scope = sa.func.coalesce(turns.c.scope, compute_digest(tenant, user, name)) == summaries.c.key
        has_turns = sa.exists().where(*turn_conditions, has_same_scope)
        summary_conditions = summaries.c.tenant == tenant, summaries.c.user == user, summaries.c.conversation == name
        await self._execute_securely(summaries.delete().where(*summary_conditions, ~has_turns))

    async def _delete_in_batches(self, root_column: sa.Column[str], roots: Sequence[str]) -> int:
        table = root_column.table
        batch_keys = sa.select(*table.primary_key).where(root_column.in_(roots)).limit(_ROW_BATCH_SIZE)
        statement = table.delete().where(sa.tuple_(*table.primary_key).in_(batch_keys))
        total_count = 0
        while True:
            row_count = await self._execute_securely(statement)
            total_count += row_count
            if row_count < _ROW_BATCH_SIZE:
                return total_count

    async def _execute_securely(self, statement: sa.Update | sa.Delete) -> int:
        async def run_transaction() -> int:
            async with secure_delete.begin_secure_delete(self._database) as connection:
                return (await connection.execute(statement)).rowcount

        return await self._database.run_with_retry(run_transaction)
