"""Query existing results: reports, rankings, run listings and cases."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis import (
    MAX_RANKED_SYSTEMS,
    build_report,
    check_threshold_is_reachable,
    merge_as_variants,
)
from errorbar.errors import InputError, format_suggestion
from errorbar.operations.sources import ResultsSource, StrPath, open_results, resolve_state_directory
from errorbar.records.listings import CaseHistory, RunListing
from errorbar.records.report import Report
from errorbar.records.run import CaseDetail, Run, TrialDetail
from errorbar.records.settings import RunOptions, StatisticalMethods
from errorbar.store import is_run_file, read_details
lazy from errorbar.importers import ReadOptions


def report_results(
    source: ResultsSource = "latest",
    options: RunOptions | None = None,
    *,
    suite: StrPath | None = None,
    read_options: ReadOptions | None = None,
    methods: StatisticalMethods | None = None,
) -> Report:
    """Report on a run, another tool's results or a data frame. `options` overrides the gate settings."""
    return _build_run_report(
        open_results(source, suite, read_options or ReadOptions()), options or RunOptions(), methods
    )


def rank_results(
    sources: Sequence[ResultsSource],
    options: RunOptions | None = None,
    *,
    suite: StrPath | None = None,
    read_options: ReadOptions | None = None,
    methods: StatisticalMethods | None = None,
) -> Report:
    """Rank every system in `sources`. The order is in the report's `ranking`."""
    run = merge_as_variants(
        [open_results(source, suite, read_options or ReadOptions()) for source in sources]
    )
    run.baseline = run.rulings = None
    run.header = replace(run.header, gate=replace(run.header.gate, min_pass_rate=None))
    result = _build_run_report(run, options or RunOptions(), methods)
    if result.ranking is None:
        raise InputError(
            f"ranking takes from 2 to {MAX_RANKED_SYSTEMS} graded systems. For one, use 'errorbar report'."
        )
    return result


def _build_run_report(run: Run, options: RunOptions, methods: StatisticalMethods | None) -> Report:
    if options.min_pass_rate is not None:
        for planned_counts in run.planned_trials.values():
            check_threshold_is_reachable(options.min_pass_rate, list(filter(None, planned_counts)))
    return build_report(
        run, options.override_gate(run.header.gate), options.target_delta, methods or StatisticalMethods()
    )


def list_runs(
    suite: StrPath | None = None, on_unreadable: Callable[[InputError], object] = lambda _: None
) -> list[RunListing]:
    """List the stored runs, newest first. Pass the error of each unreadable file to `on_unreadable`."""
    state_directory, name = resolve_state_directory(suite)
    return [
        RunListing.from_header(header, end)
        for _, header, end in state_directory.iter_runs(name, on_unreadable)
    ]


def show_case(source: StrPath, case: str, *, suite: StrPath | None = None) -> CaseHistory:
    """Return the trials of `case`, with their prompts, outputs and grading reasons."""
    run = open_results(source, suite)
    if case not in run.case_indices:
        raise InputError(
            f"{run.header.id} has no case {case!r}. {format_suggestion(case, list(run.case_indices)[:5000])}"
        )
    if run.path is None or not is_run_file(Path(run.path)):
        raise InputError(
            "only a stored run has each trial's texts. For these results, use 'errorbar report'."
        )
    variant_names, variables, trials = list(run.trials_of_both_sides), {}, {}
    for line in read_details(Path(run.path or "")):
        if isinstance(line, CaseDetail) and line.id == case:
            variables = line.vars
        elif isinstance(line, TrialDetail) and line.case == case and line.variant in variant_names:
            trials[variant_names.index(line.variant), line.index] = line
    return CaseHistory(
        run=run.header.id, id=case, vars=variables, trials=[trials[key] for key in sorted(trials)]
    )
