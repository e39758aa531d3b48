"""Assemble the pages, as separate documents for a server or as one file of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from errorbar.analysis.formatting import format_count
from errorbar.records.calibration import LabelingProgress
from errorbar.records.ledger import HOLDOUT
from errorbar.records.listings import HistoryScope, RunListing
from errorbar.records.report import Report
from errorbar.records.views import ReportView
from errorbar.reports.document import LabeledTable, ScoreFormatter
from errorbar.reports.html import case_page, charts, comparison
from errorbar.reports.html.case_table import FAILED_CODE, FILTERS, CaseTableCell, CaseTableRow, build_cell
from errorbar.reports.html.links import FragmentLinks, PageQuery, PaginatedList, RunLinks, SiteLayout
from errorbar.reports.html.page_data import VariantPageData, list_variant_selections, strip_case_data
from errorbar.reports.html.rendering import render_html_document, render_html_template
from errorbar.reports.page import build_ranking_document, build_report_document
from errorbar.reports.ranking_sections import build_ranking_parts


class PageLimits(Struct, frozen=True, kw_only=True):
    """The size limits of one page."""

    rows: int = 100
    transitions: int = 20
    trials: int = 20
    characters: int = 20_000
    diff_characters: int = 2000


class ReportPageRenderer:
    """Renders the Run, Compare and Case pages of one report."""

    def __init__(
        self, view: ReportView, limits: PageLimits | None = None, *, hide_holdout: bool = False
    ) -> None:
        """If `hide_holdout` is true, omit the inputs and outputs of holdout cases."""
        self.view, self.report, self.limits = view, view.report, limits or PageLimits()
        self.document = build_report_document(strip_case_data(self.report))
        cases = view.run.cases if view.run and hide_holdout else ()
        self.hidden_case_ids = {case.id for case in cases if case.split == HOLDOUT}
        self._units = ScoreFormatter(self.report.imported)
        self._names = [variant.name for variant in self.report.variants]
        self._page_data: dict[str, VariantPageData] = {}

    def get_page_data(self, variant: str = "") -> VariantPageData:
        name = variant if variant in list_variant_selections(self.report) else ""
        if name not in self._page_data:
            self._page_data[name] = VariantPageData(self.view, name)
        return self._page_data[name]

    def render_run(self, links: RunLinks, omissions: Sequence[str] = ()) -> str:
        page_data, texts = self.get_page_data(links.query.variant), self.view.texts
        pagination = PaginatedList(
            page_data.filter_rows(links.query, texts), links.query.page, self.limits.rows
        )
        return self._render_template(
            "run",
            links,
            pagination=pagination,
            rows=[
                (
                    row,
                    self._get_preview(row.id),
                    self._build_cells(row),
                    self._get_failed_output(row, page_data.overview.names),
                )
                for row in page_data.rows.get_rows(pagination.rows)
            ],
            filters=[(kind, page_data.overview.kind_counts.get(kind, 0)) for kind in FILTERS],
            cases=page_data.overview.case_count,
            searched_length=texts.search_limit if texts and links.query.q.strip() else None,
            omissions=omissions,
        )

    def render_comparison(self, links: RunLinks, bases: Sequence[tuple[str, str]] = ()) -> str:
        query, page_data = links.query, self.get_page_data(links.query.variant)
        pagination = PaginatedList(
            page_data.filter_transitions(query.show), query.page, self.limits.transitions
        )
        changes = [
            self._build_transition_context(transition, page_data)
            for transition in page_data.transitions.get_rows(pagination.rows)
        ]
        return self._render_template("compare", links, pagination=pagination, changes=changes, bases=bases)

    def render_case(self, links: RunLinks, case_id: str) -> str | None:
        page_data = self.get_page_data(links.query.variant)
        if (row := page_data.rows.find(case_id)) is None:
            return None
        columns = list(case_page.list_columns(self.view, row, page_data.overview.names))
        max_trials = max(len(entry.outcome_codes) for _, entry in columns)
        pagination = PaginatedList(range(max_trials), links.query.page, self.limits.trials)
        max_length = None if links.query.full else self.limits.characters
        sides = []
        for name, entry in columns:
            indices = (
                pagination.rows
                if links.is_served
                else case_page.select_representative_trials(entry.outcome_codes, self.limits.trials)
            )
            sides.append(
                {
                    "name": name,
                    "case": entry,
                    "cell": build_cell(entry, self._units),
                    "trials": case_page.build_trial_views(
                        self.view, name, case_id, entry, indices, max_length
                    ),
                    "base": entry.base_case,
                }
            )
        return self._render_template(
            "case",
            links,
            row=row,
            sides=sides,
            pagination=pagination,
            vars=list(self.view.texts.read_vars(case_id).items()) if self.view.texts else [],
            has_texts=self.view.texts is not None,
            max_length=max_length,
        )

    def _build_cells(self, row: CaseTableRow) -> list[CaseTableCell | None]:
        return [build_cell(entry, self._units) if entry else None for entry in row.entries]

    def _get_preview(self, case_id: str) -> str:
        return (
            self.view.texts.get_preview(case_id)
            if self.view.texts and case_id not in self.hidden_case_ids
            else ""
        )

    def _get_failed_output(self, row: CaseTableRow, names: list[str]) -> str | None:
        """Return the output of the failed trial that `row.reason` describes, if it may be displayed."""
        candidates = (
            (name, candidate)
            for name, candidate in zip(names, row.entries, strict=True)
            if candidate and (candidate.errored or candidate.reason)
        )
        name, entry = next(candidates, ("", None))
        if entry is None or entry.errored or self.view.texts is None or row.id in self.hidden_case_ids:
            return None
        trial = self.view.texts.read_trial(name, row.id, entry.outcome_codes.find(FAILED_CODE))
        return trial.output if trial else None

    def _build_transition_context(
        self, transition: comparison.CaseTransition, page_data: VariantPageData
    ) -> dict[str, Any]:
        row = page_data.rows.find(transition.id)
        entry = row.entries[page_data.overview.names.index(transition.head)] if row else None
        is_hidden = transition.id in self.hidden_case_ids
        readable = entry is not None and not is_hidden
        return {
            "transition": transition,
            "case": entry,
            "cell": entry and build_cell(entry, self._units),
            "base": transition.base_case,
            "preview": self._get_preview(transition.id),
            "is_hidden": is_hidden,
            "outputs": comparison.diff_outputs(self.view, transition, self.limits.diff_characters)
            if readable
            else None,
        }

    def _render_template(self, template: str, links: RunLinks, **context: Any) -> str:
        return render_html_template(
            template,
            report=self.report,
            document=self.document,
            merge_advice=charts.get_merge_advice(self.report),
            is_gated=charts.is_gated(self.report),
            units=self._units,
            overview=self.get_page_data(links.query.variant).overview,
            names=self._names,
            links=links,
            query=links.query,
            **context,
        )


def render_ranking(report: Report) -> str:
    assert report.ranking is not None
    units, systems = ScoreFormatter(report.imported), report.ranking.systems
    rows = (
        (
            f"{system.rank}. {system.name}" + (" *" if system.tied_with_best else ""),
            system.quality,
            "" if system.tied_with_best else "quiet",
        )
        for system in systems
    )
    parts = list(build_ranking_parts(report.ranking, units))
    table = parts.pop(0)
    assert isinstance(table, LabeledTable)
    return render_html_template(
        "ranking",
        document=build_ranking_document(report),
        plot=charts.build_rate_plot(rows, units, systems[0].quality.estimate),
        measure=units.label if report.ranking.reducer == "mean" else report.ranking.reducer,
        table=table,
        other_parts=parts,
    )


BaseChoices = Sequence[tuple[str, str]]
"""The key and label of each run that can be selected as the base of a comparison."""

_RUNS_PER_PAGE = 50
_DEFAULT_LAYOUT = SiteLayout()


def render_run_list_page(
    matching_runs: Sequence[RunListing],
    has_stored_runs: bool,
    named_sources: Mapping[str, str],
    query: PageQuery,
    layout: SiteLayout,
) -> str:
    """Render the run list. `matching_runs` match `query`, and only one page of them is read."""
    page = render_html_template(
        "list",
        pagination=PaginatedList(matching_runs, query.page, _RUNS_PER_PAGE),
        named_sources=list(named_sources.items()),
        links=RunLinks(layout.url_prefix, query),
        query=query,
        has_stored_runs=has_stored_runs,
        layout=layout,
    )
    tabs = [("History", layout.build_history_url())] if has_stored_runs else []
    return render_html_document("Runs", {"runs": page}, tabs, layout=layout)


def render_run_page(renderer: ReportPageRenderer, links: RunLinks) -> str:
    return _wrap_in_layout(renderer.report, links, "Run", renderer.render_run(links))


def render_case_page(renderer: ReportPageRenderer, links: RunLinks) -> str | None:
    page = renderer.render_case(links, links.query.id)
    return page and _wrap_in_layout(renderer.report, links, "Case", page)


def render_compare_page(
    head: Report, compared: ReportPageRenderer | str | None, links: RunLinks, bases: BaseChoices
) -> str:
    """Render the Compare page.

    `compared` is the comparison's renderer, an error message if the runs are not comparable, or `None` if no
    base is selected.
    """
    if isinstance(compared, ReportPageRenderer):
        page = compared.render_comparison(links, bases)
    else:
        page = render_html_template("uncompared", cause=compared, bases=bases, links=links)
    return _wrap_in_layout(head, links, "Compare", page)


def render_ranking_page(report: Report, links: RunLinks) -> str:
    return _wrap_in_layout(report, links, "Ranking", render_ranking(report))


def render_multi_run_ranking_page(report: Report, layout: SiteLayout) -> str:
    return render_html_document(
        f"Ranking · {report.suite}", {"ranking": render_ranking(report)}, layout=layout
    )


def render_notice_page(title: str, text: str, layout: SiteLayout = _DEFAULT_LAYOUT) -> str:
    return render_html_document(
        title,
        {"notice": render_html_template("notice", title=title, text=text, layout=layout)},
        layout=layout,
    )


def _wrap_in_layout(report: Report, links: RunLinks, name: str, page: str) -> str:
    layout = links.layout
    tabs = [("Run", links.build_url("run")), ("Compare", links.build_url("compare", base=links.query.base))]
    if report.ranking:
        tabs.append(("Ranking", links.build_url("ranking")))
    if links.is_stored:
        tabs += [
            ("History", layout.build_history_url(HistoryScope(report.suite, report.run.origin.branch or "")))
        ]
        has_judge = any(variant.judge.calls or variant.judge.replayed for variant in report.variants)
        if has_judge and layout.supports_labeling:
            tabs.append(("Label", f"{layout.build_run_url(report.run.id)}/label"))
    return render_html_document(
        f"{name} · {report.suite}", {name.lower(): page}, tabs, current=name, layout=layout
    )


_SINGLE_FILE_LIMITS = PageLimits(rows=500, transitions=100, trials=5, characters=2000, diff_characters=1000)
_MAX_CASE_PAGES_BYTES = 3_000_000


def render_single_file(view: ReportView, *, ranked: bool = False) -> str:
    """Render `view` as one self-contained file. It is meant for sharing, so it omits holdout texts."""
    renderer, report = ReportPageRenderer(view, _SINGLE_FILE_LIMITS, hide_holdout=True), view.report
    cases, anchors = _render_case_pages(renderer)
    links = FragmentLinks(anchors)
    pages = {"run": renderer.render_run(links, list(_describe_omissions(renderer, len(cases))))}
    if report.comparisons:
        pages["compare"] = renderer.render_comparison(links)
    if report.ranking:
        pages = (
            {"ranking": render_ranking(report)} | pages
            if ranked
            else pages | {"ranking": render_ranking(report)}
        )
    tabs = [(name.title(), links.build_url(name)) for name in pages]
    title = f"{'Ranking' if ranked else report.verdict.upper()} · {report.suite}"
    return render_html_document(title, pages | cases, tabs)


def _render_case_pages(renderer: ReportPageRenderer) -> tuple[dict[str, str], dict[str, str]]:
    """Return the rendered Case pages by anchor, and the anchors by case id."""
    cases, remaining_bytes = renderer.get_page_data().rows.ids, _MAX_CASE_PAGES_BYTES
    pages, anchors = {}, {}
    for index, case_id in enumerate(cases[: _SINGLE_FILE_LIMITS.rows] if renderer.view.run else ()):
        if case_id not in renderer.hidden_case_ids and remaining_bytes > 0:
            page = renderer.render_case(FragmentLinks({}), case_id) or ""
            if (size := len(page.encode())) <= _MAX_CASE_PAGES_BYTES // 10:
                remaining_bytes -= size
                anchors[case_id] = f"case-{index}"
                pages[anchors[case_id]] = page
    return pages, anchors


def _describe_omissions(renderer: ReportPageRenderer, case_page_count: int) -> Iterator[str]:
    ids = renderer.get_page_data().rows.ids
    if (rows := len(ids) - _SINGLE_FILE_LIMITS.rows) > 0:
        yield (
            f"the rows of {format_count(rows, 'case')}, "
            f"after the {_SINGLE_FILE_LIMITS.rows} that most need a look"
        )
    hidden_count = len(renderer.hidden_case_ids.intersection(ids))
    if hidden_count:
        yield f"the inputs and outputs of {format_count(hidden_count, 'holdout case')}"
    if (cases := len(ids) - hidden_count - case_page_count) > 0:
        yield f"the trials of {format_count(cases, 'case')}"


def render_label_page(progress: LabelingProgress, run: str, token: str, error_message: str = "") -> str:
    """Render the labeling page. `error_message` is the reason that the last label was not saved."""
    url = f"/runs/{run}/label"
    page = render_html_template("label", progress=progress, url=url, token=token, error_message=error_message)
    tabs = [("Run", f"/runs/{run}"), ("Label", url)]
    return render_html_document("Label", {"label": page}, tabs, current="Label", layout=SiteLayout())
