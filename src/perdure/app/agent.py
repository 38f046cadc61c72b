"""The `Agent` declaration and its validation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveInt, SkipValidation

from perdure.app.builtin_tools import python_sandbox
from perdure.app.middleware import Middleware, validate_middleware
from perdure.app.model import Model
from perdure.app.options import Grading, Knowledge, Memory, Reflection
from perdure.app.skills import Skills, SkillSet
from perdure.app.tool import NAME_PATTERN, AnyTool, Tool, Toolset, tool
from perdure.core.errors import InvalidValueError
from perdure.core.hooks.calling import Hook
from perdure.core.masking import Masking
from perdure.core.payloads.base import FinalStatus
from perdure.core.payloads.contract import MAX_NAME_CHARS, Budget
from perdure.core.payloads.names import make_transfer_tool_name
from perdure.core.utils.validation import Duration, validated_dataclass
from perdure.strategies.base import Judge, Strategy, get_agent_name

MAX_MEMBERS = 500


@dataclass(frozen=True)
class AgentReference:
    """Refers to an agent by name in the `tools` of a YAML app, where a plain string would be an import path."""

    name: str


@validated_dataclass
class Agent:
    """A model with instructions, tools and limits.

    Args:
        name: The name by which a task selects the agent: 1 to 64 letters, digits, `_` or `-`.
        instructions: The system prompt, or a function of `ctx` that returns it and is called once for each task.
        description: The agent's purpose. It is shown to the agents that delegate to it, and by the HTTP API.
        public: Whether the agent's tasks can be started through the HTTP API.
        model: A model name, a `Model`, or a function of `ctx` that selects one for each task. None uses
            `PERDURE_MODEL`.
        model_settings: Settings that are sent with every model call, such as `temperature` or `max_tokens`.
        output: The type of the structured output, such as a Pydantic model. None means plain text.
        tools: The tools that the model can call: `@tool` functions, plain functions, Temporal activities, `MCP`
            servers, `Skills` and other agents.
        strategy: The control loop, as a strategy's name or an instance from `perdure.strategies`.
        members: The agents, or agent names, that a team strategy delegates to.
        transfers: The agents, or agent names, to which this agent can hand off a request. Requires the strategy
            `react`.
        permissions: Restricts the agent to these of its task's permissions. None applies no restriction.
        topics: The topics that the agent can publish events to.
        subscribes: The topics whose events start a task of this agent.
        budget: The limits on each task's model calls, tokens, cost and duration.
        checks: Validators of the final answer. Each is a `Judge`, or a function `(ctx, answer)` that returns a
            description of the problem, or None to accept the answer.
        middleware: Middleware that runs around every model call and tool call of the agent and its members.
        memory: Enables long-term memory for each user. Pass a `Memory` to change its options.
        knowledge: Enables document retrieval (RAG). Pass True for the default collection, one or more collection
            names, or a `Knowledge`.
        reflection: Enables learning lessons from failures and feedback. Pass a `Reflection` to change its options.
        prompts: Overrides of Perdure's prompts, as a directory of prompt files or a mapping from name to template.
        turns: The number of recent conversation turns that a task receives in full. Older turns are summarised.
        overlap: What happens to a message that arrives during a conversation's turn. `queue` starts a new turn
            afterwards, and `steer` adds the message to the running turn.
        masking: Controls which sensitive values are hidden from the model. Pass a `Masking` to add patterns, or False
            to disable masking. None uses the team's setting, or else the default patterns.
        escalate_on: The statuses with which a task is handed off to a person, and ends as `escalated` instead.
        compaction: What happens to the oldest steps when the context window is full: `drop` or `summarise`.
        max_tools: The maximum number of tools in one model call. The model finds the others with `find_tools`.
        asks: Whether the model gets the tool `ask_person`.
        on_pending: A function `(ctx, pending)` that is called when a task needs a person, such as for an approval.
        wait: The timeout for a person's response, in seconds or as a `timedelta`. None waits indefinitely.
        undo_on: The final statuses after which the task's side effects are compensated with the tools' `undo`.
        task_queue: The Temporal task queue whose workers run the agent. None uses the default queue.
        grading: Enables grading of a sample of the agent's live runs.

    Raises:
        PerdureError: If an option is invalid, or two options are incompatible.
    """

    name: Annotated[str, Field(pattern=f"^{NAME_PATTERN.pattern}$")]
    instructions: str | Hook = ""
    _: KW_ONLY
    description: str = ""
    public: bool = False
    model: Model | str | Hook | None = None
    model_settings: dict[str, pydantic.JsonValue] = field(default_factory=dict)
    output: Any = None
    tools: Sequence[SkipValidation[Hook | Toolset | Skills | Agent | AgentReference]] = ()
    strategy: str | Strategy = "react"
    members: Sequence[SkipValidation[Agent | str]] = ()
    transfers: Sequence[SkipValidation[Agent | str]] = ()
    permissions: Sequence[str] | None = None
    topics: Sequence[str] = ()
    subscribes: Sequence[Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]] = ()
    budget: Budget = field(default_factory=Budget)
    checks: Sequence[Judge | Hook] = ()
    middleware: SkipValidation[Sequence[Middleware]] = ()
    memory: bool | Memory = False
    knowledge: bool | str | Sequence[str] | Knowledge = False
    reflection: bool | Reflection = False
    prompts: str | Path | dict[str, str] = field(default_factory=dict)
    turns: PositiveInt = 10
    overlap: Literal["queue", "steer"] = "queue"
    masking: bool | Masking | None = None
    escalate_on: Sequence[Literal["exhausted", "failed"]] = ()
    compaction: Literal["drop", "summarise"] = "drop"
    max_tools: PositiveInt = 20
    asks: bool = False
    on_pending: Hook | None = None
    wait: Duration | None = None
    undo_on: Sequence[FinalStatus] = ()
    task_queue: str | None = None
    grading: Grading | None = None

    def __post_init__(self) -> None:
        self._normalize_tools()
        if isinstance(self.output, dict | list):
            message = "output takes a type, such as a Pydantic model or list[str], not a schema or an example"
            raise InvalidValueError(message, "output")
        self.middleware = validate_middleware(self.middleware)

        self.resolved_strategy: Strategy = (
            Strategy.from_name(self.strategy) if isinstance(self.strategy, str) else self.strategy
        )
        self._merge_members()
        self._validate_strategy()
        self._validate_transfers()
        self._expand_option_shorthands()

        # `App` loads the skills, because a relative path is resolved against the app's file.
        self.skills: SkillSet | None = None

    @property
    def is_model_in_code(self) -> bool:
        """Whether `model` is a function or contains an API key. Such a model cannot be stored in a definition."""
        return callable(self.model) or (isinstance(self.model, Model) and self.model.has_api_key)

    @property
    def agent_tools(self) -> list[Agent | str]:
        """The agents in `tools`, as objects or as names."""
        return [
            entry if isinstance(entry, Agent) else entry.name
            for entry in self.tools
            if isinstance(entry, Agent | AgentReference)
        ]

    @property
    def direct_delegates(self) -> list[Agent | str]:
        """The agents that this one can delegate to: its members, its agent tools and its transfer targets."""
        return [*self.members, *self.agent_tools, *self.transfers]

    @property
    def function_tools(self) -> list[AnyTool]:
        """The tools that are declared in the app's code, which excludes toolsets, skills and agents."""
        return [entry for entry in self.tools if isinstance(entry, Tool)]

    @property
    def toolsets(self) -> list[Toolset]:
        """The dynamic sources of tools in `tools`, such as MCP servers."""
        return [entry for entry in self.tools if not isinstance(entry, Tool) and isinstance(entry, Toolset)]

    @property
    def skill_sources(self) -> list[Skills]:
        """The `Skills` declarations in `tools`."""
        return [entry for entry in self.tools if isinstance(entry, Skills)]

    def _normalize_tools(self) -> None:
        """Wrap plain functions as tools, and ensure that all tool names are unique."""
        entries = [_normalize_tool_entry(entry) for entry in self.tools]
        self.tools = [
            entry.resolve_name_conflicts(entries, index) if isinstance(entry, Toolset) else entry
            for index, entry in enumerate(entries)
        ]

        tool_names = [function_tool.name for function_tool in self.function_tools]
        tool_names += map(get_agent_name, self.agent_tools)
        if duplicate_name := _find_duplicate(tool_names):
            raise InvalidValueError(f"two tools are named {duplicate_name!r}; rename one with @tool(name=…)", "tools")

    def _merge_members(self) -> None:
        """Add the agents that the strategy refers to, such as a router's targets, to `members`."""
        if duplicate_name := _find_duplicate(map(get_agent_name, self.members)):
            raise InvalidValueError(f"members contains {duplicate_name!r} twice", "members")

        members_by_name: dict[str, Agent | str] = {}
        for member in (*self.members, *self.resolved_strategy.list_members()):
            if not isinstance(member, Agent | str):
                raise InvalidValueError(f"the member {member!r} is neither an Agent nor an agent's name", "members")
            # An `Agent` object takes precedence over a reference by name.
            member_name = get_agent_name(member)
            if not isinstance(members_by_name.get(member_name), Agent):
                members_by_name[member_name] = member
        self.members = list(members_by_name.values())

    def _validate_strategy(self) -> None:
        strategy = self.resolved_strategy
        if strategy.requires_members is True and not self.members:
            raise InvalidValueError(f"the strategy {strategy.name} needs members", "strategy")
        if strategy.requires_members is False and self.members:
            message = f"the strategy {strategy.name} takes no members; try strategy='supervisor'"
            raise InvalidValueError(message, "members")
        if not strategy.calls_tools and (self.tools or self.asks):
            message = f"a {strategy.name} calls no tool itself; move tools and asks to a member"
            raise InvalidValueError(message, "tools" if self.tools else "asks")
        if len(self.members) > MAX_MEMBERS:
            raise InvalidValueError(f"a team has at most {MAX_MEMBERS} members; split it into nested teams", "members")

        # Serializing the strategy's options validates them against the member names.
        strategy.dump_options(dict.fromkeys(map(get_agent_name, self.members), ""))

    def _validate_transfers(self) -> None:
        strategy_name = self.resolved_strategy.name
        if self.transfers and strategy_name != "react":
            raise InvalidValueError(f"a {strategy_name} cannot transfer; move transfers to a react agent", "transfers")
        for target in self.transfers:
            if not isinstance(target, Agent | str):
                message = f"transfers contains {target!r}, which is neither an Agent nor an agent's name"
                raise InvalidValueError(message, "transfers")

        target_names = list(map(get_agent_name, self.transfers))
        for name in target_names:
            if name == self.name:
                message = f"transfers contains {name!r}, which is that agent's own name; remove it"
                raise InvalidValueError(message, "transfers")
            if target_names.count(name) > 1:
                raise InvalidValueError(f"transfers contains {name!r} twice", "transfers")
            tool_name = make_transfer_tool_name(name)
            if not NAME_PATTERN.fullmatch(tool_name):
                message = f"{tool_name!r} is not a valid tool name; name the agent with up to 52 letters or digits"
                raise InvalidValueError(message, "transfers")

    def _expand_option_shorthands(self) -> None:
        """Replace True and collection names with the option objects that they stand for."""
        if self.memory is True:
            self.memory = Memory()
        if self.reflection is True:
            self.reflection = Reflection()

        if self.knowledge is True:
            self.knowledge = Knowledge()
        elif isinstance(self.knowledge, str):
            self.knowledge = Knowledge(collections=[self.knowledge])
        elif isinstance(self.knowledge, Sequence):
            self.knowledge = Knowledge(collections=list(self.knowledge))


def _normalize_tool_entry(entry: Any) -> AnyTool | Toolset | Skills | Agent | AgentReference:
    if isinstance(entry, Tool | Toolset | Skills | Agent | AgentReference):
        return entry
    if entry is python_sandbox:
        raise InvalidValueError("tools contains the factory python_sandbox; call it: python_sandbox()", "tools")
    if not callable(entry):
        raise InvalidValueError(f"tools contains {entry!r}, which is not a function", "tools")
    return tool(entry)


def _find_duplicate(names: Iterable[str]) -> str | None:
    """Return the alphabetically first name that occurs more than once, or None."""
    return min((name for name, count in Counter(names).items() if count > 1), default=None)
