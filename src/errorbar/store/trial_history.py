"""The SQLite store of past trials, keyed by system fingerprint and case inputs.

A system's manifest lists its trials by id, so that a descendant inherits trials without copying them.
The store is a cache: a failure to read or write it is reported as a notice and treated as a miss.
"""

import contextlib
import os
import sqlite3
import subprocess
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from errorbar.parsing.location import format_path
from errorbar.records.replay import TrialRecording
from errorbar.records.run import TrialDetail
from errorbar.records.trial_history import EarlierRun, TrialGrade

HISTORY_DIRECTORY_VARIABLE = "ERRORBAR_HISTORY_DIR"
# The format version is in the file's name and the server's keys, so that two releases can share either.
HISTORY_FORMAT = "v1"
HISTORY_FILE_NAME = f"history-{HISTORY_FORMAT}.sqlite"

_MAX_SYSTEMS = 64
_MAX_TRIALS = 500_000
_MAX_EARLIER_RUNS = 2000
_MAX_GRADES_PER_TRIAL = 4
_MAX_UNUSED_S = 30 * 86_400
_MAX_RECORDING_AGE_S = 7 * 86_400
_MAX_ANSWER_BYTES = 2**20
_MAX_TOTAL_ANSWER_BYTES = 128 * 2**20
_MAX_TOTAL_MANIFEST_BYTES = 32 * 2**20
_BUSY_TIMEOUT_S = 30
_GIT_TIMEOUT_S = 10

_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS manifests (
        system TEXT NOT NULL UNIQUE, stored_s REAL NOT NULL, content BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS trials (id INTEGER PRIMARY KEY, grades BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS answers (trial INTEGER NOT NULL UNIQUE, content BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS earlier_runs (
        comparison TEXT NOT NULL, run TEXT NOT NULL, content BLOB NOT NULL, UNIQUE (comparison, run)
    );
    COMMIT;
"""

Grades = dict[str, TrialGrade]
"""A trial's grades by grading key, oldest first."""


class StoredTrial(Struct, frozen=True, gc=False):
    id: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    grades: Grades
    has_answer: bool
    """Whether the answer is stored, which regrading requires."""


SystemTrials = dict[str, list[StoredTrial]]
"""A system's trials by the digest of the case's inputs, oldest first."""

_Manifest = dict[str, list[int]]


class _RecordedAnswer(TrialDetail, tag="trial", frozen=True, kw_only=True):
    recording: TrialRecording | None = None


def get_pool_key(inputs_digest: str) -> str:
    """Return the manifest key of the trials that a head may replay, which are listed newest first."""
    return f"{inputs_digest}:replay"


def compute_trial_id(*identity: object) -> int:
    """Return a 63-bit digest of `identity`, so that storing a trial twice adds no duplicate."""
    return int.from_bytes(blake2b(msgspec.json.encode(identity), digest_size=8).digest()) >> 1


def get_history_path(state_root: Path) -> Path:
    """Return the history's file: in `ERRORBAR_HISTORY_DIR` if that is set, and in `state_root` otherwise."""
    return Path(os.environ.get(HISTORY_DIRECTORY_VARIABLE) or state_root) / HISTORY_FILE_NAME


class TrialHistory:
    """The trial history in one directory. Concurrent runs can share it."""

    def __init__(self, state_root: Path, on_notice: Callable[[str], object]) -> None:
        self.path = get_history_path(state_root)
        self._on_notice = on_notice
        self._connection: sqlite3.Connection | None = None
        if _may_be_committed(self.path):
            on_notice(
                f"Ignored the trial history {format_path(self.path)}: it is a symbolic link or is tracked "
                "by git, so a commit could forge it. Remove it from the repository."
            )
            return
        with self._handle_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S, autocommit=True)
            self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @contextlib.contextmanager
    def begin_write(self) -> Iterator[None]:
        """Hold the write lock, and commit the block's changes atomically."""
        self._execute("BEGIN IMMEDIATE")
        try:
            yield
        except BaseException:
            self.close()  # Closing rolls the transaction back.
            raise
        self._execute("COMMIT")

    def read_trials(self, system: str) -> SystemTrials:
        query = "SELECT content FROM manifests WHERE system = ? AND stored_s > ?"
        rows = self._execute(query, system, time.time() - _MAX_UNUSED_S)
        manifest = (_unpack(system, rows[0][0], _Manifest) if rows else None) or {}
        trials = self._read_trials_by_id(list(chain.from_iterable(manifest.values())))
        return {
            inputs_digest: [trials[trial_id] for trial_id in ids if trial_id in trials]
            for inputs_digest, ids in manifest.items()
        }

    def _read_trials_by_id(self, trial_ids: list[int]) -> dict[int, StoredTrial]:
        query = (
            "SELECT id, grades, id IN (SELECT trial FROM answers) FROM trials "
            "WHERE id IN (SELECT value FROM json_each(?))"
        )
        return {
            trial_id: StoredTrial(trial_id, grades, bool(has_answer))
            for trial_id, content, has_answer in self._execute(query, msgspec.json.encode(trial_ids).decode())
            if (grades := _unpack(trial_id, content, Grades)) is not None
        }

    def write_manifest(self, system: str, trials: Mapping[str, Sequence[StoredTrial]]) -> None:
        """Replace the history of `system` with `trials`, and mark it as the most recently used."""
        manifest = {
            inputs_digest: [trial.id for trial in row] for inputs_digest, row in trials.items() if row
        }
        statement = "INSERT OR REPLACE INTO manifests VALUES (?, ?, ?)"
        self._execute(statement, system, time.time(), _pack(system, manifest))

    def read_answer(self, trial_id: int) -> TrialDetail | None:
        """Return the trial with its text fields, or `None` if only its grades are stored."""
        return _unpack(trial_id, self.read_packed_answer(trial_id), TrialDetail, compressed=True)

    def read_recording(self, trial_id: int) -> TrialRecording | None:
        """Return the model calls of the trial, unless they are so old that the model may have changed."""
        answer = _unpack(trial_id, self.read_packed_answer(trial_id), _RecordedAnswer, compressed=True)
        recording = answer.recording if answer else None
        return recording if recording and time.time() - recording.recorded_s < _MAX_RECORDING_AGE_S else None

    def read_packed_answer(self, trial_id: int) -> bytes | None:
        """Return the answer as it is stored: compressed, and after a checksum."""
        rows = self._execute("SELECT CAST(content AS BLOB) FROM answers WHERE trial = ?", trial_id)
        return rows[0][0] if rows else None

    def write_packed_answer(self, trial_id: int, content: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", trial_id, content)

    def write_trial(self, trial_id: int, grades: Grades, answer: TrialDetail | None) -> None:
        self._execute("INSERT OR REPLACE INTO trials VALUES (?, ?)", trial_id, _pack(trial_id, grades))
        content = _pack(trial_id, answer, compressed=True) if answer else None
        if content and len(content) <= _MAX_ANSWER_BYTES:
            self.write_packed_answer(trial_id, content)
        else:
            self._execute("DELETE FROM answers WHERE trial = ?", trial_id)

    def write_recording(self, trial_id: int, answer: TrialDetail, recording: TrialRecording) -> bool:
        """Store `recording` with the trial's `answer`, or return `False` if they are too large."""
        recorded_answer = _RecordedAnswer(**msgspec.structs.asdict(answer), recording=recording)
        if len(content := _pack(trial_id, recorded_answer, compressed=True)) > _MAX_ANSWER_BYTES:
            return False
        self.write_packed_answer(trial_id, content)
        return True

    def write_grades(self, trial_id: int, grades: Grades) -> None:
        newest_grades = dict(list(grades.items())[-_MAX_GRADES_PER_TRIAL:])
        self._execute("INSERT OR REPLACE INTO trials VALUES (?, ?)", trial_id, _pack(trial_id, newest_grades))

    def merge_grades(self, trials: Iterable[StoredTrial]) -> None:
        """Add the grades of `trials` to the stored ones, replacing those with the same grading key."""
        grades_by_id = {trial.id: trial.grades for trial in trials}
        stored_trials = self._read_trials_by_id(list(grades_by_id))
        for trial_id, grades in grades_by_id.items():
            stored_grades = stored_trials[trial_id].grades if trial_id in stored_trials else {}
            if (merged_grades := stored_grades | grades) != stored_grades:
                self.write_grades(trial_id, merged_grades)

    def read_earlier_runs(self, comparison_key: str) -> dict[str, EarlierRun]:
        """Return the runs stored under `comparison_key` by run id, oldest first."""
        query = "SELECT run, content FROM earlier_runs WHERE comparison = ? ORDER BY rowid"
        rows = self._execute(query, comparison_key)
        return {
            run_id: run for run_id, content in rows if (run := _unpack(comparison_key, content, EarlierRun))
        }

    def write_earlier_run(self, comparison_key: str, run_id: str, run: EarlierRun) -> None:
        statement = "INSERT OR REPLACE INTO earlier_runs VALUES (?, ?, ?)"
        self._execute(statement, comparison_key, run_id, _pack(comparison_key, run))

    def evict_rows(self) -> None:
        """Enforce the size limits, least recently used first. An evicted answer keeps its grades."""
        self._execute(
            "DELETE FROM manifests WHERE rowid IN (SELECT id FROM (SELECT rowid AS id, stored_s, "
            "count(*) OVER newer AS count, sum(length(content)) OVER newer AS size FROM manifests "
            "WINDOW newer AS (ORDER BY rowid DESC)) WHERE count > ? OR size > ? OR stored_s <= ?)",
            _MAX_SYSTEMS,
            _MAX_TOTAL_MANIFEST_BYTES,
            time.time() - _MAX_UNUSED_S,
        )
        self._execute(
            "DELETE FROM trials WHERE id NOT IN (SELECT value FROM json_each(?))",
            msgspec.json.encode(self._list_retained_ids()).decode(),
        )
        self._execute("DELETE FROM answers WHERE trial NOT IN (SELECT id FROM trials)")
        self._execute(
            "DELETE FROM answers WHERE rowid IN (SELECT id FROM (SELECT rowid AS id, sum(length(content)) "
            "OVER (ORDER BY rowid DESC) AS size FROM answers) WHERE size > ?)",
            _MAX_TOTAL_ANSWER_BYTES,
        )
        self._execute(
            "DELETE FROM earlier_runs WHERE rowid <= (SELECT max(rowid) FROM earlier_runs) - ?",
            _MAX_EARLIER_RUNS,
        )

    def _list_retained_ids(self) -> list[int]:
        """Return up to `_MAX_TRIALS` ids from the newest manifests, with a similar count for each case."""
        trial_ids: dict[int | None, None] = {}
        for system, content in self._execute("SELECT system, content FROM manifests ORDER BY rowid DESC"):
            manifest = (_unpack(system, content, _Manifest) if isinstance(system, str) else None) or {}
            trial_ids |= dict.fromkeys(chain.from_iterable(zip_longest(*manifest.values())))
        return [trial_id for trial_id in trial_ids if trial_id is not None][:_MAX_TRIALS]

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        """Return the rows of `statement`, or no rows if the history is unavailable."""
        with self._handle_errors():
            if self._connection:
                return self._connection.execute(statement, parameters).fetchall()
        return []

    @contextlib.contextmanager
    def _handle_errors(self) -> Iterator[None]:
        """Turn a storage error into a notice, close the history, and delete its file if it is corrupt."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            self.close()
            action = "Skipped"
            if _is_corruption(error):
                with contextlib.suppress(OSError):
                    self.path.unlink()
                    action = "Deleted"
            self._on_notice(f"{action} the trial history {format_path(self.path)}: {error}.")


def _is_corruption(error: Exception) -> bool:
    """Return whether `error` is caused by the file's content, and not by a lock or the disk."""
    if isinstance(error, OSError):
        return False
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    # SQLITE_ERROR is a schema that does not match the queries.
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def _may_be_committed(path: Path) -> bool:
    """Return whether a commit could have supplied the content of `path`, or of its rollback journal.

    git runs in the resolved directory, so a linked directory or a submodule is checked in its own repository.
    Any tracked file of that name counts, because a file system may ignore the case of directory names.
    """
    if path.is_symlink():
        return True
    directory = Path(os.path.realpath(path.parent))
    if not any(directory.glob(f"{path.name}*", case_sensitive=False)):
        return False
    # A git hook exports variables that would redirect git to another index.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        result = subprocess.run(
            ["git", "ls-files", "-z", "--full-name", "--", f":(top,icase)*{path.name}*"],
            cwd=directory,
            env=environment,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
        )
    except OSError, subprocess.SubprocessError:
        return True
    if result.returncode:
        return any((parent / ".git").exists() for parent in (directory, *directory.parents))
    return bool(result.stdout)


def _pack(key: object, value: object, *, compressed: bool = False) -> bytes:
    """Encode `value` after a checksum. SQLite detects neither corrupt bytes nor a row under the wrong key."""
    payload = msgspec.json.encode(value)
    if compressed:
        payload = zlib.compress(payload)
    return _compute_checksum(key, payload) + payload


def _unpack[T](key: object, content: object, value_type: type[T], *, compressed: bool = False) -> T | None:
    """Return the value that `_pack` encoded under `key`, or `None` if `content` is corrupt."""
    if not isinstance(content, bytes) or content[:4] != _compute_checksum(key, payload := content[4:]):
        return None
    try:
        return msgspec.json.decode(zlib.decompress(payload) if compressed else payload, type=value_type)
    except zlib.error, msgspec.DecodeError, RecursionError:
        return None


def _compute_checksum(key: object, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(msgspec.json.encode(key))).to_bytes(4)
