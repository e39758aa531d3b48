"""The reader interface, its options, and the file or directory of results that it reads."""

import codecs
import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TextIO

import msgspec
from msgspec import Struct

from errorbar.parsing.json_files import describe_syntax_error
from errorbar.parsing.location import MAX_FILE_MB, NOT_UTF8_MESSAGE, SourceLocation, format_path, read_text
from errorbar.records.run import Run

SourceKind = Literal["folder", "zip", "xml", "json", "text"]

_HEAD_BYTES = 4096
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_START = re.compile(rb'\{\s*(["}]|$)|\[\s*([\[{\]]|$)')


class ResultSource:
    """A file or directory of results, with its detected format and lazily parsed JSON."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.location = SourceLocation(format_path(path))
        self.kind: SourceKind = "folder" if path.is_dir() else self._detect_file_kind()

    def _detect_file_kind(self) -> SourceKind:
        size = self.path.stat().st_size
        if not self.path.is_file():
            raise self.location.make_error(
                "the path is not a regular file. Save the results to a file first."
            )
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        if head.startswith(b"PK\x03\x04"):
            return "zip"
        if size > MAX_FILE_MB * 2**20:
            raise self.location.make_error(f"the file is over the limit of {MAX_FILE_MB:,} MB.")
        if not head and size <= _HEAD_BYTES:
            raise self.location.make_error("the file is empty.")
        if b"\0" in head:
            raise self.location.make_error(NOT_UTF8_MESSAGE)
        if head.startswith(b"<"):
            return "xml"
        named_json = self.path.suffix.lower() in (".json", *_JSON_LINES_SUFFIXES)
        return "json" if _JSON_START.match(head) or (named_json and head.startswith((b"/", b"`"))) else "text"

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError:
            # `read_text` decodes the entire file, so its error includes the line number.
            read_text(self.path)
            raise

    @cached_property
    def _first_json_value(self) -> tuple[Any, bool]:
        """The first JSON value, and whether the file is JSON Lines."""
        if self.kind != "json":
            return None, False
        with self.open_text() as file:
            lines = (line for line in file if line.strip())
            first = next(lines, "")
            default_next_line = "{" if self.path.suffix.lower() in _JSON_LINES_SUFFIXES else ""
            if first.rstrip().endswith("}") and next(lines, default_next_line).lstrip().startswith("{"):
                return next(self._iterate_lines())[1], True
        return parse_json(read_text(self.path), self.path), False

    @property
    def is_json_lines(self) -> bool:
        return self._first_json_value[1]

    @property
    def document(self) -> Any:
        """The parsed JSON document, or `None` if the source is JSON Lines or is not JSON."""
        return None if self.is_json_lines else self._first_json_value[0]

    def has_keys(self, *keys: str) -> bool:
        """Return whether the file is one JSON object that has all of `keys`."""
        return _has_keys(self.document, keys)

    def has_record_keys(self, *keys: str) -> bool:
        """Return whether the first record has all of `keys`."""
        value = self._first_json_value[0]
        return _has_keys(value[0] if isinstance(value, list) and value else value, keys)

    def iterate_records(self) -> Iterator[tuple[SourceLocation, Any]]:
        """Iterate over the lines of JSON Lines, or the items of a JSON array, each with its location."""
        if self.is_json_lines:
            return self._iterate_lines()
        items = self.document if isinstance(self.document, list) else [self.document]
        return ((self.locate_record(number), item) for number, item in enumerate(items, start=1))

    def locate_record(self, number: int) -> SourceLocation:
        return SourceLocation(f"{self.location}, record {number}")

    def _iterate_lines(self) -> Iterator[tuple[SourceLocation, Any]]:
        with self.open_text() as file:
            for line, text in enumerate(file, start=1):
                if text.strip():
                    yield SourceLocation(self.path, line), parse_json(text.rstrip(), self.path, line)

    def find_file(self, name: str) -> ResultSource | None:
        """Return the file `name` in this directory or in this file's directory, or `None` if it is absent."""
        path = (self.path if self.kind == "folder" else self.path.parent) / name
        return ResultSource(path) if path.is_file() else None

    def get_results_file(self) -> ResultSource:
        """Return the `results.json` in this directory if there is one, and otherwise this source."""
        return self._results_file or self

    @cached_property
    def _results_file(self) -> ResultSource | None:
        return self.find_file("results.json") if self.kind == "folder" else None

    def convert_document[T](self, target_type: type[T]) -> T:
        return convert_value(self.document, target_type, self.location)


def _has_keys(value: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def parse_json(text: str | bytes, source: Path | str, first_line: int = 1) -> Any:
    """Parse `text` as Python and JavaScript write JSON.

    `NaN` becomes `None`, and a lone surrogate becomes `?`.
    """
    try:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text)
        value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip()
        is_truncated = error.msg.startswith("Unterminated") or re.fullmatch(r'[^\s,:"\]}]{0,6}', rest)
        cause = (
            "the JSON ends unexpectedly, so the file is truncated"
            if is_truncated
            else describe_syntax_error(error)
        )
        raise SourceLocation(source, first_line + error.lineno - 1).make_error(f"{cause}.") from None
    except RecursionError:
        raise SourceLocation(source, first_line).make_error("the JSON is nested too deeply.") from None
    except ValueError as error:
        raise SourceLocation(source, first_line).make_error(f"not valid JSON: {error}.") from None


def convert_value[T](value: Any, target_type: type[T], location: SourceLocation) -> T:
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise location.make_error(f"the data does not match the tool's schema: {error}.") from None


class ReadOptions(Struct, frozen=True, kw_only=True):
    """The user's options for importing results."""

    metric: str | None = None
    cluster: str | None = None
    """The column or metadata field that identifies a case's cluster."""
    scale: tuple[float, float] | None = None
    """The worst score and the best score. The first is the larger if lower is better."""
    columns: dict[str, str] = {}
    """For a table, the column name by role. An empty name leaves the role unassigned."""


class Reader(ABC):
    """The interface of an importer for one tool's result format."""

    @abstractmethod
    def recognises(self, source: ResultSource) -> bool: ...

    @abstractmethod
    def read(self, source: ResultSource, options: ReadOptions) -> Run: ...
