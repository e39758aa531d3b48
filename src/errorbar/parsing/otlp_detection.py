"""Recognize a file of OpenTelemetry data, without parsing it."""

import gzip
import re
import shlex
import zlib
from pathlib import Path
from typing import IO

from errorbar.parsing.location import SourceLocation, format_path

_HEAD_BYTES = 4096
_OTLP_START = re.compile(rb'(?:\xef\xbb\xbf)?[\s\[]*\{\s*"resource_?(?:spans|logs|metrics)"', re.IGNORECASE)


def open_decompressed(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open `path` for reading, through gzip if its content is compressed."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def reject_otlp_file(path: Path) -> None:
    """Raise an `InputError` that names the trace commands if `path` contains OTLP JSON."""
    if not path.is_file():
        return
    try:
        with open_decompressed(path) as file:
            head = file.read(_HEAD_BYTES)
    except OSError, EOFError, zlib.error:
        return
    if _OTLP_START.match(head):
        argument = shlex.quote(format_path(path))
        raise SourceLocation(format_path(path)).make_error(
            f"the file contains OpenTelemetry traces. Grade them with 'errorbar traces grade {argument}', "
            f"or make cases of them with 'errorbar traces cases {argument}'."
        )
