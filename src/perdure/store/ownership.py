"""Filters rows by their tenant and user."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

import sqlalchemy as sa


class Omitted(Enum):
    """The type of `OMITTED`."""

    OMITTED = "omitted"


# The default of a filter, which matches every row. `None` is a value: it matches the rows that have no tenant or user.
OMITTED: Final = Omitted.OMITTED


@dataclass(frozen=True, kw_only=True)
class OwnerFilter:
    """Filters rows by tenant and user. An `OMITTED` field matches every row."""

    tenant: str | Omitted | None = OMITTED
    user: str | Omitted | None = OMITTED

    @property
    def owner_values(self) -> dict[str, str | None]:
        """The required value of each column that is filtered."""
        values = {"tenant": self.tenant, "user": self.user}
        return {column: value for column, value in values.items() if value is not OMITTED}

    def match_owner(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        """Return the conditions on `table`. SQLAlchemy compiles `== None` to `IS NULL`."""
        return [table.c[column] == value for column, value in self.owner_values.items()]
