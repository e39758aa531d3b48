"""The per-case totals that the paired gate reads from the trial history."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from errorbar.records.gate_decision import Measure
from errorbar.records.metrics import MetricColumns, extract_metrics
from errorbar.records.settings import Fraction

if TYPE_CHECKING:
    from errorbar.records.run import TrialResult


class TrialScore(Struct, frozen=True):
    """The result of one trial that did not end in an error."""

    passed: bool
    score: Fraction


class TrialGrade(TrialScore, frozen=True, array_like=True):
    metrics: dict[str, float] = {}

    @classmethod
    def from_result(cls, result: TrialResult) -> TrialGrade:
        return cls(result.outcome == "pass", result.get_value("score"), extract_metrics(result))


class CaseTotals(Struct, frozen=True, array_like=True):
    """The sufficient statistics of one case's graded trials."""

    trial_count: int = 0
    pass_count: int = 0
    score_sum: float = 0.0
    score_square_sum: float = 0.0

    @property
    def has_partial_score(self) -> bool:
        """Whether any score is strictly between 0 and 1, the only scores that exceed their squares."""
        return self.score_sum - self.score_square_sum > 1e-9

    @classmethod
    def from_grades(cls, grades: Iterable[TrialGrade]) -> CaseTotals:
        grades = list(grades)
        return cls(
            len(grades),
            sum(grade.passed for grade in grades),
            sum(grade.score for grade in grades),
            sum(grade.score**2 for grade in grades),
        )


class EarlierRun(Struct, frozen=True):
    """The evidence from the fresh pairs of one finished run of the same base, head and cases."""

    is_regression: bool
    drop: float
    variance: float
    """The sampling variance of `drop`."""
    broken_cases: tuple[int, ...] = ()
    """Indices into the run's cases."""
    measure: Measure = "pass rate"
    accepted_ids: tuple[str, ...] = ()
    """The cases that were not tested, sorted. The evidence applies only to a run that accepts the same."""


class ReplaySource(Struct, frozen=True, array_like=True):
    """A trial in the history whose model calls a head trial can replay."""

    trial_id: int
    grade: TrialScore


class BaseDecline(Struct, frozen=True):
    """An earlier run's finding that the base was significantly below its history."""

    oldest_commit: str
    """The commit at which that history began."""
    detected_s: int
    """The Unix time of the finding."""


class VariantHistory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The history of one variant's base system."""

    base: tuple[CaseTotals, ...]
    """In the run's case order. It includes the trials that the base inherited from its ancestors."""
    earlier_runs: tuple[EarlierRun, ...] = ()
    """Oldest first."""
    metrics: tuple[MetricColumns | None, ...] = ()
    """For each case of `base`: the values of its oldest trials."""
    replay_pools: tuple[tuple[ReplaySource, ...], ...] = ()
    """In the run's case order, or empty if no case has a recording."""
    oldest_commit: str | None = None
    """The first merge base that used this history."""
    decline: BaseDecline | None = None

    @property
    def replay_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.replay_pools))
