"""A benchmark's own servers on loopback: Temporal with its state on disk, and PostgreSQL."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support import servers
from tests.support.processes import Project


@asynccontextmanager
async def start_servers(*, forks=False, **settings):
    """Yield a `Project` that also has the attributes `postgres` and `server`, which can be stopped and started."""
    with tempfile.TemporaryDirectory(prefix="perdure-benchmark-") as directory, servers.start_postgres() as postgres:
        temporal_server = servers.TemporalServer(Path(directory))
        try:
            await temporal_server.start()
            settings["database_url"] = postgres.url
            async with Project(Path(directory), temporal_server.server.address, settings, forks=forks) as project:
                project.postgres = postgres
                project.server = temporal_server
                yield project
        finally:
            temporal_server.kill()
