"""Measure the gate in atypical scenarios, each at half the replicates."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import expit, logit

from errorbar.stats import pass_rate
from errorbar.stats.gate import (
    BaselineTotals,
    GateVerdict,
    SequentialGate,
    SequentialGateSettings,
    SequentialTestResult,
    apply_drift,
    simulate_gate,
    simulate_gate_run,
)

from .profiles import compute_drift_size, get_design_profiles
from .result_tables import BenchmarkReport, derive_seed, format_percent

VERDICTS = ("pass", "regression", "inconclusive", "calls a case")
HIGH_VARIANCE_PROFILE, LOW_VARIANCE_PROFILE = "HumanEval+ Llama 3.1 8B", "HumanEval+ Gemma 3 12B"
# Draws outcomes of the shape (cases, trials).
OutcomeSampler = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def measure_changes(report: BenchmarkReport) -> None:
    report.print_header("Other changes and settings", "scenario", *VERDICTS)

    def print_scenario(
        label: str, rates: np.ndarray, head: np.ndarray | None, depth: int = 10, **settings
    ) -> float:
        runs = report.replicates // 2
        result = simulate_gate(
            rates,
            head,
            baseline=depth,
            settings=SequentialGateSettings(**settings),
            replicates=runs,
            seed=derive_seed(label),
        )
        fractions = result.passed, result.regression, result.inconclusive
        report.print_row(label, *map(format_percent, fractions), f"{result.calls / len(rates):.1f}")
        return result.passed

    for name in (HIGH_VARIANCE_PROFILE, LOW_VARIANCE_PROFILE):
        rates = get_design_profiles()[name]
        short, size = name.split()[1], compute_drift_size(rates)
        print_scenario(
            f"{short}, default tolerance lost by reliable cases", rates, _lower_reliable_rates(rates, size)
        )
        print_scenario(f"{short}, tolerance 4 points, unchanged", rates, None, tolerance=0.04)
        for shape, head in (
            ("drift", apply_drift(rates, 0.04)),
            ("lost by reliable cases", _lower_reliable_rates(rates, 0.04)),
        ):
            passed = print_scenario(
                f"{short}, tolerance 4 points, 4 points {shape}", rates, head, tolerance=0.04
            )
            report.check_fraction(
                f"{short}, a set tolerance missed", passed, maximum=0.25, sample_size=report.replicates // 2
            )
        for depth in (1, 3):
            print_scenario(f"{short}, unchanged, baseline of {depth}", rates, None, depth)
    rates = get_design_profiles()[HIGH_VARIANCE_PROFILE]
    drifted = apply_drift(rates, compute_drift_size(rates))
    print_scenario("Llama, tolerance 1 point, 1 point drift", rates, apply_drift(rates, 0.01), tolerance=0.01)
    print_scenario("Llama, drift, 5 fixed repeats", rates, drifted, repeat=5)
    print_scenario("Llama, drift, cap of 3 calls a case", rates, drifted, max_calls=3 * len(rates))
    perfect = np.ones(200)
    print_scenario("200 perfect cases, unchanged", perfect, None)
    print_scenario("200 perfect cases, all fall to 0.995", perfect, perfect - 0.005)
    print_scenario("200 perfect cases, all fall to 0.98", perfect, perfect - 0.02)
    print_scenario("200 perfect cases, 5 fall to 0.5", perfect, np.where(np.arange(200) < 5, 0.5, 1))
    print_scenario("200 perfect cases, 1 falls to 0.1", perfect, np.where(np.arange(200) < 1, 0.1, 1))


def _lower_reliable_rates(rates: np.ndarray, drop: float) -> np.ndarray:
    reliable = rates > 0.9
    return rates - reliable * drop / reliable.mean()


def _print_verdicts(
    report: BenchmarkReport, label: str, trial: Callable[[np.random.Generator], SequentialTestResult]
) -> float:
    rng = np.random.default_rng(derive_seed(label))
    decisions = [trial(rng) for _ in range(report.replicates // 2)]
    fractions = [np.mean([decision.verdict is verdict for decision in decisions]) for verdict in GateVerdict]
    report.print_row(
        label, *map(format_percent, fractions), f"{np.mean([d.trials.mean() for d in decisions]):.1f}"
    )
    return fractions[1]


def _simulate_score_gate(
    cases: int, before: OutcomeSampler, after: OutcomeSampler, rng: np.random.Generator
) -> SequentialTestResult:
    base = before(rng, (cases, 10))
    gate = SequentialGate(BaselineTotals(10, base.sum(axis=1), (base**2).sum(axis=1)))
    return simulate_gate_run(gate, lambda trials: after(rng, (cases, trials)))[0]


def measure_scores(report: BenchmarkReport) -> None:
    def draw_narrow_scores(rng, shape, mean=0.82):
        return rng.normal(mean, 0.03, shape).clip(0, 1)

    def draw_collapsed_scores(rng, shape):
        return draw_narrow_scores(rng, shape, np.where(np.arange(shape[0]) == 0, 0.2, 0.82)[:, None])

    distributions: dict[str, OutcomeSampler] = {
        "0.82 ± 0.03": draw_narrow_scores,
        "0.9 with 3% zeros": lambda rng, shape: (
            draw_narrow_scores(rng, shape, 0.9) * (rng.random(shape) > 0.03)
        ),
        "0.1 with 3% ones": lambda rng, shape: np.maximum(
            draw_narrow_scores(rng, shape, 0.1), rng.random(shape) < 0.03
        ),
        "five-step rubric": lambda rng, shape: rng.binomial(4, 0.9, shape) / 4,
    }
    report.print_header("Scores", "scenario", *VERDICTS)
    for cases in (3, 50):
        for name, distribution in distributions.items():
            label = f"{cases} cases, {name}, unchanged"
            false_positives = _print_verdicts(
                report, label, partial(_simulate_score_gate, cases, distribution, distribution)
            )
            report.check_fraction(
                f"{label}, false alarms", false_positives, maximum=0.05, sample_size=report.replicates // 2
            )
        _print_verdicts(
            report,
            f"{cases} cases, 0.82 to 0.70",
            partial(_simulate_score_gate, cases, draw_narrow_scores, partial(draw_narrow_scores, mean=0.7)),
        )
    _print_verdicts(
        report,
        "500 cases, one from 0.82 to 0.2",
        partial(_simulate_score_gate, 500, draw_narrow_scores, draw_collapsed_scores),
    )


def _simulate_shocked_gate(runs: int, shock: float, rng: np.random.Generator) -> SequentialTestResult:
    log_odds = logit(get_design_profiles()[HIGH_VARIANCE_PROFILE])
    *before, now = expit(log_odds + rng.normal(0, shock, (runs + 1, 1)))
    gate = SequentialGate(BaselineTotals(10 // runs, rng.binomial(10 // runs, before)))
    return simulate_gate_run(gate, lambda trials: 1.0 * (rng.random((len(now), trials)) < now[:, None]))[0]


def measure_shocks(report: BenchmarkReport) -> None:
    report.print_header("Unchanged Llama, when each run shares a shock in log-odds", "scenario", *VERDICTS)
    for runs, shock in ((5, 0), (1, 0.3), (2, 0.3), (5, 0.3), (10, 0.3)):
        _print_verdicts(
            report,
            f"shock {shock}, baseline of {runs} × {10 // runs}",
            partial(_simulate_shocked_gate, runs, shock),
        )


def measure_bias(report: BenchmarkReport) -> None:
    """Measure bias and coverage. Each replicate resamples the profile, as the interval is for new cases."""
    report.print_header(
        "Figures after adaptive sampling: bias in points (coverage)",
        *("profile", "head", "rate, first trial", "rate, fair trials", "rate, all trials", "drop"),
    )
    for name, profile in get_design_profiles().items():
        for label, size in (("unchanged", 0.0), ("drift", compute_drift_size(profile))):
            rng, lowered = np.random.default_rng(derive_seed(name, label)), apply_drift(profile, size)
            results = [
                _measure_reported_estimates(profile, lowered, rng) for _ in range(report.replicates // 2)
            ]
            report.print_row(
                name,
                label,
                *(f"{100 * bias:+.2f} ({covered:.1%})" for bias, covered in np.mean(results, axis=0)),
            )


def _measure_reported_estimates(
    profile: np.ndarray, lowered: np.ndarray, rng: np.random.Generator
) -> list[tuple[float, bool]]:
    picked = rng.integers(len(profile), size=len(profile))
    before, now = profile[picked], lowered[picked]
    gate = SequentialGate(BaselineTotals(10, rng.binomial(10, before)))
    decision, values = simulate_gate_run(
        gate, lambda trials: 1.0 * (rng.random((len(now), trials)) < now[:, None])
    )
    results = []
    for trials in (np.ones_like(decision.trials), decision.unconditional_trials, decision.trials):
        rate = pass_rate((values * (np.arange(values.shape[1]) < trials[:, None])).sum(axis=1), trials)
        results.append((rate.estimate - now.mean(), rate.low <= lowered.mean() <= rate.high))
    drop, truth = decision.drop, (before - now).mean()
    return [*results, (drop.estimate - truth, drop.low <= truth <= drop.high)]
