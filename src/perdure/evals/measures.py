"""The aggregate measures of an evaluation, and their thresholds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import Usage
from perdure.core.utils.text import format_nearest_names, make_preview

Unit = Literal["share", "score", "seconds", "tokens", "ratio", "dollars"]

_VALUE_FORMATS: dict[Unit, str] = {
    "share": "{:.1%}",
    "score": "{:.3f}",
    "seconds": "{:,.2f} s",
    "tokens": "{:,.0f}",
    "ratio": "{:.2f}x",
    "dollars": "${:.4f}",
}
_THRESHOLD_PATTERN = re.compile(r"\$?(?P<number>\d+(?:\.\d*)?|\.\d+)\s*(?P<suffix>%|ms|s|)")


@dataclass(frozen=True)
class Measure:
    """The definition of a measure: its title in reports, its unit and its default threshold."""

    title: str
    unit: Unit
    threshold: float | None = None
    higher_is_better: bool = True

    def meets_threshold(self, value: float, threshold: float) -> bool:
        """Compare after rounding, so that floating-point error cannot fail a mean that equals its threshold."""
        difference = round(value - threshold, 9)
        return difference >= 0 if self.higher_is_better else difference <= 0

    def format_value(self, value: float | None) -> str:
        """Format `value` in this measure's unit, or return "-" for None."""
        return "-" if value is None else _VALUE_FORMATS[self.unit].format(value)


MEASURES = {
    "success": Measure("Task success", "share", 0.9),
    "accuracy": Measure("Answer accuracy", "share", 0.85),
    "completeness": Measure("Step completeness", "share", 0.95),
    "tool_selection": Measure("Tool selection", "share", 0.9),
    "arguments": Measure("Tool arguments", "share", 0.92),
    "tool_f1": Measure("Tool F1", "score", 0.8),
    "feedback": Measure("Good feedback", "share"),
    "p50": Measure("Latency P50", "seconds", 3, higher_is_better=False),
    "p99": Measure("Latency P99", "seconds", 10, higher_is_better=False),
    "first_token": Measure("Time to first token", "seconds", higher_is_better=False),
    "tokens": Measure("Tokens a run", "tokens", higher_is_better=False),
    "context_growth": Measure("Context growth a step", "tokens", higher_is_better=False),
    "compression": Measure("Compression ratio", "ratio"),
    "cost": Measure("Cost a run", "dollars", higher_is_better=False),
    "all_repeats": Measure("Passed on all repeats", "share"),
}
# The measures that are means of a grade from 0 to 1.
GRADE_NAMES = ("success", "accuracy", "completeness", "tool_selection", "arguments", "tool_f1", "feedback")


class Measurement(NamedTuple):
    """A measure's value, or None if nothing was measured, and the number of runs or cases that it covers."""

    value: float | None
    sample_count: int


@dataclass
class RunOutcome:
    """The grades and metrics of one run of a case. The field names are keys of the JSON report."""

    case: str
    task_id: str
    status: str
    answer: Any = ""
    calls: list[str] = field(default_factory=list)
    grades: dict[str, float] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    seconds: float | None = None
    first_token: float | None = None
    context_growth: float | None = None
    compression: float | None = None

    @property
    def passed(self) -> bool:
        """Whether every grade is 1."""
        return all(value == 1 for value in self.grades.values())

    @property
    def failures(self) -> list[str]:
        """The name and comment of each grade below 1."""
        return [f"{name}: {self.comments.get(name, '')}" for name, value in self.grades.items() if value < 1]


def compute_percentile(values: Sequence[float], percent: int) -> float | None:
    """Return the nearest-rank percentile: the smallest value that `percent` % of `values` do not exceed."""
    if not values:
        return None
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def compute_measures(runs: Sequence[RunOutcome]) -> dict[str, Measurement]:
    """Compute every measure over `runs`. A run counts only towards the measures for which it has a value."""
    latencies = [run.seconds for run in runs if run.seconds is not None]
    first_token_latencies = [run.first_token for run in runs if run.first_token is not None]
    costs = [run.usage.cost_usd for run in runs]
    verdicts_by_case = defaultdict(list)
    for run in runs:
        verdicts_by_case[run.case].append(run.passed)

    return {
        **{name: _compute_mean(run.grades.get(name) for run in runs) for name in GRADE_NAMES},
        "p50": Measurement(compute_percentile(latencies, 50), len(latencies)),
        "p99": Measurement(compute_percentile(latencies, 99), len(latencies)),
        "first_token": Measurement(compute_percentile(first_token_latencies, 50), len(first_token_latencies)),
        "tokens": _compute_mean(run.usage.input_tokens + run.usage.output_tokens for run in runs),
        "context_growth": _compute_mean(run.context_growth for run in runs),
        "compression": _compute_mean(run.compression for run in runs),
        # There is no mean if any run is unpriced, because the mean of the others would understate the cost.
        "cost": _compute_mean([] if None in costs else costs),
        "all_repeats": _compute_mean(float(all(verdicts)) for verdicts in verdicts_by_case.values()),
    }


def parse_threshold(name: str, text: str) -> float | None:
    """Parse a threshold such as "0.9", "90%", "3s" or "500ms" for the measure `name`. "off" returns None.

    Raises:
        PerdureError: The measure is unknown, or `text` is not valid for its unit.
    """
    measure = MEASURES.get(name)
    if not measure:
        raise PerdureError(
            f"There is no measure {make_preview(name, 40)!r}. The measures: {format_nearest_names(name, MEASURES)}."
        )
    text = text.strip().lower()
    if text in ("off", "none"):
        return None

    divisors_by_suffix = {"": 1}
    max_value = math.inf
    example = "a number such as 1.5"
    if measure.unit in ("share", "score"):
        divisors_by_suffix["%"] = 100
        max_value = 1
        example = "0.9, 90%"
    elif measure.unit == "seconds":
        divisors_by_suffix |= {"s": 1, "ms": 1000}
        example = "3s, 500ms"

    match = _THRESHOLD_PATTERN.fullmatch(text)
    if match and match["suffix"] in divisors_by_suffix:
        threshold = float(match["number"]) / divisors_by_suffix[match["suffix"]]
        if math.isfinite(threshold) and threshold <= max_value:
            return threshold
    raise PerdureError(f"{make_preview(text, 40)!r} is not a threshold for {name}. Write {example}, or off.")


def resolve_thresholds(overrides: Mapping[str, float | None]) -> dict[str, float | None]:
    """Return every measure's threshold, using its default where `overrides` has none."""
    return {name: overrides.get(name, measure.threshold) for name, measure in MEASURES.items()}


def _compute_mean(values: Iterable[float | None]) -> Measurement:
    samples = [value for value in values if value is not None]
    return Measurement(fmean(samples) if samples else None, len(samples))
