"""The null distribution of the suite's test statistic, and its tail probabilities."""

from functools import lru_cache
from math import exp, sqrt

import numpy as np
import scipy
from msgspec import Struct
from numpy.typing import NDArray

from errorbar.stats.validation import Counts, Floats

# The statistic is a weighted mean of a case's unbiased drop, with this weight, and its difference in rates.
# The difference is most powerful against a drift. The unbiased drop keeps power in constant cases.
UNBIASED_WEIGHT = 0.25
# Statistics are rounded to a grid for the convolution. A test of the rounded ones is just as exact.
GRID_PER_TRIAL = 8
MAX_GRID_RESOLUTION = 256
# Rounding error in the Fourier transforms exceeds any smaller tail probability.
MIN_TAIL_PROBABILITY = 1e-12
# A simulation reuses the same distributions, so transforms up to this size are cached, 16 MB in total.
MAX_CACHED_SPECTRUM_SIZE = 2**15


class CaseNullDistribution(Struct, frozen=True, eq=False):
    """The null distribution of one case's statistic, which has mean 0.

    Entry i is for `min_base_passes + i` baseline passes.
    """

    min_base_passes: int
    statistics: Floats
    probabilities: Floats
    # The variances of the statistic and of the unbiased drop, then their slopes as the log-odds fall.
    moments: tuple[float, float, float, float]


@lru_cache(maxsize=8192)
def compute_case_distribution(
    baseline_trials: int, constant_trials: int, varying_trials: int, passes: int
) -> CaseNullDistribution:
    """Return the null distribution of a case with `passes` passes in its baseline and head trials.

    The case ran `varying_trials` head trials because its baseline and first `constant_trials` outcomes were
    not all equal. The distribution is uniform over the permutations that have that property.
    """
    base = np.arange(max(0, passes - varying_trials), min(baseline_trials, passes) + 1)
    head = passes - base
    minority_count = np.where(base == 0, head, varying_trials - head)
    # After a constant baseline, the probability that the other outcome occurs in the first head trials.
    missed = np.prod(
        np.maximum(1 - minority_count[:, None] / (varying_trials - np.arange(constant_trials)), 0), axis=1
    )
    detected = np.where((base == 0) | (base == baseline_trials), 1 - missed, 1.0)
    log_ways = -scipy.special.gammaln(
        np.stack([base, baseline_trials - base, head, varying_trials - head]) + 1
    ).sum(axis=0)
    probabilities = np.exp(log_ways - log_ways.max()) * detected
    probabilities /= probabilities.sum()
    differences = base / baseline_trials - head / varying_trials
    # Inverse probability weighting corrects for the cases whose variation was not detected.
    drops = differences / detected
    statistics = UNBIASED_WEIGHT * drops + (1 - UNBIASED_WEIGHT) * (differences - probabilities @ differences)
    moments = np.stack([statistics**2, drops**2, statistics * base, drops * base]) @ probabilities
    return CaseNullDistribution(int(base[0]), statistics, probabilities, tuple(moments.tolist()))


def sum_statistics(
    distributions: list[CaseNullDistribution], distribution_indices: Counts, base_passes: Counts
) -> float:
    """Sum the observed statistics. Case i follows `distributions[distribution_indices[i]]`."""
    return float(_get_observed_statistics(distributions, distribution_indices, base_passes).sum())


def _get_observed_statistics(
    distributions: list[CaseNullDistribution], distribution_indices: Counts, base_passes: Counts
) -> Floats:
    starts = np.cumsum([0] + [len(distribution.probabilities) for distribution in distributions[:-1]]) - [
        distribution.min_base_passes for distribution in distributions
    ]
    observed: Floats = np.concatenate([distribution.statistics for distribution in distributions])[
        starts[distribution_indices] + base_passes
    ]
    return observed


def _get_grid_resolution(trials: int) -> int:
    return min(GRID_PER_TRIAL * trials, MAX_GRID_RESOLUTION)


def compute_lattice_tail_bound(
    distributions: list[CaseNullDistribution],
    distribution_indices: Counts,
    base_passes: Counts,
    trials: int,
    noise_variance: float,
) -> float:
    """Return Chernoff's bound on `compute_lattice_tail`, which is much faster to compute."""
    grid, case_counts = _get_grid_resolution(trials), np.bincount(distribution_indices)
    observed = (
        float(
            np.rint(_get_observed_statistics(distributions, distribution_indices, base_passes) * grid).sum()
        )
        / grid
    )
    variance = (
        float(case_counts @ [distribution.moments[0] for distribution in distributions]) + noise_variance
    )
    if observed <= 0 or variance <= 0:
        return 1.0
    rounded = (
        np.rint(np.concatenate([distribution.statistics for distribution in distributions]) * grid) / grid
    )
    # Any tilt gives a bound. This one is the best for a normal sum, short of overflow.
    tilt = min(observed / variance, 500 / max(float(np.abs(rounded).max()), 1.0))
    tilted = np.concatenate([distribution.probabilities for distribution in distributions]) * np.exp(
        tilt * rounded
    )
    means = np.add.reduceat(
        tilted, np.cumsum([0] + [len(distribution.probabilities) for distribution in distributions[:-1]])
    )
    exponent = float(case_counts @ np.log(means)) + tilt**2 * noise_variance / 2 - tilt * observed
    # The margin covers the constant that `compute_lattice_tail` adds, and its rounding error.
    return min(1.0, exp(min(exponent, 0.0)) + 100 * MIN_TAIL_PROBABILITY)


def compute_lattice_tail(
    distributions: list[CaseNullDistribution],
    distribution_indices: Counts,
    base_passes: Counts,
    trials: int,
    noise_variance: float,
) -> float:
    """Return the null probability of a summed statistic at least as large as the observed one.

    `noise_variance` adds a normal term to the sum. `trials` is the larger side's trial count per case, and
    sets the grid resolution.
    """
    grid = _get_grid_resolution(trials)
    case_counts = np.bincount(distribution_indices)
    grid_offsets = [
        np.rint(distribution.statistics * grid).astype(np.int64) for distribution in distributions
    ]
    observed = int(
        np.rint(_get_observed_statistics(distributions, distribution_indices, base_passes) * grid).sum()
    )
    center = int(
        np.dot(
            case_counts,
            [
                distribution.probabilities @ offsets
                for distribution, offsets in zip(distributions, grid_offsets, strict=True)
            ],
        )
    )
    variance = case_counts @ [
        distribution.probabilities @ offsets**2
        for distribution, offsets in zip(distributions, grid_offsets, strict=True)
    ]
    # By Bernstein's inequality, less than SMALLEST_TAIL of the mass lies further out and wraps around.
    radius = 7.5 * sqrt(variance) + 19 * max(int(np.ptp(offsets)) for offsets in grid_offsets)
    size = 1 << int(2 * radius + 2).bit_length()

    frequencies = np.arange(size // 2 + 1)
    product = np.ones(len(frequencies), np.complex128)
    for index in np.argsort(
        -case_counts * [distribution.moments[0] for distribution in distributions], kind="stable"
    ):
        if len(frequencies) * len(grid_offsets[index]) < size // 4:
            transform = (
                np.exp(-2j * np.pi / size * np.outer(frequencies, grid_offsets[index]))
                @ distributions[index].probabilities
            )
        else:
            transform = (_get_cached_spectrum if size <= MAX_CACHED_SPECTRUM_SIZE else _compute_spectrum)(
                distributions[index], grid, size
            )[frequencies]
        product *= transform ** case_counts[index]
        # No factor exceeds 1 in magnitude, so a negligible frequency stays negligible.
        is_nonzero = np.abs(product) > 1e-16
        frequencies, product = frequencies[is_nonzero], product[is_nonzero]
    spectrum = np.zeros(size // 2 + 1, np.complex128)
    spectrum[frequencies] = product
    sums = np.arange(center - size // 2, center + size // 2)
    probabilities = np.fft.irfft(spectrum, size)[sums % size]

    exceedance = (
        scipy.special.ndtr((sums - observed) / (grid * sqrt(noise_variance)))
        if noise_variance
        else sums >= observed
    )
    return min(1.0, max(float(probabilities @ exceedance), 0.0) + MIN_TAIL_PROBABILITY)


def _compute_spectrum(distribution: CaseNullDistribution, grid: int, size: int) -> NDArray[np.complex128]:
    grid_offsets = np.rint(distribution.statistics * grid).astype(np.int64)
    return np.fft.rfft(np.bincount(grid_offsets % size, distribution.probabilities, size))


_get_cached_spectrum = lru_cache(maxsize=64)(_compute_spectrum)


def compute_skewed_tail(observed: float, variance: float, third_moment: float) -> float:
    """Return the upper tail of a shifted gamma distribution with mean 0 and the given moments.

    The result is never less than the normal tail.
    """
    z, skew = observed / sqrt(variance), third_moment / variance**1.5
    normal = max(float(scipy.special.ndtr(-z)), MIN_TAIL_PROBABILITY)
    if skew < 1e-3:
        return normal
    shape = 4 / skew**2
    return max(normal, float(scipy.special.gammaincc(shape, max(0.0, shape + z * sqrt(shape)))))
