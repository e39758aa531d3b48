import pandas as pd
import polars as pl
import pytest

import errorbar
from errorbar import InputError, Suite

pytestmark = pytest.mark.usefixtures("project")

FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])


def echo(request):
    return request.prompt


def run_cases(tests):
    defaults = {"assert": [{"type": "equals", "value": "{{ expected }}"}]}
    return errorbar.run(Suite(providers=[echo], prompts=["{{ question }}"], defaults=defaults, tests=tests))


def list_results(report):
    return [(row["case"], row["tags"], row["output"], row["passed"]) for row in report.trial_rows()]


@FRAMES
def test_frame_gives_the_same_cases_as_a_csv_file(project, frame):
    project.write("cases.csv", "ID,Question,expected,tags\na,yes,yes,x\nb,no,yes,\n")
    columns = {"ID": ["a", None, "b"], "Question": ["yes", None, "no"], "expected": ["yes", None, "yes"]}
    results = list_results(run_cases(frame(columns | {"tags": ["x", None, None]})))
    assert results == list_results(run_cases("file://cases.csv"))
    assert results == [("a", "x", "yes", True), ("b", "", "no", False)]


@FRAMES
def test_frame_can_be_listed_beside_other_cases(frame):
    rows = frame({"id": [7], "question": ["a"], "expected": ["a"]})
    report = run_cases([rows, {"id": "inline", "vars": {"question": "b", "expected": "b"}}])
    assert list_results(report) == [("7", "", "a", True), ("inline", "", "b", True)]


def test_integer_column_with_a_missing_value_renders_as_integers():
    rows = pd.DataFrame({"question": [3, None], "expected": ["3", "4"]}, index=["a", "b"])
    assert list_results(run_cases(rows)) == [("a", "", "3", True), ("b", "", "", False)]


def test_frame_cell_cannot_read_a_hidden_file(project):
    project.write(".env", "KEY=secret")
    (row,) = run_cases(pd.DataFrame({"question": ["file://.env"], "expected": ["x"]})).trial_rows()
    assert row["output"] == "file://.env"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.DataFrame({"question": []}), "contains no cases"),
        (pd.DataFrame([[1, 2]], columns=["question", "question"]), "two columns named 'question'"),
    ],
)
def test_invalid_frame_is_an_input_error(rows, message):
    with pytest.raises(InputError, match=message):
        run_cases(rows)


@FRAMES
def test_trial_rows_list_check_results_and_tool_calls(frame):
    def call_tool(request):
        return {"output": "yes", "tool_calls": [{"name": "find", "arguments": request.vars, "result": "ok"}]}

    checks = [{"type": "contains", "value": "yes"}, {"type": "equals", "value": "no"}]
    tests = [{"vars": {"city": "Lima"}}, {"vars": {"order": 2}}]
    report = errorbar.run(Suite(providers=[call_tool], defaults={"assert": checks}, tests=tests))
    row = report.trial_rows()[0]
    assert [(check["name"], check["outcome"], check["score"]) for check in row["checks"]] == [
        ("contains", "pass", 1),
        ("equals", "fail", 0),
    ]
    assert row["tool_calls"] == [{"name": "find", "arguments": {"city": "Lima"}, "id": None, "result": "ok"}]
    assert errorbar.report(frame(report.trial_rows())).variants[0].failed == 2
