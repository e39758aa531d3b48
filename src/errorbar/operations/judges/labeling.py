"""Sample a run's answers for human raters, and record their labels."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.judges.stability import was_judged
from errorbar.checks import Assertion, Judge
from errorbar.checks.judge_prompt import PromptedJudge
from errorbar.errors import InputError
from errorbar.operations.judges.judge_runs import inherit_run_options
from errorbar.operations.preparation import prepare_run
from errorbar.operations.sources import (
    StrPath,
    read_concluded_run,
    resolve_state_directory,
    select_variant,
    split_reference,
)
from errorbar.parsing.location import format_path
from errorbar.records.calibration import LabelingProgress, LabelSample, PassFailLabel, SampledAnswer
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import ToolCall
from errorbar.records.run import CaseDetail, Run, TrialDetail, TrialResult
from errorbar.records.settings import RunOptions
from errorbar.store import LATEST, read_details
from errorbar.store.labels import (
    ANSWER_ID_COLUMN,
    RUN_COLUMN,
    LabelConflictError,
    change_label,
    get_labels_path,
    read_labels,
    validate_export_path,
    write_label_export,
)
from errorbar.store.run_file import read_header_and_footer
from errorbar.suite import Case, find_suite
from errorbar.templates import format_as_text


class StoredAnswer(NamedTuple):
    """One trial's result in a stored run, with its variant name, case id and trial index."""

    variant: str
    case: str
    trial: int
    result: TrialResult


def open_run_with_path(reference: str, suite: StrPath | None) -> tuple[Run, Path]:
    state_directory, name = resolve_state_directory(suite)
    source, variant = split_reference(reference)
    path = state_directory.find_run(source, name)
    return select_variant(read_concluded_run(path), variant, source), path


def index_answers(run: Run) -> dict[str, StoredAnswer]:
    """Index the planned answers of `run` by an opaque id.

    The id is safe from spreadsheet conversion, hides the variant, and is stable across regrading.
    """
    return {
        "ans-"
        + compute_digest(encode_canonical_json([variant, case.id, index, trial.digest]))[:12]: StoredAnswer(
            variant, case.id, index, trial
        )
        for variant, cases in run.trials.items()
        for case, trials, planned_count in zip(run.cases, cases, run.planned_trials[variant], strict=True)
        # The gate retests only the cases that may have regressed, which would bias the sample.
        for index, trial in enumerate(trials[:planned_count])
        if trial and trial.digest is not None and not trial.regrade
    }


def read_trial_details(path: Path, answers: dict[str, StoredAnswer]) -> dict[str, TrialDetail]:
    ids = {answer[:3]: key for key, answer in answers.items()}
    return {
        ids[trial_key]: line
        for line in read_details(path)
        if isinstance(line, TrialDetail) and (trial_key := (line.variant, line.case, line.index)) in ids
    }


def sample_for_labeling(
    run: str = LATEST, size: int = 100, *, seed: int = 0, suite: StrPath | None = None
) -> LabelSample:
    """Draw a simple random sample of `size` judged answers, without the judge's verdicts.

    The rows are in random order, and a larger sample with the same `seed` starts with the smaller one.
    """
    stored_run, path = open_run_with_path(run, suite)
    judged = {key: answer for key, answer in index_answers(stored_run).items() if was_judged(answer.result)}
    if not judged:
        raise InputError(f"no answer of the run {stored_run.header.id} was graded by a judge.")
    sampled_answers = {
        key: judged[key]
        for key in sorted(judged, key=lambda key: compute_digest(encode_canonical_json([seed, key])))[:size]
    }
    cases, details = _load_run_cases(stored_run, path, suite), read_trial_details(path, sampled_answers)
    if removed_ids := sorted({answer.case for answer in sampled_answers.values()} - cases.keys()):
        raise InputError(
            f"the suite no longer has {format_name_list(removed_ids)}, so the rubric cannot be found."
        )
    variables = {line.id: line.vars for line in read_details(path) if isinstance(line, CaseDetail)}
    rows = [
        {
            ANSWER_ID_COLUMN: key,
            "input": _format_trial_input(details[key], variables[answer.case]),
            "output": details[key].output or "",
            "rubric": _format_case_rubric(cases[answer.case]),
            "human_label": "",
            RUN_COLUMN: stored_run.header.id,
        }
        for key, answer in sampled_answers.items()
    ]
    notes = list(_iter_sample_notes(stored_run, cases, sampled_answers))
    return LabelSample(run=stored_run.header.id, answers=len(judged), seed=seed, rows=rows, notes=notes)


def export_for_labeling(
    out: StrPath | tuple[StrPath, ...],
    run: str = LATEST,
    size: int = 100,
    *,
    seed: int = 0,
    suite: StrPath | None = None,
) -> LabelSample:
    """Write a sample to each CSV, TSV or JSONL path in `out`. Never overwrite a file that may hold labels."""
    paths = [Path(path).absolute() for path in (out if isinstance(out, tuple) else [out])]
    for path in paths:
        validate_export_path(path)
    sample = sample_for_labeling(run, size, seed=seed, suite=suite)
    for path in paths:
        write_label_export(path, sample.rows)
    return sample


def _load_run_cases(run: Run, path: Path, suite: StrPath | None) -> dict[str, Case]:
    """Load the cases of `run` from its suite, because a run file does not store rubrics."""
    suite_path = Path(suite or ".")
    file = find_suite(
        suite_path / run.header.file if (suite_path / run.header.file).is_file() else suite_path
    )
    run_context = prepare_run(file, inherit_run_options(run.header, RunOptions(outputs=str(path))))
    return {case.id: case for case in run_context.suite.cases}


def _format_trial_input(trial: TrialDetail, variables: dict[str, Any]) -> str:
    """Format the messages, retrieved passages and tool calls, so that a rater gets the judge's full input."""
    parts: list[str] = []
    for message in trial.messages:
        parts += map(_format_tool_call, message.tool_calls)
        parts.append(f"{message.role}: {message.content}" if len(trial.messages) > 1 else message.content)
    parts = parts if any(parts) else [format_as_text(variables or "")]
    parts += [f"retrieved: {passage.text}" for passage in trial.retrieved or () if passage.text]
    return "\n\n".join([*parts, *map(_format_tool_call, trial.tool_calls or ())])


def _format_tool_call(call: ToolCall) -> str:
    result = "" if call.result is None else f", which gave: {call.result}"
    return f"tool call: {call.name} {format_as_text(call.arguments or {})}{result}"


def _format_case_rubric(case: Case) -> str:
    groups = [
        (f"Of the assistant's reply to {turn.user!r}, in the input: ", turn.assertions)
        for turn in case.turns[:-1]
    ]
    groups += [("", turn.assertions) for turn in case.turns[-1:]] + [("", case.assertions)]
    return "\n\nAnd: ".join(
        prefix + _format_criterion(assertion)
        for prefix, assertions in groups
        for assertion in assertions
        if isinstance(assertion.check, Judge) and assertion.check.weight
    )


def _format_criterion(assertion: Assertion) -> str:
    settings = msgspec.to_builtins(assertion.check)
    check = assertion.check
    criterion = (
        check.judge_prompt.question
        if isinstance(check, PromptedJudge)
        else f"Passes the check '{check.kind}'."
    )
    lines = [format_as_text(settings.pop("value")) if check.kind == "llm-rubric" else criterion]
    lines += [
        f"{name}: {format_as_text(value)}"
        for name, value in settings.items()
        if name not in ("name", "weight")
    ]
    return ("Must NOT hold: " if assertion.negated else "") + "\n".join(lines)


def _iter_sample_notes(
    run: Run, cases: dict[str, Case], sampled_answers: dict[str, StoredAnswer]
) -> Iterator[str]:
    names = sorted({answer.case for answer in sampled_answers.values()})
    if edited := [
        name for name in names if cases[name].fingerprint != run.cases[run.case_indices[name]].fingerprint
    ]:
        yield (
            f"The checks or the judge of {format_count(len(edited), 'case')} changed since the run "
            f"({format_name_list(edited)}). The file shows today's rubric, "
            "which the judge may not have applied."
        )
    if any(cases[name].threshold is not None for name in names):
        yield "Some cases pass on a weighted score. Label those by whether the answer should pass as a whole."


__all__ = ["LabelConflictError", "LabelingSession"]


class LabelingSession:
    """A human labeling session for one stored run. The label file is created with the first label."""

    def __init__(self, run_id: str, suite: StrPath | None) -> None:
        state_directory, _ = resolve_state_directory(suite)
        self._suite, self._run, self._file = (
            suite,
            state_directory.get_run_path(run_id),
            get_labels_path(state_directory, run_id),
        )
        self._rows: list[dict[str, str]] = []

    def get_progress(self) -> LabelingProgress:
        if self._file.exists():
            answers = read_labels(self._file)
        else:
            answers = msgspec.convert(self._get_sample_rows(), list[SampledAnswer])
        labeled_answers = [answer for answer in answers if answer.label]
        suite_flags = [] if self._suite is None else ["--suite", os.fspath(self._suite)]
        return LabelingProgress(
            size=len(answers),
            labelled=len(labeled_answers),
            next=next((answer for answer in answers if not answer.label), None),
            last=labeled_answers[-1] if labeled_answers else None,
            file=format_path(self._file),
            command=shlex.join(["errorbar", "judge", "calibrate", format_path(self._file), *suite_flags]),
        )

    def set_label(self, answer_id: str, label: PassFailLabel) -> None:
        """Store `label` for `answer_id`. Raise `LabelConflictError` if it has a different label."""
        change_label(self._file, [] if self._file.exists() else self._get_sample_rows(), answer_id, "", label)

    def undo_label(self, answer_id: str, label: str) -> None:
        """Clear the label of `answer_id`. Raise `LabelConflictError` if it is no longer `label`."""
        if not self._file.exists():
            raise LabelConflictError("There is no label to undo.")
        change_label(self._file, [], answer_id, label, "")

    def _get_sample_rows(self) -> list[dict[str, str]]:
        if not self._rows:
            _check_run_finished(self._run)
            sample = sample_for_labeling(str(self._run), suite=self._suite)
            self._rows = [row | {"note": " ".join(sample.notes)} for row in sample.rows]
        return self._rows


def _check_run_finished(run: Path) -> None:
    _, end = read_header_and_footer(run) or (None, None)
    if end is None or not end.complete:
        raise InputError(
            "This run is unfinished, so a sample would miss its later answers. "
            "Wait for it, or finish it with 'errorbar run --resume'."
        )
