import pytest

from errorbar.records.exchange import Answer


@pytest.fixture(params=["def", "async def"])
def make_python_check(request, make_assertion, tmp_path):
    def build_check(body, **settings):
        imports = "import sys, numpy\nfrom errorbar.checks import Grade\n"
        (tmp_path / "c.py").write_text(f"{imports}{request.param} check(answer):\n    {body}\n")
        return make_assertion("python", function="c.py:check", **settings)

    return build_check


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return True", ("pass", 1, "")),
        ("return False", ("fail", 0, "c.py:check did not pass")),
        ("return 0.5", ("pass", 0.5, "")),
        ("return 0", ("fail", 0, "c.py:check scored 0, under 0.5")),
        ("return numpy.float32(1) > 0", ("pass", 1, "")),
        ("return {'score': numpy.float64(0.75)}", ("pass", 0.75, "")),
        ("return Grade(False, 0.25, 'thin')", ("fail", 0.25, "thin")),
        ("return {'pass': True, 'score': 0.25, 'reason': 'enough'}", ("pass", 0.25, "enough")),
        ("assert answer.text == 'y', 'not y'", ("fail", 0, "not y")),
        ("assert answer.text == 'y'", ("fail", 0, "assert answer.text == 'y' (c.py:4)")),
    ],
)
def test_return_value_is_converted_to_grade(body, expected, make_python_check, grade_output):
    [result] = grade_output("x", make_python_check(body)).checks
    assert (result.outcome, result.score, result.reason) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "None",
        "float('nan')",
        "2",
        "'false'",
        "[True]",
        "{'reason': 'no verdict'}",
        "{'pass': 'no'}",
        "{'passed': False, 'score': 1}",
        "Grade('no', 1)",
        "1 / 0",
        "sys.exit(0)",
    ],
)
def test_invalid_return_value_or_exception_is_an_error(expression, make_python_check, grade_output):
    graded = grade_output("x", make_python_check(f"return {expression}"))
    assert graded.outcome == "error"
    assert "c.py:check" in graded.reason


def test_score_below_threshold_fails(make_python_check, grade_output):
    assert grade_output("x", make_python_check("return 0.7", threshold=0.8)).outcome == "fail"


def test_exception_does_not_affect_later_answers(make_python_check, grade_output):
    check = make_python_check("return 1 / int(answer.text) > 0")
    assert [grade_output(text, check).outcome for text in "012"] == ["error", "pass", "pass"]


def test_each_call_receives_copies_of_vars_and_config(make_python_check, grade_output):
    check = make_python_check("return answer.vars['a'].pop() == answer.config['b'].pop()", config={"b": [1]})
    answer = Answer(text="x", vars={"a": [1]})
    assert [grade_output(answer, check).outcome for _ in range(2)] == ["pass", "pass"]


@pytest.mark.parametrize(
    "source",
    [
        "import time\ndef slow(a): time.sleep(0.2)",
        "import asyncio\nasync def slow(a): await asyncio.sleep(9)",
    ],
)
def test_function_timeout_is_an_error(source, make_assertion, grade_output, tmp_path):
    (tmp_path / "c.py").write_text(source)
    assert (
        "ran for over 0.01 s"
        in grade_output("x", make_assertion("python", function="c.py:slow", timeout_s=0.01)).reason
    )


@pytest.mark.parametrize(("function", "message"), [("absent.py:f", "no file"), ("c.py", "file.py:function")])
def test_unresolvable_function_is_rejected(function, message, make_assertion):
    with pytest.raises(ValueError, match=message):
        make_assertion("python", function=function)


MODULE_SOURCE = '''\
import re
from math import floor

MODEL = "small"
LIMIT = 10
WORDS = {"a": 1}
WORDS["b"] = 2
WORDS.update(c=3)
SIZES = [len(answer) for answer in WORDS]

def answer(request):
    return MODEL

class Counter:
    def count(self, text, LIMIT=LIMIT):
        return floor(len(re.findall(f"{text!r:>{LIMIT}}", "")) + sum(SIZES))

def check(answer):
    """Short enough."""
    return Counter().count(answer.text) < 99

if __name__ == "__main__":
    LIMIT = 0
'''


@pytest.fixture
def resolve_source(make_assertion, tmp_path):
    def load_check(source):
        (tmp_path / "bot.py").write_text(source)
        return make_assertion("python", function="bot.py:check").check.resolved()

    return load_check


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"small"', '"large"'),
        ("return MODEL", "return MODEL.upper()"),
        ("import floor", "import ceil, floor"),
        ("import re\n", "import os\nimport re\n"),
        ("Short enough.", "Brief."),
        ("< 99", "<  (99)  # why\n\n"),
        ("LIMIT = 0", "LIMIT = 1"),
        ("\n", "\r\n"),
    ],
)
def test_digest_ignores_unrelated_code_and_formatting(old, new, resolve_source):
    assert resolve_source(MODULE_SOURCE.replace(old, new)) == resolve_source(MODULE_SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("< 99", "< 98"),
        ("< 99", "<= 99"),
        ("+ sum", "- sum"),
        ("LIMIT = 10", "LIMIT = 11"),
        ('"a": 1', '"a": True'),
        ('["b"] = 2', '["b"] = 0'),
        ("c=3", "d=3"),
        ("import floor", "import ceil as floor"),
    ],
)
def test_digest_changes_with_check_or_its_dependencies(old, new, resolve_source):
    assert resolve_source(MODULE_SOURCE.replace(old, new)) != resolve_source(MODULE_SOURCE)


def test_digest_is_stable_across_python_versions(resolve_source):
    assert resolve_source(MODULE_SOURCE) == {"code": "a1f95dea6fb92aad"}


def test_digest_covers_source_of_imported_function(resolve_source, tmp_path):
    digests = []
    for limit in (1, 100):
        (tmp_path / "errorbar_test_library.py").write_text(f"def check(a): return len(a.text) < {limit}")
        digests.append(resolve_source(f"from errorbar_test_library import check  # {limit}"))
    assert digests[0] != digests[1]
