import msgspec
import numpy as np
import pytest
from scipy.stats import bootstrap
from statsmodels.stats.proportion import proportion_confint

from errorbar import stats


def approximate_bounds(interval):
    return pytest.approx((interval.low, interval.high), abs=1e-6)


@pytest.mark.parametrize(
    ("passes", "trials", "expected"),
    [
        (46, 50, (0.811618, 0.968450)),
        (8, 10, (0.490162, 0.943318)),
        (80, 100, (0.711171, 0.866633)),
        (3, 5, (0.230724, 0.882379)),
        (1, 1, (0.206549, 1)),
        (3, 3, (0.438503, 1)),
        (7, 7, (0.645670, 1)),
        (0, 5, (0, 0.434482)),
    ],
)
def test_wilson_matches_reference_values(passes, trials, expected):
    assert approximate_bounds(stats.wilson(passes, trials)) == expected


@pytest.mark.parametrize(
    ("compute_interval", "method"), [(stats.wilson, "wilson"), (stats.clopper_pearson, "beta")]
)
@pytest.mark.parametrize("confidence", [0.8, 0.99])
def test_binomial_intervals_match_statsmodels(compute_interval, method, confidence):
    for passes in range(13):
        assert approximate_bounds(compute_interval(passes, 12, confidence)) == proportion_confint(
            passes, 12, 1 - confidence, method
        )


def test_wilson_bounds_are_exactly_zero_and_one_at_extreme_counts():
    assert all(stats.wilson(0, n).low == 0 and stats.wilson(n, n).high == 1 for n in range(1, 200))


def test_empty_input_gives_no_estimate_and_full_range_interval():
    for interval in (
        stats.wilson(0, 0),
        stats.clopper_pearson(0, 0),
        stats.beta_interval([]),
        stats.bootstrap_interval([]),
        stats.pass_rate([], []),
        stats.pass_rate([0, 0], [0, 0]),
        stats.clustered_interval([], []),
        stats.macro_f1([]),
    ):
        assert (interval.estimate, interval.low, interval.high) == (None, 0, 1)


def test_normal_half_width_matches_reference_values():
    assert [round(100 * stats.normal_half_width(0.7, n), 2) for n in (100, 400, 1000)] == [8.98, 4.49, 2.84]


def test_pass_rate_uses_beta_interval_with_repeats():
    rate = stats.pass_rate(np.repeat(range(5), [14, 12, 10, 4, 10]), 4)
    assert (rate.estimate, rate.method) == (pytest.approx(0.42), "Beta")
    assert approximate_bounds(rate) == (0.316874, 0.530278)


def test_pass_rate_uses_wilson_with_one_trial_per_case():
    assert stats.pass_rate([1, 1, 0, 0], [1, 1, 1, 0]) == stats.wilson(2, 3)


def test_pass_rate_weights_cases_equally():
    assert stats.pass_rate([100, 0, 0], [100, 1, 0]).estimate == 0.5


def test_repeats_do_not_increase_effective_case_count():
    assert stats.pass_rate([2] * 10, 2) == stats.pass_rate([200] * 10, 200)


def test_single_case_suite_uses_wilson_on_its_trials():
    rate = stats.pass_rate([8], [10])
    assert approximate_bounds(rate) == (0.490162, 0.943318)
    assert rate.method == "Wilson on one case's trials"


def test_single_graded_case_does_not_narrow_interval():
    assert stats.pass_rate([50, 0], [50, 0]).low < stats.pass_rate([50, 50], [50, 50]).low


@pytest.mark.parametrize("repeats", [1, 2, 50])
@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.9, 0.999])
def test_cases_needed_is_minimum_count_for_all_pass_run_to_meet_threshold(threshold, repeats):
    needed = stats.cases_needed(threshold, repeats)
    low = [stats.pass_rate([repeats] * n, repeats).low for n in (needed - 1, needed, needed + 1)]
    assert low[0] < threshold <= low[1] <= low[2]


def test_cases_needed_is_one_at_threshold_zero_and_none_at_threshold_one():
    assert (stats.cases_needed(0, 3), stats.cases_needed(1, 3)) == (1, None)


@pytest.mark.parametrize("levels", [4, 1000])
def test_bootstrap_matches_scipy(levels):
    values = np.random.default_rng(0).integers(0, levels + 1, 120) / levels
    expected = bootstrap([values], np.mean, method="percentile", random_state=1).confidence_interval
    actual = stats.bootstrap_interval(values, seed=3)
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.005)
    assert actual == stats.bootstrap_interval(values, seed=3)


def test_bootstrap_of_constant_values_falls_back_to_beta_interval():
    assert stats.bootstrap_interval([1] * 12) == stats.beta_interval([1] * 12)


def test_results_from_numpy_input_encode_as_json():
    x, n, values = np.int64(3), np.int64(5), np.array([0.1, 0.5, 0.7, 0.2])
    results = [
        *(method(x, n) for method in (stats.wilson, stats.clopper_pearson, stats.mcnemar)),
        *(method([x, 1], n) for method in (stats.pass_rate, stats.variance_components)),
        *(method([x], n, [1], n) for method in (stats.stratified_test, stats.difference_on_these_cases)),
        *(method(values) for method in (stats.beta_interval, stats.bootstrap_interval)),
        *(method(values) for method in (stats.sign_flip_test, stats.paired_bootstrap)),
        *(method(values, values / 2) for method in (stats.welch, stats.unpaired_difference)),
        *(method(values, "aabb") for method in (stats.clustered_interval, stats.clustered_difference)),
        stats.difference_on_new_cases(values),
        stats.score_difference_on_these_cases([values], [values / 2]),
        stats.newcombe(x, n, n, n),
        stats.pass_at_k(n, x, 2),
        stats.resolution(values[0], n),
        stats.repeats_needed(values[0], values[1]),
    ]
    assert len(msgspec.json.decode(msgspec.json.encode(results))) == len(results)


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: stats.wilson(6, 5), "passes <= trials"),
        (lambda: stats.wilson(0.5, 5), "integers"),
        (lambda: stats.wilson(1, 5, 95), "confidence"),
        (lambda: stats.pass_rate([1, 2], [3]), "one number per case"),
        (lambda: stats.pass_rate([4], [3]), "more passes than trials"),
        (lambda: stats.pass_rate([-1], [3]), "negative"),
        (lambda: stats.pass_rate([0.5], [3]), "integers"),
        (lambda: stats.beta_interval([0.5, 7]), "between 0 and 1"),
        (lambda: stats.beta_interval([0.5, float("nan")]), "between 0 and 1"),
        (lambda: stats.cases_needed(0.5, 0), "repeats"),
    ],
)
def test_invalid_arguments_raise_value_error(call, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        call()
