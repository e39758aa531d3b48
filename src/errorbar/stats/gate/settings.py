"""The gate's settings, and the default tolerance derived from the minimum detectable drop."""

from math import ceil, log, sqrt

import scipy
from msgspec import Struct

from errorbar.stats.gate.baseline import BaselineTotals

# The fraction of α for tests of single cases. It can be small, because a few more reruns restore the power.
CASE_ALPHA_FRACTION = 0.06
# The fraction of α for looks at a prefix of the cases. They are meant for large drops, which need little.
PREFIX_ALPHA_FRACTION = 0.002
# The probability that a drop of exactly the tolerance passes.
FALSE_NEGATIVE_RATE = 0.2


class SequentialGateSettings(Struct, frozen=True, kw_only=True):
    """The settings of the sequential test.

    `tolerance` is a drop in the suite's mean, as a fraction, and `None` derives it from the baseline.
    `max_calls` limits all trials, including reruns. `repeat` fixes the trials per case in the suite's mean.
    """

    alpha: float = 0.05
    tolerance: float | None = None
    max_calls: int | None = None
    block_broken: bool = True
    repeat: int | None = None

    def __post_init__(self) -> None:
        if not 1e-9 <= self.alpha <= 0.5:
            raise ValueError(f"alpha must be between 1e-9 and 0.5, not {self.alpha}")
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must be between 0 and 1, not {self.tolerance}")
        for name, count in (("max_calls", self.max_calls), ("repeat", self.repeat)):
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")

    @property
    def case_alpha(self) -> float:
        return self.alpha * CASE_ALPHA_FRACTION

    @property
    def prefix_alpha(self) -> float:
        """The part of `suite_alpha` that looks at a prefix of the cases spend, if there are any."""
        return self.alpha * PREFIX_ALPHA_FRACTION

    @property
    def suite_alpha(self) -> float:
        return self.alpha - self.case_alpha


REFERENCE_REPEATS = 5
MIN_DEFAULT_TOLERANCE = 0.005
MAX_DEFAULT_TOLERANCE = 0.15
FALLBACK_TOLERANCE = 0.05
# Runs can differ by chance or because the system changed. This factor limits how far either raises the
# default tolerance.
MAX_TOLERANCE_INFLATION = 2


def compute_default_tolerance(baseline: BaselineTotals, alpha: float) -> float:
    """Return the drop that five fixed repeats detect with 80% power, clamped to 0.5 to 15 points."""
    if lacks_variance_estimate(baseline):
        return FALLBACK_TOLERANCE
    repeated, variances = baseline.trials > 1, baseline.variances.copy()
    variances[~repeated] = variances[repeated].mean()
    variance = float(variances @ (1 / baseline.trials + 1 / REFERENCE_REPEATS)) / baseline.case_count**2
    without_run_noise, with_run_noise = (
        max(
            compute_minimum_detectable_drop(baseline, REFERENCE_REPEATS, variance + added, alpha),
            MIN_DEFAULT_TOLERANCE,
        )
        for added in (0.0, baseline.compute_run_variance(alpha))
    )
    return min(with_run_noise, MAX_TOLERANCE_INFLATION * without_run_noise, MAX_DEFAULT_TOLERANCE)


def lacks_variance_estimate(baseline: BaselineTotals) -> bool:
    """Return whether fewer than half of the cases have repeated trials to estimate a variance from."""
    return bool((baseline.trials > 1).mean() < 0.5)


def compute_minimum_detectable_drop(
    baseline: BaselineTotals, trials: int, variance: float, alpha: float
) -> float:
    """Return the drop that one test at `alpha` detects with 80% power, given its estimate's `variance`."""
    # Even with zero variance, a drop must produce enough failures that having all of them in the head is
    # significant.
    failures = ceil(log(alpha) / log(trials / (trials + baseline.trials_per_case)))
    noiseless = float(scipy.special.gammaincinv(failures, 1 - FALSE_NEGATIVE_RATE)) / (
        baseline.case_count * trials
    )
    return min(1.0, max(compute_detectable_z(alpha) * sqrt(variance), noiseless))


def compute_detectable_z(alpha: float) -> float:
    """Return the effect size, in standard errors, that a test at `alpha` detects with 80% power."""
    return -float(scipy.special.ndtri(alpha) + scipy.special.ndtri(FALSE_NEGATIVE_RATE))
