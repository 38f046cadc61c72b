"""The attempts of one model call: their billed usage, requests lost with a worker, and when to stop retrying."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from perdure.core.errors import PerdureError, UnavailableError
from perdure.core.payloads.contract import Usage
from perdure.core.payloads.steps import ModelCallRequest, Step
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.providers.errors import ModelCallFailedError
from perdure.store.actions import Action, ModelAction
from perdure.store.exchange import Exchange
from perdure.store.model_requests import OpenRequest

# An outage gets at least this many attempts. A billed or possibly permanent failure gets at most this many.
RETRY_ATTEMPT_COUNT = 4

_LOST_MESSAGE = "The request was sent, but its reply was not recorded. Its usage is an estimate."
_DISCARDED_MESSAGE = "The call was cancelled, or another attempt answered first."
_NO_USAGE = Usage()


async def charge_lost_requests(runtime: Runtime, requests: Iterable[OpenRequest]) -> None:
    """Record each request in the ledger as a failed attempt, and count its quota reservation as spent.

    This is idempotent. If the request's worker is still alive, it later replaces the estimate with the real usage.
    """
    for request in requests:
        is_forgotten = await runtime.tasks.get_task(request.task) is None
        if not (is_forgotten or await _is_step_result(runtime, request)):
            task = await runtime.get_task(request.task)
            usage = Usage(
                input_tokens=request.input_tokens, output_tokens=request.output_tokens, cost_usd=request.cost_usd
            )
            await runtime.ledger.record_action(_create_failure_action(task, request, _LOST_MESSAGE, usage))
        await runtime.quotas.expire_reservation(request.key)
        await runtime.model_requests.remove_request(request.key)


def _create_failure_action(task: RunningTask, request: OpenRequest, message: str, usage: Usage) -> ModelAction:
    """Create the ledger row for a request that produced no usable reply."""
    input_fields = {"purpose": request.purpose, "partial": request.partial}
    action = task.create_action(
        ModelAction,
        Step(task=request.task, key=request.key, path=request.path),
        name=request.model,
        status="failed",
        input={name: value for name, value in input_fields.items() if value} or None,
        output=message,
        started_at=datetime.fromtimestamp(request.sent_at, UTC),
    )
    action.exchange = Exchange(fault="empty")
    return action.set_usage(usage)


async def _is_step_result(runtime: Runtime, request: OpenRequest) -> bool:
    """Return whether the worker recorded the request's reply, but stopped before closing the request."""
    action = await runtime.ledger.get_action(request.step)
    return isinstance(action, ModelAction) and action.exchange.request_key == request.key


@dataclass
class AttemptLog:
    """The attempts of one model call.

    A failed attempt gets its own ledger row if it was billed, or if its failure may be permanent.
    """

    runtime: Runtime
    task: RunningTask
    request: ModelCallRequest
    attempt_number: int = 1
    elapsed_seconds: float = 0  # since the activity was scheduled
    failed_attempts: list[Action] = field(default_factory=list)

    async def load_failed_attempts(self) -> None:
        """Load the rows of earlier failed attempts. A request that is still open is first charged as lost.

        A parallel branch first requests a call with a part of the budget and, if that is refused, with all of it. The
        second request excludes the attempts of the first, whose usage the refusal has already reported to the workflow.
        """
        request = self.request
        await charge_lost_requests(self.runtime, await self.runtime.model_requests.list_for_step(request.key))
        actions = await self.runtime.ledger.list_failed_model_calls(self.task.record, request.path)
        self.failed_attempts = [
            action for action in actions if request.is_partial_budget or not action.had_partial_budget
        ]

    async def open_request(self, key: str, model: str, usage_if_lost: Usage) -> OpenRequest:
        """Store that a request is about to be sent, so that it is charged even if this worker dies."""
        request = OpenRequest(
            key=key,
            task=self.task.record.key,
            step=self.request.key,
            path=self.request.path,
            model=model,
            purpose=self.request.mode.purpose,
            partial=self.request.is_partial_budget,
            input_tokens=usage_if_lost.input_tokens,
            output_tokens=usage_if_lost.output_tokens,
            cost_usd=usage_if_lost.cost_usd,
            worker=self.runtime.lease.worker_id,
            sent_at=get_utc_now().timestamp(),
        )
        try:
            await self.runtime.model_requests.add_request(request)
        except asyncio.CancelledError:
            await self.close_request(request)
            raise
        return request

    async def close_request(self, request: OpenRequest, failed_usage: Usage = _NO_USAGE) -> None:
        """Remove a request that was not billed, or whose usage is now in the ledger.

        If another worker has already charged it as lost, `failed_usage` replaces the estimate in that row.
        """
        was_open = await self.runtime.model_requests.remove_request(request.key)
        if was_open or not await self.runtime.ledger.get_action(request.key):
            return
        await self.runtime.ledger.update_action(
            request.key,
            input_tokens=failed_usage.input_tokens,
            output_tokens=failed_usage.output_tokens,
            cached_tokens=failed_usage.cached_tokens,
            cost_usd=failed_usage.cost_usd,
        )

    async def record_failure(self, request: OpenRequest, error: PerdureError, usage: Usage) -> None:
        """Record a request that produced no usable reply, and close it."""
        action = _create_failure_action(self.task, request, str(error), usage)
        await self.runtime.ledger.record_action(action)
        self.failed_attempts.append(action)
        await self.close_request(request, usage)

    async def record_discarded_request(self, request: OpenRequest, usage: Usage) -> None:
        """Record a sent request that was cancelled or superseded, unless the task's data has been deleted."""
        if await self.runtime.tasks.get_task(self.task.record.key):
            await self.record_failure(request, PerdureError(_DISCARDED_MESSAGE), usage)
        else:
            await self.close_request(request)

    @property
    def usage(self) -> Usage:
        """The total usage of the failed attempts."""
        return sum((action.usage for action in self.failed_attempts), Usage())

    def get_remaining_budget(self) -> ModelCallRequest:
        """Return the request with the usage of the failed attempts subtracted from its `tokens` and `cost_usd`."""
        if not self.failed_attempts:
            return self.request
        usage = self.usage
        request = self.request.model_copy()
        if request.tokens:
            request.tokens = max(0, request.tokens - usage.input_tokens - usage.output_tokens)
        if request.cost_usd:
            request.cost_usd = max(0, request.cost_usd - (usage.cost_usd or 0))
        return request

    def select_error(self, errors: list[PerdureError], *, has_new_failure_row: bool) -> PerdureError:
        """Return the error to raise after all models have failed. Temporal retries only an `UnavailableError`."""
        transient_error = next((error for error in errors if isinstance(error, UnavailableError)), None)
        if not transient_error:
            return ModelCallFailedError(str(errors[0]), self.usage)

        # `elapsed_seconds` includes time with no worker running, so a few attempts are made even after the deadline.
        remaining_seconds = self.runtime.settings.model_retry_seconds - self.elapsed_seconds
        has_too_many_failures = has_new_failure_row and len(self.failed_attempts) >= RETRY_ATTEMPT_COUNT
        if (remaining_seconds <= 0 or has_too_many_failures) and self.attempt_number >= RETRY_ATTEMPT_COUNT:
            return ModelCallFailedError(f"{transient_error} Gave up after {self.attempt_number} attempts.", self.usage)

        if retry_after := transient_error.retry_after:
            transient_error.retry_after = min(retry_after, remaining_seconds) if remaining_seconds > 0 else None
        return transient_error
