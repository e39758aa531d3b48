"""Seeded tests of coverage and false positive rates. benchmarks/coverage.py measures more scenarios."""

import numpy as np
import pytest

from errorbar import stats

RATES = [0.02, 0.5, 0.9, 0.98]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_coverage(truth, intervals):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


def draw_case_rates(rng, rate, shape):
    return rng.beta(rate, 1 - rate, shape)


@pytest.mark.parametrize("rate", RATES)
def test_pass_rate_coverage_with_ten_cases(rng, rate):
    runs = rng.binomial(5, draw_case_rates(rng, rate, (1000, 10)))
    assert compute_coverage(rate, (stats.pass_rate(passes, 5) for passes in runs)) >= 0.93


@pytest.mark.parametrize(("base_trials", "head_trials"), [(1, 1), (10, 1), (10, 2)])
@pytest.mark.parametrize(("base", "head"), [(0.99, 0.85), (0.5, 0.3)])
def test_difference_on_these_cases_coverage_with_ten_cases(rng, base, head, base_trials, head_trials):
    runs = zip(
        rng.binomial(base_trials, base, (400, 10)), rng.binomial(head_trials, head, (400, 10)), strict=True
    )
    results = (stats.difference_on_these_cases(a, base_trials, b, head_trials) for a, b in runs)
    assert compute_coverage(head - base, results) >= 0.93


@pytest.mark.parametrize("regression_rate", [0.03, 0.2, 0.9])
def test_difference_on_new_cases_coverage_with_ten_cases(rng, regression_rate):
    runs = -1.0 * (rng.random((1000, 10)) < regression_rate)
    assert compute_coverage(-regression_rate, map(stats.difference_on_new_cases, runs)) >= 0.93


@pytest.mark.parametrize(("base", "head"), [(0.02, 0.98), (0.98, 0.9)])
def test_unpaired_difference_coverage_with_ten_cases(rng, base, head):
    results = map(
        stats.unpaired_difference,
        draw_case_rates(rng, base, (300, 10)),
        draw_case_rates(rng, head, (300, 10)),
        strict=True,
    )
    assert compute_coverage(head - base, results) >= 0.93


@pytest.mark.parametrize("rate", RATES)
def test_clustered_interval_coverage_with_one_dominant_cluster(rng, rate):
    labels = np.repeat(range(8), [50, 15, 10, 5, 5, 2, 2, 1])
    runs = rng.random((400, 90)) < draw_case_rates(rng, rate, (400, 8))[:, labels]
    assert compute_coverage(rate, (stats.clustered_interval(passed, labels) for passed in runs)) >= 0.93


def is_false_positive_rate_bounded(p_values):
    """Return whether at most 5% of `p_values` are significant, within three standard errors."""
    return np.mean(np.array(p_values) <= 0.05) <= 0.05 + 3 * (0.05 * 0.95 / len(p_values)) ** 0.5


@pytest.mark.parametrize("rate", [0.5, 0.95])
def test_stratified_test_controls_false_positive_rate_with_unequal_trials(rng, rate):
    rates, (n, m) = rng.beta(5 * rate, 5 * (1 - rate), 30), rng.choice([1, 2, 10], (2, 30))
    tests = (stats.stratified_test(rng.binomial(n, rates), n, rng.binomial(m, rates), m) for _ in range(800))
    assert is_false_positive_rate_bounded([test.p_worse for test in tests])


def test_permutation_test_controls_false_positive_rate_on_skewed_scores(rng):
    runs = draw_case_rates(rng, 0.9, (600, 8, 5)).tolist()
    tests = (
        stats.permutation_test([case[:4] for case in run], [case[4:] for case in run], seed, resamples=199)
        for seed, run in enumerate(runs)
    )
    assert is_false_positive_rate_bounded([test.p_worse for test in tests])
