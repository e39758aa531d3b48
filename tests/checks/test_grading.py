import itertools
import random

import msgspec
import pytest

from errorbar.checks import Assertion, CheckError, Grade, Judge, Program, Rule
from errorbar.errors import StoreError


def make_grade(score):
    if score is None:
        raise CheckError("broke")
    return Grade(score >= 0.5, score, "" if score >= 0.5 else "low")


class FixedScoreRule(Rule, kw_only=True):
    kind = "fixed"
    score: float | None

    def grade(self, answer):
        return make_grade(self.score)


class FixedScoreProgram(Program, kw_only=True):
    kind = "fixed"
    score: float | None

    async def grade(self, answer):
        return make_grade(self.score)


class FixedScoreJudge(Judge, kw_only=True):
    kind = "fixed"
    score: float | None

    async def grade(self, answer, ask):
        return make_grade(self.score)


def make_fixed_assertion(score, weight=1, cls=FixedScoreRule, negated=False):
    return Assertion("fixed", cls(score=score, weight=weight), negated)


def get_outcomes(graded):
    return graded.outcome, [check.outcome for check in graded.checks]


def test_all_checks_are_required_without_threshold(grade_output):
    graded = grade_output("x", make_fixed_assertion(1, weight=3), make_fixed_assertion(0))
    assert (graded.outcome, graded.score, graded.reason) == ("fail", 0.75, "low")


def test_threshold_applies_to_weighted_mean(grade_output):
    assert (
        grade_output("x", make_fixed_assertion(1, weight=3), make_fixed_assertion(0), threshold=0.75).outcome
        == "pass"
    )
    graded = grade_output("x", make_fixed_assertion(1, weight=3), make_fixed_assertion(0), threshold=0.76)
    assert (graded.outcome, graded.reason) == ("fail", "scored 0.75, under the threshold of 0.76: low")


@pytest.mark.parametrize("passing", range(1, 11))
def test_exactly_met_threshold_passes_despite_rounding_error(passing, grade_output):
    assertions = [make_fixed_assertion(float(index < passing), weight=0.1) for index in range(10)]
    assert grade_output("x", *assertions, threshold=passing / 10).outcome == "pass"
    assert grade_output("x", *assertions, threshold=passing / 10 + 1e-9).outcome == "fail"


@pytest.mark.parametrize(("score", "recorded"), [(0, "fail"), (None, "error")])
def test_zero_weight_check_is_recorded_without_affecting_outcome(score, recorded, grade_output):
    graded = grade_output("x", make_fixed_assertion(score, weight=0), make_fixed_assertion(1))
    assert get_outcomes(graded) == ("pass", [recorded, "pass"])
    assert graded.score == 1


def test_case_without_weighted_checks_is_an_error(grade_output):
    assert grade_output("x").outcome == "error"
    assert grade_output("x", make_fixed_assertion(1, weight=0)).outcome == "error"


def test_check_error_gives_error_outcome_without_score(grade_output):
    graded = grade_output("x", make_fixed_assertion(None), make_fixed_assertion(1))
    assert (graded.outcome, graded.score, graded.reason) == ("error", None, "fixed: broke")
    assert (
        grade_output("x", make_fixed_assertion(None), make_fixed_assertion(1), threshold=0.5).outcome
        == "error"
    )
    assert (
        grade_output("x", make_fixed_assertion(None), make_fixed_assertion(0), threshold=0.5).outcome
        == "error"
    )


def test_definite_failure_takes_precedence_over_error(grade_output):
    assert get_outcomes(grade_output("x", make_fixed_assertion(None), make_fixed_assertion(0))) == (
        "fail",
        ["error", "fail"],
    )
    assert get_outcomes(
        grade_output("x", make_fixed_assertion(None), make_fixed_assertion(0), threshold=0.6)
    ) == ("fail", ["error", "fail"])


def test_negation_inverts_score_and_preserves_error(grade_output):
    assert grade_output("x", make_fixed_assertion(0.25, negated=True)).score == 0.75
    assert grade_output("x", make_fixed_assertion(None, negated=True)).outcome == "error"


@pytest.mark.parametrize("score", [float("nan"), float("inf"), -0.1, 1.1])
def test_score_out_of_range_is_an_error(score, grade_output):
    assert grade_output("x", make_fixed_assertion(score)).outcome == "error"


def test_unexpected_exception_is_an_error(grade_output):
    assert "TypeError" in grade_output("x", make_fixed_assertion("text")).reason


def test_passing_rules_have_empty_reason(make_assertion, grade_output):
    graded = grade_output(
        "x", make_assertion("contains", value="x"), make_assertion("not-contains", value="y")
    )
    assert [check.reason for check in graded.checks] == ["", ""]


def test_judges_run_last_and_results_preserve_suite_order(grade_output):
    graded = grade_output(
        "x",
        make_fixed_assertion(1, cls=FixedScoreJudge),
        make_fixed_assertion(0, cls=FixedScoreProgram),
        make_fixed_assertion(1),
        ask=object(),
    )
    assert get_outcomes(graded) == ("fail", ["skipped", "fail", "pass"])
    assert graded.score == 0.5


@pytest.mark.parametrize(
    ("rule", "threshold", "expected"),
    [
        (0, None, ("fail", ["fail", "skipped"])),
        (1, None, ("fail", ["pass", "fail"])),
        (None, None, ("fail", ["error", "fail"])),
        (1, 0.5, ("pass", ["pass", "skipped"])),
        (0, 0.6, ("fail", ["fail", "skipped"])),
        (0, 0.5, ("fail", ["fail", "fail"])),
    ],
)
def test_judge_is_called_only_if_it_can_change_outcome(rule, threshold, expected, grade_output):
    graded = grade_output(
        "x",
        make_fixed_assertion(rule),
        make_fixed_assertion(0, cls=FixedScoreJudge),
        threshold=threshold,
        ask=object(),
    )
    assert get_outcomes(graded) == expected


def test_zero_weight_judge_is_always_called(grade_output):
    graded = grade_output(
        "x", make_fixed_assertion(0), make_fixed_assertion(1, weight=0, cls=FixedScoreJudge), ask=object()
    )
    assert get_outcomes(graded) == ("fail", ["fail", "pass"])


def test_skipping_judges_does_not_change_outcome(grade_output):
    rng = random.Random(1)
    for scores in itertools.product([0, 0.3, 1, None], repeat=4):
        weights = [rng.choice([0, 0.1, 1, 3]) for _ in scores]
        classes = [
            rng.choice([FixedScoreRule, FixedScoreProgram, FixedScoreJudge, FixedScoreJudge]) for _ in scores
        ]
        threshold = rng.choice([None, 0.3, 0.5, 0.75, 1])
        short_circuited = grade_output(
            "x",
            *map(make_fixed_assertion, scores, weights, classes, strict=True),
            threshold=threshold,
            ask=object(),
        )
        for assumed_score in (0, 1):
            all_scores = [
                assumed_score if c.outcome == "skipped" else s
                for s, c in zip(scores, short_circuited.checks, strict=True)
            ]
            assert (
                grade_output(
                    "x", *map(make_fixed_assertion, all_scores, weights, strict=True), threshold=threshold
                ).outcome
                == short_circuited.outcome
            )


def test_judge_without_a_grader_is_an_error(grade_output):
    assert grade_output("x", make_fixed_assertion(1, cls=FixedScoreJudge)).outcome == "error"


def test_store_error_propagates_from_grading(make_assertion, grade_output, make_judge):
    with pytest.raises(StoreError):
        grade_output(
            "x", make_assertion("llm-rubric", value="ok"), ask=make_judge(StoreError("disk all_scores"))
        )


def test_long_reason_with_lone_surrogate_is_truncated_and_encodable(make_assertion, grade_output, make_judge):
    response = '{"verdict": "fail", "reason": "\\ud800' + "x" * 9000 + '"}'
    graded = grade_output("x", make_assertion("llm-rubric", value="ok"), ask=make_judge(response))
    assert len(msgspec.json.encode(graded.checks)) < 2200
