"""The false positive rate of the fixed-sample test, on simulated runs of an unchanged system."""

import numpy as np
import pytest

from errorbar.analysis.fixed_sample_test import run_paired_test
from errorbar.analysis.pairing import pair_snapshots
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import CaseOutcomes, Snapshot, VariantOutcomes


def simulate_snapshot(rng, rates, trials):
    outcome_codes = np.where(rng.random((len(rates), trials)) < np.array(rates)[:, None], "P", "F")
    cases = tuple(
        CaseOutcomes(id=str(n), fingerprint=str(n), marks="".join(row)) for n, row in enumerate(outcome_codes)
    )
    return Snapshot(
        suite="s", label="", sources=(), variants=(VariantOutcomes(name="v", config={}, cases=cases),)
    )


@pytest.mark.parametrize(
    ("rates", "base_trials", "head_trials"),
    [
        ([0.5], 30, 30),
        ([0.5] * 30, 1, 1),
        ([0.02] * 30, 10, 3),
        ([0.9] * 40, 10, 2),
        ([1.0] * 20 + [0.95, 0.8, 0.6, 0.3, 0.0] * 3, 5, 5),
    ],
)
def test_false_positive_rate_is_at_most_five_percent(rates, base_trials, head_trials):
    rng = np.random.default_rng(7)
    false_positives = 0
    for _ in range(400):
        (pairing,) = pair_snapshots(
            simulate_snapshot(rng, rates, base_trials), simulate_snapshot(rng, rates, head_trials)
        )
        finding = run_paired_test(pairing, GateSettings(), "left out")
        change = finding.changes["pass rate"]
        regression = finding.verdict == "regression"
        assert regression == ((change.p_value <= 0.05 and change.delta.estimate < 0) or bool(finding.broken))
        false_positives += regression
    assert false_positives <= 20
