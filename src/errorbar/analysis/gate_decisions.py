"""Convert a run's trials to a sequential gate's input, and the gate's result to a stored decision."""

from collections.abc import Sequence

import numpy as np

from errorbar.records.gate_decision import ErrorTreatment, GateDecision, Measure
from errorbar.records.run import TrialResult
from errorbar.stats.gate import SequentialTestResult
from errorbar.stats.validation import Counts, Floats

type _TrialsByCase = Sequence[Sequence[TrialResult | None]]


def collect_outcomes(
    trials_by_case: _TrialsByCase, measure: Measure, error_treatment: ErrorTreatment
) -> tuple[Floats, Counts]:
    """Return the outcome matrix and trial counts, up to each case's first unfinished trial."""
    rows = list(map(get_finished_prefix, trials_by_case))
    counts = np.array([len(row) for row in rows])
    values = np.zeros((len(rows), max(1, int(counts.max()))))
    values[np.arange(values.shape[1]) < counts[:, None]] = [
        float(error_treatment == "as passes") if result.outcome == "error" else result.get_value(measure)
        for row in rows
        for result in row
    ]
    return values, counts


def get_finished_prefix(trials: Sequence[TrialResult | None]) -> list[TrialResult]:
    return list(filter(None, trials[: trials.index(None)] if None in trials else trials))


def list_error_treatments(
    head_trials: _TrialsByCase, error_budget: float, *, base_has_errors: bool = False
) -> list[ErrorTreatment]:
    """Return the best case for the head's errors, and the worst case if a pass depends on it."""
    cases = [[result.outcome for result in trials if result] for trials in head_trials]
    errored = sum(outcomes.count("error") / len(outcomes) for outcomes in cases if outcomes) / len(cases)
    # Above the error budget a pass is impossible, so further calls can only show a regression.
    may_pass = errored <= error_budget * (1 + 1e-9)
    return ["as passes", "as failures"] if may_pass and (errored or base_has_errors) else ["as passes"]


def build_decision(
    variant: str,
    case_ids: Sequence[str],
    measure: Measure,
    error_treatment: ErrorTreatment,
    alpha: float,
    result: SequentialTestResult,
) -> GateDecision:
    """Return `result` as a stored decision. `case_ids` has the id of each of the gate's rows."""
    drop = result.drop
    return GateDecision(
        variant=variant,
        measure=measure,
        errors=error_treatment,
        alpha=alpha,
        cause=result.reason.value,
        change=(0.0 - float(drop.estimate), 0.0 - float(drop.high), 0.0 - float(drop.low)) if drop else None,
        p_value=None if result.p_value is None else float(result.p_value),
        tolerance=float(result.tolerance),
        visible_drop=float(result.minimum_detectable_drop),
        broken={case_ids[case.case_index]: case.p_value for case in result.broken},
        unproven=tuple(case_ids[case.case_index] for case in result.unproven),
        calls_needed=result.required_calls,
        depth_needed=result.required_baseline_trials,
        run_noise=float(result.run_noise.variance**0.5) if result.run_noise else None,
    )
