"""Grade human-labeled answers with a judge, and compare its labels with the human labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis.formatting import format_count
from errorbar.analysis.judges.calibration import build_calibration
from errorbar.analysis.judges.correction import correct_variant_pass_rate
from errorbar.analysis.judges.stability import was_judged
from errorbar.checks import CHECKS, AskJudge, Assertion, Grade, Judge
from errorbar.checks.builtin_judges import PairwiseCheck, request_preference
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.importers.label_table import LabelRow, LabelTable
from errorbar.importers.labels import build_label_set
from errorbar.importers.table.columns import normalize_column_name
from errorbar.operations.judges.judge_runs import execute_judge_run, get_judge_name, list_answering_models
from errorbar.operations.judges.labeling import index_answers, open_run_with_path, read_trial_details
from errorbar.operations.preparation import RunContext
from errorbar.operations.sources import StrPath
from errorbar.parsing.data_files import FILE_PREFIX
from errorbar.parsing.location import format_path
from errorbar.records.calibration import (
    FIRST,
    SECOND,
    TIE,
    CalibrationReport,
    CorrectedPassRate,
    LabeledAnswer,
    LabelOptions,
    LabelSet,
)
from errorbar.records.digest import encode_canonical_json
from errorbar.records.exchange import Answer, Message, Response
from errorbar.records.run import Run, TrialResult
from errorbar.records.settings import RunOptions
from errorbar.store import StateDirectory
from errorbar.store.labels import ANSWER_ID_COLUMN, RUN_COLUMN
from errorbar.suite import Case, SavedAnswer, find_suite, has_suite, load_suite, read_suite_settings
from errorbar.suite.cases import NEGATION_PREFIX
from errorbar.suite.spec import SuiteSpec
from errorbar.templates import find_template_variables, format_as_text


def calibrate_judge(
    file: StrPath,
    label_options: LabelOptions | None = None,
    *,
    min_agreement: float | None = None,
    run: str | None = None,
    suite: StrPath | None = None,
    rubric: str | None = None,
    options: RunOptions | None = None,
    monitor: RunMonitor | None = None,
) -> CalibrationReport:
    """Compare a judge's labels with the human labels in `file`.

    The judge's labels come from the run that `file` was sampled from, from `file`, or from new calls.
    `rubric` or `options.grader` forces new calls even if `file` has judge labels.
    """
    label_options, options = label_options or LabelOptions(), options or RunOptions()
    table = LabelTable(Path(file).absolute(), label_options)
    needs_judge_calls = rubric is not None or options.grader is not None
    if run is not None or (
        table.has_column(ANSWER_ID_COLUMN) and table.rows[0].get_text(ANSWER_ID_COLUMN).startswith("ans-")
    ):
        if needs_judge_calls:
            raise InputError(
                "these labels are of a run's answers. To try another judge or rubric on them, grade that run "
                "again with 'errorbar run --outputs RUN', and name the new one with --run."
            )
        return _calibrate_from_run(table, label_options, run, suite, min_agreement)
    if any(row.get_text("judge_label") for row in table.rows) and not needs_judge_calls:
        return build_calibration(build_label_set(table, label_options)[0], min_agreement)
    return build_calibration(
        grade_labeled_rows(table, label_options, suite, rubric, options, monitor), min_agreement
    )


def _calibrate_from_run(
    table: LabelTable,
    label_options: LabelOptions,
    reference: str | None,
    suite: StrPath | None,
    min_agreement: float | None,
) -> CalibrationReport:
    if not table.has_column(ANSWER_ID_COLUMN):
        raise InputError(
            f"--run needs a file from 'errorbar judge export', with its column {ANSWER_ID_COLUMN!r}."
        )
    if reference is None:
        if len(runs := {row.get_text(RUN_COLUMN) for row in table.rows}) > 1 or "" in runs:
            raise InputError(f"{format_path(table.path)}: the rows do not name one run. Name it with --run.")
        (reference,) = runs
    run, path = open_run_with_path(reference, suite)
    answers, seen_ids = index_answers(run), set[str]()
    # The label file has no case column, so fill it in from the run.
    table.case_column = "case"
    for row in table.rows:
        row.cells["case"] = answers[key].case if (key := row.get_text(ANSWER_ID_COLUMN)) in answers else None
    labels, labeled_rows = build_label_set(table, label_options, "pass-fail")
    for row in labeled_rows:
        if (key := row.get_text(ANSWER_ID_COLUMN)) not in answers:
            raise row.location.make_error(
                f"the run {run.header.id} has no answer {key!r}. Name its run with --run."
            )
        if key in seen_ids:
            raise row.location.make_error(
                f"{key} is labelled twice. Use one column per rater: human1 and human2."
            )
        seen_ids.add(key)
    details = read_trial_details(path, {key: answers[key] for key in seen_ids})

    rows, by_variant = [], defaultdict[str, list[LabeledAnswer]](list)
    for label, row in zip(labels.rows, labeled_rows, strict=True):
        key = row.get_text(ANSWER_ID_COLUMN)
        answer, trial = answers[key], details[key]
        judged = was_judged(trial) and trial.outcome != "error"
        reason = trial.reason or next((check.reason for check in trial.checks if check.reason), "")
        rows.append(
            replace(
                label,
                id=f"{answer.case} ({key})",
                judge=trial.outcome if judged else None,
                length=len(trial.output or ""),
                reason=reason,
            )
        )
        by_variant[answer.variant].append(rows[-1])
    # Rows filtered by --where are not a random sample of the run.
    corrected = (
        []
        if label_options.where
        else [correct_variant_pass_rate(run, name, by_variant[name]) for name in run.trials]
    )
    label_set = replace(
        labels,
        judge=get_judge_name(run.header),
        rows=rows,
        answered_by=list_answering_models(run),
        notes=(*labels.notes, *_iter_calibration_notes(table, labeled_rows, run, corrected)),
    )
    return replace(build_calibration(label_set, min_agreement), corrected=corrected)


def _iter_calibration_notes(
    table: LabelTable, labeled_rows: list[LabelRow], run: Run, corrected_rates: list[CorrectedPassRate]
) -> Iterator[str]:
    if not corrected_rates:
        yield "With --where the rows are not a random sample, so the pass rate is not corrected."
        return
    if table.rows[: len(labeled_rows)] != labeled_rows:
        yield "Some rows were skipped. If they were the hard ones, these figures flatter the judge."
    if any(correction.pass_rate.estimate is None for correction in corrected_rates):
        yield "A corrected rate needs labels on answers that the judge passed and failed. Label more rows."
    planned = sum(map(sum, run.planned_trials.values()))
    graded = sum(
        bool(trial and trial.outcome != "error")
        for name, cases in run.trials.items()
        for trials, planned_count in zip(cases, run.planned_trials[name], strict=True)
        for trial in trials[:planned_count]
    )
    if graded < planned:
        yield f"The pass rates leave out {format_count(planned - graded, 'ungraded trial')} of the run."


_CALIBRATION_SUITE = "calibration"
_INHERITED_SETTINGS = ("grader", "embedder", "seed", "concurrency", "requests_per_minute", "max_cost")


class _SingleOrderPairwiseJudge(Judge, kw_only=True):
    """A pairwise judge for one presentation order. The grade's `reason` is the name of the chosen answer."""

    kind = "pairwise"
    shown: tuple[tuple[str, str], ...]
    """Each answer's name and text."""
    rubric: str | None

    async def grade(self, answer: Answer, ask: AskJudge) -> Grade:
        (first, first_text), (second, second_text) = self.shown
        choice = await request_preference(ask, answer, first_text, second_text, self.rubric)
        return Grade.of(True, {"first": first, "second": second, "tie": TIE}[choice])


def grade_labeled_rows(
    table: LabelTable,
    label_options: LabelOptions,
    suite: StrPath | None,
    rubric: str | None,
    options: RunOptions,
    monitor: RunMonitor | None,
) -> LabelSet:
    is_pairwise = table.has_column("output_a") or table.has_column("output_b")
    for role in ("output_a", "output_b") if is_pairwise else ("output",):
        if not table.has_column(role):
            if table.has_column("judge_label") and not (rubric or options.grader):
                raise InputError("the column 'judge_label' is empty, and there is no output to grade.")
            raise table.build_missing_column_error(
                role if is_pairwise or rubric or options.grader else "judge_label"
            )
    labels, rows = build_label_set(table, label_options, "pairs" if is_pairwise else "pass-fail")
    suite_directory, spec = _load_suite_settings(suite)
    if not options.grader and spec.grader is None:
        raise InputError("the file has no 'judge_label', and there is no judge to ask. Pass --grader SPEC.")
    checks = _select_judge_checks(table, spec, rubric, is_pairwise)
    document = {name: value for name in _INHERITED_SETTINGS if (value := getattr(spec, name)) is not None}
    document["tests"] = [_build_case_spec(row_index, row, checks, spec) for row_index, row in enumerate(rows)]
    saved = {
        _CALIBRATION_SUITE: {
            str(row_index): [_build_saved_answer(row, is_pairwise)] for row_index, row in enumerate(rows)
        }
    }
    # A separate name keeps this suite out of the real suite's ledger.
    calibration_suite = load_suite(
        suite_directory / f".{_CALIBRATION_SUITE}", options, saved, document | {"suite": _CALIBRATION_SUITE}
    )
    if is_pairwise:
        calibration_suite = replace(
            calibration_suite,
            cases=tuple(map(_add_swapped_order_check, calibration_suite.cases, rows, strict=True)),
        )
    run = execute_judge_run(
        RunContext(
            suite=calibration_suite,
            options=options,
            state_directory=StateDirectory(suite_directory),
            resume_path=None,
        ),
        monitor,
    )

    results = (trials[0] if trials else None for trials in run.trials[_CALIBRATION_SUITE])
    judged = [
        _attach_judge_label(label, result, is_pairwise)
        for label, result in zip(labels.rows, results, strict=True)
    ]
    return replace(labels, judge=get_judge_name(run.header), rows=judged, asked=True)


def _load_suite_settings(suite: StrPath | None) -> tuple[Path, SuiteSpec]:
    suite_directory = Path(suite or ".").absolute()
    if suite_directory.is_dir() and not has_suite(suite_directory):
        return suite_directory, SuiteSpec()
    path = find_suite(suite)
    return path.parent, read_suite_settings(path)


def _select_judge_checks(
    table: LabelTable, spec: SuiteSpec, rubric: str | None, is_pairwise: bool
) -> list[dict[str, Any]]:
    if rubric is None and table.has_column("rubric"):
        rubric = "{{ rubric }}"
    if rubric is None:
        judge_checks = _filter_judge_checks(spec.defaults.checks, is_pairwise) or _get_common_judge_checks(
            spec, is_pairwise
        )
        if not is_pairwise:
            if not judge_checks:
                raise InputError("there is no rubric to ask the judge about. Pass --rubric TEXT.")
            return judge_checks
        if len(judge_checks) > 1:
            raise InputError("the suite has several pairwise checks. Pass --rubric TEXT.")
        rubric = judge_checks[0].get("rubric") if judge_checks else None
    if is_pairwise:
        return [{"type": "pairwise", "value": "the other", "rubric": rubric}]
    reference = {"reference": "{{ reference }}"} if table.has_column("reference") else {}
    return [{"type": "llm-rubric", "value": rubric} | reference]


def _filter_judge_checks(entries: Sequence[Any], is_pairwise: bool) -> list[dict[str, Any]]:
    judge_checks = []
    for entry in entries:
        settings = {"type": entry} if isinstance(entry, str) else entry
        type_name = str(settings.get("type") if isinstance(settings, dict) else None).removeprefix(
            NEGATION_PREFIX
        )
        check_class = CHECKS.find(type_name) if type_name in CHECKS.get_names() else None
        if (
            check_class
            and issubclass(check_class, PairwiseCheck if is_pairwise else Judge)
            and str(settings.get("weight")) != "0"
        ):
            judge_checks.append(settings)
    return judge_checks


def _get_common_judge_checks(spec: SuiteSpec, is_pairwise: bool) -> list[dict[str, Any]]:
    """Return the judge checks that the suite's inline cases share. Raise `InputError` if they differ."""
    tests = [test for test in (spec.tests if isinstance(spec.tests, list) else ()) if isinstance(test, dict)]
    distinct = {
        encode_canonical_json(checks): checks
        for test in tests
        if (checks := _filter_judge_checks(test.get("assert") or (), is_pairwise))
    }
    if len(distinct) > 1:
        raise InputError("the suite's cases have different rubrics. Pass --rubric, or add a 'rubric' column.")
    return next(iter(distinct.values()), [])


def _build_case_spec(
    row_index: int, row: LabelRow, checks: list[dict[str, Any]], spec: SuiteSpec
) -> dict[str, Any]:
    if "reference" in row.cells and not row.get_text("reference"):
        checks = [
            {
                name: value
                for name, value in check.items()
                if (name, value) != ("reference", "{{ reference }}")
            }
            for check in checks
        ]
    # Include only the vars that the checks use: a judge may see vars, but never the human label.
    variables = {}
    for name in set(find_template_variables(checks)):
        if row.get_text(normalize_column_name(name)):
            value = row.cells[normalize_column_name(name)]
            # The leading space prevents a cell value from being loaded as a file reference.
            variables[name] = f" {value}" if str(value).startswith(FILE_PREFIX) else value
        elif name in spec.defaults.vars:
            variables[name] = spec.defaults.vars[name]
        else:
            raise row.location.make_error(f"the judge's check needs {name!r}, and this row has none.")
    return {"id": str(row_index), "vars": variables, "assert": checks}


def _build_saved_answer(row: LabelRow, is_pairwise: bool) -> SavedAnswer:
    messages = (Message("user", row.get_text("input")),) if row.get_text("input") else ()
    if not is_pairwise and row.cells.get("output") is None:
        raise row.location.make_error("this row has a label and no output.")
    return SavedAnswer(
        response=Response("a pair" if is_pairwise else format_as_text(row.cells["output"])), messages=messages
    )


def _add_swapped_order_check(case: Case, row: LabelRow) -> Case:
    check = case.assertions[0].check
    assert isinstance(check, PairwiseCheck)
    named_outputs = (FIRST, row.get_text("output_a")), (SECOND, row.get_text("output_b"))
    orders = {"as given": named_outputs, "swapped": named_outputs[::-1]}.items()
    assertions = (
        Assertion(name, _SingleOrderPairwiseJudge(shown=order, rubric=check.rubric)) for name, order in orders
    )
    return replace(case, assertions=tuple(assertions))


def _attach_judge_label(label: LabeledAnswer, result: TrialResult | None, is_pairwise: bool) -> LabeledAnswer:
    if result is None:
        return replace(label, reason="the judge was never asked")
    if is_pairwise:
        choice_by_order = {check.name: check.reason for check in result.checks if check.outcome == "pass"}
        return replace(
            label,
            judge=choice_by_order.get("as given"),
            swapped=choice_by_order.get("swapped"),
            reason=result.reason,
        )
    reason = result.reason or next((check.reason for check in result.checks if check.reason), "")
    return replace(label, judge=None if result.outcome == "error" else result.outcome, reason=reason)
