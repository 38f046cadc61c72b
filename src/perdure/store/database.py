"""Connects to SQLite or PostgreSQL, and retries statements after transient errors."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from perdure.core.encryption.keys import KeyRing
from perdure.core.errors import OutageError, PerdureError
from perdure.core.logging import log_notice
from perdure.core.settings import Settings
from perdure.core.utils.filesystem import create_home_directory
from perdure.core.utils.text import make_preview
from perdure.store import migrations
from perdure.store.column_types import register_keys
from perdure.store.connections import (
    POOL_SIZE,
    AsyncPool,
    ThreadPool,
    get_database_url,
    has_several_hosts,
    remove_secret_options,
)
from perdure.store.object_store import ObjectStore
from perdure.store.schema import UtcTimestamp

StatementParameters = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

DatabaseError = sa.exc.SQLAlchemyError
PoolTimeoutError = sa.exc.TimeoutError

_POOL_OPTIONS = {"pool_size": POOL_SIZE, "max_overflow": 0, "hide_parameters": True}
_MAX_LEASE_WAIT_SECONDS = 30
_LEASE_POLL_SECONDS = 0.25
_READ_ONLY_SQLSTATE = "25006"
_DISK_FULL_SQLSTATE = "53100"
# The SQLSTATEs of transient errors, or their prefixes.
_TRANSIENT_SQLSTATES = (
    "08",  # the connection failed
    "40",  # a serialisation failure or a deadlock
    "53000",  # insufficient resources, such as file handles
    _DISK_FULL_SQLSTATE,
    "53200",  # the server is out of memory
    "53300",  # too many connections
    "55P03",  # a lock timed out
    "57P0",  # the server is stopping or starting
    "58030",  # an I/O error
    _READ_ONLY_SQLSTATE,
)
# SQLite reports a full disk as an I/O error if the WAL index cannot grow, or if a disk quota is reached.
_SQLITE_DISK_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_SQLITE_TRANSIENT_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, *_SQLITE_DISK_CODES)


def is_transient(error: BaseException) -> bool:
    """Return whether `error` is a database error after which a retry can succeed."""
    if isinstance(error, sa.exc.TimeoutError):
        return True
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    if isinstance(code := _get_error_code(error.orig), int):
        return code in _SQLITE_TRANSIENT_CODES
    if code:
        return code.startswith(_TRANSIENT_SQLSTATES)
    return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)


def _get_error_code(error: BaseException | None) -> str | int | None:
    """Return the SQLite primary result code or the PostgreSQL SQLSTATE of a driver's `error`."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF
    return getattr(error, "sqlstate", None)


def _invalidate_connections(context: sa.engine.ExceptionContext) -> None:
    """Invalidate the connections that an error has made unusable, so that a retry opens new ones."""
    code = _get_error_code(context.original_exception)
    if code == _READ_ONLY_SQLSTATE:  # after a failover, the whole pool is still connected to the old primary
        context.is_disconnect = True
    elif code in _SQLITE_DISK_CODES:  # SQLite may have rolled back automatically, which also drops savepoints
        context.is_disconnect = True
        context.invalidate_pool_on_disconnect = False


def _create_file(path: Path, home_directory: Path) -> None:
    """Create an empty database file at `path` that only its owner can read.

    SQLite would create it world-readable. The write-ahead log gets the same permissions as the database.
    """
    if path.is_relative_to(home_directory):
        create_home_directory(home_directory)
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None
    cursor = connection.cursor()
    cursor.execute("PRAGMA journal_mode=WAL")
    # An insert or an update can move rows, and would leave copies in unused space that no later delete overwrites.
    cursor.execute("PRAGMA secure_delete=ON")
    cursor.close()


class Database:
    """A SQLite or PostgreSQL database in autocommit mode.

    If `retries_outages` is true, a statement is retried until an outage ends. Otherwise it raises `OutageError`.
    """

    def __init__(self, settings: Settings) -> None:
        self._url = get_database_url(settings)
        self.url = remove_secret_options(self._url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.keys = KeyRing.from_settings(settings)
        self.object_store = ObjectStore(settings.files_url) if settings.files_url else None
        self.retries_outages = False
        self._raised_errors: WeakSet[BaseException] = WeakSet()
        self.epoch_seconds = sa.literal_column(
            "((julianday('now') - 2440587.5) * 86400)" if self.is_sqlite else "date_part('epoch', clock_timestamp())",
            sa.Double,
        )
        self.current_timestamp = sa.literal_column(
            "strftime('%Y-%m-%d %H:%M:%f000', 'now')" if self.is_sqlite else "clock_timestamp()", UtcTimestamp
        )
        autocommit_options = {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None}
        self._pool = (
            ThreadPool(self._create_pooled_sync_engine(**autocommit_options))
            if self.is_sqlite
            else AsyncPool(self.create_async_engine(**autocommit_options))
        )

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: Settings, *, retries_outages: bool = False, migrate: bool = False
    ) -> AsyncIterator[Self]:
        """Connect, and create the tables if there are none.

        Args:
            settings: Names the database.
            retries_outages: Retry statements during later outages. A database that is down now is still an error.
            migrate: Require exactly this release's schema, as a worker does: migrate an older one, and refuse a newer.
                Otherwise an older one is refused, unless it is the default SQLite file in PERDURE_HOME.
        """
        self = cls(settings)
        try:
            await self._prepare_database(settings, migrate=migrate)
            self.retries_outages = retries_outages
            yield self
        finally:
            await self._pool.close()
            if "transaction_engine" in vars(self):
                await self.transaction_engine.dispose()
            if "sync_transaction_engine" in vars(self):
                self.sync_transaction_engine.dispose()

    @classmethod
    @asynccontextmanager
    async def open_existing(cls, settings: Settings) -> AsyncIterator[Self]:
        """Connect like `open`, but raise `PerdureError` instead of creating a SQLite file. For read-only commands."""
        if not cls.exists(settings):
            raise PerdureError(
                f"There is no database at {cls(settings).url.database}. Run a task here first, "
                "or set PERDURE_HOME or PERDURE_DATABASE_URL to the worker's."
            )
        async with cls.open(settings) as database:
            yield database

    @staticmethod
    def exists(settings: Settings) -> bool:
        """Return False if `open` would create a new SQLite file."""
        url = get_database_url(settings)
        return url.get_backend_name() != "sqlite" or Path(url.database or "").exists()

    @cached_property
    def transaction_engine(self) -> AsyncEngine:
        """The engine for transactions. It has a pool of its own, so that slow transactions cannot starve the ledger."""
        engine = self.create_async_engine()
        if self.is_sqlite:
            sa.event.listen(
                engine.sync_engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE")
            )
        return engine

    @cached_property
    def sync_transaction_engine(self) -> sa.Engine:
        """The synchronous counterpart of `transaction_engine`, for tools that run in threads."""
        engine = self._create_pooled_sync_engine()
        if self.is_sqlite:
            sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine

    def is_outage(self, error: BaseException) -> bool:
        """Return whether `error` is transient and came from this database, as opposed to a tool's own database."""
        return is_transient(error) and error in self._raised_errors

    def create_sync_engine(self) -> sa.Engine:
        """Create an autocommit engine for a thread that must run even while the event loop is blocked."""
        engine = sa.create_engine(self._url, isolation_level="AUTOCOMMIT", connect_args=self._connect_args)
        self._configure_engine(engine)
        return engine

    async def get_current_time(self) -> datetime:
        """Return the time on the database's clock, which is the only clock that all processes share."""
        current_time: datetime = (await self.execute(sa.select(self.current_timestamp)))[0][0]
        return current_time

    def build_insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """Return this dialect's INSERT for `table`, which supports ON CONFLICT clauses."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    async def execute(
        self, statement: sa.Executable, params: StatementParameters = None
    ) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        """Return the rows of `statement`. It must be idempotent, because it is retried after a lost connection."""

        def fetch_rows(connection: sa.Connection) -> Sequence[sa.Row[*tuple[Any, ...]]]:
            result = connection.execute(statement, params)
            return result.all() if result.returns_rows else ()

        return await self.run_with_retry(lambda: self._pool.run(fetch_rows))

    async def run_in_transaction[T](self, operation: Callable[[AsyncConnection], Awaitable[T]]) -> T:
        """Run `operation` in one transaction. It must be idempotent, like a statement passed to `execute`."""

        async def run_attempt() -> T:
            async with self.transaction_engine.begin() as connection:
                return await operation(connection)

        return await self.run_with_retry(run_attempt)

    async def run_with_retry[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Await `operation`, and retry it after transient database errors."""
        delay_seconds = 0.05
        while True:
            try:
                return await operation()
            except sa.exc.SQLAlchemyError as error:
                if not is_transient(error):
                    raise
                # While another process enables WAL, SQLite returns SQLITE_BUSY immediately, ignoring the timeout.
                if not self.retries_outages and delay_seconds > (1 if self.is_sqlite else 0.1):
                    raise self._create_outage_error(error) from None
                if delay_seconds > 0.1:
                    log_notice("waiting for the database", database=str(self.url), error=describe_database_error(error))
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 2, 2)

    @property
    def _connect_args(self) -> dict[str, Any]:
        if self.is_sqlite:
            return {"timeout": 10}
        defaults: dict[str, Any] = {"connect_timeout": 4, "keepalives_idle": 30, "tcp_user_timeout": 30_000}
        # Without this, the first host would be chosen again after it has become a standby.
        if has_several_hosts(self.url):
            defaults["target_session_attrs"] = "read-write"
        connect_args = {name: value for name, value in defaults.items() if name not in self.url.query}
        # Disable prepared statements.
        # They belong to a session, and a pooler can assign each transaction to a different session.
        return connect_args | {"prepare_threshold": None}

    def _configure_engine(self, engine: sa.Engine) -> None:
        register_keys(engine, self.keys)
        sa.event.listen(engine, "handle_error", _invalidate_connections)
        sa.event.listen(engine, "handle_error", self._record_error)

    def _record_error(self, context: sa.engine.ExceptionContext) -> None:
        if context.sqlalchemy_exception:
            self._raised_errors.add(context.sqlalchemy_exception)

    def create_async_engine(self, **options: Any) -> AsyncEngine:
        """Create an async engine for this database."""
        url = self._url.set(drivername="sqlite+aiosqlite") if self.is_sqlite else self._url
        engine = create_async_engine(url, connect_args=self._connect_args, **_POOL_OPTIONS, **options)
        self._configure_engine(engine.sync_engine)
        if self.is_sqlite:
            sa.event.listen(engine.sync_engine, "connect", _configure_sqlite)
        return engine

    def _create_pooled_sync_engine(self, **options: Any) -> sa.Engine:
        engine = sa.create_engine(self._url, connect_args=self._connect_args, **_POOL_OPTIONS, **options)
        self._configure_engine(engine)
        if self.is_sqlite:
            sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    async def _prepare_database(self, settings: Settings, *, migrate: bool) -> None:
        async def prepare_schema() -> None:
            version = await self._pool.run(migrations.get_version)
            if version is None:
                await self._run_migrations()
            elif version > migrations.HEAD and migrate:
                raise PerdureError(
                    f"The database {self.url} has schema version {version}, and this release of Perdure knows only up "
                    f"to {migrations.HEAD}. Upgrade Perdure to the release that migrated it."
                )
            elif version < migrations.HEAD:
                # A migration locks the old workers out, so a client or a reading command must not cause one.
                if settings.database_url and not migrate:
                    raise PerdureError(
                        f"The database {self.url} has schema version {version}, and this release of Perdure needs "
                        f"{migrations.HEAD}. Stop the old workers, run `perdure migrate`, and then start the new ones."
                    )
                await self._run_migrations()

        try:
            if self.is_sqlite:
                _create_file(Path(self.url.database or "").absolute(), settings.home)
            await self.run_with_retry(prepare_schema)
        except (sa.exc.DBAPIError, OSError) as error:
            raise self._create_outage_error(error) from None

    async def _run_migrations(self) -> None:
        """Migrate the schema. Wait for a stopped worker's lease to expire, but raise if a lease is renewed."""
        first_expiry = None
        while True:
            try:
                async with self.transaction_engine.begin() as connection:
                    await connection.run_sync(migrations.upgrade, self.epoch_seconds)
            except migrations.OlderWorkersError as error:
                first_expiry = first_expiry or error.expires
                was_renewed = error.expires > first_expiry
                if was_renewed or error.seconds_left > _MAX_LEASE_WAIT_SECONDS:
                    raise
                await asyncio.sleep(_LEASE_POLL_SECONDS)
            else:
                return

    def _create_outage_error(self, error: Exception) -> PerdureError:
        code = _get_error_code(getattr(error, "orig", None))
        if code in (_DISK_FULL_SQLSTATE, *_SQLITE_DISK_CODES):
            hint = "Check that its disk has free space"
        elif code == _READ_ONLY_SQLSTATE:
            hint = "Point PERDURE_DATABASE_URL at the primary, or try again once a failover has ended"
        elif self.is_sqlite:
            hint = "Check PERDURE_HOME and PERDURE_DATABASE_URL"
        else:
            hint = "Check PERDURE_DATABASE_URL, and that the server is running"
        return OutageError(f"Cannot use the database {self.url}: {describe_database_error(error)}. {hint}.")


def describe_database_error(error: Exception) -> str:
    """Return the first line of the driver's message for `error`, without the SQL statement."""
    return make_preview(str(getattr(error, "orig", error)).partition("\n")[0], 300)
