"""Tools with `effect="transactional"`."""

import json
import threading
import time

import pytest
import sqlalchemy as sa
from sqlalchemy import text

from perdure import Agent, ToolContext, ToolError, tool
from perdure.core.settings import Settings
from perdure.store.database import Database
from perdure.testing import call
from tests.tools.support import echo_last_message, list_call_statuses


async def create_tables(database_url, *statements):
    async with Database.open(Settings(database_url=database_url)) as database:
        for statement in statements:
            await database.execute(text(statement))


async def select_rows(harness, table_name):
    return await harness.plugin.runtime.database.execute(text(f"SELECT * FROM {table_name}"))


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_write_commits_atomically_with_its_ledger_row(start_harness, database_url, is_sync):
    await create_tables(database_url, "CREATE TABLE notes (number integer)")
    errors = [RuntimeError("oops"), None, ToolError("No.")]
    insert = text("INSERT INTO notes VALUES (:number)")

    def raise_next_error():
        if error := errors.pop(0):
            raise error

    async def insert_note(ctx, number: int):
        await ctx.db.execute(insert, {"number": number})
        await ctx.db.commit()  # This must not commit before the ledger's row does.
        raise_next_error()
        return number

    def insert_note_sync(ctx, number: int):
        ctx.db.execute(insert, {"number": number})
        raise_next_error()
        return number

    agent = Agent("a", tools=[tool(insert_note_sync if is_sync else insert_note, name="write", effect="transactional")])
    replies = [call("write", number=1), call("write", number=2), "Done."]
    harness = await start_harness(agent, *replies, database_url=database_url)
    result = await harness.run("Write.")
    assert await select_rows(harness, "notes") == [(1,)]
    assert await list_call_statuses(harness, result) == ["succeeded", "failed"]


async def test_an_error_at_commit_fails_the_call(start_harness, postgres):
    database_url = postgres.create_database()
    await create_tables(
        database_url,
        "CREATE TABLE parent (id int PRIMARY KEY)",
        "CREATE TABLE child (parent int REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
    )

    @tool(effect="transactional", retries=0)
    async def insert_child(ctx: ToolContext):
        await ctx.db.execute(text("INSERT INTO child VALUES (1)"))

    agent = Agent("a", tools=[insert_child])
    harness = await start_harness(agent, call("insert_child"), echo_last_message, database_url=database_url)
    assert "foreign key" in (await harness.run("Go.")).answer
    assert await select_rows(harness, "child") == []


async def test_a_sync_transaction_runs_in_a_thread_and_is_rolled_back_after_its_timeout(start_harness, database_url):
    await create_tables(database_url, "CREATE TABLE bookings (seconds int)")
    threads = []

    def insert_booking(ctx: ToolContext, seconds: int):
        threads.append(threading.current_thread())
        ctx.db.execute(text(f"INSERT INTO bookings VALUES ({seconds})"))
        time.sleep(seconds)

    tools = [
        tool(insert_booking, name="book", effect="transactional", retries=0, timeout=170),
        tool(insert_booking, name="book_slowly", effect="transactional", retries=0, timeout=0.5),
    ]
    replies = [call("book", seconds=0), call("book_slowly", seconds=1), echo_last_message]
    harness = await start_harness(Agent("a", tools=tools), *replies, database_url=database_url)
    assert "no result within 0.5 s" in (await harness.run("Go.")).answer
    assert await select_rows(harness, "bookings") == [(0,)]
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("is_sync", [False, True])
async def test_an_outage_of_another_database_fails_the_call(start_harness, postgres, is_sync):
    other_engine = sa.create_engine(postgres.url, poolclass=sa.NullPool)

    def drop_connection():
        with other_engine.connect() as connection:
            connection.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    async def drop_connection_async():
        drop_connection()

    function = drop_connection if is_sync else drop_connection_async
    agent = Agent("a", tools=[tool(function, name="book", effect="transactional", retries=0)])
    harness = await start_harness(agent, call("book"), echo_last_message)
    assert json.loads((await harness.run("Go.")).answer)["error"] == "failed"
