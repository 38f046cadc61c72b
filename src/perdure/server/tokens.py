"""Verification of bearer tokens, and the mapping from their claims to a `Caller`."""

import json
import time
from typing import Any, Literal

import jwt
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.payloads.contract import USER_ROLE, check_name
from perdure.core.settings import Settings
from perdure.core.utils.text import compute_digest, sanitize_json
from perdure.core.utils.validation import describe_validation_error
from perdure.server.access import Caller
from perdure.server.claims import flatten_role_grants, is_machine_token
from perdure.server.errors import HttpError
from perdure.server.openid import OpenIdProvider
from perdure.server.token_signing import ALGORITHM, get_audiences, get_configured_secret
from perdure.store.sessions import get_user_key

ClaimName = Literal["sub", "tenant", "roles", "permissions", "context", "machine"]

_PUBLIC_KEY_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_DECODE_ARGUMENTS: dict[str, Any] = {
    "leeway": 30,  # seconds of clock skew for `iat` and `nbf`; `exp` is checked again with none
    "options": {"require": ["exp"], "verify_sub": False, "verify_aud": False},
}


class FixedClaim(BaseModel):
    """An entry of `PERDURE_AUTH_CLAIMS` that sets a claim to a constant."""

    model_config = ConfigDict(extra="forbid")
    value: Any


class TokenVerifier:
    """Verifies tokens that are signed with the shared secret or by the OpenID provider.

    Raises:
        PerdureError: If neither is configured, or the authentication settings are invalid.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._secret = get_configured_secret(settings)
        self.provider: OpenIdProvider | None = None
        if settings.auth_issuer:
            self.provider = OpenIdProvider(settings.auth_issuer, settings.auth_client_id, settings.auth_client_secret)

        if not (self._secret or self.provider):
            raise PerdureError(
                "The server does not start without authentication. Set PERDURE_AUTH_ISSUER and PERDURE_AUTH_AUDIENCE "
                "for OpenID Connect, or PERDURE_AUTH_SECRET for tokens from `perdure token`."
            )
        if self.provider and not get_audiences(settings):
            raise PerdureError(
                "PERDURE_AUTH_ISSUER needs PERDURE_AUTH_AUDIENCE. Without it, all of that issuer's tokens would pass."
            )
        self._claim_mapping = _parse_claim_mapping(settings.auth_claims or "{}")

    async def verify_token(self, token: str) -> Caller:
        """Verify the token's signature and claims. `Authenticator` also checks that it is not revoked.

        Raises:
            HttpError: 401 if the token is invalid, or 503 if the provider's keys are unavailable.
        """
        try:
            header = jwt.get_unverified_header(token)
            claims = await self._decode_token(token, header)
            self._check_claims(claims)
            uses_shared_secret = header["alg"] == ALGORITHM
            return self._build_caller(sanitize_json(claims), get_token_key(token), uses_shared_secret)
        except (jwt.PyJWTError, ValueError, OverflowError, RecursionError) as error:
            raise HttpError(401, f"The token was refused: {str(error).rstrip('.')}.") from None

    async def _decode_token(self, token: str, header: dict[str, Any]) -> dict[str, Any]:
        """Verify the signature with the key that the header's algorithm selects, and return the claims."""
        algorithm = header.get("alg")
        if self._secret and algorithm == ALGORITHM:
            return jwt.decode(token, jwt.Key.load(self._secret, ALGORITHM), [ALGORITHM], **_DECODE_ARGUMENTS)
        if not self.provider or algorithm not in _PUBLIC_KEY_ALGORITHMS:
            raise InvalidValueError("this server does not accept its signature algorithm")

        signing_key = await self.provider.get_signing_key(header.get("kid"))
        if not signing_key:
            raise InvalidValueError("the identity provider has no signing key with its `kid`")
        public_key = jwt.Key.load(signing_key.key, header["alg"])
        claims = jwt.decode(token, public_key, _PUBLIC_KEY_ALGORITHMS, issuer=self.provider.issuer, **_DECODE_ARGUMENTS)

        expected_organization = self._settings.auth_organization
        if expected_organization and expected_organization not in (claims.get("org_id"), claims.get("org_name")):
            raise InvalidValueError("its org_id is not PERDURE_AUTH_ORGANIZATION")
        return claims

    def _check_claims(self, claims: dict[str, Any]) -> None:
        if float(claims["exp"]) <= time.time():
            raise InvalidValueError("it has expired")
        if claims.get("token_use") == "id":
            raise InvalidValueError("it is an ID token; send the access token")

        expected_audiences = get_audiences(self._settings)
        if not (expected_audiences or claims.get("aud")):
            return
        # Cognito's access token has no `aud`. Its `client_id` names the application that it is for.
        audience_claim = claims.get("aud") or claims.get("client_id")
        actual_audiences = audience_claim if isinstance(audience_claim, list) else [audience_claim]
        if not any(audience in expected_audiences for audience in actual_audiences):
            raise InvalidValueError("its audience is not in PERDURE_AUTH_AUDIENCE")

    def _build_caller(self, claims: dict[str, Any], token_key: str, uses_shared_secret: bool) -> Caller:
        def read_claim(name: ClaimName) -> Any:
            source = self._claim_mapping.get(name, name)
            value = source.value if isinstance(source, FixedClaim) else _get_nested_claim(claims, source)
            if value is None and uses_shared_secret:  # `perdure token` uses the unmapped names
                return claims.get(name)
            return value

        user = _parse_name(read_claim("sub"), "sub")
        tenant = _parse_name(read_claim("tenant"), "tenant")
        context = read_claim("context") or {}
        if not isinstance(context, dict):
            raise InvalidValueError("its context is not an object")

        is_single_tenant = isinstance(self._claim_mapping.get("tenant"), FixedClaim)
        roles = flatten_role_grants(read_claim("roles"), claims, None if is_single_tenant else tenant)
        return Caller(
            user=user,
            tenant=tenant,
            roles=frozenset(_parse_names(roles, "roles")) - {USER_ROLE},
            permissions=_parse_names(read_claim("permissions"), "permissions"),
            context=context,
            is_staff=tenant == self._settings.auth_staff_tenant,
            is_machine=bool(read_claim("machine") or claims.get("machine")) or is_machine_token(claims),
            expires_at=float(claims["exp"]),
            issued_at=float(claims["iat"]) if "iat" in claims else None,
            revocation_keys=(get_user_key(user, tenant), get_user_key(user, None), token_key),
        )


def read_unverified_claims(token: str) -> dict[str, Any]:
    """Return a token's claims without verifying them, or {} if it is not a JWT."""
    try:
        return jwt.decode(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return {}


def get_token_key(token: str) -> str:
    """Return a token's revocation key. It omits the signature, which has several valid encodings."""
    return compute_digest("token", token.rpartition(".")[0])


def _parse_claim_mapping(json_text: str) -> dict[ClaimName, str | FixedClaim]:
    try:
        return TypeAdapter(dict[ClaimName, str | FixedClaim]).validate_json(json_text)
    except ValidationError as error:
        example = json.dumps({"roles": "realm_access.roles", "tenant": {"value": "acme"}})
        cause = describe_validation_error(error)
        raise PerdureError(f"Bad PERDURE_AUTH_CLAIMS: {cause}. Write it as '{example}'.") from None


def _get_nested_claim(claims: dict[str, Any], path: str) -> Any:
    """Look `path` up as a literal name, which may be a URL, and then as a dotted path. Return None if it is absent."""
    if path in claims:
        return claims[path]
    parent_name, _, child_path = path.partition(".")
    parent = claims.get(parent_name)
    return _get_nested_claim(parent, child_path) if isinstance(parent, dict) else None


def _parse_name(value: Any, claim_name: str) -> str:
    if value in (None, ""):
        raise InvalidValueError(f"it has no {claim_name}. Use PERDURE_AUTH_CLAIMS to map another claim to it")
    name = str(value) if type(value) is int else value
    check_name(claim_name, name)
    return str(name)


def _parse_names(value: Any, claim_name: str) -> list[str]:
    """Parse a list of names, or a space-separated string such as `scope`."""
    names = value.split() if isinstance(value, str) else value or []
    if not isinstance(names, list):
        raise InvalidValueError(f"its {claim_name} are not a list")
    return [_parse_name(name, claim_name) for name in names]
