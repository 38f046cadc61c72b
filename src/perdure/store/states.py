"""States that are stored in nullable boolean columns. A member's value is its stored form, and must not change."""

from enum import Enum


class MiddlewareState(Enum):
    """Whether `after_tool` middleware has processed a call's result or error."""

    NOT_REQUIRED = None  # The call has no such middleware.
    PENDING = True  # The result or error is withheld until the middleware has run.
    APPLIED = False


class DeferralState(Enum):
    """Which kind of outcome has been assigned to one deferred attempt."""

    WAITING = None
    FAILED = True
    SUCCEEDED = False
