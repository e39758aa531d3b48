"""Exact tests on pass/fail counts, their hypergeometric null distributions, and Holm's correction."""

from math import exp, gcd, lcm, sqrt
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from errorbar.stats.results import McNemar, TailProbabilities
from errorbar.stats.validation import (
    Counts,
    Floats,
    compute_alpha,
    compute_mean_difference,
    select_paired_columns,
    stack_count_table,
    to_bounded_array,
    to_count_array,
)

STRATIFIED_METHOD = "exact stratified test"


def mcnemar(regressions: int, fixes: int, confidence: float = 0.95) -> McNemar:
    """Test whether pass-to-fail pairs (`regressions`) and fail-to-pass pairs (`fixes`) are equally likely."""
    regressions, fixes = to_count_array([regressions, fixes], "regressions and fixes").tolist()
    fewer, more = sorted((regressions, fixes))
    if more - fewer <= 1:
        statistic, p_value = 0.0, 1.0
    else:
        statistic = (more - fewer - 1) ** 2 / (more + fewer)
        p_value = 2 * float(scipy.special.betainc(more, fewer + 1, 0.5))
    return McNemar(regressions, fixes, statistic, p_value, p_value <= compute_alpha(confidence))


def stratified_test(
    base_passes: ArrayLike, base_trials: ArrayLike, head_passes: ArrayLike, head_trials: ArrayLike
) -> TailProbabilities:
    """Test exactly that no case's pass rate changed, conditional on each case's total passes.

    The statistic is the mean over cases of the difference in rates, so each case has equal weight regardless
    of its trial count. Cases with no trials on either side are excluded.
    """
    table = select_paired_columns(stack_count_table(base_passes, base_trials, head_passes, head_trials))
    passes = table[0] + table[2]
    varied = table[:, (passes > 0) & (passes < table[1] + table[3])]
    if not varied.size:
        return TailProbabilities(1.0, 1.0, 1.0, STRATIFIED_METHOD)
    delta = compute_mean_difference(table[2] / table[3] - table[0] / table[1])
    if delta <= 0:
        at_most, under = compute_lower_tail(varied)
        return TailProbabilities.from_one_sided(at_most, 1 - under, delta, STRATIFIED_METHOD)
    at_least, over = compute_lower_tail(varied[[2, 3, 0, 1]])
    return TailProbabilities.from_one_sided(1 - over, at_least, delta, STRATIFIED_METHOD)


def fisher_worse(
    base_passes: ArrayLike, base_trials: ArrayLike, head_passes: ArrayLike, head_trials: ArrayLike
) -> Floats:
    """Return Fisher's one-sided p-value for a drop in each case. Swap the sides to test for an increase."""
    table = stack_count_table(base_passes, base_trials, head_passes, head_trials)
    if not table.size:
        return np.empty(0)
    distinct, inverse = find_distinct_columns(table)
    distributions = HypergeometricBatch(distinct[0] + distinct[2], distinct[1], distinct[3])
    observed = distinct[2] - distributions.minimums
    tails = distributions.sum(
        np.exp(distributions.log_pmf) * (distributions.values <= observed[distributions.distribution_indices])
    )
    p_values: Floats = np.where(observed == distributions.spans, 1.0, np.minimum(tails, 1.0))[inverse]
    return p_values


def holm(p_values: ArrayLike) -> Floats:
    """Return Holm-adjusted p-values in input order.

    Rejecting those <= α bounds the familywise error rate by α.
    """
    raw = to_bounded_array(p_values, "p-values", allow_empty=True)
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(adjusted, 1.0)


# Weights are rounded if exact ones would give the sum a support of more than MAX_POINTS. The largest
# rounded weight is at least MIN_STEPS.
MAX_POINTS = 2**15
MIN_STEPS = 128


def find_distinct_columns(table: Counts) -> tuple[Counts, Counts]:
    """Return the distinct columns of `table` and the inverse index, much faster than `np.unique(axis=1)`."""
    order = np.lexsort(table)
    ordered = table[:, order]
    first = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
    index = np.empty_like(order)
    index[order] = np.cumsum(first) - 1
    return ordered[:, first], index


class HypergeometricBatch:
    """Hypergeometric distributions concatenated in flat arrays. `values` are offsets from `minimums`."""

    def __init__(self, passes: Counts, base_trials: Counts, head_trials: Counts) -> None:
        self.minimums = np.maximum(0, passes - base_trials)
        self.spans = np.minimum(passes, head_trials) - self.minimums
        self.starts = np.cumsum(self.spans + 1) - self.spans - 1
        self.distribution_indices = np.repeat(np.arange(len(passes)), self.spans + 1)
        self.values = np.arange(len(self.distribution_indices)) - self.starts[self.distribution_indices]
        head = self.values + self.minimums[self.distribution_indices]
        base = passes[self.distribution_indices] - head
        cells = np.stack(
            [
                head,
                head_trials[self.distribution_indices] - head,
                base,
                base_trials[self.distribution_indices] - base,
            ]
        )
        log_ways = -scipy.special.gammaln(cells + 1).sum(axis=0)
        self.log_pmf: Floats = log_ways - self.normalize(log_ways)[1][self.distribution_indices]

    def sum(self, flat: Floats) -> Floats:
        return np.add.reduceat(flat, self.starts)

    def normalize(self, log_mass: Floats) -> tuple[Floats, Floats]:
        """Return the masses normalized to sum to 1 in each distribution, and the log of each original sum."""
        peak = np.maximum.reduceat(log_mass, self.starts)
        mass = np.exp(log_mass - peak[self.distribution_indices])
        total = self.sum(mass)
        return mass / total[self.distribution_indices], peak + np.log(total)

    def compute_moments(self, pmf: Floats) -> tuple[Floats, Floats]:
        mean = self.sum(pmf * self.values)
        return mean, self.sum(pmf * (self.values - mean[self.distribution_indices]) ** 2)


def compute_lower_tail(table: Counts) -> tuple[float, float]:
    """Return P(D <= observed) and P(D < observed), where D is the test statistic.

    D is the sum over cases of head rate minus base rate. Every case in `table` must have both outcomes, and
    trials on both sides.
    """
    base_passes, base_trials, head_passes, head_trials = table
    distinct, inverse = find_distinct_columns(np.stack([base_passes + head_passes, base_trials, head_trials]))
    distributions, copies = HypergeometricBatch(*distinct), np.bincount(inverse)
    steps = _compute_integer_weights(distributions, copies, distinct[1], distinct[2])
    observed = int(steps[inverse] @ (head_passes - distributions.minimums[inverse]))
    if observed == 0:
        return exp(copies @ distributions.log_pmf[distributions.starts]), 0.0

    # An FFT is accurate to about 1e-16 of its peak. Exponential tilting moves the peak to the observed
    # sum, so a tail of 1e-100 keeps its relative precision.
    tilt = _solve_tilt(distributions, copies, steps, observed)
    pmf, log_scale = distributions.normalize(
        distributions.log_pmf + tilt * steps[distributions.distribution_indices] * distributions.values
    )
    variances = copies * steps**2.0 * distributions.compute_moments(pmf)[1]
    radius = int(_compute_tail_radius(variances.sum(), int(steps.max())))
    below, above = min(radius, observed), min(radius, int((copies * steps) @ distributions.spans) - observed)
    size = 1 << (below + above).bit_length()
    sum_pmf = _convolve_distributions(distributions, pmf, copies, steps, np.argsort(-variances), size)

    distance = np.arange(below + 1)
    terms = sum_pmf[(observed - distance) % size] * np.exp(tilt * distance)
    scale = exp(copies @ log_scale - tilt * observed)
    return scale * float(terms.sum()), scale * float(terms[1:].sum())


def _compute_tail_radius(variance: float, step: float) -> float:
    """Return the distance from the mean beyond which the mass is under 1e-17 (Bernstein's inequality)."""
    return 10 * sqrt(variance) + 27 * step


def _compute_integer_weights(
    distributions: HypergeometricBatch, copies: Counts, base_trials: Counts, head_trials: Counts
) -> Counts:
    """Return integers proportional to each case's change in D when one pass moves from base to head."""
    weights = 1 / base_trials + 1 / head_trials
    variance = float((copies * weights**2) @ distributions.compute_moments(np.exp(distributions.log_pmf))[1])
    width = min(2 * _compute_tail_radius(variance, weights.max()), (copies * weights) @ distributions.spans)
    pairs = list(zip(base_trials.tolist(), head_trials.tolist(), strict=True))
    unit = lcm(*{trials for pair in pairs for trials in pair})
    exact = [unit // base + unit // head for base, head in pairs]
    common = gcd(*exact)
    largest = max(MIN_STEPS, float(MAX_POINTS * weights.max() / width))
    if max(exact) // common <= largest:
        return np.array([step // common for step in exact])
    # The test remains exact for any weights that are independent of the outcomes.
    rounded: Counts = np.maximum(1, np.rint(weights * largest / weights.max())).astype(np.int64)
    return rounded


def _solve_tilt(distributions: HypergeometricBatch, copies: Counts, steps: Counts, observed: int) -> float:
    """Return the t <= 0 for which weighting each sum s by exp(t·s) moves the mean close to `observed`."""
    tilt, low, high = 0.0, -np.inf, 0.0
    for _ in range(200):
        means, variances = distributions.compute_moments(
            distributions.normalize(
                distributions.log_pmf
                + tilt * steps[distributions.distribution_indices] * distributions.values
            )[0]
        )
        excess, variance = (copies * steps) @ means - observed, (copies * steps**2.0) @ variances
        if excess**2 <= variance / 4 or (tilt == 0 and excess < 0):
            break
        low, high = (low, tilt) if excess > 0 else (tilt, high)
        # Newton's step, clamped because a near-zero derivative would overshoot.
        guess = max(tilt - excess / max(variance, 1e-300), 2 * tilt - 2 / steps.max())
        tilt = guess if low < guess < high else (low + high) / 2
    return float(tilt)


def _convolve_distributions(
    distributions: HypergeometricBatch, pmf: Floats, copies: Counts, steps: Counts, order: Counts, size: int
) -> Floats:
    """Return the distribution of the weighted sum modulo `size`, from a product of Fourier transforms."""
    frequencies = np.arange(size // 2 + 1)
    product = np.ones(len(frequencies), np.complex128)
    transform: NDArray[Any]
    for index in order:
        mass = pmf[distributions.starts[index] :][: distributions.spans[index] + 1]
        offsets = steps[index] * np.arange(len(mass)) % size
        if 4 * len(frequencies) * len(mass) < size:
            transform = np.exp(-2j * np.pi / size * (np.outer(frequencies, offsets) % size)) @ mass
        else:
            transform = np.fft.rfft(np.bincount(offsets, mass, size))[frequencies]
        product *= transform ** copies[index]
        # No factor exceeds 1, so negligible frequencies can be dropped. High-variance distributions come
        # first, because they eliminate the most.
        is_retained = np.abs(product) > 1e-18
        frequencies, product = frequencies[is_retained], product[is_retained]
    spectrum = np.zeros(size // 2 + 1, np.complex128)
    spectrum[frequencies] = product
    sum_pmf: Floats = np.maximum(np.fft.irfft(spectrum, size), 0)
    return sum_pmf
