"""Pass rates and their intervals: Wilson, Clopper-Pearson, Beta, pass@k and pass^k."""

from bisect import bisect_left
from collections.abc import Sequence
from math import sqrt
from typing import Any, overload

import numpy as np
import scipy
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from errorbar.stats.results import Interval
from errorbar.stats.validation import (
    Counts,
    Floats,
    compute_alpha,
    compute_critical_z,
    to_bounded_array,
    to_case_counts,
    validate_pass_count,
    validate_positive,
)


def compute_wilson_bounds(passes: float, trials: int, z: float) -> tuple[float, float]:
    center = passes + z * z / 2
    half_width = z * sqrt(passes * (trials - passes) / trials + z * z / 4)
    low = 0.0 if passes == 0 else (center - half_width) / (trials + z * z)
    high = 1.0 if passes == trials else (center + half_width) / (trials + z * z)
    return low, high


def wilson(passes: int, trials: int, confidence: float = 0.95) -> Interval:
    """Return the Wilson score interval for independent pass/fail trials."""
    validate_pass_count(passes, trials)
    passes, trials, z = int(passes), int(trials), compute_critical_z(confidence)
    if not trials:
        return Interval(None, 0.0, 1.0, "Wilson")
    return Interval(passes / trials, *compute_wilson_bounds(passes, trials, z), "Wilson")


def clopper_pearson(passes: int, trials: int, confidence: float = 0.95) -> Interval:
    """Return the exact binomial interval. It is wider than Wilson, with coverage of at least `confidence`."""
    validate_pass_count(passes, trials)
    tail, fails = compute_alpha(confidence) / 2, trials - passes
    low = float(scipy.special.betaincinv(passes, fails + 1, tail)) if passes else 0.0
    high = float(scipy.special.betaincinv(passes + 1, fails, 1 - tail)) if fails else 1.0
    return Interval(float(passes / trials) if trials else None, low, high, "Clopper-Pearson")


def normal_half_width(rate: float, n: int, confidence: float = 0.95) -> float:
    """Return the normal-approximation margin of error.

    Use it only for planning, because it is 0 at a `rate` of 0 or 1.
    """
    validate_positive(n, "n")
    if not 0 <= rate <= 1:
        raise ValueError(f"rate must be between 0 and 1, not {rate}")
    return compute_critical_z(confidence) * sqrt(rate * (1 - rate) / n)


def pass_rate(passes: ArrayLike, trials: ArrayLike, confidence: float = 0.95) -> Interval:
    """Return the mean of the per-case pass rates, with its interval. Cases with no trials are excluded.

    The interval treats the cases as a random sample. For a suite of one case, it covers only that case's
    rate.
    """
    pass_counts, trial_counts = to_case_counts(passes, trials)
    if (trial_counts <= 1).all():
        return wilson(int(pass_counts.sum()), int(trial_counts.sum()), confidence)
    # Count before dropping empty cases: if only one case was graded, the interval must not get narrower.
    if len(trial_counts) == 1:
        return replace(
            wilson(pass_counts[0], trial_counts[0], confidence), method="Wilson on one case's trials"
        )
    graded = trial_counts > 0
    return beta_interval(pass_counts[graded] / trial_counts[graded], confidence)


def cases_needed(bar: float, repeats: int, confidence: float = 0.95) -> int | None:
    """Return the minimum case count from which every all-pass run has `pass_rate(...).low >= bar`.

    Return `None` if `bar >= 1`. One case with many `repeats` can meet a threshold that two cases cannot; the
    result is then not 1.
    """
    validate_positive(repeats, "repeats")
    alpha = compute_alpha(confidence)
    if not bar >= 0:
        raise ValueError(f"bar must be 0 or more, not {bar}")
    if bar >= 1:
        return None

    def meets_threshold(cases: int) -> bool:
        if repeats == 1 or cases == 1:
            return wilson(cases * repeats, cases * repeats, confidence).low >= bar
        return BoundedSample(cases, 1.0, 0.0).compute_bounds(alpha)[0] >= bar

    upper_bound = 2
    while not meets_threshold(upper_bound):
        upper_bound *= 2
    min_cases = bisect_left(range(upper_bound), True, lo=2, key=meets_threshold)
    return 1 if min_cases == 2 and meets_threshold(1) else min_cases


# The pseudo-case's probability of passing for the upper bound, and of failing for the lower bound.
PSEUDO_CASE_BIAS = 0.85


def compute_beta_shape(mean: float, variance: float) -> tuple[float, float]:
    # A Beta's variance is less than mean·(1 − mean). The floor gives the widest valid distribution.
    size = max(mean * (1 - mean) / variance - 1, 1e-6)
    return mean * size, (1 - mean) * size


def compute_beta_quantile(mean: float, variance: float, level: float) -> float:
    return float(scipy.special.betaincinv(*compute_beta_shape(mean, variance), level))


class BoundedSample(Struct, frozen=True):
    """The mean and the sum of squared deviations of `n` values in [0, 1]."""

    n: float
    mean: float
    squared_deviations: float
    pseudo_case_bias: float = PSEUDO_CASE_BIAS

    @classmethod
    def from_values(cls, values: Floats, pseudo_case_bias: float = PSEUDO_CASE_BIAS) -> BoundedSample:
        mean = float(values.mean())
        return cls(len(values), mean, float(((values - mean) ** 2).sum()), pseudo_case_bias)

    def compute_bounds(self, alpha: float) -> tuple[float, float]:
        low = compute_beta_quantile(*self._compute_moments(1 - self.pseudo_case_bias), alpha / 2)
        high = 1 - compute_beta_quantile(*self._compute_mirrored_moments(), alpha / 2)
        return min(self.mean, low), max(self.mean, high)

    def compute_difference_bounds(self, alpha: float) -> tuple[float, float]:
        """Return the interval bounds for differences d, given that the sample values are (d + 1)/2."""
        low, high = self.compute_bounds(alpha)
        return 2 * low - 1, 2 * high - 1

    def compute_p_value(self) -> float:
        """Return the two-sided p-value for the null hypothesis that the mean is 0.5."""
        moments = (
            self._compute_moments(1 - self.pseudo_case_bias)
            if self.mean > 0.5
            else self._compute_mirrored_moments()
        )
        return min(1.0, 2 * float(scipy.special.betainc(*compute_beta_shape(*moments), 0.5)))

    def _compute_moments(self, pseudo_rate: float) -> tuple[float, float]:
        n = self.n
        center = (n * self.mean + pseudo_rate) / (n + 1)
        pseudo_squares = pseudo_rate * (1 - center) ** 2 + (1 - pseudo_rate) * center**2
        return center, (self.squared_deviations + n * (self.mean - center) ** 2 + pseudo_squares) / (
            (n + 1) * (n + 2)
        )

    def _compute_mirrored_moments(self) -> tuple[float, float]:
        # Computing the upper tail as the lower tail of 1 − x preserves precision at a very small alpha.
        center, variance = self._compute_moments(self.pseudo_case_bias)
        return 1 - center, variance


def beta_interval(values: ArrayLike, confidence: float = 0.95) -> Interval:
    """Return the mean of per-case `values` in [0, 1], with an interval that treats the cases as a sample."""
    alpha = compute_alpha(confidence)
    array = to_bounded_array(values, "values", allow_empty=True)
    if not len(array):
        return Interval(None, 0.0, 1.0, "Beta")
    sample = BoundedSample.from_values(array)
    return Interval(sample.mean, *sample.compute_bounds(alpha), "Beta")


PerCaseCounts = Sequence[int] | NDArray[Any]


@overload
def pass_at_k(trials: int, passes: int, k: int) -> float: ...
@overload
def pass_at_k(trials: int | PerCaseCounts, passes: PerCaseCounts, k: int) -> Floats: ...
def pass_at_k(trials: ArrayLike, passes: ArrayLike, k: int) -> float | Floats:
    """Return the unbiased per-case estimate of the probability that at least one of `k` trials passes."""
    pass_counts, trial_counts = to_case_counts(passes, trials)
    probability = 1 - _compute_binomial_ratio(trial_counts - pass_counts, trial_counts, k)
    return probability if np.ndim(passes) else float(probability[0])


@overload
def pass_hat_k(trials: int, passes: int, k: int) -> float: ...
@overload
def pass_hat_k(trials: int | PerCaseCounts, passes: PerCaseCounts, k: int) -> Floats: ...
def pass_hat_k(trials: ArrayLike, passes: ArrayLike, k: int) -> float | Floats:
    """Return the unbiased per-case estimate of the probability that all of `k` trials pass."""
    probability = _compute_binomial_ratio(*to_case_counts(passes, trials), k)
    return probability if np.ndim(passes) else float(probability[0])


def independent_pass_at_k(p: float, k: int) -> float:
    """Return pass@k, assuming that every trial passes independently with probability `p`."""
    return 1 - independent_pass_hat_k(1 - p, k)


def independent_pass_hat_k(p: float, k: int) -> float:
    """Return pass^k, assuming that every trial passes independently with probability `p`."""
    _validate_k(k)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, not {p}")
    return float(p**k)


def _compute_binomial_ratio(subset_sizes: Counts, trials: Counts, k: int) -> Floats:
    """Return C(subset_sizes, k) / C(trials, k), computed as a product of ratios to avoid overflow."""
    _validate_k(k)
    if (trials < k).any():
        raise ValueError(f"k is {k}, but a case has only {trials.min()} trials")
    draw_indices = np.arange(k)[:, None]
    probability: Floats = (np.maximum(subset_sizes - draw_indices, 0) / (trials - draw_indices)).prod(axis=0)
    return probability


def _validate_k(k: int) -> None:
    if k < 1 or k % 1:
        raise ValueError(f"k must be an integer of at least 1, not {k}")
