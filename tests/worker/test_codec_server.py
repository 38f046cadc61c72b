"""The codec endpoint, with Temporal's own CLI and Web UI."""

import asyncio
import json
import re
import uuid

import httpx2
from playwright.async_api import async_playwright, expect

from perdure.cli import servers
from perdure.cli.commands import codec
from perdure.core.encryption.keys import generate_key
from perdure.core.settings import Settings
from perdure.services.local_servers.processes import find_free_ports, is_port_free
from perdure.services.local_servers.programs import ensure_program
from tests.support.at_rest import KEY, MARKER, OTHER_KEY, fetch_history_events, find_events_containing
from tests.support.at_rest import desk as desk
from tests.support.browser import launch_browser
from tests.support.commands import assert_refused
from tests.support.processes import wait_until

TOKEN = generate_key()
UI_ORIGIN = "https://temporal.example.com"
PLAINTEXT_PAYLOADS = {"payloads": [{"metadata": {"encoding": "anNvbi9wbGFpbg=="}, "data": "ImhpIg=="}]}


async def test_the_endpoint_serves_the_cli_and_nobody_without_the_token(start_harness, desk, temporal, monkeypatch):
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEYS", KEY)
    monkeypatch.setenv("PERDURE_CODEC_TOKEN", TOKEN)
    harness = await start_harness(desk, f"At the {MARKER}.")
    [port] = find_free_ports(1)
    server_task = asyncio.create_task(codec.run_codec_server("127.0.0.1", port, [UI_ORIGIN]))
    url = f"http://127.0.0.1:{port}"
    await wait_until(lambda: server_task.done() or not is_port_free(port))

    async def run_temporal_cli(*arguments, token=TOKEN):
        process = await asyncio.create_subprocess_exec(
            await ensure_program("temporal", "temporalio-cli", harness.settings.cache),
            *("workflow", *arguments, "--address", temporal.address),
            *("--codec-endpoint", url, "--codec-auth", f"Bearer {token}"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        return (await process.communicate())[0].decode()

    try:
        task_id = uuid.uuid4().hex
        queue = harness.settings.task_queue
        output = await run_temporal_cli(
            "execute", "--type", "AgentTask", "-t", queue, "-w", task_id, "--input", json.dumps(MARKER)
        )
        assert f"At the {MARKER}." in output
        assert find_events_containing(MARKER, await fetch_history_events(harness.client.temporal, task_id)) == []
        output = await run_temporal_cli(
            "result", "-w", task_id, "--command-timeout", "1s", token="wrong"
        )  # it would retry for a minute
        assert MARKER not in output
        assert "Error" in output

        async with httpx2.AsyncClient(base_url=url, trust_env=False) as http:
            encrypted_payloads = (await http.post(f"/{TOKEN}/encode", json=PLAINTEXT_PAYLOADS)).json()
            assert (
                encrypted_payloads
                != PLAINTEXT_PAYLOADS
                == (await http.post(f"/{TOKEN}/decode", json=encrypted_payloads)).json()
            )
            for path in ("/decode", "/encode", f"/{TOKEN[:-1]}/decode", "/é/decode"):
                assert (await http.post(path, json=encrypted_payloads)).status_code == 401
            for body in (b"", b"\xff", b'{"payloads": 1}', b"7"):
                assert (await http.post(f"/{TOKEN}/decode", content=body)).status_code == 400
            encrypted_payloads["payloads"][0]["data"] = "AAAA"
            assert (await http.post(f"/{TOKEN}/decode", json=encrypted_payloads)).status_code == 422
            for origin, expected_origin in [(UI_ORIGIN, UI_ORIGIN), ("https://elsewhere.example.com", None)]:
                preflight_headers = {
                    "Access-Control-Request-Method": "POST",
                    "Access-Control-Request-Headers": "x-namespace",
                }
                response = await http.options("/decode", headers={"Origin": origin, **preflight_headers})
                assert response.headers.get("access-control-allow-origin") == expected_origin
    finally:
        server_task.cancel()
        await server_task


async def test_the_command_refuses_missing_keys_a_weak_token_and_invalid_options(run_cli, temporal):
    codec_env = {"PERDURE_ENCRYPTION_KEYS": KEY, "PERDURE_CODEC_TOKEN": TOKEN}
    assert_refused(await run_cli("codec", PERDURE_CODEC_TOKEN=TOKEN), "PERDURE_ENCRYPTION_KEYS is not set")
    for token in (None, "short", KEY):
        assert_refused(await run_cli("codec", **codec_env | {"PERDURE_CODEC_TOKEN": token}), "PERDURE_CODEC_TOKEN")
    assert_refused(await run_cli("codec", "--origin", "*", **codec_env), "--origin")
    assert_refused(await run_cli("codec", "--port", temporal.port, **codec_env), "Cannot listen", "--port")


async def test_the_development_servers_web_ui_shows_an_encrypted_task(tmp_path):
    settings = Settings(home=tmp_path, encryption_keys=f"{KEY},{OTHER_KEY}")
    (port, ui_port) = find_free_ports(2)
    async with (
        servers.connect_or_start_temporal(settings, port=port, ui_port=ui_port) as connection,
        async_playwright() as playwright,
    ):
        task = await connection.client.start("desk", MARKER)
        assert find_events_containing(MARKER, await fetch_history_events(connection.client.temporal, task.id)) == []
        run_id = (await connection.client.temporal.get_workflow_handle(task.id).describe()).run_id
        browser = await launch_browser(playwright.chromium)
        page = await browser.new_page()
        await page.route(re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: route.abort())
        await page.goto(f"{connection.ui_url}/namespaces/default/workflows/{task.id}/{run_id}/history")
        await expect(page.get_by_text(MARKER).first).to_be_visible()
        await browser.close()
