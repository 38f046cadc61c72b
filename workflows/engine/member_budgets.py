"""The division of a coordinator's budget among its members.

A member starts with an equal share. If that is too little, it requests more, so that it does not end as exhausted while
other members leave their shares unused.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from temporalio import workflow

from perdure.core.payloads.contract import Budget
from perdure.core.payloads.task import MemberSettings
from perdure.workflows import versioning
from perdure.workflows.engine.budget import Share
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.scheduling import signal
from perdure.workflows.engine.state import LimitKind

REQUEST_SIGNAL = "perdure.budget_request"
REPLY_SIGNAL = "perdure.budget_reply"


class BudgetExtensions:
    """The member's side: requests a higher limit from the coordinator."""

    def __init__(self, ctx: TaskContext) -> None:
        self._ctx = ctx
        self._lock = asyncio.Lock()
        self._reply_count = 0

    def can_request(self, kind: LimitKind) -> bool:
        """Return whether the coordinator may still raise the limit `kind`."""
        link = self._ctx.task.link
        return link is not None and kind in link.extendable

    async def request(self, kind: LimitKind) -> bool:
        """Wait for the coordinator to raise a limit, and return whether it did. After a refusal, none is sent again."""
        ctx = self._ctx
        link = ctx.task.link
        parent = workflow.info().parent
        if not (link and parent and self.can_request(kind)):
            return False
        limits_before = ctx.budget.limits
        async with self._lock:
            if ctx.budget.limits == limits_before and self.can_request(kind):  # unless another branch has just asked
                await self._send_request(parent.workflow_id, kind)
                if ctx.budget.limits == limits_before:
                    link.extendable.remove(kind)
        return ctx.budget.limits != limits_before

    def receive_reply(self, budget: Budget) -> None:
        """Adopt the member's new total `budget`. It is unchanged if the coordinator has refused."""
        self._ctx.task.settings.budget = self._ctx.budget.limits = replace(
            budget, seconds=self._ctx.budget.limits.seconds
        )
        self._reply_count += 1

    async def _send_request(self, coordinator_id: str, kind: LimitKind) -> None:
        reply_count = self._reply_count
        await signal(coordinator_id, REQUEST_SIGNAL, {"member": workflow.info().workflow_id, "kind": kind})
        self._ctx.show_details(f"Waiting for more {kind} from the coordinator")
        with suppress(TimeoutError), self._ctx.queue.track_sleep():
            await workflow.wait_condition(lambda: self._reply_count > reply_count, timeout=self._ctx.available_seconds)


DEFAULT_CONCURRENCY = 50
# The smallest slice worth giving. A member that would get less waits for other members to return theirs.
_MIN_STEPS = 2
_MIN_TOKENS = 4000
_MIN_COST_FRACTION = 0.1
_ROUNDING_ERROR = 1e-9  # of a cost in dollars
_LIMIT_NAMES: dict[LimitKind, tuple[str, ...]] = {"steps": ("steps",), "tokens": ("tokens", "cost_usd")}


@dataclass
class Slice:
    """The budget of one working member, which is reserved in its coordinator's `BudgetTracker`."""

    member: MemberSettings
    budget: Budget
    reservations: ExitStack


class BudgetSlices:
    """The coordinator's side: allocates, extends and releases the members' slices."""

    def __init__(self, ctx: TaskContext, extensions: BudgetExtensions) -> None:
        self._ctx = ctx
        self._extensions = extensions
        self._working_count = 0
        self._awaiting_slice_count = 0
        self._awaiting_extension_count = 0  # these members also count as working
        self._returned_count = 0
        self._refusal_count = 0

    async def wait_for_share(self, member: MemberSettings, *, alone: bool) -> Share:
        """Return an equal part of what is left of the budget.

        Waits until the concurrency limit allows one more member, and enough is left for that member to work with. With
        `alone`, waits until no other member is working.
        """
        settings = self._ctx.task.settings
        concurrency = self._ctx.options.get("concurrency", DEFAULT_CONCURRENCY)
        self._awaiting_slice_count += 1
        try:
            await asyncio.sleep(0)  # so that all delegations that were launched together are counted
            while self._working_count:
                if self._working_count < concurrency and not alone and not self._list_short_limits(member):
                    break
                await self._wait_for_return()
            for kind in self._list_short_limits(member):
                await self._extensions.request(kind)
            part_count = 1 if alone else max(1, min(self._awaiting_slice_count, concurrency - self._working_count))
        finally:
            self._awaiting_slice_count -= 1
        if any(other.can_ask for other in (settings.members | settings.callees).values()):
            part_count += 1  # for the coordinator's answers to its members' questions

        amounts = {}
        for name, largest in vars(self.get_largest_share(member)).items():
            is_limited = getattr(self._ctx.budget.remaining, name) is not None
            amounts[name] = self._compute_budget_share(member, name, part_count, largest) if is_limited else largest
        return Share(**amounts)

    def get_largest_share(self, member: MemberSettings) -> Share:
        """Return the most that `member` could be given now."""
        amounts = {}
        for name, remaining in vars(self._ctx.budget.remaining).items():
            limits = (getattr(member.budget, name), remaining)
            amounts[name] = min((limit for limit in limits if limit is not None), default=None)
        return Share(**amounts)

    def list_extendable_limits(self, member: MemberSettings, budget: Budget) -> list[LimitKind]:
        """Return the limits of a new member's `budget` that this task may be able to raise later."""
        if not versioning.extends_member_budgets():
            return []
        has_other_members = bool(self._working_count or self._awaiting_slice_count)
        return [
            kind
            for kind in _LIMIT_NAMES
            if _get_headroom(member, budget, kind) and (has_other_members or self._extensions.can_request(kind))
        ]

    @contextmanager
    def reserve(self, member: MemberSettings, budget: Budget) -> Iterator[Slice]:
        """Reserve `budget` while a member works. Add the member's usage to the task's before leaving."""
        self._working_count += 1
        try:
            with ExitStack() as reservations:
                share = Share(budget.steps, budget.tokens, budget.cost_usd)
                reservations.enter_context(self._ctx.budget.reserve(share, for_member=True))
                yield Slice(member, budget, reservations)
        finally:
            self._working_count -= 1
            self._returned_count += 1

    async def extend(self, member_slice: Slice, kind: LimitKind, member_run: asyncio.Task[Any]) -> None:
        """Raise `member_slice.budget` as soon as some budget is left.

        It stays unchanged if it has reached the member's own budget, if `member_run` ends first, or if every working
        member is waiting here, so that none can return any budget.
        """
        headroom = _get_headroom(member_slice.member, member_slice.budget, kind)
        refusal_count = self._refusal_count
        self._awaiting_extension_count += 1
        try:
            while headroom and not member_run.done() and self._refusal_count == refusal_count:
                if self._try_to_extend(member_slice, headroom):
                    return
                if self._awaiting_extension_count < self._working_count:
                    await self._wait_for_change(member_run)
                elif not await self._extensions.request(kind):
                    self._refusal_count += 1
        finally:
            self._awaiting_extension_count -= 1

    def _try_to_extend(self, member_slice: Slice, headroom: dict[str, float]) -> bool:
        part_count = self._working_count + self._awaiting_slice_count
        amounts = {
            name: self._compute_budget_share(member_slice.member, name, part_count, largest)
            for name, largest in headroom.items()
        }
        if any(amount <= _ROUNDING_ERROR for amount in amounts.values()):
            return False
        share = replace(Share(None, None, None), **amounts)
        member_slice.reservations.enter_context(self._ctx.budget.reserve(share, for_member=True))
        totals = {name: getattr(member_slice.budget, name) + amount for name, amount in amounts.items()}
        member_slice.budget = replace(member_slice.budget, **totals)
        return True

    def _compute_budget_share(self, member: MemberSettings, name: str, part_count: int, largest: float) -> Any:
        """Return one of `part_count` parts of what is left of the limit `name`, but not less than is worth giving."""
        remaining = getattr(self._ctx.budget.remaining, name)
        amount = min(largest, remaining, max(remaining / part_count, self._get_smallest_amounts(member)[name]))
        return amount if name == "cost_usd" else int(amount)

    def _get_smallest_amounts(self, member: MemberSettings) -> dict[str, float]:
        cost_usd = (self._ctx.budget.limits.cost_usd or 0) * _MIN_COST_FRACTION
        amounts = {"steps": _MIN_STEPS, "tokens": _MIN_TOKENS, "cost_usd": cost_usd}
        return {name: min(amount, getattr(member.budget, name) or amount) for name, amount in amounts.items()}

    def _list_short_limits(self, member: MemberSettings) -> list[LimitKind]:
        """Return the limits of which too little is left to give `member` a slice."""
        remaining = vars(self._ctx.budget.remaining)
        smallest = self._get_smallest_amounts(member)
        return [
            kind
            for kind, names in _LIMIT_NAMES.items()
            if any(remaining[name] is not None and remaining[name] < smallest[name] for name in names)
        ]

    async def _wait_for_return(self) -> None:
        returned_count = self._returned_count
        await workflow.wait_condition(lambda: self._returned_count > returned_count)

    async def _wait_for_change(self, member_run: asyncio.Task[Any]) -> None:
        def get_state() -> tuple[int, int, Budget]:
            return self._returned_count, self._refusal_count, self._ctx.budget.limits

        state = get_state()
        await workflow.wait_condition(lambda: member_run.done() or get_state() != state)


def _get_headroom(member: MemberSettings, budget: Budget, kind: LimitKind) -> dict[str, float]:
    """Return by how much each limit of `kind` in `budget` is below the member's own. Others are left out."""
    headroom = {}
    for name in _LIMIT_NAMES[kind]:
        allocated = getattr(budget, name)
        own_limit = getattr(member.budget, name) or math.inf
        if allocated is not None and own_limit - allocated > _ROUNDING_ERROR:
            headroom[name] = own_limit - allocated
    return headroom
