import random

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from errorbar.checks.tools import find_first_unmatched
from errorbar.records.exchange import Answer, ToolCall

TOOL_CALL_ANSWER = Answer(
    text="",
    tool_calls=(
        ToolCall("a", {"n": 1, "to": {"x": 1, "y": 2}}),
        ToolCall("b", '{"n": '),
        ToolCall("a", {"n": 2}),
    ),
)


@pytest.mark.parametrize(
    ("kind", "settings", "plain", "negated"),
    [
        ("tool-call", {"value": "a", "count": 2}, "pass", "fail"),
        ("tool-call", {"value": "a", "max": 0}, "fail", "pass"),
        ("tool-call", {"value": "a", "arguments": {"to": {"x": 1.0}}}, "pass", "fail"),
        ("tool-call", {"value": "a", "arguments": {"n": True}}, "fail", "pass"),
        ("tool-call", {"value": "a", "arguments": {"n": 1}, "exact": True}, "fail", "pass"),
        ("tool-call", {"value": "b", "arguments": {"n": 1}}, "fail", "fail"),
        ("tool-calls", {"value": [{"name": "b", "arguments": {}}]}, "fail", "fail"),
        ("tool-calls", {"value": ["a", {"name": "a", "arguments": {"n": 1}}]}, "pass", "fail"),
        ("tool-calls", {"value": ["a", "a", "a"]}, "fail", "pass"),
        ("tool-calls", {"value": ["b", "a"], "order": "in-order"}, "pass", "fail"),
        ("tool-calls", {"value": ["a", "a", "b"], "order": "in-order"}, "fail", "pass"),
        ("tool-calls", {"value": ["a", "b"], "order": "exact"}, "fail", "pass"),
        ("tool-calls", {"value": ["a", "b", "a"], "order": "exact"}, "pass", "fail"),
        ("only-tools", {"value": ["a"]}, "fail", "pass"),
        ("expression", {"value": "tool_calls | length == 3"}, "pass", "fail"),
        ("expression", {"value": "'x' in output"}, "fail", "fail"),
        ("contains", {"value": "x"}, "fail", "fail"),
        ("refusal", {}, "fail", "fail"),
    ],
)
def test_answer_with_only_tool_calls_is_graded(kind, settings, plain, negated, make_assertion, grade_output):
    assert [
        grade_output(TOOL_CALL_ANSWER, make_assertion(prefix + kind, **settings)).outcome
        for prefix in ("", "not-")
    ] == [
        plain,
        negated,
    ]


def test_call_matching_agrees_with_scipy_assignment():
    rng = random.Random(0)
    for _ in range(500):
        table = np.array([[rng.random() < 0.35 for _ in range(6)] for _ in range(5)])
        complete = table[linear_sum_assignment(table, maximize=True)].all()
        assert (find_first_unmatched([np.flatnonzero(row).tolist() for row in table]) is None) == complete
