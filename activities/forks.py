"""The worker's side of forks. A step before the fork point is copied from the original task instead of being run."""

from dataclasses import replace

from perdure.app.definition import Definition
from perdure.app.model import Model
from perdure.core.errors import PerdureError, TaskUndoneError
from perdure.core.payloads.names import DECIDED_BY_FORK
from perdure.core.payloads.steps import (
    AnswerCheckRequest,
    ModelCallRequest,
    Step,
    StrategyMethodRequest,
    ToolCallRequest,
)
from perdure.core.payloads.task import Trial
from perdure.core.utils.clock import get_utc_now
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import Action, CheckAction, MessageAction, ModelAction, NoteAction, ToolAction
from perdure.store.ledger import Ledger
from perdure.store.states import MiddlewareState
from perdure.tools import files

# These tools are run again, because they write to the task's own part of the ledger, which a fork must fill itself.
_RERUN_TOOL_NAMES = ("send_message", "publish", "write_shared")


async def build_fork_definition(runtime: Runtime, fork: Trial) -> Definition:
    """Return the original task's definition, with the fork's model. Its steps would not fit any other definition."""
    if not (fork.origin and await runtime.tasks.get_task(fork.origin)):
        raise PerdureError(f"The task to fork is not in this worker's database, {runtime.database.url}.")
    definition_payload = (await runtime.get_task(fork.origin)).definition.to_payload()
    if fork.model and fork.agent:
        await runtime.endpoints.get_endpoint(Model(fork.model))
        definition_payload["agents"][fork.agent] |= {"model": {"name": fork.model}, "model_in_code": False}
    return Definition.model_validate(definition_payload)


async def build_member_trial(runtime: Runtime, trial: Trial, assignment: Action) -> Trial:
    """Return the trial for a fork's member. Its origin is the original's member with the same assignment, if any."""
    original_assignment = (
        await _get_original_action(runtime, trial, assignment.path, MessageAction) if trial.fork_action_key else None
    )
    is_same_assignment = original_assignment and original_assignment.input == assignment.input
    return trial.model_copy(
        update={"origin": original_assignment.inbox if original_assignment and is_same_assignment else None}
    )


async def reuse_original_step(runtime: Runtime, task: RunningTask, step: Step) -> None:
    """Copy the original task's action for `step` to the fork, if it precedes the fork point."""
    trial = task.trial
    if not (trial and trial.fork_action_key):
        return
    action_type, parent_key = _get_action_type_and_parent(step)
    if not action_type:
        return
    original = await _get_original_action(runtime, trial, step.path, action_type)
    if not (original and await _is_reusable(runtime.ledger, original, parent_key)):
        return

    if original.key == trial.fork_action_key:
        if trial.result is not None:
            overridden = replace(
                original.without_metadata(), status="succeeded", output=trial.result, decided_by=DECIDED_BY_FORK
            )
            await runtime.ledger.record_action(_copy_action(overridden, task, step, parent_key, reused=None))
        return
    if isinstance(original, ToolAction) and original.agent_usage:  # that agent runs again, and reuses its own steps
        return
    if await _precedes_fork(runtime.ledger, original, parent_key, trial.fork_action_key):
        await _record_copy(runtime, task, step, original, parent_key)


def _get_action_type_and_parent(step: Step) -> tuple[type[Action] | None, str | None]:
    """Return the type of the action that `step` records, and its parent's key. The type is None if it is not copied."""
    match step:
        case ModelCallRequest():
            return ModelAction, step.window.head
        case ToolCallRequest(operation="call"):
            return ToolAction, step.source or None
        case AnswerCheckRequest():
            return CheckAction, step.answer
        case StrategyMethodRequest():
            return NoteAction, None
        case _:
            return None, None


async def _is_reusable(ledger: Ledger, original: Action, parent_key: str | None) -> bool:
    if original.name in _RERUN_TOOL_NAMES:
        return False
    if isinstance(original, ToolAction) and parent_key:
        return await _is_reused(ledger, parent_key)
    is_failed_model_call = isinstance(original, ModelAction) and original.status == "failed"
    return not is_failed_model_call


async def _precedes_fork(ledger: Ledger, original: Action, parent_key: str | None, fork_action_key: str) -> bool:
    """Return whether `original` has ended, and belongs to the part of the original task before the fork point."""
    if original.status not in ("succeeded", "failed", "undone"):
        return False
    # The other calls of a reused reply are reused with it, even those that started after the forked one.
    if isinstance(original, ToolAction) and parent_key:
        return True
    if original.started_at >= (await ledger.require_action(fork_action_key)).started_at:
        return False
    if isinstance(original, ModelAction) and parent_key:
        return await _is_reused(ledger, parent_key)
    return True


async def _record_copy(
    runtime: Runtime, task: RunningTask, step: Step, original: Action, parent_key: str | None
) -> None:
    copy = _copy_action(original, task, step, parent_key, reused=original.reused or original.key)
    if isinstance(original, ToolAction):
        # The client has checked this too, but the original may have been undone while the fork waited for a worker.
        if await runtime.call_states.get_undone_keys([original]):
            raise TaskUndoneError(
                f"The original's call of {original.name} at step {original.path} was undone, so no fork can reuse it."
            )
        if original.awaits_middleware:
            copy.middleware_state = MiddlewareState.PENDING
            copy.raw = original.raw
        if original.name != files.get_attachment_tool_name(task):
            await files.adopt_result_files(runtime, task, copy)
    await runtime.ledger.record_action(copy)


async def _is_reused(ledger: Ledger, key: str) -> bool:
    return bool((await ledger.require_action(key)).reused)


async def _get_original_action(runtime: Runtime, trial: Trial, path: str, action_type: type[Action]) -> Action | None:
    if not trial.origin:
        return None
    return await runtime.ledger.get_action_at_path((await runtime.get_task(trial.origin)).record, path, action_type)


def _copy_action(original: Action, task: RunningTask, step: Step, parent: str | None, reused: str | None) -> Action:
    """Copy an action for the fork, with a cost of zero.

    A tool call is recorded as a read, so that undoing the fork does not undo the original's side effects.
    """
    copied_fields = {
        name: getattr(original, name) for name in ("name", "input", "output", "message", "decided_by", "approval")
    }
    copy = task.create_action(
        type(original),
        step,
        **copied_fields,
        parent=parent,
        reused=reused,
        cost_usd=0.0,
        effect=original.effect and "read",
    )
    if isinstance(original, ToolAction) and original.is_counted_write:  # The fork must not repeat it.
        copy.write_digest = copy.root
    return replace(copy, status="failed" if original.status == "failed" else "succeeded", ended_at=get_utc_now())
