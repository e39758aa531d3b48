"""Retest single cases on both sides, until they recover or their failures are significant."""

import numpy as np
from numpy.typing import NDArray

from errorbar.stats.exact import fisher_worse
from errorbar.stats.gate.case_tests import MIN_RETEST_FAILURE_RATE, MIN_SCORE_DROP
from errorbar.stats.gate.decision import FailingCase
from errorbar.stats.gate.paired_coupling import HeadTrials
from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.gate.settings import CASE_ALPHA_FRACTION
from errorbar.stats.validation import Counts, Floats

# A retested case's total trials after each round. Tests run at fixed counts, so Fisher's test stays exact.
PAIRED_STAGE_TRIALS = np.array([1, 2, 4, 7, 12, 32])
PAIRED_TEST_TRIALS = (12, 32)
# After a regression is significant, this many cases are retested to the first test. Up to
# MAX_TRIAGED_CASES others are retested to TRIAGE_TRIALS, which separates dead cases from flaky ones.
MAX_PROVEN_CASES = 8
MAX_TRIAGED_CASES = 64
TRIAGE_TRIALS = 4
# The reference must pass this fraction of its trials, after adding one pass.
MIN_SMOOTHED_PASS_RATE = 0.66
# A score fails if it is this many standard deviations below the reference's mean.
FAILURE_DEVIATIONS = 2.5


class PairedCaseRetests:
    """The state of the single-case retests during one pass over the gate's rounds.

    The history only selects cases. The correction covers every case, so no selection affects the level.
    """

    def __init__(self, history: TrialTotals, alpha: float, earlier_broken: tuple[int, ...]) -> None:
        self._history, self._alpha = history, alpha
        case_count = len(history.trials)
        self._tested_trials = np.zeros(case_count, np.int64)
        self._is_closed = np.zeros(case_count, np.bool_)
        self._was_broken = np.zeros(case_count, np.bool_)
        self._was_broken[list(earlier_broken)] = True
        self._always_failed = (history.trials > 0) & (history.sums == 0)
        self._base_count = -1
        self._is_reliable, self._cutoffs = self._is_closed, history.means
        self.is_failing: NDArray[np.bool_] = np.zeros(case_count, np.bool_)
        # Cases that failed throughout their history, and have passed every head trial.
        self.is_fixed: NDArray[np.bool_] = np.zeros(case_count, np.bool_)
        self.broken: list[FailingCase] = []
        self.unproven: list[FailingCase] = []

    def update(
        self,
        base_values: Floats,
        base: TrialTotals,
        head_trials: HeadTrials,
        head: TrialTotals,
        stale_counts: Counts,
        is_touched: NDArray[np.bool_],
    ) -> None:
        """Select the failing cases from all trials so far, and test those that reached a test's count."""
        if (base_count := int(base.trials.sum())) != self._base_count:
            self._base_count = base_count
            self._is_reliable, self._cutoffs = self._find_reliable_cases(base)
        width = int(head.trials.max())
        failures = (
            (head_trials.values[:, :width] <= self._cutoffs[:, None])
            & (np.arange(width) < head.trials[:, None])
        ).sum(axis=1)
        is_selected = (
            self._is_reliable & (head.trials > 0) & (failures >= MIN_RETEST_FAILURE_RATE * head.trials)
        )
        is_selected |= self._was_broken & (self._tested_trials == 0)
        self.is_failing = is_touched & ~self._is_closed & is_selected
        self.is_fixed = is_touched & (self._history.trials > 0) & (head.means - self._history.means >= 0.75)

        paired_trials = np.minimum(base.trials, head.trials - stale_counts)
        for trials in PAIRED_TEST_TRIALS if width >= PAIRED_TEST_TRIALS[0] else ():
            is_due = self.is_failing & (paired_trials >= trials) & (self._tested_trials < trials)
            for index in np.flatnonzero(is_due).tolist():
                self._test_case(index, base_values[index, :trials], head_trials.paired_values[index, :trials])

    def _find_reliable_cases(self, base: TrialTotals) -> tuple[NDArray[np.bool_], Floats]:
        """Return the cases that may be retested, and the outcome up to which a trial of each fails."""
        # An outage may have made a case fail throughout its history.
        has_own_reference = (base.trials >= PAIRED_TEST_TRIALS[0]) | self._always_failed
        reference = (self._history + base).replace_cases(has_own_reference, base)
        means = reference.means
        spread = FAILURE_DEVIATIONS * np.sqrt(reference.squared_deviations / np.maximum(reference.trials, 1))
        nonzero_trials = reference.sums**2 / np.maximum(reference.squares, 1e-300)
        is_reliable = (means >= MIN_SCORE_DROP) & (
            nonzero_trials + 1 >= MIN_SMOOTHED_PASS_RATE * (reference.trials + 1)
        )
        return is_reliable, np.maximum(means - np.maximum(spread, MIN_SCORE_DROP), 0)

    def _test_case(self, index: int, base: Floats, head: Floats) -> None:
        trials = len(base)
        self._tested_trials[index] = trials
        # The cutoff depends only on the pooled outcomes, so Fisher's test is exact for scores too.
        pooled = np.sort(np.concatenate([base, head]))
        gaps = np.diff(pooled) * np.sqrt(np.arange(1, 2 * trials) * np.arange(1, 2 * trials)[::-1])
        cutoff = pooled[gaps.argmax()]
        head_passes = int((head > cutoff).sum())
        p_value = float(fisher_worse([int((base > cutoff).sum())], [trials], [head_passes], [trials])[0])
        # A case that an earlier run proved broken is a single hypothesis, and needs no correction.
        if not self._was_broken[index]:
            p_value *= len(self._is_closed) * len(PAIRED_TEST_TRIALS) / CASE_ALPHA_FRACTION
        case = FailingCase(index, trials - head_passes, trials, min(p_value, 1.0))
        if p_value <= self._alpha:
            self.broken.append(case)
        elif trials < PAIRED_TEST_TRIALS[-1]:
            return
        elif not head_passes:
            self.unproven.append(case)
        self._is_closed[index], self.is_failing[index] = True, False

    def get_requested_trials(
        self, base: TrialTotals, head: TrialTotals, stale_counts: Counts, *, is_settled: bool
    ) -> tuple[Counts, Counts]:
        """Return the base and head totals of the next stage. `is_settled` limits the number of retests."""
        if not (self.is_failing.any() or self.is_fixed.any()):
            return base.trials, head.trials
        stages = PAIRED_STAGE_TRIALS
        next_trials = stages[np.minimum(np.searchsorted(stages, head.trials, "right"), len(stages) - 1)]
        test_trials = np.where(self._tested_trials == 0, *PAIRED_TEST_TRIALS)
        head_trials = np.where(self.is_failing, np.minimum(next_trials, test_trials), 0)
        indices = np.flatnonzero(self.is_failing)
        # The cases with the most trials come first, so that the same ones continue in every round.
        indices = indices[np.argsort(-head.trials[indices], kind="stable")]
        if is_settled:
            deferred = indices[max(MAX_PROVEN_CASES - len(self.broken), 0) :]
            head_trials[deferred] = np.minimum(head_trials[deferred], TRIAGE_TRIALS)
            head_trials[indices[MAX_TRIAGED_CASES:]] = 0
            head_trials[self._tested_trials > 0] = 0
        else:
            # A few proofs settle the verdict, so the other cases wait.
            deferred = indices[MAX_PROVEN_CASES:]
            head_trials[deferred[head_trials[deferred] > TRIAGE_TRIALS]] = 0
        is_tested = head_trials >= PAIRED_TEST_TRIALS[0]
        needs_base = is_tested | self._always_failed | (self._history.trials < TRIAGE_TRIALS)
        base_trials = np.where(needs_base, head_trials, 0)
        head_trials += is_tested * stale_counts
        if not is_settled:
            head_trials = np.maximum(head_trials, self.is_fixed * np.minimum(next_trials, TRIAGE_TRIALS))
        return np.maximum(base_trials, base.trials), np.maximum(head_trials, head.trials)
