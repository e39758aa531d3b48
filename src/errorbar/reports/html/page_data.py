"""Per-variant data for the pages, computed once because it needs a pass over every case."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from errorbar.records.report import Report, VariantReport
from errorbar.records.views import ReportView, TrialTextReader
from errorbar.reports.document import ScoreFormatter
from errorbar.reports.html import charts, comparison
from errorbar.reports.html.case_table import CaseTableRow, build_rows
from errorbar.reports.html.links import PageQuery
from errorbar.store.index import ChunkedList, MemoryIndexReader, split_into_chunks

MAX_VARIANTS = 6

_MAX_TAGS = 200


class PageOverview(Struct, frozen=True, kw_only=True):
    """The data that the pages display, except for the per-case rows."""

    names: list[str]
    panels: list[charts.VariantPanel]
    rates: charts.IntervalPlot
    comparisons: list[comparison.ComparisonView]
    case_count: int
    kind_counts: dict[str, int]
    tags: list[str]
    transition_count: int
    transition_counts: list[tuple[str, int]]


class VariantPageData:
    """The overview, case rows and transitions of the variants that are displayed together."""

    def __init__(self, view: ReportView, selection: str) -> None:
        self._parts = view.parts or MemoryIndexReader(dict(_build_selection_contents(view, selection)))
        self._key_prefix = _get_key_prefix(view.report, selection)
        self.overview = self._parts.get(f"{self._key_prefix}/overview", PageOverview)
        self.rows = ChunkedList(self._parts, f"{self._key_prefix}/rows", list[CaseTableRow])
        self.transitions = ChunkedList(
            self._parts, f"{self._key_prefix}/case_transitions", list[comparison.CaseTransition]
        )

    def filter_rows(self, query: PageQuery, texts: TrialTextReader | None) -> Sequence[int]:
        """Return the indexes of the rows that match the kind, tag and search text in `query`."""
        indexes = self._get_indexes("kinds", query.show) if query.show else range(self.overview.case_count)
        if query.tag:
            indexes = sorted(set(self._get_indexes("tags", query.tag)).intersection(indexes))
        if search_text := query.q.strip().lower():
            searchable_texts, ids = (
                self._parts.get(f"{self._key_prefix}/search_texts", list[str]),
                self.rows.ids,
            )
            text_matches = texts.search_cases(search_text, self.overview.names) if texts else set()
            indexes = [
                index
                for index in indexes
                if search_text in searchable_texts[index] or ids[index] in text_matches
            ]
        return indexes

    def filter_transitions(self, kind: str) -> Sequence[int]:
        return self._get_indexes("transitions", kind) if kind else range(self.overview.transition_count)

    def _get_indexes(self, group: str, name: str) -> Sequence[int]:
        return self._parts.get(f"{self._key_prefix}/{group}", dict[str, list[int]]).get(name, [])


def list_variant_selections(report: Report) -> list[str]:
    """Return `""`, the side-by-side view, and each variant's name if there are over `MAX_VARIANTS`."""
    names = [variant.name for variant in report.variants]
    return ["", *names] if len(names) > MAX_VARIANTS else [""]


def strip_case_data(report: Report) -> Report:
    """Return `report` without the fields whose size grows with the number of cases."""
    variants = [
        replace(
            variant,
            # A page's heading depends on whether such a case exists.
            per_case=[case for case in variant.per_case if case.must_pass and not case.tolerated][:1],
            unstable=[],
            by_tag={},
            by_check={},
            confusion={},
            judge_stability=None,
        )
        for variant in report.variants
    ]
    return replace(
        report, variants=variants, comparisons=list(map(comparison.strip_case_lists, report.comparisons))
    )


def build_index_contents(view: ReportView) -> dict[str, Any]:
    """Return every value of the page index for `view`, by key."""
    return dict(
        part
        for selection in list_variant_selections(view.report)
        for part in _build_selection_contents(view, selection)
    )


def _get_key_prefix(report: Report, selection: str) -> str:
    return f"columns-{list_variant_selections(report).index(selection)}"


def _build_selection_contents(view: ReportView, selection: str) -> Iterator[tuple[str, Any]]:
    report = view.report
    units = ScoreFormatter(view.report.imported)
    key_prefix = _get_key_prefix(view.report, selection)
    selected = [variant for variant in _sort_by_priority(report) if selection in ("", variant.name)]
    variants = selected[:MAX_VARIANTS]
    names, rows = [variant.name for variant in variants], build_rows(view, variants)
    pairs = [(pair, view.sides.get(pair.head)) for pair in report.comparisons if pair.head in names]
    case_transitions = [transition for pair in pairs for transition in comparison.list_transitions(*pair)]
    kinds, tags = _group_indexes(row.kinds for row in rows), _group_indexes(row.tags for row in rows)
    transitions = _group_indexes(transition.kinds for transition in case_transitions)
    rates = ((variant.name, charts.get_plotted_rate(variant), "") for variant in variants)
    overview = PageOverview(
        names=names,
        panels=[charts.build_panel(report, variant, units) for variant in variants],
        rates=charts.build_rate_plot(rates, units, report.gate.min_pass_rate),
        comparisons=[comparison.build_comparison_view(report, *pair, units) for pair in pairs],
        case_count=len(rows),
        kind_counts={kind: len(indexes) for kind, indexes in kinds.items()},
        tags=sorted(tags)[:_MAX_TAGS],
        transition_count=len(case_transitions),
        transition_counts=[
            (kind, len(transitions.get(kind, ())))
            for pair, _ in pairs[:1]
            for kind in comparison.group_cases_by_transition(pair)
        ],
    )
    yield f"{key_prefix}/overview", overview
    yield f"{key_prefix}/kinds", kinds
    yield f"{key_prefix}/tags", tags
    yield f"{key_prefix}/transitions", transitions
    yield f"{key_prefix}/search_texts", [" ".join((row.id, row.reason, *row.tags)).lower() for row in rows]
    yield from split_into_chunks(f"{key_prefix}/rows", [row.id for row in rows], rows)
    yield from split_into_chunks(
        f"{key_prefix}/case_transitions", [transition.id for transition in case_transitions], case_transitions
    )


def _sort_by_priority(report: Report) -> list[VariantReport]:
    """Sort the variants that determine the verdict first, so that truncation does not omit them."""
    blocking = {pair.head for pair in report.comparisons if pair.verdict != "pass"}
    min_pass_rate = report.gate.min_pass_rate or 0
    blocking |= {
        variant.name
        for variant in report.variants
        if variant.errored or variant.pass_rate.low < min_pass_rate
    }
    ranks = {system.name: system.rank for system in report.ranking.systems} if report.ranking else {}
    return sorted(
        report.variants, key=lambda variant: (variant.name not in blocking, ranks.get(variant.name, 0))
    )


def _group_indexes(labels: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    indexes_by_label = defaultdict(list)
    for index, item_labels in enumerate(labels):
        for label in item_labels:
            indexes_by_label[label].append(index)
    return dict(indexes_by_label)
