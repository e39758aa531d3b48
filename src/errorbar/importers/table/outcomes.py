"""Convert the cells of a row to trial results."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

from msgspec import structs

from errorbar.importers.run_builder import RunBuilder
from errorbar.importers.scores import build_result
from errorbar.importers.table.cells import (
    CellValue,
    ResultTable,
    format_cell,
    is_number,
    normalize_keyword,
    parse_count,
    parse_number,
    parse_outcome,
)
from errorbar.importers.table.columns import ColumnLayout, normalize_column_name
from errorbar.records.exchange import Usage
from errorbar.records.run import TrialResult
from errorbar.records.settings import MAX_REPEAT

MAX_CACHED_RESULTS = 2**15
"""Limits the cache of distinct results, which would otherwise grow with every unique row."""

_DETAIL_ROLES = ("seed", "cost", "latency", "input_tokens", "output_tokens")
_PARSED_ROLES = (
    "passed",
    "score",
    "passes",
    "trials",
    "error",
    "status",
    "expected",
    "predicted",
    *_DETAIL_ROLES,
)
_MS_PER_UNIT = {"ms": 1.0, "s": 1000.0, "sec": 1000.0, "seconds": 1000.0}
_DURATION = re.compile(r"(.*?)\s*(ms|s|sec|seconds)?", re.DOTALL)
_PASS, _FAIL, _ERROR = build_result(1.0), build_result(0.0), build_result(None, "counted as an error")


class RowResultParser:
    """Parses the outcome, score and usage columns of a row."""

    def __init__(self, table: ResultTable, layout: ColumnLayout, builder: RunBuilder) -> None:
        self._table = table
        self._builder = builder
        self._columns_by_role = {
            role: layout.roles[role][0] for role in _PARSED_ROLES if role in layout.roles
        }
        self._grade_column = self._columns_by_role.get("passed", self._columns_by_role.get("score"))
        self._ms_per_unit: float | None = None
        if "latency" in self._columns_by_role:
            self._resolve_latency_unit(layout)
        graded = layout.wide_columns or ([] if self._grade_column is None else [self._grade_column])
        self._sampled_keywords = {
            normalize_keyword(cell) for column in graded for cell in set(table.sample_column(column))
        }
        self._has_details = any(role in self._columns_by_role for role in _DETAIL_ROLES)
        grading = [column for role, column in self._columns_by_role.items() if role not in _DETAIL_ROLES]
        self._grading_key = itemgetter(*grading, *layout.wide_columns)
        self._result_cache: dict[Hashable, TrialResult] = {}
        self._is_score_only = self._columns_by_role.keys() <= {"score"}
        self.columns = list(self._columns_by_role.values())
        """The indexes of the columns that determine a row's results."""
        self.has_grade_with_error = False
        """Whether any row has both a grade and an error."""
        self.has_class_mismatch = False
        """Whether any row's grade contradicts the comparison of its expected and predicted classes."""

    def _resolve_latency_unit(self, layout: ColumnLayout) -> None:
        name = layout.get_column_name("latency")
        self._ms_per_unit = _MS_PER_UNIT.get(
            normalize_column_name(name).rpartition("_")[2],
            1.0 if "latency" in layout.explicit_columns else None,
        )
        if self._ms_per_unit is None and any(
            map(is_number, self._table.sample_column(self._columns_by_role["latency"]))
        ):
            del self._columns_by_role["latency"]
            self._builder.notes.append(
                f"{name!r} states no unit and is not read. Name it {name}_ms or {name}_s."
            )

    def _parse_cell[T](
        self, parse: Callable[[CellValue], T], line: int, cells: Sequence[CellValue], role: str
    ) -> T | None:
        if (
            role not in self._columns_by_role
            or parse_outcome(cell := cells[self._columns_by_role[role]]) == "missing"
        ):
            return None
        try:
            return parse(cell)
        except ValueError as error:
            name = self._table.names[self._columns_by_role[role]]
            raise self._table.locate_row(line).make_error(
                f"{name!r} is {format_cell(cell)!r:.60}, {error}."
            ) from None

    def parse_counts(self, line: int, cells: Sequence[CellValue]) -> list[TrialResult]:
        """Return the trial results of a row that has `passes` and `trials` counts."""
        passes, trials, errors = (
            self._parse_cell(parse_count, line, cells, role) for role in ("passes", "trials", "error")
        )
        location = self._table.locate_row(line)
        if passes is None or trials is None:
            raise location.make_error("this row has no value for passes or for trials.")
        if trials > MAX_REPEAT:
            raise location.make_error(f"{trials:,} trials of a case is over the limit of {MAX_REPEAT:,}.")
        errors = errors or 0
        if passes + errors > trials:
            counted = f"{passes} passes" + (f" and {errors} errors" if errors else "")
            raise location.make_error(f"this row has {counted} in only {trials} trials.")
        return [_PASS] * passes + [_FAIL] * (trials - passes - errors) + [_ERROR] * errors

    def parse_trial(
        self, line: int, cells: Sequence[CellValue], column: int | None = None
    ) -> TrialResult | None:
        """Return the row's result, or `None` if it was skipped. `column` selects a wide-format column."""
        column = self._grade_column if column is None else column
        if (
            column is not None
            and self._is_score_only
            and (result := self._parse_partial_score(cells[column]))
        ):
            return result
        if not self._has_details:
            return self._parse_grade(line, cells, column)
        if (result := self._result_cache.get(key := (column, self._grading_key(cells)))) is None:
            if (result := self._parse_grade(line, cells, column)) is None:
                return None
            if len(self._result_cache) < MAX_CACHED_RESULTS:
                self._result_cache[key] = result
        return structs.replace(result, **self._parse_details(line, cells))

    def _parse_grade(self, line: int, cells: Sequence[CellValue], column: int | None) -> TrialResult | None:
        status = (
            parse_outcome(cells[self._columns_by_role["status"]])
            if "status" in self._columns_by_role
            else None
        )
        if status == "skipped" or (column is not None and parse_outcome(cells[column]) == "skipped"):
            return None
        labels = None
        if "predicted" in self._columns_by_role:
            labels = (
                format_cell(cells[self._columns_by_role["expected"]]),
                format_cell(cells[self._columns_by_role["predicted"]]),
            )
            labels = (_normalize_class(labels[0]), _normalize_class(labels[1])) if all(labels) else None
        if column is None:
            score, reason = labels and float(labels[0] == labels[1]), "a class is missing"
            if labels:
                reason = f"expected {labels[0]!r}, got {labels[1]!r}"
        else:
            score = self._parse_score(line, cells[column], column)
            reason = (
                format_cell(cells[column])
                if score is None and parse_outcome(cells[column]) == "error"
                else ""
            )
            # If another column holds the grade, these two may be free text and not classes.
            if labels and score != float(labels[0] == labels[1]):
                self.has_class_mismatch = True
        if error := self._parse_cell(_parse_error, line, cells, "error") or (
            status == "error" and "its status is an error"
        ):
            self.has_grade_with_error = self.has_grade_with_error or (score is not None and status != "error")
            return build_result(None, error)
        return build_result(score, reason, labels=labels)

    def _parse_partial_score(self, cell: CellValue) -> TrialResult | None:
        """Return the result for a plain number strictly inside the scale, and otherwise `None`.

        This is a fast path for continuous scores, which rarely repeat and so miss the cache.
        """
        try:
            fraction = self._builder.scale.normalize(float(cell))  # type: ignore[arg-type]
        except TypeError, ValueError:
            return None
        if (
            self._builder.scale.scored
            and self._builder.scale.applied
            and 0 < fraction < 0.999
            and cell is not True
        ):
            return TrialResult(outcome="fail", score=fraction)
        return None

    def _parse_score(self, line: int, cell: CellValue, column: int) -> float | None:
        scale, location, name = self._builder.scale, self._table.locate_row(line), self._table.names[column]
        outcome = parse_outcome(cell)
        binary = "passed" in self._columns_by_role
        if outcome in ("pass", "fail"):
            return (
                float(outcome == "pass")
                if binary
                else scale.convert_score(outcome == "pass", location, repr(name))
            )
        if outcome:
            return None
        text = format_cell(cell)
        if text in ("p", "P"):
            partial, passing = not self._sampled_keywords.isdisjoint("ci"), "f" in self._sampled_keywords
            if partial == passing:
                raise location.make_error(
                    f"{name!r} is {text!r}, which may mean pass or partial. Write pass, or 0.5."
                )
            scale.scored = scale.scored or partial
            return 0.5 if partial else 1.0
        try:
            if text.endswith("%"):
                number = parse_number(text[:-1], 100) / (1 if 100 in (scale.worst, scale.best) else 100)
            else:
                number = parse_number(cell, max(abs(scale.worst), abs(scale.best)))
        except ValueError as error:
            reason = error if is_number(cell) else "which is not a pass, fail, error or number"
            raise location.make_error(f"{name!r} is {text!r:.60}, {reason}.") from None
        if not binary:
            return scale.convert_score(number, location, repr(name))
        if number not in (0, 1):
            raise location.make_error(
                f"{name!r} is {text}, which is not a pass or fail. For scores, use --column score={name}."
            )
        return number

    def _parse_details(self, line: int, cells: Sequence[CellValue]) -> dict[str, Any]:
        columns_by_role = self._columns_by_role
        details: dict[str, Any] = {}
        if "seed" in columns_by_role:
            seed = format_cell(cells[columns_by_role["seed"]]).removesuffix(".0")
            details["seed"] = int(seed) if seed.isdecimal() and len(seed) < 20 else None
        if "cost" in columns_by_role:
            details["cost_usd"] = self._parse_cell(_parse_cost_usd, line, cells, "cost")
        if "latency" in columns_by_role:
            details["latency_ms"] = self._parse_cell(self._parse_latency_ms, line, cells, "latency")
        if "input_tokens" in columns_by_role or "output_tokens" in columns_by_role:
            tokens = {
                role: self._parse_cell(parse_count, line, cells, role)
                for role in ("input_tokens", "output_tokens")
            }
            details["usage"] = (
                Usage(**tokens) if any(count is not None for count in tokens.values()) else None
            )
        return details

    def _parse_latency_ms(self, cell: CellValue) -> float:
        text = format_cell(cell)
        if self._ms_per_unit and text[-1:].isdigit():
            return _parse_non_negative(text) * self._ms_per_unit
        match = _DURATION.fullmatch(text)
        unit = _MS_PER_UNIT.get(match[2], self._ms_per_unit) if match else None
        if match is None or unit is None:
            raise ValueError("which has no unit")
        return _parse_non_negative(match[1]) * unit


def _parse_non_negative(text: str) -> float:
    if not 0 <= (number := parse_number(text)) < math.inf:
        raise ValueError("which is not a finite, non-negative number")
    return number


def _parse_cost_usd(cell: CellValue) -> float:
    return _parse_non_negative(format_cell(cell).removeprefix("$").removesuffix("USD").removesuffix("$"))


def _normalize_class(text: str) -> str:
    """Normalize a class label: `1.0` becomes `1`, and `TRUE` becomes `true`.

    An integer column with a missing value is saved as floats, and spreadsheets write booleans in uppercase.
    """
    if re.fullmatch(r"-?\d+\.0", text):
        return text[:-2]
    return text.lower() if text.lower() in ("true", "false") else text


def _parse_error(cell: CellValue) -> str | None:
    keyword = normalize_keyword(cell).removesuffix(".0")
    if keyword in ("0", "false", "f", "no", "n", "ok"):
        return None
    if keyword in ("1", "true", "t", "yes", "y"):
        return "marked as an error"
    if is_number(cell) and not re.fullmatch(r"[45]\d\d", keyword):
        raise ValueError("which is not an error message. To ignore the column, use --column error=")
    return format_cell(cell)
