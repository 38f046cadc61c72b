"""The activities that record a pending request and its votes in the ledger, and notify people of it."""

from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta

from temporalio import activity

from perdure.core.hooks.calling import call_hook_with_retries
from perdure.core.masking.placeholders import InvalidPlaceholderError, find_tags
from perdure.core.payloads.base import EmptyPayload
from perdure.core.payloads.contract import Pending, Response
from perdure.core.payloads.names import DECIDED_BY_RESULT, DECIDED_BY_STAND_IN, make_inbox_path
from perdure.core.payloads.steps import PendingDecision, PendingRequest
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import make_preview
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.action_metadata import WaitMetadata
from perdure.store.actions import CallAction, WaitAction
from perdure.store.ledger import Ledger

_MAX_RESPONDER_CHARS = 200


async def record_pending_request(runtime: Runtime, request: PendingRequest) -> PendingDecision:
    """Record that a request is open, has new votes, is decided or is withdrawn, and return its recorded decision.

    The first recorded decision is final, even after a workflow reset.
    """
    task = await runtime.get_task(request.task)
    pending = request.pending
    response = request.response
    if task.trial and task.trial.writes == "skip" and pending.kind == "approval":
        # In such a trial only a plan's approval reaches this activity, and none of the plan's writes will run.
        response = Response(pending.id, "approve", by=DECIDED_BY_STAND_IN)
    if response and not response.by:
        response = await _identify_responder(runtime, task, response, pending.id)

    new_wait = await _create_wait_action(runtime, task, request)
    wait = await runtime.ledger.record_action(new_wait)
    if not (response or request.is_closing):
        response = await _get_response_from_outcome(runtime.ledger, request)

    has_votes = bool(response or request.votes)
    if has_votes:
        wait = await runtime.ledger.record_votes(wait, request.votes, response)
    # A row that already exists may have been withdrawn by a run that has since been reset.
    should_reopen = not has_votes and wait is not new_wait
    if request.is_closing or should_reopen:
        wait = await runtime.ledger.set_waiting(request.key, waiting=not request.is_closing)
    return PendingDecision(response=wait.response, votes=[] if wait.response else wait.responses)


async def call_on_pending_hook(runtime: Runtime, request: PendingRequest) -> EmptyPayload:
    """Call the agent's `on_pending` hook. A member without one uses the hook of the nearest team that has one."""
    task = await runtime.get_task(request.task)
    while not task.spec.task_settings.has_pending_hook and task.record.parent:
        task = await runtime.get_task(task.record.parent)
    hook = runtime.get_agent(task).on_pending
    if not hook:
        return EmptyPayload()

    pending = await _unmask_pending(runtime, request)
    server_url = runtime.settings.server_url
    link = server_url + make_inbox_path(task.record.root_id, pending.id) if server_url else None
    tool_context = runtime.create_tool_context(task.record, request.key)
    await call_hook_with_retries(hook, tool_context, replace(pending, link=link))
    return EmptyPayload()


async def _identify_responder(runtime: Runtime, task: RunningTask, response: Response, pending_id: str) -> Response:
    """Set `by` on an anonymous response to the identity of the Temporal client that sent it, if the history has one."""
    # A response for a member is usually sent to the root task, and one for a repair to the repair's own workflow.
    workflow_ids = dict.fromkeys([task.record.root_id, activity.info().workflow_id or ""])
    for workflow_id in workflow_ids:
        if identity := await runtime.workflows.get_responder_identity(workflow_id, pending_id):
            # Drop the roles, because a client's identity must not count as a named person for an `Approval`.
            responder = make_preview(f"Temporal client {identity}", _MAX_RESPONDER_CHARS)
            response = replace(response, by=responder, roles=None)
    return response


async def _create_wait_action(runtime: Runtime, task: RunningTask, request: PendingRequest) -> WaitAction:
    pending = request.pending
    wait = task.create_action(WaitAction, request, name=pending.kind, status="pending", parent=request.action_key)
    wait.input = asdict(await _unmask_pending(runtime, request))
    wait.owner = pending.role
    wait.deadline = get_utc_now() + timedelta(seconds=request.seconds) if request.seconds else None
    activity_info = activity.info()
    if activity_info.workflow_type == "AgentRepair":
        wait.add_metadata(WaitMetadata(repair_workflow_id=activity_info.workflow_id))
    return wait


async def _get_response_from_outcome(ledger: Ledger, request: PendingRequest) -> Response | None:
    """Return a response if the request is about the outcome of a call, and the ledger already has that outcome.

    The signal that reports the outcome may have failed, been dropped by a reset, or arrived before the wait began.
    """
    pending = request.pending
    if pending.kind not in ("deferred", "unknown_outcome"):
        return None
    call = await ledger.require_action(request.action_key or "", CallAction)
    if call.is_finished or (pending.kind == "deferred" and call.status != "deferred"):
        return Response(pending.id, "complete" if call.status == "succeeded" else "fail", by=DECIDED_BY_RESULT)
    return None


async def _unmask_pending(runtime: Runtime, request: PendingRequest) -> Pending:
    """Return the pending request with the real arguments or question, which Temporal's history has only masked.

    An approver must see the real values, because a model could hide anything by formatting it as a password.
    """
    pending = request.pending
    if request.action_key and pending.tool:
        call = await runtime.ledger.require_action(request.action_key, CallAction)
        return replace(pending, arguments=call.input, reference=call.reference or pending.reference)

    task = await runtime.get_task(request.task)
    if pending.kind == "question" and find_tags(pending.text):
        return replace(pending, text=await runtime.placeholder_store.reveal_secrets(task.record, pending.text))

    if pending.arguments and task.masking.enabled:  # Only the approval of a plan has arguments without a tool.
        with suppress(InvalidPlaceholderError):  # A step with an invalid placeholder will be refused anyway.
            steps = await runtime.placeholder_store.restore_secrets(task.masker, pending.arguments, allow_certain=False)
            return replace(pending, arguments=steps)
    return pending
