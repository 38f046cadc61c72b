"""`create_app`, which assembles the routers, the middleware and the error handlers."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from perdure.app.agent import Agent
from perdure.app.app import App
from perdure.app.loading.loader import load_app
from perdure.client.client import Client
from perdure.core.settings import Settings
from perdure.server import api, pages, signin
from perdure.server.authentication import Authenticator
from perdure.server.backend import Backend
from perdure.server.errors import HANDLED_ERRORS, to_http_error
from perdure.server.middleware import SecurityMiddleware, build_error_response, is_api_request
from perdure.server.rendering import render_error_page
from perdure.server.streams import StreamRegistry
from perdure.server.token_signing import split_commas


def create_app(
    app: Agent | Iterable[Agent] | str | Path | App, *, client: Client | None = None, settings: Settings | None = None
) -> FastAPI:
    """Create the HTTP API and the web pages for an app's public agents.

    Args:
        app: An agent, several agents, or the path or module name of an app.
        client: The client whose Temporal connection the server uses. By default, the server connects on its first
            request, as `Client.connect()` does.
        settings: The server's settings. The default is the client's settings, or else those from the environment.

    Returns:
        An ASGI app, which you can serve directly or mount in your own app.

    Raises:
        PerdureError: If the app is invalid, or authentication is not configured.
    """
    if settings is None:
        settings = client.settings if client else Settings.load()
    backend = Backend(_resolve_app(app), settings, client)
    authenticator = Authenticator(backend)

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await backend.close()

    # FastAPI's documentation pages are disabled, because they load scripts from another site.
    server = FastAPI(
        title="Perdure",
        version=version("perdure"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=run_lifespan,
    )
    server.state.backend = backend
    server.state.authenticator = authenticator
    server.state.stream_registry = StreamRegistry(settings.streams_per_caller)

    server.include_router(api.router)
    server.include_router(signin.router, include_in_schema=False)
    server.include_router(pages.router, include_in_schema=False)
    for error_class in HANDLED_ERRORS:
        server.add_exception_handler(error_class, _handle_error)

    server.add_middleware(SecurityMiddleware, authenticator=authenticator)
    if cors_origins := split_commas(settings.cors_origins):
        server.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in cors_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", "Last-Event-ID"],
            expose_headers=["Retry-After"],
        )
    return server


def _resolve_app(source: Agent | Iterable[Agent] | str | Path | App) -> App:
    if isinstance(source, str | Path | App):
        return load_app(source)
    return App([source] if isinstance(source, Agent) else source)


async def _handle_error(request: Request, error: Exception) -> Response:
    """Respond with JSON on an API route, and with an HTML page elsewhere."""
    http_error = to_http_error(error)
    return build_error_response(http_error) if is_api_request(request) else render_error_page(request, http_error)
