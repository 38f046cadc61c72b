"""Validates a fork request and builds the input of the fork's task. `activities/forks.py` has the worker's part."""

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import MAX_GOAL_BYTES
from perdure.core.payloads.task import Trial
from perdure.core.utils.text import count_bytes, make_preview, replace_surrogates
from perdure.store.actions import Action, ModelAction, ToolAction
from perdure.store.calls import CallStateMachine
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore

_MIN_ID_PREFIX_LENGTH = 6


async def plan_fork(
    database: Database, task_id: str, step_id: str, model: str | None, instructions: str | None, result: str | None
) -> tuple[TaskRecord, Trial]:
    """Return the root task to run again, and a `Trial` with the fork point and the overrides.

    A fork at a team member's step runs the whole team again. `TaskHandle.fork` documents the arguments.
    """
    task_store = TaskStore(database)
    task = await task_store.require_by_id(task_id)
    step = await _find_step(Ledger(database), task, step_id.strip())
    if result is not None and not isinstance(step, ToolAction):
        raise PerdureError(
            f"Step {step_id} is a model call, so it has no result to replace. Name a tool call, as in {step_id}.1"
        )
    _check_override("model", model)
    _check_override("instructions", instructions)
    _check_override("result", result)

    root = await task_store.get_task(task.root) or task
    step_owner = await task_store.get_task(step.task) or task
    await _reject_undone_calls(database, root, step)
    return root, Trial(
        origin=root.key,
        fork_action_key=step.key,
        agent=step_owner.agent,
        model=model,
        instructions=instructions and replace_surrogates(instructions),
        result=result and replace_surrogates(result),
    )


def _check_override(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        preview = make_preview(repr(value), 60)
        raise PerdureError(f"A fork's {name} is text, not {preview}. Pass a name, or JSON as a string.")
    if count_bytes(value or "") > MAX_GOAL_BYTES:
        raise PerdureError(f"A fork's {name} can be up to {MAX_GOAL_BYTES:,} bytes. Shorten it.")


async def _reject_undone_calls(database: Database, root: TaskRecord, step: Action) -> None:
    """Raise if a fork at `step` would reuse the result of a call that has been undone."""
    ledger = Ledger(database)
    reused_calls = [call for call in await ledger.list_tool_calls(root) if _is_reused_by_fork(call, step)]
    undone_keys = await CallStateMachine(database, ledger).get_undone_keys(reused_calls)
    for call in reused_calls:
        if call.key in undone_keys:
            raise PerdureError(
                f"The call of {call.name} at step {call.path} was undone, so a fork cannot reuse its result. "
                f"Fork at the model call that asked for it or earlier, or start a new task. See: perdure show {root.id}"
            )


def _is_reused_by_fork(call: ToolAction, step: Action) -> bool:
    """Return whether `call` started before `step`, or is another tool call of the same model reply."""
    is_sibling = isinstance(step, ToolAction) and step.parent is not None and call.parent == step.parent
    return call.key != step.key and (is_sibling or call.started_at < step.started_at)


async def _find_step(ledger: Ledger, task: TaskRecord, step_id: str) -> Action:
    """Find a model call or tool call by its path in `task`, or by a key prefix anywhere in the task's tree."""
    if step_id.isprintable():
        step = await ledger.get_action_at_path(task, step_id, ModelAction, ToolAction)
        if step:
            return step

    if len(step_id) >= _MIN_ID_PREFIX_LENGTH:
        actions = await ledger.find_in_tree_by_key_prefix(task.root, step_id)
        steps = [action for action in actions if isinstance(action, ModelAction | ToolAction)]
        if len(steps) == 1:
            return steps[0]

    raise PerdureError(
        f"Task {task.id!r} has no model call or tool call {make_preview(step_id, 40)!r}. "
        f"Give a step's number or id, as in: perdure show {task.id}"
    )
