"""Build a page's overview and charts. Coordinates are percentages, so a chart scales to any width."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis.formatting import format_signed_points
from errorbar.records.estimates import Estimate
from errorbar.records.report import PassKEstimate, Report, VariantReport
from errorbar.reports.document import MAX_ROWS, LabeledTable, LabeledValue, ScoreFormatter
from errorbar.reports.variant_sections import build_variant_parts, is_mostly_graded

_BIN_COUNT = 10
_AXIS_LIMITS = (0.01, 0.02, 0.04, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0)


class IntervalPlotRow(Struct, frozen=True):
    label: str
    value: str
    bounds: str
    x: float | None
    low: float
    high: float
    css_class: str = ""


class IntervalPlot(Struct, frozen=True):
    """A horizontal plot of estimates with their confidence intervals."""

    rows: list[IntervalPlotRow]
    ticks: list[tuple[float, str]]
    reference_x: float | None = None
    """The x coordinate of the vertical reference line."""


class CurvePoint(Struct, frozen=True):
    k: str
    x: float
    y: float
    low: float
    high: float
    independent_y: float | None
    text: str


class PassAtKCurve(Struct, frozen=True):
    """A line chart of pass@k or pass^k against k."""

    name: str
    caption: str
    points: list[CurvePoint]


class ScoreHistogram(Struct, frozen=True):
    name: str
    bars: list[tuple[int, float]]
    """Each bin's count and height."""
    axis_labels: tuple[str, str]


def build_rate_plot(
    rows: Iterable[tuple[str, Estimate, str]], units: ScoreFormatter, reference_rate: float | None = None
) -> IntervalPlot:
    """Plot rates from 0 to 1. Each item of `rows` is a label, an estimate and a CSS class."""
    plot_rows = [
        IntervalPlotRow(
            label,
            units.format_value(estimate.estimate),
            units.format_bounds(estimate),
            *_scale_estimate(estimate, 0, 1),
            css_class,
        )
        for label, estimate, css_class in rows
    ]
    ticks = [
        (100.0 * fraction, units.format_value(fraction).replace(".0%", "%"))
        for fraction in (0, 0.25, 0.5, 0.75, 1)
    ]
    return IntervalPlot(
        plot_rows, ticks, None if reference_rate is None else _scale_to_percent(reference_rate, 0, 1)
    )


def build_difference_plot(rows: Sequence[tuple[str, Estimate]]) -> IntervalPlot:
    max_magnitude = max(max(abs(delta.low), abs(delta.high)) for _, delta in rows)
    axis_limit = next((axis_limit for axis_limit in _AXIS_LIMITS if axis_limit >= max_magnitude), 1.0)
    plot_rows = [
        IntervalPlotRow(
            label,
            f"{format_signed_points(delta.estimate or 0)} points",
            f"{format_signed_points(delta.low)} to {format_signed_points(delta.high)}",
            *_scale_estimate(delta, -axis_limit, axis_limit),
            "bad" if delta.high < 0 else "good" if delta.low > 0 else "",
        )
        for label, delta in rows
    ]
    return IntervalPlot(
        plot_rows,
        [(0.0, f"−{axis_limit * 100:g} worse"), (50.0, "0"), (100.0, f"better +{axis_limit * 100:g}")],
        50.0,
    )


def build_curve(name: str, by_k: Mapping[str, PassKEstimate], units: ScoreFormatter) -> PassAtKCurve | None:
    known = {k: rate for k, rate in by_k.items() if rate.estimate is not None}
    if len(known) < 2:
        return None
    points = [
        CurvePoint(
            k,
            _scale_to_percent(index, -0.3, len(known) - 0.7),
            _scale_to_percent(rate.estimate or 0, 1, 0),
            _scale_to_percent(rate.low, 1, 0),
            _scale_to_percent(rate.high, 1, 0),
            independent_y=None
            if rate.if_independent is None
            else _scale_to_percent(rate.if_independent, 1, 0),
            text=f"{name}{k}: {units.format_value(rate.estimate)} ({units.format_bounds(rate)})",
        )
        for index, (k, rate) in enumerate(known.items())
    ]
    return PassAtKCurve(f"{name}k", f"{points[-1].text}, {known[points[-1].k].meaning}", points)


def build_histogram(
    name: str, scores: Iterable[float | None], units: ScoreFormatter
) -> ScoreHistogram | None:
    """Bin `scores`. Return `None` if every score is 0 or 1, because the pass rate then describes them."""
    known = [score for score in scores if score is not None]
    if {*known} <= {0, 1}:
        return None
    counts = [0] * _BIN_COUNT
    for score in known:
        counts[min(max(int(score * _BIN_COUNT + 1e-9), 0), _BIN_COUNT - 1)] += 1
    bars = [(number, round(max(100 * number / max(counts), 2.0), 1)) for number in counts]
    return ScoreHistogram(
        name, bars, (units.format_value(0).replace(".0%", "%"), units.format_value(1).replace(".0%", "%"))
    )


def _scale_estimate(estimate: Estimate, start: float, end: float) -> tuple[float | None, float, float]:
    x = None if estimate.estimate is None else _scale_to_percent(estimate.estimate, start, end)
    return x, _scale_to_percent(estimate.low, start, end), _scale_to_percent(estimate.high, start, end)


def _scale_to_percent(value: float, start: float, end: float) -> float:
    return round(100.0 * min(max((value - start) / (end - start), 0), 1), 2)


_MERGE_ADVICE = {
    "pass": "Yes, the gate passed",
    "regression": "No, it got worse",
    "fail": "No, it misses a requirement",
    "error": "Not yet: results are missing",
    "inconclusive": "Not yet: the result is inconclusive",
}
_UNGATED_MERGE_ADVICE = {"pass": "Nothing here blocks it", "fail": "Look at the failures first"}
# The Run page displays these parts as charts or in the table of cases.
_CHARTED_KINDS = ("failing", "unstable", "repeats", "by_tag", "by_check")


class VariantPanel(Struct, frozen=True, kw_only=True):
    """The values, tables and charts that the Run page displays for one variant."""

    name: str
    labeled_values: list[LabeledValue]
    tables: list[LabeledTable]
    groups: list[tuple[str, IntervalPlot]]
    curves: list[PassAtKCurve]
    histograms: list[ScoreHistogram]


def is_gated(report: Report) -> bool:
    return report.baseline is not None or report.gate.min_pass_rate is not None


def get_merge_advice(report: Report) -> str:
    """Return the answer to the page's heading, "Should I merge?"."""
    if report.verdict == "pass" and report.run.filtered:
        return "Fine so far, on part of the suite"
    provenances = [pair.receipt for pair in report.comparisons if pair.receipt]
    if (
        report.verdict == "pass"
        and provenances
        and all(provenance.supports == "ship" for provenance in provenances)
    ):
        return "Yes, it is better, and that reproduced"
    if report.verdict == "inconclusive" and [provenance.reproduced for provenance in provenances] == [False]:
        return "Not as an improvement, which did not reproduce"
    if report.verdict == "pass" and any(pair.sampling == "fixed" for pair in report.comparisons):
        # A fixed sample can be too small to detect even a large drop.
        return _UNGATED_MERGE_ADVICE["pass"]
    return (_MERGE_ADVICE if is_gated(report) else _MERGE_ADVICE | _UNGATED_MERGE_ADVICE)[report.verdict]


def get_plotted_rate(variant: VariantReport) -> Estimate:
    return variant.pass_rate if is_mostly_graded(variant) else Estimate(None, 0, 1, "none")


def truncate_table(table: LabeledTable, max_rows: int | None = None) -> LabeledTable:
    """Return `table` with only its first `max_rows` rows, and the original count in `total_rows`."""
    total = table.total_rows or len(table.rows)
    return replace(table, rows=table.rows[: max_rows or table.max_rows], total_rows=total)


def build_panel(report: Report, variant: VariantReport, units: ScoreFormatter) -> VariantPanel:
    comparison = next((pair for pair in report.comparisons if pair.head == variant.name), None)
    adaptive = comparison is not None and comparison.sampling == "adaptive"
    parts = list(build_variant_parts(variant, units, comparison is not None, adaptive))
    labels: dict[str | None, str] = {part.kind: part.label for part in parts}
    groups = []
    for kind, groups_by_name, group_units in (
        ("by_tag", variant.by_tag, units),
        ("by_check", variant.by_check, ScoreFormatter()),
    ):
        if title := labels.get(kind):
            lowest = sorted(groups_by_name.items(), key=lambda item: item[1].pass_rate.estimate or 0)[
                :MAX_ROWS
            ]
            if len(groups_by_name) > MAX_ROWS:
                title += f": the lowest {MAX_ROWS} of {len(groups_by_name):,}"
            groups.append(
                (title, build_rate_plot(((name, item.pass_rate, "") for name, item in lowest), group_units))
            )
    curves = build_curve("pass@", variant.pass_at_k, units), build_curve("pass^", variant.pass_hat_k, units)
    histograms = [build_histogram("Cases by mean score", (c.score_mean for c in variant.per_case), units)]
    for name in list(variant.by_check)[:MAX_ROWS] if len(variant.by_check) > 1 else ():
        means = (case.checks[name].mean for case in variant.per_case if name in case.checks)
        histograms.append(build_histogram(f"Cases by score on {name}", means, ScoreFormatter()))
    # Omit a check's histogram if it duplicates the histogram of the overall score.
    distinct = histograms[:1] + [
        item for item in histograms[1:] if not (item and histograms[0] and item.bars == histograms[0].bars)
    ]
    return VariantPanel(
        name=variant.name,
        labeled_values=[part for part in parts if isinstance(part, LabeledValue)],
        tables=[
            truncate_table(part)
            for part in parts
            if isinstance(part, LabeledTable) and part.kind not in _CHARTED_KINDS
        ],
        groups=groups,
        curves=list(filter(None, curves)),
        histograms=list(filter(None, distinct)),
    )
