"""The permutation test of grouped samples agrees with full enumeration."""

from itertools import combinations

import numpy as np
import pytest
import scipy.stats

from errorbar.stats.case_samples import CaseSamples, DropTest, rank_within_cases

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(sigma=1.5, size=shape),
    "rubric": lambda rng, shape: rng.integers(1, 6, shape) * 1.0,
}


def enumerate_p_value(base, head):
    sums = np.zeros(1)
    for before, after in zip(base, head, strict=True):
        subset_sums = [sum(subset) for subset in combinations([*before, *after], len(after))]
        sums = np.add.outer(sums, subset_sums).ravel()
    return (sums <= head.sum() + 1e-9).mean()


def build_test(base, head):
    return DropTest(CaseSamples.from_columns(base.tolist()), CaseSamples.from_columns(head.tolist()))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("cases", "base_trials", "head_trials"), [(16, 1, 1), (5, 10, 1), (4, 3, 3), (1, 10, 8)]
)
def test_p_value_is_close_to_and_hardly_below_enumeration(distribution, cases, base_trials, head_trials):
    rng, ratios = np.random.default_rng(0), []
    for shift in np.linspace(0.5, 3, 25):
        base = DISTRIBUTIONS[distribution](rng, (cases, base_trials))
        head = DISTRIBUTIONS[distribution](rng, (cases, head_trials)) - np.ceil(shift)
        if (exact := enumerate_p_value(base, head)) < 0.01 and (test := build_test(base, head)).z_score > 1.5:
            ratios.append(test.p_value / exact)
    assert min(ratios) > 0.7
    assert 0.95 < np.median(ratios) < 3


def test_binary_values_match_fisher():
    base, head = np.array([[1.0] * 9 + [0.0]]), np.array([[1.0] * 2 + [0.0] * 6])
    expected = scipy.stats.fisher_exact([[9, 1], [2, 6]], alternative="greater").pvalue
    assert build_test(base, head).p_value == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_p_value_is_invariant_to_scale(scale):
    base, head = np.random.default_rng(0).normal([[[1]], [[0]]], size=(2, 12, 2))
    assert build_test(base * scale, head * scale).p_value == pytest.approx(build_test(base, head).p_value)


def test_ranks_match_scipy():
    base, head = CaseSamples.from_columns([[3, None, 3], [9]]), CaseSamples.from_columns([[1, 7], [9, 2]])
    base_ranks, head_ranks = rank_within_cases(base, head)
    first, second = scipy.stats.rankdata([3, 3, 1, 7]) / 5, scipy.stats.rankdata([9, 9, 2]) / 4
    assert base_ranks.values.tolist() == pytest.approx([*first[:2], second[0]])
    assert head_ranks.values.tolist() == pytest.approx([*first[2:], *second[1:]])
