"""The pipeline of a tool call: resolve → validate → authorize → claim → execute → record → filter result.

1. Resolve: find the tool, both as the task pinned it and as it is deployed now (`validation.py`).
2. Validate: check the JSON arguments against the tool's signature, and bind them to it (`validation.py`).
3. Authorize: evaluate the ordered list of policies, and count the approvers' votes (`authorization/`).
4. Claim: for a write, take the call's ledger row with a compare-and-set, so that only one attempt runs (`execution/`).
5. Execute: run the tool, with the timeout and the retries that its effect allows (`execution/`).
6. Record: store the result or the error in the ledger row, or mark the outcome as unknown (`execution/`).
7. Filter result: pass the output through `after_tool` middleware (`result_filter.py`).

Every caller uses this pipeline: a model's reply, a plan's step, an operator's retry, a fork and an undo.

An activity never waits for a person, a timer or a webhook. It returns an outcome that says what the call waits for. The
workflow waits, and then runs the activity again with the decision. The call's ledger row carries the state between
those runs, and across crashes:

    (no row) → pending → executing → succeeded, failed, deferred or unknown

A call that is not claimed yet starts from stage 1 each time, so its authorization is never stale. A read that needs no
approval has no row until it ends.
"""

import time
from dataclasses import replace
from functools import partial
from typing import Any, cast

from perdure.core.errors import UnavailableError
from perdure.core.hooks.calling import HookError
from perdure.core.payloads.contract import Response
from perdure.core.payloads.names import (
    DECIDED_BY_DEADLINE,
    DECIDED_BY_LATER_TURN,
    DECIDED_BY_RESULT,
    DECIDED_BY_STAND_IN,
)
from perdure.core.payloads.steps import CallOutcome, ToolCallRequest
from perdure.core.utils.text import compute_digest, make_preview
from perdure.runtime.runtime import Runtime
from perdure.store.actions import CallAction, ToolAction, UndoAction
from perdure.store.business_keys import ClaimConflictError
from perdure.tools import catalog, files
from perdure.tools.authorization.decisions import Allow, Deny, Hold, PolicyRequest, UseResult
from perdure.tools.authorization.policies import AuthorizationResult, authorize_call
from perdure.tools.authorization.votes import ApprovalRound, get_requested_arguments, load_approval_round
from perdure.tools.execution import workflow_calls
from perdure.tools.execution.dispatch import NOBODY_TO_ASK_MESSAGE, execute_call
from perdure.tools.execution.recovery import resume_call
from perdure.tools.invocation import CallRefusedError, Invocation, create_error_output
from perdure.tools.outcome import create_outcome
from perdure.tools.pending import attribute_answer
from perdure.tools.result_filter import filter_result
from perdure.tools.validation import (
    ActivityAttempt,
    CallContext,
    WorkerMismatchError,
    resolve_and_validate,
    resolve_tool,
    validate_call,
)

_WORKER_MISMATCH_RETRY_SECONDS = 2
_MAX_CONFLICTS_PER_ATTEMPT = 20
_MAX_TOOL_NAME_CHARS = 128  # a model can call a tool that does not exist, by a name of any length


class AuthorizationChangedError(Exception):
    """The policies stopped allowing a call while it waited to start. The message gives the reason."""


async def run_tool_call(runtime: Runtime, step: ToolCallRequest, attempt: ActivityAttempt) -> CallOutcome:
    """Advance a tool call as far as possible, and return its result or what it waits for.

    Raises:
        UnavailableError: Temporal must retry the activity, possibly on another worker.
        PerdureError: The tool raised a non-retryable error, which fails the task.
    """
    context = await _load_context(runtime, step, attempt)
    pipeline = _CallPipeline(context)

    # Stages 1 to 6.
    try:
        row = await pipeline.advance_call()
    except WorkerMismatchError as mismatch:
        if step.on_blocked == "report":
            return CallOutcome(status="pending", blocked_reason=str(mismatch))
        raise UnavailableError(str(mismatch), retry_after=_WORKER_MISMATCH_RETRY_SECONDS) from None
    if isinstance(row, Hold):
        return CallOutcome(status="pending", blocked_reason=row.reason, blocking_call=row.blocking_call)

    if row.status == "deferred":
        row = await runtime.deferrals.register_reference(row, attempt.workflow_id)
    elif step.decision and step.decision.by == DECIDED_BY_RESULT:
        # A client recorded this result, and only a worker can notify the ledger's listeners.
        await runtime.ledger.notify_if_finished(row)

    # Stage 7.
    call = pipeline.call
    row = await filter_result(runtime, attempt, row, call)

    await runtime.call_states.complete_undo(row)
    if row.is_finished:
        runtime.transcripts.cache_output(row)
    if call and call.fatal_error:
        raise call.fatal_error
    return create_outcome(context.task, step, row, call)


async def evaluate_call(
    context: CallContext, action: CallAction, previous: CallAction | None, approval_round: ApprovalRound | None = None
) -> AuthorizationResult:
    """Resolve, validate and authorize a call (stages 1 to 3), without recording anything.

    Args:
        context: The task and the activity attempt that make the call.
        action: The call, not yet validated.
        previous: The call as it was last authorized, or None if it is new.
        approval_round: The votes, and any edit, that have arrived since then.

    Raises:
        CallRefusedError: The tool does not resolve, or the arguments are invalid.
        HookError: A function of the app raised an exception.
        WorkerMismatchError: The call needs a worker with a different version of the tool.
    """
    edit = approval_round.edit if approval_round else None
    if previous:
        action = replace(action, input=get_requested_arguments(previous, edit))

    spec, tool = await resolve_tool(context, action)
    call = await validate_call(context, spec, tool, action)
    request = PolicyRequest(
        context=context, spec=spec, call=call, requested_call=call, previous=previous, is_edit=edit is not None
    )
    return await authorize_call(request, approval_round)


async def _load_context(runtime: Runtime, step: ToolCallRequest, attempt: ActivityAttempt) -> CallContext:
    """Load the calling task. An undo or a retry runs as the task that made the original call, which may be a member."""
    if step.operation == "call":
        return CallContext(runtime, await runtime.get_task(step.task), step, attempt)
    source = await runtime.ledger.require_action(step.source, CallAction)
    return CallContext(runtime, await runtime.get_task(source.task), step, attempt, source)


class _CallPipeline:
    """Starts, resumes or cancels one tool call, within one attempt of its activity.

    In these methods, `row` is the call as the ledger has it, or None if it has no row yet. `action` is an unrecorded
    copy, which the stages complete and then record.
    """

    def __init__(self, context: CallContext) -> None:
        self.call: Invocation | None = None  # set when the call has been validated
        self._context = context
        self._runtime = context.runtime
        self._call_states = context.runtime.call_states
        self._step = context.step

    async def advance_call(self) -> CallAction | Hold:
        """Run the remaining stages. Start again from the ledger if the call loses a race with another call."""
        row = await self._load_row() if self._may_have_row() else None
        for _ in range(_MAX_CONFLICTS_PER_ATTEMPT):
            try:
                return await self._advance_from_row(row)
            except ClaimConflictError, AuthorizationChangedError:
                row = await self._load_row()
        raise UnavailableError(
            f"The call's claim conflicted with other calls {_MAX_CONFLICTS_PER_ATTEMPT} times.", retry_after=1
        )

    async def _advance_from_row(self, row: CallAction | None) -> CallAction | Hold:
        """Choose the next stage from the status of `row` and from what the workflow requests."""
        step = self._step
        if row and row.is_finished:
            return row
        if row and step.report:
            return await workflow_calls.conclude_agent_call(self._runtime, row, step.report)

        action = await self._create_action(row)
        if row and row.is_claimed:
            return await self._resume_claimed_call(action, row)
        if step.is_closing:
            return await self._cancel_unstarted_call(action, row)
        if row and step.decision and step.decision.decision in ("reject", "answer"):
            return await self._record_answer_or_rejection(row, step.decision)

        try:
            return await self._start_call(action, row)
        except CallRefusedError as refusal:
            return await self._record_failure(action, refusal.output)
        except HookError as error:
            return await self._record_failure(action, create_error_output("failed", str(error)))

    async def _start_call(self, action: CallAction, row: CallAction | None) -> CallAction | Hold:
        """Take a call that has not started through stages 1 to 6, or until it must wait."""
        if self._step.woken_by:  # This ends a sleep, which was authorized when it began.
            self.call = await resolve_and_validate(self._context, action)
            return await execute_call(self._context, self.call, row)

        # Resolve, validate and authorize.
        authorization, approval_round = await self._evaluate_with_votes(action, row)
        call = authorization.call
        self.call = call
        if isinstance(authorization.decision, Hold):
            return authorization.decision
        for audit_row in authorization.audit_rows:
            await self._runtime.ledger.record_action(audit_row)

        match authorization.decision:
            case Deny(error, message):
                return await self._record_failure(call.action, create_error_output(error, message))
            case UseResult() as decision:
                return await self._record_supplied_result(call.action, decision)
            case Allow():
                row = await self._record_approval_state(call.action, row, approval_round)
        if row and row.status != "pending":  # A concurrent attempt of this activity has advanced the call.
            return await self._advance_from_row(row)
        if row and row.approvals.open_rule:  # The workflow must request an approval.
            return row

        # Claim, execute and record. If the call waits for a lock or a retry first, it is authorized again.
        call.authorized_at = time.monotonic()
        call.reauthorize = partial(self._reauthorize_call, call, call.action)
        return await execute_call(self._context, call, row)

    async def _evaluate_with_votes(
        self, action: CallAction, row: CallAction | None
    ) -> tuple[AuthorizationResult, ApprovalRound | None]:
        """Evaluate the call with the votes that the workflow has collected. Also return the round that was counted."""
        approval_round = await load_approval_round(self._runtime.ledger, self._step, row)
        authorization = await evaluate_call(self._context, action, row, approval_round)
        if approval_round and approval_round.edit is not None and authorization.refusal_reason:
            # The edit passed `check_edit` when it was submitted, but is refused now. Reopen the request without it.
            approval_round = ApprovalRound(approval_round.id, votes=[], edit=None)
            authorization = await evaluate_call(self._context, action, row, approval_round)
        return authorization, approval_round

    async def _reauthorize_call(self, call: Invocation, previous: CallAction) -> None:
        """Evaluate the policies again, immediately before an attempt claims a call that has waited.

        Raises:
            AuthorizationChangedError: The call may no longer run as `previous`.
        """
        row = await self._runtime.ledger.get_action(previous.key)
        if isinstance(row, CallAction) and row.is_claimed:
            previous = row
        try:
            authorization = await evaluate_call(self._context, await self._create_action(previous), previous)
        except (CallRefusedError, HookError) as error:
            raise AuthorizationChangedError(str(error)) from None
        if reason := _get_blocking_reason(authorization, previous):
            raise AuthorizationChangedError(reason)
        call.business_keys = authorization.call.business_keys

    async def _resume_claimed_call(self, action: CallAction, row: CallAction) -> CallAction:
        """Continue a call that an earlier attempt started.

        The call may have taken effect. So if it can no longer run, it is not recorded as failed: its outcome is
        unknown until a late result or a person settles it.
        """
        try:
            self.call = await resolve_and_validate(self._context, action)
            self.call.reauthorize = partial(self._reauthorize_call, self.call, row)
            return await resume_call(self._context, self.call, row)
        except WorkerMismatchError:
            if not self._step.is_closing:  # A cancellation must not wait for a deployment.
                raise
            reason = "The tool has changed since the call began."
        except (CallRefusedError, HookError, AuthorizationChangedError) as error:
            reason = str(error)

        row = await self._runtime.ledger.require_action(row.key, CallAction)
        if row.is_finished:
            return row
        step = self._step
        if step.decision and step.decision.decision == "retry":
            step = step.model_copy(update={"decision": replace(step.decision, text=f"It was not retried. {reason}")})
        return await resume_call(replace(self._context, step=step), None, row)

    async def _cancel_unstarted_call(self, action: CallAction, row: CallAction | None) -> CallAction:
        """Record the cancellation, unless a concurrent attempt has just claimed the call."""
        cancelled_action = replace(
            action,
            status="cancelled",
            output=create_error_output("cancelled", "The call was cancelled before it took effect."),
            owner=self._context.attempt.run_id,
            decided_by=self._step.cancelled_by,
        )
        if row and row.agent_usage:
            task = self._context.task
            cancelled_action.output = await workflow_calls.describe_cancelled_agent_call(self._runtime, task, row)
            cancelled_action.add_metadata(row.metadata)

        row = await self._call_states.finish_unclaimed(cancelled_action)
        return await self._resume_claimed_call(action, row) if row.is_claimed else row

    async def _record_approval_state(
        self, action: CallAction, row: CallAction | None, approval_round: ApprovalRound | None
    ) -> CallAction | None:
        """Store the call's rules, votes and arguments, and return its row. A new call that can run now gets no row."""
        open_rule = action.approvals.open_rule
        if open_rule and self._context.skips_writes:
            raise CallRefusedError("rejected", NOBODY_TO_ASK_MESSAGE)
        if row is None:
            return await self._call_states.record_pending(action) if open_rule else None
        if row.approvals.open_rule and not approval_round:  # Any new rule is requested after the open one.
            return row

        is_unchanged = (
            action.approval == (row.approvals.to_payload() or None)
            and action.input == row.input
            and action.write_digest == row.write_digest
        )
        if is_unchanged and not approval_round:
            return row

        # A request's id is derived from `owner`. Changing it keeps a vote on the old request from counting again.
        owner = compute_digest(row.owner, approval_round.id) if approval_round else row.owner
        row = await self._call_states.update_pending(replace(action, owner=owner, deadline=row.deadline), row)
        if row.status == "pending" and (row.approval, row.input) != (action.approval, action.input):
            raise UnavailableError("Another attempt has changed the call's approvals.", retry_after=0.1)
        return row

    async def _record_supplied_result(self, action: CallAction, decision: UseResult) -> CallAction:
        """Record a result without running the tool. The call is stored as a read, so that it is never undone."""
        action = replace(
            action, status="succeeded", effect="read", output=decision.output, decided_by=decision.decided_by
        )
        if decision.decided_by == DECIDED_BY_STAND_IN:
            await files.adopt_result_files(self._runtime, self._context.task, action)
        return await self._call_states.finish_unclaimed(action)

    async def _record_answer_or_rejection(self, row: CallAction, response: Response) -> CallAction:
        """End a pending call with a person's answer to its question, or with its rejection."""
        row = replace(row, decided_by=response.by)
        if response.decision == "answer":
            answer = attribute_answer(self._context.task, row, response)
            return await self._call_states.finish_unclaimed(replace(row, status="succeeded", output=answer))
        return await self._record_failure(row, create_error_output("rejected", _describe_rejection(response)))

    async def _record_failure(self, action: CallAction, output: dict[str, Any]) -> CallAction:
        return await self._call_states.finish_unclaimed(replace(action, status="failed", output=output))

    def _may_have_row(self) -> bool:
        """Return False for the first attempt of a new call, which saves a query on the most common path."""
        step = self._step
        is_follow_up = bool(step.decision or step.report or step.woken_by or step.is_closing)
        return is_follow_up or self._context.attempt.may_have_run

    async def _load_row(self) -> CallAction | None:
        row = cast(CallAction | None, await self._runtime.ledger.get_action(self._step.key))
        if row is None or self._step.is_closing:
            return row

        # Resetting a cancelled task resumes it in a new run, so a call that the cancellation stopped can run after all.
        was_cancelled_with_task = row.status == "cancelled" and not row.decided_by
        if was_cancelled_with_task and row.owner and row.owner != self._context.attempt.run_id:
            return await self._call_states.reopen_cancelled(row)
        return row

    async def _create_action(self, row: CallAction | None) -> CallAction:
        """Build the call as an unrecorded action. If it has a `row`, use that row's arguments and approvals."""
        step = self._step
        task = self._context.task
        tool_name, arguments = await self._load_name_and_arguments()
        spec = catalog.get_pinned_spec(task, tool_name)
        recorded_call = row or self._context.source
        recorded_version = recorded_call.arguments_version if recorded_call else None

        action = task.create_action(
            UndoAction if step.operation == "undo" else ToolAction,
            step,
            name=make_preview(tool_name, _MAX_TOOL_NAME_CHARS),
            parent=step.source or None,
            input=arguments,
            effect=spec and spec.effect,
            version=recorded_version or (spec and spec.version),
            decided_by=step.decision.by if step.decision else step.by,
        )
        if row is None:
            return action
        return replace(action, input=row.input, approval=row.approval, **row.write_identity)

    async def _load_name_and_arguments(self) -> tuple[str, dict[str, Any] | str]:
        """Read the request from the call that is undone or retried, from a plan's step, or from a model's reply."""
        step = self._step
        if source := self._context.source:
            return source.name, source.input if step.operation == "undo" else source.input_before_middleware
        if step.direct:
            return step.direct.tool, step.direct.arguments
        exchange = await self._runtime.transcripts.get_exchange(step.source)
        requested_call = exchange.calls[step.index]
        return requested_call.tool, requested_call.arguments


def _get_blocking_reason(authorization: AuthorizationResult, previous: CallAction) -> str | None:
    """Return why a call that was authorized as `previous` may not start now, or None if it may."""
    action = authorization.call.action
    if isinstance(authorization.decision, Hold):
        return authorization.decision.reason
    if authorization.refusal_reason:
        return authorization.refusal_reason
    if action.input != previous.input:
        return "Middleware now changes its arguments."
    if action.approvals.open_rule:
        return "It now needs an approval that it does not have."
    return None


def _describe_rejection(response: Response) -> str:
    """Return the message that tells the model who rejected its call."""
    if response.by == DECIDED_BY_LATER_TURN:
        return "This was withdrawn in a later turn of the conversation. Do not ask for it again."
    if response.by == DECIDED_BY_DEADLINE:
        return f"This request has expired. {response.text}"
    return f"A person declined this: {response.text}" if response.text else "A person declined this."
