"""The types with which each table in `schema.py` declares its owner and its retention.

`forget` deletes a user's rows according to each table's owner, and `prune` deletes a task's rows according to each
table's retention. Neither has its own list of tables.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import sqlalchemy as sa


@dataclass(frozen=True)
class OwnedByUser:
    """A row belongs to the user in its `tenant` and `user` columns."""


@dataclass(frozen=True)
class OwnedByUserHash:
    """A row belongs to the user for whom `column` is `compute_digest(tenant, user)`."""

    column: str


@dataclass(frozen=True)
class OwnedByTask:
    """A row belongs to the user of the task whose key is in `column`."""

    column: str


@dataclass(frozen=True)
class OwnedByTaskOrOrphaned:
    """Like `OwnedByTask`, for rows that a cancelled activity can write after their task was deleted.

    `forget` deletes every row whose task does not exist.
    """

    column: str


@dataclass(frozen=True)
class Unowned:
    """A row belongs to the deployment or to a tenant, so `forget` keeps it."""


@dataclass(frozen=True)
class KeptWithTask:
    """`prune` deletes a row together with the root task whose key is in `column`."""

    column: str


@dataclass(frozen=True)
class KeptIndefinitely:
    """A row never expires, although it can be replaced or deleted explicitly."""


@dataclass(frozen=True)
class DeletedBy:
    """The named module of `perdure.store` deletes the rows, because one DELETE by owner or task is not enough."""

    module: str


type Owner = OwnedByUser | OwnedByUserHash | OwnedByTask | OwnedByTaskOrOrphaned | Unowned | DeletedBy
type Retention = KeptWithTask | KeptIndefinitely | DeletedBy


def declare_policies(*, owner: Owner, retention: Retention) -> dict[str, Owner | Retention]:
    """Return the `info` argument of a table."""
    return {"owner": owner, "retention": retention}


def iterate_owners[T](metadata: sa.MetaData, owner_type: type[T]) -> Iterator[tuple[sa.Table, T]]:
    """Yield each table whose owner is an `owner_type`, with that owner."""
    for table in metadata.tables.values():
        if isinstance(owner := table.info["owner"], owner_type):
            yield table, owner


def list_root_key_columns(metadata: sa.MetaData) -> list[sa.Column[str]]:
    """Return the column that holds the root task's key in each table that is `KeptWithTask`."""
    return [
        table.c[retention.column]
        for table in metadata.tables.values()
        if isinstance(retention := table.info["retention"], KeptWithTask)
    ]
