"""The schedule of looks, and the fraction of each error rate that each look spends.

The schedule does not depend on outcomes, so the levels of the exact tests can be summed.
"""

from functools import lru_cache

import numpy as np
import scipy
from msgspec import Struct

from errorbar.stats.gate.settings import (
    FALLBACK_TOLERANCE,
    FALSE_NEGATIVE_RATE,
    MAX_DEFAULT_TOLERANCE,
    SequentialGateSettings,
)

# Trial counts of a (constant, varying) case. These and the fractions below affect cost and power, but not
# validity.
LOOK_TRIAL_COUNTS = ((1, 1), (1, 2), (1, 3), (1, 5), (2, 7), (3, 12), (8, 16))
MAIN_LOOK_TRIALS = 12
# Case counts of the looks before the first full round. A smaller suite would save too few calls.
PREFIX_SIZES = (20, 80, 320)
MIN_CASES_FOR_PREFIX_LOOKS = 100
MAX_TRIALS = 512
# An unchanged system seldom reaches a late look, so α reserved for one adds power for almost no calls.
MAIN_LOOK_ALPHA_FRACTION = 0.94
# The ratio of each look's false negative rate to that of the previous look.
BETA_SPENDING_DECAY = 0.65
# The user did not choose the default tolerance, so it has a slightly higher rate, which saves calls.
DEFAULT_FALSE_NEGATIVE_RATE = 0.23


class Look(Struct, frozen=True):
    """One interim analysis of the suite's mean.

    A case runs `constant_trials` trials, or `varying_trials` if those and its baseline outcomes are not all
    equal.
    """

    constant_trials: int
    varying_trials: int
    # A p-value at or below this is significant.
    alpha: float
    # Whether this look comes before the main look.
    precedes_main_look: bool
    # In standard errors above the estimate: the two bounds that a pass requires, and the reported bound.
    drift_z: float
    mean_z: float
    high_z: float


@lru_cache(maxsize=256)
def build_look_schedule(
    settings: SequentialGateSettings, case_count: int, baseline_trials: int, scored: bool
) -> tuple[Look, ...]:
    """Return the looks that fit within `settings.max_calls`, with their levels and boundaries."""
    max_calls = np.inf if settings.max_calls is None else settings.max_calls
    look_trial_counts = [
        trial_counts
        for trial_counts in list_look_trial_counts(settings, case_count, baseline_trials, scored)
        if trial_counts[0] * case_count <= max_calls
    ]
    main = last = len(look_trial_counts) - 1
    if settings.tolerance is None:
        # The default tolerance is detectable by this look. Later looks only resolve undecided runs.
        main = next(
            (
                j
                for j, (_, varying) in enumerate(look_trial_counts)
                if varying >= max(baseline_trials, MAIN_LOOK_TRIALS)
            ),
            last,
        )

    # With a call limit, any look from the last one that is certain to fit may become the main look.
    last_certain = min(main, sum(varying * case_count <= max_calls for _, varying in look_trial_counts) - 1)
    index = np.arange(len(look_trial_counts))
    is_main = (index >= last_certain) & (index <= main)
    fractions = np.where(
        is_main,
        MAIN_LOOK_ALPHA_FRACTION / is_main.sum(),
        (1 - MAIN_LOOK_ALPHA_FRACTION) / max(int((~is_main).sum()), 1),
    )
    alphas = (settings.suite_alpha * fractions / fractions.sum()).tolist()
    if list_prefix_sizes(settings, case_count):
        # Taken from the first look, which also catches only large drops, so the main look keeps its power.
        alphas[0] -= settings.prefix_alpha

    information = [1 / (1 / baseline_trials + 1 / varying) for _, varying in look_trial_counts]
    high_z = compute_boundaries(information, settings.alpha / 2)
    if settings.tolerance is None:
        single_look_z = -float(scipy.special.ndtri(DEFAULT_FALSE_NEGATIVE_RATE))
        drift_z = compute_boundaries(information[:main], DEFAULT_FALSE_NEGATIVE_RATE) + [single_look_z] * (
            len(look_trial_counts) - main
        )
        mean_z = [single_look_z] * len(look_trial_counts)
    else:
        drift_z = mean_z = compute_boundaries(information, FALSE_NEGATIVE_RATE)
    return tuple(
        Look(*look_trial_counts[j], alphas[j], j < main, drift_z[j], mean_z[j], high_z[j])
        for j in range(len(look_trial_counts))
    )


def list_prefix_sizes(settings: SequentialGateSettings, case_count: int) -> list[int]:
    """Return the case count of each look at a prefix. With `settings.repeat`, every case has to run."""
    if settings.repeat is not None or case_count < MIN_CASES_FOR_PREFIX_LOOKS:
        return []
    return [size for size in PREFIX_SIZES if 2 * size <= case_count]


def list_look_trial_counts(
    settings: SequentialGateSettings, case_count: int, baseline_trials: int, scored: bool
) -> list[tuple[int, int]]:
    """Return each look's (constant, varying) trial counts, until more trials add no power.

    `settings.max_calls` is not applied.
    """
    if settings.repeat is not None:
        return [(settings.repeat, settings.repeat)]
    look_trial_counts = list(LOOK_TRIAL_COUNTS)
    # Far beyond the baseline's trial count, its variance dominates. A small suite that never fails still
    # needs 3/tolerance trials in total to exclude a drop of the tolerance.
    min_trials = (
        3
        / (settings.tolerance or (MAX_DEFAULT_TOLERANCE if baseline_trials > 1 else FALLBACK_TOLERANCE))
        / case_count
    )
    while look_trial_counts[-1][1] < MAX_TRIALS and (
        look_trial_counts[-1][1] < 1.5 * baseline_trials or look_trial_counts[-1][0] < min_trials
    ):
        look_trial_counts.append((2 * look_trial_counts[-1][0], 2 * look_trial_counts[-1][1]))
    # Totals of scores do not give the probability of constant outcomes, so every case is treated as varying.
    return [(varying if scored else constant, varying) for constant, varying in look_trial_counts]


def compute_boundaries(information: list[float], error_rate: float) -> list[float]:
    """Return a z per look, such that a running normal mean exceeds any with probability `error_rate`."""
    decay = BETA_SPENDING_DECAY ** np.arange(len(information))
    spent_errors = error_rate * decay / decay.sum()
    grid = np.linspace(-7, 7, 281)
    points, mass, previous_information = np.zeros(1), np.ones(1), 0.0
    boundaries = []
    for current_information, spent_error in zip(information, spent_errors, strict=True):
        # Kept above the grid step. A lower correlation only raises the boundary.
        spread = max(np.sqrt(1 - previous_information / current_information), 0.06)
        centers = points * np.sqrt(1 - spread**2)
        exceeding = scipy.special.ndtr((centers - grid[:, None]) / spread) @ mass
        z = float(
            np.interp(
                -scipy.special.ndtri(spent_error),
                -scipy.special.ndtri(np.clip(exceeding, 1e-300, 1 - 1e-16)),
                grid,
            )
        )
        edges = np.append(grid[grid < z], z)
        mass = np.diff(scipy.special.ndtr((edges[:, None] - centers) / spread) @ mass)
        points, previous_information = (edges[1:] + edges[:-1]) / 2, current_information
        boundaries.append(z)
    return boundaries
