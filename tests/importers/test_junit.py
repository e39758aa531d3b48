import pytest


def make_junit_report(*tests, reported_count=None, suite="pytest"):
    cases = "".join(f'<testcase name="{name}">{body}</testcase>' for name, body in tests)
    return f'<testsuite name="{suite}" tests="{reported_count or len(tests)}">{cases}</testsuite>'


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (
            make_junit_report(("t[x-1-2]", ""), ("t[x-2-2]", "<failure/>"), ("t[y-1-2]", "<error/>")),
            {"t[x]": "PF", "t[y]": "E?"},
        ),
        (
            make_junit_report(("t[1-2]", ""), ("t[2-2]", ""), ("t[5-3]", "")),
            {"t[1-2]": "P", "t[2-2]": "P", "t[5-3]": "P"},
        ),
        (
            make_junit_report(("t", ""), ("s", "<skipped/>"), ("x", '<skipped type="pytest.xfail"/>')),
            {"t": "P"},
        ),
        (make_junit_report(("t", ""), ("t", ""), reported_count=1), {"t": "F"}),
        (make_junit_report(("t", ""), ("t", "")), {"t": "PP"}),
        (
            make_junit_report(
                ("t", "<failure/>"), ("t", '<error message="failed on teardown"/>'), reported_count=1
            ),
            {"t": "F"},
        ),
        (
            make_junit_report(("t", "<flakyFailure/>"), ("u", "<failure/><rerunError/>"), suite="S"),
            {"t": "F", "u": "F"},
        ),
    ],
    ids=["repeats", "parameters", "skips", "pytest reruns", "run twice", "teardown", "surefire reruns"],
)
def test_junit_tests_map_to_cases_and_executions_to_trials(files, report, expected):
    assert files.read_outcome_codes("r.xml", report) == {"r": expected}


def test_non_overlapping_junit_reports_are_merged_into_one_run(files):
    for name in "ab":
        files.write(f"out/{name}.xml", make_junit_report((name, "")))
    assert files.read_outcome_codes("out") == {"out": {"a": "P", "b": "P"}}
    files.write("out/c.xml", make_junit_report(("a", "")))
    assert "not one run" in files.read_expecting_error("out")


def test_pytest_subtests_do_not_affect_missing_test_or_rerun_detection(files):
    run = files.read(
        "r.xml", make_junit_report(("t", ""), ("t", ""), ("with_subtests", ""), reported_count=5)
    )
    assert files.get_outcome_codes(run) == {"r": {"t": "F", "with_subtests": "P"}}
    assert run.header.imported.incomplete is None
    assert (
        "counts 5"
        in files.read(
            "r.xml", make_junit_report(("t", ""), reported_count=5, suite="S")
        ).header.imported.incomplete
    )


def test_fixture_error_in_every_pytest_rerun_is_an_error(files):
    report = make_junit_report(("t", ""), ("t", '<error message="failed on setup"/>'), reported_count=1)
    assert files.read_outcome_codes("r.xml", report) == {"r": {"t": "E"}}


def test_surefire_reruns_in_second_report_are_merged(files):
    files.write(
        "out/TEST-A$Inner.xml", make_junit_report(("t", "<error/>"), ("u", "<failure/>"), suite="A$Inner")
    )
    files.write("out/TEST-A.xml", make_junit_report(("t", "<failure/>"), ("u", ""), suite="A"))
    assert files.read_outcome_codes("out") == {"out": {"t": "E", "u": "F"}}


@pytest.mark.parametrize(
    ("error_element", "incomplete"),
    [
        ('<testcase classname="B" name=""><error/></testcase>', True),
        ('<testcase classname="" name="B"><error message="collection failure"/></testcase>', True),
        ('<testcase classname="A" name=""><error/></testcase>', False),
    ],
    ids=["class set-up", "import", "class tear-down"],
)
def test_class_setup_or_collection_error_marks_run_incomplete(files, error_element, incomplete):
    run = files.read("r.xml", f'<testsuite><testcase classname="A" name="t"/>{error_element}</testsuite>')
    assert run.header.imported.incomplete == (
        "B could not be set up, so some tests did not run." if incomplete else None
    )
