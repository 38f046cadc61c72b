"""A budget, what has been spent of it, and what is reserved for work in flight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from perdure.core.payloads.base import UsageCeiling
from perdure.core.payloads.contract import Budget, Usage


class BudgetExhaustedError(Exception):
    """The budget allows no further model call."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name  # the limit that was reached, such as "steps"


@dataclass(frozen=True)
class Share:
    """A part of a budget. None means no limit. Unlike in a `Budget`, a limit can be 0."""

    steps: int | None
    tokens: int | None
    cost_usd: float | None


class BudgetTracker:
    """Tracks a task's usage and reservations against its limits."""

    def __init__(self, limits: Budget, spent: Usage) -> None:
        self.limits = limits
        self.spent = spent
        self._reserved: list[Share] = []
        self._reserved_for_own_calls: list[Share] = []  # the part of `_reserved` that is not a member's slice

    @property
    def remaining(self) -> Share:
        """The limits, less the usage and all reservations."""
        return self._subtract_from_limits(self.spent, self._reserved)

    @property
    def ceiling(self) -> UsageCeiling:
        """The limits, less what is reserved for calls that the ledger does not have yet."""
        return UsageCeiling(**vars(self._subtract_from_limits(Usage(), self._reserved_for_own_calls)))

    def _subtract_from_limits(self, spent: Usage, reserved: list[Share]) -> Share:
        budget = self.limits
        steps = spent.steps + sum(share.steps or 0 for share in reserved)
        tokens = spent.input_tokens + spent.output_tokens + sum(share.tokens or 0 for share in reserved)
        cost = (spent.cost_usd or 0) + sum(share.cost_usd or 0 for share in reserved)
        return Share(
            None if budget.steps is None else max(0, budget.steps - steps),
            None if budget.tokens is None else max(0, budget.tokens - tokens),
            None if budget.cost_usd is None else max(0, budget.cost_usd - cost),
        )

    def refund(self, usage: Usage) -> None:
        """Subtract `usage` from `spent`, because a repeated step is about to report it again."""
        self.spent += Usage(**{name: -(value or 0) for name, value in vars(usage).items()})

    @contextmanager
    def reserve(self, share: Share, *, for_member: bool = False) -> Iterator[None]:
        """Set a share aside, so that no other work can spend it. Add what was used to `spent` before leaving."""
        self._reserved.append(share)
        if not for_member:
            self._reserved_for_own_calls.append(share)
        try:
            yield
        finally:
            self._reserved.remove(share)
            if not for_member:
                self._reserved_for_own_calls.remove(share)

    @contextmanager
    def free_steps(self, steps: int) -> Iterator[None]:
        """Give the work inside this many steps that the budget does not count. Its tokens and cost still count."""
        initial_steps = self.spent.steps
        if steps:
            self.spent = replace(self.spent, steps=min(initial_steps, self.limits.steps or initial_steps) - steps)
        try:
            yield
        finally:
            if steps:
                self.spent = replace(self.spent, steps=initial_steps)
