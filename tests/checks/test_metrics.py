import pytest

from errorbar.checks import NO_LABEL
from errorbar.records.exchange import Answer, Passage, Usage

GAINS = {"a": 3, "b": 2, "c": 1, "d": 0, "e": 2}


def make_ranked_answer(ids, text=""):
    return Answer(text=text, retrieved=tuple(Passage(name) for name in ids))


# The expected scores for English come from rouge-score.
@pytest.mark.parametrize(
    ("value", "text", "score"),
    [
        (
            "The quick brown fox jumps over the lazy dog",
            "The quick brown dog jumps on the log.",
            0.5882352941176471,
        ),
        (
            "It's 3.5 km, isn't it? Well-known snake_case.",
            "it is 3,5 KM; well known snake case",
            0.761904761904762,
        ),
        ("Кошка спит", "кошка ест", 0.5),
        ("我喜欢猫", "我喜欢狗", 0.75),
        ("नमस्ते दुनिया", "नमस्ते दोस्त", 0.5),
        ("a", "?", 0),
    ],
)
def test_rouge_l_scores_latin_and_non_latin_scripts(value, text, score, make_assertion, grade_output):
    assert grade_output(text, make_assertion("rouge-l", value=value)).score == pytest.approx(score)


def test_levenshtein_is_binary_with_max_and_continuous_otherwise(make_assertion, grade_output):
    assert [
        grade_output("kitten", make_assertion("levenshtein", value="sitting", max=n)).score for n in (2, 3)
    ] == [0, 1]
    assert grade_output("kitten", make_assertion("levenshtein", value="sitting")).score == pytest.approx(
        4 / 7
    )


# The expected scores come from pytrec_eval.
@pytest.mark.parametrize(
    ("kind", "k", "score"),
    [
        ("hit-at-k", 1, 0),
        ("hit-at-k", 3, 1),
        ("recall-at-k", 3, 0.25),
        ("recall-at-k", 5, 0.75),
        ("mrr", None, 0.5),
        ("ndcg-at-k", 3, 0.23981246656813146),
        ("ndcg-at-k", None, 0.516596110223483),
    ],
)
def test_ranking_metrics_match_trec_eval(kind, k, score, make_assertion, grade_output):
    for answer in (make_ranked_answer("dbxac"), '["d", "b", {"id": "x"}, "a", "c"]'):
        assert grade_output(answer, make_assertion(kind, value=GAINS, k=k)).score == pytest.approx(score)


def test_duplicate_id_occupies_rank_with_zero_gain(make_assertion, grade_output):
    assert (
        grade_output(make_ranked_answer("aab"), make_assertion("recall-at-k", value='["a", "b"]', k=2)).score
        == 0.5
    )


def test_empty_retrieval_fails(make_assertion, grade_output):
    assert (
        grade_output(make_ranked_answer("", "x"), make_assertion("mrr", value="a", threshold=0)).outcome
        == "fail"
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mrr", {"value": "a"}),
        ("answer-containment", {"value": "a"}),
        ("citations", {}),
        ("cost", {"max": 1}),
        ("latency", {"max_ms": 1}),
        ("tokens", {"max": 9}),
        ("score", {"key": "s", "max": 1}),
        ("score", {"key": "nan", "max": 1}),
        ("expression", {"value": "cost_usd < 1"}),
        ("expression", {"value": "usage.output_tokens < 1"}),
        ("expression", {"value": "scores.s < 1"}),
    ],
)
def test_missing_metric_is_an_error_for_check_and_negation(kind, settings, make_assertion, grade_output):
    answer = Answer(text="x", usage=Usage(input_tokens=1), scores={"nan": float("nan")})
    assert {
        grade_output(answer, make_assertion(prefix + kind, **settings)).outcome for prefix in ("", "not-")
    } == {"error"}


@pytest.mark.parametrize(
    ("text", "outcome"), [("in 8\nDays.", "pass"), ("128 days", "fail"), ("1.8 days", "fail")]
)
def test_answer_containment_matches_on_word_boundaries(text, outcome, make_assertion, grade_output):
    answer = Answer(text="", retrieved=(Passage(text=text), Passage(text="8 days")))
    assert grade_output(answer, make_assertion("answer-containment", value="8 days", k=1)).outcome == outcome


@pytest.mark.parametrize(
    ("text", "settings", "outcome"),
    [
        ("so [a, b], see [this](url)", {"min": 2}, "pass"),
        ("[a] [z]", {}, "fail"),
        ("none", {}, "fail"),
        ("[a] [a]", {"min": 2}, "fail"),
        ("[a]", {"value": "b"}, "fail"),
        ("[2]", {"by": "rank", "value": "b"}, "pass"),
        ("(see a)", {"pattern": r"see (\w)"}, "pass"),
    ],
)
def test_citations_must_reference_retrieved_passages(text, settings, outcome, make_assertion, grade_output):
    assert (
        grade_output(make_ranked_answer("ab", text), make_assertion("citations", **settings)).outcome
        == outcome
    )


@pytest.mark.parametrize(
    ("text", "predicted"), [("**spam**.", "Spam"), ("HAM", "Ham"), ("not spam", NO_LABEL), ("", NO_LABEL)]
)
def test_label_reports_predicted_class_for_every_answer(text, predicted, make_assertion, grade_output):
    graded = grade_output(
        text,
        make_assertion("not-label", value="x"),
        make_assertion("label", value="spam", labels=["Spam", "Ham"]),
    )
    assert (graded.labels, graded.outcome == "pass") == (("Spam", predicted), predicted == "Spam")


def test_ordinal_gives_partial_credit_for_adjacent_level(make_assertion, grade_output):
    check = make_assertion("ordinal", value="a", scale=["a", "b", "c"], tolerance=1)
    graded = [grade_output(text, check) for text in "bcz"]
    assert [(g.outcome, g.score) for g in graded] == [("pass", 0.5), ("fail", 0), ("fail", 0)]
