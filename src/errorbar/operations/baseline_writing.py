"""Write a baseline, unless it would absorb a drop that was not accepted."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis import (
    check_poolable,
    find_cases_failing_since_edit,
    summarize_baseline,
)
from errorbar.analysis.exclusions import describe_known_failures
from errorbar.analysis.formatting import format_count, format_name_list
from errorbar.analysis.gate_findings import is_reliable
from errorbar.analysis.pooling import get_case_ids, replace_cases, split_added_cases
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import (
    mark_known_failures,
)
from errorbar.operations.gate_history import find_gate_verdict
from errorbar.operations.sources import open_baseline
from errorbar.operations.system_fingerprint import match_system
from errorbar.parsing.location import format_path
from errorbar.records.report import BaselineSummary
from errorbar.records.snapshot import CaseOutcomes, Snapshot
from errorbar.store import (
    StateDirectory,
    get_baseline_path,
    write_baseline,
)
from errorbar.store.baselines import write_addition
from errorbar.suite import (
    read_suite_settings,
)
lazy from errorbar.analysis.anchors import carry_anchors, compare_with_anchors
lazy from errorbar.analysis.replacement import (
    UnacceptedChangeError,
    check_change,
    compare_baselines,
    format_change,
    has_saved_outputs,
)


def check_saved_outputs_file(file: Path, suite: Path, document: dict[str, Any] | None = None) -> None:
    """Raise `InputError` if `file` is a live system's baseline, which an --outputs run cannot replace."""
    old = read_existing_baseline(file)
    has_providers = document.get("providers") if document else read_suite_settings(suite).providers
    if (has_providers and file.resolve() == get_baseline_path(suite).resolve()) or (
        old and not has_saved_outputs(old)
    ):
        raise InputError(
            "a run made with --outputs called no system, "
            f"and {format_path(file)} is the baseline of a live one. "
            "Run 'errorbar baseline record', or name another file with --out."
        )


def check_same_system(baseline: Snapshot, addition: Snapshot, directory: Path) -> None:
    """Raise `InputError` unless `addition` is known to have new trials of the system of `baseline`."""
    check_poolable(
        baseline, addition, lambda source: match_system(source, baseline, addition, directory) == "same"
    )


def read_existing_baseline(file: Path) -> Snapshot | None:
    """Read the baseline in `file`, or return `None` if it is missing or corrupt."""
    try:
        return open_baseline(file)
    except InputError:
        return None


def replace_baseline(
    baseline: Snapshot,
    file: Path,
    alpha: float,
    state_directory: StateDirectory,
    *,
    accept: bool,
    allow_fewer_trials: bool = False,
    is_update: bool = False,
) -> BaselineSummary:
    """Write `baseline` to `file`, and return its summary with the old and new rates.

    Unless `accept` is set, a significant drop raises `UnacceptedChangeError` and leaves `file` unchanged.
    With `is_update`, added cases are written to a file of their own.
    """
    change = addition_file = None
    if old := read_existing_baseline(file):
        change = compare_with_anchors(old, baseline, alpha)
        if not accept:
            change = replace(
                change, drops=change.drops or _describe_known_failures(old, baseline, state_directory)
            )
            check_change(change, allow_fewer_trials=allow_fewer_trials)
        baseline = carry_anchors(old, baseline, alpha, accept=accept)
    if old and is_update:
        kept, addition = split_added_cases(old, baseline)
        if _index_cases(kept) != _index_cases(old):
            write_baseline(kept, file)
        addition_file = addition and format_path(write_addition(addition, file))
    else:
        write_baseline(baseline, file)
    summary = summarize_baseline(baseline, format_path(file))
    return replace(summary, baseline_change=change, addition_path=addition_file)


def _index_cases(baseline: Snapshot) -> dict[tuple[str, str], CaseOutcomes]:
    """Return the cases by variant name and id, without the fields that need no rewrite of the file."""
    has_splits = not baseline.has_v1_source
    return {
        (variant.name, case.id): replace(case, runs=None, split=case.split if has_splits else None)
        for variant in baseline.variants
        for case in variant.cases
    }


def _describe_known_failures(old: Snapshot, new: Snapshot, state_directory: StateDirectory) -> list[str]:
    """Describe the cases that regressed in a stored run and that `new` removes or edits."""
    variants = mark_known_failures(old, new, state_directory).variants
    return list(filter(None, (describe_known_failures(variant.cases) for variant in variants)))


def reject_regressed_system(old: Snapshot, current: Snapshot, state_directory: StateDirectory) -> None:
    """Raise `InputError` if the system of `current` has changed since `old`, and failed its gate."""
    if (
        _has_changed(old, current, state_directory)
        and find_gate_verdict(old, current, state_directory) == "regression"
    ):
        raise InputError(
            "the system has changed since the baseline and failed its last gate, so cases recorded on it "
            "could absorb the regression. Fix it, or name the cases that are meant to change: "
            "errorbar accept CASE... --reason TEXT"
        )


def write_recorded_cases(
    retained: Snapshot,
    recorded: Snapshot,
    file: Path,
    alpha: float,
    state_directory: StateDirectory,
    *,
    accept: bool,
    allow_fewer_trials: bool = False,
    expected_failures: Collection[str] = (),
) -> BaselineSummary:
    """Replace the baseline in `file` with its `retained` cases and the `recorded` ones."""
    old, baseline = open_baseline(file), replace_cases(retained, recorded)
    if not accept:
        reject_cases_failing_since_edit(old, recorded, baseline, alpha)
        if drop := _describe_unreliable_additions(old, recorded, state_directory, expected_failures):
            change = compare_baselines(old, baseline, alpha)
            change = replace(change, drops=change.drops or [drop])
            raise UnacceptedChangeError(format_change(change), change)
    return replace_baseline(
        baseline,
        file,
        alpha,
        state_directory,
        accept=accept,
        allow_fewer_trials=allow_fewer_trials,
        is_update=True,
    )


def reject_cases_failing_since_edit(old: Snapshot, recorded: Snapshot, new: Snapshot, alpha: float) -> None:
    """Raise `UnacceptedChangeError` if an edited, reliable case of `old` never passes in `recorded`."""
    if failing := find_cases_failing_since_edit(old, recorded):
        change = compare_baselines(old, new, alpha)
        drop = (
            f"{format_count(len(failing), 'edited case')} passed in the baseline and now failed every trial"
        )
        change = replace(change, drops=change.drops or [f"{drop}: {format_name_list(failing)}."])
        raise UnacceptedChangeError(format_change(change), change)


def _describe_unreliable_additions(
    old: Snapshot, recorded: Snapshot, state_directory: StateDirectory, expected_failures: Collection[str]
) -> str | None:
    """Describe the new cases whose failures may be caused by a regression that no gate has ruled out."""
    spared_ids = get_case_ids(old).union(expected_failures)
    unreliable = {
        case.id: None
        for variant in recorded.variants
        for case in variant.cases
        if case.id not in spared_ids and not is_reliable(case)
    }
    if not unreliable:
        return None
    verdict = find_gate_verdict(old, recorded, state_directory)
    if verdict == "pass" or (verdict is None and not _has_changed(old, recorded, state_directory)):
        return None
    status = (
        "failed its last gate" if verdict else "has changed since the baseline and has passed no gate here"
    )
    return (
        f"{format_count(len(unreliable), 'new case')} often failed ({format_name_list(list(unreliable))}), "
        f"on a system that {status}."
    )


def _has_changed(old: Snapshot, current: Snapshot, state_directory: StateDirectory) -> bool:
    return match_system(old.sources[0], old, current, state_directory.root.parent) == "changed"
