import numpy as np
import pytest
from msgspec.structs import asdict

from errorbar.stats.gate import (
    BaselineTotals,
    DecisionReason,
    GateVerdict,
    SequentialGate,
    SequentialGateSettings,
    TrialRequest,
    simulate_gate_run,
)


def run_gate(gate, values):
    """Step `gate` to its result, supplying exactly the requested trials, as the engine does."""
    counts = np.zeros(len(values), int)
    while isinstance(step := gate.step(mask_unrequested_trials(values, counts), counts), TrialRequest):
        assert (step.trials >= counts).all()
        assert step.trials.sum() > counts.sum()
        counts = step.trials
    assert (step.trials == counts).all()
    return step


def mask_unrequested_trials(values, counts):
    return np.where(np.arange(values.shape[1]) < counts[:, None], values, np.nan)


def create_all_passing_gate(case_count, depth=10, **settings):
    return SequentialGate(
        BaselineTotals(depth, np.full(case_count, depth)), SequentialGateSettings(**settings)
    )


def create_head_outcomes(case_count, broken_count=0):
    return np.repeat(np.arange(case_count)[:, None] >= broken_count, 128, axis=1).astype(float)


def create_noisy_scenario(seed, drop=0.0, case_count=40, depth=10, **settings):
    rng = np.random.default_rng(seed)
    rates = rng.beta(0.6, 0.3, case_count)
    values = 1.0 * (rng.random((case_count, 128)) < (rates - drop)[:, None])
    return SequentialGate(
        BaselineTotals(depth, rng.binomial(depth, rates)), SequentialGateSettings(**settings)
    ), values


def test_first_round_requests_one_trial_per_case():
    assert create_all_passing_gate(5).step(np.empty((5, 0))).trials.tolist() == [1] * 5


@pytest.mark.parametrize("depth", [1, 3, 10])
@pytest.mark.parametrize("cases", [1, 2, 30, 2000])
def test_deterministic_suite_passes_only_without_a_broken_case(cases, depth):
    assert (
        run_gate(create_all_passing_gate(cases, depth), create_head_outcomes(cases)).verdict
        is GateVerdict.PASS
    )
    decision = run_gate(create_all_passing_gate(cases, depth), create_head_outcomes(cases, broken_count=1))
    assert decision.verdict is not GateVerdict.PASS
    assert [case.case_index for case in decision.broken + decision.unproven] == [0]
    assert decision.broken or depth < 10


def test_large_deterministic_suite_requires_one_call_per_case():
    decision = run_gate(create_all_passing_gate(500), create_head_outcomes(500))
    assert (decision.calls, decision.rounds, decision.drop.estimate) == (500, 1, 0)


def test_insufficient_baseline_reports_the_required_baseline_trials():
    decision = run_gate(create_all_passing_gate(300, depth=1), create_head_outcomes(300, broken_count=1))
    assert (decision.reason, decision.verdict) == (DecisionReason.UNPROVEN_CASE, GateVerdict.INCONCLUSIVE)
    assert run_gate(
        create_all_passing_gate(300, decision.required_baseline_trials),
        create_head_outcomes(300, broken_count=1),
    ).broken
    assert not run_gate(
        create_all_passing_gate(300, decision.required_baseline_trials - 1),
        create_head_outcomes(300, broken_count=1),
    ).broken


def test_case_passing_retest_requires_one_rerun():
    values = create_head_outcomes(2000)
    values[7, 0] = 0
    decision = run_gate(create_all_passing_gate(2000), values)
    assert (decision.verdict, decision.calls) == (GateVerdict.PASS, 2001)
    assert (decision.unconditional_trials == 1).all()


def test_broken_case_is_reported_but_passes_without_block_broken():
    decision = run_gate(
        create_all_passing_gate(2000, block_broken=False), create_head_outcomes(2000, broken_count=1)
    )
    assert decision.verdict is GateVerdict.PASS
    assert decision.broken[0].p_value <= 0.05


def test_large_drop_stops_after_one_round():
    decision = run_gate(create_all_passing_gate(200), create_head_outcomes(200, broken_count=100))
    assert (decision.reason, decision.calls, len(decision.retest_cases)) == (
        DecisionReason.SUITE_DROP,
        200,
        100,
    )
    assert 0.3 < decision.drop.low < 0.5 < decision.drop.high


def test_fixed_repeats_still_retest_failing_cases():
    decision = run_gate(create_all_passing_gate(200, repeat=5), create_head_outcomes(200, broken_count=1))
    assert decision.trials.tolist() == [12] + [5] * 199
    assert (decision.unconditional_trials == 5).all()
    assert decision.broken


def test_too_few_repeats_for_an_explicit_tolerance_are_inconclusive():
    decision = run_gate(create_all_passing_gate(20, repeat=1, tolerance=0.02), create_head_outcomes(20))
    assert decision.reason is DecisionReason.CALL_LIMIT
    assert (
        run_gate(
            create_all_passing_gate(20, repeat=decision.required_calls // 20, tolerance=0.02),
            create_head_outcomes(20),
        ).verdict
        is GateVerdict.PASS
    )


@pytest.mark.parametrize("broken", [0, 1])
def test_call_limit_is_inconclusive_and_reports_the_required_calls(broken):
    decision = run_gate(create_all_passing_gate(30, max_calls=31), create_head_outcomes(30, broken))
    assert decision.reason is DecisionReason.CALL_LIMIT
    resolved = run_gate(
        create_all_passing_gate(30, max_calls=decision.required_calls), create_head_outcomes(30, broken)
    )
    assert resolved.verdict is (GateVerdict.REGRESSION if broken else GateVerdict.PASS)


def test_tolerance_below_baseline_noise_requires_more_baseline_trials():
    gate = SequentialGate(BaselineTotals(2, np.ones(20)), SequentialGateSettings(tolerance=0.03))
    decision = run_gate(gate, np.tile(np.eye(2), (10, 64)))
    assert decision.reason is DecisionReason.INSUFFICIENT_BASELINE
    assert decision.required_baseline_trials > 50


@pytest.mark.parametrize(
    "settings", [{}, {"max_calls": 130}, {"repeat": 3}, {"tolerance": 0.04}, {"depth": 2}]
)
def test_result_ignores_extra_trials_and_its_fields_are_consistent(settings):
    for seed in range(30):
        gate, values = create_noisy_scenario(seed, drop=0.05 * (seed % 4), **settings)
        decision = run_gate(gate, values)
        np.testing.assert_equal(asdict(gate.step(values)), asdict(decision))
        assert decision.drop.low <= decision.drop.estimate <= decision.drop.high
        assert (
            (decision.drop.low > 0)
            == (decision.reason is DecisionReason.SUITE_DROP)
            == (decision.p_value is not None)
        )
        assert decision.p_value is None or decision.p_value <= 0.05
        assert decision.calls <= settings.get("max_calls", np.inf)
        assert (decision.unconditional_trials <= decision.trials).all()
        unconditional_means = np.nanmean(
            mask_unrequested_trials(values, decision.unconditional_trials), axis=1
        )
        assert decision.drop.estimate == pytest.approx((gate.baseline.means - unconditional_means).mean())
        if decision.verdict is GateVerdict.PASS:
            assert decision.minimum_detectable_drop <= decision.tolerance
        if decision.verdict is GateVerdict.INCONCLUSIVE:
            assert decision.required_calls or decision.required_baseline_trials


def test_conclude_with_missing_trials_never_passes():
    assert (
        create_all_passing_gate(30).conclude(create_head_outcomes(30), 1).reason is DecisionReason.UNFINISHED
    )
    assert create_all_passing_gate(30).conclude(create_head_outcomes(30), 0).drop is None
    assert create_all_passing_gate(30).conclude(create_head_outcomes(30)).verdict is GateVerdict.PASS


def test_conclude_reports_regression_when_missing_trials_count_as_passes():
    counts = np.append(np.ones(199, int), 0)
    decision = create_all_passing_gate(200).conclude(create_head_outcomes(200, broken_count=50), counts)
    assert decision.verdict is GateVerdict.REGRESSION
    assert (decision.trials <= counts).all()
    assert (
        create_all_passing_gate(2000).conclude(create_head_outcomes(2000, broken_count=1), 2).verdict
        is GateVerdict.INCONCLUSIVE
    )


@pytest.mark.parametrize(
    ("baseline", "tolerance"),
    [
        (BaselineTotals(1, [1, 0, 1]), 0.05),
        (BaselineTotals(10, [5, 5]), 0.15),
        (BaselineTotals(10, np.full(5000, 10)), 0.005),
        (BaselineTotals(10, np.full(100, 5)), 2.4865 * (0.3 * 2.5 / 9 / 100) ** 0.5),
    ],
)
def test_default_tolerance_is_the_detectable_drop_at_five_repeats(baseline, tolerance):
    assert SequentialGate(baseline).tolerance == pytest.approx(tolerance, rel=1e-4)


def run_gate_on_scores(before, after, seed=0):
    rng = np.random.default_rng(seed)
    base = rng.normal(before[:, None], 0.03, (len(before), 10))
    gate = SequentialGate(BaselineTotals(10, base.sum(axis=1), (base**2).sum(axis=1)))
    return simulate_gate_run(gate, lambda trials: rng.normal(after[:, None], 0.03, (len(after), trials)))[0]


def test_low_variance_scores_detect_a_mean_shift_and_a_broken_case():
    before = np.full(300, 0.82)
    assert run_gate_on_scores(before, before).verdict is GateVerdict.PASS
    shifted = run_gate_on_scores(before, before - 0.12)
    assert (shifted.reason, shifted.calls) == (DecisionReason.SUITE_DROP, 300)
    assert [case.case_index for case in run_gate_on_scores(before, np.append(before[1:], 0.3)).broken] == [
        299
    ]


def test_rounded_totals_of_constant_scores_are_not_a_regression():
    gate = SequentialGate(BaselineTotals(10, np.full(100, round(20 / 3, 6)), np.full(100, round(40 / 9, 6))))
    assert run_gate(gate, np.full((100, 32), 2 / 3)).verdict is GateVerdict.PASS


def test_partial_credit_against_an_all_passing_baseline_is_a_drop():
    decision = run_gate(create_all_passing_gate(50), np.full((50, 32), 0.95))
    assert decision.reason is DecisionReason.SUITE_DROP
    assert decision.drop.estimate == pytest.approx(0.05)


def test_between_run_variance_is_reported_and_widens_the_test():
    rng = np.random.default_rng(1)
    sums = rng.binomial(2, np.array([[0.6], [0.7], [0.8], [0.65], [0.75]]), (5, 400))
    values = 1.0 * (rng.random((400, 32)) < 0.62)
    assert (
        run_gate(SequentialGate(BaselineTotals(10, sums.sum(axis=0))), values).verdict
        is GateVerdict.REGRESSION
    )
    decision = run_gate(SequentialGate(BaselineTotals(2, sums)), values)
    assert decision.verdict is not GateVerdict.REGRESSION
    assert decision.run_noise.variance == pytest.approx(0.00625, rel=0.4)
    assert (
        run_gate(
            SequentialGate(BaselineTotals(2, sums), SequentialGateSettings(tolerance=0.02)), values
        ).reason
        is DecisionReason.BETWEEN_RUN_VARIANCE
    )


def test_consistent_or_disjoint_runs_have_no_run_noise():
    assert BaselineTotals(5, [[3, 5, 1], [4, 5, 0]]).run_noise is None
    assert BaselineTotals([[10, 0], [0, 10]], [[9, 0], [0, 2]]).run_noise is None


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: BaselineTotals(10, []),
        lambda: BaselineTotals([10, 0], [3, 0]),
        lambda: BaselineTotals(10, [11]),
        lambda: BaselineTotals(10, [np.nan], [1]),
        lambda: BaselineTotals(10, [2.5]),
        lambda: BaselineTotals(10, [5], [1]),
        lambda: SequentialGateSettings(alpha=0),
        lambda: SequentialGateSettings(tolerance=5),
        lambda: SequentialGateSettings(repeat=0),
        lambda: create_all_passing_gate(10, max_calls=9),
        lambda: create_all_passing_gate(2).step([[1.0]]),
        lambda: create_all_passing_gate(1).step([[1.0]], [2]),
        lambda: create_all_passing_gate(1).step([[np.nan]]),
        lambda: create_all_passing_gate(1).step([[2.0]]),
    ],
)
def test_invalid_arguments_raise_value_error(invalid_call):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        invalid_call()
