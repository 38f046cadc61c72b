"""The exceptions that more than one module raises or catches."""


class PerdureError(Exception):
    """An error in an app, a setting or a request. Its message names the cause and the remedy."""


class InvalidValueError(PerdureError, ValueError):
    """A field has an invalid value. With the name `field`, a YAML app can report the error at its line."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field


class DeclarationError(InvalidValueError):
    """The arguments of a declaration, such as `Agent('desk')`, are invalid."""

    def __init__(self, declaration: str, reason: str, field: str | None = None) -> None:
        super().__init__(reason, field)
        self.args = (f"Bad {declaration}: {reason}",)


class ToolError(Exception):
    """Raised by a tool to report that the call had no effect. The model reads the message."""


class Denied(Exception):  # noqa: N818 - a public name
    """Raised by middleware to refuse a call. The message is the reason."""


class OutageError(PerdureError):
    """A client temporarily cannot reach Temporal, a worker or the database."""


class QuotaExhaustedError(PerdureError):
    """The remainder of a tenant's quota does not cover a call."""


class TaskFailed(PerdureError):  # noqa: N818 - a public name
    """A task failed or was cancelled, and so has no result.

    Args:
        message: The cause.
        status: `failed` or `cancelled`.
    """

    def __init__(self, message: str, status: str = "failed") -> None:
        super().__init__(message)
        self.status = status


class AgentDisabledError(PerdureError):
    """An operator has disabled the agent."""

    failure_type = "Disabled"  # the permanent name of this error in Temporal's histories


class TaskUndoneError(PerdureError):
    """A task whose side effects were undone has been reset or retried."""

    failure_type = "Undone"


class NotWaitingError(PerdureError):
    """A response names a request that its task is not waiting on, or not yet."""

    failure_type = "NotWaiting"


class UnavailableError(PerdureError):
    """A service that a step needs is temporarily unavailable, so the step is retried."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TurnQueuedError(Exception):
    """A step cannot run yet, because another turn of its conversation runs first."""
