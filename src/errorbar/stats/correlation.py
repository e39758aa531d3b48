"""Correlation coefficients with cluster-robust intervals."""

from collections.abc import Hashable, Sequence
from math import atanh, sqrt, tanh

import numpy as np
import scipy
from numpy.typing import ArrayLike

from errorbar.stats.results import Interval
from errorbar.stats.validation import Floats, compute_alpha

METHOD = "Fisher's z, jackknife over cases"

_UNDEFINED_INTERVAL = Interval(None, -1.0, 1.0, METHOD)
_EPSILON = 1e-9

ClusterLabels = Sequence[Hashable] | None


def pearson(x: ArrayLike, y: ArrayLike, clusters: ClusterLabels = None, confidence: float = 0.95) -> Interval:
    """Return Pearson's correlation, in [−1, 1]. The estimate is `None` if `x` or `y` is constant."""
    first, second = _standardize(x), _standardize(y)
    if not (first.any() and second.any()):
        return _UNDEFINED_INTERVAL
    n = len(first)
    indices_by_label: dict[Hashable, int] = {}
    cluster_indices = [
        indices_by_label.setdefault(key, len(indices_by_label))
        for key in (range(n) if clusters is None else clusters)
    ]
    terms = (np.ones(n), first, second, first**2, second**2, first * second)
    sums = np.stack([np.bincount(cluster_indices, term) for term in terms])
    estimate, cluster_count = float(_compute_correlation(sums.sum(axis=1))), len(indices_by_label)
    if cluster_count < 4:
        return Interval(estimate, -1.0, 1.0, METHOD)
    # Fisher's z is infinite at ±1, and a finite sample cannot establish a perfect correlation.
    max_correlation = cluster_count / (cluster_count + 1)
    jackknife_z = np.arctanh(
        _compute_correlation(sums.sum(axis=1, keepdims=True) - sums).clip(-max_correlation, max_correlation)
    )
    variance = max(float(jackknife_z.var()) * (cluster_count - 1), 1 / (n - 3))
    half_width = -float(scipy.special.stdtrit(cluster_count - 2, compute_alpha(confidence) / 2)) * sqrt(
        variance
    )
    center = atanh(min(max(estimate, -max_correlation), max_correlation))
    return Interval(
        estimate, min(tanh(center - half_width), estimate), max(tanh(center + half_width), estimate), METHOD
    )


def spearman(
    x: ArrayLike, y: ArrayLike, clusters: ClusterLabels = None, confidence: float = 0.95
) -> Interval:
    return pearson(_compute_ranks(x), _compute_ranks(y), clusters, confidence)


def partial_spearman(
    x: ArrayLike, y: ArrayLike, covariate: ArrayLike, clusters: ClusterLabels = None, confidence: float = 0.95
) -> Interval:
    """Return the rank correlation of `x` and `y`, controlling for the ranks of `covariate`."""
    covariate_ranks = _standardize(_compute_ranks(covariate))

    def compute_residuals(values: ArrayLike) -> Floats:
        ranks = _standardize(_compute_ranks(values))
        residuals = ranks - covariate_ranks * (ranks @ covariate_ranks) / max(len(ranks), 1)
        return np.asarray(residuals * (np.abs(residuals).max(initial=0) > _EPSILON))

    return pearson(compute_residuals(x), compute_residuals(y), clusters, confidence)


def _compute_ranks(values: ArrayLike) -> Floats:
    _, inverse, ties = np.unique(np.asarray(values, np.float64), return_inverse=True, return_counts=True)
    return np.asarray((ties.cumsum() - (ties - 1) / 2)[inverse], np.float64)


def _standardize(values: ArrayLike) -> Floats:
    array = np.asarray(values, np.float64)
    if not len(array) or array.min() == array.max():
        return np.zeros_like(array)
    array = array / np.abs(array).max()
    return np.asarray((array - array.mean()) / array.std())


def _compute_correlation(sums: Floats) -> Floats:
    n, x, y, xx, yy, xy = sums
    spread = (xx - x * x / n) * (yy - y * y / n)
    return np.asarray(np.clip((xy - x * y / n) / np.sqrt(np.maximum(spread, _EPSILON)), -1, 1))
