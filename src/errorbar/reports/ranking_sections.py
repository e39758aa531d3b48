"""The parts of a report that rank its variants."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import isclose

from errorbar.analysis.formatting import (
    format_cost_per_thousand,
    format_count,
    format_dollars,
    format_name_list,
    format_threshold,
)
from errorbar.records.report import CaseReport, RankedSystem, Ranking, Report, TagRanking
from errorbar.reports.document import LabeledTable, LabeledValue, ScoreFormatter, SectionPart

_MAX_RANKING_ROWS = 100
_MAX_OVERVIEW_ROWS = 3
_MAX_TAG_ROWS = 5
_MAX_NAMES = 6


def format_ranking_summary(ranking: Ranking, units: ScoreFormatter) -> str:
    best, *others = ranking.systems
    leaders = [system.name for system in ranking.systems if system.rank == best.rank]
    similar = [system.name for system in others if system.tied_with_best and system.rank != best.rank]
    if len(leaders) > 1:
        summary = f"{len(leaders):,} systems are tied for first: {format_name_list(leaders, _MAX_NAMES)}."
        if similar:
            summary += f" They are not significantly better than {format_name_list(similar, _MAX_NAMES)}."
    elif similar:
        summary = (
            f"{best.name} ranks first ({units.format_value(best.quality.estimate)}), "
            f"but is not significantly better than {format_name_list(similar, _MAX_NAMES)}."
        )
    else:
        summary = f"{best.name} is significantly better than every other system."
    cluster_tie_count = sum(bool(system.tied_on_new_clusters) for system in others)
    if cluster_tie_count > sum(system.tied_with_best for system in others):
        summary += (
            f" On new clusters, {best.name} is not significantly better than "
            f"{format_count(cluster_tie_count, 'system')}."
        )
    if len({system.cases for system in ranking.systems}) > 1:
        summary += " The systems have different cases, so each pair is compared on those that it shares."
    return summary


def build_ranking_parts(ranking: Ranking, units: ScoreFormatter) -> Iterator[SectionPart]:
    quality = units.label.lower() if ranking.reducer == "mean" else ranking.reducer
    columns: dict[str, Callable[[RankedSystem], str]] = {
        "rank": lambda system: str(system.rank),
        "rank range": lambda system: "–".join(map(str, dict.fromkeys([system.best_rank, system.worst_rank]))),
        "system": lambda system: f"{system.name} *" if system.tied_with_best else system.name,
        quality: lambda system: units.format_value(system.quality.estimate),
        "95% CI": lambda system: units.format_bounds(system.quality),
        "on new clusters": lambda system: (
            units.format_bounds(system.on_new_clusters) if system.on_new_clusters else ""
        ),
        "ungraded": lambda system: f"{system.errored:,}" if system.errored else "",
        "cost": lambda system: (
            "" if system.cost_usd_per_trial is None else format_cost_per_thousand(system.cost_usd_per_trial)
        ),
        "tokens": lambda system: _format_optional(system.tokens_per_trial, "{:,.0f}"),
        "latency": lambda system: _format_optional(system.median_latency_ms, "{:,.0f} ms"),
    }
    if len({system.cases for system in ranking.systems}) > 1:
        columns["cases"] = lambda system: f"{system.cases:,}"
    non_empty_columns = {
        name: cells for name, cell in columns.items() if any(cells := list(map(cell, ranking.systems)))
    }
    yield LabeledTable(
        "Ranking",
        tuple(non_empty_columns),
        list(zip(*non_empty_columns.values(), strict=True)),
        max_rows=_MAX_RANKING_ROWS,
        show_header=True,
        is_expanded=True,
    )
    legend = "* is not significantly worse than the best."
    if "cost" in non_empty_columns:
        legend += " Cost is per 1,000 trials."
    yield LabeledValue("Legend", legend)
    test = f"{ranking.design} design; {ranking.method} at {format_threshold(ranking.alpha)}"
    yield LabeledValue(
        "Method",
        f"{sum(pair.significant for pair in ranking.pairs):,} of {format_count(len(ranking.pairs), 'pair')} "
        f"differ significantly ({test}). A difference counts here only if it would hold on new cases. "
        "A comparison of two systems tests only these cases, so it can be significant where this is not.",
    )
    if len(ranking.by_tag) > 1:
        rows = [_build_tag_row(tag, tag_ranking) for tag, tag_ranking in ranking.by_tag.items()]
        columns_by_tag = ("tag", "cases", "highest", "significantly worse")
        yield LabeledTable("By tag", columns_by_tag, rows, max_rows=_MAX_TAG_ROWS, show_header=True)


def _build_tag_row(tag: str, ranking: TagRanking) -> tuple[str, ...]:
    highest = max(ranking.quality.values())
    leaders = [name for name, quality in ranking.quality.items() if isclose(quality, highest)]
    return (
        tag,
        f"{ranking.cases:,}",
        format_name_list(leaders),
        format_name_list(ranking.below_best) or "none",
    )


def build_overview_parts(report: Report, units: ScoreFormatter) -> Iterator[SectionPart]:
    """Yield the errors, the cases that fail most often and the cost, over all variants of `report`."""
    results_by_id = defaultdict[str, list[CaseReport]](list)
    for variant in report.variants:
        for case in variant.per_case:
            results_by_id[case.id].append(case)
    errors = [
        (variant.name, format_count(variant.errored, "trial"), cause)
        for variant in report.variants
        if (cause := next((case.error for case in variant.per_case if case.error), None))
    ]
    if errors:
        yield LabeledTable("Errors", ("system", "count", "first cause"), errors, is_expanded=True)
    failing = [results for results in results_by_id.values() if any(case.failed for case in results)]
    if failing and not units.scored:
        failing.sort(key=lambda results: -sum(case.failed for case in results))
        yield LabeledTable(
            "Most failed",
            ("case", "failed trials", "reason"),
            list(map(_build_failing_row, failing[:_MAX_OVERVIEW_ROWS])),
            max_rows=_MAX_OVERVIEW_ROWS,
            total_rows=len(failing),
        )
    usages = [usage for variant in report.variants for usage in (variant.provider, variant.judge)]
    if call_count := sum(usage.calls for usage in usages):
        costs = [usage.cost_usd for usage in usages if usage.calls]
        cost = sum(filter(None, costs))
        qualifier = "at least " if None in costs else ""
        cost_text = f", {qualifier}{format_dollars(cost)}" if cost else ""
        yield LabeledValue("Spent", format_count(call_count, "call") + cost_text)


def _build_failing_row(results: list[CaseReport]) -> tuple[str, ...]:
    passed, failed = sum(case.passed for case in results), sum(case.failed for case in results)
    reason = next((case.reason for case in results if case.reason), "")
    return results[0].id, f"{failed} of {passed + failed}", reason


def _format_optional(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)
