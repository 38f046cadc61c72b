"""Serializable snapshots of agents and tools.

A task pins a `Definition` when it starts, so that a deployment cannot change a running task. Definitions are stored and
hashed, so the serialized names and defaults of these fields must not change.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import pydantic
from pydantic import Field

from perdure.app import result_schema
from perdure.app.agent import Agent
from perdure.app.file import schema_contains_file
from perdure.app.json_schema import Schema
from perdure.app.model import Model
from perdure.app.options import Grading, Knowledge, Memory, Reflection
from perdure.app.signature import CompactSchemaGenerator
from perdure.app.tool import AnyTool, ToolOptions
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import Hook
from perdure.core.masking import Masking
from perdure.core.payloads.base import Effect, PayloadModel
from perdure.core.payloads.contract import Approval, Budget
from perdure.core.payloads.names import ASK_COORDINATOR
from perdure.core.payloads.task import MAX_TRANSFERS, JudgeSettings, MemberSettings, ReflectionSettings, TaskSettings
from perdure.core.utils.text import compute_digest, make_preview
from perdure.core.utils.validation import describe_undefined_name
from perdure.strategies.base import REACT_STEPS, Judge, get_agent_name
from perdure.strategies.teams import Parallel

ApprovalMode = Literal["never", "sometimes", "always"]

_MAX_RESULT_DESCRIPTION_CHARS = 1000

# Parameters of the default step budget.
_STEPS_PER_JUDGE = 4
_CALLS_PER_AGENT_TOOL = 2
_MAX_ESTIMATE_DEPTH = 3


class ToolSpec(PayloadModel):
    """A tool's schema, and those of its options that a task pins."""

    name: str
    description: str
    parameters: dict[str, Any]  # the JSON Schema of the arguments
    effect: Effect
    version: str
    permission: str | None = None
    approval: ApprovalMode = "never"  # "sometimes" means that a hook decides for each call
    approval_rule: Approval | None = Field(default=None, alias="rule")  # set if `approval=` is a constant `Approval`
    undo: bool = False
    task_queue: str | None = None
    group: str | None = None
    condense: str | None = None  # the instruction for the model call that condenses a result
    once_per: list[str] = Field(default_factory=list)
    returns: dict[str, Any] | None = None  # the JSON Schema of the result, if the tool declares its type
    result_description: str = ""  # the docstring's `Returns:` section
    agent: str | None = None  # the agent that a call runs
    transfer: str | None = None  # the agent to which a call transfers the request

    @classmethod
    def from_tool(cls, tool: AnyTool) -> ToolSpec:
        """Build the snapshot of `tool`. Hooks are not serializable, so only their presence is recorded."""
        options = tool.options
        return cls(
            name=tool.name,
            description=tool.description,
            parameters=tool.signature.schema,
            effect=options.effect,
            version=options.version,
            permission=options.permission,
            approval=_get_approval_mode(options),
            approval_rule=options.approval if isinstance(options.approval, Approval) else None,
            undo=bool(options.undo),
            task_queue=options.task_queue,
            group=options.group,
            condense=options.condense if isinstance(options.condense, str) else None,
            once_per=list(options.once_per),
            returns=tool.signature.returns,
            result_description="" if options.description else tool.signature.result_description,
            agent=tool.delegate_agent,
            transfer=tool.transfer_target,
        )

    @property
    def is_read_only(self) -> bool:
        """Whether a call can have no side effect.

        A tool that runs another agent has the effect `read`, because that agent's calls are recorded separately. It is
        not read-only, because those calls may write.
        """
        return self.effect == "read" and not (self.agent or self.transfer)

    @cached_property
    def full_description(self) -> str:
        """The description that the model receives, which includes the descriptions of the result and its fields."""
        field_descriptions = result_schema.list_field_descriptions(self.returns or {})
        result_text = "; ".join(filter(None, [self.result_description, *field_descriptions]))
        if not result_text:
            return self.description
        return f"{self.description} Returns: {make_preview(result_text, _MAX_RESULT_DESCRIPTION_CHARS)}".lstrip()

    @property
    def result_outline(self) -> str | None:
        """The result type in compact notation, or None if it is not declared."""
        return result_schema.format_outline(self.returns) if self.returns else None

    @property
    def returns_file(self) -> bool:
        """Whether the declared result type contains a `File`."""
        return schema_contains_file(self.returns)

    @property
    def never_returns_file(self) -> bool:
        """Whether the declared result type rules out both a file and a string, which could be a file name."""
        root_types = result_schema.flatten_types(self.returns or {}).get("", {"any"})
        return not self.returns_file and root_types.isdisjoint({"any", "string"})

    def accepts_file(self, argument: str) -> bool:
        """Return whether the type of the parameter named `argument` contains a `File`."""
        return schema_contains_file(self.parameters.get("properties", {}).get(argument))

    def explain_missing_path(self, path: list[str]) -> str | None:
        """Return why the result cannot have a value at `path`, or None if it can."""
        return result_schema.explain_missing_path(self.returns, path) if self.returns else None


class AgentSpec(PayloadModel):
    """The options of one agent that a task pins. Most fields mirror the `Agent` option of the same name."""

    task_settings: TaskSettings = Field(alias="brief")  # the options that the workflow needs
    description: str = ""
    instructions_digest: str | None = None  # for `perdure check`; None in a definition from before 0.3.0
    model: Model | None = None
    model_in_code: bool = False  # if true, `model` is None and the deployed `Agent` provides the model
    middleware: bool = False
    model_settings: dict[str, Any] = Field(default_factory=dict)
    output: dict[str, Any] | None = None  # the JSON Schema of the output
    entities: dict[str, Any] | None = None  # the JSON Schema of a router's entities
    tools: dict[str, ToolSpec] = Field(default_factory=dict)
    max_tools: int = 20
    summarise: bool = False
    permissions: list[str] | None = None
    topics: list[str] = Field(default_factory=list)
    subscribes: list[str] = Field(default_factory=list)
    skills: str | None = None  # the key of the pinned `SkillSet`
    memory: Memory | None = None
    knowledge: Knowledge | None = None
    reflection: Reflection | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    turns: int = 10
    overlap: Literal["queue", "steer"] = "queue"
    masking: Masking | None = None
    grading: Grading | None = None

    @classmethod
    def from_agent(cls, agent: Agent, tools: list[AnyTool], agents: Mapping[str, Agent] | None = None) -> AgentSpec:
        """Build the snapshot of `agent`.

        Args:
            agent: The declaration.
            tools: The tools to pin, which can include built-in tools and the tools of toolsets.
            agents: The app's agents by name. Without them, delegates that are referenced by name are omitted.

        Raises:
            PerdureError: If a type has no JSON Schema, or the members' output types do not suit the strategy.
        """
        output_schema = build_output_schema(agent)
        return cls(
            task_settings=_build_task_settings(agent, tools, agents or {}, output_schema),
            description=agent.description,
            instructions_digest=_digest_instructions(agent.instructions),
            model=_get_storable_model(agent),
            model_in_code=agent.is_model_in_code,
            middleware=bool(agent.middleware),
            model_settings=agent.model_settings,
            output=output_schema,
            entities=_build_schema(agent, "entities", agent.resolved_strategy.entity_type),
            tools={tool.name: ToolSpec.from_tool(tool) for tool in tools},
            max_tools=agent.max_tools,
            permissions=None if agent.permissions is None else list(agent.permissions),
            topics=list(agent.topics),
            subscribes=list(agent.subscribes),
            skills=agent.skills.key if agent.skills else None,
            summarise=agent.compaction == "summarise",
            memory=agent.memory if isinstance(agent.memory, Memory) else None,
            knowledge=agent.knowledge if isinstance(agent.knowledge, Knowledge) else None,
            reflection=agent.reflection if isinstance(agent.reflection, Reflection) else None,
            prompts=agent.prompts if isinstance(agent.prompts, dict) else {},
            turns=agent.turns,
            overlap=agent.overlap,
            masking=Masking(enabled=agent.masking) if isinstance(agent.masking, bool) else agent.masking,
            grading=agent.grading,
        )


class Definition(PayloadModel):
    """The snapshots of a root agent and of every agent that it can delegate to. The root agent comes first."""

    agents: dict[str, AgentSpec]

    @cached_property
    def key(self) -> str:
        """The content hash under which the definition is stored.

        It includes the order of the agents, which `compute_digest` ignores in a dict. The order identifies the root
        agent, even if two agents can delegate to each other.
        """
        return compute_digest(list(self.agents), self.to_payload())

    @property
    def memory(self) -> Memory | None:
        """The memory options of the first agent that has them. A task is remembered if any of its agents has memory."""
        return next((spec.memory for spec in self.agents.values() if spec.memory), None)

    @property
    def _root_spec(self) -> AgentSpec:
        return next(iter(self.agents.values()))

    def get_masking(self, agent: str) -> Masking:
        """Return the root agent's masking rules, with the patterns and the `enabled` flag of `agent` applied on top."""
        root_masking = self._root_spec.masking or Masking()
        agent_masking = self.agents[agent].masking
        if not agent_masking:
            return root_masking
        return Masking({**root_masking.patterns, **agent_masking.patterns}, agent_masking.enabled)

    def get_prompt_overrides(self, agent: str) -> dict[str, str]:
        """Return the root agent's prompt overrides, with those of `agent` applied on top."""
        return self._root_spec.prompts | self.agents[agent].prompts

    def copy_without_previews(self) -> Definition:
        """Return a copy whose tasks write no content previews to Temporal's history."""
        payload = self.to_payload()
        for spec in payload["agents"].values():
            spec["brief"]["previews"] = False
        return Definition.model_validate(payload)

    def copy_without_task_queues(self) -> Definition:
        """Return a copy that names no task queue, for a single worker that runs the work of all queues."""
        definition = self.model_copy(deep=True)
        for spec in definition.agents.values():
            settings = spec.task_settings
            settings.task_queue = None
            settings.tool_queues = {}
            for delegate in (*settings.members.values(), *settings.callees.values()):
                delegate.task_queue = None
            for tool_spec in spec.tools.values():
                tool_spec.task_queue = None
        return definition


def list_transfer_targets(agent: Agent, agents: Mapping[str, Agent]) -> list[Agent]:
    """Return the agents that a request can reach from `agent` through one or more transfers, breadth first."""
    targets = _resolve_agents(agent.transfers, agents)
    visited_names = {target.name for target in targets}
    for target in targets:  # the list grows during the iteration
        for next_target in _resolve_agents(target.transfers, agents):
            if next_target.name not in visited_names:
                visited_names.add(next_target.name)
                targets.append(next_target)
    return targets


def build_output_schema(agent: Agent) -> Schema | None:
    """Return the JSON Schema of the agent's `output`, or None if its answer is plain text."""
    return None if agent.output is str else _build_schema(agent, "output", agent.output)


def _get_approval_mode(options: ToolOptions) -> ApprovalMode:
    if callable(options.approval):
        return "sometimes"
    return "always" if options.approval else "never"


def _get_storable_model(agent: Agent) -> Model | None:
    if isinstance(agent.model, str):
        return Model(agent.model)
    if isinstance(agent.model, Model) and not agent.is_model_in_code:
        return agent.model
    return None


def _build_task_settings(
    agent: Agent, tools: list[AnyTool], agents: Mapping[str, Agent], output_schema: Schema | None
) -> TaskSettings:
    members = _resolve_agents(agent.members, agents)
    _validate_confidence_fields(agent, members)
    member_descriptions = dict.fromkeys(map(get_agent_name, agent.members), "")
    member_descriptions |= {member.name: member.description for member in members}

    callees = [*_resolve_agents(agent.agent_tools, agents), *list_transfer_targets(agent, agents)]
    judges = [
        JudgeSettings(rubric=check.rubric, pass_score=check.passes, fail_score=check.fails)
        for check in agent.checks
        if isinstance(check, Judge)
    ]
    return TaskSettings(
        agent=agent.name,
        strategy=agent.resolved_strategy.name,
        options=agent.resolved_strategy.dump_options(member_descriptions),
        members={member.name: _build_member_settings(member, agents, output_schema) for member in members},
        callees={callee.name: _build_member_settings(callee, agents, None) for callee in callees},
        budget=_resolve_budget(agent, agents),
        has_explicit_steps=bool(agent.budget.steps),
        has_check_functions=len(agent.checks) > len(judges),
        judges=judges,
        reflection=_build_reflection_settings(agent),
        escalate_on=list(agent.escalate_on),
        task_queue=agent.task_queue,
        tool_queues={tool.name: tool.options.task_queue for tool in tools if tool.options.task_queue},
        has_pending_hook=agent.on_pending is not None,
        undo_on=list(agent.undo_on),
        wait_seconds=agent.wait,
    )


def _build_reflection_settings(agent: Agent) -> ReflectionSettings | None:
    reflection = agent.reflection
    if not isinstance(reflection, Reflection):
        return None
    # Feedback arrives after the task's workflow has ended, so the workflow does not need that trigger.
    triggers = [trigger for trigger in reflection.on if trigger != "feedback"]
    return ReflectionSettings(triggers=triggers, per_task=reflection.per_task, every=reflection.every)


def _build_member_settings(
    member: Agent, agents: Mapping[str, Agent], team_output_schema: Schema | None
) -> MemberSettings:
    return MemberSettings(
        budget=_resolve_budget(member, agents),
        task_queue=member.task_queue,
        has_team_output_type=team_output_schema is None or team_output_schema == build_output_schema(member),
        can_ask=any(tool.name == ASK_COORDINATOR for tool in member.function_tools),
    )


def _resolve_agents(references: Sequence[Agent | str], agents: Mapping[str, Agent]) -> list[Agent]:
    """Replace each name in `references` with its agent, and omit names that are not in `agents`."""
    candidates = (agents.get(reference) if isinstance(reference, str) else reference for reference in references)
    return [agent for agent in candidates if agent]


def _validate_confidence_fields(agent: Agent, members: list[Agent]) -> None:
    """Require a numeric `confidence` in the members' outputs if the strategy has `min_confidence`.

    A member without that field would count as fully confident, so the team could never escalate.
    """
    strategy = agent.resolved_strategy
    if not (isinstance(strategy, Parallel) and strategy.min_confidence):
        return
    for member in members:
        if member.members:  # a nested team can forward the output of its own member
            continue
        confidence_types = result_schema.flatten_types(build_output_schema(member) or {}).get(".confidence")
        if not (confidence_types and confidence_types <= {"number", "integer"}):
            raise PerdureError(
                f"{agent.name!r} has min_confidence, but the output of its member {member.name!r} has no field "
                "`confidence` that is always a number. Add it, as a float from 0 to 1."
            )


def _digest_instructions(instructions: str | Hook) -> str:
    """Return a hash of the text, or of the source code of a function."""
    if isinstance(instructions, str):
        return compute_digest(instructions)
    try:
        return compute_digest(inspect.getsource(instructions))
    except OSError, TypeError:  # a partial, a callable object, or a function with no source file
        return compute_digest(type(instructions).__name__)


def _resolve_budget(agent: Agent, agents: Mapping[str, Agent]) -> Budget:
    return replace(agent.budget, steps=_compute_step_limit(agent, agents, frozenset()))


def _compute_step_limit(
    agent: Agent, agents: Mapping[str, Agent], ancestor_names: frozenset[str], *, include_transfers: bool = True
) -> int:
    """Return `budget.steps` if it is set, or else an estimate of what the strategy, judges and delegates need."""
    if agent.budget.steps:
        return agent.budget.steps
    ancestor_names |= {agent.name}

    def compute_delegate_limit(delegate: Agent, *, include_transfers: bool = True) -> int:
        if delegate.name in ancestor_names or len(ancestor_names) > _MAX_ESTIMATE_DEPTH:
            return REACT_STEPS
        return _compute_step_limit(delegate, agents, ancestor_names, include_transfers=include_transfers)

    member_limits = {member.name: compute_delegate_limit(member) for member in _resolve_agents(agent.members, agents)}
    step_limit = agent.resolved_strategy.get_default_steps(member_limits)

    if isinstance(agent.reflection, Reflection):
        review_count = step_limit // agent.reflection.every if agent.reflection.every else 0
        step_limit += agent.reflection.per_task + review_count
    if agent.resolved_strategy.entity_type:
        step_limit += 1  # the call that extracts the entities
    step_limit += _STEPS_PER_JUDGE * sum(isinstance(check, Judge) for check in agent.checks)
    step_limit += _CALLS_PER_AGENT_TOOL * sum(map(compute_delegate_limit, _resolve_agents(agent.agent_tools, agents)))

    transfer_targets = list_transfer_targets(agent, agents) if include_transfers else []
    if transfer_targets:
        target_limits = [compute_delegate_limit(target, include_transfers=False) for target in transfer_targets]
        step_limit += MAX_TRANSFERS + max(target_limits)
    return step_limit


def _build_schema(agent: Agent, option_name: str, annotation: Any) -> Schema | None:
    """Return the JSON Schema of `annotation`. `option_name` identifies the option in error messages."""
    if annotation is None:
        return None

    subject = f"{option_name} of agent {agent.name!r}"
    try:
        adapter = pydantic.TypeAdapter(annotation)
        adapter.rebuild()  # raises NameError for an undefined name in a nested type
        schema = adapter.json_schema(schema_generator=CompactSchemaGenerator)
    except NameError as error:
        raise PerdureError(f"In the {subject}, {describe_undefined_name(error)}") from None
    except pydantic.PydanticUserError:
        raise PerdureError(f"The {subject}, {annotation!r}, has no JSON Schema. Use a Pydantic model.") from None

    if schema_contains_file(schema):
        raise PerdureError(f"The {subject} cannot hold a File. Return the file's name, and look it up in result.files.")
    return schema
