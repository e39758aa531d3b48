import pytest

from errorbar.checks import patterns


@pytest.mark.parametrize(
    ("kind", "settings", "text", "outcome"),
    [
        ("equals", {"value": "Paris"}, " Paris\n", "pass"),
        ("equals", {"value": "Paris"}, "Paris.", "fail"),
        ("equals", {"value": "Paris"}, "paris", "fail"),
        ("equals", {"value": "Straße", "ignore_case": True}, "STRASSE", "pass"),
        ("equals", {"value": "007"}, "7", "fail"),
        ("equals", {"value": "1.10"}, "1.1", "fail"),
        ("contains", {"value": "0"}, "10", "pass"),
        ("contains", {"value": "cafe"}, "cafe\u0301", "fail"),
        ("icontains", {"value": "ÉTÉ"}, "un e\u0301te\u0301", "pass"),
        ("not-contains", {"value": "\n"}, "one line", "pass"),
        ("starts-with", {"value": "Hi"}, "\n Hi there", "pass"),
        ("starts-with", {"value": "Hi "}, "High", "fail"),
        ("regex", {"value": "(?m)^b$"}, "a\r\nb\r\nc", "pass"),
        ("regex", {"value": r"^\p{Lu}"}, "Élan", "pass"),
        ("length", {"max": 0}, "a", "fail"),
        ("length", {"min": 0}, "a", "pass"),
        ("length", {"min": 4, "max": 4}, " cafe\u0301\n", "pass"),
        ("length", {"min": 3, "max": 3, "unit": "words"}, "a  b\nc", "pass"),
        ("length", {"min": 3, "max": 3, "unit": "lines"}, "a\r\n\r\nb\r\n", "pass"),
        ("length", {"min": 3, "unit": "words"}, "only two", "fail"),
    ],
)
def test_text_checks_return_expected_outcome(kind, settings, text, outcome, make_assertion, grade_output):
    assert grade_output(text, make_assertion(kind, **settings)).outcome == outcome


@pytest.mark.parametrize("kind", ["equals", "contains", "icontains", "starts-with", "regex"])
def test_unicode_composition_and_line_endings_are_normalized(kind, make_assertion, grade_output):
    composed, decomposed = "caf\u00e9\nbar", "cafe\u0301\r\nbar"
    assert grade_output(composed, make_assertion(kind, value=decomposed)).outcome == "pass"
    assert grade_output(decomposed, make_assertion(kind, value=composed)).outcome == "pass"


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("equals", {"value": " "}, "empty"),
        ("contains", {"value": ""}, "empty"),
        ("contains-all", {"value": []}, "empty"),
        ("icontains-any", {"value": ["a", ""]}, "empty"),
        ("starts-with", {"value": " "}, "empty"),
        ("regex", {"value": ""}, "empty"),
        ("regex", {"value": "(a"}, "not a regular expression"),
        ("length", {}, "`min`, `max`"),
        ("length", {"min": 2, "max": 1}, "above"),
    ],
)
def test_empty_or_invalid_settings_are_rejected(kind, settings, message, make_assertion):
    with pytest.raises(ValueError, match=message):
        make_assertion(kind, **settings)


def test_failure_reason_lists_only_missing_values(make_assertion, grade_output):
    assert (
        grade_output("a", make_assertion("contains-all", value=["a", "b"])).reason == "expected to find 'b'"
    )
    assert (
        grade_output("c", make_assertion("contains-any", value=["a", "b"])).reason
        == "expected to find one of 'a', 'b'"
    )


def test_failure_reason_shows_first_difference_of_long_strings(make_assertion, grade_output):
    reason = grade_output(
        "x" * 5000 + "cat" + "y" * 5000, make_assertion("equals", value="x" * 5000 + "dog")
    ).reason
    assert "xdog" in reason
    assert "xcat" in reason
    assert len(reason) < 200


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("regex", {"value": "(a|aa)+$"}),
        ("not-regex", {"value": "(a|aa)+$"}),
        ("number", {"value": "1", "pattern": "(a|aa)+$"}),
        ("is-json", {"schema": {"pattern": "(a|aa)+$"}}),
    ],
)
def test_regex_timeout_is_an_error(kind, settings, make_assertion, grade_output, monkeypatch):
    monkeypatch.setattr(patterns, "TIMEOUT_S", 0.01)
    graded = grade_output('"' + "a" * 60 + '!"', make_assertion(kind, **settings))
    assert graded.outcome == "error"
    assert "ran for over" in graded.reason
