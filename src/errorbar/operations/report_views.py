"""Load a report and its trials for the HTML pages, from the run's index when there is one."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from errorbar.analysis import build_snapshot, merge_as_variants
from errorbar.analysis.comparison_summary import compute_side_rates
from errorbar.errors import InputError
from errorbar.operations.comparison import get_suite_directory
from errorbar.operations.sources import ResultsSource, StrPath, open_results, open_snapshot, split_reference
from errorbar.parsing.location import format_path
from errorbar.records.digest import compute_digest
from errorbar.records.report import Report
from errorbar.records.run import Run, RunHeader
from errorbar.records.views import ReportView
from errorbar.reports.html.page_data import build_index_contents, strip_case_data
from errorbar.store import StateDirectory, is_baseline_file, is_run_file
from errorbar.store.index import RunIndex, get_file_signature, get_index_path
from errorbar.store.trial_text_index import TrialTextIndex
lazy from errorbar.importers import ReadOptions


def load_report_view(
    report: Report,
    sources: Sequence[ResultsSource] = (),
    *,
    base: StrPath | None = None,
    suite: StrPath | None = None,
    read_options: ReadOptions | None = None,
) -> ReportView:
    """Load the trials for `report` from `sources`. `base` is the reference that they were compared with."""
    read_options = read_options or ReadOptions()
    if not (sources := sources or list(filter(None, [report.run.path]))):
        return ReportView(report=report)
    try:
        run = merge_as_variants([open_results(source, suite, read_options) for source in sources])
        if base is not None:
            # If `latest` now names a different run, omit the base rather than show the wrong one.
            base_candidates = filter(None, [open_snapshot(base, suite, read_options), run.baseline])
            run.baseline = next(
                (candidate for candidate in base_candidates if candidate.title == report.baseline), None
            )
    except InputError:
        # The report is valid without its source files. The pages note that the trials are omitted.
        return ReportView(report=report)
    if run.header.id != report.run.id or any(variant.name not in run.trials for variant in report.variants):
        # `latest` now names a different run, or the report was built from a subset of the run.
        return ReportView(report=report)
    view = build_report_view(report, run)
    return attach_trial_texts(view, base, list_base_run_ids(view))


def build_report_view(report: Report, run: Run) -> ReportView:
    """Build the view of `report` and `run`, without trial texts."""
    if run.baseline is None or not report.comparisons:
        return ReportView(report=report, run=run)
    head = build_snapshot(run)
    sides = {
        pair.head: pair_sides
        for pair in report.comparisons
        if (pair_sides := compute_side_rates(pair, run.baseline, head))
    }
    return ReportView(report=report, run=run, sides=sides)


def list_base_run_ids(view: ReportView) -> list[str]:
    baseline = view.run.baseline if view.run and view.report.comparisons else None
    return [source.run for source in baseline.sources] if baseline else []


def attach_trial_texts(
    view: ReportView, base: StrPath | None, base_run_ids: list[str], *, use_index: bool = False
) -> ReportView:
    """Attach readers for the head's and the base's trial texts to `view`.

    `base_run_ids` are the baseline's source runs. With `use_index`, lookups go through an on-disk index.
    """
    assert view.run is not None
    head_files = [Path(view.run.path)] if view.run.path else []
    # A baseline holds no texts, but the run that made it may still be on this machine.
    base_candidates = [] if base is None else [Path(split_reference(os.fspath(base))[0])]
    if view.report.git:
        base_candidates = head_files.copy()
    base_candidates += [
        StateDirectory(get_suite_directory(view.run)).get_run_path(Path(run).name) for run in base_run_ids
    ]
    texts, base_texts = (
        next((TrialTextIndex(file, persist=use_index) for file in files if is_run_file(file)), None)
        for files in (head_files, base_candidates)
    )
    return replace(view, texts=texts, base_texts=base_texts)


_FileSignatures = list[tuple[str, tuple[int, int]]]


class _IndexedRunSummary(Struct, frozen=True):
    report: Report
    header: RunHeader
    path: str | None
    base_runs: list[str]
    confirmations: _FileSignatures


def load_indexed_view(
    build_view: Callable[[], ReportView], files: Mapping[str, Path], base: str | None, settings: object
) -> ReportView:
    """Load a view from its on-disk index, calling `build_view` if the index is missing or stale.

    `files` maps each reference that `build_view` reads to its path, with the head first.
    """
    head, *_ = files.values()
    signatures = [
        (reference, format_path(file), get_file_signature(file)) for reference, file in files.items()
    ]
    path = get_index_path(
        head, f"{'run' if base is None else 'against'}-{compute_digest(ascii([*files]).encode())}"
    )
    # Another tool's results can span several files, so no single signature detects a change.
    if path is None or not all(is_run_file(file) or is_baseline_file(file) for file in files.values()):
        view = build_view()
        return attach_trial_texts(view, base, list_base_run_ids(view), use_index=True)

    def build_entries() -> dict[str, Any]:
        started_ns = time.time_ns()
        view = build_view()
        assert view.run is not None
        # A file modified during the build may be partly read. Omit it, so the next request rebuilds.
        confirmations = [
            entry
            for entry in _get_confirmation_signatures(view.report, view.run, base)
            if entry[1][0] < started_ns
        ]
        summary = _IndexedRunSummary(
            strip_case_data(view.report),
            view.run.header,
            view.run.path,
            list_base_run_ids(view),
            confirmations,
        )
        return {"outline": summary, **build_index_contents(view)}

    index = RunIndex(path, (signatures, settings), build_entries)
    summary = index.get("outline", _IndexedRunSummary)
    run = Run(summary.header, (), summary.path)
    if summary.confirmations != _get_confirmation_signatures(summary.report, run, base):
        summary = index.rebuild().get("outline", _IndexedRunSummary)
    return attach_trial_texts(
        ReportView(report=summary.report, run=run, parts=index), base, summary.base_runs, use_index=True
    )


def _get_confirmation_signatures(report: Report, run: Run, base: str | None) -> _FileSignatures:
    """Return the file signatures of the confirmation runs, on which a reported improvement depends."""
    if base is None or not any(pair.better for pair in report.comparisons):
        return []
    runs = StateDirectory(get_suite_directory(run)).iter_runs(run.header.suite)
    return [
        (path.name, signature)
        for path, header, _ in runs
        if header.options.confirms and (signature := get_file_signature(path))
    ]
