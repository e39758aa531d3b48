"""Measure what the tests of tags, classes, named scores and latency cost and detect."""

from dataclasses import replace
from statistics import fmean, stdev

import numpy as np

from errorbar.records.settings import GateSettings
from errorbar.stats.gate import apply_drift

from .metric_scenarios import MODES, BuildOutcome, SimulatedSuite, simulate_build
from .profiles import compute_drift_size, get_design_profiles
from .result_tables import BenchmarkReport, derive_seed, format_percent

_PROFILE = "HumanEval+ Qwen3 14B"


def _get_build_count(report: BenchmarkReport) -> int:
    """Return a tenth of the replicates, or a fortieth if quick, since each build runs the whole plan."""
    return max(2, report.replicates // (40 if report.quick else 10))


def _simulate_builds(suite: SimulatedSuite, mode: str, label: str, count: int) -> list[BuildOutcome]:
    return [simulate_build(suite, mode, (derive_seed(mode, label), index)) for index in range(count)]


def _compute_fraction(outcomes: list[BuildOutcome], verdict: str) -> float:
    return fmean(outcome.verdict == verdict for outcome in outcomes)


def _format_trials(outcomes: list[BuildOutcome]) -> str:
    return f"{fmean(outcome.trials_per_case for outcome in outcomes):.2f}"


def measure_shared_alpha(report: BenchmarkReport) -> None:
    """Run the same builds without and with 20 tags and 5 named scores."""
    rates = get_design_profiles()[_PROFILE]
    tags = [f"tag {index % 20}" for index in np.random.default_rng(0).permutation(len(rates))]
    report.print_header(
        f"Without → with 20 tags and 5 scores, {_PROFILE}",
        *("comparison", "builds", "false positives", "inconclusive", "false improvements", "trials per case"),
        "detects drift",
    )
    for mode in MODES:
        # The baseline gate is nearest to its limit of false positives, so it needs the smallest error.
        count = _get_build_count(report) * (5 if mode == "baseline" and not report.quick else 1)
        plain, tagged, plain_drift, tagged_drift = (
            _simulate_builds(replace(SimulatedSuite(rates, head_rates), **extras), mode, label, count)
            for label, head_rates in (
                ("same", rates),
                ("drift", apply_drift(rates, compute_drift_size(rates))),
            )
            for extras in ({}, {"tags": tags, "score_count": 5})
        )

        def format_pair(before: list[BuildOutcome], after: list[BuildOutcome], verdict: str) -> str:
            return " → ".join(format_percent(_compute_fraction(side, verdict)) for side in (before, after))

        report.print_row(
            mode,
            f"{count:,}",
            format_pair(plain, tagged, "regression"),
            format_pair(plain, tagged, "inconclusive"),
            format_percent(fmean(outcome.reports_improvement for outcome in tagged)),
            f"{_format_trials(plain)} → {_format_trials(tagged)}",
            format_pair(plain_drift, tagged_drift, "regression"),
        )
        false_positives = _compute_fraction(tagged, "regression")
        report.check_fraction(f"{mode}, false positives", false_positives, maximum=0.05, sample_size=count)
        losses = [
            (before.verdict == "regression") - (after.verdict == "regression")
            for before, after in zip(plain_drift, tagged_drift, strict=True)
        ]
        error = max(stdev(losses) / count**0.5, 1 / count)
        report.check_target(f"{mode}, power lost", fmean(losses), error, minimum=-1, maximum=0.03)


def measure_class_drops(report: BenchmarkReport) -> None:
    """A small class falls from 80% to 20% while the other of 200 cases rise from 85% to 95%."""
    count, sizes = max(2, _get_build_count(report) // 2), (10, 20)
    report.print_header(
        f"One class of 200 cases, recall 80% → 20%: regression (inconclusive) ({count} builds each)",
        "comparison",
        *(f"{size} cases" for size in sizes),
    )
    for mode in MODES:
        cells = []
        for size in sizes:
            is_rare = np.arange(200) < size
            suite = SimulatedSuite(
                np.where(is_rare, 0.8, 0.85),
                np.where(is_rare, 0.2, 0.95),
                classes=np.where(is_rare, "fraud", "legit").tolist(),
                gate=GateSettings(block_broken=False),
            )
            outcomes = _simulate_builds(suite, mode, f"class {size}", count)
            detected, unresolved = (
                _compute_fraction(outcomes, name) for name in ("regression", "inconclusive")
            )
            cells.append(f"{format_percent(detected)} ({format_percent(unresolved)})")
            if not mode.startswith("diff"):
                report.check_fraction(f"{mode}, class of {size}", detected, minimum=0.95, sample_size=count)
        report.print_row(mode, *cells)


def measure_latency_shocks(report: BenchmarkReport) -> None:
    count = _get_build_count(report)
    report.print_header(
        f"Latency against a baseline, limit 1.5, 30 cases: regressions ({count} builds each)",
        *("standard deviation of a run's log latency", "unchanged", "6× slower"),
    )
    for shock in (0.2, 0.4):
        suite = SimulatedSuite(
            np.ones(30), np.ones(30), latency_shock=shock, gate=GateSettings(max_latency_ratio=1.5)
        )
        unchanged, slower = (
            _compute_fraction(
                _simulate_builds(replace(suite, head_slowdown=factor), "baseline", f"latency {shock}", count),
                "regression",
            )
            for factor in (1, 6)
        )
        report.print_row(shock, format_percent(unchanged), format_percent(slower))
        report.check_fraction(f"latency shock of {shock}", unchanged, maximum=0.05, sample_size=count)
