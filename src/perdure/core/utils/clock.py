"""Parsing and formatting of times and durations."""

import re
from datetime import UTC, datetime, timedelta

from perdure.core.errors import PerdureError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def get_utc_now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


def to_utc(timestamp: datetime) -> datetime:
    """Convert a time to UTC. A time with no zone is taken as UTC, so that it means the same to every worker."""
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def parse_duration(text: str) -> timedelta | None:
    """Parse a duration such as 90m or 1.5d. Return None for any other text."""
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text.strip())
    return timedelta(**{_UNITS[match[2]]: float(match[1])}) if match else None


def parse_time(text: str) -> datetime:
    """Parse an ISO 8601 time, or an age such as 12h. A time with no zone is local."""
    try:
        if (age := parse_duration(text)) is not None:
            return get_utc_now() - age
        return datetime.fromisoformat(text.strip()).astimezone()
    except ValueError, OverflowError:
        raise PerdureError(f"{text!r} is not a time. Write 2026-05-01, 2026-05-01T09:30, 90m, 12h or 7d.") from None


def format_local_time(timestamp: datetime) -> str:
    """Format a time in this machine's zone, to the second."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"
