"""The result types of `validate`, `runs`, `show` and the History page."""

from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct, field

from errorbar.records.estimates import Estimate
from errorbar.records.run import RunFooter, RunHeader, TrialDetail, Verdict
from errorbar.records.snapshot import Origin


class Workload(Struct, frozen=True, kw_only=True):
    """The estimated trials, calls and cost of running a suite."""

    suite: str
    cases: int
    variants: list[str]
    trials: int
    provider_calls: int
    replayed: int
    judge_calls_at_most: int
    estimated_cost_usd: float | None
    may_call_tools: bool
    may_add_trials: bool
    """Whether the counts cover only the first round of an adaptive gate."""


class RunListing(Struct, frozen=True, kw_only=True):
    id: str
    suite: str
    started: str
    variants: list[str]
    cases: int
    filtered: bool
    origin: Origin
    verdict: Verdict | Literal["recorded"] | None
    """`None` for a partial run. "recorded" for a baseline recording, which has no gate to pass or fail."""
    passed: int | None
    failed: int | None
    errored: int | None
    pass_rate: float | None = None

    @classmethod
    def from_header(cls, header: RunHeader, end: RunFooter | None) -> Self:
        verdict = end.verdict if end and end.complete else None
        return cls(
            id=header.id,
            suite=header.suite,
            started=header.started,
            variants=[variant.name for variant in header.variants],
            cases=header.cases,
            filtered=header.filtered,
            origin=header.origin,
            verdict="recorded" if header.options.recording and verdict not in (None, "error") else verdict,
            passed=end.passed if end else None,
            failed=end.failed if end else None,
            errored=end.errored if end else None,
            pass_rate=end.pass_rate if end else None,
        )

    @property
    def search_text(self) -> str:
        """The lowercase text that search queries are matched against."""
        words = [self.id, self.suite, self.verdict or "partial", self.origin.version or "", *self.variants]
        return " ".join(words).lower()


class CaseHistory(Struct, frozen=True, kw_only=True):
    run: str
    id: str
    vars: dict[str, Any]
    trials: list[TrialDetail]


CaseState = Literal["pass", "fail", "mixed", "missing"]
"""The combined outcome of a case's trials in one run, excluding errors, replays and regrades."""

CaseKeys = tuple[tuple[str, str | None], ...]
"""(case id, fingerprint) pairs."""


class HistoryScope(NamedTuple):
    suite: str
    branch: str
    """Empty outside a git checkout and on a detached HEAD."""


class VariantMeasurement(Struct, frozen=True, kw_only=True):
    """The results of one variant in one run, as stored for the history."""

    run: str
    started: str
    origin: Origin
    variant: str
    rate: Estimate
    trials: int
    replayed: int
    errored: int
    settings: dict[str, Any]
    cases: CaseKeys
    states: tuple[CaseState, ...]


class HistoryPoint(Struct, frozen=True, kw_only=True):
    run: str
    started: str
    origin: Origin
    rate: Estimate
    caveats: list[str]
    """The reasons that `rate` is not a complete, uncached measurement."""
    case_changes: str
    setting_changes: str
    """This and `case_changes` are relative to the previous point, and empty if nothing changed."""


class FlakyCase(Struct, frozen=True, kw_only=True):
    id: str
    flips: int
    chances: int
    """The number of consecutive run pairs in which the outcome could have flipped."""
    on_same_code: int
    """The number of flips between runs with identical tracked files."""
    last_flip: str
    states: list[tuple[str, CaseState]]
    """(run id, state) pairs, oldest first."""


class VariantSeries(Struct, frozen=True, kw_only=True):
    variant: str
    steps: list[HistoryPoint]
    compared: int
    """The number of cases that could have flipped."""
    flipped: int
    flipping: list[FlakyCase]
    """The cases with the most flips."""


class ExcludedRun(Struct, frozen=True):
    run: str
    reason: str = field(name="why")


class SuiteHistory(Struct, frozen=True, kw_only=True):
    scope: HistoryScope
    runs: list[str]
    """The ids of the runs that have a point, oldest first."""
    series: list[VariantSeries]
    left_out: list[ExcludedRun]
    older: int
    """The number of older runs that were not read."""
