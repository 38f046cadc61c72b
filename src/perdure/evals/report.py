"""An evaluation's results, read from the ledger, and their comparison with a baseline evaluation."""

import json
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

import pydantic

from perdure.core.errors import PerdureError
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import Usage
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import format_call
from perdure.core.utils.validation import describe_validation_error
from perdure.evals import measures, scoring
from perdure.evals.evaluation import StoredEvaluation
from perdure.evals.measures import GRADE_NAMES, MEASURES, RunOutcome
from perdure.evals.task_run import GRADING_PATH_PREFIX, TaskRun
from perdure.store.database import Database
from perdure.store.feedback import FEEDBACK_PATH
from perdure.store.listings import ListingStore

Trend = Literal["better", "worse", "same", "new", "gone"]
_RUN_BATCH_SIZE = 200


@dataclass
class CaseResult:
    """A case with all its runs. The field names are keys of the JSON report."""

    name: str
    goal: str
    runs: list[RunOutcome]
    line: int | None = None

    @property
    def pass_count(self) -> int:
        """The number of runs that passed."""
        return sum(run.passed for run in self.runs)

    @property
    def passed(self) -> bool:
        """Whether every run passed."""
        return self.pass_count == len(self.runs)

    @property
    def tally(self) -> str:
        """The pass count as text, such as "2 of 3"."""
        return f"{self.pass_count} of {len(self.runs)}"

    @property
    def failures(self) -> list[str]:
        """The distinct failures of all runs."""
        return list(dict.fromkeys(failure for run in self.runs for failure in run.failures))

    @property
    def grades(self) -> dict[str, float]:
        """The mean of each grade over the runs that have it."""
        mean_grades = {}
        for name in GRADE_NAMES:
            if values := [run.grades[name] for run in self.runs if name in run.grades]:
                mean_grades[name] = fmean(values)
        return mean_grades

    def compare_with(self, baseline: CaseResult) -> Trend:
        """Compare the pass rates or, if they are equal, the sums of the grades that both results have."""
        difference = round(self.pass_count / len(self.runs) - baseline.pass_count / len(baseline.runs), 9)
        if not difference:
            grades = self.grades
            baseline_grades = baseline.grades
            common_names = grades.keys() & baseline_grades.keys()
            difference = round(sum(grades[name] - baseline_grades[name] for name in common_names), 9)
        if not difference:
            return "same"
        return "better" if difference > 0 else "worse"


@dataclass(frozen=True)
class MeasureRow:
    """One measure of a report. The field names are keys of the JSON report, and `before` is the baseline's value."""

    name: str
    value: float | None
    count: int
    threshold: float | None
    before: float | None

    @property
    def passed(self) -> bool | None:
        """Whether the value meets the threshold, or None if either is missing."""
        if self.value is None or self.threshold is None:
            return None
        return MEASURES[self.name].meets_threshold(self.value, self.threshold)

    @property
    def cells(self) -> dict[str, str]:
        """The formatted cells, by column heading."""
        measure = MEASURES[self.name]
        operator = "≥" if measure.higher_is_better else "≤"
        return {
            "Measure": measure.title,
            "Value": measure.format_value(self.value),
            "Before": measure.format_value(self.before),
            "Threshold": "" if self.threshold is None else f"{operator} {measure.format_value(self.threshold)}",
            "Over": str(self.count),
            "Result": self._format_verdict(),
        }

    def _format_verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if self.threshold is None:
            return ""
        return "pass" if self.passed else "FAIL"


@dataclass
class EvaluationReport:
    """The results of an evaluation, with secrets redacted. Set `baseline` before reading `rows` or `changes`."""

    id: str
    title: str
    cases: list[CaseResult]
    thresholds: dict[str, float | None] = field(default_factory=dict)
    judging: Usage = field(default_factory=Usage)  # the judge's usage

    def __post_init__(self) -> None:
        self.baseline: EvaluationReport | None = None

    @classmethod
    async def from_evaluation(cls, database: Database, evaluation: StoredEvaluation) -> Self:
        """Read the report of a stored evaluation, which need not have finished."""
        report = cls(evaluation.record.id, evaluation.record.goal, [], evaluation.options.thresholds)
        cases = await evaluation.list_cases()
        task_keys_by_path = await evaluation.list_graded_runs()
        outcomes_by_key = {}
        async for run in _iterate_task_runs(database, list(task_keys_by_path.values())):
            report.judging += run.judge_usage
            outcomes_by_key[run.task.key] = _build_outcome(run)

        for case_number, case in cases.items():
            result = CaseResult(redact_secrets(case.name), redact_secrets(case.goal), [], case.line or None)
            for repeat_number in range(1, evaluation.options.repeats + 1):
                path = f"{case_number}.{repeat_number}"
                task_key = task_keys_by_path.get(path, "")
                outcome = outcomes_by_key.get(task_key) or _build_ungraded_outcome(f"{report.id}/{path}")
                outcome.case = result.name
                result.runs.append(outcome)
            report.cases.append(result)
        return report

    @classmethod
    async def from_live_runs(cls, database: Database, agent: str | None, since: datetime) -> Self:
        """Build a report with one case for each live run that was graded or received feedback."""
        report = cls("live", f"Live runs of {agent}" if agent else "Live runs", [])
        note_paths = [f"{GRADING_PATH_PREFIX}success", FEEDBACK_PATH]
        task_keys = await ListingStore(database).list_live_task_keys(note_paths, agent, since)
        async for run in _iterate_task_runs(database, task_keys):
            report.judging += run.judge_usage
            report.cases.append(CaseResult(run.task.id, redact_secrets(run.task.goal), [_build_outcome(run)]))
        return report

    @classmethod
    def from_file(cls, path: Path) -> EvaluationReport:
        """Parse a file that `to_json` wrote, or raise `PerdureError`."""
        try:
            report = pydantic.TypeAdapter(EvaluationReport).validate_json(read_text(path))
        except pydantic.ValidationError as error:
            raise PerdureError(
                f"{path} is not a report: {describe_validation_error(error)}. Give one that --json wrote."
            ) from None
        report.cases = [case for case in report.cases if case.runs]
        return report

    @property
    def runs(self) -> list[RunOutcome]:
        """The runs of all cases."""
        return [run for case in self.cases for run in case.runs]

    @property
    def usage(self) -> Usage:
        """The total usage of all runs, excluding the judge."""
        return sum((run.usage for run in self.runs), Usage())

    @cached_property
    def rows(self) -> list[MeasureRow]:
        """One row for each measure."""
        thresholds = measures.resolve_thresholds(self.thresholds)
        baseline_measurements = measures.compute_measures(self.baseline.runs if self.baseline else [])
        measurements = measures.compute_measures(self.runs)
        return [
            MeasureRow(name, *measurements[name], thresholds[name], baseline_measurements[name].value)
            for name in MEASURES
        ]

    @property
    def passed(self) -> bool:
        """Whether no measure misses its threshold."""
        return not any(row.passed is False for row in self.rows)

    @property
    def table(self) -> list[dict[str, str]]:
        """The cells of every row. The column "Before" is omitted if there is no baseline."""
        table_rows = [row.cells for row in self.rows]
        if not self.baseline:
            for cells in table_rows:
                del cells["Before"]
        return table_rows

    @cached_property
    def changes(self) -> dict[str, tuple[Trend, CaseResult | None]]:
        """Each case's trend and its result in the baseline, by case name. Empty if there is no baseline."""
        if not self.baseline:
            return {}
        baseline_cases = {case.name: case for case in self.baseline.cases}
        changes: dict[str, tuple[Trend, CaseResult | None]] = {
            name: ("gone", case) for name, case in baseline_cases.items()
        }
        for case in self.cases:
            baseline_case = baseline_cases.get(case.name)
            changes[case.name] = (case.compare_with(baseline_case), baseline_case) if baseline_case else ("new", None)
        return changes

    def to_json(self) -> str:
        """Serialize the report in the format of `perdure eval --json`."""
        data = {
            "id": self.id,
            "title": self.title,
            "passed": self.passed,
            "measures": {row.name: {**asdict(row), "passed": row.passed} for row in self.rows},
            "usage": asdict(self.usage),
            "judging": asdict(self.judging),
            "cases": list(map(_serialize_case, self.cases)),
        }
        if self.baseline:
            data["against"] = self.baseline.id
            data["changes"] = {name: trend for name, (trend, _) in self.changes.items()}
        return json.dumps(data, indent=2) + "\n"


def _serialize_case(case: CaseResult) -> dict[str, Any]:
    return {**asdict(case), "passed": case.passed, "runs": [{**asdict(run), "passed": run.passed} for run in case.runs]}


def _build_outcome(run: TaskRun) -> RunOutcome:
    recorded_scores = [scoring.Score(**grade) for grade in run.grades]
    scores = {score.name: score for score in (*recorded_scores, *scoring.score_feedback(run))}
    return RunOutcome(
        case=run.task.id,
        task_id=run.task.id,
        status=run.task.status,
        answer=redact_secrets(run.answer),
        calls=[format_call(call.name, redact_secrets(call.input)) for call in run.tool_calls],
        grades={name: scores[name].value for name in GRADE_NAMES if name in scores},
        comments={name: redact_secrets(score.comment) for name, score in scores.items() if score.comment},
        usage=run.usage,
        seconds=run.latency,
        first_token=run.first_token,
        context_growth=run.context_growth,
        compression=run.compression,
    )


def _build_ungraded_outcome(task_id: str) -> RunOutcome:
    """Count a run that was stopped or deleted before grading as failed, so that losing it cannot improve the score."""
    return RunOutcome(
        case="",
        task_id=task_id,
        status="ungraded",
        grades={"success": 0},
        comments={"success": "It was stopped or deleted before it was graded."},
    )


async def _iterate_task_runs(database: Database, task_keys: list[str]) -> AsyncIterator[TaskRun]:
    """Yield the runs that still exist, in the order of `task_keys`, loading them in batches."""
    for start in range(0, len(task_keys), _RUN_BATCH_SIZE):
        batch_keys = task_keys[start : start + _RUN_BATCH_SIZE]
        runs = await TaskRun.load_many(database, batch_keys)
        for task_key in batch_keys:
            if task_key in runs:
                yield runs[task_key]
