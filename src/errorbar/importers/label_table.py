"""Read a table of human labels and optional judge labels, and assign roles to its columns."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from errorbar.errors import InputError, format_suggestion
from errorbar.importers.table.cells import format_cell, parse_outcome
from errorbar.importers.table.columns import normalize_column_name
from errorbar.importers.table.summary_rows import is_summary_label, matches_aggregate, parse_numeric_cell
from errorbar.importers.table.validation import reject_collisions
from errorbar.parsing.data_files import read_rows
from errorbar.parsing.location import SourceLocation, format_path
from errorbar.parsing.yaml_files import convert_scalars_to_text
from errorbar.records.calibration import (
    LabelOptions,
)
from errorbar.templates import format_as_text

_COLUMN_ALIASES = {
    "human_label": "human_label human human_verdict human_score",
    "judge_label": "judge_label judge_verdict judge_score",
    "judge_label_swapped": "judge_label_swapped",
    "judge": "judge judge_name judge_model",
    "id": "id item item_id answer_id",
    "case": "cluster case case_id",
    "model": "model system",
    "input": "input prompt question",
    "output": "output actual_output response answer",
    "output_a": "output_a response_a answer_a",
    "output_b": "output_b response_b answer_b",
    "reference": "reference expected_output",
    "rubric": "rubric",
    "length": "length",
    "reason": "judge_reason reason",
}
_ROLES = {role: names.split() for role, names in _COLUMN_ALIASES.items()}
_RATER_COLUMN = re.compile(r"(human|rater|annotator)(_label)?(_?\d+|_[a-z])(_label)?")


class LabelRow(NamedTuple):
    location: SourceLocation
    cells: dict[str, Any]
    """The cell values, keyed by normalized column name and also by role."""

    def get_text(self, name: str) -> str:
        cell = self.cells.get(name)
        return format_cell(cell) if isinstance(cell, float) else str(format_as_text(cell)).strip()


class LabelTable:
    """The rows of a label file that match the filters, with a role assigned to each known column."""

    def __init__(self, path: Path, options: LabelOptions) -> None:
        self.path = path
        expected = {name for names in _ROLES.values() for name in names}
        expected |= set(map(normalize_column_name, options.columns.values()))
        self.rows = [
            _build_row(location, cells) for location, cells in read_rows(path, expected, is_numeric=True)
        ]
        self.summary_row_location = (
            self.rows.pop().location if self.rows and _has_summary_row(self.rows) else None
        )
        """The location of the last row, if it was removed as a summary of the others."""
        if not self.rows:
            raise SourceLocation(path, 1).make_error("the file contains no rows.")
        self.names = list(dict.fromkeys(name for row in self.rows for name in row.cells))
        self.raters = list(filter(_RATER_COLUMN.fullmatch, self.names))
        self._filter_rows(options.where)
        self._roles = self._find_roles(options.columns)
        for row in self.rows:
            row.cells.update({role: row.cells.get(name) for role, name in self._roles.items()})
        if not self.has_column("human_label") and not self.raters:
            raise self.build_missing_column_error("human_label")
        self.judge = self._choose_judge(options.judge)
        self.case_column = "case" if "case" in options.columns else self._find_role_with_duplicates()
        """The role whose equal values mark rows that are not independent."""
        # Two spellings of one case would count as independent rows, and narrow the intervals.
        if self.has_column("case"):
            case_names = dict.fromkeys(filter(None, (row.get_text("case") for row in self.rows)))
            reject_collisions("cases", case_names, SourceLocation(format_path(path)))

    def has_column(self, name: str) -> bool:
        return name in self._roles or name in self.names

    def build_missing_column_error(self, role: str) -> InputError:
        return InputError(
            f"{format_path(self.path)}: there is no column {role!r}. Found: {', '.join(self.names[:30])}. "
            f"Name it with --column {role}=NAME."
        )

    def _find_role_with_duplicates(self) -> str | None:
        for role in ("case", "id", "input"):
            values = [text for row in self.rows if (text := row.get_text(role))]
            if len(set(values)) < len(values):
                return role
        return None

    def get_column_name(self, role: str) -> str:
        return self._roles.get(role, role)

    def _resolve_column(self, flag: str, name: str) -> str:
        if normalize_column_name(name) not in self.names:
            raise InputError(
                f"{flag}: {format_path(self.path)} has no column {name!r}. "
                f"{format_suggestion(name, self.names)}"
            )
        return normalize_column_name(name)

    def _find_roles(self, explicit_columns: dict[str, str]) -> dict[str, str]:
        for role in explicit_columns.keys() - _ROLES.keys():
            raise InputError(f"--column: {role!r} is not a role. {format_suggestion(role, _ROLES)}")
        explicit = {role: self._resolve_column("--column", name) for role, name in explicit_columns.items()}
        unassigned = set(self.names) - set(explicit.values())
        inferred = {
            role: name for role, names in _ROLES.items() for name in reversed(names) if name in unassigned
        }
        return inferred | explicit

    def _filter_rows(self, where: Iterable[tuple[str, str]]) -> None:
        values_by_column = defaultdict(list)
        for name, value in where:
            values_by_column[self._resolve_column("--where", name)].append(value)
        for name, values in values_by_column.items():
            self._filter_by_values("--where", name, values)

    def _filter_by_values(self, flag: str, name: str, values: list[str]) -> None:
        known = {row.get_text(name) for row in self.rows}
        for value in values:
            if value.strip().casefold() not in map(str.casefold, known):
                raise InputError(
                    f"{flag}: no row has the {name} {value!r}. {format_suggestion(value, known)}"
                )
        kept = {value.strip().casefold() for value in values}
        self.rows = [row for row in self.rows if row.get_text(name).casefold() in kept]

    def _choose_judge(self, name: str | None) -> str | None:
        if not self.has_column("judge"):
            if name is not None:
                raise self.build_missing_column_error("judge")
            return None
        if name is not None:
            self._filter_by_values("--judge", "judge", [name])
        judges = {row.get_text("judge").casefold(): row.get_text("judge") for row in self.rows}
        if len(judges) > 1:
            names = ", ".join(map(repr, sorted(judges.values())[:20]))
            raise InputError(
                f"{format_path(self.path)} names several judges: {names}. Pick one with --judge NAME."
            )
        return self.rows[0].get_text("judge") or None


def _has_summary_row(rows: list[LabelRow]) -> bool:
    """Return whether the last of `rows` summarizes the others. An item can also have the id `total`."""
    *others, last = rows
    label = last.get_text(next(iter(last.cells), ""))
    texts = {
        name: last.get_text(name)
        for name in list(last.cells)[1:]
        if parse_outcome(last.get_text(name)) != "missing"
    }
    if not is_summary_label(label) or not all(re.match(r"[-+.]?\d", text) for text in texts.values()):
        return False
    matches = []
    for name, text in texts.items():
        values = [value for row in others if (value := _parse_label_value(row.get_text(name))) is not None]
        number = parse_numeric_cell(text)
        if number is None or (values and set(values) <= {0, 1} and number not in (0, 1)):
            return True
        matches.append(matches_aggregate(label, text, values))
    return all(matches)


def _parse_label_value(text: str) -> float | None:
    outcome = parse_outcome(text.strip("*."))
    return float(outcome == "pass") if outcome in ("pass", "fail") else parse_numeric_cell(text)


def _build_row(location: SourceLocation, cells: dict[str, Any]) -> LabelRow:
    keyed = {
        normalize_column_name(str(name)): convert_scalars_to_text(value) for name, value in cells.items()
    }
    if len(keyed) < len(cells):
        raise location.make_error(f"two column names are equal after normalization: {', '.join(cells)}.")
    return LabelRow(location, keyed)
