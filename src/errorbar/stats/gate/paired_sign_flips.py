"""The exact group-sequential sign-flip test of weighted paired differences.

If base and head are the same system, each difference is equally likely to have either sign, given all
magnitudes. The sum's null distribution is convolved look by look, without the paths that an earlier look
rejected, so the looks spend their cumulative level exactly.
"""

from functools import cache
from math import floor, log2, sqrt

import numpy as np
from numpy.typing import NDArray

from errorbar.stats.gate.null_distribution import MIN_TAIL_PROBABILITY
from errorbar.stats.validation import ROUNDING_TOLERANCE, Floats

# Differences are rounded to a grid with at least this many steps per root mean square. Rounding is symmetric,
# so the test of the rounded differences is exact too.
GRID_STEPS_PER_RMS = 6
# By Hoeffding's inequality, under 1e-13 of the mass is further from 0 than this many standard deviations.
SUPPORT_RADIUS_SD = 8


@cache
def _tabulate_cosines(size: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Return log |cos| and whether cos is negative, at `size` equal steps of a full turn."""
    cosines = np.cos(2 * np.pi / size * np.arange(size))
    return np.log(np.abs(cosines)), cosines < 0


class SequentialSignFlipTest:
    """Accumulates looks, and computes their null distributions only when a p-value is requested."""

    def __init__(self) -> None:
        self._pending: list[tuple[Floats, float]] = []
        self._difference_count, self._square_sum = 0, 0.0
        # In units of `_grid_step`. `_mass[i]` is the null probability of an unrejected sum of `_minimum + i`.
        self._grid_step, self._observed, self._minimum = 0.0, 0, 0
        self._mass: Floats = np.ones(1)
        self._spent_level, self._level_ratio = 0.0, np.inf

    def add_look(self, differences: Floats, cumulative_level: float) -> None:
        """Add a look's new weighted differences. Their weights must not depend on any difference's sign."""
        self._pending.append((differences[np.abs(differences) > ROUNDING_TOLERANCE], cumulative_level))

    def compute_level_ratio(self) -> float:
        """Return the last look's upper tail divided by its available level: at most 1 if significant."""
        for differences, cumulative_level in self._pending:
            if len(differences):
                self._convolve(differences)
            tails = np.cumsum(self._mass[::-1])[::-1] + MIN_TAIL_PROBABILITY
            available_level = max(cumulative_level - self._spent_level, MIN_TAIL_PROBABILITY / 2)
            index = int(np.clip(self._observed - self._minimum, 0, len(tails) - 1))
            self._level_ratio = float(tails[index]) / available_level
            is_rejected = tails <= available_level
            self._spent_level += float(self._mass[is_rejected].sum())
            self._mass = np.where(is_rejected, 0.0, self._mass)
        self._pending.clear()
        return self._level_ratio

    def _convolve(self, differences: Floats) -> None:
        self._difference_count += len(differences)
        self._square_sum += float(differences @ differences)
        step = sqrt(self._square_sum / self._difference_count) / GRID_STEPS_PER_RMS
        self._coarsen_grid(2.0 ** floor(log2(step)))
        offsets = np.rint(differences / self._grid_step).astype(np.int64)
        self._observed += int(offsets.sum())

        magnitudes, counts = np.unique(np.abs(offsets), return_counts=True)
        radius = min(int(counts @ magnitudes), int(SUPPORT_RADIUS_SD * sqrt(counts @ magnitudes**2)) + 1)
        length = len(self._mass) + 2 * radius
        size = 1 << length.bit_length()
        spectrum = np.fft.rfft(self._mass, size)
        # The characteristic function of ±magnitude is a cosine. A table of logarithms replaces its powers.
        phases = np.outer(magnitudes, np.arange(len(spectrum))) & (size - 1)
        log_cosines, is_negative = _tabulate_cosines(size)
        sign_counts = is_negative[phases[counts % 2 == 1]].sum(axis=0)
        spectrum *= np.exp(counts @ log_cosines[phases]) * (1 - 2 * (sign_counts & 1))
        self._mass = np.maximum(np.roll(np.fft.irfft(spectrum, size), radius)[:length], 0)
        self._minimum -= radius

    def _coarsen_grid(self, grid_step: float) -> None:
        """Apply the same monotone map to the observed sum and to its null distribution."""
        if grid_step <= self._grid_step:
            return
        if self._grid_step:
            factor = round(grid_step / self._grid_step)
            sums = (self._minimum + np.arange(len(self._mass)) + factor // 2) // factor
            self._minimum, self._observed = int(sums[0]), (self._observed + factor // 2) // factor
            self._mass = np.asarray(np.bincount(sums - sums[0], self._mass), np.float64)
        self._grid_step = grid_step
