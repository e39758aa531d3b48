"""Convert a run to a snapshot of the outcomes that a comparison needs, and a snapshot back to a run."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from errorbar.analysis.usage import compute_cost_per_trial, compute_tokens_per_trial
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Outcome
from errorbar.records.metrics import build_columns, extract_metrics
from errorbar.records.run import RUN_FORMAT, RUN_FORMAT_V1, CaseInfo, Run, RunHeader, TrialResult, VariantInfo
from errorbar.records.snapshot import (
    FAILED,
    PASSED,
    UNGRADED,
    CaseOutcomes,
    Snapshot,
    SourceRun,
    VariantOutcomes,
)

_TrialPredicate = Callable[[str, TrialResult], bool]

_CODE_BY_OUTCOME: dict[Outcome, str] = {"pass": PASSED, "fail": FAILED, "error": UNGRADED}
_OUTCOME_BY_CODE = {mark: outcome for outcome, mark in _CODE_BY_OUTCOME.items()}


def _is_original_answer(variant: str, result: TrialResult) -> bool:
    """Return whether `result` is not a regrade, which carries no new information about the system."""
    return not result.regrade


def build_snapshot(
    run: Run, label: str | None = None, include_trial: _TrialPredicate = _is_original_answer
) -> Snapshot:
    """Build the snapshot of `run`. `include_trial(variant_name, result)` selects the trials to keep."""
    header = run.header
    variants = tuple(_build_variant_outcomes(run, variant, include_trial) for variant in header.variants)
    source = SourceRun(
        run=header.id,
        started=header.started,
        seed=header.seed,
        origin=header.origin,
        holdout_spent=header.holdout_spent,
        format_version=1 if header.format == RUN_FORMAT_V1 else 2,
        system=_compute_system_digest(variants),
        replayed=any(
            result.is_repeated or result.judge_replays
            for name in run.trials
            for result in run.count_results(name)
        ),
    )
    return Snapshot(
        suite=header.suite,
        label=label or (run.path or header.id if header.imported else f"run {header.id}"),
        sources=(source,),
        variants=variants,
        tool=header.tool,
        filtered=header.filtered,
        incomplete=header.imported.incomplete if header.imported else None,
    )


def _compute_system_digest(variants: Sequence[VariantOutcomes]) -> str:
    return compute_digest(encode_canonical_json({variant.name: variant.config for variant in variants}))


def _build_variant_outcomes(
    run: Run, variant: VariantInfo, include_trial: _TrialPredicate
) -> VariantOutcomes:
    header, results = run.header, run.count_results(variant.name)
    scored = header.scored or any(result.has_partial_score for result in results)
    ignored = frozenset(result for result in results if not include_trial(variant.name, result))
    rows = zip(run.cases, run.trials[variant.name], run.planned_trials[variant.name], strict=True)
    cases = [
        replace(
            _build_case_outcomes(tuple(trials), planned_count, scored, ignored),
            id=case.id,
            fingerprint=case.fingerprint,
            tags=case.tags,
            cluster=case.cluster,
            split=case.split,
            template_fingerprint=case.template_fingerprint,
            var_digests=case.var_digests,
        )
        for case, trials, planned_count in rows
        if planned_count
    ]
    # If the run has a seed, each trial's seed is derived from it.
    seeds = {result.seed for result in results} if header.seed is None else {header.seed}
    return VariantOutcomes(
        name=variant.name,
        config=variant.config | header.shared_config,
        cases=tuple(cases),
        imported=header.imported is not None,
        only_scores=header.scored,
        unordered=bool(header.imported and header.imported.unordered),
        harness=_collect_harness_settings(
            header, variant, sorted({result.model for result in results if result.model})
        ),
        seeds=tuple(sorted(seed for seed in seeds if seed is not None)),
        tokens_per_trial=compute_tokens_per_trial(results),
        cost_usd_per_trial=compute_cost_per_trial(results),
    )


def _collect_harness_settings(header: RunHeader, variant: VariantInfo, models: list[str]) -> dict[str, Any]:
    version = header.imported.version if header.imported else header.errorbar
    limits = [
        limit
        for limit in (header.concurrency, variant.harness.get("concurrency"))
        if isinstance(limit, int) and limit
    ]
    harness = dict(variant.harness)
    resources = [f"{name} {harness.pop(name):g}" for name in ("cpus", "memory_mb") if harness.get(name)]
    settings = harness | {
        "resource_ceiling": ", ".join(resources) or harness.get("resource_ceiling"),
        "concurrency": min(limits, default=None),
        "tool": f"{header.tool} {version}" if version else None,
        "served_model": ", ".join(models) or None,
    }
    return {name: value for name, value in settings.items() if value is not None}


@lru_cache(maxsize=4096)
def _build_case_outcomes(
    trials: tuple[TrialResult | None, ...], planned_trials: int, scored: bool, ignored: frozenset[TrialResult]
) -> CaseOutcomes:
    planned_results = [trial for trial in trials[:planned_trials] if trial not in ignored] + [None] * (
        planned_trials - len(trials)
    )
    scores = (
        [
            trial.get_value("score") if trial and trial.outcome != "error" else None
            for trial in planned_results
        ]
        if scored
        else None
    )
    return CaseOutcomes(
        id="",
        marks="".join([_CODE_BY_OUTCOME[trial.outcome] if trial else UNGRADED for trial in planned_results]),
        reruns="".join([_CODE_BY_OUTCOME[trial.outcome] for trial in trials[planned_trials:] if trial]),
        scores=None if scores is None else tuple(scores),
        metrics=build_columns([extract_metrics(trial) if trial else {} for trial in planned_results]),
        outputs=tuple(sorted({trial.digest for trial in planned_results if trial and trial.digest})),
        recovered=sum(trial.recovered for trial in planned_results if trial),
        recovered_reruns=sum(trial.recovered for trial in trials[planned_trials:] if trial),
        read_vars=merge_read_vars(
            [trial.read_vars for trial in planned_results if trial and trial.outcome != "error"]
        ),
    )


def merge_read_vars(read_vars: Sequence[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """Return the sorted union, or `None` if the sequence is empty or any item is unknown."""
    if not read_vars or None in read_vars:
        return None
    return tuple(sorted({name for names in read_vars for name in names or ()}))


def reconstruct_run(snapshot: Snapshot) -> Run:
    """Build a run with the outcomes of `snapshot`, for reporting on a baseline."""
    cases = {
        case.id: CaseInfo(id=case.id, fingerprint=case.fingerprint)
        for variant in snapshot.variants
        for case in variant.cases
    }
    source = snapshot.sources[0]
    header = RunHeader(
        format=RUN_FORMAT_V1 if snapshot.has_v1_source else RUN_FORMAT,
        id=source.run,
        suite=snapshot.suite,
        started=source.started,
        variants=tuple(
            VariantInfo(name=variant.name, config=variant.config) for variant in snapshot.variants
        ),
        cases=len(cases),
        seed=source.seed,
        origin=source.origin,
        holdout_spent=any(source.holdout_spent for source in snapshot.sources),
    )
    run = Run(header, cases.values())
    for variant in snapshot.variants:
        trials = run.trials[variant.name]
        for case in variant.cases:
            trials[run.case_indices[case.id]] = [
                TrialResult(outcome=_OUTCOME_BY_CODE[code], score=score)
                for code, score in zip(case.marks, case.get_trial_values("score"), strict=True)
            ]
        run.planned_trials[variant.name] = tuple(map(len, trials))
    return run


def compute_ungraded_fraction(variant: VariantOutcomes) -> float:
    return sum(case.ungraded for case in variant.cases) / max(
        1, sum(len(case.marks) for case in variant.cases)
    )
