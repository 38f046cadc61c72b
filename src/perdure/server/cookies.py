"""Browser cookies, and the protection against cross-site request forgery (CSRF)."""

from starlette.requests import HTTPConnection
from starlette.responses import Response

from perdure.server.backend import get_backend
from perdure.server.errors import HttpError

CSRF_HEADER = "X-Perdure-Page"
SESSION_COOKIE = "perdure_session"


def get_base_path(request: HTTPConnection) -> str:
    """Return the app's path prefix as the browser sees it, which is not empty if it is mounted or behind a proxy."""
    server_url = get_backend(request).settings.server_url
    if not server_url:
        return str(request.scope.get("root_path", ""))
    _, slash, path = server_url.partition("://")[2].partition("/")
    return slash + path


def get_session_cookie(request: HTTPConnection) -> str:
    """Return the session cookie, or "" if there is none.

    Raises:
        HttpError: 403 if a state-changing request has the cookie, but does not come from one of Perdure's pages.
    """
    cookie = request.cookies.get(SESSION_COOKIE, "")
    if cookie and request.scope["method"] not in ("GET", "HEAD"):
        # Another site can add a header only if CORS allows it, and this server never allows cookies or this header.
        is_cross_origin = request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
        if is_cross_origin or CSRF_HEADER not in request.headers:
            raise HttpError(403, "A request with a session cookie must come from Perdure's own pages. Use a token.")
    return cookie


def set_cookie(request: HTTPConnection, response: Response, name: str, value: str, max_age: int) -> None:
    """Set an HttpOnly cookie for the app's path, which expires after `max_age` seconds."""
    is_https = (get_backend(request).settings.server_url or request.url.scheme).startswith("https")
    path = get_base_path(request) or "/"
    response.set_cookie(name, value, max_age, path=path, secure=is_https, httponly=True, samesite="lax")


def delete_cookie(request: HTTPConnection, response: Response, name: str) -> None:
    """Expire the cookie `name`, if the browser sent it."""
    if name in request.cookies:
        set_cookie(request, response, name, "", 0)
