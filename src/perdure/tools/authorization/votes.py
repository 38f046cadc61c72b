"""Updates a call's approval state with new votes, an edit, and the rules that the policies require.

Rules only accumulate. A vote counts only for the arguments that its voter saw, so any change to them discards it.
"""

from dataclasses import dataclass
from typing import Any

from perdure.core.payloads.approvals import ApprovalRule, ApprovalState, ApprovalVote
from perdure.core.payloads.names import CHANGED_BY_MIDDLEWARE, make_pending_id
from perdure.core.payloads.steps import ToolCallRequest, make_step_key
from perdure.store.actions import CallAction, WaitAction
from perdure.store.ledger import Ledger
from perdure.tools.authorization.decisions import PolicyRequest

UNNAMED_VOTER = "someone unnamed"


@dataclass(frozen=True)
class ApprovalRound:
    """The votes that approved the pending request `id`. `edit` has any arguments that the last voter changed."""

    id: str
    votes: list[ApprovalVote]
    edit: dict[str, Any] | None


async def load_approval_round(ledger: Ledger, step: ToolCallRequest, row: CallAction | None) -> ApprovalRound | None:
    """Load the votes behind the approval in `step`. Return None if there is none, or it has already been counted."""
    decision = step.decision
    if not (row and decision and row.status == "pending" and decision.decision == "approve"):
        return None
    if decision.id != make_pending_id(row.key, "approval", row.owner):
        return None

    state = row.approvals
    requires_names = bool(state.open_rule and state.open_rule.count)
    responses = [decision]
    if requires_names:  # The decision is only the last vote, and the wait's row has all of them.
        wait = await ledger.require_action(make_step_key(step.task, step.path, decision.id), WaitAction)
        responses = wait.responses
    votes = [
        ApprovalVote(
            by=response.by or UNNAMED_VOTER, roles=response.roles or [], is_named=requires_names, reasons=state.reasons
        )
        for response in responses
    ]
    return ApprovalRound(decision.id, votes, decision.arguments)


def get_requested_arguments(previous: CallAction, edit: dict[str, Any] | None) -> Any:
    """Return the arguments with which a call is evaluated again: those before middleware, with `edit` applied.

    Middleware always starts from its original input, so that a change such as adding a fee is not applied twice.
    """
    changes = {name: value for name, value in (edit or {}).items() if (name, value) not in previous.input.items()}
    return previous.input_before_middleware | changes if changes else previous.input_before_middleware


def compute_approval_state(
    request: PolicyRequest,
    final_arguments: dict[str, Any],
    required_rules: list[ApprovalRule],
    approval_round: ApprovalRound | None,
) -> ApprovalState:
    """Return the call's approval state after an evaluation that produced `final_arguments` and `required_rules`."""
    previous = request.previous
    state = previous.approvals if previous else ApprovalState()
    requested_arguments = request.requested_call.action.input
    reviewed_arguments = previous.input if previous else requested_arguments

    if approval_round and approval_round.edit is not None:
        editor_vote = approval_round.votes[-1]
        _record_argument_change(state, reviewed_arguments, editor_vote.by)
        state.votes = [editor_vote]
        state.before_middleware = None
        reviewed_arguments = reviewed_arguments | approval_round.edit
    elif approval_round:
        state.votes += approval_round.votes

    if final_arguments != reviewed_arguments:
        _record_argument_change(state, reviewed_arguments, state.changed_by or CHANGED_BY_MIDDLEWARE)
    if final_arguments != requested_arguments:
        state.before_middleware = requested_arguments

    state.add_rules(required_rules)
    state.count_votes(request.task.record.user)
    return state


def _record_argument_change(state: ApprovalState, old_arguments: Any, changed_by: str) -> None:
    """Discard the votes in `state`. On the first change, also keep the arguments that the model gave."""
    if not state.changed_by:
        state.original = old_arguments
    state.changed_by = changed_by
    state.void_votes()
