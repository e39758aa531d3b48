"""The SQLite cache of provider responses. Concurrent runs can share one file."""

import contextlib
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from errorbar.errors import StoreError
from errorbar.parsing.location import format_path
from errorbar.records.exchange import Response
from errorbar.records.trace import ModelCall

_FORMAT = 1
_BUSY_TIMEOUT_S = 30
# Keys are random, so a small batch would rewrite one index page per entry.
_BATCH_SIZE = 4096
_FLUSH_INTERVAL_S = 0.5
_DAY_S = 86_400
_LOOKUP_QUERY = "SELECT used_day, reply, checksum FROM replies WHERE key = ?"


class CachedResponse(Struct, frozen=True, omit_defaults=True):
    response: Response
    latency_ms: float | None
    failed_attempts: int = 0
    """Attempts that the system under test failed in the trial that produced this response."""
    trace: tuple[ModelCall, ...] = ()
    """In compact form."""


class CacheStats(Struct, frozen=True):
    path: str
    entries: int
    bytes: int


_ENCODER = msgspec.json.Encoder()
_DECODER = msgspec.json.Decoder(CachedResponse)


class SqliteResponseCache:
    """A response cache with batched writes.

    A killed process can lose the last batch, but the run file retains the finished trials.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending_writes: dict[bytes, bytes] = {}
        self._touched: list[tuple[int, bytes]] = []
        self._last_flush_s = time.monotonic()
        self._today = int(time.time() // _DAY_S)
        with self._translate_errors():
            self._db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)
            self._initialize_schema()

    def _initialize_schema(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > _FORMAT:
            raise StoreError(
                f"{format_path(self._path)} was made by a newer errorbar. Upgrade, or pass --no-cache."
            )
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        while version == 0:
            try:
                self._db.executescript(f"""
                    PRAGMA journal_mode = WAL;
                    CREATE TABLE IF NOT EXISTS replies (
                        key BLOB NOT NULL UNIQUE, used_day INTEGER NOT NULL,
                        reply BLOB NOT NULL, checksum INTEGER NOT NULL
                    );
                    PRAGMA user_version = {_FORMAT};
                """)
                break
            except sqlite3.OperationalError as error:
                # Unlike other statements, the switch to WAL ignores the busy timeout.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._db.execute("PRAGMA synchronous = NORMAL")

    def get(self, key: bytes) -> CachedResponse | None:
        try:
            # Use one read transaction between flushes, because locking costs more than the lookup.
            if not self._db.in_transaction:
                self._db.execute("BEGIN")
            row = self._db.execute(_LOOKUP_QUERY, (key,)).fetchone()
            if row is None:
                return None
            used_day, content, checksum = row
            if not isinstance(content, bytes) or checksum != _compute_checksum(key, content):
                raise sqlite3.DatabaseError("a cached response is corrupt")
            entry = _DECODER.decode(content)
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._build_store_error(error) from None
        if used_day != self._today:
            self._touched.append((self._today, key))
        return entry

    def put(self, key: bytes, entry: CachedResponse) -> None:
        self._pending_writes[key] = _ENCODER.encode(entry)
        if (
            len(self._pending_writes) >= _BATCH_SIZE
            or time.monotonic() - self._last_flush_s > _FLUSH_INTERVAL_S
        ):
            self._flush()

    def get_stats(self) -> CacheStats:
        with self._translate_errors():
            (entries,) = self._db.execute("SELECT count(*) FROM replies").fetchone()
        return CacheStats(format_path(self._path), entries, self._path.stat().st_size)

    def drop_unused(self, days: int) -> int:
        """Delete the entries that no run has used in the last `days` days, and return their count."""
        with self._translate_errors():
            with self._db:
                dropped = self._db.execute("DELETE FROM replies WHERE used_day <= ?", (self._today - days,))
            self._db.execute("VACUUM")
        return dropped.rowcount

    def close(self) -> None:
        with contextlib.closing(self._db):
            self._flush()

    def _flush(self) -> None:
        rows = [
            (key, self._today, content, _compute_checksum(key, content))
            for key, content in self._pending_writes.items()
        ]
        touched, self._touched, self._pending_writes, self._last_flush_s = (
            self._touched,
            [],
            {},
            time.monotonic(),
        )
        with self._translate_errors(), self._db:
            # A read transaction cannot become a write once another process has written.
            self._db.commit()
            self._db.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", rows)
            self._db.executemany("UPDATE replies SET used_day = ? WHERE key = ?", touched)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._build_store_error(error) from None

    def _build_store_error(self, error: Exception) -> StoreError:
        return StoreError(
            f"cannot use the cache {format_path(self._path)}: {error}. "
            "Run 'errorbar cache clear', or pass --no-cache."
        )


def _compute_checksum(key: bytes, content: bytes) -> int:
    """Return the CRC-32 of `key` and `content`.

    SQLite does not detect corrupt bytes. `key` is included because a corrupt index can return the wrong row.
    """
    return zlib.crc32(content, zlib.crc32(key))


def remove_cache(path: Path) -> None:
    """Delete the database files without opening them, so that a corrupt cache can be removed."""
    for suffix in ("", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
