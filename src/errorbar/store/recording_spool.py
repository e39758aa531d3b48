"""The recordings of a run in progress, which its head replays, and which a resume and the history read."""

import contextlib
import sqlite3
import zlib
from pathlib import Path

import msgspec

from errorbar.records.replay import TrialRecording

_MAX_UNFINISHED_RUNS = 3
_MAX_PAGES = 2**30 // 4096

_SCHEMA = f"""
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    PRAGMA max_page_count = {_MAX_PAGES};
    CREATE TABLE IF NOT EXISTS recordings (trial TEXT PRIMARY KEY, content BLOB NOT NULL);
"""


class RecordingSpool:
    """One run's recordings by variant, case and trial index. A storage error only causes live calls."""

    def __init__(self, state_root: Path, run_id: str) -> None:
        self._path = state_root / "replay" / f"{Path(run_id).name}.sqlite"
        self._connection: sqlite3.Connection | None = None

    def read_recording(self, trial_key: tuple[str, str, int]) -> TrialRecording | None:
        with contextlib.suppress(sqlite3.Error, OSError, zlib.error, msgspec.DecodeError):
            if self._connection or self._path.exists():
                query = "SELECT content FROM recordings WHERE trial = ?"
                if row := self._connect().execute(query, [ascii(trial_key)]).fetchone():
                    return msgspec.msgpack.decode(zlib.decompress(row[0]), type=TrialRecording)
        return None

    def write_recording(self, trial_key: tuple[str, str, int], recording: TrialRecording) -> None:
        with contextlib.suppress(sqlite3.Error, OSError, OverflowError):
            content = zlib.compress(msgspec.msgpack.encode(recording), 1)
            statement = "INSERT OR REPLACE INTO recordings VALUES (?, ?)"
            self._connect().execute(statement, [ascii(trial_key), content])

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def delete(self) -> None:
        self.close()
        _delete_database(self._path)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._path.parent.mkdir(exist_ok=True)
            others = sorted(path for path in self._path.parent.glob("*.sqlite") if path != self._path)
            for path in others[:-_MAX_UNFINISHED_RUNS]:
                _delete_database(path)
            self._connection = sqlite3.connect(self._path, autocommit=True)
            self._connection.executescript(_SCHEMA)
        return self._connection


def _delete_database(path: Path) -> None:
    for suffix in (".sqlite-wal", ".sqlite"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()
