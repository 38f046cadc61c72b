"""The queries, signals and updates of a workflow that runs on the engine."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from perdure.core.errors import InvalidValueError, NotWaitingError, PerdureError
from perdure.core.payloads.contract import MAX_GOAL_BYTES, Budget, Pending, Response, TaskStatus, check_name
from perdure.core.payloads.names import DECIDED_BY_RESULT, NOTICE_SIGNAL, SETTLED_SIGNAL, WAKE_SIGNAL
from perdure.core.utils.text import count_bytes, replace_surrogates
from perdure.workflows import versioning
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.member_budgets import REPLY_SIGNAL, REQUEST_SIGNAL
from perdure.workflows.engine.state import LimitKind

# Anyone can send a signal by hand, and a bad one must not end the task.
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


class Handlers:
    """A workflow's base class.

    The handlers' arguments are typed `Any` and validated here, because the SDK would drop or garble one that does not
    decode.
    """

    engine: Engine
    state = "running"

    @workflow.query(description="State, usage, plan, and what waits for a person.")
    def status(self) -> TaskStatus:
        """Return the task's current status."""
        engine = self.engine
        pending = list(engine.human_input.waiting.values())
        state = "waiting" if pending else "queued" if engine.queue.queued else self.state
        state = "sleeping" if state == "running" and engine.turn.idle else state
        running = list(engine.calls.running.values())
        members = sorted(engine.team.working_members)
        queued_calls = engine.calls.window.queued_count
        return TaskStatus(state, engine.budget.spent, engine.task.plan, pending, running, members, queued_calls)

    @workflow.update(description='Decide something pending: {"id", "decision", "text", "by", "roles", …}.')
    async def respond(self, response: Any) -> Response:
        """Apply a response to a pending request, and return the accepted response."""
        # A reset sends earlier updates and signals again. Temporal's SDK interleaves them the first time, but replays
        # the signals first. So let those that came with this update go first in both cases.
        if versioning.handles_signals_before_updates():
            await workflow.wait_condition(lambda: True)
        with (
            _convert_to_application_error()
        ):  # it is validated again, since another answer can arrive between the validator and here
            return await self.engine.human_input.respond(response)

    @respond.validator
    def _validate_response(self, response: Any) -> None:
        with _convert_to_application_error():
            self.engine.human_input.validate(response)

    @workflow.signal(name="respond", description="As the update, but a refusal is only logged.")
    async def respond_by_signal(self, response: Any = None, *_surplus: Any) -> None:
        """Apply a response to a pending request, or log why it was refused."""
        try:
            await self.engine.human_input.respond(response)
        except PerdureError as refusal:
            workflow.logger.warning("respond was ignored: %s", refusal)

    @workflow.signal(description="Text for the next model call.")
    def steer(self, text: Any = None, *_surplus: Any) -> None:
        """Add the user's `text` to the next model call."""
        if isinstance(text, str) and text.strip() and count_bytes(text) <= MAX_GOAL_BYTES:
            self.engine.steer(replace_surrogates(text))
        else:
            workflow.logger.warning("steer was ignored: it takes a string, of up to %d bytes", MAX_GOAL_BYTES)

    @workflow.signal(name=NOTICE_SIGNAL, description="Internal: text for the next model call that is not the user's.")
    def add_notice(self, text: Any = None, *_surplus: Any) -> None:
        """Add `text`, which is not from the user, to the next model call."""
        if isinstance(text, str) and count_bytes(text) <= MAX_GOAL_BYTES:
            self.engine.steer(replace_surrogates(text), is_from_user=False)

    @workflow.update(description='Cancel one running tool call, and let the task go on: {"id", "by"}.')
    def cancel_action(self, request: Any) -> None:
        """Cancel the running tool call `request["id"]`."""
        self.engine.calls.interrupt(request["id"], request.get("by") or "an operator")

    @cancel_action.validator
    def _validate_cancel(self, request: Any) -> None:
        running = list(self.engine.calls.running)
        if not isinstance(request, dict) or request.get("id") not in running:
            ids = ", ".join(running) or "none"
            team = ", ".join(sorted(self.engine.team.working_members))
            member_hint = f" These members may be running others: {team}." if team else ""
            raise ApplicationError(
                f'Give {{"id": …}} of a running action. The ids that are running: {ids}.{member_hint}'
            )
        try:
            check_name("by", str(request.get("by") or "-"))
        except InvalidValueError as error:
            raise ApplicationError(str(error)) from None

    @workflow.signal(name="perdure.decided", description="Internal: a decision that was validated elsewhere.")
    def receive_decision(self, response: Any = None, *_surplus: Any) -> None:
        """Store a response that another workflow of the tree has validated."""
        with suppress(*_MALFORMED):
            self.engine.human_input.decide(Response(**response))

    @workflow.signal(name="perdure.votes", description="Internal: the votes that the root task has been sent.")
    def receive_votes(self, votes: Any = None, *_surplus: Any) -> None:
        """Count the votes that the root task forwards."""
        for vote in votes if isinstance(votes, list) else ():
            with suppress(PerdureError):  # it has been counted already
                self.engine.human_input.count(self.engine.human_input.validate(vote))

    @workflow.signal(name=SETTLED_SIGNAL, description="Internal: the ledger has the outcome of a deferred call.")
    def receive_deferred_outcome(self, payload: Any = None, *_surplus: Any) -> None:
        """Resolve the pending requests of deferred calls whose outcome is in the ledger."""
        with suppress(*_MALFORMED):
            for pending_id in payload["ids"]:
                self.engine.human_input.decide(
                    Response(str(pending_id), "fail" if payload["failed"] else "complete", by=DECIDED_BY_RESULT)
                )

    @workflow.signal(name="perdure.waits", description="Internal: a member starts or stops waiting for a person.")
    def update_member_request(self, payload: Any = None, *_surplus: Any) -> None:
        """Add a member's pending request to this task's, or remove it."""
        with suppress(*_MALFORMED):
            if pending := payload.get("pending"):
                self.engine.human_input.add_member_request(
                    payload["member"], Pending(**pending), payload.get("task_queue")
                )
            else:
                self.engine.human_input.remove_member_request(
                    payload["id"], payload.get("response") and Response(**payload["response"])
                )

    @workflow.signal(name="perdure.question", description="Internal: a member asks its coordinator.")
    def receive_member_question(self, question: Any = None, *_surplus: Any) -> None:
        """Queue a member's question for this task's model."""
        with suppress(*_MALFORMED):
            self.engine.team.receive_question(
                {name: str(question[name]) for name in ("member", "id", "key", "assignment")}
            )

    @workflow.signal(name=REQUEST_SIGNAL, description="Internal: a member requests more budget.")
    def receive_budget_request(self, request: Any = None, *_surplus: Any) -> None:
        """Store a member's request for more budget."""
        with suppress(*_MALFORMED):
            kind: LimitKind = "steps" if request["kind"] == "steps" else "tokens"
            self.engine.team.receive_budget_request(str(request["member"]), kind)

    @workflow.signal(name=REPLY_SIGNAL, description="Internal: the coordinator's reply to a request for more budget.")
    def receive_budget(self, budget: Any = None, *_surplus: Any) -> None:
        """Apply the budget in the coordinator's reply."""
        with suppress(*_MALFORMED):
            if self.engine.task.link:
                self.engine.extensions.receive_reply(Budget(**budget))

    @workflow.signal(name=WAKE_SIGNAL, description="Internal: this turn may be able to go on.")
    def wake(self, *_surplus: Any) -> None:
        """Retry the steps that are queued behind another turn."""
        self.engine.turn.wake()

    @workflow.signal(name="perdure.idle", description="Internal: a member only waits, or works again.")
    def receive_member_idle(self, payload: Any = None, *_surplus: Any) -> None:
        """Record whether a member is idle."""
        with suppress(*_MALFORMED):
            self.engine.queue.mark_member(str(payload["member"]), idle=bool(payload["idle"]))


@contextmanager
def _convert_to_application_error() -> Iterator[None]:
    try:
        yield
    except PerdureError as error:
        kind = error.failure_type if isinstance(error, NotWaitingError) else "PerdureError"
        raise ApplicationError(str(error), type=kind, non_retryable=True) from None
