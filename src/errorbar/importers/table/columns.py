"""Infer each column's role, and so the table's layout, from the column names and values."""

import re

from errorbar.errors import InputError, format_suggestion
from errorbar.importers.base import ReadOptions
from errorbar.importers.run_builder import RunBuilder
from errorbar.importers.table.cells import (
    OUTCOMES_BY_KEYWORD,
    ResultTable,
    format_cell,
    is_number,
    normalize_keyword,
    parse_outcome,
)
from errorbar.parsing.tables import fold_column_name

_COLUMN_ALIASES = {
    "system": "system system_name system_id variant model model_name model_id agent agent_name provider",
    "case": "case case_id case_name test_case test_case_id test_id task_id instance_id question_id "
    "problem_id example_id sample_id item_id doc_id prompt_id query_id qid id uid test test_name task_name "
    "task problem item example instance question input query",
    "trial": "trial trial_id trial_index trial_number repeat repetition rep replicate epoch attempt rollout",
    "passed": "passed pass is_pass is_passed pass_fail correct is_correct resolved is_resolved solved",
    "score": "score reward accuracy acc rating",
    "passes": "passes n_passes num_passes n_pass n_passed num_passed pass_count successes "
    "n_correct num_correct",
    "trials": "trials n_trials num_trials total_trials n_samples num_samples attempts runs repeats "
    "samples total n",
    "error": "error errors errored is_error error_message error_msg exception n_errors",
    "status": "status",
    "cluster": "cluster cluster_id",
    "tags": "tags tag category",
    "split": "split",
    "seed": "seed",
    "cost": "cost_usd cost total_cost",
    "latency": "latency_ms duration_ms time_ms elapsed_ms latency_s latency_sec latency_seconds duration_s "
    "duration_sec duration_seconds time_s elapsed_s seconds latency duration",
    "input_tokens": "input_tokens prompt_tokens",
    "output_tokens": "output_tokens completion_tokens",
    "expected": "expected expected_label true_label y_true gold gold_label ground_truth truth "
    "target label actual",
    "predicted": "predicted predicted_label prediction y_pred pred",
}
ROLES = {role: names.split() for role, names in _COLUMN_ALIASES.items()}
"""The column names for each role. If a table has several of them, the first in this list is used."""

AMBIGUOUS_RESULT_NAMES = ("success", "is_success", "ok", "outcome", "result", "verdict", "grade", "value")
"""These name a result column only if its cells parse as results."""

AMBIGUOUS_TRIAL_NAMES = ("run", "run_id", "run_index", "iteration", "sample_index")
"""These name a trial column only if its cells are numbers."""

DESCRIPTIVE_NAMES = {
    "output",
    "response",
    "completion",
    "answer",
    "reason",
    "explanation",
    "notes",
    "note",
    "comment",
}
DESCRIPTIVE_NAMES |= {
    "result",
    "timestamp",
    "date",
    "time",
    "question",
    "input",
    "query",
    "tokens",
    "total_tokens",
    "index",
}
"""Columns that describe a trial, and are never a system or a metric."""

HEADER_NAMES = {
    name for names in (*ROLES.values(), AMBIGUOUS_RESULT_NAMES) for name in names
} - OUTCOMES_BY_KEYWORD.keys()
"""The names that identify a header row. Outcome keywords are excluded, as data rows contain them."""


def normalize_column_name(name: str) -> str:
    """Normalize `name`, so that `Latency (ms)`, `latencyMs` and `latency_ms` are equal.

    `Unnamed: 0`, which pandas generates for the index column, becomes the empty string.
    """
    if name == "Unnamed: 0":
        return ""
    return fold_column_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[()\[\]/?$]", " ", name))


_BY_ROW = "row"
_JOINABLE_ROLES = ("system", "case", "trial", "cluster", "tags")
_RESULT_ROLES = ("passed", "score", "passes", "trials", "expected", "predicted")
_NON_RESULT_NAMES = {"", "average", "avg", "mean", "sum", *DESCRIPTIVE_NAMES}.union(*ROLES.values()) - {
    "test",
    "agent",
    "model",
    "system",
    "variant",
}
_TRIAL_COLUMN = re.compile(r"(trial|attempt|seed|repeat|rep|epoch)_?\d+")


class ColumnLayout:
    """The assignment of a table's columns to roles."""

    def __init__(self, table: ResultTable, options: ReadOptions, builder: RunBuilder) -> None:
        self._table = table
        self._builder = builder
        self._keys = [normalize_column_name(name) for name in table.names]
        self.roles: dict[str, list[int]] = {}
        self.explicit_columns = options.columns | ({"cluster": options.cluster} if options.cluster else {})
        self.row_order_roles: set[str] = set()
        """The roles, of `case` and `trial`, that the user set to `row`: they follow the row order."""
        self.wide_columns: list[int] = []
        """The result columns of a wide-format table, which has one per system or per trial."""
        self.wide_role = "system"
        for role, name in self.explicit_columns.items():
            self._assign_role(role, name)
        if options.metric is not None and not self._is_derived(normalize_column_name(options.metric)):
            self.roles["metric"] = [self._find_column(options.metric, "--metric")]
        for role in ROLES:
            if role not in _RESULT_ROLES:
                self._infer_role(role)
        self._infer_trial_column()
        self._unassign_system_if_results()
        self._select_result_columns(options)
        self._resolve_case_column()

    def get_column_name(self, role: str) -> str:
        return "+".join(self._table.names[column] for column in self.roles[role])

    def list_unused_names(self) -> list[str]:
        """Return the names of the unassigned columns that could distinguish rows."""
        graded = {
            *ROLES["passed"],
            *ROLES["score"],
            *AMBIGUOUS_RESULT_NAMES,
            *ROLES["expected"],
            *ROLES["predicted"],
        }
        return [
            self._table.names[column]
            for column in self._list_unassigned_columns()
            if self._keys[column] not in {"", *DESCRIPTIVE_NAMES, *graded}
        ]

    def _list_unassigned_columns(self) -> list[int]:
        taken = {column for columns in self.roles.values() for column in columns}.union(self.wide_columns)
        return [column for column in range(len(self._keys)) if column not in taken]

    def _find_unassigned_columns(self, names: list[str] | tuple[str, ...]) -> list[int]:
        unassigned = self._list_unassigned_columns()
        return [column for name in names for column in unassigned if self._keys[column] == name]

    def _assign_role(self, role: str, name: str) -> None:
        if role not in ROLES and role != "sheet":
            raise InputError(f"--column: there is no role {role!r}. {format_suggestion(role, ROLES)}")
        if role == "sheet" or not name:
            return
        is_column_name = normalize_column_name(name) in self._keys
        if name == _BY_ROW and role in ("case", "trial") and not is_column_name:
            self.row_order_roles.add(role)
        else:
            parts = name.split("+") if role in _JOINABLE_ROLES and not is_column_name else [name]
            self.roles[role] = [
                self._find_column(part, "--cluster" if role == "cluster" else "--column") for part in parts
            ]

    def _find_column(self, name: str, flag: str) -> int:
        names = self._table.names
        nested = [key.rpartition(".")[2] for key in self._keys]
        for known, expected in (
            (names, name),
            (self._keys, normalize_column_name(name)),
            (nested, normalize_column_name(name)),
        ):
            if known.count(expected) == 1:
                return known.index(expected)
        raise self._builder.location.make_error(
            f"there is no column {name!r} for {flag}. {format_suggestion(name, names)}"
        )

    def _infer_role(self, role: str) -> None:
        if role not in self.explicit_columns and (matches := self._find_unassigned_columns(ROLES[role])):
            if len(matches) > 1 and self._keys[matches[0]] == self._keys[matches[1]]:
                raise self._builder.location.make_error(
                    f"two columns are named {self._table.names[matches[0]]!r}."
                )
            self.roles[role] = matches[:1]

    def _infer_trial_column(self) -> None:
        if "trial" in self.roles or "trial" in self.explicit_columns:
            return
        numbered = [
            column
            for column in self._find_unassigned_columns(AMBIGUOUS_TRIAL_NAMES)
            if all(map(is_number, filter(None, self._table.sample_column(column))))
        ]
        if matches := numbered[:1] or self.roles.get("seed"):
            self.roles["trial"] = matches

    def _is_derived(self, metric: str) -> bool:
        """Return whether `metric` is computed from two columns."""
        return metric in ROLES["passes"] or (metric == "accuracy" and metric not in self._keys)

    def _unassign_system_if_results(self) -> None:
        """Unassign an inferred system column that contains results, as `agent` in `case, agent, human`."""
        named = self._find_unassigned_columns(
            [
                *ROLES["passed"],
                *ROLES["score"],
                *ROLES["passes"],
                *ROLES["predicted"],
                *AMBIGUOUS_RESULT_NAMES,
            ]
        )
        chosen = self.roles.keys() & {"metric", *_RESULT_ROLES}
        if "system" in self.roles and not ("system" in self.explicit_columns or named or chosen):
            cells = set(self._table.sample_column(self.roles["system"][0]))
            if all(parse_outcome(cell) or is_number(cell) for cell in cells):
                del self.roles["system"]

    def _contains_results(self, column: int, *, if_blank: bool = False) -> bool:
        """Return whether at least half of the sampled cells of `column` are results.

        One invalid cell is then reported with its line number, instead of excluding its column.
        """
        cells = [cell for cell in self._table.sample_column(column) if parse_outcome(cell) != "missing"]
        result_count = sum(
            parse_outcome(cell) is not None or is_number(cell) or normalize_keyword(cell) == "p"
            for cell in cells[:100]
        )
        return 2 * result_count >= len(cells[:100]) if cells else if_blank

    def _select_result_columns(self, options: ReadOptions) -> None:
        names, roles = self._table.names, self.roles
        chosen = roles.pop("metric", None) or roles.get("passed") or roles.get("score")
        if not chosen and self._infer_count_columns():
            self._builder.select_metric([self.get_column_name("passes")])
            return
        passes = self._find_unassigned_columns(ROLES["passed"])
        scores = self._find_unassigned_columns(ROLES["score"])
        ambiguous = [
            column
            for column in self._find_unassigned_columns(AMBIGUOUS_RESULT_NAMES)
            if self._contains_results(column)
        ]
        known = passes + ambiguous + scores
        has_classes = self._infer_class_columns()
        unassigned = [
            column
            for column in self._list_unassigned_columns()
            if column not in known and self._keys[column] not in _NON_RESULT_NAMES
        ]
        others = [column for column in unassigned if self._contains_results(column)]
        if not chosen and has_classes and ("predicted" in self.explicit_columns or not known):
            self._builder.select_metric(["accuracy"])
            self._builder.notes.append(
                f"A trial passes if {self.get_column_name('predicted')!r} "
                f"equals {self.get_column_name('expected')!r}."
            )
            return
        if not (chosen or known or options.metric):
            wide_columns = [column for column in unassigned if self._contains_results(column, if_blank=True)]
            if self._try_wide_format(
                [
                    column
                    for column in wide_columns
                    if "." not in names[column] or self._is_top_level_column(column)
                ]
            ):
                return
            known = others or [column for column in roles.get("status", ()) if self._contains_results(column)]
        if not (chosen or known):
            raise self._builder.location.make_error(
                f"no column holds results. The columns are {', '.join(map(repr, names[:20])):.400}. "
                "Name one with --column passed=NAME or --column score=NAME."
            )
        preferred = chosen or (scores if options.scale and scores else passes) or known
        listed = [names[column] for column in [*(chosen or ()), *known, *others]]
        requested = names[chosen[0]] if chosen else None
        column = names.index(
            self._builder.select_metric(
                listed, names[preferred[0]] if len(preferred) == 1 else None, requested
            )
        )
        binary = roles.get("passed") == [column] or (column in passes and roles.get("score") != [column])
        for role in ("passed", "score", "passes", "trials"):
            roles.pop(role, None)
        if roles.get("status") == [column]:
            del roles["status"]
        roles["passed" if binary else "score"] = [column]

    def _is_top_level_column(self, column: int) -> bool:
        """Return whether a dot in the column's name is literal, as in `gpt-4.1`, and not a nested key."""
        return self._table.names[column].partition(".")[0] not in self._table.names

    def _infer_class_columns(self) -> bool:
        self._infer_role("predicted")
        self._infer_role("expected")
        if "predicted" in self.roles and "expected" in self.roles:
            return True
        for role in ("predicted", "expected"):
            if self.roles.pop(role, None) and role in self.explicit_columns:
                raise self._builder.location.make_error(
                    "classes need both --column expected=NAME and predicted=NAME."
                )
        return False

    def _infer_count_columns(self) -> bool:
        roles = self.roles
        self._infer_role("passes")
        self._infer_role("trials")
        if (
            "trials" in roles
            and "passes" not in roles
            and (matches := self._find_unassigned_columns([*ROLES["passed"], "success"]))
        ):
            cells = [cell for cell in self._table.sample_column(matches[0]) if is_number(cell)]
            is_binary = {format_cell(cell).removesuffix(".0") for cell in cells} <= {"0", "1"}
            if not is_binary or (
                cells
                and "trial" not in roles
                and "trials" in normalize_column_name(self.get_column_name("trials"))
            ):
                roles["passes"] = matches[:1]
            elif (
                cells
                and "trial" not in roles
                and set(map(format_cell, self._table.sample_column(roles["trials"][0]))) != {"1"}
            ):
                name = self._table.names[matches[0]]
                raise self._builder.location.make_error(
                    f"{name!r} may be a count out of {self.get_column_name('trials')!r}, or a pass or fail. "
                    f"Specify which with --column passes={name} or --column passed={name}."
                )
        if "passes" not in roles:
            roles.pop("trials", None)
        elif "trials" not in roles:
            raise self._builder.location.make_error(
                f"{self.get_column_name('passes')!r} needs a total. Name it with --column trials=NAME."
            )
        return "passes" in roles

    def _try_wide_format(self, columns: list[int]) -> bool:
        if not any(map(self._contains_results, columns)):
            return False
        if "trial" not in self.roles and all(
            _TRIAL_COLUMN.fullmatch(self._keys[column]) for column in columns
        ):
            self.wide_role = "trial"
        elif "system" in self.roles or len(columns) == 1:
            return False
        self.wide_columns = columns
        names = ", ".join(self._table.names[column] for column in columns if self._contains_results(column))
        self._builder.notes.append(
            f"Each of these columns is read as a {self.wide_role}: {names}. "
            "If they are metrics, choose one with --metric."
        )
        # These describe a row, and would be incorrectly attributed to each of its results.
        for role in ("cost", "latency", "input_tokens", "output_tokens", "error", "status"):
            self.roles.pop(role, None)
        return True

    def _resolve_case_column(self) -> None:
        if "case" in self.roles or "case" in self.row_order_roles:
            return
        if self._keys[0] == "" and "case" not in self.explicit_columns and not self.list_unused_names():
            self.roles["case"] = [0]
        elif self.list_unused_names() or "trial" in self.roles or "passes" in self.roles:
            raise self._builder.location.make_error(
                f"no column names the case. The columns are {', '.join(self._table.names[:20])}. "
                f"Name one with --column case=NAME, or number the rows with --column case={_BY_ROW}."
            )
        else:
            self._builder.notes.append(
                "No column names the case, so cases are numbered in the order of the rows."
            )
