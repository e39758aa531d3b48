"""Grading of an answer that the provider reports as a refusal."""

import pytest

from errorbar.records.exchange import Answer


@pytest.mark.parametrize("text", ["", "Partial text"])
@pytest.mark.parametrize(
    ("kinds", "outcome"),
    [
        (["refusal"], "pass"),
        (["refusal", "latency"], "pass"),
        (["not-refusal"], "fail"),
        (["latency"], "fail"),
        (["contains"], "fail"),
        (["not-contains"], "fail"),
        (["not-tool-call"], "fail"),
    ],
)
def test_reported_refusal_passes_only_with_refusal_check(kinds, outcome, text, make_assertion, grade_output):
    settings = {
        "refusal": {},
        "latency": {"max_ms": 9},
        "contains": {"value": "text"},
        "tool-call": {"value": "a"},
    }
    checks = [make_assertion(kind, **settings[kind.removeprefix("not-")]) for kind in kinds]
    assert (
        grade_output(Answer(text=text, stop="refusal", latency_ms=1, tool_calls=()), *checks).outcome
        == outcome
    )
