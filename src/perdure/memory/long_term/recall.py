"""Retrieves a user's memories for a task, and renders them as dated quotes within a token limit."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from perdure.app.options import Memory
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.masking.placeholders import add_dummy_tags
from perdure.core.payloads.steps import Step
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import compute_digest, count_bytes
from perdure.memory.long_term.records import Hit, MemoryDetails, MemoryFilters
from perdure.memory.long_term.store import MemoryStore
from perdure.runtime.observer import RetrievedItem
from perdure.runtime.retrieval import Quote, build_search_query, record_background_quotes
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import NoteAction
from perdure.store.ledger import Ledger
from perdure.store.memories import Layer, StoredMemory

OUTDATED_TAG = "outdated"  # marks an episode that stated a fact which was later superseded
_SEARCH_LIMIT = 30
_MAX_RECALLED_EPISODES = 3
_BYTES_PER_TOKEN = 3
_LINE_OVERHEAD_BYTES = 20  # the date and the quotation marks of a rendered memory


class MemoryScope(TypedDict):
    """The keyword arguments that select one user's memories in a `MemoryStore` call."""

    user: str | None
    tenant: str | None


def get_scope(task: RunningTask) -> MemoryScope:
    """Return the scope of the only memories that `task` may access."""
    return {"user": task.record.user, "tenant": task.record.tenant}


async def get_memory_store(runtime: Runtime, task: RunningTask) -> MemoryStore:
    """Return the worker's memory store, with the masking rules of `task`."""
    return MemoryStore(await runtime.get_search_partitions(), task.masking)


async def recall_memories(runtime: Runtime, task: RunningTask, options: Memory) -> str:
    """Return the prompt text that precedes the goal: the user's core facts, and the memories most similar to the goal.

    Core facts are read from SQL, so they need neither the index nor the embedder. The text says so if the search
    failed, or if some core facts do not fit in `options.tokens`.
    """
    if not options.tokens:
        return ""
    store = await get_memory_store(runtime, task)
    core_facts = await store.list(core=True, layers=["semantic"], archived=False, **get_scope(task))

    has_search_failed = False
    try:
        hits = await search_memories(runtime, task, await build_search_query(runtime, task))
    except PerdureError as error:
        await _record_search_failure(runtime.ledger, task, error)
        hits = []
        has_search_failed = True

    relevant_hits = [hit for hit in hits if hit.similarity >= options.min_similarity and not hit.core]
    memories = select_within_tokens(options.tokens, _prioritise_memories(core_facts, relevant_hits))
    await renew_memories(runtime, task, memories)
    record_background_quotes(task, "memory", quote_memories(memories))

    omitted_count = len({fact.id for fact in core_facts} - {memory.id for memory in memories})
    omission_notice = render_prompt("not_recalled", search_failed=has_search_failed, omitted_count=omitted_count)
    return f"{render_memories(memories)}\n{omission_notice}".strip()


async def search_memories(
    runtime: Runtime, task: RunningTask, query: str, **filters: Unpack[MemoryFilters]
) -> list[Hit]:
    """Search the memories that are visible to `task`, and report the retrieval to telemetry."""
    with runtime.telemetry.observe_retrieval(task, "memory", query) as retrieval:
        store = await get_memory_store(runtime, task)
        hits = await store.search(query, limit=_SEARCH_LIMIT, **get_scope(task), **filters)
        visible_hits = [hit for hit in hits if is_visible(task, hit)]
        retrieval.items = [RetrievedItem(hit.id, hit.similarity, hit.text) for hit in visible_hits]
    return visible_hits


async def renew_memories(runtime: Runtime, task: RunningTask, memories: Sequence[StoredMemory]) -> None:
    """Restart the lifetimes of the memories shown to `task`, unless it is a trial, which must not change memory."""
    if not task.trial:
        store = await get_memory_store(runtime, task)
        await store.renew(memories)


def get_lifetimes(options: Memory, layer: Layer) -> MemoryDetails:
    """Return the `lifetime_days` and `retention_days` that `options` set for a new memory in `layer`."""
    lifetime_days = options.episode_days if layer == "episodic" else options.fact_days
    return {"lifetime_days": lifetime_days, "retention_days": options.retention_days}


def is_visible(task: RunningTask, memory: StoredMemory) -> bool:
    """Return False for the working notes of other task trees and for outdated episodes."""
    if memory.layer == "working":
        return memory.data.get("task") == task.record.root
    return memory.layer != "episodic" or OUTDATED_TAG not in memory.tags


def select_within_tokens(max_tokens: int, memories: Sequence[StoredMemory]) -> list[StoredMemory]:
    """Select memories in order while their rendered lines fit in `max_tokens`, skipping any that is too long."""
    selected_memories = []
    remaining_bytes = max_tokens * _BYTES_PER_TOKEN
    for memory in memories:
        line_bytes = count_bytes(memory.text) + _LINE_OVERHEAD_BYTES
        if line_bytes <= remaining_bytes:
            selected_memories.append(memory)
            remaining_bytes -= line_bytes
    return selected_memories


def quote_memories(memories: Sequence[StoredMemory]) -> list[Quote]:
    """Convert memories to the quotes that record what a task was shown."""
    return [Quote(memory.id, memory.text) for memory in memories]


def render_memories(memories: Sequence[StoredMemory]) -> str:
    """Render memories for a prompt, oldest first, or return an empty string if there are none."""
    if not memories:
        return ""
    return add_dummy_tags(render_prompt("recalled", memories=sorted(memories, key=lambda memory: memory.at)))


def _prioritise_memories(core_facts: list[StoredMemory], hits: list[Hit]) -> list[StoredMemory]:
    """Order core facts, then other facts, then episodes. An episode that is a listed fact's source is redundant."""
    facts = [*core_facts, *(hit for hit in hits if hit.layer == "semantic")]
    fact_sources = {source for fact in facts for source in (fact.source, *fact.reinforced_by) if source}
    episodes = [hit for hit in hits if hit.layer == "episodic" and hit.source not in fact_sources]
    return [*facts, *episodes[:_MAX_RECALLED_EPISODES]]


async def _record_search_failure(ledger: Ledger, task: RunningTask, error: PerdureError) -> None:
    log.warning("could not recall", task_id=task.record.id, error=str(error))
    step = Step(task=task.record.key, key=compute_digest(task.record.key, "recall"), path="0")
    message = f"Only core facts were recalled: {error}"
    await ledger.record_action(task.create_action(NoteAction, step, name="recall", output=message))
