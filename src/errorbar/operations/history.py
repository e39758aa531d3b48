"""Select the runs that make up a suite's history, and load the history of locally stored runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from errorbar.analysis.history import build_history, get_exclusion_reason, measure_variants
from errorbar.errors import InputError
from errorbar.operations.sources import StrPath, resolve_state_directory
from errorbar.records.listings import CaseKeys, ExcludedRun, HistoryScope, SuiteHistory, VariantMeasurement
from errorbar.records.run import RunFooter, RunHeader
from errorbar.store import read_run

MAX_HISTORY_RUNS = 100
MAX_HISTORY_BYTES = 200_000_000


class HistoryCandidate[R](NamedTuple):
    """A run that may enter a history. `run` is the caller's handle for loading it."""

    run: R
    run_id: str
    header: RunHeader
    end: RunFooter | None


class HistorySelection[R](NamedTuple):
    """The runs to load for a history, newest first. It is hashable, so it can be a cache key."""

    runs: tuple[R, ...]
    excluded: tuple[ExcludedRun, ...]
    older_count: int


def select_history_runs[R](
    candidates: Iterable[HistoryCandidate[R]],
    total_count: int,
    get_size: Callable[[R], int],
    max_size: int,
    *,
    look_ahead: bool,
) -> HistorySelection[R]:
    """Select the newest comparable `candidates`, up to `MAX_HISTORY_RUNS` and a total size of `max_size`.

    The size limit never leaves fewer than two runs. With `look_ahead`, selection stops at the comparable
    run that would exceed a limit. Without it, selection stops after the run that reaches one.
    """
    selected: list[R] = []
    excluded: list[ExcludedRun] = []
    total_size = 0
    for run, run_id, header, end in candidates:
        reason = get_exclusion_reason(header, end)
        size = 0 if reason else get_size(run)
        checked_size = total_size + size if look_ahead else total_size
        is_full = len(selected) == MAX_HISTORY_RUNS or (len(selected) > 1 and checked_size > max_size)
        if is_full and not (look_ahead and reason):
            break
        if reason:
            excluded.append(ExcludedRun(run_id, reason))
        else:
            selected.append(run)
            total_size += size
    return HistorySelection(tuple(selected), tuple(excluded), total_count - len(selected) - len(excluded))


class _RunFileVersion(NamedTuple):
    """A cache key that changes when the run file does."""

    path: Path
    modified_ns: int
    size: int


def load_local_history(
    suite: StrPath | None, scope: HistoryScope | None = None
) -> tuple[dict[HistoryScope, int], SuiteHistory | None]:
    """Return the run count of each scope, and the history of `scope` (default: that of the newest run)."""
    state_directory, suite_name = resolve_state_directory(suite)
    by_scope = defaultdict[HistoryScope, list[HistoryCandidate[Path]]](list)
    for path, header, end in state_directory.iter_runs(suite_name, on_unreadable=lambda _: None):
        candidate = HistoryCandidate(path, path.stem, header, end)
        by_scope[HistoryScope(header.suite, header.origin.branch or "")].append(candidate)
    run_counts = {key: len(candidates) for key, candidates in by_scope.items()}
    scope = scope or next(iter(run_counts), None)
    if scope is None or scope not in run_counts:
        return run_counts, None
    paths, excluded, older_count = select_history_runs(
        by_scope[scope],
        run_counts[scope],
        lambda path: path.stat().st_size,
        MAX_HISTORY_BYTES,
        look_ahead=True,
    )
    files = tuple(map(_stat_run_file, paths))
    return run_counts, _load_history(scope, HistorySelection(files, excluded, older_count))


def _stat_run_file(path: Path) -> _RunFileVersion:
    status = path.stat()
    return _RunFileVersion(path.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _load_history(scope: HistoryScope, selection: HistorySelection[_RunFileVersion]) -> SuiteHistory:
    measurements, unreadable = [], []
    for file in reversed(selection.runs):
        try:
            measurements += _load_measurements(file)
        except InputError as error:
            unreadable.append(ExcludedRun(file.path.stem, str(error)))
    return build_history(scope, measurements, [*selection.excluded, *unreadable], selection.older_count)


@lru_cache(maxsize=3 * MAX_HISTORY_RUNS)
def _load_measurements(file: _RunFileVersion) -> list[VariantMeasurement]:
    # The viewer looks a run up by its file name.
    return [
        replace(measurement, run=file.path.stem, cases=_intern_case_keys(measurement.cases))
        for measurement in measure_variants(read_run(file.path))
    ]


@lru_cache(maxsize=8)
def _intern_case_keys(cases: CaseKeys) -> CaseKeys:
    """Return a shared copy of `cases`, which most runs of a suite have in common."""
    return cases
