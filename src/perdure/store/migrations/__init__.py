"""Alembic migrations. Workers of two releases never share a database, so none may run during a migration."""

from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from perdure.core.errors import PerdureError
from perdure.core.utils import lazy

if TYPE_CHECKING:
    from alembic import command, config
else:
    command = lazy.import_lazily("alembic.command")
    config = lazy.import_lazily("alembic.config")

MIGRATIONS_DIRECTORY = Path(__file__).parent
VERSION_TABLE = "perdure_version"
HEAD = max((path.name[:4] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")), default="")
_ADVISORY_LOCK = int.from_bytes(b"perdure")
# Every schema version has these columns.
_LEASES = sa.table("perdure_leases", sa.column("expires", sa.Double))


class OlderWorkersError(PerdureError):
    """The database cannot be migrated, because workers of an earlier release have unexpired leases in it.

    `expires` is when the last of those leases ends, by the database's clock, and `seconds_left` the time until then.
    """

    def __init__(self, worker_count: int, expires: float, seconds_left: float) -> None:
        super().__init__(
            f"Cannot migrate the database while workers of an earlier release use it (live leases: {worker_count}). "
            "Stop every old worker, run `perdure migrate`, and then start the new workers. Tasks wait meanwhile."
        )
        self.expires = expires
        self.seconds_left = seconds_left


def get_version(connection: sa.Connection) -> str | None:
    """Return the schema version, such as "0002", or None if the database has no tables of Perdure's yet."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version


def upgrade(connection: sa.Connection, clock: sa.ColumnElement[float]) -> None:
    """Migrate in the caller's transaction, one process at a time. In SQLite the transaction is itself the lock.

    Args:
        connection: A connection in a transaction.
        clock: The database's current time in epoch seconds.

    Raises:
        OlderWorkersError: A lease has not expired.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    version = get_version(connection)
    if version and version >= HEAD:
        return
    if version:
        _require_no_workers(connection, clock)
    options = config.Config(attributes={"connection": connection})
    options.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(options, "head")


def _require_no_workers(connection: sa.Connection, clock: sa.ColumnElement[float]) -> None:
    if connection.dialect.name == "postgresql":  # so that no worker takes a lease between this check and the commit
        connection.execute(sa.text(f"LOCK TABLE {_LEASES.name} IN EXCLUSIVE MODE"))
    latest_expiry = sa.func.max(_LEASES.c.expires)
    query = sa.select(sa.func.count(), latest_expiry, latest_expiry - clock).where(_LEASES.c.expires > clock)
    worker_count, expires, seconds_left = connection.execute(query).one()
    if worker_count:
        raise OlderWorkersError(worker_count, expires, seconds_left)
