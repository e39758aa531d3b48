"""A suite's variance components and minimum detectable change."""

from math import ceil, inf, sqrt
from typing import cast

import numpy as np
import scipy
from numpy.typing import ArrayLike

from errorbar.stats.results import VarianceComponents
from errorbar.stats.validation import (
    Floats,
    compute_critical_z,
    to_case_counts,
    to_count_array,
    validate_positive,
)


def within_case_variance(
    passes: ArrayLike, trials: ArrayLike, squares: ArrayLike | None = None
) -> float | None:
    """Return the unbiased variance between trials of a case, averaged over the cases with repeats.

    For scores, `passes` is each case's sum of scores and `squares` its sum of squared scores.
    """
    _, trial_counts, deviations = _sum_squared_deviations(passes, trials, squares)
    return (
        float((deviations[trial_counts > 1] / (trial_counts[trial_counts > 1] - 1)).mean())
        if (trial_counts > 1).any()
        else None
    )


def resolution(
    variance: float, n: int, *, power: float = 0.5, floor: bool = True, confidence: float = 0.95
) -> float:
    """Return the minimum change that `n` trials per side detect with probability `power`.

    `floor` applies the rule of three: `n` identical outcomes are consistent with a rate of 3/n for the other
    outcome.
    """
    validate_positive(n, "n")
    return min(
        1.0,
        max(sqrt(_compute_sample_size_factor(variance, power, confidence) / n), 3 / int(n) if floor else 0.0),
    )


def repeats_needed(variance: float, delta: float, *, power: float = 0.5, confidence: float = 0.95) -> int:
    """Return the trials per side at which `resolution` reaches `delta`.

    For a suite, divide the result by the case count.
    """
    validate_positive(delta, "delta")
    # Rounded first, so that 60.00000000000001 is not 61.
    return max(
        1, ceil(round(max(_compute_sample_size_factor(variance, power, confidence) / delta**2, 3 / delta), 9))
    )


def variance_components(
    sums: ArrayLike, trials: ArrayLike, squares: ArrayLike | None = None
) -> VarianceComponents:
    """Decompose the variance of the suite's mean into rerun variance and case-sampling variance.

    `sums` is each case's pass count or sum of scores. For scores, `squares` is the sum of squared scores.
    """
    total, trial_counts, deviations = _sum_squared_deviations(sums, trials, squares)
    n, repeated = len(trial_counts), trial_counts > 1
    observed = float((total / trial_counts).var(ddof=1) / n) if n > 1 else None
    if not repeated.any():
        return VarianceComponents(None, None, observed, None)
    within = deviations / np.maximum(trial_counts - 1, 1)
    within[~repeated] = within[repeated].mean()
    reruns = float((within / trial_counts).sum() / n**2)
    if observed is None:
        return VarianceComponents(reruns, None, None, None)
    total_variance = max(observed, reruns)
    return VarianceComponents(
        reruns,
        total_variance - reruns,
        total_variance,
        reruns / total_variance if total_variance > 1e-24 else None,
    )


def _sum_squared_deviations(
    sums: ArrayLike, trials: ArrayLike, squares: ArrayLike | None
) -> tuple[Floats, Floats, Floats]:
    """Return the sum, the trial count and the sum of squared deviations of each case that has trials."""
    if squares is None:
        sums, trials = to_case_counts(sums, trials)
        squares = sums
    total, square, trial_counts = np.broadcast_arrays(
        np.asarray(sums, np.float64), np.asarray(squares, np.float64), to_count_array(trials, "trials")
    )
    total, square, trial_counts = (
        total[trial_counts > 0],
        square[trial_counts > 0],
        trial_counts[trial_counts > 0],
    )
    deviations = square - total**2 / trial_counts
    if not (np.isfinite(deviations) & (deviations >= -1e-9 * square)).all():
        raise ValueError("sums and squares are inconsistent: they imply a negative or non-finite variance")
    return cast(Floats, total), cast(Floats, trial_counts), cast(Floats, np.maximum(deviations, 0))


def _compute_sample_size_factor(variance: float, power: float, confidence: float) -> float:
    """Return n · delta², where n trials per side detect a change of delta with probability `power`."""
    if not 0 <= variance < inf:
        raise ValueError(f"variance must be 0 or more, not {variance}")
    if not 0.5 <= power < 1:
        raise ValueError(f"power must be at least 0.5 and under 1, not {power}")
    return 2 * variance * (compute_critical_z(confidence) + float(scipy.special.ndtri(power))) ** 2
