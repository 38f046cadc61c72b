"""Real servers that a test can stop, start and break: PostgreSQL, and Temporal with its state on disk."""

import asyncio
import fcntl
import itertools
import os
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import psycopg

from perdure.core.settings import Settings
from perdure.services.local_servers.processes import LOOPBACK_HOST, find_free_ports, spawn_server, wait_until_ready
from perdure.services.local_servers.programs import ensure_program
from perdure.services.local_servers.temporal import DevServer, build_server_command, is_server_ready
from perdure.store.database import Database
from tests.support.processes import Project, wait_until

# The switch is a row, so that turning it waits for no transaction. Only the first installation locks the tables.
_FULL_DISK_SETUP_SQL = """
CREATE SCHEMA IF NOT EXISTS disk;
CREATE TABLE IF NOT EXISTS disk.full_tables (name text);
CREATE OR REPLACE FUNCTION disk.refuse_if_full() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM disk.full_tables WHERE name = TG_TABLE_NAME) THEN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
    END IF;
    RETURN NULL;
END $$
"""
_LIST_TABLES_SQL = """
SELECT relname, EXISTS (SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND tgname = 'disk')
FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace AND relname LIKE %s
"""


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, whether or not this thread has an event loop running."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def migrate_database(url: str) -> None:
    async def open_and_close() -> None:
        async with Database.open(Settings(database_url=url)):
            pass

    run_blocking(open_and_close())


class TemporalServer:
    def __init__(self, directory):
        port, self._metrics_port = find_free_ports(2)
        self.server = DevServer(port, None)
        self._directory = directory
        self.process = None

    async def start(self):
        command = build_server_command(
            await ensure_program("temporal", "temporalio-cli", Settings.load().cache), self.server
        )
        command += ["--db-filename", self._directory / "temporal.db", "--metrics-port", self._metrics_port]
        command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=OFF"]

        async def spawn_and_probe():
            if not self.process or self.process.poll() is not None:  # a port that it picked may have been taken
                with (self._directory / "temporal.log").open("a") as log:
                    self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            await asyncio.sleep(0.2)
            return await is_server_ready(self.server)

        await wait_until(spawn_and_probe)

    def count_billable_actions(self):
        """How many billable actions the server has counted."""
        with urllib.request.urlopen(f"http://{LOOPBACK_HOST}:{self._metrics_port}/metrics") as reply:
            return sum(float(line.split()[-1]) for line in reply if line.startswith(b"action{"))

    def kill(self):
        if self.process:
            Project.kill_process(self.process)


class PostgresServer:
    def __init__(self, programs: Path, directory: Path, user: str | None) -> None:
        self._programs = programs
        self._directory = directory
        self._user = user
        self._exit_stack: ExitStack | None = None
        self._database_numbers = itertools.count(1)
        [self.port] = find_free_ports(1)
        self.url = self._make_url("postgres")

    def create_database(self, *, migrated: bool = True) -> str:
        """Create a database with no rows, and return its URL."""
        name = f"test_{next(self._database_numbers)}"
        template = self._migrated_template if migrated else "template0"
        with self._open_connection() as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return self._make_url(name)

    @cached_property
    def _migrated_template(self) -> str:
        """The name of a database to copy, which is much quicker than migrating each."""
        migrate_database(url := self.create_database(migrated=False))
        return url.rpartition("/")[2]

    def run_program(self, name: str, url: str, *arguments: str, stdin_data: bytes | None = None) -> bytes:
        """Run one of PostgreSQL's programs on a database, and return its output."""
        command = [self._programs / name, f"--dbname={url.replace('+psycopg', '')}", *arguments]
        return subprocess.run(command, input=stdin_data, stdout=subprocess.PIPE, check=True).stdout

    @contextmanager
    def simulate_full_disk(self, url: str, tables: str = "perdure%") -> Iterator[None]:
        """In this block, a write fails with SQLSTATE 53100 if its table's name is LIKE `tables`.

        On a real full disk, a table that has room left in its pages, such as the leases', can still be written.
        """
        database = url.rpartition("/")[2]
        with self._open_connection(database) as connection:
            connection.execute(_FULL_DISK_SETUP_SQL)
            has_trigger_by_table = dict(connection.execute(_LIST_TABLES_SQL, [tables]).fetchall())
            assert has_trigger_by_table, f"no table is named like {tables}; start a worker first"
            for table in (table for table, has_trigger in has_trigger_by_table.items() if not has_trigger):
                trigger_events = f"BEFORE INSERT OR UPDATE OR DELETE ON {table}"
                connection.execute(f"CREATE TRIGGER disk {trigger_events} EXECUTE FUNCTION disk.refuse_if_full()")
            connection.execute("INSERT INTO disk.full_tables SELECT unnest(%s::text[])", [list(has_trigger_by_table)])
        try:
            yield
        finally:
            with self._open_connection(database) as connection:
                connection.execute("DELETE FROM disk.full_tables")

    @contextmanager
    def simulate_failover(self, url: str) -> Iterator[None]:
        """A failover. Every session is dropped, and one that is opened in this block refuses writes (25006).

        Such a session stays read-only after the block, as one on the old primary does. Only new ones can write.
        """
        database = url.rpartition("/")[2]
        with self._open_connection("template1") as connection:
            connection.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
            connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [database])
        try:
            yield
        finally:
            with self._open_connection("template1") as connection:
                connection.execute(f"ALTER DATABASE {database} RESET default_transaction_read_only")

    def start(self) -> None:
        """Start the server, on the same port and data as before, unless it is running."""
        if self._exit_stack:
            return
        options = ["fsync=off", "full_page_writes=off", "max_connections=300", "unix_socket_directories="]
        command = [
            self._programs / "postgres",
            "-D",
            self._directory / "data",
            "-h",
            LOOPBACK_HOST,
            "-p",
            str(self.port),
        ]
        command += [f"--{option}" for option in options]
        lease = self._directory / "lease"
        log = self._directory / "server.log"
        lease_file = lease.open("ab")
        fcntl.flock(lease_file, fcntl.LOCK_SH)
        keeper = spawn_server(command, lease_path=lease, log_path=log, user=self._user)
        self._exit_stack = ExitStack()
        self._exit_stack.callback(keeper.wait)
        self._exit_stack.callback(lease_file.close)
        remedy = "The tests cannot run without it."
        run_blocking(
            wait_until_ready(
                "PostgreSQL", self._is_ready, is_alive=lambda: keeper.returncode is None, log_path=log, remedy=remedy
            )
        )

    def stop(self) -> None:
        """Drop every connection and stop the server. Committed data stays."""
        if self._exit_stack:
            self._exit_stack.close()
            self._exit_stack = None

    def _make_url(self, database: str) -> str:
        return f"postgresql+psycopg://postgres@{LOOPBACK_HOST}:{self.port}/{database}"

    def _open_connection(self, database: str = "postgres") -> psycopg.Connection:
        return psycopg.connect(host=LOOPBACK_HOST, port=self.port, user="postgres", dbname=database, autocommit=True)

    async def _is_ready(self) -> bool:
        try:
            self._open_connection().close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def start_postgres() -> Iterator[PostgresServer]:
    # PostgreSQL refuses to run as root, and the user that it runs as instead cannot read root's own cache.
    user = "nobody" if os.geteuid() == 0 else None
    cache = platformdirs.site_cache_path("perdure") if user else Settings.load().cache
    initdb = run_blocking(ensure_program("initdb", "postgresql", cache, search_path=False))
    with tempfile.TemporaryDirectory(prefix="perdure-postgres-") as name:
        directory = Path(name)
        if user:
            shutil.chown(directory, user)
        subprocess.run(["cp", "-a", _get_empty_cluster(initdb, user), directory / "data"], check=True)
        server = PostgresServer(initdb.parent, directory, user)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _get_empty_cluster(initdb: Path, user: str | None) -> Path:
    """A data directory to copy, which is much quicker than `initdb`. Reinstalling PostgreSQL deletes it."""
    cluster = initdb.parents[1] / "empty-cluster"
    with filelock.FileLock(cluster.with_suffix(".lock")):
        if not cluster.exists():
            temporary_directory = tempfile.mkdtemp(dir=cluster.parent)
            if user:
                shutil.chown(temporary_directory, user)
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            initdb_result = subprocess.run(
                [initdb, *options, temporary_directory], cwd=temporary_directory, user=user, capture_output=True
            )
            assert initdb_result.returncode == 0, initdb_result.stderr.decode()
            os.rename(temporary_directory, cluster)
    return cluster
