"""Simulate builds, merges and reruns through the paired gate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import expit, logit

from errorbar.stats.gate import (
    EarlierRun,
    GateVerdict,
    PairedGate,
    PairedTestResult,
    SequentialGateSettings,
    TrialTotals,
    apply_drift,
    create_broken_case_sampler,
)
from errorbar.stats.gate.paired_simulation import (
    add_base_trials,
    merge_history,
    simulate_paired_run,
    simulate_replayed_run,
)

from .profiles import compute_drift_size

MERGE_COUNT = 50
MAX_RUNS_PER_MERGE = 3
REPLAY_CASE_COUNT = 200
# Returns the pass probabilities of the base and of the head for one build.
RateSampler = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class BuildSummary:
    """Fractions of the builds, and their trials per case on both sides together."""

    build_count: int
    regression: float
    inconclusive: float
    drifted: float
    trials: float
    trials_error: float


def summarize_builds(results: list[PairedTestResult], calls: list[int] | None = None) -> BuildSummary:
    trials = np.array(calls or [result.calls for result in results]) / len(results[0].trials)
    return BuildSummary(
        len(results),
        np.mean([result.verdict is GateVerdict.REGRESSION for result in results]),
        np.mean([result.verdict is GateVerdict.INCONCLUSIVE for result in results]),
        np.mean([result.base_drift is not None for result in results]),
        trials.mean(),
        trials.std() / np.sqrt(len(trials)),
    )


def draw_history(rng: np.random.Generator, rates: np.ndarray, trials: int) -> TrialTotals:
    passes = rng.binomial(trials, rates).astype(float)
    return TrialTotals(np.full(len(rates), trials), passes, passes)


def draw_lucky_history(rng: np.random.Generator, rates: np.ndarray, trials: int) -> TrialTotals:
    """Return a history whose total is at the 99th percentile."""
    histories = rng.binomial(trials, rates, (1000, len(rates)))
    passes = histories[np.argsort(histories.sum(axis=1))[990]].astype(float)
    return TrialTotals(np.full(len(rates), trials), passes, passes)


def run_build(
    rng: np.random.Generator, gate: PairedGate, base_rates: np.ndarray, head_rates: np.ndarray
) -> tuple[PairedTestResult, np.ndarray, np.ndarray]:
    def create_sampler(rates: np.ndarray) -> Callable[[int], np.ndarray]:
        return lambda trials: (rng.random((len(rates), trials)) < rates[:, None]).astype(float)

    return simulate_paired_run(gate, create_sampler(base_rates), create_sampler(head_rates))


def simulate_builds(
    rng: np.random.Generator,
    rates: np.ndarray,
    sample_rates: RateSampler,
    history: int | TrialTotals,
    build_count: int,
    settings: SequentialGateSettings | None = None,
) -> BuildSummary:
    """Simulate builds. `history` is the trials per case to draw from `rates` for each, or one for all."""
    results = []
    for _ in range(build_count):
        totals = draw_history(rng, rates, history) if isinstance(history, int) else history
        results.append(
            run_build(rng, PairedGate(len(rates), settings, history=totals), *sample_rates(rng))[0]
        )
    return summarize_builds(results)


def create_rate_samplers(rates: np.ndarray, drop: float | None = None) -> dict[str, RateSampler]:
    drop = drop or compute_drift_size(rates)
    drifted, sample_broken = apply_drift(rates, drop), create_broken_case_sampler(rates)
    is_reliable = rates > 0.95
    lowered = np.maximum(rates - is_reliable * drop / max(is_reliable.mean(), 1e-9), 0)
    log_odds = logit(np.clip(rates, 1e-4, 1 - 1e-4))

    def sample_shock(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shocked = expit(log_odds + rng.normal(0, 0.3))
        return shocked, shocked

    return {
        "unchanged": lambda _: (rates, rates),
        "shock": sample_shock,
        "drift": lambda _: (rates, drifted),
        "broken": lambda rng: (rates, sample_broken(rng)),
        "reliable": lambda _: (rates, lowered),
    }


def simulate_merges(
    rng: np.random.Generator, merged_rates: list[np.ndarray]
) -> Iterator[list[PairedTestResult]]:
    """Gate and merge each of `merged_rates` against the one before it, and yield each merge's runs.

    As in the store, only a head that passed inherits the history. A regression is rerun, and is merged
    without the history after `MAX_RUNS_PER_MERGE` runs. The first base has no history.
    """
    history = TrialTotals.create_empty(len(merged_rates[0]))
    for base_rates, head_rates in pairwise(merged_rates):
        results: list[PairedTestResult] = []
        while True:
            earlier_runs = [result.evidence for result in results]
            gate = PairedGate(len(base_rates), history=history, earlier_runs=earlier_runs)
            result, base, head = run_build(rng, gate, base_rates, head_rates)
            results.append(result)
            if result.verdict is not GateVerdict.REGRESSION or len(results) == MAX_RUNS_PER_MERGE:
                break
            history = add_base_trials(history, result, base)
        history = merge_history(history, result, base, head)
        yield results


def simulate_replayed_builds(
    rng: np.random.Generator,
    profile: np.ndarray,
    build_count: int,
    *,
    history_trials: int,
    touched_fraction: float,
    is_worse: bool = False,
    shared_fraction: float = 0.0,
    is_random: bool = False,
) -> BuildSummary:
    """Simulate builds with replay, and count only the trials that call the model.

    The change touches `touched_fraction` of the cases or, with `is_random`, of every case's trials.
    With `is_worse`, the touched trials lose the whole suite's tolerance.
    """
    rates = np.quantile(profile, (np.arange(REPLAY_CASE_COUNT) + 0.5) / REPLAY_CASE_COUNT)
    results, costs = [], []
    for _ in range(build_count):
        touch_rates = np.full(len(rates), touched_fraction)
        if not is_random:
            touch_rates = rng.permutation(len(rates)) < round(touched_fraction * len(rates))
        head_rates, is_touched = rates.copy(), touch_rates > 0
        if is_worse:
            drop = min(compute_drift_size(rates) / touched_fraction, rates[is_touched].mean())
            head_rates[is_touched] = apply_drift(rates[is_touched], drop)
        history = draw_history(rng, rates, history_trials)
        gate = PairedGate(len(rates), history=history, has_recordings=history_trials > 0)
        result, live_count = simulate_replayed_run(rng, gate, rates, head_rates, touch_rates, shared_fraction)
        results.append(result)
        costs.append(live_count)
    return summarize_builds(results, costs)


def count_runs_to_pass(
    rng: np.random.Generator, rates: np.ndarray, head_rates: np.ndarray, max_runs: int
) -> int | None:
    """Rerun a build whose first run is a regression, and return the number of the first run that passes."""
    while True:
        result = run_build(rng, PairedGate(len(rates)), rates, head_rates)[0]
        if result.verdict is GateVerdict.REGRESSION:
            break
    earlier_runs: list[EarlierRun] = []
    for run_number in range(2, max_runs + 1):
        earlier_runs.append(result.evidence)
        gate = PairedGate(len(rates), earlier_runs=earlier_runs)
        result = run_build(rng, gate, rates, head_rates)[0]
        if result.verdict is GateVerdict.PASS:
            return run_number
    return None
