"""Logging for Perdure's own processes: readable on a terminal, JSON anywhere else."""

import logging
import sys
from functools import cache
from typing import Any

import structlog
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

from perdure.core.encryption.keys import DecryptionError
from perdure.core.logging import redact_event
from perdure.core.utils.text import escape_control_codes

__all__ = ["configure"]

_NOISY_LOGS = ("httpx", "httpx2", "httpcore", "httpcore2", "alembic", "aiosqlite", "openai", "anthropic", "filelock")


def configure(level: str) -> None:
    """Configure `logging` and structlog for this process, as the `perdure` command does.

    This replaces the existing handlers.

    Args:
        level: `debug`, `info`, `warning` or `error`.
    """
    shared_processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    renderers: list[Any] = [_explain_missing_key, structlog.processors.format_exc_info, redact_event]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        renderers += [_escape_control_codes, console]
    else:
        renderers.append(structlog.processors.JSONRenderer())
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *shared_processors,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler()
    formatter_processors = [structlog.stdlib.ProcessorFormatter.remove_processors_meta, *renderers]
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processors=formatter_processors, foreign_pre_chain=shared_processors)
    )
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    _forward_temporal_core()
    for name in (*_NOISY_LOGS, "uvicorn"):
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))


def _explain_missing_key(logger: Any, level: str, event: dict[str, Any]) -> dict[str, Any]:
    """Log a decryption error without the traceback that Temporal's SDK attaches, which would bury the remedy."""
    if isinstance(info := event.get("exc_info"), tuple) and isinstance(info[1], DecryptionError):
        event["error"] = str(event.pop("exc_info")[1])
    return event


def _escape_control_codes(logger: Any, level: str, event: dict[str, Any]) -> dict[str, Any]:
    """Escape terminal codes in the message and the traceback. The renderer already quotes the other fields."""
    return event | {name: escape_control_codes(str(event[name])) for name in ("event", "exception") if name in event}


@cache
def _forward_temporal_core() -> None:
    """Send the logs of the Temporal SDK's core to `logging`.

    By default the core writes its warnings to standard output, in the middle of a command's JSON.
    """
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    telemetry = TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding=forwarding))
    Runtime.set_default(Runtime(telemetry=telemetry), error_if_already_set=False)
