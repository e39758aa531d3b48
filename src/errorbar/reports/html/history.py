"""Render the History page, which plots each variant's pass rate by run."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from errorbar.records.listings import HistoryPoint, HistoryScope, SuiteHistory, VariantSeries
from errorbar.reports.document import ScoreFormatter
from errorbar.reports.html.links import SiteLayout
from errorbar.reports.html.rendering import render_html_document, render_html_template

_UNITS = ScoreFormatter()
_AXIS_MINIMUMS = (0.8, 0.6, 0.2, 0.0)


class _HistoryChartPoint(Struct, frozen=True):
    record: HistoryPoint
    timestamp: str
    value: str
    bounds: str
    x: float
    y: float
    low: float
    high: float
    change_x: float | None


class _HistoryChart(Struct, frozen=True):
    series: VariantSeries
    points: list[_HistoryChartPoint]
    segments: list[list[_HistoryChartPoint]]
    """Groups of points joined by a line: runs with no caveats, and the same cases and settings."""
    ticks: list[tuple[int, str]]


def render_history_page(
    history: SuiteHistory | None, scopes: Mapping[HistoryScope, int], layout: SiteLayout
) -> str:
    choices = [
        (scope.suite, scope.branch, layout.build_history_url(scope), runs) for scope, runs in scopes.items()
    ]
    charts, dates = [], []
    if history and history.series:
        records = sorted(
            (record for series in history.series for record in series.steps), key=lambda record: record.run
        )
        axis_minimum = next(
            axis_minimum
            for axis_minimum in _AXIS_MINIMUMS
            if axis_minimum <= min(record.rate.low for record in records)
        )
        charts = [_build_chart(series, history.runs, axis_minimum) for series in history.series]
        dates = [_format_start_time(records[0]), _format_start_time(records[-1])]
    suite, branch = history.scope if history else ("", "")
    page = render_html_template(
        "history",
        layout=layout,
        history=history,
        suite=suite,
        branch=branch,
        choices=choices,
        charts=charts,
        dates=dates,
    )
    title = f"History · {suite}" if history else "History"
    tab = layout.build_history_url(history.scope if history else None)
    return render_html_document(
        title, {"history": page}, [("History", tab)], current="History", layout=layout
    )


def _build_chart(series: VariantSeries, runs: Sequence[str], axis_minimum: float) -> _HistoryChart:
    def scale_rate(rate: float) -> float:
        return round(100 * (1 - rate) / (1 - axis_minimum), 2)

    width, points = 100 / len(runs), list[_HistoryChartPoint]()
    segments: list[list[_HistoryChartPoint]] = []
    for record in series.steps:
        start, changed = width * runs.index(record.run), bool(record.case_changes or record.setting_changes)
        point = _HistoryChartPoint(
            record,
            _format_start_time(record),
            _UNITS.format_value(record.rate.estimate),
            _UNITS.format_bounds(record.rate),
            round(start + width / 2, 2),
            scale_rate(record.rate.estimate or 0),
            scale_rate(record.rate.low),
            scale_rate(record.rate.high),
            round(start, 2) if changed else None,
        )
        if not points or changed or record.caveats or segments[-1][-1].record.caveats:
            segments.append([])
        segments[-1].append(point)
        points.append(point)
    ticks = [(y, f"{100 - y * (1 - axis_minimum):.0f}%") for y in range(0, 101, 25)]
    return _HistoryChart(series, points, segments, ticks)


def _format_start_time(record: HistoryPoint) -> str:
    return record.started[:16].replace("T", " ")
