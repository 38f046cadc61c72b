import asyncio
import socket
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import uvicorn

from tests.app.mcp.shop import create_shop_server
from tests.support.processes import wait_until


class HttpMcpServer:
    """A server over streamable HTTP, in this process. `refuse` maps a method to the HTTP status that it gets."""

    def __init__(self, server=None):
        self.effects = []
        self.headers = []
        self.refuse = {}
        self.server = server or create_shop_server(self.effects.append)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/mcp"
        self._serving = None

    async def start(self):
        app = self.server.streamable_http_app()

        async def handle_request(scope, receive, send):
            headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
            self.headers.append(headers)
            if not (status := self.refuse.get(headers.get("mcp-method")) or self.refuse.get("*")):
                return await app(scope, receive, send)
            await send({"type": "http.response.start", "status": status})
            return await send({"type": "http.response.body"})

        self._uvicorn = uvicorn.Server(uvicorn.Config(handle_request, log_config=None, timeout_graceful_shutdown=0))
        self._uvicorn.capture_signals = nullcontext
        listener = self._socket or socket.create_server(("127.0.0.1", self._port))
        self._socket = None
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))
        await wait_until(lambda: self._uvicorn.started)
        return self

    async def stop(self):
        if self._serving:
            self._uvicorn.should_exit = True
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
            await self._serving
            self._serving = None


@pytest.fixture
async def serve_mcp():
    servers = []

    async def start(server=None):
        servers.append(await HttpMcpServer(server).start())
        return servers[-1]

    yield start
    for server in servers:
        await server.stop()


@pytest.fixture
async def http_server(serve_mcp):
    return await serve_mcp()


@pytest.fixture
def effects_path(tmp_path):
    (path := tmp_path / "effects").touch()
    return path


@pytest.fixture
def server_command(effects_path):
    return [sys.executable, Path(__file__).with_name("shop.py"), effects_path]
