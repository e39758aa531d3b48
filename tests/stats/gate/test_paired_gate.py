import msgspec
import numpy as np
import pytest
from scipy.stats import binomtest

from errorbar.stats.gate import (
    MAX_HISTORY_TRIALS,
    DecisionReason,
    EarlierRun,
    GateVerdict,
    PairedGate,
    PairedTrialRequest,
    ReplayFlag,
    SequentialGateSettings,
    TrialTotals,
)
from errorbar.stats.gate.paired_simulation import merge_history, simulate_paired_run, simulate_replayed_run

MIXED_RATES = np.repeat([0.0, 0.3, 0.6, 0.9, 1.0], [5, 5, 10, 15, 25])


def create_sampler(rates, rng):
    return lambda trials: (rng.random((len(rates), trials)) < np.asarray(rates)[:, None]).astype(float)


def create_history(rates, trials=10):
    passes = np.rint(np.asarray(rates) * trials)
    return TrialTotals(np.full(len(rates), trials), passes, passes)


def run_gate(base_rates, head_rates, *, seed=0, history=None, earlier_runs=(), **settings):
    rng = np.random.default_rng(seed)
    gate = PairedGate(
        len(base_rates), SequentialGateSettings(**settings), history=history, earlier_runs=earlier_runs
    )
    return simulate_paired_run(gate, create_sampler(base_rates, rng), create_sampler(head_rates, rng))[0]


@pytest.mark.parametrize("seed", range(4))
def test_running_only_the_requested_trials_gives_the_same_result(seed):
    rng = np.random.default_rng(seed)
    gate = PairedGate(60, history=create_history(MIXED_RATES) if seed % 2 else None)
    expected, base, head = simulate_paired_run(
        gate, create_sampler(MIXED_RATES, rng), create_sampler(0.93 * MIXED_RATES, rng)
    )
    base_counts = head_counts = np.zeros(60, int)
    columns = np.arange(base.shape[1])
    while isinstance(
        step := gate.step(
            np.where(columns < base_counts[:, None], base, np.nan),
            base_counts,
            np.where(columns < head_counts[:, None], head, np.nan),
            head_counts,
        ),
        PairedTrialRequest,
    ):
        assert gate.conclude(base, base_counts, head, head_counts).verdict is not GateVerdict.PASS
        base_counts, head_counts = step.base_trials, step.head_trials
    assert (step.reason, step.drop, step.calls) == (expected.reason, expected.drop, expected.calls)
    assert step.calls == base_counts.sum() + head_counts.sum()


def test_a_history_far_above_both_sides_is_reported_and_convicts_at_most_alpha():
    rates = np.full(30, 0.6)
    results = [run_gate(rates, rates, seed=seed, history=create_history(np.ones(30))) for seed in range(200)]
    regression_count = sum(result.verdict is GateVerdict.REGRESSION for result in results)
    assert binomtest(regression_count, len(results), 0.05, alternative="greater").pvalue > 0.05
    assert all(result.base_drift.low > 0 for result in results if result.verdict is GateVerdict.PASS)


def test_a_base_that_improved_on_its_history_does_not_hide_a_drop():
    result = run_gate(np.full(100, 0.98), np.full(100, 0.8), history=create_history(np.full(100, 0.4)))
    assert result.verdict is GateVerdict.REGRESSION
    assert result.base_drift.high < 0


def test_a_head_that_matches_the_history_passes_without_running_the_base():
    result = run_gate(np.ones(100), np.ones(100), history=create_history(np.ones(100)))
    assert (result.verdict, result.screened, result.base_trials.sum()) == (GateVerdict.PASS, True, 0)


def test_the_screen_runs_the_base_of_a_case_without_history():
    trials = np.array([0] + [10] * 49)
    history = TrialTotals(trials, trials.astype(float), trials.astype(float))
    result = run_gate(np.ones(50), np.r_[0, np.ones(49)], history=history)
    assert [case.case_index for case in result.broken] == [0]


@pytest.mark.parametrize("history_trials", [0, 10])
def test_a_thousand_broken_cases_cost_under_400_calls(history_trials):
    result = run_gate(np.ones(1000), np.zeros(1000), history=create_history(np.ones(1000), history_trials))
    assert result.reason is DecisionReason.SUITE_DROP
    assert result.calls < 400
    assert result.broken


@pytest.mark.parametrize("history_trials", [0, 10])
def test_dead_cases_are_separated_from_flaky_ones(history_trials):
    base_rates = np.r_[np.ones(30), np.full(70, 0.9)]
    result = run_gate(
        base_rates, np.r_[np.zeros(30), base_rates[30:]], history=create_history(base_rates, history_trials)
    )
    assert {case.case_index for case in result.broken} | set(result.retest_cases) == set(range(30))


@pytest.mark.parametrize(
    ("block_broken", "expected"), [(True, GateVerdict.REGRESSION), (False, GateVerdict.PASS)]
)
def test_one_broken_case_is_named_and_blocks_only_with_block_broken(block_broken, expected):
    result = run_gate(np.ones(100), np.r_[np.ones(99), 0], block_broken=block_broken, tolerance=0.1)
    assert result.verdict is expected
    assert [case.case_index for case in result.broken] == [99]


def test_one_case_whose_score_fell_is_broken():
    rng = np.random.default_rng(0)
    means = np.full((300, 1), 0.82)
    lowered = np.r_[[[0.3]], means[1:]]
    result = simulate_paired_run(
        PairedGate(300),
        lambda trials: rng.normal(means, 0.03, (300, trials)),
        lambda trials: rng.normal(lowered, 0.03, (300, trials)),
    )[0]
    assert [case.case_index for case in result.broken] == [0]


@pytest.mark.parametrize("max_calls", [120, 150, 300, 700])
@pytest.mark.parametrize("history_trials", [0, 10])
def test_max_calls_limits_both_sides_together(max_calls, history_trials):
    history = create_history(MIXED_RATES, history_trials)
    for seed in range(10):
        result = run_gate(MIXED_RATES, 0.96 * MIXED_RATES, seed=seed, history=history, max_calls=max_calls)
        assert result.calls <= max_calls
        assert result.verdict is not GateVerdict.INCONCLUSIVE or result.required_calls > max_calls


def test_repeat_fixes_the_trials_of_both_sides():
    result = run_gate(np.ones(200), np.ones(200), repeat=3, history=create_history(np.ones(200)))
    assert result.verdict is GateVerdict.PASS
    assert {*result.trials, *result.base_trials, *result.unconditional_trials} == {3}


def test_the_minimum_detectable_drop_of_fixed_repeats_is_detected_four_times_in_five():
    rates = np.full(60, 0.6)
    drop = run_gate(rates, rates, repeat=4).minimum_detectable_drop
    verdicts = [run_gate(rates, rates - drop, seed=seed, repeat=4).verdict for seed in range(200)]
    assert verdicts.count(GateVerdict.REGRESSION) / 200 == pytest.approx(0.8, abs=0.08)


def test_reruns_keep_a_real_drop_and_clear_a_false_positive():
    rates = np.full(50, 0.7)
    earlier_runs = [EarlierRun(True, 0.08, 0.03**2)]
    regression_fractions = [
        np.mean(
            [
                run_gate(rates, rates - drop, seed=seed, earlier_runs=earlier_runs).verdict
                is GateVerdict.REGRESSION
                for seed in range(60)
            ]
        )
        for drop in (0, 0.08)
    ]
    assert regression_fractions[0] < 0.6
    assert regression_fractions[1] > 0.95


def test_an_inconclusive_rerun_does_not_clear_a_regression():
    rates = np.full(50, 0.5)
    earlier_runs = [EarlierRun(True, 0.0, 1.0, (3,))]
    result = run_gate(rates, rates, earlier_runs=earlier_runs, max_calls=100)
    assert result.verdict is GateVerdict.INCONCLUSIVE
    assert (result.evidence.is_regression, result.evidence.broken_cases) == (True, (3,))


def test_the_evidence_of_a_run_can_be_stored_as_json():
    evidence = run_gate(MIXED_RATES, 0.5 * MIXED_RATES).evidence
    assert evidence.is_regression
    assert msgspec.json.decode(msgspec.json.encode(evidence), type=EarlierRun) == evidence


def test_small_drops_over_many_merges_are_reported_as_drift():
    rng, history, drifts = np.random.default_rng(0), TrialTotals.create_empty(100), []
    for index in range(40):
        base, head = (create_sampler(np.full(100, 0.8 - 0.005 * step), rng) for step in (index, index + 1))
        result, base_values, head_values = simulate_paired_run(PairedGate(100, history=history), base, head)
        history = merge_history(history, result, base_values, head_values)
        assert history.trials.max() <= MAX_HISTORY_TRIALS
        drifts.append(result.base_drift)
    assert any(drift and drift.low > 0 for drift in drifts)


def test_a_case_that_a_merge_fixed_loses_its_history():
    base_rates = np.r_[0, np.ones(99)]
    assert run_gate(base_rates, np.ones(100), history=create_history(base_rates)).stale_cases == (0,)


def test_invalid_inputs_are_rejected():
    with pytest.raises(ValueError, match="max_calls is 19, but the first look at both sides takes 20"):
        PairedGate(10, SequentialGateSettings(max_calls=19))
    with pytest.raises(ValueError, match="history must have 10 cases, not 3"):
        PairedGate(10, history=TrialTotals.from_outcomes([[1], [], [0.5, 1]]))
    with pytest.raises(ValueError, match="head_values must be between 0 and 1, not nan"):
        PairedGate(1).step([[1.0]], 1, [[np.nan]], 1)


@pytest.mark.parametrize("history_trials", [1, 10, 30])
def test_a_case_that_failed_throughout_its_history_can_break(history_trials):
    history = create_history(np.r_[0, np.ones(99)], history_trials)
    result = run_gate(np.ones(100), np.r_[0, np.ones(99)], history=history)
    assert [case.case_index for case in result.broken] == [0]


@pytest.mark.parametrize("lowered_count", [20, 100])
def test_a_history_lowered_by_an_outage_does_not_screen_an_equal_drop(lowered_count):
    lowered = np.r_[np.full(lowered_count, 0.6), np.ones(100 - lowered_count)]
    verdicts = [
        run_gate(np.ones(100), lowered, seed=seed, history=create_history(lowered)).verdict
        for seed in range(10)
    ]
    assert verdicts == [GateVerdict.REGRESSION] * 10


@pytest.mark.parametrize("history_trials", [10, 30])
def test_the_minimum_detectable_drop_of_a_pass_holds_if_the_varying_cases_have_equal_rates(history_trials):
    rates, rng, verdicts = np.repeat([0.0, 0.9], [20, 80]), np.random.default_rng(0), []
    for seed in range(40):
        passes = rng.binomial(history_trials, rates).astype(float)
        history = TrialTotals(np.full(100, history_trials), passes, passes)
        drop = run_gate(rates, rates, seed=seed, history=history).minimum_detectable_drop
        verdicts.append(
            run_gate(rates, rates * (1 - drop / rates.mean()), seed=seed, history=history).verdict
        )
    assert verdicts.count(GateVerdict.REGRESSION) >= 30


def test_probes_of_cases_that_always_failed_by_chance_seldom_show_drift():
    rates, rng = np.repeat([0.05, 0.95], 1000), np.random.default_rng(0)
    drift_count = 0
    for seed in range(10):
        passes = rng.binomial(10, rates).astype(float)
        history = TrialTotals(np.full(2000, 10), passes, passes)
        drift_count += run_gate(rates, rates, seed=seed, history=history).base_drift is not None
    assert drift_count <= 1


def test_a_full_history_probes_only_a_sample_of_the_cases_that_always_failed():
    rates = np.repeat([0.0, 1.0], 100)
    assert run_gate(rates, rates, history=create_history(rates, 30)).base_trials.sum() == 6


def run_replayed_gate(base_rates, head_rates, touch_rates, *, seed=0, history=None, shared_fraction=0.0):
    gate = PairedGate(len(base_rates), history=history, has_recordings=history is not None)
    rng = np.random.default_rng(seed)
    return simulate_replayed_run(rng, gate, base_rates, head_rates, touch_rates, shared_fraction)


def test_untouched_cases_get_one_head_trial_and_no_base_trial():
    is_touched = np.arange(60) % 6 == 0
    result, _ = run_replayed_gate(
        MIXED_RATES, MIXED_RATES * ~is_touched, is_touched, history=create_history(MIXED_RATES)
    )
    assert (result.verdict, result.touched_count) == (GateVerdict.REGRESSION, 10)
    assert (set(result.trials[~is_touched]), set(result.base_trials[~is_touched])) == ({1}, {0})
    assert result.drop.estimate == pytest.approx((MIXED_RATES * is_touched).mean(), abs=0.04)


def test_a_change_that_touches_nothing_passes_without_a_live_trial():
    result, live_count = run_replayed_gate(
        MIXED_RATES, MIXED_RATES, np.zeros(60), history=create_history(MIXED_RATES)
    )
    assert (result.verdict, result.drop.estimate, live_count) == (GateVerdict.PASS, 0, 0)


def test_a_change_that_breaks_random_trials_is_tested_on_all_cases():
    rates = np.ones(200)
    result, _ = run_replayed_gate(
        rates, 0 * rates, np.full(200, 0.04), history=create_history(rates), shared_fraction=1.0
    )
    assert (result.verdict, result.touched_count) == (GateVerdict.REGRESSION, 200)


def test_stale_trials_are_in_no_pair():
    # The head fails only on the history's responses, as after adapting its parser to a changed model.
    head, flags = np.ones((20, 60)), np.zeros((20, 60), int)
    head[:, :8], flags[:, :8] = 0, ReplayFlag.HAS_SOURCE | ReplayFlag.STALE
    gate = PairedGate(20, history=create_history(np.ones(20)), has_recordings=True)
    result = gate.step(np.ones((20, 60)), 60, head, 60, flags)
    assert (result.verdict, result.drop.estimate) == (GateVerdict.PASS, 0)


@pytest.mark.parametrize("shared_fraction", [0.0, 0.6])
def test_coupled_pairs_with_a_high_history_convict_at_most_alpha(shared_fraction):
    rates, history = np.full(40, 0.6), create_history(np.ones(40))
    verdicts = [
        run_replayed_gate(
            rates, rates, np.arange(40) < 20, seed=seed, history=history, shared_fraction=shared_fraction
        )[0].verdict
        for seed in range(100)
    ]
    assert binomtest(verdicts.count(GateVerdict.REGRESSION), 100, 0.05, alternative="greater").pvalue > 0.05
