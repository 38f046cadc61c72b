"""The approval rules of a call, the votes that satisfy them, and who may respond to a pending request."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.contract import DECISIONS, USER_ROLE, Approval, Pending, Response
from perdure.core.payloads.names import DECIDED_BY_LATER_TURN

# Why Perdure itself requires an approval. The codes are stored, and the texts are shown to the approver.
type ApprovalReason = Literal[
    "duplicate_write", "unknown_outcome", "reworded_write", "similar_business_key", "plan_deviation", "secret_argument"
]
REASON_TEXTS: dict[ApprovalReason, str] = {
    "duplicate_write": "An equal call has already taken effect. Approving this one repeats that effect.",
    "unknown_outcome": "An equal call may have taken effect. Check that before you approve this one.",
    "reworded_write": "An earlier attempt at this work has already called this tool, with other arguments.",
    "similar_business_key": "This tool runs once for each value, and a nearly equal value has already been used.",
    "plan_deviation": "This call differs from the step of the plan that was approved.",
    "secret_argument": "The arguments contain a secret that is hidden from the model.",
}


class ApprovalVote(PayloadModel):
    """One person's approval of a call's current arguments."""

    by: str
    roles: list[str] = Field(default_factory=list)
    # False if the request did not require a name, in which case `by` may be only the identity of a client.
    is_named: bool = True
    reasons: list[ApprovalReason] = Field(default_factory=list)  # those that the person was shown


class ApprovalRule(PayloadModel):
    """One approval that a call requires. Without a `count`, anyone but the task's user can give it."""

    role: str | None = None
    count: int | None = None
    approved_by: list[str] = Field(default_factory=list)
    reason: ApprovalReason | None = None

    @classmethod
    def from_approval(cls, approval: object, reason: ApprovalReason | None = None) -> Self:
        """Return the rule for an `Approval`, or for any other true value of an `approval` option."""
        if not isinstance(approval, Approval):
            return cls(reason=reason)
        return cls(role=approval.role, count=approval.count, reason=reason)

    @property
    def is_met(self) -> bool:
        """Whether enough people have approved."""
        return len(self.approved_by) >= (self.count or 1)

    def implies_rule(self, other: Self) -> bool:
        """Whether any votes that meet this rule also meet `other`."""
        has_same_voters = self.role == other.role or (other.role is None and self.role != USER_ROLE)
        return has_same_voters and (self.count or 0) >= (other.count or 0)

    def accepts_vote(self, vote: ApprovalVote, user: str | None) -> bool:
        """Whether `vote` counts for this rule, in a task of `user`."""
        if self.reason and self.reason not in vote.reasons:
            return False
        if self.role == USER_ROLE:
            return vote.is_named and vote.by == user
        if _contains_name([user or ""], vote.by) or _contains_name(self.approved_by, vote.by):
            return False
        if self.role:
            return self.role in vote.roles
        return vote.is_named or not self.count

    def to_pending_fields(self, user: str | None) -> dict[str, Any]:
        """This rule as fields of a `Pending`, in a task of `user`."""
        return {"role": self.role, "count": self.count, "approved_by": self.approved_by, "user": user}


class ApprovalState(PayloadModel):
    """The approval rules of one call, which only accumulate, and the votes on its current arguments."""

    rules: list[ApprovalRule] = Field(default_factory=list)
    votes: list[ApprovalVote] = Field(default_factory=list)
    changed_by: str | None = None  # who replaced the arguments that the model gave
    original: Any = None  # those arguments
    before_middleware: dict[str, Any] | None = None  # the arguments that middleware replaced, if it has

    @property
    def open_rule(self) -> ApprovalRule | None:
        """The rule to request next. The user confirms first, and a rule that any vote satisfies comes last."""
        unmet_rules = (rule for rule in self.rules if not rule.is_met)
        return min(unmet_rules, key=_get_request_order, default=None)

    @property
    def approved_by(self) -> list[str]:
        """The distinct names of the people whose votes count."""
        return list(dict.fromkeys(name for rule in self.rules for name in rule.approved_by))

    @property
    def reasons(self) -> list[ApprovalReason]:
        """The distinct reasons for which Perdure itself requires approval."""
        return list(dict.fromkeys(rule.reason for rule in self.rules if rule.reason))

    def add_rules(self, rules: Iterable[ApprovalRule]) -> None:
        """Merge `rules` into the stored rules. For the same role and reason, the higher count applies."""
        for rule in rules:
            similar_rules = (
                stored_rule
                for stored_rule in self.rules
                if (stored_rule.role, stored_rule.reason) == (rule.role, rule.reason)
            )
            matching_rule = next(
                (stored_rule for stored_rule in similar_rules if bool(stored_rule.count) == bool(rule.count)), None
            )
            if matching_rule is None:
                self.rules.append(ApprovalRule(role=rule.role, count=rule.count, reason=rule.reason))
            elif matching_rule.count and rule.count:
                matching_rule.count = max(matching_rule.count, rule.count)

    def count_votes(self, user: str | None) -> None:
        """Credit each vote to every rule that it satisfies."""
        for rule in self.rules:
            for vote in self.votes:
                if vote.by not in rule.approved_by and rule.accepts_vote(vote, user):
                    rule.approved_by.append(vote.by)

    def void_votes(self) -> None:
        """Discard every vote, because the arguments have changed."""
        self.votes = []
        for rule in self.rules:
            rule.approved_by = []


def _get_request_order(rule: ApprovalRule) -> tuple[bool, bool, int]:
    return rule.role != USER_ROLE, rule.role is None, -(rule.count or 0)


def get_refusal_reason(pending: Pending, response: Response) -> str | None:
    """Return why `response` is not valid for `pending`, or None if it is valid."""
    valid_decisions = DECISIONS[pending.kind]
    if response.decision not in valid_decisions:
        return f"{pending.id} takes the decision {' or '.join(valid_decisions)}, not {response.decision}."
    if response.arguments is not None and not pending.tool:
        return f"{pending.id} is not a tool call, so it has no arguments to change. Reject it, and say what to change."
    if (response.by, response.decision) == (DECIDED_BY_LATER_TURN, "reject"):
        return None
    if not (pending.count or response.decision == "approve"):
        return None
    responder = response.by
    if not responder:
        return f"{pending.id} needs a named person. Give `by`." if pending.count else None
    if pending.role == USER_ROLE:
        return (
            None
            if responder == pending.user
            else f"Only the task's own user, {pending.user}, can confirm {pending.id}."
        )
    if _contains_name([pending.user or ""], responder):
        return (
            f"{responder} is the task's own user, and so cannot decide {pending.id}. "
            "Someone else must, or cancel the task."
        )
    if pending.role and pending.role not in (response.roles or ()):
        return f"{pending.id} needs the role {pending.role}, which is not among the `roles` of {responder}."
    if response.decision == "approve" and response.arguments is None and _contains_name(pending.approved_by, responder):
        return f"{responder} has already approved {pending.id}, which needs {pending.count} different people."
    return None


def _contains_name(names: Iterable[str], name: str) -> bool:
    return name.strip().casefold() in (listed_name.strip().casefold() for listed_name in names)
