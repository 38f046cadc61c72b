"""Aggregates the tokens and cost of model and embedding calls across tasks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from perdure.core.errors import InvalidValueError
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.ownership import OwnerFilter
from perdure.store.root_columns import COPIED_COLUMNS, JOINED_COLUMNS, LACKS_COPY, RootColumns
from perdure.store.schema import IS_BILLED, actions, labels, tasks

GROUPINGS = ("tenant", "user", "agent", "model", "priority", "day", "month")
_HASHES_PER_QUERY = 500


@dataclass(frozen=True)
class Spending:
    """Usage totals. `cost_usd` covers the calls with a known price, and `groups` has the totals for each `by` value."""

    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float = 0
    unpriced_calls: int = 0
    groups: dict[Any, Spending] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, kw_only=True)
class SpendingFilter(OwnerFilter):
    """Selects billed calls. None matches every call. `agent`, `labels` and `priority` are those of the root task."""

    agent: str | None = None
    labels: dict[str, str] | None = None
    priority: int | None = None
    since: datetime | None = None
    until: datetime | None = None


async def get_spending(database: Database, spending_filter: SpendingFilter, by: str | None = None) -> Spending:
    """Return the total usage that matches `spending_filter`, grouped `by` a field if one is given."""
    if not isinstance(by, str | None):
        raise InvalidValueError(f"Usage is grouped by one thing at a time, not {by!r}.", "by")
    is_grouped_by_label = by is not None and by.startswith("label:")
    if not (by is None or is_grouped_by_label or by in GROUPINGS):
        raise InvalidValueError(
            f"Usage cannot be grouped by {by!r}. Give one of: {', '.join(GROUPINGS)}, or label:NAME.", "by"
        )

    query = _select_sums(spending_filter, by, COPIED_COLUMNS, database.is_sqlite)
    filters_by_root = spending_filter.agent or spending_filter.labels or spending_filter.priority
    if filters_by_root or is_grouped_by_label or by in ("agent", "priority"):
        join_query = _select_sums(spending_filter, by, JOINED_COLUMNS, database.is_sqlite)
        join_query = join_query.outerjoin(tasks, tasks.c.key == actions.c.root).where(LACKS_COPY)
        rows = await database.execute(query.where(~LACKS_COPY).union_all(join_query))
    else:
        rows = await database.execute(query)
    if by is None:
        return _sum_rows(rows)

    group_names = [row[-1] for row in rows]
    if is_grouped_by_label:
        values_by_hash = await _resolve_label_values(database, by, group_names)
        group_names = [values_by_hash.get(label_hash) for label_hash in group_names]
    rows_by_group = defaultdict[Any, list[Any]](list)
    for name, row in zip(group_names, rows, strict=True):
        rows_by_group[name].append(row)
    sorted_names = [*sorted(rows_by_group.keys() - {None}), *(rows_by_group.keys() & {None})]
    return replace(_sum_rows(rows), groups={name: _sum_rows(rows_by_group[name]) for name in sorted_names})


def _select_sums(
    spending_filter: SpendingFilter, by: str | None, root_columns: RootColumns, is_sqlite: bool
) -> sa.Select[*tuple[Any, ...]]:
    """Return a query for the numeric fields of `Spending`, followed by the group's name if `by` is given."""
    is_step = (actions.c.kind == "model") & (actions.c.status == "succeeded")
    is_unpriced = actions.c.cost_usd.is_(None) & (actions.c.input_tokens + actions.c.output_tokens > 0)
    summed_columns = ("input_tokens", "output_tokens", "cached_tokens", "cost_usd")
    sums = (sa.func.coalesce(sa.func.sum(actions.c[name]), 0) for name in summed_columns)
    query = sa.select(sa.func.count().filter(is_step), *sums, sa.func.count().filter(is_unpriced)).select_from(actions)
    query = query.where(IS_BILLED, *_build_conditions(spending_filter, root_columns))
    return (
        query.add_columns(_build_group_key(by, root_columns, is_sqlite).label("group_key")).group_by(
            sa.text("group_key")
        )
        if by
        else query
    )


def _build_conditions(spending_filter: SpendingFilter, root_columns: RootColumns) -> list[sa.ColumnElement[bool]]:
    conditions = spending_filter.match_owner(actions)
    conditions += [actions.c.started_at >= spending_filter.since] if spending_filter.since else []
    conditions += [actions.c.started_at < spending_filter.until] if spending_filter.until else []
    return conditions + root_columns.build_conditions(
        spending_filter.agent, spending_filter.labels, spending_filter.priority
    )


def _build_group_key(by: str, root_columns: RootColumns, is_sqlite: bool) -> sa.ColumnElement[Any]:
    if by in ("tenant", "user", "model"):
        return actions.c["name" if by == "model" else by]
    if by in ("day", "month"):
        started_at = actions.c.started_at
        utc_text = (
            started_at if is_sqlite else sa.cast(started_at.op("AT TIME ZONE")(sa.literal_column("'UTC'")), sa.Text)
        )
        return sa.func.substr(utc_text, 1, 10 if by == "day" else 7, type_=sa.Text)
    if by in ("agent", "priority"):
        return root_columns.root_agent if by == "agent" else root_columns.root_priority
    return root_columns.extract_label_hash(by.removeprefix("label:"), sqlite=is_sqlite)


async def _resolve_label_values(database: Database, by: str, hashes: list[str | None]) -> dict[str, str]:
    """Return the label value for each of `hashes`. Only task rows have the values, which may be encrypted."""
    name = by.removeprefix("label:")
    values_by_hash = dict[str, str]()
    for start in range(0, len(hashes), _HASHES_PER_QUERY):
        hash_values = sa.values(sa.column("label", sa.Text), name="label_hashes")
        hash_table = hash_values.data([(label,) for label in hashes[start : start + _HASHES_PER_QUERY]]).cte(
            "label_hashes"
        )
        root_query = (
            sa.select(labels.c.root).where(labels.c.label == hash_table.c.label).order_by(labels.c.started_at.desc())
        )
        roots = sa.select(root_query.limit(1).scalar_subquery()).select_from(hash_table)
        for (task_labels,) in await database.execute(sa.select(tasks.c.labels).where(tasks.c.key.in_(roots))):
            values_by_hash[compute_digest(name, task_labels[name])] = task_labels[name]
    return values_by_hash


def _sum_rows(rows: Sequence[Sequence[Any]]) -> Spending:
    sums = rows[0] if len(rows) == 1 else [sum(row[index] for row in rows) for index in range(6)]
    return Spending(sums[0], int(sums[1]), int(sums[2]), int(sums[3]), round(sums[4], 12), sums[5])
