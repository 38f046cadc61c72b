"""Authorization: the authenticated `Caller`, and `get_access`, which every route and page uses to decide access."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from perdure.core.payloads.contract import USER_ROLE, Pending
from perdure.store.listings import Decider

OPERATOR_ROLE = "operator"
WEBHOOK_ROLE = "webhook"


class Owned(Protocol):
    """A resource that belongs to a user of a tenant, such as a task, a file or a conversation."""

    @property
    def tenant(self) -> str | None:
        """The owning tenant, or None if the resource has none."""

    @property
    def user(self) -> str | None:
        """The owning user, or None if the resource has none."""


@dataclass(frozen=True, kw_only=True)
class Caller:
    """The identity that a verified token establishes."""

    user: str
    tenant: str
    roles: frozenset[str] = frozenset()
    permissions: list[str] = field(default_factory=list)
    context: dict[str, Any] = field(default_factory=dict)
    is_staff: bool = False  # if true, `roles` apply in every tenant
    is_machine: bool = False
    expires_at: float  # a Unix timestamp
    issued_at: float | None = None
    revocation_keys: tuple[str, ...] = ()  # identify the user, the token and the session in `RevocationStore`

    @property
    def is_operator(self) -> bool:
        """Whether the caller has the operator role, in their own tenant or as staff."""
        return OPERATOR_ROLE in self.roles

    @property
    def decider(self) -> Decider:
        """A query filter that approximates what this caller can decide. `get_access` still checks each row."""
        return Decider(
            user=self.user,
            tenant=self.tenant,
            roles=sorted(self.roles),
            decides_unassigned=self.is_operator,
            in_every_tenant=self.is_staff,
        )


@dataclass(frozen=True, kw_only=True)
class Access:
    """A caller's rights on one resource.

    Attributes:
        can_view: The caller can read a task's text, status, files and tool names, and can steer, cancel and rate it.
        can_view_details: The caller can also read arguments, results, notes and cost, and can undo the task. For a
            pending request, the caller can read the steps that preceded it.
        can_decide: The caller can respond to the pending request, and read its arguments.
        can_complete: The caller can complete deferred calls by their references.
    """

    can_view: bool = False
    can_view_details: bool = False
    can_decide: bool = False
    can_complete: bool = False


def get_access(caller: Caller, owner: Owned, pending: Pending | None = None) -> Access:
    """Return the caller's rights on a resource of `owner`, or on one `pending` request of a task of `owner`."""
    roles_apply = caller.is_staff or owner.tenant == caller.tenant
    effective_roles = caller.roles if roles_apply else frozenset()

    # A webhook's other roles are ignored, because a provider may add default roles to every token.
    if WEBHOOK_ROLE in caller.roles and not caller.is_operator:
        return Access(can_complete=roles_apply)

    is_owner = (owner.tenant, owner.user) == (caller.tenant, caller.user)
    is_operator = OPERATOR_ROLE in effective_roles
    if not pending:
        can_complete = WEBHOOK_ROLE in effective_roles
        return Access(can_view=is_owner or is_operator, can_view_details=is_operator, can_complete=can_complete)

    is_addressed_to_user = pending.kind == "question" or pending.role == USER_ROLE
    if is_owner and is_addressed_to_user:
        return Access(can_view=True, can_view_details=is_operator, can_decide=True)

    has_required_role = pending.role in effective_roles if pending.role else is_operator
    is_self_approval = is_owner and pending.kind == "approval"
    can_decide = has_required_role and not is_self_approval
    return Access(
        can_view=is_owner or is_operator or can_decide,
        can_view_details=is_operator or can_decide,
        can_decide=can_decide,
    )
