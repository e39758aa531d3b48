"""The paired sequential test: map both sides' outcomes so far to a trial request or a final result."""

from collections.abc import Sequence
from math import ceil, log, sqrt

import numpy as np
import scipy
from msgspec.structs import replace
from numpy.typing import ArrayLike

from errorbar.stats.gate.decision import DecisionReason, DropEstimate, GateVerdict
from errorbar.stats.gate.paired_case_tests import PAIRED_TEST_TRIALS, TRIAGE_TRIALS
from errorbar.stats.gate.paired_coupling import HeadTrials
from errorbar.stats.gate.paired_history import (
    IMPROVEMENT_Z,
    compare_totals,
    compute_normal_interval,
    compute_z_score,
)
from errorbar.stats.gate.paired_records import EarlierRun, PairedTestResult, PairedTrialRequest, TrialTotals
from errorbar.stats.gate.paired_state import PairedState
from errorbar.stats.gate.paired_suite_test import LOOK_MEAN_PAIRS, PairedSuiteTest
from errorbar.stats.gate.settings import FALSE_NEGATIVE_RATE, SequentialGateSettings, compute_detectable_z
from errorbar.stats.gate.suite_test import DropStatistic
from errorbar.stats.validation import ROUNDING_TOLERANCE, Counts, Floats, to_count_array

# The early passes are tuned to a drift of the default tolerance. A drop that other cases lose, or that
# multiplies a rare failure rate, must be this much larger to be detected as often.
DEFAULT_TOLERANCE_MARGIN = 1.3


class PairedGate:
    """A sequential test of a head against a base that is run beside it.

    If both are the same system, the verdict is `regression` with a probability of at most α, for any
    `history` and under any effect that both sides share. `earlier_runs` holds the `evidence` of earlier runs
    of the same base and head, oldest first. `settings.max_calls` counts the trials of both sides.
    `has_recordings` marks the cases whose first head trial can replay a trial of the history.
    """

    def __init__(
        self,
        case_count: int,
        settings: SequentialGateSettings | None = None,
        *,
        history: TrialTotals | None = None,
        earlier_runs: Sequence[EarlierRun] = (),
        has_recordings: ArrayLike = False,
    ) -> None:
        if case_count < 1:
            raise ValueError(f"case_count must be at least 1, not {case_count}")
        self.case_count, self.earlier_runs = case_count, tuple(earlier_runs)
        self.has_recordings = np.broadcast_to(np.asarray(has_recordings, np.bool_), case_count)
        self.settings = settings = settings or SequentialGateSettings()
        self.history = history = history or TrialTotals.create_empty(case_count)
        if len(history.trials) != case_count:
            raise ValueError(f"history must have {case_count} cases, not {len(history.trials)}")
        if not ((history.sums >= 0) & (history.sums <= history.trials + 1e-5)).all():
            raise ValueError("history must come from outcomes between 0 and 1")
        first_look = 2 * case_count * (settings.repeat or 1)
        if settings.max_calls is not None and settings.max_calls < first_look:
            raise ValueError(
                f"max_calls is {settings.max_calls}, but the first look at both sides takes {first_look}"
            )

    def step(
        self,
        base_values: ArrayLike,
        base_counts: ArrayLike,
        head_values: ArrayLike,
        head_counts: ArrayLike,
        replay_flags: Counts | None = None,
    ) -> PairedTrialRequest | PairedTestResult:
        """Return the next trial request, or the final result.

        A side's values are cases × trials, and row i has its first `counts[i]` entries filled.
        `replay_flags` has the `ReplayFlag` bits of each entry of `head_values`.
        """
        state, request = self._replay_rounds(base_values, base_counts, head_values, head_counts, replay_flags)
        return request or self.build_result(state)

    def conclude(
        self,
        base_values: ArrayLike,
        base_counts: ArrayLike,
        head_values: ArrayLike,
        head_counts: ArrayLike,
        replay_flags: Counts | None = None,
    ) -> PairedTestResult:
        """Return the result when no more trials can be run. It is never a pass if trials are missing."""
        state, request = self._replay_rounds(base_values, base_counts, head_values, head_counts, replay_flags)
        return self.build_result(state, unfinished=request is not None)

    def create_state(self) -> PairedState:
        return PairedState(self.settings, self.history, self.earlier_runs, self.has_recordings)

    def _validate_outcomes(self, side: str, values: ArrayLike, counts: ArrayLike) -> tuple[Floats, Counts]:
        matrix = np.asarray(values, np.float64)
        if matrix.ndim != 2 or len(matrix) != self.case_count:
            raise ValueError(
                f"{side}_values must have {self.case_count} rows, one per case, not shape {matrix.shape}"
            )
        filled = np.broadcast_to(to_count_array(counts, f"{side}_counts"), len(matrix))
        if filled.max() > matrix.shape[1]:
            raise ValueError(
                f"{side}_counts has a maximum of {filled.max()}, but there are {matrix.shape[1]} columns"
            )
        is_invalid = ~((matrix >= 0) & (matrix <= 1)) & (np.arange(matrix.shape[1]) < filled[:, None])
        if is_invalid.any():
            raise ValueError(f"{side}_values must be between 0 and 1, not {matrix[is_invalid][0]}")
        return matrix, filled

    def _replay_rounds(
        self,
        base_values: ArrayLike,
        base_counts: ArrayLike,
        head_values: ArrayLike,
        head_counts: ArrayLike,
        replay_flags: Counts | None,
    ) -> tuple[PairedState, PairedTrialRequest | None]:
        base, base_filled = self._validate_outcomes("base", base_values, base_counts)
        head, head_filled = self._validate_outcomes("head", head_values, head_counts)
        state, head_trials = self.create_state(), HeadTrials.from_flags(head, replay_flags)
        while (request := state.get_request()) is not None:
            if (request.base_trials > base_filled).any() or (request.head_trials > head_filled).any():
                break
            state.consume_round(request, base, head_trials)
        return state, request

    def build_result(self, state: PairedState, *, unfinished: bool = False) -> PairedTestResult:
        suite, retests, head = state.suite, state.retests, state.head
        reason = self._determine_reason(state, unfinished)
        fraction = state.case_fraction
        tolerance = self.settings.tolerance or suite.tolerance * fraction
        detectable_drop = self._compute_detectable_drop(suite) * fraction
        if len(state.touched_indices) < self.case_count:
            # One trial of each case misses a change to fewer trials than this too often.
            detectable_drop = min(max(detectable_drop, -log(FALSE_NEGATIVE_RATE) / self.case_count), 1.0)
            tolerance = self.settings.tolerance or max(tolerance, -log(FALSE_NEGATIVE_RATE) / self.case_count)
        if self.settings.repeat is not None and self.settings.tolerance is None:
            tolerance = detectable_drop
        is_retested = retests.is_failing & (head.trials >= (TRIAGE_TRIALS if state.is_regression else 1))
        is_stale = retests.is_fixed | retests.is_failing
        is_stale[[case.case_index for case in retests.broken + retests.unproven]] = True
        has_improved = any(
            statistic and compute_z_score(statistic) < -IMPROVEMENT_Z
            for statistic in (suite.fresh_statistic, compare_totals(self.history, head))
        )
        base_unconditional_trials, head_unconditional_trials = state.count_unconditional_trials()
        return PairedTestResult(
            reason=reason,
            drop=self._compute_interval(suite, fraction),
            p_value=suite.p_value,
            tolerance=tolerance,
            minimum_detectable_drop=detectable_drop,
            broken=tuple(retests.broken),
            unproven=tuple(retests.unproven),
            retest_cases=tuple(np.flatnonzero(is_retested).tolist()),
            required_calls=self._estimate_calls(state) if reason is DecisionReason.CALL_LIMIT else None,
            required_baseline_trials=None,
            trials=head.trials,
            unconditional_trials=head_unconditional_trials,
            rounds=state.rounds,
            run_noise=None,
            base_trials=state.base.trials,
            base_unconditional_trials=base_unconditional_trials,
            screened=suite.statistic is not None and suite.fresh_statistic is None,
            base_drift=_scale_estimate(suite.base_drift, fraction) if suite.base_drift else None,
            touched_count=len(state.touched_indices),
            head_inherits_history=reason.verdict is GateVerdict.PASS and not has_improved,
            stale_cases=tuple(np.flatnonzero(is_stale).tolist()),
            evidence=self._build_evidence(state, reason.verdict),
        )

    def _build_evidence(self, state: PairedState, verdict: GateVerdict) -> EarlierRun | None:
        is_regression = state.is_regression
        broken_cases = tuple(case.case_index for case in state.retests.broken)
        if verdict is GateVerdict.INCONCLUSIVE and self.earlier_runs:
            # Only a pass clears an earlier regression.
            is_regression, broken_cases = (
                self.earlier_runs[-1].is_regression,
                self.earlier_runs[-1].broken_cases,
            )
        if (fresh := state.suite.fresh_statistic) is not None:
            fraction = state.case_fraction
            return EarlierRun(
                is_regression, fresh.drop * fraction, fresh.variance * fraction**2, broken_cases
            )
        # A case that broke during the screen leaves no pairs, so the drop gets a negligible weight.
        return EarlierRun(is_regression, 0.0, 1.0, broken_cases) if broken_cases else None

    def _determine_reason(self, state: PairedState, unfinished: bool) -> DecisionReason:
        if state.suite.reason is DecisionReason.SUITE_DROP:
            return DecisionReason.SUITE_DROP
        if state.has_blocking_case:
            return DecisionReason.BROKEN_CASE
        if unfinished:
            return DecisionReason.UNFINISHED
        if self.settings.block_broken and state.retests.unproven:
            return DecisionReason.UNPROVEN_CASE
        if self.settings.block_broken and state.retests.is_failing.any():
            return DecisionReason.CALL_LIMIT
        return state.suite.reason or DecisionReason.CALL_LIMIT

    def _compute_interval(self, suite: PairedSuiteTest, case_fraction: float) -> DropEstimate | None:
        """Return the drop, with a lower bound that is above 0 exactly when the drop is significant."""
        if suite.statistic is None:
            return None
        # The added variance is that of one more failure, so that constant outcomes give a nonzero width.
        statistic = DropStatistic(suite.statistic.drop, suite.statistic.variance + suite.trial_weight**2)
        interval = _scale_estimate(compute_normal_interval(statistic, self.settings.alpha / 2), case_fraction)
        if suite.p_value is None:
            return replace(interval, low=min(interval.low, 0.0))
        return replace(interval, low=max(interval.low, ROUNDING_TOLERANCE))

    def _compute_detectable_drop(self, suite: PairedSuiteTest) -> float:
        """Return the drop that the gate would have detected with 80% power."""
        if suite.statistic is None:
            return 1.0
        # Even with zero variance, a drop must produce enough discordant pairs to be significant.
        failure_count = ceil(-log(self.settings.suite_alpha, 2))
        noiseless = (
            float(scipy.special.gammaincinv(failure_count, 1 - FALSE_NEGATIVE_RATE)) * suite.trial_weight
        )
        noisy = compute_detectable_z(self.settings.suite_alpha) * sqrt(suite.statistic.variance)
        detectable_drop = min(1.0, max(noisy, noiseless))
        if suite.reason is DecisionReason.WITHIN_TOLERANCE and self.settings.repeat is None:
            # A drop of the tolerance would have continued to the later looks.
            is_default = self.settings.tolerance is None
            return min(suite.tolerance * (DEFAULT_TOLERANCE_MARGIN if is_default else 1), 1.0)
        return detectable_drop

    def _estimate_calls(self, state: PairedState) -> int:
        """Return a `max_calls` that should give a decision, or the calls of the fixed repeats that would."""
        suite = state.suite
        calls = int(state.base.trials.sum() + state.head.trials.sum())
        retest_calls = 2 * PAIRED_TEST_TRIALS[-1] * int(state.retests.is_failing.sum())
        if suite.reason is DecisionReason.WITHIN_TOLERANCE:
            return calls + retest_calls
        scale = max((suite.reference_drop / suite.tolerance) ** 2, 1)
        return max(ceil(2 * self.case_count * sum(LOOK_MEAN_PAIRS) * scale), 2 * calls) + retest_calls


def _scale_estimate(drop: DropEstimate, case_fraction: float) -> DropEstimate:
    """Convert a drop in the mean of the tested cases to a drop in the suite's mean."""
    return DropEstimate(drop.estimate * case_fraction, drop.low * case_fraction, drop.high * case_fraction)
