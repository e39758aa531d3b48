from collections import Counter
from fractions import Fraction
from math import comb

import numpy as np
import pytest
from scipy.stats import binom, fisher_exact, hypergeom, norm
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from errorbar import stats


def enumerate_tails(*table):
    """Return both tail probabilities of the sum of rate differences, in exact arithmetic."""
    ways, observed = Counter({Fraction(0): 1}), Fraction(0)
    for a, n, b, m in np.transpose(table).tolist():
        observed += Fraction(b, m) - Fraction(a, n)
        before, ways = ways, Counter()
        for head in range(max(0, a + b - n), min(m, a + b) + 1):
            step = Fraction(head, m) - Fraction(a + b - head, n)
            for total, count in before.items():
                ways[total + step] += count * comb(m, head) * comb(n, a + b - head)
    worse = sum(count for total, count in ways.items() if total <= observed) / ways.total()
    better = sum(count for total, count in ways.items() if total >= observed) / ways.total()
    return worse if observed < 0 else max(worse, 0.5), better if observed > 0 else max(better, 0.5)


@pytest.mark.parametrize(
    ("regressions", "fixes", "statistic", "significant"),
    [(12, 3, 4.2667, True), (20, 2, 13.136, True), (5, 4, 0, False), (0, 0, 0, False), (4, 4, 0, False)],
)
def test_mcnemar_matches_reference_values(regressions, fixes, statistic, significant):
    result = stats.mcnemar(regressions, fixes)
    assert (result.statistic, result.significant) == (pytest.approx(statistic, abs=5e-4), significant)
    assert result.p_value == pytest.approx(mcnemar([[0, regressions], [fixes, 0]]).pvalue)


@pytest.mark.parametrize(("down", "up"), [(12, 3), (3, 12), (6, 0), (7, 7), (700, 100), (50_500, 49_500)])
def test_stratified_test_equals_exact_mcnemar_with_one_trial_per_side(down, up):
    result = stats.stratified_test([1] * down + [0] * up, 1, [0] * down + [1] * up, 1)
    expected = binom.cdf(up, down + up, 0.5), binom.cdf(down, down + up, 0.5)
    assert (result.p_worse, result.p_better) == pytest.approx(expected, rel=1e-8, abs=0)
    assert result.p_value == pytest.approx(stats.mcnemar(down, up).p_value, rel=1e-8, abs=0)


@pytest.mark.parametrize("table", [(9, 10, 3, 8), (0, 3, 5, 7), (60_000, 100_000, 29_000, 50_000)])
def test_stratified_test_equals_fisher_test_for_one_case(table):
    a, n, b, m = table
    expected = hypergeom.cdf(b, n + m, a + b, m)
    assert stats.stratified_test(*table).p_worse == pytest.approx(expected, rel=1e-6, abs=0)


def test_unequal_trials_match_enumeration():
    rng = np.random.default_rng(0)
    for _ in range(80):
        n, m = rng.integers(1, 7, (2, rng.integers(1, 8)))
        table = rng.binomial(n, rng.random()), n, rng.binomial(m, rng.random()), m
        result = stats.stratified_test(*table)
        assert (result.p_worse, result.p_better) == pytest.approx(enumerate_tails(*table), rel=1e-8, abs=0)


def test_extreme_tail_probability_retains_relative_precision():
    table = [10] * 30 + [4] * 20, [10] * 30 + [4] * 20, [1, 0, 0] * 10 + [1] * 20, [5] * 30 + [2] * 20
    expected = enumerate_tails(*table)[0]
    assert expected < 1e-80
    assert stats.stratified_test(*table).p_worse == pytest.approx(expected, rel=1e-8, abs=0)


def test_rounded_weights_approximate_enumeration():
    table = [10, 12, 15, 6], [11, 13, 17, 7], [14, 20, 22, 27], [19, 23, 29, 31]
    assert stats.stratified_test(*table).p_worse == pytest.approx(enumerate_tails(*table)[0], rel=0.01)


def test_large_suite_with_unequal_trials_matches_normal_approximation():
    rng = np.random.default_rng(1)
    (n, m), rates = rng.integers(1, 9, (2, 20_000)), rng.random(20_000)
    a, b = rng.binomial(n, rates), rng.binomial(m, rates * 0.99)
    variance = ((1 / n + 1 / m) ** 2 * (a + b) * (n + m - a - b) * n * m / (n + m) ** 2 / (n + m - 1)).sum()
    z = (b / m - a / n).sum() / variance**0.5
    assert norm.ppf(stats.stratified_test(a, n, b, m).p_worse) == pytest.approx(z, abs=0.02)


def test_stratified_test_weights_cases_equally_regardless_of_trial_count():
    # Head has 28 more passes in total, but 12 of the 13 cases changed from pass to fail.
    table = [1] * 12 + [30], [1] * 12 + [100], [0] * 12 + [70], [1] * 12 + [100]
    result = stats.stratified_test(*table)
    assert result.p_worse < 0.001 < 0.999 < result.p_better


def test_stratified_test_returns_p_value_one_without_informative_cases():
    for table in (([], [], [], []), ([3, 0], 3, [3, 0], 3), ([3], [3], [0], [0])):
        result = stats.stratified_test(*table)
        assert (result.p_worse, result.p_better, result.p_value) == (1, 1, 1)


def test_fisher_matches_scipy():
    rng = np.random.default_rng(0)
    n, m = rng.integers(0, 9, (2, 100))
    a, b = rng.binomial(n, 0.8), rng.binomial(m, 0.4)
    expected = [
        fisher_exact([[y, j - y], [x, i - x]], "less").pvalue for x, i, y, j in zip(a, n, b, m, strict=True)
    ]
    assert stats.fisher_worse(a, n, b, m) == pytest.approx(expected)


def test_holm_matches_statsmodels():
    p_values = [0.04, 0.001, 0.9, 0.012, 0.012, 0.3]
    assert stats.holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_fisher_and_holm_return_empty_array_for_empty_input():
    assert len(stats.holm(stats.fisher_worse([], [], [], []))) == 0


def test_stratified_test_rejects_unequal_case_counts():
    with pytest.raises(ValueError, match="base has 2 cases and head has 1"):
        stats.stratified_test([1, 1], 1, [1], 1)
