"""Signing in with a real OpenID provider, npm's `oidc-provider`."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import jwt
import pytest
from playwright.async_api import expect

from perdure import Agent, Approval, tool
from perdure.core.settings import Settings
from perdure.server import openid
from perdure.services.local_servers.processes import find_free_ports, hold_file_lock
from perdure.services.local_servers.programs import ensure_program
from perdure.testing import call
from perdure.worker import http_server
from tests.support.processes import wait_until

PACKAGE = "oidc-provider@8.8.1"
AUDIENCE = "https://perdure.test"


@pytest.fixture
async def run_provider():
    cache = Settings.load().cache
    install_directory = cache / "tests" / PACKAGE
    npm = await ensure_program("npm", "nodejs", cache)
    env = os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"}
    async with hold_file_lock(cache / f"{PACKAGE}.lock", wait_message=f"Waiting for {PACKAGE}"):
        if not (install_directory / "package-lock.json").exists():
            install_directory.mkdir(parents=True, exist_ok=True)
            install_command = [
                npm,
                "install",
                "--prefix",
                install_directory,
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                PACKAGE,
            ]
            await asyncio.to_thread(subprocess.run, install_command, env=env, check=True, capture_output=True)
    script = shutil.copy(Path(__file__).with_name("provider.mjs"), install_directory)

    @asynccontextmanager
    async def run_provider_process(port, redirect_uri, token_seconds=3600):
        process = await asyncio.create_subprocess_exec(
            "node", script, str(port), redirect_uri, str(token_seconds), stdout=subprocess.PIPE, env=env
        )
        try:
            await process.stdout.readuntil(b"listening")
            yield
        finally:
            process.kill()
            await process.wait()

    return run_provider_process


async def request_machine_token(issuer, resource=AUDIENCE):
    async with httpx2.AsyncClient(trust_env=False) as http:
        form = {"grant_type": "client_credentials", "resource": resource}
        return (await http.post(f"{issuer}/token", data=form, auth=("bank", "secret"))).json()["access_token"]


async def start_server(start_api_server, agent, *replies):
    """Return a server that trusts a provider on a free port, with that port, the issuer and the redirect URI."""
    [port] = find_free_ports(1)
    socket = http_server.open_listener("127.0.0.1", 0)
    issuer = f"http://127.0.0.1:{port}"
    settings = {"auth_secret": None, "auth_issuer": issuer, "auth_audience": AUDIENCE, "auth_client_id": "pages"}
    settings |= {"auth_client_secret": "a secret+/", "auth_claims": json.dumps({"tenant": "org.id", "roles": "groups"})}
    api_client = await start_api_server(agent, *replies, socket=socket, **settings)
    return api_client, port, issuer, f"{api_client.url}/signin/callback"


async def submit_credentials(page):
    await page.fill("[name=login]", "kim")
    await page.fill("[name=password]", "any")
    await page.click("button[type=submit]")
    await page.get_by_role("button", name="Continue").click()


@tool(name="pay", approval=Approval(role="finance"))
async def send_payment() -> str:
    return "paid"


async def test_openid_sign_in_authorizes_a_user_but_not_a_machine_and_follows_key_rotation(
    start_api_server, run_provider, browse, monkeypatch
):
    monkeypatch.setattr(openid, "_MIN_REFRESH_INTERVAL_SECONDS", 0)
    api_client, port, issuer, redirect_uri = await start_server(
        start_api_server, Agent("a", tools=[send_payment]), call("pay"), "Paid."
    )
    task = await api_client.harness.start("Pay.", tenant="acme", user="ann")
    [pending] = await api_client.harness.pending(task)

    async with run_provider(port, redirect_uri):
        old_token = await request_machine_token(issuer)
        assert len((await api_client.get("/v1/pending", old_token)).json()["items"]) == 1
        vote = await api_client.post(
            f"/v1/tasks/{task.id}/respond", {"id": pending.id, "decision": "approve"}, old_token
        )
        assert vote.status_code == 403
        assert "machine" in vote.text
        # A token that is signed with the provider's public key as if that were a shared secret.
        claims = jwt.decode(old_token, options={"verify_signature": False})
        modulus = (await api_client.http.get(f"{issuer}/jwks")).json()["keys"][0]["n"]
        for invalid_token in (
            await request_machine_token(issuer, "https://other.test"),
            jwt.encode(claims, modulus),
            old_token[:-9],
        ):
            assert (await api_client.get("/v1/pending", invalid_token)).status_code == 401

        page = await browse(link := f"{api_client.url}/inbox/{task.id}/{pending.id}")
        await submit_credentials(page)
        await expect(page).to_have_url(link)
        assert "perdure_session" not in await page.evaluate("document.cookie")
        await page.click("#approve")
        await page.click("#approving .primary")
        assert (await task.result()).answer == "Paid."
        assert (await api_client.harness.actions(task, "tool"))[0].decided_by == "kim"
        assert (await api_client.http.get("/signin/callback?state=forged&code=stolen")).status_code == 401

    assert (
        await api_client.get("/v1/pending", old_token)
    ).status_code == 200  # its key is known, though the provider is down
    async with run_provider(port, redirect_uri):
        assert (
            await api_client.get("/v1/pending", new_token := await request_machine_token(issuer))
        ).status_code == 200
        assert (await api_client.get("/v1/pending", old_token)).status_code == 401
    assert [(await api_client.get("/v1/pending", token)).status_code for token in (old_token, new_token)] == [503, 200]


async def test_a_session_refreshes_its_access_token_and_sign_out_revokes_it(start_api_server, run_provider, browse):
    token_seconds = 8
    api_client, port, _, redirect_uri = await start_server(start_api_server, Agent("a"))
    async with run_provider(port, redirect_uri, token_seconds):
        page = await browse(f"{api_client.url}/runs")
        await submit_credentials(page)
        await expect(page).to_have_url(f"{api_client.url}/runs")
        first_token_expiry = time.time() + token_seconds
        cookies = {cookie["name"]: cookie["value"] for cookie in await page.context.cookies()}
        headers = {"Cookie": f"perdure_session={cookies['perdure_session']}"}
        await wait_until(lambda: time.time() > first_token_expiry)
        assert (await api_client.http.get("/v1/tasks", headers=headers)).status_code == 200

        await page.get_by_role("button", name="Sign out").click()
        # The page's own polling may reach the provider before its script reaches /signed-out.
        password_field = page.locator("[name=password]")
        await expect(page.get_by_role("link", name="Sign in").or_(password_field)).to_be_visible()
        await page.goto(f"{api_client.url}/runs")
        await expect(password_field).to_be_visible()
        assert (await api_client.http.get("/v1/tasks", headers=headers)).status_code == 401
