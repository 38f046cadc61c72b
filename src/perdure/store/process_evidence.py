"""Evidence that a worker's process has exited. An expired lease is no proof, since a suspended process can resume."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import filelock
import sqlalchemy as sa

from perdure.store.database import Database

_MARKER_RETENTION_SECONDS = 7 * 86_400
# Identifies the present run of the PostgreSQL server.
# A restart or a failover changes the first part, and recovery from a crash changes the second.
SERVER_RUN_ID = sa.literal_column(
    "extract(epoch FROM pg_postmaster_start_time()) || ' ' || "
    "coalesce(extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()), 0)",
    sa.Text,
)
# Locks that stay held until the process ends.
_LOCKS_HELD_UNTIL_EXIT: list[filelock.BaseFileLock] = []


class LockState(Enum):
    """What a worker's lock file shows about its process."""

    HELD = auto()
    RELEASED = auto()
    UNKNOWN = auto()  # The worker ran on another host, or could not create the file.


class ProcessLock:
    """A file that a worker keeps locked. The operating system releases it when the process exits in any way."""

    def __init__(self, database: Database) -> None:
        user_id = os.getuid() if sys.platform != "win32" else ""
        database_path = Path(database.url.database or "")
        sqlite_directory = database_path.with_name(f".{database_path.name}-workers") if database.is_sqlite else None
        self._directory = sqlite_directory or Path(tempfile.gettempdir()) / f"perdure-workers-{user_id}"
        self._file_lock: filelock.BaseFileLock | None = None

    def acquire(self, worker: str) -> None:
        """Lock the file of `worker`, and delete those of long-dead workers. Skipped without a writable directory."""
        with suppress(OSError):
            self._directory.mkdir(0o700, exist_ok=True)
            self._file_lock = self._create_lock(worker)
            self._file_lock.acquire()
            self._get_marker_path(worker).touch()
            for marker_path in self._directory.glob("*.started"):
                is_old = marker_path.stat().st_mtime < time.time() - _MARKER_RETENTION_SECONDS
                if is_old and self.get_state(marker_path.stem) is LockState.RELEASED:
                    self._remove_files(marker_path.stem)

    def release(self, *, has_running_calls: bool) -> None:
        """Release the lock. With `has_running_calls`, a tool's thread outlives the worker, so hold it until exit."""
        if self._file_lock and has_running_calls:
            _LOCKS_HELD_UNTIL_EXIT.append(self._file_lock)
        elif self._file_lock:
            self._file_lock.release()

    def get_state(self, worker: str) -> LockState:
        """Return the state of the lock of `worker`."""
        with suppress(OSError):
            try:
                if self._get_marker_path(worker).exists():
                    with self._create_lock(worker):
                        return LockState.RELEASED
            except filelock.Timeout:
                return LockState.HELD
        return LockState.UNKNOWN

    def _create_lock(self, worker: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._directory / f"{worker}.lock", timeout=0, thread_local=False)

    def _get_marker_path(self, worker: str) -> Path:
        """Return the path of the file which records that `worker` ran on this host.

        The lock file cannot record that, because acquiring the lock creates it.
        """
        return self._directory / f"{worker}.started"

    def _remove_files(self, worker: str) -> None:
        for path in self._directory.glob(f"{worker}.*"):
            path.unlink(missing_ok=True)


def get_session_pid(connection: sa.Connection) -> int | None:
    """Return the backend process id of `connection`. None on SQLite, or behind a pooler, whose ids are fake."""
    if connection.dialect.name != "postgresql":
        return None
    if "session" not in connection.info:
        reported_pid = connection.connection.driver_connection.info.backend_pid  # type: ignore[union-attr]
        connection.info["session"] = (
            reported_pid if reported_pid == connection.scalar(sa.select(sa.func.pg_backend_pid())) else None
        )
    session_pid: int | None = connection.info["session"]
    return session_pid


def match_ended_session(
    session_pid: sa.ColumnElement[int], server_run_id: sa.ColumnElement[str]
) -> sa.ColumnElement[bool]:
    """Return the condition that the session `session_pid` has ended, and the server has not restarted since."""
    sessions = sa.table("pg_stat_activity", sa.column("pid"))
    return (
        session_pid.is_not(None) & (server_run_id == SERVER_RUN_ID) & ~sa.exists().where(sessions.c.pid == session_pid)
    )
