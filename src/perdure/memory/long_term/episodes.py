"""Episodic memory: one summary for each task, with its goal, approach, outcome and feedback."""

import re

from perdure.app.options import Memory
from perdure.core.payloads.names import WITHHELD
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import compute_digest, make_preview, split_sentences
from perdure.memory.long_term.recall import get_lifetimes, get_memory_store, get_scope
from perdure.memory.long_term.records import MemoryDetails
from perdure.runtime.retrieval import list_shown_quotes
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.search.keywords import extract_terms
from perdure.store.actions import IN_EFFECT_STATUSES
from perdure.store.feedback import Feedback, load_feedback
from perdure.store.tasks import TaskRecord

_MAX_TOOL_CALLS = 50
_MAX_LISTED_NAMES = 10  # of tools or members
_MAX_LISTED_FEEDBACK = 3
_MAX_FIELD_CHARS = 300
_MAX_ANSWER_CHARS = 2000
# A sentence repeats the instructions if at least this fraction of its terms occurs in them.
_INSTRUCTION_OVERLAP_THRESHOLD = 0.75
# The stems that the templates put into every fact or episode.
_TEMPLATE_TERMS = {"user", "ask", "complet", "answer", "approach", "outcom"}
_SMALL_TALK = re.compile(
    r"(?i)(?:\W|hi|hello|hey|there|good (?:morning|afternoon|evening|night|day)|(?:good)?bye|see you|thanks|thank you"
    r"|(?:very|so) much|a lot|ok(?:ay)?|yes|no|please|great|cheers|how are you|bonjour|merci|hola|gracias|hallo|danke"
    r"|你好|您好|谢谢|再见)*+"
)


async def store_episode(runtime: Runtime, task: RunningTask, record: TaskRecord) -> bool:
    """Store the episode of a task that has ended. Return False, and store nothing, if it was only small talk."""
    if _SMALL_TALK.fullmatch(record.goal) and not await runtime.ledger.list_tool_calls(record, limit=1):
        return False

    text, importance = await _build_episode(runtime, task, record, [])
    details = build_source_details(record, "episode", record.status)
    details |= get_lifetimes(task.definition.memory or Memory(), "episodic")
    details |= {"layer": "episodic", "tags": [record.status], "importance": importance}
    store = await get_memory_store(runtime, task)
    await store.add(text, **details, **get_scope(task))

    await add_feedback(runtime, task, record)  # feedback may have arrived before the episode existed
    return True


async def add_feedback(runtime: Runtime, task: RunningTask, record: TaskRecord) -> None:
    """Rewrite the task's episode with its current feedback, and repeat if more feedback arrived during the write."""
    store = await get_memory_store(runtime, task)
    stored_feedback: list[Feedback] = []
    while True:
        feedback = (await load_feedback(runtime.database, [record.key]))[record.key]
        if feedback == stored_feedback:
            return
        for episode in await store.list(layers=["episodic"], source=record.id, **get_scope(task)):
            if episode.at == record.started_at:  # a later task can reuse the id
                text, importance = await _build_episode(runtime, task, record, feedback)
                await store.correct(episode.id, text=text, importance=importance, **get_scope(task))
        stored_feedback = feedback


def build_source_details(record: TaskRecord, *key_parts: str) -> MemoryDetails:
    """Return the fields that link a memory to its task. `key_parts` make its idempotency key unique in that task."""
    return {
        "source": record.id,
        "conversation": record.conversation,
        "at": record.started_at,
        "key": compute_digest(record.key, *key_parts),
    }


def extract_content_terms(text: str) -> set[str]:
    """Return the terms of `text`, except those that every fact or episode contains."""
    return set(extract_terms(text)) - _TEMPLATE_TERMS


async def _build_episode(
    runtime: Runtime, task: RunningTask, record: TaskRecord, feedback: list[Feedback]
) -> tuple[str, int]:
    """Return the episode's text and importance."""

    def mask_and_truncate(text: str | None) -> str:
        return make_preview(task.masking.mask_text(text or ""), _MAX_FIELD_CHARS)

    tool_calls = await runtime.ledger.list_tool_calls(record, limit=_MAX_TOOL_CALLS)
    succeeded_tools = list(dict.fromkeys(call.name for call in tool_calls if call.status == "succeeded"))
    failed_tools = sorted({call.name for call in tool_calls if call.status == "failed"} - set(succeeded_tools))
    subtree_records = await runtime.tasks.list_subtree_tasks(record.key)
    member_names = list(dict.fromkeys(member.agent for member in reversed(subtree_records) if member.parent))

    # The reason for a withheld answer is omitted, because a check's error can quote the rejected answer.
    is_withheld = bool(await runtime.ledger.list_notes(record, WITHHELD, limit=1))
    recalled_quotes = await list_shown_quotes(runtime, task, "memory", "recall")
    answer = _remove_repeated_sentences(record, [quote.text for quote in recalled_quotes])
    text = render_prompt(
        "episode",
        goal=mask_and_truncate(record.goal),
        approach=_describe_approach(task.spec.task_settings.strategy, member_names, succeeded_tools, failed_tools),
        tools=succeeded_tools[:_MAX_LISTED_NAMES],  # for apps that override the prompt
        status=record.status,
        reason="" if is_withheld else mask_and_truncate(record.reason),
        answer=mask_and_truncate(answer),
        feedback=[
            ("bad" if rating.is_bad else "good", mask_and_truncate(rating.text))
            for rating in feedback[-_MAX_LISTED_FEEDBACK:]
        ],
    )

    has_side_effect = any(call.is_write and call.status in IN_EFFECT_STATUSES for call in tool_calls)
    return text, _compute_importance(record.status, feedback, has_side_effect=has_side_effect)


def _describe_approach(
    strategy: str, member_names: list[str], succeeded_tools: list[str], failed_tools: list[str]
) -> str:
    names_by_label = {
        "strategy": [] if strategy == "react" else [strategy],
        "consulted": member_names,
        "used": succeeded_tools,
        "tried in vain": failed_tools,
    }
    return "; ".join(
        f"{label} {', '.join(names[:_MAX_LISTED_NAMES])}" for label, names in names_by_label.items() if names
    )


def _compute_importance(status: str, feedback: list[Feedback], *, has_side_effect: bool) -> int:
    """Rate a task above a routine answer if it changed something, did not complete, or received feedback."""
    importance = 2
    if has_side_effect:
        importance += 2
    if status != "completed":
        importance += 2
    if feedback:
        importance += 3 if any(rating.is_bad for rating in feedback) else 2
    return importance


def _remove_repeated_sentences(record: TaskRecord, recalled_texts: list[str]) -> str:
    """Return the task's answer without the sentences that repeat a recalled memory or the instructions."""
    recalled_terms = extract_content_terms(" ".join(recalled_texts)) - extract_content_terms(record.goal)
    instruction_terms = extract_content_terms(record.instructions)

    new_sentences = []
    for sentence in split_sentences((record.answer or "")[:_MAX_ANSWER_CHARS]):
        terms = extract_content_terms(sentence)
        repeats_instructions = len(terms & instruction_terms) >= _INSTRUCTION_OVERLAP_THRESHOLD * len(terms)
        if terms.isdisjoint(recalled_terms) and not repeats_instructions:
            new_sentences.append(sentence)
    return " ".join(new_sentences)
