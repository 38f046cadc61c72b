"""Records which call holds each business key, which is a value of a tool's `once_per` fields."""

from collections.abc import Sequence

import sqlalchemy as sa

from perdure.store.database import Database
from perdure.store.schema import actions, business_keys

# A call with one of these statuses has no remaining effect, so another call may acquire its keys.
_HAS_NO_EFFECT = actions.c.status.in_(("failed", "cancelled", "undone"))


class ClaimConflictError(Exception):
    """Another call acquired the business key, or made an equal write, after this call was authorized."""


async def get_holders(database: Database, keys: Sequence[str], action_key: str) -> dict[str, str]:
    """Map each of `keys` that is held by a call other than `action_key` to that call, which may have been deleted."""
    return {row.key: row.action for row in await database.execute(_select_holders(keys, action_key))}


def acquire_keys(database: Database, connection: sa.Connection, keys: Sequence[str], action_key: str) -> None:
    """Assign `keys` to the call `action_key`, in the transaction that starts that call.

    Raises:
        ClaimConflictError: Another call holds one of `keys`.
    """
    if not keys:
        return
    for key in sorted(keys):
        # The no-op update locks the row, so a concurrent call blocks until this transaction ends.
        insert = database.build_insert(business_keys).values(key=key, action=action_key)
        connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_={"key": key}))
    if connection.execute(_select_holders(keys, action_key)).first():
        raise ClaimConflictError
    connection.execute(business_keys.update().where(business_keys.c.key.in_(keys)).values(action=action_key))


def build_key_release(*action_conditions: sa.ColumnElement[bool]) -> sa.Delete:
    """Return a statement that deletes the keys of the matching calls that have no remaining effect.

    Execute it before deleting those calls, because a key whose call was deleted is held permanently.
    """
    return business_keys.delete().where(
        business_keys.c.action.in_(sa.select(actions.c.key).where(*action_conditions, _HAS_NO_EFFECT))
    )


def _select_holders(keys: Sequence[str], action_key: str) -> sa.Select[str, str]:
    is_released = sa.exists().where(actions.c.key == business_keys.c.action, _HAS_NO_EFFECT)
    conditions = business_keys.c.key.in_(keys), business_keys.c.action != action_key
    return sa.select(business_keys.c.key, business_keys.c.action).where(*conditions, ~is_released)
