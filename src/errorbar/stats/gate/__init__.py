"""The adaptive gate: a sequential test that chooses its own trials. See `docs/gate-method.md`.

    gate = SequentialGate(BaselineTotals(trials, sums), SequentialGateSettings())
    while isinstance(step := gate.step(values, counts), TrialRequest):
        ...  # run case i until it has step.trials[i] trials
    step.verdict

`values[i, t]` is the outcome of trial t of case i, in [0, 1], and `counts[i]` is the number of filled entries
in row i. A gate is stateless: each call replays the rounds from the first, and reads only the trials that it
requested. When no more trials can be run, `gate.conclude(values, counts)` returns a `SequentialTestResult`.

A drop is the baseline's mean minus the head's, as a fraction, so a positive drop is a worse head.
`simulate_gate` runs the same gate on outcomes drawn from per-case probabilities.

`PairedGate` has the same protocol for a base that can be run, and requests trials of both sides.
"""

from errorbar.stats.gate.baseline import BaselineTotals, RunNoise
from errorbar.stats.gate.decision import (
    DecisionReason,
    DropEstimate,
    FailingCase,
    GateVerdict,
    SequentialTestResult,
    TrialRequest,
)
from errorbar.stats.gate.gate import SequentialGate
from errorbar.stats.gate.paired_coupling import ReplayFlag
from errorbar.stats.gate.paired_gate import PairedGate
from errorbar.stats.gate.paired_records import (
    MAX_HISTORY_TRIALS,
    EarlierRun,
    PairedTestResult,
    PairedTrialRequest,
    TrialTotals,
)
from errorbar.stats.gate.settings import SequentialGateSettings
from errorbar.stats.gate.simulation import (
    SimulationResult,
    apply_drift,
    create_broken_case_sampler,
    estimate_case_rates,
    simulate_gate,
    simulate_gate_run,
)

__all__ = [
    "MAX_HISTORY_TRIALS",
    "BaselineTotals",
    "DecisionReason",
    "DropEstimate",
    "EarlierRun",
    "FailingCase",
    "GateVerdict",
    "PairedGate",
    "PairedTestResult",
    "PairedTrialRequest",
    "ReplayFlag",
    "RunNoise",
    "SequentialGate",
    "SequentialGateSettings",
    "SequentialTestResult",
    "SimulationResult",
    "TrialRequest",
    "TrialTotals",
    "apply_drift",
    "create_broken_case_sampler",
    "estimate_case_rates",
    "simulate_gate",
    "simulate_gate_run",
]
