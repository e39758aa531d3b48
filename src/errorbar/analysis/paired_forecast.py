"""Forecast the cost and the power of the gate against git, for the history that the base has."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from errorbar.analysis.forecast import GateForecaster, set_detectable_drop
from errorbar.records.forecast import SimulatedBudget, VariantForecast
from errorbar.records.snapshot import CaseOutcomes
from errorbar.stats import gate as sequential
from errorbar.stats.gate.forecast_simulation import create_posterior_sampler, simulate_paired_gate
from errorbar.stats.gate.settings import REFERENCE_REPEATS
from errorbar.stats.gate.simulation import RELIABLE_RATE
from errorbar.stats.validation import Floats

_MIN_REPLICATES = 5
# A run with a fixed trial count varies less, and takes longer to simulate.
_FIXED_REPEAT_DIVISOR = 4


class PairedForecaster(GateForecaster):
    """Simulates the paired gate, whose calls are those of both sides."""

    def forecast_from_history(
        self, name: str, history: Sequence[CaseOutcomes], observed: Sequence[CaseOutcomes] | float
    ) -> VariantForecast:
        """Forecast with the base's `history`. `observed` has the outcomes to take rates from, or one rate."""
        self._history = _sum_outcomes(history)
        repeats = self._settings.repeat or REFERENCE_REPEATS
        if isinstance(observed, float):
            rates = np.full(len(history), observed)
            self._sample_rates = lambda _: rates
            forecast = self._build_forecast(name, rates, repeats, [], assumed=True)
        else:
            self._sample_rates = create_posterior_sampler(_sum_outcomes(observed))
            rng = np.random.default_rng(0)
            samples = np.array([self._sample_rates(rng) for _ in range(self._replicates)])
            # These rates have each case's expected variance, which the rate's own mean would overstate.
            deviations = np.sqrt(((samples - 0.5) ** 2).mean(axis=0))
            rates = 0.5 + np.where(samples.mean(axis=0) < 0.5, -deviations, deviations)
            is_flaky = any(0 < case.passed < case.graded for case in observed)
            forecast = self._build_forecast(name, rates, repeats, observed if is_flaky else [], assumed=False)
            noisiest = [case for case in forecast.noisiest if 0 < case.passed < case.trials]
            forecast = replace(forecast, pass_rate=float(samples.mean()), noisiest=noisiest)
        return set_detectable_drop(forecast, forecast.budgets[0].visible_drop)

    def _simulate_budget(
        self, name: str, rates: Floats, baseline_trials: int, settings: sequential.SequentialGateSettings
    ) -> SimulatedBudget:
        gate = sequential.PairedGate(len(rates), settings, history=self._history)
        replicates = self._replicates // (1 if settings is self._settings else _FIXED_REPEAT_DIVISOR)

        def lower_rates(base: Floats, _: np.random.Generator) -> Floats:
            return sequential.apply_drift(base, min(self._delta, float(base.mean())))

        def break_case(base: Floats, rng: np.random.Generator) -> Floats:
            return sequential.create_broken_case_sampler(base)(rng)

        unchanged, lowered, broken = (
            simulate_paired_gate(
                gate, self._sample_rates, change, max(_MIN_REPLICATES, replicates // divisor)
            )
            for change, divisor in ((None, 1), (lower_rates, 2), (break_case, 4))
        )
        return SimulatedBudget(
            name=name,
            repeat=settings.repeat,
            baseline_trials=round(float(self._history.trials.mean())),
            calls=unchanged.calls,
            calls_p90=unchanged.calls_p90,
            visible_drop=unchanged.tolerance,
            false_alarms=unchanged.regression,
            inconclusive=unchanged.inconclusive,
            catches_delta=lowered.regression if self._delta <= rates.mean() else None,
            catches_broken_case=broken.regression if rates.max() > RELIABLE_RATE else None,
        )


def _sum_outcomes(cases: Sequence[CaseOutcomes]) -> sequential.TrialTotals:
    passes = np.array([case.passed for case in cases], np.float64)
    return sequential.TrialTotals(np.array([case.graded for case in cases]), passes, passes)
