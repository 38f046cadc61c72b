"""`perdure serve`, `perdure token` and `perdure revoke`."""

import asyncio
import gc
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from perdure.cli import event_loop
from perdure.cli.options import Flag, Port, StringList, parse_json_option
from perdure.cli.render.terminal import print_line
from perdure.client import connection
from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.logging import log
from perdure.core.payloads.contract import check_name
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.core.utils.clock import parse_duration
from perdure.server import token_signing
from perdure.store.database import Database
from perdure.store.sessions import RevocationStore
from perdure.worker import http_server

if TYPE_CHECKING:
    from perdure.server import app as server
else:
    server = lazy.import_lazily("perdure.server.app")

if sys.platform != "win32":
    import resource

DEFAULT_PORT = 8000
_OPEN_FILE_LIMIT = 65_536


def serve_api(
    app: str, /, *, host: str = "127.0.0.1", port: Port = DEFAULT_PORT, task_queue: str | None = None
) -> None:
    """Serve the HTTP API and its pages for an app's public agents. Workers run the tasks.

    Args:
        app: A file or module with agents.
        host: The address to listen on.
        port: The port to listen on.
        task_queue: The queue to start tasks on; by default PERDURE_TASK_QUEUE, or perdure.
    """
    event_loop.run_command(_serve_api(app, host, port or DEFAULT_PORT, task_queue), print_logs=True)


def create_token(
    *,
    user: str,
    tenant: str | None = None,
    role: StringList = None,
    permission: StringList = None,
    context: str | None = None,
    expires: str = "12h",
    machine: Flag = False,
    link: Flag = False,
) -> None:
    """Print a token for the HTTP API, signed with PERDURE_AUTH_SECRET or the secret of `perdure dev`.

    Args:
        user: Whose token it is.
        tenant: Their tenant. With the secret of `perdure dev`, it is dev by default.
        role: A role that they hold, such as operator. Repeat it for more.
        permission: A permission that their tasks get. Repeat it for more.
        context: A JSON object that their tasks get as ctx.context.
        expires: How long it lasts, such as 15m, 12h or 30d.
        machine: It is for a program, so it counts for no approval that needs a person.
        link: Print a link that signs them in to the pages instead.
    """
    settings = Settings.load()
    if not (key := token_signing.get_configured_secret(settings)):
        key = token_signing.get_development_secret(settings, create=False)
        tenant = tenant or token_signing.DEV_TENANT
    if not key:
        raise PerdureError("There is no secret to sign with. Set PERDURE_AUTH_SECRET, or run `perdure dev` here first.")
    if not tenant:
        raise PerdureError("A token needs a tenant. Give --tenant.")
    if not (lifetime := parse_duration(expires)):
        raise PerdureError(f"--expires takes a duration such as 15m, 12h or 30d, not {expires!r}.")
    for field_name, name in (("user", user), ("tenant", tenant), *(("role", role_name) for role_name in role or ())):
        check_name(field_name, name)
    claims = {"sub": user, "tenant": tenant, "roles": role, "permissions": permission, "machine": machine}
    signed_token = token_signing.sign_token(
        key, lifetime.total_seconds(), settings.auth_audience, context=parse_json_option("--context", context), **claims
    )
    print(f"{_get_server_url(settings)}/signin?token={signed_token}" if link else signed_token)


def revoke_tokens(user: str, /, *, tenant: str | None = None) -> None:
    """Revoke every token, link and session that a user has, on all servers. Tokens that are issued later are valid.

    Args:
        user: The user, as tasks and votes name them.
        tenant: Only in this tenant. Without it, in every tenant.
    """
    event_loop.run_command(_revoke_tokens(user, tenant))


async def _revoke_tokens(user: str, tenant: str | None) -> None:
    async with Database.open_existing(Settings.load()) as database:
        session_count = await RevocationStore(database).revoke_user(user, tenant)
    scope = "every tenant" if tenant is None else f"the tenant {tenant!r}"
    print_line(f"Revoked the tokens of {user!r} in {scope}. Sessions ended: {session_count:,}.")


def _get_server_url(settings: Settings) -> str:
    if settings.server_url:
        return settings.server_url
    url_file = token_signing.get_development_url_file(settings)
    return url_file.read_text() if url_file.exists() else f"http://127.0.0.1:{DEFAULT_PORT}"


async def _serve_api(source: str, host: str, port: int, queue: str | None) -> None:
    settings = Settings.load()
    settings.task_queue = queue or settings.task_queue
    app = server.create_app(source, settings=settings)
    connection.require_shared_database(settings)
    backend = app.state.backend
    if sys.platform != "win32":  # each stream holds a socket, and many shells allow only 1,024 open files
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit))
    try:
        connections = await backend.get_connections()  # so that a wrong address stops it now
        await _check_file_store(connections.database)
        with http_server.open_listener(host, port) as listener, suppress(asyncio.CancelledError):
            gc.freeze()
            log.info("server running", host=host, port=port, agents=list(backend.agents))
            if not backend.agents:
                print_line("No agent has public=True, so no task can be started through this server.", stderr=True)
            await http_server.serve_app(app, listener)
    finally:
        await backend.close()


async def _check_file_store(database: Database) -> None:
    """Raise for a missing permission. An outage affects only the routes for files, so the server starts anyway."""
    try:
        if database.object_store:
            await database.object_store.check_access()
    except UnavailableError as error:
        log.warning("could not check the file store", error=str(error))
