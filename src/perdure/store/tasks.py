"""Task rows, the definitions that tasks pin when they start, and the decisions of their parallel branches."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import Usage, check_name
from perdure.core.payloads.files import FileInfo
from perdure.core.payloads.names import JOBS
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.schema import IS_EMBEDDING, actions, branch_decisions, definitions, labels, tasks


async def record_branch_decision(database: Database, root: str, key: str, value: bool) -> bool:
    """Record `value` unless `key` already has one, and return the recorded value.

    A decision that depends on the order in which parallel branches finish is thereby the same after a reset.
    """
    insert = database.build_insert(branch_decisions).values(key=key, root=root, value=value)
    # DO NOTHING would return no row on a conflict.
    upsert = insert.on_conflict_do_update(index_elements=["key"], set_={"value": branch_decisions.c.value})
    [(recorded_value,)] = await database.execute(upsert.returning(branch_decisions.c.value))
    return bool(recorded_value)


@dataclass(kw_only=True)
class TaskRecord:
    """A row of the tasks table."""

    key: str
    id: str  # the workflow id, which Temporal lets a later task reuse
    root: str
    root_id: str
    parent: str | None = None
    agent: str
    definition: str
    task_queue: str
    app: str | None = None
    user: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    permissions: list[str] = field(default_factory=list)
    context: dict[str, Any] = field(default_factory=dict)
    goal: str = ""
    instructions: str = ""
    # The text that precedes the goal in the prompt, by source: memories, passages and lessons.
    background: dict[str, str] = field(default_factory=dict)
    trial: dict[str, Any] | None = None  # a serialized `Trial`
    status: str = "running"
    reason: str | None = None
    answer: str | None = None
    output: Any = None
    handoff: dict[str, Any] | None = None
    undo: dict[str, Any] | None = None
    reported: str | None = None  # the status that was last reported to traces and metrics
    started_at: datetime = field(default_factory=get_utc_now)
    ended_at: datetime | None = None
    # For a turn and its members, a serialized `ConversationView`. It is empty until the turn first works.
    history: dict[str, Any] | None = None
    salt: str | None = None  # the salt of its placeholders; None if that is its root's key
    conflicts: list[str] | None = None
    # The serialized `Quote`s in `background`, by the same sources.
    retrieved: dict[str, list[dict[str, str]]] | None = None
    budget: dict[str, Any] | None = None  # the budget in the task's input
    # Serialized `FileInfo`s: the files that the task was given, and those that its tools and its members' tools made.
    attached: list[dict[str, Any]] | None = None
    files: list[dict[str, Any]] | None = None
    answered_by: str | None = None  # the agent that wrote the answer, if it is not `agent`
    transfers: dict[str, Any] | None = None  # the serialized transfer history
    entities: dict[str, Any] | None = None  # the `value` that a team extracted, and the agent that it is `from`
    labels: dict[str, str] | None = None
    priority: int | None = None
    hops: int | None = None  # as in `TaskInput`; members inherit it
    # The task is listed but was not admitted, as when its agent is disabled. Beginning it again replaces this record.
    provisional: bool | None = None

    @classmethod
    def from_row(cls, row: sa.Row[*tuple[Any, ...]]) -> TaskRecord:
        """Create a record from a row that has all columns of the tasks table."""
        return cls(**dict(zip(tasks.c.keys(), row, strict=True)))

    @property
    def input(self) -> dict[str, Any]:
        """The task's input as a client would give it, without the budget."""
        names = ("goal", "agent", "user", "tenant", "conversation", "permissions", "context", "labels", "priority")
        files = {"files": [{"id": file["id"]} for file in self.attached]} if self.attached else {}
        return {name: value for name in names if (value := getattr(self, name))} | files

    @property
    def attached_files(self) -> list[FileInfo]:
        """The files that were attached to the task's input."""
        return [FileInfo(**file) for file in self.attached or ()]

    @property
    def output_files(self) -> list[FileInfo]:
        """The files of the task's result."""
        return [FileInfo(**file) for file in self.files or ()]


class TaskStore:
    """Reads and writes task rows and pinned definitions."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.build_insert(tasks).on_conflict_do_nothing().returning(tasks.c.key)
        self._update = sa.update(tasks).where(tasks.c.key == sa.bindparam("task_key"))

    async def record_start(self, task: TaskRecord) -> TaskRecord:
        """Insert `task`, and return the stored record. A reset or retry keeps the first, unless it is `provisional`."""
        if task.labels and not task.parent:  # insert the labels first, so that a task row never lacks them
            root_values = {"root": task.key, "started_at": task.started_at}
            rows = [
                root_values | {"name": compute_digest(name), "label": compute_digest(name, text)}
                for name, text in task.labels.items()
            ]
            await self._database.execute(self._database.build_insert(labels).on_conflict_do_nothing(), rows)
        if await self._database.execute(self._insert, vars(task)):
            return task
        new_values = {name: value for name, value in vars(task).items() if name not in ("key", "started_at")}
        update = sa.update(tasks).where(tasks.c.key == task.key, tasks.c.provisional).values(new_values)
        if await self._database.execute(update.returning(tasks.c.key)):
            return task
        await self.update_task(task.key, status="running", reason=None, ended_at=None)
        return await self.get_task(task.key) or task

    async def update_task(self, key: str, **values: Any) -> None:
        """Set `values` on the task `key`."""
        await self._database.execute(self._update, {"task_key": key, **values})

    async def get_task(self, key: str) -> TaskRecord | None:
        """Return the task `key`, or None."""
        return next(iter(await self.find_tasks(tasks.c.key == key)), None)

    async def get_tasks(self, keys: Collection[str]) -> dict[str, TaskRecord]:
        """Return the existing tasks among `keys`, by key."""
        return {task.key: task for task in await self.find_tasks(tasks.c.key.in_(keys))}

    async def get_latest_by_id(self, task_id: str) -> TaskRecord | None:
        """Return the latest task with `task_id`, or None."""
        check_name("A task id", task_id)
        return next(iter(await self.find_tasks(tasks.c.id == task_id, limit=1)), None)

    async def get_running_flags(self, ids: Collection[str]) -> dict[str, bool]:
        """Return whether each of the task `ids` is running. An id that has no task is omitted."""
        is_running = sa.func.count().filter(tasks.c.status == "running")
        query = sa.select(tasks.c.id, is_running).where(tasks.c.id.in_(ids)).group_by(tasks.c.id)
        return {id: bool(count) for id, count in await self._database.execute(query)}

    async def has_started(self, task_id: str) -> bool:
        """Return whether a task with `task_id` has a row."""
        return bool(await self._database.execute(sa.select(tasks.c.key).where(tasks.c.id == task_id).limit(1)))

    async def require_by_id(self, task_id: str) -> TaskRecord:
        """Return the latest task with `task_id`, or raise `PerdureError`."""
        if task := await self.get_latest_by_id(task_id):
            return task
        raise PerdureError(
            f"No task {task_id!r} has begun in {self._database.url}. `perdure runs` lists those that have; "
            "check that PERDURE_DATABASE_URL and PERDURE_HOME are the worker's."
        )

    async def find_tasks(self, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[TaskRecord]:
        """Return the matching tasks, newest first."""
        query = sa.select(tasks).where(*conditions).order_by(tasks.c.started_at.desc()).limit(limit)
        return list(map(TaskRecord.from_row, await self._database.execute(query)))

    async def list_tree_tasks(self, roots: Collection[str]) -> list[TaskRecord]:
        """Return the tasks in the trees of `roots`."""
        return await self.find_tasks(tasks.c.root.in_(roots))

    async def list_subtree_tasks(self, key: str) -> list[TaskRecord]:
        """Return the task `key` and all its descendants."""
        return await self.find_tasks(tasks.c.key.in_(self.select_subtree_keys(key)))

    async def list_running_tasks(self, task_queue: str) -> list[TaskRecord]:
        """Return the running tasks of `task_queue`."""
        return await self.find_tasks(tasks.c.status == "running", tasks.c.task_queue == task_queue)

    async def claim_outcome_report(self, key: str) -> tuple[TaskRecord, bool] | None:
        """Claim the telemetry report of a task's outcome. Only one worker succeeds, and the others get None.

        Return the task's record, and whether an earlier outcome of the task was reported.
        """
        update = sa.update(tasks).where(tasks.c.key == key, tasks.c.status != "running").values(reported=tasks.c.status)
        for is_repeat, is_unreported in (
            (False, tasks.c.reported.is_(None)),
            (True, tasks.c.reported != tasks.c.status),
        ):
            for row in await self._database.execute(update.where(is_unreported).returning(tasks)):
                return TaskRecord.from_row(row), is_repeat
        return None

    @staticmethod
    def match_subtree_actions(task: TaskRecord) -> sa.ColumnElement[bool]:
        """Return the condition for the actions of `task` and its descendants."""
        if task.key == task.root:
            return actions.c.root == task.root
        return (actions.c.root == task.root) & actions.c.task.in_(TaskStore.select_subtree_keys(task.key))

    @staticmethod
    def select_subtree_keys(key: str) -> sa.Select[str]:
        """Return a query for the keys of the task `key` and all its descendants."""
        subtree = sa.select(tasks.c.key).where(tasks.c.key == key).cte("subtree", recursive=True, nesting=True)
        return sa.select(subtree.union_all(sa.select(tasks.c.key).where(tasks.c.parent == subtree.c.key)))

    async def get_tree_usage(
        self, roots: Collection[str] | sa.Select[str], *conditions: sa.ColumnElement[bool]
    ) -> dict[str, Usage]:
        """Return the usage of each tree by root key. If `roots` is a query, trees without actions are omitted."""
        is_step = (actions.c.kind == "model") & (actions.c.status == "succeeded")
        query = sa.select(
            actions.c.root,
            sa.func.count().filter(is_step),
            sa.func.count().filter(actions.c.kind == "tool"),
            sa.func.sum(actions.c.input_tokens),
            sa.func.sum(actions.c.output_tokens),
            sa.func.sum(actions.c.cost_usd),
            sa.func.count().filter(is_step & actions.c.cost_usd.is_(None)),
            sa.func.sum(actions.c.cached_tokens),
        )
        rows = await self._database.execute(
            query.where(actions.c.root.in_(roots), *conditions).group_by(actions.c.root)
        )
        usage_by_root = dict.fromkeys(() if isinstance(roots, sa.Select) else roots, Usage())
        for root, step_count, call_count, input_tokens, output_tokens, cost, unpriced_count, cached_tokens in rows:
            cost_usd = None if unpriced_count else round(cost or 0.0, 12)
            usage_by_root[root] = Usage(
                step_count, call_count, input_tokens, output_tokens, cost_usd, cached_tokens or 0
            )
        return usage_by_root

    async def get_subtree_usage(self, task: TaskRecord) -> Usage:
        """Return the usage of `task` and its members."""
        return (await self.get_tree_usage([task.root], self.match_subtree_actions(task)))[task.root]

    async def get_usage_until_answer(self, task: TaskRecord) -> Usage:
        """Return the usage for the result of `task`, without embeddings, post-answer jobs and operators' retries."""
        follow_up_conditions = (actions.c.path.startswith(f"{name}.") for name in (*JOBS, "retry"))
        is_excluded = sa.or_(IS_EMBEDDING, *follow_up_conditions)
        usage_by_root = await self.get_tree_usage([task.root], self.match_subtree_actions(task), ~is_excluded)
        return usage_by_root[task.root]

    async def pin_definition(self, key: str, body: Any) -> None:
        """Store the definition `body` under `key`."""
        insert = self._database.build_insert(definitions).on_conflict_do_nothing()
        await self._database.execute(insert, {"key": key, "body": body})

    async def load_masking_patterns(self, definition_keys: set[str]) -> list[tuple[str, str]]:
        """Return the kind and the pattern of each masking rule that an agent of these definitions declares."""
        if not definition_keys:
            return []
        rows = await self._database.execute(sa.select(definitions.c.body).where(definitions.c.key.in_(definition_keys)))
        rules = (agent.get("masking") or {} for (body,) in rows for agent in body["agents"].values())
        return sorted({pair for rule in rules for pair in rule.get("patterns", {}).items()})

    async def get_pinned_definition(self, key: str) -> Any:
        """Return the definition that is stored under `key`."""
        return (await self._database.execute(sa.select(definitions.c.body).where(definitions.c.key == key)))[0][0]
