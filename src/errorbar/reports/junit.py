"""Render a report as JUnit XML, with a test suite per variant and a test per case.

The file contains a failure or error exactly when the verdict blocks. A failing case that does not block is
marked as skipped, as pytest marks an expected failure.
"""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from errorbar.analysis.metric_findings import describe_metric, format_metric_change
from errorbar.escaping import escape_controls
from errorbar.records.comparison import Comparison
from errorbar.records.report import CaseReport, Report
from errorbar.reports.document import format_single_line
from errorbar.reports.metric_sections import describe_result

_TAGS_BY_COUNT_ATTRIBUTE = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_report(report: Report) -> str:
    root = Element("testsuites", name=format_single_line(report.suite))
    comparisons_by_head = {comparison.head: comparison for comparison in report.comparisons}
    for variant in report.variants:
        name = format_single_line(f"{report.suite}.{variant.name}")
        suite = SubElement(root, "testsuite", name=name, timestamp=report.run.started)
        comparison = comparisons_by_head.get(variant.name)
        dropped = (
            {drop.id for drop in comparison.drops} if comparison and comparison.verdict != "pass" else set()
        )
        for case in variant.per_case:
            blocks = (
                report.exit_code != 0
                and not case.tolerated
                and (comparison is None or case.id in dropped or case.must_pass is not None)
            )
            test = SubElement(suite, "testcase", name=format_single_line(case.id), classname=name)
            _add_result(test, case, failures_block=blocks, errors_block=report.exit_code != 0)
    if report.comparisons or report.gate.min_pass_rate is not None:
        name = format_single_line(report.suite)
        gate_suite = SubElement(root, "testsuite", name=name)
        test = SubElement(gate_suite, "testcase", name="gate", classname=name)
        if report.verdict != "pass":
            kind = "error" if report.verdict == "error" else "failure" if report.exit_code else "skipped"
            text = "\n".join(filter(None, [report.summary, report.advice]))
            _add_outcome_element(test, kind, f"{report.verdict}: {report.summary}", text)
        for comparison in report.comparisons:
            _add_metric_tests(gate_suite, comparison, report)
    for element in (root, *root):
        element.set("tests", str(sum(1 for _ in element.iter("testcase"))))
        for attribute, tag in _TAGS_BY_COUNT_ATTRIBUTE.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_metric_tests(suite: Element, comparison: Comparison, report: Report) -> None:
    """Add a test for each metric that did not pass."""
    classname = format_single_line(f"{report.suite}.{comparison.head}")
    for metric in comparison.metrics:
        if metric.verdict != "pass":
            test = SubElement(suite, "testcase", name=format_single_line(metric.id), classname=classname)
            change = "not compared" if metric.missing else format_metric_change(metric)
            kind = "failure" if report.exit_code and metric.verdict == report.verdict else "skipped"
            _add_outcome_element(
                test, kind, f"{describe_metric(metric)}: {change}, {describe_result(metric)}", ""
            )


def _add_result(test: Element, case: CaseReport, *, failures_block: bool, errors_block: bool) -> None:
    planned_trials = case.trials + case.missing
    if ungraded_count := case.errored + case.missing:
        cause = case.error or "the run stopped first"
        _add_outcome_element(
            test,
            "error" if errors_block else "skipped",
            f"{ungraded_count} of {planned_trials} trials were not graded: {cause}",
            cause,
        )
    elif case.failed:
        reason = case.reason or ""
        _add_outcome_element(
            test,
            "failure" if failures_block else "skipped",
            f"{case.failed} of {planned_trials} trials failed: {reason}",
            reason,
        )


def _add_outcome_element(test: Element, tag: str, message: str, text: str) -> None:
    SubElement(test, tag, message=format_single_line(message, 300)).text = escape_controls(text)
