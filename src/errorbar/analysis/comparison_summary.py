"""Summarize a pairing as a `Comparison`: its estimates, its case transitions and each side's rate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis.estimates import (
    RateEstimator,
    aggregate_cases,
    estimate_paired_difference,
    estimate_unpaired_difference,
    reduce_cases,
    to_estimate,
)
from errorbar.analysis.gate_findings import (
    Finding,
)
from errorbar.analysis.gated_rates import recenter_estimate
from errorbar.analysis.pairing import VariantPairing, diff_settings, pair_cases
from errorbar.analysis.snapshots import reconstruct_run
from errorbar.records.comparison import (
    CaseChange,
    Comparison,
    McNemarSummary,
    MetricChange,
    PopulationDifference,
    TagDifference,
)
from errorbar.records.estimates import Estimate
from errorbar.records.gate_decision import Measure
from errorbar.records.run import Sampling, Verdict
from errorbar.records.settings import StatisticalMethods
from errorbar.records.snapshot import FAILED, PASSED, CaseOutcomes, Snapshot, VariantOutcomes
from errorbar.records.views import ComparisonSides
from errorbar.stats.validation import ROUNDING_TOLERANCE, Floats

_UNKNOWN_DELTA = Estimate(None, -1.0, 1.0, "none")


def build_comparison(
    pairing: VariantPairing,
    outcome_finding: Finding,
    sampling: Sampling,
    verdict: Verdict,
    reasons: Mapping[str, str | None],
    methods: StatisticalMethods,
) -> Comparison:
    measure = pairing.measures[0]
    primary_change = outcome_finding.changes.get(measure) or MetricChange(
        delta=_UNKNOWN_DELTA, confidence=0, method="none"
    )
    transitions = CaseTransitions(pairing, outcome_finding.broken, reasons)
    on_new_cases = PopulationDifference(
        primary_change.delta,
        1.0 if primary_change.p_value is None else primary_change.p_value,
        primary_change.method,
    )
    on_new_clusters, by_tag, differences = None, {}, np.empty(0)
    if pairing.shared:
        base, head = (
            reduce_cases(side, measure, methods.reducer) for side in zip(*pairing.shared, strict=True)
        )
        graded_indices = np.flatnonzero(~np.isnan(base + head))
        base, head, cases = (
            base[graded_indices],
            head[graded_indices],
            [pairing.shared[index][1] for index in graded_indices],
        )
        differences = head - base
        if cases:
            on_new_cases = _build_generalization(estimate_paired_difference(base, head, methods.method))
            by_tag = _compare_by_tag([case.tags for case in cases], base, head, methods)
        if cases and pairing.clustered:
            clusters = [
                (pairing.shared[index][0] if case.cluster is None else case).cluster_key
                for index, case in zip(graded_indices, cases, strict=True)
            ]
            on_new_clusters = _build_generalization(stats.clustered_difference(differences, clusters))
    wins, losses = (
        int((differences > ROUNDING_TOLERANCE).sum()),
        int((differences < -ROUNDING_TOLERANCE).sum()),
    )
    return Comparison(
        base=pairing.base.name,
        head=pairing.head.name,
        verdict=verdict,
        better=verdict == "pass"
        and primary_change.delta.low > 0
        and (on_new_clusters or on_new_cases).delta.low > 0
        and _improves_under_worst_case_errors(pairing, methods),
        design="paired" if pairing.shared else "unpaired",
        sampling=sampling,
        clustered=pairing.clustered,
        measure=measure,
        method=primary_change.method,
        cases=len(differences),
        confidence=primary_change.confidence,
        base_rate=primary_change.base,
        head_rate=primary_change.head,
        delta=primary_change.delta,
        p_value=primary_change.p_value,
        tolerance=primary_change.tolerance,
        visible_drop=primary_change.visible_drop,
        score=outcome_finding.changes.get("score") if measure != "score" else None,
        on_new_cases=on_new_cases,
        on_new_clusters=on_new_clusters,
        by_tag=by_tag,
        wins=wins,
        losses=losses,
        ties=len(differences) - wins - losses,
        mcnemar=compute_mcnemar(pairing),
        broken=list(outcome_finding.broken),
        unproven=[drop.id for drop in transitions.drops if not drop.broken],
        newly_failing=transitions.newly_failing,
        newly_passing=transitions.newly_passing,
        still_failing=transitions.still_failing,
        output_changed=transitions.output_changed,
        edited=[head.id for _, head in pairing.edited],
        added=pairing.added,
        removed=pairing.removed,
        renamed={base.id: head.id for base, head in pairing.shared if base.id != head.id},
        drops=transitions.drops,
        not_compared=len(pairing.edited) + len(pairing.removed) if pairing.shared else 0,
        changed=diff_settings(
            pairing.base.config,
            pairing.head.config,
            stated_only=pairing.base.imported or pairing.head.imported,
        ),
    )


def _improves_under_worst_case_errors(pairing: VariantPairing, methods: StatisticalMethods) -> bool:
    sides = zip(*pairing.shared, strict=True) if pairing.shared else (pairing.base.cases, pairing.head.cases)
    base_cases, head_cases = sides
    if not any(case.ungraded for case in (*base_cases, *head_cases)):
        return True
    base = reduce_cases(base_cases, pairing.measures[0], methods.reducer, "as passes")
    head = reduce_cases(head_cases, pairing.measures[0], methods.reducer, "as failures")
    if not pairing.shared:
        return (
            estimate_unpaired_difference(base[~np.isnan(base)], head[~np.isnan(head)], methods.method).low > 0
        )
    graded_indices = ~np.isnan(base + head)
    return estimate_paired_difference(base[graded_indices], head[graded_indices], methods.method).low > 0


def _build_generalization(difference: stats.Difference) -> PopulationDifference:
    return PopulationDifference(to_estimate(difference), difference.p_value, difference.method)


def _compare_by_tag(
    tags: list[tuple[str, ...]], base: Floats, head: Floats, methods: StatisticalMethods
) -> dict[str, TagDifference]:
    indices_by_tag = defaultdict(list)
    for case_index, case_tags in enumerate(tags):
        for tag in case_tags:
            indices_by_tag[tag].append(case_index)
    differences = {
        tag: estimate_paired_difference(base[rows], head[rows], methods.method)
        for tag, rows in sorted(indices_by_tag.items())
    }
    corrected = stats.holm([difference.p_value for difference in differences.values()]).tolist()
    return {
        tag: TagDifference(
            cases=len(indices_by_tag[tag]),
            delta=to_estimate(difference),
            p_value=difference.p_value,
            p_holm=p_holm,
        )
        for (tag, difference), p_holm in zip(differences.items(), corrected, strict=True)
    }


class CaseTransitions:
    """The shared cases of a pairing, grouped by how their outcomes changed from base to head."""

    def __init__(
        self, pairing: VariantPairing, broken: Mapping[str, float], reasons: Mapping[str, str | None]
    ) -> None:
        """Classify the cases. `reasons` maps each head case id to its failure reason."""
        self.newly_failing: list[str] = []
        self.newly_passing: list[str] = []
        self.still_failing: list[str] = []
        self.output_changed: list[str] = []
        self.drops: list[CaseChange] = []
        for base, head in pairing.shared if "pass rate" in pairing.measures else ():
            base_failed, head_failed = FAILED in base.marks, FAILED in head.marks
            if not (base_failed or PASSED in base.marks) or not (head_failed or PASSED in head.marks):
                continue
            if base_failed:
                still_fails = head_failed or FAILED in head.reruns
                (self.still_failing if still_fails else self.newly_passing).append(head.id)
            elif head_failed:
                self.newly_failing.append(head.id)
            elif base.outputs and head.outputs and base.outputs != head.outputs:
                self.output_changed.append(head.id)
            if head.id in broken or (head_failed and not base_failed):
                self.drops.append(_build_case_change(base, head, broken.get(head.id), reasons.get(head.id)))
        self.drops.sort(key=lambda drop: (not drop.broken, drop.head_passed / drop.head_trials))


def _build_case_change(
    base: CaseOutcomes, head: CaseOutcomes, p_value: float | None, reason: str | None
) -> CaseChange:
    outcome_codes = head.marks + head.reruns
    return CaseChange(
        id=head.id,
        base_passed=base.passed,
        base_trials=base.graded,
        head_passed=outcome_codes.count(PASSED),
        head_trials=outcome_codes.count(PASSED) + outcome_codes.count(FAILED),
        p_value=p_value,
        broken=p_value is not None,
        reason=reason if FAILED in outcome_codes else "its score fell",
    )


def compute_mcnemar(pairing: VariantPairing) -> McNemarSummary | None:
    """Run McNemar's test on trials paired by index, or return `None` if they cannot be paired."""
    if (
        not pairing.shared
        or "pass rate" not in pairing.measures
        or pairing.base.unordered
        or pairing.head.unordered
    ):
        return None
    pairs = [pair for base, head in pairing.shared for pair in zip(base.marks, head.marks, strict=False)]
    test = stats.mcnemar(pairs.count((PASSED, FAILED)), pairs.count((FAILED, PASSED)))
    return McNemarSummary(test.regressions, test.fixes, test.statistic, test.p_value)


def compute_side_rates(comparison: Comparison, base: Snapshot, head: Snapshot) -> ComparisonSides | None:
    """Return the base and head rates on the compared cases.

    Other cases are excluded, because a baseline may hold a split that this run must not reveal.
    """
    old = next((side for side in base.variants if side.name == comparison.base), None)
    new = next((side for side in head.variants if side.name == comparison.head), None)
    if old is None or new is None or comparison.delta.estimate is None:
        return None
    shared = pair_cases(old, new, by_content=base.tool == head.tool).shared
    graded = [pair for pair in shared if pair[0].graded and pair[1].graded]
    before, after = zip(*graded, strict=True) if graded else (old.cases, new.cases)
    base_rate = _estimate_rate(base, old, before, comparison.measure)
    head_rate = _estimate_rate(head, new, after, comparison.measure)
    if comparison.sampling != "fixed":
        base_rate = recenter_estimate(base_rate, comparison.base_rate, len(before))
        head_rate = recenter_estimate(head_rate, comparison.head_rate, len(after))
    return ComparisonSides(
        base=base_rate,
        head=head_rate,
        partners={head_case.id: base_case for base_case, head_case in shared},
    )


def _estimate_rate(
    snapshot: Snapshot, side: VariantOutcomes, cases: Sequence[CaseOutcomes], measure: Measure
) -> Estimate:
    # Cases with equal outcomes contribute equally to a rate, so each distinct one is aggregated once.
    distinct = {(case.marks, case.scores): case for case in cases if case.marks}
    run = reconstruct_run(replace(snapshot, variants=(replace(side, cases=tuple(distinct.values())),)))
    rows = dict(zip(distinct, aggregate_cases(run, side.name), strict=True))
    return RateEstimator(
        [rows[case.marks, case.scores] for case in cases if case.marks], measure
    ).estimate_mean()
