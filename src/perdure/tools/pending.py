"""Builds the `Pending` request for a call that waits: an approval, a question, a deferred result or an unknown outcome.

The workflow holds the request in order to answer the `status` query, even when previews are disabled. It is therefore
in Temporal's history, so its text and arguments are masked and limited in size.
"""

from typing import Any

from perdure.core.masking.placeholders import map_strings
from perdure.core.payloads.approvals import REASON_TEXTS, ApprovalRule
from perdure.core.payloads.contract import MAX_GOAL_BYTES, Pending, Response
from perdure.core.payloads.names import PART_HIDDEN_NOTICE, make_pending_id
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import format_call, to_text
from perdure.runtime.task import RunningTask
from perdure.store.actions import CallAction, UndoAction
from perdure.tools.builtin.base import ask_coordinator, ask_person
from perdure.tools.invocation import Invocation

QUESTION_TOOLS = (ask_person, ask_coordinator)

_MAX_CALL_CHARS = 1000
_MAX_REFERENCE_CHARS = 1000
_MAX_CAUSE_CHARS = 2500
# These two limits apply only if the arguments are too large for a workflow to hold.
_MAX_ARGUMENT_CHARS = 2000
_MAX_ARGUMENT_COUNT = 100


def create_pending_request(task: RunningTask, row: CallAction, call: Invocation | None) -> Pending:
    """Describe what the call in `row` waits for. `call` is None if this attempt did not validate the call."""
    # A restored secret has lost the label that a masking pattern would match, so mask it by its value.
    arguments = map_strings(row.input, task.masker.mask_restored_secrets)
    call_text = task.build_redacted_preview(format_call(row.name, arguments), _MAX_CALL_CHARS)
    arguments = task.masking.mask_value(_truncate_large_arguments(task, arguments))

    full_call_text = " ".join(format_call(row.name, row.input).split())
    is_partly_hidden = arguments != row.input or call_text != full_call_text
    notice = f"{PART_HIDDEN_NOTICE} " if is_partly_hidden else ""
    subject = f"the undo of {call_text}" if isinstance(row, UndoAction) else call_text
    reference = row.reference and task.build_redacted_preview(row.reference, _MAX_REFERENCE_CHARS)

    if row.status == "unknown":
        cause = task.build_redacted_preview(row.cause or "", _MAX_CAUSE_CHARS)
        text = f"{notice}Did {subject} take effect? {_describe_running_attempt(row)}Its outcome is unknown: {cause}"
        request_id = make_pending_id(row.key, "unknown", row.owner)
        return Pending(request_id, "unknown_outcome", text, row.name, arguments, reference=reference)

    if row.status == "deferred":
        text = f"The result of {subject} is to come, with the reference {reference}."
        request_id = make_pending_id(row.key, "deferred", row.owner)
        return Pending(request_id, "deferred", text, row.name, arguments, reference=reference)

    approval_state = row.approvals
    if call and call.tool in QUESTION_TOOLS and not approval_state.open_rule:
        tool_name = ask_coordinator.name if call.tool is ask_coordinator else None
        request_id = make_pending_id(row.key, "question", row.owner)
        return Pending(request_id, "question", arguments["question"], tool_name, user=task.record.user)

    reason = " ".join(REASON_TEXTS[reason_code] for reason_code in approval_state.reasons) or None
    text = " ".join(filter(None, [f"{notice}Approve {subject}?", reason]))
    rule_fields = (approval_state.open_rule or ApprovalRule()).to_pending_fields(task.record.user)
    request_id = make_pending_id(row.key, "approval", row.owner)
    return Pending(request_id, "approval", text, row.name, arguments, reason=reason, **rule_fields)


def attribute_answer(task: RunningTask, question: CallAction, response: Response) -> str:
    """Return the result of a question. It names the responder if the task has a user and someone else answered."""
    text = response.text or ""
    if question.name == ask_coordinator.name or task.record.user in (None, response.by):
        return text
    return render_prompt("answered_by_other", responder=response.by, text=text)


def _truncate_large_arguments(task: RunningTask, arguments: Any) -> Any:
    if len(to_text(arguments)) <= MAX_GOAL_BYTES:
        return arguments
    first_arguments = list(arguments.items())[:_MAX_ARGUMENT_COUNT]
    return {name: task.build_redacted_preview(to_text(value), _MAX_ARGUMENT_CHARS) for name, value in first_arguments}


def _describe_running_attempt(row: CallAction) -> str:
    """Return a warning, with a trailing space, if the attempt of an unknown call is not known to have ended."""
    if row.ended_at:
        return ""
    warning = "It is still running, or its worker is unreachable, so it may take effect later. "
    if row.effect == "once":
        warning += "A retry waits for it while its worker is alive. "
    return warning
