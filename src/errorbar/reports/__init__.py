"""Render reports as text, JSON, Markdown, JUnit XML or HTML. This package computes no statistics."""

from typing import Any

import click
import msgspec

lazy from errorbar.escaping import escape_commands, escape_document
lazy from errorbar.records.report import Report
lazy from errorbar.records.views import ReportView
lazy from errorbar.reports import junit, markdown, terminal
lazy from errorbar.reports.case_history import render_case_history
lazy from errorbar.reports.document import format_single_line
lazy from errorbar.reports.html import render_single_file
lazy from errorbar.reports.judge_pages import render_judge_report
lazy from errorbar.reports.page import build_ranking_document, build_report_document
lazy from errorbar.reports.summaries import (
    render_baseline,
    render_cases,
    render_forecast,
    render_runs,
    render_splits,
    render_workload,
)

__all__ = [
    "format_single_line",
    "render_baseline",
    "render_case_history",
    "render_cases",
    "render_forecast",
    "render_json",
    "render_judge_report",
    "render_report",
    "render_runs",
    "render_splits",
    "render_workload",
]


def render_report(
    report: Report,
    output_format: str,
    *,
    width: int | None = None,
    color: bool = False,
    ranked: bool = False,
    details: bool = False,
    view: ReportView | None = None,
) -> str:
    """Render `report` in `output_format`: `table`, `json`, `md`, `junit` or `html`.

    `ranked` restricts `table` and `md` to the ranking, and opens `html` on it. `details` expands the
    collapsed sections of `table`. HTML includes the trials if `view` contains them.
    """
    build_document = build_ranking_document if ranked else build_report_document
    match output_format:
        case "table":
            text = terminal.render_document(build_document(report), width, details)
            return text if color else click.unstyle(text)
        case "json":
            return render_json(report)
        case "md":
            return markdown.render_document(build_document(report))
        case "junit":
            return escape_commands(junit.render_report(report), "&#{};")
        case "html":
            return escape_document(
                render_single_file(view or ReportView(report=report), ranked=ranked), "&#{};"
            )
    raise ValueError(f"unknown format {output_format!r}")


def render_json(record: Any) -> str:
    return (
        escape_document(msgspec.json.format(msgspec.json.encode(record), indent=1).decode(), "\\u{:04x}")
        + "\n"
    )
