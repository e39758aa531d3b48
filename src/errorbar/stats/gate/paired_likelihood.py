"""Log likelihood ratios of a drop of the tolerance to no drop. They can only end a test as a pass."""

from math import log

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.gate.rate_posterior import estimate_case_moments
from errorbar.stats.gate.suite_test import DropStatistic

# An explicit tolerance has a lower false negative rate, so its ratios are higher by this much.
EXPLICIT_TOLERANCE_LOG_RATIO = 0.8
# Cases that never failed have no observed variance, yet their trials can all miss a drop. An early pass needs
# enough trials that a drop of the tolerance would be expected to fail this many.
MIN_EXPECTED_FAILURES = 1.8
# The log prior odds of a drop that only reliable cases lose, against a drift of all cases.
RELIABLE_LOG_ODDS = -1.6
TRIALS_PER_RELIABLE_FAILURE = 20
MAX_FAILURE_RATE = 0.9
# The prior is itself an estimate, so it counts as only this many of a case's trials.
PRIOR_TRIALS = 1


class DropLogRatios(Struct, frozen=True):
    """The log likelihood ratios of two ways to lose the default tolerance."""

    # Every case's log-odds fall by the same amount.
    drift: float
    # Only the reliable cases start to fail. It includes `RELIABLE_LOG_ODDS`.
    reliable: float

    @property
    def combined(self) -> float:
        return float(np.logaddexp(self.drift, self.reliable))


def compute_mean_log_ratio(
    statistic: DropStatistic, tolerance: float, trial_weight: float, *, is_explicit: bool
) -> float:
    """Return the normal ratio for the suite's mean, which holds whichever cases lose the `tolerance`."""
    variance, offset = max(statistic.variance, 1e-12), 0.0
    if is_explicit:
        # The drop may be new failures in reliable cases, which add variance.
        variance += tolerance * trial_weight / 2
        offset = EXPLICIT_TOLERANCE_LOG_RATIO
    if tolerance / trial_weight < MIN_EXPECTED_FAILURES:
        return 0.0
    return tolerance * (statistic.drop - tolerance / 2) / variance + offset


def compute_drop_log_ratios(
    reference: TrialTotals, head: TrialTotals, mean_variance: float, tolerance: float
) -> DropLogRatios:
    """Return both ratios. Every case needs a trial in `reference` and in `head`, and binary outcomes."""
    # The score and the information of a common log-odds shift, as in the Cochran-Mantel-Haenszel test.
    means, relative_variances = estimate_case_moments(reference)
    weights = 1 / (1 / (reference.trials + PRIOR_TRIALS) + 1 / head.trials)
    relative_variances = relative_variances + 1e-9
    variances = relative_variances * (mean_variance + 1e-9) / relative_variances.mean()
    shift = tolerance * len(variances) / float(variances.sum())
    score, information = float(weights @ (means - head.means)), float(weights @ variances)
    return DropLogRatios(
        shift * (score - shift * information / 2),
        _compute_reliable_log_ratio(reference, head, tolerance) + RELIABLE_LOG_ODDS,
    )


def select_reliable_cases(totals: TrialTotals, extra_failures: int = 0) -> NDArray[np.bool_]:
    """Return the cases that failed at most once per `TRIALS_PER_RELIABLE_FAILURE`, plus `extra_failures`."""
    max_failures = totals.trials // TRIALS_PER_RELIABLE_FAILURE + extra_failures
    return totals.trials - totals.sums <= max_failures + 0.5


def _compute_reliable_log_ratio(reference: TrialTotals, head: TrialTotals, tolerance: float) -> float:
    is_reliable = select_reliable_cases(reference)
    if not is_reliable.any():
        return -np.inf
    # The Good-Turing estimate: the failures of the cases that would be reliable without that failure.
    reference_failures = float((reference.trials - reference.sums) @ select_reliable_cases(reference, 1))
    null_rate = min((reference_failures + 0.5) / int(reference.trials @ is_reliable), 0.5)
    drop_rate = min(null_rate + tolerance / float(is_reliable.mean()), MAX_FAILURE_RATE)
    passes = float(head.sums @ is_reliable)
    failures = int(head.trials @ is_reliable) - passes
    return failures * log(drop_rate / null_rate) + passes * log((1 - drop_rate) / (1 - null_rate))
