"""A graph of members and functions over a typed, shared state."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic_core import to_jsonable_python

from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.hooks.calling import Hook, call_hook_with_retries
from perdure.core.hooks.context import ToolContext
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import format_nearest_names, to_text
from perdure.core.utils.validation import describe_validation_error, validated_dataclass
from perdure.strategies.base import ActionOutput, MethodResult, get_agent_name
from perdure.strategies.teams import Team

_MERGE_RULES: dict[str, Hook] = {"add": operator.add, "union": operator.or_, "last": lambda _, new_value: new_value}


@validated_dataclass
class Node:
    """A member in a graph.

    Args:
        agent: The member, as an agent or a name.
        into: The state field that receives the answer. If None, each field of the member's typed output is written to
            the state field of the same name.
        prompt: A function `(ctx, state)` that returns the member's goal. The default is the task's goal and the state.

    Raises:
        PerdureError: If an option is invalid.
    """

    agent: Any
    _: KW_ONLY
    into: str | None = None
    prompt: Hook | None = None


@validated_dataclass
class Edge:
    """A transition between two nodes of a graph.

    Args:
        source: The node after which the edge is evaluated.
        target: The node that the edge activates.
        when: A function `(ctx, state)`. The edge is followed only if it returns true. If None, it is always followed.

    Raises:
        PerdureError: If an option is invalid.
    """

    source: str
    target: str
    when: Hook | None = None


@validated_dataclass
class Graph(Team):
    """Runs nodes along edges, over a typed, shared state.

    Args:
        state: The Pydantic model of the state.
        nodes: The nodes by name. Each is a `Node`, an agent, or a function `(ctx, state)` that returns the fields to
            write.
        edges: `Edge` objects, or `(source, target)` pairs.
        depth: The maximum number of levels of delegation below the team.
        concurrency: The maximum number of members that run at once.
        start: The name or names of the initial nodes. If empty, the first node.
        merge: The reducer of each field: "add", "union", "last" or a function `(old, new)`. A field without one is
            overwritten, and only one node of a step may write it.
        answer: The state field that holds the answer. If None, the answer is the whole state.
        steps: The maximum number of steps. A graph that reaches it ends as `exhausted`.

    Raises:
        PerdureError: If an option is invalid.
    """

    name: ClassVar[str] = "graph"
    calls_tools: ClassVar[bool] = False
    requires_members: ClassVar[bool | None] = None
    state: type[pydantic.BaseModel]
    nodes: dict[str, Any]
    edges: Sequence[Edge | tuple[str, str]] = ()
    _: KW_ONLY
    start: str | Sequence[str] = ()
    merge: dict[str, Literal["add", "union", "last"] | Hook] = field(default_factory=dict)
    answer: str | None = None
    steps: Annotated[int, pydantic.Field(ge=1)] = 20

    def __post_init__(self) -> None:
        self.nodes = {
            name: node if isinstance(node, Node) or callable(node) else Node(node) for name, node in self.nodes.items()
        }
        self._edges = [edge if isinstance(edge, Edge) else Edge(*edge) for edge in self.edges]
        self._start = [self.start] if isinstance(self.start, str) else list(self.start or list(self.nodes)[:1])
        self._check_nodes()
        self._check_fields()

    def mermaid(self) -> str:
        """Return the graph as a Mermaid flowchart. Conditional edges are dotted."""
        ids = {name: f"n{index}" for index, name in enumerate(self.nodes)}
        lines = ["flowchart TD", "start((start))", *(f'{ids[name]}["{_escape_mermaid(name)}"]' for name in ids)]
        lines += [f"start --> {ids[name]}" for name in self._start]
        for edge in self._edges:
            lines.append(f"{ids[edge.source]} {_format_arrow(edge)} {ids[edge.target]}")
        return "\n    ".join(lines)

    def list_members(self) -> Sequence[Any]:
        """Return the agents of the member nodes."""
        return [node.agent for node in self._members.values()]

    def dump_options(self, members: Mapping[str, str]) -> dict[str, Any]:
        """Return the limits, and the name of each member node's agent."""
        member_names = {name: get_agent_name(node.agent) for name, node in self._members.items()}
        return {"depth": self.depth, "concurrency": self.concurrency, "steps": self.steps, "members": member_names}

    def get_default_steps(self, members: Mapping[str, int]) -> int:
        """Return a team's default, plus the largest member's steps for each step of the graph."""
        return super().get_default_steps(members) + self.steps * max(members.values(), default=0)

    async def begin(self, ctx: ToolContext, goal: str) -> MethodResult:
        """Build the first state from the matching fields of the task's context. A field `goal` gets the goal."""
        initial_values = {
            name: value for name, value in {**ctx.context, "goal": goal}.items() if name in self.state.model_fields
        }
        return MethodResult(self._start, self._validate_state(initial_values).model_dump(mode="json"))

    async def prompt(self, ctx: ToolContext, goal: str, node: str, state: ActionOutput) -> MethodResult:
        """Return the goal of the member at `node`."""
        if hook := self._get_node(node).prompt:
            return MethodResult(text=str(await call_hook_with_retries(hook, ctx, self._validate_state(state.value))))
        return MethodResult(
            text=render_prompt(
                "node",
                goal=goal,
                state={field_name: value for field_name, value in state.value.items() if field_name != "goal"},
            )
        )

    async def advance(
        self, ctx: ToolContext, goal: str, nodes: list[str], state: ActionOutput, results: list[ActionOutput]
    ) -> MethodResult:
        """Merge the writes of `nodes` into the state, and return the next nodes. `results` has the members' outputs."""
        values = dict(self._validate_state(state.value))
        writers: dict[str, str] = {}
        for name in nodes:
            for key, new_value in (await self._get_node_writes(ctx, name, state, results)).items():
                if key not in values:
                    raise PerdureError(
                        f"Node {name!r} wrote {key!r}. The state's fields: {format_nearest_names(key, values)}."
                    )
                if not (rule := self.merge.get(key)) and writers.setdefault(key, name) != name:
                    raise PerdureError(
                        f"Nodes {writers[key]!r} and {name!r} both wrote {key!r}. Give it a rule in merge."
                    )
                values[key] = _merge_value(rule, values[key], new_value)
        merged = self._validate_state(values)
        outgoing_edges = [edge for edge in self._edges if edge.source in nodes]
        targets = [
            edge.target
            for edge in outgoing_edges
            if not edge.when or await call_hook_with_retries(edge.when, ctx, merged)
        ]
        return MethodResult(list(dict.fromkeys(targets)), merged.model_dump(mode="json"))

    async def conclude(self, ctx: ToolContext, goal: str, state: ActionOutput) -> MethodResult:
        """Return the answer, with the final state as its typed output."""
        return MethodResult(text=to_text(state.value[self.answer] if self.answer else state.value), output=state.value)

    @property
    def _members(self) -> dict[str, Node]:
        return {name: node for name, node in self.nodes.items() if isinstance(node, Node)}

    def _get_node(self, name: str) -> Any:
        if name not in self.nodes:
            raise PerdureError(
                f"The node {name!r} left the graph while a task was at it. Put it back, and reset the task."
            )
        return self.nodes[name]

    async def _get_node_writes(
        self, ctx: ToolContext, name: str, state: ActionOutput, results: list[ActionOutput]
    ) -> dict[str, Any]:
        if not isinstance(node := self._get_node(name), Node):
            return dict(await call_hook_with_retries(node, ctx, self._validate_state(state.value)) or {})
        result = results.pop(0)
        if node.into:
            return {node.into: result.value if result.output is None else result.output}
        return {key: value for key, value in (result.output or {}).items() if key in self.state.model_fields}

    def _validate_state(self, values: dict[str, Any]) -> pydantic.BaseModel:
        try:
            return self.state.model_validate_json(json.dumps(to_jsonable_python(values)), by_name=True)
        except pydantic.ValidationError as error:
            raise PerdureError(
                f"The graph's state is not a valid {self.state.__name__}: {describe_validation_error(error)}."
            ) from None

    def _check_nodes(self) -> None:
        if not self.nodes:
            raise InvalidValueError("a graph needs a node", "nodes")
        for name in [*self._start, *(end for edge in self._edges for end in (edge.source, edge.target))]:
            if name not in self.nodes:
                raise InvalidValueError(
                    f"there is no node {name!r}; the nodes are: {format_nearest_names(name, self.nodes)}", "edges"
                )
        reached = set(self._start)
        while new_nodes := {edge.target for edge in self._edges if edge.source in reached} - reached:
            reached |= new_nodes
        if unreached := [name for name in self.nodes if name not in reached]:
            raise InvalidValueError(f"no path leads to {unreached[0]!r}; add an edge, or remove the node", "edges")
        cycle_candidates = reached
        while (
            cycle_nodes := {edge.source for edge in self._edges if not edge.when and edge.target in cycle_candidates}
        ) != cycle_candidates:
            cycle_candidates = cycle_nodes
        if cycle_candidates:
            raise InvalidValueError(
                f"it never ends once at {min(cycle_candidates)!r}; give an edge of the loop a condition", "edges"
            )

    def _check_fields(self) -> None:
        state_fields = self.state.model_fields
        for key in filter(None, [*self.merge, self.answer, *(node.into for node in self._members.values())]):
            if key not in state_fields:
                field_names = format_nearest_names(key, state_fields)
                raise ValueError(f"{self.state.__name__} has no field {key!r}; its fields are: {field_names}")
        for name, node in self._members.items():
            output_fields = getattr(getattr(node.agent, "output", None), "model_fields", {})
            if not (node.into or isinstance(node.agent, str) or output_fields.keys() & state_fields.keys()):
                raise InvalidValueError(
                    f"node {name!r} writes nothing; use Node(…, into=FIELD), or an output with a state's field", "nodes"
                )


def _merge_value(rule: str | Hook | None, old_value: Any, new_value: Any) -> Any:
    """Combine the value of a field with a written one, by the field's rule in `merge`."""
    if not rule:
        return new_value
    if rule == "add" and isinstance(old_value, list) and not isinstance(new_value, list):
        new_value = [new_value]
    reducer = _MERGE_RULES[rule] if isinstance(rule, str) else rule
    return reducer(old_value, new_value)


def _format_arrow(edge: Edge) -> str:
    """Return the Mermaid arrow of `edge`. It is labelled with the name of the condition, unless that is a lambda."""
    if not edge.when:
        return "-->"
    condition_name = getattr(edge.when, "__name__", "<")
    return "-.->" if condition_name.startswith("<") else f'-. "{_escape_mermaid(condition_name)}" .->'


def _escape_mermaid(text: str) -> str:
    return re.sub(r"[^\w ]", lambda match: f"#{ord(match[0])};", text)
