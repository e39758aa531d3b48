"""Read and write run files: JSON Lines, appended to as trials finish."""

import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from errorbar.errors import InputError, StoreError
from errorbar.parsing.location import format_path
from errorbar.records.run import (
    RUN_FORMAT,
    RUN_FORMAT_V1,
    CaseDetail,
    CaseInfo,
    Run,
    RunFooter,
    RunHeader,
    RunLine,
    RunUpdateLine,
    TrialDetail,
)

_SUMMARY_DECODER = msgspec.json.Decoder(RunLine)
_DETAIL_DECODER = msgspec.json.Decoder(RunHeader | CaseDetail | TrialDetail | RunUpdateLine | RunFooter)
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ENCODER = msgspec.json.Encoder()


class RunWriter:
    """Appends to a run file under an exclusive lock.

    Writes are unbuffered, so a killed process loses no line.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise self._build_write_error(error) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"the run {path.stem} is still running in another process.") from None
        # A process that was killed during a write can leave a partial last line.
        self._file.truncate(_read_last_line(self._file.fileno())[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, lines: Iterable[RunLine]) -> None:
        content = memoryview(_ENCODER.encode_lines(lines))
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise self._build_write_error(error) from None

    def _build_write_error(self, error: OSError) -> StoreError:
        return StoreError(f"cannot write {format_path(self.path)}: {error.strerror}.")


def is_run_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b'"errorbar.run.' in file.read(200)
    except OSError:
        return False


def read_header_and_footer(path: Path) -> tuple[RunHeader, RunFooter | None] | None:
    """Return the header and the footer (`None` if absent) of a run file, without reading the other lines.

    Return `None` if the file has no complete line.
    """
    with path.open("rb") as file:
        last, _ = _read_last_line(file.fileno())
    if not last:
        return None
    header = _read_header(path)
    try:
        return header, msgspec.json.decode(last, type=RunFooter)
    except _DECODE_ERRORS:
        return header, None


def read_run(path: Path) -> Run:
    header = _read_header(path)
    cases: list[CaseInfo] = []
    run = None
    for line_number, line in _iter_lines(path, _SUMMARY_DECODER):
        if isinstance(line, CaseInfo):
            cases.append(line)
        elif isinstance(line, RunHeader):
            # The header is appended again with a raised `max_calls`, or with the drops that an edit hides.
            header = msgspec.structs.replace(header, gate=line.gate, git=line.git)
            if run:
                run.header = header
        elif not isinstance(line, RunFooter):
            run = run or Run(header, cases, format_path(path))
            try:
                run.apply_line(line)
            except KeyError as error:
                raise InputError(
                    f"{format_path(path)}:{line_number}: the run has no case or variant {error}."
                ) from None
    if len(cases) != header.cases:
        raise InputError(
            f"{format_path(path)}: the file is truncated. It has {len(cases)} of {header.cases} cases."
        )
    run = run or Run(header, cases, format_path(path))
    run.is_beside_suite = (path.absolute().parent.parent.parent / header.file).is_file()
    return run


def read_details(path: Path) -> Iterator[CaseDetail | TrialDetail]:
    """Iterate over the cases and trials with their text fields.

    A later line for a trial supersedes an earlier one.
    """
    _read_header(path)
    return (
        line for _, line in _iter_lines(path, _DETAIL_DECODER) if isinstance(line, CaseDetail | TrialDetail)
    )


def _read_header(path: Path) -> RunHeader:
    try:
        with path.open("rb") as file:
            first_line = file.readline()
        file_format = msgspec.json.decode(first_line, type=dict[str, Any]).get("format")
    except OSError as error:
        raise InputError(f"cannot read {format_path(path)}: {error.strerror}.") from None
    except _DECODE_ERRORS:
        file_format = None
    if first_line.strip() == b"{" and b"errorbar.report." in path.read_bytes()[:100]:
        raise InputError(
            f"{format_path(path)} is a report, which holds no trials. Name the run file in its 'run.path'."
        )
    if not str(file_format).startswith("errorbar.run."):
        raise InputError(f"{format_path(path)}:1: this is not an errorbar run file.")
    if file_format not in (RUN_FORMAT, RUN_FORMAT_V1):
        raise InputError(
            f"{format_path(path)}:1: the format {file_format} is newer than this errorbar. Upgrade it."
        )
    header: RunHeader = _decode_line(first_line, _SUMMARY_DECODER, path, 1)
    return header


def _iter_lines(path: Path, decoder: msgspec.json.Decoder[Any]) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and not line.isspace():
                yield line_number, _decode_line(line, decoder, path, line_number)


def _decode_line(line: bytes, decoder: msgspec.json.Decoder[Any], path: Path, line_number: int) -> Any:
    try:
        return decoder.decode(line)
    except _DECODE_ERRORS as error:
        raise InputError(f"{format_path(path)}:{line_number}: the run file is corrupt: {error}.") from None


def _read_last_line(descriptor: int) -> tuple[bytes, int]:
    """Return the last newline-terminated line and its end offset."""
    if not os.fstat(descriptor).st_size:
        return b"", 0
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        return content[content.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end], end
