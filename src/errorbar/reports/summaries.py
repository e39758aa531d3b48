"""Terminal text for results other than reports: baselines, forecasts, splits, runs, case lists, workloads."""

from collections.abc import Iterator, Sequence

from errorbar.analysis.formatting import (
    format_count,
    format_detectable_drop,
    format_dollars,
    format_name_list,
    format_percent,
    format_points,
)
from errorbar.records.forecast import Forecast, SimulatedBudget, VariantForecast
from errorbar.records.ledger import HOLDOUT, SplitsSummary
from errorbar.records.listings import RunListing, Workload
from errorbar.records.report import BaselineSummary, BaselineVariant, Report
from errorbar.reports import terminal
from errorbar.reports.document import (
    DocumentSection,
    LabeledTable,
    LabeledValue,
    SectionPart,
    TextDocument,
    format_single_line,
)
from errorbar.reports.terminal import align_columns
lazy from errorbar.analysis.replacement import format_variant_change


def render_baseline(summary: BaselineSummary) -> str:
    runs = [(source.run, source.origin.version or "") for source in summary.runs]
    change = summary.baseline_change
    changes = {variant.name: variant for variant in change.variants} if change else {}
    sections = []
    for variant in summary.variants:
        values = list(_list_baseline_values(variant))
        if variant.name in changes:
            values.insert(0, LabeledValue("Change", format_variant_change(changes[variant.name])))
        sections.append(DocumentSection(variant.name, values))
    sections.append(DocumentSection(None, [LabeledTable("Runs", ("run", "commit"), runs)]))
    title = f"{summary.suite}, in {summary.path}"
    summary_lines = [f"Accepted drop. {drop}" for drop in change.drops] if change else []
    if summary.addition_path:
        summary_lines.append(f"The added cases are in a new file. Commit it: git add {summary.addition_path}")
    return terminal.render_document(
        TextDocument(verdict="baseline", title=title, summary_lines=summary_lines, sections=sections), None
    )


def _list_baseline_values(variant: BaselineVariant) -> Iterator[LabeledValue]:
    range_prefix = f"{variant.fewest_trials:,} to " if variant.fewest_trials < variant.most_trials else ""
    yield LabeledValue(
        "Cases", f"{variant.cases:,}, with {range_prefix}{format_count(variant.most_trials, 'trial')} each"
    )
    yield LabeledValue("Pass rate", format_percent(variant.pass_rate.estimate))
    if variant.unstable:
        yield LabeledValue("Unstable", format_name_list(variant.unstable, 8))
    if variant.never_passed:
        yield LabeledValue("Failing", format_name_list(variant.never_passed, 8))
    if variant.pass_rate.estimate == 0:
        yield LabeledValue(
            "Tolerance", "none: no trial passed, so a gate on the pass rate cannot detect a drop"
        )
    else:
        yield LabeledValue(
            "Tolerance",
            f"{format_points(variant.tolerance)} points, the default gate's minimum detectable drop",
        )
    if variant.run_noise:
        excess = f"about {format_points(variant.run_noise)} points more than their trials explain"
        yield LabeledValue("Run noise", f"its runs differ by {excess}, and the gate allows for that")


def render_forecast(forecast: Forecast, width: int | None = None) -> str:
    has_multiple_variants, is_paired = len(forecast.variants) > 1, forecast.git_commit is not None
    sections = [
        DocumentSection(
            variant.name if has_multiple_variants else None, list(_build_forecast_parts(variant, is_paired))
        )
        for variant in forecast.variants
    ]
    simulation_note = (
        f"The table comes from up to {forecast.replicates:,} simulated builds, so it is approximate. "
    )
    if is_paired:
        simulation_note += (
            "Calls are for base and head together, for a change with no effect and with no replay. "
            "Each run reports the minimum detectable drop for the noise that it observed."
        )
    else:
        simulation_note += "More repeats need a baseline with as many trials, which is recorded once."
    document = TextDocument(
        verdict="plan",
        title=f"from {forecast.source}",
        summary_lines=[],
        sections=sections,
        notes=[simulation_note],
    )
    return terminal.render_document(document, width)


def _build_forecast_parts(forecast: VariantForecast, is_paired: bool) -> Iterator[SectionPart]:
    yield LabeledValue(
        "Suite", f"{format_count(forecast.cases, 'case')}, pass rate {format_percent(forecast.pass_rate)}"
    )
    if forecast.assumed:
        yield LabeledValue(
            "Noise",
            "unknown, so the worst case is assumed. A real suite detects smaller drops with fewer calls. "
            "To measure it: errorbar run --repeat 5",
        )
    if forecast.pass_rate == 0:
        yield LabeledValue("Detects", "no drop: a pass rate of 0% cannot fall")
        return
    yield LabeledValue(
        "Detects",
        f"The minimum detectable drop is {format_detectable_drop(forecast.visible_drop, forecast.power)}.",
    )
    yield LabeledValue("Cost", _describe_expected_cost(forecast.budgets[0]))
    if forecast.replayable_cases:
        yield LabeledValue(
            "Replay",
            f"the history has responses for {format_count(forecast.replayable_cases, 'case')}, "
            "which cost nothing if the change leaves their requests the same",
        )
    delta = f"{forecast.delta * 100:.3g}"
    if round(forecast.visible_drop, 3) > forecast.delta:
        yield LabeledValue(
            "Target",
            f"To detect {delta} points, run {format_count(forecast.repeats_needed, 'repeat')} on each side, "
            f"or {format_count(forecast.cases_needed, 'case')} with "
            f"{format_count(forecast.at_repeats, 'repeat')}.",
        )
    yield LabeledValue(
        "Precision",
        f"Twice the cases narrow the pass rate's confidence interval by {forecast.narrowing_by_cases:.0%}, "
        f"and twice the repeats by {forecast.narrowing_by_repeats:.0%}. A gate gains equally from either.",
    )
    if forecast.visible_drop_without_noisiest is not None:
        rows = [
            (case.id, f"{case.passed}/{case.trials}", f"{case.share:.0%} of the noise")
            for case in forecast.noisiest
        ]
        yield LabeledTable("Noisiest", ("case", "passed", "share"), rows)
        if (reduced_drop := forecast.visible_drop_without_noisiest) < forecast.visible_drop:
            size = format_points(reduced_drop)
            yield LabeledValue("", f"If these were deterministic, the gate would detect {size} points.")
    columns = (
        "",
        "repeats",
        "history" if is_paired else "baseline",
        "calls",
        "detectable drop",
        f"detects {delta} points",
        "detects a broken case",
        "false positives",
        "inconclusive",
    )
    yield LabeledTable(
        "Budgets",
        columns,
        [_build_budget_row(budget, forecast.cases) for budget in forecast.budgets],
        show_header=True,
    )


def _describe_expected_cost(budget: SimulatedBudget) -> str:
    cost = "" if budget.cost_usd is None else f" ({format_dollars(budget.cost_usd)})"
    return f"{budget.calls:,.0f} calls{cost} per build on average; 90th percentile {budget.calls_p90:,.0f}"


def _build_budget_row(budget: SimulatedBudget, case_count: int) -> tuple[str, ...]:
    rates = (budget.catches_delta, budget.catches_broken_case, budget.false_alarms, budget.inconclusive)
    return (
        budget.name,
        str(budget.repeat or "adaptive"),
        f"{budget.baseline_trials} per case",
        f"{budget.calls:,.0f} ({budget.calls / case_count:.1f} per case)",
        f"{format_points(budget.visible_drop)} points",
        *("-" if rate is None else f"{rate:.0%}" for rate in rates),
    )


def render_splits(summary: SplitsSummary) -> str:
    title = f"{summary.suite}, " + (f"frozen in {summary.ledger}" if summary.ledger else "not frozen yet")
    sections = [DocumentSection(None, list(_list_split_values(summary)))]
    return terminal.render_document(
        TextDocument(verdict="splits", title=title, summary_lines=[], sections=sections), None
    )


def _list_split_values(summary: SplitsSummary) -> Iterator[LabeledValue]:
    for split in summary.splits:
        clusters = f" in {format_count(split.clusters, 'cluster')}" if split.clusters < split.cases else ""
        yield LabeledValue(
            split.name.capitalize(), f"{format_count(split.cases, 'case')}{clusters}, {split.seen:,} seen"
        )
    if any(split.name == HOLDOUT for split in summary.splits):
        unspent = "has had its one candidate" if summary.candidates else "is open to one candidate"
        yield LabeledValue("State", f"the holdout {'is spent' if summary.spent else unspent}")
    for label, systems in (("Incumbent", summary.incumbents), ("Candidate", summary.candidates)):
        for system in systems:
            yield LabeledValue(label, f"{system.variant}, first in the run {system.run}")
    if summary.exposed:
        yield LabeledValue("Exposed", f"{format_name_list(summary.exposed, 8)} ran outside the holdout")
    if summary.changes:
        yield LabeledValue("Changed", format_name_list(summary.changes, 8))


def render_runs(runs: Sequence[RunListing]) -> str:
    if not runs:
        return "No runs yet.\n"
    rows = [
        ("run", "verdict", "suite", "variants", "cases", "pass rate", "passed", "failed", "errored", "commit")
    ]
    for run in runs:
        counts = ("" if number is None else f"{number:,}" for number in (run.passed, run.failed, run.errored))
        names = format_single_line(run.suite), format_single_line(format_name_list(run.variants, 2))
        cases = f"{run.cases:,}" + (" (filtered)" if run.filtered else "")
        rate = "" if run.pass_rate is None else format_percent(run.pass_rate)
        commit = (run.origin.commit or "")[:7]
        rows.append((run.id, run.verdict or "partial", *names, cases, rate, *counts, commit))  # type: ignore[arg-type]
    return "\n".join(align_columns(rows)) + "\n"


def render_cases(report: Report) -> str:
    rows = [("case", "variant", "passed", "errored", "reason")]
    for variant in report.variants:
        for case in variant.per_case:
            pass_count = f"{case.passed}/{case.passed + case.failed}"
            reason = format_single_line(case.error or case.reason or "", 140)
            rows.append(
                (
                    format_single_line(case.id),
                    format_single_line(variant.name),
                    pass_count,
                    str(case.errored or ""),
                    reason,
                )
            )
    return "\n".join(align_columns(rows)) + "\n"


def render_workload(workload: Workload) -> str:
    calls = format_count(workload.provider_calls, "provider call")
    if workload.replayed:
        calls += f" ({workload.replayed:,} more are in the cache)"
    if workload.may_call_tools:
        calls += ", and more for each round of tool calls"
    if workload.judge_calls_at_most:
        calls += f" and up to {format_count(workload.judge_calls_at_most, 'judge call')}"
    estimate = workload.estimated_cost_usd
    cost = "" if estimate is None else f" Estimated cost: {format_dollars(estimate)}."
    adaptive_note = (
        ", then as many more as the gate needs (see 'errorbar plan')" if workload.may_add_trials else ""
    )
    variants = (
        f"{format_count(len(workload.variants), 'variant')} "
        f"({format_single_line(format_name_list(workload.variants, 6))})"
    )
    return (
        f"{format_single_line(workload.suite)} is valid: {format_count(workload.cases, 'case')}, {variants}, "
        f"{format_count(workload.trials, 'trial')}.\nA run would make {calls}{adaptive_note}.{cost}\n"
    )
