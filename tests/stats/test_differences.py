import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import bootstrap, permutation_test, ttest_ind
from statsmodels.stats.proportion import confint_proportions_2indep

from errorbar import stats

examples = settings(derandomize=True, deadline=None, database=None, max_examples=60)
confidences = st.sampled_from([0.8, 0.95, 0.99])
scores = st.integers(0, 20).map(lambda score: score / 20)
outcomes = st.integers(1, 10).flatmap(lambda trials: st.tuples(st.integers(0, trials), st.just(trials)))


def approximate_bounds(result):
    return pytest.approx((result.low, result.high), abs=1e-6)


def assert_consistent(result, confidence=0.95):
    assert -1 <= result.low <= result.estimate <= result.high <= 1
    assert result.low < result.high
    assert 0 <= result.p_value <= 1
    assert (result.low > 0 or result.high < 0) == (result.p_value <= 1 - confidence)


def test_difference_on_these_cases_matches_reference_value():
    result = stats.difference_on_these_cases([5, 5, 4, 3, 1], 5, [5, 2, 3, 1, 1], 5)
    assert result.estimate == pytest.approx(-0.24)
    assert approximate_bounds(result) == (-0.474495, 0.033376)


def test_difference_on_new_cases_matches_reference_value():
    result = stats.difference_on_new_cases([-1] * 12 + [1] * 3 + [0] * 35)
    assert approximate_bounds(result) == (-0.331201, -0.015501)
    assert result.p_value == pytest.approx(0.030435, abs=1e-6)


@examples
@given(st.lists(st.tuples(outcomes, outcomes), min_size=1, max_size=12), confidences)
def test_interval_on_these_cases_excludes_zero_exactly_when_the_test_rejects(cases, confidence):
    table = np.reshape(cases, (-1, 4)).T
    result = stats.difference_on_these_cases(*table, confidence)
    assert_consistent(result, confidence)
    assert result.p_value == stats.stratified_test(*table).p_value
    swapped = stats.difference_on_these_cases(*table[[2, 3, 0, 1]], confidence)
    assert approximate_bounds(swapped) == (-result.high, -result.low)


@pytest.mark.parametrize(("base_trials", "head_trials"), [(1, 1), (10, 1), (1, 3), (2, 2), (5, 5)])
def test_interval_and_test_agree_on_each_side_of_the_threshold(base_trials, head_trials):
    for cases in (1, 6, 200):
        for broken in range(min(cases, 8) + 1):
            head = np.where(np.arange(cases) < broken, 0, head_trials)
            assert_consistent(
                stats.difference_on_these_cases([base_trials] * cases, base_trials, head, head_trials)
            )


def test_p_value_equal_to_alpha_excludes_zero():
    table = [1] * 5, 1, [0] * 5, 1
    result = stats.difference_on_these_cases(*table, confidence=1 - 1 / 16)
    assert_consistent(result, 1 - 1 / 16)


def test_offsetting_changes_give_estimate_of_exactly_zero():
    result = stats.difference_on_these_cases([1, 2, 3], 10, [2, 4, 0], 10)
    assert (result.estimate, result.p_value) == (0, 1)


@examples
@given(
    st.lists(st.tuples(*[st.lists(scores, min_size=1, max_size=4)] * 2), min_size=1, max_size=8), confidences
)
def test_score_interval_excludes_zero_exactly_when_the_test_rejects(cases, confidence):
    base, head = zip(*cases, strict=True)
    result = stats.score_difference_on_these_cases(base, head, confidence, resamples=999)
    assert_consistent(result, confidence)
    assert result.p_value == stats.permutation_test(base, head, resamples=999).p_value


def test_small_consistent_score_drop_is_significant():
    result = stats.score_difference_on_these_cases([[0.8, 0.8]] * 10, [[0.79, 0.79]] * 10)
    assert result.low < -0.01 < result.high < 0


def test_binary_scores_give_same_interval_as_pass_counts():
    by_score = stats.score_difference_on_these_cases([[1, 1, 0], [1, 1]], [[0, 1], [0, 0, 1]])
    by_count = stats.difference_on_these_cases([2, 2], [3, 2], [1, 1], [2, 3])
    assert approximate_bounds(by_score) == (by_count.low, by_count.high)


@examples
@given(st.lists(st.tuples(scores, scores, st.integers(0, 4)), min_size=1, max_size=20), confidences)
def test_sampling_intervals_are_consistent_with_their_p_values(cases, confidence):
    base, head, clusters = np.transpose(cases)
    for result in (
        stats.difference_on_new_cases(head - base, confidence),
        stats.sign_flip_test(head - base, confidence, resamples=999),
        stats.paired_bootstrap(head - base, confidence, resamples=999),
        stats.clustered_difference(head - base, clusters, confidence),
        stats.unpaired_difference(base, head, confidence),
        stats.unpaired_difference(base.round(), head.round(), confidence),
        stats.welch(base, head, confidence),
    ):
        assert_consistent(result, confidence)


@pytest.mark.parametrize("shift", [0, -0.1, -1])
@pytest.mark.parametrize(
    "method", [stats.difference_on_new_cases, stats.sign_flip_test, stats.paired_bootstrap]
)
def test_constant_differences_give_nonzero_interval_width(method, shift):
    result = method([shift] * 12)
    assert_consistent(result)
    assert result.high - result.low > 0.1


def test_sign_flip_matches_scipy():
    differences = np.array([-0.3, -0.1, 0, 0.1, -0.25, -0.05, -0.4, 0.02, -0.2, -0.1])
    expected = permutation_test([differences], np.mean, permutation_type="samples").pvalue
    assert stats.sign_flip_test(differences).p_value == pytest.approx(expected)


def test_sign_flip_interval_contains_non_rejected_shifts():
    differences = np.random.default_rng(0).normal(0, 0.1, 40)
    low = stats.sign_flip_test(differences).low
    inside, outside = (stats.sign_flip_test(differences - low + step).p_value for step in (-1e-9, 1e-9))
    assert outside <= 0.05 < inside


def test_paired_bootstrap_matches_scipy():
    differences = np.random.default_rng(0).normal(0.02, 0.1, 60)
    expected = bootstrap([differences], np.mean, method="percentile", random_state=1).confidence_interval
    actual = stats.paired_bootstrap(differences)
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("table", [(48, 80, 56, 70), (0, 10, 0, 20), (10, 10, 3, 9)])
def test_newcombe_matches_statsmodels(table):
    a, n, b, m = table
    assert approximate_bounds(stats.newcombe(*table)) == confint_proportions_2indep(
        b, m, a, n, method="newcomb"
    )
    default = stats.unpaired_difference(np.arange(n) < a, np.arange(m) < b)
    assert (default == stats.newcombe(*table)) == (min(a, n - a, b, m - b) > 1)


def test_newcombe_p_value_is_alpha_at_which_bound_equals_zero():
    p_value = stats.newcombe(48, 80, 56, 70).p_value
    assert confint_proportions_2indep(56, 70, 48, 80, method="newcomb", alpha=p_value)[0] == pytest.approx(
        0, abs=1e-8
    )


def test_welch_matches_scipy():
    rng = np.random.default_rng(0)
    base, head = rng.beta(5, 3, 12), rng.beta(2, 2, 30)
    actual, expected = stats.welch(base, head), ttest_ind(head, base, equal_var=False)
    assert approximate_bounds(actual) == tuple(expected.confidence_interval())
    assert actual.p_value == pytest.approx(expected.pvalue)


def test_welch_reports_fallback_method_for_zero_variance():
    result = stats.welch([0.7] * 5, [0.7] * 5)
    assert (result.method, result.p_value) == ("unpaired Beta", 1)
    assert result.low < -0.1


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.difference_on_these_cases([1, 0], [1, 0], [0, 1], [0, 1]),
        lambda: stats.score_difference_on_these_cases([[0.5]], [[]]),
        lambda: stats.difference_on_new_cases([]),
        lambda: stats.unpaired_difference([], [1]),
    ],
)
def test_difference_functions_reject_empty_input(call):
    with pytest.raises(ValueError, match=r"no case has trials|(differences|base values) must not be empty"):
        call()
