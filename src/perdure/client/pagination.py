"""Cursor-based pagination, and the item types of the paginated lists."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.payloads.contract import Pending, Usage
from perdure.core.utils.clock import to_utc
from perdure.core.utils.text import make_preview
from perdure.store.actions import Vote
from perdure.store.listings import PageCursor

PAGE_SIZE = 50
MAX_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Page[T]:
    """One page of a list. Pass `next` as `after` to get the following page. On the last page, it is None."""

    items: list[T]
    next: str | None = None


@dataclass(frozen=True, kw_only=True)
class TaskSummary:
    """An item of `Client.tasks`. `usage` includes the task's team members, and `goal` is masked."""

    task_id: str
    status: str
    agent: str
    user: str | None
    tenant: str | None
    conversation: str | None
    labels: dict[str, str]
    priority: int
    goal: str
    reason: str | None
    started_at: datetime
    ended_at: datetime | None
    usage: Usage
    feedback: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class PendingItem(Pending):
    """An item of `Client.pending`: a pending request with its root task.

    Send the response to the workflow `respond_to`. It differs from `task_id` only if a retry or an undo is waiting.
    """

    task_id: str
    respond_to: str
    agent: str
    tenant: str | None
    labels: dict[str, str]
    since: datetime
    deadline: datetime | None
    votes: list[Vote]  # Their notes are omitted, because only the audit log shows those.


@dataclass(frozen=True, kw_only=True)
class ConversationSummary:
    """An item of `Client.conversations`. `task_id`, `agent`, `status`, `text` and `at` describe the last turn."""

    conversation: str
    user: str | None
    tenant: str | None
    turns: int
    task_id: str
    agent: str
    status: str
    text: str
    at: datetime


def encode_cursor(cursor: PageCursor) -> str:
    """Encode `cursor` as the URL-safe string in `Page.next`."""
    text = f"{cursor.timestamp.isoformat()} {cursor.key}"
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def decode_cursor(encoded_cursor: str | None) -> PageCursor | None:
    """Decode an `after` argument, which is untrusted input. Return None if it is empty."""
    if not encoded_cursor:
        return None
    with suppress(ValueError, TypeError, OverflowError):
        timestamp, key = base64.urlsafe_b64decode(encoded_cursor + "==").decode("ascii").split(" ")
        if key.isalnum():
            return PageCursor(to_utc(datetime.fromisoformat(timestamp)), key)
    preview = make_preview(repr(encoded_cursor), 40)
    raise InvalidValueError(f"{preview} is not the `next` of a page. Omit `after` to get the first page.", "after")


def check_limit(limit: int) -> None:
    """Raise unless `limit` is an integer from 1 to `MAX_PAGE_SIZE`."""
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE_SIZE:
        raise PerdureError(f"limit must be from 1 to {MAX_PAGE_SIZE:,}, not {limit!r}. Pass `after` for further pages.")
