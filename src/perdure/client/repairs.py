"""Starts `AgentRepair` workflows, which undo a task, retry one of its calls, or process a call's late outcome."""

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy

from perdure.client import connection
from perdure.client.session import ClientSession
from perdure.core.errors import PerdureError
from perdure.core.masking.previews import build_redacted_preview
from perdure.core.payloads.names import SHORT_ID_CHARS, make_derived_id, make_late_outcome_id
from perdure.core.payloads.task import RepairInput, SideEffect, TaskSettings
from perdure.core.utils.text import format_call, format_ui_label
from perdure.store.actions import Action, CallAction, ToolAction
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore


def get_repair_workflow_id(task_id: str, action_id: str | None) -> str:
    """Return the workflow id of the retry of `action_id`, or of the undo if it is None.

    If the repair waits for a person, the response must be sent to this id.
    """
    return make_derived_id(task_id, f"retry-{action_id[:SHORT_ID_CHARS]}" if action_id else "undo")


async def start_repair(
    session: ClientSession,
    task_id: str,
    is_running: Callable[[], Awaitable[bool]],
    action: str | None = None,
    by: str | None = None,
) -> WorkflowHandle[Any, Any]:
    """Start a retry of the call with the id `action`, or an undo of the whole task if `action` is None.

    Raises:
        PerdureError: The call has not failed, or the task to undo is still running.
    """
    async with session.open_database() as database:
        task_store = TaskStore(database)
        task = await task_store.require_by_id(task_id)
        agent_spec = await _load_agent_spec(task_store, task)
        repair_input = _create_repair_input(task, agent_spec)
        repair_input.by = by
        show_previews = repair_input.settings.previews and session.settings.previews
        repair_input.settings.previews = show_previews

        if action is not None:
            failed_call = await _find_latest_failed_attempt(Ledger(database), task, action)
            repair_input.action = _describe_call(failed_call, agent_spec, show_previews)
            summary = f"Retry {repair_input.action.text}"
        elif not task.ended_at and await is_running():
            raise PerdureError(f"Task {task.id!r} is still running. Cancel it first: perdure cancel {task.id}")
        else:
            summary = f"Undo: {build_redacted_preview(task.goal, 300)}" if show_previews else "Undo"

    workflow_id = get_repair_workflow_id(task.id, action)
    return await _start_workflow(session.temporal, task, repair_input, workflow_id, summary)


async def start_result_review(session: ClientSession, call: CallAction) -> None:
    """Start a workflow that runs `after_tool` middleware on the withheld result of `call`."""
    async with session.open_database() as database:
        task_store = TaskStore(database)
        task = await task_store.get_task(call.task)
        if not task:
            return
        repair_input = _create_repair_input(task, await _load_agent_spec(task_store, task))
    repair_input.review = call.key
    repair_input.settings.previews = repair_input.settings.previews and session.settings.previews
    workflow_id = make_derived_id(task.id, f"result-{call.key[:SHORT_ID_CHARS]}")
    await _start_workflow(session.temporal, task, repair_input, workflow_id, "Check a late result")


async def start_late_outcome_wait(temporal: Client, task_store: TaskStore, call: CallAction) -> None:
    """Start a workflow that waits for the outcome of a write that its task abandoned, and runs any scheduled undo."""
    task = await task_store.get_task(call.task)
    if not task:
        return
    repair_input = _create_repair_input(task, await _load_agent_spec(task_store, task))
    repair_input.follow = call.key
    workflow_id = make_late_outcome_id(task.root_id, call.key)
    await _start_workflow(temporal, task, repair_input, workflow_id, f"Late outcome of {call.name}")


async def _load_agent_spec(task_store: TaskStore, task: TaskRecord) -> Any:
    """Return the serialized `AgentSpec` that `task` pinned for its agent."""
    definition = await task_store.get_pinned_definition(task.definition)
    return definition["agents"][task.agent]


def _create_repair_input(task: TaskRecord, agent_spec: dict[str, Any]) -> RepairInput:
    return RepairInput(task=task.key, task_id=task.id, settings=TaskSettings.model_validate(agent_spec["brief"]))


def _describe_call(call: Action, agent_spec: dict[str, Any], show_previews: bool) -> SideEffect:
    text = build_redacted_preview(format_call(call.name, call.input), 160) if show_previews else f"{call.name}(…)"
    task_queue = agent_spec.get("tools", {}).get(call.name, {}).get("task_queue")
    return SideEffect(key=call.key, text=text, status=call.status, task_queue=task_queue)


async def _start_workflow(
    temporal: Client, task: TaskRecord, repair_input: RepairInput, workflow_id: str, summary: str
) -> WorkflowHandle[Any, Any]:
    with connection.translate_errors(task.id):
        return await temporal.start_workflow(
            "AgentRepair",
            repair_input.to_payload(),
            id=workflow_id,
            task_queue=task.task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            static_summary=format_ui_label(summary),
        )


async def _find_latest_failed_attempt(ledger: Ledger, task: TaskRecord, action_id: str) -> Action:
    """Follow the chain of retries from `action_id`, and raise unless its last attempt failed or was cancelled.

    Each attempt can be retried only once: a second request for it would return the outcome of the first request.
    """
    matches = await ledger.find_in_tree_by_key_prefix(task.root, action_id)
    if len(matches) != 1 or not isinstance(matches[0], ToolAction):
        raise PerdureError(f"{action_id!r} is not the id of one tool call of this task. See: perdure show {task.id}")

    attempt = matches[0]
    while retries := await ledger.list_retries(attempt):
        attempt = retries[-1]
    if attempt.status not in ("failed", "cancelled"):
        retry_note = "" if attempt is matches[0] else f"was already retried as {attempt.key[:SHORT_ID_CHARS]}, which "
        raise PerdureError(
            f"Action {action_id} {retry_note}is {attempt.status}. Only a failed or cancelled one can be retried."
        )
    return attempt
