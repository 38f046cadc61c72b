"""Real servers, started once for each test process."""

import asyncio
import gc
import os
import shutil
import tempfile
import threading
from contextlib import AsyncExitStack

import pytest
import structlog

from perdure.cli.event_loop import new_event_loop
from perdure.core.settings import Settings
from perdure.services.local_servers.temporal import run_ephemeral_server
from perdure.testing import Harness, ScriptedModel
from tests.replay.record import record_histories
from tests.support import pooler, servers
from tests.support.processes import Project

# Each of these adds its fixtures to those below.
pytest_plugins = [
    f"tests.support.{name}" for name in ("collector", "commands", "evals", "api_server", "models", "stores")
]
# Short, so that a dead worker is detected soon; long enough for a busy machine to renew in time.
QUICK_LEASE = {"lease_seconds": 3, "settle_seconds": 0.3}
TESTS_WITH_OWN_SERVERS = (
    *("containers/", "services/local_servers/", "app/mcp/", "releases/", "support/"),
    *("server/test_api.py::test_an_outage", "test_chaos.py", "testing/test_harness.py", "worker/test_codec_server.py"),
)
MAX_TEST_PROCESSES = 8


def pytest_addoption(parser):
    parser.addoption("--record-histories", action="store_true", help="see tests/replay/record.py")


def pytest_configure():
    """No test may reach the servers or keys that the developer's shell is set up for."""
    for name in list(os.environ):
        is_service_variable = name.startswith(("PERDURE_", "TEMPORAL_", "OPENAI_", "ANTHROPIC_", "OTEL_", "LANGFUSE_"))
        if is_service_variable and name != "PERDURE_CACHE":
            del os.environ[name]
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    gc.set_threshold(100_000)  # as the `perdure` command does


def pytest_xdist_auto_num_workers():
    """Use two processes for each core, since a test often waits for a server. Each starts servers of its own."""
    return min(2 * os.process_cpu_count(), MAX_TEST_PROCESSES)


def pytest_collection_finish():
    gc.freeze()  # as the `perdure` command does after its imports


def pytest_asyncio_loop_factories():
    """Run async tests on the event loop that the `perdure` command uses."""
    return {"uvloop": _create_event_loop}


def _create_event_loop():
    def stop_on_test_timeout(loop, context):
        """pytest-timeout raises in a signal handler. uvloop would only log that, and the test would hang."""
        loop.default_exception_handler(context)
        if isinstance(context.get("exception"), pytest.fail.Exception) and not context.keys() & {"future", "task"}:
            loop.stop()

    loop = new_event_loop()
    loop.set_exception_handler(stop_on_test_timeout)
    return loop


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        uses_server_fixture = {"temporal", "postgres"} & {*item.fixturenames} or _get_database_parameter(item) in (
            "postgres",
            "pgbouncer",
        )
        if uses_server_fixture or item.nodeid.removeprefix("tests/").startswith(TESTS_WITH_OWN_SERVERS):
            item.add_marker("server")
    # pytest-xdist hands out files in this order. Those with no server are quick, and fill the gaps at the end.
    files_with_server = {item.path for item in items if item.get_closest_marker("server")}
    items.sort(key=lambda item: item.path not in files_with_server)


def _get_database_parameter(item):
    return item.callspec.params.get("database_url") if hasattr(item, "callspec") else None


@pytest.fixture(autouse=True)
def _reset_logging():
    """`capture_logs` leaves structlog's defaults in force, and those take a second to draw each later traceback."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def temporal():
    """A development server, with its Web UI."""
    loop = asyncio.new_event_loop()
    stack = AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server_startup = stack.enter_async_context(run_ephemeral_server(Settings.load().cache, with_ui=True))
    yield asyncio.run_coroutine_threadsafe(server_startup, loop).result()
    asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture(scope="session")
def postgres():
    with servers.start_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with pooler.run_pgbouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    """A file to copy, which is much quicker than migrating a new one."""
    path = tmp_path_factory.mktemp("migrated") / "perdure.db"
    servers.migrate_database(f"sqlite:///{path}")
    return path


@pytest.fixture(params=["sqlite", "pgbouncer"])
def database_url(request, tmp_path, migrated_sqlite):
    """A database with no rows: SQLite, and then PostgreSQL behind a pooler in transaction mode.

    What works through the pooler works without it. Tests of what needs a direct session use `postgres`.
    """
    if request.param == "sqlite":
        return f"sqlite:///{shutil.copy(migrated_sqlite, tmp_path / 'test.db')}"
    return request.getfixturevalue(request.param).create_database()


@pytest.fixture
async def start_harness(temporal, request, migrated_sqlite):
    """`await start_harness(agent, *replies, **settings)`: a worker in this process. Its `model` is the script."""
    async with AsyncExitStack() as stack:

        async def create_harness(app, *replies, **options):
            options = {"model": ScriptedModel(*replies), "one_queue": False, **QUICK_LEASE, **options}
            if "home" not in options:
                options["home"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-test-"))
                if not options.get("database_url"):
                    shutil.copy(migrated_sqlite, options["home"])
            harness = await stack.enter_async_context(Harness(app, address=temporal.address, **options))
            if request.config.getoption("--record-histories"):
                stack.push_async_callback(record_histories, harness, request.node.name)
            return harness

        yield create_harness


@pytest.fixture
def deploy_app(start_harness, tmp_path):
    """`await deploy_app(app, *replies)` replaces the previous worker, on the same queue and database."""
    harnesses = []

    async def start_worker(app, *replies, **options):
        if harnesses:
            await harnesses[-1].__aexit__()
            options["task_queue"] = harnesses[-1].settings.task_queue
        harnesses.append(await start_harness(app, *replies, database_url=f"sqlite:///{tmp_path}/shared.db", **options))
        return harnesses[-1]

    return start_worker


@pytest.fixture
async def project(temporal, tmp_path, request):
    """A directory and an environment in which to run `perdure` as a user does, in processes of its own."""
    uses_fork = not request.node.get_closest_marker("cold_start")
    async with Project(tmp_path, temporal.address, QUICK_LEASE, forks=uses_fork) as project:
        yield project
