"""Gates that need no baseline: error budget, pass rate, required cases and resource sensitivity."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from errorbar import stats
from errorbar.analysis.estimates import reduce_cases, to_estimate
from errorbar.analysis.formatting import (
    format_count,
    format_name_list,
    format_percent,
    format_points,
    format_threshold,
)
from errorbar.analysis.gate_findings import (
    Finding,
    build_partial_run_finding,
    count_passes_and_trials,
    decide_with_error_bounds,
)
from errorbar.analysis.pairing import pair_cases
from errorbar.analysis.snapshots import build_snapshot
from errorbar.errors import InputError
from errorbar.records.gate_decision import ErrorTreatment
from errorbar.records.report import ResourceCheck, VariantReport
from errorbar.records.run import CEILING, FLOOR, Run
from errorbar.records.settings import TrialReducer
from errorbar.records.snapshot import VariantOutcomes

_NO_GATE_ADVICE = (
    "With no gate, any failed trial fails the run. To allow for noise, pass --against or --min-pass-rate."
)


def check_error_budget(variant: VariantReport, budget: float) -> Finding | None:
    ungraded, planned_count = variant.errored + variant.missing, variant.trials + variant.missing
    # Averaged by case, so that the gate's reruns of one erroring case do not exhaust the budget.
    error_fraction = (
        sum(case.errored / case.trials for case in variant.per_case if case.errored) / variant.cases
    )
    if not variant.missing and error_fraction <= budget * (1 + 1e-9):
        return None
    if variant.missing:
        return build_partial_run_finding(
            f"{variant.missing:,} of {format_count(planned_count, 'trial')} never ran"
        )
    ((cause, _),) = Counter(case.error for case in variant.per_case if case.error).most_common(1) or [("", 0)]
    budget_text = f", over the error budget of {format_threshold(budget)}" if budget else ""
    return Finding(
        "error",
        f"{ungraded:,} of {format_count(planned_count, 'trial')} could not be graded{budget_text}: "
        f"{cause:.200}",
        "If some errors are expected, allow them with --error-budget. "
        "Otherwise fix the cause, and run it again",
        ("run",),
    )


def require_no_failure(variant: VariantReport) -> Finding:
    """Fail on any failed trial (the default gate), except in cases with `expect_failure` or `must_pass`."""
    failing = [
        case for case in variant.per_case if case.failed and not case.expect_failure and not case.must_pass
    ]
    failed = sum(case.failed for case in failing)

    def build_finding(error_treatment: ErrorTreatment) -> Finding:
        if failing:
            summary = (
                f"{failed:,} of {format_count(variant.trials, 'trial')} failed, "
                f"in {format_count(len(failing), 'case')}."
            )
            return Finding("fail", summary, _NO_GATE_ADVICE if variant.unstable else None)
        if error_treatment == "as failures":
            return Finding("fail", "")
        if variant.failed:
            return Finding(
                "pass", f"{format_count(variant.failed, 'trial')} failed, only in cases that allow for it."
            )
        return Finding(
            "pass",
            "The one trial passed." if variant.trials == 1 else f"All {variant.trials:,} trials passed.",
        )

    return decide_with_error_bounds(
        build_finding, sum(case.errored for case in variant.per_case if not case.tolerated)
    )


def check_must_pass(variant: VariantReport) -> Finding | None:
    """Return a finding if a case passed fewer trials than its `must_pass`. This applies under every gate."""
    unsatisfied = [case for case in variant.per_case if case.must_pass and not case.tolerated]
    if not unsatisfied:
        return None
    failing = [case for case in unsatisfied if case.failed and not case.errored + case.missing]
    if not failing:
        names = format_name_list([case.id for case in unsatisfied])
        summary = f"{format_count(len(unsatisfied), 'case')} had too few answers for 'must_pass': {names}."
        return Finding("error", summary)
    names = format_name_list([f"{case.id} ({case.passed}/{case.trials})" for case in failing])
    return Finding(
        "fail", f"{format_count(len(failing), 'case')} passed too few trials for 'must_pass': {names}."
    )


def check_min_pass_rate(variant: VariantOutcomes, threshold: float) -> Finding:
    def build_finding(error_treatment: ErrorTreatment) -> Finding:
        cases = [
            count_passes_and_trials(case.passed, case.failed, case.ungraded, error_treatment)
            for case in variant.cases
        ]
        rate = _estimate_pass_rate(cases)
        if variant.only_scores:
            means = reduce_cases(variant.cases, "score", TrialReducer(), error_treatment)
            rate, cases = stats.beta_interval(means[~np.isnan(means)]), []
        if rate.low >= threshold:
            return Finding(
                "pass",
                f"The pass rate is at least {format_percent(rate.low)}, "
                f"which meets the minimum of {format_threshold(threshold)}.",
            )
        if rate.high < threshold:
            return Finding(
                "fail",
                f"The pass rate is at most {format_percent(rate.high)}, "
                f"which is below the minimum of {format_threshold(threshold)}.",
            )
        return Finding(
            "inconclusive",
            f"The pass rate is between {format_percent(rate.low)} and {format_percent(rate.high)} (95% CI), "
            f"so it may be above or below the minimum of {format_threshold(threshold)}.",
            _advise_case_count(cases, threshold) if cases else "Add cases, and run it again",
            ("run",),
        )

    return decide_with_error_bounds(build_finding, sum(case.ungraded for case in variant.cases))


def _estimate_pass_rate(cases: Sequence[tuple[int, int]]) -> stats.Interval:
    return stats.pass_rate([passed for passed, _ in cases], [trials for _, trials in cases])


def _advise_case_count(cases: Sequence[tuple[int, int]], threshold: float) -> str:
    for factor in (1.5, 2, 3, 5, 10, 20, 50):
        size = int(len(cases) * factor) + 1
        if size > 200_000:
            break
        # Extrapolate by repeating the observed cases. Sorting makes a partial repetition a stratified sample.
        ordered = sorted(cases)
        rate = _estimate_pass_rate([ordered[index * len(cases) // size] for index in range(size)])
        if not rate.low < threshold <= rate.high:
            return f"More repeats help little. Grow the suite to about {size:,} cases, and run it again"
    return (
        "The rate is too close to the minimum for more cases to help. "
        "Change the minimum or gate with --against, and run it again"
    )


def check_threshold_is_reachable(threshold: float, trials_by_case: Sequence[int]) -> None:
    """Raise `InputError` if the lower bound would be below `threshold` even with every trial passing."""
    best = stats.pass_rate(trials_by_case, trials_by_case).low
    if best >= threshold:
        return
    needed = stats.cases_needed(threshold, max(trials_by_case))
    advice = (
        f"That takes {needed:,} cases. Add cases, or lower --min-pass-rate."
        if needed
        else "No number of cases can. To fail on any failed trial, set no minimum."
    )
    raise InputError(
        f"{format_count(len(trials_by_case), 'case')} cannot show a pass rate of "
        f"{format_threshold(threshold)}: "
        f"if every trial passed, that would show only {format_percent(best)}. {advice}"
    )


def compare_resource_limits(run: Run, alpha: float) -> list[ResourceCheck]:
    if not run.header.options.floor_and_ceiling:
        return []
    sides = {side.name: side for side in build_snapshot(run).variants}
    floors = [name for name in sides if FLOOR in name and name.replace(FLOOR, CEILING) in sides]
    confidence = 1 - alpha / 2 / max(1, len(floors))
    checks = []
    for name in floors:
        pairs = pair_cases(sides[name.replace(FLOOR, CEILING)], sides[name]).shared
        counts = np.array(
            [(high.ungraded, len(high.marks), low.ungraded, len(low.marks)) for high, low in pairs]
        ).T
        errors = stats.difference_on_these_cases(counts[0], counts[1], counts[2], counts[3], confidence)
        graded = [
            (high.get_values("score"), low.get_values("score"))
            for high, low in pairs
            if high.graded and low.graded
        ]
        scores = (
            stats.score_difference_on_these_cases(
                [high for high, _ in graded], [low for _, low in graded], confidence
            )
            if graded
            else None
        )
        checks.append(
            ResourceCheck(
                variant=name.replace(FLOOR, ""),
                score=to_estimate(scores) if scores else None,
                error_rate=to_estimate(errors),
                agree=all(
                    difference.low <= 0 <= difference.high for difference in (errors, scores) if difference
                ),
            )
        )
    return checks


def generate_resource_findings(checks: list[ResourceCheck]) -> Iterator[tuple[str, Finding]]:
    for check in checks:
        differences = {"score": check.score, "error rate": check.error_rate}
        significant = [
            f"the {name} is {format_points(difference.estimate or 0)} points "
            f"{'lower' if difference.high < 0 else 'higher'}"
            for name, difference in differences.items()
            if difference and not difference.low <= 0 <= difference.high
        ]
        if significant:
            yield (
                check.variant,
                Finding(
                    "fail", f"Resource limits affect the result: at the floor {' and '.join(significant)}."
                ),
            )
        else:
            max_gap = max(
                max(-difference.low, difference.high) for difference in differences.values() if difference
            )
            summary = "The floor and the ceiling agree within noise, in scores and in error rates."
            yield (
                check.variant,
                Finding(
                    "pass", f"{summary} A gap of up to {format_points(max_gap)} points is not ruled out."
                ),
            )
