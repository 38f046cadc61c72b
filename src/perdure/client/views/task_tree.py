"""Loads a task with its members and steps, or the turns of a conversation, masked for display."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from perdure.client.pattern_masker import PatternMasker
from perdure.client.views import formatting
from perdure.core.payloads.contract import Pending, Usage
from perdure.core.payloads.files import FileInfo
from perdure.core.settings import Settings
from perdure.core.utils import lazy
from perdure.store.actions import Action, NoteAction, WaitAction, filter_by_kind, filter_notes
from perdure.store.conversations import Conversation, Turn
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.task_files import TaskFileStore
from perdure.store.tasks import TaskRecord, TaskStore

if TYPE_CHECKING:
    from perdure.client import stopped_tasks
else:
    stopped_tasks = lazy.import_lazily("perdure.client.stopped_tasks")

# A conversation is masked with the custom patterns of this many of its latest turns.
_PATTERN_SOURCE_TURN_COUNT = 20


@dataclass
class TaskTree:
    """A task and its descendants. The agents' custom masking patterns have been applied to their content."""

    task: TaskRecord
    tasks: dict[str, TaskRecord]  # The task and its descendants, by key.
    steps: list[Action]
    origin: TaskRecord | None  # The task that this one was forked from.
    open_turns: list[Turn]  # The open turns of the task's conversation.
    unmasked_waits: list[Pending]  # The open waits before masking, to detect whether masking hides part of a call.
    masker: PatternMasker
    output_files: list[FileInfo]

    def __post_init__(self) -> None:
        self._steps_by_task: dict[str, list[Action]] = defaultdict(list)
        for step in self.steps:
            self._steps_by_task[step.task].append(step)

    @classmethod
    async def load(cls, settings: Settings, database: Database, task_id: str) -> Self:
        """Load the tree of `task_id`, after recording its end if its workflow was terminated."""
        task_store = TaskStore(database)
        await record_stopped_tasks(settings, task_store, [await task_store.require_by_id(task_id)])
        return await cls.from_record(database, await task_store.require_by_id(task_id))

    @classmethod
    async def from_record(cls, database: Database, task: TaskRecord) -> Self:
        """Load the tree of `task` from the database alone."""
        task_store = TaskStore(database)
        subtree_tasks = await task_store.list_subtree_tasks(task.key)
        steps = await Ledger(database).list_subtree_actions(task)
        masker = await PatternMasker.load(task_store, [task])
        output_files = await TaskFileStore(database, task).list_output_files()

        # The run of an evaluation case also has a trial, but it has no fork point.
        trial = task.trial or {}
        is_fork = trial.get("at") and trial.get("origin")
        origin = await task_store.get_task(trial["origin"]) if is_fork else None

        open_turns = []
        conversation_and_turn = await Conversation.load_with_turn(database, task.key) if task.conversation else None
        if conversation_and_turn:
            conversation, _ = conversation_and_turn
            open_turns = await conversation.list_open_turns()

        return cls(
            task=masker.mask_task(task),
            tasks={record.key: masker.mask_task(record) for record in subtree_tasks},
            steps=[masker.mask_action(step) for step in steps],
            origin=origin,
            open_turns=open_turns,
            unmasked_waits=_list_open_requests(steps),
            masker=masker,
            output_files=[replace(file_info, name=masker.mask_text(file_info.name)) for file_info in output_files],
        )

    @property
    def other_open_turns(self) -> list[Turn]:
        """The open turns of the conversation, excluding this task's turn."""
        return [turn for turn in self.open_turns if turn.key != self.task.key]

    @property
    def waits(self) -> list[Pending]:
        """The masked requests that the tree is waiting for. The list is empty after the task has ended."""
        return _list_open_requests(self.steps) if self.task.status == "running" else []

    @property
    def status(self) -> str:
        """The stored status, with "running" refined to "waiting" or "queued" if applicable."""
        if self.task.status != "running":
            return self.task.status
        if self.waits or self.task.provisional:
            return "waiting"
        is_queued = any(turn.key == self.task.key and turn.state == "queued" for turn in self.open_turns)
        return "queued" if is_queued else "running"

    def iter_steps(self, task: TaskRecord) -> Iterator[tuple[Action, TaskRecord | None]]:
        """Yield the displayed steps of `task`, each with the member that it assigned work to, if any."""
        for step in self._steps_by_task[task.key]:
            is_plan = isinstance(step, NoteAction) and step.name == "plan"
            if is_plan or formatting.is_routine(step):
                continue
            member = self.tasks.get(step.inbox or "") if step.name == "assignment" else None
            yield step, member

    def get_plan(self, task: TaskRecord) -> list[dict[str, Any]]:
        """Return the steps of the latest plan of `task`, or an empty list if it has no plan."""
        plan_notes = filter_notes("plan", self._steps_by_task[task.key])
        if not plan_notes:
            return []
        return plan_notes[-1].output or []

    def get_usage(self, task: TaskRecord) -> Usage:
        """Sum the usage of `task` and its members."""
        total_usage = Usage()
        for step, member in self.iter_steps(task):
            total_usage += self.get_usage(member) if member else step.usage
        return total_usage


@dataclass(frozen=True)
class TurnView:
    """A masked turn of a conversation. `task` and `waits` are set only for an open turn, and `waits` is unmasked."""

    turn: Turn
    task: TaskRecord | None
    waits: list[Pending]
    masker: PatternMasker


async def load_turn_views(settings: Settings, database: Database, turns: list[Turn]) -> list[TurnView]:
    """Mask `turns`, and update the open ones with the current state of their tasks."""
    task_store = TaskStore(database)
    open_keys = [turn.key for turn in turns if turn.state]
    open_tasks = await task_store.get_tasks(open_keys)
    await record_stopped_tasks(settings, task_store, list(open_tasks.values()))
    open_tasks = await task_store.get_tasks(open_keys)
    waits = await Ledger(database).list_waits(open_keys)
    recent_tasks = await task_store.get_tasks([turn.key for turn in turns[-_PATTERN_SOURCE_TURN_COUNT:]])
    masker = await PatternMasker.load(task_store, recent_tasks.values())

    turn_views = []
    for stored_turn in turns:
        task = open_tasks.get(stored_turn.key)
        turn = stored_turn.merge_task_outcome(task)
        turn = replace(turn, goal=masker.mask_text(turn.goal), answer=masker.mask_text(turn.answer))
        requests = [wait.pending for wait in waits if wait.root == turn.key and turn.state]
        if requests:
            turn = replace(turn, state="waiting")
        turn_views.append(TurnView(turn, task, requests, masker))
    return turn_views


async def record_stopped_tasks(settings: Settings, task_store: TaskStore, records: list[TaskRecord]) -> None:
    """Record the end of any of `records` that was terminated or timed out.

    The Temporal SDK is slow to import, so it is loaded only if one of the tasks is still marked as running.
    """
    if running_tasks := [record for record in records if record.status == "running"]:
        await stopped_tasks.record_stopped_if_reachable(settings, task_store, running_tasks)


def _list_open_requests(steps: list[Action]) -> list[Pending]:
    return [wait.pending for wait in filter_by_kind(WaitAction, steps) if wait.is_open]
