"""Summarize one variant of a run, including its minimum detectable change."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil

import numpy as np
from msgspec.structs import replace

from errorbar import stats
from errorbar.analysis import usage
from errorbar.analysis.estimates import (
    CaseAggregate,
    RateEstimator,
    aggregate_cases,
    estimate_macro_f1,
    to_estimate,
)
from errorbar.analysis.formatting import format_count, format_points
from errorbar.records.estimates import Estimate
from errorbar.records.gate_decision import Measure
from errorbar.records.report import DetectableEffect, GroupSummary, PrecisionSummary, VariantReport
from errorbar.records.run import TRACES_TOOL, Run, VariantInfo
from errorbar.records.settings import IntervalName
lazy from errorbar.analysis.judges.stability import measure_judge_stability


def build_variant_report(
    run: Run, variant: VariantInfo, target_delta: float, interval: IntervalName = "auto"
) -> VariantReport:
    imported = run.header.imported
    measure: Measure = "score" if run.header.scored else "pass rate"
    rows, results = aggregate_cases(run, variant.name), run.count_results(variant.name)
    cases = [row.report for row in rows]
    rates = RateEstimator(rows, measure)
    overall = _summarize_group(rows, rates.estimate_mean(interval))
    score = overall.pass_rate if measure == "score" else RateEstimator(rows, "score").estimate_mean()
    at_k, hat_k = rates.estimate_pass_k()
    by_tag = defaultdict(list)
    for row in rows:
        for tag in row.info.tags:
            by_tag[tag].append(row)
    provider = usage.sum_provider_usage(results)
    regraded = any(result.regrade for result in results)
    precision = estimate_precision(
        rates.compute_within_case_variance(), rates.graded.tolist(), target_delta, regraded
    )
    return VariantReport(
        name=variant.name,
        cases=len(cases),
        trials=overall.passed + overall.failed + overall.errored,
        passed=overall.passed,
        failed=overall.failed,
        errored=overall.errored,
        missing=sum(case.missing for case in cases),
        reruns=sum(case.reruns for case in cases),
        replayed=provider.replayed,
        truncated=sum(frequency for result, frequency in results.items() if result.stop == "length"),
        refused=sum(frequency for result, frequency in results.items() if result.stop == "refusal"),
        failed_attempts=sum(result.failed_attempts * frequency for result, frequency in results.items()),
        retried_errors=sum(result.retried_errors * frequency for result, frequency in results.items()),
        pass_rate=overall.pass_rate,
        pass_rate_bounds=rates.compute_bounds(),
        standard_error=rates.compute_standard_error(),
        on_new_clusters=rates.estimate_clustered_mean(),
        score=score,
        score_on_scale=_rescale_estimate(score, imported.scale)
        if imported and imported.scale != (0, 1)
        else None,
        macro_f1=estimate_macro_f1(rows) if any(result.labels for result in results) else None,
        confusion=_build_confusion_matrix(rows) if any(result.labels for result in results) else {},
        stated=imported.stated.get(variant.name) if imported else None,
        pass_at_k={} if variant.config.get("side_effects") else at_k,
        pass_hat_k=hat_k,
        by_repeat=None if imported and imported.unordered else rates.summarize_repeats(),
        noise=rates.decompose_variance(),
        unstable=[case.id for case in cases if case.unstable],
        by_tag={
            tag: _summarize_group(tagged, RateEstimator(tagged, measure).estimate_mean())
            for tag, tagged in sorted(by_tag.items())
        },
        by_check=_summarize_by_check(rows) if any(result.checks for result in results) else {},
        # A production request cannot be repeated.
        precision=replace(precision, summary="") if run.header.tool == TRACES_TOOL else precision,
        judge_stability=measure_judge_stability(run, variant.name) if regraded else None,
        provider=provider,
        judge=usage.sum_judge_usage(results),
        tokens_per_trial=usage.compute_tokens_per_trial(results),
        cost_usd_per_trial=usage.compute_cost_per_trial(results),
        latency=usage.summarize_latency(results),
        models=sorted({result.model for result in results if result.model}),
        config=variant.config,
        per_case=cases,
    )


def _summarize_group(rows: Sequence[CaseAggregate], rate: Estimate) -> GroupSummary:
    return GroupSummary(
        cases=len(rows),
        passed=sum(row.report.passed for row in rows),
        failed=sum(row.report.failed for row in rows),
        errored=sum(row.report.errored for row in rows),
        pass_rate=rate,
    )


def _build_confusion_matrix(rows: Sequence[CaseAggregate]) -> dict[str, dict[str, int]]:
    pairs = Counter(
        result.labels
        for row in rows
        for result in row.totals.results
        if result.labels and result.outcome != "error"
    )
    table: dict[str, dict[str, int]] = {}
    for (expected, predicted), trials in sorted(pairs.items()):
        table.setdefault(expected, {})[predicted] = trials
    return table


def _rescale_estimate(score: Estimate, scale: tuple[float, float]) -> Estimate:
    worst, best = scale
    low, high = sorted(worst + (best - worst) * bound for bound in (score.low, score.high))
    return Estimate(
        None if score.estimate is None else worst + (best - worst) * score.estimate, low, high, score.method
    )


def _summarize_by_check(rows: Sequence[CaseAggregate]) -> dict[str, GroupSummary]:
    # By check, a flat table with these four counts for each case that has it.
    counts: dict[str, list[int]] = defaultdict(list)
    column = {"pass": -4, "fail": -3, "error": -2, "skipped": -1}
    latest: dict[str, CaseAggregate] = {}
    for row in rows:
        for trial in row.totals.results:
            for check in trial.checks:
                check_counts = counts[check.name]
                if latest.get(check.name) is not row:
                    latest[check.name] = row
                    check_counts += (0, 0, 0, 0)
                check_counts[column[check.outcome]] += 1
    groups = {}
    for name, flat in counts.items():
        table = np.array(flat).reshape(-1, 4)
        passed, failed, errored, skipped = table.sum(axis=0).tolist()
        rate = to_estimate(stats.pass_rate(table[:, 0], table[:, 0] + table[:, 1]))
        groups[name] = GroupSummary(
            cases=len(table), passed=passed, failed=failed, errored=errored, skipped=skipped, pass_rate=rate
        )
    return groups


_ADVISED_POWER = 0.8


def estimate_precision(
    variance: float | None, trials: Sequence[int], target: float, regraded: bool
) -> PrecisionSummary:
    """Estimate the minimum detectable change, and the repeats needed to detect `target`.

    `trials` is each case's graded trial count. If `regraded`, `variance` comes from the checks alone.
    """
    if variance is None:
        summary = "No case was graded twice, so run-to-run noise is unknown. --repeat 5 would measure it."
        return PrecisionSummary(
            within_case_variance=None,
            target_delta=target,
            summary=summary,
            case=DetectableEffect(),
            run=DetectableEffect(),
        )
    cases = sum(map(bool, trials))
    repeats = sum(trials) // cases
    case, run = (
        _compute_detectable_effect(variance, repeats, 1, target),
        _compute_detectable_effect(variance, sum(trials), cases, target),
    )
    advised = run.advised_repeats or 0
    size = format_points(run.resolution or 0)
    scope = "Counting only the checks' noise, a" if regraded else "A"
    summary = f"{scope} change of less than about {size} points between two such runs is within noise."
    if advised <= repeats:
        summary += f" There are enough repeats to detect a {target * 100:.3g}-point change."
    else:
        summary += (
            f" To detect a {target * 100:.3g}-point change {_ADVISED_POWER:.0%} of the time, "
            f"use {format_count(advised, 'repeat')}."
        )
    return PrecisionSummary(
        within_case_variance=variance, target_delta=target, summary=summary, case=case, run=run
    )


def _compute_detectable_effect(variance: float, trials: int, cases: int, target: float) -> DetectableEffect:
    resolution = stats.resolution(variance, trials)
    return DetectableEffect(
        resolution=resolution,
        target_resolvable=resolution <= target,
        required_repeats=ceil(stats.repeats_needed(variance, target) / cases),
        advised_repeats=ceil(stats.repeats_needed(variance, target, power=_ADVISED_POWER) / cases),
    )
