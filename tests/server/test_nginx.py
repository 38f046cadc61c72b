"""The server behind nginx, with deploy/nginx.conf and with nginx's defaults."""

import asyncio
import os
import shutil
import ssl
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import httpx2
import pytest

from perdure import Agent
from perdure.services.local_servers.processes import find_free_ports, is_port_free
from perdure.worker import http_server
from tests.client.test_events import create_stream_response, gate  # noqa: F401
from tests.support.api_server import ApiClient, create_token, get_bearer_headers
from tests.support.processes import wait_until

AGENT = Agent("a", public=True)
CONFIGURATION = Path(__file__).parents[2] / "deploy/nginx.conf"
DEFAULT_CONFIGURATION = """
server {
    listen 443 ssl;
    ssl_certificate /etc/ssl/perdure/fullchain.pem;
    ssl_certificate_key /etc/ssl/perdure/privkey.pem;
    location / { proxy_pass http://127.0.0.1:8000; }
}
"""
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@pytest.fixture
async def start_proxy(start_api_server, tmp_path):
    """Start an API server whose requests go through nginx, over HTTPS."""
    certificate = tmp_path / "fullchain.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*command, "-keyout", tmp_path / "privkey.pem", "-out", certificate], check=True, capture_output=True
    )

    async with AsyncExitStack() as stack:

        async def start(configuration, *replies, **settings):
            [port] = find_free_ports(1)
            url = f"https://127.0.0.1:{port}"
            upstream = await start_api_server(AGENT, *replies, server_url=url, **settings)
            replacements = {
                "127.0.0.1:8000": upstream.url.removeprefix("http://"),
                "listen 443": f"listen 127.0.0.1:{port}",
                "/etc/ssl/perdure": str(tmp_path),
                "/var/log/nginx": str(tmp_path),
            }
            for old, new in replacements.items():
                configuration = configuration.replace(old, new)
            kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
            temporary_paths = "".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
            (tmp_path / "nginx.conf").write_text(
                f"daemon off; master_process off; pid {tmp_path / 'nginx.pid'}; events {{}}\n"
                f"http {{ access_log off; {temporary_paths}\n{configuration}}}"
            )
            process = await asyncio.create_subprocess_exec(NGINX, "-e", "stderr", "-c", tmp_path / "nginx.conf")
            stack.push_async_callback(process.wait)
            stack.callback(lambda: process.returncode is None and process.kill())
            await wait_until(lambda: (tmp_path / "nginx.pid").exists() or process.returncode is not None)
            assert not is_port_free(port)
            context = ssl.create_default_context(cafile=certificate)
            http = httpx2.AsyncClient(base_url=url, verify=context, timeout=90, trust_env=False)
            return ApiClient(await stack.enter_async_context(http), upstream.harness, upstream.app)

        yield start


def create_large_token(character_count):
    return create_token(context={"groups": "g" * (character_count * 3 // 4)})


async def test_a_sign_in_works_with_the_default_buffers(start_proxy):
    api_client = await start_proxy(DEFAULT_CONFIGURATION)
    page = await api_client.http.get("/signin", params={"token": create_large_token(7000)}, follow_redirects=True)
    assert page.status_code == 200
    assert page.url.path == "/inbox"


async def test_a_large_token_works_as_a_link_and_a_header_and_is_not_logged(start_proxy, tmp_path):
    api_client = await start_proxy(CONFIGURATION.read_text())
    large_token = create_large_token(20_000)
    page = await api_client.http.get("/signin", params={"token": large_token}, follow_redirects=True)
    assert page.status_code == 200
    assert page.url.path == "/inbox"
    assert "Secure" in page.history[0].headers["Set-Cookie"]
    assert (await api_client.get("/v1/agents", large_token)).status_code == 200
    log = (tmp_path / "perdure.log").read_text()
    assert "GET /signin" in log
    assert large_token[:50] not in log


async def test_events_are_not_buffered_and_a_large_file_is_uploaded(start_proxy, gate):  # noqa: F811
    api_client = await start_proxy(
        CONFIGURATION.read_text(), create_stream_response("One, ", gate.hold, "two."), stream=True
    )
    task_id = await api_client.start_task()
    assert (await api_client.read_events(task_id, until="text"))[-1]["text"].strip() == "One,"
    gate.release()
    upload = await api_client.http.post(
        "/v1/files", files={"file": ("a.bin", bytes(5_000_000))}, headers=get_bearer_headers(None)
    )
    assert upload.status_code == 201
    assert upload.json()["size"] == 5_000_000


async def test_an_idle_connection_outlasts_the_idle_timeouts_of_load_balancers(start_api_server, monkeypatch):
    configurations = []
    start_up = http_server._UvicornServer.startup

    async def record_configuration(server, *arguments, **options):
        configurations.append(server.config)
        await start_up(server, *arguments, **options)

    monkeypatch.setattr(http_server._UvicornServer, "startup", record_configuration)
    await (await start_api_server(AGENT)).http.get("/health")
    assert configurations[-1].timeout_keep_alive > 600
