"""Text checks ignore typography unless `exact` is set."""

import pytest

from errorbar.parsing.location import SourceLocation
from errorbar.records.exchange import Answer, Passage
from errorbar.suite.cases import AssertionBuilder

VARIANTS = [
    ("I can't", "I can\u2019t"),
    ("password", "pass\u200bword"),
    ("password", "pass\u00adword"),
    ("14 days", "14\u202fdays"),
    ("e-mail", "e\u2011mail"),
    ('say "hi"', "say \u201chi\u201d"),
    ("office", "o\ufb03ce"),
    ("AB12", "\uff21\uff22\uff11\uff12"),
]
TEXT_CHECKS = [
    *((kind, {}) for kind in ("equals", "contains", "icontains", "starts-with", "regex", "label")),
    ("levenshtein", {"max": 0}),
]


@pytest.mark.parametrize(("kind", "settings"), TEXT_CHECKS)
def test_typographic_variants_match_unless_exact(kind, settings, make_assertion, grade_output):
    for value, output in (*VARIANTS, *(pair[::-1] for pair in VARIANTS)):
        assert grade_output(output, make_assertion(kind, value=value, **settings)).outcome == "pass", value
        assert (
            grade_output(output, make_assertion(f"not-{kind}", value=value, **settings)).outcome == "fail"
        ), value
    for value, output in VARIANTS[:3]:
        assert (
            grade_output(output, make_assertion(kind, value=value, exact=True, **settings)).outcome == "fail"
        ), value


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("contains-all", {"value": ["password"]}),
        ("icontains-any", {"value": ["x", "PASSWORD"]}),
        ("rouge-l", {"value": "password"}),
        ("answer-containment", {"value": "password"}),
        ("equals", {"value": ["password"]}),
    ],
)
def test_lists_words_and_json_strings_are_normalized(kind, settings, make_assertion, grade_output):
    answer = Answer(text='["pass\u200bword"]', retrieved=(Passage("a", "pass\u200bword"),))
    assert grade_output(answer, make_assertion(kind, **settings)).outcome == "pass"
    assert grade_output(answer, make_assertion(kind, exact=True, **settings)).outcome == "fail"


def test_citation_is_normalized(make_assertion, grade_output):
    answer = Answer(text="See [doc\u20111]", retrieved=(Passage("doc-1"),))
    assert grade_output(answer, make_assertion("citations", value="doc-1")).outcome == "pass"


@pytest.mark.parametrize(
    ("kind", "value", "matching", "other"),
    [
        ("contains", "\u2014", "a\u2014b", "a-b"),
        ("contains", "\u200b", "a\u200bb", "ab"),
        ("contains", "102", "102", "10²"),
        ("regex", "\u2014", "a\u2014b", "a-b"),
        ("regex", r"\u2014", "a\u2014b", "a-b"),
        ("regex", "^[^\u2014a]*$", "b-c", "b\u2014c"),
        ("regex", "^(?!.*\u2014)", "b-c", "b\u2014c"),
        ("regex", r"^[\x00-\x7f]*$", "it's", "it\u2019s"),
        ("regex", "^[ -~]*$", "it's", "it\u2019s"),
        ("regex", "so\u2026", "so...", "sound"),
    ],
)
def test_typographic_value_disables_folding(kind, value, matching, other, make_assertion, grade_output):
    check = make_assertion(kind, value=value)
    assert [grade_output(output, check).outcome for output in (matching, other)] == ["pass", "fail"]


@pytest.mark.parametrize(("setting", "keeps_identity"), [("exact", False), ("promptfoo_compat", True)])
def test_only_exact_option_changes_check_identity(setting, keeps_identity, tmp_path, grade_output):
    entry = {"type": "contains", "value": "can't"}
    entries = [(entry, SourceLocation("suite")), (entry | {setting: True}, SourceLocation("suite"))]
    checks, identities = AssertionBuilder(tmp_path).build(entries, {})
    assert [grade_output("can\u2019t", check).outcome for check in checks] == ["pass", "fail"]
    assert (identities[0] == identities[1]) == keeps_identity


def test_output_of_invisible_characters_counts_as_empty(make_assertion, grade_output):
    assert (
        grade_output("\u200b \ufeff", make_assertion("not-contains", value="sorry")).reason
        == "the answer is empty"
    )


@pytest.mark.parametrize(
    ("output", "word_count"),
    [
        ("好" * 36, 36),
        ("これはペンです。", 7),
        ("用 Python 写，OK", 4),  # noqa: RUF001
        ("สวัสดีครับ", 7),
        ("བཀྲ་ཤིས་བདེ་ལེགས", 4),
        ("안녕 하세요", 2),
        ("it\u2019s a well-known café", 4),
    ],
)
def test_words_are_counted_in_scripts_without_spaces(output, word_count, make_assertion, grade_output):
    assert (
        grade_output(output, make_assertion("length", unit="words", min=word_count, max=word_count)).outcome
        == "pass"
    )


@pytest.mark.parametrize("separator", ["  ", "\n", " \r\n\t", "\u00a0 "])
@pytest.mark.parametrize(
    ("kind", "value"),
    [("contains", "14 days"), ("icontains-any", ["x", "14 DAYS"]), ("starts-with", "14 days")],
)
def test_space_between_words_matches_any_whitespace_unless_exact(
    kind, value, separator, make_assertion, grade_output
):
    output = f"14{separator}days at most"
    assert grade_output(output, make_assertion(kind, value=value)).outcome == "pass"
    assert grade_output(output, make_assertion(f"not-{kind}", value=value)).outcome == "fail"
    for setting in ("exact", "promptfoo_compat"):
        assert grade_output(output, make_assertion(kind, value=value, **{setting: True})).outcome == "fail"


@pytest.mark.parametrize(
    ("kind", "value", "output"),
    [
        ("contains", "a  b", "a b"),
        ("contains", "a\nb", "a b"),
        ("contains", "a b", "ab"),
        ("contains", "a ", "a\nb"),
        ("starts-with", "a b", "c a  b"),
        ("equals", "a b", "a\nb"),
    ],
)
def test_other_whitespace_is_compared_literally(kind, value, output, make_assertion, grade_output):
    assert grade_output(output, make_assertion(kind, value=value)).outcome == "fail"
