"""Plain tables of results: CSV, TSV, JSON, JSON Lines, xlsx and data frames."""

from typing import Any

from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.importers.table import readers
from errorbar.importers.table.rows import import_table
from errorbar.records.run import Run


class TableReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        if source.kind == "zip":
            return readers.is_workbook(source)
        return source.kind == "text" or (source.kind == "json" and readers.is_table(source))

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        if source.kind == "zip":
            return import_table(readers.read_workbook(source, options.columns.get("sheet")), options)
        if source.kind == "text":
            with source.open_text() as file:
                return import_table(readers.read_delimited_text(source, file), options)
        try:
            return import_table(readers.read_json(source, scan_all_keys=False), options)
        except readers.LateKeyError:
            return import_table(readers.read_json(source, scan_all_keys=True), options)


def read_data_frame(frame: Any, options: ReadOptions) -> Run:
    return import_table(readers.convert_frame(frame), options)
