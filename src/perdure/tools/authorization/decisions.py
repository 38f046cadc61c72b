"""The interface of a policy: the request that it receives, and the decisions that it can return."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.app.definition import ToolSpec
from perdure.core.payloads.approvals import ApprovalReason, ApprovalRule
from perdure.core.payloads.contract import USER_ROLE, Approval
from perdure.core.payloads.steps import ToolCallRequest
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, CallAction, ToolAction
from perdure.store.writes import WriteIdentity
from perdure.tools.invocation import Invocation
from perdure.tools.validation import CallContext


@dataclass(frozen=True, kw_only=True)
class PolicyRequest:
    """The input of every policy, for one evaluation of one call."""

    context: CallContext
    spec: ToolSpec  # the tool as the task pinned it; `call.tool` is the deployed tool
    call: Invocation  # the call with the arguments that the preceding policies produced
    requested_call: Invocation  # the call with the arguments that the caller, or an editor, gave
    previous: CallAction | None  # the call as it was last authorized, or None in its first evaluation
    is_edit: bool = False  # whether a person has changed the arguments of `previous`

    @property
    def runtime(self) -> Runtime:
        """The worker's shared services."""
        return self.context.runtime

    @property
    def task(self) -> RunningTask:
        """The task that makes the call."""
        return self.context.task

    @property
    def step(self) -> ToolCallRequest:
        """The workflow's request for this activity."""
        return self.context.step

    @property
    def source(self) -> CallAction | None:
        """The call that this one undoes or retries."""
        return self.context.source

    @property
    def is_write(self) -> bool:
        """Whether this is a tool call with a side effect. Built-in tools, transfers and delegation are reads."""
        return isinstance(self.call.action, ToolAction) and self.call.action.is_write

    @property
    def first_seen_at(self) -> datetime:
        """The time when the call was first made. For an operator's retry, it is the time of the failed call."""
        return (self.source or self.previous or self.call.action).started_at

    @property
    def user_message_count(self) -> int:
        """The number of the user's messages that the caller had seen, excluding the goal."""
        if self.source:
            return self.source.user_message_count or 0
        return self.step.user_message_count

    @property
    def is_claimed(self) -> bool:
        """Whether an attempt of the call has already started."""
        return self.previous is not None and self.previous.is_claimed


@dataclass(frozen=True, kw_only=True)
class PolicyDecision:
    """The base class of a policy's decisions, with the data that a policy can attach to any of them."""

    arguments: dict[str, Any] | None = None  # replaces the call's arguments, also for the following policies
    business_keys: Sequence[str] = ()  # taken in the transaction that claims the call
    write_identity: WriteIdentity | None = None  # stored in the call's row
    audit_row: Action | None = None  # recorded in the ledger


@dataclass(frozen=True)
class Allow(PolicyDecision):
    """This policy allows the call. The following policies are still evaluated."""


@dataclass(frozen=True)
class RequireApproval(PolicyDecision):
    """The call may run when `rules` are met. The following policies are still evaluated."""

    rules: Sequence[ApprovalRule]


@dataclass(frozen=True)
class Deny(PolicyDecision):
    """The call fails without running. The model receives the kind of `error` and the `message`."""

    error: str
    message: str


@dataclass(frozen=True)
class Hold(PolicyDecision):
    """The call waits until the call with the key `blocking_call` has ended, and is then authorized again."""

    blocking_call: str
    reason: str


@dataclass(frozen=True)
class UseResult(PolicyDecision):
    """The call succeeds with `output`, without running. `decided_by` names the origin of that result."""

    output: Any
    decided_by: str


type Policy = Callable[[PolicyRequest], Awaitable[PolicyDecision]]


def create_automatic_rule(task: RunningTask, reason: ApprovalReason) -> ApprovalRule:
    """Create a rule that Perdure itself requires: the user's confirmation, or any approval if the task has no user."""
    return ApprovalRule.from_approval(Approval(role=USER_ROLE) if task.record.user else True, reason)


def create_rules(*approvals: object) -> list[ApprovalRule]:
    """Convert values of an `approval` option to rules. Each value is an `Approval`, or is tested for truth."""
    return [ApprovalRule.from_approval(approval) for approval in approvals if approval]
