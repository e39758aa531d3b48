"""Run the paired gate on simulated outcomes, and carry a history from one merge to the next."""

from collections.abc import Callable

import numpy as np

from errorbar.stats.gate.paired_coupling import HeadTrials, ReplayFlag
from errorbar.stats.gate.paired_gate import PairedGate
from errorbar.stats.gate.paired_records import (
    MAX_HISTORY_TRIALS,
    PairedTestResult,
    TrialTotals,
)
from errorbar.stats.validation import Counts, Floats

MAX_SIMULATED_TRIALS = 200
# Returns the given number of new outcomes for every case.
OutcomeSampler = Callable[[int], Floats]


def simulate_paired_run(
    gate: PairedGate, draw_base: OutcomeSampler, draw_head: OutcomeSampler
) -> tuple[PairedTestResult, Floats, Floats]:
    """Run the gate to its result, and return that with the base and head outcomes drawn."""
    state, base, head = gate.create_state(), draw_base(4), draw_head(4)
    while request := state.get_request():
        missing_count = int(max(request.base_trials.max(), request.head_trials.max())) - base.shape[1]
        if missing_count > 0:
            added_count = max(missing_count, base.shape[1])
            base, head = np.hstack([base, draw_base(added_count)]), np.hstack([head, draw_head(added_count)])
        state.consume_round(request, base, HeadTrials(head, head))
    return gate.build_result(state), base, head


def simulate_replayed_run(
    rng: np.random.Generator,
    gate: PairedGate,
    base_rates: Floats,
    head_rates: Floats,
    touch_rates: Floats,
    shared_fraction: float,
) -> tuple[PairedTestResult, int]:
    """Run the gate with replay, and return its result and the number of trials that called the model.

    A trial of case i is touched with probability `touch_rates[i]`, and then passes at `head_rates[i]`. With
    probability `shared_fraction`, a touched trial replays the responses that decide its outcome. A case in
    `gate.has_recordings` has one trial to replay, which is the only one of a history of 1.
    """
    shape = (gate.case_count, MAX_SIMULATED_TRIALS)
    # A trial passes if its quantile is below the pass rate. The last column is the history's trial.
    quantiles = rng.random(shape)
    base = (quantiles < base_rates[:, None]).astype(np.float64)
    history = gate.history
    is_single = history.trials == 1
    quantiles[is_single, -1] = np.where(
        history.sums > 0, quantiles[:, -1] * base_rates, 1 - quantiles[:, -1] * (1 - base_rates)
    )[is_single]
    head, flags = np.zeros(shape), np.zeros(shape, np.int64)
    head_counts, paired_counts = np.zeros((2, gate.case_count), np.int64)
    has_recording, live_count = gate.has_recordings.copy(), 0
    state = gate.create_state()
    while request := state.get_request():
        while len(rows := np.flatnonzero(head_counts < request.head_trials)):
            has_base = paired_counts[rows] < request.base_trials[rows]
            uses_history = ~has_base & has_recording[rows]
            has_source = has_base | uses_history
            is_touched = rng.random(len(rows)) < touch_rates[rows]
            is_shared = has_source & (~is_touched | (rng.random(len(rows)) < shared_fraction))
            source = quantiles[rows, np.where(has_base, paired_counts[rows], -1)]
            rates = np.where(is_touched, head_rates[rows], base_rates[rows])
            is_untouched = has_source & ~is_touched
            head[rows, head_counts[rows]] = np.where(is_shared, source, rng.random(len(rows))) < rates
            flags[rows, head_counts[rows]] = (
                has_source * ReplayFlag.HAS_SOURCE
                + is_untouched * ReplayFlag.UNTOUCHED
                + uses_history * ReplayFlag.STALE
                + is_shared * ReplayFlag.HAS_REPLAYED
            )
            has_recording[rows[uses_history]] = False
            head_counts[rows] += 1
            paired_counts[rows] += ~uses_history
            live_count += int(np.count_nonzero(~is_untouched))
        width = int(head_counts.max())
        state.consume_round(request, base, HeadTrials.from_flags(head[:, :width], flags[:, :width]))
    return gate.build_result(state), live_count + int(state.base.trials.sum())


def add_base_trials(history: TrialTotals, result: PairedTestResult, base_values: Floats) -> TrialTotals:
    """Return the base's history after the run of `result`."""
    if result.base_drift:
        history = TrialTotals.create_empty(len(history.trials))
    return _append_trials(history, base_values, result.base_unconditional_trials)


def merge_history(
    history: TrialTotals, result: PairedTestResult, base_values: Floats, head_values: Floats
) -> TrialTotals:
    """Return the history that screens changes to the head of `result`, given the base's `history`."""
    is_inherited = np.full(len(history.trials), result.head_inherits_history)
    is_inherited[list(result.stale_cases)] = False
    inherited = TrialTotals.create_empty(len(history.trials)).replace_cases(
        is_inherited, add_base_trials(history, result, base_values)
    )
    return _append_trials(inherited, head_values, result.unconditional_trials)


def _append_trials(history: TrialTotals, values: Floats, counts: Counts) -> TrialTotals:
    return history + TrialTotals.from_matrix(values, np.clip(MAX_HISTORY_TRIALS - history.trials, 0, counts))
