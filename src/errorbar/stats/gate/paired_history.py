"""Compare new trials with the trial history: a screening test for head and a drift estimate for base."""

from math import sqrt

import numpy as np
import scipy

from errorbar.stats.gate.decision import DropEstimate
from errorbar.stats.gate.paired_allocation import estimate_case_variances, rank_cases
from errorbar.stats.gate.paired_records import MAX_HISTORY_TRIALS, TrialTotals
from errorbar.stats.gate.rate_posterior import estimate_case_moments
from errorbar.stats.gate.suite_test import DropStatistic
from errorbar.stats.validation import Counts, Floats

# A history screens if half of the cases have this many trials. The screen runs the base for the others.
MIN_SCREENING_TRIALS = 3
# A head this many standard errors above the history may hide a drop from a base that improved more.
IMPROVEMENT_Z = 3.3
# The screen runs the base once on a sample of this many cases that failed, or on a fraction of a small
# suite. The count doubles while the base is more than PROBE_GROWTH_Z standard errors above the history.
FIRST_PROBE_COUNT = 6
FIRST_PROBE_FRACTION = 0.05
PROBE_GROWTH_Z = 1.0
# The two-sided level of each look's test for drift, which changes no verdict to `regression`.
DRIFT_ALPHA = 0.002


def select_probe_cases(history: TrialTotals, sample_size: int) -> Counts:
    """Return one base trial for the cases whose history an outage may have lowered.

    Until its history is full, a case that always failed is probed, and one that varied is in a sample of
    `sample_size` cases. A full history comes from many runs, so that one outage has little effect on it:
    only a case that always failed is then in the sample.
    """
    has_always_failed = (history.trials > 0) & (history.sums == 0)
    is_full = history.trials >= MAX_HISTORY_TRIALS
    is_probed = has_always_failed & ~is_full
    indices = np.flatnonzero(np.where(is_full, has_always_failed, history.squared_deviations > 1e-9))
    is_probed[indices[rank_cases(len(indices)) < sample_size]] = True
    return is_probed.astype(np.int64)


def count_first_probes(case_count: int) -> int:
    return min(FIRST_PROBE_COUNT, int(np.ceil(FIRST_PROBE_FRACTION * case_count)))


def compare_totals(
    reference: TrialTotals, fresh: TrialTotals, variances: Floats | None = None
) -> DropStatistic:
    """Return the mean drop from `reference` to `fresh`, over the cases that both have."""
    if variances is None:
        variances = estimate_case_variances(reference + fresh)
    is_shared = (reference.trials > 0) & (fresh.trials > 0)
    shared_count = max(int(np.count_nonzero(is_shared)), 1)
    inverse_trials = 1 / np.maximum(reference.trials, 1) + 1 / np.maximum(fresh.trials, 1)
    return DropStatistic(
        float((reference.means - fresh.means) @ is_shared) / shared_count,
        float((variances * inverse_trials) @ is_shared) / shared_count**2,
    )


def compute_z_score(statistic: DropStatistic) -> float:
    return statistic.drop / sqrt(max(statistic.variance, 1e-12))


def compute_normal_interval(statistic: DropStatistic, tail_probability: float) -> DropEstimate:
    margin = -float(scipy.special.ndtri(tail_probability)) * sqrt(statistic.variance)
    return DropEstimate(statistic.drop, max(statistic.drop - margin, -1.0), min(statistic.drop + margin, 1.0))


def compare_base_with_history(history: TrialTotals, base: TrialTotals) -> DropStatistic:
    """Return the drop from `history` to the fresh `base`.

    The variance includes the largest effect of one case, since a few rare outcomes have no normal tails.
    """
    is_shared = (history.trials > 0) & (base.trials > 0)
    expected_means, variances = history.means, estimate_case_variances(history + base)
    if history.is_binary and is_shared.any():
        expected_means, history_variances = estimate_case_moments(history)
        variances = np.maximum(variances, history_variances)
    effects = (expected_means - base.means) * is_shared / max(int(np.count_nonzero(is_shared)), 1)
    variance = compare_totals(history, base, variances).variance
    return DropStatistic(float(effects.sum()), variance + float(np.abs(effects).max()) ** 2)


def detect_base_drift(drop_from_history: DropStatistic) -> DropEstimate | None:
    """Return the drop from the history to the fresh base, if it differs significantly from 0."""
    interval = compute_normal_interval(drop_from_history, DRIFT_ALPHA / 2)
    return interval if interval.low > 1e-4 or interval.high < -1e-4 else None


def compute_trial_weight(trials: Counts) -> float:
    """Return the largest effect that one trial has on the suite's mean, averaged over the cases."""
    inverse_trials: Floats = 1 / trials[trials > 0]
    return float(inverse_trials.sum()) / len(inverse_trials) ** 2
