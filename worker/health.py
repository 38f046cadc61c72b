"""Serves a worker's health probes and metrics. They run on the worker's event loop, so a blocked loop fails them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from perdure.core.settings import Settings
from perdure.core.utils.concurrency import run_in_background
from perdure.runtime.tool_isolation import ToolThreadPool
from perdure.worker.http_server import open_listener, serve_app


@dataclass
class Health:
    """The state that the probes report. The worker updates it as it starts and drains."""

    state: str = "starting"
    is_database_available: Callable[[], bool] = lambda: False
    threads: ToolThreadPool | None = None
    render_metrics: Callable[[], Awaitable[bytes]] | None = None

    async def handle_request(self, request: Request) -> Response:
        """Serve a probe or the metrics. The metrics remain available while the worker drains."""
        if request.url.path == "/metrics" and self.render_metrics:
            return Response(await self.render_metrics(), media_type="text/plain; version=0.0.4")
        status, body = self.get_probe_response(request.url.path)
        return JSONResponse(body, status)

    def get_probe_response(self, path: str) -> tuple[HTTPStatus, dict[str, object]]:
        """Return the HTTP status and JSON body for `path`.

        `/health` ignores the database, because restarting a worker during an outage would lose its unrecorded results.
        """
        is_running = self.state == "running"
        has_database = self.is_database_available()
        has_blocked_tool = self.threads is not None and self.threads.has_blocked_tool
        is_ok_by_path = {
            "/health": is_running,
            "/ready": is_running and has_database and not has_blocked_tool,
            "/metrics": self.render_metrics is not None,
        }
        if path not in is_ok_by_path:
            return HTTPStatus.NOT_FOUND, {"paths": list(is_ok_by_path)}

        body: dict[str, object] = {"state": self.state, "database": has_database}
        if self.threads and self.threads.stuck_counts:
            body["stuck_threads"] = self.threads.stuck_counts
        return HTTPStatus.OK if is_ok_by_path[path] else HTTPStatus.SERVICE_UNAVAILABLE, body


@asynccontextmanager
async def serve_health(settings: Settings) -> AsyncIterator[Health]:
    """Yield a new `Health`, and serve it over HTTP during the block if `settings.health_port` is set."""
    health = Health()
    if settings.health_port is None:
        yield health
        return
    app = Starlette(routes=[Route("/{path:path}", health.handle_request)])
    remedy = "Set PERDURE_HEALTH_PORT to a free port, and PERDURE_HEALTH_HOST to an address of this machine."
    with open_listener(settings.health_host, settings.health_port, remedy=remedy) as listener:
        async with run_in_background(serve_app(app, listener)):
            yield health
