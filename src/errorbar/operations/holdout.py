"""Maintain a suite's ledger: freeze its splits, and authorize and record each use of the holdout."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.errors import InputError
from errorbar.operations.preparation import RunContext
from errorbar.operations.sources import StrPath
from errorbar.operations.system_fingerprint import (
    compute_system_key,
    compute_system_keys,
    find_baseline_variants,
)
from errorbar.parsing.location import format_path
from errorbar.records.ledger import (
    DEV,
    HOLDOUT,
    SPLITS,
    HoldoutFirstRun,
    HoldoutLedger,
    InputUsage,
    SplitAssignment,
    SplitsSummary,
    SplitSummary,
)
from errorbar.records.run import CaseDetail, RunHeader
from errorbar.store import (
    StateDirectory,
    get_baseline_path,
    get_ledger_path,
    lock_parent_directory,
    read_baseline,
    read_details,
    read_ledger,
    write_ledger,
)
from errorbar.suite import (
    Case,
    compute_inputs_digest,
    find_suite,
    load_cases,
    normalize_var_names,
    read_suite_name,
)
lazy from errorbar.analysis.holdout import (
    HoldoutStatus,
    add_uses,
    describe_split_changes,
    get_holdout_status,
    inherit_uses,
    merge_ledgers,
)


class HoldoutLedgerFile:
    """A suite's ledger: `stored` as on disk, and `current` with the present split assignments."""

    def __init__(self, suite: Path, name: str, cases: Sequence[Case]) -> None:
        self.path, self._state_directory = get_ledger_path(suite), StateDirectory(suite.parent)
        self._cases = {case.id: case for case in cases}
        # The backup is outside git, so that a branch switch or a discarded change cannot erase a use.
        self._backup_path = self._state_directory.root / self.path.name
        self.stored, self._backup = read_ledger(self.path), read_ledger(self._backup_path)

        assignments = {
            case.id: SplitAssignment(split=case.split or DEV, cluster=case.cluster, inputs=case.inputs_digest)
            for case in cases
        }
        stored_ledger = self.stored or HoldoutLedger()
        self.changes = list(describe_split_changes(stored_ledger.cases, assignments)) if self.stored else []
        ledger = merge_ledgers(replace(stored_ledger, cases=assignments), self._backup or HoldoutLedger())
        ledger = self._inherit_uses(ledger, ledger)
        if self.changes or not self.stored:
            ledger = self._inherit_uses(ledger, self._collect_run_uses(name, ledger))
        self.current = ledger

    def save(self, ledger: HoldoutLedger) -> None:
        """Write `ledger` and its backup, skipping any file that would not change."""
        seen = {tuple(case.vars): case for case in self._cases.values() if case.inputs_digest in ledger.seen}
        names = {tuple(sorted(normalize_var_names(case.vars))) for case in seen.values() if case.vars}
        ledger = replace(ledger, var_names=ledger.var_names | names)
        if ledger != self.stored:
            write_ledger(ledger, self.path)
        if (uses := replace(ledger, cases={})) != self._backup:
            self._state_directory.create()
            write_ledger(uses, self._backup_path)

    def _inherit_uses(self, ledger: HoldoutLedger, source: HoldoutLedger) -> HoldoutLedger:
        def iter_earlier_digests(case_id: str) -> Iterator[str]:
            case = self._cases[case_id]
            if shorter_name_sets := [names for names in source.var_names if len(names) < len(case.vars)]:
                folded = normalize_var_names(case.vars)
                for names in shorter_name_sets:
                    if all(name in folded for name in names):
                        yield compute_inputs_digest({name: folded[name] for name in names})

        return inherit_uses(ledger, source, iter_earlier_digests)

    def _collect_run_uses(self, suite: str, known_ledger: HoldoutLedger) -> HoldoutLedger:
        """Collect the case uses recorded in stored runs. Case ids are matched only within `suite`."""
        uses, var_names = set(), set()
        systems: dict[str, HoldoutFirstRun] = {}
        recorded = {
            inputs for inputs, seen in known_ledger.seen.items() if seen.candidates or seen.incumbents
        }
        for path, header, _ in self._state_directory.iter_runs():
            system_uses = {
                compute_system_key(variant.config): HoldoutFirstRun(variant=variant.name, run=header.id)
                for variant in header.variants
            }
            systems |= system_uses
            for case in takewhile(lambda line: isinstance(line, CaseDetail), read_details(path)):
                assert isinstance(case, CaseDetail)
                inputs = compute_inputs_digest(case.vars) if case.vars else f"{header.suite} {case.id}"
                ids = (case.id,) if header.suite == suite else ()
                var_names.add(tuple(sorted(normalize_var_names(case.vars))))
                if case.split != HOLDOUT:
                    uses.add((inputs, InputUsage(ids=ids, splits=(case.split or DEV,))))
                elif inputs not in recorded:
                    uses.add((inputs, InputUsage(ids=ids, candidates=tuple(sorted(system_uses)))))
        return add_uses(HoldoutLedger(systems=systems, var_names=frozenset(var_names - {()})), uses)


def authorize_holdout_run(run_context: RunContext, header: RunHeader, *, record: bool) -> bool:
    """Return whether the run uses a spent holdout, or raise `InputError` if it is not allowed.

    With `record`, the use is written to the ledger.
    """
    suite, path = run_context.suite, get_ledger_path(run_context.suite.path)
    if not path.exists() and all(case.split != HOLDOUT for case in suite.all_cases):
        return False
    with lock_parent_directory(path) if record else contextlib.nullcontext():
        ledger_file = HoldoutLedgerFile(suite.path, suite.name, suite.all_cases)
        reject_split_changes(ledger_file)
        uses = (
            (case.inputs_digest, InputUsage(ids=(case.id,), splits=(case.split or DEV,)))
            for case in suite.cases
            if case.split != HOLDOUT
        )
        ledger, spent = add_uses(ledger_file.current, uses), False
        if any(case.split == HOLDOUT for case in suite.cases):
            ledger = _record_holdout_use(ledger, run_context, header)
            spent = get_holdout_status(ledger).spent
        if record:
            ledger_file.save(ledger)
    return spent


def reject_split_changes(ledger_file: HoldoutLedgerFile) -> None:
    if ledger_file.changes:
        raise InputError(
            f"the splits differ from those frozen in {format_path(ledger_file.path)}: "
            f"{format_name_list(ledger_file.changes, 5)}. "
            "Undo that, or accept it with 'errorbar splits freeze --accept-changes'. "
            "A case that was seen stays seen."
        )


def _record_holdout_use(ledger: HoldoutLedger, run_context: RunContext, header: RunHeader) -> HoldoutLedger:
    previous_status = get_holdout_status(ledger)
    keys = {} if _is_regrading_holdout_run(run_context) else compute_system_keys(run_context.suite)
    new_systems = {
        name: key
        for name, key in keys.items()
        if key not in previous_status.incumbents + previous_status.candidates
    }
    incumbents = {*previous_status.incumbents} or _find_incumbent(
        ledger, previous_status, new_systems, run_context
    )
    systems = set(keys.values())
    use = InputUsage(
        incumbents=tuple(sorted(systems & incumbents)), candidates=tuple(sorted(systems - incumbents))
    )
    system_uses = {
        key: HoldoutFirstRun(variant=name, run=header.id, commit=header.origin.commit)
        for name, key in new_systems.items()
    }
    holdout_cases = (case for case in run_context.suite.cases if case.split == HOLDOUT and keys)
    updated_ledger = add_uses(
        replace(ledger, systems=system_uses | ledger.systems),
        ((case.inputs_digest, replace(use, ids=(case.id,))) for case in holdout_cases),
    )

    if run_context.resume_path:
        if new_systems:
            raise InputError(
                "--resume: the code has changed since the run began on the holdout. "
                "Undo that to finish the run."
            )
    elif not run_context.options.accept_spent_holdout:
        new_candidates = [name for name, key in new_systems.items() if key not in incumbents]
        if (new_candidates or previous_status.unaccepted) and get_holdout_status(updated_ledger).spent:
            raise InputError(
                f"{_describe_spent_holdout(ledger, previous_status, new_candidates)} Put new cases in "
                "the holdout, or pass "
                "--accept-spent-holdout, and every report on it will then say that it is spent."
            )
    return updated_ledger


def _find_incumbent(
    ledger: HoldoutLedger,
    previous_status: HoldoutStatus,
    new_systems: Mapping[str, str],
    run_context: RunContext,
) -> set[str]:
    """Return the key of the baseline's system, if it is among `new_systems`.

    It must predate every candidate run, or a second candidate could be registered as the incumbent.
    """
    file, names = get_baseline_path(run_context.suite.path), []
    if new_systems and file.exists():
        baseline = read_baseline(file)
        if all(baseline.sources[0].run < ledger.systems[key].run for key in previous_status.candidates):
            names = find_baseline_variants(baseline, run_context.suite)
    if run_context.options.recording and not previous_status.candidates:
        names += new_systems
    return set([new_systems[name] for name in names if name in new_systems][:1])


def _is_regrading_holdout_run(run_context: RunContext) -> bool:
    """Return whether the run regrades a stored holdout run, whose use was already recorded."""
    if run_context.options.outputs is None:
        return False
    file = (run_context.suite.path.parent / run_context.options.outputs).resolve()
    return any(
        path.resolve() == file and HOLDOUT in header.splits and header.suite == run_context.suite.name
        for path, header, _ in run_context.state_directory.iter_runs()
    )


def _describe_spent_holdout(
    ledger: HoldoutLedger, previous_status: HoldoutStatus, new_candidates: list[str]
) -> str:
    if previous_status.exposed:
        return (
            f"the holdout is spent: it has {format_count(len(previous_status.exposed), 'case')} that "
            "already ran outside it "
            f"({format_name_list(previous_status.exposed)})."
        )
    if earlier_uses := [
        ledger.systems[key] for key in previous_status.candidates or previous_status.incumbents[1:]
    ]:
        runs = format_name_list([f"{use.variant} in the run {use.run}" for use in earlier_uses])
        return (
            f"the holdout has had its candidate ({runs}). With another configuration or other code, "
            f"{format_name_list(new_candidates)} would be a second candidate, "
            "and choosing between them spends it."
        )
    return (
        "the holdout takes one candidate, "
        f"and this run has {len(new_candidates)} ({format_name_list(new_candidates)})."
    )


def freeze_splits(suite: StrPath | None = None, *, accept_changes: bool = False) -> SplitsSummary:
    """Write the ledger. The summary's `changes` lists the split changes that were accepted."""
    path = find_suite(suite)
    with lock_parent_directory(path):
        ledger_file = _open_ledger_file(path)
        if not accept_changes:
            reject_split_changes(ledger_file)
        ledger_file.save(ledger_file.current)
    return _summarize_splits(ledger_file, path)


def show_splits(suite: StrPath | None = None) -> SplitsSummary:
    path = find_suite(suite)
    return _summarize_splits(_open_ledger_file(path), path)


def _open_ledger_file(path: Path) -> HoldoutLedgerFile:
    cases = load_cases(path)
    if not any(case.split for case in cases) and not get_ledger_path(path).exists():
        raise InputError(
            f"{format_path(path)} has no splits. Give cases a 'split': dev, validation or holdout."
        )
    return HoldoutLedgerFile(path, read_suite_name(path), cases)


def _summarize_splits(ledger_file: HoldoutLedgerFile, path: Path) -> SplitsSummary:
    ledger, status = ledger_file.current, get_holdout_status(ledger_file.current)
    cases_by_split = {
        split: [case for case in ledger.cases.values() if case.split == split] for split in SPLITS
    }
    return SplitsSummary(
        suite=read_suite_name(path),
        ledger=format_path(ledger_file.path) if ledger_file.path.exists() else None,
        splits=[
            SplitSummary(
                name=split,
                cases=len(cases),
                clusters=len({case.cluster or case_index for case_index, case in enumerate(cases)}),
                seen=sum(case.inputs in ledger.seen for case in cases),
            )
            for split, cases in cases_by_split.items()
            if cases
        ],
        incumbents=[ledger.systems[key] for key in status.incumbents],
        candidates=sorted((ledger.systems[key] for key in status.candidates), key=lambda use: use.run),
        exposed=status.exposed,
        spent=status.spent,
        changes=ledger_file.changes,
    )
