"""Serves a Starlette application on the caller's event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import uvicorn
from starlette.applications import Starlette

from perdure.core.errors import PerdureError

# A proxy returns 502 if the server closes an idle connection just as the proxy reuses it, so the proxy must close it
# first. The idle timeout is 60 s for nginx and AWS load balancers, 240 s for Azure's, and 600 s for Google's.
KEEP_ALIVE_SECONDS = 620
_SHUTDOWN_TIMEOUT_SECONDS = 2


def open_listener(host: str, port: int, *, remedy: str = "Choose another --host or --port.") -> socket.socket:
    """Bind a listening socket. On failure, raise a `PerdureError` whose message ends with `remedy`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise PerdureError(f"Cannot listen on {host}:{port}: {cause}. {remedy}") from None


async def serve_app(app: Starlette, listener: socket.socket) -> None:
    """Serve `app` until cancelled, then close `listener`. The access log is off, because a path can contain a token."""
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
    config.timeout_graceful_shutdown = _SHUTDOWN_TIMEOUT_SECONDS
    config.timeout_keep_alive = KEEP_ALIVE_SECONDS
    server = _UvicornServer(config)
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(server_task)
    finally:
        server.should_exit = True
        await asyncio.wait([server_task])
        listener.close()


class _UvicornServer(uvicorn.Server):
    """A server that installs no signal handlers, because the command has its own."""

    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
