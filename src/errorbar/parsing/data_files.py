"""Read a document, or the rows of a data file, according to the file's extension."""

import glob
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from errorbar.errors import InputError
from errorbar.parsing import json_files, yaml_files
from errorbar.parsing.location import SourceLocation, format_path, guard_file_read, read_text
from errorbar.parsing.tables import fold_column_name, map_rows_to_columns, read_table, reject_non_data_rows
lazy from errorbar.parsing.workbooks import read_sheet

FILE_PREFIX = "file://"

_WORKBOOK_SUFFIX = ".xlsx"
_TABLE_SUFFIXES = (".csv", ".tsv", _WORKBOOK_SUFFIX)
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml")

# For these errors, the YAML parser names only a token, and often a later line.
_YAML_ERROR_HINTS = {
    re.compile(r"^```", re.MULTILINE): json_files.CODE_FENCE_MESSAGE,
    re.compile(r"^<{7} ", re.MULTILINE): "the file has a merge conflict",
    re.compile(r"^ *\t", re.MULTILINE): "this line is indented with a tab. Use spaces",
    re.compile(
        r"^[ -]*(\w+:)?\xa0", re.MULTILINE
    ): "this line has a no-break space. Replace it with an ASCII space",
}

LocatedRows = Iterator[tuple[SourceLocation, dict[str, Any]]]


def find_files(pattern: str, directory: Path, referenced_at: SourceLocation) -> list[Path]:
    """Return the file named `pattern` in `directory`, or else the sorted files that match it as a glob."""
    pattern = pattern.removeprefix(FILE_PREFIX)
    if "\0" in pattern:
        raise referenced_at.make_error(f"{pattern!r} is not the name of a file.")
    if (directory / pattern).is_file():
        return [directory / pattern]
    matches = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if files := sorted(directory / name for name in matches if (directory / name).is_file()):
        return files
    raise referenced_at.make_error(f"no file matches {format_path(directory / pattern)}.")


def read_document(
    path: Path, referenced_at: SourceLocation | None = None, *, nan_as_null: bool = False
) -> Any:
    """Parse `path` as JSON or, for any other extension, as YAML. `nan_as_null` applies to JSON."""
    text = read_text(path, referenced_at)
    if path.suffix.lower() == ".json":
        return json_files.parse_json_document(text, path, nan_as_null=nan_as_null)
    try:
        return yaml_files.parse_yaml(text)
    except yaml_files.YamlError as error:
        line, cause = error.line, str(error)
    if cause.startswith("not valid YAML"):
        start_index = max(line - 2, 0)
        nearby_text = "\n".join(text.split("\n", line)[start_index:line])
        for pattern, hint in _YAML_ERROR_HINTS.items():
            if match := pattern.search(nearby_text):
                line, cause = (
                    start_index + 1 + nearby_text.count("\n", 0, match.start()),
                    f"not valid YAML: {hint}.",
                )
                break
    raise SourceLocation(path, line).make_error(cause)


def is_document(path: Path) -> bool:
    return path.suffix.lower() in _DOCUMENT_SUFFIXES


def read_rows(
    path: Path,
    expected: Collection[str],
    referenced_at: SourceLocation | None = None,
    *,
    is_numeric: bool = False,
) -> LocatedRows:
    """Iterate over the records of a table, JSON or YAML file, respelling keys that match `expected`.

    With `is_numeric`, `NaN` becomes null, and the caller must exclude rows of totals.
    """
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        rows = _read_table_rows(path, expected, referenced_at)
        return rows if is_numeric else reject_non_data_rows(rows)
    if suffix in _JSON_LINES_SUFFIXES:
        content = read_text(path, referenced_at)
        if content.lstrip().startswith("["):
            return extract_rows(
                json_files.parse_json_document(content, path, nan_as_null=is_numeric),
                SourceLocation(path),
                expected,
            )
        lines = ((line, text) for line, text in enumerate(content.split("\n"), start=1) if text.strip())
        values = (
            (
                SourceLocation(path, line),
                json_files.parse_json_document(text, path, line, nan_as_null=is_numeric),
            )
            for line, text in lines
        )
        return _normalize_record_keys(values, expected)
    if suffix in _DOCUMENT_SUFFIXES:
        return extract_rows(
            read_document(path, referenced_at, nan_as_null=is_numeric), SourceLocation(path), expected
        )
    supported_suffixes = ", ".join(_TABLE_SUFFIXES + _JSON_LINES_SUFFIXES + _DOCUMENT_SUFFIXES)
    message = f"cannot tell the format of {format_path(path)}. Use one of {supported_suffixes}."
    raise referenced_at.make_error(message) if referenced_at else InputError(message)


def _read_table_rows(
    path: Path, expected: Collection[str], referenced_at: SourceLocation | None
) -> LocatedRows:
    if path.suffix.lower() != _WORKBOOK_SUFFIX:
        return read_table(read_text(path, referenced_at), path, expected)
    with guard_file_read(path, referenced_at):
        table = read_sheet(path, set(map(fold_column_name, expected)), None, "Hide or remove all but one.")
    return map_rows_to_columns(table, path, expected)


def extract_rows(document: Any, location: SourceLocation, expected: Collection[str]) -> LocatedRows:
    """Iterate over the records of `document`: a list, or a mapping of one list such as `tests: [...]`."""
    if isinstance(document, dict) and len(document) == 1:
        ((key, inner),) = document.items()
        if isinstance(inner, list):
            document, location = inner, location.get_child(key)
    if document is None:
        raise location.make_error("the file is empty.")
    if not isinstance(document, list):
        raise location.make_error("expected a list with one entry for each case.")
    return _normalize_record_keys(
        ((location.get_child(index), value) for index, value in enumerate(document)), expected
    )


def _normalize_record_keys(
    values: Iterator[tuple[SourceLocation, Any]], expected: Collection[str]
) -> LocatedRows:
    """Yield each record, with the spelling of `expected` for keys that differ in case or separators."""
    spellings = {fold_column_name(name): name for name in sorted(expected)}
    canonical_keys = {name: name for name in expected}
    for location, value in values:
        if not isinstance(value, dict):
            raise location.make_error(f"expected a mapping of names to values, found {value!r:.60}.")
        for key in set(value).difference(canonical_keys):
            canonical_keys[key] = spellings.get(fold_column_name(key), key)
        yield (
            location,
            {
                key if canonical_keys[key] in value else canonical_keys[key]: item
                for key, item in value.items()
            },
        )
