"""State that the REST API and the pages share: storage, each project's run catalog and error statuses."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import Any, overload

from msgspec.structs import replace
from starlette.requests import Request

from errorbar.analysis.history import build_history
from errorbar.analysis.replacement import UnacceptedChangeError
from errorbar.errors import InputError
from errorbar.importers import ReadOptions
from errorbar.operations.history import (
    MAX_HISTORY_RUNS,
    HistoryCandidate,
    HistorySelection,
    select_history_runs,
)
from errorbar.operations.run_catalog import RunCatalog
from errorbar.records.listings import HistoryScope, RunListing, SuiteHistory
from errorbar.records.server_api import BaselineCriteria
from errorbar.records.settings import StatisticalMethods
from errorbar.records.views import ReportView
from errorbar.server.storage import ServerStorage
from errorbar.server.storage.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    PayloadTooLargeError,
    TooManyRequestsError,
)
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.runs import SqlCondition, StoredRun, match_runs
from errorbar.viewer.run_pages import MAX_BASE_CHOICES, RunPages

_MAX_CACHED_PROJECTS = 8
_MAX_CONCURRENT_ANALYSES = 2
_ERROR_STATUSES = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    UnacceptedChangeError: HTTPStatus.CONFLICT,
    PayloadTooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    TooManyRequestsError: HTTPStatus.TOO_MANY_REQUESTS,
    ForbiddenError: HTTPStatus.FORBIDDEN,
}


class AppState:
    def __init__(self, storage: ServerStorage) -> None:
        self.storage = storage
        self.analysis_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_ANALYSES)
        self.get_catalog = lru_cache(_MAX_CACHED_PROJECTS)(partial(ProjectRunCatalog, storage))


def get_app_state(request: Request) -> AppState:
    state: AppState = request.app.state.errorbar
    return state


def get_error_status(error: InputError) -> HTTPStatus:
    return _ERROR_STATUSES.get(type(error), HTTPStatus.UNPROCESSABLE_ENTITY)


def reject_nul_characters(request: Request, form_values: Iterable[str] = ()) -> None:
    """Raise `InputError` for a NUL character in the request, since PostgreSQL cannot store or query one."""
    if any(
        "\0" in text
        for text in chain(request.path_params.values(), request.query_params.values(), form_values)
    ):
        raise InputError("The request contains a NUL character.")


_MAX_HISTORY_CASES = 200_000


class ProjectRunCatalog(RunCatalog):
    def __init__(self, storage: ServerStorage, project: ServerProject) -> None:
        super().__init__([], None, ReadOptions(), StatisticalMethods())
        self._storage, self._project = storage, project
        self.pages = RunPages(self, self._list_newest_runs, "the pinned baseline")
        self._load_cached_history = lru_cache(8)(self._load_history)

    def has_run(self, key: str) -> bool:
        return self._storage.run_repository.find(self._project, key) is not None

    def find_baseline_file(self, head: ReportView) -> Path | None:
        """Return the pinned baseline's file, or `None` if there is none or `head` is part of it."""
        assert head.run is not None
        header, pins = head.run.header, self._storage.pins
        with contextlib.suppress(NotFoundError):
            pool = pins.get_baseline_pool(
                self._project, header.suite, BaselineCriteria.from_options(header.options)
            )
            if all(run.header.id != header.id for run in (pool.reference_run, *pool.members)):
                self._storage.file_cache.get_run_file(
                    self._storage.run_repository.get(self._project, header.id), pool.members[:1]
                )
                return pins.get_baseline_file(pool)
        return None

    def compare_runs(self, base: str, key: str, head: ReportView) -> ReportView:
        """Compare two runs, and remove the confirmation commands, which contain server file paths."""
        view = super().compare_runs(base, key, head)
        pairs = [
            replace(pair, receipt=pair.receipt and replace(pair.receipt, command=None))
            for pair in view.report.comparisons
        ]
        return replace(view, report=replace(view.report, comparisons=pairs))

    def search_runs(self, search_text: str) -> Sequence[RunListing]:
        return _LazyRunListings(self._storage, match_runs(self._project, search_text=search_text))

    def get_history(self, scope: HistoryScope, run_count: int) -> SuiteHistory:
        """Return the history of `scope`, which has `run_count` runs in total."""
        newest = self._storage.run_repository.list_newest(
            match_runs(self._project, *scope), 2 * MAX_HISTORY_RUNS
        )
        selection = select_history_runs(
            (HistoryCandidate(run, run.header.id, run.header, run.end) for run in newest),
            run_count,
            lambda run: run.header.cases * len(run.header.variants),
            _MAX_HISTORY_CASES,
            look_ahead=False,
        )
        return self._load_cached_history(scope, selection)

    def _load_history(self, scope: HistoryScope, selection: HistorySelection[StoredRun]) -> SuiteHistory:
        measurements = [
            measurement
            for run in reversed(selection.runs)
            for measurement in self._storage.file_cache.get_measurements(run)
        ]
        return build_history(scope, measurements, selection.excluded, selection.older_count)

    def _resolve_reference(self, key: str) -> str:
        run = self._storage.run_repository.get(self._project, key)
        bases = (
            self._storage.run_repository.get_many(self._project, run.base_runs)[:1] if run.base_runs else []
        )
        return str(self._storage.file_cache.get_run_file(run, bases))

    def _list_newest_runs(self, suite: str) -> Iterator[RunListing]:
        stored_runs = self._storage.run_repository.list_newest(
            match_runs(self._project, suite), MAX_BASE_CHOICES + 1
        )
        return (RunListing.from_header(run.header, run.end) for run in stored_runs)


class _LazyRunListings(Sequence[RunListing]):
    """A sequence of run listings that queries only the requested slice."""

    def __init__(self, storage: ServerStorage, condition: SqlCondition) -> None:
        self._run_repository, self._condition, self._count = (
            storage.run_repository,
            condition,
            storage.run_repository.count(condition),
        )

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> RunListing: ...
    @overload
    def __getitem__(self, index: slice) -> list[RunListing]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, int):
            return self[index : index + 1 or None][0]
        start, stop, _ = index.indices(self._count)
        return [
            RunListing.from_header(run.header, run.end)
            for run in self._run_repository.list_newest(self._condition, stop - start, start)
        ]
