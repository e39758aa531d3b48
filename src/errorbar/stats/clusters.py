"""Cluster-robust intervals, for cases that share a document, a repository or a generator."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np
import scipy
from numpy.typing import ArrayLike

from errorbar.stats.differences import combine_bounds, compute_pseudo_case_bias
from errorbar.stats.interval_consistency import IntervalBounds, invert_interval
from errorbar.stats.rates import PSEUDO_CASE_BIAS, BoundedSample
from errorbar.stats.results import Difference, Interval
from errorbar.stats.validation import (
    ROUNDING_TOLERANCE,
    Counts,
    Floats,
    compute_alpha,
    compute_mean_difference,
    to_bounded_array,
)

METHOD = "clustered Beta"


def clustered_interval(values: ArrayLike, clusters: Iterable[Hashable], confidence: float = 0.95) -> Interval:
    """Return the mean of per-case `values` in [0, 1]. `clusters` has each case's cluster label."""
    alpha, array = compute_alpha(confidence), to_bounded_array(values, "values", allow_empty=True)
    low, high = _build_bounds_function(array, clusters, PSEUDO_CASE_BIAS)(alpha)
    return Interval(float(array.mean()) if len(array) else None, low, high, METHOD)


def clustered_difference(
    differences: ArrayLike, clusters: Iterable[Hashable], confidence: float = 0.95
) -> Difference:
    """Return the mean of per-case `differences` in [−1, 1]. `clusters` has each case's cluster label."""
    array = to_bounded_array(differences, "differences", -1)
    compute_unit_bounds = _build_bounds_function((array + 1) / 2, clusters, compute_pseudo_case_bias(array))

    def compute_bounds(alpha: float) -> IntervalBounds:
        low, high = compute_unit_bounds(alpha)
        return 2 * low - 1, 2 * high - 1

    return invert_interval(compute_mean_difference(array), compute_bounds, compute_alpha(confidence), METHOD)


def clustered_unpaired_difference(
    base_values: ArrayLike,
    base_clusters: Iterable[Hashable],
    head_values: ArrayLike,
    head_clusters: Iterable[Hashable],
    confidence: float = 0.95,
) -> Difference:
    """Return the difference of two independent case sets.

    The interval covers both Newcombe's rule on their clustered intervals and a cluster-robust Welch interval.
    The first alone would call one large failing cluster a drop, if the other side has no failure.
    """
    base, head = to_bounded_array(base_values, "base values"), to_bounded_array(head_values, "head values")
    sides = [(base, list(base_clusters)), (head, list(head_clusters))]
    first, second = (
        (float(values.mean()), _build_bounds_function(values, clusters, PSEUDO_CASE_BIAS))
        for values, clusters in sides
    )
    estimate, compute_newcombe_bounds = combine_bounds(first, second)
    variances, dfs = np.array(
        [_estimate_variance(values, _index_clusters(clusters, len(values))) for values, clusters in sides]
    ).T
    variance = float(variances.sum())
    df = variance**2 / float((variances**2 / dfs).sum()) if variance > ROUNDING_TOLERANCE**2 else 1.0

    def compute_bounds(alpha: float) -> IntervalBounds:
        low, high = compute_newcombe_bounds(alpha)
        half_width = -float(scipy.special.stdtrit(df, alpha / 2)) * variance**0.5
        return max(-1.0, min(low, estimate - half_width)), min(1.0, max(high, estimate + half_width))

    return invert_interval(estimate, compute_bounds, compute_alpha(confidence), f"unpaired {METHOD}")


def clustered_standard_error(values: ArrayLike, clusters: Iterable[Hashable]) -> float | None:
    """Return the conventional cluster-robust standard error, for comparison with other tools.

    It is biased downward with few or unequal clusters.
    """
    array = to_bounded_array(values, "values", allow_empty=True)
    cluster_indices = _index_clusters(clusters, len(array))
    if (cluster_count := len(set(cluster_indices.tolist()))) < 2:
        return None
    residuals = np.bincount(cluster_indices, array - array.mean())
    error = float(np.sqrt(cluster_count / (cluster_count - 1) * (residuals @ residuals))) / len(array)
    return error if error > ROUNDING_TOLERANCE else None


def _index_clusters(clusters: Iterable[Hashable], case_count: int) -> Counts:
    indices_by_label: dict[Hashable, int] = {}
    cluster_indices = np.array(
        [indices_by_label.setdefault(label, len(indices_by_label)) for label in clusters], np.int64
    )
    if len(cluster_indices) != case_count:
        raise ValueError(f"there are {case_count} cases and {len(cluster_indices)} cluster labels")
    return cluster_indices


def _estimate_variance(values: Floats, cluster_indices: Counts) -> tuple[float, float]:
    """Return the cluster-robust variance of the mean, and its degrees of freedom."""
    sizes = np.bincount(cluster_indices)
    if len(sizes) < 2:
        return 0.0, 1.0
    fractions, means = sizes / len(values), np.bincount(cluster_indices, values) / sizes
    leverage = fractions**2 / (1 - fractions)
    # Similar cluster means must not give a smaller variance than independent cases would.
    variance = max(float(leverage @ (means - float(values.mean())) ** 2), float(values.var()) / len(values))
    # Bell and McCaffrey's degrees of freedom, which are lower for unequal cluster sizes.
    return variance, float(1 / (fractions @ fractions + leverage.sum() ** 2 - leverage @ leverage))


def _build_bounds_function(
    values: Floats, clusters: Iterable[Hashable], pseudo_case_bias: float
) -> Callable[[float], IntervalBounds]:
    """Return a function that maps alpha to the bounds of the clustered interval."""
    cluster_indices = _index_clusters(clusters, len(values))
    cluster_count = int(cluster_indices.max(initial=-1)) + 1
    if cluster_count < 2:
        return lambda _: (0.0, 1.0)

    fractions, mean = np.bincount(cluster_indices) / len(values), float(values.mean())
    variance, df = _estimate_variance(values, cluster_indices)
    max_squares = float(cluster_count**2 * (fractions @ fractions) * mean * (1 - mean))

    def compute_bounds(alpha: float) -> IntervalBounds:
        tail = min(alpha / 2, 0.25)  # Both quantiles vanish at the median.
        widening = float(scipy.special.stdtrit(df, tail) / scipy.special.stdtrit(cluster_count - 1, tail))
        squares = min(cluster_count * (cluster_count - 1) * variance * widening**2, max_squares)
        return BoundedSample(cluster_count, mean, squares, pseudo_case_bias).compute_bounds(alpha)

    return compute_bounds
