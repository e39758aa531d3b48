"""The trace commands as functions."""

import os
from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from errorbar.engine import RunMonitor
from errorbar.library.commands import BackgroundJob, SuiteArgument, open_callable_registry
from errorbar.library.options import ProviderSpec, convert_argument, parse_run_keywords
from errorbar.library.results import Report
from errorbar.library.suites import Suite
from errorbar.operations.sources import StrPath
from errorbar.operations.traces import cases, grading
from errorbar.store import LATEST

TraceFiles = StrPath | Sequence[StrPath]


class GradingKeywords(TypedDict, total=False):
    """The keywords of `run` that apply to `grade_traces`."""

    grader: ProviderSpec | None
    embedder: ProviderSpec | None
    max_cost: float | None
    requests_per_minute: float | None
    concurrency: int | None
    cache: bool | None
    alpha: float | None
    error_budget: float | None
    min_pass_rate: float | None
    allow_inconclusive: bool | None


def grade_traces(
    files: TraceFiles,
    *,
    suite: SuiteArgument = None,
    against: TraceFiles = (),
    split_at: datetime | str | None = None,
    cluster: str | None = None,
    input_var: str | None = None,
    **options: Unpack[GradingKeywords],
) -> Report:
    """Grade the traces in OTLP JSON `files`. `against` or `split_at` gives an earlier period to compare."""

    def grade_periods(monitor: RunMonitor) -> Report:
        with open_callable_registry() as callables:
            report = grading.grade_traces(
                _list_paths(files),
                suite.path if isinstance(suite, Suite) else suite,
                parse_run_keywords(options, callables, tuple(GradingKeywords.__optional_keys__)),
                against=_list_paths(against),
                split_at=split_at if split_at is None or isinstance(split_at, datetime) else str(split_at),
                cluster=convert_argument("cluster", cluster, str | None),
                input_var=convert_argument("input_var", input_var, str | None),
                monitor=monitor,
                document=suite.build_document(callables) if isinstance(suite, Suite) else None,
            )
        return Report.from_record(report)

    return BackgroundJob(grade_periods).run()


def add_trace_cases(
    source: Report | TraceFiles = LATEST,
    *,
    suite: SuiteArgument = None,
    ids: str | Sequence[str] = (),
    include_passed: bool = False,
    out: StrPath | None = None,
    input_var: str | None = None,
) -> cases.AddedCases:
    """Append the failures of a graded run, or the traces in OTLP JSON files, to the cases in `out`."""
    with open_callable_registry() as callables:
        return cases.add_trace_cases(
            _list_paths(source.get_run_file() if isinstance(source, Report) else source),
            suite.path if isinstance(suite, Suite) else suite,
            ids=convert_argument("ids", [ids] if isinstance(ids, str) else ids, tuple[str, ...]),
            include_passed=include_passed,
            out=out,
            input_var=convert_argument("input_var", input_var, str | None),
            document=suite.build_document(callables) if isinstance(suite, Suite) else None,
        )


def _list_paths(files: TraceFiles) -> list[StrPath]:
    return [files] if isinstance(files, str | os.PathLike) else list(files)
