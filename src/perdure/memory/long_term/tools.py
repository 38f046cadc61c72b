"""The built-in tools `recall` and `take_note`. Their scope comes from the task, never from the model's arguments.

The tools' names, parameters and docstrings are prompt text.
"""

from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from typing import Annotated, Literal

from pydantic import Field

from perdure.app.agent import Agent
from perdure.app.options import Memory
from perdure.app.tool import AnyTool, tool
from perdure.core.errors import PerdureError, ToolError
from perdure.core.hooks.context import ToolContext
from perdure.memory.long_term.recall import (
    get_lifetimes,
    get_memory_store,
    get_scope,
    is_visible,
    quote_memories,
    render_memories,
    renew_memories,
    search_memories,
    select_within_tokens,
)
from perdure.memory.long_term.records import Importance, MemoryFilters
from perdure.runtime.retrieval import record_result_quotes
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.search.embedding import SEARCH_TIMEOUT_SECONDS
from perdure.store.memories import StoredMemory
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin

_MAX_LISTED_MEMORIES = 50


def get_memory_tools(agent: Agent) -> list[AnyTool]:
    """Return the memory tools if `agent` has memory with `tools=True`, or else an empty list."""
    return [recall, take_note] if isinstance(agent.memory, Memory) and agent.memory.tools else []


@tool(effect="read", timeout=SEARCH_TIMEOUT_SECONDS)
@mark_builtin
async def recall(
    ctx: ToolContext,
    query: str = "",
    layer: Literal["semantic", "episodic", "working"] | None = None,
    min_importance: Importance | None = None,
    tags: list[str] | None = None,
    this_conversation: bool = False,
    since: date | None = None,
    until: date | None = None,
) -> str:
    """Search what is remembered of this user: facts (semantic), past tasks (episodic) or your notes (working).

    Args:
        query: What to look for. Without it, the newest.
    """
    deps: BuiltinToolDeps = ctx.deps
    options = _require_memory_options(deps.task)
    conversation = await _get_conversation(deps.runtime, deps.task) if this_conversation else None
    if this_conversation and not conversation:
        raise ToolError("This task is not part of a conversation.")

    filters: MemoryFilters = {
        "layers": [layer] if layer else ["semantic", "episodic", "working"],
        "min_importance": min_importance,
        "tags": tags,
        "conversation": conversation,
        "since": datetime.combine(since, time.min, UTC) if since else None,
        "until": datetime.combine(until, time.max, UTC) if until else None,
    }
    try:
        candidates = await _find_memories(deps.runtime, deps.task, query, filters)
    except PerdureError as error:
        raise ToolError(str(error)) from None

    memories = select_within_tokens(options.tokens or Memory().tokens, candidates)
    await renew_memories(deps.runtime, deps.task, memories)
    record_result_quotes(deps.call, quote_memories(memories))
    return render_memories(memories) or "Nothing is remembered."


# Its effect is "read" because a note needs neither undo nor approval. The idempotency key makes a retry safe.
@tool(effect="read", timeout=SEARCH_TIMEOUT_SECONDS)
@mark_builtin
async def take_note(
    ctx: ToolContext, text: Annotated[str, Field(min_length=1, max_length=500)], importance: Importance = 3
) -> str:
    """Keep a short note in view for the rest of this task.

    Args:
        importance: From 5 up, it is also remembered afterwards.
    """
    deps: BuiltinToolDeps = ctx.deps
    task = deps.task
    options = _require_memory_options(task)
    result = f"Your note: {text}"
    if task.trial:
        return result

    details = get_lifetimes(options, "semantic") | {
        "layer": "working",
        "importance": importance,
        "tags": ["note"],
        "source": task.record.root_id,
        "conversation": await _get_conversation(deps.runtime, task),
        "data": {"task": task.record.root},
        "key": ctx.idempotency_key,
    }
    try:
        store = await get_memory_store(deps.runtime, task)
        await store.add(text, **details, **get_scope(task))
    except PerdureError as error:
        raise ToolError(str(error)) from None
    return result


def _require_memory_options(task: RunningTask) -> Memory:
    if not (task.spec.memory and task.record.user):
        raise ToolError("This task has no user, so there is no memory. Go on without it.")
    return task.spec.memory


async def _get_conversation(runtime: Runtime, task: RunningTask) -> str | None:
    """Return the conversation id of the task's tree, which only its root task records."""
    root_task = await runtime.get_task(task.record.root)
    return root_task.record.conversation


async def _find_memories(
    runtime: Runtime, task: RunningTask, query: str, filters: MemoryFilters
) -> Sequence[StoredMemory]:
    """Search for `query` or, if it is blank, list the newest memories."""
    if query.strip():
        return await search_memories(runtime, task, query, **filters)
    store = await get_memory_store(runtime, task)
    newest_memories = await store.list(limit=_MAX_LISTED_MEMORIES, archived=False, **get_scope(task), **filters)
    return [memory for memory in newest_memories if is_visible(task, memory)]
