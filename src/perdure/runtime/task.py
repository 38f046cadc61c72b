"""`RunningTask`: a task's record and pinned definition, as a worker holds them in memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perdure.app.definition import AgentSpec, Definition, ToolSpec
from perdure.app.middleware import Middleware
from perdure.app.model import Model
from perdure.app.options import MEMORY_TOOL_NAMES
from perdure.core.masking import Masking
from perdure.core.masking.placeholders import PlaceholderMasker
from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.names import make_action_reference
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import MAX_TRANSFERS, TransferHistory, Trial
from perdure.core.utils.text import format_call, make_preview
from perdure.store.actions import Action
from perdure.store.tasks import TaskRecord

type Schema = dict[str, Any]


def intersect_schemas(schemas: list[Schema]) -> Schema | None:
    """Return a JSON Schema for the values that fit all of `schemas`, or None if there are none.

    Objects are merged into one, because providers' structured output does not take `allOf`. Where two define the same
    field, the earlier definition is shown to the model. Each type still validates the answer.
    """
    if all(schema == schemas[0] for schema in schemas):
        return schemas[0] if schemas else None
    combined_schema: Schema
    if all("properties" in schema for schema in schemas):
        required_names = [name for schema in schemas for name in schema.get("required", ())]
        properties = _merge_keyword(schemas, "properties")
        combined_schema = {"type": "object", "properties": properties, "required": list(dict.fromkeys(required_names))}
    else:
        combined_schema = {
            "allOf": [{key: value for key, value in schema.items() if key != "$defs"} for schema in schemas]
        }
    if definitions := _merge_keyword(schemas, "$defs"):
        combined_schema["$defs"] = definitions
    return combined_schema


def _merge_keyword(schemas: list[Schema], keyword: str) -> Schema:
    definitions: Schema = {}
    for schema in schemas:
        for name, definition in schema.get(keyword, {}).items():
            definitions.setdefault(name, definition)
    return definitions


@dataclass
class RunningTask:
    """A task's record and pinned definition, with the values that are derived from them and cached."""

    record: TaskRecord
    definition: Definition
    undo_checked_run_id: str | None = None  # the workflow run that has been checked for an undo
    cached_past_turns: Any = None  # set by `memory/conversations`
    cached_middleware: list[Middleware] | None = None  # set by `middleware.py`
    cached_model_chain: list[Model] | None = None  # set by `task_models.py`

    @property
    def spec(self) -> AgentSpec:
        """The pinned definition of the task's agent."""
        return self.definition.agents[self.record.agent]

    @cached_property
    def permitted_tools(self) -> dict[str, ToolSpec]:
        """The tools that the task has permission for. A task with no user gets no memory tools."""
        hidden_names = (
            [*MEMORY_TOOL_NAMES] if self.spec.memory and self.spec.memory.tools and not self.record.user else []
        )
        if self.transfers and self.transfers.count >= MAX_TRANSFERS:
            hidden_names += [name for name, tool in self.spec.tools.items() if tool.transfer]
        return {
            name: tool
            for name, tool in self.spec.tools.items()
            if self.has_permission(tool.permission) and name not in hidden_names
        }

    @cached_property
    def trial(self) -> Trial | None:
        """The settings of an evaluation case or a fork, or None for an ordinary task."""
        return None if self.record.trial is None else Trial.model_validate(self.record.trial)

    @property
    def transfers(self) -> TransferHistory | None:
        """How the request came to this task, if it was transferred from another."""
        return (
            TransferHistory.model_validate(self.record.transfers)
            if self.record.parent and self.record.transfers
            else None
        )

    @property
    def holder_names(self) -> list[str]:
        """The agents that hold or have held this task's request, starting with the one that it was given to."""
        return self.transfers.all_agents if self.transfers else [self.record.agent]

    @cached_property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of an answer that fits the output types of all `holders`. None if none of them has one."""
        schemas = [self.definition.agents[name].output for name in self.holder_names]
        return intersect_schemas([schema for schema in schemas if schema])

    @cached_property
    def masking(self) -> Masking:
        """The masking rules, including those inherited from the team."""
        return self.definition.get_masking(self.record.agent)

    @cached_property
    def masker(self) -> PlaceholderMasker:
        """The masker for what a model is shown. Save its placeholders before recording a text that it has masked."""
        return PlaceholderMasker(self.masking.patterns, self.masking.enabled, self.record.salt or self.record.root)

    @property
    def previews_enabled(self) -> bool:
        """Whether excerpts of texts may be stored in Temporal's history."""
        return self.spec.task_settings.previews

    def build_preview(self, text: str, limit: int = 200, *, action_key: str | None = None) -> str:
        """Return the redacted start of `text`, for Temporal's history.

        If previews are disabled, return a reference to the action that stores the text, whose key is `action_key`.
        """
        if self.previews_enabled:
            return self.build_redacted_preview(self.masker.mask_restored_secrets(text[: limit * 4 + 10_000]), limit)
        return make_action_reference(action_key) if action_key and text.strip() else ""

    def build_call_preview(self, tool: str, arguments: Any, limit: int = 160) -> str:
        """Return a preview of a tool call. If previews are disabled, it has only the tool's name."""
        return (
            self.build_preview(format_call(tool, arguments), limit)
            if self.previews_enabled
            else f"{make_preview(tool, 128)}(…)"
        )

    def build_redacted_preview(self, text: str, limit: int = 200) -> str:
        """Return the start of `text` without secrets, even if the agent has masking disabled."""
        return build_redacted_preview(
            text, limit, self.masking if self.masking.enabled else replace(self.masking, enabled=True)
        )

    @cached_property
    def member_descriptions(self) -> dict[str, str]:
        """The members' descriptions, by name."""
        return {name: self.definition.agents[name].description for name in self.spec.task_settings.members}

    def get_unused_tool_name(self, name: str, suffix: str) -> str:
        """Return `name` for a built-in tool, with `suffix` appended until no tool of the agent has it."""
        while name in self.spec.tools:
            name += suffix
        return name

    def has_permission(self, permission: str | None) -> bool:
        """Return whether the task has `permission`. None means that no permission is required."""
        return permission is None or permission in self.record.permissions

    def create_action[A: Action](self, action_class: type[A], step: Step, **fields: Any) -> A:
        """Create a ledger row for a step of this task, without recording it."""
        record = self.record
        owner_fields: dict[str, Any] = {
            "task": record.key,
            "root": record.root,
            "user": record.user,
            "tenant": record.tenant,
        }
        return action_class(key=step.key, path=step.path, **owner_fields | fields)
