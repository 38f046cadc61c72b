"""Activities that write a task's long-term memories. Every write has an idempotency key, so a retry changes nothing.

Facts are extracted only from the user's own text. The answer, the instructions, tool results and other people's answers
are never a source, so a recalled memory cannot duplicate itself, and a web page cannot inject one.
"""

from perdure.core.payloads.base import StepValue
from perdure.core.payloads.jobs import StoreFactRequest, StoreFactResult
from perdure.core.payloads.steps import Step
from perdure.core.prompts import render_prompt
from perdure.memory.long_term import episodes, facts
from perdure.memory.long_term.recall import get_lifetimes, get_memory_store, get_scope
from perdure.memory.long_term.store import MemoryStore
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import NoteAction
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore

_MAX_QUESTIONS = 20


async def remember_task(runtime: Runtime, request: Step) -> StepValue:
    """Store a task's episode and its important notes.

    Returns:
        The key of a ledger note with the user's text, if facts should be extracted from it.
    """
    task = await runtime.get_task(request.task)
    record = await runtime.tasks.get_task(request.task)  # `task.record` may be from before the task ended
    if not record:
        return StepValue()

    store = await get_memory_store(runtime, task)
    await facts.promote_working_notes(store, get_scope(task), record)
    if not await episodes.store_episode(runtime, task, record):
        return StepValue()
    if await _delete_if_forgotten(runtime.tasks, store, task):
        return StepValue()

    options = task.definition.memory
    if not (options and options.extract):
        return StepValue()
    user_answers = await _list_user_answers(runtime.ledger, record)
    user_text = task.masking.mask_text(render_prompt("said", goal=record.goal, asked=user_answers))
    await runtime.ledger.record_action(task.create_action(NoteAction, request, name="said", output=user_text))
    return StepValue(value=request.key)


async def store_fact(runtime: Runtime, request: StoreFactRequest) -> StoreFactResult:
    """Store an extracted fact, or return the similar memories that a model must compare it with first."""
    task = await runtime.get_task(request.task)
    options = task.definition.memory
    text = task.masking.mask_text(request.fact.text.strip())
    importance = request.fact.importance
    source_note = await runtime.ledger.require_action(request.source_key)
    if not options or importance < options.min_importance or not facts.is_grounded(text, source_note.text):
        return StoreFactResult()

    store = await get_memory_store(runtime, task)
    scope = get_scope(task)
    nearest_facts = await store.nearest(text, **scope)
    if similar_memories := facts.select_facts_to_compare(text, nearest_facts, request):
        return StoreFactResult(similar_memories=similar_memories)

    details = episodes.build_source_details(task.record, text) | get_lifetimes(options, "semantic")
    details |= {"importance": importance, "core": importance >= facts.CORE_IMPORTANCE}
    outcome = await facts.merge_fact(store, scope, text, details, nearest_facts, request)
    if not await _delete_if_forgotten(runtime.tasks, store, task):
        note = task.create_action(NoteAction, request, name="memory", output=f"{text} ({outcome})")
        await runtime.ledger.record_action(note)
    return StoreFactResult()


async def _list_user_answers(ledger: Ledger, record: TaskRecord) -> list[tuple[str, str | None]]:
    """Return the latest questions that the task's own user answered, each with the answer."""
    waits = await ledger.list_waits([record.root], include_decided=True)
    questions = [wait for wait in waits if wait.name == "question"]
    user_answers = []
    for question in questions[-_MAX_QUESTIONS:]:
        response = question.response
        if response and response.by == record.user and response.decision == "answer":
            user_answers.append((question.pending.text, response.text))
    return user_answers


async def _delete_if_forgotten(task_store: TaskStore, memory_store: MemoryStore, task: RunningTask) -> bool:
    """If the user was forgotten concurrently, delete the memories that `task` wrote and return True.

    `forget` deletes tasks before memories, so after any write that it missed, the task is already gone.
    """
    if await task_store.get_task(task.record.key):
        return False
    memories = await memory_store.list(source=task.record.id, superseded=True, **get_scope(task))
    await memory_store.delete(*(memory.id for memory in memories), **get_scope(task))
    return True
