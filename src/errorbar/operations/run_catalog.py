"""The results that a viewer may open, by key, so that no URL contains a file path."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis import build_report
from errorbar.errors import InputError
from errorbar.operations.comparison import diff_loaded_results, get_suite_directory
from errorbar.operations.query import list_runs, rank_results
from errorbar.operations.report_views import build_report_view, load_indexed_view
from errorbar.operations.sources import (
    BASELINE,
    StrPath,
    open_results,
    open_snapshot,
    pin_reference,
    resolve_state_directory,
    split_reference,
)
from errorbar.records.listings import RunListing
from errorbar.records.report import Report
from errorbar.records.settings import RunOptions, StatisticalMethods
from errorbar.records.views import ReportView
from errorbar.store import get_baseline_path
from errorbar.store.index import get_file_signature
lazy from errorbar.importers import ReadOptions


class RunCatalog:
    """The stored runs of a suite or directory, and the `sources` named on the command line."""

    def __init__(
        self,
        sources: Sequence[str],
        suite: StrPath | None,
        read_options: ReadOptions,
        methods: StatisticalMethods,
    ) -> None:
        self._suite, self._read_options, self._methods = suite, read_options, methods
        self._state_directory, _ = resolve_state_directory(suite)
        self.named_sources = {
            f"source-{number}": pin_reference(source, suite) for number, source in enumerate(sources, start=1)
        }

    def list_runs(self) -> list[RunListing]:
        return list_runs(self._suite)

    @property
    def suite(self) -> StrPath | None:
        return self._suite

    def has_run(self, key: str) -> bool:
        return key in self.named_sources or (
            key.replace("-", "").isalnum() and self.get_file_signature(key) is not None
        )

    def get_file_signature(self, key: str) -> tuple[int, int] | None:
        """Return the signature of the file for `key`, which changes whenever the results do."""
        return get_file_signature(self._resolve_file(self._resolve_reference(key)))

    def open_view(self, key: str) -> ReportView:
        """Open the view of `key` for `html.Site`. A stored run's report and run are loaded without cases."""
        reference = self._resolve_reference(key)

        def build_view() -> ReportView:
            run = open_results(reference, self._suite, self._read_options)
            return build_report_view(build_report(run, run.header.gate, None, self._methods), run)

        return self._load_indexed_view(reference, None, build_view)

    def build_indexes(self, key: str) -> None:
        """Build the indexes for the pages of `key` and for its default comparison."""
        views = [head := self.open_view(key)]
        if not head.report.comparisons and self.find_baseline_file(head):
            # The Compare page reports the error when it is opened.
            with contextlib.suppress(InputError):
                views.append(self.compare_runs(BASELINE, key, head))
        for view in views:
            for texts in filter(None, [view.texts, view.base_texts]):
                texts.preload()

    def find_baseline_file(self, head: ReportView) -> Path | None:
        """Return the baseline file of the suite that `head` belongs to, or `None` if there is none."""
        if head.run is None or not head.run.header.file or not head.run.path:
            return None
        file = get_baseline_path(get_suite_directory(head.run) / Path(head.run.header.file).name)
        return file if file.is_file() else None

    def get_baseline_signature(self, head: ReportView) -> tuple[int, int] | None:
        file = self.find_baseline_file(head)
        return get_file_signature(file) if file else None

    def compare_runs(self, base: str, key: str, head: ReportView) -> ReportView:
        """Compare `key` with `base`, a key or `baseline`. Raise `InputError` if they cannot be compared."""
        base_reference = self.find_baseline_file(head) if base == BASELINE else self._resolve_reference(base)
        if base_reference is None:
            raise InputError("this suite has no baseline. Run 'errorbar baseline record'.")
        head_reference = self._resolve_reference(key)

        def build_view() -> ReportView:
            suite, read_options = self._suite, self._read_options
            baseline, run = (
                open_snapshot(base_reference, suite, read_options),
                open_results(head_reference, suite, read_options),
            )
            report = diff_loaded_results(
                base_reference,
                head_reference,
                baseline,
                run,
                RunOptions(),
                suite=suite,
                read_options=read_options,
                methods=self._methods,
            )
            return build_report_view(report, run)

        return replace(
            self._load_indexed_view(head_reference, str(base_reference), build_view), texts=head.texts
        )

    def rank_runs(self, keys: Sequence[str]) -> Report:
        sources = list(map(self._resolve_reference, keys))
        return rank_results(
            sources, suite=self._suite, read_options=self._read_options, methods=self._methods
        )

    def _resolve_reference(self, key: str) -> str:
        return self.named_sources.get(key) or str(self._state_directory.get_run_path(key))

    def _resolve_file(self, reference: str) -> Path:
        path = Path(split_reference(reference)[0])
        return path if get_file_signature(path) else self._state_directory.get_run_path(path.name)

    def _load_indexed_view(
        self, head: str, base: str | None, build_view: Callable[[], ReportView]
    ) -> ReportView:
        files = {reference: self._resolve_file(reference) for reference in filter(None, [head, base])}
        return load_indexed_view(build_view, files, base, (self._suite, self._read_options, self._methods))
