"""Render the HTML pages. This package handles no HTTP and computes no statistics."""

from errorbar.reports.html.history import render_history_page
from errorbar.reports.html.links import PageQuery, RunLinks, SiteLayout
from errorbar.reports.html.pages import (
    ReportPageRenderer,
    render_case_page,
    render_compare_page,
    render_label_page,
    render_multi_run_ranking_page,
    render_notice_page,
    render_ranking_page,
    render_run_list_page,
    render_run_page,
    render_single_file,
)
from errorbar.reports.html.rendering import (
    CONTENT_SECURITY_POLICY,
    render_html_document,
    render_html_template,
)

__all__ = [
    "CONTENT_SECURITY_POLICY",
    "PageQuery",
    "ReportPageRenderer",
    "RunLinks",
    "SiteLayout",
    "render_case_page",
    "render_compare_page",
    "render_history_page",
    "render_html_document",
    "render_html_template",
    "render_label_page",
    "render_multi_run_ranking_page",
    "render_notice_page",
    "render_ranking_page",
    "render_run_list_page",
    "render_run_page",
    "render_single_file",
]
