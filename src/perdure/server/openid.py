"""The client for an OpenID provider: discovery, signing keys, and the authorization code flow through Authlib.

Authlib's Starlette integration is not used. It keeps the flow's state in a Starlette session and verifies ID tokens,
whereas this server needs no session secret and verifies access tokens.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
import jwt
from authlib.integrations.httpx_client import AsyncOAuth2Client, OAuthError
from authlib.oauth2 import OAuth2Client
from pydantic import BaseModel, SecretStr

from perdure.core.logging import log
from perdure.core.utils.text import describe_error
from perdure.server.errors import HttpError, create_unavailable_error

_KEY_CACHE_SECONDS = 300  # a key that the provider has withdrawn stops working within this time
_MIN_REFRESH_INTERVAL_SECONDS = 1  # limits the requests that tokens with unknown key ids can cause
_TIMEOUT_SECONDS = 5
_SERVICE_NAME = "The identity provider"


class TokenPair(BaseModel):
    """The tokens of a session."""

    access_token: str
    refresh_token: str | None = None


class OpenIdProvider:
    """An OpenID provider. Its methods raise an `HttpError` with status 503 if it is unavailable."""

    def __init__(self, issuer: str, client_id: str | None, client_secret: SecretStr | None) -> None:
        self.issuer = issuer
        self._client_id = client_id or ""
        self._client_secret = client_secret.get_secret_value() if client_secret else None

        self._metadata: dict[str, Any] = {}  # the discovery document
        self._signing_keys: list[jwt.PyJWK] = []
        self._refreshed_at = -math.inf
        self._refresh_lock = asyncio.Lock()
        self._is_unavailable = False

    async def get_signing_key(self, key_id: str | None) -> jwt.PyJWK | None:
        """Return the key with `key_id`, or None. An unknown id causes a refresh, because the keys may have rotated."""
        is_stale = time.monotonic() - self._refreshed_at > _KEY_CACHE_SECONDS
        if not self._find_cached_key(key_id) or (is_stale and not self._refresh_lock.locked()):
            await self._refresh_metadata()

        key = self._find_cached_key(key_id)
        if not key and self._is_unavailable:
            raise create_unavailable_error(_SERVICE_NAME)
        return key

    async def get_endpoint_url(self, name: str) -> str:
        """Return the URL that the discovery document lists under `name`, such as `token_endpoint`."""
        if not self._metadata:
            await self._refresh_metadata()
        if name not in self._metadata:
            raise create_unavailable_error(_SERVICE_NAME)
        return str(self._metadata[name])

    async def build_authorization_url(self, state: str, code_verifier: str, **parameters: str) -> str:
        """Return the URL that starts the authorization code flow with PKCE. Empty `parameters` are omitted."""
        endpoint_url = await self.get_endpoint_url("authorization_endpoint")
        client: OAuth2Client[Any, Any] = OAuth2Client(None, self._client_id, code_challenge_method="S256")
        query = {name: value for name, value in parameters.items() if value}
        url, _ = client.create_authorization_url(endpoint_url, state, code_verifier, **query)
        return url

    async def exchange_code(self, code: str, code_verifier: str, redirect_uri: str) -> TokenPair:
        """Exchange an authorization code for tokens.

        Raises:
            HttpError: 401 if the provider rejects the code.
        """
        token_url = await self.get_endpoint_url("token_endpoint")
        async with self._open_oauth_client() as client:
            token_response = await client.fetch_token(
                token_url,
                grant_type="authorization_code",
                code=code,
                code_verifier=code_verifier,
                redirect_uri=redirect_uri,
            )
            return TokenPair.model_validate(token_response)

    async def refresh_tokens(self, refresh_token: str) -> TokenPair:
        """Exchange a refresh token for new tokens.

        Raises:
            HttpError: 401 if the provider rejects the refresh token.
        """
        token_url = await self.get_endpoint_url("token_endpoint")
        async with self._open_oauth_client() as client:
            return TokenPair.model_validate(await client.refresh_token(token_url, refresh_token))

    async def revoke_refresh_token(self, refresh_token: str) -> None:
        """Revoke the token (RFC 7009) if the provider can. Its only copy has been deleted, so a failure is ignored."""
        with suppress(HttpError):
            revocation_url = await self.get_endpoint_url("revocation_endpoint")
            async with self._open_oauth_client() as client:
                await client.revoke_token(revocation_url, refresh_token, token_type_hint="refresh_token")

    @asynccontextmanager
    async def _open_oauth_client(self) -> AsyncIterator[AsyncOAuth2Client]:
        """Yield a client with the app's credentials, and convert its errors to `HttpError`.

        An Authlib client stores the last token that it received, so it must not be shared between users.
        """
        auth_method = self._select_auth_method()
        try:
            async with AsyncOAuth2Client(
                self._client_id,
                self._client_secret,
                token_endpoint_auth_method=auth_method,
                revocation_endpoint_auth_method=auth_method,
                timeout=_TIMEOUT_SECONDS,
                event_hooks={"response": [_raise_if_rate_limited]},
            ) as client:
                yield client
        except OAuthError as error:
            raise HttpError(401, f"The identity provider refused the sign-in: {error.error}.") from None
        except httpx2.HTTPError, ValueError, TypeError:  # a network error, a 5xx, or a malformed response
            raise create_unavailable_error(_SERVICE_NAME) from None

    def _select_auth_method(self) -> str:
        if not self._client_secret:
            return "none"
        supported_methods = self._metadata.get("token_endpoint_auth_methods_supported", ["client_secret_basic"])
        return "client_secret_basic" if "client_secret_basic" in supported_methods else "client_secret_post"

    def _find_cached_key(self, key_id: str | None) -> jwt.PyJWK | None:
        if key_id is None and len(self._signing_keys) == 1:
            return self._signing_keys[0]
        return next((key for key in self._signing_keys if key.key_id == key_id), None)

    async def _refresh_metadata(self) -> None:
        """Fetch the discovery document and the keys. On failure, keep the cached ones."""
        requested_at = time.monotonic()
        async with self._refresh_lock:
            if self._refreshed_at >= requested_at:  # a concurrent request has refreshed them
                return
            await asyncio.sleep(max(0, self._refreshed_at + _MIN_REFRESH_INTERVAL_SECONDS - time.monotonic()))
            self._refreshed_at = time.monotonic()
            try:
                self._metadata, self._signing_keys = await _fetch_metadata(self.issuer)
                self._is_unavailable = False
            except (httpx2.HTTPError, jwt.PyJWTError, ValueError, LookupError, TypeError) as error:
                cause = describe_error(error)
                log.warning("could not read the identity provider's keys", issuer=self.issuer, error=cause)
                self._is_unavailable = True


async def _fetch_metadata(issuer: str) -> tuple[dict[str, Any], list[jwt.PyJWK]]:
    """Return the discovery document of `issuer`, and its signing keys."""
    async with httpx2.AsyncClient(timeout=_TIMEOUT_SECONDS) as http_client:
        discovery_response = await http_client.get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        metadata = discovery_response.raise_for_status().json()
        jwks_response = await http_client.get(metadata["jwks_uri"])
    key_set = jwt.PyJWKSet.from_dict(jwks_response.raise_for_status().json())
    return metadata, [key for key in key_set.keys if key.public_key_use in (None, "sig")]


async def _raise_if_rate_limited(response: httpx2.Response) -> None:
    """Treat a 429 as an outage. Authlib would report its `error` field as a rejection, which would end the session."""
    if response.status_code == 429:
        response.raise_for_status()
