"""Replace a file atomically: a kill, a crash or a full disk leaves the old or the new content."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from errorbar.errors import InputError, StoreError
from errorbar.parsing.location import format_path


def move_atomically(temp_path: Path, path: Path) -> None:
    # Without fsync, a run truncated by a power failure could be read as a run with fewer trials.
    with temp_path.open("r+b") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path.replace(path)


@contextlib.contextmanager
def replace_atomically(path: Path, temp_path: Path) -> Iterator[Path]:
    """Yield `temp_path`, and move it to `path` atomically unless the block raises."""
    try:
        temp_path.parent.mkdir(parents=True, exist_ok=True)
        yield temp_path
        move_atomically(temp_path, path)
    finally:
        with contextlib.suppress(OSError):
            temp_path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    try:
        with replace_atomically(path, _get_temp_path(path)) as temp_path:
            temp_path.write_bytes(content)
    except OSError as error:
        raise StoreError(f"cannot write {format_path(path)}: {error.strerror}.") from None


def check_writable(path: Path, *, atomic: bool = False) -> None:
    """Raise `InputError` unless `path` is writable: in place or, with `atomic`, by `write_atomically`.

    This attempts the operation, because for root `os.access` succeeds on paths such as /proc/x. `path` is not
    modified.
    """
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        _probe_write(_get_temp_path(path.absolute()) if atomic else path.absolute())
    except OSError as error:
        raise InputError(f"cannot write {format_path(path)}: {error.strerror}.") from None


def _get_temp_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def _probe_write(path: Path) -> None:
    if path.is_fifo():
        # Opening a pipe would block, and closing it would send its reader an end of file.
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    elif path.exists():
        os.close(os.open(path, os.O_WRONLY))
    elif path.is_symlink():
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # Raises for a loop of links.
        target = path.resolve()
        _probe_creation(target.parent, target.name)
    else:
        ancestor = next(parent for parent in path.parents if os.path.lexists(parent))
        _probe_creation(ancestor, *(part for part in path.relative_to(ancestor).parts if part != ".."))


def _probe_creation(directory: Path, *names: str) -> None:
    # Use a temporary directory, so that the cleanup cannot remove a parallel job's files.
    with tempfile.TemporaryDirectory(prefix=".errorbar-", dir=directory) as scratch:
        Path(scratch, *names).mkdir(parents=True, exist_ok=True)
