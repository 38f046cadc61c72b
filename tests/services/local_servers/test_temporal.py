import asyncio
import json
import os
import signal
import socket
from pathlib import Path

import httpx2
import psutil
import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.services.local_servers import temporal
from perdure.services.local_servers.processes import find_free_ports, is_port_free
from perdure.services.local_servers.temporal import DevServer, find_running_server, run_ephemeral_server, use_dev_server
from tests.support.processes import wait_until

# A separate command, which uses the server until its standard input closes, and survives Ctrl-C.
CLIENT_SCRIPT = """
import asyncio, signal, sys
from perdure.core.settings import Settings
from perdure.services.local_servers import temporal
temporal.DEFAULT_PORT, temporal.DEFAULT_UI_PORT = map(int, sys.argv[2:])
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
async def main():
    async with temporal.use_dev_server(Settings(home=sys.argv[1])) as server:
        print(server.address)
        sys.stdin.read()
asyncio.run(main())
"""


@pytest.fixture
def settings(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Settings:
    port, ui_port = find_free_ports(2)  # a developer's own server may have the default ports
    monkeypatch.setattr(temporal, "DEFAULT_PORT", port)
    monkeypatch.setattr(temporal, "DEFAULT_UI_PORT", ui_port)
    return Settings(home=tmp_path / "home")


@pytest.fixture
def start_client(start_script, settings):
    return lambda: start_script(CLIENT_SCRIPT, settings.home, temporal.DEFAULT_PORT, temporal.DEFAULT_UI_PORT)


async def read_address(process: asyncio.subprocess.Process) -> str:
    line = await process.stdout.readline()
    assert line, (await process.stderr.read()).decode()
    return line.decode().strip()


async def start_workflow(address: str) -> None:
    await (await Client.connect(address)).start_workflow("Waits", id="kept", task_queue="nobody")


async def has_workflow(server: DevServer) -> bool:
    description = await (await Client.connect(server.address)).get_workflow_handle("kept").describe()
    return description.status == WorkflowExecutionStatus.RUNNING


async def test_the_server_uses_the_default_ports_and_persists_workflows_across_restarts(settings):
    assert find_running_server(settings) is None
    assert not settings.home.exists()
    async with use_dev_server(settings) as server, httpx2.AsyncClient(trust_env=False) as http_client:
        assert server == find_running_server(settings) == DevServer(temporal.DEFAULT_PORT, temporal.DEFAULT_UI_PORT)
        await start_workflow(server.address)
        page = f"{server.ui_url}/api/v1/namespaces/default/workflows/kept"
        while (response := await http_client.get(page)).status_code == 503:  # the UI connects a moment after the server
            await asyncio.sleep(0.05)
        assert "Waits" in response.text
    assert find_running_server(settings) is None

    with socket.create_server(("127.0.0.1", server.port)):
        async with use_dev_server(settings) as restarted_server:
            assert restarted_server.port != server.port
            assert await has_workflow(restarted_server)


async def test_the_server_outlives_the_command_that_started_it_and_stops_with_its_last_client(settings, start_client):
    first_client = await start_client()
    address = await read_address(first_client)
    async with use_dev_server(settings) as server:
        assert server.address == address
        await first_client.communicate(b"")
        await start_workflow(address)
    assert find_running_server(settings) is None
    assert is_port_free(server.port)


async def test_concurrent_commands_share_one_server_and_killing_them_stops_it(settings, start_client):
    clients = [await start_client() for _ in range(3)]
    assert {await read_address(client) for client in clients} == {find_running_server(settings).address}
    for client in clients:
        client.kill()
    await wait_until(lambda: find_running_server(settings) is None)


async def test_two_homes_that_start_concurrently_get_separate_servers(settings, tmp_path):
    barrier = asyncio.Barrier(2)

    async def use_server(home: Path) -> str:
        async with use_dev_server(Settings(home=home)) as server:
            await start_workflow(server.address)  # one server would reject the duplicate id
            await barrier.wait()
            return server.address

    assert len(set(await asyncio.gather(use_server(tmp_path / "a"), use_server(tmp_path / "b")))) == 2


async def test_the_server_listens_only_on_loopback_ignores_ctrl_c_and_recovers_from_a_crash(settings, start_client):
    first_client = await start_client()
    address = await read_address(first_client)
    supervisor, server = psutil.Process(first_client.pid).children(recursive=True)
    assert {listener.laddr.ip for listener in server.net_connections() if listener.status == psutil.CONN_LISTEN} == {
        "127.0.0.1"
    }
    assert first_client.pid not in {os.getsid(supervisor.pid), os.getsid(server.pid)}
    os.killpg(first_client.pid, signal.SIGINT)
    assert await first_client.stdout.readline() == b"interrupted\n"
    await start_workflow(address)

    for process in (server, first_client):
        process.kill()
    await wait_until(lambda: find_running_server(settings) is None)
    async with use_dev_server(settings) as recovered_server:
        assert await has_workflow(recovered_server)


async def test_a_stale_state_file_is_ignored_when_another_process_has_its_port(settings):
    with socket.create_server(("127.0.0.1", 0)) as other_listener:
        stale_server = {"port": other_listener.getsockname()[1], "ui_port": 1}
        (settings.home / "temporal").mkdir(parents=True)
        (settings.home / "temporal/alive").touch()
        (settings.home / "temporal/server.json").write_text(json.dumps({"server": stale_server, "ready": True}))
        assert find_running_server(settings) is None
        async with use_dev_server(settings) as server:
            assert server.port == temporal.DEFAULT_PORT


@pytest.mark.parametrize("parameter", ["port", "ui_port"])
async def test_a_port_that_is_in_use_is_rejected(settings, parameter):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        with pytest.raises(PerdureError, match=f"Port {used_port} is in use .* choose another"):
            async with use_dev_server(settings, **{parameter: used_port}):
                pass


async def test_a_port_number_out_of_range_is_rejected(settings):
    with pytest.raises(PerdureError, match="70000 is not a port"):
        async with use_dev_server(settings, port=70000):
            pass


async def test_the_same_port_for_the_server_and_its_ui_is_rejected(settings):
    [port] = find_free_ports(1)
    with pytest.raises(PerdureError, match="cannot share port"):
        async with use_dev_server(settings, port=port, ui_port=port):
            pass


async def test_a_second_command_cannot_change_the_port_of_a_running_server(settings):
    port, other_port = find_free_ports(2)
    async with use_dev_server(settings, port=port) as server:
        with pytest.raises(PerdureError, match=f"already running on ports {port} and"):
            async with use_dev_server(settings, port=other_port):
                pass
        assert find_running_server(settings) == server


async def test_a_corrupt_database_is_reported_and_preserved(settings):
    database = settings.home / "temporal/temporal.db"
    database.parent.mkdir(parents=True)
    database.write_text("not a database" * 100)
    with pytest.raises(PerdureError, match=r"(?s)stopped while starting.*move .* away.*not a database"):
        async with use_dev_server(settings):
            pass
    assert database.read_text() == "not a database" * 100


async def test_the_server_starts_after_an_interrupted_first_start(settings):
    async def use_server() -> None:
        async with use_dev_server(settings) as server:
            await start_workflow(server.address)

    startup = asyncio.create_task(use_server())
    await wait_until((settings.home / "temporal/alive").exists)
    startup.cancel()
    await asyncio.wait([startup])
    assert startup.cancelled()
    (settings.home / "temporal/temporal.db").write_text("incomplete")
    await use_server()


async def test_an_ephemeral_server_accepts_a_workflow_immediately_and_stops(settings):
    async with run_ephemeral_server(settings.cache) as server:
        await start_workflow(server.address)
        assert server.ui_url is None
    assert is_port_free(server.port)


async def test_startup_is_retried_if_another_process_binds_the_chosen_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        port_pairs = [[used_port, 0], find_free_ports(2)]
        monkeypatch.setattr(temporal, "find_free_ports", lambda count: port_pairs.pop(0))
        async with run_ephemeral_server(Settings.load().cache) as server:
            assert port_pairs == []
            assert server.port != used_port


async def test_the_directory_with_the_codecs_token_is_private_and_ignored_by_git(settings):
    async with use_dev_server(settings):
        for directory in (settings.home, settings.home / "temporal"):
            assert directory.stat().st_mode & 0o777 == 0o700
            assert (directory / ".gitignore").read_text() == "*\n"
