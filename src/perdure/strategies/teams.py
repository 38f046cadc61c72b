"""The options of pipelines, parallel teams, supervisors and routers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, ValidateAs

from perdure.core.errors import InvalidValueError
from perdure.core.hooks.calling import Hook, call_hook_with_retries
from perdure.core.hooks.context import ToolContext
from perdure.core.utils.text import format_nearest_names
from perdure.core.utils.validation import validated_dataclass
from perdure.strategies.base import REACT_STEPS, Fraction, MethodResult, Strategy, get_agent_name


@validated_dataclass
class Team(Strategy):
    """The options that all teams share."""

    requires_members: ClassVar[bool | None] = True
    _: KW_ONLY
    depth: Annotated[int, Field(ge=1, le=20)] = 5
    concurrency: Annotated[int, Field(ge=1, le=200)] = 50

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the options, with the order of the members."""
        return super().dump_options(members) | {"order": list(members)}  # Temporal's converter sorts a dict's keys

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return the steps of one loop, plus those of every member."""
        return REACT_STEPS + sum(members.values())


@validated_dataclass
class Pipeline(Team):
    """Runs the members in order, and passes each the result of the previous one.

    Args:
        depth: The maximum number of levels of delegation below the team.
        concurrency: The maximum number of members that run at once.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "pipeline"
    calls_tools: ClassVar[bool] = False


@validated_dataclass
class Parallel(Team):
    """Runs all members concurrently, and merges their answers.

    Args:
        depth: The maximum number of levels of delegation below the team.
        concurrency: The maximum number of members that run at once.
        merge: "model" has the team's model write one answer. "vote" selects the most frequent answer. "weighted"
            selects the answer with the greatest sum of weight times the `confidence` field of a member's output.
        weights: The weight of each member, by name. The default weight is 1. Not allowed with `merge="vote"`.
        min_confidence: The team escalates if no member's confidence reaches this value.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "parallel"
    calls_tools: ClassVar[bool] = False
    _: KW_ONLY
    merge: Literal["model", "vote", "weighted"] = "model"
    weights: dict[str, NonNegativeFloat] = field(default_factory=dict)
    min_confidence: Fraction = 0

    def __post_init__(self) -> None:
        if self.weights and self.merge == "vote":
            raise InvalidValueError(
                'a vote counts each member once; remove weights, or use merge="weighted"', "weights"
            )

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the options. Raises `InvalidValueError` if `weights` names an unknown member."""
        for name in self.weights.keys() - members.keys():
            raise InvalidValueError(
                f"weights names {name!r}, which is not a member; those are: {format_nearest_names(name, members)}",
                "strategy",
            )
        return super().dump_options(members)


@validated_dataclass
class Supervisor(Team):
    """Has a model assign work to the members, review their results and write the answer.

    Args:
        depth: The maximum number of levels of delegation below the team.
        concurrency: The maximum number of members that run at once.
        returns: The number of times that a result can be sent back for correction.
        fallback: The agent that takes work assigned to an unknown or disabled member.
        min_seconds: The lower bound of a timeout that the model sets for an assignment.
        entities: A type that the model extracts from the request. Members get it in the prompt and as `ctx.entities`.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "supervisor"
    _: KW_ONLY
    returns: NonNegativeInt = 2
    fallback: Any = None
    min_seconds: NonNegativeFloat = 300
    entities: type | None = None

    def list_members(self) -> Sequence[Any]:
        """Return the `fallback` agent, if there is one."""
        return [self.fallback] if self.fallback else []

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the options, with `fallback` as a name."""
        return super().dump_options(members) | {"fallback": self.fallback and get_agent_name(self.fallback)}

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return the steps of one loop, plus twice those of every member."""
        return REACT_STEPS + 2 * sum(members.values())


@validated_dataclass
class Route:
    """The destination of one kind of request.

    Args:
        name: The name of the route, unique in its router.
        description: The text by which the model selects the route. Without it, the model cannot select it.
        to: A member, or a list of members that run concurrently. If empty, the router's own model answers.
        patterns: Regular expressions. A match in the goal selects the route without a model call.
        when: A function `(ctx, goal)`. A true result selects the route without a model call.
        escalate: Ends the task as `escalated`. Not allowed with `to`.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: str
    description: str | None = None
    _: KW_ONLY
    to: Any = ()
    patterns: Sequence[Annotated[str | re.Pattern[str], ValidateAs(re.Pattern[str], re.compile)]] = ()
    when: Hook | None = None
    escalate: bool = False

    def __post_init__(self) -> None:
        self.to = list(self.to) if isinstance(self.to, list | tuple) else [self.to]
        if self.escalate and self.to:
            raise ValueError("a route leads to members or escalates, not both")


@validated_dataclass
class Router(Team):
    """Sends each request along one route.

    Args:
        routes: The routes, in the order in which their rules are tested. If empty, each member has a route.
        depth: The maximum number of levels of delegation below the team.
        concurrency: The maximum number of members that run at once.
        default: The name of the route for a request that matches none. If None, such a request is escalated.
        threshold: The lowest confidence at which the model's choice is accepted.
        entities: A type that the model extracts from the request. Members get it in the prompt and as `ctx.entities`.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "router"
    routes: Sequence[Route] = ()
    _: KW_ONLY
    default: str | None = None
    threshold: Fraction = 0.5
    entities: type | None = None

    def list_members(self) -> Sequence[Any]:
        """Return the members of all routes."""
        return [member for route in self.routes for member in route.to]

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the options, with the routing table. Raises `InvalidValueError` for a bad route name."""
        routes = self.routes or [Route(name, description, to=name) for name, description in members.items()]
        table = {
            route.name: {
                "description": route.description,
                "to": [*map(get_agent_name, route.to)],
                "escalate": route.escalate,
            }
            for route in routes
        }
        if len(table) < len(routes):
            raise InvalidValueError("two routes have the same name", "routes")
        if self.default and self.default not in table:
            raise InvalidValueError(
                f"default names no route; the routes are: {format_nearest_names(self.default, table)}", "default"
            )
        return super().dump_options(members) | {
            "routes": table,
            "rules": any(route.patterns or route.when for route in routes),
        }

    async def match(self, ctx: ToolContext, goal: str, known: list[str]) -> MethodResult:
        """Return the name of the first route in `known` whose `patterns` or `when` match the goal, or None."""
        for route in (route for route in self.routes if route.name in known):
            matches_pattern = any(re.search(pattern, goal) for pattern in route.patterns)
            if matches_pattern or (route.when and await call_hook_with_retries(route.when, ctx, goal)):
                return MethodResult(route.name, route.name)
        return MethodResult(None, "no rule matches")
