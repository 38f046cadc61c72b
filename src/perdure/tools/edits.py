"""Checks an approver's edit of a pending call before the workflow accepts the response.

An edit that is invalid or denied is refused with its reason, and the approval request stays open.
"""

from dataclasses import replace
from typing import Any

from perdure.core.hooks.calling import HookError
from perdure.core.payloads.approvals import ApprovalVote
from perdure.core.payloads.contract import USER_ROLE
from perdure.core.payloads.steps import EditVerdict, ToolCallRequest
from perdure.runtime.runtime import Runtime
from perdure.store.actions import CallAction, UndoAction
from perdure.tools.arguments import CORRECTION_ADVICE
from perdure.tools.authorization.votes import UNNAMED_VOTER, ApprovalRound
from perdure.tools.call import evaluate_call
from perdure.tools.invocation import CallRefusedError
from perdure.tools.pending import create_pending_request
from perdure.tools.validation import ActivityAttempt, CallContext, WorkerMismatchError

_MAX_REASON_CHARS = 1000


async def check_edit(runtime: Runtime, row: CallAction, attempt: ActivityAttempt, edit: dict[str, Any]) -> EditVerdict:
    """Evaluate the pending call in `row` as if `edit` had replaced those arguments, without recording anything."""
    task = await runtime.get_task(row.task)
    await runtime.placeholder_store.load_restored(task.masker)
    displayed_arguments = create_pending_request(task, row, None).arguments or {}
    for name, value in edit.items():
        if value == displayed_arguments.get(name) and value != row.input.get(name):
            return EditVerdict(fault=f"{name} is the masked or cut copy of its value. Send the value itself.")

    if row.input | edit == row.input:
        return EditVerdict(unchanged=True)
    if isinstance(row, UndoAction):
        return EditVerdict(fault="An undo has the arguments of the call that it takes back.")
    open_rule = row.approvals.open_rule
    if open_rule and open_rule.role == USER_ROLE:
        return EditVerdict(fault="A confirmation cannot change the arguments. Reject it, and say what to change.")

    step = ToolCallRequest(task=row.task, key=row.key, path=row.path, user_message_count=row.user_message_count or 0)
    reason = await _get_refusal_reason(CallContext(runtime, task, step, attempt), row, edit)
    return EditVerdict(fault=reason and task.build_redacted_preview(reason, _MAX_REASON_CHARS))


async def _get_refusal_reason(context: CallContext, row: CallAction, edit: dict[str, Any]) -> str | None:
    """Return why validation or a policy refuses the edited call, or None if it passes."""
    action = replace(row, version=row.arguments_version)
    approval_round = ApprovalRound(id="", votes=[ApprovalVote(by=UNNAMED_VOTER)], edit=edit)
    try:
        authorization = await evaluate_call(context, action, row, approval_round)
    except CallRefusedError as refusal:
        return str(refusal).removesuffix(CORRECTION_ADVICE)
    except (HookError, WorkerMismatchError) as error:
        return str(error)
    return authorization.refusal_reason
