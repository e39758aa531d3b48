"""Remove a program's remaining processes and directory.

`reaper` runs this file as a script, so it imports only the standard library.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from collections import deque
from pathlib import Path

MARKER_VARIABLE = "ERRORBAR_PROCESS"

_ProcessIdentity = tuple[int, int]
"""A pid and its inode in /proc, which distinguishes a later process with the same pid."""

_latest_scan: deque[frozenset[_ProcessIdentity]] = deque(maxlen=1)
_leader_pids: set[int] = set()
"""The leaders of trees that have not been killed. None is reaped before that, so no pid is reused."""


def scan_processes() -> frozenset[_ProcessIdentity]:
    """Return the running processes, or an empty set if there is no /proc."""
    try:
        with os.scandir("/proc") as entries:
            processes = frozenset(
                [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdecimal()]
            )
    except OSError:
        return frozenset()
    _latest_scan.append(processes)
    return processes


def get_existing_processes() -> frozenset[_ProcessIdentity]:
    """Return a snapshot of the pre-existing processes, reusing the latest scan to avoid a rescan."""
    return _latest_scan[0] if _latest_scan else scan_processes()


def read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of `/proc/{pid}/{name}`, or b"" if the process has exited or access is denied."""
    try:
        with io.FileIO(f"/proc/{pid}/{name}") as file:
            return file.readall()
    except OSError:
        return b""


class ProcessTree:
    """The session of `leader_pid`, the processes that inherited its `marker`, and their descendants."""

    def __init__(self, leader_pid: int, marker: str, existing_processes: frozenset[_ProcessIdentity]) -> None:
        _leader_pids.add(leader_pid)
        self._leader_pid = leader_pid
        self._marker = f"{MARKER_VARIABLE}={marker}".encode()
        self._unrelated = existing_processes
        self._members: set[_ProcessIdentity] = set()

    def list_pids(self) -> set[int]:
        processes = scan_processes()
        self._members &= processes
        parents, unmarked = {}, set()
        for process in processes - self._unrelated - self._members:
            if process[0] in _leader_pids and process[0] != self._leader_pid:
                continue
            # The name comes before these fields, and may contain any character.
            fields = read_proc_file(process[0], "stat").rpartition(b")")[2].split()
            if not fields:
                continue
            if int(fields[3]) == self._leader_pid or self._marker in (
                environment := read_proc_file(process[0], "environ")
            ).split(b"\0"):
                self._members.add(process)
            else:
                parents[process] = int(fields[1])
                # The environment reads as empty during an exec, so such a process is checked again.
                if environment:
                    unmarked.add(process)
        pids = {pid for pid, _ in self._members}
        while children := {process for process, parent in parents.items() if parent in pids} - self._members:
            self._members.update(children)
            pids.update(pid for pid, _ in children)
        self._unrelated |= unmarked - self._members
        return pids

    def kill(self) -> None:
        _leader_pids.discard(self._leader_pid)
        # List first, because a child can be found through its parent only while the parent is alive.
        live_pids = self.list_pids()
        killed_pids: set[int] = set()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader_pid, signal.SIGKILL)
        while live_pids - killed_pids - {self._leader_pid}:
            for pid in live_pids - killed_pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            killed_pids |= live_pids
            live_pids = self.list_pids()


def remove_directory(directory: str) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if Path(directory).is_dir():
        # Some package caches make their directories read-only.
        _make_writable(Path(directory))
        shutil.rmtree(directory, ignore_errors=True)


def _make_writable(directory: Path) -> None:
    with contextlib.suppress(OSError):
        if directory.is_dir() and not directory.is_symlink():
            directory.chmod(0o700)
            for child in directory.iterdir():
                _make_writable(child)


def _clean_up_at_eof() -> None:
    registered: dict[str, int | None] = {}
    for line in sys.stdin:
        is_registered, name, leader_pid = json.loads(line)
        if is_registered:
            registered[name] = leader_pid
        else:
            registered.pop(name, None)
    for name, leader_pid in reversed(registered.items()):
        if leader_pid:
            ProcessTree(leader_pid, name, frozenset()).kill()
        else:
            remove_directory(name)


if __name__ == "__main__":
    _clean_up_at_eof()
