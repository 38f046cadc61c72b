"""Schema migrations, and which processes may run them."""

import time
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from perdure import Agent, PerdureError
from perdure.core.payloads.contract import DEFAULT_PRIORITY
from perdure.core.settings import Settings
from perdure.store import migrations, schema
from perdure.store.database import Database
from tests.support.processes import FORK_CONTEXT
from tests.support.servers import migrate_database


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def database_url(request, tmp_path):
    """Unlike the usual fixture's, this database has no tables yet."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue(request.param).create_database(migrated=False)


async def test_the_migrations_produce_the_declared_schema(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        engine = database.create_sync_engine()
        with engine.connect() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
            assert compare_metadata(context, schema.metadata) == []
        engine.dispose()


def migrate_after_barrier(barrier, url):
    barrier.wait(60)
    migrate_database(url)


def test_several_processes_migrate_an_empty_database_concurrently(database_url):
    barrier = FORK_CONTEXT.Barrier(3)
    processes = [FORK_CONTEXT.Process(target=migrate_after_barrier, args=(barrier, database_url)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3


async def test_a_database_from_a_newer_release_opens_unchanged_for_a_client(database_url):
    settings = Settings(database_url=database_url)
    version_query = sa.text("SELECT version_num FROM perdure_version")
    async with Database.open(settings) as database:
        await database.execute(sa.text("UPDATE perdure_version SET version_num = '9999'"))
    async with Database.open(settings) as database:
        assert await database.execute(version_query) == [("9999",)]


async def test_a_worker_refuses_a_database_from_a_newer_release(start_harness, database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        await database.execute(sa.text("UPDATE perdure_version SET version_num = '9999'"))
    with pytest.raises(PerdureError, match=r"has schema version 9999.* Upgrade Perdure"):
        await start_harness(Agent("a"), database_url=database_url)


def create_schema_0002(settings, **rows_by_table):
    """Create the tables of release 0.2.0, with these rows. A required column that a row omits gets a default."""
    defaults_by_type = {str: "1", int: 0, float: 0, bool: False, datetime: create_date(1)}
    database = Database(settings)
    with database.sync_transaction_engine.begin() as connection:
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(migrations.MIGRATIONS_DIRECTORY))
        command.upgrade(options, "0002")
        for name, rows in rows_by_table.items():
            table = sa.Table(f"perdure_{name}", sa.MetaData(), autoload_with=connection)
            default_values = {
                column.name: defaults_by_type[column.type.python_type] for column in table.c if not column.nullable
            }
            for row in rows:
                connection.execute(table.insert().values(default_values | row))
    database.sync_transaction_engine.dispose()


def create_date(day):
    return datetime(2026, 1, day, tzinfo=UTC)


async def select_sorted_rows(database, table, *column_names):
    columns = [table.c[name] for name in column_names]
    return await database.execute(sa.select(*columns).order_by(columns[0]))


async def test_a_client_does_not_migrate_a_shared_database(database_url):
    settings = Settings(database_url=database_url)
    create_schema_0002(settings)
    for _ in range(2):
        with pytest.raises(PerdureError, match=r"has schema version 0002.* run `perdure migrate`"):
            async with Database.open(settings):
                pass


async def test_any_process_migrates_the_default_sqlite_file(tmp_path):
    settings = Settings(home=tmp_path)
    create_schema_0002(settings)
    async with Database.open(settings) as database:
        assert await database.execute(sa.text("SELECT version_num FROM perdure_version")) == [(migrations.HEAD,)]


async def test_a_long_lease_fails_the_migration_without_waiting(database_url):
    settings = Settings(database_url=database_url)
    create_schema_0002(settings, leases=[{"expires": time.time() + 86_400}])
    with pytest.raises(migrations.OlderWorkersError, match="live leases: 1"):
        async with Database.open(settings, migrate=True):
            pass


async def test_the_migration_backfills_old_rows(database_url):
    settings = Settings(database_url=database_url)
    create_schema_0002(
        settings,
        tasks=[{"key": "first", "agent": "desk"}],
        actions=[
            {"key": "long owner", "root": "first", "kind": "model", "user_id": "u" * 255},
            {"key": "model", "root": "first", "kind": "model"},
            {"key": "read", "root": "second", "kind": "tool", "effect": "read"},
            {"key": "write", "root": "first", "kind": "tool", "effect": "once"},
        ],
        turns=[
            {"key": "first", "ended_at": create_date(1)},
            {"key": "other user", "ended_at": create_date(1), "user_id": "ann"},
            {"key": "second", "ended_at": create_date(2)},
            {"key": "third", "ended_at": create_date(3), "sent_at": create_date(3), "state": "working"},
        ],
        memories=[{"id": "archived", "archived_at": create_date(4)}, {"id": "live", "expires_at": create_date(5)}],
    )
    async with Database.open(settings, migrate=True) as database:
        assert await select_sorted_rows(database, schema.actions, "key", "root_agent", "root_priority") == [
            ("long owner", None, None),
            ("model", "desk", DEFAULT_PRIORITY),
            ("read", None, None),
            ("write", None, None),
        ]
        assert await select_sorted_rows(database, schema.turns, "key", "sent_at", "has_writes", "superseded") == [
            ("first", create_date(1), True, True),
            ("other user", create_date(1), False, None),
            ("second", create_date(2), False, None),
            ("third", create_date(3), None, None),
        ]
        assert await select_sorted_rows(database, schema.memories, "id", "expires_at") == [
            ("archived", create_date(4)),
            ("live", create_date(5)),
        ]
