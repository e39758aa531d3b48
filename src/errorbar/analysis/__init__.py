"""Pure functions that compute a run's report and verdict, with no I/O."""

lazy from errorbar.analysis.forecast import GateForecaster
lazy from errorbar.analysis.merging import merge_as_repeats, merge_as_variants
lazy from errorbar.analysis.pairing import diff_settings
lazy from errorbar.analysis.pooling import (
    check_poolable,
    detect_system_change,
    find_cases_failing_since_edit,
    pool_snapshots,
    select_current_cases,
)
lazy from errorbar.analysis.provenance import ReplicationStatus, find_rerun_dependence, summarize_replications
lazy from errorbar.analysis.ranking import MAX_RANKED_SYSTEMS
lazy from errorbar.analysis.report import build_report, summarize_baseline
lazy from errorbar.analysis.sampling import SamplingPlan, create_sampling_plan, record_gate_decisions
lazy from errorbar.analysis.snapshots import build_snapshot, compute_ungraded_fraction, reconstruct_run
lazy from errorbar.analysis.thresholds import check_threshold_is_reachable

__all__ = [
    "MAX_RANKED_SYSTEMS",
    "GateForecaster",
    "ReplicationStatus",
    "SamplingPlan",
    "build_report",
    "build_snapshot",
    "check_poolable",
    "check_threshold_is_reachable",
    "compute_ungraded_fraction",
    "create_sampling_plan",
    "detect_system_change",
    "diff_settings",
    "find_cases_failing_since_edit",
    "find_rerun_dependence",
    "merge_as_repeats",
    "merge_as_variants",
    "pool_snapshots",
    "reconstruct_run",
    "record_gate_decisions",
    "select_current_cases",
    "summarize_baseline",
    "summarize_replications",
]
