"""Parse CSV and TSV into text cells, and detect non-data rows such as totals and footnotes."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from errorbar.parsing.location import MAX_FILE_MB, SourceLocation

_SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 30
_DIALECT_SAMPLE_CHARACTERS = 2**20
_CODE_FENCE = "```"

TableRow = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

SkipRowPredicate = Callable[[int, list[str]], bool]
"""Returns whether a row that does not match the header is a non-data row to skip."""


class ParsedTable(NamedTuple):
    """A table's header and an iterator over its data rows."""

    header_line: int
    column_names: list[str]
    rows: Iterator[TableRow]
    """The nonblank rows. Each has a cell for every column."""


def fold_column_name(name: str) -> str:
    """Normalize case and separators in `name`: `Expected Answer` becomes `expected_answer`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def read_table(
    text: str, path: Path, expected: Collection[str]
) -> Iterator[tuple[SourceLocation, dict[str, str]]]:
    return map_rows_to_columns(
        parse_delimited_text(io.StringIO(text), path, set(map(fold_column_name, expected))), path, expected
    )


def map_rows_to_columns(
    table: ParsedTable, path: Path, expected: Collection[str]
) -> Iterator[tuple[SourceLocation, dict[str, str]]]:
    """Yield each row as a dictionary by column name, respelling the names that match `expected`."""
    spellings = {fold_column_name(name): name for name in sorted(expected)}
    names = [
        name if name in expected else spellings.get(fold_column_name(name), name)
        for name in table.column_names
    ]
    _reject_duplicate_columns(names, SourceLocation(path, table.header_line))
    for line, cells in table.rows:
        yield (
            SourceLocation(path, line),
            {name: cell for name, cell in zip(names, cells, strict=False) if name},
        )


def reject_non_data_rows(
    rows: Iterable[tuple[SourceLocation, dict[str, str]]],
) -> Iterator[tuple[SourceLocation, dict[str, str]]]:
    """Yield `rows`, and raise `InputError` at a row of units, a total or a footnote.

    A total or a footnote is detected only if it has an empty cell in a column that all earlier rows fill.
    """
    optional_columns: set[str] = set()
    for index, (location, row) in enumerate(rows):
        if not index and is_subheading([cell.strip() for cell in row.values()]):
            raise location.make_error("this row looks like units or a rule under the header. Delete it.")
        if "" in row.values():
            empty_columns = {name for name, cell in row.items() if not cell}
            cells = [cell.strip() for cell in row.values()]
            if index and empty_columns - optional_columns and (is_total_row(cells) or is_footnote(cells)):
                raise location.make_error(
                    f"this row looks like a total or a footnote, and has no "
                    f"{min(empty_columns - optional_columns)!r}. Delete it, or fill it in."
                )
            optional_columns |= empty_columns
        yield location, row


def parse_delimited_text(
    file: TextIO, path: Path, expected: Collection[str], should_skip_row: SkipRowPredicate | None = None
) -> ParsedTable:
    """Parse the CSV or TSV in `file` lazily. `expected` contains case-folded column names."""
    csv.field_size_limit(MAX_FILE_MB * 2**20)
    first_lines = file.readlines(_DIALECT_SAMPLE_CHARACTERS)
    separator, first_line, padded = _detect_dialect("".join(first_lines), path, expected)
    rows = _iter_csv_rows(
        itertools.chain(first_lines[first_line - 1 :], file), path, separator, first_line, padded
    )
    hint = f" Put a cell that contains {separator!r} in double quotes, and double the quotes inside it."
    return _build_table(rows, path, should_skip_row, hint)


def parse_sheet_rows(rows: Iterator[TableRow], path: Path, expected: Collection[str]) -> ParsedTable:
    """Find the header among the spreadsheet `rows`, and return the table that starts there."""
    first_rows = list(itertools.islice((row for row in rows if "".join(row[1]).strip()), HEADER_SEARCH_ROWS))
    return _build_table(
        itertools.chain(first_rows[_find_header_index(first_rows, expected) :], rows), path, None, ""
    )


def _build_table(
    rows: Iterator[TableRow], path: Path, should_skip_row: SkipRowPredicate | None, hint: str
) -> ParsedTable:
    header_line, header = next((row for row in rows if "".join(row[1]).strip()), (1, []))
    names = [name.strip() for name in header]
    _reject_duplicate_columns(names, SourceLocation(path, header_line))
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    # An unnamed first column is a data frame's index.
    unnamed_indexes = [index for index in range(1, width) if not names[index]]

    def iter_data_rows() -> Iterator[TableRow]:
        for row in rows:
            line, cells = row
            if len(cells) != width or not cells[0].strip():
                if "".join(cells).strip() in ("", _CODE_FENCE):
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    if should_skip_row and should_skip_row(line, cells):
                        continue
                    raise SourceLocation(path, line).make_error(
                        f"this row has {len(cells)} cells, and the header on line {header_line} has {width}."
                        + hint
                    )
            if cells == header:
                continue
            for index in unnamed_indexes:
                if cells[index].strip():
                    raise SourceLocation(path, line).make_error(
                        f"column {index + 1} has a value, and no name on line {header_line}."
                    )
            yield row

    return ParsedTable(header_line, names[:width], iter_data_rows())


def _reject_duplicate_columns(names: list[str], location: SourceLocation) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise location.make_error(f"two columns are named {name!r}.")


def _iter_csv_rows(
    lines: Iterable[str], path: Path, separator: str, first_line: int, padded: bool
) -> Iterator[TableRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=not padded)
    line = first_line
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells] if padded else cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise SourceLocation(path, line).make_error(
            f"the quotes in this row do not pair up ({error}). "
            "Put the whole cell in double quotes, and double the quotes inside it."
        ) from None


def _detect_dialect(text: str, path: Path, expected: Collection[str]) -> tuple[str, int, bool]:
    """Return the delimiter, the header's line number, and whether cells are padded with spaces."""
    declared = re.match(r"sep=(.)\n", text)
    default_separator = "\t" if path.suffix.lower() == ".tsv" else ","
    dialects = []
    for separator in declared[1] if declared else _SEPARATORS:
        rows = _read_sample_rows(text, separator)[1 if declared else 0 :]
        if not rows:
            continue
        start = _find_header_index(rows, expected)
        line, header = rows[start]
        matching_row_count = (
            sum(len(cells) == len(header) for _, cells in rows[start:]) if len(header) > 1 else 0
        )
        rank = (
            _count_expected_columns(header, expected),
            -start,
            matching_row_count,
            separator == default_separator,
        )
        column_names = [name for name in header[1:] if name.strip()]
        padded = bool(column_names) and all(name.startswith(" ") for name in column_names)
        dialects.append(((rank[0], len(header) > 1, *rank[1:]), (separator, line, padded)))
    return max(dialects)[1] if dialects else (default_separator, 1, False)


def _read_sample_rows(text: str, separator: str) -> list[TableRow]:
    reader = csv.reader(io.StringIO(text), delimiter=separator)
    rows: list[TableRow] = []
    line = 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append((line, cells))
        if len(rows) == HEADER_SEARCH_ROWS:
            break
        line = reader.line_num + 1
    return rows


def _find_header_index(rows: list[TableRow], expected: Collection[str]) -> int:
    """Return the index of the row that is wider than all earlier rows and best matches `expected`."""
    cell_counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    candidate_indexes = [
        index for index, count in enumerate(cell_counts) if count > max(cell_counts[:index], default=0)
    ]
    match_counts = [_count_expected_columns(rows[index][1], expected) for index in candidate_indexes]
    if any(match_counts):
        return candidate_indexes[match_counts.index(max(match_counts))]
    for index in candidate_indexes:
        # With no expected name, a single cell is a title only if the later rows have equal widths.
        if cell_counts[index] > 1 and len({len(cells) for _, cells in rows[index:]}) == 1:
            return index if index == 0 or cell_counts[index - 1] == 1 else 0
    return 0


def _count_expected_columns(cells: list[str], expected: Collection[str]) -> int:
    return sum(fold_column_name(cell.strip(' "')) in expected for cell in cells)


_TOTAL = re.compile(r"(grand |sub-?)?totals?( \(.*\))?:?|overall:?", re.IGNORECASE)
_FOOTNOTE = re.compile(
    r"[#*©] |(notes?|source):|(generated|exported|created) (by|on|at|from|with)\b", re.IGNORECASE
)
_UNIT = re.compile(r"|[-–—=]+|[(\[][^\d\s]{1,12}[)\]]")


def is_total_label(text: str) -> bool:
    return bool(_TOTAL.fullmatch(text))


def is_total_row(texts: list[str]) -> bool:
    """Return whether `texts` is a "total" label followed only by non-alphabetic cells.

    A row with words after that label is a case whose id is "total".
    """
    return is_total_label(texts[0]) and not any(text[:1].isalpha() for text in texts[1:])


def is_subheading(texts: list[str]) -> bool:
    """Return whether the row `texts` is a Markdown separator or a row of units."""
    return (not texts[0] or texts[0].startswith("---")) and all(map(_UNIT.fullmatch, texts))


def is_footnote(texts: list[str]) -> bool:
    nonempty_cells = [text for text in texts if text]
    return len(nonempty_cells) == 1 and bool(_FOOTNOTE.match(nonempty_cells[0]))
