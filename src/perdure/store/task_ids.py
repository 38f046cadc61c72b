"""Records used task ids. Temporal rejects a duplicate id only while it retains the first workflow's history."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.schema import task_ids, tasks
from perdure.store.tasks import TaskRecord


class TaskIdUse(NamedTuple):
    """An earlier use of a caller-chosen task id."""

    task_key: str
    owner_hash: str
    is_pruned: bool

    def is_owned_by(self, tenant: str | None, user: str | None) -> bool:
        """Return whether the task belongs to `user` in `tenant`."""
        return self.owner_hash == compute_digest(tenant, user)


class TaskIdStore:
    """Records the task ids that callers have chosen."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def list_uses(self, task_id: str) -> list[TaskIdUse]:
        """Return the uses of `task_id`, newest first. This reads no content, so it needs no encryption key."""
        task_query = sa.select(tasks.c.key, tasks.c.tenant, tasks.c.user).where(tasks.c.id == task_id)
        if rows := await self._database.execute(task_query.order_by(tasks.c.started_at.desc())):
            return [TaskIdUse(key, compute_digest(tenant, user), is_pruned=False) for key, tenant, user in rows]
        pruned_query = sa.select(task_ids.c.task, task_ids.c.owner).where(task_ids.c.key == compute_digest(task_id))
        return [TaskIdUse(key, owner, is_pruned=True) for key, owner in await self._database.execute(pruned_query)]

    async def record_use(self, task: TaskRecord) -> None:
        """Keep a hash of the task's id, so that the id stays used after retention has removed the task."""
        row = {"key": compute_digest(task.id), "task": task.key, "owner": compute_digest(task.tenant, task.user)}
        await self._database.execute(self._database.build_insert(task_ids).on_conflict_do_nothing(), row)

    async def delete_owned(self, tenant: str | None, user: str) -> None:
        """Delete the task ids of `user` in `tenant`."""
        await self._database.execute(task_ids.delete().where(task_ids.c.owner == compute_digest(tenant, user)))
