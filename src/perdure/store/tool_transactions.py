"""The session of a transactional tool. Its writes commit atomically with the call's ledger row.

`run_tool` receives the session, commits it, and returns the call's output. That commit only releases a savepoint. If
another attempt has already committed the call, `run_tool` is not called.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from perdure.store.actions import CallAction
from perdure.store.calls import CallStateMachine
from perdure.store.database import Database


@dataclass(frozen=True)
class CallTransaction:
    """Runs a transactional tool and records its call in one database transaction."""

    database: Database
    calls: CallStateMachine
    call: CallAction
    attempt: int
    business_keys: Sequence[str]
    # Stores the files of an output in the same transaction, and returns the output with references to them.
    store_files: Callable[[sa.Connection, Any], Any]

    async def run_async(self, run_tool: Callable[[AsyncSession], Awaitable[Any]]) -> bool:
        """Run an async tool in the transaction, and return whether this attempt ran it."""
        async with self.database.transaction_engine.begin() as connection:
            if not await connection.run_sync(
                self.calls.begin_transactional_call, self.call, self.attempt, self.business_keys
            ):
                return False
            async with AsyncSession(connection, join_transaction_mode="create_savepoint") as session:
                output = await run_tool(session)
            output = await connection.run_sync(self.store_files, output)
            await connection.run_sync(self.calls.finish_transactional_call, self.call, output)
        return True

    def run_sync(self, run_tool: Callable[[Session], Any], before_statement: Callable[[], None]) -> bool:
        """Run a synchronous tool in the transaction, and return whether this attempt ran it."""
        with self.database.sync_transaction_engine.begin() as connection:
            if not self.calls.begin_transactional_call(connection, self.call, self.attempt, self.business_keys):
                return False
            with Session(connection, join_transaction_mode="create_savepoint") as session:
                sa.event.listen(session, "do_orm_execute", lambda _: before_statement())
                output = run_tool(session)
            self.calls.finish_transactional_call(connection, self.call, self.store_files(connection, output))
        return True
