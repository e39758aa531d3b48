"""Label files: export a sample of answers for human raters, and read and update their labels."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from errorbar.errors import InputError, StoreError
from errorbar.parsing.data_files import read_rows
from errorbar.parsing.location import format_path
from errorbar.records.calibration import SampledAnswer
from errorbar.store.atomic_write import check_writable, write_atomically
from errorbar.store.ledger import lock_parent_directory
from errorbar.store.state_directory import StateDirectory

_LABEL_COLUMN = "human_label"


class LabelConflictError(Exception):
    """The labels file differs from the state that the requesting page displayed."""


def get_labels_path(state_directory: StateDirectory, run_id: str) -> Path:
    return state_directory.root / "labels" / f"{run_id}.jsonl"


def read_labels(path: Path) -> list[SampledAnswer]:
    return [answer for answer, _ in _parse_label_rows(path, path.read_bytes())]


def change_label(path: Path, sample: Sequence[Mapping[str, str]], answer_id: str, old: str, new: str) -> None:
    """Set the label of `answer_id` to `new`, or raise `LabelConflictError` if its current label is not `old`.

    If `path` does not exist, it is initialized from `sample`.
    """
    try:
        path.parent.mkdir(exist_ok=True)
        with lock_parent_directory(path):
            content = path.read_bytes() if path.exists() else msgspec.json.Encoder().encode_lines(sample)
            rows = _parse_label_rows(path, content)
            index = next((index for index, (row, _) in enumerate(rows) if row.answer_id == answer_id), None)
            if index is None:
                raise LabelConflictError(f"The answer {answer_id!r} is not in the sample.")
            if (label := rows[index][0].label) == new:
                return
            if label != old:
                raise LabelConflictError(
                    f"The answer {answer_id!r} is already labelled {label!r}, and the label was kept."
                )
            lines = [line for _, line in rows]
            cells = msgspec.json.decode(lines[index], type=dict[str, Any])
            undone = {"undone": cells[_LABEL_COLUMN]} if old else {}
            lines[index] = msgspec.json.encode(cells | {_LABEL_COLUMN: new} | undone)
            write_atomically(path, b"\n".join(lines) + b"\n")
    except OSError as error:
        raise StoreError(f"cannot write {format_path(path)}: {error.strerror}.") from None


def _parse_label_rows(path: Path, content: bytes) -> list[tuple[SampledAnswer, bytes]]:
    """Return each parsed row with its raw line, so that unchanged rows can be written back byte for byte."""
    rows = []
    for line_number, line in enumerate(content.removeprefix(b"\xef\xbb\xbf").split(b"\n"), start=1):
        try:
            if line.strip():
                rows.append((msgspec.json.decode(line, type=SampledAnswer), line))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"{format_path(path)}:{line_number}: {error}. Fix that line, and reload."
            ) from None
    if not rows:
        raise InputError(f"{format_path(path)} is empty. Delete it to start again.")
    return rows


ANSWER_ID_COLUMN, RUN_COLUMN = "answer_id", "run"
COLUMNS = (ANSWER_ID_COLUMN, "input", "output", "rubric", "human_label", RUN_COLUMN)

# A spreadsheet overflows a cell of more than 32,767 UTF-16 code units into the following rows.
_MAX_CELL_UNITS = 32_000
_TRUNCATION_SUFFIX = " [cut off here: the .jsonl export holds all of it]"
_FORMULA = re.compile("[\t\r]|\\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def validate_export_path(path: Path) -> None:
    """Raise `InputError` unless `path` is a writable new file or an export that contains no labels."""
    if path.suffix.lower() not in (*_DELIMITERS, ".jsonl"):
        raise InputError(f"--out: name a .csv, .tsv or .jsonl file, not {path.name}.")
    check_writable(path, atomic=True)
    if path.exists() and not _is_unlabeled_export(path):
        raise InputError(f"{format_path(path)} exists and may hold labels. Name another file.")


def write_label_export(path: Path, rows: Sequence[Mapping[str, str]]) -> None:
    validate_export_path(path)
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        text = io.StringIO()
        # Every cell is quoted, or a spreadsheet that splits on semicolons would find formulas inside one.
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([COLUMNS, *([_sanitize_cell(row[name]) for name in COLUMNS] for row in rows)])
        content = text.getvalue().encode("utf-8-sig")
    else:
        content = msgspec.json.Encoder().encode_lines(rows)
    write_atomically(path, content)


def _sanitize_cell(text: str) -> str:
    if len(units := text.encode("utf-16-le")) > 2 * _MAX_CELL_UNITS:
        text = units[: 2 * _MAX_CELL_UNITS].decode("utf-16-le", "ignore") + _TRUNCATION_SUFFIX
    return f"'{text}" if _FORMULA.match(text) else text


def _is_unlabeled_export(path: Path) -> bool:
    try:
        return (
            all(
                set(row) == set(COLUMNS) and row["human_label"] in ("", None)
                for _, row in read_rows(path, COLUMNS)
            )
            and ANSWER_ID_COLUMN.encode() in path.read_bytes()
        )
    except InputError:
        return False
