"""Finds and deletes one user's rows, according to the owner that each table declares."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure.core.utils.text import compute_digest
from perdure.store import business_keys, outcome_retention, secure_delete
from perdure.store.actions import UNSETTLED_STATUSES, CallAction, ToolAction
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.schema import actions, deployments, metadata, pruned_workflows, tasks, turns
from perdure.store.table_policies import (
    OwnedByTask,
    OwnedByTaskOrOrphaned,
    OwnedByUser,
    OwnedByUserHash,
    iterate_owners,
)


class OwnedWorkflow(NamedTuple):
    """A workflow of the user. `key` and `parent` are task keys, and `id` is the workflow id."""

    key: str
    id: str
    parent: str | None


class DeletedCounts(NamedTuple):
    """The number of rows deleted from each of three tables."""

    tasks: int
    actions: int
    turns: int


class UserDataStore:
    """The rows of `user` in `tenant`."""

    def __init__(self, database: Database, user: str, tenant: str | None) -> None:
        self._database = database
        self._user = user
        self._tenant = tenant
        self._owner_hash = compute_digest(tenant, user)

    async def list_task_queues(self) -> set[str]:
        """Return every task queue that this database serves, for any user."""
        query = sa.union(sa.select(tasks.c.task_queue), sa.select(deployments.c.task_queue))
        return {task_queue for (task_queue,) in await self._database.execute(query)}

    async def list_tenants(self) -> set[str | None]:
        """Return the tenants in which a user of this name has tasks."""
        query = sa.select(tasks.c.tenant).where(tasks.c.user == self._user).distinct()
        return {tenant for (tenant,) in await self._database.execute(query)}

    async def list_workflows(self) -> list[OwnedWorkflow]:
        """Return the workflows of the user's tasks and their members, including those of pruned tasks."""
        task_query = sa.select(tasks.c.key, tasks.c.id, tasks.c.parent).where(self._match_user(tasks))
        pruned_query = sa.select(pruned_workflows.c.key, pruned_workflows.c.id, pruned_workflows.c.parent).where(
            pruned_workflows.c.owner == self._owner_hash
        )
        return [OwnedWorkflow(*row) for row in await self._database.execute(sa.union_all(task_query, pruned_query))]

    async def list_tool_call_keys(self) -> list[str]:
        """Return the ledger keys of the user's tool calls."""
        query = sa.select(actions.c.key).where(self._match_user(actions), actions.c.kind == ToolAction.kind)
        return [key for (key,) in await self._database.execute(query)]

    async def list_unsettled_calls(self) -> list[CallAction]:
        """Return the user's calls that have started and have no known outcome."""
        is_unsettled = actions.c.status.in_(UNSETTLED_STATUSES)
        return await Ledger(self._database).find_actions(self._match_user(actions), is_unsettled)

    async def delete_rows(self) -> DeletedCounts:
        """Delete the user's rows in one transaction. Memories, files and task ids have their own stores."""

        async def run_transaction() -> DeletedCounts:
            row_counts: dict[sa.FromClause, int] = {}
            async with secure_delete.begin_secure_delete(self._database) as connection:
                for statement in self._build_deletions():
                    row_counts[statement.table] = (await connection.execute(statement)).rowcount
            return DeletedCounts(row_counts[tasks], row_counts[actions], row_counts[turns])

        return await self._database.run_with_retry(run_transaction)

    def _build_deletions(self) -> list[sa.Update | sa.Delete]:
        """Return the statements in order: those that select by the user's tasks or actions come first."""
        task_keys = sa.select(tasks.c.key).where(self._match_user(tasks))
        statements: list[sa.Update | sa.Delete] = [
            business_keys.build_key_release(self._match_user(actions)),
            *outcome_retention.build_deletions(task_keys),
        ]
        for table, task_owner in iterate_owners(metadata, OwnedByTask):
            statements.append(table.delete().where(table.c[task_owner.column].in_(task_keys)))
        for table, _ in iterate_owners(metadata, OwnedByUser):
            statements.append(table.delete().where(self._match_user(table)))
        for table, hash_owner in iterate_owners(metadata, OwnedByUserHash):
            statements.append(table.delete().where(table.c[hash_owner.column] == self._owner_hash))
        for table, orphan_owner in iterate_owners(metadata, OwnedByTaskOrOrphaned):
            statements.append(table.delete().where(~sa.exists().where(tasks.c.key == table.c[orphan_owner.column])))
        return statements

    def _match_user(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return (table.c.user == self._user) & (table.c.tenant == self._tenant)
