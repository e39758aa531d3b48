"""Comparisons of base and head, with their provenance, and of a baseline and its replacement."""

from typing import Any, Literal

from msgspec import Struct

from errorbar.records.estimates import Estimate
from errorbar.records.gate_decision import Measure
from errorbar.records.metric_comparison import ClassComparison, MetricComparison
from errorbar.records.run import Sampling, Verdict

SupportedAction = Literal[
    "ship", "rerun", "more cases", "a full run", "no claim", "holding back", "fixing errors"
]


class SideProvenance(Struct, frozen=True, kw_only=True):
    cases: int
    trials: int
    errored: int
    seeds: list[int] | None
    harness: dict[str, Any]
    tokens_per_trial: float | None
    cost_usd_per_trial: float | None


class Provenance(Struct, frozen=True, kw_only=True):
    base: SideProvenance
    head: SideProvenance
    reducer: str
    k_counts: str
    interval: str
    design: str
    method: str
    split: str | None
    filtered: bool
    holdout_spent: bool
    tokens_ratio: float | None
    cost_ratio: float | None
    cautions: list[str]
    reproduced: bool | None
    rerun: str
    """A description of the status of independent replication."""
    rerun_deltas: list[Estimate]
    """Head minus base, for each completed rerun."""
    supports: SupportedAction
    next_step: str
    command: str | None


class CaseChange(Struct, frozen=True, kw_only=True):
    """A case that is newly failing or broken."""

    id: str
    base_passed: int
    base_trials: int
    head_passed: int
    head_trials: int
    p_value: float | None
    """For a broken case: the p-value, corrected for the number of cases."""
    broken: bool
    reason: str | None


class SettingChange(Struct, frozen=True):
    """A setting that differs between the two sides."""

    name: str
    base: Any
    head: Any


class PopulationDifference(Struct, frozen=True):
    delta: Estimate
    p_value: float
    method: str


class McNemarSummary(Struct, frozen=True):
    regressions: int
    fixes: int
    statistic: float
    p_value: float


class TagDifference(Struct, frozen=True, kw_only=True):
    """The difference within one tag, with its cases as a sample.

    `p_holm` is corrected for the number of tags.
    """

    cases: int
    delta: Estimate
    p_value: float
    p_holm: float


class MetricChange(Struct, frozen=True, kw_only=True):
    """The change in one measure between base and head, on the compared cases."""

    base: float | None = None
    head: float | None = None
    delta: Estimate
    confidence: float
    p_value: float | None = None
    method: str
    tolerance: float | None = None
    visible_drop: float | None = None


class FailedAttempts(Struct, frozen=True, kw_only=True):
    """Per-side counts of trials that were answered only after a failed attempt of the system under test."""

    base_recovered: int
    base_trials: int
    head_recovered: int
    head_trials: int
    p_value: float
    significant: bool


class Comparison(Struct, frozen=True, kw_only=True):
    base: str
    head: str
    verdict: Verdict
    design: str
    better: bool
    """Whether head is better on these cases and on new cases, even with its errors counted as failures."""
    sampling: Sampling
    clustered: bool
    measure: Measure
    method: str
    cases: int
    confidence: float
    base_rate: float | None
    head_rate: float | None
    delta: Estimate
    """Head minus base. For a paired design, the interval covers rerun variance only."""
    p_value: float | None
    tolerance: float | None
    visible_drop: float | None
    """The minimum drop that an adaptive gate would have detected with 80% power."""
    score: MetricChange | None
    """The change in mean score, if the checks give partial scores."""
    on_new_cases: PopulationDifference
    on_new_clusters: PopulationDifference | None
    by_tag: dict[str, TagDifference]
    wins: int
    losses: int
    ties: int
    mcnemar: McNemarSummary | None
    broken: list[str]
    unproven: list[str]
    newly_failing: list[str]
    newly_passing: list[str]
    still_failing: list[str]
    output_changed: list[str]
    edited: list[str]
    added: list[str]
    removed: list[str]
    renamed: dict[str, str]
    drops: list[CaseChange]
    changed: list[SettingChange]
    not_compared: int = 0
    """The number of base cases that are edited, removed or not selected."""
    accepted: list[CaseChange] = []
    """The cases that an acceptance excludes from the test, each with its reason."""
    failed_attempts: FailedAttempts | None = None
    metrics: list[MetricComparison] = []
    """The tags, classes, named scores, cost, tokens and latency."""
    classes: list[ClassComparison] = []
    receipt: Provenance | None = None


class VariantChange(Struct, frozen=True, kw_only=True):
    """One variant's results in the old and the new baseline.

    Rates and scores are means over all cases. A score is `None` if there are no partial scores.
    """

    name: str
    old_pass_rate: float | None
    new_pass_rate: float | None
    old_score: float | None
    new_score: float | None
    old_trials_per_case: float
    new_trials_per_case: float
    edited_count: int
    added_count: int
    removed_count: int


class BaselineChange(Struct, frozen=True, kw_only=True):
    variants: list[VariantChange]
    drops: list[str]
    """A description of each significant drop."""
    fewer_trials: bool
    """Whether the replacement has fewer trials of the cases that both baselines have."""
