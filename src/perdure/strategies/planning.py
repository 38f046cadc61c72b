"""The options of the strategies that plan, search or retry."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.hooks.calling import Hook, call_hook_with_retries
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.approvals import ApprovalRule
from perdure.core.payloads.contract import USER_ROLE, Approval
from perdure.core.utils.text import to_text
from perdure.core.utils.validation import validated_dataclass
from perdure.strategies.base import REACT_STEPS, ActionOutput, Fraction, Judge, MethodResult, React, Strategy

UpToTen = Annotated[int, Field(ge=0, le=10)]
OneToTen = Annotated[int, Field(ge=1, le=10)]
Concurrency = Annotated[int, Field(ge=1, le=200)]


@validated_dataclass
class _Planned(Strategy):
    """The options that `Chain` and `Plan` share."""

    _: KW_ONLY
    retries: UpToTen = 3
    replans: UpToTen = 2
    verify: bool = True
    approval: bool | Approval | Hook = False

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        defaults = {"name": self.name, "concurrency": 1, "approval_rule": bool(self.approval)}
        return defaults | super().dump_options(members) | {"approval": bool(self.approval)}

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        return 6 * REACT_STEPS + 2 * sum(members.values())

    async def needs_approval(self, ctx: ToolContext, goal: str, planner: str, steps: list[Any]) -> MethodResult:
        """Return the fields of the `Pending` that the plan `steps` requires, or False if it needs no approval."""
        approval = await call_hook_with_retries(self.approval, ctx, steps) if callable(self.approval) else self.approval
        if not (callable(self.approval) or approval):
            # A deployment has removed the rule that the task began with, and the plan might not pass it.
            approval = True
        if not approval:
            return MethodResult(False, False)
        rule = ApprovalRule.from_approval(approval)
        if rule.role == USER_ROLE and not ctx.user:
            raise PerdureError("the plan needs its user's confirmation, but the task has no user")
        pending_fields = rule.to_pending_fields(ctx.user)
        return MethodResult(pending_fields, pending_fields)


@validated_dataclass
class Chain(_Planned):
    """Plans 3 to 10 subtasks, and runs them in order.

    Args:
        retries: The number of retries of a step that fails or does not meet its criterion.
        replans: The number of new plans that may follow the first.
        verify: Whether the model verifies each step that has a criterion.
        approval: Requires approval of a plan before any step runs. A function `(ctx, steps)` returns a `bool` or an
            `Approval` for each plan.
        complexity: Determines the number of subtasks. If None, a model call classifies the goal.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "chain"
    _: KW_ONLY
    complexity: Literal["simple", "moderate", "complex"] | None = None


@validated_dataclass
class Plan(_Planned):
    """Plans a dependency graph of steps, and runs independent steps concurrently.

    Args:
        retries: The number of retries of a step that fails or does not meet its criterion.
        replans: The number of new plans that may follow the first.
        verify: Whether the model verifies each step that has a criterion.
        approval: Requires approval of a plan before any step runs. A function `(ctx, steps)` returns a `bool` or an
            `Approval` for each plan.
        concurrency: The maximum number of steps that run at once.
        adapt: Runs the steps in stages. After each stage, a model call decides whether to replan the rest.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "plan"
    requires_members: ClassVar[bool | None] = None
    _: KW_ONLY
    concurrency: Concurrency = 20
    adapt: bool = False

    def __post_init__(self) -> None:
        if self.adapt and not self.replans:
            raise InvalidValueError("adapt needs another plan to be allowed; raise replans, or remove adapt", "adapt")


@validated_dataclass
class Tree(Strategy):
    """Searches a tree of thoughts.

    Args:
        branches: The number of thoughts proposed for each node.
        beam: The number of nodes expanded at each level.
        depth: The maximum number of thoughts in a path.
        prune: A node with a lower score is not expanded.
        accept: At full depth, a node with at least this score is a solution.
        score: A function `(ctx, goal, thoughts)` that returns 0 to 1, where 1 is a solution. If None, the model scores.
        concurrency: The maximum number of thoughts proposed at once.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "tree"
    _: KW_ONLY
    branches: OneToTen = 3
    beam: OneToTen = 1
    depth: OneToTen = 3
    prune: Fraction = 0.3
    accept: Fraction = 0.8
    score: Hook | None = None
    concurrency: Concurrency = 20

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return enough steps to search to the full depth twice."""
        return REACT_STEPS + 2 * self.depth * self.beam * self.branches * (1 if self.score else 2)

    async def rate(self, ctx: ToolContext, goal: str, thoughts: list[ActionOutput]) -> MethodResult:
        """Score the path `thoughts` with the `score` function."""
        if not self.score:
            raise PerdureError("The score function was removed while a task used it. Put it back, and reset the task.")
        score = await call_hook_with_retries(self.score, ctx, goal, [to_text(thought.value) for thought in thoughts])
        if not (isinstance(score, int | float) and 0 <= score <= 1):
            raise PerdureError(f"score returned {score!r}. Return a number from 0 to 1.")
        return MethodResult(float(score), float(score))


@validated_dataclass
class Reflexion(Strategy):
    """Retries a task whose answer fails, with a lesson from each failed attempt.

    Args:
        attempts: The maximum number of attempts.
        rubric: The criteria by which a judge evaluates each answer, if the agent has no `checks`.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "reflexion"
    _: KW_ONLY
    attempts: OneToTen = 3
    rubric: str = Judge.rubric

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return the steps of a loop, a verdict and a reflection for each attempt."""
        return self.attempts * (REACT_STEPS + 2)


@validated_dataclass
class Auto(Strategy):
    """Has the model select a strategy for each task.

    Args:
        among: The candidates, as names or as objects with options. The first is used if the model's choice is invalid.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "auto"
    among: Sequence[str | Strategy] = ("react", "chain", "plan", "tree", "reflexion")

    def __post_init__(self) -> None:
        candidates = [
            Strategy.from_name(strategy) if isinstance(strategy, str) else strategy for strategy in self.among
        ]
        self._by_name: dict[str, Any] = {strategy.name: strategy for strategy in candidates}
        if not candidates or not all(
            isinstance(strategy, React | _Planned | Tree | Reflexion) for strategy in candidates
        ):
            raise InvalidValueError("among takes one or more of react, chain, plan, tree and reflexion", "among")
        if len(self._by_name) < len(candidates):
            raise InvalidValueError("among holds one strategy twice", "among")

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the names of the candidates, and the options of each."""
        options = {name: strategy.dump_options(members) for name, strategy in self._by_name.items()}
        return {"among": list(options), "each": options}

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return the largest default among the candidates, plus two steps for the selection."""
        return 2 + max(int(strategy.get_default_steps(members)) for strategy in self._by_name.values())

    async def needs_approval(self, ctx: ToolContext, goal: str, planner: str, steps: list[Any]) -> MethodResult:
        """Return the approval rule of the candidate named `planner` for the plan `steps`."""
        return await (self._by_name.get(planner) or Plan()).needs_approval(ctx, goal, planner, steps)

    async def rate(self, ctx: ToolContext, goal: str, thoughts: list[ActionOutput]) -> MethodResult:
        """Score the path `thoughts` with the `tree` candidate's `score` function."""
        return await (self._by_name.get("tree") or Tree()).rate(ctx, goal, thoughts)
