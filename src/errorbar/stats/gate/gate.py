"""The sequential test: map the outcomes so far to a trial request or a final result."""

from math import ceil, sqrt

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from errorbar.stats.gate.alpha_spending import (
    MAIN_LOOK_ALPHA_FRACTION,
    MAIN_LOOK_TRIALS,
    build_look_schedule,
    list_look_trial_counts,
)
from errorbar.stats.gate.baseline import BaselineTotals
from errorbar.stats.gate.case_tests import CaseRetests
from errorbar.stats.gate.decision import DecisionReason, GateVerdict, SequentialTestResult, TrialRequest
from errorbar.stats.gate.settings import (
    MAX_DEFAULT_TOLERANCE,
    REFERENCE_REPEATS,
    SequentialGateSettings,
    compute_default_tolerance,
    compute_detectable_z,
    compute_minimum_detectable_drop,
    lacks_variance_estimate,
)
from errorbar.stats.gate.suite_test import (
    LookResult,
    compute_look_result,
    estimate_trial_variance,
    get_look_trials,
)
from errorbar.stats.validation import ROUNDING_TOLERANCE, Counts, Floats, to_count_array

# After a regression is significant, retests continue only for up to this many cases, to identify them.
MAX_RETESTS_AFTER_REGRESSION = 20
# A look of this many calls waits for the retests, which may prove a regression first. A smaller look shares
# their round, because each round adds latency.
MIN_DEFERRED_LOOK_CALLS = 500


class SequentialState:
    """The state of the test after some rounds. Trials that it did not request are ignored."""

    def __init__(
        self,
        baseline: BaselineTotals,
        settings: SequentialGateSettings,
        tolerance: float,
        run_variance: float,
    ) -> None:
        self._baseline, self._settings = baseline, settings
        self._tolerance, self._run_variance = tolerance, run_variance
        self._head = np.full((baseline.case_count, 1), np.nan)
        self.trial_counts: Counts = np.zeros(baseline.case_count, np.int64)
        self.rounds = 0
        self.retests = CaseRetests(baseline, settings.alpha)
        self._reset_looks(baseline.scored)
        self._next_look_trials = self._get_next_look_trials()

    def _reset_looks(self, scored: bool) -> None:
        self.scored = scored
        self.looks = build_look_schedule(
            self._settings, self._baseline.case_count, self._baseline.trials_per_case, scored
        )
        self.look_results: list[LookResult] = []

    @property
    def suite_dropped(self) -> bool:
        return bool(self.look_results) and self.look_results[-1].significant

    @property
    def suite_passed(self) -> bool:
        if not self.look_results or self.suite_dropped:
            return False
        if self._settings.repeat is not None and self._settings.tolerance is None:
            # Fixed repeats require only the power that they have. But neither a low repeat count nor variance
            # between the baseline's runs may let an arbitrarily large drop pass.
            limit = self._tolerance if self._baseline.run_noise else MAX_DEFAULT_TOLERANCE
            return self.look_results[-1].mean.drop <= limit + ROUNDING_TOLERANCE
        return self.look_results[-1].excludes_drop(self._tolerance)

    @property
    def has_blocking_case(self) -> bool:
        return self._settings.block_broken and bool(self.retests.broken)

    def get_requested_trials(self) -> Counts | None:
        """Return the next round's trial totals, or `None` if none are needed or `max_calls` forbids them."""
        retests = self.retests
        retest_totals = self.trial_counts.copy()
        if len(retests.case_indices) <= MAX_RETESTS_AFTER_REGRESSION or not (
            self.suite_dropped or self.has_blocking_case
        ):
            retest_totals[retests.case_indices] = np.maximum(
                self.trial_counts[retests.case_indices], retests.requested_trials
            )
        look_totals = self._next_look_trials
        choices = [retest_totals]
        if look_totals is not None:
            choices = [np.maximum(retest_totals, look_totals), retest_totals, look_totals]
            look_calls = (choices[0] - retest_totals).sum()
            if self.look_results and self._settings.block_broken and look_calls >= MIN_DEFERRED_LOOK_CALLS:
                choices = [retest_totals, look_totals]
        max_calls = self._settings.max_calls or np.inf
        return next(
            (totals for totals in choices if self.trial_counts.sum() < totals.sum() <= max_calls), None
        )

    def consume_round(self, requested_trials: Counts, values: Floats) -> None:
        """Read one round's trials from `values`, and evaluate every look that they complete."""
        width = max(int(requested_trials.max()), self._head.shape[1])
        columns = np.arange(width)
        rows, trials = np.nonzero(
            (columns >= self.trial_counts[:, None]) & (columns < requested_trials[:, None])
        )
        new_outcomes = values[rows, trials]
        in_range = (new_outcomes >= 0) & (new_outcomes <= 1)
        if not in_range.all():
            raise ValueError(f"values must be between 0 and 1, not {new_outcomes[~in_range][0]}")
        if width > self._head.shape[1]:
            extra = np.full((len(requested_trials), width - self._head.shape[1]), np.nan)
            self._head = np.hstack([self._head, extra])
        self._head[rows, trials] = new_outcomes
        self.trial_counts, self.rounds = requested_trials, self.rounds + 1

        if not self.scored and ((new_outcomes > 0) & (new_outcomes < 1)).any():
            self._reset_looks(scored=True)
        while (needed := self._get_next_look_trials()) is not None and (needed <= self.trial_counts).all():
            look = self.looks[len(self.look_results)]
            self.look_results.append(
                compute_look_result(self._baseline, look, self._head, self.scored, self._run_variance)
            )
        self.retests.advance_stages(self._head, self.trial_counts, self.scored)
        # A case that has just become significant can end the looks.
        self._next_look_trials = self._get_next_look_trials() if self.has_blocking_case else needed

    def _get_next_look_trials(self) -> Counts | None:
        if self.suite_dropped or self.suite_passed or len(self.look_results) == len(self.looks):
            return None
        if self.has_blocking_case and self.look_results:
            return None
        return np.maximum(
            self.trial_counts, get_look_trials(self._baseline, self.looks[len(self.look_results)], self._head)
        )


class SequentialGate:
    """A sequential test of a head against a baseline.

    If no case got worse, the verdict is `regression` with a probability of at most α. If the suite's mean
    fell by an explicit tolerance, it is `pass` with a probability of at most about 0.2. The default tolerance
    is looser: 0.25 for a drift, and up to 0.5 if only reliable cases dropped.
    """

    def __init__(self, baseline: BaselineTotals, settings: SequentialGateSettings | None = None) -> None:
        self.baseline = baseline
        self.settings = settings = settings or SequentialGateSettings()
        first_round = baseline.case_count * (settings.repeat or 1)
        if settings.max_calls is not None and settings.max_calls < first_round:
            raise ValueError(f"max_calls is {settings.max_calls}, but the first round takes {first_round}")
        self.tolerance = settings.tolerance or compute_default_tolerance(baseline, settings.alpha)
        self._run_variance = baseline.compute_run_variance(settings.alpha)

    def step(
        self, values: ArrayLike, counts: ArrayLike | None = None, *, skip_estimates: bool = False
    ) -> TrialRequest | SequentialTestResult:
        """Return the next trial request, or the final result.

        `values` is cases × trials, and row i has its first `counts[i]` entries filled (all, by default).
        `skip_estimates` omits `drop` and `p_value`, which can dominate the run time.
        """
        state, requested_trials = self._replay_rounds(*self._validate_outcomes(values, counts))
        return (
            self._build_result(state, skip_estimates=skip_estimates)
            if requested_trials is None
            else TrialRequest(requested_trials)
        )

    def conclude(self, values: ArrayLike, counts: ArrayLike | None = None) -> SequentialTestResult:
        """Return the result when no more trials can be run. It is never a pass if trials are missing.

        A regression is returned if it is significant even with every missing trial counted as a pass.
        """
        values, counts = self._validate_outcomes(values, counts)
        state, requested_trials = self._replay_rounds(values, counts)
        if requested_trials is None:
            result, last_result = self._build_result(state), state.look_results[-1]
            if last_result.significant:
                return result
            # Compute a p-value that was screened out. If not significant, it is reported above α.
            corrected = (
                max(last_result.compute_p_value() / last_result.look.alpha, 1.001) * self.settings.alpha
            )
            return replace(result, p_value=min(1.0, corrected))
        observed_result = self._build_result(state, unfinished=True)
        if observed_result.verdict is GateVerdict.REGRESSION:
            return observed_result
        while requested_trials is not None:
            padded = np.pad(values, [(0, 0), (0, max(0, int(requested_trials.max()) - values.shape[1]))])
            state.consume_round(
                requested_trials, np.where(np.arange(padded.shape[1]) < counts[:, None], padded, 1.0)
            )
            requested_trials = state.get_requested_trials()
        best_case_result = self._build_result(state)
        if best_case_result.verdict is not GateVerdict.REGRESSION:
            return observed_result
        return replace(
            best_case_result,
            # Assumed passes understate the drop, so only its lower bound still holds.
            drop=best_case_result.drop and replace(best_case_result.drop, high=1.0),
            broken=tuple(
                replace(case, trials=min(case.trials, int(counts[case.case_index])))
                for case in best_case_result.broken
            ),
            trials=np.minimum(best_case_result.trials, counts),
            unconditional_trials=np.minimum(best_case_result.unconditional_trials, counts),
        )

    def _validate_outcomes(self, values: ArrayLike, counts: ArrayLike | None) -> tuple[Floats, Counts]:
        matrix = np.asarray(values, np.float64)
        if matrix.ndim != 2 or len(matrix) != self.baseline.case_count:
            raise ValueError(
                f"values must have {self.baseline.case_count} rows, one per case, not shape {matrix.shape}"
            )
        filled = np.broadcast_to(
            to_count_array(matrix.shape[1] if counts is None else counts, "counts"), len(matrix)
        )
        if filled.max() > matrix.shape[1]:
            raise ValueError(
                f"counts has a maximum of {filled.max()}, but values has {matrix.shape[1]} columns"
            )
        return matrix, filled

    def _replay_rounds(self, values: Floats, counts: Counts) -> tuple[SequentialState, Counts | None]:
        state = SequentialState(self.baseline, self.settings, self.tolerance, self._run_variance)
        while (requested_trials := state.get_requested_trials()) is not None and (
            requested_trials <= counts
        ).all():
            state.consume_round(requested_trials, values)
        return state, requested_trials

    def _build_result(
        self, state: SequentialState, *, unfinished: bool = False, skip_estimates: bool = False
    ) -> SequentialTestResult:
        last_result = state.look_results[-1] if state.look_results else None
        reason, required_calls, required_baseline_trials = self._determine_reason(state, unfinished)
        tolerance, detectable_drop = self.tolerance, 1.0
        if last_result is not None:
            power_look = state.look_results[0] if state.suite_passed else last_result
            detectable_drop = compute_minimum_detectable_drop(
                self.baseline,
                power_look.look.constant_trials,
                power_look.mean.variance,
                power_look.look.alpha,
            )
            if self.settings.repeat is not None and self.settings.tolerance is None:
                if reason in (
                    DecisionReason.WITHIN_TOLERANCE,
                    DecisionReason.SUITE_DROP,
                    DecisionReason.BROKEN_CASE,
                ):
                    tolerance = detectable_drop = self._compute_fixed_repeat_detectable_drop(
                        detectable_drop, last_result
                    )
            elif state.suite_passed:
                detectable_drop = max(
                    min(detectable_drop, tolerance), self._compute_baseline_noise_floor(last_result)
                )
        reported_look = None if skip_estimates else last_result
        return SequentialTestResult(
            reason=reason,
            drop=reported_look.compute_interval() if reported_look else None,
            p_value=reported_look.p_value * self.settings.alpha / reported_look.look.alpha
            if reported_look and reported_look.significant
            else None,
            tolerance=tolerance,
            minimum_detectable_drop=detectable_drop,
            broken=tuple(state.retests.broken),
            unproven=tuple(state.retests.unproven),
            retest_cases=tuple(state.retests.case_indices.tolist()) if state.rounds else (),
            required_calls=required_calls,
            required_baseline_trials=required_baseline_trials,
            trials=state.trial_counts,
            unconditional_trials=last_result.unconditional_trials if last_result else state.trial_counts,
            rounds=state.rounds,
            run_noise=self.baseline.run_noise,
        )

    def _compute_fixed_repeat_detectable_drop(self, detectable_drop: float, last_result: LookResult) -> float:
        """Return the smallest drop that fixed repeats block, as significant or above the tolerance."""
        standard_error = sqrt(max(last_result.mean.variance - last_result.significance_only_variance, 0.0))
        blocked_drop = self.tolerance + compute_detectable_z(0.5) * standard_error
        return min(detectable_drop, blocked_drop) if self.baseline.run_noise else detectable_drop

    def _compute_baseline_noise_floor(self, last_result: LookResult) -> float:
        """Return the drop that the sampling error of a baseline without a variance estimate can hide, or 0.

        Such a baseline's tolerance ignores its variance, which only the head's trials reveal. If the variance
        is large, a pass verdict selects for baselines whose sample mean is below the true mean.
        """
        if not lacks_variance_estimate(self.baseline):
            return 0.0
        variance = estimate_trial_variance(self.baseline, last_result, self._run_variance) * (
            1 + 1 / REFERENCE_REPEATS
        )
        return min(1.0, compute_detectable_z(self.settings.alpha) * sqrt(variance))

    def _determine_reason(
        self, state: SequentialState, unfinished: bool
    ) -> tuple[DecisionReason, int | None, int | None]:
        """Return the stop reason, and the calls and baseline trials that would give a decision."""
        retests, blocking = state.retests, self.settings.block_broken
        if state.suite_dropped:
            return DecisionReason.SUITE_DROP, None, None
        if state.has_blocking_case:
            return DecisionReason.BROKEN_CASE, None, None
        if unfinished:
            return DecisionReason.UNFINISHED, None, None
        if blocking and retests.unproven:
            return (
                DecisionReason.UNPROVEN_CASE,
                None,
                max(case.required_baseline_trials or 0 for case in retests.unproven),
            )

        reruns = int(np.maximum(retests.next_test_trials - state.trial_counts[retests.case_indices], 0).sum())
        calls_made = int(state.trial_counts.sum())
        if state.suite_passed:
            if blocking and reruns:
                return DecisionReason.CALL_LIMIT, calls_made + reruns, None
            return DecisionReason.WITHIN_TOLERANCE, None, None

        last_result = state.look_results[-1]
        estimator = SampleSizeEstimator(
            self.baseline, self.settings, self.tolerance, last_result, self._run_variance
        )
        if (calls := estimator.estimate_calls(state.scored)) is not None:
            return DecisionReason.CALL_LIMIT, max(calls, calls_made) + reruns, None
        if estimator.run_variance_exceeds_limit:
            return DecisionReason.BETWEEN_RUN_VARIANCE, None, None
        return DecisionReason.INSUFFICIENT_BASELINE, None, estimator.estimate_baseline_trials()


class SampleSizeEstimator:
    """Estimates the sample size for a decision from the observed variance.

    A head whose drop is close to the decision boundary can need more.
    """

    def __init__(
        self,
        baseline: BaselineTotals,
        settings: SequentialGateSettings,
        tolerance: float,
        last_result: LookResult,
        run_variance: float,
    ) -> None:
        self._baseline, self._settings, self._tolerance, self._last_result = (
            baseline,
            settings,
            tolerance,
            last_result,
        )
        self._trial_variance = estimate_trial_variance(baseline, last_result, run_variance)
        alpha = settings.suite_alpha * MAIN_LOOK_ALPHA_FRACTION
        # The largest variance at which a drop of the tolerance is still detectable.
        self._max_variance = (tolerance / compute_detectable_z(alpha)) ** 2 - run_variance

    @property
    def run_variance_exceeds_limit(self) -> bool:
        return self._max_variance <= 0

    def estimate_calls(self, scored: bool) -> int | None:
        """Return the calls that would detect a drop of the tolerance, or `None` if no count would."""
        baseline = self._baseline
        remaining_variance = self._max_variance - self._trial_variance / baseline.trials_per_case
        if remaining_variance <= 0:
            return None
        trials = max(
            self._trial_variance / remaining_variance,
            3 / self._tolerance / baseline.case_count,
            self._last_result.look.varying_trials + 1,
        )
        if self._settings.repeat is not None:
            return ceil(trials) * baseline.case_count
        # A limit below the main look loses power, so advise one that is certain to reach it.
        trials = max(trials, MAIN_LOOK_TRIALS)
        look_trial_counts = list_look_trial_counts(
            self._settings, baseline.case_count, baseline.trials_per_case, scored
        )
        return next(
            (varying * baseline.case_count for _, varying in look_trial_counts if varying >= trials), None
        )

    def estimate_baseline_trials(self) -> int | None:
        """Return the baseline trials per case that detect the tolerance, given as many head trials."""
        if self.run_variance_exceeds_limit:
            return None
        return max(ceil(2 * self._trial_variance / self._max_variance), 2 * self._baseline.trials_per_case)
