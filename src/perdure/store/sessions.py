"""The HTTP server's browser sessions and revocations, which all of its replicas share."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import sqlalchemy as sa

from perdure.core.payloads.contract import check_name
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.schema import revocations, sessions


@dataclass(frozen=True, kw_only=True)
class SessionRecord:
    """A row of the sessions table."""

    key: str
    user: str
    tenant: str
    tokens: str  # encrypted by the server
    expires: float


class SessionStore:
    """Stores browser sessions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add_session(self, session: SessionRecord) -> None:
        """Insert `session`, unless its key exists."""
        await self._database.execute(self._database.build_insert(sessions).on_conflict_do_nothing(), asdict(session))

    async def get_session(self, key: str) -> SessionRecord | None:
        """Return the session, or None if it has ended or expired."""
        query = sa.select(sessions.c.user, sessions.c.tenant, sessions.c.tokens, sessions.c.expires)
        rows = await self._database.execute(
            query.where(sessions.c.key == key, sessions.c.expires > self._database.epoch_seconds)
        )
        if not rows:
            return None
        user, tenant, tokens, expires = rows[0]
        return SessionRecord(key=key, user=user, tenant=tenant, tokens=tokens, expires=expires)

    async def try_lock_refresh(self, session: SessionRecord, seconds: float) -> bool:
        """Take the exclusive right to refresh `session.tokens`. False if they are locked or have been replaced."""
        now = self._database.epoch_seconds
        is_unlocked = sa.func.coalesce(sessions.c.refresh_locked_until, 0) < now
        update = sessions.update().where(
            sessions.c.key == session.key, sessions.c.tokens == session.tokens, is_unlocked
        )
        update = update.values(refresh_locked_until=now + seconds)
        return bool(await self._database.execute(update.returning(sessions.c.key)))

    async def unlock_refresh(self, key: str, tokens: str) -> None:
        """Store `tokens`, and release the lock of `try_lock_refresh`."""
        update = sessions.update().where(sessions.c.key == key)
        await self._database.execute(update.values(tokens=tokens, refresh_locked_until=None))

    async def delete_session(self, key: str) -> None:
        """Delete the session `key`."""
        await self._database.execute(sessions.delete().where(sessions.c.key == key))

    async def list_for_user(self, user: str, tenant: str | None) -> dict[str, float]:
        """Return the expiry of each active session by its key, in `tenant`, or in every tenant if it is None."""
        query = sa.select(sessions.c.key, sessions.c.expires)
        query = query.where(sessions.c.user == user, sessions.c.expires > self._database.epoch_seconds)
        if tenant is not None:
            query = query.where(sessions.c.tenant == tenant)
        return {row.key: row.expires for row in await self._database.execute(query)}

    async def delete_expired(self) -> None:
        """Delete the expired rows."""
        await self._database.execute(sessions.delete().where(sessions.c.expires < self._database.epoch_seconds))


# A row outlives its token by this long, since a replica with a slow clock still takes the token as unexpired.
_EXPIRY_MARGIN_SECONDS = 3600


class Revocation(NamedTuple):
    """A revoked user, token or session."""

    key: str
    revoked_at: float
    expires: float | None

    @property
    def is_user_revocation(self) -> bool:
        """Whether this revokes a user, as opposed to one token or session."""
        return self.expires is None

    def applies_to(self, issued_at: float | None) -> bool:
        """Return whether this revokes a token with `issued_at`. A user's revocation excludes tokens issued after it."""
        is_issued_later = issued_at is not None and issued_at > self.revoked_at
        return not (self.is_user_revocation and is_issued_later)


def get_user_key(user: str, tenant: str | None) -> str:
    """Return the revocation key of a user in `tenant`, or in every tenant if it is None."""
    return compute_digest("user", tenant, user)


class RevocationStore:
    """Stores revocations of users, tokens and sessions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def revoke_user(self, user: str, tenant: str | None) -> int:
        """Revoke every token issued to the user so far, and return the number of sessions that this ended."""
        check_name("user", user or "")
        check_name("tenant", tenant)
        revoked_at = await self._add_revocation(get_user_key(user, tenant), expires=None)
        session_store = SessionStore(self._database)
        expiry_by_session = await session_store.list_for_user(user, tenant)
        for key, expires in expiry_by_session.items():
            await self.revoke_credential(key, expires)
            await session_store.delete_session(key)
        # Most issuers round `iat` down to a second. Wait for the next one, so that a token issued after this is valid.
        await asyncio.sleep(1 - revoked_at % 1)
        return len(expiry_by_session)

    async def revoke_credential(self, key: str, expires: float) -> None:
        """Revoke one token or session, which would otherwise be valid until `expires`."""
        await self._add_revocation(key, expires)

    async def find_revocations(self, keys: Iterable[str]) -> list[Revocation]:
        """Return the revocations that have one of `keys`."""
        return await self._find_revocations(revocations.c.key.in_(keys))

    async def list_recent(self, seconds: float) -> list[Revocation]:
        """Return the revocations of the last `seconds`."""
        return await self._find_revocations(revocations.c.revoked_at > self._database.epoch_seconds - seconds)

    async def delete_expired(self) -> None:
        """Delete the expired rows."""
        is_expired = revocations.c.expires < self._database.epoch_seconds - _EXPIRY_MARGIN_SECONDS
        await self._database.execute(revocations.delete().where(is_expired))

    async def _add_revocation(self, key: str, expires: float | None) -> float:
        # Of two clocks that disagree, the later one revokes more.
        revoked_at = max(time.time(), (await self._database.get_current_time()).timestamp())
        insert = self._database.build_insert(revocations).values(key=key, revoked_at=revoked_at, expires=expires)
        upsert = insert.on_conflict_do_update(
            index_elements=["key"], set_={"revoked_at": revoked_at}, where=revocations.c.revoked_at < revoked_at
        )
        await self._database.execute(upsert)
        return revoked_at

    async def _find_revocations(self, condition: sa.ColumnElement[bool]) -> list[Revocation]:
        query = sa.select(revocations.c.key, revocations.c.revoked_at, revocations.c.expires).where(condition)
        return [Revocation(*row) for row in await self._database.execute(query)]
