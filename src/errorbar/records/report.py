"""The report types. The JSON report has exactly these fields.

Rates are fractions, and unknown values are `None`.
"""

from typing import Any

from msgspec import Struct

from errorbar.records.comparison import BaselineChange, Comparison
from errorbar.records.estimates import Bounds, ClusteredRate, Estimate, NoiseComponents, RepeatMeans
from errorbar.records.git_base import Acceptance, SuiteChanges
from errorbar.records.replay import ReplayMiss
from errorbar.records.run import ImportMetadata, SourceMetric, Verdict
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import Origin, SourceRun


class RankedSystem(Struct, frozen=True, kw_only=True):
    name: str
    rank: int
    """The rank by mean difference from the other systems. Tied systems share a rank."""
    best_rank: int
    worst_rank: int
    tied_with_best: bool
    """Whether its difference from the top-ranked system is not significant."""
    tied_on_new_clusters: bool | None
    quality: Estimate
    on_new_clusters: Estimate | None
    cases: int
    errored: int
    cost_usd_per_trial: float | None
    tokens_per_trial: float | None
    median_latency_ms: float | None


class RankedPair(Struct, frozen=True, kw_only=True):
    """A comparison of two ranked systems. `first` ranks higher, and `delta` is `first` minus `second`."""

    first: str
    second: str
    design: str
    cases: int
    delta: Estimate
    p_value: float
    p_holm: float
    significant: bool


class TagRanking(Struct, frozen=True, kw_only=True):
    cases: int
    quality: dict[str, float]
    """The quality by system name, in descending order."""
    below_best: list[str]
    """The systems significantly worse than the best, corrected for all tags and pairs."""


class Ranking(Struct, frozen=True, kw_only=True):
    design: str
    method: str
    reducer: str
    alpha: float
    systems: list[RankedSystem]
    pairs: list[RankedPair]
    by_tag: dict[str, TagRanking]


class InconsistentlyGradedCase(Struct, frozen=True, kw_only=True):
    """A case with an answer that was graded both pass and fail. The counts cover only such answers."""

    id: str
    passed: int
    graded: int
    disagreement: float
    reason: str


class JudgeStability(Struct, frozen=True, kw_only=True):
    judged: bool
    """Whether a judge was called. If so, `disagreement` excludes answers that it did not grade."""
    cases: int
    answers: int
    """The number of answers graded at least twice."""
    gradings: int
    errored: int
    """The number of gradings with no verdict. They count as neither agreement nor disagreement."""
    disagreement: Estimate
    """The probability that two gradings of one answer differ, with the cases as a sample."""
    unstable: list[InconsistentlyGradedCase]
    by_check: dict[str, Estimate]
    judge_variance: float | None
    """The variance between gradings of one answer."""
    within_case_variance: float | None
    """The variance between trials of one case. Requires several answers per case."""
    noise_share: float | None
    """The fraction of the variance due to the judge, in the cases that have several answers."""


class VariantStability(JudgeStability, frozen=True, kw_only=True):
    name: str


class StabilityReport(Struct, frozen=True, kw_only=True):
    schema: str = "errorbar.stability.v1"
    verdict: Verdict | None
    """`error` if the judge left answers ungraded. No gate applies."""
    summary: str
    suite: str
    answers_from: str
    run: str | None
    """The path of the run file that contains the gradings."""
    repeat: int
    variants: list[VariantStability]
    notes: list[str]


EXIT_CODES: dict[Verdict, int] = {"pass": 0, "regression": 1, "fail": 1, "error": 3, "inconclusive": 4}


class PassKEstimate(Struct, frozen=True, kw_only=True):
    estimate: float | None
    low: float
    high: float
    method: str
    cases: int
    meaning: str
    if_independent: float | None


class GroupSummary(Struct, frozen=True, kw_only=True):
    """Outcome counts for the trials of one tag, or for the results of one check."""

    cases: int
    passed: int
    failed: int
    errored: int
    skipped: int = 0
    pass_rate: Estimate


class CheckSummary(Struct, frozen=True, gc=False):
    """Summary statistics of one check's scores over one case's trials."""

    count: int
    mean: float | None
    stddev: float | None
    min: float | None
    max: float | None


class CaseReport(Struct, frozen=True, kw_only=True):
    id: str
    tags: tuple[str, ...]
    trials: int
    passed: int
    failed: int
    errored: int
    missing: int
    reruns: int
    pass_rate: Estimate
    unstable: bool
    expect_failure: bool = False
    must_pass: tuple[int, int] | None = None
    tolerated: bool = False
    """Whether its failures are allowed by `expect_failure` or `must_pass`."""
    score_mean: float | None
    score_stddev: float | None
    checks: dict[str, CheckSummary]
    reason: str | None
    """The failure reason of the first failed trial."""
    error: str | None
    """The error message of the first errored trial."""


class DetectableEffect(Struct, frozen=True, kw_only=True):
    resolution: float | None = None
    """The change that is detected with 50% power."""
    target_resolvable: bool | None = None
    required_repeats: int | None = None
    """The repeats needed to detect `target_delta` with 50% power."""
    advised_repeats: int | None = None
    """The repeats needed to detect `target_delta` with 80% power."""


class PrecisionSummary(Struct, frozen=True, kw_only=True):
    within_case_variance: float | None
    target_delta: float
    summary: str
    case: DetectableEffect
    run: DetectableEffect


class UsageTotals(Struct, frozen=True, kw_only=True):
    """Total calls, tokens and cost. Replayed responses add no tokens."""

    calls: int
    replayed: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None


class LatencySummary(Struct, frozen=True):
    median_ms: float
    p95_ms: float


class VariantReport(Struct, frozen=True, kw_only=True):
    name: str
    cases: int
    trials: int
    passed: int
    failed: int
    errored: int
    missing: int
    """The number of planned trials that did not finish."""
    reruns: int
    """The number of trials added by the gate. They are included in counts and excluded from rates."""
    replayed: int
    truncated: int
    refused: int
    failed_attempts: int
    """Attempts that the system under test failed, whether or not a retry succeeded."""
    retried_errors: int
    """Infrastructure errors that were retried."""
    pass_rate: Estimate
    """The pass rate of the graded trials, with the cases as a sample."""
    pass_rate_bounds: Bounds
    """The pass rates if all ungraded trials count as failures, and as passes."""
    standard_error: float | None
    """The conventional standard error of the per-case rates. No interval uses it."""
    on_new_clusters: ClusteredRate | None
    score: Estimate
    score_on_scale: Estimate | None
    macro_f1: Estimate | None
    confusion: dict[str, dict[str, int]]
    """Trial counts by expected class, then by predicted class."""
    stated: SourceMetric | None
    pass_at_k: dict[str, PassKEstimate]
    pass_hat_k: dict[str, PassKEstimate]
    by_repeat: RepeatMeans | None
    noise: NoiseComponents
    unstable: list[str]
    by_tag: dict[str, GroupSummary]
    by_check: dict[str, GroupSummary]
    precision: PrecisionSummary
    judge_stability: JudgeStability | None
    provider: UsageTotals
    judge: UsageTotals
    tokens_per_trial: float | None
    cost_usd_per_trial: float | None
    latency: LatencySummary | None
    models: list[str]
    config: dict[str, Any]
    per_case: list[CaseReport]


class ResourceCheck(Struct, frozen=True, kw_only=True):
    """The paired difference between a variant at its resource floor and at its resource ceiling."""

    variant: str
    score: Estimate | None
    error_rate: Estimate
    agree: bool


class RunInfo(Struct, frozen=True, kw_only=True):
    id: str
    path: str | None
    started: str
    complete: bool
    filtered: bool
    splits: tuple[str, ...]
    holdout_spent: bool
    recording: bool
    """Whether the run was recorded as a baseline."""
    seed: int | None
    origin: Origin


class ReplayReport(Struct, frozen=True, kw_only=True):
    """What a head variant replayed from its base."""

    calls: int
    """The model calls that were replayed."""
    cases: int
    """The cases in which every model call was replayed."""
    missed_cases: int
    """The cases in which a request differed from the base's."""
    first_missed_case: str | None
    first_miss: ReplayMiss | None


class BaseReport(Struct, frozen=True, kw_only=True):
    """The evidence on one base variant of a run against git, and its cost."""

    name: str
    head: str
    trials: int
    """The number of trials in this run."""
    errored: int
    history_trials: int
    earlier_runs: int
    """The number of earlier runs of the same base and head that count as evidence."""
    drifted: bool
    """Whether the trials in this run differ significantly from the history."""
    provider: UsageTotals
    judge: UsageTotals
    replay: ReplayReport


class GitReport(Struct, frozen=True, kw_only=True):
    """The base of a run against git, and how the head differs from it."""

    ref: str
    commit: str
    """The merge base."""
    changed_files: tuple[str, ...]
    suite_changes: SuiteChanges
    acceptances: tuple[Acceptance, ...]
    bases: list[BaseReport]
    regrade_judge_calls: int
    """The calls that regraded outputs of the history."""
    cost_usd: float | None
    """The total for both sides, including judges and regrading."""


class Report(Struct, frozen=True, kw_only=True):
    schema: str = "errorbar.report.v1"
    verdict: Verdict
    summary: str
    """The reason for the verdict."""
    advice: str | None
    """The suggested action to resolve the verdict."""
    suite: str
    run: RunInfo
    imported: ImportMetadata | None
    baseline: str | None
    gate: GateSettings
    notes: list[str]
    variants: list[VariantReport]
    comparisons: list[Comparison]
    ranking: Ranking | None
    resources: list[ResourceCheck]
    git: GitReport | None = None
    link: str | None = None
    """The URL of the run's page on the team server, if the run was shared."""
    baseline_change: BaselineChange | None = None
    """For a recording that was not written because of a drop: the old and new rates."""

    @property
    def exit_code(self) -> int:
        is_allowed = self.verdict == "inconclusive" and self.gate.allow_inconclusive
        return 0 if is_allowed else EXIT_CODES[self.verdict]


class BaselineVariant(Struct, frozen=True, kw_only=True):
    name: str
    cases: int
    fewest_trials: int
    most_trials: int
    pass_rate: Estimate
    unstable: list[str]
    never_passed: list[str]
    tolerance: float
    run_noise: float | None


class BaselineSummary(Struct, frozen=True, kw_only=True):
    path: str
    suite: str
    runs: list[SourceRun]
    variants: list[BaselineVariant]
    baseline_change: BaselineChange | None = None
    """The difference from the baseline that this one replaced."""
    addition_path: str | None = None
    """The new file that holds the cases which an update added."""
