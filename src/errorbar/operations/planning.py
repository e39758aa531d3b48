"""Forecast a suite's statistical power and cost without calling any provider."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from errorbar.analysis import GateForecaster
from errorbar.errors import InputError
from errorbar.operations.preparation import prepare_run
from errorbar.operations.recording_run import DEFAULT_BASELINE_REPEAT
from errorbar.operations.sources import BASELINE, StrPath, open_snapshot
from errorbar.records.forecast import Forecast
from errorbar.records.git_base import parse_git_ref
from errorbar.records.settings import GateSettings, RunOptions
from errorbar.records.snapshot import Snapshot
from errorbar.store import StateDirectory, get_baseline_path, is_baseline_file, is_run_file
from errorbar.suite import (
    Case,
    find_suite,
    has_suite,
    load_cases,
    load_suite,
    read_suite_name,
    read_suite_settings,
)
lazy from errorbar.operations.git_planning import forecast_git_run

# Fewer replicates for a larger suite, so that planning takes seconds.
_MAX_SIMULATED_CASES = 200_000
_MAX_CASES = 100_000


def forecast_suite(
    suite: StrPath | None = None,
    options: RunOptions | None = None,
    *,
    rate: float | None = None,
    cases: int | None = None,
    replicates: int | None = None,
    document: dict[str, Any] | None = None,
) -> Forecast:
    """Forecast power and cost from `options.against`, the suite's baseline or its latest run.

    With `rate`, forecast from that assumed pass rate and the case count `cases` instead.
    """
    options = options or RunOptions()
    reference = options.against
    if parse_git_ref(reference) is not None:
        if cases is not None:
            raise InputError(f"--cases cannot be used with --against {reference}, which plans for the suite.")
        suite_path = Path(suite) if suite and document else find_suite(suite)
        return forecast_git_run(prepare_run(suite_path, options, document=document), rate, replicates)
    if suite is not None and (is_run_file(Path(suite)) or is_baseline_file(Path(suite))):
        suite, reference = None, str(suite)
    path = find_suite(suite) if suite or has_suite(Path()) else None
    loaded_suite = load_suite(path, RunOptions(), None, document) if path and document else None
    settings = loaded_suite or (read_suite_settings(path) if path else None)
    gate = options.override_gate(settings.gate if settings else GateSettings())
    repeat = options.repeat or (settings.repeat if settings else None)
    target_delta = options.target_delta or (settings.target_delta if settings else 0.05)

    def create_forecaster(case_count: int, variant_count: int) -> tuple[GateForecaster, int]:
        replicate_count = replicates or max(
            20, min(400, _MAX_SIMULATED_CASES // (case_count * variant_count))
        )
        return GateForecaster(gate, repeat, target_delta, replicate_count, variant_count), replicate_count

    if rate is not None:
        if reference is not None or (cases is None and path is None):
            raise InputError("--rate needs --cases or a suite, and no --against.")
        case_count = cases or len((loaded_suite or load_suite(path or Path(), RunOptions())).cases)
        if case_count > _MAX_CASES:
            raise InputError(f"planning takes at most {_MAX_CASES:,} cases.")
        simulator, replicate_count = create_forecaster(case_count, 1)
        return Forecast(
            source="an assumed rate",
            replicates=replicate_count,
            variants=[simulator.forecast_from_rate("suite", rate, case_count, DEFAULT_BASELINE_REPEAT)],
        )
    if cases is not None:
        raise InputError("--cases needs --rate.")

    outcomes = open_snapshot(reference or _select_forecast_source(path, document), path)
    simulator, replicate_count = create_forecaster(len(outcomes.variants[0].cases), len(outcomes.variants))
    baseline_repeat = None if outcomes.label == BASELINE else DEFAULT_BASELINE_REPEAT
    if path and outcomes.label == BASELINE:
        outcomes = _add_tags(outcomes, loaded_suite.cases if loaded_suite else load_cases(path))
    variants = [simulator.forecast_from_outcomes(variant, baseline_repeat) for variant in outcomes.variants]
    return Forecast(source=outcomes.title, replicates=replicate_count, variants=variants)


def _add_tags(baseline: Snapshot, cases: Sequence[Case]) -> Snapshot:
    """Return `baseline` with the tags of `cases`. Its file has none, and their tests take a share of α."""
    tags = {case.id: case.tags for case in cases}
    variants = (
        replace(variant, cases=tuple(replace(case, tags=tags.get(case.id, ())) for case in variant.cases))
        for variant in baseline.variants
    )
    return replace(baseline, variants=tuple(variants))


def _select_forecast_source(suite: Path | None, document: dict[str, Any] | None) -> str:
    if suite and get_baseline_path(suite).exists():
        return BASELINE
    for path, _, _ in (
        StateDirectory(suite.parent).iter_runs(read_suite_name(suite, document)) if suite else ()
    ):
        return str(path)
    raise InputError(
        "there is no baseline or run to plan from. Pass --rate 0.8 and --cases 100, or run the suite."
    )
