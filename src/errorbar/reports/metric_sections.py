"""The parts of a comparison report on tags, classes, named scores, cost, tokens and latency."""

from collections.abc import Iterator

from errorbar.analysis.formatting import format_count, format_name_list, format_percent
from errorbar.analysis.metric_findings import format_metric_change
from errorbar.records.comparison import Comparison
from errorbar.records.metric_comparison import LIMIT_SETTINGS, ClassComparison, MetricComparison
from errorbar.reports.document import LabeledTable, LabeledValue, SectionPart, format_p_value

_MAX_TAG_ROWS = 5
# A resource's ratio that is shown even if too few trials make it significant.
_NOTABLE_RATIO = 2
_NOTABLE_LATENCY_RATIO = 5
_MIN_NOTABLE_LATENCY_MS = 50


def build_metric_parts(comparison: Comparison) -> Iterator[SectionPart]:
    metrics = [metric for metric in comparison.metrics if not metric.missing]
    if scores := _select_metrics(metrics, "score"):
        rows = [(metric.label, format_metric_change(metric), describe_result(metric)) for metric in scores]
        yield LabeledTable("Scores", ("score", "mean", "result"), rows, is_expanded=True)
    for metric in _select_metrics(metrics, "macro-F1"):
        yield LabeledValue("Macro-F1", f"{format_metric_change(metric)}, {describe_result(metric)}")
    if classes := _select_metrics(metrics, "class"):
        yield _build_class_table(classes, comparison.classes)
    if tags := _select_metrics(metrics, "tag"):
        yield _build_subset_table("Tag change", tags)
    for metric in metrics:
        if metric.kind in LIMIT_SETTINGS:
            yield LabeledValue(
                f"{metric.name.capitalize()} change",
                f"{format_metric_change(metric)}, {describe_result(metric)}",
                is_detail=not _is_notable(metric),
            )
    if missing := [metric.id for metric in comparison.metrics if metric.missing and metric.kind != "suite"]:
        yield LabeledValue(
            "Not compared",
            f"{format_name_list(missing, 8)} (not recorded on both sides)",
            is_detail=missing == ["latency"],
        )


def describe_result(metric: MetricComparison) -> str:
    if metric.verdict == "regression":
        result = f"regression (corrected {format_p_value(metric.p_value or 0)})"
    elif metric.verdict == "inconclusive":
        result = "inconclusive"
    elif metric.is_suspect:
        result = "suspect; needs more trials"
    elif metric.change:
        result = "significant improvement" if metric.is_improvement else f"significant {metric.change}"
    else:
        result = "no significant change"
    if metric.limit is not None:
        is_over = metric.verdict == "pass" and (metric.head or 0) > metric.limit * (metric.base or 0)
        qualifier = "not significantly above the limit of" if is_over and not metric.accepted else "limit"
        result += f"; {qualifier} {metric.limit:g}×"
    if metric.accepted:
        result += "; accepted"
    if metric.from_history and metric.change:
        result += "; against the base's history"
    return result


def _is_notable(metric: MetricComparison) -> bool:
    if metric.change or metric.is_suspect or metric.verdict != "pass":
        return True
    if metric.kind not in LIMIT_SETTINGS:
        return False
    if metric.kind == "latency" and metric.limit is None:
        return (metric.head or 0) > _NOTABLE_LATENCY_RATIO * max(metric.base or 0, _MIN_NOTABLE_LATENCY_MS)
    return (metric.head or 0) > (metric.limit or _NOTABLE_RATIO) * (metric.base or 0)


def _select_metrics(metrics: list[MetricComparison], kind: str) -> list[MetricComparison]:
    """Return the metrics of `kind`: blocking ones, then other significant ones, then the largest drops."""
    return sorted(
        (metric for metric in metrics if metric.kind == kind),
        key=lambda metric: (
            metric.verdict == "pass",
            metric.change is None,
            0 if kind == "score" else (metric.head or 0) - (metric.base or 0),
        ),
    )


def _build_subset_table(label: str, metrics: list[MetricComparison]) -> LabeledTable:
    rows = [
        (
            metric.name if metric.measure == "pass rate" else f"{metric.name} ({metric.measure})",
            format_metric_change(metric),
            format_count(metric.cases, "case"),
            describe_result(metric),
        )
        for metric in metrics
    ]
    is_notable = any(map(_is_notable, metrics))
    return LabeledTable(
        label,
        (metrics[0].kind, "change", "cases", "result"),
        rows,
        max_rows=_MAX_TAG_ROWS,
        is_detail=not is_notable,
        is_expanded=is_notable,
    )


def _build_class_table(metrics: list[MetricComparison], classes: list[ClassComparison]) -> LabeledTable:
    by_name = {row.name: row for row in classes}
    if not by_name:
        return _build_subset_table("Classes", metrics)
    rows = [
        (
            row.name,
            f"{row.cases:,}",
            *(
                f"{_format_rate(getattr(row.base, field))} → {_format_rate(getattr(row.head, field))}"
                for field in ("precision", "recall", "f1")
            ),
            describe_result(metric) if _is_notable(metric) else "",
        )
        for metric in metrics
        if (row := by_name.get(metric.name))
    ]
    columns = ("class", "cases", "precision", "recall", "F1", "")
    return LabeledTable("Classes", columns, rows, show_header=True, is_expanded=True)


def _format_rate(rate: float | None) -> str:
    return "n/a" if rate is None else format_percent(rate)
