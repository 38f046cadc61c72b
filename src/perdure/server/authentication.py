"""Authentication of a request by its bearer token or its session cookie, and the lifecycle of sessions.

A session's cookie is a random encryption key. The database stores a hash of that key, and the session's tokens
encrypted with it. So neither the browser nor a reader of the database has a usable token.
"""

import asyncio
import time
from dataclasses import replace

from cryptography.fernet import Fernet
from starlette.requests import HTTPConnection

from perdure.core.utils.text import compute_digest
from perdure.server.access import Caller
from perdure.server.backend import Backend
from perdure.server.errors import HttpError
from perdure.server.openid import TokenPair
from perdure.server.tokens import get_token_key, read_unverified_claims
from perdure.store.sessions import SessionRecord

REFRESHED_SESSION_SECONDS = 12 * 3600
_REFRESH_MARGIN_SECONDS = 5  # an access token is refreshed this long before it expires
_REFRESH_LOCK_SECONDS = 30  # exceeds the timeouts of the requests that a refresh makes
_REFRESH_POLL_SECONDS = 0.1


class _SessionTokens(TokenPair):
    # The `iat` of the session's first token. Revocations are compared with this, so that a refresh cannot evade one.
    issued_at: float | None


class SessionEndedError(HttpError):
    """The cookie's session does not exist, has expired, or can no longer be refreshed."""

    def __init__(self) -> None:
        super().__init__(401, "The session has ended. Sign in again.")


class Authenticator:
    """Resolves credentials to a `Caller`. Invalid or revoked credentials raise an `HttpError` with status 401."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._token_verifier = backend.token_verifier

    async def authenticate_token(self, token: str) -> Caller:
        """Verify a bearer token, and check that it has not been revoked."""
        caller = await self._token_verifier.verify_token(token)
        await self._check_not_revoked(caller)
        return caller

    async def authenticate_session(self, cookie: str) -> Caller:
        """Verify the access token of the cookie's session, after refreshing it if it is about to expire."""
        session = await self._find_session(cookie)
        if session is None:
            raise SessionEndedError()

        tokens = _decrypt_tokens(cookie, session)
        if tokens.refresh_token and _get_expiry(tokens.access_token) < time.time() + _REFRESH_MARGIN_SECONDS:
            tokens = await self._refresh_tokens(cookie, session, tokens.refresh_token)
        caller = await self._token_verifier.verify_token(tokens.access_token)
        if (caller.tenant, caller.user) != (session.tenant, session.user):
            raise SessionEndedError()

        caller = replace(
            caller,
            expires_at=min(caller.expires_at, session.expires),
            issued_at=tokens.issued_at,
            revocation_keys=(*caller.revocation_keys, session.key),
        )
        await self._check_not_revoked(caller)
        return caller

    async def start_session(self, tokens: TokenPair) -> tuple[str, float]:
        """Store a new session, and return its cookie and its expiry as a Unix timestamp."""
        caller = await self.authenticate_token(tokens.access_token)
        expires_at = caller.expires_at
        if tokens.refresh_token:
            expires_at = max(expires_at, time.time() + REFRESHED_SESSION_SECONDS)

        cookie = Fernet.generate_key().decode().removesuffix("=")  # a cookie with that padding would need quotes
        session = SessionRecord(
            key=_get_session_key(cookie),
            user=caller.user,
            tenant=caller.tenant,
            tokens=_encrypt_tokens(cookie, _SessionTokens(**dict(tokens), issued_at=caller.issued_at)),
            expires=expires_at,
        )
        connections = await self._backend.get_connections()
        await connections.sessions.add_session(session)
        return cookie, expires_at

    async def end_session(self, cookie: str) -> None:
        """End a session on every replica, and close its open streams."""
        if session := await self._find_session(cookie):
            connections = await self._backend.get_connections()
            await connections.revocations.revoke_credential(session.key, session.expires)
            await connections.sessions.delete_session(session.key)

    async def sign_out(self, cookie: str) -> None:
        """End a session and revoke its tokens, so that the link in the browser's history cannot start another."""
        session = await self._find_session(cookie)
        if session is None:
            return
        tokens = _decrypt_tokens(cookie, session)
        access_token_key = get_token_key(tokens.access_token)

        # The session is revoked first, for `is_session_revoked`, and deleted last, so that a failure can be retried.
        connections = await self._backend.get_connections()
        await connections.revocations.revoke_credential(session.key, session.expires)
        await connections.revocations.revoke_credential(access_token_key, _get_expiry(tokens.access_token))
        await connections.sessions.delete_session(session.key)

        if tokens.refresh_token and self._token_verifier.provider:
            await self._token_verifier.provider.revoke_refresh_token(tokens.refresh_token)

    async def is_session_revoked(self, cookie: str) -> bool:
        """Return whether this cookie's session was ended explicitly, as opposed to having expired."""
        if not cookie:
            return False
        connections = await self._backend.get_connections()
        return bool(await connections.revocations.find_revocations([_get_session_key(cookie)]))

    async def _find_session(self, cookie: str) -> SessionRecord | None:
        if not cookie:
            return None
        connections = await self._backend.get_connections()
        return await connections.sessions.get_session(_get_session_key(cookie))

    async def _check_not_revoked(self, caller: Caller) -> None:
        connections = await self._backend.get_connections()
        for revocation in await connections.revocations.find_revocations(caller.revocation_keys):
            if not revocation.applies_to(caller.issued_at):
                continue
            if revocation.is_user_revocation and caller.issued_at is None:
                raise HttpError(401, "The token was refused: its user's tokens were revoked, so a new one needs `iat`.")
            raise HttpError(401, "The token was refused: it has been revoked.")

    async def _refresh_tokens(self, cookie: str, session: SessionRecord, refresh_token: str) -> _SessionTokens:
        """Refresh once across all replicas. A provider that rotates refresh tokens treats a second use as theft."""
        provider = self._token_verifier.provider
        if provider is None:
            raise SessionEndedError()

        session_store = (await self._backend.get_connections()).sessions
        while not await session_store.try_lock_refresh(session, _REFRESH_LOCK_SECONDS):
            await asyncio.sleep(_REFRESH_POLL_SECONDS)
            current_session = await session_store.get_session(session.key)
            if current_session is None:
                raise SessionEndedError()
            if current_session.tokens != session.tokens:  # another request has completed the refresh
                return _decrypt_tokens(cookie, current_session)

        try:
            new_tokens = await provider.refresh_tokens(refresh_token)
        except HttpError as error:
            if error.status_code == 401:
                await self.end_session(cookie)
                raise SessionEndedError() from None
            await session_store.unlock_refresh(session.key, session.tokens)
            raise

        session_tokens = _SessionTokens(
            access_token=new_tokens.access_token,
            refresh_token=new_tokens.refresh_token or refresh_token,
            issued_at=_decrypt_tokens(cookie, session).issued_at,
        )
        await session_store.unlock_refresh(session.key, _encrypt_tokens(cookie, session_tokens))
        return session_tokens


def get_authenticator(request: HTTPConnection) -> Authenticator:
    """Return the authenticator of the app that is handling `request`."""
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator


def _get_session_key(cookie: str) -> str:
    return compute_digest("session", cookie)


def _encrypt_tokens(cookie: str, tokens: _SessionTokens) -> str:
    return Fernet(f"{cookie}=").encrypt(tokens.model_dump_json().encode()).decode()


def _decrypt_tokens(cookie: str, session: SessionRecord) -> _SessionTokens:
    return _SessionTokens.model_validate_json(Fernet(f"{cookie}=").decrypt(session.tokens))


def _get_expiry(access_token: str) -> float:
    return float(read_unverified_claims(access_token).get("exp", 0))
