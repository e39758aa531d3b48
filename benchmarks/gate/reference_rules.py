"""Fixed-sample gate rules. Each takes cases × trials outcome arrays and returns whether the build fails."""

import numpy as np

from errorbar.stats import mcnemar, stratified_test
from errorbar.stats.gate import apply_drift, create_broken_case_sampler

from .profiles import compute_drift_size


def has_newly_failing_case(base: np.ndarray, head: np.ndarray) -> bool:
    return bool((base.all(axis=1) & ~head[:, 0]).any())


def has_five_point_drop(base: np.ndarray, head: np.ndarray) -> bool:
    return bool(base.mean() - head.mean() >= 0.05 - 1e-12)


def is_mcnemar_significant(base: np.ndarray, head: np.ndarray) -> bool:
    base = base[:, : head.shape[1]]
    regressions, fixes = int((base & ~head).sum()), int((head & ~base).sum())
    return regressions > fixes and mcnemar(regressions, fixes).significant


def is_stratified_test_significant(base: np.ndarray, head: np.ndarray) -> bool:
    return stratified_test(base.sum(axis=1), base.shape[1], head.sum(axis=1), head.shape[1]).p_worse <= 0.05


# name: (calls a case, rule)
REFERENCE_RULES = {
    "any newly failing case": (1, has_newly_failing_case),
    "5-point drop, 5 repeats": (5, has_five_point_drop),
    "McNemar, 5 repeats": (5, is_mcnemar_significant),
    "McNemar, 10 repeats": (10, is_mcnemar_significant),
    "stratified test, 5 repeats": (5, is_stratified_test_significant),
}


def simulate_failure_rates(rates: np.ndarray, replicates: int, seed: int) -> dict[str, np.ndarray]:
    """Return each rule's failure rate for an unchanged build, a drift and one broken case."""
    rng = np.random.default_rng(seed)
    drifted, broken = apply_drift(rates, compute_drift_size(rates)), create_broken_case_sampler(rates)
    failed = {name: np.zeros(3) for name in REFERENCE_RULES}
    for _ in range(replicates):
        base = rng.random((len(rates), 10)) < rates[:, None]
        for scenario, now in enumerate((rates, drifted, broken(rng))):
            head = rng.random((len(rates), 10)) < now[:, None]
            for name, (calls, rule) in REFERENCE_RULES.items():
                failed[name][scenario] += rule(base, head[:, :calls])
    return {name: counts / replicates for name, counts in failed.items()}
