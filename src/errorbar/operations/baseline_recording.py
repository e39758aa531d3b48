"""Record a baseline: replace it, add trials to it, or update some of its cases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from errorbar.analysis import (
    build_snapshot,
    detect_system_change,
    pool_snapshots,
    select_current_cases,
)
from errorbar.analysis.formatting import format_count
from errorbar.analysis.pooling import get_case_ids
from errorbar.analysis.unchanged_system import describe_pooled_trials
from errorbar.engine import RunMonitor
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import (
    validate_baseline,
)
from errorbar.operations.baseline_writing import (
    check_same_system,
    check_saved_outputs_file,
    read_existing_baseline,
    reject_cases_failing_since_edit,
    replace_baseline,
)
from errorbar.operations.baselines import POOLING_ADVICE
from errorbar.operations.preparation import RunContext, prepare_run
from errorbar.operations.recording_run import (
    DEFAULT_BASELINE_REPEAT,
    RecordingStoppedError,
    build_empty_snapshot,
    execute_recording,
    format_recording_notice,
    hold_unaccepted_recording,
    restore_cases,
)
from errorbar.operations.resuming import merge_resume_options
from errorbar.operations.run_lifecycle import create_run
from errorbar.operations.sources import StrPath, open_baseline
from errorbar.operations.system_fingerprint import find_baseline_variants
from errorbar.parsing.location import format_path
from errorbar.records.report import BaselineSummary, Report
from errorbar.records.settings import RecordingTarget, RunOptions
from errorbar.records.snapshot import Snapshot
from errorbar.store import (
    StateDirectory,
    check_replaceable,
    get_baseline_path,
)
from errorbar.suite import (
    find_suite,
    parse_split_names,
    read_suite_name,
)
lazy from errorbar.operations.baseline_update import BaselineUpdater


def record_baseline(
    suite: StrPath | None = None,
    options: RunOptions | None = None,
    *,
    mode: Literal["replace", "update", "deepen"] = "replace",
    out: StrPath | None = None,
    accept: bool = False,
    accept_noise: bool = False,
    resume: bool = False,
    monitor: RunMonitor | None = None,
    document: dict[str, Any] | None = None,
) -> BaselineSummary | Report:
    """Run the suite and write its baseline. If the run is not a valid baseline, return its report instead.

    `accept` allows a significant drop. `accept_noise` only allows pooling of runs that differ.
    """
    path, options, monitor = find_suite(suite), options or RunOptions(), monitor or RunMonitor()
    if not resume:
        relative_path = os.path.relpath(out or get_baseline_path(path), path.parent)
        options = replace(options, recording=RecordingTarget(mode, relative_path))
    run_context = _prepare_unaccepted_recording(path, options, document) if resume else None
    run_context = run_context or prepare_run(path, options, resume=resume, document=document)
    if run_context.options.recording is None:
        raise InputError("--resume: the suite's last run was not a recording. Start one without --resume.")
    return run_recording(run_context, monitor, accept=accept, accept_noise=accept_noise)


def run_recording(
    run_context: RunContext,
    monitor: RunMonitor,
    *,
    accept: bool = False,
    accept_noise: bool = False,
    accepted_ids: Sequence[str] = (),
) -> BaselineSummary | Report:
    """Carry out `run_context.options.recording`. `accepted_ids` are the cases of the mode "accept"."""
    suite, recording = run_context.suite, run_context.options.recording
    assert recording is not None
    file = suite.path.parent / recording.file
    check_replaceable(file)
    if run_context.options.outputs is not None:
        check_saved_outputs_file(file, suite.path, run_context.document)
    if run_context.options.repeat is None:
        repeat = max(DEFAULT_BASELINE_REPEAT, suite.repeat or 1)
        run_context = replace(run_context, suite=replace(suite, repeat=repeat))
    try:
        if recording.mode == "replace":
            return _replace_trials(run_context, file, monitor, accept=accept)
        validate_baseline(old := open_baseline(file), suite.name, suite.gate)
        if recording.mode == "deepen":
            return _add_trials(run_context, old, file, monitor, accept=accept, accept_noise=accept_noise)
        updater = BaselineUpdater(run_context, old, file, monitor)
        if recording.mode == "accept":
            return updater.accept_cases(accepted_ids)
        return updater.update_cases(accept=accept)
    except RecordingStoppedError as error:
        return error.report


def _replace_trials(
    run_context: RunContext, file: Path, monitor: RunMonitor, *, accept: bool
) -> BaselineSummary:
    retained = (
        _retain_other_splits(run_context, file, monitor) if run_context.suite.other_split_cases else None
    )
    monitor.on_notice(format_recording_notice(run_context))
    recorded, report = execute_recording(run_context, monitor)
    with hold_unaccepted_recording(report, run_context.state_directory):
        return replace_baseline(
            pool_snapshots(retained, recorded) if retained else recorded,
            file,
            run_context.suite.gate.alpha,
            run_context.state_directory,
            accept=accept,
            allow_fewer_trials=run_context.options.repeat is None,
        )


def _add_trials(
    run_context: RunContext,
    old: Snapshot,
    file: Path,
    monitor: RunMonitor,
    *,
    accept: bool,
    accept_noise: bool,
) -> BaselineSummary:
    suite = run_context.suite
    retained, missing_ids = select_current_cases(old, build_empty_snapshot(run_context, suite.all_cases))
    retained = restore_cases(
        retained, old, {case.id for case in suite.other_split_cases}.intersection(missing_ids)
    )
    run_context = _prepare_deepen_run(run_context, old)
    monitor.on_notice(format_recording_notice(run_context))
    recorded, report = execute_recording(run_context, monitor)
    check_same_system(old, recorded, suite.path.parent)
    change_evidence = detect_system_change(old, recorded)
    if change_evidence and not (accept or accept_noise):
        advice = f"{POOLING_ADVICE} --resume --accept-noise."
        raise RecordingStoppedError(
            replace(report, verdict="inconclusive", summary=change_evidence, advice=advice)
        )
    baseline = pool_snapshots(retained, recorded)
    with hold_unaccepted_recording(report, run_context.state_directory):
        if not accept:
            reject_cases_failing_since_edit(old, recorded, baseline, suite.gate.alpha)
        summary = replace_baseline(
            baseline,
            file,
            suite.gate.alpha,
            run_context.state_directory,
            accept=accept,
            allow_fewer_trials=run_context.options.repeat is None,
        )
    if not change_evidence:
        monitor.on_notice(describe_pooled_trials(old, recorded, suite.gate.alpha))
    return summary


def _prepare_unaccepted_recording(
    path: Path, options: RunOptions, document: dict[str, Any] | None
) -> RunContext | None:
    """Prepare to resume the newest recording if it awaits `--accept`, even if newer runs exist."""
    runs = StateDirectory(path.parent).iter_runs(read_suite_name(path, document))
    for file, header, end in runs:
        if header.options.recording:
            if end is None or end.verdict != "regression":
                break
            options = merge_resume_options(
                header, replace(options, splits=parse_split_names(options.splits)), path.parent
            )
            return replace(prepare_run(path, options, document=document), resume_path=file)
    return None


def _retain_other_splits(run_context: RunContext, file: Path, monitor: RunMonitor) -> Snapshot | None:
    """Return the old baseline's outcomes for splits not being recorded, if they are from the same system."""
    suite, old = run_context.suite, read_existing_baseline(file)
    if old is None or old.suite != suite.name:
        return None
    ids, fingerprints = (
        get_case_ids(old),
        {case.fingerprint for variant in old.variants for case in variant.cases},
    )
    other_cases = [
        case for case in suite.other_split_cases if case.id in ids or case.fingerprint in fingerprints
    ]
    if not other_cases:
        return None
    splits = " and ".join(sorted({str(case.split) for case in other_cases}))
    if (
        set(find_baseline_variants(old, suite))
        == {variant.name for variant in old.variants}
        == {variant.name for variant in suite.variants}
    ):
        retained, edited = select_current_cases(old, build_empty_snapshot(run_context, other_cases))
        monitor.on_notice(f"Keeping the baseline's {format_count(len(other_cases), 'case')} of {splits}.")
        return restore_cases(retained, old, set(edited))
    description = (
        f"{format_count(len(other_cases), 'case')} of {splits}, "
        "from a system that is not known to be this one"
    )
    if suite.splits:
        raise InputError(
            f"{format_path(file)} holds {description}. Record those splits too, "
            "or name another file with --out. "
            "If the system is the same, add --update."
        )
    monitor.on_notice(f"The new baseline leaves out the old one's {description}.")
    return None


def _prepare_deepen_run(run_context: RunContext, baseline: Snapshot) -> RunContext:
    """Configure independent trials for `--deepen`: an unused seed, and no cached responses."""
    if run_context.options.cache in ("on", "only"):
        raise InputError("--deepen needs fresh answers, so --cache and --cache-only do not apply.")
    used_seeds = {source.seed for source in baseline.sources if source.seed is not None}
    suite = (
        replace(run_context.suite, seed=max(used_seeds) + 1)
        if run_context.suite.seed in used_seeds
        else run_context.suite
    )
    run_context = replace(run_context, suite=suite)
    check_same_system(baseline, build_snapshot(create_run(run_context)), suite.path.parent)
    return run_context
