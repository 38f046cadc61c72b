"""A real PgBouncer in transaction mode, in front of the tests' PostgreSQL."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs
import pytest

from perdure.core.settings import Settings
from perdure.services.local_servers.processes import (
    LOOPBACK_HOST,
    find_free_ports,
    is_port_free,
    spawn_server,
    wait_until_ready,
)
from tests.support.servers import run_blocking

# With round robin, a client's next transaction goes to another session whenever the pool has one.
CONFIGURATION = """
[databases]
* = host={host} port={upstream} user=postgres

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
server_idle_timeout = 5
max_client_conn = 500
log_connections = 0
log_disconnections = 0
"""


class Pooler:
    def __init__(self, postgres, port):
        self._postgres = postgres
        self.port = port

    def create_database(self, **options):
        """Create a database, and return its URL by way of the pooler."""
        return self._postgres.create_database(**options).replace(f":{self._postgres.port}/", f":{self.port}/")


@contextmanager
def run_pgbouncer(postgres):
    user = "nobody" if os.geteuid() == 0 else None  # like PostgreSQL, it refuses to run as root
    command = _get_pgbouncer_command(platformdirs.site_cache_path("perdure") if user else Settings.load().cache)
    [port] = find_free_ports(1)

    async def is_listening():
        return not is_port_free(port)

    with tempfile.TemporaryDirectory(prefix="perdure-pgbouncer-") as name:
        directory = Path(name)
        lease_path = directory / "lease"
        log_path = directory / "server.log"
        configuration = directory / "pgbouncer.ini"
        configuration.write_text(CONFIGURATION.format(host=LOOPBACK_HOST, port=port, upstream=postgres.port))
        if user:
            shutil.chown(directory, user)
        with lease_path.open("ab") as lease_file:
            fcntl.flock(lease_file, fcntl.LOCK_SH)
            supervisor = spawn_server([*command, configuration], lease_path=lease_path, log_path=log_path, user=user)
            remedy = "The tests of a pooler cannot run without it."
            run_blocking(
                wait_until_ready(
                    "PgBouncer",
                    is_listening,
                    is_alive=lambda: supervisor.returncode is None,
                    log_path=log_path,
                    remedy=remedy,
                )
            )
            yield Pooler(postgres, port)
        supervisor.wait()


def _get_pgbouncer_command(cache):
    """The installed program, or else the system's package of it, unpacked into the cache. That needs no root."""
    if executable := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return [executable]
    if not shutil.which("apt-get"):
        pytest.skip("PgBouncer is not installed, and there is no apt-get to fetch it with")
    prefix = cache / "programs" / "pgbouncer"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(prefix.with_suffix(".lock")):
        if not prefix.exists():
            _unpack_package(prefix)
    libraries = os.pathsep.join(map(str, {library.parent for library in prefix.rglob("lib*.so*")}))
    return ["env", f"LD_LIBRARY_PATH={libraries}", prefix / "usr/sbin/pgbouncer"]


def _unpack_package(prefix):
    """Fetch the package and the libraries that this machine lacks, and leave the system's own lists as they are."""
    with tempfile.TemporaryDirectory(dir=prefix.parent) as name:
        directory = Path(name)
        for part in ("lists/partial", "archives/partial"):
            (directory / part).mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={directory}/lists",
            f"-oDir::Cache={directory}",
            "-oDebug::NoLocking=1",
        ]
        subprocess.run([*apt, "update"])  # a source that has nothing to do with PgBouncer may fail
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", "pgbouncer"], check=True)
        for package in directory.glob("archives/*.deb"):
            subprocess.run(["dpkg", "--extract", package, directory / "root"], check=True)
        (directory / "root").rename(prefix)
