"""Build a report's document: the verdict or ranking first, then the evidence and optional details."""

import shlex
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from errorbar.analysis.formatting import format_count
from errorbar.records.report import Report
from errorbar.records.run import TRACES_TOOL
from errorbar.reports.comparison_sections import (
    build_comparison_parts,
    build_conclusion_parts,
    build_provenance_parts,
)
from errorbar.reports.document import DocumentSection, ScoreFormatter, TextDocument
from errorbar.reports.git_sections import build_git_parts
from errorbar.reports.ranking_sections import (
    build_overview_parts,
    build_ranking_parts,
    format_ranking_summary,
)
from errorbar.reports.variant_sections import build_variant_parts

# Above this variant count, even `--details` has only the ranking. `SOURCE#NAME` selects one variant.
_MAX_DETAILED_VARIANTS = 6
_MAX_REASONS = 8
_UNGATED_FAILURE_TEXT = (
    "Some answers failed their checks, so 'errorbar run' exits 1. --min-pass-rate allows for such failures."
)


def build_report_document(report: Report) -> TextDocument:
    title = report.suite
    if len(report.variants) == 1 and report.variants[0].name != report.suite:
        title += f" · {report.variants[0].name}"
    reasons = report.summary.split("\n")
    summary_lines = reasons[:_MAX_REASONS]
    if len(reasons) > _MAX_REASONS:
        summary_lines.append(f"And {len(reasons) - _MAX_REASONS} more.")
    # Without a gate, imported results and baseline recordings exit 0, so a FAIL heading would mislead.
    is_gated = report.baseline or report.gate.min_pass_rate is not None or report.gate.strict
    heading = "results" if report.imported else "recorded" if report.run.recording else None
    if heading is None and _is_plain_ranking(report):
        heading = "ranking"
    neutral_heading = not is_gated and report.verdict in ("pass", "fail") and heading
    if report.ranking and neutral_heading:
        summary_lines = [format_ranking_summary(report.ranking, ScoreFormatter(report.imported))]
        if neutral_heading == "ranking" and report.verdict == "fail":
            summary_lines.append(_UNGATED_FAILURE_TEXT)
    summary_lines += [report.advice] if report.advice and not neutral_heading else []
    if report.verdict == "inconclusive" and report.exit_code == 0:
        summary_lines.append("Inconclusive is allowed here, so this does not block.")
    confirm_commands = [
        comparison.receipt.command
        for comparison in report.comparisons
        if comparison.receipt and comparison.receipt.command
    ]
    if report.baseline:
        title += f" against {_format_base_name(report)}"
    if not_compared := max((comparison.not_compared for comparison in report.comparisons), default=0):
        title += f", {format_count(not_compared, 'case')} not compared"
    return TextDocument(
        verdict=neutral_heading or report.verdict,
        title=title,
        summary_lines=summary_lines,
        sections=list(_build_sections(report)),
        notes=_build_notes(report),
        confirm_command=confirm_commands[0] if confirm_commands else None,
        show_command=_build_show_command(report),
        link=report.link,
    )


def _is_plain_ranking(report: Report) -> bool:
    """Return whether `report` ranks variants, and no requirement on a case or a resource limit failed."""
    cases = (case for variant in report.variants for case in variant.per_case)
    has_unmet_requirement = any(case.must_pass and not case.tolerated for case in cases)
    return report.ranking is not None and not report.resources and not has_unmet_requirement


def build_ranking_document(report: Report) -> TextDocument:
    assert report.ranking is not None
    section = DocumentSection(
        None, list(build_ranking_parts(report.ranking, ScoreFormatter(report.imported)))
    )
    summary_lines = [
        format_ranking_summary(report.ranking, ScoreFormatter(report.imported)),
        *(report.summary.split("\n")[:_MAX_REASONS] if report.verdict == "error" else []),
    ]
    return TextDocument(
        verdict="ranking",
        title=report.suite,
        summary_lines=summary_lines,
        sections=[section],
        notes=_build_notes(report),
    )


def _format_base_name(report: Report) -> str:
    """Return the baseline's display name, with the system's name if an imported file may hold several."""
    match report.comparisons:
        case [only] if report.imported and only.base != only.head and only.base not in str(report.baseline):
            return f"{only.base} in {report.baseline}"
    return str(report.baseline)


def _build_sections(report: Report) -> Iterator[DocumentSection]:
    units, has_multiple_variants = ScoreFormatter(report.imported), len(report.variants) > 1
    comparisons_by_head = {comparison.head: comparison for comparison in report.comparisons}
    if report.ranking:
        yield DocumentSection(
            None, [*build_ranking_parts(report.ranking, units), *build_overview_parts(report, units)]
        )
        if len(report.variants) > _MAX_DETAILED_VARIANTS:
            return
    for variant in report.variants:
        title = variant.name if has_multiple_variants else None
        if (comparison := comparisons_by_head.get(variant.name)) is None:
            yield DocumentSection(
                title,
                list(build_variant_parts(variant, units, compared=False, adaptive=False)),
                is_collapsed=report.ranking is not None,
            )
            continue
        parts = list(build_comparison_parts(comparison, units))
        parts += build_git_parts(report, comparison)
        if comparison.receipt:
            parts += build_conclusion_parts(comparison.receipt, comparison.sampling != "fixed")
        variant_parts = build_variant_parts(
            variant, units, compared=True, adaptive=comparison.sampling == "adaptive"
        )
        # Against git, the cost of both sides takes the place of the head's.
        parts += (
            replace(part, is_detail=True) if report.git and part.kind == "cost" else part
            for part in variant_parts
        )
        yield DocumentSection(
            title and f"{title}: {comparison.verdict}", [part for part in parts if not part.is_detail]
        )
        yield DocumentSection("Details", [part for part in parts if part.is_detail], is_collapsed=True)
        if comparison.receipt:
            yield DocumentSection(
                "Provenance", list(build_provenance_parts(comparison.receipt)), is_collapsed=True
            )


def _build_notes(report: Report) -> list[str]:
    units = ScoreFormatter(report.imported)
    scale = (
        f"Scores run from {units.worst:g} (worst) to {units.best:g}. A point is a hundredth of that range."
    )
    return [scale, *report.notes] if units.scored else report.notes


def _build_show_command(report: Report) -> str | None:
    run = report.run
    if run.path is None or (report.imported and report.imported.tool != TRACES_TOOL):
        return None
    cases = [case for variant in report.variants for case in variant.per_case]
    dropped_ids = [drop.id for comparison in report.comparisons for drop in comparison.drops]
    errored_ids = [case.id for case in cases if case.errored]
    case_ids = errored_ids + dropped_ids if report.verdict == "error" else dropped_ids + errored_ids
    failure_counts = Counter[str]()
    for case in cases:
        failure_counts[case.id] += case.failed
    case_ids += [case_id for case_id, count in failure_counts.most_common(1) if count]
    if report.comparisons and report.verdict == "pass":
        case_ids = errored_ids
    source = run.id if run.path.startswith(".errorbar/") else run.path
    return shlex.join(["errorbar", "show", source, *case_ids[:1]])
