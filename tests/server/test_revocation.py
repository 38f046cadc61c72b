"""Signing out, and revoking a user's tokens, on every replica."""

import asyncio
import time
import uuid

import jwt
import pytest

from perdure import Agent, PerdureError
from perdure.core.settings import Settings
from perdure.server import monitors
from perdure.store.database import Database
from perdure.store.sessions import RevocationStore, SessionRecord, SessionStore, get_user_key
from perdure.testing import call
from tests.client.test_events import create_stream_response, gate, send_payment  # noqa: F401
from tests.support import at_rest
from tests.support.api_server import AUDIENCE, SECRET, create_token, get_bearer_headers, get_browser_headers
from tests.support.commands import assert_refused

AGENT = Agent("a", tools=[send_payment], public=True)


def create_backend_token(user="ann", **claims):
    """Return a token as an app's own back end would sign it, with no `iat` or `jti`."""
    payload = {"sub": user, "tenant": "acme", "aud": AUDIENCE, "exp": time.time() + 600, **claims}
    return jwt.encode(payload, jwt.Key.load(SECRET, "HS256"))


async def get_status(api_client, headers):
    return (await api_client.http.get("/v1/agents", headers=headers)).status_code


async def read_until(lines, marker):
    async for line in lines:
        if marker in line:
            return
    pytest.fail(f"The stream ended before {marker!r}.")


async def test_signing_out_ends_the_session_and_its_link_on_every_replica(start_api_server, database_url):
    api_client = await start_api_server(AGENT, database_url=database_url)
    replica = await start_api_server(AGENT, beside=api_client)
    link_token = create_token()
    browser = await api_client.sign_in(link_token)
    other_browser = await api_client.sign_in(create_token())
    assert await get_status(replica, browser) == 200

    assert (await api_client.http.post("/signout", headers=browser)).status_code == 204

    assert await get_status(replica, browser) == 401
    assert (await replica.http.get("/inbox", headers={"Cookie": browser["Cookie"]})).status_code == 303
    assert (await replica.http.get("/signin", params={"token": link_token})).status_code == 401
    assert await get_status(replica, get_bearer_headers(link_token)) == 401
    assert await get_status(replica, get_bearer_headers(link_token + "=")) == 401  # the same signature, with padding
    assert await get_status(replica, other_browser) == 200
    assert (await api_client.http.post("/signout", headers=browser)).status_code == 204


async def test_another_site_cannot_sign_a_user_out(start_api_server):
    api_client = await start_api_server(AGENT)
    browser = await api_client.sign_in(create_token())
    assert (await api_client.http.post("/signout", headers={"Cookie": browser["Cookie"]})).status_code == 403
    assert await get_status(api_client, browser) == 200


async def test_signing_in_ends_the_browsers_previous_session(start_api_server):
    api_client = await start_api_server(AGENT)
    previous = await api_client.sign_in(create_token("ann"))
    response = await api_client.http.get("/signin", params={"token": create_token("bob")}, headers=previous)
    assert await get_status(api_client, previous) == 401
    assert await get_status(api_client, get_browser_headers(response)) == 200


async def test_revoking_refuses_the_users_earlier_tokens_links_and_sessions(start_api_server, database_url):
    api_client = await start_api_server(AGENT, database_url=database_url)
    replica = await start_api_server(AGENT, beside=api_client)
    earlier_tokens = [create_token(), create_backend_token(), create_backend_token(iat=int(time.time()))]
    unaffected_tokens = [create_token("bob"), create_token("ann", tenant="zeta")]
    browser = await api_client.sign_in(create_token())

    assert await api_client.harness.client.revoke_tokens("ann", tenant="acme") == 1

    later_tokens = [create_token(), create_backend_token(iat=int(time.time()))]
    assert await get_status(replica, browser) == 401
    for earlier_token in earlier_tokens:
        assert await get_status(replica, get_bearer_headers(earlier_token)) == 401
        assert (await replica.http.get("/signin", params={"token": earlier_token})).status_code == 401
    for valid_token in (*unaffected_tokens, *later_tokens):
        assert await get_status(replica, get_bearer_headers(valid_token)) == 200
    assert "iat" in (await replica.get("/v1/agents", create_backend_token())).json()["error"]

    await api_client.harness.client.revoke_tokens("ann", tenant="acme")
    assert await get_status(replica, get_bearer_headers(later_tokens[0])) == 401


async def test_the_command_revokes_in_every_tenant_by_default(start_api_server, run_cli):
    api_client = await start_api_server(AGENT)
    tokens = [create_token(tenant="acme"), create_token(tenant="zeta"), create_token("bob")]
    await api_client.sign_in(tokens[1])
    cli_result = await run_cli("revoke", "ann", **at_rest.build_command_env(api_client.harness))
    assert cli_result.exit_code == 0
    assert cli_result.stdout == "Revoked the tokens of 'ann' in every tenant. Sessions ended: 1.\n"
    assert [await get_status(api_client, get_bearer_headers(user_token)) for user_token in tokens] == [401, 401, 200]
    assert_refused(await run_cli("revoke", "", **at_rest.build_command_env(api_client.harness)), "user")
    with pytest.raises(PerdureError, match="tenant"):
        await api_client.harness.client.revoke_tokens("ann", tenant=None)


@pytest.mark.parametrize("action", ["sign out", "revoke"])
async def test_an_idle_stream_on_another_replica_is_closed(start_api_server, action):
    api_client = await start_api_server(AGENT, call("pay"), "Paid.")
    replica = await start_api_server(AGENT, beside=api_client)
    path = f"/v1/tasks/{await api_client.start_task()}/events"
    browser = await api_client.sign_in(create_token())
    async with replica.http.stream("GET", path, headers=browser) as response:
        await read_until(lines := response.aiter_lines(), "event: pending")
        if action == "sign out":
            await api_client.http.post("/signout", headers=browser)
        else:
            await api_client.harness.client.revoke_tokens("ann")
        async with asyncio.timeout(60):
            assert "event: done" not in [line async for line in lines]
    assert (await replica.http.get(path, headers=browser)).status_code == 401


async def test_no_event_after_a_revocation_is_sent_to_that_user(start_api_server, gate, monkeypatch):  # noqa: F811
    monkeypatch.setattr(monitors, "_REVOCATION_POLL_SECONDS", 3600)
    api_client = await start_api_server(AGENT, create_stream_response("Before. ", gate.hold, "After."), stream=True)
    path = f"/v1/tasks/{await api_client.start_task()}/events"
    async with (
        api_client.http.stream("GET", path, headers=get_bearer_headers(create_token("ann"))) as revoked,
        api_client.http.stream("GET", path, headers=get_bearer_headers(create_token("oli", "operator"))) as other,
    ):
        await read_until(revoked_lines := revoked.aiter_lines(), "Before.")
        await api_client.harness.client.revoke_tokens("ann", tenant="acme")
        gate.release()
        assert "After." not in "".join([line async for line in revoked_lines])
        await read_until(other.aiter_lines(), "After.")


async def test_the_database_holds_no_token_or_cookie_and_forget_deletes_sessions_but_not_revocations(start_api_server):
    api_client = await start_api_server(AGENT)
    user = uuid.uuid4().hex
    revoked_token = create_token(user)
    await api_client.harness.client.revoke_tokens(user)
    link_token = create_token(user)
    browser = await api_client.sign_in(link_token)
    database = (await api_client.app.state.backend.get_connections()).database
    stored = await at_rest.dump_database(database)
    assert link_token.split(".")[1] not in stored
    assert browser["Cookie"].partition("=")[2] not in stored

    await api_client.harness.client.forget(user, tenant="acme")

    assert user not in await at_rest.dump_database(database)
    assert await get_status(api_client, browser) == 401
    assert await get_status(api_client, get_bearer_headers(revoked_token)) == 401


async def test_expired_rows_are_deleted_and_a_users_revocation_is_kept(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        session_store = SessionStore(database)
        revocation_store = RevocationStore(database)
        for key, expires in {"expired": time.time() - 86_400, "active": time.time() + 600}.items():
            await session_store.add_session(
                SessionRecord(key=key, user="ann", tenant="acme", tokens="", expires=expires)
            )
            await revocation_store.revoke_credential(key, expires)
        await revocation_store.revoke_user("bob", "acme")
        assert await session_store.get_session("expired") is None

        await session_store.delete_expired()
        await revocation_store.delete_expired()

        assert "expired" not in await at_rest.dump_database(database)
        assert await session_store.get_session("active") is not None
        assert len(await revocation_store.find_revocations(["active", get_user_key("bob", "acme")])) == 2
