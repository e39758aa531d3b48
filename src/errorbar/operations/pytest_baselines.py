"""Apply a recording of the pytest plugin to its baseline."""

from pathlib import Path

from msgspec.structs import replace

from errorbar.analysis import build_snapshot, detect_system_change, pool_snapshots, select_current_cases
from errorbar.analysis.pairing import pair_cases
from errorbar.analysis.pooling import filter_cases, get_case_ids
from errorbar.analysis.replacement import UnacceptedChangeError, compare_baselines
from errorbar.operations.baseline_selection import validate_baseline
from errorbar.operations.baseline_writing import (
    check_same_system,
    reject_regressed_system,
    replace_baseline,
    write_recorded_cases,
)
from errorbar.operations.sources import open_baseline
from errorbar.records.report import BaselineSummary
from errorbar.records.run import Run
from errorbar.records.snapshot import CaseOutcomes, Snapshot, VariantOutcomes
from errorbar.store import StateDirectory


def find_unrecorded_tests(file: Path, fingerprints: dict[str, str | None]) -> set[str]:
    """Return the test ids in `fingerprints` that the baseline in `file` lacks, or has in another version."""
    pairing = pair_cases(open_baseline(file).variants[0], _build_outline("", fingerprints))
    return fingerprints.keys() - {head.id for _, head in pairing.shared}


def validate_partial_recording(run: Run, file: Path) -> None:
    """Raise `InputError` if the new `run` cannot update or deepen the baseline in `file`."""
    old, current = open_baseline(file), build_snapshot(run)
    validate_baseline(old, run.header.suite, run.header.gate)
    assert run.header.options.recording is not None
    if run.header.options.recording.mode == "deepen":
        check_same_system(old, current, file.parent)
    elif run.header.options.recording.mode == "update" and get_case_ids(current):
        reject_regressed_system(old, current, StateDirectory(file.parent))


def write_pytest_recording(
    run: Run, file: Path, state_directory: StateDirectory, *, accept: bool
) -> BaselineSummary:
    """Write the baseline that `run` recorded. Raise `UnacceptedChangeError` for a drop, unless `accept`."""
    header, recorded = run.header, build_snapshot(run)
    assert header.options.recording is not None
    mode, alpha = header.options.recording.mode, header.gate.alpha
    allow_fewer_trials = header.options.repeat is None
    if mode == "replace":
        return replace_baseline(
            recorded, file, alpha, state_directory, accept=accept, allow_fewer_trials=allow_fewer_trials
        )
    old = open_baseline(file)
    if mode == "accept":
        return write_recorded_cases(old, recorded, file, alpha, state_directory, accept=True)
    retained = _select_retained_tests(old, run, get_case_ids(recorded))
    if mode == "update" and get_case_ids(recorded):
        return write_recorded_cases(
            retained,
            recorded,
            file,
            alpha,
            state_directory,
            accept=accept,
            allow_fewer_trials=allow_fewer_trials,
        )
    if mode == "deepen":
        check_same_system(old, recorded, state_directory.root.parent)
        retained = pool_snapshots(retained, recorded)
        if not accept and (evidence := detect_system_change(old, recorded)):
            raise UnacceptedChangeError(
                f"{evidence} The code is the baseline's, so the provider has drifted or "
                "something outside git has changed.",
                compare_baselines(old, retained, alpha),
            )
    return replace_baseline(retained, file, alpha, state_directory, accept=accept, is_update=mode == "update")


def _select_retained_tests(old: Snapshot, run: Run, recorded_ids: set[str]) -> Snapshot:
    """Return `old` without the tests that were deleted, or edited and recorded again."""
    (variant,) = old.variants
    outline = _build_outline(variant.name, {case.id: case.fingerprint for case in run.cases})
    (shared,) = select_current_cases(old, replace(old, variants=(outline,)))[0].variants
    pairing = pair_cases(variant, outline)
    skipped_ids = {base.id for base, head in pairing.edited if head.id not in recorded_ids}
    (others,) = filter_cases(old, skipped_ids.union(pairing.removed if run.header.filtered else ())).variants
    return replace(old, variants=(replace(shared, cases=shared.cases + others.cases),))


def _build_outline(name: str, fingerprints: dict[str, str | None]) -> VariantOutcomes:
    cases = (CaseOutcomes(id=test, fingerprint=digest, marks="") for test, digest in fingerprints.items())
    return VariantOutcomes(name=name, config={}, cases=tuple(cases))
