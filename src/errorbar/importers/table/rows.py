"""Build a run from a table's rows, caching the parsed value of each distinct cell."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter

from msgspec import structs

from errorbar.errors import InputError
from errorbar.importers.base import ReadOptions
from errorbar.importers.run_builder import RunBuilder, SystemTrials
from errorbar.importers.table.cells import (
    INTEGER_PATTERN,
    CellValue,
    NumberedRow,
    ResultTable,
    format_cell,
    parse_tags,
    parse_trial_label,
)
from errorbar.importers.table.columns import ColumnLayout
from errorbar.importers.table.outcomes import MAX_CACHED_RESULTS, RowResultParser
from errorbar.importers.table.summary_rows import SummaryRowDetector, is_summary_label
from errorbar.importers.table.validation import check_repeats, check_spellings
from errorbar.parsing.tables import is_footnote
from errorbar.records.run import CaseInfo, Run, TrialResult

Cells = Sequence[CellValue]

_UNLABELED = -1
_DASHES = "-–—"


def import_table(table: ResultTable, options: ReadOptions) -> Run:
    builder = RunBuilder(table.path, "table", options)
    if table.is_empty:
        names = f" under {', '.join(table.names[:20])!r:.200}" if table.names else ""
        raise builder.location.make_error(f"there are no rows of results{names}.")
    return _TableImporter(table, ColumnLayout(table, options, builder), builder).build_run()


class _TableImporter:
    """Adds a table's rows to a `RunBuilder`."""

    def __init__(self, table: ResultTable, layout: ColumnLayout, builder: RunBuilder) -> None:
        self._table = table
        self._layout = layout
        self._roles = layout.roles
        self._builder = builder
        self._result_parser = RowResultParser(table, layout, builder)
        self._text_getters = {
            role: self._make_text_getter(role) for role in ("system", "case", "trial", "cluster", "split")
        }
        self._case_key = self._make_key_getter("case", "cluster", "split", "tags")
        self._trial_key = self._make_key_getter("system", "trial")
        self._case_indexes: dict[Hashable, int] = {}
        self._slots: dict[Hashable, tuple[SystemTrials, int]] = {}
        self._defers_summaries = True
        self._row_counts: Counter[str] = Counter()
        self._first_repeat: tuple[int, SystemTrials, int] | None = None
        self._summaries = SummaryRowDetector(table, layout, builder, self._text_getters)

    def _make_key_getter(self, *roles: str) -> Callable[[Cells], Hashable]:
        columns = [column for role in roles for column in self._roles.get(role, ())]
        return itemgetter(*columns) if columns else lambda _: None

    def _make_text_getter(self, role: str) -> Callable[[Cells], str]:
        columns = self._roles.get(role, [])
        if len(columns) == 1:
            return lambda cells: format_cell(cells[columns[0]])
        return (
            (lambda cells: "/".join(filter(None, [format_cell(cells[column]) for column in columns])))
            if columns
            else lambda _: ""
        )

    def build_run(self) -> Run:
        self._read_rows(self._table.rows)
        self._defers_summaries = False
        self._read_rows(self._summaries.resolve_rows())
        self._case_indexes.clear()
        check_spellings(self._builder)
        if "passes" in self._roles:
            for system in self._builder.systems.values():
                system.slots.clear()
        if "case" not in self._roles and len(self._builder.cases) == 1:
            raise self._builder.location.make_error(
                "the table appears to contain totals. An interval needs the result of each case."
            )
        check_repeats(
            self._layout,
            self._builder,
            self._build_duplicate_error(*self._first_repeat, "") if self._first_repeat else None,
        )
        self._finalize_builder()
        return self._builder.build_run(
            columns={role: self._layout.get_column_name(role) for role in self._roles}
        )

    def _read_rows(self, rows: Iterable[NumberedRow]) -> None:
        if self._layout.wide_columns:
            self._read_wide_rows(rows)
        elif "passes" in self._roles:
            self._read_counts(rows)
        else:
            self._read_trials(rows)

    def _read_trials(self, rows: Iterable[NumberedRow]) -> None:
        result_key = itemgetter(*self._result_parser.columns)
        results: dict[Hashable, TrialResult] = {}
        parse_trial = self._result_parser.parse_trial
        case_key = self._case_key
        trial_key = self._trial_key
        case_indexes = self._case_indexes
        slots = self._slots
        for line, cells in rows:
            case_index, trial_slot = case_indexes.get(case_key(cells)), slots.get(trial_key(cells))
            if case_index is None or trial_slot is None:
                if (resolved := self._resolve_row(line, cells)) is None:
                    continue
                case_index, trial_slot = resolved
            if (result := results.get(key := result_key(cells))) is None:
                if (result := parse_trial(line, cells)) is None:
                    self._builder.excluded_counts["skipped"] += 1
                    continue
                if len(results) < MAX_CACHED_RESULTS:
                    results[key] = result
            system, slot = trial_slot
            if slot == _UNLABELED:
                self._append_trial(line, system, case_index, result)
            elif not system.insert_trial(case_index, slot, result):
                raise self._build_duplicate_error(
                    line, system, case_index, self._text_getters["trial"](cells)
                )

    def _read_counts(self, rows: Iterable[NumberedRow]) -> None:
        self._builder.unordered = True
        result_key = itemgetter(*self._result_parser.columns)
        results_by_key: dict[Hashable, list[TrialResult]] = {}
        seen: set[tuple[SystemTrials, int, int]] = set()
        total = 0
        for line, cells in rows:
            if (resolved := self._resolve_row(line, cells)) is None:
                continue
            case_index, (system, slot) = resolved
            if (key := result_key(cells)) not in results_by_key:
                results_by_key[key] = self._result_parser.parse_counts(line, cells)
            trials = system.get_trials(case_index)
            if (system, case_index, slot) in seen or (slot == _UNLABELED and trials):
                raise self._build_duplicate_error(
                    line, system, case_index, self._text_getters["trial"](cells)
                )
            if slot != _UNLABELED:
                seen.add((system, case_index, slot))
            total += len(results_by_key[key])
            self._builder.check_trial_limit(total)
            trials.extend(results_by_key[key])

    def _read_wide_rows(self, rows: Iterable[NumberedRow]) -> None:
        names, by_system = self._table.names, self._layout.wide_role == "system"
        results: dict[Hashable, TrialResult] = {}
        result_key = self._make_key_getter("seed", "expected", "predicted")
        for line, cells in rows:
            if (resolved := self._resolve_row(line, cells)) is None:
                continue
            case_index, (system, slot) = resolved
            trial, extra_key = self._text_getters["trial"](cells), result_key(cells)
            for column in self._layout.wide_columns:
                if (result := results.get((cells[column], extra_key))) is None:
                    blank = format_cell(cells[column]) == ""
                    if blank or (result := self._result_parser.parse_trial(line, cells, column)) is None:
                        self._builder.excluded_counts["cells that are empty or skipped"] += 1
                        continue
                    if len(results) < MAX_CACHED_RESULTS:
                        results[cells[column], extra_key] = result
                if by_system:
                    system = self._builder.get_or_add_system(names[column])
                if by_system and slot == _UNLABELED:
                    self._append_trial(line, system, case_index, result)
                elif not system.insert_trial(
                    case_index, system.assign_slot(parse_trial_label(trial) if by_system else column), result
                ):
                    raise self._build_duplicate_error(line, system, case_index, trial)
        if by_system:
            systems = self._builder.systems
            self._builder.systems = {
                names[column]: systems[names[column]]
                for column in self._layout.wide_columns
                if names[column] in systems
            }

    def _resolve_row(self, line: int, cells: Cells) -> tuple[int, tuple[SystemTrials, int]] | None:
        """Return the row's case index, system and slot, or `None` for a footnote or possible summary."""
        case_key, trial_key = self._case_key(cells), self._trial_key(cells)
        case_index, trial_slot = self._case_indexes.get(case_key), self._slots.get(trial_key)
        if case_index is not None and trial_slot is not None:
            return case_index, trial_slot
        case = self._text_getters["case"](cells)
        if self._defers_summaries and (trial_slot is None or " " in case or not case[-1:].isdigit()):
            if self._is_non_data_row(cells):
                self._table.non_data_rows.append(line)
                return None
            if self._summaries.defer_row(line, cells, case):
                return None
        if trial_slot is None:
            system = self._builder.get_or_add_system(
                self._require_text(line, cells, "system") or self._builder.name
            )
            trial = self._require_text(line, cells, "trial")
            trial_slot = self._slots[trial_key] = (
                system,
                system.assign_slot(parse_trial_label(trial)) if trial else _UNLABELED,
            )
        if case_index is None:
            if "case" not in self._roles:
                self._row_counts[trial_slot[0].info.name] += 1
                case = str(self._row_counts[trial_slot[0].info.name])
            info = CaseInfo(
                id=case if case.strip(_DASHES) else self._require_text(line, cells, "case"),
                cluster=self._text_getters["cluster"](cells) or None,
                split=self._text_getters["split"](cells) or None,
                tags=tuple(
                    [tag for column in self._roles.get("tags", ()) for tag in parse_tags(cells[column])]
                ),
            )
            case_index = self._builder.add_case(info, self._table.locate_row(line))
            if "case" in self._roles and not is_summary_label(case):
                self._case_indexes[case_key] = case_index
        return case_index, trial_slot

    def _require_text(self, line: int, cells: Cells, role: str) -> str:
        text = self._text_getters[role](cells)
        if not text.strip(_DASHES) and role in self._roles:
            raise self._table.locate_row(line).make_error(
                f"this row has no {role}: {self._layout.get_column_name(role)!r} is empty."
            )
        return text

    def _is_non_data_row(self, cells: Cells) -> bool:
        """Return whether the row is a footnote, or a summary that lacks a system, case or trial."""
        texts = [format_cell(cell) for cell in cells]
        return is_footnote(texts) or (
            any(map(is_summary_label, texts))
            and any(
                role in self._roles and not self._text_getters[role](cells)
                for role in ("system", "case", "trial")
            )
        )

    def _append_trial(self, line: int, system: SystemTrials, case_index: int, result: TrialResult) -> None:
        trials = system.get_trials(case_index)
        if trials and self._first_repeat is None:
            self._first_repeat = line, system, case_index
            if self._layout.list_unused_names() and "trial" not in self._layout.row_order_roles:
                raise self._build_duplicate_error(line, system, case_index, "")
        trials.append(result)

    def _build_duplicate_error(
        self, line: int, system: SystemTrials, case_index: int, trial: str
    ) -> InputError:
        description = f"case {self._builder.cases[case_index].id!r} of {system.info.name!r}"
        message = (
            f"trial {trial} of {description} is given twice." if trial else f"{description} is given twice."
        )
        if unused := self._layout.list_unused_names():
            message += (
                f" If a column distinguishes the rows ({', '.join(unused[:8])}), name it with "
                "--column trial=NAME, or join columns as in --column system=A+B or --column case=A+B."
            )
        if not trial and "passes" not in self._roles:
            message += " If the rows are repeats, use --column trial=row."
        return self._table.locate_row(line).make_error(message)

    def _finalize_builder(self) -> None:
        builder = self._builder
        if all(case.id.endswith(".0") and INTEGER_PATTERN.fullmatch(case.id) for case in builder.cases):
            builder.cases = [structs.replace(case, id=case.id[:-2]) for case in builder.cases]
        if "cluster" in self._roles and any(case.cluster for case in builder.cases):
            builder.cluster = self._layout.get_column_name("cluster")
        if non_data_rows := sorted(self._table.non_data_rows):
            rows = ", ".join(map(str, non_data_rows[:10])) + (", ..." if len(non_data_rows) > 10 else "")
            builder.notes.append(f"Left out as totals or footnotes: row {rows}.")
        if self._result_parser.has_grade_with_error:
            builder.notes.append(
                "Rows with both a grade and an error count as errors. "
                "To go by the grades, use --column error="
            )
        if self._result_parser.has_class_mismatch:
            for trials in (trials for system in builder.systems.values() for trials in system.trials):
                trials[:] = [result and structs.replace(result, labels=None) for result in trials]
