"""The workers, servers and model of a run, and the faults that can be injected into them."""

import asyncio
import random
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from benchmarks.chaos.workload import generate_reply
from perdure.testing import Raw

MODEL_TIMEOUT_SECONDS = 10
_APP_PATH = Path(__file__).with_name("app.py")


class Cluster:
    """Worker processes on one Temporal server and one PostgreSQL server."""

    def __init__(self, project, worker_count):
        self.project = project
        self.workers = [None] * worker_count
        self._database = sa.create_engine(project.postgres.url, poolclass=sa.NullPool)
        self._model = project.script_model(self._handle_model_request)
        self._release = 0
        self._frozen_count = 0
        self._thawed_at = 0
        self._model_errors_until = 0
        self._model_stalls_until = 0
        # A worker, a server or the release is subject to one fault at a time.
        self._locks = {name: asyncio.Lock() for name in (*range(worker_count), "postgres", "temporal", "release")}

    @property
    def may_have_frozen_call(self):
        """Whether a worker is frozen, or has had less than five seconds to finish its calls since."""
        return self._frozen_count > 0 or time.monotonic() <= self._thawed_at + 5

    def execute_sql(self, statement):
        """Execute `statement`, and return its rows if it has any."""
        with self._database.begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    async def start_workers(self):
        """Start every worker."""
        await asyncio.gather(*map(self._start_worker, range(len(self.workers))))

    async def inject_fault(self, fault, worker_index, seconds):
        """Inject the fault named `fault`, for a duration in proportion to `seconds`."""
        postgres = self.project.postgres
        match fault:
            case "errors":
                self._model_errors_until = time.monotonic() + seconds / 4
            case "stall":
                self._model_stalls_until = time.monotonic() + seconds / 10
            case "postgres":
                await self._restart_postgres(seconds / 2)
            case "disk":
                await self._degrade_postgres(postgres.simulate_full_disk, seconds)
            case "failover":
                await self._degrade_postgres(postgres.simulate_failover, seconds)
            case "temporal":
                await self._restart_temporal(seconds / 4)
            case "freeze":
                await self._freeze_worker(worker_index, seconds)
            case "kill":
                await self._restart_worker(worker_index, signal.SIGKILL)
            case "rollout":
                await self._deploy_releases([1])
            case "rollback":
                await self._deploy_releases([1, -1, 1])

    @asynccontextmanager
    async def kill_all_workers(self):
        """Kill every worker, and start them again when the block ends."""
        async with AsyncExitStack() as stack:
            for index in range(len(self.workers)):
                await stack.enter_async_context(self._locks[index])
            for worker in self.workers:
                worker.send_signal(signal.SIGKILL)
            await asyncio.gather(*map(self.project.wait_for_exit, self.workers))
            yield
            await self.start_workers()

    def _handle_model_request(self, request):
        self._model.requests.clear()
        if time.monotonic() < self._model_errors_until:
            return Raw({"error": {"message": "Overloaded."}}, random.choice([429, 500, 503]))
        if time.monotonic() < self._model_stalls_until:
            time.sleep(MODEL_TIMEOUT_SECONDS + 2)
        return generate_reply(request)

    async def _start_worker(self, index):
        """A worker that cannot reach its servers at startup exits. Restart it, as a container platform would."""
        while True:
            with suppress(AssertionError):
                self.workers[index] = await self.project.start_worker(_APP_PATH, RELEASE=str(self._release))
                return

    async def _restart_worker(self, index, signal_number):
        async with self._locks[index]:
            self.workers[index].send_signal(signal_number)
            await self.project.wait_for_exit(self.workers[index])
            await self._start_worker(index)

    async def _freeze_worker(self, index, seconds):
        async with self._locks[index]:
            self.workers[index].send_signal(signal.SIGSTOP)
            self._frozen_count += 1
            await asyncio.sleep(seconds)
            self.workers[index].send_signal(signal.SIGCONT)
            self._frozen_count -= 1
            self._thawed_at = time.monotonic()

    async def _deploy_releases(self, release_increments):
        async with self._locks["release"]:
            for increment in release_increments:
                self._release += increment
                for index in range(len(self.workers)):
                    await self._restart_worker(index, signal.SIGTERM)

    async def _restart_postgres(self, seconds):
        async with self._locks["postgres"]:
            await asyncio.to_thread(self.project.postgres.stop)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self.project.postgres.start)

    async def _degrade_postgres(self, simulate_fault, seconds):
        async with self._locks["postgres"]:
            simulation = simulate_fault(self.project.postgres.url)
            await asyncio.to_thread(simulation.__enter__)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(simulation.__exit__, None, None, None)

    async def _restart_temporal(self, seconds):
        async with self._locks["temporal"]:
            self.project.server.kill()
            await asyncio.sleep(seconds)
            await self.project.server.start()
