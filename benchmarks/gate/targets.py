"""Measure the gate against its targets, with default settings."""

from itertools import product
from math import sqrt
from pathlib import Path
from time import process_time

import numpy as np

from errorbar.stats.gate import (
    BaselineTotals,
    SequentialGate,
    TrialRequest,
    apply_drift,
    create_broken_case_sampler,
    simulate_gate,
)

from . import chart
from .profiles import compute_drift_size, get_design_profiles, get_held_out_profiles
from .reference_rules import REFERENCE_RULES, simulate_failure_rates
from .result_tables import BenchmarkReport, derive_seed, format_percent

HARD_RATES = (0.02, 0.5, 0.9, 0.999)


def measure_profiles(report: BenchmarkReport, title: str, profiles: dict[str, np.ndarray]) -> np.ndarray:
    """Return a row per profile: calls per case, false positive rate, and power for drift and a break."""
    report.print_header(
        title,
        *("profile", "cases", "drift, points", "calls a case", "rounds", "false alarms", "inconclusive"),
        *("catches drift", "catches one broken", "calls a case under drift"),
    )
    rows, runs = [], report.replicates
    for name, rates in profiles.items():
        size, n = compute_drift_size(rates), len(rates)
        same = simulate_gate(rates, replicates=runs, seed=derive_seed(name, "same"))
        drifted = simulate_gate(
            rates, apply_drift(rates, size), replicates=runs, seed=derive_seed(name, "drift")
        )
        broken = simulate_gate(
            rates, create_broken_case_sampler(rates), replicates=runs, seed=derive_seed(name, "broken")
        )
        fractions = same.regression, same.inconclusive, drifted.regression, broken.regression
        costs = f"{same.calls / n:.2f}", f"{same.rounds:.1f}"
        report.print_row(
            name, n, f"{100 * size:.1f}", *costs, *map(format_percent, fractions), f"{drifted.calls / n:.1f}"
        )
        report.check_target(
            f"{name}, calls a case", same.calls / n, same.calls_sd / n / sqrt(runs), maximum=2
        )
        report.check_fraction(f"{name}, false alarms", same.regression, maximum=0.05)
        report.check_fraction(f"{name}, inconclusive", same.inconclusive, maximum=0.02)
        report.check_fraction(f"{name}, drifts caught", drifted.regression, minimum=0.75)
        report.check_fraction(f"{name}, broken cases caught", broken.regression, minimum=0.98)
        rows.append((same.calls / n, same.regression, drifted.regression, broken.regression))
    calls, false_positives, drifts, breaks = np.mean(rows, axis=0)
    report.print_row(
        "mean",
        "",
        "",
        f"{calls:.2f}",
        "",
        format_percent(false_positives),
        "",
        format_percent(drifts),
        format_percent(breaks),
        "",
    )
    report.check_fraction(f"{title}, mean drifts caught", drifts, minimum=0.78, sample_size=runs * len(rows))
    return np.array(rows)


def measure_design_profiles(report: BenchmarkReport, chart_path: Path | None = None) -> None:
    profiles = get_design_profiles()
    gate = measure_profiles(report, "Design profiles", profiles)
    results = [
        simulate_failure_rates(rates, report.replicates, derive_seed(name, "rivals"))
        for name, rates in profiles.items()
    ]
    rules = {
        name: np.array([[calls, *each[name]] for each in results])
        for name, (calls, _) in REFERENCE_RULES.items()
    }
    rules["errorbar"] = gate
    report.print_header(
        "Beside other rules", "rule", "calls a case", "false alarms", "catches drift", "catches one broken"
    )
    for name, measurements in rules.items():
        calls, *fractions = measurements.T
        report.print_row(
            name,
            _format_range(calls, "{:.1f}"),
            *(_format_range(100 * fraction, "{:.0f}") + "%" for fraction in fractions),
        )
    if chart_path:
        chart_path.write_text(chart.render_chart(rules), encoding="utf-8")


def _format_range(values: np.ndarray, number_format: str) -> str:
    return "–".join(dict.fromkeys([number_format.format(values.min()), number_format.format(values.max())]))


def measure_held_out_profiles(report: BenchmarkReport) -> None:
    measure_profiles(
        report,
        "Held-out profiles",
        dict(list(get_held_out_profiles().items())[: 1 if report.quick else None]),
    )


def measure_extreme_suites(report: BenchmarkReport) -> None:
    columns = [f"all at {rate}" for rate in HARD_RATES]
    report.print_header("Hard suites: false alarms (inconclusive)", "baseline trials", "cases", *columns)
    grid = product((1, 10), (1, 100)) if report.quick else product((1, 3, 10, 50), (1, 10, 100, 2000))
    for depth, cases in grid:
        cells = []
        for rate in HARD_RATES:
            label = f"{cases} cases at {rate}, baseline of {depth}"
            same = simulate_gate(
                np.full(cases, rate), baseline=depth, replicates=report.replicates, seed=derive_seed(label)
            )
            report.check_fraction(f"{label}, false alarms", same.regression, maximum=0.05)
            cells.append(f"{format_percent(same.regression)} ({same.inconclusive:.0%})")
        report.print_row(depth, cases, *cells)


def measure_high_baselines(report: BenchmarkReport) -> None:
    """Measure false positives of baselines ranked by how far their mean exceeds the true rate.

    Only the top quartile is simulated, because it has the highest false positive rates.
    """
    builds = max(report.replicates // 5, 40)
    report.print_header(
        f"False alarms of one kept baseline, {builds} builds each",
        "profile",
        "90th percentile",
        "99th percentile",
    )
    profiles = get_design_profiles() | get_held_out_profiles()
    for name, rates in list(profiles.items())[: 1 if report.quick else None]:
        passes = np.random.default_rng(derive_seed(name, "lucky")).binomial(10, rates, (5000, len(rates)))
        ranked = passes[np.argsort(-passes.sum(axis=1), kind="stable")][25:1250:50]
        false_positives = sorted(
            simulate_gate(
                rates, baseline=BaselineTotals(10, sums), replicates=builds, seed=derive_seed(name, rank)
            ).regression
            for rank, sums in enumerate(ranked)
        )
        p90, p99 = np.mean(false_positives[-11:-9]), np.mean(false_positives[-2:])
        report.print_row(name, format_percent(p90), format_percent(p99))
        report.check_fraction(
            f"{name}, 90th percentile of false alarms", p90, maximum=0.1, sample_size=4 * builds
        )


def measure_decision_time(report: BenchmarkReport) -> None:
    report.print_header("Time to decide, all rounds, slowest of 20 drifted builds", "cases", "CPU seconds")
    rng = np.random.default_rng(0)
    for cases in (1000, 10_000) if report.quick else (1000, 10_000, 100_000):
        rates = rng.beta(0.6, 0.3, cases)
        now, slowest = apply_drift(rates, compute_drift_size(rates)), 0.0
        for _ in range(20):
            sums, values = rng.binomial(10, rates), 1.0 * (rng.random((cases, 32)) < now[:, None])
            start, counts = process_time(), np.zeros(cases, np.int64)
            gate = SequentialGate(BaselineTotals(10, sums))
            while isinstance(step := gate.step(values, counts), TrialRequest):
                counts = step.trials
            slowest = max(slowest, process_time() - start)
        report.print_row(f"{cases:,}", f"{slowest:.3f}")
        if cases == 1000:
            report.check_target("seconds to decide 1,000 cases", slowest, 0.05, maximum=0.2)
