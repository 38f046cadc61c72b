"""A worker as it is deployed, and the package as it is installed."""

import asyncio
import json
import signal
import subprocess
import sys
import zipfile

import aiohttp
import hatchling.builders.wheel

from perdure.services.local_servers.processes import find_free_ports
from perdure.testing import call
from tests.containers.test_compose import ROOT, load_compose_config
from tests.support.processes import wait_until


async def test_the_compose_worker_serves_reports_its_health_and_drains(project, shop, postgres):
    project.script_model(call("ship"), "Shipped.")
    service = load_compose_config(APP=shop, **project.env)["services"]["worker"]
    [port] = find_free_ports(1)
    # Only the addresses and the folders differ, since they are those of containers.
    project.env = service["environment"] | {
        "TEMPORAL_ADDRESS": project.address,
        "PERDURE_DATABASE_URL": postgres.create_database(migrated=False),
        "PERDURE_QDRANT_URL": None,
        "PERDURE_HOME": None,
        "PERDURE_CACHE": None,
        "PERDURE_HEALTH_HOST": "127.0.0.1",
        "PERDURE_HEALTH_PORT": str(port),
    }
    assert service["command"][:2] == ["perdure", "worker"]
    worker = await project.start_worker(*service["command"][2:])

    async def get_probe_statuses():
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            return [(await http.get(path)).status for path in ("/health", "/ready", "/other")]

    async def has_probe_statuses(*statuses):
        return await get_probe_statuses() == [*statuses, 404]

    assert await has_probe_statuses(200, 200)
    health_check_code = service["healthcheck"]["test"][-1].replace("8080", str(port))
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", health_check_code], check=True)
    try:
        postgres.stop()
        await wait_until(lambda: has_probe_statuses(200, 503))
    finally:
        postgres.start()
    await wait_until(lambda: has_probe_statuses(200, 200))

    (project.directory / "hold").touch()
    task = await project.client.start(None, "Ship it")
    await wait_until(lambda: project.read_lines("effects"))
    worker.send_signal(signal.SIGTERM)
    await wait_until(lambda: has_probe_statuses(503, 503))
    async with aiohttp.ClientSession() as http:
        metrics = await (await http.get(f"http://127.0.0.1:{port}/metrics")).text()
    assert 'perdure_stage_seconds_count{agent="shop",name="openai-chat:scripted",stage="model"} 1.0' in metrics
    (project.directory / "hold").unlink()
    command_result = await project.wait_for_exit(worker)
    assert command_result.exit_code == 0
    assert command_result.stdout == ""
    assert project.read_lines("effects") == ["shipping", "shipped"]
    logs = [json.loads(line) for line in command_result.stderr.splitlines()]
    assert all({"event", "level", "timestamp"} <= set(line) for line in logs)
    assert [line["task_id"] for line in logs if line["event"] == "task began"] == [task.id]
    assert logs[-1]["event"] == "worker stopped"

    await project.start_worker(*service["command"][2:])
    assert (await task.result()).answer == "Shipped."
    assert project.read_lines("effects") == ["shipping", "shipped"]


async def test_the_wheel_holds_one_package_and_runs_a_task_outside_the_checkout(project):
    [wheel] = hatchling.builders.wheel.WheelBuilder(str(ROOT)).build(
        directory=str(project.directory), versions=["standard"]
    )
    install_directory = project.directory / "installed"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(install_directory)
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"perdure"}
    source = ROOT / "src" / "perdure"
    patterns = ["py.typed", "prompts/*.md", "store/migrations/**/*.py", "workflows/**/*.py", "worker/*.py"]
    assert {f"perdure/{path.relative_to(source)}" for pattern in patterns for path in source.glob(pattern)} <= set(
        names
    )

    project.script_model(call("where"), lambda request: request.last)
    app = project.write_file('''
        import perdure.workflows

        def where() -> str:
            """Say where Perdure is installed."""
            return perdure.workflows.__file__

        agent = perdure.Agent(name="agent", tools=[where])''')
    command_result = await project.run_command(
        "run", "Where?", "--app", app, "--json", PYTHONPATH=str(install_directory)
    )
    assert json.loads(command_result.stdout)["answer"] == str(
        install_directory / "perdure" / "workflows" / "__init__.py"
    )
