"""The commands as functions that work with or without an event loop, and raise `InputError`."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from msgspec import Meta
from msgspec.structs import asdict

from errorbar import operations
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.escaping import escape_plain
from errorbar.library.options import (
    PLAN_KEYWORDS,
    AcceptKeywords,
    PlanKeywords,
    ReadKeywords,
    RunKeywords,
    convert_argument,
    parse_read_keywords,
    parse_run_keywords,
)
from errorbar.library.results import BaselineResult, ForecastResult, Report, VerdictError
from errorbar.library.suites import Suite
from errorbar.operations import sharing
from errorbar.operations.preparation import prepare_run
from errorbar.operations.running import execute_run
from errorbar.operations.sources import BASELINE, StrPath
from errorbar.records.report import BaselineSummary
from errorbar.records.settings import Fraction
from errorbar.store import LATEST, StateDirectory, get_baseline_path
from errorbar.store.acceptances import get_test_suite_path
from errorbar.suite import read_suite_name
from errorbar.user_code import CALLABLE_REGISTRY, CALLER_LOOP, CallableRegistry

_LOG = logging.getLogger("errorbar")


class _LoggingMonitor(RunMonitor):
    """A monitor that sends a run's notices to the `errorbar` logger."""

    def on_retry_wait(self, provider: str, wait_s: float, cause: str) -> None:
        self.on_notice(f"{provider}: trying again in {wait_s:.0f} s: {cause}")

    def on_notice(self, message: str) -> None:
        _LOG.info("%s", escape_plain(message))


class BackgroundJob[T]:
    """A run on a background thread. On interruption it waits for the run file to close, to allow a resume."""

    def __init__(self, function: Callable[[RunMonitor], T]) -> None:
        self._function = function
        self._monitor = _LoggingMonitor()
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run(self) -> T:
        self._start_thread(None)
        try:
            self._wait_for_future()
        except BaseException as interruption:
            self._monitor.interrupt()
            interruption.add_note("To finish this run, call it again with resume=True.")
            self._wait_for_future()
            raise
        return self._future.result()

    async def run_async(self) -> T:
        self._start_thread(asyncio.get_running_loop())
        future = asyncio.wrap_future(self._future)
        try:
            await asyncio.wait([future])
        except BaseException:
            self._monitor.interrupt()
            await asyncio.wait([future])
            future.exception()
            raise
        return future.result()

    def _wait_for_future(self) -> None:
        # Poll with a short timeout, because a notebook's interrupt does not end a blocking wait.
        while not self._future.done():
            concurrent.futures.wait([self._future], timeout=0.1)

    def _start_thread(self, loop: asyncio.AbstractEventLoop | None) -> None:
        def run_function() -> None:
            CALLER_LOOP.set(loop)
            try:
                self._future.set_result(self._function(self._monitor))
            except BaseException as error:
                self._future.set_exception(error)

        self._future.set_running_or_notify_cancel()
        threading.Thread(target=contextvars.copy_context().run, args=(run_function,), daemon=True).start()


SuiteArgument = Suite | StrPath | None
SourceArgument = StrPath | Report | Sequence[StrPath | Report] | Any
"""A run, a baseline, another tool's results, several repeats of those, or a pandas or polars data frame."""
RecordingMode = Literal["replace", "update", "deepen"]

_Count = Annotated[int, Meta(ge=1)]


def run(suite: SuiteArgument = None, *, resume: bool = False, **options: Unpack[RunKeywords]) -> Report:
    """Run a suite, store the run in its directory, and return the report, whatever its verdict."""
    return _create_run_job(suite, resume, options).run()


async def run_async(
    suite: SuiteArgument = None, *, resume: bool = False, **options: Unpack[RunKeywords]
) -> Report:
    """Run a suite like `run`, with its async functions on the caller's event loop."""
    return await _create_run_job(suite, resume, options).run_async()


def record_baseline(
    suite: SuiteArgument = None,
    *,
    mode: RecordingMode = "replace",
    out: StrPath | None = None,
    accept: bool = False,
    accept_failing: bool = False,
    accept_noise: bool = False,
    resume: bool = False,
    **options: Unpack[RunKeywords],
) -> BaselineResult:
    """Run a suite and write its baseline. Raise `VerdictError` if the run is not a valid baseline.

    `accept`, or its alias `accept_failing`, allows a significant drop from the existing baseline.
    """
    return _create_recording_job(
        suite, mode, out, accept or accept_failing, accept_noise, resume, options
    ).run()


async def record_baseline_async(
    suite: SuiteArgument = None,
    *,
    mode: RecordingMode = "replace",
    out: StrPath | None = None,
    accept: bool = False,
    accept_failing: bool = False,
    accept_noise: bool = False,
    resume: bool = False,
    **options: Unpack[RunKeywords],
) -> BaselineResult:
    """Record a baseline like `record_baseline`, with async functions on the caller's event loop."""
    return await _create_recording_job(
        suite, mode, out, accept or accept_failing, accept_noise, resume, options
    ).run_async()


def accept(
    *cases: str,
    reason: str,
    tags: Sequence[str] = (),
    suite: SuiteArgument = None,
    **options: Unpack[AcceptKeywords],
) -> Path:
    """Accept an intended change to `cases`, and record them again if the suite has a baseline.

    Return the file to commit: the acceptance for runs against git, or else the baseline.
    """

    def accept_change(monitor: RunMonitor) -> Path:
        with open_callable_registry() as callables:
            accepted = operations.accept_cases(
                convert_argument("cases", cases, tuple[str, ...]),
                convert_argument("reason", reason, str),
                tags=convert_argument("tags", tags, tuple[str, ...]),
                suite=suite.path if isinstance(suite, Suite) else suite,
                options=parse_run_keywords(options, callables),
                monitor=monitor,
                document=suite.build_document(callables) if isinstance(suite, Suite) else None,
            )
        if accepted.baseline is None:
            return accepted.path or get_baseline_path(get_test_suite_path(Path.cwd()))
        if not isinstance(accepted.baseline, BaselineSummary):
            raise VerdictError(Report.from_record(accepted.baseline))
        return accepted.path or Path(accepted.baseline.path)

    return BackgroundJob(accept_change).run()


def report(
    source: SourceArgument = LATEST, *, suite: SuiteArgument = None, **options: Unpack[ReadKeywords]
) -> Report:
    """Report on the existing results in `source`. `suite` locates `latest`, `baseline` and run ids."""
    gate, keywords = parse_read_keywords(options)
    return Report.from_record(
        operations.report_results(
            _resolve_source(source, suite), gate, suite=_get_suite_location(suite), **keywords
        )
    )


def diff(
    base: SourceArgument,
    head: SourceArgument,
    *,
    suite: SuiteArgument = None,
    rerun: tuple[SourceArgument, SourceArgument] | None = None,
    **options: Unpack[ReadKeywords],
) -> Report:
    """Test whether `head` is worse than `base`. `rerun` is an independent repeat of each."""
    gate, keywords = parse_read_keywords(options)
    rerun_sources = (
        None if rerun is None else (_resolve_source(rerun[0], suite), _resolve_source(rerun[1], suite))
    )
    sides = _resolve_source(base, suite), _resolve_source(head, suite)
    return Report.from_record(
        operations.diff_results(
            *sides, gate, suite=_get_suite_location(suite), rerun=rerun_sources, **keywords
        )
    )


def rank(*sources: SourceArgument, suite: SuiteArgument = None, **options: Unpack[ReadKeywords]) -> Report:
    """Rank every system in `sources`. The order is in the report's `ranking`."""
    gate, keywords = parse_read_keywords(options)
    if len(sources) == 1 and isinstance(sources[0], list | tuple):
        sources = tuple(sources[0])
    results = [_resolve_source(source, suite) for source in sources or [LATEST]]
    return Report.from_record(
        operations.rank_results(results, gate, suite=_get_suite_location(suite), **keywords), ranked=True
    )


def plan(
    suite: SuiteArgument = None,
    *,
    rate: float | None = None,
    cases: int | None = None,
    replicates: int | None = None,
    **options: Unpack[PlanKeywords],
) -> ForecastResult:
    """Estimate the minimum detectable drop and the gate's cost, from the baseline, last run or `rate`."""
    if isinstance(suite, Suite) and isinstance(against := options.get("against"), str):
        options["against"] = against if against == BASELINE else _resolve_reference(against, suite)
    with open_callable_registry() as callables:
        forecast = operations.forecast_suite(
            suite.path if isinstance(suite, Suite) else suite,
            parse_run_keywords(options, callables, PLAN_KEYWORDS),
            rate=convert_argument("rate", rate, Fraction | None),
            cases=convert_argument("cases", cases, _Count | None),
            replicates=convert_argument("replicates", replicates, _Count | None),
            document=suite.build_document(callables) if isinstance(suite, Suite) else None,
        )
    return ForecastResult(**asdict(forecast))


@contextlib.contextmanager
def open_callable_registry() -> Iterator[CallableRegistry]:
    token = CALLABLE_REGISTRY.set(callables := CallableRegistry())
    try:
        yield callables
    finally:
        CALLABLE_REGISTRY.reset(token)


def share(report: Report) -> str:
    """Upload the run of `report` to the team server, and return its URL."""
    return sharing.share_run(report.get_run_file()).link


def _create_run_job(
    suite_argument: SuiteArgument, resume: bool, options: Mapping[str, Any]
) -> BackgroundJob[Report]:
    suite = Suite("." if suite_argument is None else suite_argument)

    def run_suite(monitor: RunMonitor) -> Report:
        with open_callable_registry() as callables:
            document = suite.build_document(callables)
            run_context = prepare_run(
                suite.path, parse_run_keywords(options, callables), resume=resume, document=document
            )
            if run_context.options.recording:
                raise InputError("resume: the last run was a recording. Finish it with record_baseline.")
            return Report.from_record(execute_run(run_context, monitor)[1])

    return BackgroundJob(run_suite)


def _create_recording_job(
    suite_argument: SuiteArgument,
    mode: RecordingMode,
    out: StrPath | None,
    accept: bool,
    accept_noise: bool,
    resume: bool,
    options: Mapping[str, Any],
) -> BackgroundJob[BaselineResult]:
    suite = Suite("." if suite_argument is None else suite_argument)
    if options.get("against") is not None:
        raise InputError("against: record_baseline does not accept this argument.")

    def record_suite(monitor: RunMonitor) -> BaselineResult:
        with open_callable_registry() as callables:
            document = suite.build_document(callables)
            result = operations.record_baseline(
                suite.path,
                parse_run_keywords(options, callables),
                mode=convert_argument("mode", mode, RecordingMode),
                out=out,
                accept=accept,
                accept_noise=accept_noise,
                resume=resume,
                monitor=monitor,
                document=document,
            )
        if not isinstance(result, BaselineSummary):
            raise VerdictError(Report.from_record(result))
        return BaselineResult(**asdict(result))

    return BackgroundJob(record_suite)


def _get_suite_location(suite: SuiteArgument) -> StrPath | None:
    return suite.path.parent if isinstance(suite, Suite) else suite


def _resolve_source(source: SourceArgument, suite: SuiteArgument) -> Any:
    """Return a data frame unchanged, and convert any other `source` to one reference or a list of them."""
    if hasattr(source, "columns"):
        return source
    if isinstance(source, list | tuple) and source and not any(hasattr(item, "columns") for item in source):
        return [_resolve_reference(item, suite) for item in source]
    return _resolve_reference(source, suite)


def _resolve_reference(source: object, suite: SuiteArgument) -> str:
    """Convert a report or path to a run reference. Resolve `baseline` and `latest` for a `Suite` object."""
    if isinstance(source, Report):
        return source.source
    if not isinstance(source, str | os.PathLike):
        type_name = type(source).__name__
        raise InputError(f"expected a report, a run, a file or one data frame, and found a {type_name}.")
    reference: str = os.fspath(source)
    target, separator, variant = reference.partition("#")
    if not isinstance(suite, Suite) or target not in (BASELINE, LATEST):
        return reference
    if target == BASELINE:
        return f"{get_baseline_path(suite.path)}{separator}{variant}"
    name = read_suite_name(suite.path, suite.build_document(CallableRegistry()))
    return f"{StateDirectory(suite.path.parent).find_run(LATEST, name)}{separator}{variant}"
