"""Users' feedback on answers. Each entry is a note in its task's ledger."""

import uuid
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict

from perdure.core.payloads.contract import Feedback as Feedback
from perdure.store.actions import Action, NoteAction
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.schema import actions
from perdure.store.tasks import TaskRecord

FEEDBACK_PATH = "feedback.given"


async def record_feedback(database: Database, task: TaskRecord, feedback: Feedback) -> Action:
    """Record `feedback` as a note of `task`."""
    note = NoteAction(
        key=uuid.uuid4().hex,
        task=task.key,
        root=task.root,
        path=FEEDBACK_PATH,
        name="feedback",
        user=task.user,
        tenant=task.tenant,
        output=asdict(feedback),
        decided_by=feedback.by,
    )
    return await Ledger(database).record_action(note)


async def load_feedback(database: Database, roots: Collection[str]) -> defaultdict[str, list[Feedback]]:
    """Return the current feedback on each of the tasks `roots`, by task key."""
    notes_by_root = defaultdict[str, list[Action]](list)
    for note in await Ledger(database).find_actions(actions.c.root.in_(roots), actions.c.path == FEEDBACK_PATH):
        notes_by_root[note.root].append(note)
    return defaultdict(list, {root: get_current_feedback(root_notes) for root, root_notes in notes_by_root.items()})


def get_current_feedback(task_actions: Collection[Action]) -> list[Feedback]:
    """Return each person's latest feedback among the `task_actions` of one task, oldest first."""
    latest_notes = {note.decided_by: note for note in task_actions if note.path == FEEDBACK_PATH}
    return [Feedback(**note.output) for note in sorted(latest_notes.values(), key=lambda note: note.started_at)]
