import numpy as np
import pytest
from scipy.special import logit

from errorbar.stats.gate import (
    BaselineTotals,
    SequentialGate,
    SequentialGateSettings,
    apply_drift,
    create_broken_case_sampler,
    estimate_case_rates,
    simulate_gate,
    simulate_gate_run,
)

RATES = np.random.default_rng(0).beta(0.4, 0.15, 80).clip(0.001, 0.999)


def test_simulation_is_deterministic_for_a_seed():
    assert simulate_gate(RATES, replicates=20, seed=3) == simulate_gate(RATES, replicates=20, seed=3)


@pytest.mark.parametrize(("rate", "cases", "depth"), [(0.02, 30, 10), (0.5, 50, 3), (0.9, 100, 10)])
def test_false_positive_rate_is_at_most_alpha(rate, cases, depth):
    assert simulate_gate(np.full(cases, rate), baseline=depth, replicates=400).regression <= 0.05


@pytest.mark.parametrize("repeat", [None, 5])
def test_spurious_run_noise_does_not_mask_large_drop(repeat):
    rng = np.random.default_rng(1)
    drawn = (BaselineTotals(10, rng.binomial(10, [RATES, RATES])) for _ in range(1000))
    noisy_baseline = next(baseline for baseline in drawn if baseline.run_noise)
    tolerance = SequentialGate(BaselineTotals(noisy_baseline.trials, noisy_baseline.sums)).tolerance
    unchanged, worse = (
        simulate_gate(
            RATES,
            head,
            baseline=noisy_baseline,
            settings=SequentialGateSettings(repeat=repeat),
            replicates=40,
        )
        for head in (None, apply_drift(RATES, 3 * tolerance))
    )
    assert unchanged.passed >= 0.9
    assert worse.passed <= 0.1


def test_reported_detectable_drop_holds_for_a_single_trial_baseline():
    rng, rates = np.random.default_rng(0), np.full(30, 0.9)

    def run_gate(gate, head_rates):
        return simulate_gate_run(
            gate, lambda trials: 1.0 * (rng.random((30, trials)) < head_rates[:, None]), skip_estimates=True
        )[0]

    gates = [SequentialGate(BaselineTotals(1, rng.binomial(1, rates))) for _ in range(80)]
    claims = [
        (gate, result.minimum_detectable_drop)
        for gate in gates
        if (result := run_gate(gate, rates)).verdict == "pass"
    ]
    missed = [run_gate(gate, apply_drift(rates, size)).verdict == "pass" for gate, size in claims]
    assert len(missed) > 30
    assert np.mean(missed) <= 0.25


def test_false_positive_rate_holds_with_unequal_baseline_trial_counts():
    assert simulate_gate(RATES, baseline=np.resize([1, 3, 10, 25], 80), replicates=300).regression <= 0.05


def test_broken_case_is_detected():
    assert simulate_gate(RATES, create_broken_case_sampler(RATES), replicates=100).regression >= 0.98


def test_drop_at_tolerance_has_low_pass_probability_for_any_case_distribution():
    reliable = RATES > 0.9
    for head in (apply_drift(RATES, 0.05), RATES - reliable * 0.05 / reliable.mean()):
        assert (
            simulate_gate(RATES, head, settings=SequentialGateSettings(tolerance=0.05), replicates=200).passed
            <= 0.25
        )


def test_fixed_baseline_is_used_for_every_replicate():
    assert (
        simulate_gate(np.full(50, 0.5), baseline=BaselineTotals(10, np.full(50, 10)), replicates=5).regression
        == 1
    )


def test_drift_lowers_all_log_odds_equally():
    lowered = apply_drift(RATES, 0.04)
    assert (RATES - lowered).mean() == pytest.approx(0.04)
    assert np.ptp(logit(RATES) - logit(lowered)) < 1e-9


def test_drift_of_deterministic_cases_is_proportional():
    assert apply_drift([1, 1, 0, 0], 0.1) == pytest.approx([0.8, 0.8, 0, 0])
    with pytest.raises(ValueError, match="cannot drop"):
        apply_drift([0.1], 0.2)


def test_estimated_rates_preserve_the_baseline_mean_and_variance():
    baseline = BaselineTotals(10, np.random.default_rng(1).binomial(10, np.tile(RATES, 10)))
    rates = estimate_case_rates(baseline)
    assert rates.mean() == pytest.approx(baseline.means.mean())
    assert (rates * (1 - rates)).mean() == pytest.approx(baseline.variances.mean())
    assert estimate_case_rates(BaselineTotals(10, [10, 0, 10])).tolist() == [1, 0, 1]
