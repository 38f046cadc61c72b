"""Renders a report as JUnit XML, or as a self-contained HTML page without scripts."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import jinja2

from perdure.core.utils.text import escape_control_codes, to_text
from perdure.evals.measures import MEASURES
from perdure.evals.report import CaseResult, EvaluationReport, MeasureRow

_MAX_TEXT_CHARS = 5000  # of one value on the HTML page
# The child element of a JUnit test case, by whether the test passed.
_RESULT_TAGS = {True: "system-out", False: "failure", None: "skipped"}


class _JUnitTest(NamedTuple):
    name: str
    seconds: float
    passed: bool | None  # None means skipped
    details: str


def render_junit(report: EvaluationReport) -> str:
    """Return JUnit XML with two suites: the thresholds, which determine the exit code, and the cases."""
    root = ElementTree.Element("testsuites", name=_sanitize_xml_text(report.title))
    _append_suite(root, "thresholds", [_convert_measure(row) for row in report.rows if row.threshold is not None])
    _append_suite(root, "cases", [_convert_case(case) for case in report.cases])
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def render_html(report: EvaluationReport, summary_lines: list[str]) -> str:
    """Return an HTML page with `summary_lines`, the measures, and the cases with the failed ones first."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["text"] = _format_page_text
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    cases = sorted(report.cases, key=lambda case: case.passed)
    return template.render(report=report, summary=summary_lines, measures=MEASURES, cases=cases)


def _convert_measure(row: MeasureRow) -> _JUnitTest:
    details = "{Measure} is {Value}; its threshold is {Threshold}".format(**row.cells)
    return _JUnitTest(row.name, 0, row.passed, details)


def _convert_case(case: CaseResult) -> _JUnitTest:
    answers = [f"{run.task_id}: {to_text(run.answer)}" for run in case.runs]
    total_seconds = sum(run.seconds or 0 for run in case.runs)
    return _JUnitTest(case.name, total_seconds, case.passed, "\n".join([*case.failures, *answers]))


def _append_suite(root: ElementTree.Element, suite_name: str, tests: list[_JUnitTest]) -> None:
    totals = {
        "tests": str(len(tests)),
        "failures": str(sum(test.passed is False for test in tests)),
        "skipped": str(sum(test.passed is None for test in tests)),
        "time": f"{sum(test.seconds for test in tests):.3f}",
    }
    suite_element = ElementTree.SubElement(root, "testsuite", totals, name=suite_name, errors="0")
    for test in tests:
        attributes = {"classname": suite_name, "name": _sanitize_xml_text(test.name), "time": f"{test.seconds:.3f}"}
        test_element = ElementTree.SubElement(suite_element, "testcase", attributes)
        result_element = ElementTree.SubElement(test_element, _RESULT_TAGS[test.passed])
        result_element.text = _sanitize_xml_text(test.details)
        if not test.passed:
            result_element.set("message", _sanitize_xml_text(test.details.partition("\n")[0]))


def _format_page_text(value: object) -> str:
    text = to_text(value)
    return escape_control_codes(text[:_MAX_TEXT_CHARS]) + ("…" if len(text) > _MAX_TEXT_CHARS else "")


def _sanitize_xml_text(text: str) -> str:
    """Escape control codes, and replace U+FFFE and U+FFFF, which XML forbids even as character references."""
    return re.sub("[\ufffe\uffff]", "\ufffd", escape_control_codes(text))
