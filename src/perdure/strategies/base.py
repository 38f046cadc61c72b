"""The base class of strategies. A strategy holds options, which a task pins, and functions that activities call."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, ClassVar

from pydantic import Field

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.hooks.calling import Hook
from perdure.core.utils.text import format_nearest_names
from perdure.core.utils.validation import validated_dataclass

REACT_STEPS = 10
Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class MethodResult:
    """The result of a strategy's method.

    The small `value` goes to the workflow. `text` and its typed `output` go to the ledger.
    """

    value: Any = None
    text: Any = None
    output: Any = None


@dataclass(frozen=True)
class ActionOutput:
    """The output of an action, as a strategy's method gets it. `output` is the typed answer, if it has one."""

    value: Any
    output: Any = None


class Strategy:
    """The base class of strategies.

    The workflow calls a method by name, through `Engine.evaluate`. Such a method has the signature
    `async def method(ctx, goal, **…) -> MethodResult`. Its name and its parameters' names are stored in histories.
    """

    name: ClassVar[str]
    registry: ClassVar[dict[str, type[Strategy]]] = {}
    # True if an agent with this strategy must have members, False if it must not, and None if it may.
    requires_members: ClassVar[bool | None] = False
    # False if only its members call tools.
    calls_tools: ClassVar[bool] = True

    @property
    def entity_type(self) -> Any:
        """The type of what a model extracts from the request for the members, if any."""
        return getattr(self, "entities", None)

    def __init_subclass__(cls) -> None:
        """Register Perdure's own strategies by name, and refuse a subclass that would be a new one.

        A strategy's steps are workflow code, which is found by the strategy's name. So an app cannot add a name.
        """
        if cls.__module__.startswith(f"{__package__}."):
            if "name" in vars(cls):
                cls.registry[cls.name] = cls
            return
        inherited = next(
            (
                name
                for base in cls.__mro__
                for name, registered_class in cls.registry.items()
                if registered_class is base
            ),
            None,
        )
        if inherited is None or getattr(cls, "name", None) != inherited:
            remedy = f"Keep the name {inherited!r} to change its options. " if inherited else ""
            raise PerdureError(
                f"{cls.__name__} would be a new strategy, and workers run only Perdure's own. {remedy}"
                "For steps of your own, use perdure.strategies.Graph."
            )

    @classmethod
    def from_name(cls, name: str) -> Strategy:
        """Create the strategy `name` with its default options.

        Raises:
            InvalidValueError: If there is no such strategy.
        """
        if name not in cls.registry:
            raise InvalidValueError(
                f"there is no strategy {name!r}; the strategies are: {format_nearest_names(name, cls.registry)}",
                "strategy",
            )
        return cls.registry[name]()

    def list_members(self) -> Sequence[Any]:
        """Return the members that the options name, as agents or by name."""
        return ()

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the options as JSON, with `True` for each function. `members` has the descriptions by name."""
        values = {option.name: getattr(self, option.name) for option in fields(self)}  # type: ignore[arg-type]
        return {name: callable(value) or value for name, value in values.items()}

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return the step limit of an agent that sets none. `members` has each member's limit by name."""
        return REACT_STEPS


@validated_dataclass
class React(Strategy):
    """Calls the model and executes its tool calls, in a loop, until the model returns an answer."""

    name: ClassVar[str] = "react"


@validated_dataclass
class Judge:
    """A check in which the agent's model scores an answer from 0 to 1 against a rubric.

    Args:
        rubric: The criteria that the answer must meet.
        passes: The lowest score that passes.
        fails: The highest score that fails. It must be below `passes`.
        unsure: A check that decides a score between `fails` and `passes`. Without it, the nearer threshold decides.

    Raises:
        PerdureError: If an option is invalid.
    """

    rubric: str = "The answer is correct, complete, and responds to the request."
    _: KW_ONLY
    passes: Fraction = 0.8
    fails: Fraction = 0.4
    unsure: Hook | None = None

    def __post_init__(self) -> None:
        if self.fails >= self.passes:
            raise InvalidValueError("fails must be below passes", "fails")


def get_agent_name(member: Any) -> str:
    """Return the name of `member`, which is an agent or a name."""
    return member if isinstance(member, str) else str(getattr(member, "name", member))
