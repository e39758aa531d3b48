"""Validate arguments and convert them to arrays."""

from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

# Floating-point sums of the same values in different orders differ by less than this, and count as ties.
ROUNDING_TOLERANCE = 1e-12


def compute_alpha(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
    return 1 - confidence


@lru_cache(maxsize=16)
def compute_critical_z(confidence: float) -> float:
    return -NormalDist().inv_cdf(compute_alpha(confidence) / 2)


def validate_pass_count(passes: float, trials: float) -> None:
    if not 0 <= passes <= trials or passes % 1 or trials % 1:
        raise ValueError(f"expected integers with 0 <= passes <= trials, not {passes} of {trials}")


def validate_positive(value: float, name: str) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, not {value}")


def to_count_array(values: ArrayLike, name: str) -> Counts:
    array = np.asarray(values)
    if array.dtype.kind not in "iub":
        array = array.astype(np.float64)
        if not np.isfinite(array).all() or (array % 1).any():
            raise ValueError(f"{name} must be integers")
    if (array < 0).any():
        raise ValueError(f"{name} cannot be negative")
    return array.astype(np.int64, copy=False)


def to_case_counts(passes: ArrayLike, trials: ArrayLike) -> tuple[Counts, Counts]:
    """Return validated per-case arrays of `passes` and `trials`. A scalar `trials` applies to every case."""
    pass_counts, trial_counts = (
        np.atleast_1d(to_count_array(passes, "passes")),
        to_count_array(trials, "trials"),
    )
    if pass_counts.ndim != 1 or trial_counts.shape not in ((), pass_counts.shape):
        raise ValueError(
            f"passes and trials must have one number per case, "
            f"not shapes {pass_counts.shape} and {trial_counts.shape}"
        )
    if (pass_counts > trial_counts).any():
        raise ValueError("a case cannot have more passes than trials")
    return pass_counts, np.broadcast_to(trial_counts, pass_counts.shape)


def stack_count_table(
    base_passes: ArrayLike, base_trials: ArrayLike, head_passes: ArrayLike, head_trials: ArrayLike
) -> Counts:
    """Return the four arguments as the rows of one array, with a column per case."""
    base, head = to_case_counts(base_passes, base_trials), to_case_counts(head_passes, head_trials)
    if len(base[0]) != len(head[0]):
        raise ValueError(f"base has {len(base[0])} cases and head has {len(head[0])}")
    return np.stack([*base, *head])


def select_paired_columns(table: Counts) -> Counts:
    """Return the columns of `table` that have both base trials and head trials."""
    return table[:, (table[1] > 0) & (table[3] > 0)]


def to_bounded_array(
    values: ArrayLike, name: str, min_value: float = 0.0, *, allow_empty: bool = False
) -> Floats:
    """Return `values` as a 1-D array, or raise `ValueError` if any is outside [`min_value`, 1]."""
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a one-dimensional sequence of numbers, not of shape {array.shape}")
    if not (len(array) or allow_empty):
        raise ValueError(f"{name} must not be empty")
    if not ((array >= min_value - ROUNDING_TOLERANCE) & (array <= 1 + ROUNDING_TOLERANCE)).all():
        raise ValueError(f"{name} must be between {min_value:g} and 1")
    return np.clip(array, min_value, 1.0)


def compute_mean_difference(differences: Floats) -> float:
    """Return the mean of `differences`, or exactly 0 if it is within `ROUNDING_TOLERANCE` of 0."""
    mean = float(differences.mean())
    return 0.0 if abs(mean) < ROUNDING_TOLERANCE else mean
