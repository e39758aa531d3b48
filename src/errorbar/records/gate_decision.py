"""The adaptive gate's decision. A run stores it, so that later versions report the same verdict."""

from typing import Literal

from msgspec import Struct

from errorbar.records.metric_comparison import MetricResults

Measure = Literal["pass rate", "score"]

ErrorTreatment = Literal["left out", "as passes", "as failures"]
"""How the trials that were not graded are counted."""

OPPOSITE_TREATMENT: dict[ErrorTreatment, ErrorTreatment] = {
    "left out": "left out",
    "as passes": "as failures",
    "as failures": "as passes",
}
"""The treatment of a base's errors that gives the same bound as each treatment of the head's."""


class GateDecision(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The adaptive gate's stored decision on one measure of one variant.

    A change is the head's mean minus the baseline's.
    """

    variant: str
    measure: Measure
    errors: ErrorTreatment
    alpha: float
    cause: str
    change: tuple[float, float, float] | None
    """The estimate, the low bound and the high bound. `None` until every case has a trial."""
    p_value: float | None
    tolerance: float
    visible_drop: float
    broken: dict[str, float] = {}
    """Case ids, with p-values that are corrected for every case and look."""
    unproven: tuple[str, ...] = ()
    calls_needed: int | None = None
    depth_needed: int | None = None
    run_noise: float | None = None
    """The standard deviation between the baseline's runs, beyond that of their trials."""
    base_mean: float | None = None
    """Against git: the base's mean on the trials that `change` is estimated from."""
    base_drift: float | None = None
    """Against git: the base's mean minus its history's, if they differ significantly."""
    metrics: MetricResults | None = None
    """The variant's tags, classes, named scores and resources. Only its first decision has them."""
