"""The routes for signing in, with a token link or with the OpenID Connect authorization code flow, and signing out."""

import re
import secrets
import time
from typing import Annotated
from urllib.parse import parse_qs, quote, unquote, urlencode

from fastapi import APIRouter, Query, Request
from starlette.responses import RedirectResponse, Response

from perdure.server.access import Caller
from perdure.server.authentication import get_authenticator
from perdure.server.backend import get_backend
from perdure.server.cookies import SESSION_COOKIE, delete_cookie, get_base_path, get_session_cookie, set_cookie
from perdure.server.errors import HttpError
from perdure.server.openid import OpenIdProvider, TokenPair
from perdure.server.rendering import limit_next_path, render_page
from perdure.server.token_signing import get_audiences
from perdure.server.tokens import read_unverified_claims

router = APIRouter()

# An attempt cookie holds the PKCE verifier and the `next` path of one sign-in, and ties the callback to this browser.
# Its name includes the `state`, so that several tabs can sign in at once.
_ATTEMPT_COOKIE_PREFIX = "perdure_signin_"
_ATTEMPT_COOKIE_NAME = re.compile(f"{_ATTEMPT_COOKIE_PREFIX}[0-9a-f]+")
_ATTEMPT_MAX_AGE_SECONDS = 600
_MAX_ATTEMPT_COOKIES = 5  # with `MAX_NEXT_CHARS`, this keeps the Cookie header under the 8 kB that proxies accept

_ORGANIZATION_COOKIE = "perdure_organization"
_SIGNED_OUT_COOKIE = "perdure_signed_out"
_PREFERENCE_MAX_AGE_SECONDS = 365 * 86_400

_ALLOWED_NEXT_PATH = re.compile(r"/(inbox|runs|chat)([/?][!-\[\]-~]*)?")  # prevents an open redirect
_IDENTIFIER = re.compile(r"^[A-Za-z0-9_-]{0,200}$")

Identifier = Annotated[str, Query(pattern=_IDENTIFIER.pattern)]


@router.get("/signin")
async def sign_in(
    request: Request,
    token: str = "",
    next_path: Annotated[str, Query(alias="next")] = "",
    organization: Identifier = "",
    invitation: Identifier = "",
) -> Response:
    """Start a session from `token`, or else redirect to the provider.

    `organization` and `invitation` are parameters of Auth0 Organizations, and are forwarded to the provider.
    """
    next_path = limit_next_path(next_path)
    if not token:
        return await _redirect_to_provider(request, next_path, organization, invitation)

    # Login CSRF: another site must not be able to silently replace a user's session with its own.
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        new_caller = await get_authenticator(request).authenticate_token(token)
        current_caller = await _get_current_caller(request)
        if current_caller and (current_caller.tenant, current_caller.user) != (new_caller.tenant, new_caller.user):
            query = urlencode({"token": token, "next": next_path})
            return render_page(
                request, "switch.html", current_caller=current_caller, new_caller=new_caller, query=query
            )
    return await _start_session(request, TokenPair(access_token=token), next_path)


@router.get("/signin/callback")
async def handle_callback(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    """Exchange the provider's authorization code for tokens, and start a session."""
    provider = _get_sign_in_provider(request)
    attempt_cookie_name = _ATTEMPT_COOKIE_PREFIX + state
    code_verifier, _, encoded_next_path = request.cookies.get(attempt_cookie_name, "").partition(".")
    if not (provider and code_verifier):
        raise HttpError(401, "This sign-in has expired, or was started in another browser.")
    if not code:
        raise HttpError(401, f"The identity provider did not sign you in: {error or 'it returned no code'}.")

    tokens = await provider.exchange_code(code, code_verifier, _get_callback_url(request))
    response = await _start_session(request, tokens, unquote(encoded_next_path))
    delete_cookie(request, response, attempt_cookie_name)
    delete_cookie(request, response, _SIGNED_OUT_COOKIE)

    # When the session expires, the next sign-in uses the same organization.
    organization = str(read_unverified_claims(tokens.access_token).get("org_id", ""))
    if organization.startswith("org_") and _IDENTIFIER.fullmatch(organization):
        set_cookie(request, response, _ORGANIZATION_COOKIE, organization, _PREFERENCE_MAX_AGE_SECONDS)
    return response


@router.post("/signout")
async def sign_out(request: Request) -> Response:
    """End the session, and mark the browser so that its next sign-in asks for credentials."""
    response = Response(status_code=204)
    if cookie := get_session_cookie(request):
        await get_authenticator(request).sign_out(cookie)
        delete_cookie(request, response, SESSION_COOKIE)
        delete_cookie(request, response, _ORGANIZATION_COOKIE)
        if get_backend(request).settings.auth_client_id:
            set_cookie(request, response, _SIGNED_OUT_COOKIE, "1", _PREFERENCE_MAX_AGE_SECONDS)
    return response


@router.get("/signed-out")
async def show_signed_out_page(request: Request) -> Response:
    """Render the page that follows a sign-out. Unlike the other pages, it does not redirect to the provider."""
    return render_page(request, "signin.html", provider=bool(get_backend(request).settings.auth_client_id))


def _get_sign_in_provider(request: Request) -> OpenIdProvider | None:
    """Return the provider if it is configured for browser sign-in, and not only for verifying tokens."""
    backend = get_backend(request)
    return backend.token_verifier.provider if backend.settings.auth_client_id else None


async def _get_current_caller(request: Request) -> Caller | None:
    try:
        return await get_authenticator(request).authenticate_session(get_session_cookie(request))
    except HttpError as error:
        if error.status_code == 401:
            return None
        raise


async def _redirect_to_provider(request: Request, next_path: str, organization: str, invitation: str) -> Response:
    provider = _get_sign_in_provider(request)
    if not provider:
        return render_page(request, "signin.html", status=401, provider=False)

    settings = get_backend(request).settings
    state = secrets.token_hex(16)
    code_verifier = secrets.token_urlsafe(48)
    authorization_url = await provider.build_authorization_url(
        state,
        code_verifier,
        redirect_uri=_get_callback_url(request),
        scope=settings.auth_scopes,
        audience=get_audiences(settings)[0],
        organization=settings.auth_organization or organization or _get_default_organization(request, next_path),
        invitation=invitation,
        prompt="login" if await _needs_credentials(request) else "",
    )
    response = RedirectResponse(authorization_url, 303)

    attempt = f"{code_verifier}.{quote(next_path, safe='')}"
    set_cookie(request, response, _ATTEMPT_COOKIE_PREFIX + state, attempt, _ATTEMPT_MAX_AGE_SECONDS)
    attempt_cookie_names = [name for name in request.cookies if _ATTEMPT_COOKIE_NAME.fullmatch(name)]
    for name in attempt_cookie_names[: 1 - _MAX_ATTEMPT_COOKIES]:  # a browser sends its oldest cookie first
        delete_cookie(request, response, name)
    return response


async def _needs_credentials(request: Request) -> bool:
    """Return whether the provider must ignore its own session, which would undo a sign-out or a revocation.

    An open page reloads as soon as its session ends, which can be before the response to the sign-out sets a cookie.
    """
    if _SIGNED_OUT_COOKIE in request.cookies:
        return True
    return await get_authenticator(request).is_session_revoked(get_session_cookie(request))


def _get_default_organization(request: Request, next_path: str) -> str:
    """Return the organization in the query of the requested page, or else that of the browser's last session."""
    query_values = parse_qs(next_path.partition("?")[2]).get("organization")
    organization = query_values[0] if query_values else request.cookies.get(_ORGANIZATION_COOKIE, "")
    return organization if _IDENTIFIER.fullmatch(organization) else ""


async def _start_session(request: Request, tokens: TokenPair, next_path: str) -> Response:
    """Replace the browser's session with a new one, and redirect to `next_path`."""
    authenticator = get_authenticator(request)
    cookie, expires_at = await authenticator.start_session(tokens)
    await authenticator.end_session(get_session_cookie(request))

    target_path = next_path if _ALLOWED_NEXT_PATH.fullmatch(next_path) else "/inbox"
    response = RedirectResponse(get_base_path(request) + target_path, 303)
    set_cookie(request, response, SESSION_COOKIE, cookie, int(expires_at - time.time()))
    return response


def _get_callback_url(request: Request) -> str:
    server_url = get_backend(request).settings.server_url
    base_url = server_url or f"{request.url.scheme}://{request.url.netloc}{get_base_path(request)}"
    return f"{base_url}/signin/callback"
