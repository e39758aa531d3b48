"""Forecast a suite's minimum detectable drop and gate cost, by running the gate on simulated outcomes."""

from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np
from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis.gate_findings import get_stated_power
from errorbar.analysis.sampling import compute_baseline_tolerance, compute_baseline_totals
from errorbar.errors import InputError
from errorbar.records.forecast import NoisyCase, SimulatedBudget, VariantForecast
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes, VariantOutcomes
from errorbar.stats import gate as sequential
from errorbar.stats.gate.settings import REFERENCE_REPEATS, compute_minimum_detectable_drop
from errorbar.stats.gate.simulation import RELIABLE_RATE, HeadRateSampler
from errorbar.stats.validation import Floats

_POWER = 0.8
_MAX_NOISY_CASES = 5
_NIGHTLY_REPEATS = 10
_RELEASE_REPEATS = 30


def set_detectable_drop(forecast: VariantForecast, drop: float) -> VariantForecast:
    """Return `forecast` with the minimum detectable drop `drop`, and the figures derived from it rescaled."""
    reduced_drop = forecast.visible_drop_without_noisiest if forecast.noisiest else None
    return replace(
        forecast,
        visible_drop=drop,
        visible_drop_without_noisiest=reduced_drop and drop * reduced_drop / forecast.visible_drop,
        budgets=[replace(forecast.budgets[0], visible_drop=drop), *forecast.budgets[1:]],
    )


class GateForecaster:
    """Simulates the gate's power and cost for one set of gate settings."""

    def __init__(
        self, gate: GateSettings, repeat: int | None, delta: float, replicates: int, variants: int = 1
    ) -> None:
        self._delta, self._replicates = delta, replicates
        self._gate, self._variant_count = gate, variants
        self._settings = sequential.SequentialGateSettings(
            alpha=gate.alpha / variants,
            tolerance=gate.tolerance,
            max_calls=gate.max_calls and max(1, gate.max_calls // variants),
            block_broken=gate.block_broken,
            repeat=repeat,
        )

    def forecast_from_rate(
        self, name: str, rate: float, case_count: int, baseline_trials: int
    ) -> VariantForecast:
        """Forecast with every case at the pass rate `rate`, which gives the largest possible variance."""
        return self._build_forecast(name, np.full(case_count, rate), baseline_trials, [], assumed=True)

    def forecast_from_outcomes(
        self, variant: VariantOutcomes, baseline_trials: int | None
    ) -> VariantForecast:
        """Forecast from the outcomes of `variant`.

        `baseline_trials` is the future baseline's trials per case, and defaults to that of `variant`.
        """
        cases = [case for case in variant.cases if case.graded]
        if not cases:
            raise InputError(f"{variant.name} has no graded trial to plan from.")
        totals = compute_baseline_totals(cases, "pass rate")
        if (totals.trials > 1).mean() < 0.5:
            return self.forecast_from_rate(
                variant.name,
                float(totals.means.mean()),
                len(cases),
                baseline_trials or totals.trials_per_case,
            )
        forecast = self._build_forecast(
            variant.name,
            sequential.estimate_case_rates(totals),
            baseline_trials or totals.trials_per_case,
            cases,
            assumed=False,
        )
        if baseline_trials or self._settings.repeat:
            return forecast
        # The baseline exists, so state the figure that a gate against it reports.
        return set_detectable_drop(
            forecast, compute_baseline_tolerance(variant, self._gate, self._variant_count)
        )

    def _build_forecast(
        self, name: str, rates: Floats, baseline_trials: int, cases: Sequence[CaseOutcomes], assumed: bool
    ) -> VariantForecast:
        settings, case_count = self._settings, len(rates)
        if settings.max_calls is not None and settings.max_calls < case_count * (settings.repeat or 1):
            raise InputError(
                f"--max-calls allows {settings.max_calls:,} calls per variant, "
                f"but the first round takes {case_count * (settings.repeat or 1):,}."
            )
        case_variances = rates * (1 - rates)
        variance, repeats = float(case_variances.mean()), settings.repeat or REFERENCE_REPEATS
        trials = stats.repeats_needed(variance, self._delta, power=_POWER)
        noisiest_indices = [
            index
            for index in np.argsort(-case_variances, kind="stable")[:_MAX_NOISY_CASES].tolist()
            if cases and case_variances[index] > 0
        ]
        between_case_variance = float(rates.var())
        fixed_settings = replace(settings, tolerance=None, max_calls=None)
        return VariantForecast(
            name=name,
            cases=case_count,
            pass_rate=float(rates.mean()),
            within_case_variance=variance,
            assumed=assumed,
            visible_drop=self._compute_detectable_drop(case_variances, baseline_trials, repeats),
            power=get_stated_power(settings.tolerance, settings.repeat is None),
            delta=self._delta,
            repeats_needed=ceil(trials / case_count),
            cases_needed=ceil(trials / repeats),
            at_repeats=repeats,
            narrowing_by_cases=1 - sqrt(0.5),
            narrowing_by_repeats=1
            - sqrt(
                (between_case_variance + variance / (2 * repeats))
                / (between_case_variance + variance / repeats)
            )
            if variance
            else 0.0,
            noisiest=[
                NoisyCase(
                    id=cases[index].id,
                    passed=cases[index].passed,
                    trials=cases[index].graded,
                    share=float(case_variances[index] / case_variances.sum()),
                )
                for index in noisiest_indices
            ],
            visible_drop_without_noisiest=self._compute_detectable_drop(
                np.where(np.isin(np.arange(case_count), noisiest_indices), 0, case_variances),
                baseline_trials,
                repeats,
            )
            if noisiest_indices
            else None,
            budgets=[
                self._simulate_budget("pull request", rates, baseline_trials, settings),
                self._simulate_budget(
                    "nightly",
                    rates,
                    max(baseline_trials, _NIGHTLY_REPEATS),
                    replace(fixed_settings, repeat=_NIGHTLY_REPEATS),
                ),
                self._simulate_budget(
                    "release",
                    rates,
                    max(baseline_trials, _RELEASE_REPEATS),
                    replace(fixed_settings, repeat=_RELEASE_REPEATS),
                ),
            ],
        )

    def _compute_detectable_drop(self, case_variances: Floats, baseline_trials: int, repeats: int) -> float:
        variance = (
            float(case_variances.sum()) * (1 / baseline_trials + 1 / repeats) / len(case_variances) ** 2
        )
        return compute_minimum_detectable_drop(
            sequential.BaselineTotals(baseline_trials, np.zeros(len(case_variances))),
            repeats,
            variance,
            self._settings.alpha,
        )

    def _simulate_budget(
        self, name: str, rates: Floats, baseline_trials: int, settings: sequential.SequentialGateSettings
    ) -> SimulatedBudget:
        def simulate_head(
            head: Floats | HeadRateSampler | None, replicates: int
        ) -> sequential.SimulationResult:
            return sequential.simulate_gate(
                rates, head, baseline=baseline_trials, settings=settings, replicates=replicates
            )

        unchanged, reduced_replicates = simulate_head(None, self._replicates), max(1, self._replicates // 4)
        can_drop, can_break = self._delta <= rates.mean(), rates.max() > RELIABLE_RATE
        return SimulatedBudget(
            name=name,
            repeat=settings.repeat,
            baseline_trials=baseline_trials,
            calls=unchanged.calls,
            calls_p90=unchanged.calls_p90,
            visible_drop=unchanged.tolerance,
            false_alarms=unchanged.regression,
            inconclusive=unchanged.inconclusive,
            catches_delta=simulate_head(
                sequential.apply_drift(rates, self._delta), reduced_replicates * 2
            ).regression
            if can_drop
            else None,
            catches_broken_case=simulate_head(
                sequential.create_broken_case_sampler(rates), reduced_replicates
            ).regression
            if can_break
            else None,
        )
