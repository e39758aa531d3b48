"""Set, show and clear the baseline that a suite is gated on."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from errorbar.analysis import (
    build_snapshot,
    detect_system_change,
    pool_snapshots,
    summarize_baseline,
)
from errorbar.analysis.pooling import get_case_ids
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import (
    get_ineligibility_reason,
    open_stored_run,
    validate_baseline,
)
from errorbar.operations.baseline_writing import (
    check_same_system,
    check_saved_outputs_file,
    read_existing_baseline,
    replace_baseline,
)
from errorbar.operations.pytest_baselines import write_pytest_recording
from errorbar.operations.sources import StrPath, find_run, open_baseline, split_reference
from errorbar.parsing.location import format_path
from errorbar.records.report import BaselineSummary
from errorbar.records.run import RunHeader
from errorbar.records.settings import GateSettings
from errorbar.records.snapshot import Snapshot
from errorbar.store import (
    LATEST,
    StateDirectory,
    check_replaceable,
    get_baseline_path,
    get_ledger_path,
    is_baseline_file,
    is_run_file,
)
from errorbar.store.baselines import delete_baseline
from errorbar.store.run_file import read_header_and_footer
from errorbar.suite import (
    find_suite,
    has_suite,
    load_cases,
    read_suite_name,
    read_suite_settings,
)

POOLING_ADVICE = (
    "The settings and code are the baseline's, so the provider has drifted or something outside git has "
    "changed, and pooling would hide that. To move the baseline there: errorbar baseline record --accept. "
    "If the results only vary over time, add"
)


def set_baseline(
    runs: Sequence[StrPath] = (LATEST,),
    suite: StrPath | None = None,
    *,
    deepen: bool = False,
    accept: bool = False,
    accept_noise: bool = False,
    out: StrPath | None = None,
) -> BaselineSummary:
    """Make stored runs the baseline, or with `deepen` pool them with it.

    Unless `accept` is set, a significant drop or fewer trials raises `UnacceptedChangeError`.
    """
    if name := _find_pytest_suite(os.fspath(runs[0]), Path(suite or ".")):
        path, gate, has_providers = Path(suite or ".").absolute() / f"{name}.py", GateSettings(), True
    else:
        path = find_suite(suite)
        settings = read_suite_settings(path)
        name, gate, has_providers = read_suite_name(path), settings.gate, bool(settings.providers)
    file = Path(out or get_baseline_path(path))
    check_replaceable(file)
    snapshots = [open_baseline(file)] if deepen else []
    partial_runs = False
    for reference in [os.fspath(location) for location in runs]:
        if split_reference(reference)[0] == LATEST and not accept:
            _check_latest_run(StateDirectory(path.parent), name, has_providers=has_providers)
        run = open_stored_run(reference, StateDirectory(path.parent), name)
        recording = run.header.options.recording
        if _is_from_pytest(run.header) and recording and recording.mode != "replace":
            if len(runs) > 1:
                raise InputError(f"the run {run.header.id} changes part of a baseline. Name it alone.")
            validate_baseline(build_snapshot(run), name, gate)
            return write_pytest_recording(
                run,
                file,
                StateDirectory(path.parent),
                accept=accept or (accept_noise and recording.mode == "deepen"),
            )
        # pytest records a subset of the tests only if that loses none of the baseline's.
        if run.header.filtered and not (_is_from_pytest(run.header) and run.header.options.recording):
            raise InputError(f"the run {run.header.id} is filtered, so the other cases would go ungated.")
        if run.header.options.outputs is not None:
            check_saved_outputs_file(file, path)
        partial_runs |= bool(run.header.splits)
        snapshots.append(build_snapshot(run))
    for snapshot in snapshots:
        validate_baseline(snapshot, name, gate)
    baseline, *other_snapshots = snapshots
    for snapshot_to_pool in other_snapshots:
        check_same_system(baseline, snapshot_to_pool, path.parent)
        if not (accept or accept_noise) and (
            change_evidence := detect_system_change(baseline, snapshot_to_pool)
        ):
            raise InputError(
                f"cannot pool {snapshot_to_pool.label}. {change_evidence} {POOLING_ADVICE} --accept-noise."
            )
        baseline = pool_snapshots(baseline, snapshot_to_pool)
    if not deepen:
        _reject_lost_split(baseline, file, path, partial_runs)
    return replace_baseline(baseline, file, gate.alpha, StateDirectory(path.parent), accept=accept)


def _find_pytest_suite(reference: str, directory: Path) -> str | None:
    """Return the suite name if `reference` is a run of the pytest plugin, which has no suite file."""
    source, _ = split_reference(reference)
    if not directory.is_dir() or (source == LATEST and has_suite(directory)):
        return None
    file = find_run(source, StateDirectory(directory), None)
    header_and_end = read_header_and_footer(file) if is_run_file(file) else None
    return header_and_end[0].suite if header_and_end and _is_from_pytest(header_and_end[0]) else None


def _is_from_pytest(header: RunHeader) -> bool:
    return [variant.config for variant in header.variants] == [{"type": "pytest"}]


def _check_latest_run(state_directory: StateDirectory, suite: str, *, has_providers: bool) -> None:
    """Raise `InputError` if the suite's newest run can become the baseline only by explicit id."""
    for _, header, end in islice(state_directory.iter_runs(suite), 1):
        reason = get_ineligibility_reason(header, end)
        # A golden dataset has no provider of its own, so all of its runs have --use or --outputs.
        if reason is None and has_providers and header.options.use:
            reason = "it tested a provider from --use"
        if reason:
            raise InputError(
                f"the latest run, {header.id}, was not made the baseline: {reason}. "
                "Name a run by its id, from 'errorbar runs', or run 'errorbar baseline record'."
            )


def _reject_lost_split(baseline: Snapshot, file: Path, suite: Path, has_partial_runs: bool) -> None:
    if (
        not (has_partial_runs or get_ledger_path(suite).exists())
        or (old := read_existing_baseline(file)) is None
    ):
        return
    cases = load_cases(suite)
    before, after = (
        {case.split for case in cases if case.id in ids}
        for ids in (get_case_ids(old), get_case_ids(baseline))
    )
    if lost_splits := sorted(filter(None, before - after)):
        raise InputError(
            f"{format_path(file)} holds the split {lost_splits[0]}, which would be lost. "
            "Name a run of it too, "
            "pass --deepen or --out, or first run 'errorbar baseline clear'."
        )


def show_baseline(suite: StrPath | None = None) -> BaselineSummary:
    """Summarize the baseline of `suite`, which may also be the path of the baseline file."""
    file = _resolve_baseline_file(suite)
    return summarize_baseline(open_baseline(file), format_path(file))


def clear_baseline(suite: StrPath | None = None) -> str:
    """Delete the baseline file and return its display path. Its source runs are kept."""
    file = _resolve_baseline_file(suite)
    if not file.exists():
        raise InputError(f"there is no baseline {format_path(file)}.")
    delete_baseline(file)
    return format_path(file)


def _resolve_baseline_file(suite: StrPath | None) -> Path:
    path = find_suite(suite)
    return path if is_baseline_file(path) else get_baseline_path(path)
