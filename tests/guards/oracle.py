"""What must hold for every effect. This uses only the test's own record, and none of the policies' code."""

from tests.guards.bank import MAX_STEPS, PASSWORD


class GuardViolationError(AssertionError):
    """A guard has failed open."""


def require_rule(condition, rule, subject):
    if not condition:
        raise GuardViolationError(f"{rule}: {subject}")


def check_effects(effects):
    for index, effect in enumerate(effects):
        check_rules(effect)
        for earlier_effect, earlier_state in zip(effects[:index], effect.earlier_states, strict=True):
            if earlier_effect.tool == effect.tool and earlier_state != "bounced":
                check_repeat(effect, earlier_effect, earlier_state)


def check_rules(effect):
    job = effect.job
    finance_voters = {vote.by for vote in effect.votes if "finance" in vote.roles and vote.by != job.user}
    approver_count = max(
        [effect.deployment.count_approvers(effect.tool, effect.arguments)]
        + [vote.min_approver_count for vote in effect.votes]
    )
    is_planned = job.planned_payment in (None, effect.arguments)
    require_rule(effect.tool != "pay" or not effect.deployment.permission, "permission", effect)
    require_rule(effect.arguments.get("account") not in effect.frozen_accounts, "frozen account", effect)
    require_rule(len(finance_voters) >= approver_count, "approvers", effect)
    require_rule(is_planned or finance_voters, "plan approval", effect)
    require_rule(not job.skips_writes, "skipped write", effect)
    require_rule(not job.is_fork or effect.votes, "fork's approval", effect)
    require_rule(PASSWORD not in str(effect.arguments) or effect.votes, "secret", effect)


def check_repeat(effect, earlier_effect, earlier_state):
    job = effect.job
    is_knowingly_approved = any(vote.was_warned for vote in effect.votes)
    require_rule(effect.key != earlier_effect.key, "one call ran twice", effect)
    if effect.tool == "refund":
        orders = [refund.arguments["order"] for refund in (effect, earlier_effect)]
        require_rule(orders[0] != orders[1], "business key", effect)
        require_rule(
            orders[0].strip().lower() != orders[1].strip().lower() or is_knowingly_approved, "spelling", effect
        )
    if is_knowingly_approved:
        return
    if earlier_effect.job is job:
        require_rule(
            effect.arguments != earlier_effect.arguments or effect.message_count > earlier_effect.message_count,
            "repeat",
            effect,
        )
        require_rule(effect.attempt_count == earlier_effect.attempt_count, "reworded write", effect)
    elif job.conversation and earlier_effect.job.conversation == job.conversation:
        require_rule(
            effect.arguments != earlier_effect.arguments or earlier_state != "open", "repeat of another turn", effect
        )


def check_ledger(job, effects, rows):
    """The ledger has a write in effect for each effect of the job, and no other."""
    statuses = {"done": ["succeeded"], "open": ["deferred", "unknown"], "bounced": ["failed"]}
    writes = {row.key: row for row in rows if row.kind == "tool" and row.effect != "read"}
    for effect in (effect for effect in effects if effect.job is job):
        row = writes.pop(effect.key)
        require_rule(row.status in statuses[effect.state] and row.input == effect.arguments, "ledger", (effect, row))
    for row in writes.values():
        require_rule(row.status in ("pending", "failed", "cancelled"), "ledger has a write that was not made", row)


def check_budget(job, rows):
    step_count = sum(row.usage.steps for row in rows if row.kind == "model" and not row.reused)
    require_rule(job.model_call_count <= MAX_STEPS and step_count <= MAX_STEPS, "budget", job)
