"""Detect a system that repeats one answer within a run, and test it with one observation per case.

An application with its own cache samples each answer once per run. Its repeats never differ, although its
answers differ between runs, so counting them as independent trials would cause false positives.
"""

from collections.abc import Sequence
from statistics import fmean, median

from errorbar import stats
from errorbar.analysis.formatting import format_count
from errorbar.analysis.gate_findings import Finding
from errorbar.analysis.pairing import VariantPairing
from errorbar.records.gate_decision import Measure
from errorbar.records.run import Run, TrialResult
from errorbar.records.snapshot import PASSED
from errorbar.stats.validation import ROUNDING_TOLERANCE

_MIN_FIRST_LATENCY_MS = 20
_MIN_SPEEDUP = 20
_MIN_CONSTANT_TRIALS = 4

_ADVICE = "If the system caches its answers, disable that cache for evals{step}. If it is deterministic"


type _CaseValues = list[tuple[list[float], list[float]]]


def find_dependent_repeats(run: Run, pairing: VariantPairing) -> tuple[str, _CaseValues] | None:
    """Return the evidence that repeats are not independent, and each case's base and head values."""
    trials = run.trials[pairing.head.name]
    head_trials = [
        [trial for trial in trials[run.case_indices[head.id]] if trial and _is_observation(trial)]
        for _, head in pairing.shared
    ]
    if not any(len(results) > 1 for results in head_trials):
        return None
    measure = pairing.measures[-1]
    samples = [
        (base.get_values(measure), [trial.get_value(measure) for trial in results])
        for (base, _), results in zip(pairing.shared, head_trials, strict=True)
        if base.graded and results
    ]
    concurrency = run.header.concurrency or 1
    if run.base and run.compared_git_base:
        base_trials = [
            [trial for trial in run.base.trials[pairing.base.name][index] if trial and _is_observation(trial)]
            for index in (run.case_indices[head.id] for _, head in pairing.shared)
        ]
        fingerprints = run.compared_git_base.fingerprints
        is_same_system = fingerprints[pairing.base.name] == fingerprints[pairing.head.name]
        # A change can fix some cases and break others, so improvements show a cache only without a change.
        evidence = (
            (_find_unexplained_improvements(samples, head_trials, measure) if is_same_system else None)
            or _find_cache_hits(head_trials, concurrency)
            or _find_cache_hits(base_trials, concurrency)
            or _describe_variation_from_history(run, pairing, base_trials, head_trials)
        )
    else:
        evidence = (
            _find_unexplained_improvements(samples, head_trials, measure)
            or _find_cache_hits(head_trials, concurrency)
            or _describe_between_run_variation(pairing, samples)
        )
    return None if evidence is None else (evidence, samples)


def correct_for_dependent_repeats(
    finding: Finding, run: Run, pairing: VariantPairing, alpha: float
) -> Finding:
    """Return `finding`, or a weaker one if the repeats of a case are not independent."""
    if finding.verdict == "error" or (dependence := find_dependent_repeats(run, pairing)) is None:
        return finding
    evidence, samples = dependence
    cause = f"Repeats within a run do not differ, {evidence}, so they are not independent evidence"
    if finding.verdict == "pass":
        return Finding("pass", f"No significant drop. {cause}. A small drop could go undetected.")
    changes = [fmean(head) - fmean(base) for base, head in samples]
    worse, better = (
        sum(change < -ROUNDING_TOLERANCE for change in changes),
        sum(change > ROUNDING_TOLERANCE for change in changes),
    )
    if worse > better and stats.mcnemar(worse, better).p_value <= alpha:
        return finding
    summary = (
        f"{cause}: the system may have its own cache. With one trial per case, {worse:,} got worse and "
        f"{better:,} got better, which may be noise."
    )
    advice = _ADVICE.format(step="" if run.base else " and record the baseline again")
    return Finding("inconclusive", summary, advice, ("run", "--strict"))


def _is_observation(trial: TrialResult) -> bool:
    return trial.outcome != "error" and not trial.regrade


def _find_unexplained_improvements(
    samples: Sequence[tuple[list[float], list[float]]],
    head_trials: Sequence[list[TrialResult]],
    measure: Measure,
) -> str | None:
    """Describe the cases that improved between runs, if they outnumber those that vary within a run.

    A regression cannot improve a case, and independent trials vary within a run far more often than between
    runs.
    """
    constant = [(base[0], head[0]) for base, head in samples if len(set(base)) == len(set(head)) == 1]
    improved_count = sum(head > base + ROUNDING_TOLERANCE for base, head in constant)
    if not improved_count:
        return None
    varying_count = len(samples) - len(constant)
    if any(len({trial.digest for trial in results}) > 1 for results in head_trials):
        # Outputs that differ are weaker evidence of a cache, though a timestamp would explain them.
        varying_count += 1
    elif any(
        len({trial.get_value(measure) for trial in results if trial.digest}) > 1 for results in head_trials
    ):
        # Equal outputs got different grades, so the variation is the judge's.
        varying_count = 0
    if improved_count <= varying_count:
        return None
    return f"yet {format_count(improved_count, 'case')} improved between runs"


def get_failing_ids(pairing: VariantPairing) -> tuple[str, ...]:
    """Return the base ids of the shared cases that failed in the head and never passed."""
    return tuple(
        base.id for base, head in pairing.shared if head.failed and PASSED not in head.marks + head.reruns
    )


def _describe_between_run_variation(
    pairing: VariantPairing, samples: Sequence[tuple[list[float], list[float]]]
) -> str | None:
    """Describe an earlier run of the same code that failed other cases, if no case varies within a run."""
    if not pairing.base.earlier_failures or any(len(set(side)) > 1 for sample in samples for side in sample):
        return None
    failing = set(get_failing_ids(pairing))
    passing = {base.id for base, head in pairing.shared if head.passed}
    failing_in_base = {base.id for base, _ in pairing.shared if not base.passed}
    for earlier in pairing.base.earlier_failures:
        # A break that only grows or shrinks between two runs shows no noise.
        newly_failing = failing.difference(earlier)
        if newly_failing & failing_in_base or (newly_failing and passing.intersection(earlier)):
            return "yet other cases failed in an earlier run of the same code"
    return None


def _describe_variation_from_history(
    run: Run,
    pairing: VariantPairing,
    base_trials: Sequence[list[TrialResult]],
    head_trials: Sequence[list[TrialResult]],
) -> str | None:
    """Describe a base that is above its history in one case and below it in another, yet never varies.

    An outage or a provider's drift would move the cases in one direction.
    """
    history, measure = run.history.variants.get(pairing.head.name), pairing.measures[-1]
    if history is None or any(
        len({trial.get_value(measure) for trial in results}) > 1 for results in (*base_trials, *head_trials)
    ):
        return None
    changes = []
    for (_, case), results in zip(pairing.shared, base_trials, strict=True):
        totals = history.base[run.case_indices[case.id]]
        # A single trial of an independent system differs from its history too.
        if len(results) >= _MIN_CONSTANT_TRIALS and totals.trial_count:
            history_sum = totals.score_sum if measure == "score" else totals.pass_count
            changes.append(results[0].get_value(measure) - history_sum / totals.trial_count)
    if min(changes, default=0) < -ROUNDING_TOLERANCE and max(changes) > ROUNDING_TOLERANCE:
        return "yet the base's results differ from those of its earlier runs"
    return None


def _find_cache_hits(trials_by_case: Sequence[list[TrialResult]], concurrency: int) -> str | None:
    """Describe identical repeats that call no model, or that are much faster than first trials."""
    live = [
        [trial for trial in results if not (trial.replay and trial.replay.calls)]
        for results in trials_by_case
    ]
    repeated = [results for results in live if len(results) > 1]
    if repeated and all(
        results[0].model_calls and not results[-1].model_calls and results[0].digest == results[-1].digest
        for results in repeated
    ):
        return "and call no model where a first trial does"
    return _find_cache_latency(live, concurrency)


def _find_cache_latency(head_trials: Sequence[list[TrialResult]], concurrency: int) -> str | None:
    """Describe the latency of identical repeats, if they are much faster than first trials."""
    timed = [[trial for trial in results if trial.latency_ms is not None] for results in head_trials]
    repeated = [results for results in timed if len(results) > 1]
    if not repeated or any(len({trial.digest for trial in results}) > 1 for results in repeated):
        return None
    # The first `concurrency` trials can all wait for one warm-up, and a broken case may always fail fast.
    after_warm_up = [results for results in timed[concurrency:] if results] or timed
    first_ms = min(
        median(results[0].latency_ms or 0 for results in group if results)
        for group in (after_warm_up, repeated)
    )
    repeat_ms = median(trial.latency_ms or 0 for results in repeated for trial in results[1:])
    # First trials run concurrently, and can queue behind each other at the server.
    if first_ms < max(_MIN_FIRST_LATENCY_MS, repeat_ms * max(_MIN_SPEEDUP, 2 * concurrency)):
        return None
    return f"and take {repeat_ms:.3g} ms where a first trial takes {first_ms:,.0f} ms"
