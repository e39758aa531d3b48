"""Retest each reliable case that has failed, until it recovers or its failures are significant."""

from functools import lru_cache

import numpy as np

from errorbar.stats.exact import fisher_worse
from errorbar.stats.gate.baseline import TOTALS_EPSILON, BaselineTotals
from errorbar.stats.gate.decision import FailingCase
from errorbar.stats.gate.settings import CASE_ALPHA_FRACTION
from errorbar.stats.validation import Counts, Floats

# A retested case's total trials after each round. Tests run at fixed counts, so Fisher's test stays exact.
STAGE_TRIAL_COUNTS = (1, 2, 4, 12, 32)
TEST_TRIAL_COUNTS = (12, 32)
# A case is retested if its baseline pass rate and its head failure rate both reach these fractions.
MIN_RELIABLE_PASS_RATE = 3 / 4
MIN_RETEST_FAILURE_RATE = 3 / 4
# A score has to fall at least this far to count as a failure.
MIN_SCORE_DROP = 0.1
MAX_BASELINE_TRIALS = 200


class CaseRetests:
    """The state of the single-case retests during one pass over the gate's rounds."""

    def __init__(self, baseline: BaselineTotals, alpha: float) -> None:
        self._baseline_trials, self._alpha = baseline.trials, alpha
        self._cutoffs, self._passes = compute_failure_cutoffs(baseline)
        self._stage = 0
        self.case_indices: Counts = np.flatnonzero(self._passes >= MIN_RELIABLE_PASS_RATE * baseline.trials)
        self.broken: list[FailingCase] = []
        self.unproven: list[FailingCase] = []

    @property
    def requested_trials(self) -> int:
        """The total trials that the current stage requires of each case in `case_indices`."""
        return STAGE_TRIAL_COUNTS[self._stage] if len(self.case_indices) else 0

    @property
    def next_test_trials(self) -> int:
        return min(trials for trials in TEST_TRIAL_COUNTS if trials >= self.requested_trials)

    def advance_stages(self, head: Floats, trial_counts: Counts, scored: bool) -> None:
        """Advance through every stage whose trials are all within `trial_counts`."""
        while len(self.case_indices) and trial_counts[self.case_indices].min() >= (
            trials := self.requested_trials
        ):
            failures = (head[self.case_indices, :trials] <= self._cutoffs[self.case_indices, None]).sum(
                axis=1
            )
            failing = failures >= MIN_RETEST_FAILURE_RATE * trials
            self.case_indices, failures = self.case_indices[failing], failures[failing]
            if trials in TEST_TRIAL_COUNTS and len(self.case_indices):
                self._test_cases(trials, failures, scored)
            self._stage += 1

    def _test_cases(self, trials: int, failures: Counts, scored: bool) -> None:
        # Correct for every case, not only the retested ones, because their selection is random too. Scores
        # have two possible cutoffs, which doubles the correction.
        correction = (
            len(self._baseline_trials) * len(TEST_TRIAL_COUNTS) * (2 if scored else 1) / CASE_ALPHA_FRACTION
        )
        passes, baseline_trials = self._passes[self.case_indices], self._baseline_trials[self.case_indices]
        p_values = np.minimum(
            1, correction * fisher_worse(passes, baseline_trials, trials - failures, trials)
        )
        is_last_stage = trials == STAGE_TRIAL_COUNTS[-1]
        for i, row in enumerate(self.case_indices.tolist()):
            fields = row, int(failures[i]), trials, float(p_values[i])
            if p_values[i] <= self._alpha:
                self.broken.append(FailingCase(*fields))
            elif is_last_stage and failures[i] == trials:
                required_trials = compute_required_baseline_trials(
                    float(passes[i] / baseline_trials[i]), self._alpha / correction
                )
                self.unproven.append(FailingCase(*fields, required_trials))
        self.case_indices = (
            self.case_indices[:0] if is_last_stage else self.case_indices[p_values > self._alpha]
        )


def compute_failure_cutoffs(baseline: BaselineTotals) -> tuple[Floats, Counts]:
    """Return each case's failure cutoff, and a lower bound on its baseline trials above the cutoff.

    A trial fails if its outcome is at most the cutoff. The cutoff is below the lowest baseline score that the
    totals allow, or else 0. For binary outcomes it is 0, and the bound is the pass count.
    """
    m, means = baseline.trials, baseline.means
    # Samuelson's inequality bounds the lowest score, and Cantelli's the number of zeros.
    max_deviation = np.sqrt(baseline.squared_deviations * (m - 1) / m)
    cutoffs = means - np.maximum(max_deviation + TOTALS_EPSILON**0.5, MIN_SCORE_DROP)
    zeros = m * baseline.squared_deviations / np.maximum(baseline.squared_deviations + m * means**2, 1e-300)
    above_zero = np.where(means >= MIN_SCORE_DROP, m - np.floor(zeros + TOTALS_EPSILON**0.5), 0)
    return np.maximum(cutoffs, 0), np.where(cutoffs >= 0, m, above_zero).astype(np.int64)


@lru_cache(maxsize=256)
def compute_required_baseline_trials(rate: float, level: float) -> int:
    """Return the baseline trials, at pass rate `rate`, for which failing every rerun reaches `level`."""
    baseline_trials = np.arange(1, MAX_BASELINE_TRIALS + 1)
    is_significant = (
        fisher_worse(
            np.floor(rate * baseline_trials + TOTALS_EPSILON),
            baseline_trials,
            0 * baseline_trials,
            STAGE_TRIAL_COUNTS[-1],
        )
        <= level
    )
    return int(baseline_trials[is_significant].min(initial=MAX_BASELINE_TRIALS))
