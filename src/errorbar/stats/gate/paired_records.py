"""The inputs and results of the paired gate."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from errorbar.stats.gate.decision import DropEstimate, SequentialTestResult
from errorbar.stats.validation import Counts, Floats

# A history keeps a case's oldest trials, up to this count. A sliding window would follow a slow decline.
MAX_HISTORY_TRIALS = 30


class TrialTotals(Struct, frozen=True, eq=False, dict=True):
    """Per case: the trial count, which may be 0, the sum of the outcomes and the sum of their squares."""

    trials: Counts
    sums: Floats
    squares: Floats

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[Sequence[float]]) -> Self:
        """Return the totals of one list of outcomes per case."""
        return cls(
            np.array([len(case) for case in outcomes], np.int64),
            np.array([sum(case) for case in outcomes], np.float64),
            np.array([sum(value**2 for value in case) for case in outcomes], np.float64),
        )

    @classmethod
    def from_matrix(cls, values: Floats, counts: Counts) -> Self:
        """Return the totals of the first `counts[i]` entries of each row i of `values`."""
        width = int(counts.max())
        if width <= 1:
            sums = np.where(counts, values[:, 0], 0.0) if width else np.zeros(len(counts))
            return cls(counts, sums, sums * sums)
        selected = np.where(np.arange(width) < counts[:, None], values[:, :width], 0.0)
        # A matrix product sums short rows several times faster than a reduction does.
        ones = np.ones(width)
        return cls(counts, selected @ ones, (selected * selected) @ ones)

    @classmethod
    def create_empty(cls, case_count: int) -> Self:
        return cls(np.zeros(case_count, np.int64), np.zeros(case_count), np.zeros(case_count))

    def __add__(self, other: TrialTotals) -> TrialTotals:
        return TrialTotals(self.trials + other.trials, self.sums + other.sums, self.squares + other.squares)

    def select_cases(self, indices: Counts) -> TrialTotals:
        return TrialTotals(self.trials[indices], self.sums[indices], self.squares[indices])

    def replace_cases(self, is_replaced: NDArray[np.bool_], other: TrialTotals) -> TrialTotals:
        """Return these totals, with those of `other` for the cases where `is_replaced` is true."""
        return TrialTotals(
            np.where(is_replaced, other.trials, self.trials),
            np.where(is_replaced, other.sums, self.sums),
            np.where(is_replaced, other.squares, self.squares),
        )

    @cached_property
    def means(self) -> Floats:
        """The mean outcome of each case, or 0 if it has no trials."""
        means: Floats = self.sums / np.maximum(self.trials, 1)
        return means

    @cached_property
    def is_binary(self) -> bool:
        """Whether every outcome is 0 or 1, the only ones that equal their squares."""
        return bool((self.sums - self.squares).max() < 1e-9)

    @cached_property
    def squared_deviations(self) -> Floats:
        deviations: Floats = np.maximum(self.squares - self.sums * self.means, 0)
        return deviations


class EarlierRun(Struct, frozen=True):
    """The evidence from one run's own pairs, for a later run of the same base and head."""

    # Whether this run ended in a regression, or left an earlier one uncleared.
    is_regression: bool
    drop: float
    # The sampling variance of `drop`.
    variance: float
    broken_cases: tuple[int, ...] = ()


class PairedTrialRequest(Struct, frozen=True, eq=False):
    """A request for more trials. Each array has the total for each case, including those already run."""

    base_trials: Counts
    head_trials: Counts


class PairedTestResult(SequentialTestResult, frozen=True, kw_only=True, eq=False):
    """The result of the paired gate. `trials` and `unconditional_trials` are those of the head.

    Only a side's unconditional trials may enter a history.
    """

    base_trials: Counts
    base_unconditional_trials: Counts
    # Whether the suite's mean was compared with the history only, which can never give a `SUITE_DROP`.
    screened: bool
    # The history's mean minus the fresh base's, if significant. That history must not be used again.
    base_drift: DropEstimate | None
    # Whether the base's history may screen changes to this head, except for the rows of `stale_cases`.
    head_inherits_history: bool
    stale_cases: tuple[int, ...]
    # The cases that were tested. The others replayed a trial of the base, with the same outcome.
    touched_count: int
    # `None` if no pairs were evaluated.
    evidence: EarlierRun | None

    @property
    def calls(self) -> int:
        return int(self.trials.sum() + self.base_trials.sum())
