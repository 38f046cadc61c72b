"""`perdure codec`."""

import asyncio
import re
from contextlib import suppress

from perdure.cli import event_loop
from perdure.cli.options import Port, StringList
from perdure.cli.render.terminal import print_line
from perdure.core.encryption.keys import KeyRing
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.services.local_servers.temporal import DEFAULT_UI_PORT
from perdure.worker import codec_server, http_server

_MIN_TOKEN_LENGTH = 16


def serve_codec(*, host: str = "127.0.0.1", port: Port = 8081, origin: StringList = None) -> None:
    """Decrypt payloads for Temporal's Web UI and CLI, for callers that have PERDURE_CODEC_TOKEN, until Ctrl-C.

    Args:
        host: The address to listen on.
        port: The port to listen on.
        origin: Where browsers open the Web UI, such as https://temporal.example.com. Repeat it for more. By default,
            port 8233 of this machine.
    """
    origins = [origin_url.rstrip("/").lower() for origin_url in origin or ()]
    for origin_url in origins:
        if not re.fullmatch(r"https?://[^/\s*]+", origin_url):
            raise PerdureError(
                f"--origin takes a scheme and a host, such as https://example.com:8233, not {origin_url!r}."
            )
    event_loop.run_command(run_codec_server(host, port or 8081, origins), print_logs=True)


async def run_codec_server(host: str, port: int, origins: list[str]) -> None:
    """Validate the keys and the token, and serve the codec endpoint until cancelled."""
    settings = Settings.load()
    if not (key_ring := KeyRing.from_settings(settings)):
        raise PerdureError("PERDURE_ENCRYPTION_KEYS is not set. Give this command the same keys as the workers.")
    token = settings.codec_token.get_secret_value() if settings.codec_token else ""
    if not re.fullmatch(rf"[\w-]{{{_MIN_TOKEN_LENGTH},}}", token, re.ASCII):
        raise PerdureError(
            f"PERDURE_CODEC_TOKEN must be set, to {_MIN_TOKEN_LENGTH} or more letters, digits, - or _. "
            "Make one with `perdure keys new`."
        )
    if token in str(settings.encryption_keys and settings.encryption_keys.get_secret_value()):
        raise PerdureError("PERDURE_CODEC_TOKEN is one of the keys, which callers must not learn. Make another.")
    origins = origins or codec_server.get_local_origins(DEFAULT_UI_PORT)
    listener = http_server.open_listener(host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print_line(("Web UI  ", "bold"), f"at {' or '.join(origins)}: set the codec server to {url}/TOKEN")
    print_line(("CLI     ", "bold"), f'--codec-endpoint {url} --codec-auth "Bearer $PERDURE_CODEC_TOKEN"')
    with suppress(asyncio.CancelledError):
        await http_server.serve_app(codec_server.create_codec_app(key_ring, token, origins), listener)
