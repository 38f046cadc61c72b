"""The policies that require an approval for a tool's `approval` option, a deviation from a plan, or a secret."""

from collections.abc import Iterable

from perdure.core.hooks.calling import HookError, describe_user_error
from perdure.core.payloads.approvals import ApprovalReason, ApprovalRule
from perdure.core.payloads.steps import PlannedCall
from perdure.store.actions import CallAction, UndoAction
from perdure.store.ledger import Ledger
from perdure.tools.authorization.decisions import (
    Allow,
    PolicyDecision,
    PolicyRequest,
    RequireApproval,
    create_automatic_rule,
    create_rules,
)


async def check_approval_rules(request: PolicyRequest) -> PolicyDecision:
    """Require the approvals of the tool, both as the task pinned it and as it is deployed."""
    call = request.call
    spec = request.spec
    if isinstance(call.action, UndoAction):
        return Allow()

    deployed_approval = call.tool.options.approval
    if callable(deployed_approval):
        deployed_approval = await call.run_hook("approval", deployed_approval)
    elif spec.approval == "sometimes":
        # A deployment has removed the pinned approval function, which might have required an approval for this call.
        deployed_approval = deployed_approval or True
    pinned_approval = spec.approval_rule or spec.approval == "always"
    trial = request.task.trial
    trial_approval = request.is_write and trial and trial.writes == "ask"

    rules = create_rules(deployed_approval, pinned_approval, trial_approval)
    if request.source:  # A retry needs every approval that the failed call needed.
        rules += request.source.approvals.rules
    return RequireApproval(rules) if rules else Allow()


async def check_approved_plan(request: PolicyRequest) -> PolicyDecision:
    """Require a plan's approval for a write that differs from the approved step on which the model is working."""
    planned_call = request.step.planned_call
    may_write = request.is_write or not request.spec.is_read_only
    if not (planned_call and may_write):
        return Allow()
    if await _matches_planned_call(request.runtime.ledger, request.call.action, planned_call):
        return Allow()

    rules = [*planned_call.rules, *await _evaluate_deployed_plan_rules(request, planned_call)]
    return RequireApproval(_copy_with_reason(rules, "plan_deviation")) if rules else Allow()


async def check_secret_arguments(request: PolicyRequest) -> PolicyDecision:
    """Require an approval for a call with a masked secret in its arguments, unless the tool has `secrets=True`.

    If the tool's own approval rules apply to the call, their approvers are shown the reason, and nobody else is asked.
    Only the first evaluation sees the placeholders. Its rule is stored with the call, and so applies to later ones.
    """
    call = request.requested_call
    if not call.has_secret_arguments or call.tool.options.secrets:
        return Allow()
    tool_decision = await check_approval_rules(request)
    if isinstance(tool_decision, RequireApproval):
        return RequireApproval(_copy_with_reason(tool_decision.rules, "secret_argument"))
    return RequireApproval([create_automatic_rule(request.task, "secret_argument")])


async def _matches_planned_call(ledger: Ledger, action: CallAction, planned_call: PlannedCall) -> bool:
    if action.name != planned_call.tool:
        return False
    if planned_call.action is None:  # The plan names the tool, and leaves the arguments to the model.
        return True
    planned_action = await ledger.require_action(planned_call.action)
    if action.requested_digest and action.requested_digest == planned_action.requested_digest:
        return True
    return bool(action.input == planned_action.input)


async def _evaluate_deployed_plan_rules(request: PolicyRequest, planned_call: PlannedCall) -> list[ApprovalRule]:
    """Return the rules that the deployed strategy would require for a plan with this call as its only step."""
    call = request.call
    strategy = request.runtime.get_agent(request.task).resolved_strategy
    needs_approval = getattr(strategy, "needs_approval", None)
    if needs_approval is None:  # A deployment has replaced the strategy.
        return [ApprovalRule()]

    plan_step = planned_call.step | {"tool": call.action.name, "arguments": call.action.input}
    try:
        hook_result = await needs_approval(call.ctx, request.task.record.goal, planned_call.planner, [plan_step])
    except Exception as error:
        raise HookError(f"The approval function of the plan failed: {describe_user_error(error)}") from None
    return [ApprovalRule.model_validate(hook_result.value)] if hook_result.value else []


def _copy_with_reason(rules: Iterable[ApprovalRule], reason: ApprovalReason) -> list[ApprovalRule]:
    """Copy `rules` without their votes. A vote counts for a copy only if the voter was shown `reason`."""
    return [ApprovalRule(role=rule.role, count=rule.count, reason=reason) for rule in rules]
