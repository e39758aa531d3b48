"""Source locations in users' files, and reading those files as text."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from errorbar.errors import InputError
from errorbar.parsing import yaml_files

MAX_FILE_MB = 1024
NOT_UTF8_MESSAGE = 'the file is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'


class SourceLocation(Struct, frozen=True, gc=False):
    """The origin of a value: a line of a file, a key path in a YAML or JSON file, or a command-line flag."""

    source: Path | str
    line: int | None = None
    path: yaml_files.DocumentPath = ()

    def get_child(self, *keys: str | int) -> SourceLocation:
        return SourceLocation(self.source, self.line, (*self.path, *keys))

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")

    def __str__(self) -> str:
        if isinstance(self.source, str):
            return self.source
        line = self.line or self._find_line(self.source)
        return f"{format_path(self.source)}:{line}" if line else format_path(self.source)

    def _find_line(self, file: Path) -> int | None:
        # Line numbers are computed only for errors, so a valid file is parsed once. JSON is valid YAML.
        lines: dict[yaml_files.DocumentPath, int] = {}
        with contextlib.suppress(yaml_files.YamlError, InputError):
            yaml_files.parse_yaml(read_text(file), lines)
        prefixes = (self.path[:length] for length in range(len(self.path), -1, -1))
        return next((lines[prefix] for prefix in prefixes if prefix in lines), None)


class LocatedDict(dict[str, Any]):
    """A dictionary that records the `location` of the input from which it was built."""

    def __init__(self, fields: dict[str, Any], location: SourceLocation) -> None:
        super().__init__(fields)
        self.location = location


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory, or unchanged if it is outside that directory."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def read_text(path: Path, referenced_at: SourceLocation | None = None) -> str:
    """Read `path` as UTF-8. If it cannot be opened, the error is reported at `referenced_at`."""
    try:
        with guard_file_read(path, referenced_at):
            text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SourceLocation(path, error.object.count(b"\n", 0, error.start) + 1).make_error(
            NOT_UTF8_MESSAGE
        ) from None
    # UTF-16 with no byte-order mark is valid UTF-8 too.
    if "\0" in text[:2]:
        raise SourceLocation(path, 1).make_error(NOT_UTF8_MESSAGE)
    return text


@contextlib.contextmanager
def guard_file_read(path: Path, referenced_at: SourceLocation | None) -> Iterator[None]:
    """Reject an oversized or special file, and convert an `OSError` in the block to `InputError`."""
    try:
        if "\0" in str(path):
            raise OSError(None, "the file name contains a NUL character")
        status = path.stat()
        if status.st_size > MAX_FILE_MB * 2**20:
            raise InputError(f"{format_path(path)}: the file is over the limit of {MAX_FILE_MB:,} MB.")
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
            raise InputError(
                f"{format_path(path)}: the path is not a regular file. Save its content to a file first."
            )
        yield
    except OSError as error:
        message = f"cannot read {format_path(path)}: {error.strerror}."
        raise (referenced_at.make_error(message) if referenced_at else InputError(message)) from None
