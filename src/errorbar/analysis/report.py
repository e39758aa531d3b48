"""Build the report of a run or a baseline, with its verdict and warnings."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from errorbar.analysis.baseline_comparison import ReplicationLookup, compare_with_baseline
from errorbar.analysis.commands import format_command
from errorbar.analysis.early_stopping import describe_reproduced_drops, omit_skipped_cases
from errorbar.analysis.formatting import (
    format_count,
    format_dollars,
    format_name_list,
    format_percent,
    format_points,
)
from errorbar.analysis.gate_findings import Finding, is_unfinished, select_worst_finding
from errorbar.analysis.gated_rates import apply_gate_estimates
from errorbar.analysis.git_comparison import build_git_report, generate_git_notes
from errorbar.analysis.provenance import ReplicationStatus
from errorbar.analysis.sampling import compute_baseline_tolerance, compute_baseline_totals
from errorbar.analysis.snapshots import build_snapshot, reconstruct_run
from errorbar.analysis.thresholds import (
    check_error_budget,
    check_min_pass_rate,
    check_must_pass,
    compare_resource_limits,
    generate_resource_findings,
    require_no_failure,
)
from errorbar.analysis.unchanged_system import explain_unchanged_regression
from errorbar.analysis.usage import sum_unattributed_calls
from errorbar.analysis.variant_report import build_variant_report
from errorbar.records.comparison import Comparison
from errorbar.records.report import BaselineSummary, BaselineVariant, Report, RunInfo, VariantReport
from errorbar.records.run import FLOOR, ImportMetadata, Run
from errorbar.records.settings import GateSettings, StatisticalMethods
from errorbar.records.snapshot import Snapshot
lazy from errorbar.analysis.ranking import build_ranking

_DEFAULT_METHODS = StatisticalMethods()
_UNGATED_SCORES = Finding("pass", "These are scores, and no gate is set.")


def _build_pending_replication(run: Run, comparison: Comparison) -> ReplicationStatus:
    """Return the replication status, with the `confirm` command, of a run that embeds its baseline."""
    base = (run.header.options.against or "").partition("#")[0]
    if run.baseline is None or run.base or not base or run.header.options.outputs:
        return ReplicationStatus()
    base = run.baseline.sources[0].run if base == "latest" else base
    return ReplicationStatus(
        command=shlex.join(
            ["errorbar", "confirm", f"{base}#{comparison.base}", f"{run.header.id}#{comparison.head}"]
        )
    )


def build_report(
    run: Run,
    gate: GateSettings,
    target_delta: float | None = None,
    methods: StatisticalMethods = _DEFAULT_METHODS,
    get_replication: ReplicationLookup | None = None,
) -> Report:
    run, skipped_sentences = omit_skipped_cases(run)
    header = run.header
    variants = {
        info.name: build_variant_report(run, info, target_delta or header.target_delta, methods.interval)
        for info in header.variants
    }
    findings = [
        (name, finding)
        for name, variant in variants.items()
        if (finding := check_error_budget(variant, gate.error_budget))
    ]
    if incomplete := header.imported and header.imported.incomplete:
        findings.insert(0, ("", Finding("error", f"The results are incomplete. {incomplete}")))
    findings += [
        (name, must_pass_finding)
        for name, variant in variants.items()
        if (must_pass_finding := check_must_pass(variant))
    ]
    resources = (
        []
        if any(variant.missing for variant in variants.values())
        else compare_resource_limits(run, gate.alpha)
    )
    # Errors caused by too low a resource floor are the result, so they must not give an error verdict.
    resource_limited = {check.variant for check in resources if check.error_rate.low > 0}
    findings = [
        pair for pair in findings if not (FLOOR in pair[0] and pair[0].replace(FLOOR, "") in resource_limited)
    ]
    if gate.min_pass_rate is not None:
        sides = build_snapshot(run, include_trial=lambda *_: True).variants
        findings += [(side.name, check_min_pass_rate(side, gate.min_pass_rate)) for side in sides]
    elif run.baseline is None and not resources:
        findings += [
            (name, _UNGATED_SCORES if header.scored else require_no_failure(variant))
            for name, variant in variants.items()
        ]
    compared, comparisons, exclusions = (
        compare_with_baseline(
            run,
            run.baseline,
            variants,
            gate,
            methods,
            get_replication or partial(_build_pending_replication, run),
        )
        if run.baseline
        else ([], [], [])
    )
    for comparison in comparisons:
        variants[comparison.head] = apply_gate_estimates(variants[comparison.head], comparison)
    # A run with an invalid base cannot be resumed, so that error precedes the error of a partial run.
    has_invalid_base = run.base is not None and run.baseline is not None and run.baseline.incomplete
    findings = [*compared, *findings] if has_invalid_base else [*findings, *compared]
    outcome = _combine_findings(
        [*findings, *generate_resource_findings(resources)], prefix_variant_names=len(variants) > 1
    )
    unfinished = any(variant.missing for variant in variants.values()) or is_unfinished(run.rulings or ())
    exclusions += header.imported.exclusions if header.imported else ()
    first_line, newline, other_lines = outcome.summary.partition("\n")
    git = run.compared_git_base
    git_report = build_git_report(run, git, list(variants.values())) if git else None
    return Report(
        verdict=outcome.verdict,
        summary=" ".join(
            [first_line, *describe_reproduced_drops(run, comparisons), *skipped_sentences, *exclusions]
        )
        + newline
        + other_lines,
        advice=_format_advice(outcome, run),
        suite=header.suite,
        run=RunInfo(
            id=header.id,
            path=run.path,
            started=header.started,
            complete=not unfinished and not incomplete,
            filtered=header.filtered,
            splits=header.splits,
            holdout_spent=header.holdout_spent,
            recording=header.options.recording is not None,
            seed=header.seed,
            origin=header.origin,
        ),
        imported=header.imported,
        baseline=run.baseline.title if run.baseline else None,
        gate=gate,
        git=git_report,
        notes=[
            *(generate_git_notes(run, git, git_report) if git and git_report else ()),
            *generate_notes(run, list(variants.values()), comparisons),
            *(
                finding.summary
                for _, finding in generate_resource_findings(resources)
                if finding.verdict != outcome.verdict
            ),
        ],
        variants=list(variants.values()),
        comparisons=comparisons,
        resources=resources,
        ranking=None if run.baseline else build_ranking(run, variants, methods, gate.alpha),
    )


def _format_advice(outcome: Finding, run: Run) -> str | None:
    system = run.baseline and run.baseline.unchanged_system
    if outcome.verdict == "regression" and system and (diagnosis := explain_unchanged_regression(system)):
        return diagnosis
    if outcome.verdict == "error" and not outcome.command:
        return f"Fix the cause, and run it again: {format_command(run, ('run',))}"
    return f"{outcome.advice}: {format_command(run, outcome.command)}" if outcome.command else outcome.advice


def _combine_findings(findings: list[tuple[str, Finding]], prefix_variant_names: bool) -> Finding:
    """Combine the findings with the worst verdict into one. An error keeps one summary per variant."""
    verdict = select_worst_finding(finding for _, finding in findings).verdict
    deciding = [(name, finding) for name, finding in findings if finding.verdict == verdict]
    if verdict == "error":
        deciding = list(reversed(dict(reversed(deciding)).items()))
    summaries = dict.fromkeys(
        f"{name}: {finding.summary}" if prefix_variant_names and name else finding.summary
        for name, finding in deciding
    )
    advised = next((finding for _, finding in deciding if finding.advice), deciding[0][1])
    return Finding(verdict, "\n".join(summaries), advised.advice, advised.command)


def generate_notes(
    run: Run, variants: Sequence[VariantReport], comparisons: Sequence[Comparison]
) -> Iterator[str]:
    trials = [
        trial
        for variant in variants
        for case_trials in run.trials[variant.name]
        for trial in case_trials
        if trial is not None
    ]
    if run.header.filtered:
        yield "This run is a filtered subset of the suite."
    if run.header.splits:
        yield f"This run has only the split {' and '.join(run.header.splits)}."
    if run.header.holdout_spent:
        yield "The holdout is spent: its cases had been seen, so this is not a test on unseen cases."
    if imported := run.header.imported:
        yield from _generate_import_notes(imported, variants)
    if replayed := sum(variant.replayed for variant in variants):
        yield (
            f"{replayed:,} of {format_count(len(trials), 'answer')} were replayed, and are not new evidence."
        )
    if (
        not run.base
        and any(pair.verdict != "pass" for pair in comparisons)
        and (verdicts := sum(variant.judge.replayed for variant in variants))
    ):
        yield f"{format_count(verdicts, 'judge verdict')} came from the cache. --no-grader-cache skips it."
    if regrades := sum(trial.regrade for trial in trials):
        yield (
            f"{format_count(regrades, 'trial')} graded a saved answer again, and show only the checks' noise."
        )
    if truncated := sum(variant.truncated for variant in variants):
        yield f"{format_count(truncated, 'answer')} hit the token limit."
    if refused := sum(variant.refused for variant in variants):
        yield f"{format_count(refused, 'answer')} ended in a refusal."
    if failed := sum(variant.failed_attempts for variant in variants):
        yield f"The system under test failed {format_count(failed, 'attempt')}, retried attempts included."
    if retried := sum(variant.retried_errors for variant in variants):
        yield (
            f"Retried {format_count(retried, 'error')} of a vendor or the network. "
            "They do not affect the verdict."
        )
    if note := _describe_unattributed_calls(run):
        yield note
    if unknown_stop_count := sum(trial.stop == "other" for trial in trials):
        yield (
            f"{format_count(unknown_stop_count, 'answer')} ended for a reason that errorbar does not know; "
            "see 'errorbar show'."
        )
    for variant in variants:
        if fixed := [
            case.id for case in variant.per_case if case.expect_failure and case.passed == case.trials > 0
        ]:
            yield f"Expected to fail, and passed every trial of {variant.name}: {format_name_list(fixed)}."
        if variant.config.get("side_effects") and variant.pass_hat_k:
            yield f"{variant.name} has side effects, so it cannot be retried, and pass@k is omitted."
        if len(variant.models) > 1:
            yield f"More than one model answered for {variant.name}: {format_name_list(variant.models)}."
    if noise := max((decision.run_noise or 0 for decision in run.rulings or ()), default=0):
        excess = f"about {format_points(noise)} points beyond trial noise"
        yield f"The baseline's runs disagree by {excess}. The gate allows for that."
    compared = {pair.head for pair in comparisons}
    if (
        run.baseline
        and not run.compared_git_base
        and (new := [variant.name for variant in variants if variant.name not in compared])
    ):
        yield f"Not in the baseline, so not compared: {format_name_list(new)}."


def _describe_unattributed_calls(run: Run) -> str | None:
    rows = (row for rows in run.trials_of_both_sides.values() for row in rows)
    if (totals := sum_unattributed_calls(trial for row in rows for trial in row if trial)) is None:
        return None
    text = format_count(totals.calls, "more model call")
    if totals.usage and totals.usage.input_tokens and totals.usage.output_tokens is not None:
        cost = f", {format_dollars(totals.cost_usd)}" if totals.cost_usd else ""
        text += f" ({totals.usage.input_tokens:,} tokens in, {totals.usage.output_tokens:,} out{cost})"
    return (
        f"{text} could not be attributed to a trial. Such calls come from an import, a check, a tool, "
        "or a thread or task that outlives its trial."
    )


def _generate_import_notes(imported: ImportMetadata, variants: Sequence[VariantReport]) -> Iterator[str]:
    if len(imported.metrics) > 1:
        others = [metric for metric in imported.metrics if metric != imported.metric]
        yield f"The metric is {imported.metric}. --metric can choose another: {format_name_list(others, 12)}."
    for variant in variants:
        stated, estimate = variant.stated, variant.pass_rate.estimate
        if stated and (estimate is None or abs(stated.value - estimate) > 5e-5):
            values = (
                f"{format_percent(stated.value)} ({stated.name}) for {variant.name}, "
                f"against {format_percent(estimate)} here"
            )
            yield f"{imported.tool} states {values}: {stated.explanation}."
    yield from imported.notes


def summarize_baseline(baseline: Snapshot, path: str) -> BaselineSummary:
    run = reconstruct_run(baseline)
    variants = []
    for info, variant in zip(run.header.variants, baseline.variants, strict=True):
        report = build_variant_report(run, info, run.header.target_delta)
        totals = compute_baseline_totals([case for case in variant.cases if case.graded], "pass rate")
        variants.append(
            BaselineVariant(
                name=variant.name,
                cases=report.cases,
                fewest_trials=int(totals.trials.min()),
                most_trials=int(totals.trials.max()),
                pass_rate=report.pass_rate,
                unstable=report.unstable,
                never_passed=[case.id for case in variant.cases if not case.passed],
                tolerance=compute_baseline_tolerance(variant, GateSettings(), len(baseline.variants)),
                run_noise=float(totals.run_noise.variance**0.5) if totals.run_noise else None,
            )
        )
    return BaselineSummary(path=path, suite=baseline.suite, runs=list(baseline.sources), variants=variants)
