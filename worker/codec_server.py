"""The codec endpoint, through which Temporal's Web UI and CLI decrypt and encrypt payloads."""

import hmac
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import tenacity
from google.protobuf import json_format
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from temporalio.api.common.v1 import Payloads

from perdure.core.encryption.codec import EncryptionCodec
from perdure.core.encryption.keys import DecryptionError, KeyRing
from perdure.core.errors import PerdureError
from perdure.core.utils.concurrency import run_in_background
from perdure.worker.http_server import open_listener, serve_app

_MAX_REQUEST_BYTES = 16 * 2**20  # Temporal's maximum request size, plus the overhead of base64.
_BIND_RETRY_SECONDS = 1


def create_codec_app(key_ring: KeyRing, token: str, origins: Sequence[str]) -> Starlette:
    """Create the endpoint. Callers send `token` as `Authorization: Bearer`, or as the first segment of the path.

    The Web UI must use the path, because it sends that header only over HTTPS, and only with its user's login token.
    """
    codec = EncryptionCodec(key_ring)

    async def convert_payloads(request: Request) -> Response:
        if not _is_authorized(request, token):
            message = "Send PERDURE_CODEC_TOKEN as `Authorization: Bearer TOKEN`, or use the endpoint /TOKEN."
            return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})

        body = await _read_body(request)
        if body is None:
            return PlainTextResponse(f"A request can have {_MAX_REQUEST_BYTES:,} bytes. Send fewer payloads.", 413)
        try:
            input_payloads = json_format.Parse(body, Payloads(), ignore_unknown_fields=True).payloads
        except json_format.ParseError, ValueError:
            return PlainTextResponse('The body must be {"payloads": [{"metadata": …, "data": …}]}, in base64.', 400)

        convert = codec.encode if request.url.path.endswith("/encode") else codec.decode
        try:
            output_payloads = await convert(input_payloads)
        except DecryptionError as error:
            return PlainTextResponse(str(error), 422)
        response_body = {"payloads": [json_format.MessageToDict(payload) for payload in output_payloads]}
        return JSONResponse(response_body, headers={"Cache-Control": "no-store"})

    paths = ("/encode", "/decode", "/{token}/encode", "/{token}/decode")
    cors_middleware = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["POST"],
        allow_headers=["content-type", "x-namespace", "authorization", "authorization-extras"],
        allow_credentials=True,
        allow_private_network=True,
    )
    routes = [Route(path, convert_payloads, methods=["POST"]) for path in paths]
    return Starlette(routes=routes, middleware=[cors_middleware])


def get_local_origins(ui_port: int) -> list[str]:
    """Return the CORS origins of a Web UI that runs on this machine."""
    return [f"http://{host}:{ui_port}" for host in ("127.0.0.1", "localhost")]


@asynccontextmanager
async def serve_on_shared_port(app: Starlette, host: str, port: int) -> AsyncIterator[None]:
    """Serve `app` during the block. If another command is serving the port, take over when that command exits."""

    @tenacity.retry(retry=tenacity.retry_if_exception_type(PerdureError), wait=tenacity.wait_fixed(_BIND_RETRY_SECONDS))
    async def bind_and_serve() -> None:
        await serve_app(app, open_listener(host, port))

    async with run_in_background(bind_and_serve()):
        yield


def _is_authorized(request: Request, token: str) -> bool:
    path_token = request.path_params.get("token", "")
    bearer_token = request.headers.get("authorization", "").rpartition(" ")[2]
    return any(hmac.compare_digest(candidate.encode(), token.encode()) for candidate in (path_token, bearer_token))


async def _read_body(request: Request) -> bytes | None:
    """Return the request body, or None as soon as it exceeds `_MAX_REQUEST_BYTES`."""
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_REQUEST_BYTES:
                return None
    return bytes(body)
