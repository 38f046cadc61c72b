"""Sessions with a scripted OpenID provider, which has short tokens, rotating refresh tokens and organizations."""

import asyncio
import secrets
import time
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from perdure import Agent, tool
from perdure.server import authentication
from perdure.testing import call
from tests.support.api_server import AUDIENCE, get_browser_headers, serve_http

AGENT = Agent("a", public=True)


class ScriptedProvider:
    def __init__(self):
        self.issuer = None
        self.claims = {"sub": "kim", "org_id": "org_acme", "roles": ["operator"]}
        self.token_seconds = 300
        self.failure_status = None
        self.refresh_tokens = set()
        self.refresh_count = 0
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.app = Starlette(
            routes=[
                Route("/.well-known/openid-configuration", self._get_configuration),
                Route("/jwks", self._get_keys),
                Route("/token", self._issue_tokens, methods=["POST"]),
                Route("/revoke", self._revoke_token, methods=["POST"]),
            ]
        )

    def sign_token(self, **claims):
        standard = {"iss": self.issuer, "aud": AUDIENCE, "iat": int(time.time()), "jti": secrets.token_hex()}
        return jwt.encode(
            standard | {"exp": time.time() + self.token_seconds} | self.claims | claims,
            jwt.Key.load(self._key, "ES256"),
        )

    async def _get_configuration(self, request):
        paths = {"jwks_uri": "jwks", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        paths["revocation_endpoint"] = "revoke"
        return JSONResponse({name: f"{self.issuer}/{path}" for name, path in paths.items()})

    async def _get_keys(self, request):
        return JSONResponse({"keys": [jwt.algorithms.ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)]})

    async def _issue_tokens(self, request):
        form = await request.form()
        if self.failure_status:
            return JSONResponse({"error": "temporarily_unavailable"}, self.failure_status)
        if form["client_id"] != "pages":
            return JSONResponse({"error": "invalid_client"}, 401)
        if form["grant_type"] == "refresh_token":
            if form["refresh_token"] not in self.refresh_tokens:
                self.refresh_tokens.clear()  # reuse of a rotated token revokes all refresh tokens
                return JSONResponse({"error": "invalid_grant"}, 400)
            self.refresh_tokens.remove(form["refresh_token"])
            self.refresh_count += 1
        self.refresh_tokens.add(refresh_token := secrets.token_hex())
        return JSONResponse({"access_token": self.sign_token(), "refresh_token": refresh_token})

    async def _revoke_token(self, request):
        self.refresh_tokens.discard((await request.form())["token"])
        return JSONResponse({})


@pytest.fixture
async def provider():
    provider = ScriptedProvider()
    async with serve_http(provider.app) as http:
        provider.issuer = str(http.base_url).rstrip("/")
        yield provider


@pytest.fixture
def start_server(start_api_server, provider):
    defaults = {"auth_issuer": provider.issuer, "auth_client_id": "pages", "auth_claims": '{"tenant": "org_id"}'}
    return lambda agent=AGENT, *replies, **settings: start_api_server(agent, *replies, **defaults | settings)


async def get_authorization_parameters(api_client, path="/signin"):
    while path.startswith("/"):
        path = (await api_client.http.get(path)).headers["Location"]
    return dict(parse_qsl(urlsplit(path).query))


async def finish_sign_in(api_client):
    state = (await get_authorization_parameters(api_client))["state"]
    return await api_client.http.get("/signin/callback", params={"state": state, "code": "any"})


async def start_expiring_session(api_client, provider):
    """Sign in with an access token that is due to be refreshed. The provider's later tokens are not."""
    provider.token_seconds = 60
    browser = get_browser_headers(await finish_sign_in(api_client))
    provider.token_seconds = 3600
    api_client.http.cookies.clear()
    return browser


@pytest.fixture(autouse=True)
def _refresh_a_minute_early(monkeypatch):
    monkeypatch.setattr(authentication, "_REFRESH_MARGIN_SECONDS", 60)


async def get_status(api_client, browser, path="/v1/agents"):
    return (await api_client.http.get(path, headers=browser)).status_code


async def test_concurrent_requests_on_two_replicas_refresh_once(start_server, start_api_server, provider, database_url):
    api_client = await start_server(database_url=database_url)
    replica = await start_api_server(AGENT, beside=api_client)
    browser = await start_expiring_session(api_client, provider)
    statuses = await asyncio.gather(*(get_status(server, browser) for server in [api_client, replica] * 5))
    assert statuses == [200] * 10
    assert provider.refresh_count == 1


async def test_a_refresh_applies_the_users_current_roles(start_server, provider):
    api_client = await start_server()
    browser = await start_expiring_session(api_client, provider)
    provider.claims["roles"] = []
    assert await get_status(api_client, browser, "/v1/usage") == 404


async def test_a_session_ends_when_the_provider_refuses_to_refresh_it(start_server, provider):
    api_client = await start_server()
    browser = await start_expiring_session(api_client, provider)
    provider.refresh_tokens.clear()
    assert await get_status(api_client, browser) == 401


async def test_a_session_ends_when_a_refresh_changes_its_tenant(start_server, provider):
    api_client = await start_server()
    browser = await start_expiring_session(api_client, provider)
    provider.claims["org_id"] = "org_zeta"
    assert await get_status(api_client, browser) == 401


@pytest.mark.parametrize("status", [429, 503])
async def test_a_session_survives_an_outage_of_the_provider(start_server, provider, status):
    api_client = await start_server()
    browser = await start_expiring_session(api_client, provider)
    provider.failure_status = status
    assert await get_status(api_client, browser) == 503
    provider.failure_status = None
    assert await get_status(api_client, browser) == 200


async def test_a_refresh_does_not_evade_a_revocation(start_server, provider, monkeypatch):
    async def keep_sessions(*_):
        """Simulate a session that is inserted while the revocation runs."""
        return {}

    monkeypatch.setattr("perdure.store.sessions.SessionStore.list_for_user", keep_sessions)
    api_client = await start_server()
    browser = await start_expiring_session(api_client, provider)
    await api_client.harness.client.revoke_tokens("kim")
    assert await get_status(api_client, browser) == 401


async def test_signing_out_revokes_the_refresh_token_and_the_next_sign_in_asks_for_credentials(start_server, provider):
    api_client = await start_server()
    assert "prompt" not in await get_authorization_parameters(api_client)
    await finish_sign_in(api_client)
    await api_client.http.post("/signout", headers={"X-Perdure-Page": "1"})
    assert provider.refresh_tokens == set()
    parameters = await get_authorization_parameters(api_client)
    assert parameters["prompt"] == "login"
    assert "organization" not in parameters
    await finish_sign_in(api_client)
    assert "prompt" not in await get_authorization_parameters(api_client)


@pytest.mark.parametrize("action", ["sign out", "revoke"])
async def test_a_page_that_reloads_with_its_ended_session_is_asked_for_credentials(start_server, action):
    api_client = await start_server()
    browser = get_browser_headers(await finish_sign_in(api_client))
    if action == "sign out":
        await api_client.http.post("/signout", headers=browser)
    else:
        await api_client.harness.client.revoke_tokens("kim")
    api_client.http.cookies.clear()
    response = await api_client.http.get("/signin", headers={"Cookie": browser["Cookie"]})
    assert "prompt=login" in response.headers["Location"]


async def test_the_organization_comes_from_the_url_or_the_previous_session(start_server):
    api_client = await start_server()
    assert "organization" not in await get_authorization_parameters(api_client)
    invited = await get_authorization_parameters(
        api_client, "/signin?invitation=i1&organization=org_zeta&organization_name=z"
    )
    assert invited["organization"] == "org_zeta"
    assert invited["invitation"] == "i1"
    assert (await get_authorization_parameters(api_client, "/inbox?organization=org_beta"))[
        "organization"
    ] == "org_beta"
    assert (await api_client.http.get("/signin", params={"organization": "a&prompt=none"})).status_code == 422
    await finish_sign_in(api_client)
    assert (await get_authorization_parameters(api_client))["organization"] == "org_acme"


async def test_a_configured_organization_is_requested_and_required(start_server, provider):
    api_client = await start_server(auth_organization="org_acme", auth_claims='{"tenant": {"value": "acme"}}')
    assert (await get_authorization_parameters(api_client, "/signin?organization=org_zeta"))[
        "organization"
    ] == "org_acme"
    assert (await finish_sign_in(api_client)).status_code == 303
    for organization in ("org_zeta", None):
        assert (await api_client.get("/v1/agents", provider.sign_token(org_id=organization))).status_code == 401


async def test_abandoned_sign_ins_keep_headers_within_the_limits_of_a_proxy(start_server):
    api_client = await start_server()
    for length in (300, 1000, 6000) * 10:
        for path in (f"/runs?user={'/' * length}", f"/signin?next=/runs?user={'/' * length}"):
            response = await api_client.http.get(path)
            assert sum(len(name) + len(value) + 4 for name, value in response.headers.raw) < 4000
            assert len(response.request.headers.get("Cookie", "")) < 8000
    assert (await finish_sign_in(api_client)).status_code == 303


async def test_a_providers_machine_tokens_cannot_approve_as_operators(start_server, provider):
    pay = tool(lambda: "paid", name="pay", approval=True)
    api_client = await start_server(Agent("a", tools=[pay]), call("pay"), "Paid.")
    task = await api_client.harness.start("Pay.", tenant="org_acme", user="ann")
    [pending] = await api_client.harness.pending(task)
    okta_machine = provider.sign_token(sub="0oa1", cid="0oa1")
    auth0_agent = provider.sign_token(sub="agt_1", sub_profile="ai_agent")
    vote = {"id": pending.id, "decision": "approve"}
    responses = [
        await api_client.post(f"/v1/tasks/{task.id}/respond", vote, voter_token)
        for voter_token in (okta_machine, auth0_agent, provider.sign_token())
    ]
    assert [response.status_code for response in responses] == [403, 403, 200]
