"""The result of `errorbar plan`: a suite's minimum detectable drop and the expected cost of gating it."""

from msgspec import Struct


class SimulatedBudget(Struct, frozen=True, kw_only=True):
    """One gate configuration, with its cost and error rates in simulation."""

    name: str
    repeat: int | None
    """`None` if the gate chooses the trial count."""
    baseline_trials: int
    """The trials per case of the baseline, or the mean of the git base's history."""
    calls: float
    """The mean number of calls for an unchanged system."""
    calls_p90: float
    visible_drop: float
    false_alarms: float
    inconclusive: float
    catches_delta: float | None
    """The power to detect a drop of `delta`. `None` if the pass rate cannot drop that far."""
    catches_broken_case: float | None
    cost_usd: float | None = None
    """Against git: the cost of `calls` with their judges, if it is known."""


class NoisyCase(Struct, frozen=True, kw_only=True):
    id: str
    passed: int
    trials: int
    share: float
    """The case's fraction of the suite's rerun variance."""


class VariantForecast(Struct, frozen=True, kw_only=True):
    name: str
    cases: int
    pass_rate: float
    within_case_variance: float
    assumed: bool
    """Whether no case had repeats, so that the variance is the maximum for the pass rate."""
    visible_drop: float
    power: float
    """The probability that the gate detects a drop of `visible_drop`."""
    delta: float
    repeats_needed: int
    """The repeats per side needed to detect `delta` with 80% power on the current cases."""
    cases_needed: int
    """The number of similar cases needed for the same power, with `at_repeats` repeats per side."""
    at_repeats: int
    narrowing_by_cases: float
    """The relative reduction in the interval width on new cases if the case count is doubled."""
    narrowing_by_repeats: float
    noisiest: list[NoisyCase]
    visible_drop_without_noisiest: float | None
    budgets: list[SimulatedBudget]
    replayable_cases: int = 0
    """Against git: the cases with responses in the history, which an unchanged request replays."""


class Forecast(Struct, frozen=True, kw_only=True):
    schema: str = "errorbar.plan.v1"
    source: str
    replicates: int
    variants: list[VariantForecast]
    git_commit: str | None = None
    """The merge base, if the forecast is for a run against git."""
