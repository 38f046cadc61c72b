"""Filtered, paginated queries across tasks, for commands, reports and metrics."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure.core.payloads.contract import DEFAULT_PRIORITY, USER_ROLE, Pending, Usage
from perdure.core.payloads.names import (
    DECIDED_BY_EARLIER_ATTEMPT,
    DECIDED_BY_EQUAL_CALL,
    DECIDED_BY_FORK,
    DECIDED_BY_STAND_IN,
    EVALUATION_DIGITS,
    EVALUATION_PREFIX,
)
from perdure.core.utils.text import compute_digest
from perdure.store.actions import CallAction, WaitAction
from perdure.store.database import Database
from perdure.store.last_turns import IS_LAST, TURN_COUNT
from perdure.store.ledger import IS_LATE_WAIT, Ledger
from perdure.store.ownership import OwnerFilter
from perdure.store.root_columns import COPIED_COLUMNS, JOINED_COLUMNS, LACKS_COPY
from perdure.store.schema import IS_EMBEDDING, IS_MODEL_CALL, IS_OPEN_WAIT, actions, labels, tasks, turns
from perdure.store.tasks import TaskRecord, TaskStore

_NARROW_FILTER_MAX_ROWS = 3000
_IS_RUNNING = tasks.c.status == "running"
_OPEN_WAIT_QUERY = (
    sa.select(actions.c.root).where(actions.c.root == tasks.c.key, IS_OPEN_WAIT).limit(1).correlate(tasks)
)
# The substates of a running task. If both conditions hold, the task is waiting.
_STATE_CONDITIONS = {
    "queued": sa.exists().where(turns.c.key == tasks.c.key, turns.c.state == "queued"),
    # With EXISTS, PostgreSQL would scan every wait before returning the first task.
    "waiting": _OPEN_WAIT_QUERY.scalar_subquery().is_not(None) | tasks.c.provisional.is_(True),
}
# PostgreSQL underestimates the matches of `key = root`. Without IS TRUE, SQLite would use the index on `parent`.
_IS_ROOT = tasks.c.parent.is_(None).self_group().is_(True)
_IS_CASE = tasks.c.trial.is_not(None) & tasks.c.id.like(f"{EVALUATION_PREFIX}{'_' * EVALUATION_DIGITS}/%")
_EVALUATION_ID = sa.func.substr(tasks.c.id, 1, len(EVALUATION_PREFIX) + EVALUATION_DIGITS)
_WAS_EXECUTED = actions.c.reused.is_(None) & (
    actions.c.effect.is_distinct_from("read")
    | sa.func.coalesce(actions.c.decided_by, "").not_in(
        (DECIDED_BY_STAND_IN, DECIDED_BY_FORK, DECIDED_BY_EARLIER_ATTEMPT, DECIDED_BY_EQUAL_CALL)
    )
)


@dataclass(frozen=True, kw_only=True)
class _ListFilter(OwnerFilter):
    """The fields that all list filters share. Except for `tenant` and `user`, None matches every row."""

    since: datetime | None = None
    until: datetime | None = None

    def build_conditions(self, table: sa.Table, **required_values: str | None) -> list[sa.ColumnElement[bool]]:
        """Return the conditions on `table` for the shared fields, and for those `required_values` that are set."""
        conditions = [table.c[name] == value for name, value in required_values.items() if value]
        return conditions + self.match_owner(table) + self.match_period(table.c.started_at)

    def match_period(self, time_column: sa.ColumnElement[Any]) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that `time_column` is between `since` and `until`."""
        conditions = []
        if self.since:
            conditions.append(time_column >= self.since)
        if self.until:
            conditions.append(time_column < self.until)
        return conditions


@dataclass(frozen=True, kw_only=True)
class TaskFilter(_ListFilter):
    """Selects the tasks to list."""

    agent: str | None = None
    state: str | None = None  # a status, or `queued` or `waiting`
    labels: dict[str, str] | None = None
    priority: int | None = None
    include_cases: bool = False  # whether each run of an evaluation case is listed separately
    include_trials: bool = True  # whether forks and evaluation runs are listed

    @property
    def conditions(self) -> list[sa.ColumnElement[bool]]:
        """The SQL conditions of this filter."""
        conditions = [_IS_ROOT, *self.build_conditions(tasks, agent=self.agent)]
        if not self.include_cases:
            conditions.append(~_IS_CASE)
        if self.state in _STATE_CONDITIONS:
            conditions += [_IS_RUNNING, _STATE_CONDITIONS[self.state]]
        elif self.state:
            conditions.append(tasks.c.status == self.state)
        if self.priority == DEFAULT_PRIORITY:  # COALESCE would prevent the use of an index
            conditions.append((tasks.c.priority == self.priority) | tasks.c.priority.is_(None))
        elif self.priority:
            conditions.append(tasks.c.priority == self.priority)
        conditions += _match_labels(tasks, self.labels)
        if not self.include_trials:
            conditions.append(tasks.c.trial.is_(None))
        return conditions


@dataclass(frozen=True, kw_only=True)
class Decider:
    """A user who may decide their own tasks' questions and confirmations, and the waits that need one of `roles`."""

    user: str
    tenant: str
    roles: Collection[str]
    decides_unassigned: bool  # whether the user may decide the waits that require no role
    in_every_tenant: bool

    @property
    def condition(self) -> sa.ColumnElement[bool]:
        """The SQL condition that matches the waits that this person may decide."""
        role = actions.c.owner
        kind = actions.c.name
        is_in_tenant = actions.c.tenant == self.tenant
        is_own = actions.c.tenant.is_not_distinct_from(self.tenant) & actions.c.user.is_not_distinct_from(self.user)
        has_role = role.in_(self.roles) | (role.is_(None) if self.decides_unassigned else sa.false())
        is_decidable = (is_own & ((kind == "question") | (role == USER_ROLE))) | (
            has_role & ~(is_own & (kind == "approval"))
        )
        return is_decidable if self.in_every_tenant else is_in_tenant & is_decidable


@dataclass(frozen=True, kw_only=True)
class WaitFilter(_ListFilter):
    """Selects the open waits to list."""

    agent: str | None = None
    labels: dict[str, str] | None = None
    kinds: Sequence[str] | None = None
    roles: Sequence[str] | None = None
    decider: Decider | None = None


@dataclass(frozen=True, kw_only=True)
class ConversationFilter(_ListFilter):
    """Selects the conversations to list."""

    agent: str | None = None
    labels: dict[str, str] | None = None


class PageCursor(NamedTuple):
    """The sort key of a page's last row."""

    timestamp: datetime
    key: str


class LastTurn(NamedTuple):
    """A conversation's last turn, and its number of turns."""

    key: str
    conversation: str
    ended_at: datetime
    turn_count: int


def _match_labels(root: sa.FromClause, required_labels: dict[str, str] | None) -> list[sa.ColumnElement[bool]]:
    root_labels = labels.alias("own")
    return [
        sa.exists().where(root_labels.c.root == root.c.key, root_labels.c.label == compute_digest(name, value))
        for name, value in (required_labels or {}).items()
    ]


def _build_key_queries(row_filter: TaskFilter | ConversationFilter) -> list[sa.Select[str]]:
    """Return a query for the matching task keys for each indexed field of `row_filter` that is set."""
    required_values = row_filter.owner_values | ({"agent": row_filter.agent} if row_filter.agent else {})
    queries = [sa.select(tasks.c.key).where(tasks.c[name] == value) for name, value in required_values.items()]
    queries += [
        sa.select(labels.c.root).where(labels.c.label == compute_digest(*label))
        for label in (row_filter.labels or {}).items()
    ]
    return [query.correlate(None) for query in queries]


def _disable_indexes(conditions: Sequence[sa.ColumnElement[bool]]) -> sa.ColumnElement[bool]:
    """Combine `conditions` into an expression for which the query planner uses no index."""
    return sa.and_(*conditions).self_group().is_(True)


def _paginate_query(
    query: sa.Select[Any],
    time_column: sa.ColumnElement[Any],
    key_column: sa.ColumnElement[Any],
    after: PageCursor | None,
    *,
    descending: bool,
) -> sa.Select[Any]:
    if after and descending:
        query = query.where(time_column <= after.timestamp, (time_column < after.timestamp) | (key_column < after.key))
    elif after:
        query = query.where(time_column >= after.timestamp, (time_column > after.timestamp) | (key_column > after.key))
    return (
        query.order_by(time_column.desc(), key_column.desc()) if descending else query.order_by(time_column, key_column)
    )


@dataclass(frozen=True, kw_only=True)
class CallFilter(_ListFilter):
    """Selects the tool calls to list."""

    tool: str | None = None
    outcome: str | None = None  # a status, or `denied` or `rejected`

    @property
    def conditions(self) -> list[sa.ColumnElement[bool]]:
        """The SQL conditions of this filter."""
        conditions = [
            actions.c.kind.in_(("tool", "undo")),
            _WAS_EXECUTED,
            *self.build_conditions(actions, name=self.tool),
        ]
        if self.outcome in ("denied", "rejected"):
            return [*conditions, actions.c.status == "failed", actions.c.error == self.outcome]
        return [*conditions, actions.c.status == self.outcome] if self.outcome else conditions


class Totals(NamedTuple):
    """The task count and usage of a set of tasks."""

    tasks: int
    model_calls: int
    unpriced_calls: int
    tokens: int
    cost_usd: float


class WaitCount(NamedTuple):
    """The number of open waits of one agent and kind."""

    agent: str
    kind: str
    wait_count: int
    oldest_started_at: datetime


class ListingStore:
    """Filtered listings and totals across tasks."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tasks = TaskStore(database)

    async def list_tasks(self, row_filter: TaskFilter, limit: int, after: PageCursor | None = None) -> list[TaskRecord]:
        """Return a page of the matching tasks, newest first."""
        query = sa.select(tasks).where(*row_filter.conditions)
        time_column = tasks.c.started_at
        key_column = tasks.c.key
        if (narrow_keys := await self._select_narrow_keys(row_filter)) is not None:
            query = sa.select(tasks).where(key_column.in_(narrow_keys), _disable_indexes(row_filter.conditions))
        elif row_filter.labels and not row_filter.owner_values.get("user"):
            # Scan the first label's index, which has the required order.
            first_label, *other_labels = row_filter.labels.items()
            query = sa.select(tasks).where(*replace(row_filter, labels=dict(other_labels)).conditions)
            query = query.join(labels, labels.c.root == tasks.c.key)
            query = query.where(labels.c.label == compute_digest(*first_label))
            time_column = labels.c.started_at
            key_column = labels.c.root
        query = _paginate_query(query, time_column, key_column, after, descending=True)
        return [TaskRecord.from_row(row) for row in await self._database.execute(query.limit(limit))]

    async def list_waits(self, row_filter: WaitFilter, limit: int, after: PageCursor | None = None) -> list[WaitAction]:
        """Return a page of the matching open waits, oldest first. An ended task has only the waits of repairs."""
        conditions = row_filter.build_conditions(actions)
        # The copied columns exclude most waits without a lookup of their root task.
        if copy_conditions := COPIED_COLUMNS.build_conditions(row_filter.agent, row_filter.labels):
            conditions.append(LACKS_COPY | sa.and_(*copy_conditions))
        is_live = _IS_RUNNING | IS_LATE_WAIT | (actions.c.started_at > tasks.c.ended_at)
        root_conditions = JOINED_COLUMNS.build_conditions(row_filter.agent, row_filter.labels)
        conditions.append(sa.exists().where(tasks.c.key == actions.c.root, is_live, *root_conditions))
        if row_filter.decider:
            conditions.append(row_filter.decider.condition)
        if row_filter.kinds:
            conditions.append(actions.c.name.in_(row_filter.kinds))
        if row_filter.roles is not None:
            conditions.append(actions.c.owner.in_(row_filter.roles))

        query = sa.select(actions.c.key).where(IS_OPEN_WAIT, *conditions)
        query = _paginate_query(query, actions.c.started_at, actions.c.key, after, descending=False)
        keys = [key for (key,) in await self._database.execute(query.limit(limit))]
        waits_by_key = await Ledger(self._database).get_actions(keys)
        return [wait for key in keys if isinstance(wait := waits_by_key.get(key), WaitAction)]

    async def list_conversations(
        self, row_filter: ConversationFilter, limit: int, after: PageCursor | None = None
    ) -> list[LastTurn]:
        """Return a page of the last turns of the matching conversations, newest first."""
        conditions = [*IS_LAST, *row_filter.match_owner(turns), *row_filter.match_period(turns.c.ended_at)]
        conditions += _match_labels(turns, row_filter.labels)
        if row_filter.agent:
            conditions.append(sa.exists().where(tasks.c.key == turns.c.key, tasks.c.agent == row_filter.agent))
        if (narrow_keys := await self._select_narrow_keys(row_filter)) is not None:
            conditions = [turns.c.key.in_(narrow_keys), _disable_indexes(conditions)]
        query = sa.select(turns.c.key, turns.c.conversation, turns.c.ended_at, TURN_COUNT).where(*conditions)
        query = _paginate_query(query, turns.c.ended_at, turns.c.key, after, descending=True)
        return [LastTurn(*row) for row in await self._database.execute(query.limit(limit))]

    async def _select_narrow_keys(self, row_filter: TaskFilter | ConversationFilter) -> sa.Select[str] | None:
        """Return a query for the task keys of the most selective filter field, or None if all match many tasks.

        SQLite has no statistics on values, and would scan all rows in order to find a rare one.
        """
        if not (self._database.is_sqlite and (row_filter.agent or row_filter.labels)):
            return None
        queries = _build_key_queries(row_filter)
        count_queries = (
            sa.select(sa.func.count()).select_from(query.limit(_NARROW_FILTER_MAX_ROWS).subquery()) for query in queries
        )
        [row_counts] = await self._database.execute(sa.select(*(query.scalar_subquery() for query in count_queries)))
        return queries[row_counts.index(min(row_counts))] if min(row_counts) < _NARROW_FILTER_MAX_ROWS else None

    async def get_task_states(self, listed_tasks: Sequence[TaskRecord]) -> dict[str, str]:
        """Return the status of each of `listed_tasks` by key, with `queued` or `waiting` in place of `running`."""
        states = {task.key: task.status for task in listed_tasks}
        running_keys = [task.key for task in listed_tasks if task.status == "running"]
        for name, condition in _STATE_CONDITIONS.items() if running_keys else ():
            rows = await self._database.execute(sa.select(tasks.c.key).where(condition, tasks.c.key.in_(running_keys)))
            states |= {key: name for (key,) in rows}
        return states

    async def get_totals(self, row_filter: TaskFilter) -> Totals:
        """Return the totals of the matching tasks. An evaluation includes the usage of its cases."""
        id_query = sa.select(tasks.c.id).where(*row_filter.conditions).correlate(None)
        is_matching_case = sa.false() if row_filter.include_cases else _IS_CASE & _EVALUATION_ID.in_(id_query)
        key_query = sa.select(tasks.c.key).where(sa.and_(*row_filter.conditions) | is_matching_case)
        [(task_count,)] = await self._database.execute(
            sa.select(sa.func.count()).select_from(tasks).where(*row_filter.conditions)
        )
        is_matching: sa.ColumnElement[bool] = actions.c.root.in_(key_query)
        model_totals = await self._sum_usage(
            actions.c.input_tokens + actions.c.output_tokens, IS_MODEL_CALL, is_matching
        )
        if not (row_filter.agent or row_filter.state or row_filter.labels or row_filter.priority):
            # Include the embedding calls that belong to no task, such as those that load documents.
            is_matching |= sa.and_(actions.c.root == "", *row_filter.build_conditions(actions))
        embedding_totals = await self._sum_usage(actions.c.input_tokens, IS_EMBEDDING, is_matching)
        unpriced_count, tokens, cost = map(sum, zip(model_totals[1:], embedding_totals[1:], strict=True))
        return Totals(task_count, model_totals[0], unpriced_count, tokens, cost)

    async def _sum_usage(
        self, tokens: sa.ColumnElement[int], *conditions: sa.ColumnElement[bool] | sa.TextClause
    ) -> list[Any]:
        """Return the count, the unpriced count, the tokens and the cost of the matching calls."""
        call_count = sa.func.count()
        cost = actions.c.cost_usd
        query = sa.select(call_count, call_count - sa.func.count(cost), sa.func.sum(tokens), sa.func.sum(cost)).where(
            *conditions
        )
        return [total or 0 for total in (await self._database.execute(query))[0]]

    async def get_case_usage(self, evaluation_id: str) -> Usage:
        """Return the total usage of the cases of an evaluation."""
        case_query = sa.select(tasks.c.key).where(_IS_ROOT, _IS_CASE, _EVALUATION_ID.in_([evaluation_id]))
        return sum((await self._tasks.get_tree_usage(case_query)).values(), Usage())

    async def list_calls(self, row_filter: CallFilter, limit: int) -> list[CallAction]:
        """Return the matching tool calls and undos, excluding those whose result was reused or simulated."""
        return await Ledger(self._database).find_actions(*row_filter.conditions, limit=limit)

    async def list_case_waits(self, evaluation: TaskRecord) -> list[tuple[str, str, Pending]]:
        """Return the task id, key and request of each open wait in the running cases of `evaluation`."""
        case_conditions = (
            tasks.c.started_at >= evaluation.started_at,
            tasks.c.id.startswith(f"{evaluation.id}/"),
            _IS_RUNNING,
        )
        query = sa.select(tasks.c.id, actions.c.key, actions.c.input).where(
            *case_conditions, actions.c.root == tasks.c.key, IS_OPEN_WAIT
        )
        return [(task_id, key, Pending(**wait)) for task_id, key, wait in await self._database.execute(query)]

    async def list_live_task_keys(self, paths: Sequence[str], agent: str | None, since: datetime) -> list[str]:
        """Return the keys of the tasks that are not trials and have an action at one of `paths`, oldest first."""
        conditions = [
            tasks.c.started_at >= since,
            tasks.c.trial.is_(None),
            *([tasks.c.agent == agent] if agent else []),
        ]
        conditions.append(sa.exists().where(actions.c.root == tasks.c.key, actions.c.path.in_(paths)))
        query = sa.select(tasks.c.key).where(*conditions).order_by(tasks.c.started_at)
        return [key for (key,) in await self._database.execute(query)]

    async def count_waits(self) -> list[WaitCount]:
        """Count the open waits of all running tasks, by agent and kind."""
        root = tasks.alias("root")
        query = (
            sa.select(tasks.c.agent, actions.c.name, sa.func.count(), sa.func.min(actions.c.started_at))
            .join_from(actions, tasks, tasks.c.key == actions.c.task)
            .join(root, root.c.key == actions.c.root)
            .where(IS_OPEN_WAIT, root.c.status == "running")
            .group_by(tasks.c.agent, actions.c.name)
        )
        return [WaitCount(*row) for row in await self._database.execute(query)]
