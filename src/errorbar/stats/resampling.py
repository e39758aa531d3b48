"""Bootstrap intervals and the sign-flip test.

Constant input would give a zero-width interval, so these fall back to the Beta interval and report that in
`method`.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from errorbar.stats.differences import difference_on_new_cases
from errorbar.stats.interval_consistency import build_consistent_difference
from errorbar.stats.permutation import RESAMPLES
from errorbar.stats.rates import beta_interval
from errorbar.stats.results import Difference, Interval
from errorbar.stats.validation import (
    ROUNDING_TOLERANCE,
    Floats,
    compute_alpha,
    compute_mean_difference,
    to_bounded_array,
    validate_positive,
)

BATCH_CELLS = 2**20


def bootstrap_interval(
    values: ArrayLike, confidence: float = 0.95, *, resamples: int = RESAMPLES, seed: int = 0
) -> Interval:
    """Return the percentile bootstrap interval for the mean of per-case `values` in [0, 1]."""
    alpha, array = compute_alpha(confidence), to_bounded_array(values, "values", allow_empty=True)
    if not len(array) or np.ptp(array) < ROUNDING_TOLERANCE:
        return beta_interval(array, confidence)
    mean = float(array.mean())
    low, high, _ = _compute_bounds_and_p_value(_draw_bootstrap_means(array, resamples, seed), alpha, 0.0)
    return Interval(mean, min(low, mean), max(high, mean), "percentile bootstrap")


def paired_bootstrap(
    differences: ArrayLike, confidence: float = 0.95, *, resamples: int = RESAMPLES, seed: int = 0
) -> Difference:
    """Return the percentile bootstrap interval for the mean of per-case `differences` in [−1, 1]."""
    alpha, array = compute_alpha(confidence), to_bounded_array(differences, "differences", -1)
    if np.ptp(array) < ROUNDING_TOLERANCE:
        return difference_on_new_cases(array, confidence)
    low, high, p_value = _compute_bounds_and_p_value(
        _draw_bootstrap_means(array, resamples, seed), alpha, -1.0
    )
    return build_consistent_difference(
        compute_mean_difference(array), (low, high), p_value, alpha, "paired bootstrap"
    )


def sign_flip_test(
    differences: ArrayLike, confidence: float = 0.95, *, resamples: int = RESAMPLES, seed: int = 0
) -> Difference:
    """Test that per-case `differences` in [−1, 1] are symmetric about zero.

    The test is exact when 2^n − 1 <= `resamples`. The interval contains the centers of symmetry that it does
    not reject.
    """
    alpha, array = compute_alpha(confidence), to_bounded_array(differences, "differences", -1)
    # Reflecting a subset about a center increases the sum exactly when its mean is below that center.
    low, high, p_value = _compute_bounds_and_p_value(_draw_subset_means(array, resamples, seed), alpha, -1.0)
    method = "sign-flip test"
    if high - low < ROUNDING_TOLERANCE:
        fallback = difference_on_new_cases(array, confidence)
        low, high, method = fallback.low, fallback.high, "sign-flip test, Beta interval"
    return build_consistent_difference(compute_mean_difference(array), (low, high), p_value, alpha, method)


def _compute_bounds_and_p_value(means: Floats, alpha: float, min_value: float) -> tuple[float, float, float]:
    """Return the percentile bounds of `means` and the two-sided p-value against zero.

    The observed sample counts as one additional draw in each tail.
    """
    means = np.sort(np.where(np.abs(means) < ROUNDING_TOLERANCE, 0.0, means))
    draws = len(means) + 1
    p_value = min(1.0, 2 * (1 + int(min((means <= 0).sum(), (means >= 0).sum()))) / draws)
    tail_count = int(draws * alpha / 2)
    if not tail_count:
        return min_value, 1.0, p_value
    return float(means[tail_count - 1]), float(means[-tail_count]), p_value


def _iter_batch_sizes(resamples: int, cells_per_row: int) -> Iterator[int]:
    validate_positive(resamples, "resamples")
    rows = max(1, BATCH_CELLS // cells_per_row)
    return (min(rows, resamples - start) for start in range(0, resamples, rows))


def _draw_bootstrap_means(values: Floats, resamples: int, seed: int) -> Floats:
    rng, n = np.random.default_rng(seed), len(values)
    levels, frequencies = np.unique(values, return_counts=True)
    # With few distinct values, drawing a count for each value is much faster than drawing cases.
    if 20 * len(levels) < n:
        sums = [
            rng.multinomial(n, frequencies / n, rows) @ levels
            for rows in _iter_batch_sizes(resamples, len(levels))
        ]
    else:
        sums = [rng.choice(values, (rows, n)).sum(axis=1) for rows in _iter_batch_sizes(resamples, n)]
    means: Floats = np.concatenate(sums) / n
    return means


def _draw_subset_means(values: Floats, resamples: int, seed: int) -> Floats:
    """Return the means of all non-empty subsets, or of `resamples` random ones if that is fewer."""
    rng, n = np.random.default_rng(seed), len(values)
    if 2**n - 1 <= resamples:
        subsets = np.arange(1, 2**n)[:, None] >> np.arange(n) & 1
        return np.asarray(subsets @ values / subsets.sum(axis=1))
    means = []
    for rows in _iter_batch_sizes(resamples, n):
        members = np.unpackbits(rng.integers(256, size=(rows, n // 8 + 1), dtype=np.uint8), axis=1, count=n)
        members = members[members.any(axis=1)]
        means.append(members @ values / members.sum(axis=1))
    return np.concatenate(means)
