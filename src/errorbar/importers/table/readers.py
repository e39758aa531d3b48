"""Read a table from CSV, TSV, a workbook, JSON records or a data frame."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TextIO

import msgspec

from errorbar.importers.base import ResultSource, parse_json
from errorbar.importers.table.cells import SAMPLE_ROWS, CellValue, NumberedRow, ResultTable
from errorbar.importers.table.columns import HEADER_NAMES
from errorbar.parsing.data_frames import read_frame_columns
from errorbar.parsing.location import SourceLocation
from errorbar.parsing.tables import is_footnote, is_total_label, parse_delimited_text
from errorbar.records.digest import encode_canonical_json
lazy from errorbar.parsing.archives import list_archive_members
lazy from errorbar.parsing.workbooks import read_sheet


def read_delimited_text(source: ResultSource, file: TextIO) -> ResultTable:
    non_data_rows: list[int] = []

    def skip_non_data_row(line: int, cells: list[str]) -> bool:
        if is_non_data := is_total_label(cells[0].strip()) or is_footnote([",".join(cells).strip()]):
            non_data_rows.append(line)
        return is_non_data

    parsed = parse_delimited_text(file, source.path, HEADER_NAMES, skip_non_data_row)
    return ResultTable(
        source.path, parsed.column_names, parsed.rows, partial(SourceLocation, source.path), non_data_rows
    )


def is_workbook(source: ResultSource) -> bool:
    return "xl/workbook.xml" in list_archive_members(source.path)


def read_workbook(source: ResultSource, sheet: str | None) -> ResultTable:
    parsed = read_sheet(source.path, HEADER_NAMES, sheet, "Choose with --column sheet=NAME.")
    rows = ((line, list(map(str.strip, cells))) for line, cells in parsed.rows)
    return ResultTable(source.path, parsed.column_names, rows, partial(SourceLocation, source.path))


_CHUNK_CHARACTERS = 2**18
_RECORD_LIST_KEYS = ("results", "rows", "records", "data", "trials", "cases", "samples", "items")


class LateKeyError(Exception):
    """A record has a key, such as `error`, that the sampled records lack."""


def is_table(source: ResultSource) -> bool:
    return source.is_json_lines or _find_records(source.document) is not None


def _find_records(document: Any) -> list[Any] | None:
    """Return the records in `document`: the list itself, the list that it wraps, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = [
        key
        for key, value in document.items()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if not lists:
        return None if any(isinstance(value, dict) for value in document.values()) else [document]
    return (
        document[lists[0]]
        if len(lists) == 1 and (len(document) == 1 or lists[0] in _RECORD_LIST_KEYS)
        else None
    )


def read_json(source: ResultSource, *, scan_all_keys: bool) -> ResultTable:
    """Read JSON records as a table.

    For JSON Lines, the columns are the keys of the first `SAMPLE_ROWS` records, unless `scan_all_keys` is
    true.
    """
    locate_row: Callable[[int], SourceLocation] = (
        partial(SourceLocation, source.path) if source.is_json_lines else source.locate_record
    )
    items = [] if source.is_json_lines else _find_records(source.document) or []
    numbered = ((source.locate_record(number), item) for number, item in enumerate(items, start=1))
    records = source.iterate_records() if source.is_json_lines else numbered
    sampled = itertools.islice(records, SAMPLE_ROWS if source.is_json_lines and not scan_all_keys else None)
    names = list(
        dict.fromkeys(name for location, record in sampled for name in _flatten_record(record, location))
    )
    if source.is_json_lines:
        return ResultTable(
            source.path, names, itertools.chain.from_iterable(_decode_chunks(source, names)), locate_row
        )
    return ResultTable(
        source.path, names, _convert_records(enumerate(items, start=1), names, locate_row), locate_row
    )


def _flatten_record(record: Any, location: SourceLocation) -> dict[str, CellValue]:
    """Convert `record` to cells, adding a column for each key of a nested object, as in `metadata.topic`."""
    if not isinstance(record, dict):
        raise location.make_error(f"expected an object with a result, found {record!r:.60}.")
    flat = {}
    for key, value in record.items():
        flat[key] = _convert_to_cell(value)
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": _convert_to_cell(item) for inner, item in value.items()})
    return flat


def _convert_to_cell(value: Any) -> CellValue:
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return None if value != value else value
    if hasattr(value, "tolist"):
        return _convert_to_cell(value.tolist())
    if isinstance(value, list | tuple | dict):
        return encode_canonical_json(value).decode() if value else None
    return str(value)


def _convert_records(
    records: Iterable[tuple[int, Any]], names: list[str], locate_row: Callable[[int], SourceLocation]
) -> Iterator[NumberedRow]:
    known = set(names)
    for number, record in records:
        flat = _flatten_record(record, locate_row(number))
        if not known.issuperset(record):
            raise LateKeyError
        yield number, tuple(map(flat.get, names))


def _decode_chunks(source: ResultSource, names: list[str]) -> Iterator[Iterable[NumberedRow]]:
    """Yield the rows of a JSON Lines file in chunks.

    A chunk of scalar values is decoded directly into rows. Any other chunk is parsed line by line.
    """
    fields = {f"column{index}": name for index, name in enumerate(names)}
    try:
        record_type = msgspec.defstruct(
            "Record",
            [(field, CellValue, None) for field in fields],
            rename=fields,
            forbid_unknown_fields=True,
            gc=False,
        )
    except ValueError:
        # A key with a quote or a backslash cannot name a field.
        record_type = msgspec.defstruct("Record", [], forbid_unknown_fields=True)
    decode = msgspec.json.Decoder(record_type).decode
    line = 1
    with source.open_text() as file:
        while lines := file.readlines(_CHUNK_CHARACTERS):
            rows: Iterable[NumberedRow]
            try:
                rows = enumerate(list(map(msgspec.structs.astuple, map(decode, lines))), start=line)
            except msgspec.DecodeError:
                non_blank = (
                    (number, text.rstrip()) for number, text in enumerate(lines, start=line) if text.strip()
                )
                records = ((number, parse_json(text, source.path, number)) for number, text in non_blank)
                rows = _convert_records(records, names, partial(SourceLocation, source.path))
            yield rows
            line += len(lines)


def convert_frame(frame: Any) -> ResultTable:
    names, parts = read_frame_columns(frame)
    rows = (cells for part in parts for cells in zip(*map(_convert_column, part), strict=True))
    return ResultTable(None, names, enumerate(rows), lambda row: SourceLocation(f"the data frame, row {row}"))


def _convert_column(values: list[Any]) -> list[CellValue]:
    return (
        values
        if set(map(type, values)) <= {str, int, bool, type(None)}
        else list(map(_convert_to_cell, values))
    )
