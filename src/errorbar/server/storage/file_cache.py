"""Runs and derived data cached as files, which are regenerated if deleted."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from errorbar.analysis import build_snapshot
from errorbar.analysis.history import measure_variants
from errorbar.operations.sources import read_concluded_run
from errorbar.records.listings import VariantMeasurement
from errorbar.records.snapshot import Snapshot
from errorbar.server.storage.database import get_unix_time
from errorbar.server.storage.runs import RunRepository, StoredRun, ValidatedUpload
from errorbar.store import StateDirectory
from errorbar.store.atomic_write import move_atomically
from errorbar.store.baselines import BASELINE_SUFFIX, write_baseline
from errorbar.store.index import SOURCE_CHECKSUM

_RETENTION_S = 30 * 86_400
_TEMP_RETENTION_S = 86_400


class RunFileCache:
    """A content-addressed cache with one directory per run, so that entries never become stale."""

    def __init__(self, root: Path, run_repository: RunRepository) -> None:
        self._root, self._run_repository = root, run_repository

    @contextlib.contextmanager
    def create_temp_directory(self) -> Iterator[Path]:
        """Yield an empty temporary directory from which files can be moved into the cache atomically."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="draft-", dir=self._root) as directory:
            yield Path(directory)

    def store_upload(self, upload: ValidatedUpload) -> None:
        """Cache the run file and the data that validation of `upload` has already computed."""
        directory = self._root / upload.sha256
        self._write_record(_get_record_path(directory, "outcomes"), upload.outcomes)
        self._write_record(_get_record_path(directory, "measured"), upload.measurements)
        if not (file := StateDirectory(directory).get_run_path(upload.header.id)).exists():
            move_atomically(upload.file, file)

    def get_run_file(self, run: StoredRun, bases: Sequence[StoredRun] = ()) -> Path:
        """Return the cached file of `run`. Symlink `bases` beside it, where pages look for outputs."""
        state_directory = StateDirectory(self._touch_directory(run.sha256))
        if not (path := state_directory.get_run_path(run.header.id)).exists():
            with self.create_temp_directory() as temp_directory:
                with (temp_directory / "run").open("wb") as temp_file:
                    self._run_repository.copy_content(run, temp_file)
                move_atomically(temp_directory / "run", path)
        for base in bases:
            with contextlib.suppress(FileExistsError):
                state_directory.get_run_path(base.header.id).symlink_to(self.get_run_file(base))
        return path

    def get_snapshot(self, run: StoredRun) -> Snapshot:
        return self.get_or_compute(
            run.sha256,
            "outcomes",
            Snapshot,
            lambda: build_snapshot(read_concluded_run(self.get_run_file(run))),
        )

    def get_measurements(self, run: StoredRun) -> list[VariantMeasurement]:
        return self.get_or_compute(
            run.sha256,
            "measured",
            list[VariantMeasurement],
            lambda: measure_variants(read_concluded_run(self.get_run_file(run))),
        )

    def get_baseline_file(self, input_digest: str, build_snapshot: Callable[[], Snapshot]) -> Path:
        """Return the cached baseline file for `input_digest`, calling `build_snapshot` on a cache miss."""
        if not (path := self._touch_directory(input_digest) / f"{SOURCE_CHECKSUM}{BASELINE_SUFFIX}").exists():
            with self.create_temp_directory() as temp_directory:
                write_baseline(build_snapshot(), temp_directory / "baseline")
                move_atomically(temp_directory / "baseline", path)
        return path

    def evict_run(self, run: StoredRun) -> None:
        shutil.rmtree(self._root / run.sha256, ignore_errors=True)

    def drop_unused(self) -> None:
        for directory in self._root.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                retention_s = _TEMP_RETENTION_S if directory.name.startswith("draft-") else _RETENTION_S
                if directory.stat().st_mtime < get_unix_time() - retention_s:
                    shutil.rmtree(directory, ignore_errors=True)

    def _touch_directory(self, name: str) -> Path:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._root / name)
        return self._root / name

    def get_or_compute[T](
        self, input_digest: str, name: str, result_type: type[T], compute: Callable[[], T]
    ) -> T:
        """Return the cached record `name`, or call `compute`. `input_digest` must cover all of its inputs."""
        path = _get_record_path(self._touch_directory(input_digest), name)
        try:
            return msgspec.json.decode(path.read_bytes(), type=result_type)
        except FileNotFoundError, msgspec.DecodeError:
            self._write_record(path, result := compute())
            return result

    def _write_record(self, path: Path, record: object) -> None:
        with self.create_temp_directory() as temp_directory:
            (temp_directory / "record").write_bytes(msgspec.json.encode(record))
            move_atomically(temp_directory / "record", path)


def _get_record_path(directory: Path, name: str) -> Path:
    return directory / f"{SOURCE_CHECKSUM}.{name}.json"
