"""Read the columns of a pandas or polars data frame, without importing either library."""

from collections.abc import Iterator
from typing import Any

from errorbar.errors import InputError

_SLICE_ROWS = 20_000


def read_frame_columns(frame: Any) -> tuple[list[str], Iterator[list[list[Any]]]]:
    """Return the column names, and the columns' values in slices of rows. A missing value is `None`."""
    if hasattr(frame, "iter_slices"):
        parts = ([column.to_list() for column in part] for part in frame.iter_slices(_SLICE_ROWS))
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        frame = _move_index_to_columns(frame)
        slices = (frame.iloc[start : start + _SLICE_ROWS] for start in range(0, len(frame), _SLICE_ROWS))
        parts = ([_list_pandas_values(column) for _, column in part.items()] for part in slices)
    else:
        raise InputError(f"expected a pandas or polars DataFrame, found {type(frame).__name__}.")
    return [str(name) for name in frame.columns], parts


def read_frame_records(frame: Any) -> list[dict[str, Any]]:
    """Return a record for each row that has a value. An unnamed index of labels is the `id` column."""
    names, parts = read_frame_columns(frame)
    if "id" not in names:
        names = [name or "id" for name in names]
    if repeated_names := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"the data frame has two columns named {repeated_names[0]!r}. Rename one.")
    columns: list[list[Any]] = [[] for _ in names]
    for part in parts:
        for column, values in zip(columns, part, strict=True):
            column += values
    return [
        dict(zip(names, row, strict=True))
        for row in zip(*map(_restore_integers, columns), strict=True)
        if any(value is not None for value in row)
    ]


def _restore_integers(values: list[Any]) -> list[Any]:
    """Undo pandas' conversion to floats of an integer column that has a missing value."""
    present_values = [value for value in values if value is not None]
    if len(present_values) < len(values) and all(
        type(value) is float and value.is_integer() for value in present_values
    ):
        return [None if value is None else int(value) for value in values]
    return values


def _move_index_to_columns(frame: Any) -> Any:
    """Convert the index of the pandas `frame` to columns, if it is named or is not an integer index."""
    if any(frame.index.names):
        return frame.reset_index(drop=all(name in frame.columns for name in frame.index.names))
    return frame if frame.index.nlevels > 1 or frame.index.dtype.kind in "iu" else frame.reset_index(names="")


def _list_pandas_values(column: Any) -> list[Any]:
    return [
        None if is_missing else value
        for value, is_missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
