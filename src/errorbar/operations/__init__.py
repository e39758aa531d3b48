"""The orchestration layer, with one function per command. This is not the public API."""

lazy from errorbar.engine import RunMonitor
lazy from errorbar.operations.accepting import accept_cases, accept_metrics
lazy from errorbar.operations.baseline_recording import record_baseline
lazy from errorbar.operations.baselines import clear_baseline, set_baseline, show_baseline
lazy from errorbar.operations.comparison import confirm_comparison, diff_results
lazy from errorbar.operations.holdout import freeze_splits, show_splits
lazy from errorbar.operations.judges import (
    calibrate_judge,
    export_for_labeling,
    run_stability_measurement,
    sample_for_labeling,
)
lazy from errorbar.operations.maintenance import (
    clear_cache,
    get_cache_stats,
    import_suite,
    prune_cache,
)
lazy from errorbar.operations.planning import forecast_suite
lazy from errorbar.operations.preparation import check_options
lazy from errorbar.operations.query import list_runs, rank_results, report_results, show_case
lazy from errorbar.operations.running import run_suite, validate_suite
lazy from errorbar.operations.scaffolding import scaffold_suite
lazy from errorbar.suite import build_suite_schema

__all__ = [
    "RunMonitor",
    "accept_cases",
    "accept_metrics",
    "build_suite_schema",
    "calibrate_judge",
    "check_options",
    "clear_baseline",
    "clear_cache",
    "confirm_comparison",
    "diff_results",
    "export_for_labeling",
    "forecast_suite",
    "freeze_splits",
    "get_cache_stats",
    "import_suite",
    "list_runs",
    "prune_cache",
    "rank_results",
    "record_baseline",
    "report_results",
    "run_stability_measurement",
    "run_suite",
    "sample_for_labeling",
    "scaffold_suite",
    "set_baseline",
    "show_baseline",
    "show_case",
    "show_splits",
    "validate_suite",
]
