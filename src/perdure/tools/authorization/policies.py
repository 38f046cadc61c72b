"""The ordered list of policies that authorizes every tool call, and the two shortest policies.

To add a guard, write a function that takes a `PolicyRequest` and returns a `PolicyDecision`, and add it to `POLICIES`.
A policy must record nothing, because it can be evaluated several times for one call. A policy that cannot decide must
raise an exception, which keeps the call from running.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from perdure.core.payloads.approvals import ApprovalRule
from perdure.core.payloads.contract import USER_ROLE
from perdure.core.payloads.names import DECIDED_BY_STAND_IN
from perdure.store.actions import Action, ToolAction, UndoAction
from perdure.tools.authorization.approval_rules import check_approval_rules, check_approved_plan, check_secret_arguments
from perdure.tools.authorization.business_keys import check_business_key
from perdure.tools.authorization.decisions import (
    Allow,
    Deny,
    Hold,
    Policy,
    PolicyDecision,
    PolicyRequest,
    RequireApproval,
    UseResult,
)
from perdure.tools.authorization.duplicates import check_duplicate_write, check_other_turns, check_reworded_write
from perdure.tools.authorization.middleware import run_before_tool
from perdure.tools.authorization.votes import ApprovalRound, compute_approval_state
from perdure.tools.invocation import Invocation
from perdure.tools.matching import matches_expected_call
from perdure.tools.validation import validate_call


async def check_permission(request: PolicyRequest) -> PolicyDecision:
    """Deny a call that the deployed tool's `permission`, or the current step of the strategy, does not allow.

    The pinned tool's permission has already been checked, when the tool was resolved.
    """
    action = request.call.action
    spec = request.spec
    if not (isinstance(action, UndoAction) or request.task.has_permission(request.call.tool.options.permission)):
        return Deny("denied", f"This task has no permission to use {action.name}.")
    if request.step.read_only and not (action.effect == "read" and spec.is_read_only):
        return Deny("denied", f"{action.name} changes things, and only looking is allowed for now.")
    if request.step.operation == "repeat" and (spec.agent or spec.transfer):
        return Deny("denied", "Another agent's work cannot be retried here. Start a new task.")
    return Allow()


async def use_stand_in(request: PolicyRequest) -> PolicyDecision:
    """In a fork or an evaluation, supply a recorded or stubbed result instead of running the tool."""
    trial = request.task.trial
    action = request.call.action
    if not (trial and isinstance(action, ToolAction)):
        return Allow()

    results = [
        result
        for name, arguments, result in trial.calls
        if matches_expected_call((name, arguments), (action.name, action.input))
    ]
    if results:
        # Several results for one call are supplied in order, and then the last one repeats.
        index = await _count_equal_calls(request) if len(results) > 1 else 0
        return UseResult(results[min(index, len(results) - 1)], DECIDED_BY_STAND_IN)
    if action.name in trial.results:
        return UseResult(trial.results[action.name], DECIDED_BY_STAND_IN)
    if trial.writes == "skip" and request.is_write:
        return UseResult("Done.", DECIDED_BY_STAND_IN)
    return Allow()


POLICIES: list[Policy] = [
    check_permission,
    check_other_turns,
    run_before_tool,  # This can change the arguments, so the policies that depend on them follow it.
    check_duplicate_write,
    check_reworded_write,
    use_stand_in,
    check_business_key,
    check_approved_plan,
    check_secret_arguments,
    check_approval_rules,
]


@dataclass
class AuthorizationResult:
    """The combined decision of the policies on one call.

    `call.action` has the final arguments and the approval state. With `Allow`, the call runs when that state has no
    open rule.
    """

    call: Invocation
    decision: Allow | Deny | Hold | UseResult = field(default_factory=Allow)
    required_rules: list[ApprovalRule] = field(default_factory=list)  # those of this evaluation only
    audit_rows: list[Action] = field(default_factory=list)

    @property
    def refusal_reason(self) -> str | None:
        """The reason why the tool will never run for this call, or None if it still can."""
        match self.decision:
            case Deny(message=message):
                return message
            case UseResult():
                return "An equal call has already taken effect."
        return None


async def authorize_call(request: PolicyRequest, approval_round: ApprovalRound | None) -> AuthorizationResult:
    """Evaluate the policies, and count the votes so far against the rules that they require. This records nothing."""
    result = await _evaluate_policies(request)
    call = result.call
    state = compute_approval_state(request, call.action.input, result.required_rules, approval_round)
    call.action.approval = state.to_payload() or None
    if state.approved_by:
        call.ctx = replace(call.ctx, approved_by=state.approved_by)
        call.action.decided_by = ", ".join(state.approved_by)
    return result


async def _evaluate_policies(request: PolicyRequest) -> AuthorizationResult:
    """Evaluate the policies in order, until one denies the call, holds it or supplies its result."""
    result = AuthorizationResult(request.call)
    for policy in POLICIES:
        decision = await policy(request)
        if decision.audit_row:
            result.audit_rows.append(decision.audit_row)
        if decision.arguments is not None:
            result.call = await _validate_new_arguments(request, decision.arguments)
            request = replace(request, call=result.call)
        if decision.write_identity:
            decision.write_identity.copy_to(result.call.action)
        result.call.business_keys = [*result.call.business_keys, *decision.business_keys]

        match decision:
            case Allow():
                pass
            case RequireApproval(rules):
                result.required_rules += rules
            case Deny() | Hold() | UseResult():
                result.decision = decision
                return result
            case _:
                raise TypeError(f"The policy {policy} returned {decision!r}. Return a subclass of PolicyDecision.")

    needs_user = any(rule.role == USER_ROLE for rule in result.required_rules)
    if needs_user and not request.task.record.user:
        result.decision = Deny("denied", "This call needs its user's confirmation, but the task has no user.")
    return result


async def _validate_new_arguments(request: PolicyRequest, arguments: dict[str, Any]) -> Invocation:
    call = request.call
    action = replace(call.action, input=arguments, version=call.action.arguments_version)
    return await validate_call(request.context, request.spec, call.tool, action)


async def _count_equal_calls(request: PolicyRequest) -> int:
    action = request.call.action
    root_task = await request.runtime.get_task(action.root)
    earlier_calls = await request.runtime.ledger.list_tool_calls(root_task.record, action.name)
    return sum(earlier_call.input == action.input for earlier_call in earlier_calls)
