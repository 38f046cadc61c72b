"""The shared secret, and the signing of Perdure's own tokens. The CLI imports this module, so it avoids FastAPI."""

import secrets
import time
from pathlib import Path
from typing import Any

import jwt

from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.core.utils.filesystem import create_home_subdirectory, explain_write_errors

ALGORITHM = "HS256"
DEV_TENANT = "dev"
_MIN_SECRET_BYTES = 32


def get_configured_secret(settings: Settings) -> str | None:
    """Return `PERDURE_AUTH_SECRET`, or None if it is not set.

    Raises:
        PerdureError: If the secret is too short.
    """
    secret = settings.auth_secret.get_secret_value() if settings.auth_secret else None
    if secret and len(secret.encode()) < _MIN_SECRET_BYTES:
        raise PerdureError(
            f"PERDURE_AUTH_SECRET is under {_MIN_SECRET_BYTES} bytes, so it could be brute-forced from any token. "
            "Generate one with: openssl rand -hex 32"
        )
    return secret


def get_development_secret(settings: Settings, *, create: bool) -> str | None:
    """Return the secret of `perdure dev`, which is stored in `PERDURE_HOME` so that `perdure token` can use it.

    If there is none, generate it if `create` is true, and otherwise return None.
    """
    path = _get_state_directory(settings) / "secret"
    if create and not path.exists():
        with explain_write_errors(path.parent):
            create_home_subdirectory(path.parent)
            path.write_text(secrets.token_hex(_MIN_SECRET_BYTES))
    return path.read_text() if path.exists() else None


def get_development_url_file(settings: Settings) -> Path:
    """Return the path of the file that records the URL on which `perdure dev` last listened."""
    return _get_state_directory(settings) / "url"


def get_audiences(settings: Settings) -> list[str]:
    """Return the audiences that a token may have. The first is the one that Perdure issues and requests."""
    return split_commas(settings.auth_audience or "")


def sign_token(secret: str, lifetime_seconds: float, audience: str | None, **claims: Any) -> str:
    """Sign a JWT for the first of the comma-separated names in `audience`. Empty `claims` are omitted."""
    issued_at = time.time()
    claims |= {
        "aud": next(iter(split_commas(audience or "")), None),
        "jti": secrets.token_urlsafe(9),
        "iat": issued_at,
        "exp": int(issued_at + lifetime_seconds),
    }
    payload = {name: value for name, value in claims.items() if value}
    return jwt.encode(payload, jwt.Key.load(secret, ALGORITHM), ALGORITHM)


def split_commas(text: str) -> list[str]:
    """Parse a comma-separated setting, ignoring whitespace and empty items."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _get_state_directory(settings: Settings) -> Path:
    return settings.home / "server"
