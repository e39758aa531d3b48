"""Simulate builds with tags, classes, named scores and latency through the shipped sampling plans."""

from dataclasses import dataclass, field

import numpy as np

from errorbar.analysis.fixed_sample_test import run_paired_test
from errorbar.analysis.metric_findings import compare_fixed_metrics
from errorbar.analysis.metric_sampling import get_stored_results
from errorbar.analysis.pairing import pair_snapshots
from errorbar.analysis.sampling import create_sampling_plan
from errorbar.analysis.snapshots import build_snapshot
from errorbar.records.exchange import CheckResult, NamedScore
from errorbar.records.git_base import GitBase
from errorbar.records.metrics import build_columns, extract_metrics
from errorbar.records.run import RUN_FORMAT, CaseInfo, HistoryLine, Run, RunHeader, TrialResult, VariantInfo
from errorbar.records.settings import GateSettings
from errorbar.records.trial_history import CaseTotals, TrialGrade, VariantHistory
from errorbar.stats.gate import DecisionReason

MODES = ("baseline", "git, no history", "git, history of 10", "diff, 1 trial")
_REFERENCE_TRIALS = 10
_HEAD, _BASE = "app", "app@base"


@dataclass(frozen=True)
class SimulatedSuite:
    base_rates: np.ndarray
    head_rates: np.ndarray
    tags: list[str] | None = None
    classes: list[str] | None = None
    """Each case's expected class, of two."""
    score_count: int = 0
    latency_shock: float | None = None
    """The standard deviation of the log of a factor that a whole run's latencies share."""
    head_slowdown: float = 1.0
    gate: GateSettings = field(default_factory=GateSettings)


@dataclass(frozen=True)
class BuildOutcome:
    verdict: str
    trials_per_case: float
    reports_improvement: bool


class _TrialSource:
    """Draws one run's trials. Outcomes depend only on the seed, so that suites share their random numbers."""

    def __init__(self, suite: SimulatedSuite, seed: tuple[int, ...], *, is_head: bool) -> None:
        self._suite, self._seed = suite, seed
        self._rates = suite.head_rates if is_head else suite.base_rates
        shock = np.random.default_rng(seed).normal(0, suite.latency_shock or 0)
        self._latency_ms = 500 * np.exp(shock) * (suite.head_slowdown if is_head else 1)
        self._trials: list[tuple[list[bool], list[list[float]], list[float]]] = []

    def draw_trial(self, case: int, index: int) -> TrialResult:
        suite, count = self._suite, len(self._rates)
        while len(self._trials) <= index:
            rng = np.random.default_rng((*self._seed, len(self._trials) + 1))
            passes = rng.random(count) < self._rates
            # Scores are skewed toward rare low values, which is the hard case for a test of a drop.
            scores = 1 - rng.lognormal(-2.5, 1, (count, suite.score_count))
            latencies = self._latency_ms * rng.lognormal(0, 0.4, count)
            self._trials.append((passes.tolist(), scores.tolist(), latencies.tolist()))
        passed, scores, latency_ms = (column[case] for column in self._trials[index])
        labels = None
        if suite.classes:
            expected = suite.classes[case]
            labels = (
                expected,
                expected if passed else suite.classes[-1 if expected == suite.classes[0] else 0],
            )
        return TrialResult(
            outcome="pass" if passed else "fail",
            checks=tuple(
                CheckResult("score", "pass", 1.0, "", NamedScore(str(number), value, "higher"))
                for number, value in enumerate(scores)
            ),
            labels=labels,
            latency_ms=None if suite.latency_shock is None else latency_ms,
        )


def _create_run(suite: SimulatedSuite, **fields: object) -> Run:
    tags = [(tag,) for tag in suite.tags] if suite.tags else [()] * len(suite.base_rates)
    header = RunHeader(
        format=RUN_FORMAT,
        id="run",
        suite="suite",
        started="",
        variants=(VariantInfo(name=_HEAD),),
        cases=len(tags),
        gate=suite.gate,
        **fields,
    )
    return Run(header, [CaseInfo(id=str(index), tags=case_tags) for index, case_tags in enumerate(tags)])


def _run_plan(run: Run, sources: dict[str, _TrialSource]) -> Run:
    plan, has_run = create_sampling_plan(run), True
    while has_run:
        has_run = False
        for name, counts in plan(run).items():
            for case, (trials, count) in enumerate(zip(run.trials_of_both_sides[name], counts, strict=True)):
                has_run |= count > len(trials)
                trials += [sources[name].draw_trial(case, index) for index in range(len(trials), count)]
    if run.header.sampling != "fixed":
        run.apply_line(plan.conclude(run))
    return run


def simulate_build(suite: SimulatedSuite, mode: str, seed: tuple[int, ...]) -> BuildOutcome:
    """Compare one head with its base. The trials of its new baseline or history are not counted."""
    sources = {
        _HEAD: _TrialSource(suite, (*seed, 1), is_head=True),
        _BASE: _TrialSource(suite, (*seed, 2), is_head=False),
    }
    reference_trials = {"diff, 1 trial": 1, "git, no history": 0}.get(mode, _REFERENCE_TRIALS)
    reference = _create_run(suite, repeat=reference_trials)
    _run_plan(reference, {_HEAD: _TrialSource(suite, (*seed, 3), is_head=False)})
    if mode == "diff, 1 trial":
        run = _run_plan(_create_run(suite), sources)
        (pairing,) = pair_snapshots(build_snapshot(reference), build_snapshot(run))
        results, alpha_fraction = compare_fixed_metrics(pairing, suite.gate)
        verdicts = {run_paired_test(pairing, suite.gate, "left out", "left out", alpha_fraction).verdict}
    else:
        if mode == "baseline":
            run = _create_run(suite, sampling="adaptive")
            run.baseline = build_snapshot(reference)
        else:
            run = _create_git_run(suite, reference.trials[_HEAD])
        _run_plan(run, sources)
        results = get_stored_results(run, _HEAD)
        verdicts = {DecisionReason(decision.cause).verdict.value for decision in run.rulings}
    verdicts |= {metric.verdict for metric in results.metrics}
    trial_count = sum(len(trials) for side in run.trials_of_both_sides.values() for trials in side)
    return BuildOutcome(
        next((verdict for verdict in ("regression", "inconclusive") if verdict in verdicts), "pass"),
        trial_count / len(run.cases),
        any(metric.is_improvement and not metric.from_history for metric in results.metrics),
    )


def _create_git_run(suite: SimulatedSuite, history: list[list[TrialResult]]) -> Run:
    git = GitBase(ref="main", commit="", base_names={_HEAD: _BASE}, fingerprints={_HEAD: "1", _BASE: "0"})
    run = _create_run(suite, sampling="adaptive", git=git, base_variants=(VariantInfo(name=_BASE),))
    run.base.planned_trials[_BASE] = (0,) * len(run.cases)
    variant = VariantHistory(
        base=tuple(
            CaseTotals.from_grades(
                TrialGrade(trial.outcome == "pass", float(trial.outcome == "pass")) for trial in trials
            )
            for trials in history
        ),
        metrics=tuple(build_columns(list(map(extract_metrics, trials))) for trials in history),
    )
    run.apply_line(HistoryLine(variants={_HEAD: variant}))
    return run
