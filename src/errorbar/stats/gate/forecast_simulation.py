"""Simulate the paired gate for a known history, on pass rates that are consistent with observed trials."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from errorbar.stats.gate.decision import GateVerdict
from errorbar.stats.gate.paired_gate import PairedGate
from errorbar.stats.gate.paired_records import TrialTotals
from errorbar.stats.gate.paired_simulation import simulate_paired_run
from errorbar.stats.gate.rate_posterior import RATE_GRID, fit_rate_posteriors
from errorbar.stats.gate.simulation import SimulationResult, create_bernoulli_sampler
from errorbar.stats.validation import Floats

RateSampler = Callable[[np.random.Generator], Floats]
"""Returns the pass probability of every case, for one replicate."""


def create_posterior_sampler(observed: TrialTotals) -> RateSampler:
    """Return a sampler of each case's pass rate given its `observed` trials, of which there may be none.

    Taking observed rates as true would make a history look exact, and the gate cheaper than it is.
    """
    posterior, rows = fit_rate_posteriors(observed)
    thresholds = posterior.cumsum(axis=1)[rows, :-1]
    return lambda rng: RATE_GRID[(thresholds < rng.random((len(rows), 1))).sum(axis=1)]


def simulate_paired_gate(
    gate: PairedGate,
    sample_rates: RateSampler,
    change_rates: Callable[[Floats, np.random.Generator], Floats] | None,
    replicates: int,
) -> SimulationResult:
    """Simulate `gate` on a base from `sample_rates`, and a head from `change_rates` (default: unchanged)."""
    rng, verdicts, costs = np.random.default_rng(0), Counter[GateVerdict](), np.empty((replicates, 3))
    for replicate in range(replicates):
        base_rates = sample_rates(rng)
        head_rates = change_rates(base_rates, rng) if change_rates else base_rates
        result, _, _ = simulate_paired_run(
            gate, create_bernoulli_sampler(base_rates, rng), create_bernoulli_sampler(head_rates, rng)
        )
        verdicts[result.verdict] += 1
        costs[replicate] = result.calls, result.rounds, result.minimum_detectable_drop
    return SimulationResult.from_replicates(verdicts, costs)
