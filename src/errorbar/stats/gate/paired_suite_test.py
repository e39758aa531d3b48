"""The looks at the suite's mean: first the screen against the history, then the test of fresh pairs."""

from collections.abc import Sequence
from math import log, sqrt

import numpy as np
import scipy
from msgspec import Struct

from errorbar.stats.gate import paired_history
from errorbar.stats.gate.decision import DecisionReason, DropEstimate
from errorbar.stats.gate.paired_allocation import (
    allocate_trials,
    clamp_default_tolerance,
    compute_reference_drop,
    estimate_case_variances,
    estimate_mean_variance,
    list_subset_masks,
)
from errorbar.stats.gate.paired_coupling import HeadTrials
from errorbar.stats.gate.paired_history import compare_totals, compute_trial_weight, compute_z_score
from errorbar.stats.gate.paired_likelihood import (
    DropLogRatios,
    compute_drop_log_ratios,
    compute_mean_log_ratio,
)
from errorbar.stats.gate.paired_records import EarlierRun, TrialTotals
from errorbar.stats.gate.paired_screen import ScreenSchedule
from errorbar.stats.gate.paired_sign_flips import SequentialSignFlipTest
from errorbar.stats.gate.settings import MAX_DEFAULT_TOLERANCE, SequentialGateSettings, compute_detectable_z
from errorbar.stats.gate.suite_test import MIN_TESTED_SCORE_DROP, DropStatistic
from errorbar.stats.validation import Counts, Floats

# For each look: the mean number of new pairs per case, and the fraction of α spent up to it.
LOOK_MEAN_PAIRS = (1, 1.15, 1.35, 1.7, 2.5, 4.2, 8)
LOOK_ALPHA_FRACTIONS = (0.01, 0.03, 0.08, 0.17, 0.33, 0.6, 1.0)
SUBSET_ALPHA_FRACTION = 0.005
# A tolerance below the reference drop enlarges the looks from the third on, by at most this factor
# unless `max_calls` sets the limit.
MAX_LOOK_SCALE = 8
# Log likelihood ratios below which the suite passes: at the screen's first look, with no screen, and after a
# screen or in a rerun. They do not affect the false positive rate.
SCREEN_PASS_LOG_RATIO = -1.4
PASS_LOG_RATIO = -1.0
STRICT_PASS_LOG_RATIO = -2.2
# The threshold for coupled pairs, whose ratio is that of an explicit tolerance.
COUPLED_PASS_LOG_RATIO = -0.85
# Further evidence costs more at each look of the screen, so its threshold rises by this much per unit of the
# logarithm of the mean trial count.
SCREEN_THRESHOLD_SLOPE = 0.6
# The threshold for the fresh pairs alone, which lets a build pass despite a history that is too high.
FRESH_PASS_LOG_RATIO = -3.5
# The screen ends above this ratio, or if a subset is this many standard errors below the history.
SCREEN_ESCALATION_LOG_RATIO = 4.5
SUBSET_ESCALATION_Z = 4.0
# A test of part of the suite allows at most this multiple of the default tolerance of a suite of its size,
# and at most this explicit tolerance.
MAX_PART_TOLERANCE_FACTOR = 2.5
MAX_PART_TOLERANCE = 0.5
# No exact tail is computed below this z-score. Skipping it cannot add false positives.
MIN_TESTED_Z = 1.0
# A rerun of a regression may pass on the pooled runs from this look on.
MIN_RERUN_LOOKS = 4
# The calls that the looks leave for retests of single cases, if `max_calls` is at least 10 times as many.
RESERVED_RETEST_CALLS = 48


class SuiteScope(Struct, frozen=True):
    """What one test of the mean covers. The default is the whole suite with independent sides."""

    # The tested cases, as a fraction of the suite. The others are untouched, so they do not drop.
    case_fraction: float = 1.0
    # The fraction of the suite's level that this test spends.
    alpha_fraction: float = 1.0
    # Whether most pairs have equal outcomes by replay, so that only the discordant pairs give the variance.
    is_coupled: bool = False


class PairedSuiteTest:
    """The state of the test of the suite's mean during one pass over the gate's rounds.

    The pairs of each look, and their weights, depend only on the history and on both sides' pooled outcomes
    at earlier looks. They are thus independent of the signs, and each look's estimate is unbiased.
    """

    def __init__(
        self,
        settings: SequentialGateSettings,
        history: TrialTotals,
        earlier_runs: Sequence[EarlierRun],
        scope: SuiteScope,
    ) -> None:
        self._settings, self._history, self._scope = settings, history, scope
        self._case_count = case_count = len(history.trials)
        self._max_calls = settings.max_calls or np.inf
        # Pooling only sustains or clears a regression, so it adds no false positives to the earlier run's.
        self._earlier_runs = earlier_runs if earlier_runs and earlier_runs[-1].is_regression else ()
        self._subsets = list_subset_masks(case_count)
        # A part has a wider tolerance for its size, so that a single trial of history can screen it.
        min_history_trials = paired_history.MIN_SCREENING_TRIALS if scope.case_fraction == 1 else 1
        self._has_deep_history = (history.trials >= paired_history.MIN_SCREENING_TRIALS).mean() >= 0.5
        self._screen: ScreenSchedule | None = None
        if (history.trials >= min_history_trials).mean() >= 0.5 and not (
            settings.repeat or self._earlier_runs or scope.is_coupled
        ):
            self._screen = ScreenSchedule(history, min_history_trials, self._max_calls)
        self._pass_log_ratio = STRICT_PASS_LOG_RATIO if self._screen else PASS_LOG_RATIO
        self._screened_base = self._screened_head = TrialTotals.create_empty(case_count)
        self._sign_flips = SequentialSignFlipTest()
        self._weight_sum = self._difference_sum = self._square_sum = 0.0
        # Per case: the variance of a side's weighted sum, for outcomes of unit variance.
        self._variance_factors = np.zeros(case_count)
        self._look_weight, self._is_last_look = 1.0, False

        self.reason: DecisionReason | None = None
        self.look_count = 0
        self.pair_counts: Counts = np.zeros(case_count, np.int64)
        self.base_unconditional_trials = self.head_unconditional_trials = self.pair_counts
        self.reference_drop = compute_reference_drop(
            estimate_mean_variance(history), case_count, settings.alpha
        )
        # The drop that the verdict rests on, and the drop in this run's pairs.
        self.statistic: DropStatistic | None = None
        self.fresh_statistic: DropStatistic | None = None
        self.p_value: float | None = None
        self.base_drift: DropEstimate | None = None
        # The mean effect of one trial on `statistic`.
        self.trial_weight = 1.0
        self._next_pairs = (
            self._subsets[0] if settings.repeat is None else self._subsets[-1] * settings.repeat
        )

    @property
    def tolerance(self) -> float:
        """The tolerated drop in the mean of the tested cases."""
        return self._scale_tolerance(self.reference_drop)

    def _scale_tolerance(self, reference_drop: float) -> float:
        fraction = self._scope.case_fraction
        if (tolerance := self._settings.tolerance) is not None:
            return min(tolerance / fraction, max(tolerance, MAX_PART_TOLERANCE))
        # The reference drop of the whole suite is smaller by the square root of `fraction`.
        factor = min(fraction**-0.5, MAX_PART_TOLERANCE_FACTOR)
        return factor * clamp_default_tolerance(reference_drop)

    @property
    def is_screening(self) -> bool:
        return self._screen is not None

    def get_requested_trials(self) -> tuple[Counts, Counts]:
        """Return the base and head totals of the next look. Only the screen counts stale trials."""
        if self._screen is None:
            return self._next_pairs, self._next_pairs
        return self._screen.base_trials, self._screen.head_trials

    def evaluate_look(self, base_values: Floats, head_trials: HeadTrials) -> None:
        base_counts, head_counts = self.get_requested_trials()
        base = TrialTotals.from_matrix(base_values, base_counts)
        if self._screen is None:
            head = TrialTotals.from_matrix(head_trials.paired_values, head_counts)
            self._evaluate_pairs(base_values, base, head_trials.paired_values, head)
        elif not self._evaluate_screen(
            self._screen, base, TrialTotals.from_matrix(head_trials.values, head_counts)
        ):
            self._screen = None

    def pass_untouched(self) -> None:
        """End the test as a pass, because every head trial has the outcome of the trial that it replayed."""
        self.reason, self.statistic = DecisionReason.WITHIN_TOLERANCE, DropStatistic(0.0, 0.0)
        self.trial_weight = 1 / self._case_count

    def _evaluate_screen(self, screen: ScreenSchedule, base: TrialTotals, head: TrialTotals) -> bool:
        """Evaluate one look, and return `False` if the paired test must follow."""
        has_new_probes = base.trials.sum() > self._screened_base.trials.sum()
        self._screened_base, self._screened_head = base, head
        self.base_unconditional_trials, self.head_unconditional_trials = base.trials, head.trials
        reference = self._history + base
        variances = estimate_case_variances(pooled := reference + head)
        if not self._has_deep_history:
            self._update_reference_drop(pooled)
        self.statistic = statistic = compare_totals(reference, head, variances)
        self.trial_weight = compute_trial_weight(head.trials)
        z_score = compute_z_score(statistic)
        if not head.trials.all():
            screen.add_subset()
            return z_score <= SUBSET_ESCALATION_Z
        if has_new_probes:
            probe_drop = paired_history.compare_base_with_history(self._history, base)
            probe_z = -compute_z_score(probe_drop)
            if probe_z > paired_history.IMPROVEMENT_Z:
                self.base_drift = paired_history.detect_base_drift(probe_drop)
                return False
            if probe_z > paired_history.PROBE_GROWTH_Z and screen.add_probes():
                return True
        log_ratio, log_ratios = self._compare_all_trials(reference, head, variances)
        if log_ratio > SCREEN_ESCALATION_LOG_RATIO or z_score < -paired_history.IMPROVEMENT_Z:
            return False
        mean_trials = int(head.trials.sum()) / self._case_count
        threshold = SCREEN_PASS_LOG_RATIO + SCREEN_THRESHOLD_SLOPE * log(mean_trials)
        if log_ratio < threshold:
            self.reason = DecisionReason.WITHIN_TOLERANCE
            return True
        return screen.add_head_trials(log_ratios)

    def _compare_all_trials(
        self, reference: TrialTotals, head: TrialTotals, variances: Floats
    ) -> tuple[float, DropLogRatios | None]:
        """Return the log likelihood ratio, and its parts unless it is that of the plain mean."""
        # Unequal weights need a model of each case's mean, which scores do not have.
        has_rate_model = self._has_deep_history and reference.is_binary and head.is_binary
        if self._settings.tolerance is None and has_rate_model and not self.base_drift:
            log_ratios = compute_drop_log_ratios(reference, head, float(variances.mean()), self.tolerance)
            return log_ratios.combined, log_ratios
        statistic = compare_totals(reference, head, variances)
        return self._compute_log_ratio(statistic, compute_trial_weight(head.trials)), None

    def _compute_log_ratio(self, statistic: DropStatistic, trial_weight: float) -> float:
        is_explicit = self._settings.tolerance is not None or self._scope.is_coupled
        return compute_mean_log_ratio(statistic, self.tolerance, trial_weight, is_explicit=is_explicit)

    def _update_reference_drop(self, totals: TrialTotals) -> None:
        mean_variance = estimate_mean_variance(totals)
        self.reference_drop = compute_reference_drop(mean_variance, self._case_count, self._settings.alpha)

    def _evaluate_pairs(
        self, base_values: Floats, base: TrialTotals, head_values: Floats, head: TrialTotals
    ) -> None:
        settings, pair_counts = self._settings, self._next_pairs
        is_subset = not pair_counts.all()
        # Every case has the same total weight in a look, divided equally among its new pairs.
        added_counts = pair_counts - self.pair_counts
        case_weights = self._look_weight / np.maximum(added_counts, 1)
        columns = np.arange(int(pair_counts.max()))
        rows, trials = np.nonzero((columns >= self.pair_counts[:, None]) & (columns < pair_counts[:, None]))
        differences = case_weights[rows] * (base_values[rows, trials] - head_values[rows, trials])
        self._difference_sum += float(differences.sum())
        self._variance_factors += case_weights**2 * added_counts
        self._weight_sum += self._look_weight * int(np.count_nonzero(added_counts))
        self._square_sum += float(differences @ differences)
        self.pair_counts = pair_counts
        self.look_count += not is_subset
        # Every look adds a pair to every case, whatever its outcomes.
        unconditional_trials = np.minimum(pair_counts, settings.repeat or max(self.look_count, 1))
        self.base_unconditional_trials = np.maximum(self.base_unconditional_trials, unconditional_trials)
        self.head_unconditional_trials = np.maximum(self.head_unconditional_trials, unconditional_trials)

        if is_subset:
            alpha_fraction = SUBSET_ALPHA_FRACTION
        else:
            self._is_last_look |= (
                settings.repeat is not None
                or self.look_count == len(LOOK_MEAN_PAIRS)
                or self._count_affordable_pairs() < 1
            )
            alpha_fraction = 1.0 if self._is_last_look else LOOK_ALPHA_FRACTIONS[self.look_count - 1]
        self._sign_flips.add_look(
            differences, settings.suite_alpha * self._scope.alpha_fraction * alpha_fraction
        )

        # The screen's further trials count towards a pass, but never towards the schedule of the pairs.
        all_base, all_head = (
            totals.replace_cases(screened.trials > totals.trials, screened)
            for totals, screened in ((base, self._screened_base), (head, self._screened_head))
        )
        if self._history.trials.any() and not self.base_drift:
            self.base_drift = paired_history.detect_base_drift(
                paired_history.compare_base_with_history(self._history, all_base)
            )
        reference = all_base if self.base_drift else self._history + all_base
        pooled = reference + all_head
        # A drop inflates the pooled variance, so the tolerance uses the base's once that has repeats.
        self._update_reference_drop(reference if (reference.trials > 1).all() else pooled)
        variances = estimate_case_variances(pooled)
        self.trial_weight = float(self._variance_factors.sum()) / self._weight_sum**2
        sum_variance = (
            self._square_sum if self._scope.is_coupled else 2 * float(variances @ self._variance_factors)
        )
        self.statistic = self.fresh_statistic = DropStatistic(
            self._difference_sum / self._weight_sum, sum_variance / self._weight_sum**2
        )
        self.reason = self._decide(self.fresh_statistic, reference, all_head, variances, is_subset=is_subset)
        if self.reason is None:
            # Drift and the screen depend on which side had an outcome, so they must not change the schedule.
            self._plan_next_look(estimate_case_variances(self._history + base + head), is_subset=is_subset)

    def _decide(
        self,
        fresh: DropStatistic,
        reference: TrialTotals,
        head: TrialTotals,
        variances: Floats,
        *,
        is_subset: bool,
    ) -> DecisionReason | None:
        settings = self._settings
        null_deviation = sqrt(self._square_sum) / self._weight_sum
        if fresh.drop > max(MIN_TESTED_SCORE_DROP, MIN_TESTED_Z * null_deviation):
            level_ratio = self._sign_flips.compute_level_ratio()
            if level_ratio <= 1:
                self.p_value = level_ratio * settings.alpha
                return DecisionReason.SUITE_DROP
        if is_subset:
            return None
        if self._earlier_runs:
            if self.look_count < MIN_RERUN_LOOKS and not self._is_last_look:
                return None
            self.statistic = statistic = self._pool_earlier_runs(fresh)
            # The earlier run was selected for its low head, which half of the level allows for.
            p_value = 2 * float(scipy.special.ndtr(-compute_z_score(statistic)))
            if p_value <= settings.alpha and statistic.drop > MIN_TESTED_SCORE_DROP:
                if not self._is_last_look:
                    # The remaining looks give a false positive its best chance to clear.
                    return None
                self.p_value = p_value
                return DecisionReason.SUITE_DROP
            passes = self._compute_log_ratio(statistic, self.trial_weight) < STRICT_PASS_LOG_RATIO
        elif self._scope.is_coupled:
            statistic = fresh
            passes = self._compute_log_ratio(fresh, self.trial_weight) < COUPLED_PASS_LOG_RATIO
        else:
            statistic = fresh
            passes = (
                self._compute_log_ratio(fresh, self.trial_weight) < FRESH_PASS_LOG_RATIO
                or self._compare_all_trials(reference, head, variances)[0] < self._pass_log_ratio
            )
        if settings.repeat is not None and settings.tolerance is None:
            # Fixed repeats require only the power that they have, but let no arbitrarily large drop pass.
            passes = statistic.drop <= MAX_DEFAULT_TOLERANCE
        elif self._is_last_look:
            variance = statistic.variance + self.tolerance * self.trial_weight
            passes = statistic.drop + compute_detectable_z(0.5) * sqrt(variance) < self.tolerance
        if passes:
            return DecisionReason.WITHIN_TOLERANCE
        return DecisionReason.CALL_LIMIT if self._is_last_look else None

    def _pool_earlier_runs(self, fresh: DropStatistic) -> DropStatistic:
        """Return the precision-weighted drop of this run and the earlier ones."""
        fraction = self._scope.case_fraction
        runs = [
            fresh,
            *(DropStatistic(run.drop / fraction, run.variance / fraction**2) for run in self._earlier_runs),
        ]
        # The floor keeps a run without any variation from outweighing all others.
        precisions = 1 / np.maximum([run.variance for run in runs], self.trial_weight**2)
        return DropStatistic(
            float(np.average([run.drop for run in runs], weights=precisions)), 1 / float(precisions.sum())
        )

    def _count_affordable_pairs(self) -> float:
        """Return the mean number of pairs per case that `max_calls` leaves for the next look."""
        available_calls = self._max_calls - min(RESERVED_RETEST_CALLS, (self._settings.max_calls or 0) // 10)
        return float(available_calls / 2 - self.pair_counts.sum()) / self._case_count

    def _plan_next_look(self, variances: Floats, *, is_subset: bool) -> None:
        if is_subset:
            self._next_pairs = next(mask for mask in self._subsets if mask.sum() > self.pair_counts.sum())
            return
        mean_pairs = LOOK_MEAN_PAIRS[self.look_count] * self._get_look_scale(variances)
        mean_pairs = min(mean_pairs, self._count_affordable_pairs())
        # The added variance directs trials to reliable cases, whose failures the estimates cannot predict.
        allocation_variances = variances + 0.05 * variances.mean() + 1e-9
        added_counts = allocate_trials(allocation_variances, mean_pairs)
        self._next_pairs = self.pair_counts + added_counts
        self._look_weight = float(allocation_variances.sum() / (allocation_variances / added_counts).sum())

    def _get_look_scale(self, variances: Floats) -> float:
        """Return the factor by which a look must grow to detect the tolerance.

        It uses the pooled `variances`, because `tolerance` may depend on which side an outcome came from.
        """
        if self.look_count < 2:
            return 1.0
        reference_drop = compute_reference_drop(
            float(variances.mean()), self._case_count, self._settings.alpha
        )
        tolerance = self._scale_tolerance(reference_drop)
        max_scale = MAX_LOOK_SCALE if self._settings.max_calls is None else np.inf
        return float(np.clip((reference_drop / tolerance) ** 2, 1, max_scale))
