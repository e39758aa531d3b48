"""Find the table in an xlsx workbook, and return its cells as text."""

import datetime
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from errorbar.errors import format_install_hint, format_suggestion
from errorbar.parsing.archives import open_archive
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.parsing.tables import HEADER_SEARCH_ROWS, ParsedTable, fold_column_name, parse_sheet_rows

# Each sheet is loaded entirely into memory.
MAX_WORKBOOK_MB = 512


def read_sheet(path: Path, expected: Collection[str], sheet: str | None, ambiguity_hint: str) -> ParsedTable:
    """Return the table in `sheet`, or in the only sheet that has an `expected` (case-folded) column.

    `ambiguity_hint` is appended to the error if several sheets qualify.
    """
    location, sheets = SourceLocation(format_path(path)), _load_sheets(path, sheet)
    candidates = {name: worksheet for name, worksheet in sheets.items() if worksheet.height > 1}
    if len(candidates) > 1:
        candidates = {
            name: worksheet
            for name, worksheet in candidates.items()
            if _has_expected_column(worksheet, expected)
        } or candidates
    if not candidates:
        raise location.make_error("the workbook has no rows under a header.")
    if len(candidates) > 1:
        raise location.make_error(f"there are several sheets: {', '.join(candidates)}. {ambiguity_hint}")
    (worksheet,) = candidates.values()
    # Iteration starts at the sheet's first row, and at its first nonempty column.
    rows = enumerate(worksheet.iter_rows(preserve_errors=True), start=1)
    return parse_sheet_rows(((line, list(map(_format_cell, cells))) for line, cells in rows), path, expected)


def _load_sheets(path: Path, sheet: str | None) -> dict[str, Any]:
    location = SourceLocation(format_path(path))
    if find_spec("python_calamine") is None:
        raise location.make_error(f"reading xlsx needs python-calamine. {format_install_hint('xlsx')}")
    with open_archive(path) as archive:
        archive.check_size_limits(MAX_WORKBOOK_MB)
        if not archive.has_valid_checksums():
            raise location.make_error("the workbook is corrupt: a part of it does not match its checksum.")
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            if sheet is not None and sheet not in workbook.sheet_names:
                raise location.make_error(
                    f"there is no sheet {sheet!r}. {format_suggestion(sheet, workbook.sheet_names)}"
                )
            visible_names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
            names = [sheet] if sheet else visible_names
            return {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        if "Cell limit" in str(error):
            raise location.make_error(
                f"a sheet is too large: {error}. Clear any cell far from the table."
            ) from None
        raise location.make_error(f"the workbook is corrupt ({error}).") from None


def _has_expected_column(sheet: Any, expected: Collection[str]) -> bool:
    return any(
        fold_column_name(str(cell)) in expected
        for cells in sheet.to_python(nrows=HEADER_SEARCH_ROWS)
        for cell in cells
    )


def _format_cell(cell: Any) -> str:
    """Return the value of `cell` as text, ignoring its number format. Spreadsheets store 15 digits."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, int | datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return str(cell.value)  # An error, such as #N/A.
