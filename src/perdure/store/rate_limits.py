"""Request rate limits for API callers, shared by all processes that use the database."""

import sqlalchemy as sa

from perdure.store.database import Database
from perdure.store.schema import rates

_PREFIX = "caller "


async def try_acquire_request(database: Database, name: str, per_minute: int) -> bool:
    """Take a token from the bucket `name`, which holds `per_minute` and refills evenly. Return False if it is empty."""
    now = database.epoch_seconds
    free_at = rates.c.free_at
    interval_seconds = 60 / per_minute
    next_values = {"free_at": sa.case((free_at > now, free_at), else_=now) + interval_seconds}
    insert = database.build_insert(rates).values(name=_PREFIX + name, free_at=now + interval_seconds)
    upsert = insert.on_conflict_do_update(
        index_elements=["name"], set_=next_values, where=free_at <= now + (60 - interval_seconds)
    )
    return bool(await database.execute(upsert.returning(rates.c.name)))


async def delete_idle_limits(database: Database) -> None:
    """Delete the request limit rows that no longer restrict any request."""
    await database.execute(
        rates.delete().where(rates.c.name.startswith(_PREFIX), rates.c.free_at < database.epoch_seconds)
    )
