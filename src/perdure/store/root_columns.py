"""A root task's agent, priority and labels, denormalized onto its billed calls and waits to avoid a join.

An action has no copy if its tenant and user are too long to fit in one index entry with it. Its `root_agent` is then
NULL, and a query must join the task.
"""

from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure.core.payloads.contract import DEFAULT_PRIORITY
from perdure.core.utils.text import compute_digest, count_bytes
from perdure.store.actions import Action, EmbeddingAction, ModelAction, WaitAction
from perdure.store.schema import actions, labels, tasks

_NAME_DIGITS = 16
_LABEL_DIGITS = 32
# PostgreSQL refuses an index entry of over 2,704 bytes, and the hashes of 20 labels take 1,000.
_MAX_OWNER_BYTES = 1000


class RootColumns(NamedTuple):
    """The SQL expressions for the agent, priority and labels of an action's root task."""

    root_agent: sa.ColumnElement[Any]
    root_priority: sa.ColumnElement[Any]
    root_labels: sa.ColumnElement[Any]  # `name=label,name=label`, in the hashes of the table of labels

    def build_conditions(
        self, agent: str | None, required_labels: dict[str, str] | None, priority: int | None = None
    ) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that match `agent`, `required_labels` and `priority`."""
        conditions = [self.root_agent == agent] if agent else []
        conditions += [self.root_priority == priority] if priority else []
        return conditions + [
            self.root_labels.contains(compute_digest(*label)) for label in (required_labels or {}).items()
        ]

    def extract_label_hash(self, name: str, *, sqlite: bool) -> sa.ColumnElement[Any]:
        """Return an expression for the hash of the label `name`, which is NULL if the task lacks that label."""
        prefix = f"{compute_digest(name)[:_NAME_DIGITS]}="
        find_substring = sa.func.instr if sqlite else sa.func.strpos
        position = sa.func.nullif(find_substring(self.root_labels, prefix), 0, type_=sa.Integer) + len(prefix)
        return sa.func.substr(self.root_labels, position, _LABEL_DIGITS)


def _select_root_labels(root: sa.ColumnElement[str]) -> sa.ColumnElement[Any]:
    entry = sa.func.substr(labels.c.name, 1, _NAME_DIGITS, type_=sa.Text) + "=" + labels.c.label
    query = sa.select(sa.func.aggregate_strings(entry, ",")).where(labels.c.root == root)
    return query.correlate(actions).scalar_subquery()


_PRIORITY = sa.func.coalesce(tasks.c.priority, DEFAULT_PRIORITY)
_ROOT_KEY = sa.bindparam("root_key", type_=sa.Text)
COPIED_COLUMNS = RootColumns(*(actions.c[name] for name in RootColumns._fields))
LACKS_COPY = COPIED_COLUMNS.root_agent.is_(None)
# These need a join to the root task. NULLIF keeps SQLite from starting with all of an agent's tasks.
JOINED_COLUMNS = RootColumns(sa.func.nullif(tasks.c.agent, ""), _PRIORITY, _select_root_labels(actions.c.root))
# The values for an INSERT, which must be given the parameter `root_key`.
INSERT_VALUES = RootColumns(
    sa.select(tasks.c.agent).where(tasks.c.key == _ROOT_KEY).scalar_subquery(),
    sa.select(_PRIORITY).where(tasks.c.key == _ROOT_KEY).scalar_subquery(),
    _select_root_labels(_ROOT_KEY),
)


def should_copy_root_columns(action: Action) -> bool:
    """Return whether the row of `action` stores a copy of its root task's columns."""
    fits_index = count_bytes(f"{action.tenant}{action.user}") <= _MAX_OWNER_BYTES
    return fits_index and isinstance(action, ModelAction | EmbeddingAction | WaitAction)
