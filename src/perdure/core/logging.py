"""The logger that all of Perdure uses. `perdure.logs` sets the log's format in Perdure's own processes."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog

from perdure.core.masking.redaction import AGENT_PATTERNS, get_redactor
from perdure.core.utils.text import escape_control_codes

_UNREDACTED_FIELDS = ("level", "timestamp", "task_id", "trace_id", "agent")
# Each listener is called with every notice, because a command that prints no log still has to show those.
notice_listeners: list[Callable[[str], None]] = []


def redact_event(logger: Any, level: str, event: Any) -> dict[str, Any]:
    """Hide the secrets in a log event. This is a structlog processor."""
    redactor = get_redactor(*AGENT_PATTERNS.get())
    unredacted = {name: event.pop(name) for name in _UNREDACTED_FIELDS if isinstance(event.get(name), str)}
    return {**redactor.redact_value(event), **unredacted}


def _render_line(logger: Any, level: str, event: Any) -> str:
    message = event.pop("event")
    trace = event.pop("exception", "")
    return escape_control_codes(
        " ".join([message, *(f"{name}={value!r}" for name, value in event.items())]) + f"\n{trace}".rstrip()
    )


_STDLIB_LOGGER = structlog.wrap_logger(
    logging.getLogger("perdure"),
    [
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.format_exc_info,
        redact_event,
        _render_line,
    ],
    structlog.BoundLogger,
)


def _log_redacted(level: str, event: str, **fields: Any) -> None:
    """Log through the app's own structlog processors, which do not redact."""
    fields = dict(structlog.processors.format_exc_info(None, level, {"event": event, **fields}))
    getattr(structlog.get_logger(), level)(**redact_event(None, level, fields))


class _Logger:
    """Logs through structlog if the process has configured it, and otherwise through `logging`.

    An unconfigured structlog would print to standard output, with the local variables of each traceback.
    """

    def __getattr__(self, level: str) -> Any:
        if not structlog.is_configured():
            return getattr(_STDLIB_LOGGER, level)
        if redact_event in structlog.get_config()["processors"]:
            return getattr(structlog.get_logger(), level)
        return partial(_log_redacted, level)

    def exception(self, event: str, **fields: Any) -> None:
        """Log an error with its traceback. Plain `logging` would add the traceback a second time, unredacted."""
        self.error(event, exc_info=True, **fields)


log = _Logger()


def log_notice(event: str, *, error: str, **fields: Any) -> None:
    """Log a warning, and pass it to `notice_listeners`. Use it for a delay or a missing feature."""
    log.warning(event, error=error, **fields)
    for listener in notice_listeners:
        listener(get_redactor().redact_text(f"{event}: {error}"))
