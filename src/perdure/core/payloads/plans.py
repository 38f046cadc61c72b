"""The plan types that a model returns, their validation, and the fallback plan.

The messages of the `ValueError`s in this module are sent to the model, so that it can correct its plan.
"""

import re
from collections.abc import Container, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from perdure.core.payloads.base import PayloadModel, StructuredOutput, ToolAccess
from perdure.core.payloads.names import STEP_REFERENCE
from perdure.core.utils.text import format_nearest_names, to_text

MAX_STEPS = 100
_MAX_PLAN_CHARS = 60_000  # a plan is carried through continue-as-new
StepId = Annotated[str, Field(pattern="^[A-Za-z0-9_-]{1,40}$", coerce_numbers_to_str=True)]


class Subtask(PayloadModel):
    """One step of a chain."""

    task: str = Field(min_length=1)
    input: str
    output: str
    criterion: str = Field(min_length=1)
    priority: int = Field(ge=1, le=10)


class ProposedStep(PayloadModel):
    """One step of a dependency plan, as the model proposes it."""

    id: StepId
    task: str = Field(min_length=1)
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    member: str | None = None
    after: list[StepId] = Field(default_factory=list)
    criterion: str = ""
    priority: int = Field(5, ge=1, le=10)


class PlanStep(ProposedStep):
    """One step of a chain or a dependency plan, as the workflow executes it."""

    input: str = ""
    output: str = ""
    tool_access: ToolAccess = Field(default="all", alias="reach")


class Complexity(StructuredOutput, name="perdure.workflows.planning:Complexity"):
    """The model's estimate of a goal's complexity, which sets the length of a chain."""

    complexity: Literal["simple", "moderate", "complex"]


class _SizeLimitedPlan(StructuredOutput):
    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if len(self.model_dump_json(exclude_defaults=True)) > _MAX_PLAN_CHARS:
            raise ValueError(f"the plan is longer than {_MAX_PLAN_CHARS} characters; say less in each step")
        return self


class SimpleChain(_SizeLimitedPlan, name="perdure.workflows.planning:Simple"):
    """The chain for a simple goal."""

    steps: list[Subtask] = Field(min_length=3, max_length=4)


class ModerateChain(_SizeLimitedPlan, name="perdure.workflows.planning:Moderate"):
    """The chain for a goal of moderate complexity."""

    steps: list[Subtask] = Field(min_length=4, max_length=7)


class ComplexChain(_SizeLimitedPlan, name="perdure.workflows.planning:Complex"):
    """The chain for a complex goal."""

    steps: list[Subtask] = Field(min_length=7, max_length=10)


class RemainingChain(_SizeLimitedPlan, name="perdure.workflows.planning:Rest"):
    """The remaining steps of a chain that is replanned."""

    steps: list[Subtask] = Field(min_length=1, max_length=10)


class DependencyPlan(_SizeLimitedPlan, name="perdure.workflows.planning:Graph"):
    """A plan whose steps form a directed acyclic graph."""

    steps: list[ProposedStep] = Field(min_length=1, max_length=MAX_STEPS)

    @classmethod
    def get_field_choices(cls, context: dict[str, Any]) -> dict[str, list[str]]:
        """Restrict `tool` and `member` to the agent's own. An agent without tools gets no `arguments` field."""
        choices = {"tool": list(context["tools"]), "member": list(context["members"])}
        if not context["tools"]:
            choices["arguments"] = []
        return choices

    @model_validator(mode="after")
    def _check_executable(self, info: ValidationInfo) -> Self:
        if not info.context:
            return self
        tools = info.context["tools"]
        finished_ids = info.context["given"]["done"]
        step_ids = [step.id for step in self.steps]

        for step in self.steps:
            if step_ids.count(step.id) > 1:
                raise ValueError(f"two steps have the id {step.id!r}")
            if step.id in finished_ids:
                raise ValueError(f"{step.id} is finished; leave it out, and give new steps new ids")
            _check_tool_or_member(step, tools, info.context["members"])
            _add_reference_dependencies(step, {*step_ids, *finished_ids})

        tool_by_step_id = {step.id: tools[step.tool] for step in self.steps if step.tool}
        for step in self.steps:
            _check_referenced_fields(step, tool_by_step_id)
            _check_file_arguments(step, tool_by_step_id, tools)

        if error := find_dependency_error({step.id: step.after for step in self.steps}, finished_ids):
            raise ValueError(error)
        if info.context["given"].get("adapt"):
            _order_writes_after_reads(self.steps, tools, finished_ids)
        return self


def find_dependency_error(dependencies: Mapping[str, Sequence[str]], finished_ids: Container[str] = ()) -> str | None:
    """Return a message about an unknown dependency or a cycle, or None if the graph can run."""
    for step_id, dependency_ids in dependencies.items():
        for dependency_id in dependency_ids:
            if dependency_id not in dependencies and dependency_id not in finished_ids:
                return f"{step_id} comes after {dependency_id!r}, but nothing has that id"
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        return f"these wait for each other: {' → '.join(error.args[1])}"
    return None


def _match_reference(value: Any) -> re.Match[str] | None:
    """Match `value` if all of it is one reference, such as "$order.id"."""
    return STEP_REFERENCE.fullmatch(value) if isinstance(value, str) else None


def _add_reference_dependencies(step: ProposedStep, known_ids: Container[str]) -> None:
    """Make `step` depend on every step whose result it uses, whether or not the model declared that."""
    references = STEP_REFERENCE.finditer(to_text(step.arguments))
    referenced_ids = [reference[1] for reference in references if reference[1] in known_ids]
    step.after = list(dict.fromkeys([*step.after, *referenced_ids]))

    for value in (step.arguments or {}).values():
        reference = _match_reference(value)
        # A value such as "$5" or "$HOME" is literal text.
        if reference and reference[1] not in referenced_ids and reference[1][0].islower():
            raise ValueError(f"{step.id} uses {value}, but no step has the id {reference[1]!r}")


def _check_tool_or_member(step: ProposedStep, tools: dict[str, Any], members: dict[str, str]) -> None:
    if step.member and step.member not in members:
        valid_names = format_nearest_names(step.member, members)
        raise ValueError(f"{step.id} names no member: {step.member!r}; the members: {valid_names}")
    if not step.tool:
        return
    if step.member:
        raise ValueError(f"{step.id} has both a tool and a member; choose one")
    if step.tool not in tools:
        valid_names = format_nearest_names(step.tool, tools)
        raise ValueError(f"{step.id} names no tool: {step.tool!r}; the tools: {valid_names}")

    schema = tools[step.tool].parameters
    required_names = set(schema.get("required", ()))
    if step.arguments is None and not required_names and not schema.get("properties"):
        step.arguments = {}
    if step.arguments is None:
        return
    if missing_names := required_names - step.arguments.keys():
        raise ValueError(
            f"{step.id} lacks the argument {min(missing_names)!r} of {step.tool}; add it, or remove that step"
        )


def _check_referenced_fields(step: ProposedStep, tool_by_step_id: dict[str, Any]) -> None:
    """Check each `$id.field` in the arguments against the return type of that step's tool."""
    for reference in STEP_REFERENCE.finditer(to_text(step.arguments)):
        tool = tool_by_step_id.get(reference[1])
        if tool is None:
            continue
        field_path = reference[2].split(".")[1:]
        if explanation := tool.explain_missing_path(field_path):
            raise ValueError(f"{step.id} uses {reference[0]}, which {tool.name} does not return ({explanation})")


def _check_file_arguments(step: ProposedStep, tool_by_step_id: dict[str, Any], tools: dict[str, Any]) -> None:
    """Refuse a `File` argument that refers to the whole result of a tool that never returns a file."""
    if not step.tool:
        return
    for name, value in (step.arguments or {}).items():
        reference = _match_reference(value)
        if reference is None or reference[2]:
            continue
        source_tool = tool_by_step_id.get(reference[1])
        if source_tool and source_tool.never_returns_file and tool_by_step_id[step.id].accepts_file(name):
            file_tool_names = ", ".join(tool.name for tool in tools.values() if tool.returns_file)
            remedy = f"; add a step with a tool that does: {file_tool_names}" if file_tool_names else ""
            raise ValueError(f"{name} of {step.id} must be a file, which {source_tool.name} does not return{remedy}")


def _order_writes_after_reads(steps: list[ProposedStep], tools: dict[str, Any], finished_ids: Container[str]) -> None:
    """Make each write depend on the reads that are listed before it, so that their results can still change it."""
    read_ids: list[str] = []
    for step in steps:
        if not step.tool:
            continue
        if tools[step.tool].is_read_only:
            read_ids.append(step.id)
            continue
        for read_id in read_ids:
            if read_id in step.after:
                continue
            dependencies = {plan_step.id: plan_step.after for plan_step in steps}
            dependencies[step.id] = [*step.after, read_id]
            if not find_dependency_error(dependencies, finished_ids):
                step.after.append(read_id)


def create_fallback_plan() -> list[PlanStep]:
    """Return the plan to use if the model produces no valid one. Only its third step may write."""
    stages: list[tuple[str, str, ToolAccess]] = [
        ("analyse", "Analyse the request: what is wanted, and what is known.", "read"),
        ("design", "Design a way to fulfil the request.", "read"),
        ("execute", "Carry out the design.", "all"),
        ("verify", "Verify that the result fulfils the request, and say what is missing.", "read"),
    ]
    steps: list[PlanStep] = []
    for step_id, task, tool_access in stages:
        steps.append(PlanStep(id=step_id, task=task, tool_access=tool_access, after=[step.id for step in steps]))
    return steps
