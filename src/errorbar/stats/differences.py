"""Intervals for the difference between base and head, with paired or unpaired cases."""

from collections.abc import Callable
from math import hypot, sqrt

import numpy as np
import scipy
from numpy.typing import ArrayLike

from errorbar.stats.exact import stratified_test
from errorbar.stats.interval_consistency import IntervalBounds, build_consistent_difference, invert_interval
from errorbar.stats.permutation import RESAMPLES, Scores, pair_scores, run_permutation_test
from errorbar.stats.rates import PSEUDO_CASE_BIAS, BoundedSample, compute_wilson_bounds
from errorbar.stats.results import Difference, TailProbabilities
from errorbar.stats.validation import (
    ROUNDING_TOLERANCE,
    Counts,
    Floats,
    compute_alpha,
    compute_mean_difference,
    select_paired_columns,
    stack_count_table,
    to_bounded_array,
    validate_pass_count,
    validate_positive,
)


def difference_on_these_cases(
    base_passes: ArrayLike,
    base_trials: ArrayLike,
    head_passes: ArrayLike,
    head_trials: ArrayLike,
    confidence: float = 0.95,
) -> Difference:
    """Return the change in pass rate, with an interval for rerun variance only.

    Cases with no trials on either side are excluded.
    """
    table = select_paired_columns(stack_count_table(base_passes, base_trials, head_passes, head_trials))
    rates, trials = table[::2] / table[1::2], table[1::2]
    return _compute_rerun_difference(rates, rates * (1 - rates), trials, stratified_test(*table), confidence)


def score_difference_on_these_cases(
    base_scores: Scores,
    head_scores: Scores,
    confidence: float = 0.95,
    *,
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> Difference:
    """Return the change in mean score, with an interval for rerun variance only.

    `base_scores` and `head_scores` each have a list of scores per case.
    """
    paired_scores = pair_scores(base_scores, head_scores)
    means = np.stack([side.means for side in paired_scores])
    mean_squared_deviations = np.stack(
        [side.sum_deviations(side.means, 2) / side.trials for side in paired_scores]
    )
    trials = np.stack([side.trials for side in paired_scores])
    return _compute_rerun_difference(
        means,
        mean_squared_deviations,
        trials,
        run_permutation_test(*paired_scores, seed, resamples),
        confidence,
    )


def difference_on_new_cases(differences: ArrayLike, confidence: float = 0.95) -> Difference:
    """Return the mean of per-case `differences` in [−1, 1], treating the cases as a random sample."""
    alpha, array = compute_alpha(confidence), to_bounded_array(differences, "differences", -1)
    sample = BoundedSample.from_values((array + 1) / 2, compute_pseudo_case_bias(array))
    bounds = sample.compute_difference_bounds(alpha)
    return build_consistent_difference(
        compute_mean_difference(array), bounds, sample.compute_p_value(), alpha, "paired Beta"
    )


def compute_pseudo_case_bias(differences: Floats) -> float:
    """Return the pseudo-case bias for `differences`. It is lower when the observed differences are small."""
    sizes = np.abs(differences)
    return (
        PSEUDO_CASE_BIAS
        if sizes.max() < ROUNDING_TOLERANCE
        else float(0.6 + 0.25 * (sizes @ sizes) / sizes.sum())
    )


def _compute_rerun_difference(
    means: Floats, mean_squared_deviations: Floats, trials: Counts, test: TailProbabilities, confidence: float
) -> Difference:
    """Return the paired difference with the p-value of `test`. Each array has a base row and a head row."""
    alpha, n = compute_alpha(confidence), means.shape[1]
    if not n:
        raise ValueError("no case has trials on both sides")
    differences = means[1] - means[0]
    estimate, min_trials = compute_mean_difference(differences), trials.min(axis=0)
    # One trial gives no variance estimate. Use the case's squared deviation from the mean difference,
    # which includes that variance.
    variances = np.where(
        min_trials > 1,
        (mean_squared_deviations / np.maximum(trials - 1, 1)).sum(axis=0),
        (differences - estimate) ** 2,
    )
    # The pseudo-case represents an unobserved outcome, so it has the weight of one trial in the cases with
    # the fewest trials. With k trials in every case, the effective size is n·k.
    size = float(n * (1 / min_trials).sum() / (1 / min_trials**2).sum())
    sample = BoundedSample(size, (estimate + 1) / 2, float(variances.sum()) * (size / n) ** 2 / 4)
    return build_consistent_difference(
        estimate, sample.compute_difference_bounds(alpha), test.p_value, alpha, test.method
    )


MeanWithBounds = tuple[float, Callable[[float], IntervalBounds]]


_MAX_SPARSE_COUNT = 1


def unpaired_difference(
    base_values: ArrayLike, head_values: ArrayLike, confidence: float = 0.95
) -> Difference:
    """Return the difference in means of two independent sets of per-case values in [0, 1].

    Binary values use `newcombe`. Other values combine two Beta intervals by the same rule.
    """
    base, head = to_bounded_array(base_values, "base values"), to_bounded_array(head_values, "head values")
    # Wilson's coverage, and so Newcombe's, is too low if a side has almost no passes or no failures.
    if all(
        not (side % 1).any() and min(side.sum(), len(side) - side.sum()) > _MAX_SPARSE_COUNT
        for side in (base, head)
    ):
        return newcombe(int(base.sum()), len(base), int(head.sum()), len(head), confidence)
    first, second = BoundedSample.from_values(base), BoundedSample.from_values(head)
    return combine_in_quadrature(
        (first.mean, first.compute_bounds), (second.mean, second.compute_bounds), confidence, "unpaired Beta"
    )


def newcombe(
    base_passes: int, base_n: int, head_passes: int, head_n: int, confidence: float = 0.95
) -> Difference:
    """Return the difference of two rates, from their Wilson intervals. Each case passes or fails."""
    return combine_in_quadrature(
        _estimate_rate(base_passes, base_n), _estimate_rate(head_passes, head_n), confidence, "Newcombe"
    )


def welch(base_values: ArrayLike, head_values: ArrayLike, confidence: float = 0.95) -> Difference:
    """Return Welch's t interval for per-case values in [0, 1].

    If the variance is zero or undefined, fall back to `unpaired_difference` and report that in `method`.
    """
    base, head = to_bounded_array(base_values, "base values"), to_bounded_array(head_values, "head values")
    if min(len(base), len(head)) < 2 or max(base.std(), head.std()) < ROUNDING_TOLERANCE:
        return unpaired_difference(base, head, confidence)
    alpha, estimate = (
        compute_alpha(confidence),
        _subtract_with_tolerance(float(head.mean()), float(base.mean())),
    )
    base_variance, head_variance = float(base.var(ddof=1)) / len(base), float(head.var(ddof=1)) / len(head)
    error = sqrt(base_variance + head_variance)
    df = error**4 / (base_variance**2 / (len(base) - 1) + head_variance**2 / (len(head) - 1))
    half_width = float(scipy.special.stdtrit(df, 1 - alpha / 2)) * error
    p_value = 2 * float(scipy.special.stdtr(df, -abs(estimate) / error))
    return build_consistent_difference(
        estimate, (estimate - half_width, estimate + half_width), p_value, alpha, "Welch"
    )


def _estimate_rate(passes: int, cases: int) -> MeanWithBounds:
    validate_pass_count(passes, cases)
    validate_positive(cases, "the number of cases")
    passes, cases = int(passes), int(cases)
    return passes / cases, lambda alpha: compute_wilson_bounds(
        passes, cases, -float(scipy.special.ndtri(alpha / 2))
    )


def _subtract_with_tolerance(head: float, base: float) -> float:
    return 0.0 if abs(head - base) < ROUNDING_TOLERANCE else head - base


def combine_in_quadrature(
    base: MeanWithBounds, head: MeanWithBounds, confidence: float, method: str
) -> Difference:
    return invert_interval(*combine_bounds(base, head), compute_alpha(confidence), method)


def combine_bounds(base: MeanWithBounds, head: MeanWithBounds) -> MeanWithBounds:
    """Return head minus base. Each bound adds in quadrature the two margins that act in its direction."""
    (base_mean, base_bounds), (head_mean, head_bounds) = base, head
    estimate = _subtract_with_tolerance(head_mean, base_mean)

    def compute_bounds(alpha: float) -> IntervalBounds:
        (base_low, base_high), (head_low, head_high) = base_bounds(alpha), head_bounds(alpha)
        return (
            estimate - hypot(head_mean - head_low, base_high - base_mean),
            estimate + hypot(head_high - head_mean, base_mean - base_low),
        )

    return estimate, compute_bounds
