"""Secure deletion. By default, SQLite keeps deleted data in free pages and in its write-ahead log."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from perdure.store.database import Database


@asynccontextmanager
async def begin_secure_delete(database: Database) -> AsyncIterator[AsyncConnection]:
    """Begin a transaction that overwrites the data that it deletes. Call `truncate_wal` after the last one."""
    async with database.transaction_engine.begin() as connection:
        if database.is_sqlite:
            await connection.exec_driver_sql("PRAGMA secure_delete=ON")
        yield connection


async def truncate_wal(database: Database) -> None:
    """Checkpoint and truncate SQLite's write-ahead log. Does nothing on PostgreSQL."""
    if database.is_sqlite:
        await database.execute(sa.text("PRAGMA wal_checkpoint(TRUNCATE)"))
