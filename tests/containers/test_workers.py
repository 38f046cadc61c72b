"""Workers in real containers, against real Temporal and PostgreSQL. `make test-container` runs this.

The containers share the host's network, so that they reach the servers on loopback. That needs Linux.
Their command, settings, probes and limits are those of the Kubernetes manifest.
"""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest

from perdure.services.local_servers.processes import LOOPBACK_HOST, find_free_ports
from perdure.testing import call
from tests.containers.test_kubernetes import ENVIRONMENT, POD, ROOT, WORKER
from tests.support.processes import wait_until

pytestmark = [pytest.mark.container, pytest.mark.timeout(3600)]
IMAGE = "localhost/perdure-test"
PROBES = [WORKER[name]["httpGet"]["path"] for name in ("livenessProbe", "readinessProbe")]


def split_env_variable(variable):
    return shlex.split(os.environ.get(variable, ""))


def run_container_engine(*arguments):
    program = split_env_variable("CONTAINER_ENGINE") or [shutil.which("docker") or shutil.which("podman")]
    assert program[0], "Install Docker or podman, or name one in CONTAINER_ENGINE."
    process = subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, f"{arguments[0]} failed: {process.stdout[-3000:]}{process.stderr[-3000:]}"
    return process.stdout + process.stderr if arguments[0] == "logs" else process.stdout


class Container:
    def __init__(self, worker, shared_directory, settings):
        self.name = f"perdure-test-{worker}-{uuid.uuid4().hex[:8]}"
        [self.port] = find_free_ports(1)
        # Only loopback may listen on the host's network, and each worker needs a port of its own.
        worker_env = {"WORKER": worker, "PERDURE_HEALTH_HOST": LOOPBACK_HOST, "PERDURE_HEALTH_PORT": self.port}
        options = [f"--env={name}={value}" for name, value in (settings | ENVIRONMENT | worker_env).items()]
        options += [
            f"--volume={shared_directory}:/world",
            f"--volume={Path(__file__).with_name('desk.py')}:/app/desk.py:ro",
        ]
        options += [f"--tmpfs={mount['mountPath']}:mode=1777" for mount in WORKER["volumeMounts"]]
        options += ["--network=host", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        run_container_engine(
            "create", f"--name={self.name}", *options, *split_env_variable("RUN_OPTIONS"), IMAGE, *WORKER["args"]
        )

    async def start(self):
        await asyncio.to_thread(run_container_engine, "start", self.name)

        async def is_ready():
            assert (await asyncio.to_thread(self.inspect))["State"]["Running"], run_container_engine("logs", self.name)
            return await self.has_probe_statuses(200, 200)

        await wait_until(is_ready, 180)

    async def has_probe_statuses(self, *statuses):
        """Do the liveness and the readiness probe get these statuses?"""
        try:
            async with aiohttp.ClientSession(f"http://{LOOPBACK_HOST}:{self.port}") as http:
                return [(await http.get(path)).status for path in PROBES] == list(statuses)
        except aiohttp.ClientConnectionError:
            return False

    def inspect(self):
        return json.loads(run_container_engine("inspect", self.name))[0]

    async def wait_for_exit(self):
        return int(await asyncio.to_thread(run_container_engine, "wait", self.name))


@pytest.fixture(scope="module")
def image():
    base = [f"--build-arg=BASE_IMAGE={name}" for name in split_env_variable("BASE_IMAGE")]
    run_container_engine("build", f"--tag={IMAGE}", *base, *split_env_variable("BUILD_OPTIONS"), ROOT)
    return json.loads(run_container_engine("image", "inspect", IMAGE))[0]["Config"]


@pytest.fixture
def shared_directory(project):
    """The directory that the containers' user can write to."""
    (directory := project.directory / "world").mkdir()
    (directory / "effects").touch()
    directory.chmod(0o777)
    (directory / "effects").chmod(0o666)
    return directory


def charge_and_ship(request):
    order = request.messages[0]["content"]
    results = [message for message in request.messages if message["role"] == "tool"]
    if len(results) < 2:
        return call(("charge", "ship")[len(results)], order=order)
    return ", ".join(message["content"] for message in results)


def test_the_image_has_the_manifests_user_and_can_be_probed_from_outside(image):
    assert image["User"] == str(POD["securityContext"]["runAsUser"])
    assert "PERDURE_HEALTH_HOST=0.0.0.0" in image["Env"]


async def test_one_worker_is_killed_in_a_write_and_the_other_is_stopped_in_a_task(
    image, project, shared_directory, postgres
):
    model = project.script_model(charge_and_ship)
    project.env["PERDURE_DATABASE_URL"] = postgres.create_database()
    settings = {name: value for name, value in project.env.items() if "LEASE" not in name and "SETTLE" not in name}
    with ExitStack() as stack:
        workers = {}
        for name in ("one", "two"):
            workers[name] = Container(name, shared_directory, settings)
            stack.callback(run_container_engine, "rm", "--force", workers[name].name)
        await asyncio.gather(*(worker.start() for worker in workers.values()))

        def read_effects():
            return dict(line.split(" by ") for line in project.read_lines("world/effects"))

        # Whichever worker takes the charge is killed after its effect, and before it can record it.
        (shared_directory / "hold-charge-A").touch()
        first_task = await project.client.start("desk", "A")
        killed_worker = workers.pop(await wait_until(lambda: read_effects().get("charged A")))
        [(name, surviving_worker)] = workers.items()
        run_container_engine("kill", killed_worker.name)
        assert await killed_worker.wait_for_exit() == 137
        assert (await first_task.result()).answer == "charged A, shipped A"
        assert read_effects()["shipped A"] == name

        # The image's own health check runs inside the container. Only readiness follows the database.
        run_container_engine(
            "exec", surviving_worker.name, "sh", "-c", surviving_worker.inspect()["Config"]["Healthcheck"]["Test"][-1]
        )
        try:
            await asyncio.to_thread(postgres.stop)
            await wait_until(lambda: surviving_worker.has_probe_statuses(200, 503))
        finally:
            await asyncio.to_thread(postgres.start)
        await wait_until(lambda: surviving_worker.has_probe_statuses(200, 200))

        # The survivor is process 1 of its container, as on Kubernetes. It finishes its call and leaves the rest.
        (shared_directory / "hold-ship-B").touch()
        second_task = await project.client.start("desk", "B")
        await wait_until(lambda: "packing B" in read_effects())
        run_container_engine("kill", "--signal=TERM", surviving_worker.name)
        await wait_until(lambda: surviving_worker.has_probe_statuses(503, 503))
        (shared_directory / "hold-ship-B").unlink()
        assert await surviving_worker.wait_for_exit() == 0
        assert read_effects()["shipped B"] == name
        assert await second_task.is_running()
        assert (
            json.loads(run_container_engine("logs", surviving_worker.name).splitlines()[-1])["event"]
            == "worker stopped"
        )

        await killed_worker.start()
        assert (await second_task.result()).answer == "charged B, shipped B"
    recorded_effects = [line.partition(" by ")[0] for line in project.read_lines("world/effects")]
    assert recorded_effects == [f"{step} {order}" for order in "AB" for step in ("charged", "packing", "shipped")]
    assert len(model.requests) == 6
