"""The HTTP server on a port of its own, beside a harness, and tokens for it."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2
import pytest

from perdure.core.utils.concurrency import run_in_background
from perdure.server import token_signing
from perdure.worker import http_server

SECRET = "a secret of the tests, long enough to pass"
AUDIENCE = "perdure-tests"


def create_token(
    user="ann", *roles, tenant="acme", lifetime_seconds=86_400, signing_secret=SECRET, audience=AUDIENCE, **claims
):
    return token_signing.sign_token(
        signing_secret, lifetime_seconds, audience, sub=user, tenant=tenant, roles=list(roles), **claims
    )


class ApiClient:
    """`await api.get(path, token)`. Without a token, the caller is ann of acme."""

    def __init__(self, http, harness=None, app=None):
        self.http = http
        self.harness = harness
        self.app = app
        self.url = str(http.base_url).rstrip("/")

    def get(self, path, by=None, **options):
        return self.http.get(path, headers=get_bearer_headers(by) | options.pop("headers", {}), **options)

    def post(self, path, body=None, by=None, **options):
        return self.http.post(path, json=body, headers=get_bearer_headers(by) | options.pop("headers", {}), **options)

    async def sign_in(self, link_token):
        """Open a sign-in link as a new browser would, and return the headers of that browser's later requests."""
        self.http.cookies.clear()
        response = await self.http.get("/signin", params={"token": link_token})
        self.http.cookies.clear()
        assert response.status_code == 303, response.text
        return get_browser_headers(response)

    async def start_task(self, goal="Go.", by=None, agent="a", **body):
        response = await self.post("/v1/tasks", {"agent": agent, "goal": goal, **body}, by)
        assert response.status_code == 202, response.text
        return response.json()["task_id"]

    async def read_events(self, id, by=None, after=None, until="done"):
        """Connect, read up to an event of this kind, and disconnect. Each event's `cursor` is its id in the stream."""
        events = []
        headers = get_bearer_headers(by) | ({"Last-Event-ID": after} if after else {})
        async with self.http.stream("GET", f"/v1/tasks/{id}/events", headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            fields = {}
            async for line in response.aiter_lines():
                fields |= [line.split(": ", 1)] if ": " in line else []
                if not line and "data" in fields:
                    events.append(json.loads(fields.pop("data")) | {"cursor": fields["id"]})
                    if fields["event"] == until:
                        break
        return events


def get_browser_headers(response):
    """Return the headers that a page's script sends after `response` has set its cookies."""
    cookies = [header.partition(";")[0] for header in response.headers.get_list("Set-Cookie")]
    return {"Cookie": "; ".join(cookie for cookie in cookies if not cookie.endswith('=""')), "X-Perdure-Page": "1"}


def get_bearer_headers(by):
    return {} if by == "" else {"Authorization": f"Bearer {by or create_token()}"}


@asynccontextmanager
async def serve_http(app, socket=None):
    socket = socket or http_server.open_listener("127.0.0.1", 0)
    async with (
        run_in_background(http_server.serve_app(app, socket)),
        httpx2.AsyncClient(base_url=f"http://127.0.0.1:{socket.getsockname()[1]}", timeout=90, trust_env=False) as http,
    ):
        yield http


@pytest.fixture
async def start_api_server(start_harness):
    """`api = await start_api_server(agent, *replies, **settings)`. With `beside=api`, it is another replica."""
    from perdure.server import create_app  # FastAPI is slow to import, and most test processes do not need it

    async with AsyncExitStack() as stack:

        async def start_server(app, *replies, beside=None, socket=None, **settings):
            settings = {"auth_secret": SECRET, "auth_audience": AUDIENCE, "auth_staff_tenant": "staff", **settings}
            harness = beside.harness if beside else await start_harness(app, *replies, **settings)
            server = create_app(app, client=harness.client)
            stack.push_async_callback(server.state.backend.close)
            return ApiClient(await stack.enter_async_context(serve_http(server, socket)), harness, server)

        yield start_server
