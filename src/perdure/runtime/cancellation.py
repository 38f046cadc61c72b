"""A cancellation check for code that runs in an activity but does not import Temporal."""

from contextvars import ContextVar
from typing import Protocol


class CancellableActivity(Protocol):
    """An activity attempt that can ask Temporal whether it has been cancelled."""

    async def raise_if_cancelled(self, max_staleness_seconds: float) -> None:
        """Query Temporal unless the last confirmation is within `max_staleness_seconds`, and cancel if required."""


CURRENT_ACTIVITY: ContextVar[CancellableActivity | None] = ContextVar("activity", default=None)


async def raise_if_cancelled(*, max_staleness_seconds: float) -> None:
    """Raise `CancelledError` if the current activity has been cancelled. Call this before an irreversible operation.

    The task may have been terminated while the activity waited, or the worker may have been frozen and replaced.
    """
    if activity := CURRENT_ACTIVITY.get():
        await activity.raise_if_cancelled(max_staleness_seconds)
