"""The dependencies of built-in tools, and the basic ones: `read_result`, `ask_person` and `ask_coordinator`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt

from perdure.app.tool import AnyTool, tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.runtime import task_models
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.runtime.transcript import render_result_page
from perdure.store.actions import Action, ToolAction
from perdure.store.conversations import Conversation
from perdure.store.database import Database
from perdure.store.tasks import TaskRecord


@dataclass(frozen=True, kw_only=True)
class BuiltinToolDeps:
    """The value of `ctx.deps` in a built-in tool."""

    runtime: Runtime
    task: RunningTask
    call: Action  # the call's ledger row, not yet recorded


def mark_builtin[F](function: F) -> F:
    """Mark a function as a built-in tool, which receives `BuiltinToolDeps` instead of the app's dependencies."""
    vars(function)["is_built_in"] = True
    return function


def is_builtin(candidate_tool: AnyTool) -> bool:
    """Return whether the tool's function was decorated with `mark_builtin`."""
    return getattr(candidate_tool.function, "is_built_in", False)


@tool(effect="read")
@mark_builtin
async def read_result(ctx: ToolContext, id: str, offset: NonNegativeInt = 0) -> str:
    """Read more of a tool result that was too long to show whole.

    Args:
        id: The id given at the end of that result.
        offset: The character to start from.
    """
    deps: BuiltinToolDeps = ctx.deps
    runtime = deps.runtime
    task = deps.task

    actions = await _find_readable_actions(runtime, task, key_prefix=id)
    if len(actions) != 1:
        raise ToolError(f"No result has the id {id!r}. Copy the id from the end of the result.")
    [action] = actions
    if offset >= len(action.text):
        raise ToolError(f"The result has only {len(action.text)} characters.")

    endpoint = await task_models.get_keyless_endpoint(runtime, task)
    await runtime.placeholder_store.load_restored(task.masker)
    page = render_result_page(action, offset, endpoint.max_result_chars, task.masker)
    await runtime.placeholder_store.save_placeholders(task.masker, task.record)
    return page


async def _find_readable_actions(runtime: Runtime, task: RunningTask, key_prefix: str) -> list[Action]:
    """Find the actions with `key_prefix` in the task's transcript, or else among the calls of its conversation."""
    # A transcript starts with the steps of the agents that transferred the request to this one.
    task_keys = {task.record.key}
    ancestor_task = task
    while ancestor_task.transfers:
        ancestor_task = await runtime.get_task(ancestor_task.record.parent or "")
        task_keys.add(ancestor_task.record.key)

    tree_actions = await runtime.ledger.find_in_tree_by_key_prefix(task.record.root, key_prefix)
    own_actions = [action for action in tree_actions if action.task in task_keys]
    if own_actions or not task.record.history:
        return own_actions

    candidates = await runtime.ledger.find_by_key_prefix(key_prefix)
    return [action for action in candidates if await _is_call_of_other_turn(runtime.database, task.record, action)]


async def _is_call_of_other_turn(database: Database, record: TaskRecord, action: Action) -> bool:
    """Return whether `action` is a tool call of another turn of the conversation that `record` belongs to."""
    if not isinstance(action, ToolAction) or action.root == record.root:
        return False
    if action.root in (record.history or {}).get("turns", ()):
        return True
    conversation_and_turn = await Conversation.load_with_turn(database, record.root)
    if conversation_and_turn is None:
        return False
    conversation, _ = conversation_and_turn
    return await conversation.has_turn(action.root)


# The workflow waits for the answer to a question, and that answer becomes the call's result.
# The bodies of these two tools therefore run only if there is no answer.


@tool(effect="read")
async def ask_person(question: str) -> str:
    """Ask a person and wait for the answer. Use it when you need something that only they know.

    Args:
        question: One clear question.
    """
    raise ToolError("Nobody answered.")


@tool(effect="read")
async def ask_coordinator(question: Annotated[str, Field(min_length=1, max_length=20_000)]) -> str:
    """Ask the agent that gave you this work, and wait for its answer. Use it when the work is unclear.

    Args:
        question: One clear question.
    """
    raise ToolError("Nobody answered.")
