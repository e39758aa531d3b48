"""The state of the paired gate: which cases are tested, and the trials that its tests need next."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from errorbar.stats.gate.decision import DecisionReason
from errorbar.stats.gate.paired_allocation import list_subset_masks
from errorbar.stats.gate.paired_case_tests import PairedCaseRetests
from errorbar.stats.gate.paired_coupling import HeadTrials, ReplayFlag
from errorbar.stats.gate.paired_history import MIN_SCREENING_TRIALS
from errorbar.stats.gate.paired_records import EarlierRun, PairedTrialRequest, TrialTotals
from errorbar.stats.gate.paired_suite_test import SUBSET_ALPHA_FRACTION, PairedSuiteTest, SuiteScope
from errorbar.stats.gate.settings import SequentialGateSettings
from errorbar.stats.validation import Counts, Floats

# If a case is untouched, the suite's level is split among three tests: the looks at a subset that came
# before, the test of the touched cases, and the test of all coupled pairs that may replace it.
TOUCHED_ALPHA_FRACTION = 0.8
COUPLED_ALPHA_FRACTION = 1 - TOUCHED_ALPHA_FRACTION - SUBSET_ALPHA_FRACTION


class PairedState:
    """The state of the test after some rounds. Trials that it did not request are ignored."""

    def __init__(
        self,
        settings: SequentialGateSettings,
        history: TrialTotals,
        earlier_runs: Sequence[EarlierRun],
        has_recordings: NDArray[np.bool_],
    ) -> None:
        self._settings, self._history, self._earlier_runs = settings, history, earlier_runs
        self._case_count = case_count = len(history.trials)
        self.base = self.head = TrialTotals.create_empty(case_count)
        self.rounds = 0
        unpaired_count = int(has_recordings.sum()) if settings.repeat is None else 0
        self.suite = PairedSuiteTest(
            _reserve_calls(settings, unpaired_count), history, earlier_runs, SuiteScope()
        )
        earlier_broken = earlier_runs[-1].broken_cases if earlier_runs else ()
        self.retests = PairedCaseRetests(history, settings.alpha, earlier_broken)
        self._stale_counts = self._first_base_trials = self.head.trials
        self._is_touched = np.ones(case_count, np.bool_)
        self.touched_indices: Counts = np.arange(case_count)
        # The first trials find the touched cases. They need no base trial where there is one to replay.
        self._replay_requests: list[PairedTrialRequest] = []
        if has_recordings.any() and settings.repeat is None:
            needs_base = ~has_recordings & (history.trials < MIN_SCREENING_TRIALS)
            subsets = list_subset_masks(case_count)
            masks = [subsets[0], subsets[-1]][: len(subsets)]
            self._replay_requests = [PairedTrialRequest(mask * needs_base, mask) for mask in masks]

    @property
    def has_blocking_case(self) -> bool:
        return self._settings.block_broken and bool(self.retests.broken)

    @property
    def is_regression(self) -> bool:
        return self.suite.reason is DecisionReason.SUITE_DROP or self.has_blocking_case

    @property
    def case_fraction(self) -> float:
        """The fraction of the cases that `suite` tests."""
        return len(self.touched_indices) / self._case_count if self._is_partial else 1.0

    @property
    def _is_partial(self) -> bool:
        return 0 < len(self.touched_indices) < self._case_count

    def get_request(self) -> PairedTrialRequest | None:
        """Return the next round's trial totals, or `None` if none are needed or `max_calls` forbids them."""
        if self._replay_requests:
            return self._replay_requests[0]
        base, head = self.base.trials, self.head.trials
        # Retests wait for every case's first trial, because a subset with many failures ends sooner.
        choices = []
        if head.all() or self.is_regression:
            choices = [
                self.retests.get_requested_trials(
                    self.base, self.head, self._stale_counts, is_settled=self.is_regression
                )
            ]
        if self.suite.reason is None and not self.is_regression:
            look_base, look_head = self._get_look_trials()
            look = np.maximum(look_base, base), np.maximum(look_head, head)
            combined = [
                (np.maximum(look[0], retest[0]), np.maximum(look[1], retest[1])) for retest in choices
            ]
            choices = [*combined, look, *choices]
        call_count, max_calls = base.sum() + head.sum(), self._settings.max_calls or np.inf
        for base_trials, head_trials in choices:
            if call_count < base_trials.sum() + head_trials.sum() <= max_calls:
                return PairedTrialRequest(base_trials, head_trials)
        return None

    def consume_round(self, request: PairedTrialRequest, base_values: Floats, head: HeadTrials) -> None:
        """Read one round's trials, and evaluate every look that they complete."""
        had_first_trials = self.head.trials.all()
        self.base = TrialTotals.from_matrix(base_values, request.base_trials)
        self.head = TrialTotals.from_matrix(head.values, request.head_trials)
        self.rounds += 1
        if head.flags is not None:
            self._stale_counts = head.count_flagged(ReplayFlag.STALE, request.head_trials)
        if self._replay_requests:
            # If the subset replayed nothing, as with another model, the usual looks may end sooner.
            has_replayed = head.count_flagged(
                ReplayFlag.HAS_REPLAYED | ReplayFlag.UNTOUCHED, request.head_trials
            ).any()
            self._replay_requests = self._replay_requests[1:] if has_replayed else []
            if self._replay_requests:
                return
        if head.flags is not None and self._settings.repeat is None and not self.is_regression:
            if not had_first_trials:
                self._exclude_untouched_cases(head)
            elif self._is_partial and head.is_touched_at_random(self.head.trials, self.touched_indices):
                self._include_all_cases()
        self._evaluate_looks(base_values, head)
        is_touched = self._is_touched
        if not self.head.trials.all():
            is_touched = ~head.select_untouched_cases(self.head.trials)
        self.retests.update(base_values, self.base, head, self.head, self._stale_counts, is_touched)

    def count_unconditional_trials(self) -> tuple[Counts, Counts]:
        """Return each side's count of leading trials that did not depend on the case's own outcomes."""
        base, head = self.suite.base_unconditional_trials, self.suite.head_unconditional_trials
        return (
            np.maximum(self._expand_counts(base), self._first_base_trials),
            np.maximum(self._expand_counts(head), np.minimum(self.head.trials, 1)),
        )

    def _exclude_untouched_cases(self, head: HeadTrials) -> None:
        """Restrict the tests to the touched cases, once every case has its first trial."""
        is_untouched = head.select_untouched_cases(self.head.trials)
        if not (self.head.trials.all() and is_untouched.any()):
            return
        self._first_base_trials = np.minimum(self.base.trials, 1)
        self._is_touched, self.touched_indices = ~is_untouched, np.flatnonzero(~is_untouched)
        if is_untouched.all():
            self.suite = PairedSuiteTest(self._settings, self._history, (), SuiteScope())
            self.suite.pass_untouched()
            return
        spent_calls = int(
            (self.base.trials + self.head.trials) @ is_untouched + self._stale_counts @ ~is_untouched
        )
        self.suite = PairedSuiteTest(
            _reserve_calls(self._settings, spent_calls),
            self._history.select_cases(self.touched_indices),
            self._earlier_runs,
            SuiteScope(self.case_fraction, TOUCHED_ALPHA_FRACTION),
        )

    def _include_all_cases(self) -> None:
        self._is_touched, self.touched_indices = np.ones_like(self._is_touched), np.arange(self._case_count)
        scope = SuiteScope(alpha_fraction=COUPLED_ALPHA_FRACTION, is_coupled=True)
        self.suite = PairedSuiteTest(self._settings, self._history, self._earlier_runs, scope)

    def _evaluate_looks(self, base_values: Floats, head: HeadTrials) -> None:
        if self._is_partial:
            base_values, head = base_values[self.touched_indices], head.select_cases(self.touched_indices)
        while self.suite.reason is None:
            base_trials, head_trials = self._get_look_trials()
            if (base_trials > self.base.trials).any() or (head_trials > self.head.trials).any():
                break
            self.suite.evaluate_look(base_values, head)

    def _get_look_trials(self) -> tuple[Counts, Counts]:
        base, head = map(self._expand_counts, self.suite.get_requested_trials())
        return base, head if self.suite.is_screening else head + self._stale_counts

    def _expand_counts(self, counts: Counts) -> Counts:
        """Return the counts of the tested cases, with 0 for every other case."""
        if not self._is_partial:
            return counts
        expanded = np.zeros(self._case_count, np.int64)
        expanded[self.touched_indices] = counts
        return expanded


def _reserve_calls(settings: SequentialGateSettings, call_count: int) -> SequentialGateSettings:
    if settings.max_calls is None:
        return settings
    return replace(settings, max_calls=max(settings.max_calls - call_count, 1))
