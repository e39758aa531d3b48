"""Digest the ignored files of a system, so that what the app writes during a run does not change the result.

A journal stores the digests that a run used, and its mtime is the time at which that run ended. A file that
was modified in between, such as a log, keeps its digest until something else modifies it.
"""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from errorbar.operations.base_runtime.variables import is_settings_file, remove_file_secrets
from errorbar.store.atomic_write import write_atomically
from errorbar.user_code.module_loading import get_import_intervals

JOURNAL_NAME = "ignored-files.msgpack"
_MAX_HASHED_BYTES = 256 * 2**20
_MAX_SETTINGS_BYTES = 2**20
_HEARTBEAT_S = 0.25


class IgnoredFile(Struct, frozen=True, array_like=True):
    """An ignored file or directory, as it was before the app wrote to it during a run."""

    changed_ns: int
    """The current ctime."""
    built_ns: int
    """The mtime after the last write that was not the app's."""
    digest: str | None
    """`None` if only the app is known to have written it."""
    is_created_by_app: bool = False


class _Journal(Struct, frozen=True):
    started_ns: int = 0
    entries: dict[bytes, IgnoredFile] = {}
    is_complete: bool = False


@contextlib.contextmanager
def open_ignored_files(
    root: Path, names: Iterable[str], journal_path: Path, *, is_complete: bool
) -> Iterator[dict[str, IgnoredFile]]:
    """Describe each path in `names`. A write to one within the block is attributed to the app.

    `is_complete` shows that `names` were not selected by patterns, so that any other path is new.
    """
    journal, last_run = _Journal(), range(0)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        journal = msgspec.msgpack.decode(journal_path.read_bytes(), type=_Journal)
        last_run = range(journal.started_ns, journal_path.stat().st_mtime_ns + 1)
    intervals = [last_run, *(range(start, end + 1) for start, end in get_import_intervals())]
    entries = {}
    for name in names:
        path, entry = root / name, journal.entries.get(os.fsencode(name))
        status = path.stat() if path.exists() else path.lstat()
        changed_ns, built_ns = status.st_ctime_ns, status.st_mtime_ns
        is_output = any(changed_ns in interval for interval in intervals)
        if is_settings_file(name) or not (is_output or (entry and entry.changed_ns == changed_ns)):
            entries[name] = IgnoredFile(changed_ns, built_ns, _digest_file(path))
        elif entry:
            entries[name] = replace(entry, changed_ns=changed_ns)
        else:
            is_created = journal.is_complete and changed_ns in last_run
            entries[name] = IgnoredFile(changed_ns, built_ns, None, is_created)
    encoded_entries = {os.fsencode(name): entry for name, entry in entries.items()}
    journal = _Journal(time.time_ns(), encoded_entries, is_complete)
    write_atomically(journal_path, msgspec.msgpack.encode(journal))
    with _record_end_time(journal_path):
        yield entries


@contextlib.contextmanager
def _record_end_time(path: Path) -> Iterator[None]:
    """Set the mtime of `path` to the end of the block or, after a kill, to shortly after that."""
    has_ended = threading.Event()

    def set_end_time(delay_s: float) -> None:
        end_ns = time.time_ns() + int(delay_s * 1e9)
        with contextlib.suppress(OSError):
            os.utime(path, ns=(end_ns, end_ns))

    def send_heartbeats() -> None:
        while not has_ended.is_set():
            set_end_time(2 * _HEARTBEAT_S)
            has_ended.wait(_HEARTBEAT_S)
        set_end_time(0)

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _digest_file(path: Path) -> str:
    """Return a digest of `path` that covers no secret. A very large file is identified by size and mtime."""
    if not path.is_file():
        return ascii(path.readlink()) if path.is_symlink() else ""
    status = path.stat()
    if status.st_size > _MAX_HASHED_BYTES:
        return f"{status.st_size}:{status.st_mtime_ns}"
    if is_settings_file(path.name) and status.st_size <= _MAX_SETTINGS_BYTES:
        return hashlib.sha256(os.fsencode(remove_file_secrets(os.fsdecode(path.read_bytes())))).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
