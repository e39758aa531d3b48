"""Import other tools' result files as runs."""

lazy from errorbar.importers.base import Reader, ReadOptions
lazy from errorbar.importers.reading import READERS, read_frame, read_results

__all__ = ["READERS", "ReadOptions", "Reader", "read_frame", "read_results"]
