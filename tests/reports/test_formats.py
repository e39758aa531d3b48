import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.project import make_scripts

from errorbar.reports import markdown
from errorbar.reports.document import DocumentSection, LabeledValue, TextDocument

MARKUP_TEXT = (
    "<img src=x> **bold** [a](http://x.example) | `code` @team #12 \x1b[31m\x00 ]]> _it_ &amp;\n# head"
)


def create_regression_runs(project):
    noise = make_scripts(6, "PPF")
    project.write_scripted_suite(noise | {"refund": "P"}, repeat=10, prompts=["Be brief"])
    base = project.run().id
    project.write_scripted_suite(noise | {"refund": "F"}, repeat=10, prompts=["Be kind"])
    return base, project.run().id


def parse_junit(result):
    root = ElementTree.fromstring(result.out)
    return root, {test.get("name"): [child.tag for child in test] for test in root.iter("testcase")}


def test_terminal_report_starts_with_verdict_and_lists_broken_cases(project):
    base, head = create_regression_runs(project)
    lines = project.run_cli("diff", base, head).out.splitlines()
    assert lines[0] == f"REGRESSION  s · bot against run {base}"
    assert "1 case broke: refund." in lines[1]
    assert "  Broken      refund  10/10 → 0/10  expected to find 'yes'" in lines
    assert "  Changed     prompt  Be brief → Be kind" in lines
    assert lines[-1] == f"  Details: errorbar show {head} refund"


def test_markdown_has_the_same_verdict_and_tables(project):
    text = project.run_cli("diff", *create_regression_runs(project), "--format", "md").out
    assert text.startswith("## ❌ REGRESSION")
    assert "<td>10/10 → 0/10</td>" in MarkdownIt().enable("table").render(text)


def test_markdown_for_large_run_fits_github_comment_limit(project):
    project.write_scripted_suite(
        make_scripts(12, "F", "long" * 30), prompts=[f"prompt {n}" for n in range(60)]
    )
    project.run()
    text = project.run_cli("diff", "latest", "latest", "--format", "md").out
    assert len(text) < 65_536
    assert "more sections are in the JSON report" in text


def test_junit_distinguishes_errors_from_failures(project):
    project.write_scripted_suite({"good": "P", "bad": "PF", "broke": "E"}, repeat=2)
    root, tests = parse_junit(project.run_cli("run", "--format", "junit"))
    assert tests == {"good": [], "bad": ["failure"], "broke": ["error"]}
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]


def test_junit_reports_failures_only_for_blocking_cases(project):
    base, head = create_regression_runs(project)
    root, tests = parse_junit(project.run_cli("diff", base, head, "--format", "junit"))
    assert (tests["refund"], tests["gate"], tests["c0"]) == (["failure"], ["failure"], ["skipped"])
    root, tests = parse_junit(project.run_cli("diff", head, base, "--format", "junit"))
    assert (root.get("failures"), tests["gate"]) == ("0", [])


@pytest.fixture
def markup_project(project):
    checks = [{"type": "equals", "value": "other", "name": MARKUP_TEXT}, "is-json"]
    project.write_echo_suite(
        suite=MARKUP_TEXT,
        tests=[{"id": MARKUP_TEXT, "vars": {"x": MARKUP_TEXT}, "tags": [MARKUP_TEXT], "assert": checks}],
    )
    project.run()
    return project


def test_markdown_escapes_user_text(markup_project):
    html = MarkdownIt().enable("table").render(markup_project.run_cli("report", "--format", "md").out)
    prose = html.split("<pre>")[0]
    assert "&lt;img src=x&gt; **bold** [a](http:" in prose
    assert not any(
        markup in prose for markup in ("<img", "<a ", "<code>", "<em>", "<h1>", "@team", "#12", "http://")
    )


def test_junit_and_terminal_escape_user_text(markup_project):
    _, tests = parse_junit(markup_project.run_cli("report", "--format", "junit"))
    assert next(iter(tests)).startswith("<img src=x> **bold**")
    for command in (["report"], ["runs"], ["show", "latest"], ["show", "latest", MARKUP_TEXT], ["validate"]):
        out = markup_project.run_cli(*command).out
        assert "\\x1b[31m\\x00" in out
        assert "\x1b" not in out


def test_reports_are_written_to_files_and_table_to_stdout(project):
    project.write_scripted_suite({"a": "F"})
    result = project.run_cli("run", "--out", "out/report.json", "--summary-md", "summary.md")
    assert (result.code, result.out.startswith("FAIL")) == (1, True)
    assert json.loads((project.directory / "out/report.json").read_text())["verdict"] == "fail"
    assert (project.directory / "summary.md").read_text().startswith("## ❌ FAIL")


def test_markdown_with_long_notes_fits_github_comment_limit():
    sections = [DocumentSection("t", [LabeledValue("a", "x" * 990)])] * 100
    page = TextDocument(
        verdict="fail", title="t", summary_lines=["x"], sections=sections, notes=["n" * 900] * 10
    )
    assert len(markdown.render_document(page)) < 65_536
