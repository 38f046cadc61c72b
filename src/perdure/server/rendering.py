"""Rendering of the Jinja templates, with filters that keep users' and models' text from becoming active content."""

import json
import re
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup
from rich import filesize
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from perdure.client.views import formatting, task_page
from perdure.core.payloads.names import make_inbox_path
from perdure.core.utils.text import compute_digest, escape_control_codes, make_preview
from perdure.server.cookies import CSRF_HEADER, get_base_path
from perdure.server.errors import HttpError
from perdure.server.middleware import CALLER_SCOPE_KEY, get_app_path

# The maximum length of the URL-encoded `next` parameter. It goes in response headers, of which nginx buffers only 4 kB.
MAX_NEXT_CHARS = 1000
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")

# Zero-width characters, which an approver must be able to see in a value.
# Some scripts and emoji need joiners and variation selectors, so those match only after an ASCII character.
_INVISIBLE_CHARACTER = re.compile(
    "[\u00ad\u034f\u061c\u115f\u1160\u180e\u200b\u200e\u200f\u2028\u2029\u2060-\u2064\u3164\ufeff\uffa0"
    "\U000e0000-\U000e01ef]|(?<![^ -~])[\u200c\u200d\ufe00-\ufe0f]"
)


class StaticFile(NamedTuple):
    """A file under /static, which is the concatenation of `source_paths`."""

    media_type: str
    source_paths: list[Path]


STATIC_FILES = {
    "app.css": StaticFile("text/css", [_STATIC_DIRECTORY / "app.css", task_page.TIMELINE_STYLESHEET]),
    "icon.svg": StaticFile("image/svg+xml", [_STATIC_DIRECTORY / "icon.svg"]),
    "app.js": StaticFile("text/javascript", [_STATIC_DIRECTORY / "app.js"]),
    "inbox.js": StaticFile("text/javascript", [_STATIC_DIRECTORY / "inbox.js"]),
    "chat.js": StaticFile("text/javascript", [_STATIC_DIRECTORY / "chat.js"]),
}


class SignInRequiredError(HttpError):
    """A page was requested without a valid session. A browser is redirected to /signin."""

    def __init__(self) -> None:
        super().__init__(401, "Sign in first.")


def render_page(request: Request, template_name: str, *, status: int = 200, **context: Any) -> Response:
    """Render a template with `context`, and with the variables that `base.html` needs."""
    base_context = {
        "base": get_base_path(request),
        "caller": request.scope.get(CALLER_SCOPE_KEY),
        "build": get_static_version(),
    }
    html = _get_environment().get_template(template_name).render(base_context | context)
    return HTMLResponse(html.encode(errors="backslashreplace"), status)


def render_error_page(request: Request, error: HttpError) -> Response:
    """Render `error`, or redirect to /signin if a navigation lacks a session."""
    is_navigation = CSRF_HEADER not in request.headers  # the pages' scripts always send the header
    if isinstance(error, SignInRequiredError) and is_navigation:
        return _redirect_to_sign_in(request)

    status = error.status_code
    response = render_page(request, "error.html", status=status, code=status, message=error.detail)
    response.headers.update(error.headers or {})
    return response


def limit_next_path(next_path: str) -> str:
    """Return `next_path`, or "" if it would exceed `MAX_NEXT_CHARS` when it is URL-encoded."""
    return next_path if len(quote(next_path, safe="")) <= MAX_NEXT_CHARS else ""


@cache
def read_static_file(name: str) -> bytes:
    """Return the content of the entry `name` of `STATIC_FILES`."""
    return b"\n".join(path.read_bytes() for path in STATIC_FILES[name].source_paths)


@cache
def get_static_version() -> str:
    """Return a hash of the static files, which pages add to their URLs to invalidate browser caches."""
    return compute_digest([read_static_file(name).hex() for name in STATIC_FILES])[:8]


def _redirect_to_sign_in(request: Request) -> Response:
    next_path = quote(get_app_path(request))
    if query := request.scope["query_string"].decode("latin-1"):
        next_path += f"?{query}"
    parameters = {"next": next_path} if limit_next_path(next_path) else {}
    return RedirectResponse(f"{get_base_path(request)}/signin?{urlencode(parameters)}", 303)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATE_DIRECTORY, task_page.TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "dollars": formatting.format_cost,
        "exact": _escape_invisible_characters,
        "json": partial(json.dumps, ensure_ascii=False),
        "markdown": _render_markdown,
        "preview": make_preview,
        "segment": partial(quote, safe=""),
        "size": filesize.decimal,
        "time": _render_time,
    }
    environment.globals |= {
        "inbox_path": make_inbox_path,
        "labels": formatting.format_labels,
        "needs": formatting.format_required_approvers,
    }
    return environment


@cache
def _get_markdown_parser() -> MarkdownIt:
    """Return a parser without raw HTML or images. A model could exfiltrate data through an image's URL."""
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"])
    parser.disable("image")
    parser.add_render_rule("link_open", _render_external_link)
    return parser


def _render_external_link(renderer: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    tokens[index].attrs |= {"rel": "noopener noreferrer nofollow", "target": "_blank"}
    return str(renderer.renderToken(tokens, index, options, env))


def _render_markdown(text: str) -> Markup:
    return Markup(_get_markdown_parser().render(escape_control_codes(text)))


def _escape_invisible_characters(value: Any) -> str:
    """Format `value` so that an approver sees every character in it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = escape_control_codes(text)
    return _INVISIBLE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _render_time(timestamp: datetime, display_format: str = "relative") -> Markup:
    """Return a `<time>` element in UTC, which `app.js` converts to the browser's time zone."""
    template = Markup('<time datetime="{}" data-form="{}">{} UTC</time>')
    return template.format(timestamp.isoformat(), display_format, f"{timestamp:%Y-%m-%d %H:%M}")
