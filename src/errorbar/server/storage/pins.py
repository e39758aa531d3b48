"""Resolve each suite's pinned run or branch to the stored runs and outcomes of its baseline."""

import shlex
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import delete, insert, literal, select

from errorbar.analysis.formatting import format_count
from errorbar.analysis.pooling import (
    MIN_BASELINE_TRIALS,
    PoolCandidate,
    build_branch_baseline,
    get_pool_role,
    is_versioned,
    select_consistent_members,
    select_pool_members,
    select_reference_run,
)
from errorbar.analysis.replacement import check_change, compare_baselines, format_change
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import get_branch_ineligibility_reason, validate_baseline
from errorbar.records.comparison import BaselineChange
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.run import RunHeader
from errorbar.records.server_api import BaselineCriteria, Pin, PinRequest, UploadResponse
from errorbar.records.snapshot import Snapshot, SourceRun
from errorbar.server.storage.database import AnyRow, ServerDatabase, format_timestamp, get_unix_time
from errorbar.server.storage.errors import NotFoundError
from errorbar.server.storage.file_cache import RunFileCache
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.runs import (
    NEWEST_FIRST,
    PENDING,
    RunRepository,
    SqlCondition,
    StoredRun,
    match_runs,
)
from errorbar.server.storage.tables import pins, runs

_MAX_CANDIDATES = 200


class BaselinePool(NamedTuple):
    """The stored runs that make up a server baseline."""

    reference_run: StoredRun
    """The run that defines the baseline's system and cases. It is not a member if it duplicates one."""
    members: list[StoredRun]
    """The runs whose trials are pooled, newest first."""

    @property
    def digest(self) -> str:
        return compute_digest(
            encode_canonical_json([run.sha256 for run in (self.reference_run, *self.members)])
        )


class BranchBaselineResolver:
    def __init__(
        self, database: ServerDatabase, run_repository: RunRepository, file_cache: RunFileCache
    ) -> None:
        self._database, self._run_repository, self._file_cache = database, run_repository, file_cache

    def find_baseline(
        self, project: ServerProject, branch_runs: SqlCondition, kind: BaselineCriteria
    ) -> BaselinePool | None:
        """Find the baseline for a gated run of `kind` among the runs that match `branch_runs`."""
        query = select(
            runs.c.source, runs.c.trials, runs.c.standing, runs.c.started, runs.c.id, runs.c.sha256
        )
        query = query.where(
            branch_runs,
            runs.c.splits == kind.splits,
            runs.c.stand_in <= literal(kind.stand_in),
            runs.c.other_judge <= literal(kind.other_judge),
        )
        # Query each pool role separately, so that gated runs cannot push the last recording past the limit.
        rows = [
            row
            for role in ("joins", "leads", "restarts")
            for row in self._database.fetch_all(
                query.where(runs.c.standing == role).order_by(*NEWEST_FIRST).limit(_MAX_CANDIDATES)
            )
        ]
        # On a branch with no recording, the first gated run is the anchor, however many follow it.
        first_gated_run = self._database.fetch_one(
            query.where(runs.c.standing == "leads").order_by(runs.c.started, runs.c.id).limit(1)
        )
        if first_gated_run and first_gated_run not in rows:
            rows.append(first_gated_run)
        rows.sort(key=lambda row: (row.started, row.id), reverse=True)
        hashes = {row.id: row.sha256 for row in rows}

        def compare_runs(old_id: str, new_id: str) -> BaselineChange:
            def compute_change() -> BaselineChange:
                old, new = (self._run_repository.get(project, run_id) for run_id in (old_id, new_id))
                outcomes = self._file_cache.get_snapshot
                return compare_baselines(outcomes(old), outcomes(new), old.header.gate.alpha)

            return self._file_cache.get_or_compute(
                hashes[new_id], f"change-{hashes[old_id]}", BaselineChange, compute_change
            )

        source, candidates = select_reference_run(
            [
                PoolCandidate(msgspec.json.decode(row.source, type=SourceRun), row.trials, row.standing)
                for row in rows
            ],
            compare_runs,
        )
        if source is None:
            return None
        reference_run = self._run_repository.get(project, source.run)
        members = select_pool_members(
            candidates, source, is_versioned(variant.config for variant in reference_run.header.variants)
        )
        pool = BaselinePool(
            reference_run, self._run_repository.get_many(project, [member.source.run for member in members])
        )
        return self._select_consistent_members(
            pool, sorted(member.source.run for member in members if member.role == "joins")
        )

    def find_pending_recording(self, project: ServerProject, suite: str, branch: str) -> StoredRun | None:
        """Find the newest pending recording that no later recording of the same kind has superseded."""
        query = select(runs.c.id, runs.c.standing, runs.c.splits, runs.c.stand_in, runs.c.other_judge)
        query = query.where(match_runs(project, suite, branch), runs.c.standing.in_((PENDING, "restarts")))
        recorded_kinds = set()
        for run_id, role, *kind in self._database.fetch_all(
            query.order_by(*NEWEST_FIRST).limit(_MAX_CANDIDATES)
        ):
            if role == PENDING and tuple(kind) not in recorded_kinds:
                return self._run_repository.get(project, run_id)
            recorded_kinds.add(tuple(kind))
        return None

    def _select_consistent_members(self, pool: BaselinePool, joining_run_ids: list[str]) -> BaselinePool:
        reference_run, members = pool

        def find_run_ids() -> list[str]:
            outcomes = self._file_cache.get_snapshot
            consistent_members = select_consistent_members(
                list(map(outcomes, members)),
                outcomes(reference_run),
                joining_run_ids,
                reference_run.header.gate.alpha,
            )
            return [member.sources[0].run for member in consistent_members]

        if len(members) == 1 and not joining_run_ids:
            return pool
        consistent_ids = self._file_cache.get_or_compute(
            pool.digest,
            f"agreeing-{compute_digest(encode_canonical_json(joining_run_ids))}",
            list[str],
            find_run_ids,
        )
        return BaselinePool(
            reference_run, [run for run in members if run.header.id in consistent_ids] or [reference_run]
        )


_RECORD_COMMAND = "errorbar baseline record --share"


class PinRepository:
    def __init__(
        self, database: ServerDatabase, run_repository: RunRepository, file_cache: RunFileCache
    ) -> None:
        self._database, self._run_repository, self._file_cache = database, run_repository, file_cache
        self._branch_resolver = BranchBaselineResolver(database, run_repository, file_cache)

    def list_pins(self, project: ServerProject) -> list[Pin]:
        query = select(pins).where(pins.c.project_id == project.id).order_by(pins.c.suite)
        return [self._build_pin(project, row) for row in self._database.fetch_all(query)]

    def find(self, project: ServerProject, suite: str) -> Pin | None:
        row = self._database.fetch_one(select(pins).where(_match_suite_pin(project, suite)))
        return self._build_pin(project, row) if row else None

    def get(self, project: ServerProject, suite: str) -> Pin:
        return self._build_pin(project, self._get_row(project, suite))

    def put(self, project: ServerProject, suite: str, choice: PinRequest, user: str) -> Pin:
        """Pin the run or branch in `choice`.

        Without `choice.accept`, a significant drop or fewer trials raises `UnacceptedChangeError`.
        """
        run = self._run_repository.get(project, choice.run) if choice.run else None
        if run:
            self._validate_pinned_run(run, suite)
        elif choice.branch and choice.accept:
            run = self._branch_resolver.find_pending_recording(project, suite, choice.branch)
        kind = BaselineCriteria.from_options(run.header.options) if run else None
        row = self._database.fetch_one(select(pins).where(_match_suite_pin(project, suite)))
        old = row and (
            self._resolve_pool(project, suite, row, kind) or self._resolve_pool(project, suite, row, None)
        )
        if old and run and run.header.options.outputs and not old.reference_run.header.options.outputs:
            raise InputError(f"The run {run.header.id} has --outputs, so it cannot gate a live system.")
        if run and choice.branch:
            self._run_repository.accept_recording(run)
        new = self._resolve_pool(project, suite, choice, kind)
        change = self._compare_pools(old, new) if old and new else None
        if change and not choice.accept:
            check_change(change)
        values = {"run": choice.run, "branch": choice.branch, "pinned": get_unix_time(), "pinned_by": user}
        with self._database.begin_write() as connection:
            connection.execute(delete(pins).where(_match_suite_pin(project, suite)))
            connection.execute(insert(pins).values(project_id=project.id, suite=suite, **values))
        return replace(self.get(project, suite), baseline_change=change)

    def remove(self, project: ServerProject, suite: str) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(pins).where(_match_suite_pin(project, suite)))

    def get_baseline_pool(
        self, project: ServerProject, suite: str, kind: BaselineCriteria | None
    ) -> BaselinePool:
        """Resolve the suite's pin for a run of `kind`. If `kind` is `None`, prefer runs without overrides."""
        row = self._get_row(project, suite)
        if pool := self._resolve_pool(project, suite, row, kind):
            return pool
        raise NotFoundError(
            f"The baseline of {suite!r} follows the branch {row.branch!r}, which has no sound run"
            f"{f' of the splits {kind.splits}' if kind and kind.splits else ''} yet. "
            f"On a clean checkout of it, run '{_RECORD_COMMAND}'."
        )

    def get_baseline_file(self, pool: BaselinePool) -> Path:
        """Return the path of `pool` as a baseline file, in the format that `baseline record` writes."""
        return self._file_cache.get_baseline_file(pool.digest, lambda: self._pool_outcomes(pool))

    def is_baseline(self, project: ServerProject, run: StoredRun) -> bool:
        """Return whether `run` is pinned, or deleting it would change the baseline of a followed branch."""
        header = run.header
        row = self._database.fetch_one(select(pins).where(_match_suite_pin(project, header.suite)))
        if row is None or row.run:
            return row is not None and row.run == header.id
        branch_runs = match_runs(project, header.suite, row.branch)
        splits = BaselineCriteria.from_options(header.options).splits
        return any(
            self._branch_resolver.find_baseline(project, branch_runs, kind)
            != self._branch_resolver.find_baseline(project, branch_runs & (runs.c.id != header.id), kind)
            for kind in (BaselineCriteria(splits, *flags) for flags in product((False, True), repeat=2))
        )

    def find_followed_baseline(self, project: ServerProject, header: RunHeader) -> BaselinePool | None:
        """Find the baseline that a run with `header` could change, if its branch is followed."""
        row = self._find_following_pin(project, header)
        return (
            self._resolve_pool(project, header.suite, row, BaselineCriteria.from_options(header.options))
            if row
            else None
        )

    def review_upload(
        self, project: ServerProject, run: StoredRun, previous: BaselinePool | None
    ) -> UploadResponse:
        """Accept a pending recording that is no worse than `previous`, and describe the upload's effect.

        `previous` is the result of `find_followed_baseline` from before the upload.
        """
        header, listing = run.header, run.build_listing(project)
        if self._find_following_pin(project, header) is None:
            return UploadResponse(listing, [])
        if previous and self._run_repository.is_pending(run):
            change = self._compare_pools(previous, BaselinePool(run, [run]))
            if change.drops or change.fewer_trials:
                command = shlex.join(
                    ["errorbar", "baseline", "pin", "--branch", str(header.origin.branch), "--accept"]
                )
                note = f"The server's baseline was not changed. {format_change(change)} To accept: {command}"
                return UploadResponse(listing, [note], change, pending=True)
            self._run_repository.accept_recording(run)
        current = self.find_followed_baseline(project, header)
        notes = list(_describe_membership(run, current))
        if previous and current and previous.reference_run != current.reference_run:
            change = self._compare_pools(previous, current)
            return UploadResponse(listing, [*notes, format_change(change)], change)
        return UploadResponse(listing, notes)

    def _find_following_pin(self, project: ServerProject, header: RunHeader) -> AnyRow | None:
        branch = header.origin.branch or ""
        return self._database.fetch_one(
            select(pins).where(_match_suite_pin(project, header.suite), pins.c.branch == branch)
        )

    def _pool_outcomes(self, pool: BaselinePool) -> Snapshot:
        outcomes = self._file_cache.get_snapshot
        return build_branch_baseline(list(map(outcomes, pool.members)), outcomes(pool.reference_run))

    def _compare_pools(self, old: BaselinePool, new: BaselinePool) -> BaselineChange:
        """Compare two pools. Count trials against `old.reference_run`, since gated runs grow a pool."""
        alpha, new_outcomes = old.reference_run.header.gate.alpha, self._pool_outcomes(new)
        change = compare_baselines(self._pool_outcomes(old), new_outcomes, alpha)
        if change.fewer_trials and old.members != [old.reference_run]:
            reference_change = compare_baselines(
                self._file_cache.get_snapshot(old.reference_run), new_outcomes, alpha
            )
            return replace(change, fewer_trials=reference_change.fewer_trials)
        return change

    def _get_row(self, project: ServerProject, suite: str) -> AnyRow:
        if row := self._database.fetch_one(select(pins).where(_match_suite_pin(project, suite))):
            return row
        raise NotFoundError(
            f"The project {project.name} has no baseline pinned for the suite {suite!r}. "
            "Run 'errorbar baseline pin RUN', or 'errorbar baseline pin --branch main'."
        )

    def _build_pin(self, project: ServerProject, row: AnyRow) -> Pin:
        pool = self._resolve_pool(project, row.suite, row, None)
        return Pin(
            suite=row.suite,
            run=row.run,
            branch=row.branch,
            pinned=format_timestamp(row.pinned),
            pinned_by=row.pinned_by,
            runs=[run.header.id for run in pool.members] if pool else [],
        )

    def _resolve_pool(
        self, project: ServerProject, suite: str, pin: AnyRow | PinRequest, kind: BaselineCriteria | None
    ) -> BaselinePool | None:
        if pin.run:
            return BaselinePool(run := self._run_repository.get(project, pin.run), [run])
        if kind is None:
            default_pool = self._resolve_pool(project, suite, pin, BaselineCriteria())
            return default_pool or self._resolve_pool(project, suite, pin, BaselineCriteria("", True, True))
        return self._branch_resolver.find_baseline(project, match_runs(project, suite, pin.branch), kind)

    def _validate_pinned_run(self, run: StoredRun, suite: str) -> None:
        if run.header.filtered:
            raise InputError(f"The run {run.header.id} is filtered, so the other cases would go ungated.")
        validate_baseline(self._file_cache.get_snapshot(run), suite, run.header.gate)


def _describe_membership(run: StoredRun, pool: BaselinePool | None) -> Iterator[str]:
    """Yield notes on whether the branch baseline `pool` includes `run`, and if not, why."""
    branch = run.header.origin.branch
    if pool is None or run not in pool.members:
        yield f"The baseline follows {branch}, but leaves out this run: {_get_exclusion_reason(run, pool)}."
        return
    pooled_note = f", pooled with {len(pool.members) - 1} more" if len(pool.members) > 1 else ""
    yield f"The baseline follows {branch}, and is now this run{pooled_note}."
    if (
        trials := sum(member.header.repeat for member in pool.members)
    ) < MIN_BASELINE_TRIALS and not run.header.gate.strict:
        trials_note = f"It has about {format_count(trials, 'trial')} per case"
        yield (
            f"{trials_note}, which may be too few to detect a single broken case. "
            f"To record more: {_RECORD_COMMAND}"
        )


def _get_exclusion_reason(run: StoredRun, pool: BaselinePool | None) -> str:
    if reason := get_branch_ineligibility_reason(run.header, run.end):
        return reason
    if get_pool_role(run.header) == "joins":
        return (
            f"a gated run of under {MIN_BASELINE_TRIALS} trials per case can only add fresh trials to the "
            "same system's"
        )
    if pool and run == pool.reference_run:
        return "it has another run's seed, or replayed cached responses"
    if pool and run.header.repeat < pool.reference_run.header.repeat:
        return (
            "a run with fewer trials per case than the baseline "
            "can only add fresh trials to the same system's"
        )
    return "it is significantly worse than the baseline, or the branch has a newer run or commit"


def _match_suite_pin(project: ServerProject, suite: str) -> SqlCondition:
    return (pins.c.project_id == project.id) & (pins.c.suite == suite)
