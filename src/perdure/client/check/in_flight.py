"""Finds the running tasks that an app would break, from each task's pinned definition and recorded calls."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from perdure.app.agent import Agent
from perdure.app.app import App, build_declared_definition
from perdure.app.definition import Definition, ToolSpec
from perdure.app.signature import InvalidArgumentsError
from perdure.app.tool import AnyTool
from perdure.client.check.changes import compare_outputs, find_current_tool
from perdure.client.check.schema_diff import compare_schemas
from perdure.core.hooks.calling import call_hook, describe_user_error
from perdure.core.hooks.context import ToolContext
from perdure.core.utils.text import format_call, make_preview
from perdure.memory.knowledge.retrieval import get_knowledge_tools
from perdure.memory.long_term.tools import get_memory_tools
from perdure.runtime.task import RunningTask
from perdure.store.actions import ToolAction
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore
from perdure.tools.builtin.base import ask_person
from perdure.tools.versions import describe_version_mismatch, drop_newer_defaults

_MAX_TASKS_PER_QUERY = 500


@dataclass(frozen=True)
class BrokenTask:
    """A running task that could not continue on the new app. The field names are keys of `perdure check --json`."""

    task_id: str
    agent: str
    reasons: list[str]


async def find_broken_tasks(
    database: Database, records: Sequence[TaskRecord], app: App, deployed: Definition | None
) -> AsyncIterator[BrokenTask]:
    """Yield each of `records` that is incompatible with `app`. `deployed` is the last deployed definition, if any."""
    current_definition = build_declared_definition(app)
    task_store = TaskStore(database)
    pinned_definitions = {
        key: Definition.model_validate(await task_store.get_pinned_definition(key))
        for key in {record.definition for record in records}
    }
    # Tasks with the same definition, agent and permissions have the same definition errors.
    definition_errors: dict[tuple[str, ...], list[str]] = {}

    for batch in batched(records, _MAX_TASKS_PER_QUERY, strict=False):
        calls_by_task = await _load_unfinished_or_undoable_calls(database, batch)
        for record in batch:
            task = RunningTask(record, pinned_definitions[record.definition])
            cache_key = (record.definition, record.agent, *record.permissions)
            if cache_key not in definition_errors:
                definition_errors[cache_key] = list(_check_definition(task, app, current_definition, deployed))

            reasons = list(definition_errors[cache_key])
            if agent := app.agents.get(record.agent):
                for call in calls_by_task[record.key]:
                    if reason := await _check_call(task, agent, call):
                        reasons.append(reason)
            if reasons:
                yield BrokenTask(record.id, record.agent, reasons)


async def _load_unfinished_or_undoable_calls(
    database: Database, records: Sequence[TaskRecord]
) -> dict[str, list[ToolAction]]:
    calls_by_task = defaultdict(list)
    for call in await Ledger(database).list_unfinished_or_undoable_calls({record.root for record in records}):
        calls_by_task[call.task].append(call)
    return calls_by_task


def _check_definition(
    task: RunningTask, app: App, current_definition: Definition, deployed: Definition | None
) -> Iterator[str]:
    """Yield each incompatibility between the task's pinned agent spec and the same agent in `app`."""
    agent_name = task.record.agent
    agent = app.agents.get(agent_name)
    if not agent:
        yield f"its agent {agent_name} was removed; keep it until the task has ended"
        return

    current_spec = current_definition.agents[agent_name]
    if task.spec.output and current_spec.output:
        for difference in compare_outputs(task.spec, current_spec):
            if difference.level == "major":
                yield f"its answer would not fit the output: {difference.text}"

    deployed_tools = deployed.agents[agent_name].tools if deployed and agent_name in deployed.agents else {}
    builtin_tools = [ask_person, *get_memory_tools(agent), *get_knowledge_tools(agent)]
    available_names = {*(tool.name for tool in builtin_tools), *current_spec.tools}
    for pinned_tool in task.permitted_tools.values():
        if current_tool := find_current_tool(agent, pinned_tool.name):
            yield from _check_tool(task, pinned_tool, current_tool)
            continue
        # The tools of a toolset are known only at run time, so they are not in any declared definition.
        may_be_in_toolset = agent.toolsets and pinned_tool.name not in deployed_tools
        if pinned_tool.name not in available_names and not may_be_in_toolset:
            yield f"it may call {pinned_tool.name}, which was removed; keep it, or name it in another tool's formerly="


def _check_tool(task: RunningTask, pinned_tool: ToolSpec, current_tool: AnyTool) -> Iterator[str]:
    """Yield each reason why a future call that follows `pinned_tool` would fail on `current_tool`."""
    name = pinned_tool.name
    options = current_tool.options
    if not task.has_permission(options.permission):
        yield f"it may call {name}, which now needs the permission {options.permission} that it lacks"

    differences = compare_schemas(pinned_tool.parameters, current_tool.signature.schema)
    major_changes = [difference.text for difference in differences if difference.level == "major"]
    is_adapted = options.adapt and options.version != pinned_tool.version
    if major_changes and not is_adapted:
        remedy = "raise its version, or adapt is not called" if options.adapt else "give it adapt="
        yield f"it may call {name} {pinned_tool.version}, but {' and '.join(major_changes)}; {remedy}"
    elif mismatch := describe_version_mismatch(current_tool, pinned_tool.version, pinned_tool, None):
        yield f"its calls of {name} would wait. {mismatch.rstrip('.')}"


async def _check_call(task: RunningTask, agent: Agent, call: ToolAction) -> str | None:
    """Return why a recorded call could not be resumed or undone, by adapting and validating it as a worker would."""
    tool = find_current_tool(agent, call.name)
    is_undo = call.status == "succeeded"
    if not tool or (is_undo and not tool.options.undo):
        return None

    call_text = make_preview(format_call(call.name, call.input), 120)
    arguments = call.input
    version = call.arguments_version or tool.options.version
    if pinned_tool := task.spec.tools.get(call.name):
        if mismatch := describe_version_mismatch(tool, version, pinned_tool, arguments):
            subject = f"the undo of {call_text}" if is_undo else f"its {call.status} call {call_text}"
            return f"{subject} would wait. {mismatch.rstrip('.')}"
        arguments = drop_newer_defaults(tool, version, pinned_tool, arguments)

    try:
        if tool.options.adapt and version != tool.options.version:
            record = task.record
            context = ToolContext(user=record.user, tenant=record.tenant, context=record.context, task_id=record.id)
            arguments = await call_hook(tool.options.adapt, context, dict(arguments), version=version)
        tool.signature.validate_arguments(arguments)
    except InvalidArgumentsError as error:
        cause = str(error)
    except Exception as error:
        cause = f"adapt failed: {describe_user_error(error).rstrip('.')}"
    else:
        return None

    if is_undo:
        return f"its call {call_text} could not be undone: {cause}"
    return f"its {call.status} call {call_text} would be refused: {cause}"
