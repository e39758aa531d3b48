"""Per-case variance estimates, and the allocation of trials that follows from them."""

from functools import lru_cache
from math import sqrt

import numpy as np

from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.gate.settings import (
    MAX_DEFAULT_TOLERANCE,
    MIN_DEFAULT_TOLERANCE,
    REFERENCE_REPEATS,
    compute_detectable_z,
)
from errorbar.stats.validation import Counts, Floats

# The default tolerance is that of the baseline gate with a baseline of this many trials.
REFERENCE_BASE_TRIALS = 10
# With no noise, the default tolerance is a drop of this many cases, which the looks detect 80% of the time.
NOISELESS_DROP_CASES = 0.86
# A suite starts on a subset of this size, which grows by SUBSET_GROWTH while it stays that many times smaller
# than the suite.
FIRST_SUBSET_SIZE = 32
SUBSET_GROWTH = 4
MAX_PRIOR_VARIANCE = 0.24


def estimate_mean_variance(totals: TrialTotals) -> float:
    """Return the mean within-case variance of the cases with repeated trials, or 0 if there are none."""
    is_repeated = totals.trials > 1
    variances = totals.squared_deviations / np.maximum(totals.trials - 1, 1)
    return float(variances @ is_repeated) / max(int(np.count_nonzero(is_repeated)), 1)


def estimate_case_variances(totals: TrialTotals) -> Floats:
    """Return each case's posterior mean variance, under a symmetric Beta prior with the suite's variance."""
    mean_variance = min(estimate_mean_variance(totals), MAX_PRIOR_VARIANCE)
    shape, trials = 2 * mean_variance / (1 - 4 * mean_variance) + 1e-12, totals.trials
    variances: Floats = (trials * (totals.squared_deviations + shape) + shape**2) / (
        (trials + 2 * shape) * (trials + 2 * shape + 1)
    )
    return variances


def compute_reference_drop(mean_variance: float, case_count: int, alpha: float) -> float:
    """Return the drop that 5 trials per case detect against 10 with 80% power."""
    variance = mean_variance * (1 / REFERENCE_REPEATS + 1 / REFERENCE_BASE_TRIALS) / case_count
    return max(compute_detectable_z(alpha) * sqrt(variance), NOISELESS_DROP_CASES / case_count)


def clamp_default_tolerance(reference_drop: float) -> float:
    return min(max(reference_drop, MIN_DEFAULT_TOLERANCE), MAX_DEFAULT_TOLERANCE)


def allocate_trials(variances: Floats, mean_trials: float) -> Counts:
    """Return the Neyman allocation with at least 1 trial per case, and a mean of at most `mean_trials`."""
    added_count = int((max(mean_trials, 1) - 1) * len(variances) + 1e-6)
    return add_trials(np.ones(len(variances), np.int64), np.sqrt(variances), added_count)


def add_trials(trials: Counts, weights: Floats, added_count: int) -> Counts:
    """Return `trials` with `added_count` more, given to the cases with the fewest for their `weights`."""
    weights = weights + 1e-9
    order = np.argsort(trials / weights, kind="stable")
    # The scale at which max(trials, scale * weights) has the new total: the least over sets of raised cases.
    scale = ((added_count + np.cumsum(trials[order])) / np.cumsum(weights[order])).min()
    return trials + _round_shares(np.maximum(scale * weights - trials, 0))


def _round_shares(shares: Floats) -> Counts:
    """Round the cumulative sum of `shares` down, which keeps their total."""
    counts = np.floor(np.cumsum(shares) + 1e-6).astype(np.int64)
    counts[1:] -= counts[:-1].copy()
    return counts


@lru_cache(maxsize=64)
def rank_cases(case_count: int) -> Counts:
    """Return each case's rank in an order whose every prefix is spread over the whole suite."""
    # Multiples of the golden ratio are evenly spread, and align with no period in the order of the cases.
    return np.argsort(np.argsort(np.arange(case_count) * (sqrt(5) - 1) / 2 % 1))


def list_subset_masks(case_count: int) -> list[Counts]:
    """Return nested 0/1 masks of cases spread over the whole suite. The last one has every case."""
    masks, size = [], FIRST_SUBSET_SIZE
    while size * SUBSET_GROWTH <= case_count:
        masks.append((rank_cases(case_count) < size).astype(np.int64))
        size *= SUBSET_GROWTH
    return [*masks, np.ones(case_count, np.int64)]
