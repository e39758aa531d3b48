"""An ambiguous output fails a check, and an unambiguous one passes."""

import pytest


@pytest.mark.parametrize(
    ("output", "expected"),
    [("Sorry", "fail"), ('```json\n{"a": 1}\n```', "fail"), ('{"a": 1}', "fail"), ('{"a": 2}', "pass")],
)
def test_not_equals_with_a_mapping_requires_json(make_assertion, grade_output, output, expected):
    assert grade_output(output, make_assertion("not-equals", value={"a": 1})).outcome == expected


def test_not_equals_with_a_mapping_in_a_cell_requires_json(project):
    project.write("cases.csv", "id,cell\na,{'a': 1}\n")
    project.write("app.py", "def answer(request):\n    return 'Sorry'\n")
    check = {"type": "not-equals", "value": "{{ cell }}"}
    project.write_suite(
        providers=["python:app.py:answer"], tests="file://cases.csv", defaults={"assert": [check]}
    )
    project.run_cli("run")
    assert project.read_trials("a")[0]["outcome"] == "fail"


def test_not_equals_with_literal_text_accepts_other_text(make_assertion, grade_output):
    assert grade_output("Sorry", make_assertion("not-equals", value="[]")).outcome == "pass"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Answer: C or A would work", "fail"),
        ("Answer: C, A is also right", "fail"),
        ("Answer: C\nD is also correct.", "fail"),
        ("Answer: C\n\nHmm, on reflection it is D.", "fail"),
        ("Answer: C, D, and A is wrong", "fail"),
        ("Answer: C and D is too.", "fail"),
        ("The answer is C because B is too small.", "pass"),
        ("Answer: C. A, B and D are wrong.", "pass"),
        ("The answer is C, not B.", "pass"),
        ("Answer: C. I would bet on it.", "pass"),
    ],
)
def test_second_letter_fails_unless_explicitly_rejected(make_assertion, grade_output, output, expected):
    assert grade_output(output, make_assertion("label", value="C", labels=list("ABCD"))).outcome == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [("31 base 5", "fail"), ("31 (base 5)", "fail"), ("5x + y", "fail"), ("It is 5x faster.", "pass")],
)
def test_number_does_not_match_radix_or_coefficient(make_assertion, grade_output, output, expected):
    assert grade_output(output, make_assertion("number", value="5")).outcome == expected
