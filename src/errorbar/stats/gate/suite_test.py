"""One look at the suite's mean: its required trials, test statistic and bounds."""

from collections.abc import Callable
from functools import cache, partial
from math import sqrt

import numpy as np
import scipy
from msgspec import Struct

from errorbar.stats.gate.alpha_spending import Look
from errorbar.stats.gate.baseline import BaselineTotals
from errorbar.stats.gate.decision import DropEstimate
from errorbar.stats.gate.null_distribution import (
    compute_case_distribution,
    compute_lattice_tail,
    compute_lattice_tail_bound,
    compute_skewed_tail,
    sum_statistics,
)
from errorbar.stats.gate.settings import FALSE_NEGATIVE_RATE
from errorbar.stats.validation import ROUNDING_TOLERANCE, Counts, Floats, compute_mean_difference

# The p-value is computed only if the statistic exceeds this fraction of the normal test's boundary. Skipping
# it cannot add false positives.
SCREENING_FRACTION = 0.85
# With constant scores, even the rounding error in a baseline's totals would be significant.
MIN_TESTED_SCORE_DROP = 1e-4
# If a smaller fraction of cases varies, the next look is cheap, so an early pass requires a larger z.
LOW_COST_VARYING_FRACTION = 0.5
LOW_COST_EXTRA_Z = 1.25


class DropStatistic(Struct, frozen=True):
    """An estimated drop in the suite's mean, with its variance under the null hypothesis."""

    drop: float
    variance: float


class LookResult(Struct, frozen=True, eq=False):
    """The statistics of one look at the suite's mean."""

    look: Look
    unconditional_trials: Counts
    # Fractions of the cases: those with both outcomes, and those in which a failure is a rare event.
    varying_fraction: float
    always_passing_fraction: float
    # Unbiased for any change.
    mean: DropStatistic
    # More precise, and unbiased when every case's log-odds moved by the same amount.
    drift: DropStatistic
    # The part of both variances that only the significance test uses: with few runs, the t correction is
    # larger in a far tail than in a near one.
    significance_only_variance: float
    # False if the drop was below the screening threshold.
    tested: bool
    significant: bool
    # Computes the p-value, regardless of `tested`.
    compute_p_value: Callable[[], float]

    @property
    def p_value(self) -> float:
        return self.compute_p_value() if self.tested else 1.0

    def excludes_drop(self, tolerance: float) -> bool:
        """Return whether the upper bounds of both drop estimates are below `tolerance`."""
        look = self.look
        z = look.drift_z
        if look.precedes_main_look:
            z += LOW_COST_EXTRA_Z * max(0.0, LOW_COST_VARYING_FRACTION - self.varying_fraction)
        # Always-passing cases have no observed variance, yet their trials can all miss a drop of this size.
        always_passing_trials = (
            self.always_passing_fraction * len(self.unconditional_trials) * look.constant_trials
        )
        undetected_drop = self.always_passing_fraction * (
            1 - FALSE_NEGATIVE_RATE ** (1 / max(always_passing_trials, 1))
        )
        drift = self.drift.drop + max(
            z * sqrt(max(self.drift.variance - self.significance_only_variance, 0.0)), undetected_drop
        )
        mean = self.mean.drop + self._compute_margin(
            look.mean_z, self.always_passing_fraction, self.significance_only_variance
        )
        return max(drift, mean) < tolerance

    def compute_interval(self) -> DropEstimate:
        drop, z = self.mean.drop, -float(scipy.special.ndtri(self.look.alpha))
        low = min(0.0, drop - self._compute_margin(z))
        if self.significant:
            # Use the standard error that the p-value implies, so that the bound agrees with the verdict.
            implied = drop * (1 + z / float(scipy.special.ndtri(self.p_value)))
            low = max(implied, drop - self._compute_margin(z), ROUNDING_TOLERANCE)
        return DropEstimate(drop, max(low, -1.0), min(drop + self._compute_margin(self.look.high_z), 1.0))

    def _compute_margin(self, z: float, case_fraction: float = 1.0, excluded_variance: float = 0.0) -> float:
        """Return the largest distance from the mean drop that is within `z` standard errors of it.

        As in Wilson's interval, the standard error is evaluated at the bound: the unobserved drop may be new
        failures in `case_fraction` of the cases. Their variance peaks at a failure rate of 0.5.
        """
        rare_event_term = z**2 / (len(self.unconditional_trials) * self.look.constant_trials)
        sampling_term = z**2 * max(self.mean.variance - excluded_variance, 0.0)
        at_peak = sqrt(sampling_term + rare_event_term * case_fraction / 4)
        if at_peak >= case_fraction / 2:
            return at_peak
        quadratic_coefficient = 1 + rare_event_term / case_fraction
        return (rare_event_term + sqrt(rare_event_term**2 + 4 * quadratic_coefficient * sampling_term)) / (
            2 * quadratic_coefficient
        )


class _SuiteStatistic(Struct, frozen=True):
    """A test statistic summed over cases. `scale` converts it to a summed drop."""

    statistic: float
    variance: float
    scale: float
    drop_variance: float
    varying_count: int
    compute_p_value: Callable[[], float]
    # A fast upper bound on `compute_p_value`.
    compute_p_value_bound: Callable[[], float] = lambda: 1.0


def get_unconditional_trials(baseline: BaselineTotals, look: Look) -> Counts:
    """Return each case's trial count at `look` that does not depend on its head outcomes."""
    return np.where(
        (baseline.sums == 0) | (baseline.sums == baseline.trials), look.constant_trials, look.varying_trials
    )


def get_look_trials(baseline: BaselineTotals, look: Look, head: Floats) -> Counts:
    """Return each case's required trial count at `look`.

    `head` holds NaN for a trial that has not run, so a count can grow once the first trials are known.
    """
    differs = (np.abs(head[:, : look.constant_trials] - baseline.means[:, None]) > 0).any(axis=1)
    return np.where(differs, look.varying_trials, get_unconditional_trials(baseline, look))


def compute_look_result(
    baseline: BaselineTotals, look: Look, head: Floats, scored: bool, run_variance: float
) -> LookResult:
    """Compute the statistics of `look`. `head` must hold all of the look's required trials."""
    unconditional = get_unconditional_trials(baseline, look)
    means = (
        np.where(
            unconditional == look.constant_trials,
            _sum_first_trials(head, look.constant_trials),
            _sum_first_trials(head, look.varying_trials),
        )
        / unconditional
    )
    n = baseline.case_count
    drop = compute_mean_difference(baseline.means - means)
    test = (_compute_score_statistic if scored else _compute_binary_statistic)(
        baseline, look, head, run_variance * n**2
    )
    boundary = -scipy.special.ndtri(look.alpha) * sqrt(test.variance)
    passes_screening = (
        drop > (MIN_TESTED_SCORE_DROP if scored else 0) and test.statistic > SCREENING_FRACTION * boundary
    )
    tested = bool(passes_screening and test.variance > 0)
    compute_p_value: Callable[[], float] = cache(test.compute_p_value) if test.variance > 0 else lambda: 1.0
    return LookResult(
        look,
        unconditional,
        varying_fraction=test.varying_count / n,
        always_passing_fraction=1.0 if scored else float((baseline.sums == baseline.trials).mean()),
        mean=DropStatistic(drop, test.drop_variance / n**2),
        drift=DropStatistic(test.statistic * test.scale / n, test.variance * (test.scale / n) ** 2),
        significance_only_variance=max(
            run_variance - baseline.compute_run_variance(FALSE_NEGATIVE_RATE), 0.0
        ),
        tested=tested,
        significant=tested
        and (test.compute_p_value_bound() <= look.alpha or compute_p_value() <= look.alpha),
        compute_p_value=compute_p_value,
    )


def estimate_trial_variance(baseline: BaselineTotals, look_result: LookResult, run_variance: float) -> float:
    """Estimate the variance of the suite's mean at one trial per case."""
    inverse_trials = 1 / baseline.trials_per_case + float((1 / look_result.unconditional_trials).mean())
    return max(look_result.mean.variance - run_variance, 0.0) / inverse_trials


def _sum_first_trials(head: Floats, trials: int) -> Floats:
    sums: Floats = head[:, :trials].sum(axis=1)
    return sums


def _compute_binary_statistic(
    baseline: BaselineTotals, look: Look, head: Floats, noise_variance: float
) -> _SuiteStatistic:
    """Compute the statistic of the exact test that conditions on each case's total passes.

    `noise_variance` is the variance that run effects add to the summed drop.
    """
    early = baseline.sums + _sum_first_trials(head, look.constant_trials)
    varied = (early > 0) & (early < baseline.trials + look.constant_trials)
    if not varied.any():
        return _SuiteStatistic(0.0, noise_variance, 1.0, noise_variance, 0, lambda: 1.0)
    baseline_trials, base = baseline.trials[varied], np.rint(baseline.sums[varied]).astype(np.int64)
    passes = base + _sum_first_trials(head, look.varying_trials)[varied].astype(np.int64)
    stride = int(passes.max()) + 1
    keys, distribution_indices = np.unique(baseline_trials * stride + passes, return_inverse=True)
    distributions = [
        compute_case_distribution(key // stride, look.constant_trials, look.varying_trials, key % stride)
        for key in keys.tolist()
    ]
    moments = np.bincount(distribution_indices) @ np.array(
        [distribution.moments for distribution in distributions]
    )
    variance, drop_variance, slope, drop_slope = moments.tolist()
    scale = drop_slope / slope
    lattice = (
        distributions,
        distribution_indices,
        base,
        max(baseline.trials_per_case, look.varying_trials),
        noise_variance / scale**2,
    )
    return _SuiteStatistic(
        sum_statistics(distributions, distribution_indices, base),
        variance + noise_variance / scale**2,
        scale,
        drop_variance + noise_variance,
        len(base),
        partial(compute_lattice_tail, *lattice),
        partial(compute_lattice_tail_bound, *lattice),
    )


def _compute_score_statistic(
    baseline: BaselineTotals, look: Look, head: Floats, noise_variance: float
) -> _SuiteStatistic:
    """Compute the statistic for scores, from the permutation moments of each case's pooled scores.

    The totals determine the variance exactly. They only bound the skewness, so its worst case is used.
    """
    m, k, scores = baseline.trials, look.varying_trials, head[:, : look.varying_trials]
    pooled = m + k
    center = (baseline.sums + scores.sum(axis=1)) / pooled
    offsets, shift = scores - center[:, None], baseline.means - center
    squares = baseline.squared_deviations + m * shift**2 + (offsets**2).sum(axis=1)
    variance = float((squares / (pooled - 1)) @ (1 / m + 1 / k)) + noise_variance
    total = float((baseline.means - scores.mean(axis=1)).sum())

    def compute_p_value() -> float:
        # With fewer head trials a low outlier makes the upper tail heavier, and with more a high one does.
        side = np.sign(k - m)
        range_limit = np.where(side > 0, 1 - baseline.means, baseline.means)
        # No score lies further from its mean than Samuelson's inequality allows.
        max_deviation = np.minimum(range_limit, np.sqrt(baseline.squared_deviations * (m - 1) / m))
        cubes = (
            baseline.squared_deviations * (side * max_deviation + 3 * shift)
            + m * shift**3
            + (offsets**3).sum(axis=1)
        )
        weights = (k - m) * (1 / m + 1 / k) ** 2 / ((pooled - 1) * np.maximum(pooled - 2, 1))
        return compute_skewed_tail(total, variance, float(weights @ cubes))

    return _SuiteStatistic(total, variance, 1.0, variance, baseline.case_count, compute_p_value)
