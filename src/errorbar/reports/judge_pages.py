"""Render a judge's stability or calibration report."""

import shlex
from collections.abc import Iterator

from errorbar.analysis.formatting import format_count, format_percent
from errorbar.records.calibration import CalibrationReport, ErrorRate, PositionBias
from errorbar.records.estimates import Estimate
from errorbar.records.report import StabilityReport
from errorbar.reports import markdown, terminal
from errorbar.reports.document import (
    MAX_ROWS,
    DocumentSection,
    LabeledTable,
    LabeledValue,
    ScoreFormatter,
    TextDocument,
)
from errorbar.reports.variant_sections import build_stability_parts


def render_judge_report(
    report: StabilityReport | CalibrationReport, output_format: str, width: int | None = None
) -> str:
    """Render `report` in `output_format`, which is `table` or `md`."""
    document = (
        _build_calibration_document(report)
        if isinstance(report, CalibrationReport)
        else _build_stability_document(report)
    )
    return (
        markdown.render_document(document)
        if output_format == "md"
        else terminal.render_document(document, width)
    )


def _build_stability_document(report: StabilityReport) -> TextDocument:
    has_multiple_variants = len(report.variants) > 1
    unstable_ids = [case.id for variant in report.variants for case in variant.unstable]
    show_arguments = ["errorbar", "show", report.run or "", *unstable_ids[:1]]
    return TextDocument(
        verdict=report.verdict or "stability",
        title=f"{report.suite}, answers from {report.answers_from}",
        summary_lines=[report.summary],
        sections=[
            DocumentSection(
                variant.name if has_multiple_variants else None, [*build_stability_parts(variant)]
            )
            for variant in report.variants
        ],
        notes=report.notes,
        show_command=shlex.join(show_arguments) if unstable_ids or report.verdict else None,
    )


def _build_calibration_document(calibration: CalibrationReport) -> TextDocument:
    return TextDocument(
        verdict=calibration.verdict or "calibration",
        title=f"{calibration.judge or 'the judge'} against {calibration.source}",
        summary_lines=[calibration.summary],
        sections=[
            DocumentSection(
                None,
                [
                    *_build_metric_parts(calibration),
                    *_build_bias_parts(calibration),
                    *_build_calibration_tables(calibration),
                ],
            )
        ],
        notes=calibration.notes,
    )


def _format_rate(estimate: Estimate) -> str:
    return f"{format_percent(estimate.estimate)} (95% CI {ScoreFormatter().format_bounds(estimate)})"


def _format_coefficient(estimate: Estimate) -> str:
    if estimate.estimate is None:
        return "unknown"
    return f"{estimate.estimate:.2f} (95% CI {estimate.low:.2f} to {estimate.high:.2f})".replace("-", "−")


def _build_metric_parts(calibration: CalibrationReport) -> Iterator[LabeledValue]:
    for corrected in calibration.corrected:
        name = f"{corrected.variant}: " if len(calibration.corrected) > 1 else ""
        yield LabeledValue(
            "Pass rate",
            f"{name}{_format_rate(corrected.pass_rate)}, "
            "corrected for the judge's errors from "
            f"{format_count(corrected.labels, 'label')}; "
            f"{format_percent(corrected.as_judged.estimate)} as judged",
        )
    if calibration.agreed is not None:
        yield LabeledValue("Agreement", _format_rate(calibration.agreement))
        yield LabeledValue(
            "Kappa", f"{_format_coefficient(calibration.kappa)}, where 0 is chance and 1 is perfect"
        )
    if calibration.pearson and calibration.spearman:
        yield LabeledValue(
            "Correlation",
            f"Spearman {_format_coefficient(calibration.spearman)}, "
            f"Pearson {_format_coefficient(calibration.pearson)}",
        )
    if calibration.false_pass_rate and calibration.false_fail_rate:
        yield LabeledValue("False pass", _format_error_rate(calibration.false_pass_rate, "passed", "fail"))
        yield LabeledValue("False fail", _format_error_rate(calibration.false_fail_rate, "failed", "pass"))
    rows = f"{calibration.rows:,} labelled"
    if calibration.cases < calibration.rows:
        rows += f", in {format_count(calibration.cases, 'case')}"
    if calibration.unlabelled:
        rows += f"; {calibration.unlabelled:,} more have no human label"
    yield LabeledValue("Rows", rows)
    if calibration.ungraded:
        text = f"{format_count(calibration.ungraded, 'row')}, left out of the correlations"
        if calibration.agreed is not None:
            text = (
                f"{format_count(calibration.ungraded, 'row')}. A missing verdict counts as a disagreement; "
                f"without those, agreement is {_format_rate(calibration.agreement_when_graded)}"
            )
        yield LabeledValue("No verdict", text)


def _format_error_rate(rate: ErrorRate, judge_verb: str, human_label: str) -> str:
    if not rate.of:
        return f"unknown: no graded answer is labelled {human_label}"
    return (
        f"{_format_rate(rate)}: it {judge_verb} {rate.errors:,} of "
        f"{format_count(rate.of, 'answer')} labelled {human_label}"
    )


def _build_bias_parts(calibration: CalibrationReport) -> Iterator[LabeledValue]:
    if length := calibration.length_bias:
        bias_text = f"it favours {length.favours} answers" if length.favours else "no significant bias"
        yield LabeledValue(
            "Length",
            f"{bias_text}: for answers labelled alike, the correlation is {_format_coefficient(length)}",
        )
    if position := calibration.position_bias:
        yield LabeledValue("Position", _format_position_bias(position))
        yield LabeledValue(
            "Swapped", f"agreement in the other order is {_format_rate(position.agreement_swapped)}"
        )


def _format_position_bias(bias: PositionBias) -> str:
    bias_text = f"it favours the answer shown {bias.favours}" if bias.favours else "no significant bias"
    consistency = (
        f"{bias.consistent:,} of {format_count(bias.pairs, 'pair')} got the same verdict in both orders"
    )
    if bias.consistent < bias.pairs:
        return f"{bias_text}: {consistency}; of the rest, {_format_rate(bias.toward_first)} went to the first"
    return f"{bias_text}: {consistency}"


def _build_calibration_tables(calibration: CalibrationReport) -> Iterator[LabeledTable]:
    if (
        calibration.confusion
        and len(judge_labels := list(next(iter(calibration.confusion.values())))) <= MAX_ROWS
    ):
        counts = [(human, *(f"{n:,}" for n in row.values())) for human, row in calibration.confusion.items()]
        yield LabeledTable("Confusion", ("human ↓ judge →", *judge_labels), counts, show_header=True)
    if calibration.humans:
        columns = ("raters", "agreement", "kappa", *(["Spearman"] if calibration.scale == "graded" else []))
        pairs = [
            (
                f"{pair.first}, {pair.second}",
                format_percent(pair.agreement.estimate),
                *map(_format_coefficient, filter(None, [pair.kappa, pair.spearman])),
            )
            for pair in calibration.humans
        ]
        yield LabeledTable("Humans", columns, pairs, show_header=True)
    if calibration.disagreements:
        disagreement_rows = [
            (disagreement.id, disagreement.human, disagreement.judge, disagreement.reason)
            for disagreement in calibration.disagreements
        ]
        yield LabeledTable(
            "Disagrees", ("row", "human", "judge", ""), disagreement_rows, max_rows=5, show_header=True
        )
