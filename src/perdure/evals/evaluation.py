"""Stores an evaluation as a task whose ledger has one note for each case and one for each graded run.

A case's note has the case's user and tenant, so encryption, `forget` and retention treat it like any other action.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from perdure.core.errors import PerdureError
from perdure.core.payloads.jobs import CaseRun
from perdure.core.payloads.names import EVALUATION_PREFIX
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.evals.cases import Case, WriteMode
from perdure.store.actions import Action, NoteAction
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.tasks import TaskRecord, TaskStore


@dataclass(frozen=True)
class EvaluationOptions:
    """The settings of an evaluation. The field names are stored in its task's context."""

    cases: int  # the number of cases
    repeats: int
    writes: WriteMode
    judge: str | None
    thresholds: dict[str, float | None]


def is_evaluation(record: TaskRecord) -> bool:
    """Return whether the task is an evaluation. Both its id and its context must say so, as a user can set either."""
    return record.id.startswith(EVALUATION_PREFIX) and "evaluation" in record.context and record.trial is None


class StoredEvaluation:
    """Reads and writes one evaluation's cases and graded runs. Cases and repeats are numbered from 1."""

    def __init__(self, database: Database, record: TaskRecord) -> None:
        self.record = record
        self.options = EvaluationOptions(**record.context["evaluation"])
        self._ledger = Ledger(database)

    @classmethod
    async def create(
        cls, database: Database, record: TaskRecord, options: EvaluationOptions, cases: Sequence[Case]
    ) -> Self:
        """Store a new evaluation. The task's record is written last, because a worker starts as soon as it exists."""
        record.context = {"evaluation": asdict(options)}
        evaluation = cls(database, record)
        notes = [
            evaluation._create_note("case", str(case_number), case.to_payload(), user=case.user, tenant=case.tenant)
            for case_number, case in enumerate(cases, 1)
        ]
        await evaluation._ledger.insert_without_notifying(notes)
        await TaskStore(database).record_start(record)
        return evaluation

    @classmethod
    async def load(cls, database: Database, evaluation_id: str) -> Self:
        """Load an evaluation, or raise `PerdureError` if the id is unknown or belongs to an ordinary task."""
        record = await TaskStore(database).require_by_id(evaluation_id)
        if not is_evaluation(record):
            raise PerdureError(
                f"{evaluation_id!r} is a task, not an evaluation. To make a case of it, give --run {evaluation_id}."
            )
        return cls(database, record)

    async def get_case(self, case_number: int) -> Case:
        """Return a case, or raise `PerdureError` if it was deleted with its user's data."""
        case = await self._find_case(case_number)
        if not case:
            raise PerdureError(f"Case {case_number} has been deleted, with the rest of its user's data.")
        return case

    async def is_later_turn(self, case_number: int) -> bool:
        """Return whether this case continues the conversation of the previous one."""
        case = await self._find_case(case_number)
        return case is not None and case.turn > 1

    async def list_cases(self) -> dict[int, Case]:
        """Return the cases that have not been deleted, by number in ascending order."""
        notes = await self._ledger.list_notes(self.record, "case")
        return dict(sorted((int(note.path), Case.model_validate(note.output)) for note in notes))

    async def is_graded(self, run: CaseRun) -> bool:
        """Return whether `record_run` has been called for `run`."""
        return bool(await self._ledger.get_action(self._get_note_key("run", f"{run.case}.{run.repeat}")))

    async def record_run(self, run: CaseRun, task_key: str, *, has_passed: bool) -> None:
        """Record that the task with `task_key` executed `run` and has been graded."""
        note = self._create_note("run", f"{run.case}.{run.repeat}", {"task_id": run.task_id, "passed": has_passed})
        note.parent = task_key
        note.status = "succeeded" if has_passed else "failed"
        await self._ledger.insert_without_notifying([note])

    async def list_graded_runs(self) -> dict[str, str]:
        """Return the task keys of the graded runs, by "CASE.REPEAT"."""
        return {note.path: note.parent or "" for note in await self._ledger.list_notes(self.record, "run")}

    async def get_progress(self) -> tuple[int, int]:
        """Return the number of graded runs, and the number of those that failed."""
        status_counts = await self._ledger.count_notes(self.record, "run")
        return status_counts.total(), status_counts["failed"]

    async def _find_case(self, case_number: int) -> Case | None:
        note = await self._ledger.get_action(self._get_note_key("case", str(case_number)))
        return Case.model_validate(note.output) if note else None

    def _get_note_key(self, name: str, path: str) -> str:
        return compute_digest(self.record.key, name, path)

    def _create_note(self, name: str, path: str, output: Any, **fields: Any) -> Action:
        return NoteAction(
            key=self._get_note_key(name, path),
            task=self.record.key,
            root=self.record.key,
            path=path,
            name=name,
            output=output,
            ended_at=get_utc_now(),
            **fields,
        )
