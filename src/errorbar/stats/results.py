"""The result types of the statistical functions."""

from msgspec import Struct


class Interval(Struct, frozen=True, gc=False):
    """A quantity in [0, 1] with its confidence interval. `estimate` is `None` when there is no data."""

    estimate: float | None
    low: float
    high: float
    method: str


class Difference(Struct, frozen=True, gc=False):
    """An estimate of head minus base. The interval excludes zero exactly when `p_value <= 1 - confidence`."""

    estimate: float
    low: float
    high: float
    p_value: float
    method: str


class TailProbabilities(Struct, frozen=True, gc=False):
    """The two one-sided p-values and the two-sided p-value of a test of head against base."""

    p_worse: float
    p_better: float
    p_value: float
    method: str

    @classmethod
    def from_one_sided(cls, p_worse: float, p_better: float, delta: float, method: str) -> TailProbabilities:
        # Under a very skewed null distribution, the tail opposite to the sign of `delta` can be small.
        p_worse = min(1.0, float(p_worse if delta < 0 else max(p_worse, 0.5)))
        p_better = min(1.0, float(p_better if delta > 0 else max(p_better, 0.5)))
        return cls(p_worse, p_better, min(1.0, 2 * min(p_worse, p_better)), method)


class McNemar(Struct, frozen=True, gc=False):
    """The result of McNemar's test.

    `statistic` is the continuity-corrected chi-square. `significant` is based on the exact `p_value`.
    """

    regressions: int
    fixes: int
    statistic: float
    p_value: float
    significant: bool
    method: str = "exact McNemar"


class VarianceComponents(Struct, frozen=True, gc=False):
    """The variance of a suite's mean, by source. A component that cannot be estimated is `None`."""

    from_reruns: float | None
    from_cases: float | None
    total: float | None
    rerun_share: float | None
    method: str = "method of moments"
