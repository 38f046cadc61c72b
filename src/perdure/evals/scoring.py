"""The deterministic grades of one run: those that need neither a judge nor a user's check function."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from perdure.core.masking.previews import build_redacted_preview
from perdure.core.utils.text import format_call, make_preview, to_text
from perdure.evals.cases import Case
from perdure.evals.task_run import TaskRun
from perdure.tools.matching import NameAndArguments, are_values_equal, matches_expected_call

_MAX_COMMENT_CHARS = 2000
# Maps curly quotes, dashes and full-width forms to ASCII. NFKC would handle the last, but it also turns 10² into 102.
_ASCII_EQUIVALENTS = {
    **str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--"),
    **{0xFEE0 + code_point: code_point for code_point in range(0x21, 0x7F)},
}


class Score(NamedTuple):
    """One grade of a run, from 0 to 1, with a comment that explains a value below 1. The field names are stored."""

    name: str
    value: float
    comment: str = ""


def score_run(case: Case, run: TaskRun) -> Iterator[Score]:
    """Yield the grade for the run's status, and those for its steps and tool calls if `case` specifies any."""
    yield score_success(case.status, run)
    if case.steps:
        yield score_completeness(case.steps, run.steps)
    if case.tools is not None:
        expected_calls = [(call.name, call.arguments) for call in case.tools]
        actual_calls = [(call.name, call.input) for call in run.tool_calls]
        yield from score_tool_use(expected_calls, actual_calls, case.optional_tools)


def score_success(expected_statuses: Sequence[str], run: TaskRun) -> Score:
    """Grade whether the run ended with one of `expected_statuses`."""
    if run.task.status in expected_statuses:
        return Score("success", 1)
    comment = f"It ended {run.task.status}, not {' or '.join(expected_statuses)}. {run.task.reason or ''}"
    return Score("success", 0, comment.strip())


def score_feedback(run: TaskRun) -> Iterator[Score]:
    """Yield the fraction of the run's feedback that is good, or nothing if it has no feedback."""
    ratings = run.feedback
    if not ratings:
        return
    complaints = [
        f"{rating.by or 'Someone'} gave {rating.score:g}. {rating.text or ''}".strip()
        for rating in ratings
        if rating.is_bad
    ]
    yield Score("feedback", 1 - len(complaints) / len(ratings), make_preview(" ".join(complaints), _MAX_COMMENT_CHARS))


def find_answer_mismatches(case: Case, run: TaskRun) -> Iterator[str]:
    """Yield a message if the run's answer differs from `case.answer`, and one if it lacks any of `case.contains`."""
    normalized_answer = _normalize_text(run.answer)
    if case.answer is not None:
        is_equal = are_values_equal(case.answer, run.answer) or _normalize_text(case.answer) == normalized_answer
        if not is_equal:
            yield f"The answer is not {build_redacted_preview(to_text(case.answer))!r}."
    if missing_texts := [text for text in case.contains if _normalize_text(text) not in normalized_answer]:
        yield f"The answer lacks {', '.join(map(repr, missing_texts))}."


def score_completeness(expected_steps: Sequence[str], actual_steps: Sequence[str]) -> Score:
    """Grade the fraction of `expected_steps` that occurred. A step that is listed twice must occur twice."""
    missing_steps = list((Counter(expected_steps) - Counter(actual_steps)).elements())
    comment = f"Not done: {', '.join(missing_steps)}. Done: {make_preview(', '.join(actual_steps)) or 'nothing'}."
    return Score("completeness", 1 - len(missing_steps) / len(expected_steps), comment if missing_steps else "")


def score_tool_use(
    expected_calls: Sequence[NameAndArguments],
    actual_calls: Sequence[NameAndArguments],
    optional_tools: Sequence[str] = (),
) -> Iterator[Score]:
    """Yield the grades `tool_selection`, `arguments` where it applies, and `tool_f1`."""
    ignored_tools = set(optional_tools) - _count_by_tool(expected_calls).keys()
    graded_calls = [(name, arguments) for name, arguments in actual_calls if name not in ignored_tools]
    yield _score_tool_selection(expected_calls, graded_calls)
    if arguments_score := _score_arguments(expected_calls, graded_calls):
        yield arguments_score
    yield _score_tool_f1(expected_calls, graded_calls, optional_tools)


def _score_tool_selection(
    expected_calls: Sequence[NameAndArguments], actual_calls: Sequence[NameAndArguments]
) -> Score:
    expected_tools = {name for name, _ in expected_calls}
    actual_tools = {name for name, _ in actual_calls}
    differences = {"Not called": expected_tools - actual_tools, "Not expected": actual_tools - expected_tools}
    comment = " ".join(f"{label}: {', '.join(sorted(names))}." for label, names in differences.items() if names)
    return Score("tool_selection", float(expected_tools == actual_tools), comment)


def _score_arguments(
    expected_calls: Sequence[NameAndArguments], actual_calls: Sequence[NameAndArguments]
) -> Score | None:
    """Grade the expected calls that specify arguments, or return None if there are none to grade.

    A tool that was never called is a selection error, and has no arguments that could be right or wrong.
    """
    actual_counts = _count_by_tool(actual_calls)
    gradable_calls = [(name, arguments) for name, arguments in expected_calls if arguments and name in actual_counts]
    max_match_count = (_count_by_tool(gradable_calls) & actual_counts).total()
    if not max_match_count:
        return None

    matched_indexes = _match_calls(gradable_calls, actual_calls)
    comment = ""
    if len(matched_indexes) < max_match_count:
        unmatched_calls = [call for index, call in enumerate(gradable_calls) if index not in matched_indexes]
        unmatched_tools = {name for name, _ in unmatched_calls}
        incorrect_calls = [
            (name, arguments)
            for name, arguments in actual_calls
            if name in unmatched_tools
            and not any(matches_expected_call(expected_call, (name, arguments)) for expected_call in gradable_calls)
        ]
        comment = f"Expected {_format_calls(unmatched_calls)}, but got {_format_calls(incorrect_calls)}."
    return Score("arguments", len(matched_indexes) / max_match_count, comment)


def _score_tool_f1(
    expected_calls: Sequence[NameAndArguments], actual_calls: Sequence[NameAndArguments], optional_tools: Sequence[str]
) -> Score:
    match_count = len(_match_calls(expected_calls, actual_calls))
    # Calls of an optional tool beyond the expected number are not penalised.
    extra_counts = _count_by_tool(actual_calls) - _count_by_tool(expected_calls)
    optional_extra_count = sum(call_count for name, call_count in extra_counts.items() if name in optional_tools)
    total_count = len(expected_calls) + len(actual_calls) - optional_extra_count
    if 2 * match_count == total_count:  # includes the case of no calls at all
        return Score("tool_f1", 1)
    call_list = _format_calls(actual_calls)
    comment = f"It made {match_count} of {len(expected_calls)} expected calls. Its calls: {call_list}."
    return Score("tool_f1", 2 * match_count / total_count, comment)


def _match_calls(expected_calls: Sequence[NameAndArguments], actual_calls: Sequence[NameAndArguments]) -> set[int]:
    """Return the indexes of the expected calls in a maximum bipartite matching with the actual calls."""
    compatible_indexes = [
        [index for index, actual_call in enumerate(actual_calls) if matches_expected_call(expected_call, actual_call)]
        for expected_call in expected_calls
    ]
    assignments: dict[int, int] = {}  # the index of the expected call, by the index of the actual call

    def find_augmenting_path(expected_index: int, visited_indexes: set[int]) -> bool:
        # Unassigned calls are tried first, which keeps the recursion shallow.
        for actual_index in sorted(compatible_indexes[expected_index], key=assignments.__contains__):
            if actual_index in visited_indexes:
                continue
            visited_indexes.add(actual_index)
            if actual_index not in assignments or find_augmenting_path(assignments[actual_index], visited_indexes):
                assignments[actual_index] = expected_index
                return True
        return False

    return {index for index in range(len(expected_calls)) if find_augmenting_path(index, set())}


def _count_by_tool(calls: Sequence[NameAndArguments]) -> Counter[str]:
    return Counter(name for name, _ in calls)


def _normalize_text(value: Any) -> str:
    """Convert `value` to text, and normalize its case, whitespace and typographic variants."""
    text = unicodedata.normalize("NFC", to_text(value)).translate(_ASCII_EQUIVALENTS)
    return " ".join(text.casefold().split())


def _format_calls(calls: Sequence[NameAndArguments]) -> str:
    return build_redacted_preview(", ".join(format_call(*call) for call in calls), _MAX_COMMENT_CHARS) or "none"
