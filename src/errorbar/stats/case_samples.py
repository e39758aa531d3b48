"""Samples on any scale, grouped by case, and a permutation test of them that is valid far into the tail."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from math import exp, log, sqrt

import numpy as np
import scipy
from msgspec import Struct
from msgspec.structs import replace

from errorbar.stats.exact import stratified_test
from errorbar.stats.gate.baseline import RunNoise, measure_run_noise
from errorbar.stats.gate.null_distribution import compute_skewed_tail
from errorbar.stats.validation import Counts, Floats

# The cumulant generating function costs cases × trials × head trials. Above this, a gamma tail is used.
_MAX_SADDLEPOINT_OPERATIONS = 2_000_000
_MAX_NEWTON_STEPS = 30
_NEGLIGIBLE_LOG_PROBABILITY = log(1e-15)
# The p-value is not computed if the normal tail exceeds the level by this factor. It affects only power.
_MAX_NORMAL_TAIL_FACTOR = 100


class CaseSamples(Struct, frozen=True, eq=False):
    """The known values of one side, sorted by case."""

    case_count: int
    values: Floats
    rows: Counts
    """The case of each value."""
    trials: Counts
    """The index of each value's trial within its case."""

    @classmethod
    def from_columns(cls, columns: Sequence[Sequence[float | None]]) -> CaseSamples:
        """Build the samples from each case's values in trial order, with `None` for an unknown value."""
        counts = np.fromiter(map(len, columns), np.int64, len(columns))
        values = np.array(list(chain.from_iterable(columns)), np.float64)
        rows = np.repeat(np.arange(len(columns)), counts)
        trials = np.arange(len(values)) - (np.cumsum(counts) - counts)[rows]
        return cls(len(columns), values, rows, trials).filter_values(np.isfinite(values))

    def filter_values(self, mask: np.ndarray) -> CaseSamples:
        return CaseSamples(self.case_count, self.values[mask], self.rows[mask], self.trials[mask])

    def select_cases(self, rows: Counts) -> CaseSamples:
        """Return the samples of the cases `rows`, renumbered from 0."""
        starts = np.searchsorted(self.rows, rows)
        counts = np.searchsorted(self.rows, rows, side="right") - starts
        new_rows = np.repeat(np.arange(len(rows)), counts)
        indices = np.arange(len(new_rows)) + (starts - np.cumsum(counts) + counts)[new_rows]
        return CaseSamples(len(rows), self.values[indices], new_rows, self.trials[indices])

    def replace_values(self, values: Floats) -> CaseSamples:
        return replace(self, values=values)

    def count_by_case(self) -> Counts:
        return np.bincount(self.rows, minlength=self.case_count)

    def sum_by_case(self, values: Floats | None = None) -> Floats:
        weights = self.values if values is None else values
        return np.bincount(self.rows, weights, self.case_count).astype(np.float64)

    def varies_within_case(self) -> bool:
        return bool(((np.diff(self.rows) == 0) & (np.diff(self.values) != 0)).any())

    def average_by_case(self) -> CaseSamples:
        """Return one value per case, its mean. Every case must have a value."""
        rows = np.arange(self.case_count)
        return CaseSamples(self.case_count, self.sum_by_case() / self.count_by_case(), rows, rows * 0)


def rank_within_cases(base: CaseSamples, head: CaseSamples) -> tuple[CaseSamples, CaseSamples]:
    """Replace each value with its rank among its case's values on both sides, scaled to 0..1."""
    rows, values = np.concatenate([base.rows, head.rows]), np.concatenate([base.values, head.values])
    order = np.lexsort((values, rows))
    starts_tie = np.r_[True, (np.diff(rows[order]) != 0) | (np.diff(values[order]) != 0)]
    groups = np.cumsum(starts_tie) - 1
    ranks = np.empty(len(rows))
    ranks[order] = (np.bincount(groups, np.arange(len(rows))) / np.bincount(groups))[groups]
    counts = np.bincount(rows)
    ranks = (ranks - (np.cumsum(counts) - counts)[rows] + 1) / (counts[rows] + 1)
    return base.replace_values(ranks[: len(base.rows)]), head.replace_values(ranks[len(base.rows) :])


def estimate_run_noise(samples: CaseSamples, run_indices: Counts) -> RunNoise | None:
    """Return the effect of the run on the mean, if significant. `run_indices` has each value's run."""
    run_ids, runs = np.unique(run_indices, return_inverse=True)
    if len(run_ids) < 2:
        return None
    trials, sums = np.zeros((2, len(run_ids), samples.case_count))
    np.add.at(trials, (runs, samples.rows), 1)
    np.add.at(sums, (runs, samples.rows), samples.values)
    counts = samples.count_by_case()
    squares = samples.sum_by_case((samples.values - (sums.sum(axis=0) / counts)[samples.rows]) ** 2)
    return measure_run_noise(trials.astype(np.int64), sums, squares / np.maximum(counts - 1, 1))


class DropTest:
    """The one-sided test that the mean over cases fell, by permuting each case's values between the sides.

    Every case must have a value on both sides. `run_variance` is added to the variance of the mean drop.
    """

    def __init__(self, base: CaseSamples, head: CaseSamples, run_variance: float = 0.0) -> None:
        self._base, self._head = base, head
        self._base_counts, self._head_counts = base.count_by_case(), head.count_by_case()
        self._counts = self._base_counts + self._head_counts
        # The test is invariant to scale, and the powers of values near 1 cannot overflow.
        scale = float(max(np.abs(base.values).max(), np.abs(head.values).max())) or 1.0
        base_values, head_values = base.values / scale, head.values / scale
        means = (base.sum_by_case(base_values) + head.sum_by_case(head_values)) / self._counts
        weights = 1 / self._base_counts + 1 / self._head_counts
        # The sum of the cases' drops is the sum of the head's terms.
        self._base_terms = weights[base.rows] * (means[base.rows] - base_values)
        self._head_terms = weights[head.rows] * (means[head.rows] - head_values)
        self._observed = float(self._head_terms.sum())
        self._run_variance = run_variance * (base.case_count / scale) ** 2 if run_variance else 0.0
        self._fractions = self._base_counts * self._head_counts / (self._counts * (self._counts - 1))
        self._variance = float(self._fractions @ self._sum_powers(2)) + self._run_variance
        self.z_score = self._observed / sqrt(self._variance) if self._variance > 1e-20 else 0.0

    def _sum_powers(self, power: int) -> Floats:
        base, head = self._base_terms**power, self._head_terms**power
        return self._base.sum_by_case(base) + self._head.sum_by_case(head)

    @cached_property
    def _log_permutation_count(self) -> float:
        log_factorials = scipy.special.gammaln(
            [self._counts + 1, self._base_counts + 1, self._head_counts + 1]
        )
        return float((log_factorials[0] - log_factorials[1] - log_factorials[2]).sum())

    def can_reach(self, level: float) -> bool:
        """Return whether `p_value`, which is slow to compute, could be at most `level`."""
        return (
            scipy.special.ndtr(-self.z_score) <= _MAX_NORMAL_TAIL_FACTOR * level
            and -self._log_permutation_count <= log(level) + 1e-9
        )

    @cached_property
    def p_value(self) -> float:
        """Exact for values of 0 and 1, and a conservative saddlepoint tail otherwise. 1 if z ≤ 1.5."""
        base, head = self._base, self._head
        if self.z_score <= 1.5:
            return 1.0
        if not self._run_variance and all(np.isin(side.values, (0, 1)).all() for side in (base, head)):
            table = base.sum_by_case(), self._base_counts, head.sum_by_case(), self._head_counts
            return stratified_test(*table).p_worse
        if base.case_count * self._counts.max() * self._head_counts.max() > _MAX_SADDLEPOINT_OPERATIONS:
            asymmetry = (self._base_counts - self._head_counts) / np.maximum(self._counts - 2, 1)
            third_moment = float((self._fractions * asymmetry) @ self._sum_powers(3))
            return compute_skewed_tail(self._observed, self._variance, third_moment)
        return self._compute_saddlepoint_tail()

    def _compute_saddlepoint_tail(self) -> float:
        """Return 2.2 times Esscher's approximation, capped at the Chernoff bound.

        The factor covers the probability of the observed sum itself, which is large for few values.
        """
        terms = np.concatenate([self._base_terms, self._head_terms]) / sqrt(self._variance)
        rows = np.concatenate([self._base.rows, self._head.rows])
        matrix = np.full((len(self._counts), int(self._counts.max())), -np.inf)
        matrix[np.arange(matrix.shape[1]) < self._counts[:, None]] = terms[np.argsort(rows, kind="stable")]
        run_fraction = self._run_variance / self._variance

        def compute_log_bounds(tilts: Floats) -> Floats:
            # Entry k is the log of the sum of exp(tilt × subset sum) over a case's subsets of size k.
            sums = np.full((len(tilts), len(matrix), int(self._head_counts.max()) + 1), -np.inf)
            sums[..., 0] = 0
            for column in matrix.T:
                extended = sums[..., :-1] + np.multiply.outer(tilts, column)[..., None]
                sums[..., 1:] = np.logaddexp(sums[..., 1:], extended)
            cumulants = (
                sums[:, np.arange(len(matrix)), self._head_counts].sum(axis=1) - self._log_permutation_count
            )
            bounds: Floats = cumulants + run_fraction * tilts**2 / 2 - tilts * self.z_score
            return bounds

        tilt, low, high, log_bound = self.z_score, 0.0, np.inf, 0.0
        for _ in range(_MAX_NEWTON_STEPS):
            step = tilt / 100
            before, current, after = compute_log_bounds(tilt + step * np.arange(-1, 2)).tolist()
            log_bound = min(log_bound, current)
            if log_bound < _NEGLIGIBLE_LOG_PROBABILITY:
                break
            slope, curvature = (after - before) / (2 * step), (after - 2 * current + before) / step**2
            if abs(slope) * tilt < 1e-3:
                spread = tilt * sqrt(max(curvature, 0.0))
                return exp(log_bound) * min(1.0, 1.1 * float(scipy.special.erfcx(spread / sqrt(2))))
            low, high = (tilt, high) if slope < 0 else (low, tilt)
            tilt = min(tilt - slope / max(curvature, 1e-12), 4 * tilt)
            if not low < tilt < high:
                tilt = (low + high) / 2
        return exp(log_bound)
