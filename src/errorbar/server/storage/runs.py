"""Validate an uploaded run, and store it with its content in one transaction."""

import gzip
import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Self

import msgspec
from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict
from sqlalchemy import ColumnElement, delete, func, insert, select, tuple_, update

from errorbar.analysis import build_report, build_snapshot, record_gate_decisions
from errorbar.analysis.history import measure_variants
from errorbar.analysis.pooling import get_pool_role
from errorbar.errors import InputError, StoreError
from errorbar.operations.baseline_selection import get_branch_ineligibility_reason
from errorbar.parsing.location import format_path
from errorbar.records.listings import HistoryScope, RunListing, VariantMeasurement
from errorbar.records.run import RunFooter, RunHeader
from errorbar.records.server_api import (
    MAX_RUN_BYTES,
    MAX_UPLOAD_TRIALS,
    BaselineCriteria,
    RunId,
    SharedRun,
    SuiteOrBranchName,
)
from errorbar.records.snapshot import Snapshot
from errorbar.server.storage.database import AnyRow, ServerDatabase, format_timestamp, get_unix_time
from errorbar.server.storage.errors import ConflictError, NotFoundError, PayloadTooLargeError
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.tables import chunks, runs
from errorbar.store import read_run
from errorbar.store.run_file import read_header_and_footer

_READ_BLOCK_BYTES = 1 << 20
_MAX_CLOCK_SKEW_S = 600


class ValidatedUpload(Struct, frozen=True, kw_only=True):
    file: Path
    sha256: str
    size: int
    header: RunHeader
    end: RunFooter
    started: int
    base_runs: list[str]
    outcomes: Snapshot
    measurements: list[VariantMeasurement]


def decompress_upload(compressed_path: Path, output_path: Path) -> None:
    try:
        with gzip.open(compressed_path) as source, output_path.open("wb") as file:
            while block := source.read(_READ_BLOCK_BYTES):
                if file.tell() + len(block) > MAX_RUN_BYTES:
                    raise PayloadTooLargeError(f"A run must be at most {MAX_RUN_BYTES >> 30} GiB.")
                file.write(block)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The body is not valid gzip: {error}.") from None


def validate_upload(file: Path) -> ValidatedUpload:
    """Parse `file`, and raise `InputError` unless it is a complete, valid run."""
    try:
        return _parse_upload(file)
    except InputError as error:
        raise type(error)(str(error).replace(format_path(file), "the upload")) from None
    except (ValueError, LookupError, ArithmeticError) as error:
        raise InputError(f"The run's records are inconsistent: {error!r}.") from None


def _parse_upload(file: Path) -> ValidatedUpload:
    header, end = read_header_and_footer(file) or (None, None)
    if header is None or end is None or not _ends_with_newline(file):
        raise InputError("The run file is incomplete: its header or end record is missing.")
    if header.options.shard:
        raise InputError("The file is one shard of a run. Merge the shards, and share the merged run.")
    _validate_header_identifiers(header)
    run = read_run(file)
    if sum(map(sum, run.planned_trials.values())) > MAX_UPLOAD_TRIALS:
        raise PayloadTooLargeError(f"A run must have at most {MAX_UPLOAD_TRIALS:,} trials.")
    if not run.cases or not run.trials:
        raise InputError("The run has no case, or no variant.")
    if header.sampling != "fixed" and run.rulings is None:
        record_gate_decisions(run)
    # Reject a run whose report cannot be built.
    build_report(run, header.gate)
    with file.open("rb") as content:
        sha256 = hashlib.file_digest(content, "sha256").hexdigest()
    return ValidatedUpload(
        file=file,
        sha256=sha256,
        size=file.stat().st_size,
        header=header,
        end=end,
        started=_parse_start_time(header),
        base_runs=[source.run for source in run.baseline.sources] if run.baseline else [],
        outcomes=build_snapshot(run),
        measurements=measure_variants(run),
    )


def _parse_start_time(header: RunHeader) -> int:
    """Return the start time in Unix seconds. Reject a future time, which would sort as the newest."""
    started = int(datetime.fromisoformat(header.started).timestamp())
    if not 0 <= started <= get_unix_time() + _MAX_CLOCK_SKEW_S:
        raise InputError(
            f"The run started at {header.started}, "
            f"and the server's time is {format_timestamp(get_unix_time())}. Check both clocks."
        )
    return started


def _ends_with_newline(file: Path) -> bool:
    with file.open("rb") as content:
        content.seek(-1, 2)
        return content.read() == b"\n"


def _validate_header_identifiers(header: RunHeader) -> None:
    names = {
        "id": (header.id, RunId),
        "suite": (header.suite, SuiteOrBranchName),
        "branch": (header.origin.branch, SuiteOrBranchName | None),
    }
    for field_name, (value, field_type) in names.items():
        try:
            convert(value, field_type)
        except ValidationError as error:
            raise InputError(f"The run's {field_name} cannot be stored: {error}.") from None


NEWEST_FIRST = runs.c.started.desc(), runs.c.id.desc()

PENDING = "pending"
"""The pool role of a recording that is not part of its branch's baseline until it is accepted."""

_CHUNK_BYTES = 4 << 20

SqlCondition = ColumnElement[bool]


class StoredRun(Struct, frozen=True):
    number: int
    sha256: str
    header: RunHeader
    end: RunFooter
    base_runs: list[str]
    shared: int
    shared_by: str

    def __hash__(self) -> int:
        return hash(self.sha256)

    @classmethod
    def from_row(cls, row: AnyRow) -> Self:
        header, end = (
            msgspec.json.decode(row.header, type=RunHeader),
            msgspec.json.decode(row.ending, type=RunFooter),
        )
        base_runs = msgspec.json.decode(row.base_runs, type=list[str])
        return cls(row.number, row.sha256, header, end, base_runs, row.shared, row.shared_by)

    def build_listing(self, project: ServerProject) -> SharedRun:
        page = f"{project.url_path}/runs/{self.header.id}"
        listing = asdict(RunListing.from_header(self.header, self.end))
        return SharedRun(**listing, shared=format_timestamp(self.shared), shared_by=self.shared_by, page=page)


def match_runs(
    project: ServerProject, suite: str | None = None, branch: str | None = None, search_text: str = ""
) -> SqlCondition:
    condition = runs.c.project_id == project.id
    for column, value in ((runs.c.suite, suite), (runs.c.branch, branch)):
        condition = condition if value is None else condition & (column == value)
    return (
        condition & runs.c.searched.contains(search_text.lower(), autoescape=True)
        if search_text
        else condition
    )


def build_older_runs_condition(run: StoredRun) -> SqlCondition:
    """Return the condition for runs older than `run`, for keyset pagination."""
    runs_alias = runs.alias()
    sort_key = select(runs_alias.c.started, runs_alias.c.id).where(runs_alias.c.number == run.number)
    return tuple_(runs.c.started, runs.c.id) < sort_key.scalar_subquery()


class RunRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def find(self, project: ServerProject, run_id: str) -> StoredRun | None:
        return next(iter(self.get_many(project, [run_id])), None)

    def get(self, project: ServerProject, run_id: str) -> StoredRun:
        if stored_run := self.find(project, run_id):
            return stored_run
        raise NotFoundError(f"The project {project.name} has no run {run_id!r}.")

    def get_many(self, project: ServerProject, run_ids: Sequence[str]) -> list[StoredRun]:
        return self.list_newest(match_runs(project) & runs.c.id.in_(run_ids), len(run_ids))

    def list_newest(self, condition: SqlCondition, limit: int, offset: int = 0) -> list[StoredRun]:
        # Paginate on the index first, and read full rows only for the selected page.
        page = select(runs.c.number).where(condition).order_by(*NEWEST_FIRST).limit(limit).offset(offset)
        rows = self._database.fetch_all(select(runs).where(runs.c.number.in_(page)).order_by(*NEWEST_FIRST))
        return list(map(StoredRun.from_row, rows))

    def count(self, condition: SqlCondition) -> int:
        return int(self._database.fetch_all(select(func.count()).where(condition))[0][0])

    def count_by_scope(self, project: ServerProject) -> dict[HistoryScope, int]:
        """Count the runs of each suite and branch, most recently active first."""
        query = select(runs.c.suite, runs.c.branch, func.count()).where(match_runs(project))
        query = query.group_by(runs.c.suite, runs.c.branch).order_by(func.max(runs.c.started).desc())
        return {
            HistoryScope(suite, branch): count for suite, branch, count in self._database.fetch_all(query)
        }

    def add(
        self, project: ServerProject, upload: ValidatedUpload, user: str, *, pending: bool = False
    ) -> bool:
        """Store `upload` and return whether anything changed. A resumed run replaces the prefix it extends.

        With `pending`, a recording is stored as `PENDING`, unless it has already been accepted.
        """
        with upload.file.open("rb") as file:
            compressed_chunks = [
                zlib.compress(block, 3) for block in iter(lambda: file.read(_CHUNK_BYTES), b"")
            ]
        same_id = match_runs(project) & (runs.c.id == upload.header.id)
        with self._database.begin_write() as connection:
            if old := connection.execute(
                select(runs.c.sha256, runs.c.size, runs.c.standing).where(same_id)
            ).first():
                if old.sha256 == upload.sha256:
                    return False
                if _hash_prefix(upload, old.size) != old.sha256:
                    raise ConflictError(f"The server has a run {upload.header.id} with other or more trials.")
                connection.execute(delete(runs).where(same_id))
            values = _build_run_row(upload) | {
                "project_id": project.id,
                "shared": get_unix_time(),
                "shared_by": user,
            }
            if pending and values["standing"] == "restarts" and not (old and old.standing == "restarts"):
                values["standing"] = PENDING
            number = connection.scalar(insert(runs).values(values).returning(runs.c.number))
            for chunk_index, block in enumerate(compressed_chunks):
                connection.execute(
                    insert(chunks).values(run_number=number, position=chunk_index, deflated=block)
                )
        return True

    def remove(self, run: StoredRun, is_baseline: Callable[[], bool]) -> None:
        """Delete `run` unless `is_baseline()`, which is called under the write lock to avoid a race."""
        with self._database.begin_write() as connection:
            if is_baseline():
                raise ConflictError(
                    f"The run {run.header.id} is its suite's baseline, or part of it. "
                    "Record or pin another baseline, or unpin this one, first."
                )
            connection.execute(delete(runs).where(runs.c.number == run.number))

    def is_pending(self, run: StoredRun) -> bool:
        query = select(runs.c.number).where(runs.c.number == run.number, runs.c.standing == PENDING)
        return self._database.fetch_one(query) is not None

    def accept_recording(self, run: StoredRun) -> None:
        with self._database.begin_write() as connection:
            pending = (runs.c.number == run.number) & (runs.c.standing == PENDING)
            connection.execute(update(runs).where(pending).values(standing="restarts"))

    def copy_content(self, run: StoredRun, destination: IO[bytes]) -> None:
        content_hash = hashlib.sha256()
        for block in self._iter_chunks(run):
            content_hash.update(block)
            destination.write(block)
        if content_hash.hexdigest() != run.sha256:
            raise StoreError(f"The run {run.header.id} was just replaced, or is corrupt in the database.")

    def _iter_chunks(self, run: StoredRun) -> Iterator[bytes]:
        belongs_to_run = chunks.c.run_number == run.number
        for (chunk_index,) in self._database.fetch_all(
            select(chunks.c.position).where(belongs_to_run).order_by("position")
        ):
            if row := self._database.fetch_one(
                select(chunks.c.deflated).where(belongs_to_run, chunks.c.position == chunk_index)
            ):
                yield zlib.decompress(row.deflated)


def _build_run_row(upload: ValidatedUpload) -> dict[str, Any]:
    header, end = upload.header, upload.end
    return asdict(BaselineCriteria.from_options(header.options)) | {
        "id": header.id,
        "sha256": upload.sha256,
        "size": upload.size,
        "suite": header.suite,
        "branch": header.origin.branch or "",
        "started": upload.started,
        "searched": RunListing.from_header(header, end).search_text.replace("\0", ""),
        "header": msgspec.json.encode(header),
        "ending": msgspec.json.encode(end),
        "source": msgspec.json.encode(upload.outcomes.sources[0]),
        "base_runs": msgspec.json.encode(upload.base_runs).decode(),
        "trials": sum(case.graded for variant in upload.outcomes.variants for case in variant.cases),
        "standing": "" if get_branch_ineligibility_reason(header, end) else get_pool_role(header),
    }


def _hash_prefix(upload: ValidatedUpload, size: int) -> str:
    prefix_hash = hashlib.sha256()
    with upload.file.open("rb") as file:
        while block := file.read(min(_CHUNK_BYTES, size - file.tell())):
            prefix_hash.update(block)
    return prefix_hash.hexdigest()
