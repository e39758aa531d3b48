"""Test two finished runs for a regression, with paired or unpaired cases.

α is split equally between the suite-level test and the per-case tests. The suite's half is the lower tail of
its two-sided interval, so the verdict and the printed interval always agree.
"""

from statistics import fmean

import numpy as np
from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis.estimates import estimate_unpaired_difference, reduce_cases
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.gate_findings import (
    Finding,
    build_metric_change,
    build_pass_finding,
    build_repeat_command,
    check_drop_limit,
    count_passes_and_trials,
    find_regression,
)
from errorbar.analysis.pairing import VariantPairing
from errorbar.errors import InputError
from errorbar.records.comparison import MetricChange
from errorbar.records.gate_decision import ErrorTreatment, Measure
from errorbar.records.settings import GateSettings, StatisticalMethods

_PASS_METHOD = "exact test, stratified by case"
_SCORE_METHOD = "permutation of scores within cases"
_MORE_TRIALS_ADVICE = "Run both sides with more trials, and compare the new runs"


def run_paired_test(
    pairing: VariantPairing,
    gate: GateSettings,
    error_treatment: ErrorTreatment,
    base_error_treatment: ErrorTreatment = "left out",
    metric_alpha_fraction: float = 0.0,
) -> Finding:
    """Test the shared cases of `pairing` for a drop in the suite's mean and in each case.

    `metric_alpha_fraction` is the part of α that the tests of the metrics take from the cases' half.
    """
    cases, rows = [], []
    for base, head in pairing.shared:
        base_counts = count_passes_and_trials(base.passed, base.failed, base.ungraded, base_error_treatment)
        head_counts = count_passes_and_trials(head.passed, head.failed, head.ungraded, error_treatment)
        if base_counts[1] and head_counts[1]:
            cases.append((base, head))
            rows.append((*base_counts, *head_counts))
    if not cases:
        return Finding("error", "No shared case was graded on both sides.")

    measures = pairing.measures
    alpha = gate.alpha / len(measures)
    case_fraction = 0.5 - metric_alpha_fraction
    changes: dict[Measure, MetricChange] = {}
    broken: dict[str, float] = {}
    newly_failing_ids: list[str] = []
    base_passes, base_trials, head_passes, head_trials = np.array(rows).T
    if "pass rate" in measures:
        table = base_passes, base_trials, head_passes, head_trials
        rates = (base_passes / base_trials).mean(), (head_passes / head_trials).mean()
        changes["pass rate"] = build_metric_change(
            stats.difference_on_these_cases(*table, 1 - alpha), *rates, alpha, _PASS_METHOD
        )
        p_values = stats.fisher_worse(*table) * len(cases) / case_fraction
        broken = {cases[index][1].id: float(p_values[index]) for index in np.flatnonzero(p_values <= alpha)}
        newly_failing_ids = [
            cases[index][1].id
            for index in np.flatnonzero((base_passes == base_trials) & (head_passes < head_trials))
        ]
    if "score" in measures:
        base_scores = [base.get_values("score", base_error_treatment) for base, _ in cases]
        head_scores = [head.get_values("score", error_treatment) for _, head in cases]
        means = (fmean(map(fmean, side)) for side in (base_scores, head_scores))
        difference = stats.score_difference_on_these_cases(base_scores, head_scores, 1 - alpha)
        changes["score"] = build_metric_change(difference, next(means), next(means), alpha, _SCORE_METHOD)

    unstable = any(case.passed and case.failed for case in pairing.base.cases + pairing.head.cases)
    # A case that went from failing to passing all of several trials was fixed, and is no evidence of noise.
    improved_by_chance = (base_passes == 0) & (head_passes > 0) & (np.minimum(base_trials, head_trials) == 1)
    noisy = unstable or bool(improved_by_chance.any())
    finding = find_regression(changes, broken if gate.block_broken else ())
    if finding is None and newly_failing_ids and (gate.strict or (gate.block_broken and not noisy)):
        finding = _build_newly_failing_finding(
            newly_failing_ids, gate.strict, alpha * case_fraction / len(cases)
        )
    finding = finding or check_drop_limit(
        changes, _MORE_TRIALS_ADVICE, build_repeat_command(4 * int(head_trials.max()))
    )
    return replace(
        finding or build_pass_finding(measures[0], changes[measures[0]]), changes=changes, broken=broken
    )


def _build_newly_failing_finding(case_ids: list[str], strict: bool, level: float) -> Finding:
    newly_failing = f"{format_count(len(case_ids), 'case')} newly failed"
    if strict:
        return Finding(
            "regression", f"{newly_failing}, which --strict forbids: {format_name_list(case_ids)}."
        )
    # The trials per side at which a change from all passes to all failures is significant.
    repeats = next(n for n in range(1, 100) if stats.fisher_worse([n], [n], [0], [n])[0] <= level)
    return Finding(
        "inconclusive",
        f"{newly_failing} ({format_name_list(case_ids)}). "
        "There are too few trials to tell a regression from noise.",
        "If the system is deterministic, pass --strict. "
        f"Otherwise run both sides with {repeats} trials per case, and compare the new runs",
        build_repeat_command(repeats),
    )


def run_unpaired_test(
    pairing: VariantPairing,
    alpha: float,
    methods: StatisticalMethods,
    error_treatment: ErrorTreatment,
    base_error_treatment: ErrorTreatment,
) -> Finding:
    """Test for a drop in the mean between two sides that share no case."""
    measure = pairing.measures[0]
    values, clusters = [], []
    for side, treatment in ((pairing.base, base_error_treatment), (pairing.head, error_treatment)):
        case_values = reduce_cases(side.cases, measure, methods.reducer, treatment)
        graded = np.flatnonzero(~np.isnan(case_values))
        values.append(case_values[graded])
        clusters.append([side.cases[index].cluster_key for index in graded])
    base, head = values
    if not len(base) or not len(head):
        return Finding("error", "One side has no graded case.")
    difference = estimate_unpaired_difference(base, head, methods.method, 1 - alpha)
    if pairing.clustered:
        if methods.method not in ("auto", "unpaired"):
            raise InputError(f"--method {methods.method} would ignore the cases' clusters. Omit it.")
        difference = stats.clustered_unpaired_difference(base, clusters[0], head, clusters[1], 1 - alpha)
    changes = {measure: build_metric_change(difference, base.mean(), head.mean(), alpha, difference.method)}
    finding = find_regression(changes, ()) or check_drop_limit(
        changes, "Run both sides on the same cases, or on more, and compare the new runs", ("run",)
    )
    return replace(finding or build_pass_finding(measure, changes[measure]), changes=changes)
