"""Waiting for human input, and for the results of deferred calls.

A member notifies the root task when it starts and stops waiting, so that every response can be sent to the root.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from perdure.core.errors import NotWaitingError, PerdureError
from perdure.core.payloads.approvals import get_refusal_reason
from perdure.core.payloads.contract import Pending, Response, parse_payload
from perdure.core.payloads.names import DECIDED_BY_DEADLINE
from perdure.core.payloads.operations import CHECK_EDIT, NOTIFY_PENDING, POLL_DEFERRED_CALL, RECORD_PENDING
from perdure.core.payloads.steps import EditCheckRequest, PendingRequest
from perdure.workflows import versioning
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.scheduling import get_failure_reason, run_shielded, schedule, signal, stop

_MAX_STORED_DECISIONS = 200
_CHECK_EDIT_SECONDS = 15
_NOTIFY_RETRY = RetryPolicy(maximum_interval=timedelta(minutes=10), maximum_attempts=200)
# Each poll is a retry of one activity. A retry adds nothing to the history, and holds no worker while it waits.
# The activity names each delay. With a stated number of attempts, an unexpected error does not end the polling.
_POLL_RETRY = RetryPolicy(maximum_interval=timedelta(minutes=10), maximum_attempts=2**31 - 1)


class HumanInputManager:
    """Tracks a task's pending requests, and validates and counts the responses to them."""

    def __init__(self, ctx: TaskContext) -> None:
        self._ctx = ctx
        # All of these are by the id of what is pending.
        self.waiting: dict[str, Pending] = {}
        self._votes: dict[str, list[Response]] = {}  # the approvals that were too few to decide
        self._queues: dict[str, str | None] = {}  # where the tool's code is
        self._members: dict[str, str] = {}  # in the root task: the workflow id of the member that waits
        self._awaited: set[str] = set()  # the ids for which a call of `ask` has not returned

    @property
    def decided(self) -> dict[str, Response]:
        """The recent decisions, by the id of the pending request."""
        return self._ctx.task.decided

    async def ask(
        self,
        path: str,
        pending: Pending,
        *,
        about: str | None = None,
        wait: float | None = None,
        task_queue: str | None = None,
        polls: bool = False,
    ) -> Response:
        """Wait for a decision, for up to `wait` seconds. Waiting occupies no worker."""
        ctx = self._ctx
        request = PendingRequest(
            **ctx.build_step(path, pending.id),
            action_key=about,
            pending=pending,
            seconds=wait or ctx.task.settings.wait_seconds,
        )
        self._awaited.add(pending.id)
        try:
            summary = ctx.format_summary("Wait" if pending.kind == "deferred" else "Ask", pending.text)
            stored_request = await ctx.run(RECORD_PENDING, request, summary, local=True)
            if stored_request.response:
                self.decide(stored_request.response)
                return stored_request.response
            request.votes = self._votes[pending.id] = list(stored_request.votes)
            self._queues[pending.id] = task_queue or workflow.info().task_queue
            request.response = await self._wait_for_response(request, polls)
        except asyncio.CancelledError:
            request.is_closing = True
            await run_shielded(ctx.run(RECORD_PENDING, request, "Withdraw", local=True))
            raise
        finally:
            self._awaited.discard(pending.id)
            self._discard_pending(pending.id)
        summary = f"{request.response.by or 'Someone'} decided: {request.response.decision}"
        # If the response names nobody, the activity reads the sender's identity from the history. A local activity
        # would run before that event is written.
        local = bool(request.response.by) or not versioning.looks_up_anonymous_responder()
        return (await ctx.run(RECORD_PENDING, request, summary, local=local)).response or request.response

    def validate(self, payload: object) -> Response:
        """Parse a response, and raise `PerdureError` unless it is valid for a pending request."""
        response = parse_payload(Response, payload, "response")
        if first_response := self.decided.get(response.id):
            raise PerdureError(first_response.describe_conflict())
        if not (pending := self.waiting.get(response.id)):
            ids = ", ".join(self.waiting) or "none"
            raise NotWaitingError(f"Nothing with the id {response.id!r} is waiting. The ids that are: {ids}.")
        if fault := get_refusal_reason(pending, response):
            raise PerdureError(fault)
        return response

    async def respond(self, payload: object) -> Response:
        """Count a response, or raise the reason why it does not count."""
        response = self.validate(payload)
        if response.arguments is not None:
            response = self.validate(asdict(await self._validate_edit(response)))
        self.count(response)
        return response

    def count(self, response: Response) -> None:
        """Count a valid response. It decides, unless it is an approval and more are needed."""
        pending = self.waiting[response.id]
        if not pending.count:
            return self.decide(response)
        votes = self._votes.setdefault(pending.id, [])
        # The member counts for itself, since it can be sent responses too. Signals can overtake each other, so each
        # one has all the votes.
        if member := self._members.get(pending.id):
            self._ctx.send_signal(member, "perdure.votes", list(map(asdict, [*votes, response])))
        approves = response.decision == "approve" and response.arguments is None
        if not (approves and len(pending.approved_by) + 1 < pending.count):
            self._members.pop(pending.id, None)
            return self.decide(response)
        votes.append(response)
        self.waiting[pending.id] = _add_votes(pending, [response.by])
        return self._show_pending(self.waiting[pending.id])

    def decide(self, response: Response) -> None:
        """Resolve a pending request, and forward the decision to the member that waits for it. The first one wins."""
        self.decided.setdefault(response.id, response)
        self.waiting.pop(response.id, None)
        self._evict_old_decisions()
        if member := self._members.pop(response.id, None):
            self._ctx.send_signal(member, "perdure.decided", asdict(response))

    def add_member_request(self, member: str, pending: Pending, task_queue: str | None) -> None:
        """In the root task, register a request that the workflow `member` waits for."""
        if pending.count and pending.id in self.decided:  # the votes that decided it are on their way to the member
            return
        current_pending = self.waiting.get(pending.id, pending)
        self.waiting[pending.id] = _add_votes(current_pending, pending.approved_by)
        self._members[pending.id] = member
        self._queues[pending.id] = task_queue
        self._show_pending(self.waiting[pending.id])
        if response := self.decided.get(pending.id):
            self.decide(response)

    def remove_member_request(self, pending_id: str, response: Response | None) -> None:
        """In the root task, remove a member's request, and store its `response` if it has one."""
        self._members.pop(pending_id, None)
        self._discard_pending(pending_id)
        if response:
            self.decide(response)

    async def notify_root(self, pending_id: str, **fields: object) -> None:
        """In a member, signal a change of a pending request to the root task."""
        if link := self._ctx.task.link:
            await signal(
                link.root_id, "perdure.waits", {"id": pending_id, "member": workflow.info().workflow_id, **fields}
            )

    def _evict_old_decisions(self) -> None:
        """Bound `decided`. One workflow task can bring any number of decisions before their branches wake."""
        limit = _MAX_STORED_DECISIONS + len(self.waiting)
        if len(self.decided) <= limit:
            return
        if not versioning.retains_awaited_decisions():
            del self.decided[next(iter(self.decided))]
            return
        evictable_ids = [pending_id for pending_id in self.decided if pending_id not in self._awaited]
        for pending_id in evictable_ids[:-limit]:
            del self.decided[pending_id]

    def _discard_pending(self, pending_id: str) -> None:
        for mapping in (self.waiting, self._votes, self._queues):
            mapping.pop(pending_id, None)

    def _show_pending(self, pending: Pending) -> None:
        subject = "a result" if pending.kind == "deferred" else "a person"
        votes = f", approved by {len(pending.approved_by)} of {pending.count}" if pending.count else ""
        self._ctx.show_details(self._ctx.format_summary(f"Waiting for {subject}, id {pending.id}{votes}", pending.text))

    async def _wait_for_response(self, request: PendingRequest, polls: bool) -> Response:
        """Wait for the response. If none comes in time, the request is rejected."""
        pending = request.pending
        seconds = request.seconds
        background_tasks = []
        if pending.id in self.decided:
            return self.decided[pending.id]
        self.waiting[pending.id] = _add_votes(pending, [vote.by for vote in request.votes])
        try:
            await self._notify_root_of_pending(pending.id)
            background_tasks = list(map(asyncio.create_task, self._list_background_coroutines(request, polls)))
            self._show_pending(self.waiting.get(pending.id, pending))
            await workflow.wait_condition(
                lambda: pending.id in self.decided, timeout=seconds, timeout_summary=f"Deadline of {pending.id}"
            )
        except TimeoutError:
            timeout_reason = "No result came" if pending.kind == "deferred" else "Nobody answered"
            timeout_reason = "Too few people approved" if request.votes else timeout_reason
            self.decide(
                Response(pending.id, "reject", f"{timeout_reason} within {seconds:g} s.", by=DECIDED_BY_DEADLINE)
            )
        except asyncio.CancelledError:
            self.waiting.pop(pending.id, None)
            await run_shielded(self.notify_root(pending.id))
            raise
        finally:
            self.waiting.pop(pending.id, None)
            await stop(*background_tasks)
        response = self.decided[pending.id]
        await run_shielded(self.notify_root(pending.id, response=asdict(response)))
        return response

    def _list_background_coroutines(self, request: PendingRequest, polls: bool) -> list[Coroutine[Any, Any, Any]]:
        coroutines: list[Coroutine[Any, Any, Any]] = []
        if self._ctx.task.settings.has_pending_hook and request.pending.kind != "deferred":
            coroutines.append(schedule(NOTIFY_PENDING, request, "Tell someone", retry=_NOTIFY_RETRY))
        if polls:
            coroutines.append(self._poll_for_result(request))
        if (request.pending.count or 1) > 1:
            coroutines.append(self._record_votes(request))
        return coroutines

    async def _notify_root_of_pending(self, pending_id: str) -> None:
        if pending := self.waiting.get(pending_id):
            await self.notify_root(pending_id, pending=asdict(pending), task_queue=self._queues[pending_id])

    async def _poll_for_result(self, request: PendingRequest) -> None:
        options: dict[str, Any] = {"task_queue": self._queues[request.pending.id], "priority": self._ctx.get_priority()}
        if response := (
            await schedule(POLL_DEFERRED_CALL, request, "Poll for the result", retry=_POLL_RETRY, **options)
        ).response:
            self.decide(response)

    async def _record_votes(self, request: PendingRequest) -> None:
        """Put each vote in the ledger as it comes. Runs until cancelled."""
        recorded = 0

        async def record_vote() -> None:
            await schedule(RECORD_PENDING, request, f"{request.votes[-1].by} approved", local=True)
            await self._notify_root_of_pending(request.pending.id)

        while True:
            await workflow.wait_condition(lambda: len(request.votes) > recorded)  # noqa: B023 (awaited at once)
            recorded = len(request.votes)
            await run_shielded(record_vote())

    async def _validate_edit(self, response: Response) -> Response:
        """Have a worker with the tool's code validate new arguments. If they change nothing, they are dropped."""
        request = EditCheckRequest(task=self._ctx.task.key, response=response)
        queue = self._queues.get(response.id)
        check_task = asyncio.create_task(schedule(CHECK_EDIT, request, "Check the new arguments", task_queue=queue))
        with suppress(TimeoutError):
            await workflow.wait_condition(check_task.done, timeout=_CHECK_EDIT_SECONDS)
        if not check_task.done():
            await stop(check_task)
            raise PerdureError(f"No worker of the task queue {queue} checked the new arguments. Start one.")
        try:
            verdict = check_task.result()
        except FailureError as error:
            raise PerdureError(f"The new arguments could not be checked: {get_failure_reason(error)}") from None
        if verdict.fault:
            raise PerdureError(f"The new arguments were refused, and {response.id} still waits. {verdict.fault}")
        return replace(response, arguments=None) if verdict.unchanged else response


def _add_votes(pending: Pending, names: Sequence[str | None]) -> Pending:
    return replace(pending, approved_by=list(dict.fromkeys([*pending.approved_by, *filter(None, names)])))
