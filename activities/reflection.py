"""Activities that apply feedback, store the lessons of reflections, and distil many lessons into one."""

from collections import defaultdict
from dataclasses import replace
from typing import cast

from perdure.core.errors import PerdureError
from perdure.core.payloads.base import FinalStatus, StepValue
from perdure.core.payloads.contract import Budget, Feedback
from perdure.core.payloads.jobs import (
    FeedbackInput,
    FeedbackReview,
    GroupReflectionsRequest,
    ReflectionGroups,
    StoreLessonRequest,
)
from perdure.core.payloads.names import ID_CHARS
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import TaskOutcome
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.memory import lessons
from perdure.memory.long_term import episodes
from perdure.memory.long_term.recall import get_memory_store
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.action_metadata import NoteMetadata
from perdure.store.actions import NoteAction
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord
from perdure.tools import catalog

_MAX_REFLECTION_NOTES = 2000
_MAX_GROUPS_PER_RUN = 50


async def gather_reflections(runtime: Runtime, request: GroupReflectionsRequest) -> ReflectionGroups:
    """Group an agent's reflections by tenant and by similar goals, and return the groups that have a new reflection.

    Each returned group gets its own task, so that the cost of distilling it is recorded in its tenant.
    """
    agent = runtime.app.get_agent(request.agent)
    if not agent.reflection:
        raise PerdureError(f"The agent {agent.name!r} has nothing to distil. Give it reflection=True.")
    definition = await runtime.pin_definition(await catalog.build_current_definition(runtime, agent))
    template_record = TaskRecord(
        key="", id="", root="", root_id="", agent=agent.name, definition=definition.key, task_queue=request.task_queue
    )

    tenants = [request.tenant] if request.tenant else None
    notes = await runtime.ledger.list_agent_notes(agent.name, "lesson", tenants, limit=_MAX_REFLECTION_NOTES)
    notes_by_tenant = defaultdict(list)
    for note in reversed(notes):
        notes_by_tenant[note.tenant].append(note)

    result = ReflectionGroups(settings=definition.agents[agent.name].task_settings)
    for tenant, tenant_notes in notes_by_tenant.items():
        for group in await lessons.group_reflections(runtime, RunningTask(template_record, definition), tenant_notes):
            if len(result.groups) == _MAX_GROUPS_PER_RUN:
                return result
            if await runtime.ledger.get_action(lessons.get_distilled_key(group[0].key)):
                continue
            task_key = compute_digest(request.key, group[0].key)
            task_id = f"{request.id[:ID_CHARS]}/{len(result.groups) + 1}"
            record = replace(
                template_record,
                key=task_key,
                root=task_key,
                id=task_id,
                root_id=task_id,
                tenant=tenant,
                goal="Distil experience",
            )
            task = runtime.register_task(await runtime.tasks.record_start(record), definition)
            result.groups.append((task_key, await _record_group(runtime.ledger, task, group)))
    return result


async def store_experience(runtime: Runtime, request: StoreLessonRequest) -> StepValue:
    """Store the procedure that a model distilled from a group, end the group's task, and return the lesson's text."""
    task = await runtime.get_task(request.task)
    record = task.record
    group_note = await runtime.ledger.require_action(request.reflections, NoteAction)
    reflection_keys = group_note.metadata.source_keys

    lesson_text = None
    if request.procedure:
        store = await get_memory_store(runtime, task)
        lesson = await lessons.store_distilled_lesson(store, record, request.procedure, reflection_keys)
        lesson_text = lesson.text
        step = Step(task=record.key, key=lessons.get_distilled_key(reflection_keys[0]), path="kept")
        await runtime.ledger.record_action(task.create_action(NoteAction, step, name="experience", output=lesson_text))

    status = "completed" if request.procedure else "failed"
    await runtime.tasks.update_task(
        record.key, status=status, reason=request.fault, answer=lesson_text, ended_at=get_utc_now()
    )
    await runtime.telemetry.on_task_ended(record.key)
    runtime.evict_task(record.key)
    return StepValue(value=lesson_text)


async def store_lesson(runtime: Runtime, request: Step) -> StepValue:
    """Store the lesson of the task's newest reflection, and return its id."""
    return StepValue(value=await lessons.store_lesson(runtime, request))


async def process_feedback(runtime: Runtime, request: FeedbackInput) -> FeedbackReview:
    """Add feedback to its task's episode. If it triggers a reflection, return that reflection's input."""
    task = await runtime.get_task(request.task)
    feedback_note = await runtime.ledger.get_action(request.note)
    record = await runtime.tasks.get_task(request.task)
    if not (feedback_note and record):  # the user has been forgotten
        return FeedbackReview()
    if record.user and task.definition.memory:
        await episodes.add_feedback(runtime, task, record)

    feedback = Feedback(**feedback_note.output)
    options = task.spec.reflection
    if not (feedback.is_bad and options):
        return FeedbackReview()
    if not await lessons.claim_feedback_review(runtime.ledger, task, feedback_note.key, options):
        return FeedbackReview()

    answer_key = await _record_review_text(runtime.ledger, task, feedback_note.key, "answer", record.answer)
    return FeedbackReview(
        settings=task.spec.task_settings,
        requested_budget=Budget(**record.budget) if record.budget else None,
        usage=await runtime.tasks.get_subtree_usage(record),
        outcome=TaskOutcome(status=cast(FinalStatus, record.status), reason=record.reason, answer=answer_key),
        comment_key=await _record_review_text(runtime.ledger, task, feedback_note.key, "complaint", feedback.text),
    )


async def _record_group(ledger: Ledger, task: RunningTask, group: list[NoteAction]) -> str:
    """Record the group's redacted reflections as a note of `task`, and return the note's key."""
    step = Step(task=task.record.key, key=compute_digest(task.record.key, "reflections"), path="0")
    note = task.create_action(NoteAction, step, name="reflections", output=lessons.render_shareable_reflections(group))
    note.add_metadata(NoteMetadata(source_keys=[reflection.key for reflection in group]))
    await ledger.record_action(note)
    return note.key


async def _record_review_text(
    ledger: Ledger, task: RunningTask, feedback_key: str, name: str, text: str | None
) -> str | None:
    """Record `text` as a note and return its key, so that the text stays out of workflow history. None if empty."""
    if not text:
        return None
    step = Step(task=task.record.key, key=compute_digest(feedback_key, name), path=f"feedback.{name}")
    note = await ledger.record_action(task.create_action(NoteAction, step, name=name, output=text))
    return note.key
