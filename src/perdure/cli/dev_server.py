"""The HTTP server of `perdure dev`, which listens on loopback and provides a sign-in link."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from pydantic import SecretStr

from perdure.app.app import App
from perdure.cli.servers import TemporalConnection
from perdure.core.utils import lazy
from perdure.core.utils.concurrency import run_in_background
from perdure.core.utils.filesystem import create_home_subdirectory, explain_write_errors
from perdure.server import token_signing
from perdure.server.access import OPERATOR_ROLE
from perdure.services.local_servers.processes import LOOPBACK_HOST, is_port_free
from perdure.worker import http_server

if TYPE_CHECKING:
    from perdure.server import app as server
else:
    server = lazy.import_lazily("perdure.server.app")

_DEFAULT_PORT = 8000
_SIGN_IN_LINK_TTL_SECONDS = 7 * 86_400


@asynccontextmanager
async def serve_dev_http(app: App, servers: TemporalConnection, port: int | None) -> AsyncIterator[str]:
    """Serve the HTTP API and yield the inbox URL. Sets defaults for unset server settings, which the worker shares."""
    settings = servers.client.settings
    port = port or (_DEFAULT_PORT if is_port_free(_DEFAULT_PORT) else 0)
    with http_server.open_listener(LOOPBACK_HOST, port, remedy="Choose another --http-port.") as listener:
        settings.server_url = settings.server_url or f"http://{LOOPBACK_HOST}:{listener.getsockname()[1]}"
        settings.temporal_ui_url = settings.temporal_ui_url or servers.ui_url
        if not (settings.auth_secret or settings.auth_issuer):
            settings.auth_secret = SecretStr(token_signing.get_development_secret(settings, create=True) or "")
        if not settings.auth_issuer:
            settings.auth_staff_tenant = settings.auth_staff_tenant or token_signing.DEV_TENANT
        with explain_write_errors((url_file := token_signing.get_development_url_file(settings)).parent):
            create_home_subdirectory(url_file.parent)
            url_file.write_text(settings.server_url)
        http_app = server.create_app(app, client=servers.client)
        inbox_url = settings.server_url
        if key := token_signing.get_configured_secret(settings):
            claims = {
                "sub": "you",
                "tenant": settings.auth_staff_tenant or token_signing.DEV_TENANT,
                "roles": [OPERATOR_ROLE],
            }
            token = token_signing.sign_token(key, _SIGN_IN_LINK_TTL_SECONDS, settings.auth_audience, **claims)
            inbox_url += f"/signin?token={token}"
        try:
            async with run_in_background(http_server.serve_app(http_app, listener)):
                yield inbox_url
        finally:
            await http_app.state.backend.close()
