"""Test whether the system under test fails more attempts than in the baseline, which retries would hide."""

from math import ceil

import numpy as np

from errorbar import stats
from errorbar.analysis.formatting import format_percent
from errorbar.analysis.gate_findings import RECORD_COMMAND, Finding
from errorbar.analysis.pairing import VariantPairing
from errorbar.records.comparison import FailedAttempts

_ALPHA_FRACTION = 0.1
# The test runs once after the gate's own trials, and once after each extension of the sample. An extension
# has a minimum of trials per case and of trials in total, and runs only below its p-value.
_EXTENSIONS = ((3, 60, 0.25), (10, 200, 0.1))


def get_outcome_alpha(pairing: VariantPairing, alpha: float) -> float:
    """Return the share of `alpha` allocated to the tests of graded outcomes.

    If no baseline trial failed an attempt, the failed-attempt test has a negligible false positive rate.
    """
    return reduce_alpha_for_attempts(alpha) if any(case.recovered for case in pairing.base.cases) else alpha


def reduce_alpha_for_attempts(alpha: float) -> float:
    return alpha * (1 - _ALPHA_FRACTION)


def compare_failed_attempts(pairing: VariantPairing, alpha: float) -> FailedAttempts | None:
    """Return the exact stratified test of trials that needed a retry, or `None` if neither side has any."""
    # Editing a check or a var does not excuse a failed attempt, so edited cases count too.
    pairs = pairing.shared + pairing.edited
    if not any(base.recovered or head.recovered or head.recovered_reruns for base, head in pairs):
        return None
    rows = [
        (
            base.recovered,
            len(base.marks),
            head.recovered + head.recovered_reruns,
            len(head.marks + head.reruns),
        )
        for base, head in pairs
    ]
    base_recovered, base_trials, head_recovered, head_trials = np.array(rows).T
    p_value = stats.stratified_test(
        base_trials - base_recovered, base_trials, head_trials - head_recovered, head_trials
    ).p_worse
    return FailedAttempts(
        base_recovered=int(base_recovered.sum()),
        base_trials=int(base_trials.sum()),
        head_recovered=int(head_recovered.sum()),
        head_trials=int(head_trials.sum()),
        p_value=p_value,
        significant=p_value <= alpha * _ALPHA_FRACTION / (len(_EXTENSIONS) + 1),
    )


def get_required_trials(pairing: VariantPairing, alpha: float) -> int:
    """Return the trials per case needed to decide a non-significant increase in failed attempts, or 0."""
    test = compare_failed_attempts(pairing, alpha)
    if test is None or test.significant:
        return 0
    completed = min(len(head.marks + head.reruns) for _, head in pairing.shared)
    for min_per_case, min_total, max_p_value in _EXTENSIONS:
        if completed < (trials := max(min_per_case, ceil(min_total / len(pairing.shared)))):
            return trials if test.p_value < max_p_value else 0
    return 0


def get_failed_attempts_finding(test: FailedAttempts | None, *, base_is_v1: bool) -> Finding | None:
    if test is None or not test.significant:
        return None
    head = (
        f"The system failed an attempt in {format_percent(test.head_recovered / test.head_trials)} of trials"
    )
    if base_is_v1:
        return Finding(
            "inconclusive",
            f"{head}, and the baseline's format does not record failed attempts.",
            "If the unchanged system fails as often, record a new baseline on it",
            RECORD_COMMAND,
        )
    base = format_percent(test.base_recovered / test.base_trials)
    return Finding(
        "regression",
        f"{head}, up from {base}, which is statistically significant. Retries hid the failures.",
    )
