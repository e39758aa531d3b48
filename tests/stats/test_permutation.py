from itertools import combinations, product

import numpy as np
import pytest

from errorbar import stats


def test_permutation_test_matches_enumeration_with_ties_and_unequal_trials():
    base, head = [[0.9, 0.8, 0.8], [0.5], [0.7, 0.1]], [[0.8, 0.3], [0.4, 0.5, 0.1], [0.2, 0.1]]
    per_case = [
        [np.mean(chosen) - (sum(a + b) - sum(chosen)) / len(a) for chosen in combinations(a + b, len(b))]
        for a, b in zip(base, head, strict=True)
    ]
    null = np.array([sum(draw) for draw in product(*per_case)])
    observed = sum(np.mean(b) - np.mean(a) for a, b in zip(base, head, strict=True))
    result = stats.permutation_test(base, head, resamples=100_000)
    assert result.p_worse == pytest.approx((null <= observed + 1e-9).mean(), abs=0.003)
    assert result.p_better == pytest.approx((null >= observed - 1e-9).mean(), abs=0.003)


def test_many_skewed_cases_match_the_exact_test():
    # Halving binary scores preserves the p-value, but bypasses the exact test.
    rng = np.random.default_rng(0)
    base, head = rng.random((1500, 10)) < 0.95, rng.random((1500, 1)) < 0.94
    exact = stats.stratified_test(base.sum(axis=1), 10, head.sum(axis=1), 1).p_worse
    assert stats.permutation_test(base / 2, head / 2).p_worse == pytest.approx(exact, abs=0.012)
    assert stats.permutation_test(base, head).p_worse == exact


def test_sampled_p_value_is_never_zero():
    assert stats.permutation_test([[0.9, 0.8]] * 30, [[0.1, 0.2]] * 30, resamples=999).p_worse == 0.001


def test_equal_scores_give_p_value_one():
    result = stats.permutation_test([[0.1] * 3, [0.7] * 7, []], [[0.1] * 5, [0.7], [0.2]])
    assert (result.p_worse, result.p_better) == (1, 1)


def test_permutation_test_is_deterministic_for_a_seed():
    sides = [[0.9, 0.5]] * 4, [[0.6, 0.4]] * 4
    assert (
        stats.permutation_test(*sides, 1)
        == stats.permutation_test(*sides, 1)
        != stats.permutation_test(*sides, 2)
    )
