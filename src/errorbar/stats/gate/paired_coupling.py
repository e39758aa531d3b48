"""Track which head trials replay a base trial's model responses, and which cases the change touches."""

from enum import IntEnum

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from errorbar.stats.validation import Counts, Floats

# A change touches trials at random, and not certain cases, if more than this fraction of the touched
# cases' later trials are untouched. One touched case is no reason to test all others.
MAX_UNTOUCHED_FRACTION = 1 / 3
MIN_RANDOMLY_TOUCHED_CASES = 2


class ReplayFlag(IntEnum):
    """The bits that describe one head trial. A trial that had no source has none."""

    HAS_SOURCE = 1
    # Every model call was replayed, and the outcome equals that of the source.
    UNTOUCHED = 2
    # The source is in the history, so the trial may screen but is in no pair. That includes a miss: a miss
    # can depend on the outcome, and the base's trials are not selected in that way.
    STALE = 4
    # At least one response came from the source.
    HAS_REPLAYED = 8


class HeadTrials(Struct, frozen=True, eq=False):
    """The head's outcomes, as cases × trials. Trial k of `paired_values` pairs with trial k of the base."""

    values: Floats
    paired_values: Floats
    flags: Counts | None = None

    @classmethod
    def from_flags(cls, values: Floats, flags: Counts | None) -> HeadTrials:
        if flags is None or not flags.any():
            return cls(values, values)
        flags = flags[:, : values.shape[1]]
        order = np.argsort(flags & ReplayFlag.STALE, axis=1, kind="stable")
        return cls(values, np.take_along_axis(values, order, axis=1), flags)

    def select_cases(self, indices: Counts) -> HeadTrials:
        return HeadTrials(self.values[indices], self.paired_values[indices])

    def count_flagged(self, flag: int, trials: Counts) -> Counts:
        """Return how many of the first `trials[i]` trials of each case i have any bit of `flag`."""
        if self.flags is None:
            return np.zeros_like(trials)
        width = int(trials.max())
        counts: Counts = ((self.flags[:, :width] & flag > 0) & (np.arange(width) < trials[:, None])).sum(1)
        return counts

    def select_untouched_cases(self, trials: Counts) -> NDArray[np.bool_]:
        """Return the cases whose first trial has run and is untouched."""
        return self.count_flagged(ReplayFlag.UNTOUCHED, np.minimum(trials, 1)) > 0

    def is_touched_at_random(self, trials: Counts, touched_indices: Counts) -> bool:
        """Return whether the cases whose first trial is untouched are likely to have touched trials too."""
        if len(touched_indices) < MIN_RANDOMLY_TOUCHED_CASES:
            return False
        with_source = self.count_flagged(ReplayFlag.HAS_SOURCE, trials) - self.count_flagged(
            ReplayFlag.HAS_SOURCE, np.minimum(trials, 1)
        )
        untouched_count = self.count_flagged(ReplayFlag.UNTOUCHED, trials)[touched_indices].sum()
        return bool(untouched_count > MAX_UNTOUCHED_FRACTION * with_source[touched_indices].sum())
