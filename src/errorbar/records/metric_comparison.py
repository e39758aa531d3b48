"""The comparison of base and head in each tag, class and named score, and in cost, tokens and latency."""

from typing import Literal

from msgspec import Struct

from errorbar.records.exchange import ScoreDirection

MetricKind = Literal["suite", "tag", "class", "macro-F1", "score", "cost", "tokens", "latency"]

MissingReason = Literal["base", "head", "both", "unpaired"]
"""The side that has no values, or the reason that its values cannot be compared."""

LIMIT_SETTINGS = {"cost": "max_cost_ratio", "tokens": "max_token_ratio", "latency": "max_latency_ratio"}
"""The gate setting that limits each resource."""

METRIC_ID_PATTERN = r"^(cost|tokens|latency|macro-F1|(tag|class|score):[\s\S]+)$"


def get_metric_id(kind: MetricKind, name: str) -> str:
    """Return the name by which an acceptance refers to a metric, such as `cost` or `class:fraud`."""
    return f"{kind}:{name}" if kind in ("tag", "class", "score") else kind


class MetricComparison(Struct, frozen=True, kw_only=True):
    """One metric's means over the compared cases. For latency they are medians, in milliseconds."""

    kind: MetricKind
    name: str
    measure: str
    """What is averaged: `pass rate`, `score`, `recall`, or the kind."""
    better: ScoreDirection
    subset: str | None = None
    """For a named score that is worse on only some cases: `tag NAME` or `case ID`."""
    cases: int = 0
    base: float | None = None
    head: float | None = None
    ratio: float | None = None
    """For a resource: head divided by base. `None` if the base is 0."""
    limit: float | None = None
    uses_cost_limit: bool = False
    """For tokens: whether `limit` is that of the cost, which is unknown."""
    verdict: Literal["pass", "regression", "inconclusive"] = "pass"
    change: Literal["increase", "decrease"] | None = None
    """The direction of a significant change."""
    p_value: float | None = None
    """For a verdict that is not a pass. It is corrected for every test and look, and is compared with α."""
    is_suspect: bool = False
    """For a pass: whether a fixed sample has a drop that more trials could prove."""
    rests_on_constant_repeats: bool = False
    """Whether a regression's repeats never differ, and it is not significant with one trial per case."""
    missing: MissingReason | None = None
    from_history: bool = False
    """Whether `base` is from the trial history, because the base did not run."""
    invalidates_history: bool = False
    """Whether the base's trials would misrepresent the head."""
    accepted: bool = False

    @property
    def id(self) -> str:
        return get_metric_id(self.kind, self.name)

    @property
    def label(self) -> str:
        return f"{self.name} in {self.subset}" if self.subset else self.name

    @property
    def is_improvement(self) -> bool:
        return (self.better, self.change) in (("higher", "increase"), ("lower", "decrease"))


class ClassMetrics(Struct, frozen=True):
    """One side's results on one class. `precision` is `None` if the class was never predicted."""

    precision: float | None
    recall: float
    f1: float


class ClassComparison(Struct, frozen=True, kw_only=True):
    name: str
    cases: int
    base: ClassMetrics
    head: ClassMetrics


class MetricResults(Struct, frozen=True, kw_only=True):
    metrics: list[MetricComparison] = []
    classes: list[ClassComparison] = []
