"""Simulate the gate on outcomes drawn from known per-case probabilities."""

from collections import Counter
from collections.abc import Callable
from typing import Self

import numpy as np
import scipy
from msgspec import Struct
from numpy.typing import ArrayLike

from errorbar.stats.gate.baseline import BaselineTotals
from errorbar.stats.gate.decision import GateVerdict, SequentialTestResult, TrialRequest
from errorbar.stats.gate.gate import SequentialGate
from errorbar.stats.gate.settings import SequentialGateSettings
from errorbar.stats.validation import Floats, to_bounded_array, validate_positive

# Returns the head's pass probabilities for one replicate.
HeadRateSampler = Callable[[np.random.Generator], Floats]
RELIABLE_RATE = 0.95


class SimulationResult(Struct, frozen=True):
    """The fraction of replicates with each verdict, and the mean cost of a replicate."""

    replicates: int
    passed: float
    regression: float
    inconclusive: float
    calls: float
    calls_sd: float
    calls_p90: float
    rounds: float
    tolerance: float

    @classmethod
    def from_replicates(cls, verdicts: Counter[GateVerdict], costs: Floats) -> Self:
        """Summarize the replicates. Each row of `costs` has one's calls, rounds and tolerance."""
        replicates, (calls, rounds, tolerance) = len(costs), costs.mean(axis=0).tolist()
        return cls(
            replicates=replicates,
            passed=verdicts[GateVerdict.PASS] / replicates,
            regression=verdicts[GateVerdict.REGRESSION] / replicates,
            inconclusive=verdicts[GateVerdict.INCONCLUSIVE] / replicates,
            calls=calls,
            calls_sd=float(costs[:, 0].std()),
            calls_p90=float(np.quantile(costs[:, 0], 0.9)),
            rounds=rounds,
            tolerance=tolerance,
        )


def simulate_gate(
    rates: ArrayLike,
    head: ArrayLike | HeadRateSampler | None = None,
    *,
    baseline: BaselineTotals | ArrayLike = 10,
    settings: SequentialGateSettings | None = None,
    replicates: int = 200,
    seed: int = 0,
) -> SimulationResult:
    """Simulate the gate on cases with baseline pass rates `rates` and head rates `head` (default: unchanged).

    `baseline` is the trials per case of a baseline drawn for each replicate, or one `BaselineTotals` for all.
    """
    validate_positive(replicates, "replicates")
    base_rates = to_bounded_array(rates, "rates")
    rng = np.random.default_rng(seed)
    verdicts: Counter[GateVerdict] = Counter()
    costs = np.empty((replicates, 3))
    for replicate in range(replicates):
        if isinstance(baseline, BaselineTotals):
            gate = SequentialGate(baseline, settings)
        else:
            gate = SequentialGate(
                BaselineTotals(baseline, rng.binomial(np.asarray(baseline), base_rates)), settings
            )
        head_rates = (
            base_rates if head is None else to_bounded_array(head(rng) if callable(head) else head, "rates")
        )
        result, _ = simulate_gate_run(gate, create_bernoulli_sampler(head_rates, rng), skip_estimates=True)
        verdicts[result.verdict] += 1
        costs[replicate] = result.calls, result.rounds, result.tolerance
    return SimulationResult.from_replicates(verdicts, costs)


def create_bernoulli_sampler(rates: Floats, rng: np.random.Generator) -> Callable[[int], Floats]:
    return lambda trials: (rng.random((len(rates), trials)) < rates[:, None]).astype(np.float64)


def simulate_gate_run(
    gate: SequentialGate, draw_outcomes: Callable[[int], Floats], *, skip_estimates: bool = False
) -> tuple[SequentialTestResult, Floats]:
    """Run the gate to its result, and return that with the outcomes drawn.

    `draw_outcomes(k)` returns k more outcomes of every case.
    """
    # The gate ignores extra trials, and drawing them is cheaper than one step per round.
    values = draw_outcomes(16)
    while isinstance(step := gate.step(values, skip_estimates=skip_estimates), TrialRequest):
        values = np.hstack(
            [values, draw_outcomes(max(values.shape[1], int(step.trials.max()) - values.shape[1]))]
        )
    return step, values


def apply_drift(rates: ArrayLike, drop: float) -> Floats:
    """Return `rates` with all log-odds lowered by one constant, so that their mean falls by `drop`.

    A log-odds shift cannot change a rate of 1. If the other rates cannot account for `drop`, all rates are
    scaled proportionally.
    """
    base_rates = to_bounded_array(rates, "rates")
    if not 0 <= drop <= base_rates.mean():
        raise ValueError(f"a mean of {base_rates.mean():.4g} cannot drop by {drop}")
    if drop == 0:
        return base_rates
    if drop >= base_rates[base_rates < 1].sum() / len(base_rates):
        return base_rates * (1 - drop / float(base_rates.mean()))
    log_odds, low, high = scipy.special.logit(base_rates), 0.0, 64.0
    for _ in range(50):
        shift = (low + high) / 2
        low, high = (
            (shift, high)
            if (base_rates - scipy.special.expit(log_odds - shift)).mean() < drop
            else (low, shift)
        )
    lowered: Floats = scipy.special.expit(log_odds - high)
    return lowered


def create_broken_case_sampler(rates: ArrayLike) -> HeadRateSampler:
    """Return a `head` for `simulate_gate` in which one random case always fails.

    The case has a rate above 0.95, or the highest rate if there is none.
    """
    base_rates = to_bounded_array(rates, "rates")
    reliable = np.flatnonzero((base_rates > RELIABLE_RATE) | (base_rates == base_rates.max()))
    return lambda rng: np.where(np.arange(len(base_rates)) == rng.choice(reliable), 0.0, base_rates)


def estimate_case_rates(baseline: BaselineTotals) -> Floats:
    """Estimate per-case pass probabilities that match the baseline's mean and within-case variance.

    Observed rates understate that variance by a factor of 1 − 1/trials, which would overstate the gate's
    power.
    """
    means, center = baseline.means, float(baseline.means.mean())
    spread = float(means.var())
    sampling_variance = float((baseline.variances / baseline.trials).mean())
    if spread <= sampling_variance:
        return np.full(baseline.case_count, center)
    # Shrink only the cases that varied: most constant ones are deterministic.
    varied = baseline.squared_deviations > 0
    if not varied.any():
        return means
    center, spread = float(means[varied].mean()), float(means[varied].var() * varied.mean())
    shrinkage = np.sqrt(max(0.0, 1 - sampling_variance / spread)) if spread else 1.0
    return np.where(varied, center + shrinkage * (means - center), means)
