"""Lessons: stores them from reflections, recalls them for later tasks, scores and retires them, and distils them.

A lesson is a memory in the layer "lesson". Its `data` has these stored keys:

- `agent`: the agent that it applies to. Without it, the lesson applies to every agent of the tenant.
- `owner` and `borrowed`: the pseudonym of its user, and its private word stems. See `lesson_privacy.py`.
- `taught_by`: the status of the task that produced it.
- `ended`, `helped` and `recent`: the statuses of the tasks that used it, how many it helped, and the latest uses.
- `from`: for a distilled lesson, the abbreviated keys of its source reflections.
"""

from collections import Counter
from datetime import timedelta
from functools import partial
from typing import Any

from perdure.app.options import Reflection
from perdure.core.errors import PerdureError
from perdure.core.logging import log
from perdure.core.payloads.base import ReflectionTrigger
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import FinishTaskRequest, MemberReview, TaskSettings
from perdure.core.prompts import render_prompt
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest, describe_error
from perdure.memory.lesson_privacy import REDACTION_MARKER, PrivateWords, collect_private_words, redact_stems
from perdure.memory.long_term.recall import get_memory_store, renew_memories
from perdure.memory.long_term.records import RETIRED_TAG, hash_lesson_owner
from perdure.memory.long_term.store import MemoryStore
from perdure.runtime.observer import RetrievedItem
from perdure.runtime.retrieval import build_search_query
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.search.billing import Payer
from perdure.services.search.keywords import extract_terms
from perdure.store.action_metadata import NoteMetadata
from perdure.store.actions import Action, NoteAction
from perdure.store.ledger import Ledger
from perdure.store.memories import StoredMemory
from perdure.store.tasks import TaskRecord

MAX_GROUP_SIZE = 20  # only the newest reflections of a group are distilled
MIN_GROUP_SIZE = 3
_MIN_GOAL_SIMILARITY = 0.5  # the cosine at which two tasks belong to one group
_MAX_GOAL_CHARS = 2000

_LESSON_IMPORTANCE = 8
_MIN_DUPLICATE_SIMILARITY = 0.9  # the cosine at which two lessons count as the same
_MAX_DUPLICATE_CANDIDATES = 20
_SEARCH_LIMIT = 200
_MAX_MEMBER_REVIEWS = 100
_MAX_RECENT_USES = 50
_MIN_HELP_RATE = 0.4  # a lesson is retired if it helped in a smaller fraction of its latest uses


async def recall_lessons(runtime: Runtime, task: RunningTask, options: Reflection) -> str:
    """Return the prompt text with the lessons most similar to the task's goal, or "" if the search fails."""
    if not options.lessons:
        return ""
    try:
        query = await build_search_query(runtime, task)
        with runtime.telemetry.observe_retrieval(task, "lessons", query) as retrieval:
            store = await get_memory_store(runtime, task)
            hits = await store.search(query, tenant=task.record.tenant, layers=["lesson"], limit=_SEARCH_LIMIT)
            active_hits = [hit for hit in hits if _is_visible(task.record, hit) and RETIRED_TAG not in hit.tags]
            retrieval.items = [RetrievedItem(hit.id, hit.similarity, hit.text) for hit in active_hits]
    except PerdureError as error:
        log.warning("could not recall lessons", task_id=task.record.id, error=str(error))
        return ""

    lessons = [hit for hit in active_hits if hit.similarity >= options.min_similarity][: options.lessons]
    if not lessons:
        return ""
    await renew_memories(runtime, task, lessons)

    # The prompt is rendered from the recorded note, so a retry shows the same lessons that will later be scored.
    output = [{"id": lesson.id, "text": lesson.text, "shared": not lesson.data.get("borrowed")} for lesson in lessons]
    note = await runtime.ledger.record_action(_create_note(task, "lessons", output))
    return render_prompt("lessons", lessons=[lesson["text"] for lesson in note.output])


async def learn_from_task(runtime: Runtime, task: RunningTask, request: FinishTaskRequest, options: Reflection) -> bool:
    """Score the lessons that an ended task used, and return whether to review the task. Errors are only logged."""
    status = request.outcome.status
    if status == "cancelled":
        return False
    try:
        await _score_lessons(runtime, task, status, options.trial, had_problems=bool(request.reflection_triggers))

        status_trigger: ReflectionTrigger = "completion" if status == "completed" else "failure"
        triggers = [trigger for trigger in (*request.reflection_triggers, status_trigger) if trigger in options.on]
        if not triggers:
            return False
        claim = _create_note(task, "review", {"trigger": triggers[0]})
        claim.add_metadata(NoteMetadata(task_outcome=request.outcome))
        if await _try_claim_review(runtime.ledger, task.record, claim, options.per_hour):
            return True

        # No review will follow, so store the lesson of the last step-level reflection.
        await store_lesson(runtime, _create_step(task.record, "lesson"))
    except Exception as error:
        log.warning("could not learn from the task", task_id=task.record.id, error=describe_error(error))
    return False


async def list_member_reviews(runtime: Runtime, root: RunningTask) -> list[MemberReview]:
    """Return the reviews that the members of `root` have claimed, at any depth."""
    agent_specs = root.definition.agents
    if len(agent_specs) == 1 or not any(spec.reflection for spec in agent_specs.values()):
        return []

    reviews = []
    for claim in await runtime.ledger.list_member_notes(root.record, "review", limit=_MAX_MEMBER_REVIEWS):
        member = await runtime.get_task(claim.task)
        settings = TaskSettings(agent=member.record.agent, previews=member.previews_enabled)
        settings.task_queue = member.spec.task_settings.task_queue or member.record.task_queue
        if outcome := claim.metadata.task_outcome:
            reviews.append(MemberReview(task=claim.task, settings=settings, outcome=outcome))
    return reviews


async def claim_feedback_review(ledger: Ledger, task: RunningTask, feedback_key: str, options: Reflection) -> bool:
    """Try to claim a review for the bad feedback with `feedback_key`. A task gets one, however many people complain."""
    if "feedback" not in options.on:
        return False
    step = Step(task=task.record.key, key=compute_digest(task.record.key, "feedback review"), path="feedback.review")
    claim = task.create_action(NoteAction, step, name="review", output={"trigger": "feedback"}, parent=feedback_key)
    return await _try_claim_review(ledger, task.record, claim, options.per_hour)


async def store_lesson(runtime: Runtime, step: Step) -> str | None:
    """Store the lesson of the task's newest reflection, and return its id, or None if there is no lesson.

    The redacted reflection is also recorded in the ledger, as the input for distillation.
    """
    task = await runtime.get_task(step.task)
    reflections = await runtime.ledger.list_notes(task.record, "reflection", limit=1)
    if not reflections:
        return None
    record = await runtime.tasks.get_task(step.task)
    if not record:
        return None

    private_words = await collect_private_words(runtime, task)
    text = private_words.redact_identifiers(task.masking.mask_text(reflections[0].output["lesson"]))
    improvement = private_words.redact_identifiers(task.masking.mask_text(reflections[0].output["improvement"]))

    lesson_id = None
    if extract_terms(text.replace(REDACTION_MARKER, "")):
        store = await get_memory_store(runtime, task)
        # A task stores one lesson when it ends, and can store a second after feedback.
        key_prefix = "feedback" if step.path.startswith("feedback.") else "lesson"
        lesson = await _add_or_reinforce_lesson(store, record, private_words, text, f"{key_prefix} {record.key}")
        if lesson.source == record.id and not await runtime.tasks.get_task(record.key):
            await store.delete(lesson.id, tenant=record.tenant)  # the user was forgotten concurrently
            return None
        lesson_id = lesson.id

    output = {"id": lesson_id, "text": text, "improvement": improvement, "status": record.status}
    note = task.create_action(NoteAction, step, name="lesson", output=output)
    note.add_metadata(NoteMetadata(private_stems=private_words.find_private_stems(f"{text} {improvement}")))
    await runtime.ledger.record_action(note)
    return lesson_id


async def group_reflections(runtime: Runtime, task: RunningTask, notes: list[NoteAction]) -> list[list[NoteAction]]:
    """Cluster reflection notes by the similarity of their tasks' goals, and return the groups that are large enough.

    `notes` must be newest first. The centre of each group is the newest note that is in no earlier group. `task`
    supplies the masking rules.
    """
    records = await runtime.tasks.get_tasks({note.task for note in notes})
    notes = [note for note in notes if note.task in records]
    if len(notes) < MIN_GROUP_SIZE:
        return []
    goals = [task.masking.mask_text(records[note.task].goal)[-_MAX_GOAL_CHARS:] for note in notes]
    partitions = await runtime.get_search_partitions()
    vectors = await partitions.embedder.embed(goals, Payer())

    groups = []
    remaining_indexes = list(range(len(notes)))
    while remaining_indexes:
        centre_index = remaining_indexes[0]
        cosines = vectors @ vectors[centre_index]
        group_indexes = {
            centre_index,
            *(index for index in remaining_indexes if cosines[index] >= _MIN_GOAL_SIMILARITY),
        }
        groups.append([notes[index] for index in sorted(group_indexes)[:MAX_GROUP_SIZE]])
        remaining_indexes = [index for index in remaining_indexes if index not in group_indexes]
    return [group for group in groups if len(group) >= MIN_GROUP_SIZE]


def render_shareable_reflections(group: list[NoteAction]) -> str:
    """Render a group for the distillation prompt, with the words that only one user's data contained redacted."""
    stem_user_pairs = {(stem, note.user) for note in group for stem in note.metadata.private_stems}
    user_counts = Counter(stem for stem, _ in stem_user_pairs)
    private_stems = {stem for stem, user_count in user_counts.items() if user_count == 1}

    lines = []
    for note in reversed(group):
        text = redact_stems(private_stems, f"{note.output['improvement']} {note.output['text']}")
        lines.append(f"- ({note.output['status']}) {text}")
    return "\n".join(lines)


def get_distilled_key(newest_reflection_key: str) -> str:
    """Return the ledger key that marks a group as distilled. It changes when the group gains a reflection."""
    return compute_digest("distilled", newest_reflection_key)


async def store_distilled_lesson(
    store: MemoryStore, record: TaskRecord, text: str, reflection_keys: list[str]
) -> StoredMemory:
    """Store a distilled lesson, and supersede the earlier ones that share a source reflection with it."""
    source_ids = [f"r{key[:10]}" for key in reflection_keys]
    details: dict[str, Any] = {
        "tenant": record.tenant,
        "source": record.id,
        "key": f"experience {record.key}",
        "data": {"agent": record.agent, "from": source_ids},
        "layer": "lesson",
        "importance": _LESSON_IMPORTANCE,
        "tags": ["experience"],
    }
    earlier_lessons = await store.list(tenant=record.tenant, layers=["lesson"], tags=["experience"])
    lesson = await store.add(text, **details)
    for earlier_lesson in earlier_lessons:
        if set(source_ids).intersection(earlier_lesson.data.get("from", ())):
            await store.supersede(earlier_lesson.id, text, **details)
    return lesson


async def _add_or_reinforce_lesson(
    store: MemoryStore, record: TaskRecord, private_words: PrivateWords, text: str, idempotency_key: str
) -> StoredMemory:
    """Return the stored duplicate of `text`, which is reinforced unless it is retired, or else add a new lesson."""
    for lesson in await store.nearest(text, tenant=record.tenant, layers=["lesson"], limit=_MAX_DUPLICATE_CANDIDATES):
        if lesson.similarity < _MIN_DUPLICATE_SIMILARITY or not _applies_to_agent(lesson, record.agent):
            continue
        if not _is_visible(record, lesson):
            if not private_words.private_stems.issuperset(lesson.data["borrowed"]):
                continue
            # This user's task contains the same words, so they are not private to the lesson's owner.
            await store.amend(lesson.id, _clear_private_stems, tenant=record.tenant)
        if RETIRED_TAG not in lesson.tags:
            await store.reinforce(lesson.id, source=record.id, tenant=record.tenant)
        return lesson

    return await store.add(
        text,
        tenant=record.tenant,
        layer="lesson",
        importance=_LESSON_IMPORTANCE,
        source=record.id,
        key=idempotency_key,
        data={
            "agent": record.agent,
            "owner": _get_owner(record),
            "borrowed": private_words.find_private_stems(text),
            "taught_by": record.status,
        },
    )


def _clear_private_stems(lesson: StoredMemory) -> dict[str, Any]:
    return {"data": {**lesson.data, "borrowed": []}}


async def _score_lessons(
    runtime: Runtime, task: RunningTask, status: str, trial_length: int, *, had_problems: bool
) -> None:
    """Add the task's outcome to the statistics of each lesson that it was shown."""
    if "lessons" not in task.record.background:
        return
    lessons_note = await runtime.ledger.get_action(_create_step(task.record, "lessons").key)
    if not lessons_note:
        return

    record_use = partial(
        _compute_use_changes,
        use_id=f"t{task.record.key[:10]}",
        status=status,
        had_problems=had_problems,
        trial_length=trial_length,
    )
    store = await get_memory_store(runtime, task)
    for lesson in lessons_note.output:
        await store.amend(lesson["id"], record_use, tenant=task.record.tenant)


def _compute_use_changes(
    lesson: StoredMemory, *, use_id: str, status: str, had_problems: bool, trial_length: int
) -> dict[str, Any]:
    """Return the lesson's `data` and `tags` after one more use, or no changes if `use_id` is already counted."""
    recent_uses: list[Any] = lesson.data.get("recent", [])
    if any(recorded_id == use_id for recorded_id, _ in recent_uses):
        return {}

    # A lesson helped if this task went better than the task that produced it.
    is_from_failed_task = lesson.data.get("taught_by", "completed") != "completed"
    has_helped = status == "completed" and (is_from_failed_task or not had_problems)
    recent_uses = [*recent_uses, [use_id, has_helped]][-_MAX_RECENT_USES:]
    status_counts = lesson.data.get("ended", {})
    data = {
        **lesson.data,
        "ended": {**status_counts, status: status_counts.get(status, 0) + 1},
        "helped": lesson.data.get("helped", 0) + has_helped,
        "recent": recent_uses,
    }

    help_count = sum(was_helpful for _, was_helpful in recent_uses[-trial_length:])
    should_retire = len(recent_uses) >= trial_length and help_count < _MIN_HELP_RATE * trial_length
    tags = list(dict.fromkeys([*lesson.tags, RETIRED_TAG])) if should_retire else lesson.tags
    return {"data": data, "tags": tags}


async def _try_claim_review(ledger: Ledger, record: TaskRecord, claim: Action, max_per_hour: int) -> bool:
    """Record `claim` unless the agent has reached `max_per_hour` in this tenant. Return whether this claim won."""
    window_start = get_utc_now() - timedelta(hours=1)
    recent_claims = await ledger.list_agent_notes(
        record.agent, "review", [record.tenant], since=window_start, limit=max_per_hour + 1
    )
    if sum(recent_claim.key != claim.key for recent_claim in recent_claims) >= max_per_hour:
        return False
    recorded_claim = await ledger.record_action(claim)
    return recorded_claim.parent == claim.parent


def _is_visible(record: TaskRecord, lesson: StoredMemory) -> bool:
    """Return whether the task may see `lesson`. One that an operator added has no data, so its whole tenant may."""
    is_private_to_other = lesson.data.get("borrowed") and lesson.data.get("owner") != _get_owner(record)
    return not is_private_to_other and _applies_to_agent(lesson, record.agent)


def _applies_to_agent(lesson: StoredMemory, agent_name: str) -> bool:
    return lesson.data.get("agent") in (None, agent_name)


def _get_owner(record: TaskRecord) -> str:
    """Return the pseudonym of the task's user or, without a user, of its conversation or else its root task.

    Tasks without a user may each serve a different person, so they share an owner only within a conversation.
    """
    anonymous_id = None if record.user else record.conversation or record.root
    return hash_lesson_owner(record.tenant, record.user, anonymous_id)


def _create_step(record: TaskRecord, name: str) -> Step:
    return Step(task=record.key, key=compute_digest(record.key, name), path=name)


def _create_note(task: RunningTask, name: str, output: Any) -> Action:
    return task.create_action(NoteAction, _create_step(task.record, name), name=name, output=output)
