"""What `perdure eval` prints and writes."""

import os
from collections import Counter
from pathlib import Path

from perdure.cli.render.terminal import get_stdout, print_line, print_table
from perdure.client.views.formatting import format_count, format_usage
from perdure.core.errors import PerdureError
from perdure.core.payloads.names import EVALUATION_PREFIX
from perdure.core.settings import Settings
from perdure.core.utils.text import make_preview
from perdure.evals import measures, report_formats
from perdure.evals.evaluation import StoredEvaluation
from perdure.evals.report import EvaluationReport
from perdure.store.database import Database

_MAX_LISTED_CASES = 20  # applies to failed cases, and to each kind of change
_STDOUT = Path("-")


class ReportOptions:
    """How an evaluation is reported: its thresholds, what it is compared with, and the files to write.

    All of this is checked before the first case runs, so that an invalid option does not waste an evaluation.
    """

    def __init__(self, thresholds: list[str], baseline_reference: str | None, files: dict[str, Path | None]) -> None:
        """Parse `--threshold` options. `files` maps a report format to its output path."""
        self.thresholds: dict[str, float | None] = {}
        for threshold in thresholds:
            name, separator, text = threshold.partition("=")
            if not separator:
                raise PerdureError(
                    f"--threshold takes NAME=VALUE, as in accuracy=80%, not {make_preview(threshold, 40)!r}."
                )
            self.thresholds[name.strip()] = measures.parse_threshold(name.strip(), text)
        self._files = {kind: path for kind, path in files.items() if path}
        self.writes_to_stdout = _STDOUT in self._files.values()
        self._baseline_reference = baseline_reference
        self._baseline: EvaluationReport | None = None

    async def validate_and_load_baseline(self, settings: Settings, cases: Path | None = None) -> None:
        """Check that the output paths are distinct and writable, and load the baseline report."""
        output_paths = [path.resolve() for path in (*self._files.values(), cases) if path]
        if len(set(output_paths)) < len(output_paths):
            raise PerdureError("Give each report a file of its own, and not that of the cases.")
        for path in (candidate_path for candidate_path in self._files.values() if candidate_path != _STDOUT):
            existing_ancestor = next(
                candidate_path
                for candidate_path in (path.resolve(), *path.resolve().parents)
                if os.path.exists(candidate_path)
            )
            if existing_ancestor.is_dir() == (existing_ancestor == path.resolve()) or not os.access(
                existing_ancestor, os.W_OK
            ):
                raise PerdureError(f"Cannot write {path}. Name a file in a directory that you can write to.")
        if not (baseline_reference := self._baseline_reference):
            return
        if (
            baseline_reference.startswith(EVALUATION_PREFIX)
            and "." not in baseline_reference
            and not os.path.exists(baseline_reference)
        ):
            async with Database.open_existing(settings) as database:
                self._baseline = await EvaluationReport.from_evaluation(
                    database, await StoredEvaluation.load(database, baseline_reference)
                )
        else:
            self._baseline = EvaluationReport.from_file(Path(baseline_reference))

    def write_report(self, report: EvaluationReport) -> int:
        """Write the report files, print the summary, and return the exit code."""
        report.thresholds = report.thresholds | self.thresholds
        report.baseline = self._baseline
        summary = _format_summary(report)
        renderers = {"json": EvaluationReport.to_json, "junit": report_formats.render_junit}
        for kind, path in self._files.items():
            write_output(
                path, renderers[kind](report) if kind in renderers else report_formats.render_html(report, summary)
            )
        # Print after writing the files, so that they exist even if the reader closes the pipe early.
        if not self.writes_to_stdout:
            _print_report(report, summary)
        if failed_measures := [row.name for row in report.rows if row.passed is False]:
            print_line(("Missed its threshold: ", "bold red"), ", ".join(failed_measures), stderr=True)
        return 0 if report.passed else 3


def write_output(path: Path, text: str) -> None:
    """Write `text` to `path`, or to standard output if `path` is `-`."""
    content = text.encode(errors="backslashreplace")
    if path == _STDOUT:
        get_stdout().buffer.write(content)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise PerdureError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    print_line(f"Wrote {path}", stderr=True)


def _format_summary(report: EvaluationReport) -> list[str]:
    passed_count = sum(case.passed for case in report.cases)
    case_count_text = format_count(len(report.cases), "case")
    judge_usage_text = ""
    if report.judging.steps:
        judge_usage_text = f" The judge took {format_usage(report.judging, include_tool_calls=False)}."
    run_count_text = format_count(len(report.runs), "run")
    lines = [
        f"{report.id}: {passed_count:,} of {case_count_text} passed. "
        f"{run_count_text} took {format_usage(report.usage)}.{judge_usage_text}"
    ]
    if report.baseline:
        counts = Counter[str](change for change, _ in report.changes.values())
        kinds = [
            kind for kind in ("better", "worse", "same", "new", "gone") if counts[kind] or kind in ("better", "worse")
        ]
        lines.append(f"Against {report.baseline.id}: {', '.join(f'{counts[kind]:,} {kind}' for kind in kinds)}.")
    return lines


def _print_report(report: EvaluationReport, summary: list[str]) -> None:
    failed_cases = [case for case in report.cases if not case.passed]
    for case in failed_cases[:_MAX_LISTED_CASES]:
        first_failed_run = next(run for run in case.runs if not run.passed)
        location = f"line {case.line}, " if case.line else ""
        print_line(
            ("FAIL ", "red"),
            (make_preview(case.name), "bold"),
            (f"  [{location}{case.tally} passed, {first_failed_run.task_id}]", "dim"),
        )
        for failure in case.failures[:6]:
            print_line("     ", make_preview(failure, 300))
    if len(failed_cases) > _MAX_LISTED_CASES:
        print_line(f"And {len(failed_cases) - _MAX_LISTED_CASES:,} more. --html and --json have them all.")
    if failed_cases:
        print_line()
    print_table([heading.upper() for heading in report.table[0]], (list(row.values()) for row in report.table))
    print_line()
    for line in summary:
        print_line(line)
    current_tallies = {case.name: case.tally for case in report.cases}
    for kind, style in {"worse": "red", "better": "green", "new": "", "gone": ""}.items():
        for name, (_, baseline_case) in [
            change_entry for change_entry in report.changes.items() if change_entry[1][0] == kind
        ][:_MAX_LISTED_CASES]:
            tallies = " → ".join(
                filter(None, [baseline_case.tally if baseline_case else None, current_tallies.get(name)])
            )
            print_line((f"  {kind:<7}", style), make_preview(name), (f"  [{tallies} passed]", "dim"))
