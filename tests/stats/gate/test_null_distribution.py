from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from scipy import stats as oracle

from errorbar.stats.gate import BaselineTotals, SequentialGateSettings
from errorbar.stats.gate.alpha_spending import Look, build_look_schedule, compute_boundaries
from errorbar.stats.gate.null_distribution import (
    compute_case_distribution,
    compute_lattice_tail,
    compute_lattice_tail_bound,
    compute_skewed_tail,
    sum_statistics,
)
from errorbar.stats.gate.suite_test import compute_look_result, get_look_trials


def create_look(steady, varying):
    # At alpha 0.5, no positive drop is screened out.
    return Look(steady, varying, 0.5, False, 1, 1, 2)


@pytest.mark.parametrize(("depth", "steady", "varying"), [(1, 1, 3), (3, 1, 4), (4, 2, 5), (3, 3, 3)])
def test_case_distribution_matches_enumerated_permutations(depth, steady, varying):
    permutation_counts = defaultdict(lambda: np.zeros(depth + 1))
    for order in product((0, 1), repeat=depth + varying):
        if len(set(order[: depth + steady])) == 2:
            permutation_counts[sum(order)][sum(order[:depth])] += 1
    for passes, counts in permutation_counts.items():
        distribution = compute_case_distribution(depth, steady, varying, passes)
        assert distribution.probabilities == pytest.approx(
            counts[distribution.min_base_passes :][: len(distribution.probabilities)] / counts.sum()
        )
        assert distribution.probabilities @ distribution.statistics == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("depth", [1, 2, 3, 10, 50])
def test_statistic_increases_with_baseline_passes(depth):
    for look in build_look_schedule(SequentialGateSettings(), 1, depth, False):
        for passes in range(1, depth + look.varying_trials):
            assert (
                np.diff(
                    compute_case_distribution(
                        depth, look.constant_trials, look.varying_trials, passes
                    ).statistics
                )
                > 0
            ).all()


@pytest.mark.parametrize(
    ("before", "after"), [((0.9, 0.9),) * 2, ((0.2, 0.7),) * 2, ((0.6, 0.9), (0.8, 0.9))]
)
def test_p_value_is_valid_and_drop_is_unbiased_over_all_outcomes_of_two_cases(before, after):
    depth, look = 3, create_look(1, 3)
    p_values, drops, probabilities = [], [], []
    for sums in product(range(depth + 1), repeat=2):
        baseline = BaselineTotals(depth, sums)
        for flat in product((0.0, 1.0), repeat=6):
            head, rates = np.reshape(flat, (2, 3)), np.array(after)[:, None]
            probabilities.append(
                oracle.binom.pmf(sums, depth, before).prod() * np.where(head, rates, 1 - rates).prod()
            )
            unrequested = np.arange(3) >= get_look_trials(baseline, look, head)[:, None]
            result = compute_look_result(baseline, look, np.where(unrequested, np.nan, head), False, 0)
            p_values.append(result.p_value)
            drops.append(result.mean.drop)
    assert np.dot(probabilities, drops) == pytest.approx(np.mean(before) - np.mean(after), abs=1e-12)
    assert min(p_values) < 0.01
    for level in set(p_values):
        assert np.dot(probabilities, np.array(p_values) <= level) <= level + 1e-9


def test_lattice_tail_matches_monte_carlo_for_a_large_suite():
    rng = np.random.default_rng(0)
    distributions = [compute_case_distribution(10, 3, 12, passes) for passes in (1, 5, 11, 19, 20, 21)]
    distribution_indices = np.repeat(np.arange(6), 150)
    draws = np.hstack(
        [
            rng.choice(len(distribution.probabilities), (4000, 150), p=distribution.probabilities)
            + distribution.min_base_passes
            for distribution in distributions
        ]
    )
    sums = np.array([sum_statistics(distributions, distribution_indices, draw) for draw in draws])
    at_95 = draws[np.argsort(sums)[3800]]
    assert compute_lattice_tail(distributions, distribution_indices, at_95, 12, 0) == pytest.approx(
        0.05, abs=0.012
    )
    noisy = compute_lattice_tail(distributions, distribution_indices, at_95, 12, sums.var())
    assert noisy == pytest.approx(oracle.norm.sf(1.645 / 2**0.5), abs=0.02)


def test_chernoff_bound_is_at_least_the_tail_and_often_significant():
    rng, significant_count = np.random.default_rng(0), 0
    for _ in range(200):
        depth, (constant, varying) = (
            rng.choice([1, 3, 10]),
            [(1, 1), (1, 3), (3, 12), (5, 5)][rng.integers(4)],
        )
        distributions = [
            compute_case_distribution(depth, constant, varying, passes)
            for passes in rng.integers(1, depth + varying, 3)
        ]
        distribution_indices = np.repeat(np.arange(3), rng.integers(1, 20, 3))
        extreme_probability = rng.random()
        draws = [
            len(distribution.probabilities) - 1
            if rng.random() < extreme_probability
            else rng.choice(len(distribution.probabilities), p=distribution.probabilities)
            for distribution in (distributions[index] for index in distribution_indices)
        ]
        arguments = (
            distributions,
            distribution_indices,
            np.array(draws) + [distributions[index].min_base_passes for index in distribution_indices],
            max(depth, varying),
        )
        noise = rng.choice([0, 0.01, 2])
        bound = compute_lattice_tail_bound(*arguments, noise)
        assert bound >= compute_lattice_tail(*arguments, noise)
        significant_count += bound <= 0.05
    assert significant_count > 80


def test_skewed_tail_is_at_least_the_normal_tail():
    assert compute_skewed_tail(2, 1, -3) == pytest.approx(oracle.norm.sf(2))
    assert compute_skewed_tail(3, 1, 1) == pytest.approx(oracle.pearson3.sf(3, 1))


def test_boundaries_spend_their_error_rate_over_correlated_looks():
    information = np.array([1.0, 1.7, 2.3, 4, 6])
    steps = np.random.default_rng(0).normal(0, np.sqrt(np.diff(information, prepend=0)), (100_000, 5))
    crossed = steps.cumsum(axis=1) / np.sqrt(information) > compute_boundaries(list(information), 0.2)
    assert crossed.any(axis=1).mean() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize(
    "settings", [{}, {"max_calls": 250}, {"repeat": 5}, {"tolerance": 0.001, "alpha": 0.01}]
)
@pytest.mark.parametrize("depth", [1, 10, 200])
def test_look_and_case_levels_sum_to_alpha(settings, depth):
    settings = SequentialGateSettings(**settings)
    spent = sum(look.alpha for look in build_look_schedule(settings, 40, depth, False))
    assert spent + settings.case_alpha == pytest.approx(settings.alpha)
