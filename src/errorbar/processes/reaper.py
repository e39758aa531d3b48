"""A watchdog process that outlives errorbar, to clean up after commands if errorbar is killed."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache

from errorbar.processes import cleanup


@contextlib.contextmanager
def register_cleanup(name: str, leader_pid: int | None = None) -> Iterator[None]:
    """Register a cleanup that the reaper runs if errorbar terminates inside the block.

    With `leader_pid`, it kills that process tree, whose marker is `name`. Otherwise it removes the directory
    `name`.
    """
    _send_message([True, name, leader_pid])
    try:
        yield
    finally:
        _send_message([False, name, leader_pid])


def _send_message(message: list[object]) -> None:
    # The reaper is a fallback, so its failure does not fail a trial.
    with contextlib.suppress(OSError):
        os.write(_get_pipe_fd(), json.dumps(message).encode() + b"\n")


@cache
def _get_pipe_fd() -> int:
    """Start the reaper and return its stdin pipe, which the kernel closes on any exit of errorbar."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", cleanup.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdin
    atexit.register(_stop_reaper, process)
    return process.stdin.fileno()


def _stop_reaper(process: subprocess.Popen[bytes]) -> None:
    _get_pipe_fd.cache_clear()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=1)
