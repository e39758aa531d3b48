"""Measure the paired gate against its targets."""

from collections.abc import Callable
from functools import partial

import numpy as np

from errorbar.stats.gate import PairedGate, PairedTestResult, SequentialGateSettings, TrialTotals, apply_drift
from errorbar.stats.gate.paired_simulation import simulate_paired_run

from .paired_scenarios import (
    MERGE_COUNT,
    REPLAY_CASE_COUNT,
    BuildSummary,
    count_runs_to_pass,
    create_rate_samplers,
    draw_lucky_history,
    simulate_builds,
    simulate_merges,
    simulate_replayed_builds,
    summarize_builds,
)
from .profiles import compute_drift_size, get_design_profiles, get_held_out_profiles
from .result_tables import BenchmarkReport, derive_seed, format_percent

# Column: the scenario, the history's trials per case (`None` for a 99th-percentile history of 10), the range
# of the fraction of regressions, and the maximum trials per case.
UNCHANGED_COLUMNS = {
    "no history": ("unchanged", 0, (0, 0.05), 8),
    "history of 10": ("unchanged", 10, (0, 0.02), 2.5),
    "99th-percentile history": ("unchanged", None, (0, 0.05), 1e9),
    "shared shock": ("shock", 10, (0, 0.05), 1e9),
}
CHANGED_COLUMNS = {
    "drift": ("drift", 10, (0.78, 1), 1e9),
    "drift, no history": ("drift", 0, (0.78, 1), 1e9),
    "one broken": ("broken", 10, (0.99, 1), 1e9),
    "lost by reliable cases": ("reliable", 10, (0.65, 1), 1e9),
}
MAX_STEADY_STATE_TRIALS = 1.8
# Row: the arguments of `simulate_replayed_builds`, the range of the fraction of regressions, and the maximum
# trials per case that call the model.
REPLAY_ROWS = {
    "no case touched": ({"history_trials": 10, "touched_fraction": 0}, (0, 0), 0),
    "15% of cases touched": ({"history_trials": 10, "touched_fraction": 0.15}, (0, 0.05), 0.3),
    "the same, history of 1": ({"history_trials": 1, "touched_fraction": 0.15}, (0, 0.05), 1e9),
    "all touched, half of the pairs coupled, no history": (
        {"history_trials": 0, "touched_fraction": 1, "shared_fraction": 0.5},
        (0, 0.05),
        1e9,
    ),
    "15% of trials touched at random": (
        {"history_trials": 10, "touched_fraction": 0.15, "is_random": True},
        (0, 0.05),
        1e9,
    ),
    "tolerance lost by 15% of cases": (
        {"history_trials": 10, "touched_fraction": 0.15, "is_worse": True},
        (0.75, 1),
        1e9,
    ),
    "tolerance lost by 15% of cases, history of 1": (
        {"history_trials": 1, "touched_fraction": 0.15, "is_worse": True},
        (0.75, 1),
        1e9,
    ),
    "tolerance lost by 15% of trials": (
        {"history_trials": 10, "touched_fraction": 0.15, "is_random": True, "is_worse": True},
        (0, 1),
        1e9,
    ),
}
SCORE_SAMPLERS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "0.82 ± 0.03": lambda rng, shape: rng.normal(0.82, 0.03, shape).clip(0, 1),
    "0.9 with 3% zeros": lambda rng, shape: 0.9 * (rng.random(shape) > 0.03),
    "five-step rubric": lambda rng, shape: rng.binomial(4, 0.7, shape) / 4,
}


def count_builds(report: BenchmarkReport, divisor: int) -> int:
    """Return the builds per cell. A paired build takes longer to simulate, so `--quick` runs a fifth."""
    return max(report.replicates // divisor // (5 if report.quick else 1), 2)


def create_generator(*labels: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed("paired", *labels))


def format_summary(summary: BuildSummary) -> str:
    return f"{format_percent(summary.regression)}, {summary.trials:.2f}"


def measure_design_profiles(report: BenchmarkReport) -> None:
    measure_profiles(report, "design", get_design_profiles(), 1)


def measure_held_out_profiles(report: BenchmarkReport) -> None:
    measure_profiles(report, "held-out", get_held_out_profiles(), 2)


def measure_profiles(
    report: BenchmarkReport, kind: str, profiles: dict[str, np.ndarray], divisor: int
) -> None:
    if report.quick:
        profiles = dict(list(profiles.items())[: 2 // divisor])
    build_count = count_builds(report, 2 * divisor)
    for title, columns in (("unchanged", UNCHANGED_COLUMNS), ("worse", CHANGED_COLUMNS)):
        report.print_header(
            f"Paired, {kind} profiles, {title}: regressions, trials per case ({build_count} builds each)",
            "profile",
            *columns,
        )
        for name, rates in profiles.items():
            samplers, cells = create_rate_samplers(rates), []
            for column, (scenario, history_trials, (minimum, maximum), max_trials) in columns.items():
                rng, label = create_generator(name, column), f"Paired, {name}, {column}"
                history = draw_lucky_history(rng, rates, 10) if history_trials is None else history_trials
                summary = simulate_builds(rng, rates, samplers[scenario], history, build_count)
                report.check_fraction(
                    label, summary.regression, minimum=minimum, maximum=maximum, sample_size=build_count
                )
                report.check_target(
                    f"{label}, trials per case", summary.trials, summary.trials_error, maximum=max_trials
                )
                cells.append(format_summary(summary))
            report.print_row(name, *cells)
    measure_merges(report, kind, profiles, count_builds(report, 100 * divisor))


def measure_merges(report: BenchmarkReport, kind: str, profiles: dict[str, np.ndarray], count: int) -> None:
    report.print_header(
        f"Paired, {kind} profiles, {MERGE_COUNT} merges from no history ({count} sequences each)",
        "profile",
        "unchanged: trials per case, last 25",
        "all 50",
        "regressions",
        "sequences with a false drift notice",
        "declining: first flagged at merge, median",
        "latest",
    )
    for name, rates in profiles.items():
        rng = create_generator(name, "merges")
        sequences = [list(simulate_merges(rng, [rates] * (MERGE_COUNT + 1))) for _ in range(count)]
        merges = [runs for sequence in sequences for runs in sequence]
        calls = [sum(result.calls for result in runs) for runs in merges]
        overall = summarize_builds([runs[0] for runs in merges], calls)
        steady = np.reshape(calls, (count, -1))[:, MERGE_COUNT // 2 :].mean(axis=1) / len(rates)
        false_notice_count = sum(any(map(reports_decline, sequence)) for sequence in sequences)
        report.check_target(
            f"Paired, {name}, steady state, trials per case",
            float(np.mean(steady)),
            # Few sequences understate their own spread, so the error is at least that of independent builds.
            max(float(np.std(steady, ddof=1)) / np.sqrt(count), overall.trials_error * np.sqrt(2)),
            maximum=MAX_STEADY_STATE_TRIALS,
        )
        step = compute_drift_size(rates) / 10
        declining = [apply_drift(rates, min(step * index, rates.mean())) for index in range(MERGE_COUNT + 1)]
        flagged_merges = [find_first_flagged_merge(rng, declining) for _ in range(count)]
        report.check_fraction(
            f"Paired, {name}, declining merges flagged",
            float(np.mean(np.array(flagged_merges) <= MERGE_COUNT)),
            minimum=0.95,
            sample_size=count,
        )
        report.print_row(
            name,
            f"{np.mean(steady):.2f}",
            f"{overall.trials:.2f}",
            format_percent(overall.regression),
            f"{false_notice_count} of {count}",
            f"{np.median(flagged_merges):.0f}",
            max(flagged_merges) if max(flagged_merges) <= MERGE_COUNT else "never",
        )


def find_first_flagged_merge(rng: np.random.Generator, merged_rates: list[np.ndarray]) -> int:
    """Return the number of the first merge that reports a base below its history, or one past the last."""
    for number, runs in enumerate(simulate_merges(rng, merged_rates), 1):
        if reports_decline(runs):
            return number
    return len(merged_rates)


def reports_decline(runs: list[PairedTestResult]) -> bool:
    return any(result.base_drift and result.base_drift.estimate > 0 for result in runs)


def measure_replay(report: BenchmarkReport) -> None:
    profiles = dict(list(get_design_profiles().items())[: 2 if report.quick else None])
    build_count = count_builds(report, 10)
    report.print_header(
        f"Paired, replay on {REPLAY_CASE_COUNT} cases: regressions, live trials per case "
        f"({build_count} builds each)",
        "change",
        *profiles,
    )
    for row, (arguments, (minimum, maximum), max_trials) in REPLAY_ROWS.items():
        cells = []
        for name, rates in profiles.items():
            label = f"Paired, replay, {name}, {row}"
            summary = simulate_replayed_builds(create_generator(label), rates, build_count, **arguments)
            report.check_fraction(
                label, summary.regression, minimum=minimum, maximum=maximum, sample_size=build_count
            )
            report.check_target(
                f"{label}, trials per case", summary.trials, summary.trials_error, maximum=max_trials
            )
            cells.append(format_summary(summary))
        report.print_row(row, *cells)


def measure_extreme_suites(report: BenchmarkReport) -> None:
    rates, build_count = (0.02, 0.5, 0.9, 0.999), count_builds(report, 4)
    report.print_header(
        f"Paired, hard suites: regressions (inconclusive) ({build_count} builds each)",
        "history trials",
        "cases",
        *(f"all at {rate}" for rate in rates),
    )
    for history_trials in (0, 10) if report.quick else (0, 1, 3, 10, 50):
        for case_count in (10, 100) if report.quick else (1, 10, 100, 2000):
            cells = []
            for rate in rates:
                label = f"Paired, {case_count} cases at {rate}, history of {history_trials}"
                suite = np.full(case_count, rate)
                summary = simulate_builds(
                    create_generator(label),
                    suite,
                    lambda _, suite=suite: (suite, suite),
                    history_trials,
                    build_count,
                )
                report.check_fraction(label, summary.regression, maximum=0.05, sample_size=build_count)
                cells.append(f"{format_percent(summary.regression)} ({summary.inconclusive:.0%})")
            report.print_row(history_trials, case_count, *cells)


def measure_settings(report: BenchmarkReport) -> None:
    """Measure explicit settings, scores and reruns."""
    build_count = count_builds(report, 4)
    report.print_header(
        f"Paired, settings and scores ({build_count} builds each)",
        "scenario",
        "pass",
        "regression",
        "inconclusive",
        "trials per case",
    )

    def print_summary(label: str, summary: BuildSummary, *, is_unchanged: bool) -> None:
        fractions = 1 - summary.regression - summary.inconclusive, summary.regression, summary.inconclusive
        report.print_row(label, *map(format_percent, np.abs(fractions)), f"{summary.trials:.1f}")
        if is_unchanged:
            report.check_fraction(
                f"Paired, {label}", summary.regression, maximum=0.05, sample_size=build_count
            )

    rates = get_design_profiles()["HumanEval+ Llama 3.1 8B"]
    for scenario, history_trials, settings in (
        ("drift", 10, {"tolerance": 0.04}),
        ("reliable", 10, {"tolerance": 0.04}),
        ("reliable", 0, {"tolerance": 0.04}),
        ("broken", 0, {}),
        ("unchanged", 0, {"repeat": 5}),
        ("unchanged", 0, {"max_calls": 6 * len(rates)}),
    ):
        label = ", ".join(
            ["Llama", scenario, f"history of {history_trials}", *(f"{k} {v}" for k, v in settings.items())]
        )
        sampler = create_rate_samplers(rates, settings.get("tolerance"))[scenario]
        summary = simulate_builds(
            create_generator(label),
            rates,
            sampler,
            history_trials,
            build_count,
            SequentialGateSettings(**settings),
        )
        print_summary(label, summary, is_unchanged=scenario == "unchanged")

    for name, sample_scores in SCORE_SAMPLERS.items():
        for case_count, history_trials, factor in ((3, 0, 1), (50, 0, 1), (50, 10, 0.9)):
            change = "unchanged" if factor == 1 else "a tenth lower"
            label = f"{case_count} cases, {name}, history of {history_trials}, {change}"
            rng = create_generator(label)
            draw = partial(draw_scores, rng, sample_scores, case_count)
            results = []
            for _ in range(build_count):
                history = TrialTotals.from_matrix(
                    draw(1, history_trials), np.full(case_count, history_trials)
                )
                gate = PairedGate(case_count, history=history)
                results.append(simulate_paired_run(gate, partial(draw, 1), partial(draw, factor))[0])
            print_summary(label, summarize_builds(results), is_unchanged=factor == 1)

    rerun_count = count_builds(report, 10)
    report.print_header(
        f"Paired, Llama, reruns of a regression ({rerun_count} each)", "head", "passes by run 2", "by run 3"
    )
    for label, head_rates in (("unchanged", rates), ("drift", apply_drift(rates, compute_drift_size(rates)))):
        rng = create_generator("reruns", label)
        runs = np.array([count_runs_to_pass(rng, rates, head_rates, 3) or 4 for _ in range(rerun_count)])
        report.print_row(label, *(format_percent((runs <= limit).mean()) for limit in (2, 3)))


def draw_scores(
    rng: np.random.Generator,
    sample_scores: Callable[[np.random.Generator, tuple[int, int]], np.ndarray],
    case_count: int,
    factor: float,
    trials: int,
) -> np.ndarray:
    return factor * sample_scores(rng, (case_count, trials))
