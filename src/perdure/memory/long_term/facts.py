"""Semantic memory: validates extracted facts, and merges them with the facts that are already stored."""

import re
from typing import Literal

from perdure.core.payloads.jobs import StoreFactRequest
from perdure.core.utils.text import make_preview
from perdure.memory.long_term.episodes import extract_content_terms
from perdure.memory.long_term.recall import OUTDATED_TAG, MemoryScope
from perdure.memory.long_term.records import Hit, MemoryDetails
from perdure.memory.long_term.store import MemoryStore
from perdure.store.tasks import TaskRecord

MergeOutcome = Literal["new", "reinforces", "supersedes"]

CORE_IMPORTANCE = 10
_MIN_IMPORTANCE_TO_PROMOTE = 5  # a working note below this is deleted when its task ends
_MIN_SIMILARITY_TO_COMPARE = 0.4  # less similar facts are not worth a model call
_MIN_DUPLICATE_SIMILARITY = 0.75
_NAME_OR_NUMBER = re.compile(r"(?<=\s)[A-Z]\w+|\d+")

# Frequent English words that are not also frequent in other languages.
_ENGLISH_WORD = re.compile(
    r"(?i)\b(?:the|and|you|your|my|have|has|are|is|what|where|when|which|who|why|how|can|could|would|please|this|that"
    r"|with|from|about|of|to|it|not|thanks|hello|user|allergic)\b|(?-i:\bI\b)"
)
_NON_ASCII_LETTER = re.compile(r"[^\W\dA-Za-z_]")
_MIN_WORDS_TO_IDENTIFY = 3
_PROMPT_EXAMPLE = "The user keeps bees."  # small models copy it from prompts/extract.md


def is_grounded(fact: str, message: str) -> bool:
    """Return whether `fact` may have been extracted from `message`, as opposed to hallucinated.

    A fact must share a word with the message. A translation cannot, and models often write their facts in English
    whatever the prompt says, so a fact in the other language is accepted.
    """
    if extract_content_terms(fact) & extract_content_terms(message):
        return True
    return fact != _PROMPT_EXAMPLE and _is_english(fact) != _is_english(message)


async def promote_working_notes(store: MemoryStore, scope: MemoryScope, record: TaskRecord) -> None:
    """Move the task's important notes to the semantic layer, and delete the others.

    An important note that duplicates a stored fact reinforces that fact and is deleted.
    """
    for note in await store.list(layers=["working"], source=record.id, **scope):
        if note.data.get("task") != record.key:  # a different task with the same id
            continue
        if note.importance < _MIN_IMPORTANCE_TO_PROMOTE:
            await store.delete(note.id, **scope)
            continue

        nearest_facts = await store.nearest(note.text, limit=1, **scope)
        if nearest_facts and _has_same_words(nearest_facts[0].text, note.text):
            await store.reinforce(nearest_facts[0].id, source=record.id, importance=note.importance, **scope)
            await store.delete(note.id, **scope)
        else:
            await store.correct(note.id, layer="semantic", **scope)


def select_facts_to_compare(text: str, nearest_facts: list[Hit], request: StoreFactRequest) -> dict[str, str]:
    """Return the texts, by id, of the stored facts that a model must compare with `text` before it is stored."""
    if request.is_last_attempt or any(_has_same_words(fact.text, text) for fact in nearest_facts):
        return {}
    return {
        fact.id: make_preview(fact.text, 300)
        for fact in nearest_facts
        if fact.similarity >= _MIN_SIMILARITY_TO_COMPARE and fact.id not in request.compared_ids
    }


async def merge_fact(
    store: MemoryStore,
    scope: MemoryScope,
    text: str,
    details: MemoryDetails,
    nearest_facts: list[Hit],
    request: StoreFactRequest,
) -> MergeOutcome:
    """Supersede or reinforce stored facts according to the model's verdicts in `request`, or else add the fact."""
    # A wrong verdict of "same" would lose the new fact, so it is verified. If a name or a number differs, the new fact
    # supersedes the stored one. Otherwise the two must be similar enough.
    reported_duplicates = [fact for fact in nearest_facts if fact.id in request.duplicate_ids]
    conflicting_ids = [fact.id for fact in reported_duplicates if _has_conflicting_values(text, fact.text)]
    if superseded_ids := [*request.replaced_ids, *conflicting_ids]:
        for fact_id in superseded_ids:
            await _supersede_fact(store, scope, fact_id, text, details)
        return "supersedes"

    identical_ids = [fact.id for fact in nearest_facts if _has_same_words(fact.text, text)]
    similar_ids = [fact.id for fact in reported_duplicates if fact.similarity >= _MIN_DUPLICATE_SIMILARITY]
    reinforced_facts = [
        await store.reinforce(fact_id, source=details["source"] or "", importance=details["importance"], **scope)
        for fact_id in identical_ids or similar_ids
    ]
    if any(reinforced_facts):
        return "reinforces"

    await store.add(text, **details, **scope)
    return "new"


async def _supersede_fact(
    store: MemoryStore, scope: MemoryScope, old_fact_id: str, text: str, details: MemoryDetails
) -> None:
    """Supersede a fact, and tag the episodes that stated it so that recall does not bring it back."""
    old_fact = await store.get(old_fact_id, **scope)
    if old_fact:
        # The new fact is at least as important as the old one: a new allergy matters, however the model rated it.
        details = details | {
            "importance": max(old_fact.importance, details["importance"]),
            "core": details["core"] or old_fact.core,
        }
    new_fact = await store.supersede(old_fact_id, text, **details, **scope)

    outdated_fact = new_fact if new_fact.superseded_at else old_fact  # the new fact loses if its `at` is earlier
    if not outdated_fact:
        return
    for source in {outdated_fact.source, *outdated_fact.reinforced_by} - {None}:
        for episode in await store.list(layers=["episodic"], source=source, **scope):
            await store.correct(episode.id, tags=sorted({*episode.tags, OUTDATED_TAG}), **scope)


def _has_conflicting_values(new_text: str, old_text: str) -> bool:
    """Return whether each text contains a name or a number that the other lacks."""
    return _has_unique_value(new_text, old_text) and _has_unique_value(old_text, new_text)


def _has_unique_value(text: str, other_text: str) -> bool:
    value_terms = extract_content_terms(" ".join(_NAME_OR_NUMBER.findall(text)))
    return bool(value_terms - extract_content_terms(other_text))


def _has_same_words(text: str, other_text: str) -> bool:
    return re.findall(r"\w+", text.casefold()) == re.findall(r"\w+", other_text.casefold())


def _is_english(text: str) -> bool:
    english_word_count = len(_ENGLISH_WORD.findall(text))
    word_count = len(text.split())
    if non_ascii_count := len(_NON_ASCII_LETTER.findall(text)):
        return english_word_count > non_ascii_count
    return word_count < _MIN_WORDS_TO_IDENTIFY or english_word_count * 6 > word_count
