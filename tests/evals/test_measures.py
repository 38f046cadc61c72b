"""Each figure here was worked out from its definition in docs/guides/evals.md."""

from datetime import UTC, datetime, timedelta

import pytest

from perdure.core.payloads.contract import Usage
from perdure.evals import scoring
from perdure.evals.cases import Case
from perdure.evals.measures import RunOutcome, compute_measures, compute_percentile, parse_threshold
from perdure.evals.report import CaseResult, EvaluationReport
from perdure.evals.task_run import TaskRun
from perdure.store.actions import ACTION_CLASSES
from perdure.store.tasks import TaskRecord
from perdure.tools.matching import are_values_equal

START = datetime(2026, 1, 1, tzinfo=UTC)
X1 = {"x": 1}
X2 = {"x": 2}
ANY = {}


@pytest.mark.parametrize(
    ("expected", "actual_calls", "selection", "arguments", "f1"),
    [
        ([], [], 1, None, 1),
        ([], [("a", X1)], 0, None, 0),
        ([("a", X1)], [], 0, None, 0),
        ([("a", X1)], [("a", {"x": "1.0", "y": 5})], 1, 1, 1),
        ([("a", X1)], [("a", X2)], 1, 0, 0),
        ([("a", X1)], [("a", "not an object")], 1, 0, 0),
        # Precision 1/2 and recall 1.
        ([("a", X1)], [("a", X2), ("a", X1)], 1, 1, 2 / 3),
        # Precision 1 and recall 1/2: one call cannot stand for two.
        ([("a", X1), ("a", X1)], [("a", X1)], 1, 1, 2 / 3),
        # Precision 2/4 and recall 2/3. `c` was not called, so its arguments do not count.
        ([("a", X1), ("b", X1), ("c", X1)], [("a", X1), ("b", X1), ("d", X1), ("d", X2)], 0, 1, 4 / 7),
        ([("a", X1), ("b", X1)], [("b", X2), ("a", X1)], 1, 1 / 2, 1 / 2),
        # The looser expectation must leave the first call to the stricter one.
        ([("a", ANY), ("a", X1)], [("a", X1), ("a", X2)], 1, 1, 1),
        ([("a", X1)], [("optional", X1), ("a", X1)], 1, 1, 1),
        ([("optional", X1)], [("optional", X2), ("optional", X1)], 1, 1, 1),
    ],
)
def test_tool_use(expected, actual_calls, selection, arguments, f1):
    scores = list(scoring.score_tool_use(expected, actual_calls, ["optional"]))
    values = {score.name: score.value for score in scores}
    assert values["tool_selection"] == selection
    assert values.get("arguments") == arguments
    assert values["tool_f1"] == pytest.approx(f1)
    assert all(bool(score.comment) == (score.value < 1) for score in scores)


def test_values_are_the_same_as_json_or_as_numbers():
    assert all(
        are_values_equal(*pair) for pair in [(49, "49.00"), (0.1, "0.1"), ({"a": [1]}, {"a": [1.0]}), (True, True)]
    )
    assert not any(
        are_values_equal(*pair) for pair in [(1, True), ("7", "007"), ("a", "A"), (0, None), ([1], [1, 1]), (1, "one")]
    )


def test_completeness_counts_each_expected_step_once():
    assert scoring.score_completeness(["a", "b", "b", "c"], ["c", "b", "a", "z", "a"])[1:] == (
        3 / 4,
        "Not done: b. Done: c, b, a, z, a.",
    )


def test_percentiles_go_by_nearest_rank():
    assert [compute_percentile([40, 15, 50, 20, 35], percentile) for percentile in (5, 30, 40, 50, 99)] == [
        15,
        20,
        20,
        35,
        50,
    ]
    assert [compute_percentile(range(1, 201), percentile) for percentile in (50, 99)] == [100, 198]
    assert compute_percentile([], 50) is None


def build_outcome(case, seconds=1, usage=None, **grades):
    return RunOutcome(case, "task", "completed", grades=grades, seconds=seconds, usage=usage or Usage())


def test_an_evaluations_measures():
    runs = [
        build_outcome("a", 1, Usage(1, 0, 90, 10, 0.01), success=1, accuracy=1, tool_f1=1),
        build_outcome("a", 2, Usage(1, 0, 150, 50, 0.02), success=1, accuracy=0, tool_f1=0.5),
        build_outcome("b", 9, Usage(1, 0, 250, 50, 0.03), success=1),
        build_outcome("b", 3, Usage(1, 0, 300, 100, 0.06), success=1),
        build_outcome("c", None, success=0, accuracy=0),
    ]
    assert {name: measure for name, measure in compute_measures(runs).items() if measure[1]} == {
        "success": (4 / 5, 5),
        "accuracy": (1 / 3, 3),
        "tool_f1": (0.75, 2),
        "p50": (2, 4),
        "p99": (9, 4),
        "tokens": (200, 5),
        "cost": (pytest.approx(0.024), 5),
        "all_repeats": (1 / 3, 3),
    }
    assert compute_measures([*runs, build_outcome("d", usage=Usage(cost_usd=None))])["cost"] == (None, 0)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("success", 90),
        ("accuracy", 85),
        ("completeness", 95),
        ("tool_selection", 90),
        ("arguments", 92),
        ("tool_f1", 80),
    ],
)
def test_a_default_threshold_is_met_exactly_on_it_and_missed_one_run_below(name, limit):
    def is_passing(pass_count):
        return EvaluationReport(
            "id",
            "",
            [CaseResult("a", "", [build_outcome("a", **{name: int(number < pass_count)}) for number in range(100)])],
        ).passed

    assert is_passing(limit) is True
    assert is_passing(limit - 1) is False


def test_latency_is_held_to_three_and_ten_seconds_unless_told_otherwise():
    def list_missed_thresholds(*seconds, **thresholds):
        report = EvaluationReport(
            "id", "", [CaseResult("a", "", [build_outcome("a", latency) for latency in seconds])], thresholds
        )
        return [row.name for row in report.rows if row.passed is False]

    assert list_missed_thresholds(3, 10) == []
    assert list_missed_thresholds(3.01, 10) == ["p50"]
    assert list_missed_thresholds(3, 10.01) == ["p99"]
    assert list_missed_thresholds(3, 60, p50=parse_threshold("p50", "2500 ms"), p99=parse_threshold("p99", "off")) == [
        "p50"
    ]


def test_a_case_is_compared_by_its_passes_and_then_by_its_grades():
    def build_case_result(*values):
        return CaseResult("a", "", [build_outcome("a", tool_f1=value) for value in values])

    assert build_case_result(1, 0).compare_with(build_case_result(0.9, 0.9)) == "better"
    assert build_case_result(0.5).compare_with(build_case_result(0.8)) == "worse"
    assert build_case_result(1, 1, 0, 0).compare_with(build_case_result(0, 1)) == "same"


def build_task_run(*ledger, **task_fields):
    task = TaskRecord(key="t", id="t", root="t", root_id="t", agent="a", definition="", task_queue="", **task_fields)
    task.started_at = START
    task.ended_at = START + timedelta(seconds=4)
    return TaskRun(task, [], list(ledger))


def build_action(key, parent=None, kind="model", start_seconds=0, path="1", **fields):
    started = START + timedelta(seconds=start_seconds)
    return ACTION_CLASSES[kind](
        key=key, parent=parent, task="t", root="t", path=path, kind=kind, name="n", started_at=started, **fields
    )


def test_run_usage_excludes_calls_after_the_answer():
    reply_fields = {"text": "r" * 10}
    run = build_task_run(
        build_action("route", input={"purpose": "route"}, first_token=0.1, input_tokens=50, cost_usd=0.5),
        build_action(
            "1",
            start_seconds=1,
            first_token=0.25,
            input_tokens=100,
            cost_usd=1,
            message={**reply_fields, "notes": ["g" * 20], "kept": 1},
        ),
        build_action("1.1", "1", "tool", output="x" * 400),
        build_action(
            "2",
            "1",
            input_tokens=160,
            cost_usd=1,
            message={**reply_fields, "results": [{"text": "x" * 100}], "kept": 2},
        ),
        build_action("2.1", "2", "tool", output="y" * 60),
        build_action("summary", "2", input={"purpose": "summary"}, output="s" * 10, cost_usd=0.5),
        build_action(
            "3", "2", input_tokens=140, cost_usd=1, message={**reply_fields, "results": [{"text": "y" * 60}], "kept": 2}
        ),
        build_action("judge", path="grade.1", input={"purpose": "grade"}, input_tokens=999, cost_usd=9),
        build_action("facts", path="remember.1", input={"purpose": "extract"}, input_tokens=999, cost_usd=9),
    )
    assert run.latency == 4
    assert run.first_token == 1.25
    assert run.usage == Usage(5, 2, 450, 0, 4)
    assert run.judge_usage == Usage(1, 0, 999, 0, 9)
    assert run.context_growth == (60 - 20) / 2
    # The whole is the goal and two replies with their results. The last call saw the goal, the summary and one pair.
    assert run.compression == (20 + 10 + 400 + 10 + 60) / (20 + 10 + 10 + 60)


@pytest.mark.parametrize(
    ("expectations", "task_fields", "is_match"),
    [
        ({"answer": "Café au lait"}, {"answer": " cafe\u0301  AU lait\n"}, True),
        ({"answer": "Paris"}, {"answer": "It is Paris"}, False),
        ({"answer": "It\u2019s \uff14\uff19"}, {"answer": "it's 49"}, True),
        ({"answer": "10²"}, {"answer": "102"}, False),
        ({"answer": 0}, {"answer": "0.0"}, True),
        ({"answer": 0}, {"answer": "1"}, False),
        ({"answer": {"n": 1, "m": 2}}, {"answer": "", "output": {"m": 2.0, "n": 1}}, True),
        ({"answer": {"n": 1}}, {"answer": "", "output": {"m": 2, "n": 1}}, False),
        ({"contains": ["30 days", "FREE"]}, {"answer": "Free for 30\ndays"}, True),
        ({"contains": ["30 days", "free"]}, {"answer": "30 days"}, False),
    ],
)
def test_an_exact_answer(expectations, task_fields, is_match):
    assert (
        not list(
            scoring.find_answer_mismatches(Case(name="a", goal="g", **expectations), build_task_run(**task_fields))
        )
    ) == is_match
