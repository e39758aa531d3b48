"""A stored run's index of derived data, read in chunks. A deleted index is regenerated.

An index is a zip file of MessagePack values, which gives random access and a checksum for each entry.
"""

import contextlib
import shutil
import tempfile
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from errorbar.records.views import IndexReader
from errorbar.store.state_directory import StateDirectory

_MAX_COMPARISONS_PER_RUN = 12
_TEMP_MAX_AGE_S = 3600
# zipfile raises RuntimeError if a corrupt header indicates encryption or an unsupported compression.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, RuntimeError)
_SOURCES = sorted(Path(str(files("errorbar"))).rglob("*.py"))
SOURCE_CHECKSUM = f"{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"
"""A checksum of errorbar's source. The version is not enough: an install from git can change without it."""

_build_locks: WeakValueDictionary[Path, Any] = WeakValueDictionary()
_build_locks_mutex = threading.Lock()


def get_file_signature(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def get_index_path(run: Path, name: str) -> Path | None:
    """Return the path of the index `name` for `run`, or `None` if `run` is outside a state directory."""
    run = run.absolute()
    state_directory = StateDirectory(run.parent.parent.parent)
    return (
        state_directory.root / "index" / run.stem / f"{name}.zip"
        if state_directory.get_run_path(run.stem) == run
        else None
    )


def remove_orphaned_indexes(state_directory: StateDirectory) -> None:
    """Delete the indexes of deleted runs, because an index contains outputs."""
    runs = {run.name for run in (state_directory.root / "runs").iterdir()}
    for directory in (state_directory.root / "index").glob("*"):
        if f"{directory.name}.jsonl" not in runs:
            shutil.rmtree(directory, ignore_errors=True)


class RunIndex:
    """Caches the entries that `build_entries` returns.

    `key` must identify all of their inputs, and be computed before `build_entries` reads them.
    """

    def __init__(
        self, path: Path | None, key: object, build_entries: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._path, self._key, self._build_entries = path, repr((SOURCE_CHECKSUM, key)), build_entries
        self._reader: IndexReader
        if path is None:
            self._reader = MemoryIndexReader(build_entries())
            return
        with _build_locks_mutex:
            lock = _build_locks.setdefault(path, threading.RLock())
        # A second thread blocks here, and then opens the index that the first one wrote.
        with lock:
            if not self._open(path):
                self.rebuild()

    def get[T](self, name: str, value_type: type[T]) -> T:
        try:
            return self._reader.get(name, value_type)
        except (*_CORRUPTION_ERRORS, msgspec.DecodeError):
            return self.rebuild().get(name, value_type)

    def rebuild(self) -> IndexReader:
        values = self._build_entries()
        reader = MemoryIndexReader(values)
        if not (self._path and self._write(self._path, values) and self._open(self._path)):
            self._reader = reader
        return reader

    def _open(self, path: Path) -> bool:
        with contextlib.suppress(*_CORRUPTION_ERRORS, msgspec.DecodeError):
            if (stored := _ZipIndexReader(path)).get("key", str) == self._key:
                self._reader = stored
                return True
        return False

    def _write(self, path: Path, values: Mapping[str, Any]) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, suffix=".new") as temp_directory:
                with zipfile.ZipFile(temp_path := Path(temp_directory, path.name), "w") as archive:
                    for name, value in {"key": self._key, **values}.items():
                        archive.writestr(name, msgspec.msgpack.encode(value))
                temp_path.replace(path)
        # A suite's settings can contain integers that exceed MessagePack's 64 bits.
        except OSError, OverflowError, UnicodeError:
            return False
        with contextlib.suppress(OSError):
            _prune_index_directory(path.parent)
        return True


class _ZipIndexReader:
    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self._lock = threading.Lock()

    def get[T](self, name: str, value_type: type[T]) -> T:
        with self._lock:
            content = self._archive.read(name)
        return msgspec.msgpack.decode(content, type=value_type)


def _prune_index_directory(directory: Path) -> None:
    """Delete old comparison indexes, temporary files left by killed processes, and orphaned indexes."""
    for temp_directory in directory.glob("*.new"):
        if temp_directory.stat().st_mtime < time.time() - _TEMP_MAX_AGE_S:
            shutil.rmtree(temp_directory)
    for old in sorted(directory.glob("against-*"), key=lambda file: file.stat().st_mtime_ns)[
        :-_MAX_COMPARISONS_PER_RUN
    ]:
        old.unlink()
    remove_orphaned_indexes(StateDirectory(directory.parents[2]))


_CHUNK_SIZE = 128


class MemoryIndexReader:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get[T](self, name: str, value_type: type[T]) -> T:
        value: T = self._values[name]
        return value


def split_into_chunks(name: str, ids: list[str], rows: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the (name, value) index entries that a `ChunkedList` reads."""
    yield f"{name}/ids", ids
    for chunk_index, start in enumerate(range(0, len(rows), _CHUNK_SIZE)):
        yield f"{name}/{chunk_index}", rows[start : start + _CHUNK_SIZE]


class ChunkedList[T]:
    """A list stored in an index and loaded one chunk at a time."""

    def __init__(self, reader: IndexReader, name: str, chunk_type: type[list[T]]) -> None:
        self._reader, self._name, self._chunk_type = reader, name, chunk_type
        self._chunks: dict[int, list[T]] = {}

    @cached_property
    def ids(self) -> list[str]:
        return self._reader.get(f"{self._name}/ids", list[str])

    def get_rows(self, indices: Sequence[int]) -> list[T]:
        for chunk_index in {index // _CHUNK_SIZE for index in indices}:
            if chunk_index not in self._chunks:
                self._chunks[chunk_index] = self._reader.get(f"{self._name}/{chunk_index}", self._chunk_type)
        return [self._chunks[index // _CHUNK_SIZE][index % _CHUNK_SIZE] for index in indices]

    def find(self, id: str) -> T | None:
        index = self._indices_by_id.get(id)
        return None if index is None else self.get_rows([index])[0]

    @cached_property
    def _indices_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))
