"""The baseline's per-case totals and its between-run variance."""

import numpy as np
import scipy
from msgspec import Struct
from numpy.typing import ArrayLike

from errorbar.stats.validation import Counts, Floats, to_count_array

# Totals may have been rounded when they were serialized.
TOTALS_EPSILON = 1e-5


class BaselineTotals:
    """Per-case totals of a baseline: trial count, sum of outcomes and, for scores, sum of squares.

    Arrays of runs × cases give the totals by recorded run, with 0 trials where a run lacks a case. A scalar
    `trials` applies to every case.
    """

    def __init__(self, trials: ArrayLike, sums: ArrayLike, squares: ArrayLike | None = None) -> None:
        run_sums = np.atleast_2d(np.asarray(sums, np.float64))
        if run_sums.ndim != 2 or not run_sums.size:
            raise ValueError(f"sums must be a non-empty 1-D or 2-D array, not of shape {np.shape(sums)}")
        if squares is None and (run_sums % 1).any():
            raise ValueError("squares is required when sums has non-integer values")
        run_trials = np.broadcast_to(to_count_array(trials, "trials"), run_sums.shape)
        run_squares = run_sums if squares is None else np.broadcast_to(np.asarray(squares), run_sums.shape)

        self.trials: Counts = np.add.reduce(run_trials)
        if not self.trials.all():
            raise ValueError(
                f"trials must be at least 1 for every case, but is 0 for case {self.trials.argmin()}"
            )
        self.sums: Floats = run_sums.sum(axis=0)
        self.means: Floats = self.sums / self.trials
        squared = run_squares.sum(axis=0)
        deviations = squared - self.sums * self.means
        in_range = (
            (run_sums >= 0)
            & (run_sums <= run_trials + TOTALS_EPSILON)
            & (run_squares <= run_sums + TOTALS_EPSILON)
        )
        if not (in_range.all() and (deviations >= -TOTALS_EPSILON * self.trials).all()):
            raise ValueError("sums and squares must come from outcomes between 0 and 1")

        # Per case: the sum of squared deviations, and the unbiased variance (0 for one trial).
        self.squared_deviations: Floats = np.maximum(deviations, 0)
        self.variances: Floats = self.squared_deviations / np.maximum(self.trials - 1, 1)
        # Only 0 and 1 equal their own squares.
        self.scored = bool((self.sums - squared > 1e-9).any())
        self.case_count = len(self.trials)
        # The harmonic mean, because the variance of a mean is proportional to 1/trials.
        self.trials_per_case = round(1 / float((1 / self.trials).mean()))
        self.run_noise: RunNoise | None = (
            measure_run_noise(run_trials, run_sums, self.variances) if len(run_sums) > 1 else None
        )

    def compute_run_variance(self, level: float) -> float:
        """Return the variance that between-run noise adds to a drop, for a bound at `level`."""
        return self.run_noise.compute_drop_variance(level) if self.run_noise else 0.0


# The significance level of the test for variance between runs.
RUN_NOISE_ALPHA = 0.05


class RunNoise(Struct, frozen=True):
    """A random effect of the run on the suite's mean. `p_value` tests that its `variance` is 0."""

    run_count: int
    variance: float
    p_value: float
    # The fraction of `variance` that remains in the pooled mean: 1/run_count for runs of equal size.
    pooled_fraction: float

    def compute_drop_variance(self, alpha: float) -> float:
        """Return the variance that run effects add to a drop, inflated by Student's t for few runs."""
        level = min(alpha, 0.25)
        inflation = float(scipy.special.stdtrit(self.run_count - 1, level) / scipy.special.ndtri(level)) ** 2
        return self.variance * (1 + self.pooled_fraction) * inflation


def measure_run_noise(trials: Counts, sums: Floats, case_variances: Floats) -> RunNoise | None:
    """Estimate the run effect from runs × cases arrays.

    Return `None` if it is not significant, or if the runs share no case with nonzero variance.
    """
    case_trials = trials.sum(axis=0)
    fractions = trials / case_trials
    residuals = (sums - fractions * sums.sum(axis=0)).sum(axis=1)
    # The residuals' response to each run's effect, and their covariance if trials are exchangeable.
    response = np.diag(trials.sum(axis=1)) - fractions @ trials.T
    covariance = np.diag(trials @ case_variances) - (fractions * case_variances) @ trials.T
    observed, expected = float(residuals @ residuals), float(np.trace(covariance))
    if expected < 1e-12:
        return None
    degrees_of_freedom = expected**2 / float((covariance**2).sum())
    p_value = float(scipy.special.chdtrc(degrees_of_freedom, degrees_of_freedom * observed / expected))
    if p_value > RUN_NOISE_ALPHA:
        return None
    return RunNoise(
        run_count=int((np.diag(response) > 1e-9).sum()),
        variance=(observed - expected) / float((response**2).sum()),
        p_value=p_value,
        pooled_fraction=float((fractions.mean(axis=1) ** 2).sum()),
    )
