"""The screen: run the head alone against the history, until it passes or the base must run too."""

import numpy as np

from errorbar.stats.gate import paired_history
from errorbar.stats.gate.paired_allocation import add_trials, estimate_case_variances, list_subset_masks
from errorbar.stats.gate.paired_likelihood import DropLogRatios, select_reliable_cases
from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.gate.rate_posterior import estimate_case_moments
from errorbar.stats.validation import Counts

# Each look adds this fraction to the head's trials, up to the history's mean count, clipped to this range.
LOOK_GROWTH = 0.2
MEAN_TRIAL_LIMITS = (3, 10)


class ScreenSchedule:
    """The trial totals of the screen's next look.

    They affect cost and power, but not the false positive rate: the pairs have their own schedule.
    """

    def __init__(self, history: TrialTotals, min_history_trials: int, max_calls: float) -> None:
        self._history, self._max_calls = history, max_calls
        self._is_thin = history.trials < min_history_trials
        self._subsets = list_subset_masks(len(history.trials))
        self._probe_count = paired_history.count_first_probes(len(history.trials))
        self._probes = paired_history.select_probe_cases(history, self._probe_count)
        self.head_trials: Counts = self._subsets[0]

    @property
    def base_trials(self) -> Counts:
        """The probes, and as many trials as bring a case's history up to the head's count."""
        trials = np.maximum(
            np.minimum(self._probes, self.head_trials), self.head_trials - self._history.trials
        )
        return np.where(self._is_thin, self.head_trials, trials)

    def add_subset(self) -> None:
        self.head_trials = next(mask for mask in self._subsets if mask.sum() > self.head_trials.sum())

    def add_probes(self) -> bool:
        """Double the sample of cases that run on the base, and return whether that added any."""
        earlier_count = self._probes.sum()
        self._probe_count *= 2
        probes = paired_history.select_probe_cases(self._history, self._probe_count)
        if probes.sum() == earlier_count or 2 * self.head_trials.sum() > self._max_calls:
            return False
        self._probes = probes
        return True

    def add_head_trials(self, log_ratios: DropLogRatios | None) -> bool:
        """Add trials where they best test the likelier kind of drop, and return whether any were added.

        `log_ratios` is `None` for a test of the plain mean.
        """
        history, trials = self._history, self.head_trials
        total = int(trials.sum())
        limit = float(np.clip(history.trials.mean(), *MEAN_TRIAL_LIMITS)) * len(trials)
        added_count = int(np.ceil(LOOK_GROWTH * total))
        # The screen leaves enough calls for the paired test to follow it.
        if total + added_count > min(limit, self._max_calls / 3):
            return False
        if log_ratios is None:
            self.head_trials = add_trials(trials, np.sqrt(estimate_case_variances(history)), added_count)
        elif log_ratios.reliable > log_ratios.drift and (is_reliable := select_reliable_cases(history)).any():
            self.head_trials = add_trials(trials, is_reliable.astype(np.float64), added_count)
        else:
            # The information about a drift is highest if both sides' trials follow the standard deviations.
            deviations = np.sqrt(estimate_case_moments(history)[1]) * np.maximum(history.trials, 1)
            self.head_trials = add_trials(trials + history.trials, deviations, added_count) - history.trials
        return True
