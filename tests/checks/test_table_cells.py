"""Table cells are untyped: checks compare them with data by value."""

import csv
import io

import pytest

from errorbar.parsing.location import SourceLocation
from errorbar.records.exchange import Answer, ToolCall
from errorbar.suite.cases import AssertionBuilder


@pytest.fixture
def write_suite(project):
    """Return a function that writes a one-row CSV suite with `cell`, whose provider returns `response`."""

    def write_files(check, cell, response):
        table = io.StringIO()
        csv.writer(table).writerows([["id", "cell"], ["case", cell]])
        project.write("cases.csv", table.getvalue().encode())
        project.write("app.py", f"def answer(request):\n    return {response!r}\n")
        project.write_suite(
            providers=["python:app.py:answer"], tests="file://cases.csv", defaults={"assert": check}
        )

    return write_files


@pytest.fixture
def grade_both_forms(project, write_suite):
    """Return a function that returns the outcomes of a check and its negation."""

    def run_both_forms(check, cell, response):
        write_suite([check, check | {"type": f"not-{check['type']}"}], cell, response)
        project.run()
        return [result["outcome"] for result in project.read_trials("case")[0]["checks"]]

    return run_both_forms


def get_expected_outcomes(matches):
    return ["pass", "fail"] if matches else ["fail", "pass"]


def make_tool_response(order):
    return {"output": "done", "tool_calls": [{"name": "refund", "arguments": {"order": order}}]}


@pytest.mark.parametrize(
    ("cell", "argument", "matches"),
    [
        ("17", 17, True),
        ("17", "17", True),
        ("17.0", 17, True),
        ("TRUE", True, True),
        ("['a', 'b']", ["a", "b"], True),
        ("17", 18, False),
        ("1", True, False),
        ("007", 7, False),
        ('["17"]', [17], False),
    ],
)
def test_cell_matches_a_tool_argument_of_any_type(cell, argument, matches, grade_both_forms):
    check = {"type": "tool-call", "value": "refund", "arguments": {"order": "{{ cell }}"}}
    assert grade_both_forms(check, cell, make_tool_response(argument)) == get_expected_outcomes(matches)


@pytest.mark.parametrize(
    ("check", "cell", "matches"),
    [
        (
            {"type": "tool-calls", "value": [{"name": "refund", "arguments": {"order": "{{ cell }}"}}]},
            "17",
            True,
        ),
        ({"type": "tool-call", "value": "refund", "arguments": "{{ cell }}"}, "{'order': 17}", True),
        ({"type": "tool-call", "value": "refund", "arguments": {"order": "17"}}, "17", False),
    ],
)
def test_only_table_cell_strings_are_untyped(check, cell, matches, grade_both_forms):
    assert grade_both_forms(check, cell, make_tool_response(17)) == get_expected_outcomes(matches)


def test_typed_var_preserves_type_and_matches_cell_identity(tmp_path, grade_output):
    builder = AssertionBuilder(tmp_path)
    entries = [
        ({"type": "tool-call", "value": "refund", "arguments": {"order": "{{ n }}"}}, SourceLocation("suite"))
    ]
    answer = Answer(text="", tool_calls=(ToolCall("refund", {"order": 17}),))
    typed_checks, typed_identities = builder.build(entries, {"n": "17"}, has_typed_vars=True)
    cell_checks, cell_identities = builder.build(entries, {"n": "17"}, has_typed_vars=False)
    assert [grade_output(answer, *checks).outcome for checks in (typed_checks, cell_checks)] == [
        "fail",
        "pass",
    ]
    assert typed_identities == cell_identities


@pytest.mark.parametrize(
    ("value", "cell", "output", "matches"),
    [
        ("{{ cell }}", '{"a": 1, "b": 2}', '{"b":2,"a":1}', True),
        ("{{ cell }}", "{'a': True, 'b': None}", '{"b": null, "a": true}', True),
        ("{{ cell }}", "['a', 'b']", "['a','b']", True),
        ("{{ cell }}", "[draft]", "[draft]", True),
        ("{{ cell }}", '{"a": 1}', '{"a": 2}', False),
        ("{{ cell }}", "(1, 2)", "[1, 2]", False),
        ({"total": "{{ cell }}"}, "17", '{"total": 17}', True),
    ],
)
def test_equals_compares_a_cell_as_data(value, cell, output, matches, grade_both_forms):
    assert grade_both_forms({"type": "equals", "value": value}, cell, output) == get_expected_outcomes(
        matches
    )


@pytest.mark.parametrize(
    "cell",
    [
        "['d1', '2']",
        "['d1' '2']",
        "('d1', 2)",
        "{'d1', '2'}",
        "{'d1': 1, 2: 3}",
        "[np.str_('d1'), np.int64(2)]",
        "array(['d1', '2'], dtype=object)",
    ],
)
def test_ranking_checks_read_python_literals(cell, make_assertion, grade_output):
    check = make_assertion("recall-at-k", value=cell)
    assert [grade_output(output, check).score for output in ('["d1", "2"]', '["d1"]')] == [1, 0.5]


@pytest.mark.parametrize("cell", ["[d1, d2]", "['d1', 'd2'", "['d1', ..., 'd9']", "{d1: 2}", "[]"])
def test_malformed_id_list_is_rejected(cell, project, write_suite):
    write_suite([{"type": "not-hit-at-k", "value": "{{ cell }}"}], cell, '["d1"]')
    assert "cases.csv:2" in project.run_expecting_input_error()


@pytest.mark.parametrize(
    ("expression", "cell", "matches"),
    [
        ("json.total == vars.cell", "17", True),
        ("json.total <= vars.cell", "9", False),
        ("output and (vars['cell'] > json.total + 1)", "20", True),
        ("vars.cell in json.ids", "2", True),
        ("json.total in vars.cell", "[170]", False),
        ("vars.cell in output", "17", True),
        ("json.code == vars.cell", "17", True),
    ],
)
def test_expression_compares_a_cell_by_value(expression, cell, matches, grade_both_forms):
    output = '{"total": 17, "ids": [1, 2], "code": "17"}'
    outcomes = grade_both_forms({"type": "expression", "value": expression}, cell, output)
    assert outcomes == get_expected_outcomes(matches)


def test_comparing_number_with_non_numeric_cell_is_an_error(grade_both_forms):
    assert grade_both_forms({"type": "expression", "value": "json < vars.cell"}, "n/a", "17") == ["error"] * 2


@pytest.mark.parametrize(
    ("check", "cell"),
    [
        ({"type": "icontains", "value": "{{ cell }}"}, " "),
        ({"type": "not-contains", "value": "{{ cell }}"}, "\u00a0"),
        ({"type": "contains", "value": "{{ cell }}"}, "\u200b"),
        ({"type": "contains-any", "value": ["x", "{{ cell }}"]}, "\t"),
        ({"type": "contains-any", "value": "{{ cell }}"}, '["x", " "]'),
        ({"type": "regex", "value": "{{ cell | regex_escape }}"}, " "),
        ({"type": "contains", "value": " "}, "x"),
    ],
)
def test_blank_expected_value_is_rejected(check, cell, project, write_suite):
    write_suite([check], cell, "any answer")
    assert "empty" in project.run_expecting_input_error()


def test_literal_whitespace_can_be_forbidden_or_required(project, write_suite):
    write_suite([{"type": "not-contains", "value": " "}, {"type": "contains", "value": "\n"}], "x", "a\nb")
    assert project.run().variant["passed"] == 1


def test_non_json_output_fails_equals_and_not_equals(grade_both_forms):
    check = {"type": "equals", "value": "{{ cell }}"}
    assert grade_both_forms(check, '{"a": 1}', "{'a': 1}") == ["fail", "fail"]
