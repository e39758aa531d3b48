"""Command output: stdout, report files and exit codes."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from errorbar.errors import InputError, StoreError
from errorbar.escaping import escape_plain, escape_styled
lazy from errorbar.operations.report_views import load_report_view
lazy from errorbar.records.report import Report
lazy from errorbar.reports import render_report
lazy from errorbar.store.atomic_write import check_writable

_FORMAT_BY_SUFFIX = {
    ".json": "json",
    ".md": "md",
    ".xml": "junit",
    ".txt": "table",
    ".log": "table",
    "": "table",
}
_FORMAT_BY_SUFFIX |= {".html": "html", ".htm": "html"}
_INPUT_SUFFIXES = (".yaml", ".yml", ".py", ".csv", ".tsv", ".jsonl", ".baseline.json", ".ledger.json")


class ReportWriter:
    """A writer of one report to stdout and to the files of `--out` and `--summary-md`.

    The constructor pops its flags from `flags`, and rejects an unwritable path before the run starts.
    """

    def __init__(self, flags: dict[str, Any]) -> None:
        output_format, out_paths, summary_paths = (
            flags.pop(name) for name in ("output_format", "out", "summary_md")
        )
        self._details = flags.pop("details")
        self._stdout_format = "table" if out_paths else output_format or "table"
        self._files = [
            (path.absolute(), _choose_format(path, output_format, len(out_paths))) for path in out_paths
        ]
        self._files += [(path.absolute(), "md") for path in summary_paths]
        if self._files:
            _check_report_files(self._files)

    def write(self, report: Report, ranked: bool = False, **view_keywords: Any) -> None:
        """Print `report` and write its files. `view_keywords` locate the trials, which only HTML needs."""
        report_view = None
        if "html" in (self._stdout_format, *(output_format for _, output_format in self._files)):
            report_view = load_report_view(report, **view_keywords)
        render_as = partial(render_report, report, ranked=ranked, details=self._details, view=report_view)
        write_stdout(render_as(self._stdout_format, width=get_page_width(), color=True))
        failures = []
        for path, output_format in self._files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render_as(output_format), encoding="utf-8")
            except OSError as error:
                # A partial report would look like a complete one with fewer failures.
                with contextlib.suppress(OSError):
                    os.truncate(path, 0)
                failures.append(f"cannot write {path}: {error.strerror}.")
        if failures:
            raise StoreError(" ".join(failures))


def _choose_format(path: Path, output_format: str | None, out_count: int) -> str:
    """Return the format of `path`.

    `output_format` overrides the extension of a single --out, and otherwise only an unknown extension.
    """
    inferred = _FORMAT_BY_SUFFIX.get(path.suffix.lower())
    if output_format and (out_count == 1 or not path.suffix or not inferred):
        return output_format
    if not inferred:
        raise InputError(f"--out: cannot tell the format from the name {path.name}. Add --format.")
    return inferred


def _check_report_files(files: list[tuple[Path, str]]) -> None:
    """Raise `InputError` if a path is unwritable, is an input file, or conflicts with another in `files`."""
    formats: dict[Path, str] = {}
    for path, output_format in files:
        check_writable(path)
        if path.exists() and path.name.lower().endswith(_INPUT_SUFFIXES):
            raise InputError(f"{path} exists and is not a report. Name another file.")
        is_stream = path.exists() and not path.is_file()
        if (
            not is_stream
            and (previous_format := formats.setdefault(path.resolve(), output_format)) != output_format
        ):
            raise InputError(
                f"{path} is named for two formats, {previous_format} and {output_format}. Name another file."
            )
    for path in formats:
        if parent := next(filter(formats.__contains__, path.parents), None):
            raise InputError(f"cannot write {path}: {parent} is an output file too.")


def get_page_width() -> int | None:
    """Return the terminal's width, or `None` for a log, so that each sentence stays on one line."""
    return min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else None


def write_stdout(text: str) -> None:
    """Write `text` to stdout. Ignore a closed pipe, as after `head`, so that the exit code is unchanged."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        text = click.unstyle(text)
    try:
        sys.stdout.flush()
        # With PYTHONUNBUFFERED, sys.stdout drops the rest of a write that a signal interrupts.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            stream.write(escape_styled(text).encode())
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_diagnostic(message: str) -> None:
    """Print `message` to stderr, with control characters and CI commands escaped."""
    click.echo(escape_plain(message), err=True)


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, for user code and its subprocesses, so that stdout has only the report."""
    sys.stdout.flush()
    original_stdout_fd = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original_stdout_fd, 1)
        os.close(original_stdout_fd)


EXIT_BAD_INPUT = 2
EXIT_ERROR = 3
EXIT_INTERRUPTED = 130
