"""Connection pools that run synchronous functions off the event loop, and the parsing of PERDURE_DATABASE_URL.

No error message in this module contains any part of a password.
"""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.filesystem import DATABASE_FILE

POOL_SIZE = 5


class AsyncPool:
    """Runs synchronous database functions on the connections of an async engine."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    async def run[T](self, operation: Callable[[sa.Connection], T]) -> T:
        """Call `operation` with a pooled connection, and return its result."""
        async with self._engine.connect() as connection:
            return await connection.run_sync(operation)

    async def close(self) -> None:
        """Close the pool's connections."""
        await self._engine.dispose()


class ThreadPool:
    """Runs SQLite operations in threads. The async driver would switch threads several times for each statement."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._executor = ThreadPoolExecutor(POOL_SIZE, "sqlite")

    async def run[T](self, operation: Callable[[sa.Connection], T]) -> T:
        """Call `operation` with a pooled connection, and return its result."""

        def run_with_connection() -> T:
            with self._engine.connect() as connection:
                return operation(connection)

        future = self._executor.submit(run_with_connection)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            # A running statement cannot be cancelled. Wait for it, so that it commits before the caller's next write.
            if not future.cancel():
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise

    async def close(self) -> None:
        """Close the pool's connections and threads. The pool reopens if it is used again."""
        executor = self._executor
        self._executor = ThreadPoolExecutor(POOL_SIZE, "sqlite")
        executor.shutdown(wait=False)
        self._engine.dispose()


_URL_FORMATS = "postgresql+psycopg://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
# A query option's value may contain an @, for example in a user name or a certificate path.
_QUERY_START_PATTERN = re.compile(r"/[^/@]*\?[a-z_]{4,}=")
_SECRET_OPTION_PATTERN = re.compile(r"(?i)pass|pwd|secret|token|scram_")


def get_database_url(settings: Settings) -> sa.URL:
    """Return the validated database URL of `settings`, with the driver that Perdure uses."""
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.home / DATABASE_FILE))
    if _has_raw_at_sign(settings.database_url):
        raise PerdureError(
            "PERDURE_DATABASE_URL has an @ that does not end its password. "
            "Write an @ inside a password or an option as %40, and a % as %25."
        )
    try:
        url = sa.make_url(settings.database_url)
    except sa.exc.ArgumentError, ValueError:
        raise PerdureError(f"PERDURE_DATABASE_URL is not a database URL. Use {_URL_FORMATS}, or unset it.") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    raise PerdureError(
        f"PERDURE_DATABASE_URL begins with {url.drivername}://, and names neither PostgreSQL nor a SQLite file. "
        f"Use {_URL_FORMATS}, or unset it."
    )


def remove_secret_options(url: sa.URL) -> sa.URL:
    """Return `url` without secret query options. SQLAlchemy masks the password, but not `?password=`."""
    return url.difference_update_query([name for name in url.query if _SECRET_OPTION_PATTERN.search(name)])


def has_several_hosts(url: sa.URL) -> bool:
    """Return whether `url` lists more than one host."""
    hosts = [*filter(None, [url.host]), *url.normalized_query.get("host", ())]
    return "," in ",".join(hosts)


def _has_raw_at_sign(url_text: str) -> bool:
    """Return whether `url_text` has an unescaped @ that SQLAlchemy would misparse.

    SQLAlchemy parses the text between the first colon and the next @ as the password, and the rest as the host.
    """
    scheme, _, remainder = url_text.partition("://")
    password, at_sign, after_at_sign = remainder.partition(":")[2].partition("@")
    if scheme.startswith("sqlite") or not at_sign:
        return False
    # In the first case, the colon was the port's and the @ is in an option such as `?password=`.
    return bool(_QUERY_START_PATTERN.search(password)) or "@" in _QUERY_START_PATTERN.split(after_at_sign)[0]
