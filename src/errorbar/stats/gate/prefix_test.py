"""Early looks at a prefix of the cases, which prove a large drop before every case has run."""

import numpy as np

from errorbar.stats.exact import mcnemar
from errorbar.stats.gate.alpha_spending import Look, compute_boundaries, list_prefix_sizes
from errorbar.stats.gate.baseline import BaselineTotals
from errorbar.stats.gate.decision import DecisionReason, SequentialTestResult, TrialRequest
from errorbar.stats.gate.gate import SequentialGate
from errorbar.stats.gate.settings import compute_minimum_detectable_drop
from errorbar.stats.gate.suite_test import compute_look_result
from errorbar.stats.validation import Counts, Floats


def run_prefix_test(
    gate: SequentialGate, case_order: Counts, values: Floats, counts: Counts
) -> TrialRequest | SequentialTestResult | None:
    """Return a request for the next prefix, a regression, or `None` if `gate` has to decide on every case.

    `case_order` is a permutation of the case indices that must not depend on any outcome. `values` has binary
    outcomes and `counts` its filled entries per row, as in `SequentialGate.step`. The looks share
    `settings.prefix_alpha`, which the gate's own looks leave unspent.
    """
    baseline, settings = gate.baseline, gate.settings
    prefix_sizes = list_prefix_sizes(settings, baseline.case_count)
    for look_index, prefix_size in enumerate(prefix_sizes):
        rows = case_order[:prefix_size]
        trials = np.zeros(baseline.case_count, np.int64)
        trials[rows] = 1
        if (counts < trials).any():
            return TrialRequest(trials)
        level = settings.prefix_alpha / len(prefix_sizes)
        prefix, head = BaselineTotals(baseline.trials[rows], baseline.sums[rows]), values[rows, :1]
        if not _is_sign_test_significant(prefix, head[:, 0], settings.alpha):
            continue
        high_z = compute_boundaries(list(map(float, prefix_sizes)), settings.alpha / 2)[look_index]
        look = Look(1, 1, level, precedes_main_look=True, drift_z=np.inf, mean_z=np.inf, high_z=high_z)
        result = compute_look_result(prefix, look, head, False, baseline.compute_run_variance(level))
        if result.significant:
            return SequentialTestResult(
                reason=DecisionReason.PREFIX_DROP,
                drop=result.compute_interval(),
                p_value=result.p_value * settings.alpha / level,
                tolerance=gate.tolerance,
                minimum_detectable_drop=compute_minimum_detectable_drop(
                    prefix, 1, result.mean.variance, level
                ),
                broken=(),
                unproven=(),
                retest_cases=(),
                required_calls=None,
                required_baseline_trials=None,
                trials=trials,
                unconditional_trials=trials,
                rounds=look_index + 1,
                run_noise=baseline.run_noise,
            )
    return None


def _is_sign_test_significant(baseline: BaselineTotals, outcomes: Floats, alpha: float) -> bool:
    """Test the cases with a constant baseline, as one observation each.

    If the system caches its answers, the baseline's repeats are copies, and the exact test overstates them.
    """
    worse_count = int(((baseline.sums == baseline.trials) & (outcomes == 0)).sum())
    better_count = int(((baseline.sums == 0) & (outcomes == 1)).sum())
    return worse_count > better_count and mcnemar(worse_count, better_count).p_value <= alpha
