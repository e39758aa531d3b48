"""Create and validate the run for the marked tests before the first one starts."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis import create_sampling_plan
from errorbar.errors import InputError
from errorbar.operations.baseline_selection import find_baseline
from errorbar.operations.pytest_baselines import validate_partial_recording
from errorbar.operations.run_lifecycle import attach_baseline, create_header, validate_min_pass_rate
from errorbar.operations.sources import open_baseline
from errorbar.parsing.location import format_path
from errorbar.pytest_plugin.hooks import format_flag
from errorbar.pytest_plugin.settings import PluginSettings
from errorbar.records.git_base import BASE_SUFFIX
from errorbar.records.run import CaseDetail, PlannedTrialsLine, Run, VariantInfo
from errorbar.records.settings import RecordingTarget
from errorbar.records.snapshot import Snapshot
from errorbar.store import check_replaceable, get_baseline_path, read_origin
from errorbar.suite import SecretRegistry

VARIANT_NAME = "tests"
BASE_VARIANT_NAME = VARIANT_NAME + BASE_SUFFIX


def get_session_baseline_path(settings: PluginSettings) -> Path:
    return get_baseline_path(_get_suite_path(settings))


def _get_suite_path(settings: PluginSettings) -> Path:
    return settings.root / f"{settings.suite}.py"


def create_session_run(settings: PluginSettings, collected: dict[str, Any], secrets: SecretRegistry) -> Run:
    options, cases = settings.options, collected["cases"]
    gate, planned_trials = settings.gate, tuple(case["trials"] for case in cases)
    baseline = (
        None
        if options.against is None or settings.git_ref is not None
        else find_baseline(options.against, _get_suite_path(settings), settings.suite, gate, settings.options)
    )
    file, is_partial = get_session_baseline_path(settings), settings.recording not in (None, "replace")
    if settings.recording:
        _validate_recording(settings, collected)
    reference = open_baseline(file) if is_partial else baseline
    header = create_header(
        suite_name=settings.suite,
        variants=(VariantInfo(name=VARIANT_NAME, config={"type": "pytest"}),),
        case_count=len(cases),
        repeat=min(filter(None, planned_trials), default=1),
        sampling=settings.sampling,
        seed=options.seed,
        filtered=bool(_list_unselected_tests(reference, settings, collected))
        if reference
        else collected["has_deselection"] or collected["is_filtered_by_path"],
        gate=gate,
        options=replace(options, recording=RecordingTarget(settings.recording, file.name))
        if settings.recording
        else options,
        origin=read_origin(settings.root),
    )
    details = (
        CaseDetail(
            id=case["id"],
            fingerprint=case["fingerprint"],
            tags=tuple(case["tags"]),
            cluster=case["cluster"],
            vars=secrets.redact_data(case["vars"]),
        )
        for case in cases
    )
    run = Run(header, details)
    run.apply_line(PlannedTrialsLine(variant=VARIANT_NAME, trials=planned_trials))
    validate_min_pass_rate(run)
    if is_partial:
        validate_partial_recording(run, file)
    if baseline:
        attach_baseline(run, baseline, settings.root)
    if settings.git_ref is None:
        create_sampling_plan(run)
    return run


def load_baseline_fingerprints(settings: PluginSettings) -> dict[str, str | None]:
    """Return the fingerprints by test id of the ini file's baseline, or `{}` if the ini file sets none."""
    if settings.options.against is None or "against" in settings.flags or settings.git_ref is not None:
        return {}
    options, gate = settings.options, settings.gate
    return _get_case_fingerprints(
        find_baseline(settings.options.against, _get_suite_path(settings), settings.suite, gate, options)
    )


def _get_case_fingerprints(baseline: Snapshot) -> dict[str, str | None]:
    return {
        case.id: case.fingerprint for variant in baseline.variants for case in variant.cases if case.marks
    }


def validate_no_baseline_test_skipped(settings: PluginSettings, skipped: set[str]) -> None:
    """Raise `InputError` if the existing baseline has a test that is in `skipped`."""
    file = get_session_baseline_path(settings)
    try:
        missing_tests = sorted(skipped.intersection(_get_case_fingerprints(open_baseline(file))))
    except InputError:  # A missing or corrupt baseline has no tests to preserve.
        return
    if missing_tests:
        raise InputError(
            f"No baseline was written: {format_path(file)} has {len(missing_tests):,} tests that were "
            f"skipped or expected to fail, such as {missing_tests[0]}, and they would go ungated. "
            "Run them, or delete the file first."
        )


def _list_unselected_tests(
    baseline: Snapshot, settings: PluginSettings, collected: dict[str, Any]
) -> list[str]:
    """Return the ids of the baseline's tests that were deselected, as opposed to deleted."""
    selected, files = {case["id"] for case in collected["cases"]}, set(collected["files"])
    absent = [case.id for variant in baseline.variants for case in variant.cases if case.id not in selected]
    if collected["has_deselection"]:
        return absent
    uncollected_files = (
        {case.partition("::")[0] for case in absent} - files if collected["is_filtered_by_path"] else set()
    )
    existing_files = {file for file in uncollected_files if (settings.root / file).exists()}
    return [case for case in absent if case.partition("::")[0] in existing_files]


def _validate_recording(settings: PluginSettings, collected: dict[str, Any]) -> None:
    """Raise `InputError` if the baseline cannot be replaced, or has tests that are not selected."""
    file = get_session_baseline_path(settings)
    check_replaceable(file)
    if settings.recording == "accept" and not (
        collected["has_deselection"] or collected["is_filtered_by_path"]
    ):
        raise InputError(f"{format_flag('accept')}: select the tests to accept, by their ids or with -k.")
    if settings.recording != "replace":
        return
    try:
        baseline = open_baseline(file)
    except InputError:  # A missing or corrupt baseline has no tests to preserve.
        return
    if missing_tests := _list_unselected_tests(baseline, settings, collected):
        raise InputError(
            f"{format_path(file)} has {len(missing_tests):,} tests that are not selected, such as "
            f"{missing_tests[0]}, and they would go ungated. Record all of them, or delete the file first."
        )
