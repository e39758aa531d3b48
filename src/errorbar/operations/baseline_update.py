"""Change some cases of a baseline: regrade or rerun edited ones, record new ones, or accept named ones."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis import build_snapshot, select_current_cases
from errorbar.analysis.exclusions import describe_known_failures
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.pairing import pair_cases
from errorbar.analysis.pooling import filter_cases, get_case_ids
from errorbar.analysis.replacement import UnacceptedChangeError, compare_baselines
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.baseline_regrading import (
    CaseAnswers,
    ChangedInputsError,
    StoredOutputs,
    adopt_judges,
    apply_grades,
    grade_answers,
)
from errorbar.operations.baseline_selection import mark_known_failures
from errorbar.operations.baseline_writing import (
    reject_regressed_system,
    replace_baseline,
    write_recorded_cases,
)
from errorbar.operations.preparation import RunContext
from errorbar.operations.recording_run import (
    build_empty_snapshot,
    execute_recording,
    format_recording_notice,
    hold_unaccepted_recording,
    restore_cases,
    restrict_to_cases,
)
from errorbar.operations.sources import open_baseline
from errorbar.parsing.location import format_path
from errorbar.records.report import BaselineSummary
from errorbar.records.snapshot import CaseOutcomes, Snapshot, SourceRun
from errorbar.store import read_run, write_baseline
lazy from errorbar.operations.base_system import BaseSystem
lazy from errorbar.operations.recorded_system import open_recorded_system


class BaselineUpdater:
    """Updates a baseline in steps. Each step writes the file, so a later failure loses no call."""

    def __init__(self, run_context: RunContext, old: Snapshot, file: Path, monitor: RunMonitor) -> None:
        self._run_context, self._old, self._file, self._monitor = run_context, old, file, monitor
        self._suite, self._state_directory = run_context.suite, run_context.state_directory
        self._current = build_empty_snapshot(run_context, self._suite.all_cases)
        self._missing_ids = set(select_current_cases(old, self._current)[1])
        self._resumed_ids = set(read_run(path).case_indices) if (path := run_context.resume_path) else set()
        self._bases: dict[str, dict[str, CaseOutcomes]] = defaultdict(dict)
        """The baseline's outcomes of each of the suite's cases, by case id and variant name."""
        old_variants = {variant.name: variant for variant in old.variants}
        for variant in self._current.variants:
            pairing = pair_cases(old_variants[variant.name], variant)
            for base, head in pairing.shared + pairing.edited:
                self._bases[head.id][variant.name] = base

    def accept_cases(self, case_ids: Collection[str]) -> BaselineSummary:
        """Record `case_ids` on the current system, and delete those that the suite lacks. Keep the others."""
        case_ids = set(case_ids) or self._resumed_ids
        old_ids = {base.id for case_id in case_ids for base in self._bases.get(case_id, {}).values()}
        retained = filter_cases(self._old, get_case_ids(self._old) - case_ids - old_ids)
        return self._record_cases(case_ids, retained, accept=True)

    def update_cases(self, *, accept: bool) -> BaselineSummary:
        """Make the baseline match the suite's cases, with as few calls to the system as possible."""
        outputs = StoredOutputs(self._run_context, self._old)
        answers, ids_by_source = self._find_edited_answers(outputs)
        fresh_ids = self._missing_ids.intersection(case.id for case in self._suite.cases) - answers.keys()
        drops = []
        with contextlib.ExitStack() as stack:
            reruns = []
            for source, case_ids in ids_by_source.items():
                try:
                    system = open_recorded_system(self._run_context, self._old, source, self._file)
                    reruns.append((*stack.enter_context(system), source, case_ids))
                    fresh_ids.difference_update(case_ids)
                except InputError as error:
                    if not accept:
                        raise self._make_missing_outputs_error(source, case_ids, error) from None
            if fresh_ids and not accept:
                reject_regressed_system(self._old, self._current, self._state_directory)
            if answers:
                if not accept:
                    self._reject_hidden_failures(outputs, answers)
                self._regrade_cases(answers)
            for run_context, base, source, case_ids in reruns:
                drops += self._rerun_cases(run_context, base, source, case_ids, accept=accept)
        is_changed = bool(answers or reruns)
        baseline = open_baseline(self._file) if is_changed else self._old
        retained, missing_ids = select_current_cases(baseline, self._current)
        other_ids = {case.id for case in self._suite.other_split_cases}.intersection(missing_ids)
        retained = restore_cases(retained, baseline, other_ids)
        summary = self._record_cases(fresh_ids, retained, accept=accept)
        if not (is_changed and summary.baseline_change):
            return summary
        change = compare_baselines(self._old, open_baseline(self._file), self._suite.gate.alpha)
        return replace(summary, baseline_change=replace(change, drops=drops + summary.baseline_change.drops))

    def _find_edited_answers(
        self, outputs: StoredOutputs
    ) -> tuple[dict[str, CaseAnswers], dict[SourceRun, list[str]]]:
        """Return the answers to cases with edited checks, and by run the cases whose answers are gone."""
        answers, ids_by_source = {}, defaultdict(list)
        # With --outputs, the given answers are graded and no system is called.
        for case in self._suite.cases if self._run_context.options.outputs is None else ():
            bases = self._bases.get(case.id, {})
            if case.id not in self._missing_ids or len(bases) < len(self._suite.variants):
                continue
            with contextlib.suppress(ChangedInputsError):
                if found := outputs.find_answers(case, bases):
                    answers[case.id] = found
                else:
                    counts = zip(
                        self._old.sources, next(iter(bases.values())).trial_counts_by_run, strict=False
                    )
                    ids_by_source[next(source for source, count in counts if count)].append(case.id)
        return answers, ids_by_source

    def _make_missing_outputs_error(
        self, source: SourceRun, case_ids: list[str], cause: InputError
    ) -> InputError:
        run_path = format_path(self._state_directory.get_run_path(source.run))
        return InputError(
            f"{format_count(len(case_ids), 'edited case')} ({format_name_list(case_ids)}) cannot be "
            "regraded. "
            f"That needs the outputs in {run_path}, unredacted, from the machine that recorded them. "
            f"The baseline's system cannot be run again either: {cause}\n"
            "To record these cases on the current system instead, first gate it without the edit, "
            "then add --accept."
        )

    def _reject_hidden_failures(self, outputs: StoredOutputs, answers: Mapping[str, CaseAnswers]) -> None:
        """Raise `UnacceptedChangeError` if the new checks pass answers that got worse in a stored run."""
        marked = mark_known_failures(self._old, self._current, self._state_directory)
        failed_runs = {
            (side.name, case.id): case.failed_in_run for side in marked.variants for case in side.cases
        }
        cases_by_run = defaultdict(list)
        for case in self._suite.cases:
            for name, base in self._bases[case.id].items() if case.id in answers else ():
                if run_id := failed_runs[name, base.id]:
                    cases_by_run[run_id].append((name, base, case))
        hidden = []
        for run_id, entries in cases_by_run.items():
            failed_answers = {}
            for _, _, case in entries:
                with contextlib.suppress(ChangedInputsError):
                    if found := outputs.find_answers(case, self._bases[case.id], run_id):
                        failed_answers[case.id] = found
            before = _count_failures(build_snapshot(read_run(self._state_directory.get_run_path(run_id))))
            after = (
                _count_failures(
                    grade_answers(self._prepare_step(self._run_context, ()), failed_answers, self._monitor)
                )
                if failed_answers
                else {}
            )
            hidden += [
                replace(base, failed_in_run=run_id)
                for name, base, case in entries
                if not 0 < before.get((name, base.id), 0) <= after.get((name, case.id), 0)
            ]
        if drop := describe_known_failures(hidden):
            change = replace(compare_baselines(self._old, self._old, self._suite.gate.alpha), drops=[drop])
            raise UnacceptedChangeError(f"{drop} The new checks would hide that.", change)

    def _regrade_cases(self, answers: Mapping[str, CaseAnswers]) -> None:
        output_count = sum(len(found) for by_variant in answers.values() for found in by_variant.values())
        self._monitor.on_notice(
            f"Regrading {format_count(output_count, 'stored output')} of "
            f"{format_count(len(answers), 'case')}, with no call to the system."
        )
        regraded = grade_answers(self._prepare_step(self._run_context, answers), answers, self._monitor)
        write_baseline(apply_grades(self._old, regraded, self._bases, self._suite.cases), self._file)
        self._monitor.on_notice(f"Wrote the new grades to {format_path(self._file)}.")

    def _rerun_cases(
        self,
        run_context: RunContext,
        base: BaseSystem | None,
        source: SourceRun,
        case_ids: Sequence[str],
        *,
        accept: bool,
    ) -> list[str]:
        """Record `case_ids` on the system of `source`, and return the accepted drops."""
        system = f"its commit {base.commit[:7]}" if base else "this system, which is the same,"
        self._monitor.on_notice(f"The baseline's outputs are gone, so {system} is run again.")
        run_context = restrict_to_cases(self._prepare_step(run_context, case_ids), case_ids)
        self._monitor.on_notice(format_recording_notice(run_context))
        recorded, report = execute_recording(run_context, self._monitor)
        if base:
            base.raise_if_invalid()
            # The original commit may have had uncommitted changes, or have been squashed.
            origin = replace(source.origin, commit=base.commit, dirty=False)
            recorded = replace(recorded, sources=(replace(recorded.sources[0], origin=origin),))
        baseline = adopt_judges(open_baseline(self._file), recorded)
        old_ids = {base.id for case_id in case_ids for base in self._bases[case_id].values()}
        with hold_unaccepted_recording(report, self._state_directory):
            change = self._write_cases(
                filter_cases(baseline, get_case_ids(baseline) - old_ids), recorded, accept
            ).baseline_change
        return change.drops if change else []

    def _record_cases(
        self, case_ids: Collection[str], retained: Snapshot, *, accept: bool
    ) -> BaselineSummary:
        if not any(case.id in case_ids for case in self._suite.cases):
            return replace_baseline(
                retained,
                self._file,
                self._suite.gate.alpha,
                self._state_directory,
                accept=accept,
                is_update=True,
            )
        run_context = restrict_to_cases(self._prepare_step(self._run_context, case_ids), case_ids)
        self._monitor.on_notice(format_recording_notice(run_context))
        recorded, report = execute_recording(run_context, self._monitor)
        with hold_unaccepted_recording(report, self._state_directory):
            return self._write_cases(retained, recorded, accept)

    def _write_cases(self, retained: Snapshot, recorded: Snapshot, accept: bool) -> BaselineSummary:
        return write_recorded_cases(
            retained,
            recorded,
            self._file,
            self._suite.gate.alpha,
            self._state_directory,
            accept=accept,
            allow_fewer_trials=self._run_context.options.repeat is None,
            expected_failures=[case.id for case in self._suite.cases if case.expect_failure],
        )

    def _prepare_step(self, run_context: RunContext, case_ids: Collection[str]) -> RunContext:
        """Return `run_context` without its run to resume, unless that run has any of `case_ids`."""
        return (
            replace(run_context, resume_path=None) if self._resumed_ids.isdisjoint(case_ids) else run_context
        )


def _count_failures(snapshot: Snapshot) -> dict[tuple[str, str], int]:
    return {(variant.name, case.id): case.failed for variant in snapshot.variants for case in variant.cases}
