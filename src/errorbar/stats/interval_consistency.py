"""Keep an interval consistent with the p-value reported beside it."""

from collections.abc import Callable

import scipy

from errorbar.stats.results import Difference

IntervalBounds = tuple[float, float]


def build_consistent_difference(
    estimate: float, bounds: IntervalBounds, p_value: float, alpha: float, method: str
) -> Difference:
    """Return a `Difference` whose interval excludes zero exactly when `p_value <= alpha`.

    If `bounds` and `p_value` disagree, the bound nearest zero is replaced by that of a normal estimate with
    the same p-value.
    """
    low, high = max(-1.0, min(bounds[0], estimate)), min(1.0, max(bounds[1], estimate))
    if estimate == 0:
        return Difference(0.0, low, high, 1.0, method)
    magnitude = abs(estimate)
    near_bound, far_bound = (low, high) if estimate > 0 else (-high, -low)
    rejects = p_value <= alpha
    if rejects != (near_bound > 0):
        observed_z = max(-float(scipy.special.ndtri(p_value / 2)), 1e-9)
        bound = magnitude * (1 + float(scipy.special.ndtri(alpha / 2)) / observed_z)
        # The bound is 0 at p = alpha, and diverges as p approaches 1.
        near_bound = max(bound, magnitude * 1e-9) if rejects else min(0.0, max(bound, -far_bound))
    low, high = (near_bound, far_bound) if estimate > 0 else (-far_bound, 0.0 - near_bound)
    return Difference(estimate, low, high, p_value, method)


def invert_interval(
    estimate: float, compute_bounds: Callable[[float], IntervalBounds], alpha: float, method: str
) -> Difference:
    """Return a `Difference` whose p-value is the smallest alpha at which `compute_bounds` excludes zero."""
    z_excluded, z_included = 0.0, 12.0
    for _ in range(36):
        z = (z_excluded + z_included) / 2
        low, high = compute_bounds(2 * float(scipy.special.ndtr(-z)))
        z_excluded, z_included = (z, z_included) if low > 0 or high < 0 else (z_excluded, z)
    return build_consistent_difference(
        estimate, compute_bounds(alpha), 2 * float(scipy.special.ndtr(-z_excluded)), alpha, method
    )
