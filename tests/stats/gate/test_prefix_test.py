"""Looks at a prefix of the cases, and retests before a large look."""

import numpy as np
import pytest
from scipy.stats import binom

from errorbar.stats.gate import (
    BaselineTotals,
    DecisionReason,
    SequentialGate,
    SequentialGateSettings,
    simulate_gate_run,
)
from errorbar.stats.gate.alpha_spending import build_look_schedule
from errorbar.stats.gate.prefix_test import run_prefix_test


def run_on_first_trials(gate, outcomes):
    return run_prefix_test(gate, np.arange(len(outcomes)), outcomes[:, None], np.ones(len(outcomes), int))


@pytest.mark.parametrize(("case_count", "has_prefix"), [(99, False), (100, True), (1000, True)])
def test_levels_sum_to_alpha(case_count, has_prefix):
    settings = SequentialGateSettings()
    spent = sum(look.alpha for look in build_look_schedule(settings, case_count, 10, False))
    assert spent + settings.case_alpha + has_prefix * settings.prefix_alpha == pytest.approx(0.05, abs=1e-12)


def test_p_value_is_the_corrected_permutation_probability():
    gate = SequentialGate(BaselineTotals(10, np.full(1000, 10)))
    result = run_on_first_trials(gate, (np.arange(1000) >= 7).astype(float))
    assert (result.reason, result.calls) == (DecisionReason.PREFIX_DROP, 20)
    assert result.drop.estimate == pytest.approx(7 / 20)
    # Each of the 7 failures is in the head with probability 1/11.
    assert result.p_value == pytest.approx(binom.sf(6, 7, 1 / 11) * 3 / 0.002, rel=1e-3)


def test_unchanged_system_stops_within_the_prefix_level():
    rng, settings = np.random.default_rng(0), SequentialGateSettings(alpha=0.5)
    rates = rng.choice([0.5, 0.9, 0.99], 200)
    stop_count = sum(
        run_on_first_trials(
            SequentialGate(BaselineTotals(10, rng.binomial(10, rates)), settings),
            rng.binomial(1, rates) * 1.0,
        )
        is not None
        for _ in range(2000)
    )
    assert stop_count <= binom.ppf(0.99, 2000, settings.prefix_alpha)


def test_cached_answers_do_not_stop_the_gate():
    sums, outcomes = np.tile([10, 10, 0], 100), np.tile([0.0, 1.0, 1.0], 100)
    assert run_on_first_trials(SequentialGate(BaselineTotals(10, sums)), outcomes) is None


def test_broken_case_is_proven_before_a_second_round_of_a_large_suite():
    rng = np.random.default_rng(0)
    rates = np.full(1000, 0.7)
    sums = rng.binomial(10, rates)
    sums[0], rates[0] = 10, 0
    gate = SequentialGate(BaselineTotals(10, sums))
    result, _ = simulate_gate_run(gate, lambda trials: 1.0 * (rng.random((1000, trials)) < rates[:, None]))
    assert result.reason is DecisionReason.BROKEN_CASE
    assert (result.unconditional_trials == 1).all()
    assert result.calls < 1500
