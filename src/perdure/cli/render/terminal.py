"""Terminal output. Control codes and markup in users' and models' text are escaped, never interpreted."""

import getpass
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import cache
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from perdure.core.utils.text import escape_control_codes, make_preview

TextSpan = str | tuple[str, str]
_reserved_streams: list[TextIO] = []


@cache
def get_console(*, stderr: bool = False) -> Console:
    """Return the shared console for stdout or stderr, with markup disabled."""
    stream: Any = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)


def print_line(*parts: TextSpan, stderr: bool = False) -> None:
    """Print one line. A part is text, or text and its style."""
    styled_spans = [
        (escape_control_codes(part), "") if isinstance(part, str) else (escape_control_codes(part[0]), part[1])
        for part in parts
    ]
    get_console(stderr=stderr).print(Text.assemble(*styled_spans))


def print_error(message: str) -> None:
    """Print an error message to stderr."""
    print_line(("Error: ", "bold red"), message, stderr=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns without borders or wrapping, so that ids can be copied and lines searched."""
    lines = [list(headings), *([make_preview("-" if cell is None else str(cell), 300) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print_line((text.rstrip(), "bold" if line is lines[0] else ""))


def print_json(value: Any) -> None:
    """Print `value` as JSON to the stream for machine-readable output."""

    def encode_default(item: Any) -> Any:
        if is_dataclass(item) and not isinstance(item, type):
            return asdict(item)
        return item.isoformat() if isinstance(item, datetime) else str(item)

    print(json.dumps(value, default=encode_default, indent=2), file=get_stdout())


def get_stdout() -> TextIO:
    """Return the real standard output, even while `reserve_stdout` redirects it."""
    return _reserved_streams[0] if _reserved_streams else sys.stdout


@contextmanager
def reserve_stdout(enabled: bool) -> Iterator[None]:
    """If `enabled`, redirect what an app or its tools print to stderr, so that stdout stays machine-readable."""
    _reserved_streams.append(sys.stdout)
    try:
        with redirect_stdout(sys.stderr if enabled else sys.stdout):
            yield
    finally:
        _reserved_streams.pop()


def get_login_name() -> str | None:
    """Return the current user's login name, or None if it is unknown."""
    try:
        return getpass.getuser()
    except OSError, KeyError:
        return None


_PROGRESS_SECONDS = 5


def create_throttled_printer() -> Callable[[str], None]:
    """Return a function that prints a progress line to stderr at most once in `_PROGRESS_SECONDS`."""
    last_printed_at = time.monotonic()

    def print_throttled(line: str) -> None:
        nonlocal last_printed_at
        if time.monotonic() - last_printed_at >= _PROGRESS_SECONDS:
            last_printed_at = time.monotonic()
            print(line, file=sys.stderr)

    return print_throttled
