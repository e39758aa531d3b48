"""Estimates with their uncertainty. Rates are fractions, and unknown values are `None`."""

from msgspec import Struct


class Estimate(Struct, frozen=True, gc=False):
    estimate: float | None
    low: float
    high: float
    method: str


class Bounds(Struct, frozen=True):
    low: float
    high: float


class RepeatMeans(Struct, frozen=True):
    """The suite's mean for each repeat or seed, with the mean and standard deviation of those means."""

    means: list[float]
    mean: float
    stddev: float


class NoiseComponents(Struct, frozen=True):
    """The standard error of the suite's mean, by source."""

    from_reruns: float | None
    from_cases: float | None
    rerun_share: float | None
    """The fraction of the variance due to reruns."""


class ClusteredRate(Struct, frozen=True, kw_only=True):
    clusters: int
    rate: Estimate
    standard_error: float | None
    """The conventional cluster-robust value. It is too small with few clusters; `rate` does not use it."""
