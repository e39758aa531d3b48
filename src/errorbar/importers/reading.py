"""Select the reader for a file or a directory."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from errorbar.errors import InputError
from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.parsing.location import format_path
from errorbar.parsing.otlp_detection import reject_otlp_file
from errorbar.records.run import Run
from errorbar.registry import TypeRegistry
lazy from errorbar.importers.table import read_data_frame

# The first matching reader is used. Any list of records is a table, so the table reader is last.
READERS: TypeRegistry[Reader] = TypeRegistry(
    "results",
    {
        "promptfoo": "errorbar.importers.promptfoo:PromptfooReader",
        "Inspect": "errorbar.importers.inspect_ai:InspectReader",
        "lm-eval": "errorbar.importers.lm_eval:LmEvalReader",
        "Harbor": "errorbar.importers.harbor:HarborReader",
        "Terminal-Bench": "errorbar.importers.terminal_bench:TerminalBenchReader",
        "τ-bench": "errorbar.importers.tau:TauBenchReader",
        "τ²-bench": "errorbar.importers.tau:Tau2BenchReader",
        "pydantic-evals": "errorbar.importers.pydantic_evals:PydanticEvalsReader",
        "JUnit": "errorbar.importers.junit:JUnitReader",
        "table": "errorbar.importers.table:TableReader",
    },
)


def read_results(path: Path, options: ReadOptions) -> Run:
    """Import the run in another tool's file or directory at `path`."""
    try:
        reject_otlp_file(path)
        with _pause_gc():
            return _read_source(ResultSource(path), options)
    except OSError as error:
        raise InputError(
            f"cannot read {format_path(Path(error.filename or path))}: {error.strerror}."
        ) from None
    except RecursionError:
        raise InputError(f"{format_path(path)}: a value in the results is nested too deeply.") from None
    except OverflowError:
        raise InputError(f"{format_path(path)}: a number in the results is too large to represent.") from None


def read_frame(frame: Any, options: ReadOptions) -> Run:
    """Import the run in the pandas or polars data frame `frame`."""
    with _pause_gc():
        return read_data_frame(frame, options)


def _read_source(source: ResultSource, options: ReadOptions) -> Run:
    names = READERS.get_names()
    for name in names:
        reader = READERS.find(name)()
        if reader.recognises(source):
            return reader.read(source, options)
    if source.kind != "folder":
        raise source.location.make_error(
            f"the file does not contain results in a known format ({', '.join(names)})."
        )
    entries = sorted(entry for entry in source.path.iterdir() if not entry.name.startswith("."))
    if len(entries) == 1 and not entries[0].is_symlink():
        return _read_source(ResultSource(entries[0]), options)
    if not entries:
        raise source.location.make_error("the directory is empty.")
    listed = ", ".join(entry.name for entry in entries[:5]) + (", ..." if len(entries) > 5 else "")
    raise source.location.make_error(
        f"the directory is not the output of one run. Pass a file in it: {listed}."
    )


@contextlib.contextmanager
def _pause_gc() -> Iterator[None]:
    # Importing allocates many containers and no reference cycles, so garbage collection only costs time.
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
