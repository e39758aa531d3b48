"""The run pages that the viewer and the team server both serve, independent of any web framework."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from http import HTTPStatus

from errorbar.errors import InputError
from errorbar.operations.run_catalog import RunCatalog
from errorbar.operations.sources import BASELINE
from errorbar.records.listings import HistoryScope, RunListing
from errorbar.records.views import ReportView
from errorbar.reports import html

MAX_BASE_CHOICES = 50

_MAX_CACHED_VIEWS = 4

QueryParameters = Sequence[tuple[str, str]]


class PageNotFoundError(Exception):
    """The URL does not match any run, case or page."""


def render_or_error_page(render: Callable[[], str], frame: html.SiteLayout) -> tuple[HTTPStatus, str]:
    """Return the status and HTML from `render`, or an error page if it fails."""
    try:
        return HTTPStatus.OK, render()
    except PageNotFoundError as error:
        return HTTPStatus.NOT_FOUND, html.render_notice_page("Not found", str(error), frame)
    except (InputError, OSError) as error:
        return HTTPStatus.UNPROCESSABLE_ENTITY, html.render_notice_page(
            "This cannot be shown", str(error), frame
        )


def parse_history_scope(query: Mapping[str, str]) -> HistoryScope | None:
    """Return the suite and branch that `query` requests, or `None` if it names no suite."""
    return HistoryScope(query["suite"], query.get("branch", "")) if "suite" in query else None


class RunPages:
    """A thread-safe renderer of run pages, with an LRU cache of open runs."""

    def __init__(
        self,
        catalog: RunCatalog,
        list_newest_runs: Callable[[str], Iterable[RunListing]],
        baseline_label: str,
    ) -> None:
        """List a suite's runs with `list_newest_runs`, and display its baseline as `baseline_label`."""
        self._catalog, self._list_newest_runs, self._baseline_label = (
            catalog,
            list_newest_runs,
            baseline_label,
        )
        self._load_cached_site = lru_cache(_MAX_CACHED_VIEWS)(self._load_site)

    def get_site(self, key: str) -> html.ReportPageRenderer:
        return self._load_cached_site("run", (key,), self._catalog.get_file_signature(self.require_run(key)))

    def require_run(self, key: str) -> str:
        if not self._catalog.has_run(key):
            raise PageNotFoundError(f"There is no run {key!r}.")
        return key

    def render_ranking(self, parameters: QueryParameters, frame: html.SiteLayout) -> str:
        if not (keys := tuple(self.require_run(key) for name, key in parameters if name == "of")):
            raise InputError("Select the runs to rank.")
        ranked = self._load_cached_site("ranking", keys, tuple(map(self._catalog.get_file_signature, keys)))
        return html.render_multi_run_ranking_page(ranked.report, frame)

    def render_page(self, key: str, page: str, parameters: QueryParameters, frame: html.SiteLayout) -> str:
        site, query = self.get_site(key), html.PageQuery.from_parameters(dict(parameters))
        links = html.RunLinks(
            frame.build_run_url(key), query, self._catalog.has_run(site.report.run.id), frame
        )
        match page:
            case "":
                return html.render_run_page(site, links)
            case "compare":
                return html.render_compare_page(
                    site.report, self._get_comparison(key, query.base), links, self._list_base_choices(key)
                )
            case "case":
                comparison = self._get_comparison(key, query.base) if query.base else None
                if case_html := html.render_case_page(
                    comparison if isinstance(comparison, html.ReportPageRenderer) else site, links
                ):
                    return case_html
                raise PageNotFoundError(f"This run has no case {query.id!r}.")
            case "ranking" if site.report.ranking:
                return html.render_ranking_page(site.report, links)
        raise PageNotFoundError(f"The run {key!r} has no page {page!r}.")

    def _load_site(self, kind: str, keys: tuple[str, ...], signatures: Hashable) -> html.ReportPageRenderer:
        """Load a run, comparison or ranking. `signatures` only invalidates stale cache entries."""
        match kind, keys:
            case "run", (key,):
                return html.ReportPageRenderer(self._catalog.open_view(key))
            case "compare", (base, key):
                return html.ReportPageRenderer(self._catalog.compare_runs(base, key, self.get_site(key).view))
        return html.ReportPageRenderer(ReportView(report=self._catalog.rank_runs(keys)))

    def _get_comparison(self, key: str, base: str) -> html.ReportPageRenderer | str | None:
        """Return the comparison of `key` with `base`, an error message, or `None` if there is no base.

        An empty `base` selects the run's own gate comparison, or else its suite's baseline.
        """
        head = self.get_site(key)
        if not base and head.report.comparisons:
            return head
        if not base and self._catalog.find_baseline_file(head.view) is None:
            return None
        if (base := base or BASELINE) == BASELINE:
            signature = self._catalog.get_baseline_signature(head.view)
        else:
            signature = self._catalog.get_file_signature(self.require_run(base))
        try:
            return self._load_cached_site(
                "compare", (base, key), (signature, self._catalog.get_file_signature(key))
            )
        except InputError as error:
            return str(error)

    def _list_base_choices(self, key: str) -> list[tuple[str, str]]:
        head = self.get_site(key)
        bases = [("", f"{head.report.baseline}, as gated")] if head.report.comparisons else []
        if self._catalog.find_baseline_file(head.view):
            bases.append((BASELINE, self._baseline_label))
        bases += [pair for pair in self._catalog.named_sources.items() if pair[0] != key]
        other_runs = [
            run for run in self._list_newest_runs(head.report.suite) if run.id != head.report.run.id
        ]
        return bases + [(run.id, _format_run_label(run)) for run in other_runs[:MAX_BASE_CHOICES]]


def _format_run_label(run: RunListing) -> str:
    return f"{run.id} ({', '.join(filter(None, [run.verdict or 'partial', run.origin.version]))})"
