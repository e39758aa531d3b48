"""Compare each variant of a run with the matching variant of the baseline."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from msgspec.structs import replace

from errorbar.analysis import git_comparison
from errorbar.analysis.comparison_summary import build_comparison
from errorbar.analysis.dependent_repeats import correct_for_dependent_repeats
from errorbar.analysis.exclusions import check_exclusions, check_replaced_cases, describe_exclusions
from errorbar.analysis.failed_attempts import (
    compare_failed_attempts,
    get_failed_attempts_finding,
    get_outcome_alpha,
)
from errorbar.analysis.fixed_sample_test import run_paired_test, run_unpaired_test
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.gate_findings import (
    ACCEPT_ADVICE,
    RECORD_COMMAND,
    Finding,
    build_accept_command,
    build_adaptive_finding,
    check_uncompared_cases,
    decide_with_error_bounds,
    select_decisions,
    select_worst_finding,
)
from errorbar.analysis.metric_findings import (
    add_suspect_metrics,
    build_metric_findings,
    compare_metrics,
    describe_metric_results,
    describe_suite_improvement,
)
from errorbar.analysis.pairing import VariantPairing, pair_snapshots
from errorbar.analysis.provenance import ReplicationStatus, build_provenance
from errorbar.analysis.snapshots import build_snapshot, compute_ungraded_fraction
from errorbar.analysis.thresholds import check_error_budget
from errorbar.records.comparison import (
    Comparison,
)
from errorbar.records.gate_decision import OPPOSITE_TREATMENT, ErrorTreatment
from errorbar.records.metric_comparison import MetricResults
from errorbar.records.report import VariantReport
from errorbar.records.run import ImportMetadata, Run
from errorbar.records.settings import UNPAIRED_METHODS, GateSettings, StatisticalMethods
from errorbar.records.snapshot import NATIVE_TOOL, Snapshot

ReplicationLookup = Callable[[Comparison], ReplicationStatus]
"""Returns the replication status of a comparison that shows an improvement."""


def compare_with_baseline(
    run: Run,
    baseline: Snapshot,
    variants: Mapping[str, VariantReport],
    gate: GateSettings,
    methods: StatisticalMethods,
    get_replication: ReplicationLookup,
) -> tuple[list[tuple[str, Finding]], list[Comparison], list[str]]:
    """Return each variant's finding, the comparisons, and sentences that state what was not compared."""
    pairings = _pair_fresh_trials(run, baseline, variants, methods)
    # The variants split α, so that the false positive rate does not grow with their count.
    shared_gate = replace(gate, alpha=gate.alpha / len(pairings))
    findings, comparisons, exclusions = [], [], []
    metric_sentences: list[str] = []
    git = run.compared_git_base
    compare_variant = _compare_with_git_base if git else _compare_variant
    for pairing in pairings:
        finding, comparison = compare_variant(run, pairing, variants[pairing.head.name], shared_gate, methods)
        replication = (
            get_replication(comparison)
            if comparison.better
            else ReplicationStatus(description="not needed, as there is no improvement to confirm")
        )
        provenance = build_provenance(comparison, pairing, baseline, run.header, methods.reducer, replication)
        findings.append((pairing.head.name, finding))
        comparisons.append(replace(comparison, receipt=provenance))
        if excluded := describe_exclusions(pairing, filtered=run.header.filtered):
            exclusions.append(excluded)
        prefix = f"{pairing.head.name}: " if len(variants) > 1 else ""
        metric_sentences += [prefix + sentence for sentence in describe_metric_results(comparison.metrics)]
    if (imported := run.header.imported) and (others := _list_uncompared_metrics(imported, comparisons)):
        exclusions.append(f"Not compared: {format_name_list(others)}. To compare one, add --metric NAME.")
    if git:
        return findings, comparisons, [*metric_sentences, *git_comparison.describe_git_exclusions(run, git)]
    bases, heads = {pairing.base.name for pairing in pairings}, {pairing.head.name for pairing in pairings}
    if missing_variants := [variant.name for variant in baseline.variants if variant.name not in bases]:
        summary = (
            "It matches no variant of the baseline, and may be "
            f"{format_name_list(missing_variants)} under a new name."
        )
        unmatched = Finding(
            "inconclusive", summary, "Rename variants one at a time, or record a new baseline", RECORD_COMMAND
        )
        findings += [(name, unmatched) for name in variants if name not in heads]
        exclusions.append(
            f"{format_count(len(missing_variants), 'variant')} of the baseline did not run "
            f"({format_name_list(missing_variants)})."
        )
    return findings, comparisons, [*metric_sentences, *dict.fromkeys(exclusions)]


def _list_uncompared_metrics(imported: ImportMetadata, comparisons: list[Comparison]) -> list[str]:
    compared = {metric.name for row in comparisons for metric in row.metrics if metric.kind == "score"}
    return [name for name in imported.metrics if name != imported.metric and name not in compared]


def _pair_fresh_trials(
    run: Run, baseline: Snapshot, variants: Mapping[str, VariantReport], methods: StatisticalMethods
) -> list[VariantPairing]:
    """Pair the variants, excluding replayed trials where base and head have the same configuration.

    Such runs can differ only by a change over time, which a cached response cannot show.
    """
    # A suite that shares no case with its baseline is an input error, unless the method is unpaired.
    unpaired = methods.method in UNPAIRED_METHODS or {run.header.tool, baseline.tool} != {NATIVE_TOOL}
    pairings = pair_snapshots(baseline, build_snapshot(run), unpaired=unpaired)
    stale = {
        pairing.head.name
        for pairing in pairings
        if variants[pairing.head.name].replayed and pairing.base.config == pairing.head.config
    }
    if not stale or run.header.options.cache in ("on", "only") or run.header.imported:
        return pairings
    fresh = build_snapshot(
        run, include_trial=lambda name, result: not (result.regrade or (result.replayed and name in stale))
    )
    return pair_snapshots(baseline, fresh, unpaired=unpaired)


def _compare_variant(
    run: Run, pairing: VariantPairing, head: VariantReport, gate: GateSettings, methods: StatisticalMethods
) -> tuple[Finding, Comparison]:
    base_exceeds_error_budget = compute_ungraded_fraction(pairing.base) > gate.error_budget
    outcome_gate = replace(gate, alpha=get_outcome_alpha(pairing, gate.alpha))
    metrics, metric_alpha_fraction = compare_metrics(run, pairing, outcome_gate)

    @cache
    def run_outcome_test(error_treatment: ErrorTreatment) -> Finding:
        if run.rulings is not None and not gate.strict:
            return build_adaptive_finding(run, pairing, error_treatment)
        base_error_treatment: ErrorTreatment = (
            "as failures" if base_exceeds_error_budget and error_treatment == "as passes" else "left out"
        )
        if not pairing.shared:
            return run_unpaired_test(pairing, gate.alpha, methods, error_treatment, base_error_treatment)
        return run_paired_test(
            pairing, outcome_gate, error_treatment, base_error_treatment, metric_alpha_fraction
        )

    base_ungraded = sum(case.ungraded for case in pairing.base.cases) if base_exceeds_error_budget else 0
    attempts = compare_failed_attempts(pairing, gate.alpha)
    findings = [
        check_error_budget(head, gate.error_budget),
        Finding(
            "error",
            f"The baseline has {format_count(base_ungraded, 'ungraded trial')}.",
            "Fix the cause, and run the base again",
            ("run",),
        )
        if base_exceeds_error_budget
        else None,
        *_check_comparison_validity(run, pairing),
        *check_exclusions(pairing, gate.alpha, filtered=run.header.filtered),
        *(check_uncompared_cases(pairing, run, rerun=False) if gate.strict and pairing.shared else ()),
    ]
    if not pairing.shared or any(case.marks for _, case in pairing.shared):
        ungraded = head.errored + head.missing + base_ungraded
        finding = decide_with_error_bounds(run_outcome_test, ungraded)
        if not gate.strict:
            finding = correct_for_dependent_repeats(finding, run, pairing, outcome_gate.alpha)
        findings.append(finding)
    base_is_v1 = bool(run.baseline and run.baseline.has_v1_source)
    findings.append(get_failed_attempts_finding(attempts, base_is_v1=base_is_v1))
    findings += check_replaced_cases(pairing, run, gate.alpha)
    finding = select_worst_finding(filter(None, findings))
    if finding.verdict == "regression" and run.header.options.against == "baseline":
        # A drop across the suite cannot be accepted by naming cases.
        command = (
            build_accept_command(list(finding.broken)) if finding.broken else (*RECORD_COMMAND, "--accept")
        )
        finding = replace(finding, advice=ACCEPT_ADVICE, command=command)
    finding = _add_metric_findings(finding, metrics, run)
    comparison = _build_gate_comparison(
        run, pairing, head, gate, methods, run_outcome_test("left out"), finding
    )
    return finding, replace(
        comparison, failed_attempts=attempts, metrics=metrics.metrics, classes=metrics.classes
    )


def _compare_with_git_base(
    run: Run, all_cases: VariantPairing, head: VariantReport, gate: GateSettings, methods: StatisticalMethods
) -> tuple[Finding, Comparison]:
    git = run.header.git
    assert git is not None
    pairing = git_comparison.exclude_accepted_cases(all_cases, git)
    fresh_pairing = git_comparison.exclude_history(pairing, run)
    outcome_gate = replace(gate, alpha=get_outcome_alpha(pairing, gate.alpha))
    metrics, metric_alpha_fraction = compare_metrics(run, pairing, outcome_gate)

    @cache
    def run_outcome_test(error_treatment: ErrorTreatment) -> Finding:
        if not pairing.shared:
            return Finding("pass", "Every case is accepted, so none was tested.")
        if run.rulings is not None and not gate.strict:
            return build_adaptive_finding(run, pairing, error_treatment)
        return run_paired_test(
            pairing, outcome_gate, error_treatment, OPPOSITE_TREATMENT[error_treatment], metric_alpha_fraction
        )

    ungraded = head.errored + head.missing + sum(base.ungraded for base, _ in fresh_pairing.shared)
    outcome_finding = decide_with_error_bounds(run_outcome_test, ungraded)
    if not gate.strict:
        outcome_finding = correct_for_dependent_repeats(outcome_finding, run, pairing, outcome_gate.alpha)
    attempts = compare_failed_attempts(fresh_pairing, gate.alpha)
    findings = [
        check_error_budget(head, gate.error_budget),
        git_comparison.check_base_errors(pairing, run),
        git_comparison.check_base_finished(pairing, run),
        git_comparison.check_base_has_passes(pairing, run),
        outcome_finding,
        get_failed_attempts_finding(attempts, base_is_v1=False),
        *git_comparison.check_suite_changes(run, git),
    ]
    finding = select_worst_finding(filter(None, findings))
    if finding.verdict == "regression":
        finding = replace(finding, advice=ACCEPT_ADVICE, command=build_accept_command(list(finding.broken)))
    finding = _add_metric_findings(finding, metrics, run)
    if run.baseline and run.baseline.incomplete:
        finding = Finding("error", f"The base is invalid: {run.baseline.incomplete}")
    accepted = git_comparison.list_accepted_changes(all_cases, git)
    comparison = _build_gate_comparison(
        run,
        pairing if pairing.shared else all_cases,
        head,
        gate,
        methods,
        run_outcome_test("left out"),
        finding,
    )
    excluded = {*git.suite_changes.removed, *git.suite_changes.moved, *(case.id for case in accepted)}
    return finding, replace(
        comparison,
        failed_attempts=attempts,
        accepted=accepted,
        not_compared=len(excluded),
        metrics=metrics.metrics,
        classes=metrics.classes,
    )


def _add_metric_findings(finding: Finding, results: MetricResults, run: Run) -> Finding:
    """Return the worst of `finding` and the findings on the metrics. Regressions are stated together."""
    if finding.verdict == "error":
        return finding
    if (
        finding.verdict == "pass"
        and run.rulings
        and (improvement := describe_suite_improvement(results.metrics))
    ):
        finding = replace(finding, summary=improvement)
    metric_finding = next(build_metric_findings(results.metrics, run), None)
    if metric_finding is None:
        return add_suspect_metrics(finding, results.metrics, run)
    if metric_finding.verdict == finding.verdict:
        return replace(finding, summary=f"{finding.summary} {metric_finding.summary}")
    return select_worst_finding([finding, metric_finding])


def _build_gate_comparison(
    run: Run,
    pairing: VariantPairing,
    head: VariantReport,
    gate: GateSettings,
    methods: StatisticalMethods,
    outcome_finding: Finding,
    finding: Finding,
) -> Comparison:
    reasons = {case.id: case.reason for case in head.per_case}
    is_sequential = not gate.strict and select_decisions(run, pairing.head.name, "left out")
    sampling = run.header.sampling if is_sequential else "fixed"
    return build_comparison(pairing, outcome_finding, sampling, finding.verdict, reasons, methods)


def _check_comparison_validity(run: Run, pairing: VariantPairing) -> Iterator[Finding]:
    """Yield a finding for each condition under which the absence of a drop is uninformative."""
    if run.baseline and run.baseline.incomplete:
        yield Finding("error", f"The base is incomplete. {run.baseline.incomplete}")
    if replayed_count := sum(not case.marks for _, case in pairing.shared):
        yield Finding(
            "inconclusive",
            f"{format_count(replayed_count, 'case')} only replayed cached answers, "
            "so there is no new evidence on them.",
            "Run it again without the cache",
            ("run", "--no-cache"),
        )
