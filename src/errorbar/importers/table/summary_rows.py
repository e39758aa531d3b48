"""Distinguish rows of totals and other summaries from rows of results."""

import contextlib
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from errorbar.importers.run_builder import RunBuilder
from errorbar.importers.table.cells import (
    CellValue,
    NumberedRow,
    ResultTable,
    format_cell,
    is_number,
    is_statistic,
    normalize_keyword,
    parse_number,
    parse_outcome,
    parse_trial_label,
)
from errorbar.importers.table.columns import ColumnLayout
from errorbar.parsing.tables import is_total_label

Cells = Sequence[CellValue]
_SummaryKind = Literal["empty", "aggregate", "invalid", "ambiguous", "result"]


class SummaryRowDetector:
    """Defers rows that may be summaries, and classifies them after the other rows are read."""

    def __init__(
        self,
        table: ResultTable,
        layout: ColumnLayout,
        builder: RunBuilder,
        text_getters: Mapping[str, Callable[[Cells], str]],
    ) -> None:
        self._table = table
        self._layout = layout
        self._roles = layout.roles
        self._builder = builder
        self._text_getters = text_getters
        self._deferred: dict[str, list[NumberedRow]] = {}
        self._case_indexes: dict[str, int] = {}
        ids = {
            format_cell(cell)
            for column in self._roles.get("case", ())
            for cell in table.sample_column(column)
        }
        self._ids_have_digits = all(re.search(r"\d|^$", name) or is_summary_label(name) for name in ids)

    def defer_row(self, line: int, cells: Cells, case: str) -> bool:
        """If the row may be a summary, keep it for `resolve_rows` and return `True`."""
        if label := self._find_label(cells, case):
            self._deferred.setdefault(label, []).append((line, cells))
        return bool(label)

    def _get_result_columns(self) -> list[int]:
        if "passes" in self._roles:
            return [self._roles["passes"][0], self._roles["trials"][0]]
        return self._layout.wide_columns or self._roles.get("passed") or self._roles.get("score") or []

    def _find_label(self, cells: Cells, case: str) -> str | None:
        """Return the row's case or system name if the row may be a summary, and otherwise `None`."""
        system = self._text_getters["system"](cells)
        label = system if is_total_label(system) else case
        if not is_summary_label(label):
            return None
        columns = self._get_result_columns()
        if "predicted" in self._roles and parse_outcome(cells[self._roles["predicted"][0]]) != "missing":
            return None
        outcome_columns = [*columns, *self._roles.get("status", ())]
        if any(parse_outcome(cells[column]) in ("pass", "fail", "error") for column in outcome_columns):
            return None
        if any(normalize_keyword(cells[column]) == "p" for column in columns):
            return None
        errors = [cells[column] for column in self._roles.get("error", ())]
        if any(parse_outcome(cell) not in ("missing", "fail") and not is_number(cell) for cell in errors):
            return None
        # If the other ids have no digits either, "sum" with a result of 0 or 1 is a case.
        is_binary = all(format_cell(cells[column]) in ("0", "1") for column in columns)
        return None if is_statistic(label) and is_binary and not self._ids_have_digits else label

    def resolve_rows(self) -> list[NumberedRow]:
        """Discard the deferred rows that are summaries, and return those that are results."""
        results: list[NumberedRow] = []
        if self._deferred:
            self._case_indexes = {case.id: case_index for case_index, case in enumerate(self._builder.cases)}
        for label, rows in self._deferred.items():
            kinds = {self._classify_summary(label, cells) for _, cells in rows}
            if kinds <= {"aggregate", "empty"} or ("invalid" in kinds and "result" not in kinds):
                self._table.non_data_rows += [line for line, _ in rows]
                continue
            if "ambiguous" in kinds or "invalid" in kinds:
                raise self._table.locate_row(rows[0][0]).make_error(
                    f"the row {label!r} may be a summary or a result: its score is valid, and does not match "
                    "the other rows. Delete it if it is a summary, or rename it if it is a result."
                )
            self._builder.notes.append(
                f"{label!r} (row {rows[0][0]}) is read as results: it does not summarize the other rows."
            )
            results += rows
        return results

    def _classify_summary(self, label: str, cells: Cells) -> _SummaryKind:
        texts = {column: format_cell(cells[column]) for column in self._get_result_columns()}
        texts = {column: text for column, text in texts.items() if parse_outcome(text) is None}
        if not texts:
            return "empty"
        if all(
            any(matches_aggregate(label, text, values) for values in self._iterate_peer_values(cells, column))
            for column, text in texts.items()
        ):
            return "aggregate"
        numbers = [number for text in texts.values() if (number := parse_numeric_cell(text)) is not None]
        if len(numbers) < len(texts):
            return "invalid"
        if "passes" in self._roles:
            are_counts = len(numbers) == 2 and all(number.is_integer() for number in numbers)
            return "result" if are_counts else "invalid"
        fractions = set(map(self._builder.scale.normalize, numbers))
        if fractions <= {0, 1}:
            return "result"
        if not self._builder.scale.scored or not all(0 <= fraction <= 1 for fraction in fractions):
            return "invalid"
        return "ambiguous" if self._ids_have_digits or is_total_label(label) else "result"

    def _iterate_peer_values(self, cells: Cells, column: int) -> Iterator[list[float]]:
        """Yield each list of other rows' values that the cell in `column` could summarize."""
        builder, layout = self._builder, self._layout
        is_system_column = bool(layout.wide_columns) and layout.wide_role == "system"
        name = (
            self._table.names[column]
            if is_system_column
            else self._text_getters["system"](cells) or builder.name
        )
        systems = [builder.systems[name]] if name in builder.systems else list(builder.systems.values())
        case_index = self._case_indexes.get(self._text_getters["case"](cells))
        case_indexes = range(len(builder.cases)) if case_index is None else [case_index]
        peers = [
            (system, trials)
            for system in systems
            for index in case_indexes
            if (trials := system.get_trials_by_slot(index))
        ]
        if "passes" in self._roles:
            counts_passes = column == self._roles["passes"][0]
            yield [
                sum(result.outcome == "pass" or not counts_passes for result in trials.values() if result)
                for _, trials in peers
            ]
            return
        trial = (
            column
            if layout.wide_columns and not is_system_column
            else parse_trial_label(self._text_getters["trial"](cells))
        )
        for results in (
            [result for _, trials in peers for result in trials.values()],
            [trials.get(system.slots.get(trial, -1)) for system, trials in peers],
        ):
            fractions = [result.score for result in results if result and result.score is not None]
            yield [
                builder.scale.worst + fraction * (builder.scale.best - builder.scale.worst)
                for fraction in fractions
            ]


_Aggregate = Callable[[Sequence[float]], float]
_AGGREGATES: dict[str, tuple[_Aggregate, ...]] = {
    "sum": (math.fsum,),
    "count": (len,),
    "median": (statistics.median,),
    "std": (statistics.stdev, statistics.pstdev),
    **dict.fromkeys(("mean", "average", "avg", "accuracy", "pass rate", "overall"), (statistics.fmean,)),
}


def is_summary_label(text: str) -> bool:
    return is_total_label(text) or is_statistic(text)


def parse_numeric_cell(text: str) -> float | None:
    """Parse `text` as a number, with a percentage as a fraction. Return `None` if it is not a number."""
    with contextlib.suppress(ValueError):
        return parse_number(text.removesuffix("%"), 0) / (100 if text.endswith("%") else 1)
    return None


def matches_aggregate(label: str, text: str, values: Sequence[float]) -> bool:
    """Return whether `text` equals the statistic `label` of `values`, to the precision of `text`."""
    if (number := parse_numeric_cell(text)) is None or not values:
        return False
    decimals = re.search(r"[.,](\d*[1-9])", text)
    precision = (len(decimals[1]) if decimals else 0) + (2 if text.endswith("%") else 0)
    # An integer must match exactly, or a result of 1 would match any mean above 0.5.
    tolerance = (0.5 * 10.0**-precision if precision else 0) + 1e-9
    aggregates = _AGGREGATES.get(label.casefold().removesuffix(":"))
    if aggregates is None:
        aggregates = (math.fsum, statistics.fmean) if precision else (math.fsum,)
    for aggregate in aggregates:
        with contextlib.suppress(statistics.StatisticsError):
            if abs(aggregate(values) - number) <= tolerance:
                return True
    return False
